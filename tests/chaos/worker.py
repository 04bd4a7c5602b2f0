"""`rollstream worker` with a stub engine that loads weights, and can be sick, slow or killed by a job."""

import asyncio
import os
import signal
import sys
from contextlib import aclosing

from pipeline.cli import terminal
from pipeline.protocol.errors import NonFinite
from pipeline.runtime.tasks import first_of
from tests.chaos.conditions import Conditions
from tests.chaos.policy import policy
from tests.chaos.workload import POISON_PROMPT
from workers.cli import build, worker
from workers.engine.stub import StubEngine

SLOWDOWN = 20


class FaultyEngine(StubEngine):
    skeleton = policy(0)

    def __init__(self, conditions, index, **options):
        super().__init__(**options)
        self._conditions = conditions
        self._index = index

    async def generate(self, request):
        self._conditions.rename("sicken generate", f"sicken generate {self._index}")  # the first to look
        if self._conditions.holds(f"sicken generate {self._index}"):
            self._conditions.note_hit("sicken generate")
            raise NonFinite("the logits hold NaN")
        if request.prompt.token_ids == POISON_PROMPT:
            self._conditions.note_hit("poison generate")
            os.kill(os.getpid(), signal.SIGKILL)
        if self._conditions.holds(f"slow generate {self._index}"):
            self._conditions.note_hit("slow generate")
        async with aclosing(super().generate(request)) as steps:
            async for outputs in steps:
                yield outputs

    async def swap(self, weights, changed, version, adapter=None):
        expected = policy(version).state_dict()
        assert all(weights[name].equal(tensor) for name, tensor in expected.items()), "wrong weights"
        return await super().swap(weights, changed, version, adapter)

    async def run(self):
        self._conditions.set(f"joined {os.getpid()}")
        await first_of(super().run(), self._follow_speed())

    async def _follow_speed(self):
        usual = self.step_seconds
        while True:
            is_slow = self._conditions.holds(f"slow generate {self._index}")
            self.step_seconds = SLOWDOWN * usual if is_slow else usual
            await asyncio.sleep(0.05)


def serve(arguments, variables):
    """Run `rollstream worker` as this process, with these arguments and more environment variables."""
    os.environ.update(variables)
    sys.argv[1:] = arguments
    terminal.launch(worker.app, "rollstream worker")


def serve_faulty(folder, index, arguments):
    """Do the same with a `FaultyEngine` in the place of the stub."""
    conditions = Conditions(folder)
    conditions.hang_with_store()
    build.StubEngine = lambda **options: FaultyEngine(conditions, index, **options)
    serve(arguments, {})
