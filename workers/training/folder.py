"""A training run's folder: metrics, the reward plot, and a checkpoint that is only ever replaced whole."""

import json
import secrets
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file, save_file

from pipeline import InvalidRequest

FORMAT = 1


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.checkpoint, self._metrics = path, path / "checkpoint", path / "metrics.jsonl"

    def name(self) -> str:
        """Begins this run's job ids. With it, a trainer killed before a checkpoint knows its jobs."""
        file = self.path / ".name"
        if not file.exists():
            self.path.mkdir(parents=True, exist_ok=True)
            file.write_text(secrets.token_hex(4))
        return file.read_text()

    def saved(self) -> dict[str, Any] | None:
        if not self.checkpoint.exists():
            return None
        try:
            state = json.loads((self.checkpoint / "rollstream.json").read_bytes())
        except (OSError, ValueError):
            state = None
        if not isinstance(state, dict) or state.get("format") != FORMAT:
            raise InvalidRequest(
                f"{self.checkpoint} is damaged, or not from this release of `rollstream train`"
            )
        return state

    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        state: dict[int, dict[str, Any]] = defaultdict(dict)
        for key, tensor in load_file(self.checkpoint / "optimizer.state").items():
            index, name = key.split(".")
            state[int(index)][name] = tensor
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})

    def save(self, state: dict[str, Any], optimizer: torch.optim.Optimizer, *pretrained: Any) -> None:
        """`checkpoint` is a link, because renaming a link is atomic and replacing a folder is not."""
        fresh, link = self.path / f"step-{state['step']}", self.path / "checkpoint.new"
        shutil.rmtree(fresh, ignore_errors=True)
        for part in pretrained:
            part.save_pretrained(fresh)
        moments = optimizer.state_dict()["state"]
        tensors = {f"{index}.{name}": value for index, one in moments.items() for name, value in one.items()}
        save_file(tensors, fresh / "optimizer.state")
        (fresh / "rollstream.json").write_text(json.dumps({"format": FORMAT, **state}))
        old = self.checkpoint.resolve() if self.checkpoint.exists() else None
        link.unlink(missing_ok=True)
        link.symlink_to(fresh.name)
        link.replace(self.checkpoint)
        if old:
            shutil.rmtree(old)

    def rewind(self, step: int) -> None:
        """Steps after the checkpoint will be trained again, so their lines go."""
        with self._metrics.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(map(len, file.readlines()[:step])))

    def log(self, metrics: dict[str, Any]) -> None:
        with self._metrics.open("a") as file:
            print(json.dumps(metrics), file=file)

    def plot(self) -> None:
        lines = [json.loads(line) for line in self._metrics.read_text().splitlines()]
        figure = Figure(figsize=(6, 3.2), layout="constrained")
        axes = figure.add_subplot(xlabel="step", ylabel="mean reward")
        axes.plot([line["step"] for line in lines], [line["reward"] for line in lines], marker=".")
        axes.grid(alpha=0.3)
        figure.savefig(self.path / "reward.png", dpi=120)
