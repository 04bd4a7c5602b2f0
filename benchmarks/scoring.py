"""Reference scoring, from submit to the last result."""

import asyncio

from benchmarks import memory, peers, workloads
from benchmarks.harness import MODEL, Line, fleet, rates, speedup
from pipeline.config import WorkerConfig

SCORER = WorkerConfig(role="reference", model=MODEL)


async def scoring(options):
    async with fleet(SCORER) as pipe:

        async def ours(jobs):
            return sum(
                len(row) for rows in await asyncio.gather(*(pipe.score(*job) for job in jobs)) for row in rows
            )

        contenders = {"ours": ours, "padded": peers.padded}
        found = await rates(contenders, workloads.scoring, options.rounds, workloads.SCORING_WARM_UP)
    yield speedup("Scoring against the padded forward pass", found["ours"], found["padded"])
    ours, padded = (memory.measure("scoring", who) for who in ("ours", "padded"))
    sizes = f"{ours / 1e6:,.0f} MB", f"{padded / 1e6:,.0f} MB", f"{ours / padded:.2f}x"
    yield Line("Scoring 4 x 2,048 tokens, peak memory above the weights", *sizes)
