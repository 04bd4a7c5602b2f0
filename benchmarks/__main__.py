"""Runs the benchmarks and prints one Markdown table. Exit status 1 means that a target was missed."""

import argparse
import asyncio
import sys

from benchmarks import rollout, scoring, split, weights
from workers.model.loading import quiet

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        rollout.generate,
        scoring.scoring,
        weights.weights,
        split.split,
    )
}


async def main(options):
    print("| Measure | Rollstream | Peer | Result | Target |\n|---|---|---|---|---|")
    missed = False
    for name in options.names or BENCHMARKS:
        async for line in BENCHMARKS[name](options):
            verdict = {True: ": met", False: ": missed", None: ""}[line.met]
            print("|", " | ".join(line[:5]) + verdict, "|", flush=True)
            missed |= line.met is False
    return missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contender; the median counts")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    quiet()
    sys.exit(asyncio.run(main(options)))
