"""The built-in rewards, and the reward stage."""

import asyncio
import json

import pytest

from pipeline import InvalidRequest
from pipeline.client.jobs import make_job
from pipeline.runtime.tasks import first_of
from pipeline.serving.role import JobContext
from tests.support.processes import rollstream
from tests.support.serving import rewarder
from workers.rewards.builtin import exact_match, last_number


async def rewarded(role, job):
    """Handle one job, stop the role's processes, and return the samples."""
    return (await first_of(role.handle(job, JobContext()), role.run())).samples


@pytest.mark.parametrize(
    ("text", "answer", "reward"),
    [
        ("She makes 9 * 2 = $18.", "9 * 2 = <<9*2=18>>18\n#### 18", 1),
        ("18 eggs, so 19", "#### 18", 0),
        ("It is 1,234.50 in all", "#### 1234.5", 1),
        ("70000", "#### 70,000", 1),
        ("pages 3-5", 5, 1),
        ("so x = -5", "5", 0),
        ("a loss of -$5", "-5", 1),
        ("1,2,3", "3", 1),
        ("about .5", "0.5", 1),
        ("no idea", "0", 0),
    ],
)
def test_last_number(text, answer, reward):
    assert last_number([text], answer=[answer]) == [reward]


def test_exact_match():
    chat = [{"role": "assistant", "content": " Paris\n"}]
    assert exact_match([chat, "paris"], answer=["Paris"] * 2) == [1, 0]


async def test_math_verify():
    job = make_job("q", completions=[r"so \boxed{0.5}", r"\boxed{2}"], meta={"answer": r"\frac{1}{2}"})
    assert [sample.reward for sample in await rewarded(rewarder("math-verify"), job)] == [1, 0]


@pytest.mark.slow
@pytest.mark.expect_log("the reward .* failed on job")
@pytest.mark.parametrize(("function", "bad"), [("moody", ["die"]), ("moody_async", ["block", "cancel"])])
async def test_a_failure_costs_only_that_samples_reward(function, bad):
    role = rewarder(f"tests.support.rewards:{function}", timeout=1)
    bad = ["raise", "hang", "nan", *bad]
    samples = await rewarded(role, make_job("q", completions=["ok", "none", *bad, "fine"]))
    assert [sample.reward for sample in samples] == [2, None, *[None] * len(bad), 4]
    assert [sample.text for sample in samples if sample.reward_error] == bad
    assert role.report().reward_errors == len(bad)


async def test_functions_get_trls_columns_and_ids_are_decoded(tiny):
    job = make_job([{"role": "user", "content": "abc"}], completion_ids=[[70, 71]], meta={"weight": 2})
    [sample] = await rewarded(rewarder("tests/support/rewards.py:trl_style", model=tiny()), job)
    assert sample.reward == 2 * (3 + 2 + 2)


@pytest.mark.parametrize("name", ["unknown", "no.such.module:f", "tests.support.rewards:missing"])
def test_an_unknown_reward_is_refused(name):
    with pytest.raises(InvalidRequest, match=name):
        rewarder(name)


@pytest.mark.slow
async def test_run_rewards_and_counts_failures(tmp_path):
    rows = [
        {"prompt": "q", "completions": ["7", "8"], "answer": "#### 7"},
        {"prompt": "q", "completions": ["7"]},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = await asyncio.to_thread(
        rollstream, "run", "in.jsonl", "-o", "o.jsonl", "--reward=last_number", cwd=tmp_path
    )
    assert "mean reward 0.500; the reward failed on 1 samples" in done.stderr
