"""`rollstream train`, as real processes."""

import asyncio
import json
import re
from collections import defaultdict

import pytest
import torch
from playwright.async_api import expect
from transformers import AutoModelForCausalLM

from pipeline.outputs.reading import read_outcomes
from pipeline.outputs.steps import step_files
from pipeline.viewer.sources.training import TrainingSource
from tests.pipeline.viewer.conftest import browser as browser
from tests.pipeline.viewer.conftest import page as page
from tests.pipeline.viewer.conftest import view as view
from tests.support.policies import new_policy
from tests.support.processes import ROLLSTREAM, rollstream, until
from tests.support.serving import joined
from tests.support.training import flags as flags
from tests.support.training import train_on_two_ranks
from tests.support.viewer import rows
from workers.training.folder import Folder

pytestmark = pytest.mark.slow


def metrics(out):
    path = out / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def saved_prompts(out):
    """Return the sorted numbers of the prompts in each step's rollouts."""
    numbers = defaultdict(list)
    for path, step in step_files(out / "rollouts").items():
        numbers[step] += [int(group.id.split("/")[1]) for group in read_outcomes(str(path))]
    return {step: sorted(found) for step, found in numbers.items()}


def mean_gradient(out):
    """Return Adam's moving average of all gradients, from the checkpoint, as one vector."""
    policy = new_policy(out / "checkpoint", resume=Folder(out))
    return torch.cat([policy.optimizer.state[one]["exp_avg"].flatten() for one in policy.parameters.values()])


@pytest.mark.asyncio(loop_scope="session")  # the browser's
async def test_train_learns_on_policy_and_the_page_follows_a_resume_after_a_kill(
    flags, tmp_path, processes, page, view
):
    out = tmp_path / "out"
    command = "train", *flags, f"--out={out}", "--steps=20", "--groups=2", "-n", "16", "--save-every=10"
    trainer = processes.start(ROLLSTREAM, *command)
    await until(lambda: len(metrics(out)) > 10, 120)
    trainer.kill()
    killed_at = len(metrics(out))
    assert killed_at < 20

    await view(out)
    await page.evaluate("window.isSamePage = true")
    await expect(page.locator(".banner").first).to_have_text(
        f"The trainer has stopped at step {killed_at} of 20. "
        "The same rollstream train command resumes after step 10."
    )
    await page.locator("#chart-length .line circle").nth(10).click()
    lengths = rows(page).locator("[data-title=Length]")
    await expect(lengths).to_have_text([re.compile(r"^(3|2\.\d+)$")] * 2)
    await page.go_back()

    async def resume():  # longer samples tell the new step 11 from the old one
        longer = (flag.replace("--max-tokens=3", "--max-tokens=4") for flag in command)
        done = await asyncio.to_thread(rollstream, *longer)
        assert done.returncode == 0, done.stderr
        assert "step 1/" not in done.stderr

    async def watch():
        await expect(page.locator("#progress")).to_contain_text("The trainer runs", timeout=120_000)
        await page.go_forward()

    await asyncio.gather(resume(), watch())
    await expect(lengths).to_have_text([re.compile(r"^(4|3\.\d+)$")] * 2)
    await page.go_back()
    await expect(page.locator("#progress")).to_have_text("Training has finished, at step 20.")
    await expect(page.locator("#chart-length .line circle")).to_have_count(20)
    assert await page.evaluate("window.isSamePage")
    assert TrainingSource(out).settings()["max_tokens"] == ["3", "from step 11: 4"]

    lines = metrics(out)
    assert [line["step"] for line in lines] == list(range(1, 21))
    assert sorted(number for line in lines for number in line["trained"]) == list(range(40))
    assert max(line["logprob_gap"] for line in lines) < 1e-3
    assert lines[-1]["reward"] > lines[0]["reward"] + 0.2
    assert lines[-1]["kl"] > 0.01
    assert AutoModelForCausalLM.from_pretrained(out / "checkpoint")
    assert (out / "reward.png").stat().st_size
    assert saved_prompts(out) == {line["step"]: line["trained"] for line in lines}
    versions = [int(path.name[1:9]) for path in (out / "weights" / "default").iterdir()]
    assert min(versions) > 15  # none is from before the kill


def test_a_hybrid_trains_on_policy(flags, tiny, tmp_path):
    out = tmp_path / "out"
    options = f"--model={tiny('qwen3_5_text')}", "--max-tokens=24", "--steps=6", "--groups=2"
    own = [flag for flag in flags if not flag.startswith(("--model", "--max-tokens"))]
    done = rollstream("train", *own, *options, f"--out={out}")
    assert done.returncode == 0, done.stderr
    lines = metrics(out)
    assert len(lines) == 6
    assert max(line["logprob_gap"] for line in lines) < 1e-3
    assert lines[-1]["kl"] > 0.01


