"""Rollstream's client library: submit jobs and consume their results. It does not import torch."""

from pipeline.client.blocking import BlockingPipeline
from pipeline.client.evaluation import Evaluation
from pipeline.client.pipeline import Pipeline
from pipeline.client.trainer.results import Batch
from pipeline.compat.executor import Executor
from pipeline.protocol.errors import (
    BadMessage,
    BadWeights,
    DeadLettered,
    Dropped,
    InvalidRequest,
    JobTimeout,
    NonFinite,
    NoWorkers,
    PipelineError,
    PromptTooLong,
    QueueFull,
    RedisUnavailable,
    RewardFailed,
    Unavailable,
    VersionUnavailable,
    WorkerError,
)
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.samples import Sample, Sampling, Scores, Span

__all__ = [
    "BadMessage",
    "BadWeights",
    "Batch",
    "BlockingPipeline",
    "DeadLettered",
    "Dropped",
    "Evaluation",
    "Executor",
    "Failure",
    "Group",
    "InvalidRequest",
    "JobTimeout",
    "NoWorkers",
    "NonFinite",
    "Pipeline",
    "PipelineError",
    "PromptTooLong",
    "QueueFull",
    "RedisUnavailable",
    "RewardFailed",
    "Sample",
    "Sampling",
    "Scores",
    "Span",
    "Unavailable",
    "VersionUnavailable",
    "WorkerError",
]
