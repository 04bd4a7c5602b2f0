"""Split decode against unsplit generation."""

import asyncio
import json
import threading
import uuid
from contextlib import asynccontextmanager

import pytest
import torch

from pipeline import InvalidRequest, Sampling
from pipeline.client.jobs import make_job
from pipeline.config import WorkerConfig
from pipeline.protocol.codec import decode, encode
from pipeline.protocol.errors import TooLarge, WorkerError
from pipeline.runtime.tasks import cancel
from pipeline.serving.role import JobContext
from pipeline.serving.worker import Worker
from pipeline.streams.channel import Channel
from pipeline.streams.transport.connection import Connection
from tests.support.models import SMOL, P, build, ids, oracle, plain, save
from tests.support.processes import rollstream, until
from tests.support.serving import running, serving, state
from workers import SplitClient
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.model.builder import build_model
from workers.roles.generate import Generate
from workers.roles.split import Split
from workers.split.messages import Answer, HiddenStates, StepRequest

GREEDY = Sampling(temperature=0, max_tokens=16, ignore_eos=True)


@asynccontextmanager
async def chain(url, run, name, cuts, device="cpu", dtype=None, cache_gib=0.2, **options):
    """Run a split worker from each cut to the next, and one from the last cut to the end."""

    def role(layers):
        return lambda connection: Split(
            ModelRunner(name, device, dtype, layers, cache_gib=cache_gib), connection, **options
        )

    async with serving(url, run, *map(role, map(slice, cuts, [*cuts[1:], None])), lease=4):
        await until(lambda: has_workers(url, run, len(cuts)))
        yield


async def has_workers(url, run, count):
    return len((await state(url, run))["workers"]) >= count


async def unsplit(runner, jobs):
    async with running(NativeEngine(runner)) as engine:
        return await asyncio.gather(*(Generate(engine).handle(make_job(*job), JobContext()) for job in jobs))


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        for one, other in zip(ours.samples, theirs.samples, strict=True):
            assert (one.token_ids, one.text, one.finish_reason) == (
                other.token_ids,
                other.text,
                other.finish_reason,
            )
            assert one.logprobs == pytest.approx(other.logprobs, abs=1e-3)
            assert (one.kept_logmass or []) == pytest.approx(other.kept_logmass or [], abs=1e-3)


def sixteen_jobs(longest):
    """Prompts of different lengths, with each kind of sampling."""
    kinds = [{"temperature": 0}, {}, {"top_p": 0.8, "temperature": 0.7}, {"top_k": 5}]
    sizes = [longest, *range(1, 30, 2)]
    return [(ids(sizes[i], i), Sampling(max_tokens=4 + i % 7, seed=i, **kinds[i % 4])) for i in range(16)]


def slow(*kinds):
    return [pytest.param(kind, marks=pytest.mark.slow) for kind in kinds]


@pytest.mark.parametrize("cuts", [[1], [3], [1, 3], [2, 3]])
@pytest.mark.parametrize("kind", ["llama", *slow("qwen3", "gemma2", "gpt2", "granite", "mixtral")])
async def test_sixteen_sessions_equal_unsplit_output(tiny, any_url, run, kind, cuts):
    name, jobs = tiny(kind), sixteen_jobs(300)
    async with (
        chain(any_url, run, name, cuts),
        SplitClient(name, cuts[0], any_url, run, device="cpu") as client,
    ):
        found = await asyncio.gather(*(client.generate(*job) for job in jobs))
    assert_same(found, await unsplit(ModelRunner(name, "cpu", cache_gib=0.05), jobs))
    [sample] = found[0].samples
    assert sample.logprobs == pytest.approx(oracle(name, jobs[0][0], sample.token_ids), abs=1e-3)


@pytest.mark.parametrize("kind", ["qwen3_5_text", *slow("lfm2", "nemotron_h")])
async def test_a_hybrid_equals_unsplit_output(tiny, fake_url, run, kind):
    await test_sixteen_sessions_equal_unsplit_output(tiny, fake_url, run, kind, cuts=[1, 3])


@pytest.mark.slow
@pytest.mark.parametrize("cuts", [[1], [29], [3, 17]])
async def test_a_real_model_equals_unsplit_output(smol, any_url, run, cuts):
    jobs = [(P, Sampling(n=2, max_tokens=6, seed=1)), *sixteen_jobs(40)]
    async with (
        chain(any_url, run, SMOL, cuts),
        SplitClient(SMOL, cuts[0], any_url, run, device="cpu") as client,
    ):
        found = await asyncio.gather(*(client.generate(*job) for job in jobs))
    assert_same(found, await unsplit(smol, jobs))


