"""Samples each group from the policy."""

from typing import Any

from pipeline.protocol.messages import Group
from pipeline.protocol.tasks import first_of
from pipeline.serving.role import Role
from pipeline.streams.connection import Connection
from workers.engine.checks import prepare
from workers.engine.ending import Ending
from workers.engine.protocol import Engine
from workers.weights.follower import Follower


class Generate(Role[Group]):
    stage, job_type = "generate", Group

    def __init__(self, engine: Engine, connection: Connection | None = None) -> None:
        """With a connection, it follows the run's policy versions."""
        self._engine = engine
        self._follower = Follower(connection, engine.skeleton, engine.swap) if connection else None

    @property
    def version(self) -> int:
        return self._engine.version

    async def handle(self, job: Group) -> Group:
        engine = self._engine
        await prepare(engine.text, job)
        if self._follower:
            spans = [span.version for sample in job.samples for span in sample.versions]
            await self._follower.reach(max([job.min_version, *spans]))
        await engine.generate(job)
        ending = Ending(engine.text, job)
        for sample in job.samples:
            sample.text = ending.text(sample)
        return job

    def room(self, held: int) -> int:
        return 0 if self._follower and not self._follower.has_room() else self._engine.room()

    async def run(self) -> None:
        await first_of(*(part.run() for part in (self._engine, self._follower) if part))

    def report(self) -> dict[str, Any]:
        return {**self._engine.report(), **(self._follower.report() if self._follower else {})}
