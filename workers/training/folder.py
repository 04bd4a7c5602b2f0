"""A training run's settings, and its output folder: the checkpoint, the metrics and the rollouts."""

import json
import secrets
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from matplotlib.figure import Figure
from pydantic import BaseModel
from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline import InvalidRequest
from pipeline.outputs import steps
from workers.model.checkpoint import loading
from workers.training.options import TrainOptions


class RunIdentity(BaseModel, frozen=True):
    """What must stay the same when a run resumes."""

    model: str
    input: str | None  # the fingerprint of the prompt file, if there is one
    seed: int
    name: str  # the prefix of the run's job ids

    def changed_options(self, other: "RunIdentity") -> list[str]:
        """Return the names of the user's choices in which the two differ."""
        return [name for name in ("model", "input", "seed") if getattr(self, name) != getattr(other, name)]


class CheckpointState(BaseModel):
    """The checkpoint's `rollstream.json`: how far training has got."""

    format: Literal[1]
    step: int
    floor: int  # every prompt with a lower number is consumed
    ahead: list[int]  # the consumed prompts above `floor`
    consumers: list[dict[str, Any]]  # each rank's `Results.state_dict()`
    identity: RunIdentity


class Folder:
    """Reads and writes the files under `--out`. A crash at any point leaves a whole checkpoint, or none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint"
        self.metrics = path / steps.METRICS

    def name(self) -> str:
        """Return the random prefix of this run's job ids, and create it on first use.

        It has a file of its own, so that a trainer killed before its first checkpoint still knows its jobs.
        """
        file = self.path / ".name"
        if not file.exists():
            self.path.mkdir(parents=True, exist_ok=True)
            file.write_text(secrets.token_hex(4))
        return file.read_text()

    def saved(self) -> CheckpointState | None:
        """Return the checkpoint's state, or None if there is no checkpoint."""
        if not self.checkpoint.exists():
            return None
        try:
            stored = json.loads((self.checkpoint / "rollstream.json").read_bytes())
            return CheckpointState.model_validate(stored)
        except (OSError, ValueError):
            raise InvalidRequest(
                f"{self.checkpoint} is damaged, or not from this release of `rollstream train`"
            ) from None

    def load_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Load the checkpoint's per-parameter state. The optimizer keeps its own hyperparameters."""
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in load_file(self.checkpoint / "optimizer.state").items():
            index, name = key.split(".")
            state[int(index)][name] = tensor
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})

    def save(
        self, state: CheckpointState, *, model: Any, tokenizer: Any, optimizer: torch.optim.Optimizer
    ) -> None:
        """Write a new checkpoint, and then delete the previous one."""
        folder = self.path / f"step-{state.step}"
        shutil.rmtree(folder, ignore_errors=True)
        loading.save(model, folder, source=state.identity.model)
        tokenizer.save_pretrained(folder)
        optimizer_tensors = {
            f"{index}.{name}": tensor
            for index, parameter_state in optimizer.state_dict()["state"].items()
            for name, tensor in parameter_state.items()
        }
        save_file(optimizer_tensors, folder / "optimizer.state")
        (folder / "rollstream.json").write_text(json.dumps(state.model_dump()))

        # `checkpoint` is a symlink, because renaming a link is atomic and replacing a folder is not.
        previous = self.checkpoint.resolve() if self.checkpoint.exists() else None
        link = self.path / "checkpoint.new"
        link.unlink(missing_ok=True)
        link.symlink_to(folder.name)
        link.replace(self.checkpoint)
        if previous:
            shutil.rmtree(previous)

    def plot_rewards(self) -> None:
        """Draw the mean reward of each step so far to `reward.png`, or without rewards the KL to teachers."""
        lines, _ = steps.read_metrics(self.metrics)
        figure = Figure(figsize=(6, 3.2), layout="constrained")
        axes = figure.add_subplot(xlabel="step", ylabel="mean reward")
        numbers = [line.step for line in lines]
        if lines[-1].reward is None and lines[-1].teacher_kl:
            for name in lines[-1].teacher_kl:
                kls = np.array([line.teacher_kl.get(name) for line in lines], float)
                axes.plot(numbers, kls, marker=".", label=name)
            axes.set_ylabel("KL to the teacher")
            axes.legend()
        else:
            axes.plot(numbers, np.array([line.reward for line in lines], float), marker=".")
        axes.grid(alpha=0.3)
        figure.savefig(self.path / "reward.png", dpi=120)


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
