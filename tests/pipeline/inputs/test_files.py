"""Input files as people have them, and output files as their tools read them."""

import datetime
import gzip
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Failure, InvalidRequest, Sampling
from pipeline.cli.terminal import printable
from pipeline.inputs import text as json_rows
from pipeline.inputs.prompts import ChatFormat, Rows
from tests.support.processes import rollstream

RECORDS = [
    {"prompt": "007", "answer": "1"},
    {"prompt": ' café, "so"; then\nmore ', "answer": "0.50"},
]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
QUOTED = '" café, ""so""; then\nmore "'
CSV = f"prompt,answer\n007,1\n{QUOTED},0.50\n"
FORMS = {
    "a.jsonl": JSONL,
    "blank.jsonl": f"\n{JSONL}\n\n".replace('"prompt"', '" Prompt"').replace('"answer"', '"ANSWER"'),
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=1),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "a.csv": CSV,
    "semicolons.csv": f"sep=;\nQuestion ; Answer\n007;1\n;\n{QUOTED};0.50\n",
    "title.csv": f"Problem,,\n\nPROMPT,answer,\n007,1,\n,,\n{QUOTED},0.50,",
    "spaced.csv": f"answer, prompt\n1, 007\n0.50, {QUOTED}\n",
    "spaced-but-for-quotes.csv": f'id, prompt, answer\n0,"007", 1\n1,{QUOTED}, 0.50\n',
    "a.tsv": f"prompt\tanswer\n007\t1\n{QUOTED}\t0.50\n",
    "sheet.txt": f"prompt\tanswer\n007\t1\n{QUOTED}\t0.50\n",
    "no-suffix": CSV,
}


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, column=None, encoding=None):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = Rows(str(tmp_path / name), Sampling(), column, ChatFormat(), encoding)
        found = {
            row.id: row.message
            if isinstance(row, Failure)
            else {"prompt": row.job["prompt"], **row.job["meta"]}
            for row in rows
        }
        assert len(found) == rows.count
        return found

    return read


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_as_the_clean_file(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        for newline in ("\n", "\r\n", "\r"):
            body = FORMS[name].replace("\n", newline).encode(encoding)
            named = None if encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32") else encoding
            assert (
                read(name, body, encoding=named)
                == read(f"{name}.gz", gzip.compress(body), encoding=named)
                == dict(zip("01", RECORDS, strict=True))
            )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "prompt", ["hi.", "£5.", "¿Qué año?", "ÀÉÎÕÜ", "你好", "😊👍", "\x1b[31mé\x1b[0m", "# coding: cp1252 é"]
)
def test_unicode_is_never_taken_for_another_encoding(read, prompt, encoding):
    assert read("a.txt", f"{prompt}\n".encode(encoding)) == {"0": {"prompt": prompt}}


@pytest.mark.parametrize("stray", [b"\xe9", b"\0"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\na?\n2 ÷ 3\n"),
        ("a.csv", "prompt\na?\n2 ÷ 3\n"),
        ("a.jsonl", '\n{"prompt": "a?"}\n{"prompt": "2 ÷ 3"}\n'),
    ],
)
def test_a_stray_byte_costs_only_its_row(read, name, content, stray):
    bad, good = read(name, content.encode().replace(b"?", stray)).values()
    assert (bad[:7], "--encoding" in bad, good) == ("line 2:", True, {"prompt": "2 ÷ 3"})


def test_a_byte_order_mark_is_no_part_of_a_prompt(read):
    assert read("a.txt", "a\n".encode("utf-8-sig"), encoding="utf-8") == {"0": {"prompt": "a"}}


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        ("hi、", "shift_jis"),
        ("こんにちは、 world " * 200, "shift_jis"),
        ("こんにちは、世界 " * 200, "utf-16-le"),
        ("café, 5 €", "cp1252"),
    ],
    ids=range(4),
)
def test_another_encoding_is_refused_until_it_is_named(read, prompt, encoding):
    content = f"{prompt}\n".encode(encoding)
    with pytest.raises(InvalidRequest, match="--encoding"):
        read("a.txt", content)
    assert read("a.txt", content, encoding=encoding) == {"0": {"prompt": prompt}}


