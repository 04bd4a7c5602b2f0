"""The worker's options, as flags of `up`, `run` and `train`."""

import asyncio
import json
import sys
from contextlib import suppress
from typing import Annotated

import psutil
import pytest
import typer
from pydantic import BaseModel
from typer.testing import CliRunner

from pipeline import InvalidRequest, Sampling
from pipeline.cli import main
from pipeline.cli.flags import from_models
from pipeline.config import Flag, WorkerConfig
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.child import cores
from tests.support.processes import ROLLSTREAM, rollstream, until
from tests.support.serving import state
from tests.support.training import task
from workers.cli import train, worker


@pytest.mark.parametrize(("flags", "lease"), [(["--lease=7"], 7), ([], 9)])
async def test_a_flag_of_up_reaches_the_worker_and_overrides_the_environment(
    flags, lease, any_url, run, processes
):
    # No worker here uses the reward's timeout, and in the environment that is no error.
    env = {"ROLLSTREAM_LEASE": "9", "ROLLSTREAM_REWARD_TIMEOUT": "1"}
    where = "--redis", any_url, "--run", run
    processes.start(ROLLSTREAM, "up", "--engine=stub", "--devices=cpu", *flags, *where, env=env)

    async def workers():
        return (await state(any_url, run))["workers"]

    [started] = await until(workers)
    assert started["lease"] == lease
    assert any_url not in " ".join(psutil.Process(started["pid"]).cmdline())


@pytest.mark.slow
def test_a_flag_of_run_reaches_the_worker(tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "p", "completions": ["hang"]}))
    flags = "--reward=tests.support.rewards:moody_async", "--reward-timeout=0.25"
    done = rollstream("run", tmp_path / "in.jsonl", "-o", "-", *flags)
    [sample] = json.loads(done.stdout)["samples"]
    assert "0.25" in sample["reward_error"]


@pytest.mark.slow
async def test_the_flags_of_train_reach_the_workers_that_use_them(tiny, tmp_path, processes):
    flags = "--cache-gib=0.125", "--reward-timeout=7", "--steps=100", "--out", tmp_path / "out"
    trainer = psutil.Process(processes.start(ROLLSTREAM, "train", "--model", tiny(), *flags).pid)

    def flags_by_role():
        found = {}
        for child in trainer.children():
            with suppress(psutil.NoSuchProcess):
                match child.cmdline():
                    case [_, "-P", "-m", "workers", role, *arguments]:
                        found[role] = set(arguments)
        return len(found) == 3 and found

    found = await until(flags_by_role)
    for role in ("generate", "reference"):
        assert {"--cache-gib=0.125", f"--threads={max(1, cores() // 2)}"} <= found[role]
    assert [role for role in found if "--reward-timeout=7.0" in found[role]] == ["reward"]
    assert "--cache-gib=0.125" not in found["reward"]


@pytest.mark.parametrize(
    ("app", "command", "refused"),
    [
        (main.app, "up --model m --devices cpu --reward-timeout 1", "--reward-timeout"),
        (main.app, "up --engine vllm --model m --devices cpu --cache-gib 1", "--cache-gib"),
        (main.app, "run in -o out --model m --engine-args=-x", "--engine-args"),
        (main.app, "run in -o out --model m --reward r --stages reward --dtype x", "--dtype"),
        (main.app, "run in -o out --model m --reward r --stages generate", "--reward"),
        (main.app, "run in -o out --redis URL --stages generate --engine-url u", "--engine-url"),
        (main.app, "up --reward r --dtype x", "--dtype"),
        (worker.app, "generate --engine stub --reward r", "--reward"),
        (worker.app, "reward --reward r --device cpu", "--device"),
        (train.app, "--model m --steps 1 --out o --redis URL --dtype x --lease 3", "--lease"),
    ],
)
def test_a_flag_that_no_started_worker_uses_is_refused_by_name(app, command, refused):
    with pytest.raises(InvalidRequest, match=f"no worker that this command starts uses {refused};"):
        CliRunner().invoke(app, command, catch_exceptions=False)


TRAIN = "--model m --steps 1 --out o"


