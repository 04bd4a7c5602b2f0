"""`--deterministic` is kept or refused. tests/triton/test_backend.py tests its kernels."""

import pytest

from pipeline.config import WorkerConfig
from pipeline.protocol.errors import InvalidRequest
from workers.cli.build import build_engine, check_config


def test_it_reaches_every_worker_that_runs_a_model():
    config = WorkerConfig(deterministic=True)
    assert config.for_role("reference").arguments() == ["reference", "--deterministic"]
    assert config.for_role("reward").arguments() == ["reward"]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "transformers"])
def test_another_engine_refuses_it(engine):
    config = WorkerConfig(engine=engine, deterministic=True)
    with pytest.raises(InvalidRequest, match="--deterministic needs the native engine"):
        check_config(config.for_role("generate"))


def test_on_a_cpu_it_needs_fused_layers(tiny):
    config = WorkerConfig(device="cpu", cache_gib=0.01, deterministic=True)
    assert build_engine(config.replace(model=tiny())).report().slow_path is None
    with pytest.raises(InvalidRequest, match=r"--deterministic cannot be kept .* cannot be fused"):
        build_engine(config.replace(model=tiny("gpt2")))
