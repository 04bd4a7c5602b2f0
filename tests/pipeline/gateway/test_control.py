"""Waiting for workers, sessions, and prime-rl's control routes, with the gateway in the test's event loop."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx
import pytest
import torch

from pipeline.gateway import app, run_client
from pipeline.gateway import run_client as gate
from pipeline.gateway.handlers import GatewayConfig, WeightUpdates
from pipeline.gateway.run_client import RunClient
from tests.support.models import QUESTION, build, ids, oracle, save
from tests.support.processes import until
from tests.support.serving import Scripted, serving, stubs
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.roles.generate import Generate

TOKENS = "/inference/v1/generate"
SHORT = {"token_ids": [5], "sampling_params": {"max_tokens": 2}}


@asynccontextmanager
async def gateway(url, run, folder=None, max_jobs=100):
    """Yield an HTTP client of a gateway, and the gateway's client of the run."""
    updates = folder and WeightUpdates(root=folder / "trainer", store=str(folder / "store"))
    client = RunClient(url, run, max_jobs=max_jobs)
    api = app.create(client, GatewayConfig(max_body=1 << 20, weight_updates=updates))
    http = httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url="http://gateway")
    async with api.router.lifespan_context(api), http:
        yield http, client


async def test_a_request_waits_while_the_only_worker_restarts(any_url, run, monkeypatch):
    async with gateway(any_url, run) as (first, _), serving(any_url, run, stubs()[0]):
        assert (await first.post(TOKENS, json=SHORT)).status_code == 200
    monkeypatch.setattr(run_client, "FIRST_WORKER_TIMEOUT", 0)
    async with gateway(any_url, run, max_jobs=1) as (http, client):  # this one never saw the worker
        request = asyncio.create_task(http.post(TOKENS, json=SHORT))
        await until(lambda: client._waiting or request.done())
        assert (await http.get("/health")).status_code == 503
        assert (await http.post(TOKENS, json=SHORT)).status_code == 429
        async with serving(any_url, run, stubs()[0]):
            assert (await request).status_code == 200


async def test_the_wait_for_a_worker_ends(any_url, run, monkeypatch):
    monkeypatch.setattr(run_client, "FIRST_WORKER_TIMEOUT", 0.05)
    async with gateway(any_url, run) as (http, _):
        reply = await http.post(TOKENS, json=SHORT)
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "no_workers")


async def test_every_generating_route_passes_on_the_session(any_url, run, monkeypatch):
    requests = [
        (TOKENS, SHORT),
        ("/generate", {"prompt": "a", "max_tokens": 1}),
        ("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 1}}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/completions", {"prompt": "a", "stream": True}),
        ("/v1/chat/completions", {"messages": QUESTION, "max_tokens": 1}),
        ("/v1/chat/completions", {"messages": QUESTION, "max_tokens": 1, "stream": True}),
    ]
    sessions = []
    async with gateway(any_url, run) as (http, client), serving(any_url, run, stubs()[0]):

        def generate(*arguments, original=client.pipe.generate, **job):
            sessions.append(job["session"])
            return original(*arguments, **job)

        monkeypatch.setattr(client.pipe, "generate", generate)
        for index, (route, body) in enumerate(requests):
            reply = await http.post(route, json=body, headers={"X-Session-ID": f"episode {index}"})
            assert reply.status_code == 200
    assert sessions == [f"episode {index}" for index in range(len(requests))]


async def test_gateways_agree_on_a_sessions_worker(any_url, run):
    url, roles = any_url, [Scripted() for _ in range(3)]
    async with serving(url, run, *roles), gateway(url, run) as (one, _), gateway(url, run) as (other, _):
        for http in [one, other] * 4:
            reply = await http.post(TOKENS, json=SHORT, headers={"X-Session-ID": "episode"})
            assert reply.status_code == 200
    assert sorted(len(role.begun) for role in roles) == [0, 0, 8]


