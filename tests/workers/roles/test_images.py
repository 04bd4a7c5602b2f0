"""Jobs with images, through Redis and real workers. The oracle is the wrapper's own forward pass."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from pipeline import Group, InvalidRequest, Pipeline, Sample, Sampling
from pipeline.client.jobs import make_job
from pipeline.protocol.images import image_hash
from pipeline.protocol.messages import prompt_scores
from pipeline.serving.role import JobContext
from tests.support.engines import TOKEN_GIB, tokens
from tests.support.processes import until
from tests.support.serving import Sharing, joined, serving, state, stubs
from tests.support.vision import FAMILIES, oracle_ids, oracle_logprobs, picture, tiny_vlm
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate
from workers.roles.reference import Reference
from workers.text.tokenizer import Tokenizer

A, B, C = picture(1), picture(2, (40, 70)), picture(3)
BOTH = ["generate", "reference"]
QUESTION = [{"role": "user", "content": "Is <image> like <image>?"}]
PLACEHOLDER = 259


def near(values):
    return pytest.approx(values, abs=1e-3)


def native(folder, tokens=4096, **options):
    return NativeEngine(ModelRunner(folder, "cpu", cache_gib=tokens * TOKEN_GIB), **options)


@asynccontextmanager
async def served(engine, url, run):
    async with serving(url, run, Generate(engine), Sharing(engine)), Pipeline(url, run) as pipe:
        yield pipe


def expected(folder, group, sequence):
    files, positions = group.image_files_of(sequence), group.image_positions_of(sequence)
    return oracle_logprobs(folder, group.prompt_ids, sequence.token_ids, files, positions=positions)


def check(folder, group, samples):
    assert group.prompt_ids == oracle_ids(folder, group.prompt, group.image_files)
    for sample in samples:
        right = near(oracle_logprobs(folder, group.prompt_ids, sample.token_ids, group.image_files_of()))
        assert (sample.logprobs, sample.ref_logprobs) == (right, right)


async def test_a_bad_picture_fails_its_own_job_and_the_stub_tells_pictures_apart(fake_url, run):
    async with serving(fake_url, run, *stubs()), Pipeline(fake_url, run) as pipe:
        sampling = Sampling(max_tokens=8, seed=1)
        jobs = [
            pipe.generate("<image>?", sampling, images=[file], stages=BOTH) for file in (A, A[:-40], C, A)
        ]
        first, bad, other, again = await asyncio.gather(*jobs, return_exceptions=True)
        with pytest.raises(InvalidRequest, match="needs <image> once for each image"):
            await pipe.generate("No place", images=[A])
    assert isinstance(bad, InvalidRequest)
    assert "cannot be decoded" in str(bad)
    assert (first.prompt_ids, first.image_positions) == (other.prompt_ids, [(0, 4)])
    assert tokens(first) == tokens(again) != tokens(other)


@pytest.mark.slow
async def test_a_teacher_that_cannot_see_the_same_image_refuses(tiny):
    job = make_job(QUESTION, images=[A, B], completion_ids=[[5]])
    job.prompt_ids = Tokenizer(tiny_vlm("llava")).encode_prompt(job.prompt, files=job.image_files)
    job.image_positions = [(10, 26), (32, 48)]
    engine = StubEngine()
    for folder, error in [(tiny(), "text-only model"), (tiny_vlm("qwen3_vl"), "12 tokens, against 16")]:
        engine.tokenizer = Tokenizer(folder)
        with pytest.raises(InvalidRequest, match=f"teacher 'big' .*{error}"):
            await Reference(engine, "big").handle(job, JobContext())


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
async def test_each_prompt_gets_the_logprobs_of_its_own_pictures(family, any_url, run):
    """Steps are shorter than an image, and the cache is too small for the samples."""
    folder = tiny_vlm(family)
    engine = native(folder, tokens=96 if family == "qwen3_5" else 144, step_tokens=11)  # it has fewer keys
    length = 72 if family == "qwen3_5" else 36  # it has room for fewer states, so fewer samples run at once
    sampling = Sampling(n=3, max_tokens=length, ignore_eos=True, seed=1, logit_bias={PLACEHOLDER: 4.5})
    async with served(engine, any_url, run) as pipe:

        def ask(*files):
            return pipe.generate(QUESTION, sampling, images=files, stages=BOTH)

        groups = [*await asyncio.gather(ask(A, B), ask(C, B)), await ask(picture(4), B)]
    assert engine.report().preemptions
    assert groups[0].prompt_ids == groups[1].prompt_ids == groups[2].prompt_ids
    assert any(PLACEHOLDER in sample for sample in tokens(groups[0]))
    for group in groups:
        check(folder, group, group.samples[::2])
    assert expected(folder, groups[1], groups[0].samples[0]) != near(groups[0].samples[0].logprobs)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
async def test_images_inside_what_is_scored(family, any_url, run):
    folder = tiny_vlm(family)
    engine = native(folder, step_tokens=32)
    async with served(engine, any_url, run) as pipe:
        group = await pipe.generate(QUESTION, Sampling(max_tokens=1), images=[A, B], score_prompt=0)
        first, *rest = group.prompt_ids
        assert prompt_scores(group).logprobs == near(oracle_logprobs(folder, [first], rest, [A, B]))

        image = engine.tokenizer.images.ids_of(C)
        ids = [*image, 8, *image, 9, 10]  # the policy sampled the second run of placeholders
        episode = Sample(
            token_ids=ids,
            loss_mask=[int(at >= len(image)) for at in range(len(ids))],
            messages=[],
            image_hashes=[image_hash(C)],
            image_positions=[(0, len(image))],
        )
        group.samples = [episode, Sample(token_ids=[7, 8], messages=[])]
        group.image_files[image_hash(C)] = C
        scored = await pipe.rescore(group, ["reference"])
        for sample in scored.samples:
            assert sample.ref_logprobs == near(expected(folder, scored, sample))

        alone = Group(id="alone", prompt="Hi", samples=[episode], image_files={image_hash(C): C})
        [sample] = (await pipe.rescore(alone, ["reference"])).samples
        right = oracle_logprobs(folder, ids[:1], ids[1:], [C], positions=episode.image_positions)
        assert sample.ref_logprobs == near([0, *right])


@pytest.mark.slow
async def test_another_worker_finishes_a_killed_workers_job(server, run, processes):
    folder = tiny_vlm("qwen3_vl")
    sampling = Sampling(n=12, max_tokens=440, ignore_eos=True, seed=1)
    worker = processes.worker(server.url, run, "generate", f"--model={folder}", "--lease=1")

    async def has_sampled():
        [info] = (await state(server.url, run))["workers"]
        return info["tokens"] > 1000

    await joined(server.url, run, 1)
    async with Pipeline(server.url, run) as pipe:
        job = asyncio.create_task(pipe.generate(QUESTION, sampling, images=[A, B]))
        await until(has_sampled, 120)
        worker.kill()
        successor = native(folder, tokens=8192)
        async with serving(server.url, run, Generate(successor), Sharing(successor)):
            group = await job
            assert 0 < successor.report().tokens < 12 * 440
            del group.samples[2:]
            group = await pipe.rescore(group, ["reference"])
    check(folder, group, group.samples)
