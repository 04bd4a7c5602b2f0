"""Samples of what users have stored. They are never made anew: every release must read them as they are."""

import asyncio
import hashlib
import json
import shutil
from functools import partial
from pathlib import Path

import httpx
import msgpack
import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from pipeline import Pipeline, Sample
from pipeline.cli import main
from pipeline.config import WorkerConfig
from pipeline.rows import plain_row
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import Announcement, VersionRegistry
from pipeline.viewer.app import create
from pipeline.viewer.sources.live import LiveSource
from pipeline.viewer.sources.output import OutputSource
from pipeline.viewer.sources.training import TrainingSource
from tests.support.processes import Server, rollstream, until
from tests.support.serving import Scripted, serving, stub_tokens, stubs
from workers.engine.stub import StubEngine
from workers.roles.episode import Episodes
from workers.roles.generate import Generate
from workers.roles.reference import Reference
from workers.weights import store

FIXTURES = Path(__file__).parent / "fixtures"
SECOND = FIXTURES / "860be24"  # what the second release wrote


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "fixtures", symlinks=True)


@pytest.fixture
def second_redis(program, tmp_path):
    """A Redis whose workers, trainer and gateway were killed at version 0. The ids say where each job was.

    The expiry of its ledgers, its committed ids and its history is removed.
    """
    shutil.copy(SECOND / "redis.rdb", tmp_path / "dump.rdb")
    with Server(program, tmp_path, "--appendonly", "no") as server:
        yield server


def rows_of(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_text().splitlines()]


async def viewed(source):
    """Return the viewer's overview of a source, and the page of each group."""
    transport = httpx.ASGITransport(create(source))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost:8800/api") as http:

        async def get(route, **params):
            return (await http.get(route, params=params)).raise_for_status().json()

        while not (page := await get("groups"))["complete"]:
            pass
        assert page["notices"] == []
        groups = {row["id"]: await get("group", key=row["key"], id=row["id"]) for row in page["rows"]}
        return await get("overview"), groups


def reported(*paths):
    done = CliRunner().invoke(main.app, ["report", *map(str, paths), "--json"], catch_exceptions=False)
    return [json.loads(line) for line in done.stdout.splitlines()]


async def test_a_run_in_redis_goes_on_and_a_consumer_state_is_honoured(url, run):
    """It has a job in the backlog, one between two stages, and two results, of which one was trained on."""
    async with Connection(url, run) as connection:
        for command, key, *arguments in json.loads((FIXTURES / "run-1.json").read_text()):
            await connection.redis.execute_command(
                command, connection.prefix + key, *(one.encode("latin-1") for one in arguments)
            )
    state = json.loads((FIXTURES / "consumer-state-1.json").read_text())
    async with Pipeline(url, run) as pipe, serving(url, run, *stubs()):
        groups = [
            group async for batch in pipe.results(state=state, until_empty=True) for group in batch.groups
        ]
    assert sorted(group.id for group in groups) == ["between", "queued", "ready"]
    for group in groups:
        assert (group.meta, group.seed, len(group.samples[1].ref_logprobs)) == ({"answer": 10**20}, 1, 3)


async def test_a_redis_with_appended_progress_and_a_rejected_job_is_drained(program, tmp_path):
    """A worker on version 0 was killed after it had saved "saved" twice, and had failed "rejected"."""
    shutil.copy(FIXTURES / "redis-2.rdb", tmp_path / "dump.rdb")
    engine = StubEngine()
    engine.version = 1
    with Server(program, tmp_path, "--appendonly", "no") as server:
        async with (
            Pipeline(server.url, "released") as pipe,
            serving(server.url, "released", Generate(engine), lease=1),
        ):
            batch = await anext(pipe.results(3, until_empty=True))
            await batch.commit()
        assert server.client.keys("*:saved:*") + server.client.keys("*:moved:*") == []
    versions = {group.id: [span.version for span in group.samples[1].versions] for group in batch.groups}
    assert versions == {"unread": [0], "saved": [0, 1], "rejected": [1]}
    for group in batch.groups:
        assert [sample.token_ids for sample in group.samples] == stub_tokens(group)


