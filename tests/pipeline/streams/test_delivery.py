"""The delivery protocol, on fakeredis and on a real server."""

import asyncio
import logging
import time
from dataclasses import replace

import msgpack
import pytest

from pipeline import (
    BlockingPipeline,
    DeadLettered,
    InvalidRequest,
    JobTimeout,
    NoWorkers,
    Pipeline,
    Sampling,
    WorkerError,
)
from pipeline.protocol.codec import decode
from pipeline.protocol.status import WorkerInfo
from pipeline.streams.job_queue import EncodedJob, JobQueue
from pipeline.streams.queue_consumer import Checkpoint, QueueConsumer, take_paced
from pipeline.streams.transport.connection import Connection
from tests.support.processes import until
from tests.support.serving import Scripted, serving, state, stub_tokens, stubs

SHORT = Sampling(n=2, max_tokens=3)


@pytest.fixture
async def pipe(url, run):
    async with Pipeline(url, run) as pipe:
        yield pipe


@pytest.fixture
async def connection(url, run):
    async with Connection(url, run) as connection:
        yield connection


async def drain(pipe, groups=8):
    outcomes = []
    async for batch in pipe.results(groups, until_empty=True):
        outcomes += batch.groups + batch.failures
        await batch.commit()
    return outcomes


async def leftovers(connection):
    """Keys that hold jobs."""
    keys = [
        key.decode().removeprefix(connection.prefix)
        for key in await connection.redis.keys(f"{connection.prefix}*")
    ]
    streams = [key for key in keys if key.startswith(("stage:", "reply:", "backlog"))]
    full = [key for key in streams if await connection.redis.xlen(connection.prefix + key)]
    return full + [key for key in keys if key.startswith(("ledger:", "load:"))]


async def test_a_job_visits_its_stages_with_its_meta(url, run, pipe):
    meta = {"answer": "007", "big": 10**30, "nested": [{"x": None}]}
    async with serving(url, run, *stubs()):
        group = await pipe.generate("hi", SHORT, meta=meta, stages=["generate", "reference"])
        scores = await pipe.score(group.prompt_ids, [sample.token_ids for sample in group.samples])
    assert group.meta == meta
    assert [sample.token_ids for sample in group.samples] == stub_tokens(group)
    assert scores == [sample.ref_logprobs for sample in group.samples] == [s.logprobs for s in group.samples]


async def test_rollouts_made_elsewhere_keep_their_rewards_and_logprobs(url, run, pipe):
    await pipe.submit([1], completion_ids=[[5, 6], [7]], rewards=[0.1, None], logprobs=[[-0.1, -0.2], [-0.3]])
    async with serving(url, run, *stubs()):
        [group] = await drain(pipe)
    assert [(s.reward, s.logprobs, len(s.ref_logprobs)) for s in group.samples] == [
        (0.1, [-0.1, -0.2], 2),
        (None, [-0.3], 1),
    ]


async def test_jobs_before_any_worker_all_run_and_redis_returns_to_idle(url, run, pipe, connection):
    ids = [await pipe.submit([1], SHORT, stages=["generate", "reference"]) for _ in range(20)]
    async with serving(url, run, *stubs()):
        assert sorted(group.id for group in await drain(pipe)) == sorted(ids)
    assert await leftovers(connection) == []


@pytest.mark.expect_log("is already known")
async def test_submit_is_idempotent_even_after_the_commit(url, run, pipe):
    async with serving(url, run, role := Scripted()):
        await asyncio.gather(*(pipe.submit([1], id="q") for _ in range(3)))
        assert len(await drain(pipe)) == 1
        await pipe.submit([1], id="q")
        assert await drain(pipe) == []
    assert role.begun == ["q"]


async def test_a_known_id_with_another_prompt_is_refused_even_after_the_commit(url, run, pipe):
    async with serving(url, run, role := Scripted()):
        await pipe.submit("2 + 2 =", id="q")
        for prompts in (["2 + 2 ="], []):
            with pytest.raises(InvalidRequest, match="'q', with another prompt"):
                await pipe.submit("3 + 5 =", id="q")
            assert [group.prompt for group in await drain(pipe)] == prompts
    assert role.begun == ["q"]


