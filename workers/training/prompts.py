"""Submits a training run's prompts in order, and keeps track of those that are consumed."""

from collections.abc import Sequence
from typing import Any

from pipeline import Pipeline, PipelineError
from workers.training.folder import CheckpointState, Settings
from workers.training.tasks import nth_job


class Prompts:
    """The run's endless sequence of prompts, by number.

    The consumed ones are a set that stays small: all those below `floor`, and those in `ahead`.
    """

    def __init__(
        self, settings: Settings, jobs: Sequence[dict[str, Any]], saved: CheckpointState | None
    ) -> None:
        self.floor = saved.floor if saved else 0
        self.ahead = set(saved.ahead if saved else ())
        self.has_submitted = False
        self._settings = settings
        self._jobs = jobs
        self._next = self.floor

    async def submit(self, pipe: Pipeline, in_flight: int, *, min_version: int) -> None:
        """Submit prompts until `in_flight` of them are submitted and not consumed."""
        end = self.floor + len(self.ahead) + in_flight
        while self._next < end:
            number = self._next
            self._next += 1
            if number not in self.ahead:
                await pipe.submit(**self._job(number), stages=self._settings.stages, min_version=min_version)
        self.has_submitted = True

    def consume(self, job_ids: list[str]) -> list[int]:
        """Mark these jobs as consumed, and return their sorted numbers. Retries, with a `~`, have none."""
        prefix = f"{self._settings.identity.name}/"
        if foreign := [id for id in job_ids if not id.startswith(prefix)]:
            raise PipelineError(f"job {foreign[0]!r} is not this trainer's; give it a --run of its own")
        numbers = sorted(int(id.removeprefix(prefix)) for id in job_ids if "~" not in id)
        self.ahead.update(number for number in numbers if number >= self.floor)
        while self.floor in self.ahead:
            self.ahead.remove(self.floor)
            self.floor += 1
        return numbers

    def _job(self, number: int) -> dict[str, Any]:
        """Return the job for a prompt number. A resumed run gets the same prompt, id and seed."""
        settings = self._settings
        job = nth_job(self._jobs, number, settings.seed)
        sampling = job["sampling"].model_copy(update={"seed": settings.seed_for(number)})
        id = f"{settings.identity.name}/{number}"
        skip_uniform = settings.skip_uniform_on or settings.skip_uniform
        return {**job, "sampling": sampling, "id": id, "skip_uniform": skip_uniform}
