"""The columns and flags that shape a chat."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import InvalidRequest, Sampling
from pipeline.cli.flags import chat_options
from pipeline.inputs.prompts import ChatFormat, Rows
from pipeline.protocol.samples import ChatOptions
from tests.support.processes import rollstream
from tests.support.training import task

QUESTION = [{"role": "user", "content": "3 + 4?"}]
ANSWERED = [*QUESTION, {"role": "assistant", "content": "It is 7."}]


def tool(name, **types):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [*QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "7"}]


@pytest.fixture
def read(tmp_path):
    def read(records, name="in.jsonl", **flags):
        path = tmp_path / name
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(records), path)
        else:
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        rows = Rows(str(path), Sampling(), None, ChatFormat(**flags), None)
        return [row.job if hasattr(row, "job") else row.message for row in rows]

    return read


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_jsonl_and_parquet_give_the_same_chat(read, column):
    records = [
        {column: calling("add", b=4, a=3), "tools": [tool("add", b="integer", a="integer")]},
        {
            column: calling("pad", z="x", a=0.5, b=1),
            "tools": [tool("pad", z="string", a="number"), tool("now")],
        },
    ]
    records[0]["chat_template_kwargs"] = {"enable_thinking": False}
    records[1]["chat_template_kwargs"] = {"reasoning_effort": "low"}

    def shown(jobs):
        return [[job["prompt"], job["tools"], job["chat_template_kwargs"]] for job in jobs]

    from_jsonl = shown(read(records))
    assert from_jsonl == [list(record.values()) for record in records]
    assert shown(read(records, "in.parquet")) == from_jsonl
    alone = shown(read(records[:1], "in.parquet"))  # the other rows of a struct leave no trace
    assert json.dumps(shown(read(records, "in.parquet"))[:1]) == json.dumps(alone)


def test_jsonl_is_taken_as_written(read):
    schema = {"z": {"default": None, "type": "number", "minimum": 1.0}, "a": {"type": "string"}}
    record = {"prompt": calling("f", z=None, a=2.0), "tools": [{"parameters": schema, "name": "f"}]}
    [job] = read([record])
    assert json.dumps({name: job[name] for name in record}) == json.dumps(record)


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_text_parts_in_a_file_are_in_the_prompt(read, name):
    from tests.support.scripted_model import byte_tokenizer, real_template
    from workers.text.chat import ChatRenderer

    parts = [{"type": "text", "text": "Name a river."}]
    [job] = read([{"messages": [{"role": "user", "content": parts}]}], name)
    for template in map(real_template, ("qwen3", "llama3_1")):
        text = ChatRenderer(byte_tokenizer(template), "model").render(job["prompt"], ChatOptions())
        assert "\nName a river.<|" in text


def test_json_text_is_taken_as_written_and_stays_in_meta(read):
    text = json.dumps([{"name": "f", "z": None, "a": 1.0}])
    [job] = read([{"prompt": QUESTION, "Tools": text}])
    assert (json.dumps(job["tools"]), job["meta"]) == (text, {"Tools": text})


def test_a_rows_variables_go_over_the_commands(read):
    options = ChatOptions(chat_template_kwargs={"a": 1, "b": 1})
    row = {"prompt": "3 + 4?", "chat_template_kwargs": {"b": 2}, "continue_final_message": "TRUE"}
    job, ids = read([row, {"prompt_ids": [1]}], options=options)
    assert (job["prompt"], job["chat_template_kwargs"]) == (QUESTION, {"a": 1, "b": 2})
    assert job["continue_final_message"] is True
    assert "chat_template_kwargs" not in ids


def test_a_bad_cell_fails_only_its_row(read):
    cells = [{"tools": "hammer"}, {"chat_template_kwargs": [1]}, {"continue_final_message": "perhaps"}, {}]
    *errors, good = read([{"prompt": QUESTION, **cell} for cell in cells])
    assert [error.split(": ")[1] for error in errors] == [name for cell in cells for name in cell]
    assert good["prompt"] == QUESTION


def test_the_system_column(read):
    own = [{"role": "system", "content": "Own."}, *QUESTION]
    records = [
        {"prompt": "3 + 4?", "System": "Row."},
        {"prompt": "3 + 4?"},
        {"prompt": own, "System": "Row."},
    ]
    first, second, clash = read(records, system_column="system", system="Default.")
    assert [first["prompt"][0]["content"], second["prompt"][0]["content"]] == ["Row.", "Default."]
    assert "has a system message" in clash
    assert "system: --system is given too" in read(records, system="Default.")[0]
    with pytest.raises(InvalidRequest, match="no column is 'rules'"):
        read(records, system_column="rules")


def test_an_outputs_token_ids_keep_their_meta(read):
    meta = {"system": "Be brief.", "tools": [tool("add")]}
    [job] = read([{"id": "a", "prompt_ids": [1], "samples": [], "meta": meta}])
    assert (job["prompt"], job["meta"]) == ([1], meta)


def test_binary_cells_are_text_if_they_are_utf8(read):
    [job] = read([{"id": b"k", "prompt": "é?".encode(), "answer": [b"7"], "blob": b"\xff"}], "in.parquet")
    assert (job["id"], job["prompt"], job["meta"]) == ("k", "é?", {"answer": ["7"], "blob": b"\xff"})


@pytest.mark.parametrize("column", ["system", "System Prompt"])
def test_a_system_column_is_used_without_a_flag(read, column):
    [job] = read([{"prompt": "3 + 4?", column: "Be brief."}], chat=True)
    assert job["prompt"] == [{"role": "system", "content": "Be brief."}, *QUESTION]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": QUESTION, "images": [{"bytes": "", "path": "a.png"}]}, "a.png': No such file"),
        ({"prompt": QUESTION, "Image": "tasks/django:latest"}, "need not see this column, rename it"),
        ({"prompt": QUESTION, "image": 7}, "not int; if the model need not see this column, rename it"),
        ({"prompt": "What is this?", "image": "data:image/png;base64,AAAA"}, "images needs --chat"),
        ({"prompt_ids": [1], "videos": ["a.mp4"]}, "videos: not supported"),
        ({"prompt_ids": [1], "system": "Be brief."}, "system: it needs a chat"),
        ({"prompt_ids": [1], "tools": [tool("add")]}, "tools: it needs a chat"),
        ({"prompt": "3 + 4?", "system": "Be brief."}, "system: it needs --chat"),
        ({"prompt": "3 + 4?", "tools": [tool("add")]}, "tools: it needs --chat"),
        ({"prompt": "3 + 4?", "continue_final_message": True}, "continue_final_message: it needs --chat"),
        ({"prompt": QUESTION, "system": "A.", "system_prompt": "B."}, "'system_prompt' has another"),
    ],
)
def test_what_the_model_would_miss_is_refused_by_name(read, row, words):
    with pytest.raises(InvalidRequest, match=f"line 1: .*{words}"):
        read([row])
    empty = {"images": [], "image": None, "system": "", "tools": "[]", "continue_final_message": False}
    refused, good = read([row, {"prompt": "3 + 4?", **empty}])
    assert (words in refused, good["prompt"]) == (True, "3 + 4?")


def test_train_skips_a_chat_that_ends_with_the_answer(tmp_path, capsys):
    rows = [{"messages": ANSWERED}, {"messages": ANSWERED, "continue_final_message": True}]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    [job] = task(input=str(tmp_path / "in.json")).training.jobs
    assert job["id"] == "1"
    assert "ends with the assistant's message" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "variables", "error"),
    [
        (None, None, "No such file"),
        (b"", None, "expected a Jinja template"),
        (b"\xff\xfe{\0", None, "not UTF-8"),
        (b"{{ messages }}", "{'a': 1}", "--chat-template-kwargs: expected JSON"),
        (b"{{ messages }}", "[]", "expected an object"),
    ],
)
def test_bad_flags_are_refused(tmp_path, content, variables, error):
    if content is not None:
        (tmp_path / "t.jinja").write_bytes(content)
    with pytest.raises(InvalidRequest, match=error):
        chat_options(tmp_path / "t.jinja", variables)


def test_a_template_from_a_windows_editor(tmp_path):
    (tmp_path / "t.jinja").write_bytes("\ufeff{{ messages }}\r\n".encode())
    assert chat_options(tmp_path / "t.jinja", None).chat_template == "{{ messages }}\n"


@pytest.mark.slow
def test_run_renders_with_the_flags_and_the_columns(tiny, tmp_path):
    row = {"prompt": "3 + 4?", "rules": "Be brief.", "tools": [tool("add")]}
    (tmp_path / "in.jsonl").write_text(json.dumps(row))
    template = "{{ sign }}{{ tools[0].function.name }}{% for m in messages %}|{{ m.content }}{% endfor %}"
    (tmp_path / "t.jinja").write_text(template)
    flags = ["--chat-template", tmp_path / "t.jinja", "--chat-template-kwargs", '{"sign": "#"}']
    flags += ["--system-column", "rules", "--max-tokens", "1", "--model", tiny(), "--cache-gib", "0.05"]
    rollstream("run", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", *flags)

    from workers.text.tokenizer import Tokenizer

    result = json.loads((tmp_path / "out.jsonl").read_text())
    assert result["prompt_ids"] == Tokenizer(tiny()).encode("#add|Be brief.|3 + 4?")
    assert result["meta"]["tools"] == row["tools"]
