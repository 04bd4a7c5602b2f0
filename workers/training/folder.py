"""A training run's output folder: the checkpoint, the metrics and the rollouts."""

import itertools
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any, Literal

import numpy as np
from filelock import FileLock, Timeout
from matplotlib.figure import Figure
from pydantic import BaseModel
from safetensors import SafetensorError

from pipeline import InvalidRequest, PipelineError
from pipeline.outputs import steps
from workers.training import checkpoint
from workers.training.policy import Policy
from workers.training.settings import RunIdentity
from workers.weights.distributed import together


class CheckpointState(BaseModel):
    """The checkpoint's `rollstream.json`: how far training has got."""

    format: Literal[1]
    step: int
    floor: int  # every prompt with a lower number is consumed
    ahead: list[int]  # the consumed prompts above `floor`
    consumers: list[dict[str, Any]]  # each rank's `Results.state_dict()`
    identity: RunIdentity
    choices: dict[str, Any] = {}  # as `Settings.choices`


class Folder:
    """Reads and writes the files under `--out`. A crash at any point leaves a whole checkpoint, or none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / steps.CHECKPOINT
        self.metrics = path / steps.METRICS
        self._lock = FileLock(path / steps.LOCK, timeout=0.5)  # the viewer takes it for a moment

    def claim(self) -> None:
        """Take the folder for as long as this process lives, and mend the link that a copy has lost."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise InvalidRequest(
                f"another `rollstream train` uses {self.path}; choose another --out"
            ) from None
        (self.path / steps.LOCK).touch()  # tells the viewer when this trainer started
        if not self.checkpoint.is_symlink() and (saved := self.saved()):
            folder = self.path / f"step-{saved.step}"
            if folder.exists():  # either of the two may be cut short
                folder.rename(f"{folder}.copy")
            self.checkpoint.rename(folder)
            self._link(folder)
        elif self.checkpoint.is_symlink() and not self.checkpoint.exists():
            raise InvalidRequest(f"{self.checkpoint} points to {self.checkpoint.readlink()}, which is gone")
        elif not self.checkpoint.exists() and (whole := self._checkpoints()):
            self._link(whole[max(whole)])

    def keep_earlier_results(self) -> Path | None:
        """Move any metrics and rollouts to a new subfolder, and return it. For a run with no checkpoint."""
        names = steps.METRICS, steps.EVALUATION_METRICS, steps.BATCHES, steps.ROLLOUTS, steps.EVALUATIONS
        results = [self.path / name for name in names if (self.path / name).exists()]
        if not any(any(path.iterdir()) if path.is_dir() else path.stat().st_size for path in results):
            return None
        candidates = (self.path / f"earlier-{number}" for number in itertools.count(1))
        earlier = next(path for path in candidates if not path.exists())
        earlier.mkdir()
        for path in results:
            path.rename(earlier / path.name)
        return earlier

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
            stored = json.loads((self.checkpoint / steps.CHECKPOINT_STATE).read_bytes())
            return CheckpointState.model_validate(stored)
        except (OSError, ValueError):
            raise InvalidRequest(
                f"{self.checkpoint} is damaged, or not from this release of `rollstream train`"
            ) from None

    def load(self, policy: Policy) -> None:
        """Resume the optimizer of a policy that has the checkpoint's weights. Every rank must call it.

        After a step back, the later checkpoints become `step-N.abandoned`, so that no copy resumes from them.
        """
        try:
            checkpoint.load_optimizer(policy, self.checkpoint)
        except (OSError, SafetensorError, PipelineError) as error:
            raise InvalidRequest(f"the optimizer's state in {self.checkpoint} is damaged: {error}") from None
        with together():
            if policy.ranks.first and (saved := self.saved()):
                for step, path in self._checkpoints().items():
                    if step > saved.step:
                        shutil.rmtree(f"{path}.abandoned", ignore_errors=True)
                        path.rename(f"{path}.abandoned")

    def save(self, state: CheckpointState, policy: Policy, *, keep: int) -> None:
        """Write a new checkpoint to the disk, and only then delete all but the latest `keep`.

        Every rank must call it, and all return or all raise. The first rank's `state` is written.
        """
        ranks = policy.ranks
        if not policy.is_finite():
            raise PipelineError(f"the weights are not finite after step {state.step}, and are not saved")
        folder = self.path / f"step-{state.step}"
        partial = self.path / "step.partial"
        try:
            with together():
                if ranks.first:
                    shutil.rmtree(partial, ignore_errors=True)  # what a kill has left
                    partial.mkdir(parents=True)
                    (partial / steps.CHECKPOINT_STATE).write_text(json.dumps(state.model_dump()))
            checkpoint.save(policy, partial)
            with together():
                _sync(*partial.rglob("*"), partial)  # on every rank, as each host has its own cache
            with together():
                if ranks.first:
                    shutil.rmtree(folder, ignore_errors=True)
                    partial.rename(folder)
                    self._link(folder)
        except (OSError, SafetensorError, PipelineError) as error:
            if ranks.first:
                shutil.rmtree(partial, ignore_errors=True)
            raise PipelineError(f"cannot save {folder}: {error}; the earlier checkpoints are whole") from None
        with together():
            if ranks.first:
                earlier = [path for step, path in sorted(self._checkpoints().items()) if step < state.step]
                for path in earlier[::-1][keep - 1 :]:
                    shutil.rmtree(path.rename(partial))

    def _checkpoints(self) -> dict[int, Path]:
        folders = [state.parent for state in self.path.glob(f"step-*/{steps.CHECKPOINT_STATE}")]
        ours = (one for one in folders if one.name[5:].isdecimal() and not one.is_symlink())
        return {int(one.name[5:]): one for one in ours}

    def _link(self, folder: Path) -> None:
        """Point `checkpoint` to a folder. Renaming a link is atomic, and replacing a folder is not."""
        link = self.path / f"checkpoint.{secrets.token_hex(4)}"
        link.symlink_to(folder.name)
        link.replace(self.checkpoint)
        _sync(self.path)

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


def _sync(*paths: Path) -> None:
    """Return once these files and folders are on the disk, so that a power cut does not lose them."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
