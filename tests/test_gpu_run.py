"""The run for a GPU host goes on past failures, and reports what each part found."""

import json
import sys
import time

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu import checkpoint, measure, report, runner, shapes
from benchmarks.gpu.runner import Part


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
    parts = [part(name, "") for name in ("card", "tests", "build", "ours-1B", "ours-8B", "plain-8B")]

    def chosen(*words):
        return " ".join(one.name for one in runner.select(parts, words))

    assert chosen("tests") == "card tests"
    assert chosen("8B") == "card build ours-8B plain-8B"
    assert chosen("ours-1B", "plain") == "card build ours-1B plain-8B"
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
    assert shape.step_bytes(batch=0) == sum(matrix.nbytes for matrix in matrices)
    assert len(model.lm_head.weight.unique(dim=0)) == shape.vocab_size


def test_wrong_logprobs_fail_the_run(tmp_path):
    class Oracle:
        def logprobs(self, prompt, token_ids):
            return [-1.0, -2.0]

    for name, logprobs in {"close": [-1.05, -2], "far": [-1, -3], "nan": [float("nan"), -2]}.items():
        (tmp_path / f"{name}.sample").write_text(json.dumps([[1], [2, 3], logprobs]))
    with pytest.raises(SystemExit, match=r"wrong logprobs.*: far, nan$"):
        measure.check_samples(Oracle(), tmp_path)
