"""The episode endpoint on a real socket, with clients that stall or hang up."""

import asyncio
import signal
from types import SimpleNamespace

import httpx
import pytest

from pipeline.runtime import http_server
from pipeline.runtime.tasks import cancel
from workers.episodes.endpoint import Endpoint, Policy

BODY = b'{"messages": [{"role": "user", "content": "Hi"}]}'


class Served:
    """An endpoint with one open episode, whose turns never end."""

    def __init__(self):
        self.endpoint = Endpoint("127.0.0.1")
        self.asked = asyncio.Event()
        self.cancelled = asyncio.Event()

    async def chat(self, request, headers):
        self.asked.set()
        try:
            await asyncio.Future()
        finally:
            self.cancelled.set()

    async def post(self, part):
        """Send a request's headers, and this part of its body."""
        url = httpx.URL(self.access.base_url)
        reader, writer = await asyncio.open_connection(url.host, url.port)
        head = (
            f"POST {url.path}/chat/completions HTTP/1.1\r\nHost: {url.host}\r\n"
            f"Authorization: Bearer {self.access.api_key}\r\nContent-Length: {len(BODY)}\r\n\r\n"
        )
        writer.write(head.encode() + part)
        return reader, writer


@pytest.fixture
async def served():
    served = Served()
    served.handler_before = signal.getsignal(signal.SIGTERM)
    served.running = asyncio.create_task(served.endpoint.run())
    policy = Policy("m", SimpleNamespace(max_model_len=8), None)
    with served.endpoint.open(policy, served.chat, count_tokens=None) as served.access:
        yield served
    await cancel(served.running)


async def test_a_stalled_body_gets_a_408_and_its_connection_is_closed(served, monkeypatch):
    monkeypatch.setattr(http_server, "IDLE_SECONDS", 0.05)
    reader, writer = await served.post(BODY[:9])
    reply = await reader.read()
    writer.close()
    assert reply.startswith(b"HTTP/1.1 408")
    assert b"stalled after 9 bytes" in reply
    assert not served.asked.is_set()


async def test_a_client_that_hangs_up_is_no_longer_waited_for(served):
    _, writer = await served.post(BODY)
    await served.asked.wait()
    assert not served.cancelled.is_set()
    writer.close()
    await asyncio.wait_for(served.cancelled.wait(), 30)


async def test_it_leaves_signals_to_the_worker_and_stops_with_a_request_in_flight(served, caplog):
    reader, writer = await served.post(BODY)
    await served.asked.wait()
    assert signal.getsignal(signal.SIGTERM) == served.handler_before
    await cancel(served.running)
    assert served.endpoint.closed
    assert served.cancelled.is_set()
    assert await reader.read() == b""
    assert not caplog.records
    writer.close()


async def test_another_route_is_told_what_is_served(served):
    async with httpx.AsyncClient(trust_env=False) as http:
        reply = await http.post(f"{served.access.base_url}/embeddings")
    assert reply.status_code == 404
    assert "only /chat/completions" in reply.json()["error"]["message"]