async def test_streaming_works_on_every_server_and_holds_back_stop_text(tiny, url, run):
    async with chain(url, run, tiny(), [2]), SplitClient(tiny(), 2, url, run, device="cpu") as client:
        sampling = Sampling(max_tokens=40, seed=1, stop="never", ignore_eos=True)
        tokens = [token async for token in client.stream("hello", sampling)]
    last = tokens[-1]
    assert ([token.id for token in tokens], "".join(t.text for t in tokens)) == (
        last.sample.token_ids,
        last.sample.text,
    )
    assert last.bytes_sent > (6 + 39) * 128 * 4
    assert min(last.first_token_seconds, last.seconds_per_token) > 0


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_each_side_holds_only_its_own_weights(tiny, kind):
    for layers, num_embeddings in zip([slice(0, 1), slice(1, 3), slice(3, None)], (1, 0, 1), strict=True):
        model = build_model(tiny(kind), "cpu", layers=layers)
        names = [name for name, _ in model.module.named_parameters()]
        assert {int(name.split(".")[2]) for name in names if ".layers." in name} == set(model.layers)
        assert sum("embed" in name or "head" in name for name in names) == num_embeddings


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_layers_spread_over_devices(tiny, kind):
    """Fake tensors have devices but no data, so a tensor that is left on the wrong device raises."""
    from torch._subclasses import FakeTensorMode

    from workers.model.checkpoint.loading import layer_list
    from workers.model.devices import spread

    assert build_model(tiny(kind), "cpu,cpu").devices == [torch.device("cpu")] * 2
    model = build(kind)
    spread(model, range(4), [torch.device("cpu"), torch.device("meta")])
    assert [next(layer.parameters()).is_meta for layer in layer_list(model)] == [
        False,
        False,
        True,
        True,
    ]
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        logits = model(torch.zeros(1, 5, dtype=torch.long), use_cache=False).logits
    assert logits.device.type == ("meta" if kind == "qwen3" else "cpu")


async def test_a_gap_another_model_or_another_dtype_is_named(tiny, any_url, run, tmp_path):
    other_model = build()
    other_model.model.layers[2].mlp.up_proj.weight.data += 0.1
    async with chain(any_url, run, tiny(), [2]):
        for name, layers, dtype, message in [
            (tiny(), 1, None, "serves layers 1:2"),
            (save(other_model, tmp_path), 2, None, "another model"),
            (tiny(), 2, "bfloat16", "another dtype: float32"),
        ]:
            async with SplitClient(name, layers, any_url, run, device="cpu", dtype=dtype) as client:
                with pytest.raises(InvalidRequest, match=message):
                    await client.open().__aenter__()


def front_output(name, tokens, layers):
    """The output of the first layers, from a plain transformers forward pass."""
    with torch.no_grad():
        return plain(name)(torch.tensor([tokens]), output_hidden_states=True).hidden_states[layers]


async def cache_in_use(url, run):
    return (await state(url, run))["workers"][0]["cache"]


@pytest.mark.slow
@pytest.mark.expect_log("replaying 9 tokens")
async def test_a_callers_own_steps_can_repeat_and_replay_after_expiry(tiny, any_url, run):
    async def freed():
        return await cache_in_use(any_url, run) == 0

    async with (
        chain(any_url, run, tiny(), [2], timeout=1.5),
        SplitClient(tiny(), 2, any_url, run, device="cpu") as client,
    ):
        async with client.open(GREEDY) as session:
            first = await session.step(front_output(tiny(), ids(9), 2))
            assert await session.step(torch.zeros(9, 128), position=0) == first
            await until(lambda: cache_in_use(any_url, run))
            await until(freed)
            second = await session.step(front_output(tiny(), [*ids(9), first.token], 2)[:, -1:])
        expected = oracle(tiny(), ids(9), [first.token, second.token])
        assert [first.logprob, second.logprob] == pytest.approx(expected, abs=1e-3)
        with pytest.raises(InvalidRequest, match="ended"):
            await session.step(torch.zeros(1, 128))


@pytest.mark.parametrize("limit", [{"max_sessions": 1}, {"cache_gib": 600 * 1024 / 2**30}])
async def test_a_full_worker_makes_sessions_wait(tiny, any_url, run, limit):
    async with (
        chain(any_url, run, tiny(), [2], **limit),
        SplitClient(tiny(), 2, any_url, run, device="cpu") as client,
    ):
        async with client.open(length=500):
            second = asyncio.create_task(client.open(length=500).__aenter__())
            assert not (await asyncio.wait([second], timeout=0.5))[0]
        await second


