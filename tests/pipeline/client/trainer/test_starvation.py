"""No job starves: not a slow one behind faster ones, and not a running one behind the backlog."""

import asyncio
import itertools
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from pipeline import Pipeline, QueueFull, RedisUnavailable, Sampling
from pipeline.client.trainer import consumer
from pipeline.config import WorkerConfig
from pipeline.protocol.samples import Span
from pipeline.streams.job_queue import EncodedJob, JobQueue
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import VersionRegistry
from tests.support.processes import until
from tests.support.serving import Scripted, listening, serving, state, stubs
from tests.support.trainers import OneTurn, announce, generator, submit
from workers.roles.episode import Episodes


class Slow(Scripted):
    """Ends a job "slow" once the trainer has made `steps` steps, or cannot make another without it."""

    def __init__(self, connection, stage, steps):
        super().__init__()
        self.connection, self.stage, self.steps = connection, stage, steps

    version = 2**30

    async def handle(self, job, context):
        versions = VersionRegistry(self.connection)
        start = now = await versions.current()
        job = await super().handle(job, context)
        while job.id == "slow" and now < start + self.steps:
            before = now
            await asyncio.sleep(0.2)
            now = await versions.current()
            if job.min_version and now == before:  # the trainer waits for this second attempt
                break
        job.samples[0].versions = [Span(version=start, start=0, end=1)]
        return job


@pytest.mark.parametrize(("stage", "bound", "ranks"), [("episode", 1, 1), ("generate", 2, 2)])
async def test_a_group_that_outlasts_the_bound_is_trained_on_at_its_second_attempt(
    any_url, run, stage, bound, ranks
):
    url = any_url
    async with (
        Connection(url, run) as connection,
        Pipeline(url, run) as pipe,
        Pipeline(url, run) as other,
    ):
        role = Slow(connection, stage, steps=bound + 2)
        await asyncio.gather(*(pipe.submit("a", id=str(id), stages=[stage]) for id in ["slow", *range(400)]))
        results = [one.results(groups=2, max_staleness=bound) for one in (pipe, other)[:ranks]]
        step = asyncio.gather(*map(anext, results))
        await until(lambda: pipe._consuming[0]._demand)
        batches = []
        async with serving(url, run, role):
            for version in itertools.count(1):
                batches += await step
                assert role.begun.count("slow") <= 2
                if any(group.id == "slow" for batch in batches for group in batch.groups):
                    break
                await asyncio.sleep(0.03)  # the training step
                await announce(url, run, version)
                step = asyncio.gather(*map(anext, results))
    assert Counter(role.begun).most_common(1)[0][1] == role.begun.count("slow") == 2
    assert len(role.begun) < 400  # it did not wait for the backlog
    assert {len(batch.groups) for batch in batches} == {2}
    assert max(batch.version - group.version for batch in batches for group in batch.groups) <= bound
    assert sum(batch.regenerated for batch in batches) == (await state(url, run))["counts"]["regenerated"]


AGENT = """
import time
from tests.support.agents import ask

def tool(path):
    with open(path, "a") as file:
        file.write("called\\n")

def solve(episode):
    ask(episode)
    if calls := episode.meta.get("calls"):
        episode.once(tool, calls)
        time.sleep(3)
    return 1
"""


@pytest.mark.slow
async def test_a_slow_agent_is_trained_on_and_calls_its_tool_twice_at_most(
    any_url, run, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[4]))
    (tmp_path / "agent.py").write_text(AGENT)
    calls = tmp_path / "calls"
    episodes = partial(Episodes, config=WorkerConfig(agent=f"{tmp_path}/agent.py:solve"))
    job = {"sampling": Sampling(max_tokens=1), "stages": ["episode"]}
    async with Pipeline(any_url, run) as pipe:
        results = pipe.results(groups=2, max_staleness=1)
        first = asyncio.ensure_future(anext(results))
        await until(lambda: pipe._consuming[0]._demand)
        async with serving(any_url, run, generator, episodes):
            await pipe.submit("a", id="slow", meta={"calls": str(calls)}, **job)
            await asyncio.gather(*(pipe.submit("a", **job) for _ in range(1000)))
            batch = await first
            while not (slow := [group for group in batch.groups if group.id == "slow"]):
                await announce(any_url, run, batch.version + 1)
                batch = await anext(results)
                assert not batch.dropped
    assert batch.version - slow[0].version <= 1
    assert calls.read_text().split() in (["called"], ["called"] * 2)


