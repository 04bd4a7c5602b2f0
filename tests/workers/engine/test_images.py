"""Images on the native engine, against the wrapper's own pass."""

import asyncio
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch

from pipeline import InvalidRequest, Sampling
from pipeline.protocol.errors import CacheTooSmall, ImagesRefused, WorkerError
from tests.support.engines import TOKEN_GIB, native
from tests.support.models import ids
from tests.support.processes import until
from tests.support.serving import running
from tests.support.vision import FAMILIES, oracle_logprobs, picture, plain_vlm, tiny_vlm
from tests.support.wrappers import perturb
from workers.engine import images
from workers.engine.drafts import Drafter
from workers.engine.model_runner import ModelRunner
from workers.engine.model_thread import ModelThread, StepSize
from workers.engine.native import NativeEngine
from workers.engine.protocol import EngineRequest, ModelInput
from workers.model import checks
from workers.model.checkpoint import wrappers
from workers.model.checkpoint.loading import TowerUpdate, Weights

FIRST, SECOND, WIDE = picture(1), picture(2), picture(3, (96, 32))
PLACEHOLDER = 259


def text(length, seed=0):
    return [token % 256 for token in ids(length, seed)]


def prompt(engine, *parts):
    """The input for these lists of ids and files."""
    token_ids, files, positions = [], [], []
    for part in parts:
        own = engine.tokenizer.images.ids_of(part) if isinstance(part, bytes) else part
        if isinstance(part, bytes):
            files.append(part)
            positions.append((len(token_ids), len(token_ids) + len(own)))
        token_ids += own
    return ModelInput(token_ids, engine.tokenizer.images.spans(token_ids, files, None, positions))


async def draw(engine, model_input, n=2, max_tokens=12):
    """Each sample's ids and logprobs."""
    sampling = Sampling(n=n, max_tokens=max_tokens, ignore_eos=True, seed=1)
    samples = [([], []) for _ in range(n)]
    async for outputs in engine.generate(EngineRequest(model_input, sampling, {i: [] for i in range(n)})):
        for output in outputs:
            samples[output.sample_index][0].append(output.sampled.token)
            samples[output.sample_index][1].append(output.sampled.logprob)
    return samples


def expected(model, model_input, completion, start=None):
    """The oracle's logprobs for the tokens from `start` on, which is by default the completion."""
    start = start or len(model_input.token_ids)
    token_ids, spans = model_input.token_ids + completion, model_input.images
    files, positions = [span.file for span in spans], [(span.start, span.end) for span in spans]
    logprobs = oracle_logprobs(model, token_ids[:start], token_ids[start:], files, positions=positions)
    return pytest.approx(logprobs, abs=2e-5)


@pytest.fixture
def encoded(monkeypatch):
    """A mock that is called for each image that an engine encodes, but for its check."""
    spy = mock.Mock(wraps=images.encode_image)
    monkeypatch.setattr(images, "encode_image", spy)
    return spy


@pytest.mark.parametrize(
    "family", [one if one == "qwen3_vl" else pytest.param(one, marks=pytest.mark.slow) for one in FAMILIES]
)
async def test_logprobs_are_the_wrappers_own_with_the_same_bits_in_any_batch(family, encoded):
    folder = tiny_vlm(family)
    async with native(folder, tokens=160, step_tokens=11) as engine:
        prompts = [
            prompt(engine, text(5), FIRST, text(3), WIDE, text(4)),
            prompt(engine, text(5), SECOND, text(3), WIDE, text(4)),
            prompt(engine, [PLACEHOLDER, 7], FIRST),
            prompt(engine, text(20)),
        ]
        together = await asyncio.gather(*(draw(engine, one, n=3, max_tokens=40) for one in prompts))
        assert engine.report().preemptions
        assert engine.report().slow_path is None
        assert together[0] != together[1]
        engine._step_size = StepSize(512)
        for one, samples in zip(prompts, together, strict=True):
            completion, logprobs = samples[-1]
            assert logprobs == expected(folder, one, completion)
            [scored] = await engine.score(one, [completion], Sampling())
            assert scored.logprobs == logprobs

        # An image that lies in a completion, as a tool's does.
        whole, start = prompts[0], prompts[0].images[1].start - 2
        head = ModelInput(whole.token_ids[:start], whole.images[:1])
        [scored] = await engine.score(head, [whole.token_ids[start:]], Sampling(), [whole.images[1:]])
        assert scored.logprobs == expected(folder, whole, [], start)
        assert (await engine.score_prompt(whole, 0)).logprobs == expected(folder, whole, [], 1)
    assert encoded.call_count == 3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
async def test_the_models_own_loop_takes_images_and_runs_ahead(family):
    runner = ModelRunner(tiny_vlm(family), "cpu", cache_gib=1024 * TOKEN_GIB, plain=True)
    runner.asynchronous = True
    async with running(NativeEngine(runner, step_tokens=13, drafts=False)) as engine:
        prompts = prompt(engine, text(20), FIRST, text(2), WIDE, text(1)), prompt(engine, text(9))
        groups = await asyncio.gather(*(draw(engine, one) for one in prompts))
    for one, samples in zip(prompts, groups, strict=True):
        assert samples[1][1] == expected(tiny_vlm(family), one, samples[1][0])


@pytest.mark.slow
async def test_a_cached_prefix_may_end_inside_an_image_that_attends_both_ways():
    folder = tiny_vlm("gemma3")
    async with native(folder) as engine:
        before = text(engine._runner.block_size - 5)
        for file, after in [(FIRST, 1), (FIRST, 2), (SECOND, 1)]:
            one = prompt(engine, before, file, text(3, after))
            [(completion, logprobs)] = await draw(engine, one, n=1, max_tokens=30)
            assert logprobs == expected(folder, one, completion)


