"""Reward functions that fail, hang, crash or leak."""

import psutil
import pytest

from pipeline import Pipeline
from pipeline.client.jobs import make_job
from pipeline.protocol.errors import RewardFailed
from pipeline.runtime.tasks import all_of, first_of
from pipeline.serving.role import JobContext
from pipeline.stats.tally import floored_rewards
from tests.support.serving import rewarder, serving

MODULE = "tests.support.rewards"
fails = pytest.mark.expect_log("the reward .* failed on job")


async def rewards_of(role, *jobs):
    """Handle the jobs at once, and return the rewards of each."""
    groups = await first_of(all_of(*(role.handle(one, JobContext()) for one in jobs)), role.run())
    return [[sample.reward for sample in group.samples] for group in groups]


@pytest.mark.parametrize("failures", [1, 2, 3])
async def test_a_ranking_that_raises_for_a_while_still_ranks_the_whole_group(failures, tmp_path):
    meta = {"calls": str(tmp_path / "calls"), "failures": failures}
    job = make_job("q", completions=["a", "bb", "ccc"], meta=meta)
    assert await rewards_of(rewarder(f"{MODULE}:ranks", processes=1), job) == [[0, 1, 2]]


@fails
async def test_a_ranking_leaves_out_a_bad_sample_and_never_grades_one_alone(tmp_path):
    meta = {"calls": str(tmp_path / "calls"), "failures": 0}
    role = rewarder(f"{MODULE}:ranks", processes=1)
    pair = make_job("q", completions=["raise", "a"], meta=meta)

    async def check():
        group = await role.handle(
            make_job("q", completions=["a", "raise", "bb", "ccc"], meta=meta), JobContext()
        )
        assert [sample.reward for sample in group.samples] == [0, None, 1, 2]
        with pytest.raises(RewardFailed):
            await role.handle(pair, JobContext())

    await first_of(check(), role.run())
    assert [sample.reward for sample in pair.samples] == [None, None]


@fails
@pytest.mark.slow
async def test_a_plain_bug_fails_the_job_at_once_with_its_line(url, run, tmp_path):
    meta = {"calls": str(tmp_path / "calls"), "failures": 1000}
    role = rewarder(f"{MODULE}:ranks", processes=1)
    async with Pipeline(url, run) as pipe, serving(url, run, role, lease=0.8):
        with pytest.raises(RewardFailed, match=r"ValueError: cannot rank \(rewards.py, line \d+\)"):
            await pipe.generate("q", completions=["a"] * 4, meta=meta, stages=["reward"], timeout=30)


@fails
@pytest.mark.slow
@pytest.mark.parametrize(
    ("texts", "rewards", "counted_as"),
    [
        (["a", "", "", "hang"], [1, 0, 0, None], [1, 0, 0, 0]),
        (["hang", "a", "hang", "bb", "hang"], [None, 1, None, 2, None], [1, 1, 1, 2, 1]),
    ],
)
async def test_a_sample_that_hangs_its_grader_does_no_better_than_the_worst(texts, rewards, counted_as):
    job = make_job("q", completions=texts)
    assert await rewards_of(rewarder(f"{MODULE}:moody", timeout=0.5, processes=2), job) == [rewards]
    assert floored_rewards(job.samples) == counted_as


async def test_a_reward_sees_none_of_our_variables(monkeypatch):
    monkeypatch.setenv("ROLLSTREAM_REDIS", "redis://:secret@127.0.0.1")
    monkeypatch.setenv("JUDGE_KEY", "theirs")
    job = make_job("q", completions=["ROLLSTREAM_REDIS", "JUDGE_KEY"])
    assert await rewards_of(rewarder(f"{MODULE}:is_variable", processes=1), job) == [[0, 1]]


@pytest.mark.parametrize("name", ["math.py", "pipeline.py", "reward_v1.2.py", "fractions.py", "my reward.py"])
async def test_a_file_loads_whatever_its_name(name, tmp_path):
    (tmp_path / "sibling.py").write_text("WORTH = 4")
    (tmp_path / name).write_text(
        "import fractions, math, pipeline, sibling\n"
        "assert pipeline.Unavailable\n"
        "def f(completions): return [fractions.Fraction(sibling.WORTH) / math.sqrt(4)]"
    )
    assert await rewards_of(rewarder(f"{tmp_path / name}:f"), make_job("q", completions=["a"])) == [[2]]


async def test_512_async_calls_run_at_once_in_one_process():
    role = rewarder(f"{MODULE}:waits_for_all", processes=1)
    jobs = [make_job("q", completions=["a" * n, "b"], meta={"groups": 512}) for n in range(1, 513)]
    assert role.free_slots(0) == 512
    assert await rewards_of(role, *jobs) == [[n, 1] for n in range(1, 513)]


@fails
@pytest.mark.slow
@pytest.mark.parametrize(("fault", "max_calls"), [("die", 2), ("block", 2), ("hang", 1)])
async def test_a_bad_async_call_costs_the_others_in_its_process_no_try(fault, max_calls, tmp_path):
    role = rewarder(f"{MODULE}:slow_judge", timeout=1, processes=1)
    texts = ["ok"] * 20 + [fault] + ["ok"] * 20
    files = [tmp_path / str(index) for index in range(len(texts))]
    jobs = [
        make_job("q", completions=[text], meta={"calls": str(file)})
        for text, file in zip(texts, files, strict=True)
    ]
    assert await rewards_of(role, *jobs) == [[2]] * 20 + [[None]] + [[2]] * 20
    assert files.pop(20).read_text() == ".."
    calls = sorted(len(file.read_text()) for file in files)
    assert calls[-3] <= max_calls <= calls[-1] <= max_calls + 2  # each failure is followed by a control


@pytest.mark.slow
async def test_time_that_other_calls_block_does_not_count_against_a_timeout(tmp_path):
    role = rewarder(f"{MODULE}:slow_judge", timeout=1, processes=1)
    jobs = [make_job("q", completions=["slow"], meta={"calls": str(tmp_path / "calls")}) for _ in range(8)]
    assert await rewards_of(role, *jobs) == [[4]] * 8
    assert (tmp_path / "calls").read_text() == "." * 8


@pytest.mark.slow
async def test_a_process_that_leaks_is_replaced():
    jobs = [make_job("q", completions=["a"]) for _ in range(5)]
    pids = [int(pid) for [pid] in await rewards_of(rewarder(f"{MODULE}:leaks", processes=1), *jobs)]
    assert pids[0] == pids[3] != pids[4]
    assert not any(map(psutil.pid_exists, pids))