def test_two_ranks_compute_the_gradient_of_one_rank_with_twice_the_batch(flags, tmp_path):
    """Sampling is seeded, so both runs train on the same samples. Only the two ranks split their groups."""
    one_rank = tmp_path / "one"
    two_ranks = tmp_path / "two"
    flags = *flags, "--steps=2", "--beta=0"
    train_on_two_ranks(*flags, "--groups=2", "--micro-batch-tokens=20", f"--out={two_ranks}")
    done = rollstream("train", *flags, "--groups=4", f"--out={one_rank}")
    assert done.returncode == 0, done.stderr

    expected = mean_gradient(one_rank)
    assert (mean_gradient(two_ranks) - expected).norm() < 1e-3 * expected.norm()
    # Only the first rank publishes, so a second rank with other weights would show as a gap.
    assert max(line["logprob_gap"] for line in metrics(two_ranks)) < 1e-3
    for ours, theirs in zip(metrics(two_ranks), metrics(one_rank), strict=True):
        assert (ours["trained"], ours["tokens"]) == (theirs["trained"], theirs["tokens"])
        assert ours["reward"] == pytest.approx(theirs["reward"])


def test_two_ranks_train_on_each_prompt_once_within_the_staleness(flags, tmp_path):
    out = tmp_path / "out"
    train_on_two_ranks(*flags, f"--out={out}", "--steps=4", "--groups=2", "--beta=0", "--max-staleness=1")
    lines = metrics(out)
    assert sorted(number for line in lines for number in line["trained"]) == list(range(16))
    assert max(line["staleness"] for line in lines) <= 1
    assert saved_prompts(out) == {line["step"]: line["trained"] for line in lines}


def test_steps_whose_groups_are_all_dropped_change_nothing_and_end_nothing(flags, tiny, tmp_path):
    out = tmp_path / "out"
    options = "--reward=flat=tests.support.rewards:constant@0.5", "--skip-uniform-on=flat", "--beta=0"
    done = rollstream("train", *flags, *options, "--steps=2", "--groups=2", f"--out={out}")
    assert done.returncode == 0, done.stderr
    assert [(line["trained"], line["dropped"]) for line in metrics(out)] == [
        ([], [*range(16)]),
        ([], [*range(16, 32)]),
    ]
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (tiny(), out / "checkpoint")
    )
    assert all(torch.equal(before[name], after[name]) for name in before)


def test_a_recipe_from_a_file_has_full_batches_and_a_resume_names_what_changed(flags, tmp_path):
    out, recipe = tmp_path / "out", tmp_path / "recipe.toml"
    recipe.write_text('loss = "dapo"\nsteps = 12\nwarmup_steps = 2\nschedule = "cosine"\n')
    own = [flag for flag in flags if not flag.startswith("--reward")]
    own += [
        f"--config={recipe}",
        "--reward=tests.support.rewards:high_first_id",
        f"--out={out}",
        "--groups=2",
    ]
    train_on_two_ranks(*own, "-n", "2", "--steps=3")
    done = rollstream("train", *own, "-n", "3", "--steps=4")
    assert "resuming with -n 3, which was 2" in done.stderr, done.stderr
    lines = metrics(out)
    assert [len(line["trained"]) for line in lines] == [4, 4, 4, 2]
    assert any(line["dropped"] for line in lines)
    numbers = sorted(number for line in lines for number in line["trained"] + line["dropped"])
    assert numbers == list(range(len(numbers)))
    assert [line["learning_rate"] for line in lines[:3]] == [5e-4, 1e-3, 1e-3]
    changed = {"trainer_ranks": [2, 1], "n": [2, 3], "steps": [3, 4]}
    assert [line.get("changed") for line in lines] == [None, None, None, changed]
    assert (out / "run.toml").read_text() == recipe.read_text()


async def test_a_restart_on_the_same_redis_goes_on_past_its_old_failures(
    flags, tiny, real_url, run, tmp_path, processes
):
    prompts, model, _, *others = flags
    mended = tmp_path / "mended"
    reward = tmp_path / "judge.py"
    reward.write_text(
        "import os\ndef f(completion_ids):\n"
        f"    if not os.path.exists({str(mended)!r}): raise ConnectionError('the judge is down')\n"
        "    return [ids[0] for ids in completion_ids]"
    )
    processes.worker(real_url, run, "generate", model)
    processes.worker(real_url, run, "reward", f"--reward={reward}:f", "--outage-timeout=0")
    await joined(real_url, run, 2)
    out = tmp_path / "out"
    command = (
        "train",
        prompts,
        model,
        *others,
        f"--redis={real_url}",
        f"--run={run}",
        f"--out={out}",
        "--beta=0",
        "--steps=1",
        "--groups=16",
    )
    assert "the judge is down" in (await asyncio.to_thread(rollstream, *command)).stderr
    mended.touch()
    done = await asyncio.to_thread(rollstream, *command)
    assert done.returncode == 0, done.stderr
    assert [len(line["trained"]) for line in metrics(out)] == [16]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lr = 1", "'lr' is not a flag"),
        ("steps = 1.5", "valid integer"),
        ("groups = [1, 2]", "takes one value"),
        ("redis = 'redis://:secret@127.0.0.1'", "ROLLSTREAM_REDIS"),
        ("max_tokens = 1\nmax-tokens = 2", "twice"),
        ("steps = 1\nloss = 'cispo'\nclip_low = 0.1", "--clip-low would have no effect"),
        ("steps = ", "line 1"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(text, words, tmp_path):
    (tmp_path / "run.toml").write_text(text + "\n")
    done = rollstream("train", "--config=run.toml", "--model=m", "--out=out", cwd=tmp_path)
    assert (done.returncode, words in done.stderr, "secret" in done.stderr) == (2, True, False), done.stderr
