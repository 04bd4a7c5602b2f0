"""Generation, from submit to the last result."""

import asyncio

from benchmarks import peers, workloads
from benchmarks.harness import MODEL, Line, fleet, rates, speedup
from pipeline.cli.crew import Post

GENERATOR = Post("generate", {"model": MODEL})


class Ours:
    def __init__(self, generate):
        self._generate, self.groups = generate, []

    async def __call__(self, jobs):
        self.groups = await asyncio.gather(*(self._generate(*job) for job in jobs))
        return sum(len(sample.token_ids) for group in self.groups for sample in group.samples)

    def exactness(self, workload):
        pairs = [(group.prompt_ids, group.samples[-1]) for group in self.groups[::3]]
        gap = max(peers.gap(prompt, sample.token_ids, sample.logprobs) for prompt, sample in pairs)
        return Line(f"{workload}: logprobs against a forward pass", "", "", f"{gap:.1e}", "1e-3", gap <= 1e-3)


async def generate(options):
    async with fleet(GENERATOR) as pipe:
        contenders = {"ours": Ours(pipe.generate), "generate": peers.generate}
        found = await rates(contenders, workloads.rollout, options.rounds, workloads.ROLLOUT_WARM_UP)
    yield speedup("Rollout against `generate` per group", found["ours"], found["generate"], 3)
    yield contenders["ours"].exactness("Rollout")
