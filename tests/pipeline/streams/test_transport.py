"""Commands time out on silence and never on total time, and a server that is too old is named."""

import asyncio
import os
import signal
import sys
import time
from contextlib import asynccontextmanager

import hiredis
import pytest

from pipeline import Pipeline, RedisUnavailable
from pipeline.streams.transport.connection import Connection
from tests.support.processes import until
from tests.support.serving import Scripted, listening, serving
from tests.support.slow_link import slow_link

MB = 1_000_000


@asynccontextmanager
async def impatient(url, run, timeout):
    """A connection on which the first timeout is an error."""
    async with Connection(f"{url}?socket_timeout={timeout}", run, outage_timeout=0) as connection:
        yield connection


@pytest.mark.slow
@pytest.mark.parametrize(("size", "rate"), [(31 * MB, 2 * MB), (7 * MB, 400_000)])
@pytest.mark.parametrize("buffer_bytes", [1 << 16, 8 * MB], ids=["link", "tunnel"])
async def test_a_large_command_and_its_reply_cross_a_slow_link_once(server, run, size, rate, buffer_bytes):
    """The link is 20 times faster than in real life, and the timeout is 20 times shorter."""
    value = os.urandom(size)
    async with slow_link(server.port, 20 * rate, buffer_bytes) as link, impatient(link.url, run, 0.5) as slow:
        await slow.retry(lambda: slow.redis.set("key", value))
        assert await slow.retry(lambda: slow.redis.get("key")) == value
    assert (link.bytes_up, link.bytes_down) == pytest.approx((size, size), rel=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports acknowledged bytes")
async def test_a_command_that_drains_slowly_from_the_kernel_arrives(server, run):
    """The kernel takes the whole command at once, and needs three timeouts to send it."""
    async with slow_link(server.port, 200_000, 1 << 14) as link, impatient(link.url, run, 0.5) as slow:
        assert await slow.retry(lambda: slow.redis.set("key", bytes(300_000)))


@pytest.mark.slow
async def test_a_channel_crosses_a_slow_link_once(server, run):
    body = bytes(7 * MB)
    async with (
        slow_link(server.port, 3 * MB) as link,
        listening(f"{link.url}?socket_timeout=1.5", run, outage_timeout=0) as (channel, messages, task),
    ):
        channel.post(channel.name, body)
        await until(lambda: messages or task.done())
    assert messages == [body]
    assert link.bytes_up < 1.1 * len(body)


@pytest.mark.parametrize("size", [10, 6 * MB])
async def test_a_server_that_stops_reading_is_noticed(server, run, size):
    async with impatient(server.url, run, 0.2) as connection:
        os.kill(server.client.info("server")["process_id"], signal.SIGSTOP)
        with pytest.raises(RedisUnavailable, match="no answer in"):
            await asyncio.wait_for(connection.retry(lambda: connection.redis.set("key", bytes(size))), 10)


async def test_a_blocked_event_loop_does_not_time_a_command_out(server, run):
    async with impatient(server.url, run, 0.3) as connection:
        waiting = asyncio.create_task(connection.redis.blpop(["key"], 5))
        await asyncio.sleep(0)
        time.sleep(0.5)
        await asyncio.sleep(0.01)
        server.client.rpush("key", "value")
        assert await waiting == (b"key", b"value")


async def test_a_small_command_does_not_wait_for_large_ones(server, run):
    async with slow_link(server.port, 100_000) as link, Connection(link.url, run) as connection:
        large = [asyncio.create_task(connection.redis.set(key, bytes(MB))) for key in range(20)]
        await asyncio.sleep(0)
        await connection.redis.ping()
        assert not any(task.done() for task in large)
        for task in large:
            task.cancel()


async def test_a_cancelled_command_leaves_its_reply_to_nobody(url, run):
    async with Connection(url, run) as connection:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(connection.redis.blpop([run], 0.2), 0.02)
        assert await connection.redis.echo("next") == b"next"


@pytest.mark.parametrize(
    ("info", "found"),
    [(b"$22\r\nredis_version:6.0.16\r\n\r\n", "is version 6.0.16"), (b"-NOPERM no\r\n", "is too old")],
)
async def test_an_old_server_is_refused_with_the_version_that_is_needed(run, info, found):
    replies = {
        b"PING": b"+PONG\r\n",
        b"XRANGE": b"-ERR Invalid stream ID specified as stream command argument\r\n",
        b"INFO": info,
    }

    async def redis_6_0(reader, writer):
        commands = hiredis.Reader()
        while data := await reader.read(1000):
            commands.feed(data)
            while command := commands.gets():
                writer.write(replies[command[0]])
        writer.close()

    async with await asyncio.start_server(redis_6_0, "127.0.0.1", 0) as old:
        with pytest.raises(RedisUnavailable, match=f"{found}; Rollstream needs Redis 6.2 or later"):
            await Pipeline(f"redis://127.0.0.1:{old.sockets[0].getsockname()[1]}", run).__aenter__()


async def test_a_server_that_forbids_info_is_accepted(server, run):
    rules = "on", ">secret", "~rollstream:*", "+@all", "-@dangerous", "-@admin"
    server.client.execute_command("ACL", "SETUSER", "worker", *rules)
    url = server.url.replace("//", "//worker:secret@")
    async with Pipeline(url, run) as pipe, serving(url, run, Scripted()):
        assert (await pipe.generate([1])).samples
