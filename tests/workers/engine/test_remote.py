"""vLLM and SGLang as engines: against mocks always, and against the real servers with `-m engines`."""

import asyncio
import copy
import os
import shutil
from pathlib import Path

import httpx
import psutil
import pytest

from pipeline import InvalidRequest, JobTimeout, PromptTooLong, Sampling
from pipeline.client.jobs import make_job
from pipeline.protocol.errors import EngineDied, ModelRefused
from pipeline.runtime.child import free_port
from pipeline.serving.role import JobContext
from tests.support.adapters import lora, train
from tests.support.models import PARIS, QUESTION, SMOL, C, P, ids, oracle, oracle_rows, plain
from tests.support.processes import rollstream, until
from tests.support.remote import Kit, mock_python, served
from tests.support.serving import state
from workers import Publisher
from workers.engine.remote.engine import RemoteEngine
from workers.engine.remote.launch import LaunchPlan, command
from workers.engine.remote.server import Launch, Server
from workers.roles.generate import Generate

REAL = [
    pytest.param((name, True), marks=pytest.mark.engines, id=f"real-{name}") for name in ("vllm", "sglang")
]
MOCK = [pytest.param((name, False), id=f"mock-{name}") for name in ("vllm", "sglang")]


pytestmark = pytest.mark.slow


@pytest.fixture(params=MOCK + REAL)
def kit(request, tiny, tmp_path):
    name, real = request.param
    if real:
        return Kit(
            name, SMOL, os.environ[f"TEST_{name.upper()}_PYTHON"], "--enforce-eager" * (name == "vllm")
        )
    return Kit(name, tiny(), mock_python(tmp_path), "")


def near(values):
    return pytest.approx(values, abs=1e-3)


async def check_values(kit, pipe, weights, version, raw=False):
    """Every call uses one prompt, so a prefix cache that outlives an update shows."""
    prompt = P if kit.model == SMOL else ids(5)
    for fields in [{"temperature": 0}, {"temperature": 0.6}, {"top_k": 2, "temperature": 0.8}]:
        sampling = Sampling(n=2, max_tokens=5, top_logprobs=2, **fields)
        if raw and sampling.truncated:
            with pytest.raises(InvalidRequest, match=r"top_k: .* --logprobs-mode"):
                await pipe.generate(prompt, sampling)
            continue
        for sample in (await pipe.generate(prompt, sampling, min_version=version)).samples:
            odd = "untempered" if raw else "renormalised" if sampling.truncated else None
            kind = odd if kit.name == "vllm" and sampling.temperature else None
            rows = oracle_rows(weights, prompt, sample.token_ids, 1 if raw else sampling.temperature)
            top = rows.topk(2)
            kept = top.values.logsumexp(-1)
            rows, kept = (rows - kept[:, None], 0 * kept) if kind == "renormalised" else (rows, kept)
            assert (sample.logprobs_kind, sample.top_token_ids) == (kind, top.indices.tolist())
            assert sample.logprobs == near(rows[range(len(rows)), sample.token_ids].tolist())
            assert sample.kept_logmass == (near(kept.tolist()) if sampling.truncated else None)
            assert [tuple(dict(span).values()) for span in sample.versions] == [(version, 0, len(rows))]
    group = await pipe.generate(prompt, Sampling(temperature=0, max_tokens=1), score_prompt=1)
    assert group.prompt_scores.logprobs == near(oracle(weights, prompt[:1], prompt[1:]))
    if kit.model == SMOL:
        assert (group.samples[0].token_ids, group.samples[0].logprobs) == (
            [PARIS],
            near([-0.6966 if version else -0.7565]),
        )


async def check_known_values(pipe):
    question = (await pipe.generate(QUESTION, Sampling(max_tokens=1))).prompt_ids
    assert len(question) == 37
    for prompt, completion, expected in [
        (question, C, [-6.5991, -0.9356]),
        (P, [2860, 271], [-11.9519, -2.3678]),
    ]:
        group = await pipe.generate(prompt + completion, Sampling(max_tokens=1), score_prompt=0)
        assert group.prompt_scores.logprobs[-2:] == near(expected)
    [sample] = (await pipe.generate(P, Sampling(temperature=0, stop="Par"))).samples
    assert (sample.token_ids, len(sample.logprobs), sample.finish_reason) == ([PARIS], 1, "stop")


