"""A training run's settings: the user's options, with what the command has worked out from them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field

from workers.training.options import TrainOptions


class RunIdentity(BaseModel, frozen=True):
    """What must stay the same when a run resumes."""

    model: str
    input: str | None  # the fingerprint of the prompt file, if there is one
    seed: int
    name: str  # the prefix of the run's job ids
    train_towers: bool = False

    def changed_options(self, other: "RunIdentity") -> list[str]:
        """Return the names of the user's choices in which the two differ."""
        names = "model", "input", "seed", "train_towers"
        return [name for name in names if getattr(self, name) != getattr(other, name)]


class Settings(TrainOptions, frozen=True, arbitrary_types_allowed=True):
    """The settings of a training run."""

    store: str | Path
    stages: Sequence[str]  # each job's route
    seeds_jobs: bool  # whether each job gets a sampling seed
    served_dtype: torch.dtype | None  # the dtype in which weights are published
    identity: RunIdentity
    choices: dict[str, Any] = Field(default_factory=dict)  # flags that a resume may change, but names

    def seed_for(self, number: int) -> int | None:
        """Return the sampling seed of the prompt with this number, or None if sampling is not seeded."""
        return (self.seed << 32) | number if self.seeds_jobs else None
