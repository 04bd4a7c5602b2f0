"""Compares two outputs prompt by prompt, which cancels how hard each prompt is."""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from pydantic import BaseModel

from pipeline.protocol.errors import Dropped
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.pass_at_k import Estimate
from pipeline.protocol.summary import PassMark, Report, Verdict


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
