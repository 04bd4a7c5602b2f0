"""The script that `run_tests` runs in two sandboxes: one holds the program, and the other its tests.

The tests ask, and the program's side answers, in lines of JSON on a socket. Plain values are copied. Any
other object stays with the program, and the tests get a `Remote` for it. The program can rewrite its own
side, so the tests' side trusts nothing that it gets, and alone knows what is expected.

Both sides read their task from standard input. Only the standard library may be imported here.
"""

import builtins
import collections
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType

TYPE_CHECKING = False  # `typing` is slow to import, and every program would pay for it twice
if TYPE_CHECKING:
    from typing import Any, NoReturn

# The lines that the tests' side prints. Any other last line says why the tests cannot run.
STARTED, PASSED, FAILED = "started", "passed", "failed"

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_TOLERANCE = 1e-6  # for an expected output with a decimal point
_MODULES = {name: name for name in (*sys.stdlib_module_names, "numpy", "pytest")} | {"np": "numpy"}
# Tests wrap these around a result, so one is the program's function only if the tests call nothing else.
_WRAPPERS = ("abs", "all", "any", "float", "int", "len", "list", "round", "set", "sorted", "str", "tuple")


def encode(value: "Any", refer: "Callable[[Any], int]") -> "Any":
    """Return a value as JSON data. `refer` numbers the objects that are not plain."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return ["dict", [[encode(key, refer), encode(item, refer)] for key, item in value.items()]]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, [encode(item, refer) for item in value]]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, range | slice):
        return [type(value).__name__, [value.start, value.stop, value.step]]
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), refer)
    if type(value).__name__ in ("Decimal", "Fraction"):
        return [type(value).__name__, str(value)]
    return ["object", refer(value)]


def decode(data: "Any", resolve: "Callable[[int], Any]") -> "Any":
    """Return the value that `encode` got. `resolve` gives the object for a number."""
    match data:
        case None | int() | float() | str():
            return data
        case ["dict", items]:
            return {decode(key, resolve): decode(item, resolve) for key, item in items}
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["complex", parts]:
            return complex(*parts)
        case ["range" | "slice" as name, parts]:
            return vars(builtins)[name](*parts)
        case ["Decimal", text]:
            return __import__("decimal").Decimal(text)
        case ["Fraction", text]:
            return __import__("fractions").Fraction(text)
        case ["object", int(number)]:
            return resolve(number)
    kind, items = data
    return _COLLECTIONS[kind](decode(item, resolve) for item in items)


class Channel:
    """One end of the socket between the two sides."""

    def __init__(self, fd: int) -> None:
        self._reader = os.fdopen(fd, "rb")
        self._writer = os.fdopen(os.dup(fd), "wb")

    def send(self, data: "Any") -> None:
        self._writer.write(json.dumps(data).encode() + b"\n")
        self._writer.flush()

    def receive(self) -> "Any":
        return json.loads(self._reader.readline())


class Program:
    """The program's side. The tests may ask for any of the operations in `serve`."""

    def __init__(self, code: str, prompt: str) -> None:
        self._code = code
        self._prompt = prompt
        self._objects: dict[int, Any] = {}

    def serve(self, channel: Channel) -> None:
        """Answer until the tests' side ends, which makes `receive` raise."""
        operations: dict[str, Callable[..., Any]] = {
            "load": self._load,
            "run": self._run,
            "getitem": lambda owner, key: owner[key],
            "call": lambda function, args, keywords: function(*args, **keywords),
            **{function.__name__: function for function in (getattr, setattr, bool, len, list, next, str)},
        }
        channel.send(STARTED)
        while True:
            operation, *args = decode(channel.receive(), self._objects.__getitem__)
            try:
                reply = [None, encode(operations[operation](*args), self._refer)]
            except Exception as error:
                kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
                reply = [kind.__name__, str(error)]
            channel.send(reply)

    def _refer(self, value: object) -> int:
        self._objects[id(value)] = value
        return id(value)

    def _load(self, name: str) -> ModuleType:
        """Run the code as a module, after its prompt. Indented code continues the prompt."""
        module = sys.modules[name] = ModuleType(name)
        if self._code.lstrip("\r\n").startswith((" ", "\t")):
            exec(f"{self._prompt}\n{self._code}", vars(module))
        else:
            _run_prompt(self._prompt, vars(module))
            exec(self._code, vars(module))
        return module

    def _run(self, text: str) -> str | None:
        """Run the code as a script on this input. Return what it printed, or None if it failed."""
        with open("input", "w+") as stdin, open("output", "w+", errors="replace") as stdout:  # noqa: PTH123
            stdin.write(text)
            stdin.seek(0)
            if not (pid := os.fork()):  # far cheaper than a new interpreter, and a row may have hundreds
                os.dup2(stdin.fileno(), 0)
                os.dup2(stdout.fileno(), 1)
                sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
                try:
                    self._load("__main__")
                except Exception:
                    os._exit(1)
                sys.exit()  # as any script ends: after its threads, with its output flushed
            _, status = os.waitpid(pid, 0)
            stdout.seek(0)
            return None if status else stdout.read()


