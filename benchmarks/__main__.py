"""Runs the benchmarks and prints one Markdown table. Exit status 1 means that a result was wrong."""

import argparse
import asyncio
import sys
from pathlib import Path

from benchmarks import (
    bfloat16,
    episodes,
    grammar,
    host,
    images,
    many_workers,
    planned_memory,
    plumbing,
    rollout,
    scoring,
    sharding,
    size,
    split,
    stragglers,
    through_vllm,
    training,
    viewer,
    weights,
)
from workers.model.checkpoint.loading import quiet

USUAL = [rollout.rollout, rollout.direct, rollout.generate, rollout.single, scoring.scoring]
USUAL += [rollout.two_workers, plumbing.scaling, plumbing.queue, split.split, weights.weights]
USUAL += [weights.large_update, weights.frequent_versions, size.size, stragglers.stragglers]
USUAL += [bfloat16.bfloat16_small, bfloat16.bfloat16_large, bfloat16.bfloat16_scoring]
USUAL += [bfloat16.drafts, bfloat16.experts, bfloat16.hybrid, bfloat16.gemma]
USUAL += [host.host, episodes.episode_prefill, episodes.episode_bytes, episodes.episode_time]
USUAL += [plumbing.history, viewer.viewer, grammar.schema, images.images]
USUAL += [many_workers.many_workers, training.train]
BY_NAME_ONLY = [
    plumbing.soak,
    stragglers.long_tail,
    sharding.sharding,
    planned_memory.planned_memory,
    through_vllm.through_vllm,
]
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in USUAL + BY_NAME_ONLY}


async def main(options):
    print("| Measure | Rollstream | Peer | Result |\n|---|---|---|---|")
    wrong = False
    for benchmark in [BENCHMARKS[name] for name in options.names] or USUAL:
        async for line in benchmark(options):
            print(f"| {line.measure} | {line.ours} | {line.peer} | {line.result} |", flush=True)
            if line.error:
                print(f"error: {line.error}", file=sys.stderr)
                wrong = True
    return wrong


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender; the median counts")
    parser.add_argument("--vllm-python", help="the Python of an environment with vLLM")
    parser.add_argument("--vllm-dtypes", default="bfloat16,float32", help="the faster one is the peer")
    parser.add_argument(
        "--questions", type=Path, help="JSONL with a `question` column, for the chat workload and `train`"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    quiet()
    sys.exit(asyncio.run(main(options)))
