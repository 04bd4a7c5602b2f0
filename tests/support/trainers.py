"""A trainer's side of a run: prompts, versions, and workers that follow them."""

import asyncio

from pipeline import Sampling
from pipeline.client.sessions import Sessions
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import Announcement, VersionRegistry
from tests.support.processes import until
from tests.support.serving import Scripted, state
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate

SHORT = Sampling(n=2, max_tokens=2)


def generator(connection):
    return Generate(StubEngine(), connection)


async def announce(url, run, version):
    async with Connection(url, run) as connection:
        await VersionRegistry(connection).announce(
            Announcement(version=version, base=version, url="", digest="")
        )


async def submit(pipe, count, **job):
    await asyncio.gather(*(pipe.submit([id], SHORT, id=str(id), **job) for id in range(count)))


async def generated(url, run):
    return (await state(url, run))["stages"]["generate"]["finished"]


class OneTurn(Scripted):
    """An episode worker whose agent takes one turn."""

    stage = "episode"

    def __init__(self, connection):
        super().__init__()
        self.sessions = Sessions(connection)

    async def handle(self, job, context):
        job.prompt_ids = [*job.prompt_ids, *job.prompt.encode()]
        job.samples = [await self.sessions.open(job.id).generate(job.prompt_ids, job.sampling)]
        return job

    async def run(self):
        try:
            await asyncio.Future()
        finally:
            await self.sessions.close()


async def paced(pipe, groups):
    results = pipe.results(groups=groups, max_staleness=0)
    batch = asyncio.ensure_future(anext(results))
    await until(lambda: pipe._consuming[0]._demand)
    return results, batch


async def first_paced_batch(pipe, jobs):
    """Turn pacing on, submit the jobs, and take two groups."""
    batch = asyncio.ensure_future(anext(pipe.results(groups=2, max_staleness=0)))
    await until(lambda: pipe._consuming[0]._demand)
    await submit(pipe, jobs)
    return await batch
