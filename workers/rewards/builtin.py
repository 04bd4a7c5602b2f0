"""The built-in reward functions, with TRL's signature.

Each gives 1 if what a sample says after its thinking meets one of the row's answers, and else 0. Each raises
if it can read none of those answers.
"""

import re
import unicodedata
from contextlib import suppress
from fractions import Fraction
from typing import Any

from pipeline.runtime.extras import require
from workers.rewards.answers import Answer, responses_and_answers
from workers.rewards.numbers import FLOAT_ERROR, bare_number, final_number, stated_number

_WHOLE_FLOAT = re.compile(r"-?\d+\.0")  # how a CSV file keeps the number 27.0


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


BUILT_IN = {function.__name__: function for function in (exact_match, last_number, math_verify)}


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
