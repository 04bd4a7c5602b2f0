"""The history that workers keep in Redis."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest

from pipeline import Group, InvalidRequest, Pipeline, Sample, Sampling
from pipeline.protocol.codec import decode
from pipeline.protocol.messages import GenerateJob, Turn
from pipeline.serving.history import HistoryWriter
from pipeline.stats.tally import Mean, Tally
from pipeline.streams import history
from pipeline.streams.history import Figures, KeptJob
from pipeline.streams.queue_consumer import Delivery
from pipeline.streams.transport.connection import Connection
from tests.support.processes import until
from tests.support.serving import Scripted, serving, stubs_that_refuse_large_ids


async def kept(url, run):
    async with Connection(url, run) as connection:
        jobs = await history.read_jobs(connection, after="0-0", count=10_000)
        return list(jobs.values()), await history.read_intervals(connection)


def totals(intervals, owner):
    return Tally.merged(one.tallies[owner] for one in intervals if owner in one.tallies)


def ended(body=b"x"):
    return Delivery("1-0", 1, "id", "results", "", body, "", "", b"", alone=False, pinned=False)


async def test_each_job_is_kept_once_as_it_ended_and_outlives_its_commit(url, run):
    sampling = Sampling(n=2, max_tokens=5)
    async with Pipeline(url, run) as pipe, serving(url, run, *stubs_that_refuse_large_ids(), lease=0.4):
        for id in "abc":
            await pipe.submit([1], sampling, id=id, stages=["generate", "reference"])
        awaited = await pipe.generate([2], sampling, id="mine")
        with pytest.raises(InvalidRequest):
            await pipe.generate([1], completion_ids=[[10**9]], id="bad")
        batch = await anext(pipe.results(groups=3))
        await batch.commit()

        async def has_all_tokens():
            return sum(interval.tokens for interval in (await kept(url, run))[1]) == 40

        await until(has_all_tokens)

    jobs, intervals = await kept(url, run)
    by_id = {job.id: job for job in jobs}
    assert sorted((job.owner, job.id, job.code) for job in jobs) == [
        ("clients", "bad", "invalid_request"),
        ("clients", "mine", ""),
        *(("trainer", id, "") for id in "abc"),
    ]
    assert all(decode(by_id[group.id].body, Group) == group for group in (*batch.groups, awaited))
    assert totals(intervals, "trainer").metrics() | {"regenerated": 0} == batch.metrics
    assert totals(intervals, "clients").metrics()["failed"] == 0.5


async def test_the_oldest_go_first_and_the_budget_holds(server):
    budget = 1 << 18
    figures = Figures(tallies={"trainer": Tally.of([Group(id="a", prompt="a")])})
    async with Connection(server.url, "run") as connection:
        for number in range(100):
            job = KeptJob("trainer", str(number), bytes(budget if number == 98 else 20_000), "", "")
            await history.keep(connection, figures, [job], max_bytes=budget)
    jobs, intervals = await kept(server.url, "run")
    assert [int(job.id) for job in jobs] == [*range(87, 98), 99]
    assert totals(intervals, "trainer").means["failed"].count == 100
    keys = server.client.keys()
    assert sum(server.client.memory_usage(key, samples=0) for key in keys) < 1.1 * budget
    assert all(0 < server.client.ttl(key) <= 24 * 3600 for key in keys)


async def test_old_figures_go_too(url, run, monkeypatch):
    monkeypatch.setattr(history, "INTERVAL_SECONDS", 1)
    async with Connection(url, run) as connection:
        for tokens in (1, 2):
            await history.keep(connection, Figures(tokens=tokens), [], max_bytes=32 * 60)
            await asyncio.sleep(1.01 * (tokens == 1))
    assert [interval.tokens for interval in (await kept(url, run))[1]] == [2]


async def test_a_reward_part_for_each_job_does_not_push_out_the_figures(any_url, run, monkeypatch):
    monkeypatch.setattr(history, "INTERVAL_SECONDS", 10**9)
    async with Connection(any_url, run) as connection:
        for job in range(20):
            parts = {"all": job, **{f"test {job}.{number}": 1 for number in range(20)}}
            tally = Tally.of([Group(id="a", prompt="a", samples=[Sample(reward=job, rewards=parts)])])
            await history.keep(connection, Figures(tallies={"trainer": tally}), [], max_bytes=32 * 8000)
    metrics = totals((await kept(any_url, run))[1], "trainer").metrics()
    assert (metrics["reward"], metrics["reward/all"]) == (9.5, 9.5)
    assert sum(name.startswith("reward/") for name in metrics) == 64


@pytest.mark.parametrize(("size", "copies"), [(100, 512), (3 << 20, 3)])
async def test_a_flood_is_counted_whole_and_copied_in_part(any_url, run, size, copies):
    async with Connection(any_url, run) as connection:
        writer = HistoryWriter(connection, 64 << 20)
        outcome, group = ended(bytes(size)), Group(id="a", prompt="a", samples=[Sample(reward=1)])
        for _ in range(2000):
            writer.add(outcome, group)
        writer.add(outcome, GenerateJob(id="turn", turn=Turn(session="s"), samples=[Sample(reward=0)]))
        await writer.send()
    jobs, intervals = await kept(any_url, run)
    assert len(jobs) == copies
    assert totals(intervals, "trainer").means["reward"] == Mean(total=2000, count=2000)


async def test_groups_do_not_push_out_failures_nor_failures_all_groups(server):
    budget = 1 << 20

    async def keep(*jobs):
        await history.keep(connection, Figures(), jobs, max_bytes=budget)
        keys = server.client.keys()
        assert sum(server.client.memory_usage(key, samples=0) for key in keys) < 1.2 * budget
        return Counter(job.code for job in (await kept(server.url, "run"))[0])

    failure, dropped = (KeptJob("trainer", "a", b"", code, "why") for code in ("worker_error", "stale"))
    large, small = (KeptJob("trainer", "a", bytes(size), "", "") for size in (100_000, 200))
    async with Connection(server.url, "run") as connection:
        assert await keep(*[failure, dropped] * 5, *[large] * 30) == {"worker_error": 5, "": 9}
        assert await keep(*[failure] * 500) == {"worker_error": 76, "": 7}
        await keep(*[failure, *[small] * 16] * 400)  # a failure in each node of the stream


@pytest.mark.parametrize(("prompt", "shown"), [("Why?", "Why?"), ("x" * 20_000, None)], ids=["short", "long"])
async def test_a_failure_passes_the_rate_limit_and_a_large_one_loses_its_samples(any_url, run, prompt, shown):
    job = Group(id="a", prompt=prompt, samples=[Sample(reward=1)])
    async with Connection(any_url, run) as connection:
        writer = HistoryWriter(connection, 64 << 20)
        for size, code in [(9 << 20, ""), (1, ""), (2 << 20, "worker_error"), (1, "worker_error")]:
            writer.add(replace(ended(bytes(size)), code=code, message=code and "No."), job)
        await writer.send()
    _, large, small = (await kept(any_url, run))[0]
    assert (large.message, small.message, small.body) == ("No. (Its samples are not kept.)", "No.", bytes(1))
    assert (decode(large.body, Group).prompt if large.body else None) == shown


async def test_it_can_be_turned_off(server):
    async with Pipeline(server.url) as pipe, serving(server.url, "default", Scripted(), history_mib=0):
        await pipe.generate([1])
    assert server.client.keys("*history*") == []


async def test_it_takes_little_of_a_small_server_and_nothing_of_a_full_one(server):
    server.client.config_set("maxmemory", 16 << 20)
    async with Pipeline(server.url) as pipe, serving(server.url, "default", Scripted()):
        for _ in range(40):
            await pipe.generate([1], meta={"padding": "x" * 100_000})
    jobs, _ = await kept(server.url, "default")
    assert len(jobs) == 5

    server.client.config_set("maxmemory", 1)
    async with Connection(server.url, "full") as connection:
        await history.keep(connection, Figures(tokens=1), [], max_bytes=1 << 20)
    assert await kept(server.url, "full") == ([], [])
