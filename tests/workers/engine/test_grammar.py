import asyncio
import json
import re
import sys

import jsonschema
import pytest
import transformers

from pipeline import Sampling
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.samples import ChatOptions
from tests.support.engines import generate, native
from tests.support.grammars import accepts, allowed, matcher_for
from tests.support.models import ids, oracle
from tests.support.scripted_model import byte_tokenizer, real_template
from workers.engine import grammar
from workers.text.tokenizer import Tokenizer

CHAT = [{"role": "user", "content": "?"}]
YES_OR_NO = Sampling(choices=["yes", "no"])
WORD = {"type": "string", "maxLength": 6}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


SCHEMAS = [
    {"type": "boolean"},
    {"type": "integer"},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 300, "multipleOf": 7},
    {"type": "number", "minimum": 0.25, "maximum": 1.5},
    {"type": "string"},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"},
    {"type": "string", "format": "uuid"},
    {"type": ["string", "null"], "maxLength": 4},
    {"enum": ["größer", 'a "b"\n', 3, None, [1, {"a": 2}]]},
    {"const": {"end": "</s>"}},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 5},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    record(name=WORD, age=DIGIT),
    record(point=record(x=DIGIT, y=DIGIT), tags={"type": "array", "items": WORD, "maxItems": 3}),
    {**record(format=WORD, nullable=DIGIT), "required": [], "title": "Properties with the names of keywords"},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 1},
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=WORD)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    {"$ref": "#/$defs/node", "$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, DIGIT]})}},
]


@pytest.fixture(scope="module", params=[["<think>", "</think>"], [">\n", ">no"]], ids=["tokens", "spelled"])
def thinker(request, tmp_path_factory):
    """A tokenizer with fewer tokens than its model has logits. Its thinking tags are tokens, or are not."""
    folder = tmp_path_factory.mktemp("thinker")
    loaded = byte_tokenizer(real_template("qwen3"), pieces=request.param)
    loaded.save_pretrained(folder)
    transformers.LlamaConfig(vocab_size=333, eos_token_id=loaded.eos_token_id).save_pretrained(folder)
    return Tokenizer(str(folder))


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny())


@pytest.mark.slow
async def test_a_random_model_ends_in_valid_json_with_the_logprobs_of_a_plain_pass(tiny):
    model = tiny(max_position_embeddings=4096)  # a string without maxLength ends only by chance
    async with native(model, tokens=16384) as engine:
        groups = await asyncio.gather(
            *(generate(engine, ids(5), n=3, max_tokens=4000, json_schema=schema) for schema in SCHEMAS)
        )
    for schema, group in zip(SCHEMAS, groups, strict=True):
        for sample in group.samples:
            assert sample.finish_reason == "stop", schema
            jsonschema.validate(json.loads(sample.text), schema, format_checker=jsonschema.FormatChecker())
            assert sample.logprobs == pytest.approx(oracle(model, ids(5), sample.token_ids), abs=1e-3)


@pytest.mark.slow
async def test_a_grammar_that_is_too_much_fails_only_its_own_job(tiny):
    chain = "".join(f'r{index}: "a" r{index + 1}\n' for index in range(30_000))
    grammars = {
        f'start: <[5]> r0\n{chain}r30000: "b"': "too deeply",
        'start: a\na: a a | a a a | "x" | "y"': "too slow",  # ever more ways to parse it
    }
    async with native(tiny()) as engine:
        *errors, group = await asyncio.gather(
            *(generate(engine, ids(5), grammar=text, min_tokens=1500, max_tokens=1500) for text in grammars),
            generate(engine, ids(5), regex=r"[a-c]{40}\d"),
            return_exceptions=True,
        )
    for error, reason in zip(errors, grammars.values(), strict=True):
        assert isinstance(error, InvalidRequest)
        assert reason in str(error)
    assert re.fullmatch(r"[a-c]{40}\d", group.samples[0].text)


async def test_a_job_that_has_spent_its_time_fails(tokenizer, monkeypatch):
    monkeypatch.setattr(grammar, "_SECONDS_PER_TOKEN", 0)
    monkeypatch.setattr(grammar, "_SPARE_SECONDS", 1e-5)
    with pytest.raises(InvalidRequest, match="regex: too slow"):
        await matcher_for(tokenizer, [1], Sampling(regex="a*"), tokenizer.encode("a" * 20_000))


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"regex": r"\d+/\d"}, "12/3", "12/"),
        ({"choices": ["a", 'a "é/."\n', ""]}, 'a "é/."\n', 'a "é/x"\n'),
        ({"choices": ["a", ""]}, "", "b"),
        ({"choices": [f"label {number}" for number in range(5000)]}, "label 4999", "label 5000"),
        ({"grammar": 'start: "(" start ")" | "x"'}, "((x))", "((x)"),
        ({"grammar": 'root ::= "a" [0-9]+'}, "a12", "a"),
        ({"json_schema": {}}, '{"a": [1,2]}', '{"a":  1}'),
    ],
)
async def test_only_a_complete_answer_may_end(tokenizer, constraint, good, bad):
    assert await accepts(tokenizer, [1], Sampling(**constraint), good)
    assert not await accepts(tokenizer, [1], Sampling(**constraint), bad)