async def test_a_redis_with_images_is_drained(program, tmp_path):
    """The ids say where each job was. A worker added a second image to "unread" and to "saved"."""

    class Resuming(Scripted):
        async def handle(self, job, context):
            added = [hash for hash in context.image_files if hash not in job.image_files]
            job.samples = [Sample(token_ids=[1], image_hashes=added)]
            return job

    shutil.copy(FIXTURES / "redis-3.rdb", tmp_path / "dump.rdb")
    with Server(program, tmp_path, "--appendonly", "no") as server:
        url, run = server.url, "released"
        retry = ["dead", "retry", "--redis", url, "--run", run]
        assert (await asyncio.to_thread(CliRunner().invoke, main.app, retry)).exit_code == 0
        async with Pipeline(url, run) as pipe, serving(url, run, Resuming(), history_mib=0):
            batch = await anext(pipe.results(4))
            await batch.commit()
        assert server.client.keys("*image*") == []
    counts = {group.id: len(group.images) for group in batch.groups}
    assert counts == {"unread": 2, "saved": 2, "queued": 1, "dead~retry": 1}


@pytest.mark.expect_log("'committed' is already known")
async def test_a_redis_that_the_first_release_left_is_drained(program, tmp_path):
    """Its worker and its paced trainer were killed at version 1. The ids say where each job was.

    The file is as Redis wrote it, but for the one-hour expiry of the committed ids, which is removed.
    """
    shutil.copy(FIXTURES / "redis-1.rdb", tmp_path / "dump.rdb")
    with Server(program, tmp_path, "--appendonly", "no") as server:
        url, run, groups = server.url, "released", {}
        async with Connection(url, run) as connection:
            await VersionRegistry(connection).announce(Announcement(version=2, base=2, url="", digest=""))
        roles = (lambda connection: Generate(StubEngine(), connection)), Reference(StubEngine())
        async with Pipeline(url, run) as pipe, serving(url, run, *roles):
            await pipe.submit("hi", id="committed")  # the run remembers this id, so it does not run again
            async for batch in pipe.results(max_staleness=1, until_empty=True):
                assert not batch.failures + batch.dropped
                for group in batch.groups:
                    assert groups.setdefault(group.id, group) is group
                await batch.commit()
        assert server.client.keys("*:ledger:*") + server.client.keys("*:saved:*") == []
    assert {id: [span.version for span in group.samples[0].versions] for id, group in groups.items()} == {
        "uncommitted-1": [1],
        "uncommitted-2": [1],
        "waiting": [1],
        "between": [1],
        "saved-killed": [1, 2],
        "saved-too": [1, 2],
        "queued-1": [2],
        "queued-2": [2],
    }
    for id, group in groups.items():
        assert (group.meta, [sample.token_ids for sample in group.samples]) == (
            {"name": id},
            stub_tokens(group),
        )
        assert all(sample.ref_logprobs == sample.logprobs for sample in group.samples)


