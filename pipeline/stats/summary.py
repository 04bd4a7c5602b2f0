"""Sums up outcomes, with pass@k and standard errors, and compares two outputs prompt by prompt."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from pydantic import BaseModel

from pipeline.protocol.errors import Dropped
from pipeline.protocol.messages import Failure, Group
from pipeline.stats.tally import Tally


class Passes(NamedTuple):
    """How many samples a prompt has, and how many of them passed."""

    samples: int
    passed: int

    def at(self, k: int) -> float | None:
        """Return the share of all choices of `k` samples that hold a pass, or None if there are too few."""
        if self.samples < k:
            return None
        return 1 - math.comb(self.samples - self.passed, k) / math.comb(self.samples, k)


class Estimate:
    """A mean over prompts and its standard error, by Welford's update."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = 0.0
        self._squared_deviations = 0.0

    def add(self, value: float, times: int = 1) -> None:
        self.count += times
        deviation = value - self.mean
        self.mean += deviation * (times / self.count)
        self._squared_deviations += times * deviation * (value - self.mean)

    @property
    def stderr(self) -> float | None:
        """The mean's standard error. None for a single prompt, which says nothing of the spread."""
        if self.count < 2:
            return None
        return math.sqrt(max(0.0, self._squared_deviations) / (self.count - 1) / self.count)


def default_ks(n: int) -> list[int]:
    """Return the powers of two below `n`, and `n`."""
    return sorted({n, *(2**power for power in range(n.bit_length()))}) if n else []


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
        self.samples_by_length: Counter[int] = Counter()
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
                self.samples_by_length[sample.num_loss_tokens] += 1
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
            length=self._lengths(means["length"]) if any(self.samples_by_length) else None,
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
        remaining = math.ceil(share * self.samples_by_length.total())
        for length, samples in sorted(self.samples_by_length.items()):
            remaining -= samples
            if remaining <= 0:
                return length
        return 0


class Difference(BaseModel):
    """A mean difference over the prompts that have the metric in both outputs."""

    mean: float
    stderr: float | None
    prompts: int


class Comparison(BaseModel):
    """An output minus the baseline, over the ids that both have."""

    shared_ids: int
    other_prompts: int  # shared ids whose prompts differ
    repeated_ids: int  # ids that one of the outputs has twice, which are left out
    mean_reward: Difference | None
    pass_at: dict[str, Difference]


class _Result(NamedTuple):
    verdict: Verdict
    mean_reward: float | None
    prompt_hash: int | None


class ResultsById:
    """Keeps a few numbers for each id of an output."""

    def __init__(self, mark: PassMark) -> None:
        self._mark = mark
        self._results: dict[str, _Result] = {}
        self._repeated: set[str] = set()

    def add(self, outcome: Group | Failure) -> None:
        if isinstance(outcome, Failure) and isinstance(outcome.error, Dropped):
            return
        if outcome.id in self._results:
            self._repeated.add(outcome.id)
        verdict = self._mark.verdict(outcome)
        if isinstance(outcome, Failure):
            self._results[outcome.id] = _Result(verdict, None, None)
            return
        rewards = [sample.reward for sample in outcome.samples if sample.reward is not None]
        self._results[outcome.id] = _Result(
            verdict, fmean(rewards) if rewards else None, _prompt_hash(outcome)
        )

    def minus(self, baseline: "ResultsById", own: Report, first: Report) -> Comparison:
        """Compare with `baseline`. `own` is this output's report, and `first` is the baseline's."""
        repeated = self._repeated | baseline._repeated
        pairs = [
            (result, baseline._results[id])
            for id, result in self._results.items()
            if id in baseline._results and id not in repeated
        ]
        pass_at = {
            k: _difference(
                (a.verdict.pass_at(int(k), own.pass_part), b.verdict.pass_at(int(k), first.pass_part))
                for a, b in pairs
            )
            for k in sorted({*own.pass_at, *first.pass_at}, key=int)
            if own.pass_mark and first.pass_mark
        }
        return Comparison(
            shared_ids=len(pairs),
            other_prompts=sum(len({a.prompt_hash, b.prompt_hash} - {None}) == 2 for a, b in pairs),
            repeated_ids=len(repeated),
            mean_reward=_difference((a.mean_reward, b.mean_reward) for a, b in pairs),
            pass_at={k: difference for k, difference in pass_at.items() if difference},
        )


def _difference(pairs: Iterable[tuple[float | None, float | None]]) -> Difference | None:
    estimate = Estimate()
    for value, baseline in pairs:
        if value is not None and baseline is not None:
            estimate.add(value - baseline)
    if not estimate.count:
        return None
    return Difference(mean=estimate.mean, stderr=estimate.stderr, prompts=estimate.count)


def _prompt_hash(group: Group) -> int | None:
    """Hash the text, or the user's last message. So a system message makes no other prompt."""
    if isinstance(group.prompt, list):
        asked = [turn.get("content") for turn in group.prompt if turn["role"] == "user"]
        return hash(str(asked[-1])) if asked else None
    return hash(group.prompt) if group.prompt else None
