"""`Pipeline.evaluate` and `Batch.metrics`, on the stub engine."""

import asyncio

import pytest

from pipeline import (
    Batch,
    BlockingPipeline,
    Failure,
    Group,
    InvalidRequest,
    JobTimeout,
    NoWorkers,
    Pipeline,
    Sample,
    Sampling,
    VersionUnavailable,
)
from pipeline.protocol.arrays import PackedArray
from pipeline.protocol.codec import decode, encode
from pipeline.protocol.status import PublisherInfo
from pipeline.serving.role import Role
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import VersionRegistry
from tests.support.processes import until
from tests.support.serving import episodes, serving, state
from tests.support.trainers import SHORT, announce, first_paced_batch, generated, generator
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate

GENERATE = ["generate"]


class FromMeta(Role):
    """Gives the samples the rewards that their job's meta lists."""

    stage, job_type = "reward", Group

    async def handle(self, job, context):
        if "rewards" not in job.meta:
            raise InvalidRequest("no rewards")
        for sample, reward in zip(job.samples, job.meta["rewards"], strict=True):
            sample.rewards = reward if isinstance(reward, dict) else None
            sample.reward = sum(reward.values()) if sample.rewards else reward
        return job

    def free_slots(self, held):
        return 100 - held


def updated(url, run, times):
    """Return a generate role that gets a new version after each of its first jobs, and runs one at a time."""

    class Updated(Generate):
        def free_slots(self, held):
            return 0 if held else super().free_slots(held)

        async def handle(self, job, context):
            result = await super().handle(job, context)
            if (version := self.version + 1) <= times:
                await announce(url, run, version)
                await until(lambda: self.version == version)
            return result

    return lambda connection: Updated(StubEngine(), connection)


def versions(evaluation):
    return {span.version for group in evaluation.groups for one in group.sequences for span in one.versions}


def test_a_batch_has_its_means_and_shares_and_stays_packed():
    samples = [
        Sample(token_ids=[1] * 3, loss_mask=[1, 0, 1], reward=1, rewards={"a": 2}, finish_reason="stop"),
        Sample(token_ids=[1] * 4, reward=0, rewards={"a": 1}, finish_reason="length"),
        Sample(token_ids=[1], reward_error="KeyError", finish_reason="stop"),
        Sample(token_ids=[1], reward=0.5, finish_reason="stop"),
    ]
    group = decode(encode(Group(id="a", prompt_ids=[4], samples=samples)), Group)
    dropped = [Failure(id, "stale", "", {}) for id in "cd"]
    batch = Batch([group], [Failure("b", "too_large", "", {})], dropped, 0, lambda: None)
    means = {"reward": 0.5, "reward/a": 1.5, "length": 2}
    shares = {"truncated": 0.25, "errors": 0.25, "failed": 0.25, "dropped": 0.5, "regenerated": 0}
    assert batch.metrics == means | shares
    assert all(isinstance(group.samples[0].peek(name), PackedArray) for name in ("token_ids", "loss_mask"))
    assert Batch([], [], [], 0, lambda: None).metrics == {}


async def test_each_prompt_has_one_outcome_and_the_metrics_cover_all(url, run):
    prompts = [
        {"prompt": "a", "meta": {"rewards": [1, 0]}},
        "no meta",
        {"prompt": [{"role": "user", "content": "b"}], "meta": {"rewards": [0, 0]}, "id": "chat"},
        {"prompt": "", "meta": {"why": "empty"}},
    ]
    async with serving(url, run, generator, FromMeta()):
        with BlockingPipeline(url, run) as pipe:
            evaluation = await asyncio.to_thread(pipe.evaluate, prompts, SHORT)
    assert [(group.id, group.meta["rewards"]) for group in evaluation.groups] == [
        ("0", [1, 0]),
        ("chat", [0, 0]),
    ]
    assert evaluation.failures == [
        Failure("1", "invalid_request", "no rewards", {}),
        Failure("3", "invalid_request", "the prompt is empty", {"why": "empty"}),
    ]
    means = {"reward": 0.25, "length": 2, "truncated": 1, "errors": 0, "failed": 0.5, "dropped": 0}
    assert (evaluation.version, evaluation.metrics) == (0, {**means, "pass@1": 0.125, "pass@2": 0.25})


