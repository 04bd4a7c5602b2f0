"""The chat route with OpenAI's SDK, in front of a model that says a script."""

import json
from contextlib import asynccontextmanager

import httpx
import openai
import pytest

from pipeline.config import WorkerConfig
from pipeline.gateway import app
from pipeline.gateway.handlers import GatewayConfig
from pipeline.gateway.openai_chat import ChatRequest
from pipeline.gateway.run_client import RunClient
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import ToolChoice
from pipeline.protocol.samples import ChatOptions
from tests.support.processes import until
from tests.support.scripted_model import real_template, save_scripted
from tests.support.serving import serving, state
from workers.cli.build import build_engine
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CALL = ["<tool_call>", '\n{"name": "add", ', '"arguments": {"a": 3}}\n', "</tool_call>"]
SCRIPT = ["<think>", " hmm 3", "</think>", "\n\nLet me", " add.\n", *CALL]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
QUESTION = [{"role": "user", "content": "3 and 4?"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("scripted"), SCRIPT, real_template("qwen3"), special=TAGS)


def role_for(model):
    return Generate(build_engine(WorkerConfig(model=model, device="cpu", cache_gib=0.01)))


@asynccontextmanager
async def gateway_for(url, run, role, **options):
    async def has_worker():
        return (await state(url, run))["workers"]

    gateway = app.create(RunClient(url, run, max_jobs=16, **options), GatewayConfig(max_body=1 << 20))
    http = httpx.AsyncClient(transport=httpx.ASGITransport(gateway), base_url="http://gateway")
    async with serving(url, run, role), gateway.router.lifespan_context(gateway), http:
        await until(has_worker)
        yield http


@asynccontextmanager
async def chatting(url, run, role):
    async with gateway_for(url, run, role) as http:
        yield openai.AsyncOpenAI(
            base_url="http://gateway/v1", api_key="none", http_client=http
        ).chat.completions


async def test_a_tool_call_and_its_result(url, run, model):
    ask = {"model": "m", "messages": QUESTION, "tools": TOOLS}
    async with chatting(url, run, role_for(model)) as chat:
        [whole] = (await chat.create(**ask)).choices
        async with chat.stream(**ask, n=2) as stream:
            streamed = (await stream.get_final_completion()).choices
        [cut] = (await chat.create(**ask, max_tokens=7)).choices
        [unarmed] = (await chat.create(**ask, tool_choice="none")).choices
        [call] = whole.message.tool_calls
        ask["messages"] = [
            *QUESTION,
            whole.message,
            {"role": "tool", "tool_call_id": call.id, "content": "7"},
        ]
        second = await chat.create(**ask, extra_body={"return_token_ids": True})

    assert len(streamed) == 2
    for choice in (whole, *streamed):
        message = choice.message
        assert choice.finish_reason == "tool_calls"
        assert (message.reasoning_content, message.content) == ("hmm 3", "Let me add.")
        assert message.reasoning == "hmm 3"
        [one] = message.tool_calls
        assert (one.id, one.function.name, one.function.arguments) == (call.id, "add", '{"a": 3}')
    assert (cut.finish_reason, cut.message.tool_calls) == ("length", None)
    assert cut.message.content == "Let me add.\n" + "".join(CALL[:2])
    assert (unarmed.finish_reason, unarmed.message.content) == ("stop", "Let me add.\n" + "".join(CALL))
    prompt = role_for(model)._engine.tokenizer.decode(second.prompt_token_ids, [], special=True)
    assert json.dumps(TOOLS[0]) in prompt
    assert "".join(CALL) + "<|im_end|>\n<|im_start|>user\n<tool_response>\n7" in prompt
    assert second.choices[0].message.tool_calls[0].id != call.id


async def test_template_arguments_prefill_and_special_tokens(url, run, model):
    async with chatting(url, run, role_for(model)) as chat:

        async def ask(messages=QUESTION, max_tokens=4, **fields):
            return await chat.create(model="m", messages=messages, max_tokens=max_tokens, extra_body=fields)

        raw = await ask(skip_special_tokens=False)
        unthinking = await ask(chat_template_kwargs={"enable_thinking": False})
        prefill = [*QUESTION, {"role": "assistant", "content": "Yes.\n\nLet me"}]
        continued = await ask(prefill, 1, continue_final_message=True, add_generation_prompt=False)
        with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
            await ask(reasoning_effort="low")

    assert raw.choices[0].message.content == "<think> hmm 3</think>\n\nLet me"
    assert unthinking.usage.prompt_tokens == raw.usage.prompt_tokens + len(
        ["<think>", *"\n\n", "</think>", *"\n\n"]
    )
    assert continued.choices[0].message.content == " add.\n"


async def test_tokenize_gives_the_chat_routes_ids_under_the_operators_template(fake_url, run, model):
    template = "{{ a }}{{ b }}{{ reasoning_effort }}{{ documents[0].text }}{{ messages[0].content }}"
    options = ChatOptions(chat_template=template, chat_template_kwargs={"a": "A", "b": "lost"})
    body = {"messages": QUESTION, "add_special_tokens": False, "chat_template_kwargs": {"b": "B"}}
    body |= {"reasoning_effort": "low", "documents": [{"text": "D"}], "tools": TOOLS, "tool_choice": "none"}
    role = role_for(model)
    async with gateway_for(fake_url, run, role, chat_options=options) as http:
        chat = await http.post(
            "/v1/chat/completions", json=body | {"max_tokens": 1, "return_token_ids": True}
        )
        tokenized = await http.post("/tokenize", json=body)
        text = await http.post("/tokenize", json={"prompt": "ABlowD3 and 4?", "add_special_tokens": False})
    assert chat.json()["prompt_token_ids"] == tokenized.json()["tokens"] == text.json()["tokens"]


async def test_tools_are_refused_where_calls_cannot_be_parsed(url, run):
    async with chatting(url, run, Generate(StubEngine())) as chat:
        reply = await chat.create(model="m", messages=QUESTION, max_tokens=5)
        with pytest.raises(openai.BadRequestError, match="--response-template"):
            await chat.create(model="m", messages=QUESTION, tools=TOOLS)
    assert len(reply.choices[0].message.content) == 5


async def test_a_worker_takes_the_users_response_template(url, run, tmp_path):
    fields = {"reasoning_content": {"open_pattern": r"\A."}, "content": {}}
    (tmp_path / "reply.json").write_text(json.dumps({"start_anchor": "assistant:", "fields": fields}))
    engine = build_engine(WorkerConfig(engine="stub", response_template=str(tmp_path / "reply.json")))
    async with chatting(url, run, Generate(engine)) as chat:
        ask = {"model": "m", "messages": QUESTION, "max_tokens": 9, "seed": 1}
        [parsed] = (await chat.create(**ask)).choices
        [raw] = (await chat.create(**ask, extra_body={"skip_special_tokens": False})).choices
    assert parsed.message.reasoning_content == raw.message.content[1:].strip()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tool_choice", {"type": "allowed_tools"}),
        ("tool_choice", {"type": "function", "function": {"name": "unknown"}}),
        ("tools", [{"type": "web_search"}]),
        ("tools", [{"type": "function", "function": {}}]),
        ("tools", "add"),
        ("add_generation_prompt", False),
        ("add_special_tokens", True),
        ("chat_template", "{{ messages }}"),
        ("chat_template_kwargs", [1]),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, value):
    with pytest.raises(InvalidRequest, match=name):
        ChatRequest.parse({"messages": QUESTION, "tools": TOOLS, name: value}).sampling()


