"""Weighted rewards, their parts, and the conventions of TRL and verl."""

import json

import numpy as np
import pytest

from pipeline import InvalidRequest, Sample
from pipeline.client.jobs import make_job, route_for
from pipeline.protocol.errors import UniformRewards
from pipeline.runtime.tasks import first_of
from pipeline.serving.role import JobContext
from pipeline.stats.summary import Summary
from tests.support.serving import rewarder
from workers.episodes.recorder import Recorder
from workers.rewards import function as verl
from workers.rewards.function import columns
from workers.rewards.grades import CallLog, read_grades

MODULE = "tests.support.rewards"


async def rewarded(rewards, job):
    role = rewarder(rewards, processes=1)
    return (await first_of(role.handle(job, JobContext()), role.run())).samples


def returning(*values, **options):
    return make_job("q", completions=list(map(json.dumps, values)), **options)


@pytest.mark.expect_log("the reward .* failed on job")
async def test_parts_are_weighted_and_never_partly_summed():
    job = returning(2, None, {"score": 3, "acc": True, "pred": "x"}, {"a": 1, "b": 0.5}, "good")
    job.samples[4].reward = 9  # from an earlier grading
    samples = await rewarded([f"main={MODULE}:judged@2", f"{MODULE}:constant@-0.5"], job)
    assert [sample.reward for sample in samples] == [3.5, -0.5, 5.5, 2.5, None]
    assert [sample.rewards for sample in samples] == [
        {"main": 2, "constant": 1},
        {"constant": 1},
        {"main": 3, "main/score": 3, "main/acc": 1, "constant": 1},
        {"main": 1.5, "main/a": 1, "main/b": 0.5, "constant": 1},
        {"constant": 1},
    ]
    assert samples[4].reward_error == "main: it returned 'good', which is not a number"


async def test_one_bare_reward_has_only_its_own_parts():
    samples = await rewarded(f"{MODULE}:judged", returning(2, None, {"a": 1, "b": 2}))
    assert [(one.reward, one.rewards) for one in samples] == [(2, None), (None, None), (3, {"a": 1, "b": 2})]


def test_numpys_numbers_are_read():
    [grade] = read_grades([{"score": np.float32(2), "acc": np.True_, "ids": np.ones(1)}], 1, CallLog())
    assert (grade.reward, grade.parts) == (2, {"score": 2, "acc": 1})
    assert [grade.reward for grade in read_grades(np.arange(2), 2, CallLog())] == [0, 1]


async def test_trls_state_and_logs():
    job = make_job("q", completions=["a", "bb"], completion_ids=[[1], [2]], versions=[8, 8])
    samples = await rewarded(f"{MODULE}:logs", job)
    assert [one.rewards for one in samples] == [
        {"score": 7, "logs": 7, "logs/samples": 2, "logs/length": n} for n in (1, 2)
    ]


@pytest.mark.expect_log("the reward .* failed on job")
@pytest.mark.parametrize(
    ("rewards", "values", "pass_at"),
    [
        (f"{MODULE}:judged_with_a_metric", [0, 0, 1, None], {"1": 1 / 4}),
        (f"main={MODULE}:judged@0.5", [{"score": 0, "steps": 9}, {"score": 1, "steps": 9}], {"1": 0.5}),
        ([f"{MODULE}:judged", f"{MODULE}:constant"], ["no number"], {}),
    ],
)
async def test_only_the_reward_decides_a_pass(rewards, values, pass_at):
    job = returning(*values)
    await rewarded(rewards, job)
    summary = Summary()
    summary.add(job)
    assert summary.report([1]).pass_at == pytest.approx(pass_at)


@pytest.mark.expect_log("the reward .* failed on job")
@pytest.mark.parametrize("function", ["compute_score", "compute_score_async", "compute_scores"])
async def test_verls_functions(function):
    row = {"data_source": "sums", "reward_model": {"ground_truth": 2}, "extra_info": {"worth": 5}}
    job = make_job([{"role": "user", "content": "q"}], completions=["ab", "raise", "abc"], meta=row)
    samples = await rewarded(f"{MODULE}:{function}", job)
    assert [sample.reward for sample in samples] == [5, None, 0]
    assert samples[0].rewards == {"score": 5, "acc": 1}
    assert samples[1].reward_error.startswith("KeyError: 'raise' (rewards.py, line ")


