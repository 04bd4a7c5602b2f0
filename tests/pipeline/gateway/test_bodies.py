"""Requests whose bodies come slowly, or never end."""

import asyncio
import errno
import tempfile
import tracemalloc

import pytest
from starlette.requests import Request

from pipeline import QueueFull
from pipeline.runtime import http_server
from tests.support.gateways import Finished, gateway, make_group

PIECE = b" " * (1 << 16)


@pytest.fixture
async def wait(monkeypatch):
    """A function that lets seconds pass at once on the event loop's clock, which otherwise stands still."""
    loop = asyncio.get_running_loop()
    now = [loop.time()]
    monkeypatch.setattr(loop, "time", lambda: now[0])

    async def wait(seconds):
        now[0] += seconds
        for _ in range(3):  # a timer that is due fires, and its task wakes
            await asyncio.sleep(0)

    return wait


@pytest.fixture
async def http():
    async with gateway(Finished(make_group(n=1, tokens=1))) as http:
        yield http


async def test_30_bodies_that_never_end_hold_bounded_memory_block_nobody_and_time_out(
    http, wait, monkeypatch
):
    async def endless():
        for _ in range(15):
            yield PIECE
        await stalled.wait()
        await asyncio.Future()

    monkeypatch.setattr(http_server, "MEMORY_BYTES", 2 << 20)
    stalled = asyncio.Barrier(31)
    live = b'{"prompt": "a"' + PIECE * 4 + b"}"
    await http.post("/generate", content=live)  # what a first request imports is not counted
    tracemalloc.start()
    try:
        requests = [asyncio.create_task(http.post("/generate", content=endless())) for _ in range(30)]
        await stalled.wait()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 6 << 20  # 28 MiB have come
    assert (await http.post("/generate", content=live)).status_code == 200
    await wait(http_server.IDLE_SECONDS + 1)
    replies = await asyncio.gather(*requests)
    assert {(reply.status_code, reply.headers["connection"]) for reply in replies} == {(408, "close")}


@pytest.mark.parametrize(("bytes_a_second", "status"), [(1000, 200), (1, 408)])
async def test_a_slow_upload_works_and_a_trickle_does_not(http, wait, bytes_a_second, status):
    async def ten_minutes():
        yield b'{"prompt": "a"'
        for _ in range(30):
            await wait(20)
            yield b" " * 20 * bytes_a_second
        yield b"}"

    assert (await http.post("/generate", content=ten_minutes())).status_code == status


async def pieces(count):
    for _ in range(count):
        yield PIECE
        await asyncio.sleep(0)


def request_of(count):
    chunks = pieces(count)

    async def receive():
        chunk = await anext(chunks, b"")
        return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

    return Request({"type": "http", "headers": []}, receive)


async def test_the_files_are_bounded_too_and_a_body_that_ends_frees_its_room(monkeypatch):
    monkeypatch.setattr(http_server, "MEMORY_BYTES", 0)
    monkeypatch.setattr(http_server, "TOTAL_BYTES", 3 * len(PIECE))
    reader = http_server.BodyReader(1 << 20)
    outcomes = await asyncio.gather(
        reader.read(request_of(9)), reader.read(request_of(9)), return_exceptions=True
    )
    assert {type(outcome) for outcome in outcomes} == {bytes, QueueFull}
    assert await reader.read(request_of(9)) == PIECE * 9


async def test_a_full_disk_refuses_only_bodies_that_need_a_file(monkeypatch):
    def no_file(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(http_server, "MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "TemporaryFile", no_file)
    assert await http_server.BodyReader(1 << 20).read(request_of(1)) == PIECE
    with pytest.raises(QueueFull, match="No space"):
        await http_server.BodyReader(1 << 20).read(request_of(2))


async def test_a_body_of_unknown_length_is_refused_once_it_is_too_large(http):
    reply = await http.post("/generate", content=pieces(17))
    assert (reply.status_code, "1,048,576 bytes" in reply.text) == (413, True)