@pytest.mark.expect_log("is already known")
async def test_a_redis_with_episodes_and_their_saved_turns_is_drained(second_redis):
    """Of "begun", one episode had ended and the other had two of its three turns."""
    url, run, engine = second_redis.url, "released", StubEngine()
    engine.version = 1
    episodes = partial(Episodes, config=WorkerConfig(agent=f"{SECOND}/agent.py:solve"))
    roles = Generate(engine), episodes, Reference(StubEngine()), Reference(StubEngine(), "big")
    state = json.loads((SECOND / "consumer-state.json").read_text())
    async with Pipeline(url, run, lease=1) as pipe, serving(url, run, *roles, lease=1):
        results, groups = pipe.results(state=state, until_empty=True), {}
        await pipe.submit("Hi", id="committed")
        async for batch in results:
            assert not batch.failures + batch.dropped
            groups |= {group.id: group for group in batch.groups}
            await batch.commit()
    assert second_redis.client.keys("*:ledger:results") + second_redis.client.keys("*:saved:*") == []
    for id, group in groups.items():
        assert (group.meta, group.seed) == ({"name": id}, 7)
        assert all(len(sample.ref_logprobs) == len(sample.token_ids) for sample in group.samples)

    chat = groups.pop("chat")
    assert bytes(chat.prompt_ids).endswith(b'"add"}}]\nbrief: true\nuser: Hi\nIt is')
    assert len(chat.samples[0].scores["big"].top_token_ids[0]) == 2

    def turns(sample):
        """Each turn's policy version, and the result of the tool that it followed."""
        tools = [message["content"] for message in sample.messages[2::2]]
        return [span.version for span in sample.versions], tools

    old, new = ([0, 0, 0], ["then", "then"]), ([1, 1, 1], ["now", "now"])
    assert {id: list(map(turns, group.samples)) for id, group in groups.items()} == {
        "finished": [old, old],
        "begun": [old, ([0, 0, 1], ["then", "then"])],
        "queued": [new, new],
    }
    assert all([sample.reward for sample in group.samples] == [0, 1] for group in groups.values())


async def test_queued_jobs_of_a_turn_and_of_the_gateway_are_answered(second_redis):
    async with Connection(second_redis.url, "released") as connection:

        async def replies():
            keys = await connection.redis.keys("*:reply:" + "?" * 32)
            found = [fields for key in keys for _, fields in await connection.redis.xrange(key)]
            return found if len(found) == 3 else None

        async with serving(second_redis.url, "released", Generate(StubEngine()), lease=1):
            outcomes = await until(replies)
    assert [outcome[b"code"] for outcome in outcomes] == [b""] * 3
    jobs = {job["id"]: job for job in (msgpack.unpackb(outcome[b"body"]) for outcome in outcomes)}
    assert jobs["turn"]["turn"]["missed"]  # a new worker lacks the prefix that it left out
    assert (len(jobs["scored"]["samples"]), "prompt_scores" in jobs["scored"]) == (2, True)
    assert ("samples" in jobs["encoded"], "prompt_ids" in jobs["encoded"]) == (False, True)


async def test_the_history_in_redis_is_viewed(second_redis):
    async with Connection(second_redis.url, "released") as connection:
        overview, groups = await viewed(LiveSource(connection))
    assert groups.keys() == {"committed", "trained", "finished"}
    assert [point["values"].get("reward") for point in overview["series"]["trainer"]][-1] == 0.5


@pytest.mark.parametrize("name", ["episodes.jsonl", "episodes.parquet"])
async def test_an_output_with_episodes_and_errors_is_viewed_and_reported(name):
    _, groups = await viewed(OutputSource(SECOND / name))
    assert [sample["reward"] for sample in groups["0"]["samples"]] == [0, 1]
    assert "no luck" in json.dumps(groups["1"]) and "the prompt is empty" in json.dumps(groups["2"])
    [report] = reported(SECOND / name)
    assert (report["rows"], report["failed_by_code"]) == (3, {"invalid_request": 1, "agent_error": 1})
    assert (report["samples"], report["rewards"], report["versions"]) == (4, {"index": 0.5}, {"0": 12})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["episodes.jsonl", "episodes.parquet"])
def test_the_failed_episodes_of_an_output_are_retried(name, copied):
    folder = copied / SECOND.name
    flags = "--engine=stub", "--reference=stub", "--agent=agent.py:solve", "--max-tokens=2", "--seed=1"
    done = rollstream(
        "run", "episodes-input.jsonl", "-o", name, "-n", 2, *flags, "--retry-failed", cwd=folder
    )
    assert "3 rows (1 failed" in done.stderr, done.stderr
    before, after = ({row["id"]: row for row in rows_of(one / name)} for one in (SECOND, folder))
    assert plain_row(after["0"]) == plain_row(before["0"])  # a table gains null columns for newer fields
    assert [sample["reward"] for sample in after["1"]["samples"]] == [0, 1]