@pytest.mark.parametrize("result", [[{"acc": 1, "length": 812}], {"acc": [1], "length": [812]}, [{}]])
def test_a_dict_in_verls_form_needs_a_score(result):
    [grade] = read_grades(result, 1, CallLog(), needs_score=True)
    assert grade.reward is None
    assert "needs the key 'score'" in grade.error


@pytest.mark.expect_log("the reward .* failed on job")
async def test_verls_metrics_are_not_summed(tmp_path):
    (tmp_path / "mine.py").write_text("import json\ndef grade(solution_str): return json.loads(solution_str)")
    job = returning({"acc": 1, "length": 812}, {"score": 1, "length": 812})
    without, scored = await rewarded(f"{tmp_path}/mine.py:grade", job)
    assert "needs the key 'score'" in without.reward_error
    assert scored.reward == 1


@pytest.mark.parametrize(("parts", "reward"), [({"score": 1, "length": 812}, 1), ({"a": 1, "b": 2}, 3)])
def test_an_agents_dict_is_read_as_a_functions(parts, reward):
    sample = Recorder(tokenizer=None).sample(parts)
    assert (sample.reward, sample.rewards) == (reward, parts)


def test_one_score_for_a_whole_group_is_refused():
    with pytest.raises(TypeError, match="a reward for each sample"):
        read_grades({"score": 1, "length": [812, 90]}, 2, CallLog())


@pytest.mark.parametrize("arguments", [{"q": "Köln"}, '{"q": "K\\u00f6ln"}'])
def test_verls_solution_has_an_episodes_thinking_and_calls(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": arguments}}
    messages = [
        {"role": "user", "content": "Which river?"},
        {"role": "assistant", "content": None, "reasoning_content": "Look it up.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "On the Rhine."}]},
        {"role": "assistant", "content": "The Rhine.", "reasoning_content": "Found."},
    ]
    row = columns(make_job(messages[:1]), [Sample(messages=messages)])
    assert verl.sample_arguments(row, 0, [])["solution_str"] == (
        "<think>\nLook it up.\n</think>\n\n"
        '<tool_call>\n{"name": "find", "arguments": {"q": "Köln"}}\n</tool_call>\n'
        "<tool_response>\nOn the Rhine.\n</tool_response>\n"
        "<think>\nFound.\n</think>\n\nThe Rhine."
    )


def test_verls_ground_truth_is_the_column_that_a_built_in_would_read():
    row = {"completions": ["7"], "answer": [""], "solution": ["Add 2 and 5."], "final_answer": ["7"]}
    assert verl.sample_arguments(row, 0, ["ground_truth"])["ground_truth"] == "7"


@pytest.mark.parametrize(("stages", "reward"), [(["episode", "reward"], 7 + 1), (["reward"], 1)])
async def test_an_agents_reward_counts_until_the_group_is_graded_again(stages, reward):
    job = make_job("q")
    job.samples = [Sample(messages=[{"role": "assistant", "content": "a"}], reward=7)]
    job.stages = stages
    assert (await rewarded(f"{MODULE}:constant", job))[0].reward == reward


async def test_skip_uniform_compares_the_part_that_it_names():
    role = rewarder(f"main={MODULE}:judged", processes=1)
    values = {"acc": 0, "tidy": 1}, {"acc": 0, "tidy": 0}

    async def check():
        for kept in (True, "main", "main/tidy"):
            assert len((await role.handle(returning(*values, skip_uniform=kept), JobContext())).samples) == 2
        with pytest.raises(UniformRewards, match="every 'main/acc' reward is 0"):
            await role.handle(returning(*values, skip_uniform="main/acc"), JobContext())
        with pytest.raises(InvalidRequest, match="no part 'acc'; it has main, main/acc, main/tidy"):
            await role.handle(returning(*values, skip_uniform="acc"), JobContext())

    await first_of(check(), role.run())
    with pytest.raises(InvalidRequest, match="part 'acc'"):
        route_for(returning(1, 1, rewards=[1, 1], skip_uniform="acc"), ["reference"])
