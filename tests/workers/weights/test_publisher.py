"""What a trainer hears when publishing is held up, fails, or meets another publisher or experiment."""

import asyncio
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow.fs
import pytest
import redis
import torch
from fsspec.implementations.arrow import HadoopFileSystem

from pipeline import BadWeights, InvalidRequest, Pipeline, PipelineError, VersionUnavailable
from pipeline.streams import versions
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import VersionRegistry
from tests.support.processes import until
from tests.support.serving import serving, state
from tests.support.stores import FIXTURES, announced
from tests.support.trainers import generator, submit
from workers import Publisher
from workers.weights import publisher as publisher_report
from workers.weights import store


def weights(value):
    return {"w": torch.full((64,), float(value)), "frozen": torch.zeros(4096)}


def take_away(folder):
    """Make a store unusable, and return a function that brings it back."""
    moved = folder.rename(folder.with_name("away"))
    folder.write_text("not a folder")

    def bring_back():
        folder.unlink()
        moved.rename(folder)

    return bring_back


async def problems(url, run):
    return (await state(url, run))["problems"]


@pytest.mark.expect_log("version 2 was not published")
@pytest.mark.parametrize("max_staleness", [None, 0])
async def test_a_failed_publish_is_heard_before_the_next_batch(any_url, run, tmp_path, max_staleness):
    async with serving(any_url, run, generator), Pipeline(any_url, run) as pipe:
        with Publisher(tmp_path, any_url, run) as publisher:
            publisher.publish(weights(1))
            publisher.wait()
            await submit(pipe, 2, min_version=1)
            results = pipe.results(max_staleness=max_staleness)
            await anext(results)
            publisher.publish(weights("nan"))
            await until(lambda: problems(any_url, run))
            with pytest.raises(VersionUnavailable, match=r"version 2 was not published: .*NaN"):
                await anext(results)
            with pytest.raises(BadWeights, match="NaN"):
                publisher.publish(weights(2))
            assert await problems(any_url, run) == []
            assert publisher.publish(weights(2)) == 3
            assert (await anext(results)).version == 3


@pytest.mark.expect_log("waiting for the weight store")
@pytest.mark.parametrize("seconds", [0, pytest.param(6, marks=pytest.mark.slow)])
async def test_the_trainer_waits_for_a_store_that_is_away(any_url, run, tmp_path, seconds):
    async with serving(any_url, run, generator), Pipeline(any_url, run) as pipe:
        with Publisher(tmp_path / "store", any_url, run) as publisher:
            publisher.publish(weights(1))
            publisher.wait()
            bring_back = take_away(tmp_path / "store")
            publisher.publish(weights(2))
            await submit(pipe, 1)
            batch = asyncio.ensure_future(anext(pipe.results(max_staleness=0)))
            [problem] = await until(lambda: problems(any_url, run))
            await asyncio.sleep(seconds)
            assert "for the weight store: " in problem
            assert not batch.done()
            bring_back()
            assert (await batch).groups[0].version == 2


@pytest.mark.expect_log("waiting for the weight store", "version 2 was not published")
async def test_a_store_that_stays_away_ends_the_wait(any_url, run, tmp_path):
    async with Pipeline(any_url, run, lease=1) as pipe:
        with Publisher(tmp_path / "store", any_url, run, store_timeout=0.1) as publisher:
            publisher.publish(weights(1))
            publisher.wait()
            take_away(tmp_path / "store")
            publisher.publish(weights(2))
            with pytest.raises(VersionUnavailable, match="still serve version 1"):
                await anext(pipe.results(max_staleness=0))
            with pytest.raises(PipelineError, match="not written"):
                publisher.wait()


async def test_a_write_that_hangs_is_shown(any_url, run, tmp_path, monkeypatch):
    gate, write = threading.Event(), store.WeightStore.write
    monkeypatch.setattr(store.WeightStore, "write", lambda *arguments: gate.wait(30) and write(*arguments))
    monkeypatch.setattr(publisher_report, "_SLOW_WRITE_SECONDS", 0.1)
    with Publisher(tmp_path, any_url, run) as publisher:
        publisher.publish(weights(1))
        [problem] = await until(lambda: problems(any_url, run))
        gate.set()
    assert "s for the weight store. " in problem
    assert await problems(any_url, run) == []


def publish(publisher, *values):
    for value in values:
        version = publisher.publish(weights(value))
        publisher.wait()
    return version


def silence(publisher):
    """Stop a publisher's heartbeat, as a kill or a freeze does."""
    publisher._heartbeat_task.get_loop().call_soon_threadsafe(publisher._heartbeat_task.cancel)


async def served(url, run):
    """Return the value of the weights that a new worker of the run would load."""
    async with Connection(url, run) as connection:
        return store.read(await VersionRegistry(connection).announce(), store.Version()).tensors["w"][0]


def numbers(folder):
    return sorted(int(path.name[1:9]) for path in folder.iterdir())


def lose_data(url, run):
    with redis.Redis.from_url(url, protocol=2) as client:
        client.delete(*client.keys(f"rollstream:{{{run}}}:*"))


