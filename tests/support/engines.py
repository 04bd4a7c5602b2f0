"""Native engines on tiny models."""

from pipeline import Sampling
from pipeline.client.jobs import make_job
from pipeline.serving.role import JobContext
from tests.support.models import build
from tests.support.serving import running
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.roles.generate import Generate

TOKEN_GIB = 4 * 2 * 2 * 32 * 4 / 2**30


def native(name, tokens=4096, **options):
    return running(NativeEngine(ModelRunner(name, "cpu", cache_gib=tokens * TOKEN_GIB), **options))


async def generate(engine, prompt, **sampling):
    return await Generate(engine).handle(make_job(prompt, Sampling(**{"seed": 1, **sampling})), JobContext())


def tokens(group):
    return [sample.token_ids for sample in group.samples]


def updated():
    model = build()
    for weight in model.parameters():
        weight.data *= 1.3
    return model