@pytest.mark.parametrize(
    ("mark", "expected"),
    [
        ({}, None),
        ({"pass_reward": "right"}, 0.5),
        ({"pass_threshold": 0.2}, 1),
    ],
)
async def test_a_reward_of_several_parts_passes_as_asked(fake_url, run, mark, expected):
    prompt = {"prompt": "a", "meta": {"rewards": [{"right": 1, "tidy": 0}, {"right": 0, "tidy": 0.25}]}}
    async with serving(fake_url, run, generator, FromMeta()), Pipeline(fake_url, run) as pipe:
        metrics = (await pipe.evaluate([prompt], SHORT, **mark)).metrics
        with pytest.raises(InvalidRequest, match="no reward is named 'typo'; found: right, tidy"):
            await pipe.evaluate([prompt], SHORT, pass_reward="typo")
    assert (metrics["reward/tidy"], metrics.get("pass@1")) == (0.125, expected)


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ("one prompt", "expected a list"),
        ([], "empty"),
        (["a", {"prompt": "b", "answer": 1}], "prompt 1: unknown key 'answer'"),
        ([{"prompt": "b", "completions": ["c"]}], "unknown key 'completions'"),
        ([{"meta": {}}], "'prompt' is missing"),
    ],
)
async def test_a_malformed_list_is_refused(fake_url, run, prompts, cause):
    async with Pipeline(fake_url, run) as pipe:
        with pytest.raises(InvalidRequest, match=cause):
            await pipe.evaluate(prompts)


@pytest.mark.parametrize("limit", [{"max_jobs": 4}, {"max_bytes": 300}])
async def test_a_list_over_the_limits_runs(any_url, run, limit):
    async with (
        serving(any_url, run, generator),
        Pipeline(any_url, run, wait_when_full=False, **limit) as pipe,
    ):
        evaluation = await pipe.evaluate([[id] for id in range(20)], SHORT, stages=GENERATE)
    assert [group.prompt_ids for group in evaluation.groups] == [[id] for id in range(20)]


async def test_a_paced_trainer_with_a_full_backlog_is_not_disturbed(url, run):
    async with serving(url, run, generator), Pipeline(url, run, max_jobs=10) as pipe:
        first = await first_paced_batch(pipe, 10)
        results = pipe.results(groups=2, max_staleness=0)
        await submit_more(pipe)
        await announce(url, run, 1)
        consumed = results.state_dict()["consumed"]
        evaluation = await pipe.evaluate(["a"] * 30, SHORT, stages=GENERATE, timeout=20)
        assert (len(evaluation.groups), evaluation.version, versions(evaluation)) == (30, 1, {1})
        assert await generated(url, run) == 2 + 30  # none of the backlog has started
        assert results.state_dict()["consumed"] == consumed
        batches = [first] + [await anext(results) for _ in range(5)]
    assert sorted(int(group.id) for batch in batches for group in batch.groups) == list(range(12))
    assert [{group.version for group in batch.groups} for batch in batches] == [{0}] + [{1}] * 5
    assert "regenerated" not in (await state(url, run))["counts"]


async def submit_more(pipe):
    """Fill the two places that the first batch left."""
    for id in (10, 11):
        await pipe.submit([id], SHORT, id=str(id))


async def test_it_waits_for_a_version_that_is_still_being_written(any_url, run):
    async with serving(any_url, run, generator), Pipeline(any_url, run) as pipe:
        await VersionRegistry(pipe._connection).promise(1)
        pending = asyncio.create_task(pipe.evaluate(["a", "b"], SHORT, stages=GENERATE))
        await asyncio.sleep(0.2)
        assert not pending.done()
        await announce(any_url, run, 1)
        evaluation = await pending
    assert (evaluation.version, versions(evaluation)) == (1, {1})


async def test_a_worker_that_lags_draws_nothing_until_it_has_the_version(any_url, run):
    loaded = asyncio.Event()

    class Slow(StubEngine):
        async def swap(self, *arguments):
            await loaded.wait()
            await super().swap(*arguments)

    async with serving(any_url, run, lambda own: Generate(Slow(), own)), Pipeline(any_url, run) as pipe:
        await pipe.generate("a", SHORT)
        await announce(any_url, run, 1)
        asyncio.get_running_loop().call_later(0.2, loaded.set)
        evaluation = await pipe.evaluate(["a", "b"], SHORT, stages=GENERATE)
    assert (evaluation.version, versions(evaluation)) == (1, {1})


