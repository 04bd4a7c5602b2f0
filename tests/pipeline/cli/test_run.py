"""`rollstream run` and `status`, as a user calls them."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from pipeline import InvalidRequest
from pipeline.cli.main import app
from pipeline.outputs.jsonl import settings_path
from pipeline.outputs.reading import read_outcomes
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.child import free_port
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import Announcement, VersionRegistry
from tests.support.models import oracle
from tests.support.processes import ROLLSTREAM, rollstream, until
from tests.support.serving import Scripted, serving
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate


def write(path, rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def read(path):
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert len({row["id"] for row in rows}) == len(rows)
    return {row["id"]: row for row in rows}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def prompts(tmp_path):
    return write(tmp_path / "in.jsonl", [{"prompt": f"p{i}"} for i in range(10)])


@pytest.mark.slow
def test_the_main_job(tiny, tmp_path, out):
    rows = [
        {"prompt": "one", "answer": "007"},
        {"id": "chat", "messages": [{"role": "user", "content": "two"}], "sampling": {"n": 1}},
        {"prompt_ids": [5, 6], "completion_ids": [[7, 8]], "rewards": [0.5]},
        {"prompt": ""},
        "{broken",
        {"prompt_ids": [5] * 600},
    ]
    flags = "--model", tiny(), "--reference", tiny("qwen3"), "-n", 2, "--max-tokens", 5, "--temperature", 0.7
    done = rollstream("run", write(tmp_path / "in.jsonl", rows), "-o", out, *flags)
    assert (done.returncode, "6 rows (3 failed)" in done.stderr, "tokens/s" in done.stderr) == (1, True, True)
    found = read(out)
    assert [found[id]["error"]["code"] for id in "345"] == ["invalid_request"] * 2 + ["prompt_too_long"]
    assert (found["0"]["meta"], len(found["chat"]["samples"])) == ({"answer": "007"}, 1)
    assert found["2"]["samples"][0]["reward"] == 0.5
    for row in (found["0"], found["chat"], found["2"]):
        for sample in row["samples"]:
            pair = row["prompt_ids"], sample["token_ids"]
            assert sample["ref_logprobs"] == pytest.approx(oracle(tiny("qwen3"), *pair, 0.7), abs=1e-3)
            assert row["id"] == "2" or sample["logprobs"] == pytest.approx(
                oracle(tiny(), *pair, 0.7), abs=1e-3
            )


@pytest.mark.slow
def test_without_a_server_it_starts_fakeredis_and_says_so(prompts, out, tmp_path):
    (tmp_path / "bin").mkdir()
    env = {**os.environ, "PATH": str(tmp_path / "bin"), "ROLLSTREAM_MAX_TOKENS": "3"}
    done = rollstream("run", prompts, "-o", out, "--engine=stub", env=env)
    assert (done.returncode, done.stderr.count("fakeredis")) == (0, 1)
    assert [len(row["samples"][0]["token_ids"]) for row in read(out).values()] == [3] * 10


@pytest.mark.slow
def test_it_continues_after_a_torn_row_and_refuses_another_job(prompts, out):
    command = "run", prompts, "-o", out, "--engine=stub", "--max-tokens=3"
    rollstream(*command)
    lines = out.read_bytes().splitlines(keepends=True)
    out.write_bytes(b"".join(lines[:4]) + lines[4][:30])
    assert "another max_tokens" in rollstream(*command[:-1], "--max-tokens=4").stderr
    assert "4 from before" in rollstream(*command).stderr
    assert (len(read(out)), out.read_bytes().startswith(b"".join(lines[:4]))) == (10, True)
    write(prompts, [{"prompt": "other"}])
    refused = rollstream(*command)
    assert (refused.returncode, "another input" in refused.stderr, len(read(out))) == (2, True, 10)


@pytest.mark.slow
def test_engine_args_are_recorded_with_the_output(prompts, out):
    def recorded(*flags):
        # It stops at the Redis that is not there, after it has opened the output.
        nowhere = f"unix://{out.parent}/socket"
        rollstream("run", prompts, "-o", out, "--engine=vllm", "--model=m", "--redis", nowhere, *flags)
        return json.loads(settings_path(out).read_text())["settings"]

    plain = recorded()
    assert plain["engine_args"] == ""  # so that adding some is a change
    assert recorded("--engine-args=-x", "--lease=3") == {**plain, "engine_args": "-x"}


def test_it_never_overwrites_a_file_of_another_kind(prompts):
    before = prompts.read_bytes()
    assert rollstream("run", prompts, "-o", prompts, "--engine=stub").returncode == 2
    assert prompts.read_bytes() == before


@pytest.mark.slow
async def test_children_die_with_a_killed_run_and_it_resumes(processes, prompts, out, tmp_path):
    command = "run", prompts, "-o", out, "--engine=stub", "--max-tokens=4"
    (scratch := tmp_path / "t").mkdir()
    slow = {"ROLLSTREAM_STEP_SECONDS": "0.1", "ROLLSTREAM_MAX_SEQUENCES": "1", "TMPDIR": str(scratch)}
    parent = processes.start(ROLLSTREAM, *command, env=slow)
    await until(lambda: out.exists() and out.read_bytes())
    descendants = psutil.Process(parent.pid).children(recursive=True)
    parent.kill()

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(descendants) > 3
    await until(lambda: all(map(gone, descendants)) and not list(Path(scratch).iterdir()))
    assert len(read(out)) < 10
    assert (rollstream(*command).returncode, len(read(out))) == (0, 10)


@pytest.mark.slow
def test_it_uses_running_workers_and_status_shows_them(any_url, run, processes, prompts, out):
    processes.worker(any_url, run, "generate", "--engine=stub")
    where = "--redis", any_url, "--run", run
    assert (
        rollstream("run", prompts, "-o", out, "--stages=generate", "--max-tokens=2", *where).returncode == 0
    )
    state = json.loads(rollstream("status", "--json", *where).stdout)
    assert (state["stages"]["generate"]["finished"], state["workers"][0]["model"]) == (10, "stub")
    assert "stub" in rollstream("status", *where).stdout


@pytest.mark.slow
def test_mistakes_get_one_line(prompts, out, tmp_path):
    nowhere = f"redis://:secret@127.0.0.1:{free_port()}"
    for flags, status, words in [
        (["--model", tmp_path], 2, "cannot load the model"),
        (["--engine=stub", "--redis", nowhere], 1, "cannot reach Redis"),
        (["--engine=stub", "--temperature=nan"], 2, "temperature"),
        (["--stages=generate"], 2, "--model"),
    ]:
        done = rollstream("run", prompts, "-o", out, *flags)
        [line] = [line for line in done.stderr.splitlines() if "fakeredis" not in line]
        assert (done.returncode, words in line, "secret" in line) == (status, True, False)


class FailsOnce(Scripted):
    async def handle(self, job, context):
        if job.id in ("3", "7") and job.id not in self.begun:
            self.begun.append(job.id)
            raise InvalidRequest("not this time")
        return await super().handle(job, context)


@pytest.mark.slow
async def test_retry_failed_runs_the_error_rows_again(any_url, run, prompts, out):
    command = "run", prompts, "-o", out, "--stages=generate", "--redis", any_url, "--run", run
    role = FailsOnce()
    async with serving(any_url, run, role):
        first = await asyncio.to_thread(rollstream, *command)
        assert (first.returncode, "--retry-failed" in first.stderr) == (1, True)
        retry = await asyncio.to_thread(rollstream, *command, "--retry-failed")
    assert (retry.returncode, "10 rows (0 failed, 8 from before)" in retry.stderr) == (0, True)
    assert sorted(role.begun[10:]) == ["3", "7"]
    assert ["samples" in row for row in read(out).values()] == [True] * 10


async def publish(url, run):
    async with Connection(url, run) as connection:
        await VersionRegistry(connection).announce(Announcement(version=10, base=10, url="/v10", digest=""))


async def invoke(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, app, list(map(str, arguments)), catch_exceptions=False)


async def test_a_model_is_refused_on_a_run_with_published_weights(fake_url, run, prompts, out):
    await publish(fake_url, run)
    with pytest.raises(InvalidRequest, match="version 10, which would replace the weights of --model m"):
        await invoke("run", prompts, "-o", out, "--model=m", "--redis", fake_url, "--run", run)


@pytest.mark.slow
async def test_weights_that_are_published_meanwhile_reach_no_row(any_url, run, processes, prompts, out):
    flags = "--engine=stub", "--model=m", "--max-tokens=4", "--step-seconds=0.2", "--max-sequences=1"
    process = processes.start(ROLLSTREAM, "run", prompts, "-o", out, *flags, "--redis", any_url, "--run", run)
    await until(lambda: out.exists() and out.read_bytes())
    await publish(any_url, run)
    assert await process.wait() == 2
    assert {span["version"] for row in read(out).values() for span in row["samples"][0]["versions"]} == {0}


async def test_it_does_not_resume_on_workers_of_another_model(fake_url, run, prompts, out):
    class Other(StubEngine):
        def report(self):
            return super().report() | WorkerInfo(fingerprint="other")

    command = "run", prompts, "-o", out, "--stages=generate", "--max-tokens=1", "--redis", fake_url
    async with serving(fake_url, run, Generate(StubEngine())):
        await invoke(*command, "--run", run)
    out.write_bytes(out.read_bytes().splitlines(keepends=True)[0])
    async with serving(fake_url, f"{run}-2", Generate(Other())):
        with pytest.raises(InvalidRequest, match="another model or reward in the generate stage"):
            await invoke(*command, "--run", f"{run}-2")
    assert len(read(out)) == 1


@pytest.mark.slow
def test_a_binary_column_is_base64_in_each_format(tmp_path):
    pq.write_table(pa.table({"prompt_ids": [[1], [2]], "blob": [b"\xff"] * 2}), tmp_path / "in.parquet")
    for name in ("out.jsonl", "out.parquet"):
        rollstream("run", tmp_path / "in.parquet", "-o", tmp_path / name, "--engine=stub", "--max-tokens=1")
        assert [one.meta for one in read_outcomes(str(tmp_path / name))] == [{"blob": "_w=="}] * 2


@pytest.mark.slow
def test_rows_on_stdout_survive_later_writes_to_the_same_file(tmp_path):
    command = ROLLSTREAM, "run", "-", "-o", "-", "--engine=stub", "--max-tokens=2"
    with (tmp_path / "log").open("wb", buffering=0) as log:  # as with `> log 2>&1`
        subprocess.run(command, input=b"a prompt", stdout=log, stderr=log, check=True)
        log.write(b"the end\n")
    row, summary, end = (tmp_path / "log").read_text().splitlines()
    assert (json.loads(row)["prompt"], "0 failed" in summary, end) == ("a prompt", True, "the end")