async def test_the_digests_of_prompts_go_when_their_ids_do(connection, monkeypatch):
    monkeypatch.setattr("pipeline.streams.job_queue.REMEMBERED_IDS", 1)
    queue = JobQueue(connection)
    await queue.submit([EncodedJob(id, "", 1, b"x", prompt_digest="0") for id in "abcd"], 9, 9)
    await queue.forget(["a"])
    await queue.commit(["b", "c"])
    kept = [await connection.redis.hkeys(connection.prefix + key) for key in ("prompts", "prompts:done")]
    assert kept == [[b"d"], [b"c"]]


@pytest.mark.slow
async def test_a_healthy_job_of_ten_leases_runs_once(url, run, pipe):
    roles = Scripted(), Scripted()
    async with serving(url, run, *roles, lease=0.4):
        await pipe.generate([1], id="long", meta={"seconds": 4})
    assert roles[0].begun + roles[1].begun == ["long"]


async def test_of_workers_that_differ_the_first_to_join_stays(url, run, connection):
    workers = [QueueConsumer(connection, "stage:generate", 30) for _ in range(6)]
    conflicts = await asyncio.gather(
        *(worker.register(WorkerInfo(model="ab"[i % 2]), ["model"]) for i, worker in enumerate(workers))
    )
    assert [conflict is None for conflict in conflicts] in ([True, False] * 3, [False, True] * 3)
    assert (
        await QueueConsumer(connection, "stage:generate", 30).register(WorkerInfo(model=None), ["model"])
        is None
    )
    assert len((await state(url, run))["workers"]) == 4


async def test_closing_ends_a_burst_that_is_not_yet_encoded(url, run):
    async with Pipeline(url, run) as pipe:
        calls = [asyncio.create_task(pipe.generate([1], SHORT)) for _ in range(1000)]
        await asyncio.sleep(0)
    errors = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 30)
    assert set(map(str, errors)) == {"the pipeline was closed"}
    assert (await state(url, run))["stages"]["generate"]["backlog"] == 0


async def test_a_silent_worker_loses_its_job_and_is_fenced(url, run, pipe, connection):
    await pipe.submit([1], id="q")
    zombie = QueueConsumer(connection, "stage:generate", 0.2)
    successor = QueueConsumer(connection, "stage:generate", 30)
    [old] = await take_paced(zombie, 1, version=0)
    [new] = await until(lambda: successor.take(1))
    assert await zombie.renew(WorkerInfo()) == [old]
    await zombie.finish([replace(old, code="worker_error", message="late")])
    assert await successor.renew(WorkerInfo()) == []
    await successor.finish([new, new])
    assert [type(outcome).__name__ for outcome in await drain(pipe)] == ["Group"]


@pytest.mark.parametrize("call", ["finish", "save", "release"])
async def test_a_late_call_of_an_earlier_attempt_is_fenced_at_the_same_worker(call, pipe, connection):
    await pipe.submit([1], id="q")
    worker = QueueConsumer(connection, "stage:generate", 30)
    [old] = await take_paced(worker, 1, version=0)
    await worker.release(old, count_attempt=True)
    [new] = await worker.take(1)
    assert (new.entry, new.attempt) == (old.entry, old.attempt + 1)

    if call == "finish":
        await worker.finish([replace(old, code="worker_error", message="late")])
    elif call == "save":
        assert await worker.save([Checkpoint(old, 0, b"late", None)]) == [-1]
    else:
        await worker.release(old, count_attempt=False)

    assert await worker.renew(WorkerInfo()) == []
    await worker.finish([new])
    assert [type(outcome).__name__ for outcome in await drain(pipe)] == ["Group"]


