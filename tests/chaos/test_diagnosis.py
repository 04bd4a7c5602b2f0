"""The diagnosis names each fault of the chaos runs while it is held, and nothing in a healthy run.

The faults come one at a time. Failovers are checked in test_chaos.py.
"""

import asyncio
import math
import random
from contextlib import asynccontextmanager, nullcontext

import pytest

from pipeline import Pipeline, Sampling
from pipeline.streams import admin
from pipeline.streams.transport.connection import Connection
from tests.chaos import actors
from tests.chaos.fleet import EPISODE_FAULTS, JUDGE_FAULTS, PROCESS_FAULTS, STUB_FAULTS
from tests.chaos.harness import running_fleet
from tests.chaos.observer import Observer
from tests.chaos.workload import POISON_PROMPT, RUN, Workload, read_json, write_json
from tests.support.deployments import Single
from tests.support.processes import until

# By fault, the kind of problem and its stage. Some problems linger, so those of one kind are far apart.
WITH_JOBS = {
    "stop judge": ("service_away", "reward"),
    "drop_replies": ("redis_interrupted", None),
    "freeze generate": ("worker_silent", "generate"),
    "freeze reward": ("worker_silent", "reward"),
    "sicken generate": ("worker_sick", "generate"),
    "freeze produce": ("producer_gone", None),
    "limit judge": ("service_away", "reward"),
    "kill generate": ("worker_silent", "generate"),
    "sicken reward": ("worker_sick", "reward"),
    "kill reward": ("worker_silent", "reward"),
    "kill produce": ("producer_gone", None),
    "freeze train": ("trainer_gone", None),
}
WITH_PACED_EPISODES = {
    "restart": ("redis_interrupted", None),
    "stop tool": ("service_away", "episode"),
    "freeze episode": ("worker_silent", "episode"),
    "kill episode": ("worker_silent", "episode"),
    "kill train": ("trainer_gone", None),
    "sicken episode": ("worker_sick", "episode"),
    "terminate generate": ("no_worker", "generate"),
    "terminate episode": ("no_worker", "episode"),
    "limit tool": ("service_away", "episode"),
}
ALONE = {  # these need no flow of jobs, or bring their own
    "slow generate": ("worker_slow", "generate"),
    "cut_connections": ("redis_interrupted", None),
    "unmount store": ("weight_store", None),
    "freeze reference": ("worker_silent", "reference"),
    "kill reference": ("worker_silent", "reference"),
    "fill_memory": ("redis_full", None),
    "hang store": ("weight_store", None),
    "throttle": ("redis_interrupted", None),
    "poison generate": ("dead_letters", None),
    "restart_empty": ("redis_lost_data", None),
}
# Nothing is wrong when one worker of several leaves in good order, or while another producer feeds the run.
HIT_EVERYONE = ("terminate generate", "terminate episode", "kill produce", "freeze produce")
PATIENCE = 60  # seconds


def test_every_fault_has_a_name():
    faults = {*Single.faults, *PROCESS_FAULTS, *JUDGE_FAULTS, *STUB_FAULTS, *EPISODE_FAULTS}
    assert faults == {*WITH_JOBS, *WITH_PACED_EPISODES, *ALONE}


@pytest.mark.slow
@pytest.mark.parametrize("names", [WITH_JOBS, WITH_PACED_EPISODES, ALONE], ids=["jobs", "episodes", "alone"])
async def test_each_fault_is_named_while_it_is_held_and_not_for_ever(program, tmp_path, monkeypatch, names):
    monkeypatch.setattr("tests.chaos.fleet.RANK_LEASES", 2)
    episodes = names is WITH_PACED_EPISODES
    workload = Workload(jobs=0, long_tokens=200, large=[], poison=[], episodes=episodes, paced=episodes)
    async with (
        Single(program, tmp_path) as redis,
        running_fleet(redis, tmp_path, workload, None, lease=1.0) as fleet,
        Observer(redis.url).watching() as observer,
        nullcontext() if names is ALONE else repeating(lambda: allow_more(tmp_path)),
    ):
        for fault, (kind, stage) in names.items():
            await check_named(fault, kind, stage, redis, fleet, observer)
        await expect(observer, lambda problems: not problems, "a problem stays after its fault")


