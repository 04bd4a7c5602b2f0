"""Loads a reward function by name, and calls it in the convention that its parameters show."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from pipeline.protocol.errors import InvalidRequest
from pipeline.runtime.extras import require
from workers.rewards import verl
from workers.rewards.builtin import BUILT_IN
from workers.rewards.results import CallLog, read_grades
from workers.rewards.source import Grade
from workers.user_code import import_with_digest

Columns = dict[str, list[Any]]  # TRL's keyword arguments, each with an item for each sample


@dataclass(frozen=True)
class Traits:
    """What decides how a function is run."""

    is_async: bool
    per_sample: bool  # a call takes one sample, as verl's `compute_score` does
    pointwise: bool  # a sample's reward is known not to depend on the other samples
    digest: str  # of its code


class RewardFunction:
    """A built-in or user-defined reward function, plain or async, with TRL's or verl's signature."""

    def __init__(self, name: str) -> None:
        """Import the function. That runs code, so `name` comes from the command line, never a message."""
        self._function, digest = _load(name)
        parameters = inspect.signature(self._function).parameters
        self._names = set(parameters)
        self._takes_any_keyword = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        is_trl = "completions" in parameters
        self._is_verl_batch = not is_trl and "solution_strs" in parameters
        per_sample = not is_trl and not self._is_verl_batch and "solution_str" in parameters
        self.traits = Traits(
            is_async=any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__))),
            per_sample=per_sample,
            pointwise=per_sample or self._function in BUILT_IN.values(),
            digest=digest,
        )

    def start(self, columns: Columns, log: CallLog) -> Any:
        """Call the function with the keywords that it accepts. The result may have to be awaited."""
        if self.traits.per_sample:
            keywords = verl.sample_arguments(columns, 0, self._names)
        elif self._is_verl_batch:
            keywords = verl.batch_arguments(columns, self._names)
        else:
            state = SimpleNamespace(**columns["trainer_state"][0])
            keywords = {**columns, "trainer_state": state}
            keywords.update(log_metric=log.log_metric, log_extra=log.log_extra)
        if not self._takes_any_keyword:
            keywords = {name: value for name, value in keywords.items() if name in self._names}
        return self._function(**keywords)

    def read(self, result: Any, columns: Columns, log: CallLog) -> list[Grade]:
        """Return the grades in what the function returned."""
        values = [result] if self.traits.per_sample else result
        is_verl = self.traits.per_sample or self._is_verl_batch
        return read_grades(values, len(columns["completions"]), log, needs_score=is_verl)


def _load(name: str) -> tuple[Callable[..., Any], str]:
    """Return the function for a built-in name, `module:function` or `file.py:function`, and its digest."""
    if ":" not in name:
        return _built_in(name), name
    function, digest = import_with_digest(name)
    if not callable(function):
        raise InvalidRequest("it is not a function")
    return function, digest


def _built_in(name: str) -> Callable[..., Any]:
    function = BUILT_IN.get(name.replace("-", "_"))
    if function is None:
        raise InvalidRequest(f"use {', '.join(BUILT_IN)} or module:function")
    if function.__name__ == "math_verify":
        require("math_verify", "math")  # fail at start, and not on every sample
    return function
