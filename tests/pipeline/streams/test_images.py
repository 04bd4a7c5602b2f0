"""Images cross the wire once, survive what their job survives, and go when it does."""

import asyncio

import pytest

from pipeline import InvalidRequest, JobTimeout, Pipeline, QueueFull, Sample, Sampling
from pipeline.client import admin
from pipeline.client.sessions import Sessions
from pipeline.protocol.errors import DeadLettered, Requeue
from pipeline.protocol.images import image_hash
from pipeline.protocol.samples import Span
from pipeline.protocol.status import WorkerInfo
from pipeline.streams import history
from pipeline.streams.admin import dead_letters, remove_dead_letter
from pipeline.streams.images import ImageFetcher, read_image
from pipeline.streams.job_queue import EncodedJob, JobQueue
from pipeline.streams.queue_consumer import QueueConsumer, take_paced
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import Announcement, VersionRegistry
from tests.support.noise import noise
from tests.support.processes import until
from tests.support.serving import Scripted, serving, stubs

STAGES = ["generate", "reward", "reference"]


def by_hash(*files):
    return {image_hash(file): file for file in files}


CAT, DOG, TOOL = noise(1), noise(2), noise(3)


class Looking(Scripted):
    """Notes the images of each job and of its context. It adds `shown` as an episode's tool would."""

    def __init__(self, stage="generate", shown=()):
        super().__init__()
        self.stage, self.shown, self.seen = stage, by_hash(*shown), []

    async def handle(self, job, context):
        self.seen.append((dict(job.image_files), dict(context.image_files)))
        if self.shown:
            await context.keep_images(self.shown)
            await context.append(b"a turn")
        await self.work(job)
        if not job.samples:
            spans = [Span(version=job.min_version, start=0, end=1)]
            sample = Sample(token_ids=[1], versions=spans, image_hashes=list(self.shown) or None)
            job.samples = [sample] * job.sampling.n
        return job

    async def work(self, job):
        await asyncio.sleep(job.meta.get("seconds", 0))


@pytest.fixture
async def connection(url, run):
    async with Connection(url, run) as connection:
        yield connection


@pytest.fixture
async def pipe(url, run):
    async with Pipeline(url, run) as pipe:
        yield pipe


async def image_keys(connection):
    keys = await connection.redis.keys(f"{connection.prefix}*image*")
    return {key.decode().removeprefix(connection.prefix) for key in keys}


async def stored(connection):
    return {key.removeprefix("image:") for key in await image_keys(connection) if key.startswith("image:")}


async def until_no_image_keys(connection):
    async def are_gone():
        return not await image_keys(connection)

    await until(are_gone, 10)


def bytes_received(server):
    return server.client.info("stats")["total_net_input_bytes"]


async def load_scripts(server):
    """Run a small job, so that the scripts' own text is not counted."""
    async with Pipeline(server.url, "warm") as pipe, serving(server.url, "warm", *map(Looking, STAGES)):
        await pipe.submit([1], images=[CAT], stages=STAGES)
        await (await anext(pipe.results())).commit()


async def test_groups_of_8_through_three_stages_write_their_1_mb_picture_once(server):
    picture, reward = noise(0, 580), Looking("reward")
    assert len(picture) > 1_000_000
    await load_scripts(server)
    before = bytes_received(server)
    async with Pipeline(server.url) as pipe:
        for _ in range(3):
            await pipe.submit("<image>", Sampling(n=8, max_tokens=4), images=[picture], stages=STAGES)
        async with serving(server.url, "default", *stubs(), reward):
            batch = await anext(pipe.results(3))
            await batch.commit()
    assert len(picture) < bytes_received(server) - before < 1.2 * len(picture)
    assert [(len(group.samples), group.image_files) for group in batch.groups] == [(8, by_hash(picture))] * 3
    assert reward.seen == [(by_hash(picture),) * 2] * 3
    assert len(server.client.keys("*{default}:image:*")) == 1  # the history shows that one, and has no copy


