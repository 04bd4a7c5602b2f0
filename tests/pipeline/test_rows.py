"""An outcome comes back whole from its row, in JSONL and in Parquet."""

import io

import pytest

from pipeline import Failure, Group, InvalidRequest, Sample, Sampling
from pipeline.inputs.source import Source
from pipeline.rows import encode_row, outcome_of, scan
from tests.support.outputs import CHAT, episode, write


def simple(id, prompt):
    samples = [Sample(token_ids=[4], text="4", reward=0, rewards={"accuracy": 0})]
    return Group(id=id, prompt=prompt, prompt_ids=[3], meta={"answer": "4"}, samples=samples)


FILES = {
    "texts": [simple("a", '["not", "a chat"]'), simple("ids", None)],
    "chats": [simple("a", CHAT), simple("b", CHAT[1:])],
    "mixed": [simple("a", '"quoted"'), simple("b", CHAT), episode()],
}


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
@pytest.mark.parametrize("kind", FILES)
def test_outcomes_come_back_whole_and_the_file_loads(tmp_path, name, kind):
    import datasets
    import pandas

    outcomes = [Failure("bad", "too_large", "line 1: no", {}), *FILES[kind]]
    write(tmp_path / name, outcomes[:-1])
    path = write(tmp_path / name, outcomes[-1:])  # resumed, so Parquet's rows are converted twice
    assert [outcome_of(record.fields) for record in Source(str(path))] == outcomes

    form = "json" if name.endswith("jsonl") else "parquet"
    frame = pandas.read_json(path, lines=True, dtype=False) if form == "json" else pandas.read_parquet(path)
    loaded = getattr(datasets.Dataset, f"from_{form}")(str(path), cache_dir=tmp_path / "cache")
    assert list(frame["id"]) == list(loaded["id"]) == [outcome.id for outcome in outcomes]
    assert loaded[2]["prompt"] == outcomes[2].prompt
    assert loaded[1]["samples"][0]["rewards"]["accuracy"] == 0


def test_parquet_has_a_column_for_every_field(tmp_path):
    group = episode()
    group.processor_kwargs = {"max_pixels": 4096}  # only a file of image jobs has their columns
    [record] = Source(str(write(tmp_path / "out.parquet", [group])))
    assert set(record.fields["samples"][0]) == set(Sample.model_fields)
    assert {*record.fields["sampling"], "seed"} == set(Sampling.model_fields)


@pytest.mark.parametrize(
    ("last", "is_torn"),
    [
        (b'{"i', True),
        (b'{"id": "b", "pro\0\0', True),
        (b'{"id":"b', True),
        (b'{"id": "b\n', False),
        (b"{x", False),
    ],
)
def test_every_reader_takes_the_same_last_line_for_torn(tmp_path, last, is_torn):
    path = write(tmp_path / "out.jsonl", [simple("a", "p")])
    first = encode_row(simple("a", "p").row())
    path.write_bytes(first + last)
    assert [record.is_torn for _, record in scan(io.BytesIO(first + last))] == [False, is_torn]
    assert [record.is_torn for record in Source(str(path))] == [False, is_torn]
    if is_torn:
        assert write(path, []).read_bytes() == first
    else:
        with pytest.raises(InvalidRequest, match="line 2 is not an output row"):
            write(path, [])


def test_an_added_column_joins_meta():
    assert outcome_of({**simple("a", "p").row(), "answer": "5"}).meta == {"answer": "5"}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"samples": None}, "not an output row"),
        ({"samples": ["text"]}, "samples: expected objects"),
        ({"samples": [{"token_ids": [1], "logprobs": []}]}, "0 logprobs for 1 token ids"),
        ({"sampling": {"temperature": -1}}, "temperature"),
        ({"meta": [1]}, "meta: expected an object"),
    ],
)
def test_a_damaged_row_names_its_field(change, words):
    with pytest.raises(InvalidRequest, match=words):
        outcome_of({**simple("a", "p").row(), **change})
