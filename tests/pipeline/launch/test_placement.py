"""The plan: which processes a command starts, where, with how much memory and with which options."""

import json
import os
from collections import Counter
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from pipeline import InvalidRequest
from pipeline.cli import main
from pipeline.config import WorkerConfig
from pipeline.launch.launcher import local_host
from pipeline.launch.memory import ModelSize, read_size, trainer_bytes
from pipeline.launch.placement import place_server, plan, plan_beside_trainer
from pipeline.launch.plan import Device, DoesNotFit, Host, Job, Training, named_devices, stage_workers
from tests.support.models import plain
from tests.support.vision import plain_vlm, tiny_vlm
from workers.cli import train

SIZES = {  # the shapes of Qwen2.5 and Qwen3
    "0.5B": ModelSize(494_032_768, 24, 896, 4864, 896, 128, 151_936, 32_768),
    "1.7B": ModelSize(1_720_574_976, 28, 2048, 6144, 2048, 1024, 151_936, 40_960),
    "8B": ModelSize(8_190_735_360, 36, 4096, 12_288, 4096, 1024, 151_936, 40_960, is_tied=False),
    "30B": ModelSize(30_532_122_624, 48, 2048, 8 * 768, 4096, 512, 151_936, 40_960, is_tied=False),
}
H100, T4 = Device("cuda", 81_559 << 20), Device("cuda", 15_360 << 20, has_bfloat16=False)


