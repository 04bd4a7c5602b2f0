"""Replies in each family's format, parsed whole and as they grow."""

import json
import random
import time

import pytest

from pipeline import InvalidRequest, Sample, Sampling
from pipeline.protocol.messages import GenerateJob
from pipeline.protocol.progress import read_records
from pipeline.protocol.samples import ChatOptions
from tests.support.scripted_model import real_template, save_scripted
from workers.engine.stop import StopChecker
from workers.engine.stub import StubEngine
from workers.rewards.builtin import last_number
from workers.roles.generate import Generate
from workers.text.replies import ReplyStream, check_tools, parse_reply
from workers.text.response_templates import after_thinking, read_response_template
from workers.text.tokenizer import Tokenizer

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "code": {"type": "string"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
FUNCTION = {"name": "forecast", "description": "Look ahead.", "parameters": PARAMETERS}
WITH_TOOLS = ChatOptions(tools=[{"type": "function", "function": FUNCTION}])
ARGUMENTS = {"city": "Zürich,\n  old town", "days": 3, "code": "8001"}
QUESTION = [{"role": "user", "content": "Will it rain?"}]

QWEN = {"special": ["<think>", "</think>", "<tool_call>", "</tool_call>"]}
LLAMA = {"special": ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"], "eos": "<|eot_id|>"}
FAMILIES = {
    "qwen2_5": {"special": QWEN["special"][2:]},
    "qwen3": QWEN,
    "qwen3_5_think": QWEN,
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "gptoss": {"special": ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"], "eos": "<|call|>"},
    "smollm2": {},
}
CALLERS = [name for name in FAMILIES if name != "smollm2"]
THINKERS = ("qwen3", "qwen3_5_think", "gptoss")
CALL = '<tool_call>\n{"name": "forecast", "arguments": {"days": 3}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=forecast>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: save_scripted(tmp_path_factory.mktemp(name), [], real_template(name), **tokens)
        for name, tokens in FAMILIES.items()
    }


@pytest.fixture(scope="module")
def tokenizers(folders):
    return {name: Tokenizer(folder) for name, folder in folders.items()}


def drawn(tokenizer, text, finish_reason="stop", **sampling):
    ids = tokenizer.encode(text)
    text = StopChecker(tokenizer, [], Sampling(**sampling)).text(ids)
    return Sample(token_ids=ids, text=text, finish_reason=finish_reason)


def parse(tokenizer, text, options=WITH_TOOLS, finish_reason="stop", messages=QUESTION):
    """Parse a reply, and check that it streams to the same, a character at a time and in larger pieces."""
    prompt_ids = tokenizer.encode_prompt(messages, options)
    sample = drawn(tokenizer, text, finish_reason)
    whole = parse_reply(tokenizer, prompt_ids, sample, options)
    for size in (1, 7):
        stream = ReplyStream(tokenizer, prompt_ids, options, Sample())
        pieces = [stream.read(Sample(), sample.text[i : i + size]) for i in range(0, len(sample.text), size)]
        pieces.append(stream.read(sample, ""))
        for name in ("content", "reasoning_content"):
            assert "".join(piece.get(name) or "" for piece in pieces) == (whole.get(name) or ""), text
        assert pieces[-1].get("tool_calls") == whole.get("tool_calls")
    return whole


def calls(reply):
    functions = [call["function"] for call in reply.get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@pytest.mark.parametrize("family", CALLERS)
def test_what_a_template_writes_is_parsed_back(tokenizers, family):
    tokenizer = tokenizers[family]
    count = 2 if family.startswith("qwen") else 1
    call = {"type": "function", "function": {"name": "forecast", "arguments": ARGUMENTS}}
    turn = {"role": "assistant", "content": "Let me look." * (count - 1), "tool_calls": [call] * count}
    if family in THINKERS:
        turn["thinking" if family == "gptoss" else "reasoning_content"] = "Clouds.\nAsk."
    prompt = tokenizer.render_chat(QUESTION, WITH_TOOLS)
    rendered = tokenizer.render_chat([*QUESTION, turn], WITH_TOOLS, add_generation_prompt=False)
    assert rendered.startswith(prompt)

    reply = parse(tokenizer, rendered.removeprefix(prompt).rstrip())

    assert calls(reply) == [("forecast", ARGUMENTS)] * count
    assert reply["content"] == (turn["content"] or None)
    assert reply.get("reasoning_content") == ("Clouds.\nAsk." if family in THINKERS else None)
    assert len({call["id"] for call in reply["tool_calls"]}) == count


def test_channels(tokenizers):
    analysis = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
    reply = parse(tokenizers["gptoss"], analysis + "<|channel|>final<|message|>No.")
    assert reply == {"role": "assistant", "reasoning_content": "Hmm.", "content": "No."}
    reply = parse(tokenizers["gptoss"], analysis * 2 + "<|channel|>final <|constrain|>json<|message|>{}")
    assert reply == {"role": "assistant", "reasoning_content": "Hmm.Hmm.", "content": "{}"}
    call = '<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>{"days": 3}<|call|>'
    assert calls(parse(tokenizers["gptoss"], analysis + call)) == [("forecast", {"days": 3})]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen2_5", "Well. " + CALL.replace("3}", "3")),
        ("qwen2_5", CALL + "\n<tool_call>[1]</tool_call>"),
        ("qwen2_5", CALL.replace("3", "NaN")),
        ("qwen2_5", CALL.replace("3", r'"\ud800"')),
        ("qwen2_5", CALL.replace('"name"', '"nome"')),
        ("qwen2_5", CALL.replace('{"days": 3}', "3")),
        ("qwen2_5", "<tool_call>" + "[" * 3000),
        ("qwen3_5_think", XML_CALL.replace("</parameter>", "")),
        ("llama3_1", '{"name": "Ada", "born": 1815}'),
        ("gptoss", "<|channel|>commentary to=functions.forecast<|message|>{days"),
    ],
    ids=lambda value: value[:14],
)
def test_a_malformed_call_is_text(tokenizers, family, text):
    reply = parse(tokenizers[family], "</think>" * (family == "qwen3_5_think") + text)
    assert reply == {"role": "assistant", "content": text}


