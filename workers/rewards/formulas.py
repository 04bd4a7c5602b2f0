"""Compares a response with an answer as mathematics, with Math-Verify.

The library is lenient. It picks a fragment of a formula that it cannot read whole, takes a last variable for
a unit, reads a word as a product, and rounds small differences away. So it gets each side as one formula,
and a match that it reports is checked for the differences that it overlooks.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import math_verify
import sympy

from workers.rewards.numbers import BOX, FLOAT_ERROR, bare_number, boxes, plain_numbers

_LATEX = math_verify.LatexExtractionConfig()
_LATEX = replace(_LATEX, normalization_config=replace(_LATEX.normalization_config, units=False))
_DIGITS = 6  # to which the library rounds a decimal
_BARE_CHARS = 256  # of a formula without delimiters; longer ones are repetition, and slow to parse

_BETWEEN_BOXES = re.compile(r"(?:[\s,;]|and|or|\\q?quad|\\[ ,;]|\w(?:_\w)?\s*=)*")
_MARKUP = re.compile(r"(?<!\\)(?:\$|\\[][()])|\*\*|#{2,}|</?answer>|\\boxed\b")
_PYTHON_POWER = re.compile(r"(?<=[\w)])\*\*(\d+)")
_TEXT = r"\\(?:text\w*|math(?:rm|it|bf)|mbox)\s*\{([^{}]*)\}"
_PROSE = re.compile(
    r"(?<![\\\w])(?!(?:and|or)\b)[^\W\d_]{2,}(?::|\s+[^-+*/^=<>\s\\])|[a-z] [a-z]{4,}\Z|[\u3000-\u9fff]"
)
_LABEL = re.compile(r"(?is)(?:.*\banswer|[^\d$\\]*)(?: is:?| are:?|:)\s|[\u3000-\u9fff]+\s")
_TERM = r"(?:\\[a-zA-Z]+|\d++(?:[.,]\d++){0,8}+|(?<![a-zA-Z])[a-z](?![a-zA-Z])|[(){}%])"
_FORMULA_IN_PROSE = re.compile(
    rf"""
    (?s: \$\$.*?\$\$ | \\\[.*?\\\] | \\\(.*?\\\) ) | \$[^$\n]*\$  # delimited already
    | (?<![\w$])(?P<bare>
        [(\[][-\d./ ]+(?:,[-\d./ ]+)+[)\]] | -?{_TERM}(?:(?:\ ?[-+*/^_=]\ ?-?)?{_TERM}){{1,256}}+
    )(?!\w)
    """,
    re.VERBOSE,
)
_UNIT = re.compile(
    r"""
    (?:
        (?<=[\d})%π]) | (?<=\\circ) | (?<=\\pi)
        | (?<=[a-zA-Z])(?<![\\a-zA-Z][a-zA-Z]{2})(?=(?:\s|~|\\[ ,;])*+\\[tm])  # variables, then text
    )
    (?:\s|~|\\[ ,;])*+
    (?!(?:\\\w+\{\s*)?(?:[ie]|pi|or|squared|cubed|sin|cos|tan|log|exp)\b)
    (?P<unit>
        (?:/?\\(?:text\w*|mathrm|mbox)\s*\{[^\d{}]+\})+
        | [ckm]m | kg | ft | [km]ph | rpm | mpg | kWh | lbs? | hrs | yds | pts | oz | [ap]\.m\.?
        | (?<=\s)(?!(?:abcd?|def|ijk|uvw|w?xyz|[b-df-hj-np-tv-xz]{3})\b)(?:  # but not a product
            (?P<letters>[mgshL] | m[glL] | [ap]m | [a-zA-Z]{3})
            | [a-zA-Z]{3,}(?:[ /][a-zA-Z]+)* | \([a-zA-Z ]{3,}\)
        )
    )
    (?P<power>\^\{?\d\}?)?\Z
    """,
    re.VERBOSE,
)
_DIRECTION = re.compile(r"north|south|east|west|left|right|even|odd|profit|loss|increase|decrease")
_EXPONENT = re.compile(r"(?<=\d)e(?=[-+]?\d)")
_FACTOR = re.compile(r"(?<![\w^.])(\d+)\s*(?=\(|\\[dt]?binom)")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?")
_VARIABLE = re.compile(rf"{_TEXT}|\\(?:begin|end|math\w+)\{{\w*\}}|\\[a-zA-Z]+|\dE|(?P<letter>[a-zA-Z])")
# Two letters are a product, unless one is a vowel that seldom names a variable.
_WORD = re.compile(r"(?:^|[,;=(\[]|\\\{)([a-z]{3,}|[a-z][eiou]|[eiou][a-z])(?=$|[,;)\]]|\\\})")
_BASE = re.compile(r"(?<=\d)_\{?(\d+)")
_TIME = re.compile(r"\d\d?:[0-5]\d")


class Unreadable(ValueError):
    """The row's answer is neither one formula nor words."""


@dataclass(frozen=True)
class _Statement:
    """What one side says: a formula in LaTeX without delimiters, and the unit behind it."""

    latex: str
    unit: str = ""
    power: str = ""

    @property
    def plain(self) -> str:
        """The formula in lower case, without spaces and text commands."""
        return re.sub(r"\s", "", re.sub(_TEXT, r"\1", self.latex)).lower()


def is_equivalent(response: str, answer: str) -> bool:
    """Return whether a response states the answer. Raises `Unreadable`, or `ValueError` on a timeout."""
    response, answer = plain_numbers(response), plain_numbers(answer)
    if bare_number(answer) is not None:  # the library takes the e of 2e-05 for Euler's number
        response, answer = _EXPONENT.sub("E", response), _EXPONENT.sub("E", answer)
    try:
        expected = _statement(_answer_formula(answer))
        if _parse(expected.latex) is None:
            raise Unreadable
        formula = _response_formula(response)
        # The m of a response's "5m" or "5 m" is a unit or a variable, whichever the answer has.
        spaced = re.sub(rf"(?<=\d)(?=(?:[mgshL]|{re.escape(expected.unit or 'm')})\Z)", " ", formula)
        readings = _statement(spaced), _Statement(formula)
        return any(_meets(found, expected) for found in dict.fromkeys(readings))
    except math_verify.errors.TimeoutException:
        raise ValueError("math-verify ran out of time") from None


def _answer_formula(answer: str) -> str:
    """Return an answer's box, or else all of it. To pick a formula out of a sentence would be a guess."""
    if BOX.search(answer):
        return _boxed(answer)
    formula = _unlabelled(answer)
    if _is_prose(formula) and not re.fullmatch(r"[^\W\d_]+(?:[ ,'-]+[^\W\d_]+)*", formula):
        raise Unreadable
    return formula


def _response_formula(response: str) -> str:
    """Return a response's box, or all of it if it is no prose, or else the formula that the library picks."""
    if BOX.search(response):
        return _boxed(response)
    whole = _unlabelled(response)
    if len(whole) > _BARE_CHARS:
        whole = ""
    elif "\n" not in whole and not _is_prose(whole):
        return whole
    delimited = _FORMULA_IN_PROSE.sub(_delimited, response)
    configs = [_LATEX, math_verify.ExprExtractionConfig()]
    try:
        forms = math_verify.parse(delimited, configs, extraction_mode="first_match", raise_on_error=True)
    except sympy.SympifyError:  # a number of thousands of digits
        return ""
    return next((form for form in forms if isinstance(form, str)), whole)


def _delimited(formula: re.Match[str]) -> str:
    """Put dollar signs around a formula that has none. One that is too long becomes unreadable."""
    if not formula["bare"]:
        return formula[0]
    return f"${_bare(formula[0])}$" if len(formula[0]) <= _BARE_CHARS else "$?$"


def _boxed(text: str) -> str:
    """Return what the last box holds. Several in a row are a list."""
    formulas: list[str] = []
    for content, after in reversed(boxes(text)):
        if formulas and not _BETWEEN_BOXES.fullmatch(_MARKUP.sub("", re.sub(_TEXT, r"\1", after))):
            break
        formulas.insert(0, _bare(content))
    return ", ".join(dict.fromkeys(filter(None, formulas)))


def _unlabelled(text: str) -> str:
    """Return what follows words such as "The answer is"."""
    label = _LABEL.match(text)
    return _bare(text[label.end() :] if label else text)


def _bare(text: str) -> str:
    """Return a formula without the markup and the punctuation around it."""
    text = _MARKUP.sub(" ", _PYTHON_POWER.sub(r"^{\1}", text)).strip().rstrip(".\u3002 ")
    if text.count(")") + text.count("]") == text.count("(") + text.count("["):
        return text
    return text.removesuffix(")") if text.count(")") > text.count("(") else text.removeprefix("(")


def _is_prose(formula: str) -> bool:
    return bool(_PROSE.search(re.sub(_TEXT, "", _statement(formula).latex)))


def _statement(formula: str) -> _Statement:
    match = _UNIT.search(formula)
    # A few letters are a unit behind a plain number, as in "5 h", and variables in "r^2 h".
    if not match or (match["letters"] and not re.fullmatch(r"(?:.*=)?[-\d.,:/ ]+", formula[: match.start()])):
        return _Statement(formula)
    unit = re.sub(r"[\s~.]", "", re.sub(_TEXT, r"\1", match["unit"]))
    return _Statement(formula[: match.start()], unit, (match["power"] or "").strip("^{}"))


def _parse(latex: str, capitals: set[str] | None = None) -> Any:
    """Return a formula as sympy's, or None. The library folds case, so `capitals` get names of their own."""
    if _SPACED_THOUSANDS.fullmatch(latex):
        latex = latex.replace(" ", "")
    if re.fullmatch(r"[\d.]+(?:\s+[\d.]+)+", latex):  # the library would add them
        return None
    latex = _FACTOR.sub(r"\1 \\cdot ", latex)  # and it would take 2(3) for a mixed number
    if capitals:
        latex = _VARIABLE.sub(lambda one: rf"\text{{big{one[0]}}}" if one[0] in capitals else one[0], latex)
    forms = math_verify.parse(
        rf"\boxed{{{latex}}}", [_LATEX], "no_fallback", "first_match", raise_on_error=True
    )
    return forms[0] if forms else None


def _meets(found: _Statement, expected: _Statement) -> bool:
    if _is_written_otherwise(found, expected):
        return False
    if found.latex == expected.latex:
        return True
    letters = {one["letter"] for side in (found, expected) for one in _VARIABLE.finditer(side.latex)}
    is_name = expected.plain.strip("()").isalpha()  # a word, or the letter of a choice
    capitals = set() if is_name else {one.upper() for one in letters if one and one.swapcase() in letters}
    ours, theirs = _parse(expected.latex, capitals), _parse(found.latex, capitals)
    if theirs is None:
        return False
    rounding_error = _rounding_error(f"{found.latex} {expected.latex}")
    try:
        is_match = math_verify.verify(ours, theirs, _DIGITS, raise_on_error=True)
    except Exception:  # sympy raises on things of different kinds; a timeout is no `Exception`
        return False
    return (
        is_match and not _is_near_miss(theirs, ours, rounding_error) and not _is_other_equation(theirs, ours)
    )


def _is_written_otherwise(found: _Statement, expected: _Statement) -> bool:
    """Return whether the two differ in what parsing drops, such as spelling, primes, a base or a unit."""
    sides = found, expected
    words, expected_words = ({*_WORD.findall(side.plain)} for side in sides)
    if any(sorted(one) == sorted(other) for one in expected_words - words for other in words):
        return True
    items, expected_items = (side.plain.split(",") for side in sides)
    if {*items} == {*expected_items} and sorted(items) != sorted(expected_items):
        return True
    formulas = [side.latex for side in sides]
    if not all("=" in formula for formula in formulas):  # the y' of "y' = 2x" only names the result
        formulas = [formula.rpartition("=")[2] for formula in formulas]
    if len({len(re.findall(r"(?<=[a-zA-Z'])'(?![a-zA-Z])", formula)) for formula in formulas}) > 1:
        return True
    features = (
        [set(_BASE.findall(side.latex)) for side in sides],
        [[time.lstrip("0") for time in _TIME.findall(side.latex)] for side in sides],
        [re.findall(r"^(?:[ckm]?m|[km]?g|m?l|ft|[ap]m)$", side.unit.lower()) for side in sides],
        [_DIRECTION.findall(side.unit.lower()) for side in sides],
        [side.power for side in sides],
    )
    return any(one and other and one != other for one, other in features)


def _is_other_equation(found: Any, expected: Any) -> bool:
    """Return whether two equations differ, though to the library both just have no real root."""
    sides = found, expected
    if not all(isinstance(side, sympy.Eq) and isinstance(side.rhs, sympy.Expr) for side in sides):
        return False
    one, other = (side.lhs - side.rhs for side in sides)
    if len(other.free_symbols) != 1 or not other.is_polynomial() or sympy.solve(other):
        return False
    return bool(sympy.cancel(one / other).free_symbols)


def _rounding_error(text: str) -> float:
    """Return the relative error of the text's decimals. One with few digits is taken to be exact."""
    digits = [one.replace(".", "").lstrip("0") for one in re.findall(r"\d*\.\d+", text)]
    return max([float(FLOAT_ERROR), *(0.5 / float(one) for one in digits if len(one) >= _DIGITS)])


def _is_near_miss(found: Any, expected: Any, rounding_error: float) -> bool:
    """Return whether a value of the answer is missing, and the response has one close to it."""
    for value in _values(expected):
        close = [other for other in _values(found) if _size(value - other) < 10**-_DIGITS]
        if close and not any(_is_equal(value, other, rounding_error) for other in close):
            return True
    return False


def _values(formula: Any) -> Iterator[Any]:
    """Yield the numbers and expressions in a set, a tuple, a matrix or a relation."""
    if isinstance(formula, sympy.MatrixBase):
        yield from formula
    elif isinstance(formula, sympy.Expr):
        yield formula.doit()
    else:
        for part in formula.args:
            yield from _values(part)


def _is_equal(value: Any, other: Any, rounding_error: float) -> bool:
    if value.has(sympy.Float) or other.has(sympy.Float):
        return bool(_size(value - other) <= rounding_error * max(_size(value), _size(other)))
    return value.equals(other) is not False


def _size(value: Any) -> Any:
    """Return an expression's absolute value at an arbitrary point, or infinity if it has none."""
    point = {symbol: sympy.log(sum(map(ord, str(symbol))) + 1) / 7 for symbol in value.free_symbols}
    size = abs(value.subs(point).evalf(30))
    return size if size.is_comparable else sympy.oo
