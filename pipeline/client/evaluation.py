"""Runs a list of held-out prompts on one policy version.

Workers always follow the latest version, and an evaluation does not hold them back. So its jobs wait for the
version, and every token that returns is checked against it.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from pipeline.client.trainer.staleness import Outcome
from pipeline.protocol.errors import InvalidRequest, VersionUnavailable
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.samples import CHAT_OPTION_NAMES, Prompt, Sampling
from pipeline.runtime.tasks import all_of, first_of
from pipeline.stats.summary import PassMark, Summary
from pipeline.streams.versions import PolicySnapshot, VersionRegistry

log = logging.getLogger(__name__)

HeldOut = Prompt | Mapping[str, Any]  # a prompt, or a dict with some of `_KEYS`
RunJob = Callable[..., Awaitable[Outcome]]  # takes the keywords of `Pipeline.submit`

_KEYS = ("prompt", "meta", "id", "sampling", "images", *CHAT_OPTION_NAMES)
_MAX_STARTS = 3
_POLL_SECONDS = 0.5
_REANNOUNCE_SECONDS = 5.0  # how long a publisher may need to restore its version after Redis lost its data


@dataclass(frozen=True)
class Evaluation:
    """What `Pipeline.evaluate` returns. Each prompt is in `groups` or `failures`, in the order given."""

    groups: list[Group]
    failures: list[Failure]
    version: int
    """The policy version that sampled every token."""
    metrics: dict[str, float]
    """The means that `Batch.metrics` has, and `pass@K`."""


class _Replaced(VersionUnavailable):
    """A worker has sampled tokens from a later version than the evaluation's."""

    def __init__(self, version: int, later: int) -> None:
        super().__init__(
            f"version {version} was replaced by version {later} during the evaluation; "
            "publish nothing until it returns"
        )
        self.later = later


def held_out_jobs(prompts: Sequence[HeldOut], sampling: Sampling | None) -> list[dict[str, Any]]:
    """Return each prompt as keywords of `Pipeline.submit`. Its id is its position, unless it has one."""
    if isinstance(prompts, str | Mapping):
        raise InvalidRequest("prompts: expected a list")
    jobs = []
    for number, item in enumerate(prompts):
        job = item if isinstance(item, Mapping) else {"prompt": item}
        if unknown := [key for key in job if key not in _KEYS]:
            raise InvalidRequest(
                f"prompt {number}: unknown key {unknown[0]!r}; use {', '.join(_KEYS)}, "
                "and put the columns for the reward in meta"
            )
        if "prompt" not in job:
            raise InvalidRequest(f"prompt {number}: the key 'prompt' is missing")
        given = {key: value for key, value in job.items() if value is not None}
        jobs.append({"prompt": "", "id": str(number), "sampling": sampling, **given})
    if not jobs:
        raise InvalidRequest("prompts: the list is empty")
    return jobs


class Evaluator:
    """Runs held-out prompts, and makes sure that one policy version sampled all of their tokens."""

    def __init__(self, versions: VersionRegistry, run_job: RunJob, pass_mark: PassMark) -> None:
        self._versions = versions
        self._run_job = run_job
        self._pass_mark = pass_mark

    async def evaluate(self, jobs: list[dict[str, Any]], version: int | None) -> Evaluation:
        """Evaluate `version`, or with None the latest one. Only the latter starts again if it is replaced."""
        policy = await self._versions.policy()
        if version is not None:
            if version < policy.version:
                raise VersionUnavailable(f"version {version} was replaced by version {policy.version}")
            return await self._evaluate_on(jobs, version)

        _check_publishers(policy, policy.version + 1)
        version = policy.version
        for _ in range(_MAX_STARTS - 1):
            try:
                return await self._evaluate_on(jobs, version)
            except _Replaced as replaced:
                log.warning("version %d was replaced during its evaluation, which starts again", version)
                version = max(replaced.later, await self._versions.current())
        return await self._evaluate_on(jobs, version)

    async def _evaluate_on(self, jobs: list[dict[str, Any]], version: int) -> Evaluation:
        outcomes: list[Outcome] = await first_of(self._outcomes(jobs, version), self._watch(version))
        return Evaluation(
            groups=[outcome for outcome in outcomes if isinstance(outcome, Group)],
            failures=[outcome for outcome in outcomes if isinstance(outcome, Failure)],
            version=version,
            metrics=evaluation_metrics(outcomes, self._pass_mark),
        )

    async def _outcomes(self, jobs: list[dict[str, Any]], version: int) -> list[Outcome]:
        """Run all jobs. The first that shows another version raises, which cancels the others."""

        async def outcome_of(job: dict[str, Any]) -> Outcome:
            outcome = await self._run_job(**job, min_version=version)
            _check_version(outcome, version)
            return outcome

        return await all_of(*map(outcome_of, jobs))

    async def _watch(self, version: int) -> NoReturn:
        """Raise once it is clear that the version will not come. Its jobs would wait an hour for it."""
        last_seen = time.monotonic()
        while True:
            policy = await self._versions.policy()
            if policy.version >= version:
                last_seen = time.monotonic()
            else:
                _check_publishers(policy, version)
                if time.monotonic() - last_seen > _REANNOUNCE_SECONDS:
                    raise VersionUnavailable(
                        f"version {version} is not published; the run is at version {policy.version}"
                    )
            await asyncio.sleep(_POLL_SECONDS)


def _check_publishers(policy: PolicySnapshot, version: int) -> None:
    """Raise if a publisher has given up on `version` or a later one."""
    for _, _, info in policy.publishers:
        if info.failed and info.failed >= version:
            raise VersionUnavailable(f"{info.problem}; the workers still serve version {policy.version}")


def _check_version(outcome: Outcome, version: int) -> None:
    """Raise if any token is of another version, or if the workers cannot load this one."""
    if isinstance(outcome, Failure):
        errors: list[Any] = [outcome]
        made_by = set()
    else:
        errors = [sample.error for sample in outcome.samples if sample.error]
        made_by = {span.version for sequence in outcome.sequences for span in sequence.versions}
    for error in errors:
        if error.code == VersionUnavailable.code:
            raise VersionUnavailable(error.message)
    if max(made_by, default=version) > version:
        raise _Replaced(version, max(made_by))
    if min(made_by, default=version) < version:
        raise VersionUnavailable(f"a generate worker answered with version {min(made_by)}, and not {version}")


def evaluation_metrics(outcomes: list[Outcome], mark: PassMark) -> dict[str, float]:
    """Return `Evaluation.metrics` for these outcomes."""
    summary = Summary(mark)
    for outcome in outcomes:
        summary.add(outcome)
    report = summary.report()
    all_graded = report.mean_reward is not None and not report.reward_errors
    if mark.part is not None and mark.part not in report.rewards and all_graded:
        found = ", ".join(report.rewards) or "none"
        raise InvalidRequest(f"pass_reward: no reward is named {mark.part!r}; found: {found}")
    return summary.tally.metrics() | {f"pass@{k}": rate for k, rate in report.pass_at.items()}
