"""`results(save_to=...)`, and the files of a training step."""

import asyncio
import json
import math
import resource
import shutil

import pytest

from pipeline import BlockingPipeline, Failure, Group, InvalidRequest, Pipeline, Sample, Sampling
from pipeline.outputs import steps
from pipeline.outputs.reading import read_outcomes
from tests.support.serving import serving, stubs_that_refuse_large_ids


def saved(folder):
    files = steps.step_files(folder / "rollouts")
    return {path.name: [outcome.row() for outcome in read_outcomes(str(path))] for path in files}


async def test_each_batch_is_an_output_and_a_restart_goes_on_behind_them(any_url, run, tmp_path):
    def second_trainer():
        with BlockingPipeline(any_url, run) as pipe:
            return next(pipe.results(groups=2, save_to=str(tmp_path / "out")))

    async with serving(any_url, run, *stubs_that_refuse_large_ids()):
        async with Pipeline(any_url, run) as pipe:
            await pipe.submit([1], completion_ids=[[10**9]], id="bad", meta={"answer": 3})
            results = pipe.results(groups=2, until_empty=True, save_to=tmp_path / "out")
            first = await anext(results)
            for number in range(4):
                await pipe.submit(f"é {number}", Sampling(n=2, max_tokens=3))
            second = await anext(results)
            await results.commit()
        third = await asyncio.to_thread(second_trainer)

    assert saved(tmp_path / "out") == {
        "step-1.jsonl": [first.failures[0].row()],
        "step-2.jsonl": [group.row() for group in second.groups],
        "step-3.jsonl": [group.row() for group in third.groups],
    }
    assert list(read_outcomes(str(tmp_path / "out/rollouts/step-1.jsonl"))) == first.failures


def test_ranks_share_a_step(tmp_path):
    ranks = [steps.BatchSaver(tmp_path) for _ in range(3)]
    for number, rank in enumerate(ranks):
        rank.save([Failure(str(number), "stale", "", {})], staleness=None)
    ids = {name: rows[0]["id"] for name, rows in saved(tmp_path).items()}
    assert ids == {"step-1.jsonl": "0", "step-1.1.jsonl": "1", "step-1.2.jsonl": "2"}


@pytest.mark.expect_log("step 1 are not saved")
def test_a_bad_folder_is_refused_at_once_and_a_later_fault_only_warns(tmp_path, caplog):
    (tmp_path / "file").touch()
    with pytest.raises(InvalidRequest, match=r"save_to: cannot write .*file"):
        steps.BatchSaver(tmp_path / "file")

    saver = steps.BatchSaver(tmp_path)
    (tmp_path / "rollouts").rmdir()
    (tmp_path / "rollouts").touch()
    saver.save([Group(id="a", prompt="a")], staleness=0)
    assert "step 1 are not saved" in caplog.text


def test_the_numbers_go_on_after_the_files_are_deleted(tmp_path):
    steps.BatchSaver(tmp_path).save([Group(id="a", prompt="a")], staleness=0)
    shutil.rmtree(tmp_path / "rollouts")
    steps.BatchSaver(tmp_path).save([Group(id="b", prompt="a")], staleness=0)
    assert list(saved(tmp_path)) == ["step-2.jsonl"]


def test_a_resume_keeps_the_steps_of_its_checkpoint_with_their_own_fields(tmp_path):
    path = tmp_path / "metrics.jsonl"
    for step in (1, 2):
        steps.RolloutWriter(tmp_path).write(step, [Group(id="a", prompt="a")])
        steps.StepMetrics(step=step, reward=None, kl=math.inf, seconds=1, later="x").append_to(path)
    steps.discard(tmp_path, after=1)
    assert json.loads(path.read_text()) == {
        "step": 1,
        "reward": None,
        "kl": math.inf,
        "seconds": 1,
        "later": "x",
    }
    assert list(saved(tmp_path)) == ["step-1.jsonl"]

    path.write_text("mine\n")
    with pytest.raises(InvalidRequest, match="line 1 is damaged"):
        steps.discard(tmp_path, after=1)
    assert path.read_text() == "mine\n"


def test_any_meta_is_saved_and_logprobs_keep_their_bits(tmp_path):
    sample = Sample(
        token_ids=[1, 2], logprobs=[-1.401298464324817e-45, -0.10000000149011612], text="é\u2028\n"
    )
    meta = {"nan": math.nan, "big": 10**30, "bytes": b"\xff", "keys": {1: (2,)}}
    steps.RolloutWriter(tmp_path).write(1, [Group(id="a", prompt="a", samples=[sample], meta=meta)])
    [group] = read_outcomes(str(tmp_path / "rollouts/step-1.jsonl"))
    assert group.samples == [sample]
    assert group.meta == {"nan": None, "big": 10**30, "bytes": "_w==", "keys": {"1": [2]}}


@pytest.mark.expect_log("are not saved")
def test_rollouts_leave_room_on_the_disk(tmp_path, monkeypatch, caplog):
    def disk_usage(_):
        used = sum(path.stat().st_size for path in (tmp_path / "rollouts").iterdir())
        return whole._replace(free=100_000 - used)

    whole = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    monkeypatch.setattr(steps, "_MEASURE_SECONDS", -1)
    writer = steps.RolloutWriter(tmp_path)
    for step in range(1, 10):
        if step == 9:
            (tmp_path / "rollouts/step-1.jsonl").unlink()
        writer.write(step, [Group(id="a", prompt="a" * 10_000)])
    assert sorted(steps.step_files(tmp_path / "rollouts").values()) == [2, 3, 4, 5, 9]
    assert "delete old steps' files" in caplog.text


@pytest.mark.expect_log("are not saved")
def test_a_step_that_does_not_fit_leaves_no_file(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 23, limits[1]))
    try:
        steps.RolloutWriter(tmp_path).write(1, [Group(id="a", prompt="a" * (1 << 20))] * 9)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved(tmp_path) == {}
