"""Reads the settings of folders and outputs, as text without secrets, and finds those that differ."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.config import OPTIONS
from pipeline.outputs import steps
from pipeline.outputs.jsonl import settings_of
from pipeline.protocol.errors import InvalidRequest

Shown = dict[str, list[str]]  # the lines of each setting

_OF_TASK = " of "  # as in "max_tokens of math"
_UNREADABLE = OSError, ValueError, KeyError, TypeError, AttributeError, InvalidRequest
# Where a run lies says nothing of its results, and an address may hold a password.
_LEFT_OUT = {"out", "run", "redis", "ray", "store", *(name for name, one in OPTIONS.items() if one.secret)}
_SECRET_NAMES = r"(?:api|access|secret)[-_]?key|(?:\b|api|access|auth|hf)[-_]?token|secret|password"
_VALUE = r"""(?:"[^"]*"|'[^']*'|\S+)"""
_SECRETS = [  # each one follows the pattern's group
    re.compile(r"(://)\S*(?=@)"),
    re.compile(r"""(://[^\s?]*\?)[^\s"']+"""),
    re.compile(rf"(--[\w-]*(?:key|token|secret|password)[= ]\s*|Bearer ){_VALUE}"),
    re.compile(rf"""((?:{_SECRET_NAMES})\\?["']?\s*[=:]\s*){_VALUE}""", re.IGNORECASE),
]


def folder_settings(folder: Path) -> dict[str, Any]:
    """Return what the trainer was last started with. Older folders have only a part of that."""
    settings: dict[str, Any] = {}
    with suppress(*_UNREADABLE):
        config = tomllib.loads((folder / "run.toml").read_text(encoding="utf-8-sig"))
        for task in config.pop("tasks", []):
            name = task.pop("name")
            settings |= {f"{key.replace('-', '_')}{_OF_TASK}{name}": value for key, value in task.items()}
        settings |= {key.replace("-", "_"): value for key, value in config.items()}
    with suppress(*_UNREADABLE):
        state = checkpoint_state(folder)
        settings |= {name: state["identity"][name] for name in ("model", "seed")} | state.get("choices", {})
    return settings | output_settings(folder / steps.ROLLOUTS)


def checkpoint_state(folder: Path) -> dict[str, Any]:
    with suppress(*_UNREADABLE):
        return dict(json.loads((folder / steps.CHECKPOINT / steps.CHECKPOINT_STATE).read_bytes()))
    return {}


def output_settings(output: Path) -> dict[str, Any]:
    with suppress(*_UNREADABLE):
        return dict(settings_of(output))
    return {}


def shown(settings: Mapping[str, Any], changes: Mapping[int, Mapping[str, list[Any]]]) -> Shown:
    """Return the value that each setting began with, and then its changes, which are given by their step."""
    first = dict(settings)
    for _, changed in sorted(changes.items(), reverse=True):
        first |= {name: values[0] for name, values in changed.items()}
    names = [name.partition(_OF_TASK) for name in first]
    tasks = sorted({task for _, _, task in names if task})
    lines = {"tasks": [", ".join(tasks)]} if tasks else {}
    for key in {key for key, _, _ in names} - _LEFT_OUT:
        texts = {task: _text(first.get(key + _OF_TASK + task, first.get(key))) for task in tasks or [""]}
        if len(distinct := set(texts.values())) > 1:
            lines[key] = [f"{task}: {text}" for task, text in texts.items() if text]
        else:
            lines[key] = list(distinct - {""})
    for step, changed in sorted(changes.items()):
        for name, values in changed.items():
            key, _, task = name.partition(_OF_TASK)
            if key in lines:
                when = f"from step {step}{task and f', {task}'}"
                lines[key].append(f"{when}: {_text(values[-1]) or 'none'}")
    return lines


def differing(runs: Sequence[Shown]) -> dict[str, list[list[str]]]:
    """Return each run's lines of the settings that differ. A run without settings differs from none."""
    names = sorted({name for run in runs for name in run})
    return {
        name: [run.get(name, []) for run in runs]
        for name in names
        if len({tuple(run.get(name, [])) for run in runs if run}) > 1
    }


def _text(value: object) -> str:
    """Write a value, so that 1 and 1.0 are the same. One that is not set is empty."""
    if value is None or value in ("", [], {}):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = (
        value
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)
    )
    for secret in _SECRETS:
        text = secret.sub(r"\1***", text)
    return text
