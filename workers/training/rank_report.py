"""What a rank trained on in a step, in a form that the ranks exchange as JSON and add up."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from pydantic import BaseModel

from pipeline import Batch
from pipeline.client.staleness import batch_staleness
from pipeline.protocol.tally import Tally
from workers.training.loss import GroupLoss


class RankReport(BaseModel):
    """One step of one rank, or of all ranks together."""

    tally: Tally
    tokens: int
    kl_sum: float
    teacher_kl_sums: dict[str, float]
    logprob_gap: float  # this and the next are the largest of any group
    staleness: int
    trained_ids: list[str]
    lost_ids: list[str]  # the jobs that failed or were dropped
    problems: list[str]  # why samples have no reward, and then why jobs were lost

    @classmethod
    def of(cls, batch: Batch[Any], losses: Sequence[GroupLoss], *, tokens: int) -> Self:
        samples = [sample for group in batch.groups for sample in group.samples]
        lost = batch.failures + batch.dropped
        return cls(
            tally=batch.tally,
            tokens=tokens,
            kl_sum=sum(loss.kl_sum for loss in losses),
            teacher_kl_sums=_sum_by_name(loss.teacher_kl_sums for loss in losses),
            logprob_gap=max((loss.logprob_gap for loss in losses), default=0),
            staleness=batch_staleness(batch.groups, batch.version) or 0,
            trained_ids=[group.id for group in batch.groups],
            lost_ids=[job.id for job in lost],
            problems=[sample.reward_error for sample in samples if sample.reward_error]
            + [sample.error.message for sample in samples if sample.error]
            + [job.message for job in lost],
        )

    @classmethod
    def merged(cls, reports: Sequence[Self]) -> Self:
        return cls(
            tally=Tally.merged(report.tally for report in reports),
            tokens=sum(report.tokens for report in reports),
            kl_sum=sum(report.kl_sum for report in reports),
            teacher_kl_sums=_sum_by_name(report.teacher_kl_sums for report in reports),
            logprob_gap=max(report.logprob_gap for report in reports),
            staleness=max(report.staleness for report in reports),
            trained_ids=[id for report in reports for id in report.trained_ids],
            lost_ids=[id for report in reports for id in report.lost_ids],
            problems=[problem for report in reports for problem in report.problems],
        )

    @property
    def first_problem(self) -> str:
        """The likely reason for a step with nothing to learn from."""
        return self.problems[0] if self.problems else "no group came"


def _sum_by_name(parts: Iterable[dict[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = {}
    for part in parts:
        for name, value in part.items():
            sums[name] = sums.get(name, 0) + value
    return sums
