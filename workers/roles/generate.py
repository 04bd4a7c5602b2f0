"""Samples each group from the policy."""

from typing import Any

from pipeline.protocol.messages import Group
from workers.engine import draws
from workers.engine.ending import Ending
from workers.engine.protocol import Engine
from workers.roles.prompts import check_ids, check_length, encode_prompt


class Generate:
    stage, job_type = "generate", Group

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def handle(self, job: Group) -> Group:
        engine, sampling = self._engine, job.sampling
        await encode_prompt(engine, job)
        check_length(engine.context, len(job.prompt_ids), 1)
        check_ids(engine.vocabulary, sampling.stop_token_ids)
        if sampling.stop:
            engine.text.encode("")  # stop strings need a tokenizer
        job.samples = job.samples or [draws.blank(sampling) for _ in range(sampling.n)]
        for sample in job.samples:
            check_ids(engine.vocabulary, sample.token_ids)
        await engine.generate(job)
        ending = Ending(engine, job)
        for sample in job.samples:
            sample.text = ending.text(sample)
        return job

    def room(self, held: int) -> int:
        return self._engine.room()

    async def run(self) -> None:
        await self._engine.run()

    def report(self) -> dict[str, Any]:
        return self._engine.report()