@pytest.mark.slow
async def test_the_30_turns_of_episodes_send_no_image_again(server):
    first, later = noise(0, 400), noise(1, 400)

    class Playing(Looking):
        async def handle(self, job, context):
            async def play(session):
                await context.keep_images(by_hash(later))
                for _ in range(30):
                    images = {"image_hashes": list(by_hash(first, later)), "image_files": context.image_files}
                    await session.generate([1, 2], Sampling(), **images)

            await asyncio.gather(play(sessions.open("a")), play(sessions.open("b")))
            job.samples = [Sample(token_ids=[1], image_hashes=[image_hash(later)])]
            return job

    await load_scripts(server)
    before = bytes_received(server)
    async with Connection(server.url, "default") as connection, Pipeline(server.url) as pipe:
        sessions, generate = Sessions(connection), Looking()
        async with serving(server.url, "default", Playing("episode"), generate, history_mib=0):
            group = await pipe.generate("<image>", images=[first], stages=["episode"])
        await sessions.close()
        await until_no_image_keys(connection)
    assert 1 < (bytes_received(server) - before) / len(first + later) < 1.4
    assert [files for files, _ in generate.seen] == [by_hash(first, later)] * 60
    assert group.image_files == by_hash(first, later)


async def test_an_image_goes_with_its_last_job(url, run, pipe, connection):
    async with serving(url, run, Looking(), history_mib=0):
        await pipe.submit([1], images=[CAT, DOG, CAT])
        first = await anext(pipe.results())
        await pipe.submit([2], images=[CAT])
        assert (await pipe.generate([3], images=[DOG])).image_files == by_hash(DOG)
        await first.commit()

        async def only_the_cat_is_left():
            return await stored(connection) == {image_hash(CAT)}

        await until(only_the_cat_is_left)
        await (await anext(pipe.results())).commit()
        with pytest.raises(JobTimeout):
            await pipe.generate([4], images=[DOG], meta={"seconds": 60}, timeout=0.1)
        await until_no_image_keys(connection)
    assert [picture.size for picture in first.groups[0].images] == [(16, 16)] * 3


async def test_the_images_of_a_vanished_client_go_and_those_of_a_live_one_stay(connection):
    for name, files in (("gone", by_hash(CAT, DOG)), ("live", by_hash(DOG))):
        await JobQueue(connection, name, 60).submit([EncodedJob("a", "", 1, b"x", image_files=files)], 9, 9)
    await connection.redis.delete(f"{connection.prefix}ledger:gone")  # as its expiry does
    await QueueConsumer(connection, "stage:reward", 30).renew(WorkerInfo())
    assert await stored(connection) == {image_hash(DOG)}
    await JobQueue(connection, "live").forget(["a"])
    assert await image_keys(connection) == set()


async def test_images_count_against_the_budget_and_wait_outside_redis(url, run, connection):
    files = [noise(seed, 64) for seed in range(4)]
    async with Pipeline(url, run, max_bytes=int(2.5 * len(files[0])), wait_when_full=False) as pipe:
        sent = await asyncio.gather(
            *(pipe.submit([1], images=[one]) for one in files), return_exceptions=True
        )
    accepted = [file for file, outcome in zip(files, sent, strict=True) if not isinstance(outcome, QueueFull)]
    assert (len(accepted), await stored(connection)) == (2, by_hash(*accepted).keys())


async def test_added_images_count_against_the_budget_until_a_trainer_has_them(connection):
    queue, worker = JobQueue(connection), QueueConsumer(connection, "stage:generate", 30)
    await queue.submit([EncodedJob(id, "generate", 10, b"x") for id in "ab"], 9, len(TOOL))
    [job] = await take_paced(worker, 1, version=0)
    await worker.add_images(job, by_hash(TOOL))
    assert await queue.submit([EncodedJob("c", "generate", 10, b"x")], 9, len(TOOL)) == []
    await worker.finish([job])
    assert await take_paced(worker, 1, version=0) == []
    await QueueConsumer(connection, "reply:results", 30).take(1)
    load = await connection.redis.hmget(f"{connection.prefix}load:results", "bytes", "unread")
    assert load == [b"10", b"0"]


async def test_a_batch_keeps_its_order_around_missing_images(connection):
    files = [{}, by_hash(CAT), {}, by_hash(CAT, DOG), {}, by_hash(TOOL)]
    jobs = [
        EncodedJob(id, "reward", 1, b"x", image_files=one) for id, one in zip("abadef", files, strict=True)
    ]
    assert await JobQueue(connection).submit(jobs, 9, 9) == [1, 1, 0, 1, 1, 1]
    assert [job.id for job in await QueueConsumer(connection, "stage:reward", 30).take(9)] == list("abdef")
    assert [await connection.redis.ttl(f"{connection.prefix}image:{one}") for one in by_hash(CAT, TOOL)] == [
        -1,
        -1,
    ]


