"""An output as the input of `rollstream run`."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from pipeline import Failure, Group, InvalidRequest, Sample, Sampling
from pipeline.cli import run as progress_module
from pipeline.cli.main import app
from pipeline.cli.run import RunProgress
from pipeline.inputs.prompts import ChatFormat, Rows
from pipeline.launch.rollout import open_output
from pipeline.outputs.jsonl import settings_path, write_settings
from pipeline.outputs.reading import Rollouts, read_outcomes
from pipeline.protocol.samples import ChatOptions
from tests.support.models import oracle
from tests.support.outputs import FIXTURES, episode, write
from tests.support.outputs import group as graded
from tests.support.processes import rollstream, until

FIRST_ID = "--reward=tests.support.rewards:first_id"


def outcomes(path):
    return {outcome.id: outcome for outcome in read_outcomes(str(path))}


def rows_of(path, **chat):
    return Rows(str(path), Sampling(n=3), None, ChatFormat(**chat), None)


@pytest.mark.parametrize(("old", "new"), [("old.jsonl", "new.parquet"), ("old.parquet", "new.jsonl")])
@pytest.mark.slow
def test_it_is_graded_again_and_all_else_stays(tmp_path, old, new):
    plain = Group(id="plain", prompt="p", prompt_ids=[1], meta={"answer": "4"})
    plain.samples = [Sample(token_ids=[30], text="4", reward_error="it raised")]
    lost = Group(id="lost", prompt="p", meta=plain.meta, samples=episode().samples[1:])
    before = [episode(), plain, lost, Failure("bad", "too_large", "line 3: no", {})]
    done = rollstream("run", write(tmp_path / old, before), "-o", tmp_path / new, FIRST_ID)
    assert (done.returncode, "4 rows (2 failed)" in done.stderr) == (1, True), done.stderr

    after = outcomes(tmp_path / new)
    for group in before[:2]:
        sample, graded = group.samples[0], after[group.id].samples[0]
        assert graded.reward == pytest.approx(sample.token_ids[0] / 300)
        assert not {"accuracy", "format"} & set(graded.rewards or {})
        sample.reward, sample.rewards, sample.reward_error = graded.reward, graded.rewards, None
    assert after == {outcome.id: outcome for outcome in before}


@pytest.mark.slow
def test_it_is_scored_at_the_temperature_that_it_was_drawn_with(tiny, tmp_path):
    drawn = Group(id="a", prompt_ids=[5, 6], sampling=Sampling(temperature=0.5))
    drawn.samples = [Sample(token_ids=[7, 8], reward=0.25)]
    old, new = write(tmp_path / "old.jsonl", [drawn]), tmp_path / "new.jsonl"
    done = rollstream("run", old, "-o", new, "--model", tmp_path / "never-loaded", "--reference", tiny())
    assert (done.returncode, "--prompts-only" in done.stderr) == (0, True), done.stderr
    [sample] = outcomes(new)["a"].samples
    assert sample.ref_logprobs == pytest.approx(oracle(tiny(), [5, 6], [7, 8], 0.5), abs=1e-3)
    assert sample.reward == 0.25


def test_a_flag_that_contradicts_it_is_refused(tmp_path):
    old, new = write(tmp_path / "old.jsonl", [episode()]), tmp_path / "new.jsonl"
    done = rollstream("run", old, "-o", new, FIRST_ID, "-n", 2, "--temperature=1")
    assert (done.returncode, new.exists()) == (2, False)
    assert "line 1 was drawn with temperature 0.7, not 1.0" in done.stderr


def test_a_flag_that_would_change_its_prompts_is_refused(tmp_path):
    old = write(tmp_path / "old.jsonl", [episode()])
    arguments = ["run", str(old), "-o", str(tmp_path / "new.jsonl"), FIRST_ID, "--system=Hi"]
    with pytest.raises(InvalidRequest, match=r"--system would have no effect: .* --prompts-only"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize(
    ("name", "begun_as"),
    [("output-1.jsonl", "output-1.jsonl"), ("output-1.parquet", "output-1.parquet.partial")],
)
def test_the_temperature_of_a_released_output_is_in_its_settings(tmp_path, name, begun_as):
    def temperatures(flags):
        rollouts = Rollouts(rows_of(shutil.copy(FIXTURES / name, tmp_path)), flags, needs_temperature=True)
        return {row.outcome.sampling.temperature for row in rollouts if isinstance(row.outcome, Group)}

    with pytest.raises(InvalidRequest, match="give that as --temperature"):
        temperatures({})
    assert temperatures({"temperature": 0.3}) == {0.3}
    write_settings(settings_path(tmp_path / begun_as), {"temperature": 0.6, "seed": None})
    assert temperatures({}) == {0.6}
    with pytest.raises(InvalidRequest, match=r"temperature 0\.6, not 0\.3"):
        temperatures({"temperature": 0.3})


@pytest.mark.slow
def test_grading_does_not_make_up_a_temperature(tmp_path):
    new = tmp_path / "new.jsonl"
    rollstream("run", shutil.copy(FIXTURES / "output-1.parquet", tmp_path), "-o", new, FIRST_ID)
    assert outcomes(new)["2"].samples[0].reward == pytest.approx(122 / 300)
    with pytest.raises(InvalidRequest, match="give that as --temperature"):
        Rollouts(rows_of(new), {}, needs_temperature=True)


@pytest.mark.parametrize("name", ["old.jsonl", "old.parquet"])
def test_its_prompts_keep_their_options_under_those_of_the_command(tmp_path, name):
    old = episode()
    path = write(tmp_path / name, [old, Failure("bad", "too_large", "no", {})])
    row, bad = rows_of(path)
    assert row.job == {"id": old.id, **old.prompt_columns(), "sampling": Sampling(n=3), "meta": old.meta}
    assert "has no prompt" in bad.message
    row, _ = rows_of(path, options=ChatOptions(chat_template_kwargs={"enable_thinking": True}))
    assert row.job["chat_template_kwargs"] == {"enable_thinking": True}


@pytest.mark.slow
def test_prompts_only_draws_new_samples_also_for_error_rows(tmp_path):
    prompts, old, new = tmp_path / "in.jsonl", tmp_path / "old.parquet", tmp_path / "new.jsonl"
    prompts.write_text(json.dumps({"prompt": "Why?", "answer": "4"}))
    assert rollstream("run", prompts, "-o", old, FIRST_ID).returncode == 1  # nothing generates
    done = rollstream(
        "run", old, "-o", new, "--prompts-only", "--engine=stub", "--max-tokens=2", "-n", 3, FIRST_ID
    )
    assert done.returncode == 0, done.stderr
    group = outcomes(new)["0"]
    assert (group.prompt, group.meta, len(group.samples)) == ("Why?", {"answer": "4"}, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "completions"), [("out.jsonl", ["raise"]), ("out.parquet", ["raise", "none"])]
)
def test_the_status_is_1_if_no_sample_gets_a_reward(tmp_path, name, completions):
    prompts = tmp_path / "in.jsonl"
    prompts.write_text(json.dumps({"prompt": "p", "completions": completions}))
    done = rollstream("run", prompts, "-o", tmp_path / name, "--reward=tests.support.rewards:moody")
    assert (done.returncode, "the reward failed on" in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize("name", ["out.jsonl", "link.jsonl"])
def test_an_output_is_not_graded_in_place(tmp_path, name):
    path = write(tmp_path / "out.jsonl", [graded("a", [1, 0])])
    (tmp_path / "link.jsonl").symlink_to(path)
    arguments = ["run", str(path), "-o", str(tmp_path / name), "--reward=last_number"]
    with pytest.raises(InvalidRequest, match="is also the input; choose another output"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_failure_tells_its_id_from_its_place_in_the_file(tmp_path, capsys):
    with open_output(tmp_path / "out.jsonl", {}, retry_failed=False) as output:
        RunProgress(output, total_rows=1).add(Failure("0", "too_large", "row 1: too long", {}))
    assert capsys.readouterr().err == "id '0' failed: row 1: too long\n"


async def test_a_log_gets_progress_lines_also_while_no_row_finishes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress_module, "_LINE_SECONDS", 0.01)
    with open_output(tmp_path / "out.jsonl", {}, retry_failed=False) as output:
        progress = RunProgress(output, total_rows=2)
        with progress.shown():
            await until(lambda: "0 of 2 rows (0 failed); starting workers" in capsys.readouterr().err)
            progress.add(graded("a", [1]))
            await until(lambda: "1 of 2 rows" in capsys.readouterr().err)


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_the_summary_covers_the_rows_from_before(tmp_path, name):
    path = write(tmp_path / name, [graded("a", [1, 1]), Failure("b", "timeout", "", {})])
    with open_output(path, {}, retry_failed=True) as output:
        progress = RunProgress(output, total_rows=2)
        progress.add(graded("b", [0, 0]))
        summary = progress.summary()
    assert "2 rows (0 failed, 1 from before)" in summary
    assert summary.endswith("mean reward 0.500; pass@1 0.500 ± 0.500, pass@2 0.500 ± 0.500 for reward >= 1")


def test_a_released_row_with_no_prompt_is_resumed_and_reported(tmp_path):
    samples = [{"token_ids": [], "text": "7", "reward": reward, "versions": []} for reward in (1.0, 0.0)]
    path = tmp_path / "out.jsonl"
    path.write_text(json.dumps({"id": "0", "prompt_ids": [], "meta": {}, "samples": samples}) + "\n")
    write_settings(settings_path(path), {})
    with open_output(path, {}, retry_failed=False) as output:
        assert "1 from before" in (summary := RunProgress(output, total_rows=2).summary())
    assert "mean reward 0.500" in summary
    assert outcomes(path)["0"].prompt is None
    [refused] = Rollouts(rows_of(path), {}, needs_temperature=False)
    assert "has no prompt" in refused.message
