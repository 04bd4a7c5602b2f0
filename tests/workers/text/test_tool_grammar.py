import json
import random
from functools import cache

import jsonschema
import pytest
import transformers

from pipeline import Sample, Sampling
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import ToolChoice
from pipeline.protocol.samples import ChatOptions
from tests.support.grammars import accepts, allowed, matcher_for
from tests.support.scripted_model import byte_tokenizer, real_template
from workers.text.replies import parse_reply
from workers.text.tokenizer import Tokenizer
from workers.text.tool_grammar import constrain_calls

TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
CHANNELS = [f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")]
WORD = {"type": "string", "minLength": 1, "maxLength": 5}
SCHEMAS = {
    "add": {
        "type": "object",
        "properties": {
            "a": {"type": "integer", "minimum": 0, "maximum": 99},
            "unit": {"$ref": "#/$defs/unit"},
        },
        "required": ["a"],
        "additionalProperties": False,
        "$defs": {"unit": {"enum": ["m", "km"], "type": "string"}},
    },
    "find": {
        "properties": {
            "word": WORD,
            "code": {"type": "string", "pattern": r"^[A-Z]\d$"},
            "near": {"anyOf": [WORD, {"type": "null"}]},
            "at": {"oneOf": [{"type": "boolean"}, {"type": "array", "maxItems": 0}]},
            "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        },
        "required": ["word", "code"],
        "additionalProperties": False,
    },
    "wait": None,
}
OPTIONS = ChatOptions(
    tools=[
        {"type": "function", "function": {"name": name, "description": "", "parameters": schema or {}}}
        for name, schema in SCHEMAS.items()
    ]
)
JSON_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
BARE_CALL = '{"name": "add", "parameters": {"a": 1}}'
CHANNEL_CALL = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}'
# A template, its tags that are tokens, a call, what joins two calls, and what opens an answer
FORMATS = {
    "json": ("qwen3", TAGS, JSON_CALL, "\n", ""),
    "json spelled": ("qwen2_5", [], JSON_CALL, "\n", ""),
    "xml": ("qwen3_coder", TAGS[:2], XML_CALL, "\n", ""),
    "bare": ("llama3_1", [], BARE_CALL, "; ", ""),
    "channels": ("gptoss", CHANNELS, CHANNEL_CALL, None, "<|channel|>final<|message|>"),
    "unknown": ("gemma3", []),
}
KNOWN = [name for name in FORMATS if name != "unknown"]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def load(name):
        folder = tmp_path_factory.mktemp("format")
        loaded = byte_tokenizer(real_template(FORMATS[name][0]), special=FORMATS[name][1])
        loaded.save_pretrained(folder)
        config = transformers.LlamaConfig(vocab_size=len(loaded), eos_token_id=loaded.eos_token_id)
        config.save_pretrained(folder)
        tokenizer = Tokenizer(str(folder))
        return tokenizer, tokenizer.encode("<|start|>assistant" if name == "channels" else "<|assistant|>")

    return load


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.parametrize("choice", [ToolChoice(required=True), ToolChoice(required=True, name="find")])
@pytest.mark.slow
async def test_whatever_a_forced_call_allows_parses_as_calls_that_fit_their_schemas(load, name, choice):
    tokenizer, prompt = load(name)
    sampling = constrain_calls(tokenizer, Sampling(), OPTIONS, choice)
    chance = random.Random(0)
    for _ in range(6):
        matcher, tokens = await matcher_for(tokenizer, prompt, sampling), []
        while not tokenizer.stop_ids.intersection(tokens[-1:]):
            tokens.append(chance.choice(allowed(matcher)))
            matcher.advance(tokens[-1])
        reply = parse_reply(tokenizer, prompt, Sample(token_ids=tokens, finish_reason="stop"), OPTIONS)
        functions = [call["function"] for call in reply["tool_calls"]]
        assert not reply["content"]
        assert not choice.name or [function["name"] for function in functions] == [choice.name]
        for function in functions:
            jsonschema.validate(json.loads(function["arguments"]), SCHEMAS[function["name"]] or {"const": {}})


@pytest.mark.slow
@pytest.mark.parametrize("name", KNOWN)
async def test_each_choice_allows_its_replies_and_no_others(load, name):
    tokenizer, prompt = load(name)
    _, _, call, separator, header = FORMATS[name]
    replies = {"text": header + "Hi <b>.", "json": header + '{"n": 1}', "call": call}
    replies |= {"calls": call + (separator or "") + call, "wrong": call.replace("1", "100")}
    several = {"calls"} if separator else set()
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "additionalProperties": False}
    for sampling, choice, expected in [
        (Sampling(), ToolChoice(required=True), {"call", *several}),
        (Sampling(json_schema=schema), ToolChoice(required=True, parallel=False), {"call"}),
        (Sampling(), ToolChoice(parallel=False), {"text", "call"} | (set() if name == "bare" else {"json"})),
        (Sampling(json_schema=schema), None, {"json", "call", *several}),
    ]:
        sampling = constrain_calls(tokenizer, sampling, OPTIONS, choice)
        assert {
            key for key in replies if await accepts(tokenizer, prompt, sampling, replies[key])
        } == expected


@pytest.mark.parametrize("name", ["json", "json spelled", "xml"])
async def test_text_may_come_before_a_single_call(load, name):
    tokenizer, prompt = load(name)
    sampling = constrain_calls(tokenizer, Sampling(), OPTIONS, ToolChoice(parallel=False))
    assert await accepts(tokenizer, prompt, sampling, "Let me see.\n" + FORMATS[name][2])


def test_a_free_choice_needs_no_grammar(load):
    sampling = Sampling()
    assert constrain_calls(load("unknown")[0], sampling, OPTIONS, None) is sampling


@pytest.mark.parametrize(
    ("name", "parameters", "called", "reason"),
    [
        ("unknown", {}, "f", "tool_choice: there is no grammar for the format"),
        ("json", {}, "g", "tools has no 'g'"),
        ("json", {"type": "array"}, "f", "tool 'f' must be the schema of an object"),
        ("json", {"properties": {"a": {"not": {}}}}, "f", "tool 'f': the keyword 'not'"),
        ("xml", {"properties": {"a": {"type": "string", "format": "date"}}}, "f", "the keyword 'format'"),
        ("xml", {"properties": {"a": {"type": "string", "minLength": "x"}}}, "f", "must be integers"),
        ("xml", {"properties": {"a": {"$ref": "#/$defs/gone"}}}, "f", "not a valid schema"),
    ],
)
def test_a_choice_that_cannot_hold_is_refused(load, name, parameters, called, reason):
    options = ChatOptions(tools=[{"name": "f", "parameters": parameters}])
    with pytest.raises(InvalidRequest, match=reason):
        constrain_calls(load(name)[0], Sampling(), options, ToolChoice(required=True, name=called))
