"""Turns TRL's columns into the arguments of verl's `compute_score`."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from pipeline.files.columns import tidy
from workers.rewards.answers import ANSWER_COLUMNS, text_parts
from workers.rewards.source import NO_TEXT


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