def cluster(count, card=H100):
    cards = [replace(card, name=f"cuda:{index}") for index in range(min(count, 8))]
    return [Host(f"host{index}", cards, cores=12) for index in range(count // len(cards))]


def serving(model, reference=True, **options):
    return Job(stage_workers(WorkerConfig(**options), model=model, reference=model if reference else None))


def training(model, lora_rank=0, ranks=None, sample_tokens=32_000, **options):
    stages = serving(model, reference=not lora_rank, reward="f", **options).stages
    return Job(stages, Training(model, ranks, lora_rank), sample_tokens)


def layout(placed):
    return [f"{one.name} {one.worker.device}" for one in placed.workers]


def assert_all_work_and_fit(placed, count, card=H100):
    shares = Counter()
    for process in [*placed.ranks, *placed.workers]:
        for gpu in process.devices:
            assert process.needs <= (process.share or 0.9) * card.memory * 1.005  # shares are rounded
            shares[process.host, gpu.name] += process.share or 0.9
    assert (len(shares), max(shares.values())) == (count, pytest.approx(0.9, abs=0.002))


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


@pytest.mark.parametrize(
    ("model", "lora_rank", "cards", "ranks", "generate", "reference"),
    [
        ("1.7B", 0, 1, 1, 1, 1),
        ("1.7B", 0, 8, 4, 3, 1),
        ("1.7B", 0, 32, 16, 12, 4),
        ("8B", 32, 1, 1, 1, 0),
        ("8B", 0, 8, 4, 3, 1),
        ("8B", 0, 32, 16, 12, 4),
        ("30B", 32, 8, 4, 4, 0),
        ("30B", 0, 32, 16, 12, 4),
    ],
)
def test_train_uses_every_gpu_and_all_fit(model, lora_rank, cards, ranks, generate, reference):
    placed = plan(cluster(cards), training(model, lora_rank), SIZES)
    counts = Counter(one.name for one in [*placed.ranks, *placed.workers])
    assert counts == Counter(trainer=ranks, generate=generate, reference=reference, reward=1)
    assert_all_work_and_fit(placed, cards)


@pytest.mark.parametrize(
    ("model", "cards", "words"),
    [
        (
            "8B",
            1,
            r"room for 77.0 GB, and a trainer rank needs 1\d\d.\d GB.* --lora-rank 32, or 4 such",
        ),
        ("30B", 1, r"a trainer rank needs 5\d\d.\d GB.* fit with 16 such GPUs and more ranks$"),
        ("30B", 8, "fit with --lora-rank 32, or 16 such GPUs"),
    ],
)
def test_what_cannot_fit_is_refused_with_what_would(model, cards, words):
    with pytest.raises(DoesNotFit, match=words):
        plan(cluster(cards), training(model, sample_tokens=8000), SIZES)


def test_the_advice_names_more_ranks_and_tp():
    with pytest.raises(DoesNotFit, match="--trainer-ranks 3"):
        plan(cluster(8), training("8B", ranks=1, sample_tokens=8000), SIZES)
    small = cluster(4, replace(H100, memory=40e9))
    with pytest.raises(DoesNotFit, match=r"fit with --engine vllm --tp 2$"):
        plan(small, serving("30B", reference=False), SIZES)
    placed = plan(small, serving("30B", engine="vllm", tp=2), SIZES)
    assert layout(placed) == ["generate cuda:0,cuda:1", "reference cuda:2,cuda:3"]


def test_a_t4_serves_float16_and_trains_in_smaller_passes():
    placed = plan(cluster(1, T4), training("0.5B", sample_tokens=1280), SIZES)
    assert_all_work_and_fit(placed, 1, T4)
    assert [one.worker.dtype for one in placed.workers] == ["float16", None, "float16"]
    assert (placed.training.dtype, placed.training.micro_batch_tokens) == ("float16", 512)
    assert plan(cluster(1, T4), serving("0.5B", dtype="float32"), SIZES).workers[0].worker.dtype == "float32"


def test_a_lone_worker_gets_a_dtype_that_its_card_has(monkeypatch):
    import torch

    from workers.model.devices import choose_dtype

    for capability, dtype in ((7, 5), torch.float16), ((8, 0), torch.bfloat16):
        monkeypatch.setattr("torch.cuda.get_device_capability", lambda _, capability=capability: capability)
        assert choose_dtype(None, torch.device("cuda:0")) == dtype
    server = place_server(cluster(4, T4)[0], WorkerConfig(engine="vllm", tp=2))
    assert (server.device, server.dtype) == ("cuda:0,cuda:1", "float16")
    with pytest.raises(InvalidRequest, match="--tp 2 needs as many GPUs"):
        place_server(cluster(1)[0], WorkerConfig(engine="vllm", tp=2))


def test_tp_groups_the_gpus_of_each_host():
    placed = plan(cluster(32), training("30B", engine="vllm", tp=4), SIZES)
    assert_all_work_and_fit(placed, 32)
    assert [(one.host, one.worker.device[5], one.worker.tp) for one in placed.workers if one.devices] == [
        ("host2", "0", 4),
        ("host2", "4", 4),
        ("host3", "0", 4),
        ("host3", "4", None),
    ]
    last = placed.ranks[-1]
    assert (last.host, last.variables["RANK"], last.variables["LOCAL_RANK"]) == ("host1", "15", "7")

    together = plan(cluster(8), training("8B", engine="vllm", tp=8), SIZES)
    assert (len(together.ranks), together.workers_load_first, placed.workers_load_first) == (8, True, False)
    assert_all_work_and_fit(together, 8)
    with pytest.raises(InvalidRequest, match="--tp 3 does not divide"):
        plan(cluster(8), serving("8B", engine="vllm", tp=3), SIZES)
    [on_cpu] = plan([Host("a", [], 2)], serving("m", reference=False, engine="vllm", tp=2), {}).workers
    assert "--tp=2" in on_cpu.arguments


def test_up_leaves_room_for_a_users_trainer():
    [rank] = (placed := plan_beside_trainer(cluster(1), serving("1.7B"), SIZES, None)).ranks
    assert rank.share * H100.memory > 45e9
    assert_all_work_and_fit(placed, 1)

    def shares(model, ranks, card=H100):
        workers = plan_beside_trainer(cluster(4, card), serving(model), SIZES, ranks).workers
        return {one.worker.device[-1]: one.worker.memory_share for one in workers}

    assert shares("1.7B", None) == {"0": pytest.approx(0.25, abs=0.1), "1": None, "2": None, "3": None}
    assert shares("1.7B", 0) == shares("30B", None) == dict.fromkeys("0123")
    assert shares("1.7B", 2) == dict.fromkeys("23")
    assert shares("1.7B", 2, replace(H100, taken=0.7 * H100.memory)) == dict.fromkeys("23", 0.2)


def test_the_ranks_do_not_change_with_other_programs_or_at_a_resume():
    for hosts in cluster(8), cluster(8, replace(H100, taken=75e9)):
        assert [len(plan(hosts, Job([], Training(model)), SIZES).ranks) for model in ("1.7B", "8B")] == [1, 3]
    resumed = replace(training("1.7B"), training=Training("1.7B", earlier_ranks=1))
    assert len(plan(cluster(8), resumed, SIZES).ranks) == 1


def test_workers_leave_out_a_gpu_that_is_full():
    [host] = cluster(8)
    hosts = [replace(host, devices=[*host.devices[:7], replace(host.devices[7], taken=76e9)])]
    placed = plan(hosts, training("1.7B"), SIZES)
    assert len(placed.ranks) == 4
    assert_all_work_and_fit(placed, 7)
    with pytest.raises(DoesNotFit, match=r"76\.0 GB of other programs.* with idle GPUs"):
        plan(cluster(1, replace(H100, taken=76e9)), serving("1.7B"), SIZES)


def test_up_leaves_no_room_that_would_cripple_or_overbook_a_worker():
    for job in serving("1.7B", False, engine="vllm", tp=2), serving("unknown", False, memory_share=0.8):
        assert not plan_beside_trainer(cluster(2), job, SIZES, None).ranks


def test_ranks_get_no_secret_and_no_pipe():
    arguments = ["--redis", "redis://:pw@h", "in.jsonl", "--engine-key=k", "--steps", "2"]
    assert train._without_secrets(arguments) == ["in.jsonl", "--steps", "2"]
    with pytest.raises(InvalidRequest, match="each rank reads /dev/stdin"):
        train._refuse_pipes(None, "in.jsonl", "/dev/stdin")


def test_devices_are_divided_by_role():
    def placed(count, model=None, reference=None, reward=None, reference_workers=None):
        stages = stage_workers(WorkerConfig(reward=reward), model=model, reference=reference)
        return layout(plan(cluster(count), Job(stages, reference_workers=reference_workers), {}))

    assert placed(4, model="m", reference="r") == [
        *(f"generate cuda:{i}" for i in range(3)),
        "reference cuda:3",
    ]
    assert placed(1, model="m", reference="r") == ["generate cuda:0", "reference cuda:0"]
    assert placed(2, model="m", reward="f") == ["generate cuda:0", "generate cuda:1", "reward None"]
    assert placed(2, reference="r") == ["reference cuda:0", "reference cuda:1"]
    with pytest.raises(InvalidRequest, match="3 reference workers"):
        placed(2, reference="r", reference_workers=3)


def test_processes_share_the_cores_and_the_cpus_memory_unless_told_otherwise():
    host = Host("a", [], cores=12, memory=16e9)
    stages = [
        WorkerConfig(role="generate", device="cpu"),
        WorkerConfig(role="reference"),
        WorkerConfig(role="generate", device="cuda:1", threads=5),
        WorkerConfig(role="reward"),
    ]
    shares = [(one.worker.threads, one.worker.cache_share) for one in plan([host], Job(stages), {}).workers]
    assert shares == [(4, 0.5), (4, 0.5), (5, None), (None, None)]
    trainers = Training("m"), Training("m", 3), Training("m", 3, overlaps=True)
    assert [plan([host], Job(stages, one), {}).rank_threads for one in trainers] == [None, 4, 2]
    with pytest.raises(DoesNotFit, match=r"cpu has room for 16\.0 GB"):
        plan([host], training("1.7B"), SIZES)


def planned(count, **options):
    return [one.worker.memory_share for one in plan(cluster(count), serving("m", **options), {}).workers]


@pytest.mark.parametrize("engine", ["native", "transformers", "vllm", "sglang"])
def test_models_of_unknown_size_get_equal_shares(engine):
    assert planned(1, engine=engine) == planned(2, engine=engine, device="cuda:0,cuda:1") == [0.45, 0.45]
    assert planned(2, engine=engine) == planned(1, engine=engine, device="cpu") == [None, None]
    beside_trainer = plan(cluster(1), training("m", engine=engine), {}).workers
    assert [one.worker.memory_share for one in beside_trainer] == [0.15, None, 0.15]


def test_the_plan_yields_to_what_the_user_gave():
    assert planned(1, memory_share=0.2) == [0.2, 0.2]
    assert planned(1, cache_share=0.3) == planned(1, cache_gib=2) == [None, None]
    assert planned(1, engine="vllm", cache_gib=2) == [0.45, None]
    assert planned(1, engine="vllm", engine_args="--gpu_memory_utilization=0.7") == [None, 0.2]
    assert planned(1, engine="sglang", engine_args="-x --mem-fraction-static .6") == [None, 0.3]
    assert planned(1, engine="vllm", engine_url="http://127.0.0.1:1") == [None, None]
    with pytest.raises(InvalidRequest, match="95% of cuda:0 is given away"):
        planned(1, engine="vllm", engine_args="--gpu-memory-utilization 0.95")
    with pytest.raises(DoesNotFit, match=r"the 10% of cuda:0 that it is given has room for 8\.6 GB"):
        plan(cluster(1), serving("8B", memory_share=0.1), SIZES)
    placed = plan(cluster(8), training("1.7B", device="cuda:1"), SIZES)
    assert (len(placed.ranks), layout(placed)) == (1, ["generate cuda:1", "reward None", "reference cuda:1"])
    assert len(plan(cluster(8), training("1.7B", ranks=2), SIZES).workers) == 7


@pytest.fixture
def four_cards(tmp_path, monkeypatch):
    rows = [f"{index}, GPU-{index}abc, 81559, 4, 9.0" for index in range(3)] + [
        "3, GPU-3abc, 15360, 1024, 7.5"
    ]
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo {row}\n" for row in rows))
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def test_devices_come_from_the_flag_or_the_visible_gpus(four_cards, monkeypatch):
    assert [one.name for one in named_devices(local_host(), "0, 2,cpu")] == ["cuda:0", "cuda:2", "cpu"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-1a,MIG-7,-1,0")
    assert local_host().devices == [
        replace(T4, name="cuda:0", taken=1 << 30),
        replace(H100, name="cuda:1", taken=4 << 20),
        Device("cuda:2"),
    ]


@pytest.mark.parametrize(
    ("app", "command", "expected"),
    [
        (main.app, "up --trainer-ranks 1", ["trainer", "generate", "generate"]),
        (main.app, "run in.txt -o out", ["generate"] * 3),
        (
            train.app,
            "--steps 1 --out out --trainer-ranks 2",
            ["trainer", "trainer", "generate", "reference", "reward", "A"],
        ),
    ],
)
def test_a_dry_run_prints_the_plan_and_starts_nothing(
    app, command, expected, four_cards, tiny, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    (tmp_path / "in.txt").write_text("Hello\n")
    done = CliRunner().invoke(app, f"{command} --model {tiny()} --dry-run", catch_exceptions=False)
    _, *rows = done.stdout.splitlines()
    assert [row.split()[0] for row in rows] == expected
    assert ("cuda:2" in rows[2], rows[2].count(" GB"), (tmp_path / "out").exists()) == (True, 2, False)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_size_is_read_from_the_files(family, tiny, tmp_path):
    size = read_size(str(tiny(family)))
    assert size.parameters == plain(tiny(family)).num_parameters()
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tiny(family))}))
    assert read_size(str(tmp_path)) == size
    (tmp_path / "adapter_config.json").write_text("[")
    assert read_size(str(tmp_path)) is None