@pytest.mark.slow
async def test_a_format_and_a_named_tool_hold_the_reply_also_in_a_stream(fake_url, run, model):
    schema = {
        "type": "object",
        "properties": {"a": {"enum": [5]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    ask = {"model": "m", "messages": QUESTION, "max_tokens": 200, "logprobs": True}
    tools = [*TOOLS, {"type": "function", "function": {"name": "other", "parameters": schema}}]
    named = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "other"}}}
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    async with chatting(fake_url, run, role_for(model)) as chat:
        [answer] = (await chat.create(**ask, response_format=format)).choices
        chunks = [chunk.choices[0] async for chunk in await chat.create(**ask, **named, stream=True)]
    assert json.loads(answer.message.content) == {"a": 5}
    assert (answer.message.reasoning_content.strip(), min(answer.kept_logmass) < 0) == ("hmm 3", True)
    [call] = chunks[-1].delta.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("other", {"a": 5})
    assert len(chunks[-1].kept_logmass) == sum(len(chunk.logprobs.content) for chunk in chunks)


def test_tool_choice_and_parallel_tool_calls_become_one_choice():
    def calls(**fields):
        return ChatRequest.parse({"messages": QUESTION, "tools": TOOLS, **fields}).calls

    assert calls(tool_choice="auto") is calls(tool_choice="none", parallel_tool_calls=False) is None
    assert calls(tool_choice="required") == ToolChoice(required=True)
    assert calls(parallel_tool_calls=False) == ToolChoice(parallel=False)
    assert calls(tool_choice={"type": "function", "function": {"name": "add"}}).name == "add"
    with pytest.raises(InvalidRequest, match="no tools"):
        calls(tools=None, tool_choice="required")


def test_max_completion_tokens_wins_over_max_tokens():
    limits = [("max_tokens", 4), ("max_completion_tokens", 9)]
    for fields in (limits, reversed(limits)):
        assert ChatRequest.parse({"messages": QUESTION, **dict(fields)}).sampling().max_tokens == 9


async def test_a_chat_that_ends_with_the_assistant_gets_another_turn(fake_url, run):
    messages = [*QUESTION, {"role": "assistant", "content": "7"}]
    async with chatting(fake_url, run, Generate(StubEngine())) as chat:
        reply = await chat.create(model="m", messages=messages, max_tokens=5)
    assert reply.usage.completion_tokens == 5
