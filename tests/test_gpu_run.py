"""The run for a GPU host goes on past failures, and reports what each part found."""

import json
import subprocess
import sys
import time
from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from benchmarks.gpu import checkpoint, contenders, measure, report, rl, runner, shapes, wheels
from benchmarks.gpu.runner import Part
from workers.engine.scheduler import Scheduler
from workers.model import lora
from workers.training import packing


def part(name, code, limit=60):
    return Part(name, limit, [sys.executable, "-S", "-c", code])


@pytest.mark.slow
async def test_the_run_goes_on_past_a_failure_and_a_hang(tmp_path):
    parts = [
        part("fails", "raise ValueError('a cause')"),
        part("hangs", "import time; time.sleep(60)", limit=0.3),
        part("passes", f"""print('{measure.RESULT}{{"note": "a finding"}}')"""),
    ]
    pages = []

    def write():
        pages.append(report.summary(parts, rehearsal=True) + report.details(parts))

    await runner.run_parts(parts, time.monotonic() + 60, tmp_path, write)
    assert [one.outcome for one in parts] == [
        "failed with exit status 1",
        "stopped at its time limit",
        "passed",
    ]
    assert any("| hangs | running |" in page and "ValueError: a cause" in page for page in pages)
    assert "- passes: a finding" in pages[-1]
    assert "No GPU was used" in pages[-1]


async def test_no_part_starts_after_the_deadline_or_without_a_gpu(tmp_path):
    late = [part("late", "")]
    await runner.run_parts(late, time.monotonic(), tmp_path, lambda: None)
    parts = [part("card", f"print('no GPU'); raise SystemExit({measure.NO_GPU})"), part("tests", "")]
    await runner.run_parts(parts, time.monotonic() + 60, tmp_path, lambda: None)
    assert (late[0].outcome, parts[1].outcome) == ("not run: no time was left", "not run")


def test_parts_are_chosen_by_name_shape_or_contender():
    parts = runner.plan(Namespace(rehearse=False, pytest=[], vllm_python="python"), "models")

    def chosen(*words):
        return " ".join(one.name for one in runner.select(parts, words))

    assert chosen("tests") == "card tests"
    assert chosen() == "card tests build update-8B train-1B long-1B ours-MoE generate-MoE"
    assert chosen("MoE") == "card build ours-MoE generate-MoE vllm-MoE"
    assert chosen("long-8B", "plain") == "card build plain-1B plain-8B long-8B"
    with pytest.raises(SystemExit, match="no part is called 70B"):
        chosen("70B")


def test_the_report_compares_what_finished_and_skips_a_torn_line():
    results = [
        {"bandwidth": 3e12},
        {"timing": ["8B", 1, "ours"], "tokens_per_second": 150, "step_seconds": 0.006},
        {"timing": ["8B", 1, "generate"], "tokens_per_second": 50, "step_seconds": 0.02},
        {"timing": ["8B", 64, "generate"], "tokens_per_second": 2000, "step_seconds": 0.03},
    ]
    output = "".join(f"{measure.RESULT}{json.dumps(one)}\n" for one in results) + measure.RESULT + '{"tim'
    page = report.summary([Part("all", 1, [], output=output)], rehearsal=False)
    assert "| 8B | 1 | 150 | 50 (3.00x) |\n| 8B | 64 |  | 2,000 |" in page
    assert "| 8B | 1 | 6.00 | 20.00 | 5.01 |" in page  # 7.5 billion weights of 2 bytes, at 3 TB/s


@pytest.mark.parametrize("shape", shapes.REHEARSAL.values(), ids=shapes.REHEARSAL)
def test_a_random_checkpoint_loads_whole(shape, tmp_path):
    checkpoint.write(shape, tmp_path)
    model, loading = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    matrices = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)]
    expert_bytes = sum(weight.nbytes for weight in model.parameters() if weight.ndim == 3)
    read = sum(matrix.nbytes for matrix in matrices) + expert_bytes * shape.active_experts / shape.experts
    assert shape._replace(prompt_tokens=0, new_tokens=0).step_bytes(batch=1) == read
    assert len(model.lm_head.weight.unique(dim=0)) == shape.vocab_size


def test_wrong_logprobs_fail_the_run(tmp_path):
    class Oracle:
        def logprobs(self, prompt, token_ids):
            return [-1.0, -2.0]

    for name, logprobs in {"close": [-1.05, -2], "far": [-1, -3], "nan": [float("nan"), -2]}.items():
        (tmp_path / f"{name}.sample").write_text(json.dumps([[1], [2, 3], logprobs]))
    with pytest.raises(SystemExit, match=r"wrong logprobs.*: far, nan$"):
        measure.check_samples(Oracle(), tmp_path)


def test_experts_are_stored_as_transformers_saves_them(tmp_path):
    checkpoint.write(shapes.REHEARSAL["experts"], tmp_path)
    AutoModelForCausalLM.from_pretrained(tmp_path).save_pretrained(tmp_path / "saved")
    ours = {name: one for file in tmp_path.glob("*.safetensors") for name, one in load_file(file).items()}
    torch.testing.assert_close(ours, load_file(tmp_path / "saved" / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.slow
def test_the_parts_import_no_package_that_the_host_may_lack():
    absent = dict.fromkeys([*wheels.LEFT_OUT - {"torch", "numpy"}, "peft", "accelerate"])
    modules = "benchmarks.gpu.runner, benchmarks.gpu.rl, workers.engine.native, workers.roles.generate"
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules.update({absent}); import {modules}"], check=True
    )


def forgets_context(preempt):
    def wrong(scheduler, sequence):
        half = sequence.num_computed // 2
        sequence.token_ids[:half] = [0] * half
        preempt(scheduler, sequence)

    return wrong


def keeps_its_first_adapter(install):
    return lambda model, adapter: install(model, lora.installed(model) or adapter)


def halves_the_gradient_of_values(attend):
    return lambda layer, query, key, value, runs: attend(
        layer, query, key, (value + value.detach()) / 2, runs
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run_part", "owner", "name", "damage", "error"),
    [
        (rl.long, Scheduler, "preempt", forgets_context, ": the last sample's end$"),
        (rl.update, lora, "install", keeps_its_first_adapter, ": tokens after the next adapter$"),
        (rl.train, packing, "causal_attention", halves_the_gradient_of_values, "wrong gradient"),
    ],
    ids=["long", "update", "train"],
)
def test_a_part_passes_and_finds_a_fault(
    tmp_path, monkeypatch, request, run_part, owner, name, damage, error
):
    monkeypatch.setattr(contenders, "atexit", Namespace(register=request.addfinalizer))
    measure.build(tmp_path, "tiny")
    run_part("tiny", tmp_path, "cpu")
    monkeypatch.setattr(owner, name, damage(getattr(owner, name)))
    with pytest.raises(SystemExit, match=error):
        run_part("tiny", tmp_path, "cpu")
