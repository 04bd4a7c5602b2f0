"""A channel's messages arrive whatever happens to its connections."""

import asyncio
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from pipeline.protocol.errors import RedisUnavailable
from pipeline.streams.transport.connection import Connection
from tests.support.processes import Server, until
from tests.support.serving import listening


async def test_messages_arrive_in_order_and_leave_redis_empty(url, run):
    bodies = [b"%d" % number * (number % 3 * 50_000) for number in range(30)]
    async with listening(url, run) as (channel, messages, _), Connection(url, run) as connection:
        for number, body in enumerate(bodies):
            channel.post(channel.name, body)
            if number % 4 == 0:
                await asyncio.sleep(0)
        await channel.flush()
        await until(lambda: messages == bodies)

        async def emptied():
            return not await connection.redis.xlen(f"{connection.prefix}inbox:{channel.name}")

        await until(emptied)
    assert messages == bodies


@pytest.mark.expect_log("does not answer")
async def test_messages_outlive_cut_connections_lost_scripts_and_restarts(server, run):
    faults = {
        b"none": lambda: None,
        b"cut": lambda: server.client.client_kill_filter(_type="normal"),
        b"flush": server.client.script_flush,
        b"restart": lambda: server.restart(empty=True),
    }
    async with listening(server.url, run) as (channel, messages, _):
        for name, fault in faults.items():
            fault()
            channel.post(channel.name, name)
            await until(lambda name=name: name in messages)


@pytest.mark.slow
async def test_a_silent_redis_is_noticed(server, run):
    async with listening(f"{server.url}?socket_timeout=1.7&protocol=3", run, outage_timeout=0) as (
        channel,
        messages,
        task,
    ):
        await asyncio.sleep(0.85)
        channel.post(channel.name, b"late in a read")
        await asyncio.sleep(1.2)
        assert messages and not task.done()
        server.client.client_pause(5000)
        with pytest.raises(RedisUnavailable, match="no answer in"):
            await task


@pytest.mark.slow
async def test_a_blocked_event_loop_is_not_taken_for_a_silent_redis(server, run):
    """The reply needs many turns of the loop, and several of them outlast the timeout."""
    async with listening(f"{server.url}?socket_timeout=1.5", run, outage_timeout=0) as (
        channel,
        messages,
        task,
    ):
        await until(lambda: server.client.info("clients")["blocked_clients"])
        server.client.xadd(f"rollstream:{{{run}}}:inbox:{channel.name}", {"body": b"x" * 4_000_000})
        for _ in range(3):
            time.sleep(1.6)
            await asyncio.sleep(0)
        assert not messages
        await until(lambda: task.done() or messages)
        assert not task.done()


async def test_messages_stay_out_of_the_append_only_file(server, run):
    async with listening(server.url, run) as (channel, messages, _):
        channel.post(channel.name, b"passing")
        await until(lambda: messages)
        server.client.set("key", "lasting")
    folder = Path(server.client.config_get("dir")["dir"])
    written = b"".join(file.read_bytes() for file in folder.rglob("*.aof"))
    assert (b"lasting" in written, b"passing" in written) == (True, False)


@pytest.mark.expect_log("does not answer")
async def test_lowering_the_outage_timeout_ends_a_wait_that_has_begun(server, run):
    async with listening(server.url, run, outage_timeout=120) as (channel, _, task):
        server.kill()
        await asyncio.sleep(0.2)
        channel._connection.outage_timeout = 0
        with pytest.raises(RedisUnavailable):
            await asyncio.wait_for(task, 30)


async def test_a_channel_logs_in_as_its_url_says(server, run):
    server.client.execute_command("ACL", "SETUSER", "ada", "on", ">secret", "~rollstream:*", "+@all")
    url = server.url.replace("//", "//ada:secret@") + "/3?client_name=split"
    async with listening(url, run) as (channel, messages, _):
        channel.post(channel.name, b"hello")
        await until(lambda: messages == [b"hello"])
        ours = [client for client in server.client.client_list() if client["name"] == "split"]
    assert [(client["user"], client["db"]) for client in ours] == [("ada", "3")] * 3


async def test_a_channel_works_over_a_unix_socket(program, run):
    with TemporaryDirectory() as folder:  # `tmp_path` can be too long for a socket's name
        path = Path(folder, "socket")
        with Server(program, Path(folder, "redis"), "--unixsocket", path):
            async with listening(f"unix://{path}", run) as (channel, messages, _):
                channel.post(channel.name, b"hello")
                await until(lambda: messages)
    assert messages == [b"hello"]
