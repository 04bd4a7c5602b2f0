"""Real servers and real processes, none of which outlives the tests."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import redis

from pipeline.runtime.child import Child, free_port, python

ROLLSTREAM = str(Path(sys.executable).with_name("rollstream"))


def server_program():
    return (
        os.environ.get("TEST_REDIS_SERVER") or shutil.which("redis-server") or shutil.which("valkey-server")
    )


def rollstream(*args, **options):
    return subprocess.run(
        [ROLLSTREAM, *map(str, args)], capture_output=True, text=True, timeout=280, **options
    )


async def until(condition, seconds=30):
    """Polls a function, which may be async, and returns its first true value."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := (await value if asyncio.iscoroutine(value) else value):
                return value
            await asyncio.sleep(0.02)


class Listener:
    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.child = Child(self.command(), output=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.01)
        raise TimeoutError(f"{self.command()} did not start")

    def kill(self):
        self.child.kill()


class FakeServer(Listener):
    def command(self):
        return python("pipeline.streams.fake_server", self.port)


class Server(Listener):
    def __init__(self, program, folder, *options):
        super().__init__()
        self.program, self.folder, self.options = program, folder, list(map(str, options))
        self.client = redis.Redis.from_url(self.url, protocol=2, decode_responses=True)

    def command(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        where = ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(self.folder)]
        return [self.program, *where, "--save", "", "--appendonly", "yes", *self.options]

    def restart(self, empty=False):
        self.kill()
        if empty:
            shutil.rmtree(self.folder)
        self.start()


class Processes:
    def __init__(self):
        self.children = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in self.children:
            child.kill()

    def start(self, *command, **options):
        self.children.append(Child(list(map(str, command)), **options))
        return self.children[-1]

    def worker(self, url, run, role, *flags, env=(), **options):
        env = {"ROLLSTREAM_THREADS": "1", **dict(env)}
        return self.start(
            ROLLSTREAM, "worker", role, "--redis", url, "--run", run, *flags, env=env, **options
        )
