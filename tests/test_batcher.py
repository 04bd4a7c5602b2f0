"""Which steps of split sessions run together, and on which thread."""

import asyncio
import threading
import time

import pytest
import torch

from tests.support.serving import running
from workers.engine.device import Device
from workers.model.cpu.kernels import kernels
from workers.split.batcher import Batcher


@pytest.fixture
def watched(tiny, monkeypatch):
    """A batcher for two layers, and the size and thread of each of its batches."""

    def make(seconds=0.0, kind="llama", **options):
        batcher, batches = Batcher(Device(tiny(kind), "cpu", None, slice(2), cache_gib=0.01, **options)), []
        compute = batcher._compute

        def slowly(batch):
            batches.append((len(batch), threading.current_thread()))
            time.sleep(seconds)
            return compute(batch)

        monkeypatch.setattr(batcher, "_compute", slowly)
        return batcher, batches

    threads = torch.get_num_threads()
    yield make
    torch.set_num_threads(threads)


async def session(batcher, steps, away=0.0):
    found = []
    with batcher.reserve(steps) as seat:
        for position in range(steps):
            found.append(await batcher.step(seat, position, [5]))
            await asyncio.sleep(away)
    return found


async def test_sessions_that_take_turns_or_come_back_one_by_one_merge(watched):
    batcher, batches = watched(0.6)
    async with running(batcher):
        early = asyncio.create_task(session(batcher, 4, 0.02))
        while not batches:
            await asyncio.sleep(0)
        await asyncio.gather(early, session(batcher, 3), session(batcher, 3, 0.04))
    assert [size for size, _ in batches] == [1, 3, 3, 3]


async def test_a_step_is_dropped_once_its_pages_may_be_another_sessions(watched):
    (batcher, batches), outcomes = watched(), []
    with batcher.reserve(1) as seat:
        batcher.submit(seat, 0, [7], None, outcomes.append)
    async with running(batcher):
        await session(batcher, 1)
    assert ([size for size, _ in batches], outcomes) == ([1], [])


@pytest.mark.parametrize(
    ("kind", "threads", "brief", "in_place"),
    [("llama", 1, 60, True), ("llama", 1, 0, False), ("llama", 2, 60, False), ("gpt2", 1, 60, False)],
)
async def test_only_brief_fused_steps_use_the_callers_thread(
    watched, monkeypatch, kind, threads, brief, in_place
):
    """What the caller has set for torch on its own thread changes nothing."""
    if not kernels():
        pytest.skip("no C compiler with OpenMP")
    monkeypatch.setattr("workers.split.batcher._BRIEF_SECONDS", brief)
    batcher, batches = watched(kind=kind, threads=threads)
    async with running(batcher):
        with torch.autocast("cpu"), torch.device("meta"):
            found = await session(batcher, 100)
        assert [thread is threading.current_thread() for _, thread in batches] == [False] + [in_place] * 99
    other, _ = watched(kind=kind, threads=threads)
    async with running(other):
        with other.reserve(100) as seat:
            expected = (await other.step(seat, 0, [5] * 100)).tensor()
    torch.testing.assert_close(torch.cat([part.tensor() for part in found]), expected, atol=1e-4, rtol=1e-4)
