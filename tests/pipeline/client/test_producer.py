"""Submitting at real sizes: what a job is charged, what is refused, and what waiting costs."""

import asyncio
import re
import threading
import time

import numpy
import pytest

from pipeline import InvalidRequest, NoWorkers, Pipeline, Sample, Sampling
from pipeline.client import jobs as job_encoder
from pipeline.client import pipeline as pipeline_module
from pipeline.client.producer import JOBS_PER_CHECK
from pipeline.protocol.status import WorkerInfo
from pipeline.streams import admin
from pipeline.streams.job_queue import EncodedJob, JobQueue
from pipeline.streams.queue_consumer import QueueConsumer
from pipeline.streams.transport.client import Client
from pipeline.streams.transport.connection import MAX_COMMAND_BYTES, Connection
from tests.support.processes import until
from tests.support.serving import Scripted, listening, serving, state

REAL_RUN = Sampling(n=16, max_tokens=32_768)
UP_TO_THE_CONTEXT = 1 << 24


@pytest.fixture
def commands(monkeypatch):
    """The arguments of every command that is sent through a pool."""
    sent, execute = [], Client.execute_command

    def record(client, *arguments, **options):
        sent.append(arguments)
        return execute(client, *arguments, **options)

    monkeypatch.setattr(Client, "execute_command", record)
    return sent


async def backlog(url, run):
    return (await state(url, run))["stages"]["generate"]["backlog"]


async def report_context(url, run, context):
    async with Connection(url, run) as connection:
        await QueueConsumer(connection, "stage:generate", 30).register(WorkerInfo(context=context), [])


async def test_two_thousand_long_groups_are_submitted_without_waiting(any_url, run):
    async with Pipeline(any_url, run, wait_when_full=False) as pipe:
        await asyncio.gather(*(pipe.submit([1] * 500, REAL_RUN) for _ in range(2000)))
    assert await backlog(any_url, run) == 2000


class Filling(Scripted):
    """Makes every sample as long as it may be, with all of its top logprobs."""

    async def handle(self, job, context):
        tokens, top = job.sampling.max_tokens, job.sampling.top_logprobs
        logprobs = numpy.full(tokens, -0.5, numpy.float32)
        sample = Sample(
            token_ids=numpy.ones(tokens, numpy.int32),
            text=" word" * tokens,
            logprobs=logprobs,
            kept_logmass=logprobs,
            ref_logprobs=logprobs,
            top_token_ids=numpy.ones((tokens, top), numpy.int32),
            top_logprobs=numpy.full((tokens, top), -0.5, numpy.float32),
        )
        job.samples = [sample] * job.sampling.n
        return job


@pytest.mark.slow
async def test_a_real_group_with_twenty_top_logprobs_has_a_result(server, run):
    async with Pipeline(server.url, run) as pipe, serving(server.url, run, Filling()):
        group = await pipe.generate([1], Sampling(n=16, max_tokens=32_768, top_logprobs=20))
    assert [sample.num_tokens for sample in group.samples] == [32_768] * 16
    assert group.samples[-1].top_logprobs[-1] == [-0.5] * 20


async def test_the_max_tokens_that_a_refusal_names_has_a_result(any_url, run, monkeypatch):
    monkeypatch.setattr("pipeline.protocol.limits.MESSAGE_BYTES", 1 << 20)
    async with Pipeline(any_url, run) as pipe, serving(any_url, run, Filling()):
        with pytest.raises(InvalidRequest, match=r"max_tokens = 1,4\d\d fits") as refusal:
            await pipe.generate([1], Sampling(n=4, max_tokens=1500, top_logprobs=20))
        fitting = int(str(refusal.value).split()[-2].replace(",", ""))
        group = await pipe.generate([1], Sampling(n=4, max_tokens=fitting, top_logprobs=20))
    assert group.samples[0].num_tokens == fitting