async def test_a_job_that_keeps_killing_workers_is_dead_lettered(url, run, pipe, connection, monkeypatch):
    waiting = asyncio.create_task(pipe.generate([1]))
    for _ in range(2):
        await until(lambda: take_paced(QueueConsumer(connection, "stage:generate", 0.05), 1, version=0))
    monkeypatch.setattr("pipeline.serving.worker._MAX_ATTEMPTS", 2)
    async with serving(url, run, role := Scripted()):
        with pytest.raises(DeadLettered):
            await waiting
    assert role.begun == []
    status = await state(url, run)
    assert (status["dead_letters"], status["stages"]["generate"]["failed"]) == (1, 1)


async def test_releasing_a_job_costs_no_attempt(pipe, connection):
    await pipe.submit([1])
    for _ in range(4):
        worker = QueueConsumer(connection, "stage:generate", 30, max_attempts=2)
        assert [delivery.attempt for delivery in await take_paced(worker, 1, version=0)] == [1]
        await worker.leave()


async def test_a_worker_takes_only_as_many_jobs_as_it_has_free_slots(url, run, pipe):
    for _ in range(6):
        await pipe.submit([1], meta={"seconds": 60})
    async with serving(url, run, first := Scripted(slots=2)):
        await until(lambda: len(first.begun) == 2)
        async with serving(url, run, second := Scripted(slots=3)):
            await until(lambda: len(second.begun) == 3)
            assert (await state(url, run))["stages"]["generate"]["backlog"] == 1


async def test_jobs_that_are_slow_to_decode_take_their_slots_first(url, run, pipe, monkeypatch):
    async def decode_slowly(body, kind):
        await asyncio.sleep(0.1)
        return decode(body, kind)

    monkeypatch.setattr("pipeline.serving.jobs.decode_async", decode_slowly)
    role = Scripted()
    role.free_slots = lambda held: 2 - len(role.begun)  # as an engine, it counts the jobs that reached it
    for _ in range(6):
        await pipe.submit([1], meta={"seconds": 60})
    async with serving(url, run, role):
        await until(lambda: len(role.begun) >= 2)
        assert (await state(url, run))["stages"]["generate"]["backlog"] == 4


async def test_draining_finishes_what_is_held_and_takes_no_more(url, run, pipe):
    await pipe.submit([1], id="held", meta={"seconds": 0.5})
    async with serving(url, run, role := Scripted(slots=1)) as [worker]:
        await until(lambda: role.begun)
        worker.drain()
        await pipe.submit([1], id="later")
        batch = await anext(pipe.results())
    assert [group.id for group in batch.groups] == role.begun == ["held"]


@pytest.mark.parametrize("budget", [{"max_jobs": 2}, {"max_bytes": 12_000}])
async def test_submit_waits_while_the_budget_is_spent(url, run, budget):
    async with Pipeline(url, run, **budget) as pipe, serving(url, run, Scripted()):
        prompt = [1] * 1200  # about 5,000 bytes
        await pipe.submit(prompt)
        await pipe.submit(prompt)
        third = asyncio.create_task(pipe.submit(prompt))
        assert not (await asyncio.wait([third], timeout=0.3))[0]
        await anext(pipe.results())
        await third


async def test_a_timeout_cancels_the_job_and_frees_the_worker(url, run, pipe, connection):
    async with serving(url, run, role := Scripted(slots=1), lease=0.4):
        with pytest.raises(JobTimeout):
            await pipe.generate([1], id="slow", meta={"seconds": 60}, timeout=0.5)
        await pipe.generate([1])
    assert role.cancelled == ["slow"]
    await pipe.__aexit__()
    assert await leftovers(connection) == []


async def test_the_replies_of_a_vanished_client_expire(url, run, connection):
    queue = JobQueue(connection, "gone", lifetime=1)
    await queue.submit([EncodedJob("a", "generate", 1, b"junk")], 10, 100)
    async with serving(url, run, Scripted()):
        assert await until(queue.read)
    await asyncio.sleep(1.1)
    assert await leftovers(connection) == []