async def test_an_id_is_refused_with_another_picture(any_url, run):
    async with Pipeline(any_url, run) as pipe:
        for prompt in ([1], "<image>"):
            await pipe.submit(prompt, images=[CAT], id=str(prompt))
            with pytest.raises(InvalidRequest, match="another prompt"):
                await pipe.submit(prompt, images=[DOG], id=str(prompt))


async def test_a_worker_that_resumes_a_journal_has_its_images(url, run, pipe, connection):
    class Leaving(Looking):
        async def work(self, job):
            self.slots = 0
            raise Requeue

    async with serving(url, run, first := Leaving(shown=[TOOL])):
        await pipe.submit([1], images=[CAT], stages=["generate", "reward"])
        await until(lambda: not first.slots)
    roles = Looking(shown=[TOOL]), Looking("reward")
    async with serving(url, run, *roles, history_mib=0):
        await anext(pipe.results())
    both = by_hash(CAT, TOOL)
    assert [role.seen for role in roles] == [[(by_hash(CAT), both)], [(both, both)]]

    await pipe.__aexit__()  # without a commit
    async with pipe:
        batch = await anext(pipe.results())
        await batch.commit()
    assert (batch.groups[0].image_files, await image_keys(connection)) == (both, set())


async def test_a_stale_group_keeps_its_prompts_images_and_drops_its_tools(any_url, run):
    class Changing(Looking):
        async def handle(self, job, context):
            self.shown = by_hash(DOG if job.min_version else TOOL)
            return await super().handle(job, context)

    role = Changing()
    async with Connection(any_url, run) as connection, Pipeline(any_url, run) as pipe:
        async with serving(any_url, run, role, history_mib=0):
            await pipe.submit([1], images=[CAT])
            await until(lambda: role.seen)
            await VersionRegistry(connection).announce(Announcement(version=2, base=2, url="", digest=""))
            Changing.version = 2
            batch = await anext(pipe.results(max_staleness=0))
        assert (batch.regenerated, batch.groups[0].image_files) == (1, by_hash(CAT, DOG))
        assert await stored(connection) == by_hash(CAT, DOG).keys()
        await batch.commit()
        assert await image_keys(connection) == set()


async def kill(connection):
    """Have workers die on the next job until it is a dead letter."""
    known = [one.entry for one in await dead_letters(connection)]

    async def take_and_die():
        worker = QueueConsumer(connection, "stage:generate", 30, max_attempts=1)
        for job in await take_paced(worker, 1, version=0):
            await worker.release(job, count_attempt=True)
        return [one for one in await dead_letters(connection) if one.entry not in known]

    return (await until(take_and_die))[0]


@pytest.mark.slow
async def test_a_dead_letter_keeps_its_images_for_a_retry(url, run, pipe, connection):
    waiting = asyncio.create_task(pipe.generate([1], images=[CAT]))
    dead_letter = await kill(connection)
    with pytest.raises(DeadLettered):
        await waiting
    await pipe.__aexit__()
    await admin.resubmit(connection, dead_letter)
    await remove_dead_letter(connection, dead_letter)
    async with pipe, serving(url, run, Looking(), history_mib=0):
        batch = await anext(pipe.results())
        await batch.commit()
    assert (batch.groups[0].image_files, await image_keys(connection)) == (by_hash(CAT), set())


@pytest.mark.slow
async def test_a_dead_letter_that_is_pushed_out_frees_its_images(real_url, run):
    async with Connection(real_url, run) as connection:
        queue = JobQueue(connection)
        await queue.submit([EncodedJob("a", "generate", 1, b"x", image_files=by_hash(CAT))], 9, 9)
        await kill(connection)
        await queue.commit(["a"])
        junk = "for _ = 1, ARGV[1] do redis.call('XADD', KEYS[1], '*', 'no', 'job') end"
        for count, left in ((999, by_hash(CAT).keys()), (1, set())):
            await connection.redis.eval(junk, 1, f"{connection.prefix}stage:reward", count)
            await QueueConsumer(connection, "stage:reward", 30).take(count)
            assert await stored(connection) == left


