"""Decode steps that are queued before the last has ended, as on an accelerator, change no result."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import torch

from pipeline.runtime.tasks import cancel
from tests.support.engines import generate, native, tokens, updated
from tests.support.models import ids, oracle
from tests.support.processes import until

LONG = {"n": 3, "max_tokens": 60, "ignore_eos": True}


@asynccontextmanager
async def running_ahead(name, **options):
    async with native(name, drafts=False, **options) as engine:
        runner, queued = engine._runner, []
        submit_after = runner.submit_after
        runner.asynchronous = True
        runner.submit_after = lambda *arguments: queued.append(1) or submit_after(*arguments)
        yield engine
        assert len(queued) > 10
        assert engine.report().cache == 0


def mixed_jobs(engine):
    stops = [{}, {"stop_token_ids": list(range(10, 20))}, {"stop": ["a", "e"]}, {"max_tokens": 7}]
    return asyncio.gather(
        *(generate(engine, ids(20 + 9 * i, i), **LONG | one) for i, one in enumerate(stops))
    )


@pytest.mark.parametrize("options", [{}, {"tokens": 256, "step_tokens": 16}, {"max_sequences": 5}])
async def test_stops_limits_and_a_full_cache(tiny, options):
    async with native(tiny()) as engine:
        expected = await mixed_jobs(engine)
    assert {sample.finish_reason for group in expected for sample in group.samples} == {"stop", "length"}
    async with running_ahead(tiny(), **options) as engine:
        groups = await mixed_jobs(engine)
        assert list(map(tokens, groups)) == list(map(tokens, expected))
        for group in groups:  # a later turn reads the blocks that those steps cached
            history = group.prompt_ids + tokens(group)[0] + [5]
            [later] = (await generate(engine, history, max_tokens=2)).samples
            assert later.logprobs == pytest.approx(oracle(tiny(), history, later.token_ids), abs=1e-3)


@pytest.mark.expect_log("out of memory")
async def test_running_out_of_memory_and_an_abort(tiny):
    async with running_ahead(tiny()) as engine:
        expected, forward, calls = await generate(engine, ids(30), **LONG), engine.model.forward, []

        def fails_twice(batch, inputs):
            calls.append(len(inputs))
            if len(calls) in (6, 40):
                raise torch.OutOfMemoryError
            return forward(batch, inputs)

        engine.model.forward = fails_twice
        aborted = asyncio.create_task(generate(engine, ids(9, 1), max_tokens=400, ignore_eos=True))
        job = asyncio.create_task(generate(engine, ids(30), **LONG))
        await until(lambda: len(calls) > 20)
        await cancel(aborted)
        assert tokens(await job) == tokens(expected)


async def test_a_swap_gets_its_turn_and_each_token_names_its_weights(tiny):
    new = updated()
    weights = dict(new.named_parameters())
    async with running_ahead(tiny()) as engine:
        job = asyncio.create_task(generate(engine, ids(30), max_tokens=200, ignore_eos=True))
        async with asyncio.timeout(30):
            while engine.report().tokens < 10:
                await asyncio.sleep(0)
        await engine.swap(weights, set(weights), 1)
        [sample] = (await job).samples
    first, _ = sample.versions
    old_logprobs, new_logprobs = (oracle(model, ids(30), sample.token_ids) for model in (tiny(), new))
    assert sample.logprobs == pytest.approx(old_logprobs[: first.end] + new_logprobs[first.end :], abs=1e-3)


async def test_a_sample_whose_logits_hold_nan_is_retried_while_the_next_step_is_queued(tiny):
    async with running_ahead(tiny()) as engine:
        expected, forward, calls = await generate(engine, ids(30), **LONG), engine.model.forward, []

        def spoils_a_row(batch, inputs):
            calls.append(len(inputs))
            hidden = forward(batch, inputs).clone()
            if len(calls) == 10:
                hidden[1] = torch.nan
            return hidden

        engine.model.forward = spoils_a_row
        assert tokens(await generate(engine, ids(30), **LONG)) == tokens(expected)
        assert max(calls[10:]) > 30  # it was computed again
