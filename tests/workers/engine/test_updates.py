"""Weights and adapters on their way to vLLM and SGLang, which may answer 200 and not load them."""

import asyncio
import copy
import os
import stat
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.protocol.errors import BadWeights
from pipeline.runtime.child import Child, free_port
from pipeline.runtime.tasks import cancel
from pipeline.streams.transport.connection import Connection
from tests.support.adapters import EXPERTS, SMALL, lora, train
from tests.support.models import ids, oracle, plain
from tests.support.processes import until
from tests.support.remote import mock_python
from workers import Publisher
from workers.engine.protocol import ModelInput
from workers.engine.remote import checkpoints
from workers.engine.remote.engine import RemoteEngine
from workers.engine.remote.launch import LaunchPlan, command
from workers.engine.remote.server import Launch, Server
from workers.engine.remote.updates import UNKNOWN_VERSION
from workers.weights.layout import Layout
from workers.weights.saved import read_checkpoint
from workers.weights.snapshot import snapshot
from workers.weights.watcher import WeightWatcher

IDS = ids(12)
REAL_FLAGS = "--enforce-eager --max-num-seqs 4 --kv-cache-memory-bytes 50000000"


@pytest.fixture(scope="module")
def moe(tiny):
    return tiny("qwen3_moe", **SMALL, **EXPERTS, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def mock(moe):
    """The address of a mock that takes adapters, and speaks both dialects."""
    port = free_port()
    script = Path(__file__).parents[2] / "support" / "mock_engine.py"
    flags = [
        "--model",
        moe,
        "--port",
        str(port),
        "--admin-api-key",
        "key",
        "--enable-lora",
        "--dtype=bfloat16",
    ]
    child = Child(
        [sys.executable, script, *flags], {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}, subprocess.DEVNULL
    )
    yield f"http://127.0.0.1:{port}"
    child.kill()


@asynccontextmanager
async def running(model, server):
    engine = RemoteEngine(model, server)
    task = asyncio.create_task(engine.run())
    try:
        await until(lambda: task.result() if task.done() else not engine.report().starting, 400)
        yield engine
    finally:
        await cancel(task)


@pytest.fixture(params=["vllm", "sglang"])
async def attached(request, mock, moe):
    """Start an engine on the mock, which has its first weights and no fault."""
    server = Server(request.param, None, mock, "key", 200, 99)
    async with server.up():
        await server.call("/start_again", {})
    return lambda model=moe: running(model, server)


def set_faults(mock, **faults):
    httpx.post(f"{mock}/faults", json=faults, trust_env=False).raise_for_status()


def stepped(name, size, seed=0):
    model, generator = copy.deepcopy(plain(name)), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data += size * torch.randn(weight.shape, generator=generator)
    return model


async def update(engine, model):
    weights, adapter, _ = snapshot(model, None)
    await engine.swap(weights, set(weights), max(engine.version, 0) + 1, adapter)


async def gaps(engine, model):
    scores = await engine.score_prompt(ModelInput(IDS), 0)
    return (torch.tensor(scores.logprobs) - torch.tensor(oracle(model, IDS[:1], IDS[1:]))).abs()


@pytest.mark.slow
@pytest.mark.expect_log("failed")
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"garbles": "experts"}, "reloading the same weights moves"),
        ({"keeps": "experts.*up_proj"}, r"a change to model.layers.\*.mlp.experts.\*.up_proj.weight"),
        ({"keeps": "k_norm"}, "a change to .*k_norm"),
        ({"ignores": 99}, "and does not use it"),
    ],
)
async def test_a_server_that_does_not_load_the_smallest_update_is_refused(attached, mock, moe, fault, reason):
    async with attached() as engine:
        set_faults(mock, **fault)
        with pytest.raises(BadWeights, match=reason):
            await update(engine, stepped(moe, 1e-7))
        assert (engine.version, engine.free_slots()) == (UNKNOWN_VERSION, 0)
    async with attached() as engine:  # another worker is not deceived by what the first left
        with pytest.raises(BadWeights):
            await update(engine, stepped(moe, 1e-7))