def test_an_output_file_is_continued(copied):
    before = (copied / "output-1.jsonl").read_bytes()
    command = "run", "prompts.jsonl", "-o", "output-1.jsonl", "--engine=stub", "--max-tokens=2"
    assert "another seed" in rollstream(*command, "--seed=1", cwd=copied).stderr
    assert "2 rows (0 failed, 1 from before)" in rollstream(*command, cwd=copied).stderr
    assert (copied / "output-1.jsonl").read_bytes().startswith(before)


def test_a_weight_store_with_a_delta_is_read():
    [folder] = (FIXTURES / "weights-1").glob("v00000002-*")
    digest = hashlib.sha256((folder / "manifest.json").read_bytes()).hexdigest()
    version = store.read(Announcement(version=2, base=1, url=str(folder), digest=digest), store.Version())
    assert (version.depth, version.tensors["w"].tolist()) == (1, [*range(5), -1, *range(6, 32)])
    assert version.tensors["w"].dtype == torch.bfloat16


@pytest.mark.slow
def test_a_training_checkpoint_resumes(copied):
    (copied / "train-1" / "checkpoint").symlink_to("step-1")
    shutil.copytree(copied / "train-1" / "step-1", copied / "model")
    flags = "--model=model", "--reward=exact_match", "--beta=0", "--groups=1", "-n", 2, "--max-tokens=2"
    done = rollstream("train", "prompts.jsonl", *flags, "--steps=2", "--out=train-1", cwd=copied)
    assert done.returncode == 0, done.stderr
    lines = map(json.loads, (copied / "train-1" / "metrics.jsonl").read_text().splitlines())
    assert [line["trained"] for line in lines] == [[0], [1]]


async def test_a_training_folder_is_viewed_and_reported():
    folder = SECOND / "train"
    overview, groups = await viewed(TrainingSource(folder))
    assert [len(group["samples"]) for group in groups.values()] == [2, 2, 2]  # one trained, two held out
    assert [len(overview["series"][name]) for name in ("training", "held-out")] == [1, 2]
    [trained] = reported(folder / "rollouts/step-1.jsonl")
    before, after = reported(folder / "eval/step-0.jsonl", folder / "eval/step-1.jsonl")
    assert [one["versions"] for one in (trained, before, after)] == [{"1": 4}, {"1": 8}, {"2": 8}]
    assert after["difference"]["shared_ids"] == 2


@pytest.mark.slow
def test_a_training_folder_with_rollouts_and_evaluations_resumes(copied):
    folder = copied / SECOND.name / "train"
    shutil.copytree(folder / "step-1", copied / "model")
    flags = "--model=model", "--reward=exact_match", "--beta=0", "--groups=1", "-n", 2, "--max-tokens=2"
    done = rollstream(
        "train", "prompts.jsonl", *flags, "--eval=prompts.jsonl", "--steps=2", "--out", folder, cwd=copied
    )
    assert done.returncode == 0, done.stderr
    for name in ("metrics.jsonl", "eval_metrics.jsonl", "rollouts/step-1.jsonl", "eval/step-1.jsonl"):
        before = rows_of(SECOND / "train" / name)
        assert rows_of(folder / name)[: len(before)] == before
    assert [line["trained"] for line in rows_of(folder / "metrics.jsonl")] == [[0], [1]]
    assert [line["step"] for line in rows_of(folder / "eval_metrics.jsonl")] == [0, 1, 2]
    assert len(rows_of(folder / "rollouts/step-2.jsonl")) == 1
    [optimizer] = folder.glob("checkpoint/optimizer/*.safetensors")
    # The new step has equal rewards and so no update. A state that was not loaded would count none.
    assert rows_of(folder / "metrics.jsonl")[1]["grad_norm"] == 0
    assert load_file(optimizer)["model.norm.weight.step"] == 1
