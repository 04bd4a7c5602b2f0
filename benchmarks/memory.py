"""Memory, measured in a process of its own: `python -m benchmarks.memory NAME` prints bytes as JSON."""

import asyncio
import ctypes
import json
import subprocess
import sys
from pathlib import Path

from benchmarks import peers, workloads
from benchmarks.harness import MODEL
from pipeline import Sampling
from pipeline.client.jobs import make_job
from pipeline.runtime.tasks import first_of
from pipeline.serving.role import JobContext
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.engine.protocol import ModelInput
from workers.model.checkpoint.loading import quiet
from workers.roles.reference import Reference


def measure(*arguments):
    command = [sys.executable, "-m", __name__, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def resident(field="VmRSS"):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def baseline():
    """With the model's code imported, so that only its data counts."""
    import transformers.models.llama.modeling_llama  # noqa: F401

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident()


def side(start, stop):
    before = baseline()
    runner = ModelRunner(MODEL, "cpu", layers=slice(int(start), int(stop)))
    return resident() - before, sum(weight.nbytes for weight in runner.model.module.parameters())


def loaded(folder):
    """What a bfloat16 engine holds before its cache fills, and the size of its checkpoint."""
    before = baseline()
    engine = NativeEngine(ModelRunner(folder, "cpu", "bfloat16"))
    asyncio.run(
        first_of(engine.score(ModelInput(workloads.ids(8)), [workloads.ids(8)], Sampling()), engine.run())
    )
    return resident() - before, sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))


def scoring(who):
    """The peak above the float32 weights, for 4 rows of 2,048 tokens."""
    before, jobs = baseline(), [(workloads.ids(1), [workloads.ids(2047, row) for row in range(4)])]
    if who == "padded":
        peers.padded(jobs)
        module = peers.model()
    else:
        engine = NativeEngine(ModelRunner(MODEL, "cpu"))
        job, module = make_job(jobs[0][0], completion_ids=jobs[0][1]), engine.model.module
        asyncio.run(first_of(Reference(engine).handle(job, JobContext()), engine.run()))
    return resident("VmHWM") - before - sum(weight.nbytes for weight in module.parameters())


if __name__ == "__main__":
    quiet()
    print(json.dumps({"side": side, "loaded": loaded, "scoring": scoring}[sys.argv[1]](*sys.argv[2:])))
