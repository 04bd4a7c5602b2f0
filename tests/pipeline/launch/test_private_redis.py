"""The private Redis of a command."""

import asyncio
import os
import signal
import tempfile
from urllib.parse import urlsplit

import psutil
import pytest
from redis.asyncio import Redis

from pipeline import RedisUnavailable
from pipeline.launch.private_redis import redis_or_private
from pipeline.streams.transport.connection import check_reachable
from tests.support.processes import until


@pytest.mark.expect_log("the private Redis ended with status -9")
async def test_it_is_restarted_with_its_data_and_ends_with_the_block(program):
    async def pid_and_value():
        async with Redis.from_url(url) as redis:
            return (await redis.info("server"))["process_id"], await redis.get("key")

    async def reachable():
        [error] = await asyncio.gather(check_reachable(url, "default"), return_exceptions=True)
        return error is None

    async with redis_or_private(None) as url:
        async with Redis.from_url(url) as redis:
            await redis.set("key", "value")
        first_pid, _ = await pid_and_value()
        os.kill(first_pid, signal.SIGKILL)
        await until(lambda: not psutil.pid_exists(first_pid))
        await until(reachable)
        second_pid, value = await pid_and_value()
        assert value == b"value"
    assert not psutil.pid_exists(second_pid)


async def check_password(url, caplog):
    address = urlsplit(url)
    await check_reachable(url, "default")
    async with Redis.from_url(url) as redis:  # this client logs in with HELLO
        assert await redis.set("key", "value")
    for login in "", ":wrong@":
        with pytest.raises(RedisUnavailable, match=r"(?i)authentication required|invalid username-password"):
            await check_reachable(f"redis://{login}127.0.0.1:{address.port}", "default")
    commands = [child.cmdline() for child in psutil.Process().children()]
    assert str(address.port) in str(commands)
    assert address.password not in f"{commands} {caplog.text}"


async def test_on_a_port_it_has_a_password(program, tmp_path, monkeypatch, caplog):
    too_deep_for_a_socket = tmp_path / ("x" * 100)
    too_deep_for_a_socket.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(too_deep_for_a_socket))
    async with redis_or_private(None) as url:
        await check_password(url, caplog)


@pytest.mark.slow
@pytest.mark.expect_log("using fakeredis")
async def test_fakeredis_has_a_password(monkeypatch, caplog):
    monkeypatch.setattr("shutil.which", lambda program: None)
    async with redis_or_private(None) as url:
        await check_password(url, caplog)
