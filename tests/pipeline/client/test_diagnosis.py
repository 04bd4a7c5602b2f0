"""The diagnosis names what holds a run up, with a command that works, and names nothing in a healthy run."""

import asyncio
import shlex
from types import SimpleNamespace

import pytest

from pipeline import NoWorkers, Pipeline
from pipeline.client import diagnosis
from pipeline.client.admin import run_status
from pipeline.client.commands import advise
from pipeline.config import WorkerConfig
from pipeline.gateway import metrics
from pipeline.protocol.status import PublisherInfo, TrainerInfo, WorkerInfo
from pipeline.streams import versions
from pipeline.streams.job_queue import JobQueue
from pipeline.streams.queue_consumer import QueueConsumer, take_paced, take_results
from pipeline.streams.status import report_loading
from pipeline.streams.transport.connection import Connection
from tests.support.commands import COMMANDS
from tests.support.gateways import gateway
from tests.support.processes import until
from tests.support.serving import Scripted, serving, stubs
from tests.support.trainers import SHORT

MINUTES = 60


def parse(command):
    """Return the values that the real command line reads from a command."""
    program, name, *arguments = shlex.split(command)
    assert program == "rollstream"
    return COMMANDS[name].make_context(name, arguments).params


class Run:
    """A run whose workers and trainers report what a test tells them to."""

    def __init__(self, connection, pipe):
        self.connection, self.pipe, self.url, self.name = connection, pipe, connection.url, connection.run

    async def status(self):
        """Also checks each problem's command."""
        status = await run_status(self.connection)
        for problem in status.diagnosis:
            assert parse(problem.command).items() >= {"redis": self.url, "run": self.name}.items()
        return status

    async def kinds(self):
        return [problem.kind for problem in (await self.status()).diagnosis]

    async def problem(self, kind):
        """Wait until there is just one problem, of this kind."""

        async def only():
            problems = (await self.status()).diagnosis
            return [one.kind for one in problems] == [kind] and problems[0]

        return await until(only, 10)

    async def worker(self, stage="generate", lease=600, **report):
        worker = QueueConsumer(self.connection, f"stage:{stage}", lease)
        await worker.renew(WorkerInfo(**report))
        return worker

    async def trainer(self, lease=600, **report):
        trainer = QueueConsumer(self.connection, "reply:results", lease)
        await trainer.renew(TrainerInfo(**report))
        return trainer

    async def hold(self, worker):
        await self.pipe.submit([1])
        return await take_paced(worker, 1, version=0)


@pytest.fixture
async def it(any_url, run):
    async with Connection(any_url, run) as connection, Pipeline(any_url, run) as pipe:
        yield Run(connection, pipe)


async def test_a_trainer_that_hangs_or_dies_while_groups_wait(it):
    worker = await it.worker()
    await worker.finish(await it.hold(worker))
    assert await it.kinds() == []  # its trainer may be starting

    trainer = await it.trainer(busy_seconds=20 * MINUTES, longest_step_seconds=2)
    status = await it.status()
    assert not status.diagnosis
    assert status.summary == (
        "The trainer has not asked for a batch for 20 minutes, with 1 group waiting; "
        "its longest step before took 2 s."
    )
    await trainer.renew(TrainerInfo(busy_seconds=45 * MINUTES, longest_step_seconds=20 * MINUTES))
    assert await it.kinds() == []
    await trainer.renew(TrainerInfo(busy_seconds=45 * MINUTES, longest_step_seconds=2))
    assert "for 45 minutes" in (await it.problem("trainer_stalled")).text

    await trainer.leave()
    await it.trainer(lease=0.02)
    assert "The last was heard 0 s ago" in (await it.problem("trainer_gone")).text


async def test_a_silent_rank_is_named_unless_it_was_replaced(it):
    await it.trainer(age_seconds=100)
    rank = await it.trainer(lease=0.1)
    assert rank.name in (await it.problem("trainer_gone")).text
    await it.trainer(age_seconds=0)
    assert await it.kinds() == []


async def test_a_hang_before_the_first_token(it, monkeypatch):
    monkeypatch.setattr(diagnosis, "_STALL_SECONDS", 0.15)
    async with serving(it.url, it.name, Scripted(), lease=0.4, history_mib=0):
        await it.pipe.submit([1], meta={"seconds": 60})
        problem = await it.problem("stalled")
    assert problem.stage == "generate"
    assert "no token has come and no job has ended" in problem.text


async def test_a_long_sample_moves_as_long_as_tokens_come(it, monkeypatch):
    monkeypatch.setattr(diagnosis, "_STALL_SECONDS", 0.15)
    role, tokens = Scripted(), iter(range(32_000))
    role.report = lambda: WorkerInfo(tokens=next(tokens))

    async def has_run_long():
        status = await it.status()
        return any(one.job_seconds > 0.3 for one in status.workers) and status

    async with serving(it.url, it.name, role, lease=0.4):
        await it.pipe.submit([1], meta={"seconds": 60})
        status = await until(has_run_long)
    assert ("stalled" in {one.kind for one in status.diagnosis}, status.summary) == (False, "Work is moving.")


