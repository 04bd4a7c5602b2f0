"""Sums up outcomes, one at a time, for `rollstream report` and for `Pipeline.evaluate`."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel

from pipeline.protocol.errors import Dropped
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.pass_at_k import Estimate, Passes, default_ks
from pipeline.protocol.tally import Tally


class Verdict(NamedTuple):
    """What a pass mark says of one prompt."""

    passes: Passes | None  # None if the job failed
    graded_by: str | None = None  # the part that decided; "" for the whole reward, None if nothing graded

    def pass_at(self, k: int, part: str | None) -> float | None:
        """Return pass@k. None if it has fewer samples, or if its rewards do not include `part`."""
        if part and self.graded_by not in (part, None):
            return None
        return self.passes.at(k) if self.passes else 0.0


@dataclass(frozen=True)
class PassMark:
    """The rule by which a sample passes: its reward, or the part that is named, reaches the threshold.

    With neither given, a reward's only part must reach 1, and a reward of several parts has no pass mark.
    A part `NAME/KEY` beside `NAME` does not count as one more.
    """

    part: str | None = None
    threshold: float | None = None

    @property
    def is_given(self) -> bool:
        return self.part is not None or self.threshold is not None

    @property
    def minimum(self) -> float:
        return 1.0 if self.threshold is None else self.threshold

    def part_among(self, names: Collection[str]) -> str | None:
        """Return the part that decides if a reward has these, or None for the whole reward."""
        main = _main_parts(names)
        return self.part or (main[0] if len(main) == 1 and not self.is_given else None)

    def verdict(self, outcome: Group | Failure) -> Verdict:
        """Count a prompt's passes. A sample with an error, or without the value, does not pass."""
        if isinstance(outcome, Failure):
            return Verdict(None)
        part, values = self.values(outcome)
        return Verdict(Passes(len(outcome.samples), sum(value >= self.minimum for value in values)), part)

    def values(self, group: Group) -> tuple[str | None, list[float]]:
        """Return the group's `Verdict.graded_by`, and the deciding value of each sample that has one."""
        sound = [sample for sample in group.samples if not sample.error and sample.reward_error is None]
        part = self.part_among({name for sample in sound for name in sample.rewards or {}}) or ""
        found = [(sample.rewards or {}).get(part) if part else sample.reward for sample in sound]
        if values := [value for value in found if value is not None]:
            return part, values
        return "" if any(sample.reward is not None for sample in sound) else None, []


def _main_parts(names: Collection[str]) -> list[str]:
    """Return the parts that are not the `NAME/KEY` of another."""
    return [name for name in names if "/" not in name or name.partition("/")[0] not in names]


class Lengths(BaseModel):
    """The tokens that the policy generated for a sample."""

    mean: float
    median: int
    p95: int
    max: int


class Report(BaseModel):
    """The metrics of one output. docs/evaluation.md explains each."""

    rows: int
    failed: int
    failed_by_code: dict[str, int]
    samples: int
    reward_errors: int
    failed_episodes: int
    ungraded: int
    mean_reward: float | None
    rewards: dict[str, float]
    pass_mark: str | None
    pass_part: str | None
    pass_at: dict[str, float]
    pass_at_stderr: dict[str, float | None]
    pass_at_prompts: dict[str, int]
    pass_at_1_if_ungraded_fail: float | None
    length: Lengths | None
    truncated: float | None
    versions: dict[str, int]


class Summary:
    """Counts outcomes. It keeps histograms, so its size does not grow with the rows."""

    def __init__(self, mark: PassMark | None = None) -> None:
        self._mark = mark or PassMark()
        self.tally = Tally()
        self._rows = 0
        self._samples = 0
        self._reward_errors = 0
        self._failed_episodes = 0
        self._failed_by_code: Counter[str] = Counter()
        self._graded = 0
        self._verdicts: Counter[Verdict] = Counter()
        self._samples_by_length: Counter[int] = Counter()
        self._tokens_by_version: Counter[int] = Counter()

    def add(self, outcome: Group | Failure) -> None:
        self._rows += 1
        self.tally.add(outcome)
        if isinstance(outcome, Group) or not isinstance(outcome.error, Dropped):
            self._verdicts[self._mark.verdict(outcome)] += 1
        if isinstance(outcome, Failure):
            self._failed_by_code[outcome.code] += 1
            return
        errors = [sample.error for sample in outcome.samples if sample.error]
        if errors and len(errors) == len(outcome.samples):  # an error row, too
            self._failed_by_code[errors[0].code] += 1
        self._samples += len(outcome.samples)
        self._failed_episodes += len(errors)
        self._graded += len(self._mark.values(outcome)[1])
        for sample in outcome.samples:
            self._reward_errors += sample.reward_error is not None
            if not sample.error:
                self._samples_by_length[sample.num_loss_tokens] += 1
            for span in (span for sequence in sample.sequences for span in sequence.versions):
                self._tokens_by_version[span.version] += span.end - span.start

    def report(self, ks: Sequence[int] = ()) -> Report:
        """Return the metrics, with pass@k for each of `ks` that a prompt has enough samples for."""
        means = self.tally.metrics()
        parts = {name.partition("/")[2]: mean for name, mean in means.items() if name.startswith("reward/")}
        has_mark = self._graded > 0 and (self._mark.is_given or len(_main_parts(parts)) < 2)
        part = self._mark.part_among(parts)
        largest = max((verdict.passes[0] for verdict in self._verdicts if verdict.passes), default=0)
        ks = sorted(ks) or default_ks(largest)
        estimates = {str(k): self._pass_at(k, part) for k in ks if has_mark and k <= largest}
        pass_at = {k: estimate for k, estimate in estimates.items() if estimate.count}
        first = self._pass_at(1, part)
        return Report(
            rows=self._rows,
            failed=self._failed_by_code.total(),
            failed_by_code=dict(self._failed_by_code.most_common()),
            samples=self._samples,
            reward_errors=self._reward_errors,
            failed_episodes=self._failed_episodes,
            ungraded=self._samples - self._graded,
            mean_reward=means.get("reward"),
            rewards=parts,
            pass_mark=f"{part or 'reward'} >= {self._mark.minimum:g}" if has_mark else None,
            pass_part=part,
            pass_at={k: estimate.mean for k, estimate in pass_at.items()},
            pass_at_stderr={k: estimate.stderr for k, estimate in pass_at.items()},
            pass_at_prompts={k: estimate.count for k, estimate in pass_at.items()},
            pass_at_1_if_ungraded_fail=first.mean * first.count / self._rows if has_mark else None,
            length=self._lengths(means["length"]) if any(self._samples_by_length) else None,
            truncated=means.get("truncated"),
            versions={str(version): tokens for version, tokens in sorted(self._tokens_by_version.items())},
        )

    def _pass_at(self, k: int, part: str | None) -> Estimate:
        estimate = Estimate()
        for verdict, prompts in sorted(self._verdicts.items(), key=str):  # in one order, for the same bits
            if (value := verdict.pass_at(k, part)) is not None:
                estimate.add(value, prompts)
        return estimate

    def _lengths(self, mean: float) -> Lengths:
        return Lengths(mean=mean, median=self._quantile(0.5), p95=self._quantile(0.95), max=self._quantile(1))

    def _quantile(self, share: float) -> int:
        """Return the least length that this share of the samples does not exceed."""
        remaining = math.ceil(share * self._samples_by_length.total())
        for length, samples in sorted(self._samples_by_length.items()):
            remaining -= samples
            if remaining <= 0:
                return length
        return 0
