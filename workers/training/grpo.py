"""The trainer's loop, written on Rollstream's public API alone: publish, collect, update and save.

The first rank submits the prompts, and every rank takes its own batch of results. Results are committed only
after a checkpoint holds them, so a resumed run trains on each prompt once.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from pipeline import Batch, Pipeline, PipelineError
from pipeline.client.trainer.staleness import batch_staleness
from pipeline.config import flag_name
from pipeline.outputs import steps
from pipeline.outputs.jsonl import settings_path, write_settings
from pipeline.outputs.steps import StepMetrics
from pipeline.protocol.stages import teacher_names
from pipeline.stats.tally import Tally
from workers import Publisher
from workers.training.folder import CheckpointState, Folder
from workers.training.held_out import HeldOut
from workers.training.policy import Policy
from workers.training.prompts import Prompts
from workers.training.ranks import Ranks
from workers.training.settings import Settings
from workers.training.tasks import Task
from workers.training.update import update

log = logging.getLogger(__name__)

_MAX_SKIPPED_STEPS = 3  # in a row, for gradients that are not finite
_MAX_ROUNDS = 8  # of prompts for one step, while groups are dropped
_EMPTY_BATCH: Batch[Any] = Batch([], [], [], 0, lambda: None)


class _Report(BaseModel):
    """What one rank tells the others of its batch."""

    tally: Tally
    staleness: int
    trained_ids: list[str]
    lost_ids: list[str]  # the jobs that failed or were dropped
    problem: str | None  # why a sample has no reward, or else why a job was lost


class Trainer:
    """One rank of a training run. It resumes from the folder's checkpoint if there is one."""

    def __init__(self, settings: Settings, tasks: Sequence[Task], folder: Folder, ranks: Ranks) -> None:
        self._settings = settings
        self._tasks = tasks
        self._folder = folder
        self._ranks = ranks

        saved = folder.saved()
        self._policy = Policy(folder.checkpoint if saved else settings.model, ranks, settings)
        if saved:
            folder.load(self._policy)

        self._step = saved.step if saved else 0
        self._consumer_states = saved.consumers if saved else []
        self._prompts = Prompts(settings, tasks, saved)
        self._skipped_steps = 0
        before = saved.choices if saved else {}
        choices = settings.choices.items()
        self._changed = {name: [before[name], new] for name, new in choices if before.get(name, new) != new}

    async def train(
        self, url: str, run: str, show: Callable[[StepMetrics], None], held_out: HeldOut | None = None
    ) -> None:
        """Train up to the last step. The first rank calls `show` after each one."""
        settings, model = self._settings, self._policy.model
        rollouts = steps.RolloutWriter(self._folder.path)
        with Publisher(settings.store, url, run, dtype=settings.served_dtype) as publisher:
            async with Pipeline(url, run) as pipe:
                results = pipe.results(state=self._consumer_states)  # for the state and the commits
                if self._ranks.first:
                    self._prepare_folder()
                while self._step < settings.steps:
                    step_began = time.monotonic()
                    # Where pacing bounds the staleness, training goes on while the files are written.
                    wait = not (self._prompts.has_submitted and settings.max_staleness)
                    version = publisher.publish_collective(model, wait=wait)
                    step_began += await self._evaluate(pipe, held_out, version)  # it is no part of the step

                    wait_began = time.monotonic()
                    batch = await self._collect(pipe, min_version=version if wait else 0)
                    seconds_waited = time.monotonic() - wait_began

                    if settings.rollouts:  # first, so that a step that fails can be read too
                        lost = batch.failures + batch.dropped
                        rollouts.write(self._step + 1, [*batch.groups, *lost])
                    measured = self._learn(batch)
                    seconds = time.monotonic() - step_began
                    metrics = StepMetrics(
                        **measured,
                        seconds_waited=seconds_waited,
                        seconds=seconds,
                        tokens_per_second=measured["tokens"] / seconds,
                        time=time.time(),
                    )
                    if self._ranks.first:
                        metrics.append_to(self._folder.metrics)
                        show(metrics)
                    if self._step % settings.save_every == 0 or self._step == settings.steps:
                        self._save_checkpoint(self._ranks.gather(results.state_dict()))
                        await results.commit()
                if held_out:
                    await self._evaluate(pipe, held_out, publisher.publish_collective(model, wait=True))
                    self._ranks.barrier()

    def _prepare_folder(self) -> None:
        """Delete what was written after the checkpoint, and note the settings for `rollstream view`."""
        path = self._folder.path
        if not self._step and (earlier := self._folder.keep_earlier_results()):
            log.info(
                "%s has no checkpoint, so training starts anew; its results so far are in %s", path, earlier
            )
        for name, (old, new) in self._changed.items():
            log.info("resuming with %s %s, which was %s", flag_name(name), new, old)
        steps.discard(path, after=self._step or None)
        self._folder.metrics.touch()  # the viewer knows a training folder by it
        noted = self._settings.model_dump(include={"model", "seed", "steps", "train_towers"})
        noted |= self._settings.choices
        for task in self._tasks:
            noted |= task.settings
        write_settings(settings_path(path / steps.ROLLOUTS), noted)

    async def _evaluate(self, pipe: Pipeline, held_out: HeldOut | None, version: int) -> float:
        """Evaluate on the first rank, if that is due. Returns the seconds that it took."""
        began = time.monotonic()
        if held_out and self._ranks.first and held_out.is_due(self._step):
            await held_out.evaluate(pipe, step=self._step, version=version)
        return time.monotonic() - began

    async def _collect(self, pipe: Pipeline, min_version: int) -> Batch[Any]:
        """Submit prompts, and more for those that are lost, until every rank's batch is full."""
        batch = _EMPTY_BATCH
        for round in range(_MAX_ROUNDS):
            if self._ranks.first:
                await self._prompts.submit(pipe, self._groups_ahead(), min_version=min_version)
            self._ranks.barrier()  # or another rank could find the run empty
            before = self._missing(batch), len(batch.dropped)
            batch = await self._take(pipe, batch)
            has_worked = (self._missing(batch), len(batch.dropped)) != before
            lost = [job.id for job in batch.failures + batch.dropped]
            lost += [group.id for group in batch.groups if not group.sequences]
            reports = self._ranks.gather((self._missing(batch), has_worked, lost))
            missing, worked, all_lost = zip(*reports, strict=True)
            # The first failures may be from before a restart. If new prompts fail too, more will not help.
            if not any(missing) or (round and not any(worked)):
                break
            self._prompts.consume([id for ids in all_lost for id in ids])
        return batch

    async def _take(self, pipe: Pipeline, batch: Batch[Any]) -> Batch[Any]:
        """Add results to a batch until it is full, or the run has no jobs left."""
        while missing := self._missing(batch):
            results = pipe.results(missing, max_staleness=self._settings.max_staleness, until_empty=True)
            if not (more := await anext(results, None)):
                break
            batch = replace(
                more,
                groups=batch.groups + more.groups,
                failures=batch.failures + more.failures,
                dropped=batch.dropped + more.dropped,
                regenerated=batch.regenerated + more.regenerated,
            )
        return batch

    def _missing(self, batch: Batch[Any]) -> int:
        """Count the groups that a batch lacks. One whose episodes all failed fills no place."""
        return self._settings.groups - sum(bool(group.sequences) for group in batch.groups)

    def _groups_ahead(self) -> int:
        """Count the groups of this step, and of as many later ones as `max_staleness` allows."""
        settings = self._settings
        steps_in_flight = min(settings.max_staleness + 1, settings.steps - self._step)
        return steps_in_flight * settings.groups * self._ranks.count

    def _learn(self, batch: Batch[Any]) -> dict[str, Any]:
        """Take a step on the batches of all ranks, and return its metrics. Raises if they teach nothing."""
        measured = update(self._policy, batch.groups, self._settings.learning_rate_at(self._step))
        self._skipped_steps = self._skipped_steps + 1 if measured["grad_norm"] is None else 0
        if self._skipped_steps == _MAX_SKIPPED_STEPS:
            raise PipelineError(f"the gradient was not finite in {_MAX_SKIPPED_STEPS} steps in a row")
        self._step += 1
        if self._changed:
            measured["changed"], self._changed = self._changed, {}

        reports = [_Report(**one) for one in self._ranks.gather(self._report(batch).model_dump())]
        metrics = Tally.merged(report.tally for report in reports).metrics()
        trained_ids = [id for report in reports for id in report.trained_ids]
        if trained_ids or not metrics.get("dropped"):  # to drop all groups is on purpose, so no fault
            problem = next(filter(None, (report.problem for report in reports)), "no group came")
            teachers = teacher_names(self._settings.stages)
            if teachers and not measured["tokens"]:
                raise PipelineError(f"step {self._step} has no tokens to learn from: {problem}")
            all_graded = all(task.config.reward for task in self._tasks)
            if (all_graded or not teachers) and "reward" not in metrics:
                raise PipelineError(f"step {self._step} has no reward to learn from: {problem}")
        return measured | {
            "step": self._step,
            "reward": metrics.get("reward"),
            "staleness": max(report.staleness for report in reports),
            "trained": self._prompts.consume(trained_ids),
            "dropped": self._prompts.consume([id for report in reports for id in report.lost_ids]),
            "metrics": metrics,
        }

    def _report(self, batch: Batch[Any]) -> _Report:
        samples = [sample for group in batch.groups for sample in group.samples]
        lost = batch.failures + batch.dropped
        problems = [sample.reward_error for sample in samples if sample.reward_error]
        problems += [sample.error.message for sample in samples if sample.error]
        problems += [job.message for job in lost]
        return _Report(
            tally=Tally.merged([batch.tally, self._prompts.tally_by_task(batch)]),
            staleness=batch_staleness(batch.groups, batch.version) or 0,
            trained_ids=[group.id for group in batch.groups],
            lost_ids=[job.id for job in lost],
            problem=problems[0] if problems else None,
        )

    def _save_checkpoint(self, consumer_states: list[dict[str, Any]]) -> None:
        """Return once the checkpoint is written, as no rank may commit its results before."""
        state = CheckpointState(
            format=1,
            step=self._step,
            floor=self._prompts.floor,
            ahead=sorted(self._prompts.ahead),
            consumers=consumer_states,
            identity=self._settings.identity,
            choices=self._settings.choices,
        )
        self._folder.save(state, self._policy, keep=self._settings.keep_checkpoints)
        if self._ranks.first:
            self._folder.plot_rewards()