def publish(kit, url, run, store):
    """Scales the tied embedding and the projections."""
    model = copy.deepcopy(plain(kit.model))
    for weight in model.parameters():
        weight.data *= 0.97 if weight.ndim == 2 else 1
    with Publisher(store, url, run) as publisher:
        return model, publisher.publish(model)


async def test_a_server_follows_a_published_lora(kit, any_url, run, tmp_path):
    model = lora(copy.deepcopy(plain(kit.model)))
    async with served(kit, any_url, run) as (pipe, _):
        with Publisher(tmp_path / "store", any_url, run) as publisher:
            for seed in range(2):
                version = publisher.publish(train(model, seed))
                [sample] = (await pipe.generate(ids(5), Sampling(max_tokens=5), min_version=version)).samples
                assert sample.logprobs == near(oracle(model, ids(5), sample.token_ids))


@pytest.mark.expect_log("ended with status|failed|stopped answering")
async def test_a_launched_server_is_exact_follows_updates_and_survives_a_kill(kit, any_url, run, tmp_path):
    async with served(kit, any_url, run) as (pipe, engine):
        await check_values(kit, pipe, kit.model, 0)
        if kit.model == SMOL:
            await check_known_values(pipe)
        with pytest.raises(InvalidRequest, match="vocabulary"):
            await pipe.generate([engine.tokenizer.vocab_size])
        with pytest.raises(PromptTooLong):
            await pipe.generate([5] * engine.tokenizer.max_model_len)
        with pytest.raises(InvalidRequest, match="temperature" if kit.name == "vllm" else "seed"):
            await pipe.generate([5], Sampling(seed=1, temperature=0.001))
        for fields in ({"regex": "a"}, {"presence_penalty": 1}, {"min_tokens": 2}, {"logit_bias": {5: 1}}):
            with pytest.raises(InvalidRequest, match=f"{next(iter(fields))}: not supported by"):
                await pipe.generate([5], Sampling(**fields))
        if kit.name == "vllm":
            [only] = (await pipe.generate([5], Sampling(min_p=1, max_tokens=2, ignore_eos=True))).samples
            assert (only.logprobs, only.kept_logmass) == (near([0, 0]), [0, 0])
            assert only.logprobs_kind == "renormalised"
        if kit.name == "sglang":
            with pytest.raises(InvalidRequest, match=r"top_p: .* top_k of at most 4096"):
                await pipe.generate([5], Sampling(top_p=0.9))
        with pytest.raises(JobTimeout):
            await pipe.generate([5], Sampling(n=8, max_tokens=400, ignore_eos=True), timeout=0.3)
        await until(lambda: not engine._in_flight)

        weights, version = await asyncio.to_thread(publish, kit, any_url, run, tmp_path / "store")
        await check_values(kit, pipe, weights, version)

        jobs = [pipe.generate(ids(9, i), Sampling(n=2, max_tokens=12, ignore_eos=True)) for i in range(6)]
        jobs = asyncio.gather(*jobs)
        await until(lambda: engine._in_flight > 2)
        victim = psutil.Process(engine._server._child.pid)
        family = [victim, *victim.children(recursive=True)]
        victim.kill()
        for group in await jobs:
            sample = group.samples[0]
            assert (len(sample.token_ids), group.version) == (12, version)
            assert sample.logprobs == near(oracle(weights, group.prompt_ids, sample.token_ids))
        successor = psutil.Process(engine._server._child.pid)
        family += [successor, *successor.children(recursive=True)]
    await until(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in family))