@pytest.mark.slow
@pytest.mark.expect_log("failed")
@pytest.mark.parametrize("attached", ["vllm"], indirect=True)
async def test_a_tied_head_that_stays_stale_is_found(attached, mock, moe):
    async with attached() as engine:
        set_faults(mock, keeps="lm_head")
        with pytest.raises(BadWeights, match="and does not use it"):
            await update(engine, stepped(moe, 1e-7))


@pytest.mark.slow
@pytest.mark.expect_log("failed|did not load version 2 again")
async def test_a_server_that_begins_to_ignore_updates_is_found(attached, mock, moe):
    async with attached() as engine:
        await update(engine, stepped(moe, 0.01))
        set_faults(mock, ignores=1)
        await update(engine, model := stepped(moe, 0.01, 1))
        assert (await gaps(engine, model)).max() < 1e-4
        set_faults(mock, ignores=99)
        with pytest.raises(BadWeights, match="does not use it"):
            await update(engine, stepped(moe, 0.01, 2))
        assert engine.version == UNKNOWN_VERSION


@pytest.mark.slow
@pytest.mark.expect_log("failed")
async def test_an_adapter_is_served_unmerged_or_refused_by_name(attached, mock, moe, tmp_path):
    model = lora(copy.deepcopy(plain(moe)), target_modules=["q_proj", "o_proj"], rank_pattern={"o_proj": 2})
    model.save_pretrained(tmp_path)
    async with attached(str(tmp_path)) as engine:
        assert engine.server_dtype == "bfloat16"
        for seed in 1, 2:
            assert engine._updates.adapter_name
            assert (await gaps(engine, model)).max() < 1e-4
            set_faults(mock, ignores=seed - 1)  # the second is lost once
            await update(engine, train(model, seed))
        assert (await gaps(engine, model)).max() < 1e-4
        await update(engine, plain(moe))
        assert (await gaps(engine, moe)).max() < 1e-4

        def early(**options):
            return lora(copy.deepcopy(plain(moe)).bfloat16().float(), lora_alpha=1e-3, **options)

        with pytest.raises(
            BadWeights, match=r"--enable-lora.*--max-lora-rank of at least 17.*merged into bfloat16"
        ):
            await update(engine, early(r=17, target_modules=["q_proj"]))
        assert engine.version == 3
        set_faults(mock, keeps="v_proj$|v_proj.lora")
        with pytest.raises(BadWeights, match=r"the adapter of .*v_proj, and does not use it"):
            await update(engine, early(target_modules=["q_proj", "v_proj"]))


@pytest.mark.slow
@pytest.mark.expect_log("started again for each update|failed|ended with status")
async def test_a_launched_server_is_private_and_is_started_on_what_it_cannot_reload(
    moe, tmp_path, monkeypatch
):
    launch = Launch(moe, "cpu", "float32", mock_python(tmp_path), "--garbles experts")
    async with running(moe, server := Server("vllm", launch, None, None, 200, 99)) as engine:
        sockets = psutil.Process(server._child.pid).net_connections("inet")
        assert (sockets, stat.S_IMODE(server._socket.parent.stat().st_mode)) == ([], 0o700)
        server._child.kill()  # unnoticed so far, and no fault of the update
        await update(engine, model := stepped(moe, 0.01))
        assert (engine.version, float((await gaps(engine, model)).max())) == (1, pytest.approx(0, abs=1e-4))
    assert not server.start.checkpoint.exists()


def test_a_launched_sglang_asks_for_a_key_that_no_command_line_shows(tmp_path):
    flags, env = command("sglang", LaunchPlan("m", 1, "float32", 0, "secret", tmp_path))
    config = Path(flags[flags.index("--config") + 1]).read_text().splitlines()
    assert config == ['admin-api-key: "secret"', 'api-key: "secret"']
    assert "secret" not in str([flags, env])