def test_a_call_without_its_arguments_key_loses_nothing(tokenizers):
    assert calls(parse(tokenizers["qwen3"], '<tool_call>{"name": "f"}</tool_call>')) == [("f", {})]
    for family, text in (
        ("qwen3", '<tool_call>{"name": "f", "days": 3}</tool_call>'),
        ("llama3_1", '{"name": "Al"}'),
    ):
        assert parse(tokenizers[family], text) == {"role": "assistant", "content": text}


def xml_call(**arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=forecast>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("So:\n```\n<function=f>\n<parameter=days>\n4\n</parameter>\n</function>\n```\nOK\n", ""),
        ("```xml\n<function=f>\n</function>\n<function=g>\n</function>\n```\n", ""),
        ("Format:\n<function=name> opens a call.\n", ""),
        ("", "\nI closed it with </parameter></function>"),
    ],
)
@pytest.mark.parametrize("call", [XML_CALL, XML_CALL.removeprefix("<tool_call>\n")])
def test_prose_about_xml_calls_leaves_the_real_one_whole(tokenizers, before, call, after):
    reply = parse(tokenizers["qwen3_5_think"], f"</think>\n{before}{call}{after}")
    assert (reply["content"], calls(reply)) == ((before + after).strip(), [("forecast", {"days": 3})])


