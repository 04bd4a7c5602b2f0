"""Sampling under a JSON schema, against sampling as many tokens without one."""

import asyncio
from functools import partial

from benchmarks import workloads
from benchmarks.harness import MODEL, rates, speedup
from benchmarks.rollout import Ours
from pipeline import Sampling
from pipeline.client.jobs import make_job
from pipeline.runtime.tasks import cancel
from pipeline.serving.role import JobContext
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.roles.generate import Generate

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["author", "editor", "reader"]},
        "note": {"type": "string"},
    },
    "required": ["name", "age", "role", "note"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 20}  # more than fit, so that no sample ends early


def groups(round, **options):
    """2 groups of 8 samples of 48 tokens. Each contender has its own prompts, so none finds them cached."""
    sampling = Sampling(n=8, max_tokens=48, seed=round, **options)
    return [(workloads.ids(8, round, row, *options), sampling) for row in range(2)]


async def schema(options):
    role = Generate(NativeEngine(ModelRunner(MODEL, "cpu")))
    engine = asyncio.create_task(role.run())
    jobs = {"schema": partial(groups, json_schema=PEOPLE), "free": partial(groups, ignore_eos=True)}
    contenders = {name: Ours(lambda *job: role.handle(make_job(*job), JobContext())) for name in jobs}
    warm_up = [(workloads.ids(8), Sampling(n=8, max_tokens=4, json_schema=PEOPLE))]
    found = await rates(contenders, jobs, 2 * options.rounds, warm_up)
    await cancel(engine)
    yield speedup("Sampling under a JSON schema against without", found["schema"], found["free"])
