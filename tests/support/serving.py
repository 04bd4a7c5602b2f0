"""Workers inside the test's own event loop."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

from pipeline import Group, Sample
from pipeline.client.admin import run_status
from pipeline.config import WorkerConfig
from pipeline.runtime.tasks import cancel
from pipeline.serving.role import Role
from pipeline.serving.worker import Worker
from pipeline.streams.channel import Channel
from pipeline.streams.transport.connection import Connection
from tests.support.processes import until
from workers.engine import stub
from workers.engine.samples import rng_keys
from workers.engine.stub import StubEngine
from workers.roles.episode import Episodes
from workers.roles.generate import Generate
from workers.roles.reference import Reference
from workers.roles.reward import Reward


@asynccontextmanager
async def serving(url, run, *roles, **options):
    """Run a worker for each role. A role may also be a function that builds one from the connection."""
    async with Connection(url, run) as connection:
        workers = [
            Worker(connection, role(connection) if callable(role) else role, WorkerConfig(**options))
            for role in roles
        ]
        tasks = [asyncio.create_task(worker.run()) for worker in workers]
        try:
            yield workers
        finally:
            for worker in workers:
                worker.stop()
            await asyncio.gather(*tasks)


@asynccontextmanager
async def running(engine):
    """Run an engine with no Redis around it. If it crashes, so does the test."""
    test, task = asyncio.current_task(), asyncio.create_task(engine.run())
    task.add_done_callback(lambda _: task.cancelled() or test.cancel())
    try:
        yield engine
    finally:
        if task.done():
            task.result()
        await cancel(task)


@asynccontextmanager
async def listening(url, run, **options):
    async with Connection(url, run, **options) as connection:
        channel, messages = Channel(connection), []
        task = asyncio.create_task(channel.run(messages.append))
        try:
            yield channel, messages, task
        finally:
            await cancel(task)


def rewarder(reward, **options):
    """Return a reward role. An option's name may leave out `reward_`."""
    names = {name: name if name in WorkerConfig.model_fields else f"reward_{name}" for name in options}
    return Reward(WorkerConfig(reward=reward, **{names[name]: value for name, value in options.items()}))


def episodes(agent="tests.support.agents:by_name", **options):
    """Return a function that builds an episode role from a connection."""
    return partial(Episodes, config=WorkerConfig(agent=agent, **options))


def stubs(step_seconds=0.0, **options):
    return Generate(StubEngine(step_seconds, **options)), Reference(StubEngine(step_seconds, **options))


def stubs_that_refuse_large_ids():
    """The reference fails a job with the id 10**9, as `invalid_request`."""
    engine = StubEngine(0.0)
    engine.tokenizer.vocab_size = 10**9
    return Generate(StubEngine(0.0)), Reference(engine)


def stub_tokens(group):
    """Return the tokens that the stub engine must have sampled for a group."""
    keys = rng_keys(group.seed, group.prompt_ids, range(group.sampling.n))
    return [[stub.token_at(key, i) for i in range(group.sampling.max_tokens)] for key in keys]


async def state(url, run):
    async with Connection(url, run) as connection:
        return (await run_status(connection)).model_dump(exclude_unset=True)


async def joined(url, run, count):
    """Wait for the workers to start. On a busy machine that takes so long that a producer would warn."""

    async def all_there():
        return len((await state(url, run))["workers"]) == count

    await until(all_there, 120)


class Scripted(Role):
    """A role that takes `meta["seconds"]` for a job, and notes what it began and what was cancelled."""

    stage, job_type = "generate", Group

    def __init__(self, slots=100):
        self.slots, self.begun, self.cancelled = slots, [], []

    async def handle(self, job, context):
        self.begun.append(job.id)
        try:
            await asyncio.sleep(job.meta.get("seconds", 0))
        except asyncio.CancelledError:
            self.cancelled.append(job.id)
            raise
        if "raise" in job.meta:
            raise RuntimeError(job.meta["raise"])
        job.samples = [Sample(token_ids=[1], logprobs=[-1.0])]
        return job

    def free_slots(self, held):
        return self.slots - held


class Sharing(Reference):
    """Scores on an engine that the generate role already runs."""

    async def run(self):
        await asyncio.Future()
