"""A run of several tasks: their tables, the order of their prompts, and their metrics."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from typer.testing import CliRunner

from pipeline import Batch, Failure, Group, InvalidRequest, Sample, Sampling
from pipeline.config import WorkerConfig
from pipeline.outputs.reading import read_outcomes
from pipeline.outputs.steps import read_metrics, step_files
from tests.support.processes import ROLLSTREAM, rollstream, until
from tests.support.training import task
from workers.cli import train
from workers.training.prompts import Prompts, nth_prompt
from workers.training.tasks import input_fingerprint, parse_tasks


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in ("math", 9), ("shop", 3), ("test", 2):
        rows = [{"prompt": f"{name} {number}"} for number in range(count)]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def parsed(*tables, typed=(), **defaults):
    return parse_tasks(map(json.dumps, tables), task(**defaults), typed, starts_workers=True)


MATH = {"name": "math", "input": "math.jsonl", "weight": 3}
SHOP = {
    "name": "shop",
    "input": "shop.jsonl",
    "agent": "a.py:f",
    "reward": [],
    "max-tokens": 9,
    "max_turns": 2,
}


@pytest.mark.parametrize("weights", [[1], [3, 1], [0.1, 0.7, 0.2], [1, 1000, 1e-2, 333]])
def test_each_task_has_its_share_of_any_start_of_the_order_and_skips_no_prompt(weights):
    counts = Counter()
    for number in range(1500):
        index, position = nth_prompt(weights, number)
        assert position == counts[index]
        counts[index] += 1
        assert all(abs(counts[i] - (number + 1) * one / sum(weights)) < 2 for i, one in enumerate(weights))


def test_a_tasks_constraint_replaces_the_runs_unless_that_was_typed(files):
    table, run = MATH | {"choices": ["a"]}, Sampling(regex="b")
    assert parsed(table, sampling=run)[0].sampling == Sampling(choices=["a"])
    assert parsed(table, sampling=run, typed=["regex"])[0].sampling == run


def test_a_task_has_its_own_stages_and_settings_over_the_runs_unless_a_flag_was_typed(files):
    run = {
        "config": WorkerConfig(reward="r.py:f"),
        "sampling": Sampling(top_p=0.5),
        "references": ["reference"],
    }
    math, shop = parsed(SHOP, MATH, **run)
    assert (math.stages, shop.stages) == (
        ["generate", "reward:math", "reference"],
        ["episode:shop", "reference"],
    )
    assert [(one.stage, one.max_turns) for one in math.workers + shop.workers] == [
        ("reward:math", 100),
        ("episode:shop", 2),
    ]
    assert shop.training.jobs[0]["sampling"] == Sampling(top_p=0.5, max_tokens=9)
    assert shop.training.jobs[0]["prompt"] == [{"role": "user", "content": "shop 0"}]
    assert math.training.jobs[0]["prompt"] == "math 0"
    assert parsed(SHOP, typed=["max_tokens"], **run)[0].sampling.max_tokens == 256


def test_a_resume_knows_other_weights_and_data_but_not_another_order_of_the_tables(files):
    first = input_fingerprint(parsed(MATH, SHOP))
    assert input_fingerprint(parsed(SHOP, MATH | {"weight": 3.0})) == first
    for changed in {"weight": 2}, {"input": "test.jsonl"}, {"name": "sums"}:
        assert input_fingerprint(parsed(MATH | changed, SHOP)) != first


async def submitted(tasks, count, saved=None):
    jobs = []

    async def submit(**job):
        jobs.append(job)

    identity = SimpleNamespace(name="run")
    settings = SimpleNamespace(
        seed=0, seed_for=int, identity=identity, skip_uniform_on=None, skip_uniform=False
    )
    await Prompts(settings, tasks, saved).submit(SimpleNamespace(submit=submit), count, min_version=0)
    return jobs


async def test_a_resume_submits_the_same_jobs_less_those_that_are_consumed(files):
    whole = await submitted(parsed(MATH, SHOP), 12)
    assert len({str(job["prompt"]) for job in whole}) == 12  # one epoch of each
    rest = await submitted(parsed(MATH, SHOP), 6, SimpleNamespace(floor=5, ahead=[7]))
    assert rest == whole[5:7] + whole[8:]


async def test_one_input_keeps_the_order_and_the_ids_of_the_released_trainer(files):
    jobs = await submitted([task(input="math.jsonl")], 11)
    assert "".join(job["prompt"][-1] for job in jobs) == "54681372023"
    assert (jobs[10]["id"], jobs[10]["meta"], jobs[10]["stages"]) == ("run/10", {}, ["generate", "reward"])


def test_a_batch_is_tallied_by_task(files):
    def group(name, reward):
        return Group(id="a", prompt="a", meta={"task": name}, samples=[Sample(token_ids=[1], reward=reward)])

    failure = Failure("b", "reward_failed", "down", {"task": "shop"})
    batch = Batch([group("math", 1), group("math", 0), group("shop", 4)], [failure], [], 0, lambda: None)
    metrics = Prompts(None, parsed(MATH, SHOP), None).tally_by_task(batch).metrics()
    assert [metrics[f"task/{name}"] for name in ("math/reward", "shop/reward", "shop/failed")] == [
        0.5,
        4,
        0.5,
    ]
    assert not Prompts(None, [task()], None).tally_by_task(batch).means


TABLE = "[[tasks]]\nname = 'a'\ninput = 'math.jsonl'\n"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tasks = []", "the list is empty"),
        ("tasks = ['math.jsonl']", "write each task as a table"),
        ("[[tasks]]\ninput = 'math.jsonl'", "task 1: name: Field required"),
        ("[[tasks]]\nname = 'a'", "task 'a': input: Field required"),
        (TABLE.replace("'a'", "'a b'"), "task 'a b': .* a name has"),
        (TABLE + TABLE, "two tasks are named 'a'"),
        (TABLE + "weight = 0", "task 'a': weight: .* greater than 0"),
        (TABLE + "weight = nan", "task 'a': weight: .* finite"),
        (TABLE + "steps = 3", "task 'a': 'steps' is not a key of a task"),
        (TABLE + "seed = 3", "task 'a': 'seed' is not a key of a task"),
        (TABLE + "top_p = 2", "task 'a': top_p: "),
        (TABLE + "top_p = 1\ntop-p = 1", "given twice"),
        (TABLE + "reward = [1]", "task 'a': reward: expected a text"),
        (TABLE + "reward = 'f@x'", "task 'a': .* the weight after @"),
        (TABLE + "max_turns = 3", "task 'a': no worker .* uses max_turns"),
        (TABLE, "task 'a': a prompt file needs --reward"),
        (TABLE + "reward = 'f'\nn = 1", "task 'a': -n: "),
        (TABLE + "reward = 'f'\ntemperature = 0", "task 'a': --temperature 0"),
        (TABLE + "reward = 'f'\neval = 'none.jsonl'", "task 'a': .*none.jsonl"),
        (TABLE + "reward = 'f'\neval = 'own.csv'", "task 'a': .*own.csv.* the column 'task'"),
        ("input = 'math.jsonl'\n" + TABLE, "each task has its own input"),
        ("eval = 'test.jsonl'\n" + TABLE, "each task has its own eval"),
        ("eval_every = 2\n" + TABLE, "--eval-every needs"),
    ],
)
def test_a_mistake_in_the_tasks_is_refused_with_its_cause(text, words, files):
    Path("run.toml").write_text(text)
    Path("own.csv").write_text("prompt,task\nHi,greet\n")
    with pytest.raises(InvalidRequest, match=words):
        CliRunner().invoke(train.app, "--config run.toml --model m --steps 1 --out o", catch_exceptions=False)


CODE = """
import aiohttp