@pytest.mark.slow
def test_parquet_and_datasets(read, tmp_path):
    from datasets import Dataset, DatasetDict

    dated = [{**record, "day": datetime.date(2020, 1, 2)} for record in RECORDS]
    pq.write_table(pa.Table.from_pylist(dated), tmp_path / "a.parquet")
    assert read("a.parquet")["1"] == {**RECORDS[1], "day": "2020-01-02"}
    DatasetDict(train=Dataset.from_list(RECORDS[:1]), test=Dataset.from_list(RECORDS)).save_to_disk(
        tmp_path / "set"
    )
    assert list(read("set:test").values()) == RECORDS
    with pytest.raises(InvalidRequest, match="train, test"):
        read("set")


def test_text_is_one_prompt_a_line(read):
    assert list(read("a.txt", 'question\n\n  "a", b \r\n{"c": 1}').values()) == [
        {"prompt": text} for text in ("question", '  "a", b ', '{"c": 1}')
    ]


def test_quotes_and_commas_that_are_text(read):
    assert read("a.tsv", 'id\tprompt\na\t"Hi" she said\n') == {"a": {"prompt": '"Hi" she said'}}
    assert read("a.csv", "prompt\none, two\n") == {"0": {"prompt": "one, two"}}
    assert read("c.csv", 'prompt,"The\nanswer",x\na,b,c\n') == {
        "0": {"prompt": "a", "the_answer": "b", "x": "c"}
    }
    assert read("b.txt", "text,x\na,b\n", "text") == {"0": {"prompt": "a", "x": "b"}}
    assert read("b.csv", 'prompt_ids,sampling\n"[1, 2]",\n') == {"0": {"prompt": [1, 2]}}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": \n{"prompt": "b"}'),
        ("a.jsonl", '{"prompt": "a", "x": "é"}\n\n'.encode() + b'{"prompt": "\xff"}\n{"prompt": "b"}'),
        ("a.jsonl", '{"prompt": "a"}\n\n'.encode("utf-8-sig") + b'{"prompt": "\xff"}\n{"prompt": "b"}'),
        ("a.json", '[\n{"prompt": "a"},\n{"prompt": oops},\n{"prompt": "b"},\n]'),
        ("a.csv", 'prompt,x\na,\n"open,\nb,\n'),
        ("a.csv", "prompt,x\na,\none,too,many\nb,\n"),
        ("a.csv", "prompt,x\na,\nHello, world,\nb,\n"),
        ("a.csv", "prompt,x\na,\n,no prompt\nb,\n"),
    ],
)
def test_a_bad_row_fails_alone_with_its_line(read, name, content):
    first, bad, last = read(name, content).values()
    assert (first["prompt"], bad[:7], last["prompt"]) == ("a", "line 3:", "b")


@pytest.mark.parametrize("prompt", ["1 + 1", [{"role": "user", "content": "1 + 1? Think first."}]])
def test_a_question_beside_a_chat_or_its_own_copy_is_meta(read, prompt):
    row = {"question": "1 + 1", "prompt": prompt}
    assert read("a.jsonl", json.dumps(row)) == {"0": row}


