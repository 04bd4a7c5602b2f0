"""The producers and the ranks of a chaos run. Each may be killed at any moment and started again."""

import asyncio
import json
import os
import sys
import time
from contextlib import suppress

from pipeline import JobTimeout, Pipeline, RedisUnavailable
from tests.chaos.conditions import Conditions
from tests.chaos.workload import PACED_GROUPS, RUN, Workload, read_json, write_json
from tests.support.processes import until

PRODUCERS = 2
RANKS = 2
CLIENT_OPTIONS = {"worker_timeout": None, "redis_timeout": 600}


def checkpoint(folder, rank):
    """Return a rank's last checkpoint."""
    empty = {"state": None, "history_bytes": 0, "progress": {"outcomes": 0, "failures": 0}}
    return read_json(folder / f"checkpoint-{rank}", empty)


def progress(folder, what):
    """Return how many "outcomes" or "failures" the ranks' checkpoints hold in all."""
    return sum(read_json(folder / f"progress-{rank}", {what: 0})[what] for rank in range(RANKS))


def history(folder, rank):
    """Yield the id and the JSON row of each outcome that a rank had up to its last checkpoint."""
    left = checkpoint(folder, rank)["history_bytes"]
    with (folder / f"history-{rank}").open("a+b") as file:
        file.seek(0)
        while left > 0:
            line = file.readline()
            left -= len(line)
            id, row = line.split(b" ", 1)
            yield id.decode(), row


async def produce(url, folder, index, lease):
    """Submit this producer's jobs up to the quota, and stay open to resend lost ones.

    Jobs that a rank's checkpoint has already consumed are skipped.
    """
    workload = Workload(**read_json(folder / "workload", None))
    consumed = {id for rank in range(RANKS) for id, _ in history(folder, rank)}
    number = index
    stages = workload.stages
    async with Pipeline(url, RUN, max_jobs=2000, lease=lease, **CLIENT_OPTIONS) as pipe:
        while True:
            numbers = range(number, read_json(folder / "quota", 0), PRODUCERS)[:100]
            number += PRODUCERS * len(numbers)
            fresh = [one for one in numbers if str(one) not in consumed]
            await asyncio.gather(*(pipe.submit(*workload.job(n), id=str(n), stages=stages) for n in fresh))
            await asyncio.sleep(0 if numbers else 0.05)


async def train(url, folder, rank, lease):
    """Append every outcome to this rank's history, with a checkpoint and a commit every 0.3 s.

    A restart cuts the history back to the last checkpoint, as a real trainer loses its later steps.
    """
    saved = checkpoint(folder, rank)
    counts = dict(saved["progress"])
    saved_at = 0
    paced = read_json(folder / "workload", None)["paced"]
    conditions = Conditions(folder)
    write_json(folder / f"progress-{rank}", counts)
    async with Pipeline(url, RUN, lease=lease, **CLIENT_OPTIONS) as pipe:
        options = {"groups": PACED_GROUPS, "max_staleness": 1} if paced else {"groups": 64, "timeout": 0.2}
        results = pipe.results(state=read_json(folder / "states", []), **options)
        conditions.set(f"joined {os.getpid()}")
        with (folder / f"history-{rank}").open("ab") as log:
            log.truncate(saved["history_bytes"])
            while True:
                with suppress(JobTimeout):
                    batch = await anext(results)
                    failures = batch.failures + batch.dropped
                    assert all(len(group.images) == len(group.image_hashes) for group in batch.groups)
                    for outcome in batch.groups + failures:
                        log.write(f"{outcome.id} {json.dumps(outcome.row())}\n".encode())
                    counts["outcomes"] += len(batch.groups) + len(failures)
                    counts["failures"] += len(failures)
                    for _ in range(batch.regenerated):
                        conditions.note_hit("regenerated")
                if counts != saved["progress"] and (paced or time.monotonic() > saved_at + 0.3):
                    log.flush()
                    state = results.state_dict()
                    saved = {"state": state, "history_bytes": log.tell(), "progress": dict(counts)}
                    write_json(folder / f"checkpoint-{rank}", saved)
                    write_json(folder / f"progress-{rank}", counts)
                    await results.commit()
                    saved_at = time.monotonic()
                if paced:
                    conditions.set("stepped")
                    await until(lambda: not conditions.holds("stepped"), 600)


def main(actor, *arguments):
    """Run `produce` or `train` as this process."""
    try:
        asyncio.run(actor(*arguments))
    except RedisUnavailable as error:
        if not str(error).startswith("cannot reach"):
            raise
        sys.exit(str(error))  # it started during an outage, and the harness restarts it