@pytest.mark.parametrize(
    ("app", "command", "words"),
    [
        (main.app, "run in -o out --agent a.py:f --agent=b.py:g", "--agent is given twice"),
        (main.app, "run in -o a --output b", "--output is given twice"),
        (main.app, "up --model a --model b", "--model is given twice"),
        (worker.app, "episode --replay --no-replay", "--replay is given twice"),
        (train.app, f"{TRAIN} --eval a --eval b", "--eval is given twice"),
        (main.app, "run in -o out --model m --reference r --stages generate", "--reference would have no"),
        (main.app, "run in -o out --model m --teacher t --stages generate", "--teacher would have no"),
        (main.app, "run in -o out --model m --reference m --stages reference", "--model would have no"),
        (main.app, "up --model m --devices cpu --reference-workers 1", "--reference-workers would have no"),
        (train.app, f"{TRAIN} --teacher-weight 2", "--teacher-weight would have no"),
        (train.app, f"{TRAIN} --lora-alpha 2", "--lora-alpha would have no"),
        (train.app, f"{TRAIN} --importance-cap 2", "--importance-cap would have no"),
        (train.app, f"{TRAIN} --overlong-penalty 2", "--overlong-penalty would have no"),
        (train.app, f"{TRAIN} --overlong-buffer 17", "--overlong-buffer is more than --max-tokens, 16"),
        (train.app, f"{TRAIN} --minibatches 5", "--minibatches is more than --groups"),
        (train.app, f"{TRAIN} --temperature 0", "--temperature 0: greedy"),
        (train.app, f"{TRAIN} --top-k 1", "--top-k 1: greedy"),
        (train.app, f"{TRAIN} --system Hi", "--system would have no"),
        (train.app, f"{TRAIN} --prompt-column q", "--prompt-column would have no"),
        (main.app, "up --reward a@x", "the weight after @"),
        (worker.app, "reward --reward a@x", "the weight after @"),
        (train.app, f"{TRAIN} --redis URL --reward a@x", "the weight after @"),
        (main.app, "run in -o out --model m --top-p 0", "top_p"),
        (main.app, "run in -o out --model m --stop=", "stop.0: String should have at least 1"),
    ],
)
def test_a_flag_that_is_bad_or_would_be_dropped_is_refused_by_name(app, command, words):
    with pytest.raises(InvalidRequest, match=words):
        CliRunner().invoke(app, command, catch_exceptions=False)


@pytest.mark.parametrize(
    ("stage", "same", "other", "flag"),
    [
        ("reward", {"reward": "a.py:f + b.py:g"}, {"reward": "a.py:f"}, "--reward"),
        ("episode", {"model": "a.py:solve"}, {"model": "b.py:solve"}, "--agent"),
    ],
)
def test_train_compares_its_flags_with_what_the_workers_serve(stage, same, other, flag):
    asked = task(name="shop", config=WorkerConfig(reward=["b.py:g", "a.py:f"], agent="a.py:solve"))
    asked.check_served(f"{stage}:shop", WorkerInfo(**same))
    asked.check_served(f"{stage}:math", WorkerInfo(**other))
    with pytest.raises(InvalidRequest, match=f"{flag} .* workers serve"):
        asked.check_served(f"{stage}:shop", WorkerInfo(**other))


@pytest.mark.slow
@pytest.mark.parametrize("joins_late", [False, True])
async def test_train_refuses_workers_with_another_reward(any_url, run, tiny, tmp_path, processes, joins_late):
    flags = "--model", tiny(), "--steps=1", "--beta=0", "--out", tmp_path, "--redis", any_url, "--run", run
    training = asyncio.create_task(asyncio.to_thread(rollstream, "train", *flags, "--reward=exact_match"))
    if joins_late:
        await until(lambda: (tmp_path / "weights").exists())
    processes.worker(any_url, run, "reward", "--reward=last_number")
    done = await training
    assert (done.returncode, "reward workers serve last_number" in done.stderr) == (2, True), done.stderr


def test_each_field_of_a_model_is_a_flag_and_only_given_ones_are_set():
    class Drink(BaseModel):
        n: int
        spoons_of_sugar: Annotated[int, Flag(max=3)] = 1
        iced: bool = False

    orders = []

    def order(drink: Drink):
        orders.append(drink)

    app = typer.Typer()
    app.command()(from_models(order))
    lines = ["-n 2 --iced", "-n 1 --spoons-of-sugar 3", "-n 1 --spoons-of-sugar 4", "--iced"]
    assert [CliRunner().invoke(app, line).exit_code for line in lines] == [0, 0, 2, 2]
    given = [drink.model_dump(exclude_unset=True) for drink in orders]
    assert given == [{"n": 2, "iced": True}, {"n": 1, "spoons_of_sugar": 3}]


def test_a_constraint_without_llguidance_is_refused_before_a_worker_starts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    (tmp_path / "in.txt").write_text("p")
    command = ["run", str(tmp_path / "in.txt"), "-o", "-", "--model=m", "--regex=a+", "--dry-run"]
    with pytest.raises(InvalidRequest, match="needs llguidance"):
        CliRunner().invoke(main.app, command, catch_exceptions=False)

    constrained = task(sampling=Sampling(n=2, regex="a+"), config=WorkerConfig(reward="exact_match"))
    with pytest.raises(InvalidRequest, match="needs llguidance"):
        constrained.check(starts_workers=True, overlong_buffer=0)
    constrained.check(starts_workers=False, overlong_buffer=0)


def test_the_settings_in_a_training_folder_have_no_key_of_a_server():
    server = {"engine_key": "hunter2", "engine_args": "--api-key hunter2", "engine_url": "http://a:hunter2@b"}
    settings = task(config=WorkerConfig(engine="vllm", **server)).settings
    assert settings["engine"] == "vllm"
    assert "hunter2" not in json.dumps(settings)
