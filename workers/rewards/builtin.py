"""The built-in reward functions, and how they find a sample's response and its row's answer.

Each reward gives 1 if what a sample says after its thinking meets one of the row's answers, or passes its
tests, and else 0. Each raises if it can read no answer or test.
"""

import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

from pipeline.protocol.samples import content_text, is_text_part
from pipeline.rows import Fields, json_cell, tidy
from pipeline.runtime.extras import require
from workers.rewards.code import passes
from workers.rewards.grades import NO_TEXT
from workers.rewards.numbers import FLOAT_ERROR, bare_number, final_number, stated_number
from workers.text.response_templates import after_thinking, opens_thinking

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

_WHOLE_FLOAT = re.compile(r"-?\d+\.0")  # how a CSV file keeps the number 27.0


def responses_and_answers(
    completions: list[Any], columns: dict[str, Any]
) -> Iterator[tuple[str, list[Answer]]]:
    """Yield, for each sample, what it says after its thinking, and the answers that its row accepts."""
    for response, row in _responses_and_rows(completions, columns):
        yield response, _row_answers(row)


def _responses_and_rows(completions: list[Any], columns: Fields) -> Iterator[tuple[str, Fields]]:
    by_name = {tidy(name): column for name, column in columns.items() if isinstance(column, list | tuple)}
    for index, completion in enumerate(completions):
        row = {name: column[index] for name, column in by_name.items() if len(column) == len(completions)}
        yield _response(completion, row), row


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


def exact_match(completions: list[Any], **columns: Any) -> list[float]:
    """Reward a response that equals an answer, apart from surrounding whitespace."""
    return [
        float(any(_is_exactly(response, answer) for answer in answers))
        for response, answers in responses_and_answers(completions, columns)
    ]


def last_number(completions: list[Any], **columns: Any) -> list[float]:
    """Reward a response whose last number has the value of an answer."""
    rewards = []
    for response, answers in responses_and_answers(completions, columns):
        expected = [number for answer in answers if (number := stated_number(str(answer))) is not None]
        if not expected:
            raise ValueError(f"the row's answer is not a number: {answers[0]!r:.80}; try math_verify")
        # Several values may be meant as a pair or a set, which one matching element does not meet.
        found = final_number(response, alone=len(set(expected)) > 1)
        rewards.append(float(any(_same_number(found, number) for number in expected)))
    return rewards


def math_verify(completions: list[Any], **columns: Any) -> list[float]:
    """Reward a response that the math-verify library finds equivalent to an answer."""
    require("math_verify", "math")
    from workers.rewards.formulas import Unreadable, is_equivalent  # imports the library

    rewards = []
    for response, answers in responses_and_answers(completions, columns):
        verdicts = []
        for answer in answers:
            with suppress(Unreadable):
                verdicts.append(is_equivalent(response, str(answer)))
        if not verdicts:
            raise ValueError(f"math-verify cannot parse the row's answer as one formula: {answers[0]!r:.80}")
        rewards.append(float(any(verdicts)))
    return rewards


def run_tests(completions: list[Any], *, reward_timeout: float = 30, **columns: Any) -> list[float]:
    """Reward a response whose last code block passes all of the row's tests, in a sandbox.

    A program gets a third of `reward_timeout`, so that an endless one earns 0 well before its call fails.
    """
    return [
        float(passes(response, row, _prompt_text(row.get("prompts")), reward_timeout / 3))
        for response, row in _responses_and_rows(completions, columns)
    ]


BUILT_IN = {function.__name__: function for function in (exact_match, last_number, math_verify, run_tests)}


def _prompt_text(prompt: Any) -> str:
    """Return a prompt's text, or that of a chat's last message from the user. Ids have none."""
    if isinstance(prompt, str):
        return prompt
    messages = [one for one in prompt or [] if isinstance(one, dict) and one.get("role") == "user"]
    return text_parts(messages[-1]) if messages else ""


def _is_exactly(response: str, answer: Answer) -> bool:
    if isinstance(answer, str) and not _WHOLE_FLOAT.fullmatch(answer):
        return unicodedata.normalize("NFC", response.strip()) == unicodedata.normalize("NFC", answer)
    expected = bare_number(str(answer))
    if expected is None:
        raise ValueError(f"the row's answer is not finite: {answer}")
    return _same_number(bare_number(response), expected)


def _same_number(found: Fraction | None, expected: Fraction) -> bool:
    tolerance = 0 if expected.denominator == 1 else abs(expected) * FLOAT_ERROR
    return found is not None and abs(found - expected) <= tolerance