async def test_a_float32_trainer_sends_bfloat16_deltas_and_a_host_writes_one_checkpoint(
    moe, any_url, run, tmp_path
):
    server = Server("vllm", Launch(moe, "cpu", "bfloat16", None, ""), None, None, 9, 9)
    updates, written = RemoteEngine(moe, server)._updates, []

    async def swap(weights, changed, version, adapter):
        written.append(updates._write(version, weights, adapter))

    async with Connection(any_url, run) as connection:
        watchers = [
            WeightWatcher(connection, updates.skeleton, swap, lambda: updates.server_dtype) for _ in range(2)
        ]
        tasks = [asyncio.create_task(watcher.run()) for watcher in watchers]
        await until(lambda: watchers[0].caught_up)
        with Publisher(tmp_path, any_url, run) as publisher:
            for size in 0, 1e-6:
                version = await asyncio.to_thread(publisher.publish, stepped(moe, size))
                await asyncio.gather(*(watcher.reach(version) for watcher in watchers))
        await cancel(*tasks)
    full, delta = (path.stat().st_size for path in sorted(tmp_path.glob("*/*/0000.safetensors")))
    assert delta < full / 5
    assert [len({policy.base.path for policy in written}), len(written)] == [2, 4]
    files = checkpoints.files_of(written[-1].base.path)
    assert {one.dtype for file in set(files.values()) for one in load_file(file).values()} == {torch.bfloat16}


def test_files_without_a_config_are_read_as_the_workers_model(moe, tmp_path):
    """As prime-rl broadcasts a mixture of experts: each expert under a name of its own."""
    stored = {name: one for file in Path(moe).glob("*.safetensors") for name, one in load_file(file).items()}
    save_file({name: 2 * one for name, one in stored.items()}, tmp_path / "model.safetensors")
    layout = Layout.of(plain(moe))
    assert layout.unknown(stored)
    weights = layout.fit(snapshot(read_checkpoint(str(tmp_path), layout), None).tensors)
    torch.testing.assert_close(weights, {name: 2 * one for name, one in plain(moe).named_parameters()})

    del stored["model.layers.0.mlp.experts.1.up_proj.weight"]
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(BadWeights):
        layout.fit(snapshot(read_checkpoint(str(tmp_path), layout), None).tensors)


def real_vllm(model, dtype, flags=""):
    launch = Launch(model, "cpu", dtype, os.environ["TEST_VLLM_PYTHON"], f"{REAL_FLAGS} {flags}")
    return running(model, Server("vllm", launch, None, None, 400, 200))


@pytest.mark.slow
@pytest.mark.engines
@pytest.mark.expect_log("started again for each update")
async def test_real_vllm_is_right_after_an_update_of_a_mixture_of_experts(tiny):
    name = tiny("qwen3_moe", **EXPERTS | {"moe_intermediate_size": 64}, num_hidden_layers=2)
    async with real_vllm(name, "float32") as engine:
        await update(engine, model := stepped(name, 0.01))
        assert (await gaps(engine, model)).max() < 1e-3


@pytest.mark.slow
@pytest.mark.engines
async def test_real_vllm_serves_a_lora_unmerged_in_bfloat16(tiny):
    name = tiny("qwen3", num_hidden_layers=2, tie_word_embeddings=True)
    model = lora(copy.deepcopy(plain(name)), target_modules="all-linear")
    async with real_vllm(name, "bfloat16", "--max-lora-rank 8") as engine:
        for seed in 1, 2:
            before = copy.deepcopy(model)
            await update(engine, train(model, seed))
            assert engine._updates.adapter_name
            assert (await gaps(engine, model)).mean() < 0.03 < 0.1 < (await gaps(engine, before)).mean()
        assert not engine._updates._reload_problem
