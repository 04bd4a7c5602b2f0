"""The queue uses no private name of redis-py, hiredis or fakeredis, which any release could remove."""

import ast
from pathlib import Path

import pytest
from fakeredis import TcpFakeServer
from redis.asyncio import Connection, ConnectionPool, Redis, SSLConnection

import pipeline.streams

SOURCES = sorted(Path(pipeline.streams.__file__).parent.rglob("*.py"))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@pytest.fixture(scope="module")
def library_names():
    """The private attributes of the classes that we use or inherit from."""
    objects = Redis(), Connection(), SSLConnection(), ConnectionPool(), TcpFakeServer
    return {name for one in objects for name in dir(one) if is_private(name)}


def private_uses(source, library_names):
    """Private imports, private attributes of other objects, and names that would shadow a library's."""
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            found += [part for path in paths for part in path.split(".") if is_private(part)]
        elif isinstance(node, ast.Attribute) and is_private(node.attr) and ast.unparse(node.value) != "self":
            found.append(node.attr)
        elif isinstance(node, ast.ClassDef) and node.bases:
            names = [getattr(inner, "attr", None) or getattr(inner, "name", None) for inner in ast.walk(node)]
            has_standard_base = ast.unparse(node.bases[0]) in ("asyncio.Protocol", "NamedTuple")
            if not has_standard_base:
                found += [name for name in names if name in library_names]
    return found


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_no_private_name_is_used(path, library_names):
    assert private_uses(path.read_text(), library_names) == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("from redis._parsers import BaseParser", "_parsers"),
        ("connection._writer.transport", "_writer"),
        ("class Ours(Connection):\n    def _connect(self): ...", "_connect"),
    ],
)
def test_each_way_of_using_one_is_noticed(source, name, library_names):
    assert private_uses(source, library_names) == [name]