def first_id(completion_ids):
    return [ids[0] for ids in completion_ids]

async def solve(episode):
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {episode.api_key}"}) as http:
        request = {"model": episode.model, "messages": episode.messages}
        (await http.post(f"{episode.base_url}/chat/completions", json=request)).raise_for_status()
    return 100 + episode.index
"""

CONFIG = """
steps = 12
groups = 1
n = 2
beta = 0
save_every = 2
max_staleness = 1
max_tokens = 3

[[tasks]]
name = "math"
input = "math.jsonl"
eval = "test.jsonl"
weight = 3
reward = ["ours.py:first_id"]
top_k = 50

[[tasks]]
name = "shop"
input = "shop.jsonl"
eval = "test.jsonl"
agent = "ours.py:solve"
max_tokens = 2
"""


@pytest.mark.slow
async def test_two_tasks_on_two_ranks_survive_a_killed_rank_and_train_each_prompt_once(
    files, tiny, tmp_path, processes
):
    out = tmp_path / "out"
    Path("ours.py").write_text(CODE)
    Path("run.toml").write_text(CONFIG)
    flags = "--config=run.toml", f"--model={tiny()}", f"--out={out}"
    command = processes.start(ROLLSTREAM, "train", *flags, "--trainer-ranks=2")
    await until(lambda: len(read_metrics(out / "metrics.jsonl")[0]) > 2, 240)
    first_ones = psutil.Process(command.pid).children(recursive=True)
    [second] = (one for one in psutil.Process(command.pid).children() if one.environ().get("RANK") == "1")
    listening = {one.laddr.ip for one in second.net_connections() if one.status == psutil.CONN_LISTEN}
    second.kill()
    before, _ = read_metrics(out / "metrics.jsonl")
    assert len(before) < 12
    assert listening <= {"127.0.0.1", "::1"}

    assert await command.wait() == 0
    command.kill()  # ends the test's own watchdog, and nothing that the command started
    await until(lambda: not any(one.is_running() and one.status() != "zombie" for one in first_ones))
    lines, _ = read_metrics(out / "metrics.jsonl")
    assert ([line.step for line in lines], lines[:2]) == (list(range(1, 13)), before[:2])
    assert sorted(number for line in lines for number in line.trained) == list(range(24))
    groups = [group for path in step_files(out / "rollouts") for group in read_outcomes(str(path))]
    assert list(Counter(str(group.prompt) for group in groups).values()) == [2] * 12  # two epochs of each
    assert Counter((one.meta["task"], one.sampling.max_tokens, one.sampling.top_k) for one in groups) == {
        ("math", 3, 50): 18,
        ("shop", 2, 0): 6,
    }
    assert {line.metrics.get("task/shop/reward") for line in lines} == {None, 100.5}

    evaluations, _ = read_metrics(out / "eval_metrics.jsonl")
    assert [(one.step, one.metrics["task/shop/reward"]) for one in evaluations] == [(0, 100.5), (12, 100.5)]
    report = rollstream("report", out / "eval/step-12.jsonl", "--by=task", "--json").stdout.splitlines()
    assert {one["value"]: one["mean_reward"] for one in map(json.loads, report)} == {
        name: pytest.approx(evaluations[1].metrics[f"task/{name}/reward"]) for name in ("math", "shop")
    }
