"""Runs jobs through real processes under faults. Exit status 1 means that the history is not clean."""

import argparse
import asyncio
import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.checks import CLEAN
from tests.chaos.harness import chaos, episode_chaos
from tests.support.deployments import SETUPS
from tests.support.processes import server_program

parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
parser.add_argument("--jobs", type=int, default=100_000)
parser.add_argument("--faults", type=int, default=300)
parser.add_argument("--large", type=int, default=40, help="groups of 16 x 8,192 tokens, for the stub")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--lease", type=float, default=2.0, help="the workers' lease in seconds")
parser.add_argument("--setup", choices=SETUPS, default="single")
parser.add_argument("--native", action="store_true", help="a tiny random model in the place of the stub")
parser.add_argument("--episodes", type=int, help="so many five-turn episodes in the place of the jobs")
parser.add_argument("--paced", action="store_true", help="train on the episodes with max_staleness=1")
options = parser.parse_args()
if options.episodes and (options.native or options.setup != "single"):
    parser.error("--episodes runs on the stub engine and a single Redis")

folder = Path(tempfile.mkdtemp(prefix="chaos-"))
print(f"the log and the histories stay in {folder} if it fails", file=sys.stderr)
model = None
if options.native:
    from tests.support.models import Zoo

    model = Zoo(folder)()
shared = {"faults": options.faults, "seed": options.seed, "lease": options.lease}
if options.episodes:
    run = episode_chaos(server_program(), folder, episodes=options.episodes, paced=options.paced, **shared)
else:
    large = 0 if model else options.large
    run = chaos(
        server_program(), folder, jobs=options.jobs, large=large, setup=options.setup, model=model, **shared
    )
verdict, summary = asyncio.run(run)
print(json.dumps({**verdict, **summary}))
if verdict != CLEAN:
    sys.exit(1)
shutil.rmtree(folder)
