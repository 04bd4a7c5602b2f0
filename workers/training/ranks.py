"""Data parallelism under `torchrun`: its few collective operations, and what each rank reports of a step."""

import os
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from pydantic import BaseModel
from torch import nn

from pipeline import Batch
from pipeline.client.trainer.staleness import batch_staleness
from pipeline.stats.tally import Tally
from workers.training.loss import GroupLoss
from workers.weights import distributed

T = TypeVar("T")

# With long samples, one rank's batch or backward pass can take far longer than torch's default of 10 minutes.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)


class Ranks:
    """This process's place among the trainer's ranks. With a single process, the collectives do nothing."""

    def __init__(self) -> None:
        self.count = int(os.environ.get("WORLD_SIZE", 1))
        self.first = os.environ.get("RANK", "0") == "0"
        self.device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
        if self.count > 1:
            if self.device != "cpu":
                torch.cuda.set_device(self.device)
            backend = "gloo" if self.device == "cpu" else "cpu:gloo,cuda:nccl"
            dist.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)

    @property
    def has_bfloat16(self) -> bool:
        """Whether this rank runs on a GPU that computes in bfloat16."""
        return self.device != "cpu" and torch.cuda.is_bf16_supported(including_emulation=False)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank. JSON must be able to hold it."""
        return distributed.gather(value)

    def barrier(self) -> None:
        """Wait until every rank has got here."""
        self.gather(None)

    def all_reduce_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Replace each gradient with its sum over all ranks."""
        if self.count == 1:
            return
        for parameter in parameters:
            if parameter.grad is None:  # a rank with an empty batch must still take part
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad)

    def close(self) -> None:
        if self.count > 1:
            dist.destroy_process_group()


class RankReport(BaseModel):
    """One step of one rank, or of all ranks together."""

    tally: Tally
    tokens: int
    kl_sum: float
    clipped: int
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
            clipped=sum(loss.clipped for loss in losses),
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
            clipped=sum(report.clipped for report in reports),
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
