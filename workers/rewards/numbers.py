"""Reads rational numbers as people and models write them: in prose, in any script, or in simple LaTeX."""

import re
import unicodedata
from collections import deque
from decimal import Decimal
from fractions import Fraction

FLOAT_ERROR = Fraction(1, 10**14)  # relative; a data set keeps 1/3 as 0.3333333333333333
BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")

_SIGNS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{FULLWIDTH HYPHEN-MINUS}": "-",
        "\N{FULLWIDTH FULL STOP}": ".",
        "\N{ARABIC DECIMAL SEPARATOR}": ".",
        "\N{ARABIC THOUSANDS SEPARATOR}": ",",
        "\N{FULLWIDTH SOLIDUS}": "/",
        "\N{FRACTION SLASH}": "/",
    }
)
_OTHER_DIGIT = re.compile(r"[^\D0-9]")
_OTHER_SCRIPT = r"[\u0400-\u1fff\u3000-\uffff]"  # Greek letters and mathematical signs are part of a formula
_SCRIPT_BOUNDARY = re.compile(rf"(?<={_OTHER_SCRIPT})(?=-?\d)|(?<=[\d%])(?={_OTHER_SCRIPT})")
_VULGAR_FRACTION = re.compile(r"[\u00bc-\u00be\u2150-\u215e]")
_THOUSANDS_SEPARATOR = re.compile(
    r"(?<=\d)(?:\{,\}|,\\!\s?|\\[, ]|[\u00a0\u2009\u202f']| (?=0))(?=\d{3}(?!\d))"
)
_DECORATION = re.compile(
    r"""
    \\?[$€£¥₹]
    | \^\s?\{?\\circ\}? | °
    | (?:(?<=[a-zA-Z])|(?<=[a-zA-Z]\}))(?:\^(?:-?\d|\{-?\d\})|[²³])   # a unit's power, as in cm^2
    | (?<=[a-zA-Z])_(?:\d+|\{\d+\})                                   # an index, as in x_1
    | \b(?i:option|choice|answer|part|case|plan)\ [a-z]\ -(?=\ )      # a label, as in Option b - 18
    """,
    re.VERBOSE,
)
_DECIMAL = r"""(?:
    (?:\d{1,3}(?:,\d{3})+ | \d{1,2}(?:,\d\d){1,6},\d{3})(?!\d)(?:\.\d+)?  # 1,234,567.5 or 12,34,567.5
    | \d+(?:\.\d+)?
    | (?<![\w.])\.\d+
)"""
_NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![\w)}}])-(?:\ (?=\\))?)?  # but not the hyphen in 3-5
    (?:
        (?P<whole>\d+(?:\ ?(?=\\[dt]?frac)|\ (?=\d+/\d)))?
        (?:
            \\[dt]?frac\ ?(?P<top>\d|\{{-?{_DECIMAL}\}})\ ?(?P<bottom>\d|\{{-?{_DECIMAL}\}})
            | (?P<numerator>{_DECIMAL})\ ?/\ ?(?P<denominator>{_DECIMAL})
        )
        | (?P<decimal>{_DECIMAL})
        (?:
            (?:[eE] | \ ?(?:\\times|\\cdot|[x*\u00d7])\ ?10\^)
            (?P<exponent>[-+]?\d{{1,3}}(?!\d) | \{{[-+]?\d{{1,3}}\}})
        )?
    )
    """,
    re.VERBOSE,
)
# What makes a number a part of an expression with another value, such as a root or a power.
_OPERATOR_BEFORE = re.compile(
    r"""(?:
        \\sqrt(?:\[\d\])?\s?[{(]? | sqrt\( | √\(? | \^[{(]? | \}\{ | frac\{ | overline\{ | /
        | \d_\{? | \d:                                                     # a base, a time or a ratio
        | (?:\b|\\)(?:log|ln|sin|cos|tan|exp)\ ?[{(]?
        | (?:[\d)}]|(?<![a-zA-Z])[a-z]|\\pi)\ ?(?:[+\u00d7\u00b1]|\\times|\\cdot|\\pm)\ ?
        | (?:(?<![a-zA-Z/<])[a-z]\ ?[<>]=? | [≠≤≥] | \\[nlg]eq?)\ ?
        | \d\ ?\*\ ? | (?:(?<![a-zA-Z'])[a-z]|\\pi)\ ?-\ ?
    )\Z""",
    re.VERBOSE,
)
_OPERATOR_AFTER = re.compile(
    r"""\ ?(?:
        \\?(?:pi|squared|cubed)\b | π | \\?sqrt | √ | \^ | [²³]
        | (?![a-z]+\ (?!alpha|beta|theta)[a-z]{3})\\?(?:sin|cos|tan|log|ln)\b  # but not "3 log cabins"
        | [-+](?!\ [ai]\ (?!(?:is|and|or)\b)[a-z]{2})\ ?[a-z]\b                # nor "72 - a big number"
    ) | i\b""",
    re.VERBOSE,
)
_IN_LIST = re.compile(r"\d(?:\\?[^\w\s,;])*\s?(?:[,;]|,? and|,? or)\s*(?:\\[()]|[a-z]\s?=\s?)*\Z")
_CLOSING_BRACKET = re.compile(r"\s*(?:\\right)?(?:[)\]]|\\\})")
_POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = re.compile(rf"(?<=\d)(?:[ ~]|\\[ ,])?(\\text\{{ ?|\()?({'|'.join(_POWERS)})\b(?(1)[}})]?)")
_REMARK = re.compile(r"(?<=[\d%}])\s+\((?![^()]*(?:\bpi\b|[+\\]))(?:[^\d()]|(?<=[a-z^])[23]\b)+\)\.?\Z")
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|math(?:rm|bf)|mbox|[%,;!()\[\] ])|[{}%*~]")
_LABEL = re.compile(r"(?:[^\W\d]|[\s:=\uff1a])*")
_UNIT = re.compile(r"(?:(?:\s|[a-zA-Z]{2})(?:[^\W\d]|[\s/])*)?[.\u3002]?\s*")
_PROSE = re.compile(r"(?<![\\\w])[^\W\d]{2,} [^\W\d]{2,} [^\W\d]{2,}")


def plain_digits(text: str) -> str:
    """Return a text with ASCII digits and signs, and with spaces between numbers and other scripts."""
    text = _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text.translate(_SIGNS))
    return _SCRIPT_BOUNDARY.sub(" ", text)


def plain_numbers(text: str) -> str:
    """Return a text with `plain_digits`, commas between thousands, and "million" and the like as powers."""
    text = _THOUSANDS_SEPARATOR.sub(",", plain_digits(text))
    return _SCALE.sub(lambda scale: rf"\times10^{{{_POWERS[scale[2]]}}}", text)


def bare_number(text: str) -> Fraction | None:
    """Return the value of a text that is a number and nothing else."""
    match = _NUMBER.fullmatch(plain_digits(text).strip())
    return _value(match) if match else None


def final_number(text: str, *, alone: bool = False) -> Fraction | None:
    """Return a text's last number, or None if there is none or it is part of a formula or a tuple.

    With `alone`, the end of a list without brackets, as in "2 or 7", gives None too.
    """
    text = _simplify(text)
    for match in deque(_NUMBER.finditer(text), maxlen=1):
        before = text[max(0, match.start() - 16) : match.start()]
        in_formula = _OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(text, match.end())
        in_list = _IN_LIST.search(before) and (alone or _CLOSING_BRACKET.match(text, match.end()))
        if not in_formula and not in_list:
            return _value(match)
    return None


def stated_number(answer: str) -> Fraction | None:
    """Return the number that an answer states: alone, with a label or a unit, or last in a worked solution.

    A pair, an interval or a formula states none. Nor does "10 million", whose question may ask for millions.
    """
    boxed = [content for content, _ in boxes(answer)]
    answer = boxed[-1] if boxed else answer
    if (scales := list(_SCALE.finditer(answer))) and not re.search(r"\d", answer[scales[-1].end() :]):
        return None
    answer = _REMARK.sub("", answer)
    text = _simplify(answer)
    match = _NUMBER.search(text)
    if not match:
        return None
    label, unit = (_TEXT_COMMAND.sub(" ", part) for part in (text[: match.start()], text[match.end() :]))
    is_one_number = _LABEL.fullmatch(label) and _UNIT.fullmatch(unit)
    # In "9 pears in each of 3 bags", the result is not the last number.
    is_solution = (
        not boxed and _PROSE.search(answer) and (label.strip() or "=" in unit or not re.search(r"\d", unit))
    )
    return final_number(answer, alone=True) if is_one_number or is_solution else None


def boxes(text: str) -> list[tuple[str, str]]:
    """Return what each `\\boxed{...}` holds, with the text up to the next. An unclosed one holds nothing."""
    return [_split_at_closing_brace(rest) for rest in BOX.split(text)[1:]]


def _split_at_closing_brace(text: str) -> tuple[str, str]:
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[: brace.start()], text[brace.end() :]
    return "", text


def _simplify(text: str) -> str:
    text = _VULGAR_FRACTION.sub(lambda sign: " " + unicodedata.normalize("NFKC", sign[0]), text)
    return _DECORATION.sub("", re.sub(r"\b[Nn]egative (?=\d)", "-", plain_numbers(text)))


def _value(match: re.Match[str]) -> Fraction | None:
    def part(*names: str, default: str = "0") -> Fraction:
        digits = next(filter(None, map(match.group, names)), default)
        return Fraction(Decimal(re.sub("[{}, ]", "", digits)))

    denominator = part("bottom", "denominator", default="1")
    if not denominator:
        return None
    value = part("whole") + part("top", "numerator", "decimal") / denominator
    value *= Fraction(10) ** int(part("exponent"))
    return -value if match["minus"] else value
