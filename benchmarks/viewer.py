"""`rollstream view` on a large output: the time to its first page, and its memory."""

import asyncio
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from benchmarks import workloads
from benchmarks.harness import Line
from pipeline import Group, Sample
from pipeline.rows import encode_row
from pipeline.runtime.child import Child, free_port, scratch_folder

_GROUPS, _SAMPLES, _TOKENS = 100_000, 4, 128


def rows(count, first=0):
    """Yields rows that differ only by their id, which is quicker to write and no quicker to read."""
    dice = random.Random(0)
    samples = [
        Sample(
            token_ids=workloads.ids(_TOKENS),
            text=" ".join(f"w{dice.randrange(1000)}" for _ in range(_TOKENS)),
            logprobs=[-dice.random() for _ in range(_TOKENS)],
            reward=dice.random(),
        )
        for _ in range(_SAMPLES)
    ]
    row = encode_row(Group(id="ID", prompt="A question", prompt_ids=workloads.ids(64), samples=samples).row())
    return (row.replace(b"ID", b"%d" % number, 1) for number in range(first, first + count))


async def keep_writing(path):
    with path.open("ab", buffering=0) as file:
        for row in rows(10 * _GROUPS, first=_GROUPS):
            file.write(row)
            await asyncio.sleep(0.01)


async def viewer(options):
    with scratch_folder() as folder:
        path = Path(folder, "out.jsonl")
        with path.open("wb") as file:
            file.writelines(rows(_GROUPS))
        size = f"{_GROUPS:,} groups ({path.stat().st_size / 1e9:.1f} GB)"
        writer = asyncio.create_task(keep_writing(path))
        port = free_port()
        began = time.perf_counter()
        server = Child(
            [str(Path(sys.executable).with_name("rollstream")), "view", str(path), f"--port={port}"]
        )
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as http:

            async def page(**query):
                return await (await http.get("/api/groups", params={"order": "asc", **query})).json()

            def line(measure):
                memory = psutil.Process(server.pid).memory_info().rss / 1e6
                return Line(measure, f"{time.perf_counter() - began:.2f} s, {memory:.0f} MB", "", "")

            reply = None
            while not reply:
                await asyncio.sleep(0.02)
                with suppress(aiohttp.ClientConnectionError):
                    reply = await page()
            yield line(f"From the command to the first page of {size}")
            while not reply["complete"]:
                reply = await page()
            yield line("Until all are read")
            for measure, query in [
                ("A sort by reward", {"sort": "reward"}),
                ("A search", {"text": "absent"}),
            ]:
                began = time.perf_counter()
                await page(**query)
                yield line(measure)
        writer.cancel()
        server.kill()