def json_call(family, arguments):
    call = json.dumps({"name": "forecast", "arguments": arguments})
    header = "<|channel|>commentary to=functions.forecast<|message|>"
    return {"llama3_1": call, "gptoss": header + json.dumps(arguments)}.get(
        family, f"<tool_call>\n{call}\n</tool_call>"
    )


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Place"}, '{"x": "1"}', {"x": "1"}),
        ({"allOf": [{"$ref": "#/$defs/Count"}]}, "5", 5),
        ({"anyOf": [{"items": {}}, {"type": "null"}]}, "[1, 's']", [1, "s"]),
        ({"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]}, "None", None),
        ({"enum": [1, 2.5]}, "2.5", 2.5),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"const": True}, "True", True),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, "[1, 2,]", "[1, 2,]"),
        ({"type": "string"}, " 5", " 5"),
        ({"$ref": "#/$defs/Loop"}, "5", "5"),
        ({"$ref": "#/$defs/Missing"}, "5", "5"),
    ],
    ids=str,
)
def test_an_xml_parameter_gets_the_type_of_its_schema(tokenizers, schema, text, value):
    definitions = {
        "Place": {"type": "object"},
        "Count": {"type": "integer"},
        "Loop": {"$ref": "#/$defs/Loop"},
    }
    parameters = {"type": "object", "properties": {"p": schema}, "$defs": definitions}
    options = ChatOptions(tools=[{"type": "function", "function": FUNCTION | {"parameters": parameters}}])
    [call] = parse(tokenizers["qwen3_5_think"], "</think>" + xml_call(p=text), options)["tool_calls"]
    assert call["function"]["arguments"] == json.dumps({"p": value})


@pytest.mark.parametrize("family", ["qwen3", "llama3_1", "gptoss"])
def test_json_arguments_are_as_the_model_wrote_them(tokenizers, family):
    arguments = {"days": "5", "code": 8001, "city": f'a"; \\ <think></think><|end|>{CALL}'}
    reply = parse(tokenizers[family], json_call(family, arguments))
    assert (calls(reply), reply["content"]) == ([("forecast", arguments)], None)


@pytest.mark.parametrize(
    "value",
    [
        "a </parameter> b",
        "a\n</parameter>\nb",
        "</parameter>",
        "</tool_call>",
        "</function>\n</tool_call>",
        "<tool_call> <parameter=x> </think>",
        f"Write\n{xml_call(a=1, b=2)}\nto call.",
    ],
)
def test_an_xml_argument_may_hold_delimiters(tokenizers, value):
    reply = parse(
        tokenizers["qwen3_5_think"], f"</think>{xml_call(code=value, days=3)}\n{xml_call(city=value)}"
    )
    assert calls(reply) == [("forecast", {"code": value, "days": 3}), ("forecast", {"city": value})]
    assert reply["content"] is None


@pytest.mark.parametrize(
    ("family", "call"), [("qwen3", CALL), ("qwen3_5_think", XML_CALL)], ids=["json", "xml"]
)
class TestTags:
    def parse(self, tokenizers, family, text, **options):
        reply = parse(tokenizers[family], "<think>" * (family == "qwen3") + text, **options)
        return reply.get("reasoning_content"), reply["content"], calls(reply)

    def test_prose_may_name_the_tags_of_a_call(self, tokenizers, family, call):
        prose = "I put it in <tool_call></tool_call>, as in `<tool_call>{...}` or `<tool_call><function=f>`:"
        parsed = self.parse(tokenizers, family, f"{prose}</think>{prose}\n{call}\nSee </tool_call>.")
        assert parsed == (prose, f"{prose}\n\nSee </tool_call>.", [("forecast", {"days": 3})])

    def test_the_answer_may_name_the_thinking_tags(self, tokenizers, family, call):
        for answer in "Use <think> to begin.", "<think> opens it, and </think> ends it.":
            assert self.parse(tokenizers, family, f"Hmm.</think>\n\n{answer}") == ("Hmm.", answer, [])

    def test_calls_that_end_the_turn_end_the_thinking(self, tokenizers, family, call):
        thought = f"A <tool_call> like {call} will do."
        parsed = self.parse(tokenizers, family, f"{thought}\n{call}\n{call}\n")
        assert parsed == (thought, None, [("forecast", {"days": 3})] * 2)

    def test_other_calls_in_the_thinking_are_thoughts(self, tokenizers, family, call):
        thought = f"Perhaps\n{call}"
        assert self.parse(tokenizers, family, f"{thought}</think>No.") == (thought, "No.", [])
        assert self.parse(tokenizers, family, thought, finish_reason="length") == (thought, "", [])
        for thought in f"{call} or not", call.replace("3", "3</parameter>}")[:-30].strip():
            assert self.parse(tokenizers, family, thought) == (thought, "", [])