@pytest.mark.parametrize(
    ("report", "kinds"),
    [
        ({"still_seconds": 5 * MINUTES}, ["stalled"]),
        ({"still_seconds": 5 * MINUTES, "idle": True}, []),  # it has only just taken the job
        ({"still_seconds": 5 * MINUTES, "longest_pause_seconds": 4 * MINUTES}, []),
        ({"still_seconds": 59 * MINUTES, "allowed_pause_seconds": 60 * MINUTES}, []),
        ({"still_seconds": 10 * MINUTES, "starting": True}, []),
        ({"still_seconds": 20 * MINUTES, "problem": "for version 2", "problem_kind": "waiting"}, []),
        ({"still_seconds": 40 * MINUTES, "problem": "for version 2", "problem_kind": "waiting"}, ["stalled"]),
        ({"problem": "429", "problem_kind": "service_away"}, ["service_away"]),
        ({"problem": "it has no name"}, ["worker_sick"]),
    ],
)
async def test_a_pause_is_judged_by_what_the_worker_has_shown(it, report, kinds):
    await it.hold(await it.worker(**report))
    assert await it.kinds() == kinds


async def test_a_reward_may_take_its_timeout_for_each_sample(it):
    role = Scripted()
    role.stage = "reward"

    async def allowed():
        return any(one.allowed_pause_seconds == 3 * 3600 for one in (await it.status()).workers)

    async with serving(it.url, it.name, stubs()[0], role, lease=0.4, reward_timeout=3600):
        await it.pipe.submit([1], SHORT, stages=["generate", "reward"], meta={"seconds": 60})
        await until(allowed, 10)


async def test_a_stall_without_a_name(it, monkeypatch):
    await it.worker(still_seconds=600, idle=True)
    await it.pipe.submit([1])
    assert await it.kinds() == []  # the job is new
    monkeypatch.setattr(diagnosis, "_STALL_SECONDS", 0.01)
    assert (await it.problem("stalled")).text.startswith("No generate worker has taken a job")


@pytest.mark.slow
@pytest.mark.expect_log("failed")
async def test_every_job_fails_and_no_history_is_kept(it):
    async def is_over():
        return not await it.kinds()

    async with serving(it.url, it.name, Scripted(), lease=0.4, history_mib=0):
        for _ in range(3):
            await it.pipe.submit([1], meta={"raise": "no such key"})
        assert "RuntimeError: no such key" in (await it.problem("jobs_failing")).text
        await it.pipe.generate([1])
        await until(is_over, 2)


async def test_a_silent_worker_keeps_its_row_and_one_that_left_has_none(it):
    peer = await it.worker("reward")
    await (await it.worker("reward")).leave()
    flags = WorkerConfig(role="reward", reward=["my dir/it's.py:f"], device="cuda:3").shared_arguments()
    frozen = await it.worker("reward", lease=0.2, flags=flags)
    await it.problem("worker_silent")
    await peer.take(1)  # removes it from the stage
    status = await it.status()
    [row], [problem] = status.silent_workers, status.diagnosis
    assert (row.name, row.role, [one.name for one in status.workers]) == (frozen.name, "reward", [peer.name])
    assert row.heard_seconds >= 0.2
    assert parse(problem.command)["reward"] == ["my dir/it's.py:f"]

    await frozen.renew(WorkerInfo())
    await frozen.leave()
    status = await it.status()
    assert (status.silent_workers, status.diagnosis) == ([], [])


@pytest.mark.parametrize(
    ("stage", "earlier", "expected"),
    [
        ("generate", {}, {"role": "generate", "model": "MODEL"}),
        ("reference", {"generate": "--model=a b"}, {"role": "reference", "model": "a b", "name": None}),
        ("reference:big", {"generate": "--model=m"}, {"role": "reference", "name": "big", "model": "MODEL"}),
        ("reference:big", {"reference:big": "--model=t"}, {"name": "big", "model": "t"}),
        ("reward:math", {}, {"role": "reward", "name": "math", "reward": ["REWARD"]}),
    ],
)
async def test_a_stage_without_a_worker_gets_its_command(it, stage, earlier, expected):
    for name, flag in earlier.items():
        await (await it.worker(name, flags=[flag])).leave()
    before = [] if stage == "generate" else ["generate"]
    worker = await it.worker(flags=list(earlier.values())) if before else None
    await it.pipe.submit([1], stages=[*before, stage])
    if worker:
        await worker.finish(await take_paced(worker, 1, version=0))
    assert parse((await it.problem("no_worker")).command).items() >= expected.items()

    await report_loading(it.url, it.name, stage, is_loading=True)
    assert await it.kinds() == []
    await report_loading(it.url, it.name, stage, is_loading=False)
    assert await it.kinds() == ["no_worker"]


