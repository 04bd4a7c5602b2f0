from contextlib import aclosing

from pipeline import Sampling
from tests.support.serving import running
from workers.engine.protocol import EngineRequest, ModelInput
from workers.engine.stub import StubEngine


async def test_a_finished_sample_frees_its_slot():
    completions = {0: [], 1: [97] * 980}
    request = EngineRequest(ModelInput([1]), Sampling(n=2, max_tokens=1000), completions)
    async with (
        running(StubEngine(0.01, max_sequences=2)) as engine,
        aclosing(engine.generate(request)) as steps,
    ):
        await anext(steps)
        assert engine.free_slots() == 0
        while not any(output.finish_reason for output in await anext(steps)):
            pass
        assert engine.free_slots() == 1
