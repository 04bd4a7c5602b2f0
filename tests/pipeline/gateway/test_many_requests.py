"""Many requests at once, through the gateway's own client of a run."""

import asyncio

import httpx
import pytest

from pipeline.gateway import app
from pipeline.gateway.handlers import GatewayConfig
from pipeline.gateway.run_client import RunClient
from pipeline.protocol.status import WorkerInfo
from tests.support.processes import until
from tests.support.serving import Scripted, serving, state


class Held(Scripted):
    """A worker with a long context, which finishes no job until it is released."""

    def __init__(self):
        super().__init__(slots=1000)
        self.released = asyncio.Event()

    def report(self):
        return WorkerInfo(model="m", context=131_072)

    async def handle(self, job, context):
        job = await super().handle(job, context)
        await self.released.wait()
        return job


@pytest.mark.slow
async def test_500_chats_without_max_tokens_are_all_in_flight_at_once(any_url, run):
    async def has_worker():
        return (await state(any_url, run))["workers"]

    role = Held()
    gateway = app.create(RunClient(any_url, run, max_jobs=4096), GatewayConfig(max_body=1 << 20))
    http = httpx.AsyncClient(transport=httpx.ASGITransport(gateway), base_url="http://gateway")
    body = {"messages": [{"role": "user", "content": "Hello"}], "n": 8}
    async with serving(any_url, run, role), gateway.router.lifespan_context(gateway), http:
        await until(has_worker)
        chats = [asyncio.create_task(http.post("/v1/chat/completions", json=body)) for _ in range(500)]
        await until(lambda: len(role.begun) + sum(chat.done() for chat in chats) == 500)
        role.released.set()
        replies = await asyncio.gather(*chats)
    assert [reply.status_code for reply in replies] == [200] * 500
