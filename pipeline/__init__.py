"""Rollstream's client library: submit jobs and consume their results. It does not import torch.

The clients are imported on first use, so that the process of a reward or an agent starts without them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline.protocol.errors import (
    BadMessage,
    BadWeights,
    DeadLettered,
    Dropped,
    ImageLost,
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

if TYPE_CHECKING:
    from pipeline.client.blocking import BlockingPipeline
    from pipeline.client.evaluation import Evaluation
    from pipeline.client.pipeline import Pipeline
    from pipeline.client.trainer.results import Batch
    from pipeline.compat.executor import Executor

_MODULES = {
    "Batch": "client.trainer.results",
    "BlockingPipeline": "client.blocking",
    "Evaluation": "client.evaluation",
    "Executor": "compat.executor",
    "Pipeline": "client.pipeline",
}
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
    "ImageLost",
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


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(f"pipeline.{_MODULES[name]}"), name)