@pytest.mark.slow
async def test_the_history_keeps_images_within_its_budget(url, run, pipe, connection):
    files = [noise(seed, 64) for seed in range(7)]
    too_large = noise(0, 100)
    async with serving(url, run, Looking(), history_mib=5 * len(files[0]) / 2**20):
        for file in (*files, too_large):
            await pipe.generate([1], images=[file])
    await pipe.__aexit__()
    assert len(await history.read_jobs(connection, after="0-0", count=9)) == 5
    kept = [await read_image(connection, hash) for hash in by_hash(*files, too_large)]
    assert kept == [None] * 3 + files[3:] + [None]
    assert all(
        [await connection.redis.ttl(connection.prefix + key) > 0 for key in await image_keys(connection)]
    )


async def test_a_reader_fetches_an_image_once_and_caches_little(connection, monkeypatch):
    job = EncodedJob("a", "", 1, b"x", image_files=by_hash(CAT, DOG))
    await JobQueue(connection).submit([job], 9, 9)
    reads, get = [], connection.redis.get
    monkeypatch.setattr(connection.redis, "get", lambda key: reads.append(key[-64:]) or get(key))
    reader, (cat, dog) = ImageFetcher(connection, len(CAT) + 10), job.image_files
    assert await asyncio.gather(*(reader.fetch([cat]) for _ in range(8))) == [by_hash(CAT)] * 8
    await reader.fetch([dog])
    await reader.fetch([cat])
    assert reads == [cat, dog, cat]


@pytest.mark.slow
async def test_jobs_without_images_touch_no_image_key(server):
    async with Pipeline(server.url) as pipe, serving(server.url, "default", *map(Looking, STAGES)):
        with server.client.monitor() as monitor:
            await pipe.generate([1], stages=STAGES)
            await pipe.submit([1], stages=STAGES)
            await (await anext(pipe.results())).commit()
            server.client.echo("end")
            commands = list(iter(lambda: monitor.next_command()["command"], "ECHO end"))
    assert any(command.startswith("XADD") for command in commands)
    for_images = {
        one.split()[1].partition("}:")[2] for one in commands if "image" in one[:60] and one[:4] != "EVAL"
    }
    assert for_images <= {"image_clients", "history:images"}  # for each heartbeat, and each second of history


@pytest.mark.slow
@pytest.mark.parametrize("damage", [None, b"other bytes"])
async def test_a_missing_or_damaged_image_is_sent_again(real_url, run, damage):
    async with Connection(real_url, run) as connection, Pipeline(real_url, run) as pipe:

        async def spoil():
            key = f"{connection.prefix}image:{image_hash(CAT)}"
            assert await (
                connection.redis.set(key, damage, xx=True) if damage else connection.redis.delete(key)
            )

        await pipe.submit([1], images=[CAT])
        await spoil()
        async with serving(real_url, run, role := Looking(), history_mib=0):
            await until(lambda: role.seen)
            await spoil()
            batch = await anext(pipe.results())
        await batch.commit()
        assert role.seen[0][0] == batch.groups[0].image_files == by_hash(CAT)
        assert await image_keys(connection) == set()


@pytest.mark.slow
@pytest.mark.parametrize("stages", [["reward"], ["generate"]], ids=["at a worker", "at the trainer"])
async def test_an_image_that_nobody_can_resend_fails_its_job_alone(any_url, run, monkeypatch, stages):
    monkeypatch.setattr("pipeline.streams.images._RESEND_SECONDS", 0)
    async with Pipeline(any_url, run) as pipe:
        for id, file in (("cat", CAT), ("dog", DOG)):
            await pipe.submit([1], images=[file], completion_ids=[[1]], stages=stages, id=id)
    async with Connection(any_url, run) as connection, pipe:
        await connection.redis.delete(f"{connection.prefix}image:{image_hash(CAT)}")
        async with serving(any_url, run, Looking("reward"), lease=0.4):
            batch = await anext(pipe.results(2, until_empty=True))
    assert [(one.id, one.code) for one in batch.failures] == [("cat", "image_lost")]
    assert [group.image_files for group in batch.groups] == [by_hash(DOG)]


@pytest.mark.slow
async def test_an_awaited_job_runs_again_if_a_tools_image_is_lost(real_url, run, monkeypatch):
    fetch, spoiled = ImageFetcher.fetch, []

    async def fetch_too_late(reader, hashes, wait=True):
        if not wait and not spoiled:
            spoiled.append(await connection.redis.delete(f"{connection.prefix}image:{image_hash(TOOL)}"))
        return await fetch(reader, hashes, wait=wait)

    monkeypatch.setattr(ImageFetcher, "fetch", fetch_too_late)
    role = Looking(shown=[TOOL])
    async with (
        Connection(real_url, run) as connection,
        Pipeline(real_url, run) as pipe,
        serving(real_url, run, role),
    ):
        group = await pipe.generate([1], images=[CAT])
    assert (spoiled, len(role.seen), group.image_files) == ([1], 2, by_hash(CAT, TOOL))


