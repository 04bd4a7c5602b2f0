"""How `once` tells calls apart, and what it does when it is misused."""

import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial
from types import MappingProxyType
from uuid import UUID

import numpy as np
import pytest

from pipeline import Pipeline, Sampling
from pipeline.config import WorkerConfig
from tests.support.serving import serving
from workers.engine.stub import StubEngine
from workers.episodes.agent import call_digest
from workers.roles.episode import Episodes
from workers.roles.generate import Generate


@dataclass
class Action:
    move: object


@dataclass
class Handle:
    url: str


def digest(*args, function=print, **kwargs):
    return call_digest(function, args, kwargs, opaque=Handle)


@pytest.mark.parametrize(
    "make",
    [
        Action,
        Decimal,
        np.int64,
        lambda number: Action(Action({number})),
        lambda number: np.array([number]),
        lambda number: date(2000, 1, number),
        lambda number: UUID(int=number),
        lambda number: MappingProxyType({"a": number}),
    ],
)
def test_data_counts_by_its_value(make):
    assert digest(make(1)) == digest(make(1)) != digest(make(2))


def test_a_partial_counts_as_the_call_that_it_makes():
    assert digest(2, function=partial(print, 1, end="")) == digest(1, 2, end="") != digest(0, 2, end="")


def test_what_a_replay_changes_does_not_count():
    assert digest(Action(threading.Lock()), Handle("a"), {0, 8}) == digest(
        Action(threading.Lock()), Handle("b"), {8, 0}
    )


MISUSES = """
import asyncio, os

def forks(episode):
    if not (pid := os.fork()):
        try:
            episode.once(int)
        except RuntimeError:
            os._exit(7)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) + episode.once(int)

async def forgets_to_await(episode):
    return len(f"{episode.once(int)}")

async def cancels(episode):
    asyncio.create_task(episode.once(int)).cancel()
    return 1

def solve(episode):
    return [forks, forgets_to_await, cancels][episode.index](episode)
"""


@pytest.mark.expect_log("never awaited")
async def test_a_misuse_of_once_neither_hangs_nor_passes_for_a_result(fake_url, run, tmp_path):
    (tmp_path / "misuses.py").write_text(MISUSES)
    episodes = partial(Episodes, config=WorkerConfig(agent=f"{tmp_path}/misuses.py:solve"))
    async with (
        serving(fake_url, run, Generate(StubEngine()), episodes),
        Pipeline(fake_url, run) as pipe,
    ):
        group = await pipe.generate("Hi", Sampling(n=3), stages=["episode"], timeout=60)
    assert [sample.reward for sample in group.samples] == [7, None, 1]
    assert "never awaited" in group.samples[1].error.message
    assert "error" not in group.row()
