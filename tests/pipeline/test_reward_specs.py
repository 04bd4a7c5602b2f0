"""The syntax of `--reward`."""

from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from pipeline import InvalidRequest
from pipeline.cli.flags import Fields, from_models
from pipeline.config import WorkerConfig, parse_rewards, reward_identity


@pytest.mark.parametrize(
    ("text", "name", "source", "weight"),
    [
        ("math-verify", "math_verify", "math-verify", 1),
        ("format=mine.py:tidy@0.2", "format", "mine.py:tidy", 0.2),
        ("package.module:cost@-1e-3", "cost", "package.module:cost", -0.001),
        ("lr=3/r.py:f", "f", "lr=3/r.py:f", 1),
        ("a=lr=3/r.py:f@2", "a", "lr=3/r.py:f", 2),
        ("/me@host/a,b c/x=1.py:f", "f", "/me@host/a,b c/x=1.py:f", 1),
        ("helpful=model:./classifier@0.5", "helpful", "model:./classifier", 0.5),
        ("model:step@100", "step@100", "model:step@100", 1),
        ("model:step@100@2", "step@100", "model:step@100", 2),
    ],
)
def test_a_reward_is_parsed(text, name, source, weight, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "step@100").mkdir()
    (tmp_path / "lr=3").mkdir()
    (tmp_path / "lr=3/r.py").touch()
    [spec] = parse_rewards(text)
    assert (spec.name, spec.source, spec.weight) == (name, source, weight)


@pytest.mark.parametrize(
    ("texts", "message"),
    [("a=", "write"), ("f@0,5", "weight"), ("f@nan", "weight"), (["a.py:f", "b.py:f"], "named 'f'")],
)
def test_a_bad_reward_is_refused(texts, message):
    with pytest.raises(InvalidRequest, match=message):
        parse_rewards(texts)


def test_an_output_begun_with_one_reward_keeps_its_setting():
    assert reward_identity(["my file.py:f"]) == "my file.py:f"
    assert reward_identity(["a@1", "b"]) == reward_identity(["b", "a@1.0"]) != reward_identity(["a@2", "b"])


@pytest.mark.parametrize(
    ("flags", "expected"), [([], ["my file.py:f", "b@2"]), (["--reward=x", "--reward=y"], ["x", "y"])]
)
def test_rewards_reach_a_worker_from_flags_or_from_lines_of_the_variable(flags, expected):
    app = typer.Typer(context_settings={"auto_envvar_prefix": "ROLLSTREAM"})
    arguments = []

    @app.command()
    @from_models
    def command(config: Annotated[WorkerConfig, Fields(["reward"])]):
        arguments.extend(config.arguments())

    done = CliRunner().invoke(app, flags, env={"ROLLSTREAM_REWARD": "my file.py:f\nb@2\n"})
    assert arguments[1:] == [f"--reward={one}" for one in expected], done.exception