@pytest.mark.slow
@pytest.mark.expect_log("does not answer")
async def test_images_come_back_with_the_jobs_that_redis_lost(server):
    async with Pipeline(server.url) as pipe:
        await pipe.submit([1], images=[CAT])
        awaited = asyncio.create_task(pipe.generate([1], images=[DOG]))
        await until(lambda: len(server.client.keys("*:image:*")) == 2)
        server.restart(empty=True)
        async with serving(server.url, "default", Looking(shown=[TOOL])):
            assert (await anext(pipe.results())).groups[0].image_files == by_hash(CAT, TOOL)
            assert (await awaited).image_files == by_hash(DOG, TOOL)


async def undo_adding(connection):
    """Take `TOOL` from the job "a", as a failover to a replica that lags does."""
    await connection.redis.hset(f"{connection.prefix}images:results", "a", image_hash(CAT))
    await connection.redis.hdel(f"{connection.prefix}image_holders", image_hash(TOOL))
    assert await connection.redis.delete(f"{connection.prefix}image:{image_hash(TOOL)}")


@pytest.mark.slow
async def test_a_result_whose_images_a_failover_lost_is_made_again(any_url, run, monkeypatch):
    finish, role = QueueConsumer.finish, Looking(shown=[TOOL])

    async def finish_after_a_failover(worker, outcomes):
        if len(role.seen) == 1:
            await undo_adding(connection)
        await finish(worker, outcomes)

    monkeypatch.setattr(QueueConsumer, "finish", finish_after_a_failover)
    async with Connection(any_url, run) as connection, Pipeline(any_url, run) as pipe:
        await pipe.submit([1], images=[CAT], id="a")
        async with serving(any_url, run, role, lease=0.4):
            batch = await anext(pipe.results(until_empty=True))
    assert (len(role.seen), batch.groups[0].image_files) == (2, by_hash(CAT, TOOL))


async def test_a_running_job_adds_its_images_again_after_an_outage(any_url, run):
    async with Connection(any_url, run) as connection, Pipeline(any_url, run) as pipe:
        await pipe.submit([1], images=[CAT], id="a", meta={"seconds": 60})
        async with serving(any_url, run, Looking(shown=[TOOL])) as [worker]:
            await until(lambda: connection.redis.keys(f"{connection.prefix}saved:*"))
            await undo_adding(connection)
            worker._connection.last_outage = 0
        assert await stored(connection) == by_hash(CAT, TOOL).keys()


@pytest.mark.slow
async def test_a_job_that_is_cancelled_before_its_fetch_is_no_failure(any_url, run, monkeypatch):
    fetch, cancelled = ImageFetcher.fetch, asyncio.Event()

    async def fetch_too_late(reader, hashes):
        await JobQueue(connection).forget(["a"])
        cancelled.set()
        return await fetch(reader, hashes)

    monkeypatch.setattr(ImageFetcher, "fetch", fetch_too_late)
    async with Connection(any_url, run) as connection, Pipeline(any_url, run) as pipe:
        await pipe.submit([1], images=[CAT], id="a")
        async with serving(any_url, run, Looking(), lease=0.8) as [worker]:
            await cancelled.wait()
            await until(lambda: not len(worker._jobs))
        assert await history.read_jobs(connection, after="0-0", count=9) == {}


@pytest.mark.slow
async def test_on_a_full_redis_only_submit_waits_with_its_images(server):
    async with Pipeline(server.url) as pipe, serving(server.url, "default", Looking(shown=[TOOL])):
        server.client.config_set("maxmemory", 1)
        submitting = asyncio.create_task(pipe.submit([1], images=[CAT]))
        assert (await pipe.generate([1], images=[DOG])).image_files == by_hash(DOG, TOOL)
        assert not submitting.done() and not server.client.keys(f"*{image_hash(CAT)}")
        server.client.config_set("maxmemory", 0)
        assert (await anext(pipe.results())).groups[0].image_files == by_hash(CAT, TOOL)