async def test_groups_that_ran_before_pacing_began_are_generated_again_once(url, run):
    async def all_are_ready():
        return (await state(url, run))["results"]["waiting"] == 12

    async with Pipeline(url, run) as pipe, serving(url, run, generator):
        await submit(pipe, 12)
        await until(all_are_ready)
        results = pipe.results(groups=2, max_staleness=0)
        for version in range(1, 7):
            await announce(url, run, version)
            assert [group.version for group in (await anext(results)).groups] == [version] * 2
    assert (await state(url, run))["counts"] == {"regenerated": 12}


async def test_a_group_that_can_never_be_fresh_ends_as_dropped(any_url, run, monkeypatch):
    class Outrun(Slow):
        async def handle(self, job, context):
            job = await super().handle(job, context)
            await announce(any_url, run, len(self.begun))
            return job

    monkeypatch.setattr(consumer, "_MAX_REGENERATIONS", 2)
    async with (
        Pipeline(any_url, run) as pipe,
        serving(any_url, run, lambda connection: Outrun(connection, "generate", 0)),
    ):
        await pipe.submit("a")
        batch = await anext(pipe.results(max_staleness=0))
    assert ([one.code for one in batch.dropped], batch.regenerated) == (["stale"], 2)
    assert "generated again 2 times" in batch.dropped[0].message


class TenTurns(OneTurn):
    """An episode worker whose agent takes ten turns, and saves each."""

    async def handle(self, job, context):
        for _ in range(10):
            job = await super().handle(job, context)
            await context.append(b"turn")
        return job


async def fill(server, url, run, **job):
    """Submit prompts until Redis refuses one, and return how many it took. It then stays full."""
    server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] + 1_000_000)
    async with Pipeline(url, run, wait_when_full=False) as pipe:
        for count in itertools.count():
            try:
                await pipe.submit("a", Sampling(max_tokens=1), meta={"padding": "x" * 100_000}, **job)
            except QueueFull:
                server.client.config_set("maxmemory", 1)
                return count


async def test_episodes_drain_a_redis_that_their_prompts_have_filled(server, run):
    count = await fill(server, server.url, run, stages=["episode"])
    async with serving(server.url, run, generator, TenTurns), Pipeline(server.url, run) as pipe:
        batch = await anext(pipe.results(groups=count, timeout=30))
    assert len(batch.groups) == count > 1
    assert (await state(server.url, run))["stages"]["generate"]["finished"] == 10 * count


async def test_an_evaluation_passes_the_prompts_that_have_filled_redis(server, run):
    await fill(server, server.url, run, stages=["episode"])
    async with serving(server.url, run, *stubs()), Pipeline(server.url, run) as pipe:
        evaluation = await pipe.evaluate(["a"] * 3, Sampling(max_tokens=1), stages=["generate"], timeout=60)
    assert len(evaluation.groups) == 3


async def test_the_steps_of_split_sessions_pass_a_full_redis(server, run):
    server.client.config_set("maxmemory", 1)
    async with listening(server.url, run) as (channel, messages, _):
        channel.post(channel.name, b"step")
        assert await until(lambda: messages) == [b"step"]


async def test_a_full_redis_takes_only_a_few_megabytes_of_awaited_jobs(server, run):
    server.client.config_set("maxmemory", 1)
    async with Connection(server.url, run) as connection:
        jobs = [EncodedJob(str(id), "generate", 1 << 20, b"x") for id in range(20)]
        assert len(await JobQueue(connection, "client", 60).submit(jobs, 100, 1 << 30)) == 4


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-lru"])
async def test_a_server_that_evicts_is_refused_even_if_it_forbids_config(server, run, policy):
    server.client.config_set("maxmemory-policy", policy)
    async with Pipeline(server.url, run):  # with no `maxmemory` it is never full
        server.client.config_set("maxmemory", "1gb")
    server.client.execute_command("ACL", "SETUSER", "default", "-config")
    with pytest.raises(RedisUnavailable, match=f"{policy}.*noeviction"):
        async with Pipeline(server.url, run):
            pass
