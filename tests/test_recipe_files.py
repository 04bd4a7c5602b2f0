"""Each recipe under examples/ trains a tiny model, with flags that make its steps small."""

import asyncio
import runpy
import tomllib
from functools import partial
from pathlib import Path

import pytest

from pipeline.config import WorkerConfig
from pipeline.outputs.steps import EVALUATION_METRICS, METRICS, read_metrics
from tests.support.commands import COMMANDS
from tests.support.serving import episodes, rewarder, serving
from tests.support.training import train_on_two_ranks
from tests.support.vision import tiny_vlm
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.roles.generate import Generate
from workers.roles.reference import Reference
from workers.roles.reward import Reward

ROOT = Path(__file__).parents[1]
RECIPES = {path.stem: tomllib.loads(path.read_text()) for path in sorted(ROOT.glob("examples/*.toml"))}
SHARDED = {"dapo": ["--overlong-buffer=2"], "gspo": ["--trainer-ep=2"]}


def engine(model):
    return NativeEngine(ModelRunner(model, "cpu", cache_gib=0.1))


@pytest.fixture
def train(real_url, run, tmp_path, monkeypatch):
    """Run a recipe for two steps. The workers and a single rank share this process and its torch."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("ROLLSTREAM_RUN", run)  # torchrun would take --run for a flag of its own

    async def train(name, model, roles, *flags):
        flags = [*flags, f"--config=examples/{name}.toml", f"--model={model}", f"--redis={real_url}"]
        flags += [f"--out={tmp_path}", "--steps=2", "--max-tokens=4", "-n", str(min(RECIPES[name]["n"], 4))]
        roles = [*roles, partial(Generate, engine(model)), Reference(engine(model))]
        async with serving(real_url, run, *roles):
            if name in SHARDED:
                await asyncio.to_thread(train_on_two_ranks, *flags, *SHARDED[name])
            else:
                await asyncio.to_thread(
                    COMMANDS["train"].main, [*flags, f"--run={run}"], standalone_mode=False
                )
        lines, _ = read_metrics(tmp_path / METRICS)
        assert [line.metrics.get("errors", 0) for line in lines] == [0, 0]
        assert lines[0].logprob_gap < 1e-3
        assert (tmp_path / "checkpoint").is_dir()
        return lines

    return train


def test_the_page_has_every_recipe():
    page = (ROOT / "docs/recipes.md").read_text()
    assert RECIPES
    assert [name for name in RECIPES if f"(../examples/{name}.toml)" not in page] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RECIPES if name not in ("distill", "tasks", "images")])
async def test_a_recipe_with_a_reward(name, train, tiny):
    recipe = RECIPES[name]
    is_first = name in ("grpo", "code")  # math_verify is slow to load, so only one recipe runs it
    assert is_first or recipe["reward"] == RECIPES["grpo"]["reward"]
    rewards = ["tests.support.rewards:first_id"]  # a random model solves no problem
    rewards += recipe["reward"] if is_first else []
    groups = recipe.get("minibatches", 2)
    model = tiny("mixtral" if "trainer_ep" in recipe else "llama")
    flags = f"--groups={groups}", *(f"--reward={reward}" for reward in rewards)
    lines = await train(name, model, [rewarder(rewards, processes=1)], *flags)
    assert [len(line.trained) for line in lines] == [groups * (2 if name in SHARDED else 1)] * 2
    assert all(line.grad_norm > 0 for line in lines)


@pytest.mark.slow
async def test_distillation(train, tiny):
    teacher = tiny("qwen3")
    lines = await train("distill", tiny(), [Reference(engine(teacher), "teacher")], f"--teacher={teacher}")
    assert all(line.grad_norm > 0 and line.teacher_kl["teacher"] > 0 for line in lines)


@pytest.mark.slow
async def test_images_with_towers_that_train(train, tmp_path_factory):
    shapes, folder = runpy.run_path(str(ROOT / "examples/shapes.py")), tmp_path_factory.mktemp("shapes")
    answers = [[{"content": text}] for text in ("A red circle.", "Red", "red blue circle", "a square")]
    assert shapes["score"](answers, ["red"] * 4, ["circle"] * 4) == [1, 0, 0, 0]

    shapes["write"](folder, "rows", copies=1)
    rewards = ["tests.support.rewards:first_id", *RECIPES["images"]["reward"]]
    flags = [str(folder / "rows.jsonl"), f"--eval={folder}/rows.jsonl", "--train-towers", "--beta=0.1"]
    flags += ["--learning-rate=1e-3", *(f"--reward={reward}" for reward in rewards)]
    first, second = await train("images", tiny_vlm("idefics3"), [rewarder(rewards, processes=1)], *flags)
    assert first.kl < 1e-6 < 1e-3 < second.kl
    assert second.logprob_gap < 1e-3


@pytest.mark.slow
async def test_two_tasks(train, tiny, tmp_path):
    math, shop = RECIPES["tasks"]["tasks"]
    grader = Reward(WorkerConfig(name=math["name"], reward=math["reward"], reward_processes=1))
    lines = await train("tasks", tiny(), [grader, episodes(shop["agent"], name=shop["name"])])
    assert [len(line.trained) for line in lines] == [4, 4]
    assert {"task/math/reward", "task/shop/reward"} <= {name for line in lines for name in line.metrics}
    evaluations, _ = read_metrics(tmp_path / EVALUATION_METRICS)
    assert [line.step for line in evaluations if "task/math/reward" in line.metrics] == [0, 2]
