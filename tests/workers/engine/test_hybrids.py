"""Hybrids get what dense models have: shared prompts, a budget, preemption and weight updates."""

import asyncio
import random

import pytest
import torch

from pipeline import InvalidRequest, Sampling
from pipeline.protocol.errors import NonFinite
from tests.support.engines import generate, tokens
from tests.support.models import build, ids, oracle, save
from tests.support.schedules import SIZE, play, sequence
from tests.support.serving import running
from workers.engine.block_manager import BlockManager
from workers.engine.hybrid_scheduler import HybridScheduler
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.engine.protocol import ModelInput
from workers.model.backends.cpu.kernels import load_kernels
from workers.model.backends.cpu.layers import PackedLinear
from workers.model.builder import build_model
from workers.split.batcher import KVReservations

QWEN = "qwen3_5_text"


def play_with_states(scheduler, store, states):
    """Run one step, and check that each chunk starts from the state of just its own past."""
    step = play(scheduler, store)
    read = [chunk.state_from for _, chunk in step if chunk.state_from is not None]
    written = [
        slot for _, chunk in step for slot in (chunk.state_slot, chunk.save_state_to) if slot is not None
    ]
    assert len(set(written)) == len(written)
    assert set(read).isdisjoint(written)
    for one, chunk in step:
        if chunk.start:
            slot = chunk.state_slot if chunk.state_from is None else chunk.state_from
            assert states[slot] == one.token_ids[: chunk.start]
        states[chunk.state_slot] = states[chunk.save_state_to] = one.token_ids[: chunk.end]
    return step


@pytest.mark.parametrize("seed", range(150))
def test_any_mix_of_groups_and_turns_reads_the_right_states_and_frees_them(seed):
    rng = random.Random(seed)
    blocks = BlockManager(rng.randint(9, 30), SIZE)
    scheduler = HybridScheduler(blocks, rng.randint(2, 12), rng.randint(1, 40), rng.randint(1, 12))
    store, states, ends, histories = {}, {}, {}, [[]]
    for turn in range(5000):
        if turn < 60 and rng.random() < 0.3:
            prompt = rng.choice(histories)[:20] + rng.choices([0, 1], k=rng.randint(1, 6))
            for one in [sequence(prompt) for _ in range(rng.randint(1, 4))]:
                ends[one] = len(prompt) + rng.randint(1, 10)
                scheduler.waiting.append(one)
        if turn < 90 and rng.random() < 0.03:
            scheduler.preempt_all()
        for one, chunk in play_with_states(scheduler, store, states):
            if chunk.end == len(one.token_ids):
                one.token_ids.append(rng.randint(0, 1))
                one.next_output += 1
            if len(one.token_ids) == ends[one]:
                scheduler.finish(one)
                histories.append(one.token_ids)
                del ends[one]
            elif rng.random() < 0.02:
                scheduler.remove(one)
                del ends[one]
        if turn > 60 and not ends:
            break
    assert (ends, scheduler.schedule(), scheduler.usage) == ({}, [], 0)


def engine_for(name, cache_gib=0.01, **options):
    return running(NativeEngine(ModelRunner(name, "cpu", cache_gib=cache_gib), **options))


def count_computed_tokens(engine, monkeypatch):
    sizes = []
    forward = engine.model.forward
    monkeypatch.setattr(
        engine.model, "forward", lambda batch, inputs: sizes.append(len(inputs)) or forward(batch, inputs)
    )
    return sizes


def assert_exact(model, group):
    for sample in group.samples:
        assert sample.logprobs == pytest.approx(oracle(model, group.prompt_ids, sample.token_ids), abs=1e-3)


@pytest.mark.parametrize("kind", [QWEN, "mamba2"])
async def test_a_prompt_is_computed_once_and_the_next_turn_starts_from_its_end(tiny, kind, monkeypatch):
    async with engine_for(tiny(kind), step_tokens=32) as engine:
        sizes = count_computed_tokens(engine, monkeypatch)
        first = await generate(engine, ids(70), n=8, max_tokens=10, ignore_eos=True)
        assert sum(sizes) == 69 + 8 * 10
        sizes.clear()
        history = first.prompt_ids + tokens(first)[3] + ids(5, 1)
        second = await generate(engine, history, max_tokens=4, ignore_eos=True)
        assert sum(sizes) == 5 + 4
    assert_exact(tiny(kind), first)
    assert_exact(tiny(kind), second)


@pytest.mark.slow
async def test_a_small_budget_preempts_and_changes_no_draw(tiny, monkeypatch):
    options = {"n": 3, "max_tokens": 90, "ignore_eos": True}
    prompts = [ids(20 + 9 * seed, seed) for seed in range(3)]
    async with engine_for(tiny("lfm2")) as engine:
        expected = await asyncio.gather(*(generate(engine, prompt, **options) for prompt in prompts))
    preempted = []
    preempt = HybridScheduler.preempt
    monkeypatch.setattr(HybridScheduler, "preempt", lambda *args: preempted.append(preempt(*args)))
    async with engine_for(tiny("lfm2"), cache_gib=2**-11, step_tokens=32) as tight:
        crowded = await asyncio.gather(*(generate(tight, prompt, **options) for prompt in prompts))
        assert tight.report().cache == 0
    assert preempted
    assert list(map(tokens, crowded)) == list(map(tokens, expected))