async def test_a_pause_holds_new_jobs_and_can_wait_for_running_ones(any_url, run, tmp_path, monkeypatch):
    role = Scripted()
    released = asyncio.Event()

    async def handle(job, context, original=role.handle):
        job = await original(job, context)
        await released.wait()
        return job

    role.handle = handle
    async with gateway(any_url, run, tmp_path) as (http, client), serving(any_url, run, role):
        running = asyncio.create_task(http.post(TOKENS, json=SHORT))
        await until(lambda: role.begun)
        assert (await http.post("/pause?mode=abort")).status_code == 400
        assert (await http.post("/pause?mode=keep&clear_cache=false")).status_code == 200
        draining = asyncio.create_task(http.post("/pause?mode=wait"))
        held = asyncio.create_task(http.post(TOKENS, json=SHORT))
        await until(lambda: client._waiting)
        assert not draining.done()
        released.set()
        assert ((await running).status_code, (await draining).status_code) == (200, 200)

        monkeypatch.setattr(gate, "PAUSE_TIMEOUT", 0.05)
        late = await http.post(TOKENS, json=SHORT)
        assert (late.status_code, "/resume" in late.text, len(role.begun)) == (503, True, 1)
        await http.post("/resume")
        assert (await held).status_code == 200


async def test_the_control_routes_need_a_weight_store(any_url, run):
    async with gateway(any_url, run) as (http, _):
        for route in ("/pause", "/resume", "/update_weights"):
            reply = await http.post(route, json={"weight_dir": "."})
            assert (reply.status_code, "--weight-store" in reply.text) == (403, True)


async def test_only_folders_under_the_named_one_are_read(any_url, run, tmp_path):
    root = tmp_path / "trainer"
    other = tmp_path / "trainer-2"
    (root / "linked").mkdir(parents=True)
    other.mkdir()
    (root / "link").symlink_to(other)
    (root / "loop").symlink_to(root / "loop")
    (root / "linked/model.safetensors").symlink_to(other / "model.safetensors")
    names = [str(other), "../trainer-2", "link", "linked", "loop", "missing", "a\0", "a" * 5000, None]
    async with gateway(any_url, run, tmp_path) as (http, _):
        for name in names:
            reply = await http.post("/update_weights", content=json.dumps({"weight_dir": name}))
            assert (reply.status_code, reply.json()["error"]["message"][:11]) == (400, "weight_dir:")


@pytest.mark.slow
async def test_after_an_update_tokens_come_from_the_new_weights(real_url, run, tiny, tmp_path):
    model = build()
    with torch.no_grad():
        model.lm_head.weight.mul_(-3)
    step = save(model, tmp_path / "trainer/step_1")
    (tmp_path / "trainer/empty").mkdir()
    engine = NativeEngine(ModelRunner(tiny(), "cpu", cache_gib=0.02))
    body = {"token_ids": ids(5), "sampling_params": {"max_tokens": 4, "logprobs": 1}}
    async with (
        gateway(real_url, run, tmp_path) as (http, _),
        serving(real_url, run, lambda connection: Generate(engine, connection)),
    ):
        await http.get("/v1/models")
        await http.post("/pause")
        held = asyncio.create_task(http.post(TOKENS, json=body))
        refused = await http.post("/update_weights", json={"weight_dir": "empty"})
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "bad_weights"), refused.text
        updated = await http.post("/update_weights", json={"weight_dir": step})
        assert (updated.json(), engine.version) == ({"status": "ok", "version": 1}, 1)
        await http.post("/resume")
        [choice] = (await held).json()["choices"]
    assert [span["version"] for span in choice["versions"]] == [1]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert logprobs == pytest.approx(oracle(step, ids(5), choice["token_ids"]), abs=1e-3)


async def test_a_head_request_or_a_web_page_cannot_take_a_batch(fake_url, run):
    async with gateway(fake_url, run) as (http, _):
        assert (await http.head("/get")).status_code == 405
        assert (await http.get("/get", headers={"Origin": "http://page.invalid"})).status_code == 403
        assert (await http.get("/get")).content == b"empty"
