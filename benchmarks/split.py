"""Split decode with 3 of 30 layers on the client, beside unsplit generation."""

import torch

from benchmarks import memory, workloads
from benchmarks.harness import MODEL, RUN, Line, fleet, rates, speedup
from benchmarks.rollout import Ours
from pipeline.config import WorkerConfig
from pipeline.runtime.child import cores
from workers import SplitClient


async def split(options):
    # Only one of the two workers is busy at a time, so each may use all cores.
    unsplit = WorkerConfig(role="generate", model=MODEL, threads=cores())
    async with (
        fleet(unsplit, unsplit.for_role("split", layers="3:")) as pipe,
        SplitClient(MODEL, 3, pipe.url, RUN, threads=1) as client,
    ):
        contenders = {
            "unsplit": Ours(pipe.generate),
            "split": Ours(client.generate),
            "sixteen": Ours(client.generate),
        }
        workload = {"unsplit": workloads.single, "split": workloads.single, "sixteen": workloads.sixteen}
        found = await rates(contenders, workload, 8 * options.rounds, workloads.ROLLOUT_WARM_UP)
    times, ratio = (
        [f"{1000 / found[name]:.1f} ms" for name in ("split", "unsplit")],
        found["unsplit"] / found["split"],
    )
    yield Line("Split against unsplit, time per token", *times, f"{ratio:.2f}x")
    yield speedup("Split, 16 sessions against one", found["sixteen"], found["split"])
    whole = memory.measure("side", 0, 30)
    for name, layers in [("client", (0, 3)), ("worker", (3, 30))]:
        used, weights = memory.measure("side", *layers)
        shares = f"{used / whole[0]:.0%} of the memory for {weights / whole[1]:.0%} of the weights"
        yield Line(
            f"Split {name} against the whole model",
            f"{used / 1e6:.0f} MB",
            f"{whole[0] / 1e6:.0f} MB",
            shares,
        )
    torch.set_num_threads(cores())  # the client had set one, for this whole process