def test_towers_count_whole_on_each_rank():
    model = plain_vlm(tiny_vlm("llava"))
    towers = model.model.vision_tower.num_parameters() + sum(
        one.numel() for one in model.model.multi_modal_projector.parameters()
    )
    sizes = {"m": read_size(tiny_vlm("llava"))}
    frozen, trained = (
        plan(cluster(2), Job([], Training("m", 2, train_towers=flag)), sizes).ranks[0].needs
        for flag in (False, True)
    )
    assert trained - frozen == pytest.approx((16 - 2) * towers)

    with_towers = sizes["m"]
    without = replace(with_towers, parameters=with_towers.parameters - towers, towers=0)
    job = Job([], Training("m", 2, lora_rank=8))
    more, less = (plan(cluster(2), job, {"m": size}).ranks[0].needs for size in (with_towers, without))
    assert more - less == pytest.approx(2 * towers)


@pytest.mark.parametrize(("ranks", "measured"), [(1, 9.54e9), (4, 3.17e9)])
def test_the_estimate_is_near_what_the_sharding_benchmark_measured(ranks, measured):
    size = ModelSize(491_414_144, 30, 896, 4864, 896, 128, 49_152, 32_768)
    passes = {"micro_batch_tokens": 8, "sample_tokens": 8}
    planned = trainer_bytes(size, width=4, ranks=ranks, lora_rank=0, published_width=2, **passes)
    assert planned == pytest.approx(measured, rel=0.15)