async def test_an_attached_server_is_labelled_by_what_it_really_gives(kit, any_url, run, tmp_path, processes):
    port = free_port()
    flags, env = command(kit.name, LaunchPlan(kit.model, port, "float32", 0, "key", tmp_path))
    ours = "--logprobs-mode", "processed_logprobs", "--incremental-streaming-output"
    flags = [flag for flag in flags if flag not in ours]
    processes.start(kit.python, *flags, *kit.arguments.split(), env=env)
    address, raw = f"http://127.0.0.1:{port}", kit.name == "vllm"
    async with served(kit, any_url, run, address, "key") as (pipe, engine):
        await check_values(kit, pipe, kit.model, 0, raw)
        [sample] = (await pipe.generate(ids(5), Sampling(max_tokens=260, ignore_eos=True))).samples
        assert sample.logprobs == near(oracle(kit.model, ids(5), sample.token_ids))
        assert ("slices" in (engine.report().slow_path or "")) == (kit.name == "sglang")
        if kit.model == SMOL:
            await check_known_values(pipe)
        await check_values(
            kit, pipe, *await asyncio.to_thread(publish, kit, any_url, run, tmp_path / "store"), raw
        )

    async def refusing():
        return any(worker.get("refusing") for worker in (await state(any_url, f"{run}-2"))["workers"])

    if kit.name == "vllm":  # as if a worker had died in the middle of an update
        httpx.post(f"{address}/pause?mode=wait", trust_env=False).raise_for_status()
    async with served(kit, any_url, f"{run}-2", address, "key"):
        await until(refusing)
    with pytest.raises(ModelRefused, match="--engine-model"):
        await RemoteEngine(kit.model, Server(kit.name, None, address, "key", 9, 99), alias="another").run()


@pytest.mark.parametrize("kit", MOCK[:1], indirect=True)
async def test_a_server_with_other_weights_under_the_same_name_is_refused(kit, tmp_path, processes):
    namesake = plain(kit.model).from_pretrained(kit.model)
    namesake.model.norm.weight.data += 1
    folder = shutil.copytree(kit.model, tmp_path / Path(kit.model).name)
    namesake.save_pretrained(folder)
    processes.start(kit.python, "--model", kit.model, "--port", port := free_port())
    attached = RemoteEngine(str(folder), Server(kit.name, None, f"http://127.0.0.1:{port}", None, 99, 99))
    with pytest.raises(ModelRefused, match="whose weights are not those of"):
        await asyncio.wait_for(attached.run(), 120)


@pytest.mark.parametrize("kit", MOCK[:1], indirect=True)
async def test_a_server_that_fails_to_start_shows_its_log(kit, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(ModelRefused, match="unrecognized arguments: --no-such-flag"):
        async with Server(
            "vllm", Launch(kit.model, "cpu", None, kit.python, "--no-such-flag"), None, None, 99, 9
        ).up():
            pass


def test_waiting_for_health_has_a_deadline(tiny, any_url, run):
    flags = (
        "--engine=sglang",
        f"--engine-url=http://127.0.0.1:{free_port()}",
        "--engine-timeout=0.3",
        "--quiet",
    )
    done = rollstream("worker", "generate", "--model", tiny(), *flags, "--redis", any_url, "--run", run)
    assert (done.returncode, "not healthy after 0.3 s" in done.stderr) == (1, True)


@pytest.mark.parametrize("kit", MOCK[:1], indirect=True)
@pytest.mark.expect_log("vllm failed")
async def test_weights_that_another_worker_changed_are_never_served(kit, processes):
    address = f"http://127.0.0.1:{(port := free_port())}"
    processes.start(kit.python, "--model", kit.model, "--port", port)
    engine = RemoteEngine(kit.model, Server(kit.name, None, address, None, 99, 99))
    serving = asyncio.create_task(engine.run())
    await until(engine.free_slots, 99)
    httpx.post(
        f"{address}/update_weight_version", json={"new_version": "rollstream-other-1"}, trust_env=False
    )
    with pytest.raises(EngineDied):
        await Generate(engine).handle(make_job([5], Sampling(max_tokens=2)), JobContext())
    with pytest.raises(ModelRefused, match="one worker"):
        await serving
