"""Constraints and penalties on their way through flags, files of prompts and outputs."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import typer
from typer.testing import CliRunner

from pipeline import Group, InvalidRequest, Sample, Sampling
from pipeline.cli import flags
from pipeline.inputs.prompts import ChatFormat, Rows
from pipeline.launch.rollout import open_output
from pipeline.outputs.reading import read_outcomes
from pipeline.protocol.codec import decode, encode

SCHEMA = {"properties": {"z": {"const": None}, "a": {"enum": [1, 1.5, None]}}, "type": "object"}


def rows_of(path, rows, sampling):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return list(Rows(str(path), sampling, None, ChatFormat(), None))


def test_flags_and_recipes_give_dicts_and_lists(tmp_path):
    app, seen = typer.Typer(), []

    @app.command()
    @flags.from_models
    def command(sampling: Sampling, config_file: flags.ConfigFile = None):
        seen.append(sampling)

    (recipe := tmp_path / "a.toml").write_text('choices = ["a", "b"]\nlogit-bias = {7 = -1.5}')
    for arguments in (["--json-schema", json.dumps(SCHEMA)], ["--config", str(recipe)]):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert seen == [Sampling(json_schema=SCHEMA), Sampling(choices=["a", "b"], logit_bias={7: -1.5})]
    assert "--logit-bias: expected JSON" in str(CliRunner().invoke(app, ["--logit-bias", "{"]).exception)


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_only_the_sampling_column_constrains_a_row(tmp_path, name):
    rows = [
        {"prompt": "a", "choices": ["x"], "grammar": "g", "sampling": {"logit_bias": {"1": 2}}},
        {"prompt": "b", "sampling": {"json_schema": json.dumps(SCHEMA), "logit_bias": {"3": 4}}},
    ]
    first, second = (row.job for row in rows_of(tmp_path / name, rows, Sampling(regex="r")))
    assert first["sampling"] == Sampling(regex="r", logit_bias={1: 2})
    assert first["meta"] == {"choices": ["x"], "grammar": "g"}
    assert second["sampling"] == Sampling(json_schema=SCHEMA, logit_bias={3: 4})


def test_a_schema_that_a_struct_may_have_changed_is_refused(tmp_path):
    with pytest.raises(InvalidRequest, match="json_schema: store it as JSON text"):
        rows_of(
            tmp_path / "a.parquet",
            [{"prompt": "a", "sampling": {"json_schema": {"type": "null"}}}],
            Sampling(),
        )


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_an_output_resumes_and_keeps_every_field_and_a_schemas_order(tmp_path, name):
    samplings = [
        Sampling(json_schema=SCHEMA, logit_bias={7: -1.5}, thinking_budget=0, min_p=0.1, min_tokens=1),
        Sampling(choices=["a"], repetition_penalty=2, presence_penalty=1, frequency_penalty=-1),
        Sampling(regex="a"),
        Sampling(grammar='start: "a"'),
    ]
    sample = Sample(token_ids=[1, 2], kept_logmass=[0.5, 0], loss_mask=[1, 0])
    groups = [
        Group(id=str(id), prompt_ids=[1], sampling=one, samples=[sample]) for id, one in enumerate(samplings)
    ]
    for group in groups:
        with open_output(tmp_path / name, samplings[0].model_dump(mode="json"), retry_failed=False) as output:
            output.write(decode(encode(group), Group).row())
            output.finish()
    read = list(read_outcomes(str(tmp_path / name)))
    assert read == groups
    assert json.dumps(read[0].sampling.json_schema) == json.dumps(SCHEMA)


def test_an_output_of_an_earlier_release_resumes_only_without_the_newer_fields(tmp_path):
    def reopen(settings):
        return open_output(tmp_path / "out.jsonl", settings, retry_failed=False)

    with reopen({"temperature": 1.0}) as output:
        output.write(Group(id="a", prompt_ids=[1]).row())
    with pytest.raises(InvalidRequest, match="another regex"):
        reopen(Sampling(regex="a").model_dump(mode="json"))
    with reopen(Sampling().model_dump(mode="json")) as output:
        assert output.done == {"a"}