def _run_prompt(prompt: str, names: "dict[str, Any]") -> None:
    """Define the prompt's imports and helpers, if it is code. It may end with a function's first line."""
    for source in prompt, f"{prompt}\n    pass":
        with suppress(Exception):
            return exec(source, names)


class Remote:
    """An object of the program's. It equals only itself, whatever the object would say."""

    def __init__(self, tests: "Tests", number: int) -> None:
        vars(self).update(_tests=tests, _number=number)

    def __call__(self, /, *args: "Any", **keywords: "Any") -> "Any":
        return self._tests.ask("call", self, args, keywords)

    def __getattr__(self, name: str) -> "Any":
        if name.startswith("__"):  # or `copy` and numpy would let the program speak for this object
            raise AttributeError(name)
        return self._tests.ask("getattr", self, name)

    def __setattr__(self, name: str, value: "Any") -> None:
        self._tests.ask("setattr", self, name, value)

    def __bool__(self) -> bool:
        return bool(self._tests.ask("bool", self))

    def __len__(self) -> int:
        return int(self._tests.ask("len", self))

    def __iter__(self) -> "Iterator[Any]":
        return iter(self._tests.ask("list", self))

    def __next__(self) -> "Any":
        return self._tests.ask("next", self)

    def __getitem__(self, key: "Any") -> "Any":
        return self._tests.ask("getitem", self, key)

    def __str__(self) -> str:
        return str(self._tests.ask("str", self))


