"""Finds the two sides that a built-in reward compares: a sample's response, and its row's answers."""

import math
from collections.abc import Iterator
from typing import Any

from pipeline.files.columns import json_cell, tidy
from pipeline.protocol.chat import content_text, is_text_part
from workers.rewards.source import NO_TEXT
from workers.text.thinking import after_thinking, opens_thinking

Answer = str | int | float

ANSWER_COLUMNS = (
    "answer",
    "ground_truth",
    "answers",
    "final_answer",
    "expected_answer",
    "golden_answers",
    "solution",
    "target",
    "label",
)
_ANSWER_KEYS = ("target", "text", "aliases")  # under which question-answering sets nest their lists


def responses_and_answers(
    completions: list[Any], columns: dict[str, Any]
) -> Iterator[tuple[str, list[Answer]]]:
    """Yield, for each sample, what it says after its thinking, and the answers that its row accepts."""
    by_name = {tidy(name): column for name, column in columns.items() if isinstance(column, list | tuple)}
    for index, completion in enumerate(completions):
        row = {name: column[index] for name, column in by_name.items() if len(column) == len(completions)}
        yield _response(completion, row), _row_answers(row)


def _response(completion: Any, row: dict[str, Any]) -> str:
    """Return the text after the thinking. Of chat messages, only the assistant's last counts."""
    if completion is None:
        raise ValueError(NO_TEXT)
    if isinstance(reply := row.get("parsed_replies"), dict):
        return after_thinking(text_parts(reply), has_thought=bool(reply.get("reasoning_content")))
    has_thought = False
    if isinstance(completion, list):
        replies = [message for message in completion if message.get("role", "assistant") == "assistant"]
        has_thought = bool(replies and replies[-1].get("reasoning_content"))
        completion = text_parts(replies[-1]) if replies else ""
    prompt = row.get("prompts")
    is_open = row.get("starts_in_thinking") or (isinstance(prompt, str) and opens_thinking(prompt))
    return after_thinking(str(completion), starts_in_thinking=bool(is_open), has_thought=has_thought)


def text_parts(message: dict[str, Any]) -> str:
    """Return a message's content as text, without its parts of other types."""
    content = message.get("content") or ""
    return content_text(list(filter(is_text_part, content)) if isinstance(content, list) else content)


def _row_answers(row: dict[str, Any]) -> list[Answer]:
    """Return the answers in verl's `reward_model.ground_truth`, or else in the first column that has any."""
    reward_model = row.get("reward_model")
    if isinstance(reward_model, str) and reward_model.startswith("{"):
        reward_model = json_cell(reward_model, "reward_model", dict)
    ground_truth = reward_model.get("ground_truth") if isinstance(reward_model, dict) else None
    for value in (ground_truth, *map(row.get, ANSWER_COLUMNS)):
        if answers := _accepted(value):
            return answers
    raise ValueError(f"the row has no answer in reward_model.ground_truth, {', '.join(ANSWER_COLUMNS)}")


def _accepted(value: Any) -> list[Answer]:
    """Return the answers in a cell. A blank and a NaN are how tables keep a missing one."""
    match value:
        case None:
            return []
        case bool():
            return [str(value), str(value).lower()]
        case int() | float():
            return [] if isinstance(value, float) and math.isnan(value) else [value]
        case str():
            answer = value.rpartition("#### ")[2].strip()  # GSM8K's worked solutions end in "#### 18"
            return [answer] if answer else []
        case list() | tuple():
            return [answer for item in value for answer in _accepted(item)]
        case dict() if keys := [key for key in _ANSWER_KEYS if key in value]:
            return _accepted(value[keys[0]])
    raise ValueError(f"the row's answer is not text, a number or a list of them: {value!r:.80}")