LLAMA_CALL = '{"name": "forecast", "parameters": {"days": 3}}'


@pytest.mark.parametrize(
    ("family", "text", "count"),
    [
        ("llama3_1", f"{LLAMA_CALL}; {LLAMA_CALL};{LLAMA_CALL};", 3),
        ("llama3_1", "<|python_tag|>" + LLAMA_CALL.replace("parameters", "arguments"), 1),
        ("llama3_2", f'{{"type": "function", "function": {LLAMA_CALL}}}', 1),
        ("qwen3", CALL.removesuffix("</tool_call>"), 1),
        ("qwen3_5_think", "</think>" + XML_CALL.removesuffix("</tool_call>"), 1),
        ("qwen3_5_think", "</think>" + XML_CALL.removeprefix("<tool_call>"), 1),
        ("qwen3_5_think", "</think>" + XML_CALL.replace("\n", "") * 2, 2),
        ("gptoss", ' to=functions.forecast<|channel|>commentary <|constrain|> json<|message|>{"days": 3}', 1),
        ("gptoss", 'to=functions.forecast <|channel|>commentary json<|message|>{"days": 3}<|end|>', 1),
        ("gptoss", '<|channel|>analysis to=functions.forecast code<|message|>{"days": 3}', 1),
        ("gptoss", '<|channel|>commentary to=forecast<|constrain|>json<|message|>{"days": 3}<|return|>', 1),
    ],
    ids=lambda value: str(value)[:14],
)
def test_each_form_of_a_call_that_a_family_writes(tokenizers, family, text, count):
    reply = parse(tokenizers[family], text)
    assert (calls(reply), reply["content"]) == ([("forecast", {"days": 3})] * count, None)


@pytest.mark.parametrize(
    ("name", "opener", "closer"),
    [
        ("gemma4", "<|channel>thought\n", "\n<channel|>"),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]"),
        ("glm4moe", "\n<think>", "</think>\n"),
        ("laguna_v4", "", "</think>"),
    ],
)
def test_the_thinking_of_other_families(tmp_path, name, opener, closer):
    special = ["<|channel>", "<channel|>", "[THINK]", "[/THINK]"]
    tokenizer = Tokenizer(save_scripted(tmp_path, [], real_template(name), special))
    text = f"{opener}Maybe 5.{closer}No."
    assert parse(tokenizer, text, ChatOptions()) == {
        "role": "assistant",
        "reasoning_content": "Maybe 5.",
        "content": "No.",
    }
    assert after_thinking(drawn(tokenizer, text).text).strip() == "No."


def test_a_graded_answer_may_name_the_thinking_tags():
    answer = "12, with no <think> and no `</think>`."
    assert after_thinking(f"<think>15</think>{answer}") == answer
    assert after_thinking(answer, has_thought=True) == answer
    assert after_thinking("<think>15</think>12\n<think>or 13") == after_thinking("Well. <think>12") == ""


