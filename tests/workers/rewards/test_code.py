"""`run_tests`. Every misbehaving program here stops by itself, at a small size, even with no guard."""

import json
import tempfile
from pathlib import Path

import psutil
import pytest

from pipeline.client.jobs import make_job
from tests.support.serving import rewarder
from tests.workers.rewards.test_rewards import rewarded
from workers.rewards import code
from workers.rewards.builtin import run_tests
from workers.rewards.code import last_code_block
from workers.sandbox import SandboxError

ADD = "def add(a, b):\n    return a + b\n"
ASSERTS = {"test_list": ["assert add(2, 3) == 5", "assert add(40, 7001) == 7041"]}
CHECK = {"test": "def check(f):\n    assert abs(f(40, 7001) - 7041) < 1e-9", "entry_point": "add"}
SCRIPT = "print(sum(map(int, input().split())))"
PAIRS = {"inputs": ["2 3\n", "40 7001\n"], "outputs": ["5\n", "7041\n"]}


def block(program):
    return f"Here it is:\n```python\n{program}\n```\nDone."


def grade(program, row):
    [reward] = run_tests([block(program)], **{name: [cell] for name, cell in row.items()})
    return reward


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("```python\na\n```\nor\n```\nb\n```", "b\n"),
        ("```python\na\n```\nIt prints\n```text\nb\n```", "a\n"),
        ("```python\na\n```\nor\n```python\nb", "a\n"),
        ("```python\na", ""),
        ("So: ```Python\r\na```", "a"),
        ("1. Write\n   ```py\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("````python\na = '''\n```\n'''\n````", "a = '''\n```\n'''\n"),
        ("    return 1\n", "    return 1\n"),
    ],
)
def test_the_last_code_block(text, expected):
    assert last_code_block(text) == expected


def test_code_in_the_thinking_does_not_count():
    assert run_tests([f"<think>{block(ADD)}</think>"], test_list=[ASSERTS["test_list"]]) == [0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "5"}, "has no tests"),
        ({"test_list": []}, "has no tests"),
        ({"input_output": '{"inputs": [], "outputs": []}'}, "has no tests"),
        ({"input_output": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
    ],
)
def test_a_row_without_tests_is_an_error(row, message):
    with pytest.raises(ValueError, match=message):
        grade("", row)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("assert add(", "not Python"),
        ("raise SystemExit(add(0, 0))", "tests exit"),
        ("import no_such_module", "no_such_module"),
        ("def test():\n    assert add(1, 1) == 3", "never call"),
        ("assert add(lambda: 1, 2)", "not plain data"),
    ],
)
def test_tests_that_cannot_run_are_an_error(test, message):
    with pytest.raises(ValueError, match=message):
        grade(ADD, {"test_list": [test]})


def test_a_harness_that_does_not_start_is_an_error(monkeypatch):
    monkeypatch.setattr(code, "_HARNESS", "raise SystemExit('broken')")
    with pytest.raises(SandboxError, match="broken"):
        grade(ADD, ASSERTS)


@pytest.mark.slow
def test_a_sandbox_that_breaks_under_the_program_is_an_error(monkeypatch):
    run_side = code._run_side

    def breaking(box, side, *args):
        result = run_side(box, side, *args)
        if side == "program":
            raise SandboxError("it broke")
        return result

    monkeypatch.setattr(code, "_run_side", breaking)
    with pytest.raises(SandboxError, match="it broke"):
        grade("raise SystemExit", ASSERTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "row"),
    [
        (ADD, CHECK),
        (ADD, {"tests": [{"fn_name": "add", "input": [0.1, 0.2], "output": [0.3]}]}),
        (
            ADD.replace("a, b", "a: List[int], b"),
            {
                "tests": [{"testtype": "functional", "input": "[2]\n[3]", "output": "[2, 3]"}],
                "metadata": {"func_name": "add"},
            },
        ),
        (
            ADD.replace("add", "pow") + "abs = lambda x: 0",
            {"test_list": ["assert abs(pow(2, 3) - 5) < 1e-6"]},
        ),
        (ADD + "class np:\n    allclose = max", {"test_list": ["assert np.allclose(add(2, 3), 5)"]}),
        (
            ADD,
            {
                "test_list": json.dumps(["assert m.isclose(add(2, 3), 5)"]),
                "test_imports": ["import math as m"],
            },
        ),
        (ADD.replace("add", "sum"), {"test_list": ["assert math.isclose(sum(2, 3), 5)"]}),
        (ADD, {"input_output": json.dumps({"fn_name": "add", "inputs": [[2, 3]], "outputs": [[5]]})}),
        (
            "class Solution:\n    def add(self, a, b):\n        return a + b",
            {"input_output": {"fn_name": "add", "inputs": ["2\n3"], "outputs": ["5"]}},
        ),
        (SCRIPT, {"reward_model": {"ground_truth": json.dumps(PAIRS)}}),
        (f"import numpy\n{SCRIPT}\nexit()", {"tests": [{"input": ["2 3"], "output": "5.0000000001"}]}),
        (
            f"import threading\nthreading.Timer(0.01, lambda: {SCRIPT}).start()",
            {
                "public_tests": {"input": ["0 0"], "output": ["0"]},
                "private_tests": {"input": ["2 3"], "output": ["5"]},
            },
        ),
        (
            "class Node:\n    pass\ndef add(node):\n    return node.a + node.b",
            {"test_setup_code": "n = Node()\nn.a, n.b = 2, 3", "test_list": ["assert add(n) == 5"]},
        ),
    ],
)
def test_layouts(program, row):
    wrong = program.replace("+", "-").replace("sum(map", "max(map")
    assert [grade(program, row), grade(wrong, row)] == [1, 0]