async def test_a_session_larger_than_the_budget_is_refused(tiny, any_url, run):
    async with (
        chain(any_url, run, tiny(), [2], cache_gib=1e-4),
        SplitClient(tiny(), 2, any_url, run) as client,
    ):
        with pytest.raises(TooLarge):
            await client.open(length=500).__aenter__()


@pytest.mark.expect_log("a message that is not a step was dropped")
async def test_the_worker_fails_only_the_session_that_sent_something_wrong(tiny, any_url, run):
    good = torch.ones(3, 128)
    answers = asyncio.Queue()
    async with (
        chain(any_url, run, tiny(), [2]),
        SplitClient(tiny(), 2, any_url, run, device="cpu") as client,
        Connection(any_url, run) as connection,
    ):
        channel = Channel(connection)
        receiving = asyncio.create_task(channel.run(lambda body: answers.put_nowait(decode(body, Answer))))

        async def ask(hop, hidden, session=None):
            step = StepRequest(
                session=session or hop.session_id,
                inbox=channel.name,
                hidden=HiddenStates.from_tensor(hidden),
                draw=0,
            )
            channel.post(hop.worker_channel, b"junk")
            channel.post(hop.worker_channel, encode(step))
            return await answers.get()

        async with client.open() as bystander:
            [bystander_hop] = bystander._hops
            for hidden, message in [
                (good[:, :5], "shape"),
                (good.half(), "float16"),
                (good * torch.nan, "NaN"),
            ]:
                async with client.open() as session:
                    assert message in (await ask(session._hops[0], hidden)).message
                    with pytest.raises(InvalidRequest, match=message):
                        await session.step(hidden)
            assert (await ask(bystander_hop, good, uuid.uuid4().hex)).code == "session_lost"
            answer = await ask(bystander_hop, good)
            assert (answer.code, await ask(bystander_hop, good * 2)) == ("", answer)
        await cancel(receiving)


@pytest.mark.slow
@pytest.mark.parametrize(
    "outcome", ["lasts", pytest.param("hangs", marks=pytest.mark.expect_log("replaying 23 tokens"))]
)
async def test_a_long_step_keeps_its_lease_and_a_hung_one_ends_the_worker(tiny, server, run, outcome):
    """The step lasts longer than the lease and than the socket's timeout."""
    runner = ModelRunner(
        tiny(), "cpu", None, slice(2, None), cache_gib=0.05, stall_timeout=30 if outcome == "lasts" else 1
    )
    forward = runner.model.forward
    unblock = threading.Event()
    starts = []

    def slow_once(batch, inputs):
        starts.append(batch.chunks[0].start)
        if len(starts) == 5:
            unblock.wait(3 if outcome == "lasts" else None)
        return forward(batch, inputs)

    runner.model.forward = slow_once
    async with (
        Connection(f"{server.url}?socket_timeout=2.5", run) as connection,
        SplitClient(tiny(), 2, server.url, run, device="cpu") as client,
    ):
        job = asyncio.create_task(client.generate(ids(20), GREEDY))
        worker = Worker(connection, Split(runner, connection), WorkerConfig(lease=1.5))
        job.add_done_callback(lambda _: worker.stop())
        if outcome == "lasts":
            await worker.run()
            assert starts == [0, *range(20, 35)]
        else:
            try:
                with pytest.raises(WorkerError, match="hangs"):
                    await worker.run()
                async with chain(server.url, run, tiny(), [2]):
                    await job
            finally:
                unblock.set()
    assert_same([await job], await unsplit(ModelRunner(tiny(), "cpu", cache_gib=0.05), [(ids(20), GREEDY)]))
    # A worker that has ended frees the model's thread.
    await asyncio.wait_for(asyncio.wrap_future(runner.thread.submit(lambda: None)), 30)


def gated_runner(name, **options):
    """Return a runner whose every step waits for a semaphore, that semaphore, and the steps begun."""
    runner = ModelRunner(name, "cpu", None, slice(2, None), **options)
    execute = runner.execute
    gate = threading.Semaphore(0)
    begun = []

    def wait_and_execute(step):
        begun.append(step)
        gate.acquire(timeout=60)
        return execute(step)

    runner.execute = wait_and_execute
    return runner, gate, begun


