"""Submits a training run's prompts in order, and keeps track of those that are consumed."""

import random
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

from pipeline import Batch, Failure, Group, Pipeline, PipelineError
from pipeline.stats.tally import Tally
from workers.training.folder import CheckpointState
from workers.training.settings import Settings
from workers.training.tasks import TASK_COLUMN, Task, by_task


def nth_prompt(weights: Sequence[float], number: int) -> tuple[int, int]:
    """Return which task has the prompt of this number, and how many of its prompts come before.

    The first task takes its share of all numbers, evenly spaced, and the others divide the rest likewise.
    """
    exact = [Fraction(weight) for weight in weights]
    task = 0
    while True:
        share = exact[task] / sum(exact[task:])
        before = int(number * share)
        if int((number + 1) * share) > before:
            return task, before
        number -= before
        task += 1


def nth_job(jobs: Sequence[dict[str, Any]], number: int, seed: int) -> dict[str, Any]:
    """Return job `number` of an endless sequence in which each epoch is a new shuffle of `jobs`."""
    epoch, index = divmod(number, len(jobs))
    return jobs[_permutation(len(jobs), seed, epoch)[index]]


@lru_cache(maxsize=128)  # an epoch of each task
def _permutation(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)


class Prompts:
    """The run's endless sequence of prompts, by number.

    The consumed ones are a set that stays small: all those below `floor`, and those in `ahead`.
    """

    def __init__(self, settings: Settings, tasks: Sequence[Task], saved: CheckpointState | None) -> None:
        self.floor = saved.floor if saved else 0
        self.ahead = set(saved.ahead if saved else ())
        self.has_submitted = False
        self._settings = settings
        self._tasks = tasks
        self._next = self.floor

    async def submit(self, pipe: Pipeline, in_flight: int, *, min_version: int) -> None:
        """Submit prompts until `in_flight` of them are submitted and not consumed."""
        end = self.floor + len(self.ahead) + in_flight
        while self._next < end:
            number = self._next
            self._next += 1
            if number not in self.ahead:
                await pipe.submit(**self._job(number), min_version=min_version)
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

    def tally_by_task(self, batch: Batch[Any]) -> Tally:
        """Return the sums behind a batch's metrics `task/NAME/...`."""
        outcomes: list[Group | Failure] = [*batch.groups, *batch.failures, *batch.dropped]
        tally = Tally()
        for name in filter(None, (task.name for task in self._tasks)):
            own = Tally.of(outcome for outcome in outcomes if outcome.meta.get(TASK_COLUMN) == name)
            tally.means |= by_task(own.means, name)
        return tally

    def _job(self, number: int) -> dict[str, Any]:
        """Return the job for a prompt number. A resumed run gets the same prompt, id and seed."""
        settings = self._settings
        index, position = nth_prompt([task.weight for task in self._tasks], number)
        task = self._tasks[index]
        job = nth_job(task.training.jobs, position, settings.seed)
        sampling = job["sampling"].model_copy(update={"seed": settings.seed_for(number)})
        return job | {
            "id": f"{settings.identity.name}/{number}",
            "sampling": sampling,
            "stages": task.stages,
            "skip_uniform": settings.skip_uniform_on or settings.skip_uniform,
            "score_top_logprobs": task.score_top_logprobs,
        }
