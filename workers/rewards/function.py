"""Loads a reward function by name, and calls it in TRL's or verl's convention, as its parameters show."""

import inspect
import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from pipeline.protocol.arrays import as_list
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import Chat, Sample
from pipeline.rows import tidy
from pipeline.runtime.extras import require
from workers.rewards.builtin import ANSWER_COLUMNS, BUILT_IN, run_tests, text_parts
from workers.rewards.grades import NO_TEXT, CallLog, Grade, read_grades
from workers.rewards.images import CHAT_COLUMNS, PICTURE_COLUMNS, Columns
from workers.sandbox import Sandbox
from workers.usercode import import_with_digest


def columns(job: Group, samples: list[Sample]) -> dict[str, list[Any]]:
    """Return the reward function's keyword arguments as TRL gives them: lists with an item per sample."""
    by_name = {
        **{name: [value] * len(samples) for name, value in job.meta.items()},
        "trainer_state": [_trainer_state(job)] * len(samples),
        "prompts": [job.prompt or job.prompt_ids] * len(samples),
        "completions": [completion(job, sample) for sample in samples],
        "completion_ids": [as_list(sample.peek("token_ids")) for sample in samples],
        "finish_reasons": [sample.finish_reason for sample in samples],
    }
    if any(sample.messages is not None for sample in samples):
        by_name["messages"] = [sample.messages for sample in samples]
    if any(sample.loss_mask is not None for sample in samples):
        by_name["loss_masks"] = [sample.loss_mask for sample in samples]
    if any(sample.starts_in_thinking for sample in samples):
        by_name["starts_in_thinking"] = [bool(sample.starts_in_thinking) for sample in samples]
    if any(sample.reply for sample in samples):
        by_name["parsed_replies"] = [sample.reply for sample in samples]
    return by_name


def completion(job: Group, sample: Sample) -> str | Chat | None:
    """Return a sample's text. As in TRL, the completion of a chat is the list of the messages that follow it.

    The agent of an episode may change the prompt. Its completion starts at the first assistant's message that
    the prompt lacks.
    """
    if sample.messages is not None:
        prompt = job.prompt if isinstance(job.prompt, list) else []
        for index, message in enumerate(sample.messages):
            in_prompt = message in prompt and index < len(sample.messages) - 1
            if message.get("role") == "assistant" and not in_prompt:
                return sample.messages[index:]
        return []
    if isinstance(job.prompt, list) and sample.text is not None:
        return [{"role": "assistant", "content": sample.text}]
    return sample.text


def _trainer_state(job: Group) -> dict[str, Any]:
    """Return the fields of TRL's `trainer_state`. A trainer publishes version 1 before its first step."""
    given = job.meta.get("trainer_state")
    return {"global_step": max((job.version or 0) - 1, 0), **(given if isinstance(given, dict) else {})}


def sample_arguments(columns: Mapping[str, list[Any]], index: int, wanted: Collection[str]) -> dict[str, Any]:
    """Return the keywords for one sample. `wanted` holds the names of the function's parameters."""
    row = {name: column[index] for name, column in columns.items()}
    needs_answer = "ground_truth" in wanted or "ground_truths" in wanted
    return {
        "data_source": row.get("data_source"),
        "solution_str": _text(row["completions"]),
        "ground_truth": _ground_truth(row, required=needs_answer),
        "extra_info": _struct(row.get("extra_info")) or {},
    }


def batch_arguments(columns: Mapping[str, list[Any]], wanted: Collection[str]) -> dict[str, Any]:
    """Return the keywords of the batch form, whose names are the plurals."""
    rows = [sample_arguments(columns, index, wanted) for index in range(len(columns["completions"]))]
    return {f"{name}s": [row[name] for row in rows] for name in rows[0]}


def _ground_truth(row: Mapping[str, Any], *, required: bool) -> Any:
    reward_model = _struct(row.get("reward_model"))
    if isinstance(reward_model, dict) and "ground_truth" in reward_model:
        return reward_model["ground_truth"]
    by_name = {tidy(name): value for name, value in row.items()}
    cells = map(by_name.get, ("ground_truth", *ANSWER_COLUMNS))
    answer = next((cell for cell in cells if cell not in (None, "")), None)
    if answer is None and required:
        raise ValueError(f"the row has none of reward_model.ground_truth, {', '.join(ANSWER_COLUMNS)}")
    return answer