async def test_a_worker_that_was_refused_no_longer_counts_as_loading(it):
    first = await it.worker(tokenizer="a")
    await report_loading(it.url, it.name, "generate", is_loading=True)
    second = QueueConsumer(it.connection, "stage:generate", 600)
    assert await second.register(WorkerInfo(tokenizer="b"), ["tokenizer"])
    await first.leave()
    await it.pipe.submit([1])
    assert await it.kinds() == ["no_worker"]


async def test_no_workers_gives_the_same_command_for_a_teacher(it):
    await (await it.worker("reference:big", flags=["--model=t"])).leave()
    async with Pipeline(it.url, it.name, worker_timeout=0, reply_ttl=0.4) as pipe:
        with pytest.raises(NoWorkers) as raised:
            await pipe.score([1], [[2]], name="big")
    expected = {"role": "reference", "name": "big", "model": "t", "redis": it.url, "run": it.name}
    assert parse(str(raised.value).split("`")[1]).items() >= expected.items()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://:se@cret@host:1/2", "redis://host:1/2"),
        ("rediss://me:secret@host?ssl_ca_certs=a%20b&db=1", "rediss://me@host?ssl_ca_certs=a%20b&db=1"),
        ("redis+sentinel://:secret@a:1,b:2/main?sentinel_password=secret", "redis+sentinel://a:1,b:2/main"),
        ("unix:///tmp/a b?password=secret", "unix:///tmp/a b"),
    ],
)
def test_a_command_has_the_address_without_its_password(url, shown):
    purpose, command = advise(Connection(url, "r"), "To see", "dead", "list")
    assert (parse(command)["redis"], purpose) == (shown, "To see (add Redis's password to the URL):")


async def test_a_dead_producer_or_publisher_counts_only_where_work_waits(it, monkeypatch):
    await JobQueue(it.connection).renew(0.001)
    monkeypatch.setattr(versions, "PROMISE_SECONDS", 0.001)
    await versions.VersionRegistry(it.connection).report("p", PublisherInfo(), first_version=1)
    await asyncio.sleep(0.005)
    assert await it.kinds() == []
    await it.trainer(waiting_seconds=30)
    assert await it.kinds() == ["producer_gone"]
    await it.hold(await it.worker(problem="1 jobs wait for version 1", problem_kind="waiting"))
    assert await it.kinds() == ["publisher_gone"]


@pytest.mark.slow
async def test_a_paced_run_is_bound_by_generate_while_its_trainer_mostly_waits(it):
    async with serving(it.url, it.name, Scripted(), lease=1.5), Pipeline(it.url, it.name) as pipe:
        batches = pipe.results(groups=1, max_staleness=0)
        first = asyncio.ensure_future(anext(batches))
        await until(lambda: pipe._consuming[0]._demand)
        for _ in range(9):
            await pipe.submit([1], meta={"seconds": 0.15})
        await first
        for _ in range(3):
            await anext(batches)
        status = await it.status()  # between two steps, with every job held back
        assert (status.bottleneck, status.diagnosis) == ("generate", [])
        assert status.results.wait_share > 0.5
        assert status.stages["generate"].oldest_seconds > 0.45


async def test_a_job_keeps_its_age_when_pacing_starts_it(it):
    worker, trainer = await it.worker(), await it.trainer(wait_share=0.1)
    await take_results(trainer, 1, max_in_flight=0)
    await it.pipe.submit([1])
    await asyncio.sleep(0.1)
    assert (await it.status()).bottleneck == "trainer"
    await take_results(trainer, 1, max_in_flight=1)
    assert await take_paced(worker, 1, version=0)
    assert (await it.status()).stages["generate"].oldest_seconds >= 0.1


@pytest.mark.slow
@pytest.mark.expect_log("does not answer")
async def test_redis_that_is_full_restarts_loses_its_data_or_is_away(server, run, monkeypatch):
    async def named():
        async with gateway(SimpleNamespace(connection=connection)) as http:
            lines = (await http.get("/metrics")).text.splitlines()
        return [line.split('"')[1] for line in lines if "_problems{" in line and line.endswith(" 1.0")]

    async with Connection(server.url, run) as connection:
        worker = await Run(connection, None).worker()
        assert await named() == []
        server.client.config_set("maxmemory", 1)
        assert await named() == ["redis_full"]

        server.kill()
        with monkeypatch.context() as patch:
            patch.setattr(metrics, "_READ_SECONDS", 0.05)
            assert await named() == ["redis_unreachable"]
        server.start()
        await worker.renew(WorkerInfo())
        assert await named() == ["redis_interrupted"]

        server.client.flushall()
        await worker.renew(WorkerInfo())
        assert await named() == ["redis_lost_data", "redis_interrupted"]
