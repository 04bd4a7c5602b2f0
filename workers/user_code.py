"""Imports a user's function or class by name, identifies its code, and describes its errors."""

import hashlib
import os
import sys
import traceback
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGES = Path(__file__).parents[1]
_LIBRARIES = (
    *(f"{prefix}/lib" for prefix in (sys.prefix, sys.base_prefix)),
    *(f"{_PACKAGES / package}/" for package in ("pipeline", "workers")),
    "<",
)


def import_named(name: str) -> Any:
    """Return what `module:attribute` or `file.py:attribute` names.

    That runs code, so a name never comes from a message.
    """
    return import_with_digest(name)[0]


def import_with_digest(name: str) -> tuple[Any, str]:
    """Return what `import_named` does, and a hash of its module and the user's modules that it imports."""
    source, _, attribute = name.rpartition(":")
    before = set(sys.modules)
    if source.endswith(".py"):
        module = _import_file(Path(source).absolute())
    else:
        sys.path.insert(0, str(Path.cwd()))
        module = import_module(source)
    files = (getattr(sys.modules[key], "__dict__", {}).get("__file__") for key in set(sys.modules) - before)
    own = {file for file in files if file and not _is_library(file)} | {module.__file__}
    contents = sorted(Path(file).read_bytes() for file in own if file and Path(file).is_file())
    return getattr(module, attribute), hashlib.sha256(repr([attribute, contents]).encode()).hexdigest()[:16]


def without_secrets() -> dict[str, None]:
    """Return the changes to the environment that remove our own variables, which hold passwords and keys."""
    return dict.fromkeys(name for name in os.environ if name.startswith("ROLLSTREAM_"))


def describe(error: BaseException) -> str:
    """Return an error, and the user's line that raised it, as a short text that UTF-8 can encode."""
    message = f"{type(error).__name__}: {error}"[:500]
    frames = traceback.extract_tb(error.__traceback__)
    if own := [frame for frame in frames if not _is_library(frame.filename)]:
        message += f" ({Path(own[-1].filename).name}, line {own[-1].lineno})"
    return message.encode(errors="replace").decode()


def _import_file(path: Path) -> ModuleType:
    """Import a file, which may import the files beside it. It never hides an installed module of its name."""
    folder = str(path.parent)
    is_free = path.stem.isidentifier() and path.stem not in sys.modules
    if is_free and (not (found := util.find_spec(path.stem)) or found.origin == str(path)):
        name = path.stem
        sys.path.insert(0, folder)
    else:
        name = f"user_{path.stem.replace('.', '_')}"
        sys.path.append(folder)
    spec = util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES) or "-packages/" in filename