class Tests:
    """The tests' side. It prints the verdict to `report`."""

    def __init__(self, channel: Channel, report: int) -> None:
        self._channel = channel
        self._report = report
        self._remotes: dict[int, Remote] = {}
        self._has_called = False

    def judge(self, task: "dict[str, Any]") -> "NoReturn":
        if self._channel.receive() == STARTED:  # none of the program's code has run yet
            os.write(self._report, f"{STARTED}\n".encode())
        try:
            if "pairs" in task:
                self._check_pairs(**task)
            else:
                self._check_code(**task)
        except ImportError as error:  # `ask` never raises this
            self._end(f"the row's tests cannot run in the sandbox: {error}")
        except SystemExit:  # nor this
            self._end("the row's tests exit; write them as asserts")
        except Exception:
            self._end(FAILED)
        self._end(PASSED if self._has_called else "the row's tests never call the program")

    def ask(self, operation: str, *args: "Any") -> "Any":
        """Have the program's side do something, and return the result or raise its built-in exception."""
        self._has_called |= operation in ("call", "run")
        request = encode([operation, *args], self._refer)
        try:
            self._channel.send(request)
            error, data = self._channel.receive()
            value = decode(data, lambda number: self._remotes.setdefault(number, Remote(self, number)))
            kind = None if error is None else vars(builtins)[error]
        except Exception:  # it has ended, or sent nonsense; no test may catch that
            self._end(FAILED)
        if kind is None:
            return value
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            self._end(FAILED)
        # `StopIteration` would quietly end a test's loop.
        raise (RuntimeError if issubclass(kind, StopIteration | ImportError) else kind)(value)

    def _refer(self, value: object) -> int:
        if not isinstance(value, Remote):
            self._end(f"the row's tests give the program a {type(value).__name__}, which is not plain data")
        return int(value._number)

    def _end(self, verdict: str) -> "NoReturn":
        os.write(self._report, f"{verdict}\n".encode())
        os._exit(0)

    def _check_code(self, source: str, entry_point: str, prompt: str) -> None:
        """Run tests that are code. The program supplies only the entry point, and names that they lack."""
        import ast

        try:
            tree = ast.parse(source)
        except SyntaxError as error:
            self._end(f"the row's tests are not Python: {error}")
        names: dict[str, Any] = {"__name__": "tests"}
        _run_prompt(prompt, names)
        used, bound, modules = {}, set(names), set()
        for node in ast.walk(tree):
            match node:
                case ast.Name(name, ast.Load()):
                    used[name] = True
                case ast.Name(name) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                    bound.add(name)
                case ast.alias(name, alias):
                    bound.add(alias or name.partition(".")[0])
                case ast.Attribute(ast.Name(name)) if name in _MODULES:
                    modules.add(name)
        free = [name for name in used if name not in bound]
        # Some tests rely on their reference solution's imports. A program must not supply those.
        names |= {name: __import__(_MODULES[name]) for name in free if name in modules}
        names |= {name: getattr(collections, name) for name in free if name in collections.__all__}
        free = sorted((name for name in free if name not in names), key=_WRAPPERS.__contains__)
        wanted = [name for name in free if name not in vars(builtins)]
        if entry_point:
            wanted.append(entry_point.partition("(")[0])  # as in `Solution().solve`
        program = self.ask("load", "solution")
        for name in wanted or free[:1]:  # with none, the function has a built-in's name
            names.pop(name, None)
            with suppress(AttributeError):
                names[name] = self.ask("getattr", program, name)
        if not wanted and not names.keys() >= set(free[:1]):
            self._end(FAILED)
        exec(compile(tree, "tests", "exec"), names)
        if entry_point and "check" in names:
            names["check"](eval(entry_point, names))

    def _check_pairs(self, pairs: "list[list[Any]]", function: str) -> None:
        """Check what a script prints for each input, or what `function` returns for its arguments."""
        if not function:
            for text, expected in pairs:
                assert _same_output(self.ask("run", text), expected)
            return
        program = self.ask("load", "solution")
        owner = program if hasattr(program, function) else program.Solution()
        for args, expected in pairs:
            found = json.loads(json.dumps(getattr(owner, function)(*args)))  # as the row had to keep it
            assert _same_value(found, expected) or _same_value([found], expected)  # APPS wraps some results


def _same_value(found: "Any", expected: "Any") -> bool:
    if isinstance(found, list) and isinstance(expected, list):
        return len(found) == len(expected) and all(map(_same_value, found, expected))
    if isinstance(found, int | float) and isinstance(expected, float):
        return math.isclose(found, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return bool(found == expected)


def _same_output(found: str, expected: str) -> bool:
    """Compare two outputs word by word."""
    return all(
        word == wanted or ("." in wanted and _same_value(float(word), float(wanted)))
        for word, wanted in zip(found.split(), expected.split(), strict=True)
    )


def _main(side: str, fd: str, *packages: str) -> None:
    sys.path += packages  # these two lines do what programs need of `site`
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    del sys.argv[1:]
    sys.set_int_max_str_digits(0)
    task, channel, report = json.load(sys.stdin), Channel(int(fd)), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if side == "tests":
        Tests(channel, report).judge(task)
    os.dup2(1, 2)
    with suppress(ValueError, OSError):
        Program(**task).serve(channel)
    os._exit(0)  # without waiting for the program's threads


if __name__ == "__main__":
    _main(*sys.argv[1:])