@pytest.mark.parametrize(
    ("context", "sampling", "fits"),
    [
        (None, Sampling(n=16, max_tokens=32_768, top_logprobs=60), True),
        (None, Sampling(n=16, max_tokens=32_768, top_logprobs=64), False),
        (None, Sampling(n=1024, max_tokens=32_768), False),
        (None, Sampling(n=64, max_tokens=UP_TO_THE_CONTEXT), True),
        (2048, Sampling(n=1024, max_tokens=UP_TO_THE_CONTEXT), True),
        (32_768, Sampling(n=1024, max_tokens=UP_TO_THE_CONTEXT), False),
        (10 << 20, Sampling(n=16, max_tokens=UP_TO_THE_CONTEXT), True),
        (10 << 20, Sampling(n=16, max_tokens=UP_TO_THE_CONTEXT, ignore_eos=True), False),
        (10 << 20, Sampling(n=16, max_tokens=1 << 20), False),
    ],
)
async def test_what_cannot_fit_is_refused_at_submission(any_url, run, context, sampling, fits):
    if context:
        await report_context(any_url, run, context)
    async with Pipeline(any_url, run) as pipe:
        if fits:
            await pipe.submit([1], sampling)
        else:
            with pytest.raises(InvalidRequest, match=f"n = {sampling.n}, max_tokens.*256 MiB") as refusal:
                await pipe.submit([1], sampling)
            assert refusal.value.code == "too_large"
    assert await backlog(any_url, run) == fits


async def test_scores_that_cannot_fit_are_refused_at_submission(any_url, run, monkeypatch):
    monkeypatch.setattr("pipeline.protocol.limits.MESSAGE_BYTES", 1 << 20)
    async with Pipeline(any_url, run) as pipe:
        with pytest.raises(InvalidRequest, match="completions of 200,000 tokens"):
            await pipe.score([1], [[1] * 100_000] * 2)
        with pytest.raises(InvalidRequest, match="this prompt"):
            await pipe.generate([1] * 10_000, score_prompt=20)


async def test_only_large_messages_are_coded_off_the_event_loop(any_url, run, monkeypatch):
    on_the_loop = []

    def watch(function):
        def watched(*arguments):
            on_the_loop.append(threading.current_thread() is threading.main_thread())
            return function(*arguments)

        return watched

    for module, name in (job_encoder, "wrap"), (pipeline_module, "decode_outcome"):
        monkeypatch.setattr(module, name, watch(getattr(module, name)))
    async with Pipeline(any_url, run) as pipe, serving(any_url, run, Scripted()):
        await pipe.generate([1])
        await pipe.generate([1] * 100_000)
    assert on_the_loop == [True, True, False, False]


async def test_commands_are_bounded_in_bytes_and_arguments(server, run, commands):
    small = [EncodedJob(str(number), "generate", 1, b"") for number in range(5000)]
    large = [EncodedJob(f"large{number}", "generate", 1, bytes(1 << 20)) for number in range(10)]
    ids = [job.id for job in small + large]
    server.client.mset({f"rollstream:{{{run}}}:{number}": 1 for number in range(5000)})
    async with Connection(server.url, run) as connection:
        queue = JobQueue(connection)
        assert await queue.submit(small + large, 5007, 1 << 30) == [True] * 5007
        assert list((await queue.locate(ids)).values()) == ["stage:generate"] * 5007 + ["unknown"] * 3
        await queue.commit(ids)
        assert await admin.delete_run(connection) > 5000
    assert server.client.keys() == []
    assert max(map(len, commands)) < 3999
    sizes = [sum(len(one) for one in command if isinstance(one, bytes)) for command in commands]
    assert max(sizes) < 1.01 * MAX_COMMAND_BYTES


async def test_a_burst_of_messages_is_sent_in_bounded_commands(server, run):
    server.client.config_set("slowlog-log-slower-than", 0)
    server.client.config_set("slowlog-max-len", 20_000)
    async with listening(server.url, run) as (channel, messages, _):
        for _ in range(5000):
            channel.post(channel.name, b"step")
        await until(lambda: len(messages) == 5000)
    logged = b" ".join(entry["command"] for entry in server.client.slowlog_get(20_000))
    omitted = [int(count) for count in re.findall(rb"\((\d+) more arguments\)", logged)]
    assert 0 < max(omitted) + 32 < 3999


