"""What a client's poll and a worker's heartbeat cost Redis, in a large fleet against a small one."""

from benchmarks.harness import RUN, Line, redis_seconds
from pipeline.launch.private_redis import redis_or_private
from pipeline.protocol.status import WorkerInfo
from pipeline.streams.job_queue import EncodedJob, JobQueue
from pipeline.streams.queue_consumer import QueueConsumer, Speed, exchange_speeds
from pipeline.streams.status import read_snapshot
from pipeline.streams.transport.connection import Connection

_CALLS = 500
_REPORT = WorkerInfo(host="node-17", engine="native", model="Qwen/Qwen3-8B", fingerprint="0" * 64, version=0)


async def join(connection, count):
    """Add generate workers that hold a job each, and return the last. They are only their keys in Redis."""
    jobs = [EncodedJob(str(id), "generate", 1, b"x") for id in range(count)]
    await JobQueue(connection, "client", 600).submit(jobs, count, count)
    for _ in jobs:
        worker = QueueConsumer(connection, "stage:generate", 600)
        await worker.take(1)
        await worker.renew(_REPORT)
    return worker


async def cost(redis, call):
    """Return the bytes that Redis sends for one call, and its processor seconds."""

    async def used():
        return (await redis.info("stats"))["total_net_output_bytes"], await redis_seconds(redis)

    before = await used()
    for _ in range(_CALLS):
        await call()
    return [(end - start) / _CALLS for start, end in zip(before, await used(), strict=True)]


async def costs(count):
    async with redis_or_private(None) as url, Connection(url, RUN) as connection:
        worker = await join(connection, count)

        async def heartbeat():
            await worker.renew(_REPORT)
            await exchange_speeds(worker, Speed(1000.0, 0.02))

        poll = await cost(connection.redis, lambda: read_snapshot(connection, ["generate"], brief=True))
        return {"A client's poll": poll, "A worker's heartbeat": await cost(connection.redis, heartbeat)}


async def many_workers(options):
    small, large = await costs(10), await costs(1000)
    for name in large:
        ours, peer = (
            f"{size:,.0f} B, {1e3 * seconds:.2f} ms" for size, seconds in (large[name], small[name])
        )
        ratio = large[name][1] / small[name][1]
        yield Line(f"{name}, in Redis: 1,000 workers against 10", ours, peer, f"{ratio:.2f}x")
