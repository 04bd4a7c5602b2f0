"""The options of `rollstream train`, with what follows from them, as the trainer gets them."""

from collections.abc import Sequence
from pathlib import Path

import torch

from workers.training.folder import RunIdentity
from workers.training.options import TrainOptions


class Settings(TrainOptions, frozen=True, arbitrary_types_allowed=True):
    """The settings of a training run."""

    store: str | Path
    stages: Sequence[str]  # each job's route
    seeded_draws: bool  # whether each job gets a sampling seed
    served_dtype: torch.dtype | None  # the dtype in which weights are published
    identity: RunIdentity

    def seed_for(self, number: int) -> int | None:
        """Return the sampling seed of the prompt with this number, or None if sampling is not seeded."""
        return (self.seed << 32) | number if self.seeded_draws else None
