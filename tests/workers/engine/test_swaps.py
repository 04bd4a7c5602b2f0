"""Weight swaps in the native engine: the whole pause, when the next is due, and `keep_kv`."""

import asyncio
import time
from types import SimpleNamespace

import pytest
import torch

from pipeline import InvalidRequest, Sampling
from pipeline.client.jobs import make_job
from pipeline.config import WorkerConfig
from pipeline.runtime.tasks import cancel
from pipeline.serving.role import JobContext
from tests.support.engines import updated
from tests.support.models import build, ids, oracle
from tests.support.processes import until
from tests.support.serving import running
from workers.cli.build import build_role, check_config
from workers.engine import local, swap_clock
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.engine.swap_clock import SwapClock
from workers.roles.generate import Generate


def engine_for(name, **options):
    return running(NativeEngine(ModelRunner(name, "cpu", cache_gib=0.05), drafts=False, **options))


def generate(engine, prompt, **sampling):
    return Generate(engine).handle(
        make_job(prompt, Sampling(seed=1, ignore_eos=True, **sampling)), JobContext()
    )


def swap_when(engine, condition, model):
    """Swap the model in after the first step that makes `condition` true. Returns a future of the swap."""
    step, weights = engine._step, dict(model.named_parameters())
    swapping = asyncio.Future()

    async def step_and_swap(scheduled):
        await step(scheduled)
        if condition() and not swapping.done():
            swapping.set_result(asyncio.create_task(engine.swap(weights, set(weights), 1)))
            await asyncio.sleep(0)  # it queues for the lock

    engine._step = step_and_swap
    return swapping


@pytest.mark.slow
async def test_the_pause_includes_recomputing_the_cache(tiny, monkeypatch):
    """The clock here counts the tokens that the model has computed."""
    async with engine_for(tiny(), step_tokens=64) as engine:
        computed, forward = [], engine.model.forward
        monkeypatch.setattr(engine.model, "forward", lambda b, x: computed.append(len(x)) or forward(b, x))
        for module in local, swap_clock:
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: sum(computed)))
        swapping = swap_when(engine, lambda: engine.report().tokens >= 8 * 3, updated())
        job = asyncio.create_task(generate(engine, ids(300), n=8, max_tokens=200))
        due = await (await swapping)
        assert await until(lambda: engine.report().swap_seconds) in range(300 + 8 * 3, 400)
        assert not due.is_set()
        await cancel(job)
        assert due.is_set()
        assert (await engine.swap({}, set(), 2)).is_set()


@pytest.mark.slow
async def test_a_full_cache_counts_as_a_preemption_and_a_swap_does_not(tiny):
    """prime-rl cancels episodes when this count rises."""
    cache_gib = 96 * 2048 / 2**30  # a token takes 2,048 bytes
    async with running(NativeEngine(ModelRunner(tiny(), "cpu", cache_gib=cache_gib), drafts=False)) as engine:
        swap_when(engine, lambda: engine.report().tokens, updated())
        await generate(engine, ids(5), max_tokens=5)
        report = engine.report()
        assert (report.version, report.cache_tokens, report.preemptions) == (1, 96, 0)
        await generate(engine, ids(5), n=2, max_tokens=50)
        assert engine.report().preemptions == 1


async def test_decoding_gets_more_time_than_the_pause_took():
    clock = SwapClock()
    with clock.serving(["a", "b"]):
        due = clock.swapped(time.monotonic() - 0.05, recomputing=["a", "b"])
        clock.resumed(["a"])
        assert not clock.pause_seconds
        clock.resumed(["b"])
        resumed_at = time.monotonic()
        await due.wait()
        assert time.monotonic() - resumed_at > clock.pause_seconds >= 0.05


def kept_cache_oracle(old, new, prompt, completion, num_old):
    """Return the logprobs that `new` gives after `num_old` tokens, behind the keys and values of `old`."""
    tokens = torch.tensor([prompt + completion])
    cached = len(prompt) + num_old - 1
    with torch.no_grad():
        cache = old(tokens[:, :cached], use_cache=True).past_key_values
        rows = new(tokens[:, cached:-1], cache=cache).logits[0].log_softmax(-1)
    return rows[range(len(rows)), completion[num_old:]].tolist()


@pytest.mark.parametrize("keep_kv", [False, True])
async def test_keep_kv_goes_on_with_old_keys_says_so_and_shares_none(tiny, keep_kv):
    old, new, prompt = build(), updated(), ids(70)
    config = WorkerConfig(model=tiny(), device="cpu", cache_gib=0.05, keep_kv=keep_kv, drafts=False)
    async with running(build_role(config, None)._engine) as engine:
        swap_when(engine, lambda: engine.report().tokens == 2 * 10, new)
        samples = (await generate(engine, prompt, n=2, max_tokens=80)).samples
        for sample in samples:
            exact = oracle(new, prompt, sample.token_ids)[10:]
            kept = kept_cache_oracle(old, new, prompt, sample.token_ids, 10)
            assert kept != pytest.approx(exact, abs=1e-2)
            assert sample.logprobs[10:] == pytest.approx(kept if keep_kv else exact, abs=1e-3)
            assert (bool(sample.kept_kv), [span.end for span in sample.versions]) == (keep_kv, [10, 80])

        next_turn = prompt + list(samples[0].token_ids)
        [later] = (await generate(engine, next_turn, max_tokens=3)).samples
        assert later.logprobs == pytest.approx(oracle(new, next_turn, later.token_ids), abs=1e-3)
        assert not later.kept_kv


async def test_keep_kv_computes_an_unfinished_prompt_again(tiny):
    new = updated()
    async with engine_for(tiny(), step_tokens=32, keep_kv=True) as engine:
        swap_when(engine, lambda: True, new)
        [sample] = (await generate(engine, ids(100), max_tokens=3)).samples
    assert sample.logprobs == pytest.approx(oracle(new, ids(100), sample.token_ids), abs=1e-3)
    assert not sample.kept_kv


def test_keep_kv_is_a_flag_of_native_generate_workers():
    assert WorkerConfig(keep_kv=True).arguments() == ["generate", "--keep-kv"]
    assert WorkerConfig(keep_kv=False).arguments() == ["generate", "--no-keep-kv"]
    assert WorkerConfig(keep_kv=True).for_role("reference").arguments() == ["reference"]
    with pytest.raises(InvalidRequest, match="--keep-kv needs the native engine"):
        check_config(WorkerConfig(engine="vllm", keep_kv=True))
