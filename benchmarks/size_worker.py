"""A worker that adds its stage's fields to a large group at next to no cost, and the same on bare streams.

`python -m benchmarks.size_worker URL RUN STAGE`
"""

import asyncio
import functools
import random
import sys

from redis.asyncio import Redis

from pipeline import Group, Sample, Sampling, Span
from pipeline.config import WorkerConfig
from pipeline.protocol.arrays import pack_floats, pack_ids
from pipeline.protocol.codec import encode
from pipeline.serving.role import Role
from pipeline.serving.worker import Worker
from pipeline.streams.transport.connection import Connection

STAGES = ["generate", "reward", "reference"]
HOPS = [f"bare:{name}" for name in (*STAGES, "results")]
SAMPLING = Sampling(n=16, max_tokens=8192, seed=0)
_RNG = random.Random(0)
PROMPT = _RNG.choices(range(150_000), k=256)
IDS = _RNG.choices(range(150_000), k=SAMPLING.max_tokens)
LOGPROBS = [-_RNG.randrange(1 << 20) / (1 << 17) for _ in IDS]  # exact in float32
_TEXT = "word" * len(IDS)
_PACKED = pack_ids(IDS), pack_floats(LOGPROBS)
_MAX_JOBS = 4


def fill(stage, job):
    """Add a stage's fields. With `lists` in the job's meta, the arrays are lists, as an engine gives them."""
    ids, logprobs = (IDS, LOGPROBS) if job.meta["lists"] else _PACKED
    if stage == "generate":
        fields = {"token_ids": ids, "logprobs": logprobs, "text": _TEXT, "finish_reason": "length"}
        sample = Sample(versions=[Span(version=0, start=0, end=len(ids))])
        job.samples = [sample.model_copy(update=fields) for _ in range(job.sampling.n)]
    for index, sample in enumerate(job.samples):
        if stage == "reward":
            sample.reward = float(index % 2)
        elif stage == "reference":
            sample.ref_logprobs = logprobs
    return job


@functools.cache
def bodies():
    """The bytes of a job on each of the hops."""
    job = Group(id="0" * 32, prompt_ids=PROMPT, sampling=SAMPLING, meta={"lists": False}, stages=STAGES)
    return [encode(job), *(encode(fill(stage, job)) for stage in STAGES)]


class Filler(Role):
    job_type = Group

    def __init__(self, stage):
        self.stage = stage

    def free_slots(self, held):
        return _MAX_JOBS - held

    async def handle(self, job, context):
        return fill(self.stage, job)


async def bare(redis, hop):
    source, target, body = HOPS[hop], HOPS[hop + 1], bodies()[hop + 1]
    while True:
        for _, entries in await redis.xreadgroup("all", "worker", {source: ">"}, _MAX_JOBS, 2000, noack=True):
            async with redis.pipeline(transaction=False) as commands:
                for entry, _ in entries:
                    commands.xadd(target, {"body": body}).xdel(source, entry)
                await commands.execute()


async def main(url, run, stage):
    worker = Worker(Connection(url, run), Filler(stage), WorkerConfig())
    await asyncio.gather(worker.run(), bare(Redis.from_url(url, protocol=2), STAGES.index(stage)))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