def test_text_streams_on_behind_a_named_tag(tokenizers):
    tokenizer = tokenizers["qwen3"]
    stream = ReplyStream(tokenizer, tokenizer.encode_prompt(QUESTION, WITH_TOOLS), WITH_TOOLS, Sample())
    pieces = [stream.read(Sample(), piece) for piece in f"<think>Is it {CALL}?</think>No <tool_call> now."]
    assert "".join(piece.get("content", "") for piece in pieces) == "No <tool_call> now."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "opening", "units"),
    [
        ("qwen3", "", [" ", "word ", "<tool_call>", CALL]),
        ("qwen3", "<think>", ["<tool_call>", '<tool_call>{"', "<tool_call>{</tool_call>", CALL]),
        ("qwen3", "<tool_call>{", ['"</tool_call>', '""']),
        ("qwen3_5_think", "", ["\n<function=f>", XML_CALL]),
        ("qwen3_5_think", "</think><tool_call>", [" "]),
        (
            "qwen3_5_think",
            "<function=f><parameter=a>",
            [" ", "<function=", "</parameter>", "</parameter></function>"],
        ),
        ("llama3_1", "", [" ", LLAMA_CALL + ";"]),
        ("gptoss", "", ["to=", "<|end|>"]),
    ],
    ids=lambda value: str(value)[:14],
)
def test_processor_time_is_linear_in_the_reply(tokenizers, family, opening, units):
    tokenizer = tokenizers[family]
    prompt_ids = tokenizer.encode_prompt(QUESTION, WITH_TOOLS)

    def seconds(text):
        start = time.process_time()
        stream = ReplyStream(tokenizer, prompt_ids, WITH_TOOLS, Sample())
        for index in range(0, len(text), 64):
            stream.read(Sample(), text[index : index + 64])
        stream.read(Sample(finish_reason="stop"), "")
        return time.process_time() - start

    for unit in units:
        short, long = (seconds(opening + unit * (size // len(unit))) for size in (8_000, 128_000))
        assert long < 64 * max(short, 0.002), unit  # 16 times if linear, and 256 if quadratic


def test_a_call_that_was_cut_off_is_text(tokenizers):
    text = XML_CALL.removesuffix("\n</function>\n</tool_call>")
    reply = parse(tokenizers["qwen3_5_think"], f"Hmm.</think>{text}", finish_reason="length")
    assert reply == {"role": "assistant", "reasoning_content": "Hmm.", "content": text}


def test_without_tools_and_reasoning_the_content_is_the_text(tokenizers):
    text = f" Call this:\n{CALL}\n"
    assert parse(tokenizers["qwen3"], text, ChatOptions()) == {"role": "assistant", "content": text}


def test_the_prompt_decides_where_a_reply_begins(tokenizers):
    reply = parse(tokenizers["qwen3_5_think"], "Still unsure", finish_reason="length")
    assert (reply["reasoning_content"], reply["content"]) == ("Still unsure", "")
    no_thinking = ChatOptions(chat_template_kwargs={"enable_thinking": False})
    assert parse(tokenizers["qwen3_5_think"], "No.", no_thinking) == {"role": "assistant", "content": "No."}
    prefilled = [*QUESTION, {"role": "assistant", "content": "Well, " * 40 + "it is"}]
    reply = parse(tokenizers["qwen3"], " dry.", ChatOptions(continue_final_message=True), messages=prefilled)
    assert reply == {"role": "assistant", "content": " dry."}


def test_call_ids_are_a_function_of_the_draw(tokenizers):
    def call_id(text, **options):
        return parse(tokenizers["qwen3"], text, **options)["tool_calls"][0]["id"]

    other_question = [{"role": "user", "content": "Snow?"}]
    assert call_id(CALL) == call_id(CALL)
    assert len({call_id(CALL), call_id(CALL + "\n"), call_id(CALL, messages=other_question)}) == 3


@pytest.mark.parametrize("family", CALLERS)
def test_any_text_streams_to_its_whole_reply(tokenizers, family):
    pieces = [*FAMILIES[family]["special"], CALL, XML_CALL, " ", "\n", "a", "é", "<", "{", "}", "analysis"]
    pieces += ["final", " to=functions.f", "<|start|>assistant", '{"name": "f", "parameters": {}}']
    pieces += ["`", ";", '"', "<function=f>", "</function>", "<|channel|>analysis<|message|>", " " * 300]
    rng = random.Random(0)
    for _ in range(40):
        text = "".join(rng.choices(pieces, k=rng.randrange(9)))
        parse(tokenizers[family], text, finish_reason=rng.choice(["stop", "length"]))


def test_a_successor_streams_on_where_a_worker_stopped(tokenizers):
    tokenizer = tokenizers["qwen3"]
    engine = StubEngine()
    engine.tokenizer = tokenizer
    text = f"<think>\nOne two.\n</think>\n\nThree four.\n{CALL}"
    ids = tokenizer.encode(text)
    fields = {"id": "a", "prompt_ids": tokenizer.encode_prompt(QUESTION, WITH_TOOLS), "watcher": "0" * 32}
    saved = b""
    for length in range(1, len(ids) + 1):  # each token comes from another worker
        job = GenerateJob(**fields, tools=WITH_TOOLS.tools, parse_replies=True)
        log = Generate(engine).resume(job, saved)
        job.samples = job.samples or [Sample()]
        job.samples[0].token_ids = ids[:length]
        job.samples[0].finish_reason = "stop" if length == len(ids) else None
        saved += log.next_record()
    streamed = GenerateJob(**fields)
    for record in read_records(saved):
        record.apply(streamed)
    assert streamed.samples[0].reply == parse(tokenizer, text)


def test_thinking_tags_stay_in_the_text(tokenizers):
    said = "<think> hmm 3</think>7<|im_start|>"
    text = drawn(tokenizers["qwen3"], said).text
    assert text == "<think> hmm 3</think>7"
    assert last_number([text], answer=["7"]) == [1]
    assert drawn(tokenizers["qwen3"], said, skip_special_tokens=False).text == said


def test_a_users_templates(folders, tmp_path):
    tokenizer = Tokenizer(folders["smollm2"])
    with pytest.raises(InvalidRequest, match="--response-template"):
        check_tools(tokenizer, WITH_TOOLS)
    options = ChatOptions(tools=WITH_TOOLS.tools, chat_template=real_template("qwen2_5"))
    assert calls(parse(tokenizer, CALL, options)) == [("forecast", {"days": 3})]

    fields = {
        "thinking": {"open": "(", "close": ")"},
        "content": {"open": "SAY ", "close": "."},
        "tool_calls": {"open": "DO ", "content": "python-call-list"},
    }
    file = tmp_path / "reply.json"
    file.write_text(json.dumps({"start_anchor": "assistant\n", "fields": fields}))
    tokenizer.use_response_template(read_response_template(str(file)))
    reply = parse(tokenizer, "(hmm)SAY wait.DO [forecast(days=3)]", options)
    assert (reply["reasoning_content"], reply["content"]) == ("hmm", "wait")
    assert calls(reply) == [("forecast", {"days": 3})]
    assert parse(tokenizer, "DO [forecast(", options) == {"role": "assistant", "content": "[forecast("}


def test_a_checkpoints_own_template(tmp_path):
    folder = save_scripted(tmp_path, [], real_template("qwen3"), special=["<hush>", "</hush>"])
    file = tmp_path / "tokenizer_config.json"
    fields = {"thinking": {"open": "<hush>", "close": "</hush>"}, "content": {"close": "<|im_end|>"}}
    template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"response_template": template}))
    reply = parse(Tokenizer(folder), "<hush>3</hush>7", ChatOptions())
    assert reply == {"role": "assistant", "reasoning_content": "3", "content": "7"}


