"""One fault at a time, on a real server."""

import asyncio
import json
import os
import resource
import signal
import subprocess
import threading

import pytest

from pipeline import DeadLettered, Pipeline, RedisUnavailable, Sampling, WorkerError
from pipeline.config import WorkerConfig
from pipeline.protocol.errors import EngineDied, ModelRefused
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.child import free_port
from pipeline.serving.worker import Worker
from pipeline.streams.queue_consumer import QueueConsumer
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import Announcement, VersionRegistry
from tests.support.deployments import Single
from tests.support.models import build, ids, oracle, save
from tests.support.processes import Server, rollstream, until
from tests.support.serving import Scripted, joined, listening, serving, state, stub_tokens, stubs
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate

SIXTEEN = Sampling(max_tokens=16, ignore_eos=True, seed=1)


def native(name, **options):
    return NativeEngine(ModelRunner(name, "cpu", cache_gib=0.02, **options), drafts=False)


@pytest.mark.parametrize("successor_version", [0, 1])
@pytest.mark.slow
async def test_a_worker_that_hangs_after_ten_tokens_spends_the_budget_once(
    tiny, server, run, successor_version
):
    first, successor, stuck = native(tiny(), stall_timeout=1.5), native(tiny()), threading.Event()
    forward, successor.version = first.model.forward, successor_version
    first.model.forward = lambda *step: stuck.wait() if first.report().tokens == 10 else forward(*step)
    async with Pipeline(server.url, run) as pipe, Connection(server.url, run) as connection:
        job = asyncio.create_task(pipe.generate(ids(9), SIXTEEN))
        try:
            with pytest.raises(WorkerError, match="hangs"):
                await Worker(connection, Generate(first), WorkerConfig(lease=1)).run()
        finally:
            stuck.set()
        async with serving(server.url, run, Generate(successor)):
            [sample] = (await job).samples
            assert successor.report().tokens == 6
            [unbroken] = (await pipe.generate(ids(9), SIXTEEN)).samples
    assert sample.token_ids == unbroken.token_ids
    assert sample.logprobs == pytest.approx(oracle(tiny(), ids(9), sample.token_ids), abs=1e-3)
    assert [tuple(dict(span).values()) for span in sample.versions] == [
        [(0, 0, 16)],
        [(0, 0, 10), (1, 10, 16)],
    ][successor_version]


@pytest.mark.parametrize(("how", "lease"), [(signal.SIGKILL, 1), (signal.SIGTERM, 60)])
@pytest.mark.slow
async def test_preemption_keeps_the_tokens_made_so_far(server, run, processes, how, lease):
    flags = "--engine=stub", "--step-seconds=0.1", f"--lease={lease}", "--grace=0"
    worker, successor = processes.worker(server.url, run, "generate", *flags), StubEngine()

    async def ten_tokens():
        return sum(one["tokens"] for one in (await state(server.url, run))["workers"]) >= 10

    await joined(server.url, run, 1)
    async with Pipeline(server.url, run) as pipe:
        job = asyncio.create_task(pipe.generate([1], Sampling(max_tokens=100)))
        await until(ten_tokens)
        os.kill(worker.pid, how)
        async with serving(server.url, run, Generate(successor)):
            group = await job
    assert [group.samples[0].token_ids] == stub_tokens(group)
    assert 0 < successor.report().tokens <= 94


@pytest.mark.slow
async def test_a_hybrid_survives_a_killed_worker_with_the_same_tokens(tiny, server, run, processes):
    name = tiny("qwen3_5_text")
    sampling = Sampling(n=2, max_tokens=500, ignore_eos=True, seed=1)
    worker = processes.worker(server.url, run, "generate", f"--model={name}", "--lease=1", "--threads=1")
    successor = native(name)

    async def under_way():
        return sum(one["tokens"] for one in (await state(server.url, run))["workers"]) >= 300

    await joined(server.url, run, 1)
    async with Pipeline(server.url, run) as pipe:
        job = asyncio.create_task(pipe.generate(ids(9), sampling))
        await until(under_way, 120)
        worker.kill()
        async with serving(server.url, run, Generate(successor)):
            resumed = await job
            assert 0 < successor.report().tokens < 1000
            unbroken = await pipe.generate(ids(9), sampling)
    for sample, expected in zip(resumed.samples, unbroken.samples, strict=True):
        assert sample.token_ids == expected.token_ids
        assert sample.logprobs == pytest.approx(oracle(name, ids(9), sample.token_ids), abs=1e-3)


