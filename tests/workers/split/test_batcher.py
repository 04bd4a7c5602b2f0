"""Which steps of split sessions run together, and on which thread."""

import asyncio
import threading
import time

import pytest
import torch

from pipeline.protocol.errors import SessionLost, TooLarge
from pipeline.runtime.tasks import cancel
from tests.support.serving import running
from workers.engine.model_runner import ModelRunner
from workers.model.backends.cpu.kernels import load_kernels
from workers.split.batcher import Batcher, KVReservations
from workers.split.threads import InlineStepRunner


class FrontLayers:
    """A client's batcher for two layers. It records the size and the thread of each batch."""

    def __init__(self, name, step_seconds=0.0, **options):
        runner = ModelRunner(name, "cpu", None, slice(2), cache_gib=0.01, **options)
        self.model = runner.model
        self.batcher = Batcher(runner, InlineStepRunner(runner).run_step)
        self.reserve = KVReservations(runner.num_blocks, runner.block_size, runner.num_state_slots).reserve
        self.batch_sizes = []
        self.threads = []
        execute = runner.execute

        def record_and_execute(step):
            self.batch_sizes.append(len(step.chunks))
            self.threads.append(threading.current_thread())
            time.sleep(step_seconds)
            return execute(step)

        runner.execute = record_and_execute

    async def session(self, steps, pause=0.0):
        """Run one-token steps, with a pause after each. Returns their hidden states."""
        outputs = []
        with self.reserve(steps) as reservation, self.batcher.session(reservation):
            for position in range(steps):
                outputs.append(await self.batcher.forward(reservation, position, [5]))
                await asyncio.sleep(pause)
        return outputs


@pytest.fixture(autouse=True)
def restore_torch_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.slow
async def test_sessions_that_are_out_of_phase_merge_into_one_batch(tiny):
    front = FrontLayers(tiny(), step_seconds=0.6)
    async with running(front.batcher):
        early = asyncio.create_task(front.session(4, pause=0.02))
        while not front.batch_sizes:
            await asyncio.sleep(0)
        await asyncio.gather(early, front.session(3), front.session(3, pause=0.04))
    assert front.batch_sizes == [1, 3, 3, 3]


@pytest.mark.slow
async def test_the_merge_wait_is_skipped_after_it_times_out(tiny):
    front = FrontLayers(tiny(), step_seconds=0.6)
    async with running(front.batcher):
        idle = asyncio.create_task(front.session(1, pause=300))
        await asyncio.gather(front.session(3), front.session(3, pause=0.04))
        await cancel(idle)
    assert front.batch_sizes == [3, 2, 1, 1]


async def test_a_session_that_ends_is_not_waited_for(tiny):
    front = FrontLayers(tiny(), step_seconds=0.6)
    async with running(front.batcher):
        await asyncio.gather(front.session(1), front.session(3), front.session(3, pause=0.04))
    assert front.batch_sizes == [3, 2, 2]


@pytest.mark.expect_log("out of memory")
async def test_a_hybrids_step_that_ran_out_of_memory_late_runs_again_from_the_same_state(tiny, monkeypatch):
    front = FrontLayers(tiny("qwen3_5_text"))
    forward = front.model.forward

    def fail_once_the_states_are_written(batch, ids):
        hidden = forward(batch, ids)
        if len(front.batch_sizes) == 5:
            raise MemoryError
        return hidden

    monkeypatch.setattr(front.model, "forward", fail_once_the_states_are_written)
    async with running(front.batcher):
        expected = await front.session(3)
        disturbed, _ = await asyncio.gather(front.session(3), front.session(3))
    assert front.batch_sizes[3:6] == [2, 2, 1]
    torch.testing.assert_close(*([one.to_tensor() for one in steps] for steps in (disturbed, expected)))


@pytest.mark.expect_log("out of memory")
async def test_running_out_of_memory_halves_the_batch_for_that_load_only(tiny, monkeypatch):
    front = FrontLayers(tiny())
    forward = front.model.forward
    max_tokens = 2

    def forward_in_little_memory(chunks, ids):
        if len(ids) > max_tokens:
            raise MemoryError
        return forward(chunks, ids)

    monkeypatch.setattr(front.model, "forward", forward_in_little_memory)
    async with running(front.batcher):
        with front.reserve(3) as reservation, front.batcher.session(reservation), pytest.raises(TooLarge):
            await front.batcher.forward(reservation, 0, [5] * 3)
        halved = await asyncio.gather(*(front.session(1) for _ in range(4)))
        await asyncio.sleep(0)
        max_tokens = 4
        whole = await asyncio.gather(*(front.session(1) for _ in range(4)))
    assert front.batch_sizes == [1, 4, 2, 2, 4]
    torch.testing.assert_close(
        [hidden.to_tensor() for [hidden] in halved], [hidden.to_tensor() for [hidden] in whole]
    )


async def test_a_model_that_fails_leaves_no_step_waiting(tiny, monkeypatch):
    monkeypatch.setattr("workers.split.batcher._MAX_BATCH_TOKENS", 1)
    front = FrontLayers(tiny())
    monkeypatch.setattr(front.model, "forward", lambda *_: 1 / 0)
    work = asyncio.gather(front.session(1), front.session(1), front.batcher.run(), return_exceptions=True)
    assert list(map(type, await asyncio.wait_for(work, 30))) == [SessionLost, SessionLost, ZeroDivisionError]
    assert front.batch_sizes == [1]  # so the second session was still waiting


async def test_a_step_is_dropped_once_its_reservation_is_released(tiny):
    front = FrontLayers(tiny())
    results = []
    with front.reserve(1) as reservation:
        front.batcher.submit(reservation, 0, [7], sample_request=None, on_result=results.append)
    async with running(front.batcher):
        await front.session(1)
    assert (front.batch_sizes, results) == ([1], [])


@pytest.mark.parametrize(
    ("kind", "threads", "max_inline_seconds", "inline"),
    [("llama", 1, 60, True), ("llama", 1, 0, False), ("llama", 2, 60, False), ("gpt2", 1, 60, False)],
)
async def test_only_short_fused_steps_run_on_the_callers_thread(
    tiny, monkeypatch, kind, threads, max_inline_seconds, inline
):
    """The caller's thread-local torch settings must not change the result."""
    if not load_kernels():
        pytest.skip("no C compiler with OpenMP")
    monkeypatch.setattr("workers.split.threads._MAX_INLINE_SECONDS", max_inline_seconds)
    front = FrontLayers(tiny(kind), threads=threads)
    async with running(front.batcher):
        with torch.autocast("cpu"), torch.device("meta"):
            outputs = await front.session(100)
    assert [thread is threading.current_thread() for thread in front.threads] == [False] + [inline] * 99

    prefill = FrontLayers(tiny(kind), threads=threads)
    async with running(prefill.batcher):
        with prefill.reserve(100) as reservation:
            expected = (await prefill.batcher.forward(reservation, 0, [5] * 100)).to_tensor()
    found = torch.cat([hidden.to_tensor() for hidden in outputs])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