@pytest.mark.slow
@pytest.mark.parametrize(("jobs", "episodes"), [(600, False), (20, True)], ids=["jobs", "paced episodes"])
async def test_nothing_is_named_in_a_healthy_run(program, tmp_path, jobs, episodes):
    workload = Workload(jobs, long_tokens=600, large=[], poison=[], episodes=episodes, paced=episodes)
    async with (
        Single(program, tmp_path) as redis,
        running_fleet(redis, tmp_path, workload, None, lease=10.0),  # which a busy machine does not outlast
        Observer(redis.url).watching() as observer,
    ):
        write_json(tmp_path / "quota", jobs)
        await until(lambda: actors.progress(tmp_path, "outcomes") == jobs, 4 * PATIENCE)
    assert observer.named == {}


async def check_named(fault, kind, stage, redis, fleet, observer):
    """Hold a fault until the diagnosis names it, with its stage and with the worker that it has hit."""

    def texts(problems):
        return " ".join(one.text for one in problems if one.kind == kind and stage in (None, one.stage))

    await expect(observer, lambda problems: not texts(problems), f"{kind} is there before {fault}")
    async with holding(fault, redis, fleet, observer) as victim:

        def is_named(problems):
            return f"-{victim()}-" in texts(problems) if kind.startswith("worker_") else texts(problems)

        await expect(observer, is_named, f"{fault} is not named as {kind}")


async def expect(observer, condition, complaint):
    try:
        await until(lambda: condition(observer.problems), PATIENCE)
    except TimeoutError:
        pytest.fail(f"{complaint}: {observer.problems}")


@asynccontextmanager
async def holding(fault, redis, fleet, observer):
    """Keep up a fault for the block. One that is over in an instant is repeated."""
    if fault in ("restart", "restart_empty"):
        redis.master.kill()
        await expect(observer, is_unreachable, "a Redis that is down is not named")
        await getattr(redis, fault)()
        yield
    elif fault == "throttle":  # which slows only those who have much to send
        await redis.throttle(math.inf)
        await submit(redis, list(range(60_000)))
        yield
        await redis.throttle(0)
    elif fault in redis.faults:
        async with repeating(getattr(redis, fault)):
            yield
    elif fault == "poison generate":
        await submit(redis, POISON_PROMPT)
        yield
        async with Connection(redis.url, RUN) as connection:
            for dead_letter in await admin.dead_letters(connection):
                await admin.remove_dead_letter(connection, dead_letter)
    elif fault == "slow generate":  # one job at a time, or its batch would grow until its tokens/s are usual
        async with (
            Pipeline(redis.url, RUN) as pipe,
            fleet.hold(fault, random.Random(0)) as victim,
            repeating(lambda: pipe.generate([1], Sampling(max_tokens=400, ignore_eos=True))),
        ):
            yield victim
    else:
        async with fleet.hold(fault, random.Random(0), everyone=fault in HIT_EVERYONE) as victim:
            yield victim


def is_unreachable(problems):
    return [one.kind for one in problems] == ["redis_unreachable"]


async def submit(redis, prompt):
    async with Pipeline(redis.master.url, RUN) as pipe:  # not through the proxy
        await pipe.submit(prompt, Sampling(max_tokens=1))


async def allow_more(folder):
    """Let the producers submit ten more jobs, unless many are still in flight."""
    quota = read_json(folder / "quota", 0)
    if quota < actors.progress(folder, "outcomes") + 60:
        write_json(folder / "quota", quota + 10)


@asynccontextmanager
async def repeating(action):
    """Do `action` four times a second during the block, and let the last one end."""
    is_over = False

    async def repeat():
        while not is_over:
            await action()
            await asyncio.sleep(0.25)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(repeat())
        yield
        is_over = True