async def test_a_second_live_publisher_is_refused_until_the_first_closes(any_url, run, tmp_path):
    with Publisher(
        tmp_path, any_url, run
    ) as second:  # like a rank that never publishes, it is in no one's way
        with Publisher(tmp_path, any_url, run) as first:
            publish(first, 1)
            with pytest.raises(InvalidRequest, match="another publisher"):
                second.publish(weights(-1))
            assert await served(any_url, run) == 1
            assert publish(first, 2) == 2
        assert publish(second, 3) == 3


@pytest.mark.expect_log("version 2 was not published: another publisher")
async def test_a_restarted_publisher_takes_over_and_a_frozen_one_announces_no_more(
    any_url, run, tmp_path, monkeypatch
):
    gate, write = threading.Event(), store.WeightStore.write

    def freeze_in_version_2(self, number, *rest):
        assert number != 2 or gate.wait(30)
        return write(self, number, *rest)

    monkeypatch.setattr(store.WeightStore, "write", freeze_in_version_2)
    with Publisher(tmp_path, any_url, run) as frozen, Publisher(tmp_path, any_url, run) as restarted:
        publish(frozen, 1)
        silence(frozen)
        frozen.publish(weights(2))
        with monkeypatch.context() as patch:
            patch.setattr(versions, "TAKEOVER_SECONDS", 0.2)
            restarted._thread.block_on(restarted._report.claim())
        gate.set()
        with pytest.raises(InvalidRequest, match="another publisher"):
            frozen.wait()
        assert await served(any_url, run) == 1
        publish(restarted, 3)
        assert await served(any_url, run) == 3
        assert await problems(any_url, run) == []


@pytest.mark.slow
async def test_a_script_that_ends_without_closing_still_publishes(any_url, run, tmp_path):
    script = (
        "import sys, torch, workers; workers.Publisher(*sys.argv[1:]).publish({'w': torch.ones(1 << 22)})"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path, any_url, run], check=True, timeout=200)
    assert await served(any_url, run) == 1


async def test_experiments_that_share_a_store_and_a_run_name_keep_their_versions(any_url, run, tmp_path):
    one, two = f"{any_url}/1", f"{any_url}/2"
    with Publisher(tmp_path, one, run, full_every=1) as first:
        publish(first, 1)
        with Publisher(tmp_path, two, run, full_every=1) as second:
            publish(second, 20, 30, 40, 50)
        assert await served(one, run) == 1
        publish(first, *range(2, 9))
    assert (await served(one, run), await served(two, run)) == (8, 50)
    assert numbers(tmp_path / run) == [4, 5, 7, 8]


@pytest.mark.parametrize("restart", ["on another host", "with an empty Redis", "both, under a name"])
async def test_a_restarted_trainer_deletes_its_predecessors_versions(
    any_url, run, tmp_path, monkeypatch, restart
):
    for step in range(3):
        if restart != "with an empty Redis":
            monkeypatch.setattr("socket.gethostname", lambda step=step: f"host-{step}")
        if step and restart != "on another host":
            lose_data(any_url, run)
        if restart == "both, under a name":
            async with Connection(any_url, run) as connection:
                await VersionRegistry(connection).name_experiment("mine")
        with Publisher(tmp_path, any_url, run, full_every=1) as publisher:
            assert publish(publisher, 0, step) == 2 * step + 2
        assert await served(any_url, run) == step
    assert numbers(tmp_path / run) == [5, 6]


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("is_ours", [True, False])
async def test_versions_without_a_mark_are_deleted_only_by_their_run(any_url, run, tmp_path, format, is_ours):
    folder = shutil.copytree(FIXTURES / f"weights-{format}", tmp_path / run)
    if is_ours:
        async with Connection(any_url, run) as connection:
            await VersionRegistry(connection).announce(announced(max(folder.iterdir())))
    for value in 3, 4:
        with Publisher(tmp_path, any_url, run, full_every=1) as publisher:
            assert publish(publisher, value) == value
    assert numbers(folder) == ([3, 4] if is_ours else [1, 2, 3, 4])


async def test_a_stores_url_keeps_its_host(any_url, run, tmp_path, monkeypatch):
    def folder_for_host(host, port, **_):
        return pyarrow.fs.SubTreeFileSystem(f"{tmp_path}/{host}-{port}", pyarrow.fs.LocalFileSystem())

    monkeypatch.setattr(pyarrow.fs, "HadoopFileSystem", folder_for_host)
    monkeypatch.setattr(HadoopFileSystem, "cachable", False)
    with Publisher("hdfs://namenode:8020/w", any_url, run, full_every=2) as publisher:
        publish(publisher, 1, 2, 3, 4)
        assert publisher._last_written.depth == 1
    assert await served(any_url, run) == 4
    assert numbers(tmp_path / "namenode-8020" / "w" / run) == [3, 4]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (Path("memory://bucket/w"), "two slashes"),
        ("memory://user:secret@host/w", "password"),
        ("memory://bucket/w?token=secret", "query"),
    ],
)
def test_a_stores_url_that_would_be_misread_or_leak_is_refused(any_url, run, url, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        Publisher(url, any_url, run)
    assert "secret" not in str(refusal.value)
