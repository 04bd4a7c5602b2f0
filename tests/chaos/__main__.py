"""Runs jobs through real processes under faults. Exit status 1 means that the history is not clean."""

import argparse
import asyncio
import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.harness import CLEAN, chaos
from tests.chaos.servers import SETUPS
from tests.support.processes import server_program

parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
parser.add_argument("--jobs", type=int, default=100_000)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--setup", choices=SETUPS, default="single")
parser.add_argument("--native", action="store_true", help="a tiny random model in the place of the stub")
options = parser.parse_args()

folder, model = Path(tempfile.mkdtemp(prefix="chaos-")), None
print(f"the log and the history stay in {folder} if it fails", file=sys.stderr)
if options.native:
    from tests.support.models import Zoo

    model = Zoo(folder)()
verdict, facts = asyncio.run(
    chaos(server_program(), folder, options.jobs, options.faults, options.seed, options.setup, model)
)
print(json.dumps({**verdict, **facts}))
sys.exit(1) if verdict != CLEAN else shutil.rmtree(folder)