async def test_no_state_of_older_weights_is_used(tiny):
    updated = build(QWEN)
    weights = {name: weight.data.mul_(0.9) for name, weight in updated.named_parameters()}
    async with engine_for(tiny(QWEN)) as engine:
        await generate(engine, ids(40), n=2, max_tokens=4)
        await engine.swap(weights, set(weights), 1)
        await generate(engine, ids(40)[:-2] + ids(30, 1), max_tokens=1)  # caches the first blocks again
        assert_exact(updated, await generate(engine, ids(40)[:33], n=2, max_tokens=4))
        assert_exact(updated, await generate(engine, ids(40), n=2, max_tokens=4))


async def test_a_state_that_was_kept_across_an_update_is_not_shared(tiny):
    updated = build(QWEN)
    weights = {name: weight.data.mul_(0.9) for name, weight in updated.named_parameters()}
    async with engine_for(tiny(QWEN), keep_kv=True) as engine:
        job = asyncio.create_task(generate(engine, ids(40), n=2, max_tokens=40, ignore_eos=True))
        async with asyncio.timeout(30):
            while not engine.report().tokens:
                await asyncio.sleep(0)
        await engine.swap(weights, set(weights), 1)
        first = await job
        fresh = oracle(updated, ids(40), tokens(first)[0])
        assert first.samples[0].logprobs[-10:] != pytest.approx(fresh[-10:], abs=1e-3)
        assert_exact(updated, await generate(engine, ids(40) + tokens(first)[0] + [5], max_tokens=4))
        assert_exact(updated, await generate(engine, ids(40), max_tokens=4))


async def test_scoring_computes_the_prompt_once(tiny, monkeypatch):
    completions = [ids(length, length) for length in (1, 2, 45)]
    async with engine_for(tiny(QWEN), step_tokens=32) as engine:
        sizes = count_computed_tokens(engine, monkeypatch)
        samples = await engine.score(ModelInput(ids(70)), completions, Sampling())
    assert sum(sizes) == 69 + 1 + 2 + 45
    for sample, completion in zip(samples, completions, strict=True):
        assert sample.logprobs == pytest.approx(oracle(tiny(QWEN), ids(70), completion), abs=1e-3)


@pytest.mark.expect_log("out of memory")
async def test_a_step_that_ran_out_of_memory_late_leaves_no_state_behind(tiny, monkeypatch):
    async with engine_for(tiny(QWEN), step_tokens=32) as engine:
        sizes, forward = [], engine.model.forward

        def fails_after_writing(batch, inputs):
            hidden = forward(batch, inputs)
            sizes.append(len(inputs))
            if len(sizes) in (2, 8):  # the step that saves the prompt's state, and a decode step
                raise torch.OutOfMemoryError
            return hidden

        monkeypatch.setattr(engine.model, "forward", fails_after_writing)
        assert_exact(tiny(QWEN), await generate(engine, ids(60), n=3, max_tokens=8, ignore_eos=True))
        assert (sizes[1], sizes[7], engine.report().cache) == (27, 3, 0)


async def test_nan_in_a_state_reaches_no_other_job(tmp_path):
    model, prefix = build(QWEN), [id for id in ids(50) if id != 7][:40]
    model.get_input_embeddings().weight.data[7] = torch.nan
    async with engine_for(save(model, tmp_path)) as engine:
        jobs = (generate(engine, [*prefix, *end], n=2, max_tokens=2) for end in ([7, 8], [9, 8]))
        bad, good = await asyncio.gather(*jobs, return_exceptions=True)
        assert isinstance(bad, NonFinite)
        assert_exact(model, good)
        assert_exact(model, await generate(engine, prefix, n=4, max_tokens=2))  # in the slots that held NaN


def test_a_split_worker_with_no_free_state_slot_reports_a_full_cache():
    reservations = KVReservations(num_blocks=100, block_size=16, num_state_slots=2)
    with reservations.reserve(16):
        assert (reservations.can_reserve(16), reservations.usage) == (False, 1)
    assert reservations.usage == 0


def test_the_budget_counts_state(tiny):
    model = build_model(tiny(QWEN), "cpu", cache_gib=2**-10)
    kv_bytes = sum(part.nbytes for cache in model.kv_cache.layers.values() for part in cache)
    slot_bytes = 3 * 4 * (4 * 16 * 16 + 4 * 128)  # three layers, each with a matrix and a convolution window
    state_bytes = (model.kv_cache.states.num_slots + 1) * slot_bytes
    assert 0.95 * 2**20 < kv_bytes + state_bytes <= 2**20
    assert state_bytes == pytest.approx(2**18, rel=0.1)
    with pytest.raises(InvalidRequest, match=r"recurrent state.*--cache-gib"):
        build_model(tiny(QWEN), "cpu", cache_gib=2**-15)


def test_a_recurrent_layers_linear_layers_use_the_tuned_kernel(tiny):
    if not load_kernels():
        pytest.skip("no C compiler with OpenMP")
    layer = build_model(tiny(QWEN), "cpu").module.model.layers[0].linear_attn
    assert isinstance(layer.in_proj_qkv.forward, PackedLinear)
