"""A reward function as a source of rewards, and what happens when one of its calls fails.

A function may compare the samples of a call, and nothing shows whether it does. So a call on a single sample
only finds out whether that sample makes the function fail. The rewards come from one call on all the others.

A sample is blamed only if it fails twice while a control, a call that has succeeded before, still does.
If the control fails alike, something that the function needs is away.
"""

import asyncio
from dataclasses import replace
from functools import partial

from pipeline.launch.config import WorkerConfig
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import Sample
from pipeline.runtime.tasks import all_of
from workers.rewards.columns import columns
from workers.rewards.pool import RewardPool
from workers.rewards.process import CallError
from workers.rewards.source import Grade

_ASYNC_JOBS = 512
_RETRY_SECONDS = 0.25

_Result = list[Grade] | CallError


class FunctionSource:
    """Grades groups with a function that runs in child processes."""

    def __init__(self, name: str, config: WorkerConfig) -> None:
        self._pool = RewardPool(name, timeout=config.reward_timeout, size=config.reward_processes)
        self._control: tuple[Group, list[Sample]] | None = None
        self.digest = self._pool.traits.digest
        self.pointwise = self._pool.traits.pointwise
        # A plain function's process that finishes finds its next job already here.
        self.max_jobs = _ASYNC_JOBS if self._pool.traits.is_async else 2 * self._pool.max_isolated

    async def grade(self, job: Group, samples: list[Sample]) -> list[Grade]:
        if self._pool.traits.per_sample:
            return await self._grade_each(job, samples, isolate=False)
        [result] = await self._try_twice(job, [samples], isolate=False)
        if not isinstance(result, CallError) or result.is_outage or len(samples) == 1:
            return _grades(result, len(samples))
        alone = await self._grade_each(job, samples, isolate=result.ended_process)
        if self.pointwise:
            return alone
        if outage := next((grade for grade in alone if grade.is_outage), None):
            return [outage] * len(samples)
        good = [index for index, grade in enumerate(alone) if not grade.error]
        if len(good) > 1:
            [result] = await self._try_twice(job, [[samples[index] for index in good]], isolate=False)
        else:
            result = CallError(f"no other sample of its group could be graded with it: {result.message}")
        if isinstance(result, CallError) and result.is_outage:
            return _grades(result, len(samples))
        together = dict(zip(good, _grades(result, len(good)), strict=True))
        return [together.get(index, grade) for index, grade in enumerate(alone)]

    async def run(self) -> None:
        try:
            await asyncio.Future()
        finally:
            self._pool.close()

    async def _grade_each(self, job: Group, samples: list[Sample], *, isolate: bool) -> list[Grade]:
        results = await self._try_twice(job, [[sample] for sample in samples], isolate=isolate)
        return [_grades(result, 1)[0] for result in results]

    async def _try_twice(self, job: Group, calls: list[list[Sample]], *, isolate: bool) -> list[_Result]:
        """Make the calls, and those that fail once more. With `isolate`, each has a process to itself."""
        results = await self._try_once(job, calls, isolate=isolate)
        errors = {index: one for index, one in enumerate(results) if isinstance(one, CallError)}
        if errors and not any(error.is_outage for error in errors.values()):
            await asyncio.sleep(_RETRY_SECONDS)
            isolate |= any(error.ended_process for error in errors.values())
            again = await self._try_once(job, [calls[index] for index in errors], isolate=isolate)
            for index, result in zip(errors, again, strict=True):
                results[index] = result
        return results

    async def _try_once(self, job: Group, calls: list[list[Sample]], *, isolate: bool) -> list[_Result]:
        """Make the calls. Those that fail count as an outage if the control fails in the same way."""
        results = await all_of(*(self._call(job, samples, isolate=isolate) for samples in calls))
        if self._control and any(isinstance(one, CallError) and not one.is_outage for one in results):
            control = await self._call(*self._control)
            if isinstance(control, CallError):
                return [_as_outage(one, control) for one in results]
        return results

    async def _call(self, job: Group, samples: list[Sample], *, isolate: bool = False) -> _Result:
        result = await self._pool.call(partial(columns, job, samples), isolate=isolate)
        if not isinstance(result, CallError):
            self._control = job, samples
        return result


def _as_outage(result: _Result, control: CallError) -> _Result:
    """Mark an error that the control had too. With another, the function may just not repeat a call."""
    if not isinstance(result, CallError):
        return result
    is_alike = result.message.partition(":")[0] == control.message.partition(":")[0]
    return replace(result, is_outage=True) if is_alike or control.is_outage else result


def _grades(result: _Result, count: int) -> list[Grade]:
    if isinstance(result, CallError):
        return [Grade(error=result.message, is_outage=result.is_outage)] * count
    return result