def test_a_known_format_is_read_the_same_in_a_checkpoint_that_has_a_template_for_it(tmp_path):
    folder = save_scripted(tmp_path, [], real_template("qwen3_coder"))
    file = tmp_path / "tokenizer_config.json"
    fields = {"tool_calls": {"open": "<tool_call>", "close": "</tool_call>"}, "content": {}}
    template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"response_template": template}))
    reply = parse(Tokenizer(folder), xml_call(code="  </tool_call>"))
    assert calls(reply) == [("forecast", {"code": "  </tool_call>"})]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{", "Expecting"),
        ("[]", "must be a dict"),
        ('{"fields": {"content": {}}}', "start_anchor"),
        ('{"start_anchor": "a", "fields": {"content": {"close_pattern": 3}}}', "pattern"),
        ('{"start_anchor": "a", "fields": {"answer": {}}}', "'answer'"),
        ('{"start_anchor": "a", "fields": {"tool_calls": {"content": "json"}}}', "needs 'open'"),
    ],
)
def test_a_bad_response_template_is_refused(tmp_path, text, problem):
    (tmp_path / "reply.json").write_text(text)
    with pytest.raises(InvalidRequest, match=f"--response-template .*reply.json: .*{problem}"):
        read_response_template(str(tmp_path / "reply.json"))