async def test_a_full_worker_in_a_long_step_leaves_new_sessions_to_another(tiny, real_url, run):
    runner, gate, begun = gated_runner(tiny(), cache_gib=600 * 1024 / 2**30)
    async with (
        serving(real_url, run, lambda connection: Split(runner, connection)),
        SplitClient(tiny(), 2, real_url, run, device="cpu") as client,
        client.open(length=500) as first,
    ):
        step = asyncio.create_task(first.step(torch.ones(1, 128)))
        await until(lambda: begun)
        others = asyncio.gather(*(client.open(length=500).__aenter__() for _ in range(8)))
        await asyncio.sleep(0.5)
        async with chain(real_url, run, tiny(), [2]):
            await asyncio.wait_for(others, 20)
        assert not step.done()
        gate.release()
        await step


@pytest.mark.slow
async def test_long_steps_neither_delay_answers_nor_expire_sessions(tiny, real_url, run, monkeypatch):
    monkeypatch.setattr("workers.split.batcher._MAX_BATCH_TOKENS", 1)
    runner, gate, begun = gated_runner(tiny(), cache_gib=0.05)
    hidden = torch.ones(1, 128)
    async with (
        serving(real_url, run, lambda connection: Split(runner, connection, timeout=2.5)),
        SplitClient(tiny(), 2, real_url, run, device="cpu") as client,
        client.open() as one,
        client.open() as two,
        client.open() as bystander,
    ):
        steps = [asyncio.create_task(session.step(hidden)) for session in (one, two)]
        gate.release()
        await asyncio.wait_for(steps[0], 20)
        await asyncio.sleep(3.5)
        gate.release(2)
        await steps[1]
        await asyncio.sleep(0.1)
        await bystander.step(hidden)
    assert len(begun) == 3


@pytest.mark.slow
@pytest.mark.expect_log("replaying 24 tokens", "has no live split")
@pytest.mark.parametrize("victim", ["1:3", "3:"])
async def test_a_killed_worker_is_replaced_after_five_tokens(tiny, real_url, run, processes, victim):
    def start(layers):
        return processes.worker(
            real_url, run, "split", "--model", tiny(), "--device=cpu", "--layers", layers, "--lease=2"
        )

    workers = {layers: start(layers) for layers in ("1:3", "3:")}
    tokens = []
    await until(lambda: has_workers(real_url, run, 2), 90)
    async with SplitClient(tiny(), 1, real_url, run, device="cpu") as client:
        async for token in client.stream(ids(20), GREEDY):
            tokens.append(token.id)
            if len(tokens) == 5:
                workers[victim].kill()
                start(victim)
    [expected] = await unsplit(ModelRunner(tiny(), "cpu", cache_gib=0.05), [(ids(20), GREEDY)])
    assert tokens == expected.samples[0].token_ids


@pytest.mark.slow
def test_the_command_starts_its_own_worker(tiny):
    done = rollstream(
        "split", "hi", "--model", tiny(), "--layers", ":2", "--max-tokens=5", "--device=cpu", "--json"
    )
    sample = json.loads(done.stdout)
    assert sample["logprobs"] == pytest.approx(oracle(tiny(), [1, 74, 75], sample["token_ids"]), abs=1e-3)
    assert "bytes sent" in done.stderr


@pytest.mark.slow
@pytest.mark.expect_log("replaying 24 tokens")
async def test_a_session_outlives_the_loss_of_redis_data(tiny, server, run):
    tokens = []
    async with (
        chain(server.url, run, tiny(), [2]),
        SplitClient(tiny(), 2, server.url, run, device="cpu") as client,
    ):
        async for token in client.stream(ids(20), GREEDY):
            tokens.append(token.id)
            if len(tokens) == 5:
                server.client.delete(*server.client.keys("*ledger*"))
                await asyncio.sleep(2.5)
    [expected] = await unsplit(ModelRunner(tiny(), "cpu", cache_gib=0.05), [(ids(20), GREEDY)])
    assert tokens == expected.samples[0].token_ids


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_hidden_states_detect_nan_and_infinity_from_their_bytes(dtype):
    values = torch.tensor([0, -1e-7, 1, -65_000, 65_000, torch.inf, -torch.inf, torch.nan, -torch.nan])
    for value in values.to(dtype):
        rows = torch.randn(3, 4).to(dtype)
        rows[1, 2] = value
        whole = HiddenStates.from_tensor(rows)
        assert (whole.is_finite(), whole.rows(2, 9).is_finite()) == (value.isfinite(), True)
        assert HiddenStates.concat([whole.rows(0, 1), whole.rows(1, 2)]) == whole
