"""Mistakes that similar systems have made, each with its right value on a real model, through Redis."""

import asyncio
import json
import math
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from pipeline import Pipeline, PromptTooLong, Sampling
from pipeline.client.jobs import make_job
from pipeline.serving.role import JobContext
from tests.support.models import PARIS, QUESTION, SMOL, C, P, ids
from tests.support.serving import Sharing, running, serving, state
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.roles.generate import Generate
from workers.roles.reference import Reference
from workers.text.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

C_AFTER_Q = [-6.5991, -0.9356]


def near(values):
    return pytest.approx(values, abs=1e-3)


@pytest.fixture
async def pipe(smol, any_url, run):
    engine = NativeEngine(smol)
    async with serving(any_url, run, Generate(engine), Sharing(engine)), Pipeline(any_url, run) as pipe:
        yield pipe


async def paris(generate, **sampling):
    group = await generate(P, Sampling(n=16, max_tokens=1, seed=1, **sampling))
    return next(sample for sample in group.samples if sample.token_ids == [PARIS])


async def test_masks_come_from_lengths(pipe):
    short, _ = await asyncio.gather(pipe.score(QUESTION, [C, [*C, 2, 2, 2]]), pipe.score(ids(90), [ids(9)]))
    assert short[0] == near(C_AFTER_Q)
    assert short[1][:2] == near(C_AFTER_Q)


async def test_ids_are_never_retokenised(pipe):
    assert (await pipe.score(P, [[2860, 271]]))[0] == near([-11.9519, -2.3678])


async def test_no_double_bos(pipe, tmp_path):
    adding = AutoTokenizer.from_pretrained(SMOL, add_bos_token=True)
    adding.save_pretrained(tmp_path)
    (tmp_path / "config.json").symlink_to(hf_hub_download(SMOL, "config.json"))
    ours, text = (
        Tokenizer(str(tmp_path)),
        adding.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False),
    )
    assert ours.encode_prompt("The")[0] == adding.bos_token_id
    prompt = ours.encode_prompt(QUESTION)
    assert (len(prompt), ours.encode_prompt(text)) == (37, prompt)
    for form in (QUESTION, text, prompt):
        assert (await pipe.score(form, [C]))[0] == near(C_AFTER_Q)


async def test_temperature_is_in_both_logprobs(pipe):
    assert (await paris(pipe.generate, temperature=0.6)).logprobs == near([-0.3776])
    assert (await pipe.score(P, [[PARIS]], temperature=0.6))[0] == near([-0.3776])


async def test_truncation_is_labelled(pipe):
    sample = await paris(pipe.generate, top_k=2)
    assert [*sample.logprobs, math.exp(*sample.kept_logmass)] == near([-0.7565, 0.7351])


async def test_checkpoint_defaults_do_not_leak(smol, any_url, run, tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(hf_hub_download(SMOL, name))
    leaky = {"do_sample": True, "top_k": 5, "repetition_penalty": 1.3, "temperature": 0.3, "eos_token_id": 2}
    Path(tmp_path, "generation_config.json").write_text(json.dumps(leaky))
    engine = NativeEngine(ModelRunner(str(tmp_path), "cpu", cache_gib=0.1))
    async with serving(any_url, run, Generate(engine)), Pipeline(any_url, run) as pipe:
        sample = await paris(pipe.generate)
    assert (sample.logprobs, sample.kept_logmass) == (near([-0.7565]), None)


async def test_stop_text_does_not_trim_the_ids(pipe):
    [sample] = (await pipe.generate(P, Sampling(temperature=0, stop="Par"))).samples
    assert (sample.token_ids, len(sample.logprobs), sample.finish_reason) == ([PARIS], 1, "stop")
    assert sample.text == " "


async def test_samples_differ_and_replay(pipe):
    sampling = Sampling(n=8, temperature=1.2, max_tokens=32, seed=3)
    first, again = [
        [tuple(s.token_ids) for s in (await pipe.generate(P, sampling)).samples] for _ in range(2)
    ]
    assert len(set(first)) >= 7
    assert first == again


async def test_a_cold_sharp_draw_is_strict_json(pipe):
    group = await pipe.generate(P, Sampling(temperature=0.01, top_p=0.3, top_logprobs=5, max_tokens=4))
    assert len(json.loads(json.dumps(group.row(), allow_nan=False))["samples"][0]["top_logprobs"][0]) == 5


async def test_one_bad_prompt_fails_alone(pipe, any_url, run):
    jobs = (pipe.generate(prompt, Sampling(temperature=0, max_tokens=1)) for prompt in (P, [5] * 8193, P))
    first, bad, last = await asyncio.gather(*jobs, return_exceptions=True)
    assert isinstance(bad, PromptTooLong)
    assert first.samples[0].token_ids == last.samples[0].token_ids == [PARIS]
    now = await state(any_url, run)
    assert (now["stages"]["generate"]["failed"], now["counts"]) == (1, {"prompt_too_long": 1})


async def test_long_rows_never_make_all_their_logits_at_once(tiny):
    device = ModelRunner(tiny(vocab_size=49152, max_position_embeddings=2048), "cpu", cache_gib=0.1)
    sizes = []
    device.model.module.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.nbytes))
    async with running(NativeEngine(device)) as engine:
        await Reference(engine).handle(
            make_job([5], completion_ids=[ids(2047, seed) for seed in range(4)]), JobContext()
        )
    assert sum(sizes) == 4 * 2047 * 49152 * 4
    assert max(sizes) <= 16 << 20