async def test_a_worker_that_follows_no_versions_is_found_out(fake_url, run):
    await announce(fake_url, run, 1)
    async with serving(fake_url, run, Generate(StubEngine())), Pipeline(fake_url, run) as pipe:
        with pytest.raises(VersionUnavailable, match="answered with version 0, and not 1"):
            await pipe.evaluate(["a"], SHORT, stages=GENERATE)


@pytest.mark.expect_log("starts again")
async def test_a_version_that_arrives_meanwhile_starts_it_again(any_url, run, caplog):
    async with serving(any_url, run, updated(any_url, run, times=1)), Pipeline(any_url, run) as pipe:
        evaluation = await pipe.evaluate(list("abcd"), SHORT, stages=GENERATE)
    assert (len(evaluation.groups), evaluation.version, versions(evaluation)) == (4, 1, {1})
    assert "version 0 was replaced" in caplog.text


@pytest.mark.expect_log("starts again")
@pytest.mark.parametrize("version", [None, 0])
async def test_it_raises_if_the_version_was_named_or_keeps_changing(any_url, run, version):
    role = updated(any_url, run, times=100 if version is None else 1)
    async with serving(any_url, run, role), Pipeline(any_url, run) as pipe:
        with pytest.raises(VersionUnavailable, match="during the evaluation"):
            await pipe.evaluate(list("abcd"), SHORT, stages=GENERATE, version=version)
        with pytest.raises(VersionUnavailable, match="version 0 was replaced"):
            await pipe.evaluate(["a"], SHORT, stages=GENERATE, version=0)


@pytest.mark.expect_log("starts again")
async def test_episodes_whose_turns_straddle_an_update_are_run_again(any_url, run):
    prompt = {"prompt": "Hi", "meta": {"do": "delegates", "rewards": [1]}}
    async with serving(any_url, run, updated(any_url, run, 1), episodes()), Pipeline(any_url, run) as pipe:
        evaluation = await pipe.evaluate([prompt], Sampling(max_tokens=4), stages=["episode"])
    assert (evaluation.version, versions(evaluation)) == (1, {1})
    assert (evaluation.metrics["pass@1"], evaluation.metrics["length"]) == (1, 3 * 4)


async def test_a_version_that_is_given_up_raises_and_is_not_replaced_by_the_old_one(any_url, run):
    async with serving(any_url, run, generator), Pipeline(any_url, run) as pipe:
        async with Connection(any_url, run) as connection:
            registry = VersionRegistry(connection)
            await registry.promise(1)
            pending = asyncio.create_task(pipe.evaluate(["a"], SHORT, stages=GENERATE))
            await asyncio.sleep(0.1)
            await registry.report("p", PublisherInfo(failed=1, problem="the disk is full"), first_version=1)
            await registry.promise(0)
        for call in (pending, pipe.evaluate(["a"], SHORT, stages=GENERATE)):
            with pytest.raises(VersionUnavailable, match="the disk is full"):
                await call
        assert (await pipe.evaluate(["a"], SHORT, stages=GENERATE, version=0)).version == 0


async def test_a_version_that_nobody_publishes_raises(fake_url, run, monkeypatch):
    monkeypatch.setattr("pipeline.client.evaluation._REANNOUNCE_SECONDS", 0.1)
    async with serving(fake_url, run, generator), Pipeline(fake_url, run) as pipe:
        with pytest.raises(VersionUnavailable, match="version 7 is not published"):
            await pipe.evaluate(["a"], SHORT, stages=GENERATE, version=7)


async def test_a_timeout_cancels_the_jobs_and_a_missing_worker_raises(any_url, run):
    async with Pipeline(any_url, run, worker_timeout=0) as pipe:
        with pytest.raises(JobTimeout):
            await pipe.evaluate(["a", "b"], timeout=0.1)
        with pytest.raises(NoWorkers):
            await pipe.evaluate(["a", "b"])
        async with serving(any_url, run, generator):
            await pipe.evaluate(["c"], SHORT, stages=GENERATE)
            assert await generated(any_url, run) == 1
