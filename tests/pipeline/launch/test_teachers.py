"""`--teacher`: its values, its workers and their devices, and the scores in an output file."""

import json

import pyarrow.parquet as pq
import pytest

from pipeline import InvalidRequest
from pipeline.config import WorkerConfig, parse_teachers
from pipeline.launch.placement import plan
from pipeline.launch.plan import Device, Host, Job, stage_workers
from pipeline.launch.rollout import choose_route
from tests.support.processes import rollstream
from workers.cli.build import check_config
from workers.engine.stub import logprob_of


def test_a_teacher_has_its_own_name_or_the_default():
    specs = ["big=org/model", "runs/lr=1e-5", "math-2=runs/lr=1e-4"]
    assert parse_teachers(specs) == {"big": "org/model", "teacher": "runs/lr=1e-5", "math-2": "runs/lr=1e-4"}


@pytest.mark.parametrize(
    ("specs", "problem"),
    [
        (["a", "b"], "two teachers"),
        (["big="], "NAME=MODEL"),
        (["=m"], "NAME=MODEL"),
        (["a,b=m"], "a name has"),
    ],
)
def test_a_bad_teacher_is_refused(specs, problem):
    with pytest.raises(InvalidRequest, match=problem):
        parse_teachers(specs)


def test_a_generate_worker_takes_no_name():
    with pytest.raises(InvalidRequest, match="only a reference, reward or episode"):
        check_config(WorkerConfig(role="generate", name="big"))


def test_a_stage_without_a_worker_names_its_flag():
    workers = stage_workers(WorkerConfig(), model="m", reference="r", teachers={"a": "x"})
    assert workers[-1].arguments() == ["reference", "--model=x", "--name=a", "--engine=native"]
    assert choose_route(None, workers, shared_redis=False) == ["generate", "reference", "reference:a"]
    with pytest.raises(InvalidRequest, match="--teacher b=MODEL"):
        choose_route("generate,reference:b", workers, shared_redis=False)


@pytest.mark.parametrize(
    ("devices", "model", "reference_workers", "expected"),
    [
        ("0", "m", None, {"m": "0", "r": "0", "x": "0"}),
        ("01", "m", None, {"m": "0", "r": "0", "x": "1"}),
        ("01234567", "m", None, {"m": "012345", "r": "6", "x": "7"}),
        ("01234567", "m", 2, {"m": "0123", "r": "45", "x": "67"}),
        ("01", "m", 2, {"m": "0", "r": "01", "x": "01"}),
        ("012", None, None, {"r": "01", "x": "2"}),
    ],
)
def test_each_teacher_gets_devices_of_its_own_while_they_last(devices, model, reference_workers, expected):
    stages = stage_workers(WorkerConfig(), model=model, reference="r", teachers={"a": "x"})
    placed = {}
    host = Host("a", [Device(f"cuda:{index}") for index in devices], cores=2)
    for one in plan([host], Job(stages, reference_workers=reference_workers), {}).workers:
        placed[one.worker.model] = placed.get(one.worker.model, "") + one.worker.device[-1]
    assert placed == expected


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_run_writes_each_teachers_scores(suffix, tmp_path):
    prompts, out = tmp_path / "in.txt", tmp_path / f"out.{suffix}"
    prompts.write_text("Hello\n")
    teachers = "--teacher=big=a", "--teacher=b", "--score-top-logprobs=2"
    done = rollstream("run", prompts, "-o", out, "--engine=stub", "--max-tokens=3", *teachers)
    assert done.returncode == 0, done.stderr
    [row] = pq.read_table(out).to_pylist() if suffix == "parquet" else [json.loads(out.read_text())]
    [sample] = row["samples"]
    top_ids = [[token, token + 1] for token in sample["token_ids"]]
    expected = {
        "logprobs": list(map(logprob_of, sample["token_ids"])),
        "top_token_ids": top_ids,
        "top_logprobs": [list(map(logprob_of, row)) for row in top_ids],
    }
    assert sample["scores"] == {"big": expected, "teacher": expected}