@pytest.mark.parametrize("empty", [False, True])
@pytest.mark.slow
@pytest.mark.expect_log("does not answer")
async def test_redis_restarts(server, run, empty):
    engine, version = StubEngine(0.02), Announcement(version=3, base=3, url="", digest="")
    async with (
        Pipeline(server.url, run) as pipe,
        serving(server.url, run, lambda connection: Generate(engine, connection), lease=1),
    ):
        async with Connection(server.url, run) as connection:
            await VersionRegistry(connection).announce(version)
        await until(lambda: engine.version)
        awaited = asyncio.gather(*(pipe.generate([i], SIXTEEN) for i in range(5)))
        submitted = [await pipe.submit([i], SIXTEEN) for i in range(5)]
        results = pipe.results(groups=5, until_empty=True)
        batch = asyncio.ensure_future(anext(results))
        await until(lambda: engine.report().tokens > 20)
        server.restart(empty)
        assert [group.version for group in await awaited] == [3] * 5
        assert sorted(group.id for group in (await batch).groups) == sorted(submitted)
        assert (await state(server.url, run))["version"] == 3


async def test_a_producer_that_slept_through_many_commits_sends_nothing_again(server, run):
    async with Pipeline(server.url, run) as pipe, serving(server.url, run, role := Scripted()):
        await pipe.submit([1], id="q")
        await (await anext(pipe.results())).commit()
        server.client.delete(f"rollstream:{{{run}}}:done")  # as if later commits had pushed it out
        await until(lambda: not pipe._streamed._sent)
        await pipe.generate([1], id="later")
    assert role.begun == ["q", "later"]


@pytest.mark.expect_log("does not answer")
async def test_dropped_replies_repeat_nothing(program, tmp_path, run):
    async with Single(program, tmp_path) as redis, Pipeline(redis.url, run) as pipe:
        async with serving(redis.url, run, *stubs(), lease=1):
            for number in range(8):
                await redis.drop_replies(1 + number % 3)
                await pipe.generate([number], SIXTEEN, stages=["generate", "reference"])
        await redis.drop_replies(0)
        stages = (await state(redis.url, run))["stages"]
    assert (stages["generate"]["finished"], stages["reference"]["finished"]) == (8, 8)


async def test_a_full_redis_takes_no_job_but_drains(server, run):
    async with Pipeline(server.url, run) as pipe:
        await pipe.submit([1], SIXTEEN, id="early", stages=["generate", "reference"])
        server.client.config_set("maxmemory", 1)
        late = asyncio.create_task(pipe.submit([1]))
        async with serving(server.url, run, *stubs(0.05), lease=1):
            batch = await anext(pipe.results())
            await batch.commit()
        assert (batch.groups[0].id, late.done()) == ("early", False)
        server.client.config_set("maxmemory", 0)
        await late


@pytest.mark.expect_log("does not answer")
async def test_a_client_waits_for_a_redis_that_is_still_loading(server, run):
    for number in range(40):
        server.client.set(number, "x" * 2000)
    server.options += ["--key-load-delay", "20000", "--loading-process-events-interval-bytes", "1024"]
    server.client.bgrewriteaof()
    await until(lambda: not server.client.info("persistence")["aof_rewrite_in_progress"])
    server.restart()
    async with Connection(server.url, run) as connection:
        assert await connection.redis.dbsize() == 40