@pytest.mark.parametrize(
    ("sampling", "reason"),
    [
        ({"json_schema": record(a={"type": "string", "maxlength": 3})}, "'maxlength' is not supported"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "'uniqueItems' is not supported"),
        ({"json_schema": {"x-guidance": {"lenient": True}}}, "'x-guidance' is not supported"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"json_schema": {"items": {"$ref": "other.json"}}}, "must point into the schema"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"enum": [{"id": 2**53 + 1}]}}, "an integer in const or enum"),
        ({"grammar": "start: x\nx[temperature=0.1]: /a+/"}, "own temperature"),
        ({"regex": "(a"}, "regex: "),
        ({"grammar": "start: missing"}, "grammar: .*missing"),
        ({"grammar": "root ::= ("}, "neither Lark nor GBNF"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
)
async def test_a_constraint_that_cannot_hold_is_refused(tokenizer, sampling, reason):
    with pytest.raises(InvalidRequest, match=reason):
        await matcher_for(tokenizer, [1], Sampling(**sampling))


async def test_without_llguidance_the_error_names_the_extra(tokenizer, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(InvalidRequest, match=r"\.\[grammar\]"):
        await matcher_for(tokenizer, [1], YES_OR_NO)


async def test_stop_tokens_end_only_a_complete_answer_and_wait_for_min_tokens(tokenizer):
    a, dot = tokenizer.encode("a.")
    sampling = Sampling(regex="[a.]{1,3}", ignore_eos=True, stop_token_ids=[dot], min_tokens=2)
    masks = [set(allowed(await matcher_for(tokenizer, [1], sampling, [a] * count))) for count in range(4)]
    assert masks == [{a}, {a}, {a, dot}, {dot}]
    too_short = await matcher_for(tokenizer, [1], Sampling(regex="a", min_tokens=9), [a])
    assert set(allowed(too_short)) == tokenizer.stop_ids


async def test_a_constraint_starts_after_the_thinking(thinker):
    prompt = thinker.encode_prompt(CHAT)
    opened = prompt + thinker.encode("<think>\n")
    prefilled = prompt + thinker.encode("<think>\n" + "Well, " * 30)
    closed = thinker.encode_prompt(CHAT, ChatOptions(chat_template_kwargs={"enable_thinking": False}))
    for prompt_ids, text, expected in [
        (prompt, "yes", True),
        (prompt, "<think>Hm, </b>.</think>\n\nyes", True),
        (prompt, "<think>Hm.</think>yes", True),
        (prompt, "<think>Hm.</think>maybe", False),
        (prompt, "<think>yes", False),
        (prompt, "<think></think><think></think>yes", False),
        (opened, "Hm.</think>yes", True),
        (opened, "yes", False),
        (prefilled, "so.</think>yes", True),
        (prompt + thinker.encode("I say "), "<think></think>yes", False),
        (closed, "yes", True),
        (closed, "<think></think>yes", False),
    ]:
        assert await accepts(thinker, prompt_ids, YES_OR_NO, text) == expected, text


async def test_a_rebuilt_matcher_allows_the_same_tokens_and_all_have_text(thinker):
    prompt, tokens = thinker.encode_prompt(CHAT), thinker.encode("<think>a</think>\n\nyes")
    running = await matcher_for(thinker, prompt, YES_OR_NO)
    for count, token in enumerate(tokens):
        assert allowed(await matcher_for(thinker, prompt, YES_OR_NO, tokens[:count])) == allowed(running)
        assert all(thinker.decode([one], [], special=True) for one in allowed(running))
        running.advance(token)


async def test_no_token_ends_the_thinking_and_starts_the_answer_unchecked(thinker):
    prompt = thinker.encode_prompt(CHAT)
    matcher = await matcher_for(thinker, prompt, YES_OR_NO, thinker.encode("<think>a</think"))
    texts = {thinker.decode([token], []) for token in allowed(matcher)}
    assert ">" in texts
    assert ">no" not in texts