@pytest.mark.slow
async def test_drafts_behind_an_image_change_nothing(monkeypatch):
    async with native(tiny_vlm("qwen2_5_vl")) as engine:
        prompts = prompt(engine, text(5), WIDE, text(2)), prompt(engine, text(8))
        first = [await draw(engine, one) for one in prompts]
        monkeypatch.setattr(Drafter, "is_awake", lambda *_: True)
        monkeypatch.setattr(Drafter, "_fastest", lambda _, __, drafts: [draft for _, draft in drafts])
        monkeypatch.setattr("workers.engine.drafts._MIN_CHANCE", 0)
        monkeypatch.setattr("workers.engine.drafts.NgramIndex.predict", lambda *_: (first[0][0][0][4], 1))
        assert await asyncio.gather(*(draw(engine, one) for one in prompts)) == first
        assert engine.report().accepted_tokens


@pytest.mark.slow
async def test_an_update_encodes_again_only_if_it_changes_the_towers(encoded):
    folder = tiny_vlm("idefics3")  # whose spans hold markers
    model = type(plain_vlm(folder)).from_pretrained(folder).eval()
    async with native(folder) as engine:
        one = prompt(engine, text(5), FIRST, text(2))
        for version, changed in enumerate([model.get_decoder(), model.model.connector], 1):
            before = encoded.call_count or 1
            tokens = engine.report().tokens
            running_on = asyncio.create_task(draw(engine, one, n=1, max_tokens=20))
            while engine.report().tokens == tokens and not running_on.done():
                await asyncio.sleep(0)
            perturb(changed)
            state, towers = model.state_dict(), wrappers.tower_weights(model)
            weights = Weights({name: state[name] for name in state.keys() - towers.keys()})
            weights.towers = TowerUpdate(key="new", weights=towers) if version == 2 else TowerUpdate()
            async with engine._step_lock:  # so that the swap is next, however slow the machine is
                swap = asyncio.create_task(engine.swap(weights, set(weights), version))
                await until(lambda: engine._swap_is_waiting)
            await swap
            [(completion, logprobs)] = await running_on
            assert logprobs[-3:] == expected(model, one, completion, len(one.token_ids) + 17)
            assert encoded.call_count == before + (version == 2)


@pytest.mark.slow
async def test_a_dropped_encoding_is_made_again_only_if_its_tokens_are(monkeypatch, encoded):
    monkeypatch.setattr(images, "_MAX_BYTES", 0)
    async with native(tiny_vlm("qwen3_vl")) as engine:
        first = prompt(engine, text(5), FIRST, text(40))
        samples = await draw(engine, first)
        await draw(engine, prompt(engine, SECOND))
        assert first.images[0].key not in engine._images._encoded
        assert await draw(engine, first) == samples
        assert encoded.call_count == 2
        moved = prompt(engine, text(6), FIRST, text(2))
        [(completion, logprobs)] = await draw(engine, moved, n=1)
        assert logprobs == expected(tiny_vlm("qwen3_vl"), moved, completion)
        assert encoded.call_count == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "raised"), [(RuntimeError("bad shape"), InvalidRequest), (MemoryError(), CacheTooSmall)]
)
async def test_an_image_that_cannot_be_encoded_fails_only_its_request(encoded, error, raised):
    async with native(tiny_vlm("llava")) as engine:
        encoded.side_effect = [error, mock.DEFAULT, mock.DEFAULT]
        good = prompt(engine, SECOND)
        broken = replace(good, images=(replace(good.images[0], key=b"other", file=b"no picture"),))
        prompts = prompt(engine, FIRST), broken, good, prompt(engine, text(4))
        failed, unread, *others = await asyncio.gather(
            *(draw(engine, one) for one in prompts), return_exceptions=True
        )
        assert (type(failed), type(unread)) == (raised, InvalidRequest)
        assert [len(samples) for samples in others] == [2, 2]
        assert await draw(engine, prompts[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lost"),
    [("qwen3_vl", {"deepstack": []}), ("qwen2_5_vl", {"positions": None}), ("gemma3", {"two_way": []})],
)
async def test_a_family_that_fails_the_check_is_refused_for_images_and_serves_text(monkeypatch, family, lost):
    encode = checks.encode_image
    monkeypatch.setattr(checks, "encode_image", lambda *arguments: replace(encode(*arguments), **lost))
    async with native(tiny_vlm(family)) as engine:
        with pytest.raises(ImagesRefused, match=rf"\({family}\) without images: it differs"):
            await draw(engine, prompt(engine, FIRST))
        one = prompt(engine, text(30))
        [(completion, logprobs)] = await draw(engine, one, n=1)
        assert logprobs == expected(tiny_vlm(family), one, completion)


@pytest.mark.slow
async def test_a_wrapper_with_cross_attention_is_refused_for_images():
    async with native(tiny_vlm("llava")) as engine:
        engine.model.towers.load().get_decoder().register_forward_pre_hook(
            lambda _, args, keywords: (args, keywords | {"cross_attention_states": torch.zeros(1)}),
            with_kwargs=True,
        )
        with pytest.raises(ImagesRefused, match="its language model takes cross_attention_states"):
            await draw(engine, prompt(engine, FIRST))


@pytest.mark.slow
async def test_a_long_encoding_is_no_hang_while_it_goes_on():
    def work(module):
        for _ in range(12):
            module(0)
            time.sleep(0.05)

    thread = ModelThread(None, stall_timeout=0.25)
    await thread.call_long(work, torch.nn.Identity())
    with pytest.raises(WorkerError, match="hangs"):
        await thread.call_long(work, int)