@pytest.mark.expect_log("no live reference worker")
@pytest.mark.slow
async def test_a_stage_without_workers_is_logged_and_then_raises(url, run, caplog):
    async with Pipeline(url, run, worker_timeout=2.6, reply_ttl=2) as pipe, serving(url, run, Scripted()):
        with caplog.at_level(logging.WARNING), pytest.raises(NoWorkers, match="reference"):
            await pipe.generate([1], stages=["generate", "reference"])
    assert "no live reference worker" in caplog.text


async def test_a_consumer_also_learns_of_a_missing_worker(url, run):
    async with Pipeline(url, run, worker_timeout=0.1, lease=1) as pipe:
        await pipe.submit([1])
        with pytest.raises(NoWorkers, match="generate"):
            await anext(pipe.results())


async def test_bad_messages_fail_alone(url, run, pipe, connection):
    wrong = {"v": 1, "id": "nan", "prompt_ids": [1], "sampling": {"temperature": float("nan")}}
    bodies = {"junk": b"\xc1", "future": msgpack.packb({"v": 99}), "nan": msgpack.packb(wrong)}
    await JobQueue(connection).submit(
        [EncodedJob(id, "generate", 1, body) for id, body in bodies.items()], 9, 99
    )
    await connection.redis.xadd(f"{connection.prefix}stage:generate", {"stray": "entry"})
    await pipe.submit([1], id="good")
    async with serving(url, run, Scripted(), lease=1):
        codes = {outcome.id: getattr(outcome, "code", None) for outcome in await drain(pipe)}
    assert codes == {
        "junk": "bad_message",
        "future": "unknown_format",
        "nan": "invalid_request",
        "good": None,
    }


@pytest.mark.expect_log("job .* failed")
async def test_a_bug_in_a_role_fails_one_job(url, run, pipe):
    async with serving(url, run, Scripted(), lease=1):
        with pytest.raises(WorkerError, match="boom"):
            await pipe.generate([1], meta={"raise": "boom"})
        assert (await pipe.generate([1])).samples


async def test_an_uncommitted_batch_comes_again(url, run, pipe):
    async with serving(url, run, Scripted()):
        for id in "abcd":
            await pipe.submit([1], id=id)
        async with Pipeline(url, run) as trainer:
            batches = trainer.results(groups=2)
            first, second = await anext(batches), await anext(batches)
            await first.commit()
        assert {group.id for group in await drain(pipe)} == {group.id for group in second.groups}


@pytest.mark.slow
async def test_a_busy_trainer_keeps_its_batch(url, run, pipe):
    async with serving(url, run, Scripted()), Pipeline(url, run, lease=0.4) as trainer:
        await trainer.submit([1])
        await anext(trainer.results())
        time.sleep(1)
        with pytest.raises(JobTimeout):
            await anext(pipe.results(timeout=0.1))


async def test_the_blocking_wrapper_offers_the_same_calls(url, run):
    def use():
        with BlockingPipeline(url, run) as pipe:
            group = pipe.generate("hi", SHORT)
            pipe.submit("hi", SHORT, id="q")
            batch = next(pipe.results())
            batch.commit()
            return group, pipe.score([1], [[16]]), batch, list(pipe.results(until_empty=True))

    async with serving(url, run, *stubs()):
        group, scores, batch, rest = await asyncio.to_thread(use)
    assert (len(group.samples), scores, batch.groups[0].id, rest) == (2, [[-0.25]], "q", [])


async def test_large_messages_pass(url, run, pipe):
    prompt = [0x0A0D0A0D] * 300_000
    async with serving(url, run, Scripted()):
        assert (await pipe.generate(prompt)).prompt_ids == prompt


@pytest.mark.slow
async def test_ten_thousand_awaits_share_a_few_connections(server, run):
    async with Pipeline(server.url, run) as pipe, serving(server.url, run, Scripted(slots=256)):
        groups = await asyncio.gather(*(pipe.generate([i]) for i in range(10_000)))
        assert server.client.info("stats")["total_connections_received"] < 16
    assert [group.prompt_ids for group in groups] == [[i] for i in range(10_000)]
