"""Grades a response's code against a row's tests, in the layouts of the common data sets.

The program and the tests run in a sandbox each, where `harness.py` joins them. So the program can read
neither the tests nor what they expect, and cannot give the verdict.
"""

import json
import marshal
import re
import shlex
import site
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import Any

from pipeline.rows import Fields, json_cell
from workers.rewards import harness
from workers.sandbox import CommandResult, Sandbox, SandboxError

_HARNESS = Path(harness.__file__).read_text()

_BLOCK = re.compile(
    r"(?:^(?P<indent> +))?(?<!`)(?P<fence>`{3,}+) *+(?P<language>[\w+#-]*+)[ \r]*+\n"
    r"(?P<code>.*?)(?:(?P<end>^ *+(?P=fence)|(?P=fence)[ \r]*+$)|\Z)",
    re.DOTALL | re.MULTILINE,
)
_PYTHON = ("", "python", "python3", "py")

_SETUP_COLUMNS = ("test_imports", "test_setup_code")
_PAIR_COLUMNS = ("input_output", "public_tests", "private_tests", "generated_tests", "tests", "test_cases")


def passes(response: str, row: Fields, prompt: str, timeout: float) -> bool:
    """Return whether the response's code passes all of the row's tests within `timeout` seconds."""
    tests = read_tests(row)
    code = last_code_block(response)
    if not code.strip():
        return False
    prompt = last_code_block(prompt) if tests.get("entry_point") else ""
    if "source" in tests:
        tests["prompt"] = prompt
    elif tests["function"]:
        prompt = "from typing import *"  # these sets' starter code uses `List`, and does not import it
    result = _run(tests, {"code": code, "prompt": prompt}, timeout)
    match result.stdout.splitlines():
        case [harness.STARTED, harness.PASSED]:
            return True
        case [harness.STARTED] | [harness.STARTED, harness.FAILED]:  # with no verdict, it met a limit
            return False
        case [harness.STARTED, *reason]:
            raise ValueError(" ".join(reason))
    raise SandboxError(f"the tests did not start: {result.stderr[-300:] or 'no answer in time'}")


def _run(tests: Fields, program: Fields, timeout: float) -> CommandResult:
    """Run both sides, and return the result of the tests'. The program is killed when they end."""
    tests_end, program_end = socket.socketpair()
    with (
        tests_end,
        program_end,
        ThreadPoolExecutor(1) as thread,
        Sandbox(timeout=timeout) as program_box,
        Sandbox(timeout=2 * timeout) as tests_box,  # it also waits while the program waits for a core
    ):
        running = thread.submit(_run_side, program_box, "program", program, program_end)
        running.add_done_callback(lambda _: program_end.close())  # only then do the tests see it end
        result = _run_side(tests_box, "tests", tests, tests_end)
        if running.done():
            running.result()  # raises if its sandbox broke, which the tests took for a failure
        return result


def _run_side(box: Sandbox, side: str, task: Fields, end: socket.socket) -> CommandResult:
    """Run the harness. Compiling it there, or importing `site`, would cost more than most tests."""
    box.write("harness.pyc", _bytecode(_HARNESS))
    command = shlex.join(["python", "-S", "harness.pyc", side, str(end.fileno()), *site.getsitepackages()])
    return box.run(command, json.dumps(task), pass_fds=[end.fileno()])


@cache
def _bytecode(source: str) -> bytes:
    """Return a script's .pyc file. Its `assert`s stay, even if this process runs with -O."""
    return MAGIC_NUMBER + bytes(12) + marshal.dumps(compile(source, "harness.py", "exec", optimize=0))


def last_code_block(text: str) -> str:
    """Return the last finished block that is not marked as another language. A text with no fence is code."""
    if "```" not in text:
        return text
    code = ""
    for block in _BLOCK.finditer(text):
        if block["end"] and block["language"].lower() in _PYTHON:
            code = "\n".join(line.removeprefix(block["indent"] or "") for line in block["code"].split("\n"))
    return code


def read_tests(row: Fields) -> Fields:
    """Return a row's tests as the harness takes them. Raises `ValueError` if it has none."""
    reward_model = json_cell(row.get("reward_model"), "reward_model", dict) or {}
    truth = _parsed(reward_model.get("ground_truth") or row.get("ground_truth"))
    for fields in row, truth if isinstance(truth, dict) else {}:
        if fields.get("test") and fields.get("entry_point"):
            return {"source": fields["test"], "entry_point": fields["entry_point"]}
        if asserts := _text(_parsed(fields.get("test_list"))):
            setup = [_text(_parsed(fields.get(name))) for name in _SETUP_COLUMNS]
            return {"source": "\n".join([*setup, asserts]), "entry_point": ""}
    cells = [row, truth, *(_parsed(row.get(name)) for name in _PAIR_COLUMNS)]
    if not (pairs := [pair for cell in cells for pair in _pairs(cell)]):
        raise ValueError(
            "the row has no tests: give test with entry_point, test_list, or inputs and outputs in one of "
            f"{', '.join(_PAIR_COLUMNS)}, reward_model.ground_truth"
        )
    if function := _function_name(row, cells):
        return {"pairs": [_call(*pair) for pair in pairs], "function": function}
    return {"pairs": [list(map(_text, pair)) for pair in pairs], "function": ""}


def _function_name(row: Fields, cells: list[Any]) -> str:
    """Return the function that the pairs call, or "" if they are standard input and output."""
    for cell in cells:
        match cell:
            case {"fn_name": str(name)} | [{"fn_name": str(name)}, *_] if name:
                return name
            case [{"testtype": "functional"}, *_]:  # LiveCodeBench
                metadata = json_cell(row.get("metadata"), "metadata", dict) or {}
                if not metadata.get("func_name"):
                    raise ValueError("the row's tests are calls, but it has no metadata.func_name")
                return str(metadata["func_name"])
    return ""


def _pairs(cell: Any) -> list[tuple[Any, Any]]:
    """Return the inputs and outputs of an object with two lists, or of a list of objects."""
    match cell:
        case {"inputs": list(inputs), "outputs": list(outputs)} | {
            "input": list(inputs),
            "output": list(outputs),
        }:
            if len(inputs) != len(outputs):
                raise ValueError(f"the row's tests have {len(inputs)} inputs and {len(outputs)} outputs")
            return list(zip(inputs, outputs, strict=True))
        case [{"input": _, "output": _}, *_]:
            return [(pair["input"], pair["output"]) for pair in cell]
    return []


def _call(args: Any, result: Any) -> tuple[Any, Any]:
    """Return a call's arguments and result. Some sets keep them as text, with a line of JSON for each."""
    if isinstance(args, str):
        return [json.loads(line) for line in args.splitlines()], _parsed(result)
    return args, result


def _parsed(cell: Any) -> Any:
    """Return a cell's value, which may be kept as JSON text."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except ValueError:
        return cell


def _text(cell: Any) -> str:
    """Return a text that may be kept as a list of lines."""
    return "\n".join(map(str, cell)) if isinstance(cell, list) else "" if cell is None else str(cell)