async def test_tls_and_a_password(program, tmp_path, run):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    names = "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"
    request = "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate
    subprocess.run([*request, *names], check=True, capture_output=True)
    tls = (
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    )
    url = f"rediss://:p%40ss@127.0.0.1:{port}?ssl_ca_certs={certificate}"
    with Server(program, tmp_path / "redis", *tls, "--requirepass", "p@ss"):
        async with Pipeline(url, run) as pipe, serving(url, run, *stubs()):
            assert (await pipe.generate([1], SIXTEEN)).samples
        async with listening(url, run) as (channel, messages, _):
            channel.post(channel.name, b"sealed")
            await until(lambda: messages == [b"sealed"])
        with pytest.raises(RedisUnavailable) as refusal:
            await Pipeline(url.replace("p%40ss", "hunter2"), run).__aenter__()
    assert "hunter2" not in str(refusal.value)


class Fragile(Scripted):
    """One job kills the engine, and all that run beside it are released too."""

    death = None

    async def handle(self, job, context):
        self.death = death = self.death or asyncio.Event()
        await asyncio.sleep(0.05)
        if job.id == "poison":
            self.death = None
            death.set()
        await asyncio.sleep(0.05)
        if death.is_set():
            raise EngineDied
        return job


@pytest.mark.slow
async def test_a_poison_job_dies_alone_and_can_be_listed_and_retried(server, run):
    where = "--redis", server.url, "--run", run
    async with Pipeline(server.url, run) as pipe:
        jobs = [pipe.generate([1], id=id) for id in ("a", "poison", "b", "c")]
        jobs = asyncio.gather(*jobs, return_exceptions=True)
        async with serving(server.url, run, Fragile()):
            assert [isinstance(outcome, DeadLettered) for outcome in await jobs] == [
                False,
                True,
                False,
                False,
            ]
        assert json.loads(rollstream("dead", "list", "--json", *where).stdout)["id"] == "poison"
        assert rollstream("dead", "retry", *where).stdout == "poison~retry\n"
        async with serving(server.url, run, Scripted()):
            assert (await anext(pipe.results())).groups[0].id == "poison~retry"
    assert rollstream("dead", "list", *where).stdout == ""

    server.client.set("rollstream:{other}:counts", 1)
    assert rollstream("delete", *where).returncode == 2
    assert rollstream("delete", "--force", *where).returncode == 0
    assert server.client.keys() == ["rollstream:{other}:counts"]


@pytest.mark.slow
async def test_a_worker_with_another_model_may_not_join(tiny, server, run, tmp_path):
    twin = build()
    twin.model.layers[1].mlp.up_proj.weight.data *= 2
    async with serving(server.url, run, Generate(native(tiny()))), Connection(server.url, run) as connection:
        await until(lambda: server.client.keys("*info*"))
        with pytest.raises(ModelRefused, match="another model"):
            await Worker(connection, Generate(native(save(twin, tmp_path / "twin"))), WorkerConfig()).run()
        assert len((await state(server.url, run))["workers"]) == 1


@pytest.mark.slow
def test_a_full_disk_leaves_a_file_that_resumes(any_url, run, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "p"}\n' * 20)
    command = "run", "in.jsonl", "-o", "out.jsonl", "--engine=stub", "--redis", any_url, "--run", run
    disk_full = rollstream(
        *command, cwd=tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000,) * 2)
    )
    assert (disk_full.returncode, disk_full.stderr.count("\n"), "run again" in disk_full.stderr) == (
        1,
        1,
        True,
    )
    assert rollstream(*command, cwd=tmp_path).returncode == 0
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert sorted(int(row["id"]) for row in rows) == list(range(20))


@pytest.mark.parametrize("stage", ["generate", "reward"])
async def test_a_worker_does_not_join_those_of_another_release(url, run, stage):
    async with Connection(url, run) as connection:
        old = QueueConsumer(connection, f"stage:{stage}", lease=30)
        await old.renew(WorkerInfo())
        with pytest.raises(ModelRefused, match="another release"):
            await Worker(connection, Scripted(), WorkerConfig()).run()
