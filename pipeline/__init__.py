"""Rollstream's light half: submit jobs and consume their results. Imports no torch."""

from pipeline.client.blocking import BlockingPipeline
from pipeline.client.pipeline import Pipeline
from pipeline.client.results import Batch
from pipeline.protocol.errors import (
    BadMessage,
    DeadLettered,
    InvalidRequest,
    JobTimeout,
    NonFinite,
    NoWorkers,
    PipelineError,
    PromptTooLong,
    RedisUnavailable,
    WorkerError,
)
from pipeline.protocol.messages import Failure, Group, Sample, Sampling, Span

__all__ = [
    "BadMessage",
    "Batch",
    "BlockingPipeline",
    "DeadLettered",
    "Failure",
    "Group",
    "InvalidRequest",
    "JobTimeout",
    "NoWorkers",
    "NonFinite",
    "Pipeline",
    "PipelineError",
    "PromptTooLong",
    "RedisUnavailable",
    "Sample",
    "Sampling",
    "Span",
    "WorkerError",
]