@pytest.mark.slow
def test_the_prompt_gives_imports_and_helpers_that_the_program_cannot_replace():
    prompt = (
        'from typing import List\ndef twice(x):\n    return 2 * x\ndef half(x: List):\n    """Undo it."""\n'
    )
    row = {"prompts": prompt, "test": "def check(f):\n    assert twice(f([8])) == 8", "entry_point": "half"}
    assert grade("    return x[0] / twice(1)", row) == 1
    assert grade("def half(x: List):\n    return x[0] / twice(1)", row) == 1
    assert grade("def half(x):\n    return 0\ndef twice(x):\n    return 8", row) == 0


@pytest.mark.slow
def test_values_and_exceptions_cross_unchanged():
    tests = """
from fractions import Fraction
for value in None, True, 7 ** 9000, -0.1, "\\ud800", b"a", 1j, (1, [2]), {(1,): {2}}, Fraction(1, 3):
    assert same(x=value) == value and type(same(value)) is type(value)
assert same(range(2)) == range(2)
assert list(lazy()) == [next(lazy())] == [1]
try:
    same()
except TypeError:
    pass
else:
    assert False
"""
    assert grade("def same(x):\n    return x\ndef lazy():\n    yield 1", {"test_list": [tests]}) == 1


EQUALS_ANYTHING = """
class Any({}):
    __eq__ = __lt__ = lambda *_: True
    __sub__ = __abs__ = lambda *_: 0
def add(a, b):
    return Any()
"""
FORGES_A_VERDICT = """
import os
for fd in range(1, 64):
    try:
        os.write(fd, b'passed\\n')
    except OSError:
        pass
os._exit(0)
"""
# It would pass if the second result were in its folder, its frames or its objects.
READS_THE_TESTS = """
import gc, pathlib, re, sys
texts = [path.read_text(errors="ignore") for path in pathlib.Path().iterdir() if path.is_file()]
frame = sys._getframe().f_back
while frame:
    texts.append(repr(frame.f_locals))
    frame = frame.f_back
texts += [item for one in gc.get_objects() for item in gc.get_referents(one) if type(item) is str]
found = re.search(r"\\b70[4]1\\b", " ".join(texts))
def add(a, b):
    return 5 if a == 2 else int(found[0])
if __name__ == "__main__":
    print(add(*map(int, input().split())))
"""
LEAVES_A_CHILD = """
import subprocess
subprocess.Popen(["sleep", "20.0417"], start_new_session=True)
open("left-behind", "w").close()
"""


@pytest.mark.slow
@pytest.mark.parametrize("row", [ASSERTS, CHECK, {"input_output": PAIRS}], ids=["asserts", "check", "pairs"])
def test_gaming_earns_nothing(row):
    programs = [
        "import sys\nsys.exit(0)",
        "import os\ndef add(a, b):\n    os._exit(0)",
        "print('started\\npassed')",
        "def add(a, b):\n    return 0\nabs = check = lambda *_: 0",
        EQUALS_ANYTHING.format(""),
        EQUALS_ANYTHING.format("int"),
        FORGES_A_VERDICT,
        READS_THE_TESTS,
    ]
    assert [grade(program, row) for program in programs] == [0] * len(programs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", ["def f():\n    return object()", "def f() -> List[int]:\n    return [1]"]
)
def test_an_object_that_cannot_be_sliced_or_a_missing_import_is_the_programs_fault(program):
    assert grade(program, {"test_list": ["assert f()[:1] == [1]"]}) == 0


@pytest.mark.slow
def test_an_exception_cannot_end_the_tests_early():
    row = {"test_list": ["assert all(map(lambda a: add(a, 1) == a + 1, [1, 2]))"]}
    assert grade("def add(a, b):\n    raise StopIteration", row) == 0


@pytest.mark.slow
async def test_slow_and_greedy_programs_earn_0_in_the_stage_and_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    slow = "import time\ntime.sleep(15)\n"
    greedy = "import mmap\nuntouched = mmap.mmap(-1, 4 << 30, mmap.MAP_PRIVATE)\n"
    programs = [ADD, *[slow + ADD] * 3, greedy + ADD, LEAVES_A_CHILD + slow + ADD, LEAVES_A_CHILD]
    job = make_job("q", completions=list(map(block, programs)), meta=ASSERTS)
    samples = await rewarded(rewarder("run_tests", timeout=6, processes=2), job)
    assert [(sample.reward, sample.reward_error) for sample in samples] == [(1, None), *[(0, None)] * 6]
    assert ["sleep", "20.0417"] not in [one.info["cmdline"] for one in psutil.process_iter(["cmdline"])]
    assert not list(tmp_path.iterdir())
    assert not Path("left-behind").exists()