def _struct(value: Any) -> Any:
    """Parse a struct that a flat file keeps as JSON."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _text(completion: Any) -> str:
    """Return a completion as one text. That of an episode has all its turns, as in verl."""
    if completion is None:
        raise ValueError(NO_TEXT)
    if isinstance(completion, list):
        return "\n".join(map(_turn_text, completion))
    return str(completion)


def _turn_text(message: dict[str, Any]) -> str:
    """Return a message with its thinking and its calls, marked up in `hermes`, verl's default format."""
    content = text_parts(message)
    if message.get("role") == "tool":
        return f"<tool_response>\n{content}\n</tool_response>"
    thinking = message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")
    parts = [f"<think>\n{thinking}\n</think>\n" if thinking else "", content]
    for call in message.get("tool_calls") or []:
        function = call.get("function", call)
        body = {"name": function.get("name"), "arguments": _struct(function.get("arguments"))}
        parts.append(f"<tool_call>\n{json.dumps(body, ensure_ascii=False)}\n</tool_call>")
    return "\n".join(filter(None, parts))


@dataclass(frozen=True)
class Traits:
    """What decides how a function is run."""

    is_async: bool
    per_sample: bool  # a call takes one sample, as verl's `compute_score` does
    pointwise: bool  # a sample's reward is known not to depend on the other samples
    digest: str  # of its code
    image_columns: list[str]  # those in which it takes images


class RewardFunction:
    """A built-in or user-defined reward function, plain or async, with TRL's or verl's signature."""

    def __init__(self, name: str, timeout: float) -> None:
        """Import the function. That runs code, so `name` comes from the command line, never a message."""
        self._function, digest = _load(name)
        self._timeout = timeout
        parameters = inspect.signature(self._function).parameters
        self._names = set(parameters)
        self._required = {name for name, one in parameters.items() if one.default is one.empty}
        self._takes_any_keyword = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        is_trl = "completions" in parameters
        self._is_verl_batch = not is_trl and "solution_strs" in parameters
        self._is_verl_single = not is_trl and not self._is_verl_batch and "solution_str" in parameters
        self.traits = Traits(
            is_async=any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__))),
            per_sample=self._is_verl_single or self._function is run_tests,
            pointwise=self._is_verl_single or self._function in BUILT_IN.values(),
            digest=digest,
            image_columns=self._image_columns(),
        )

    def _image_columns(self) -> list[str]:
        if self._function in BUILT_IN.values():
            return []
        if self._is_verl_single or self._is_verl_batch:  # verl passes none, so only a parameter asks for them
            return [name for name in PICTURE_COLUMNS if name in self._names]
        return [
            name
            for name in (*PICTURE_COLUMNS, *CHAT_COLUMNS)
            if self._takes_any_keyword or name in self._names
        ]

    def start(self, columns: Columns, log: CallLog) -> Any:
        """Call the function with the keywords that it accepts. The result may have to be awaited."""
        pictures = {  # also for a row without any, as a dataset may mix both kinds
            name: columns.get(name) or [[] if name == "images" else None for _ in columns["completions"]]
            for name in self._names.intersection(PICTURE_COLUMNS)
            if name in columns or name in self._required
        }
        if self._is_verl_single:
            keywords = sample_arguments(columns, 0, self._names)
            keywords.update({name: only for name, [only] in pictures.items()})
        elif self._is_verl_batch:
            keywords = batch_arguments(columns, self._names) | pictures
        else:
            state = SimpleNamespace(**columns["trainer_state"][0])
            keywords = {**columns, **pictures, "trainer_state": state}
            keywords.update(log_metric=log.log_metric, log_extra=log.log_extra)
        if self._function is run_tests:
            keywords["reward_timeout"] = self._timeout
        if not self._takes_any_keyword:
            keywords = {name: value for name, value in keywords.items() if name in self._names}
        return self._function(**keywords)

    def read(self, result: Any, columns: Columns, log: CallLog) -> list[Grade]:
        """Return the grades in what the function returned."""
        values = [result] if self._is_verl_single else result
        is_verl = self._is_verl_single or self._is_verl_batch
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
    if function is run_tests:
        with Sandbox():  # likewise, if this host cannot isolate a program
            pass
    return function