def test_ids_never_collide(read):
    found = read("a.jsonl", '{"id": 1, "prompt": "a"}\n{\n{"id": "1", "prompt": "b"}\n')
    assert (found["1"], "earlier row has the id '1'" in list(found.values())[2]) == ({"prompt": "a"}, True)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "question,problem,x\na,b,c\n", "--prompt-column: question, problem, x"),
        ("a.csv", "text,x\na,b\n", "--prompt-column.*text,x"),
        ("a.csv", "id,text,type\n1,a,fact\n2,b,question\n3,c,fact\n", "--prompt-column"),
        ("piped", "id,instruction\n1,a\n", "--prompt-column"),
        ("a.jsonl", '{"text": "a"}', "--prompt-column: text"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("a.csv", "prompt,réponse\na,b\n".encode("cp1252"), "line 1: .* --encoding"),
        ("a.jsonl", '{"question": [[{"role": "user", "content": "a"}]]}', "line 1: question: expected text"),
        ("a.jsonl", '{"problem": ["a", "b"]}', "line 1: problem: expected text"),
        ("a.jsonl", '{"prompt": "Solve:", "question": "1 + 1"}', "prompt or question could be"),
        ("a.jsonl", "", "no rows"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "cannot read"),
        ("a.parquet", b"PAR1\x15junk", "cannot read"),
        ("missing.jsonl", None, "No such file"),
    ],
)
def test_an_unusable_file_is_refused_with_the_cause(read, name, content, words):
    with pytest.raises(InvalidRequest, match=words):
        read(name, content)


@given(
    st.lists(
        st.dictionaries(st.text(max_size=2), st.lists(st.text('[]{},"\\\n a'), max_size=2), max_size=2),
        max_size=4,
    ),
    st.sampled_from([None, 1]),
)
@pytest.mark.slow
def test_an_array_is_cut_right_wherever_its_blocks_end(rows, indent):
    class Trickle:
        text = iter(json.dumps(rows, indent=indent))

        def read(self, _):
            return next(self.text, "")

    assert [record.fields for record in json_rows.read_values(Trickle())] == rows


@pytest.mark.parametrize("form", ["a.jsonl", "a.json", "a.csv"])
@pytest.mark.slow
def test_input_is_streamed(tmp_path, form):
    rows = [{"prompt": "x" * 4000}] * 5000
    text = {"a.json": json.dumps(rows), "a.jsonl": "\n".join(map(json.dumps, rows))}
    (tmp_path / form).write_text(text.get(form) or "prompt\n" + f"{rows[0]['prompt']}\n" * 5000)
    tracemalloc.start()
    count = sum(1 for _ in Rows(str(tmp_path / form), Sampling(), None, ChatFormat(), None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 6 << 20) == (5000, True)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "other"), [("out.jsonl", "b"), ("out.parquet", "b"), ("out.parquet", 2)])
def test_standard_input_in_and_a_file_that_pandas_and_datasets_load_out(tmp_path, name, other):
    import datasets
    import pandas

    rows = [{"prompt": "a", "answer": "007"}, {"prompt": ""}, {"prompt": "b", "answer": other}]
    command, out = ("run", "-", "-o", tmp_path / name, "--engine=stub", "--max-tokens=2"), tmp_path / name
    for words in ("3 rows (1 failed)", "3 from before"):
        assert words in rollstream(*command, input="\n".join(map(json.dumps, rows))).stderr
    kind = "json" if name.endswith("jsonl") else "parquet"
    frame = pandas.read_json(out, lines=True, dtype=False) if kind == "json" else pandas.read_parquet(out)
    loaded = getattr(datasets.Dataset, f"from_{kind}")(str(out), cache_dir=tmp_path / "cache").sort("id")
    assert (sorted(frame["id"]), len(loaded[0]["samples"][0]["logprobs"])) == (["0", "1", "2"], 2)
    assert loaded[0]["meta"] == ({"answer": "007"} if other == "b" else '{"answer": "007"}')
    assert loaded[1]["error"]["message"].startswith("line 2")


def test_text_cannot_drive_the_terminal(tmp_path):
    assert printable("a\x1b[2J\x9b\r\u202eé\n") == "a\\x1b[2J\\x9b\\r\\u202eé\n"
    row = json.dumps({"id": "[/red]\x1b[2J", "prompt": ""}) + '\n"good"'
    assert "[/red]\\x1b[2J" in rollstream("run", "-", "-o", "-", "--engine=stub", input=row).stderr
