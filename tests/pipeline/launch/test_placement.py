"""Which workers a command starts, where, and with which options."""

import pytest

from pipeline import InvalidRequest
from pipeline.config import WorkerConfig
from pipeline.launch.placement import assign_devices, parse_devices, share_gpus, share_machine, stage_workers


def test_the_transformers_engine_serves_the_reference_too():
    options = WorkerConfig(engine="transformers")
    both = stage_workers(options, model="m", reference="ref")
    assert [worker.engine for worker in both] == ["transformers"] * 2
    assert [worker.role for worker in stage_workers(options, model=None, reference="ref")] == ["reference"]


def test_each_worker_gets_only_the_options_that_it_uses():
    options = WorkerConfig(
        engine="vllm", engine_args="-x", engine_key="k", cache_gib=2, reward="r", reward_timeout=1, lease=3
    )
    generate, reward, reference = stage_workers(options, model="m", reference="ref")
    assert generate.arguments() == [
        "generate",
        "--model=m",
        "--engine=vllm",
        "--engine-args=-x",
        "--lease=3.0",
    ]
    assert reward.arguments() == ["reward", "--model=m", "--reward=r", "--reward-timeout=1.0", "--lease=3.0"]
    assert reference.arguments() == [
        "reference",
        "--model=ref",
        "--engine=native",
        "--cache-gib=2.0",
        "--lease=3.0",
    ]
    assert generate.environment() == {"ROLLSTREAM_ENGINE_KEY": "k"}
    assert reward.environment() == reference.environment() == {}


def test_devices_are_divided_by_role():
    def placed(devices, model=None, reference=None, reward=None, reference_workers=None):
        stages = stage_workers(WorkerConfig(reward=reward), model=model, reference=reference)
        return [f"{one.role} {one.device}" for one in assign_devices(stages, devices, reference_workers)]

    assert placed("0123", model="m", reference="r") == [
        "generate 0",
        "generate 1",
        "generate 2",
        "reference 3",
    ]
    assert placed("0", model="m", reference="r") == ["generate 0", "reference 0"]
    assert placed("01", model="m", reward="f") == ["generate 0", "generate 1", "reward None"]
    assert placed("01", reference="r") == ["reference 0", "reference 1"]
    with pytest.raises(InvalidRequest, match="3 reference workers"):
        placed("01", reference="r", reference_workers=3)


def test_workers_share_the_cores_and_their_device_unless_told_otherwise(monkeypatch):
    workers = [
        WorkerConfig(role="generate", device="cpu"),
        WorkerConfig(role="reference", device="cpu"),
        WorkerConfig(role="generate", device="cuda:1", threads=5),
        WorkerConfig(role="reward"),
    ]

    def shares():
        return [(worker.threads, worker.cache_share) for worker in share_machine(workers, cores=12)]

    assert shares() == [(4, 0.5), (4, 0.5), (5, None), (None, None)]
    monkeypatch.setenv("ROLLSTREAM_THREADS", "2")
    assert shares() == [(None, 0.5), (None, 0.5), (5, None), (None, None)]


@pytest.mark.parametrize(
    ("text", "visible", "devices"),
    [
        ("0, 2,cpu", "", ["cuda:0", "cuda:2", "cpu"]),
        (None, "4,7", ["cuda:0", "cuda:1"]),
        (None, "-1", ["cpu"]),
    ],
)
def test_devices_come_from_the_flag_or_the_visible_gpus(text, visible, devices, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert parse_devices(text) == devices


def planned(devices, trainer_gpus=(), **options):
    stages = stage_workers(WorkerConfig(**options), model="m", reference="r")
    workers = assign_devices(stages, devices) if devices else stages
    if trainer_gpus:
        workers = share_gpus(workers, trainer_gpus)
    return [worker.memory_share for worker in share_machine(workers, cores=2)]


@pytest.mark.parametrize("engine", ["native", "transformers", "vllm", "sglang"])
def test_workers_on_one_gpu_get_shares_of_its_total_memory(engine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert planned(["cuda:0"], engine=engine) == [0.45, 0.45]
    assert planned(None, engine=engine) == [0.45, 0.45]
    assert planned(None, engine=engine, device="cuda:0,cuda:1") == [0.45, 0.45]
    assert planned(["cuda:0", "cuda:1"], engine=engine) == [None, None]
    assert planned(["cpu"], engine=engine) == [None, None]


def test_a_trainer_keeps_most_of_its_gpu():
    assert planned(None, ["cuda:0"], engine="vllm", device="cuda") == [0.15, 0.15]
    assert planned(["cuda:0", "cuda:1"], ["cuda:0"]) == [0.3, None]


def test_the_plan_yields_to_what_the_user_gave(monkeypatch):
    gpu = ["cuda:0"]
    assert planned(gpu, memory_share=0.2) == [0.2, 0.2]
    assert planned(gpu, cache_share=0.3) == planned(gpu, cache_gib=2) == [None, None]
    assert planned(gpu, engine="vllm", cache_gib=2) == [0.45, None]
    assert planned(gpu, engine="vllm", engine_args="--gpu_memory_utilization=0.7") == [None, 0.2]
    assert planned(gpu, engine="sglang", engine_args="-x --mem-fraction-static .6") == [None, 0.3]
    assert planned(gpu, engine="vllm", engine_url="http://127.0.0.1:1") == [None, None]
    with pytest.raises(InvalidRequest, match="95% of cuda:0 is given away"):
        planned(gpu, engine="vllm", engine_args="--gpu-memory-utilization 0.95")
    monkeypatch.setenv("ROLLSTREAM_CACHE_GIB", "2")
    assert planned(gpu) == [None, None]
