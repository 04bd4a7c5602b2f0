"""Shares of one GPU, on a mock of torch's allocator and with scripts in the place of the servers."""

import asyncio
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from pipeline.config import WorkerConfig
from pipeline.protocol.errors import InvalidRequest, ModelRefused
from tests.support.vision import tiny_vlm
from workers.cli import build
from workers.engine.remote.server import Launch, Server, find_cause
from workers.model import devices
from workers.model.backends.hardware import CPU, CUDA
from workers.model.builder import build_model

GIB = 2**30
GPU = torch.device("cuda:0")


@pytest.fixture(autouse=True)
def one_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    script(tmp_path / "nvidia-smi", "echo 48000, 80000")


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def native_cache_gib(monkeypatch, share, weights_gib, neighbour_gib, towers_gib=0):
    """Load a mock model on a GPU of 80 GiB, and return the size of its cache."""
    limit = {GPU: 1.0}
    free = (80 - weights_gib - neighbour_gib) * GIB
    monkeypatch.setattr("workers.model.devices.choose_devices", lambda _: [GPU])
    monkeypatch.setattr("torch.cuda.set_per_process_memory_fraction", lambda x, gpu: limit.update({gpu: x}))
    monkeypatch.setattr("torch.cuda.get_per_process_memory_fraction", limit.get)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda _: (free, 80 * GIB))
    monkeypatch.setattr("torch.cuda.memory_reserved", lambda _: weights_gib * GIB)

    def load(*_, **__):
        if weights_gib > 80 * limit[GPU]:
            raise torch.OutOfMemoryError
        return CUDA.spare_bytes(GPU, towers_gib * GIB) / GIB

    monkeypatch.setattr("workers.engine.model_runner.ModelRunner", load)
    return build._model_runner(WorkerConfig(model="m", device="cuda:0", memory_share=share))


def test_a_native_worker_gets_the_same_cache_whoever_loads_first(monkeypatch):
    first, second = (native_cache_gib(monkeypatch, 0.45, 16, neighbour) for neighbour in (0, 36))
    assert first == second == pytest.approx(0.8 * (36 - 16 - 2))
    assert native_cache_gib(monkeypatch, None, 16, 10) == pytest.approx(0.8 * (80 - 16 - 10 - 2))
    with pytest.raises(InvalidRequest, match="15%; give it a larger --memory-share"):
        native_cache_gib(monkeypatch, 0.15, 16, 0)


def test_the_cache_shrinks_only_if_its_margin_would_not_hold_the_towers(monkeypatch):
    assert native_cache_gib(monkeypatch, None, 16, 0, towers_gib=1) == pytest.approx(0.8 * (80 - 16 - 2))
    assert native_cache_gib(monkeypatch, None, 62, 0, towers_gib=11) == pytest.approx(80 - 62 - 2 - 11)
    assert native_cache_gib(monkeypatch, None, 75, 0, towers_gib=11) == pytest.approx(1)  # text still runs


@pytest.mark.slow
def test_the_cache_is_sized_with_the_towers_in_mind(monkeypatch):
    asked = []
    hardware = replace(CPU, spare_bytes=lambda _, late_bytes: asked.append(late_bytes) or 1 << 20)
    monkeypatch.setattr("workers.model.cache.hardware_of", lambda _: hardware)
    towers = build_model(tiny_vlm("llava")).towers.load()
    assert asked == [sum(weight.nbytes for weight in towers.parameters())]


async def failed_start(name, python, device="cuda:0", arguments="", share=0.45):
    """Return the error's first line, and the log that it names."""
    server = Server(name, Launch("m", device, None, python, arguments, share), None, "secret-key", 30, 9)
    with pytest.raises(ModelRefused) as refusal:
        async with server.up():
            pass
    cause, path = str(refusal.value).split("\nIts log is in ")
    return cause, Path(path).read_text()


@pytest.mark.parametrize(
    ("name", "flag", "value"),
    [("vllm", "--gpu-memory-utilization", 0.45), ("sglang", "--mem-fraction-static", 0.85 * 0.45 / 0.6)],
)
async def test_a_server_is_launched_with_its_share(name, flag, value, tmp_path):
    python = script(tmp_path / "python", 'echo "$@"; exit 1')

    async def values(**options):
        words = (await failed_start(name, python, **options))[1].split()
        return [float(words[index + 1]) for index, word in enumerate(words) if word == flag]

    assert await values() == [pytest.approx(value, abs=1e-3)]
    assert await values(arguments=f"{flag} 0.7") == [0.7]
    assert await values(share=None) == await values(device="cpu") == []


async def test_a_server_waits_while_a_native_worker_loads_on_its_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("workers.model.devices.choose_devices", lambda _: [])
    python = script(tmp_path / "python", f"touch {tmp_path}/started; exit 1")
    with devices.loading_within_share("cuda", 0.45):
        start = asyncio.create_task(failed_start("vllm", python))
        await asyncio.sleep(0.3)
        assert not (tmp_path / "started").exists()
    await start
    assert (tmp_path / "started").exists()


async def test_a_server_that_dies_at_start_gives_the_cause_and_its_log(tmp_path):
    lines = [
        "WARNING an optional kernel is missing: ImportError: no such module",
        "(EngineCore pid=7) ERROR [core.py:1] ValueError: too little memory for secret-key",
        *["  a frame of the parent traceback"] * 60,
        "(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above.",
    ]
    python = script(tmp_path / "python", "".join(f"echo '{line}'\n" for line in lines) + "exit 1")
    cause, log = await failed_start("vllm", python, "cpu")
    assert cause == "vllm ended with status 1 as it started: ValueError: too little memory for ***"
    assert log.splitlines() == [line.replace("secret-key", "***") for line in lines]


def test_a_log_with_no_error_gives_its_last_line():
    assert (
        find_cause("loading\n\x1b[1mpython: No module named vllm\x1b[0m\n\n")
        == "python: No module named vllm"
    )
    assert find_cause("") == "it printed nothing"