async def test_large_replies_are_read_a_few_at_a_time(any_url, run):
    async with Connection(any_url, run) as connection:
        queue, counts = JobQueue(connection, "client", lifetime=30), []
        await queue.submit([EncodedJob(str(i), "", 1, bytes(1_000_000)) for i in range(9)], 9, 9)
        while sum(counts) < 9:
            replies = await queue.read()
            counts.append(len(replies))
            await queue.forget([reply.id for reply in replies])
    assert counts == [1, 4, 4]


@pytest.mark.slow
@pytest.mark.expect_log("no live generate worker")
async def test_waiting_costs_the_same_for_fifty_thousand_jobs(server, run, commands):
    async with Pipeline(server.url, run, max_jobs=50_000, reply_ttl=1) as pipe:
        await asyncio.gather(*(pipe.submit([1], id=str(number)) for number in range(50_000)))
        commands.clear()
        await until(lambda: len(commands) >= 12)  # four checks
        assert sum(map(len, commands[:12])) < 5 * JOBS_PER_CHECK

        async with Connection(server.url, run) as connection:
            await JobQueue(connection).commit([str(number) for number in range(40_000, 45_000)])
        await until(lambda: len(pipe._streamed._sent) == 45_000, 5)  # in turn, it would take 40 s


@pytest.mark.expect_log("no live generate worker")
@pytest.mark.parametrize("call", ["submit", "generate"])
async def test_all_lost_jobs_are_sent_again_in_order_once_one_is_missed(server, run, monkeypatch, call):
    monkeypatch.setattr("pipeline.client.producer.JOBS_PER_CHECK", 1)
    async with Pipeline(server.url, run, reply_ttl=1) as pipe:
        jobs = [getattr(pipe, call)([1], id=str(number)) for number in range(200)]
        calls = asyncio.gather(*jobs, return_exceptions=True)

        async def all_there():
            return await backlog(server.url, run) == 200

        await until(all_there)
        await asyncio.sleep(0.3)  # for one check
        server.client.flushall()
        await until(all_there, 10)
        async with Connection(server.url, run) as connection:
            stream = connection.prefix + ("backlog" if call == "submit" else "stage:generate")
            assert [int(job[b"id"]) for _, job in await connection.redis.xrange(stream)] == list(range(200))
    await calls


@pytest.mark.slow
@pytest.mark.expect_log("no live reference worker")
async def test_each_call_waits_its_own_time_for_a_worker_and_other_stages_go_on(any_url, run):
    async def seconds_until_refused(delay):
        await asyncio.sleep(delay)
        started = time.monotonic()
        with pytest.raises(NoWorkers, match="reference"):
            await pipe.score([1], [[1]])
        return time.monotonic() - started

    async with (
        Pipeline(any_url, run, worker_timeout=1, reply_ttl=1) as pipe,
        serving(any_url, run, Scripted()),
    ):
        served = pipe.generate([1], meta={"seconds": 2.5})
        _, *waits = await asyncio.gather(served, seconds_until_refused(0), seconds_until_refused(0.9))
    assert min(waits) >= 1


@pytest.mark.expect_log("does not answer", "no live generate worker")
def test_a_pipeline_entered_twice_keeps_its_timeout(server, run):
    pipe = Pipeline(server.url, run, redis_timeout=30)

    async def submit_through_an_outage():
        async with pipe:
            server.kill()
            submitting = asyncio.create_task(pipe.submit([1]))
            assert not (await asyncio.wait([submitting], timeout=0.2))[0]
            server.start()
            await submitting

    for _ in range(2):
        asyncio.run(submit_through_an_outage())


async def test_a_chat_that_ends_with_the_answer_is_refused_unless_it_is_continued(fake_url, run):
    chat = [{"role": "user", "content": "2 + 2 ="}, {"role": "assistant", "content": "4"}]
    async with Pipeline(fake_url, run) as pipe:
        for call in (pipe.submit, pipe.generate):
            with pytest.raises(InvalidRequest, match="continue_final_message"):
                await call(chat)
        assert await pipe.submit(chat, id="prefill", continue_final_message=True) == "prefill"
