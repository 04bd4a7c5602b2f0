"""Messages and Responses in the gateway: what a request becomes, and the SDKs' view of the replies."""

import json

import httpx
import httpx2
import pytest

from pipeline import Group, Sample
from pipeline.gateway import app
from pipeline.gateway.anthropic_messages import AnthropicMessages
from pipeline.gateway.handlers import GatewayConfig
from pipeline.gateway.openai_chat import ChatRequest
from pipeline.gateway.openai_responses import OpenAIResponses
from tests.pipeline.gateway.test_chat import QUESTION, gateway_for, model, role_for  # noqa: F401
from tests.support.gateways import Finished, gateway, make_group

SCHEMA = {"type": "object"}
BODIES = {"messages": {"messages": QUESTION}, "responses": {"input": QUESTION}}
MESSAGES_TOOL = {"name": "add", "input_schema": SCHEMA}
RESPONSES_TOOL = {"type": "function", "name": "add", "parameters": SCHEMA}


def meaning(chat):
    return chat.messages, chat.chat_options, chat.sampling(), chat.calls


def test_both_apis_ask_what_the_chat_request_asks():
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 3}'}}
    chat = {
        "messages": [
            {"role": "system", "content": "Add."},
            *QUESTION,
            {"role": "assistant", "content": "So", "reasoning_content": "hmm", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "7"},
            {"role": "user", "content": "More"},
        ],
        "tools": [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "parallel_tool_calls": False,
        "thinking_budget": 0,
        "max_tokens": 9,
    }
    blocks = [
        {"type": "thinking", "thinking": "hmm", "signature": "s"},
        {"type": "text", "text": "So"},
        {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 3}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "7"}]}
    messages = {
        "system": [{"type": "text", "text": "Add.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            *QUESTION,
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [result, {"type": "text", "text": "More"}]},
        ],
        "tools": [MESSAGES_TOOL | {"cache_control": {"type": "ephemeral"}}],
        "tool_choice": {"type": "tool", "name": "add", "disable_parallel_tool_use": True},
        "thinking": {"type": "disabled"},
        "max_tokens": 9,
        "metadata": {"user_id": "u"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    responses = {
        "instructions": "Add.",
        "input": [
            *QUESTION,
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hmm"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So"}]},
            {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a": 3}'},
            {"type": "function_call_output", "call_id": "c", "output": "7"},
            {"role": "user", "content": [{"type": "input_text", "text": "More"}]},
        ],
        "tools": [RESPONSES_TOOL],
        "tool_choice": {"type": "function", "name": "add"},
        "parallel_tool_calls": False,
        "reasoning": {"effort": "none", "summary": "auto"},
        "max_output_tokens": 9,
        "store": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
    }
    expected = meaning(ChatRequest.parse(chat))
    assert meaning(AnthropicMessages(messages).chat) == expected
    assert meaning(OpenAIResponses(responses).chat) == expected


def test_every_reasoning_item_of_a_turn_is_kept():
    thoughts = [{"type": "reasoning", "summary": [{"text": text}]} for text in ("a", "b", "")]
    chat = OpenAIResponses({"input": [*QUESTION, *thoughts, *QUESTION]}).chat
    assert chat.messages[len(QUESTION)]["reasoning_content"] == "a\nb"


def test_a_schema_a_budget_and_a_prefill_are_translated():
    format = {"type": "json_schema", "schema": SCHEMA}
    assert OpenAIResponses({"input": "Hi", "text": {"format": format}}).chat.sampling().json_schema == SCHEMA
    body = {
        "messages": [*QUESTION, {"role": "assistant", "content": "It is"}],
        "output_config": {"format": format},
        "thinking": {"type": "enabled", "budget_tokens": 5},
    }
    chat = AnthropicMessages(body).chat
    sampling = chat.sampling()
    assert (sampling.json_schema, sampling.thinking_budget, chat.continue_final_message) == (SCHEMA, 5, True)


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("messages", {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "document"),
        ("messages", {"messages": [{"role": "assistant", "content": [{"type": "tool_use"}]}]}, "tool_use"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "web"}]}, "web_search"),
        ("messages", {"mcp_servers": [{"name": "m"}]}, "mcp_servers"),
        ("messages", {"context_management": {"edits": [{"type": "compact"}]}}, "compact"),
        ("messages", {"n": 2}, "n:"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ("responses", {"input": [{"type": "item_reference", "id": "i"}]}, "item_reference"),
        ("responses", {"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "encrypted_content"),
        ("responses", {"truncation": "auto"}, "truncation"),
        ("responses", {"top_logprobs": 2}, "top_logprobs"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(route, fields, named):
    reply = await gateway(Finished(make_group(1, 2))).post(f"/v1/{route}", json=BODIES[route] | fields)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]
    assert (reply.json()["error"]["type"] == "invalid_request_error") == (route == "messages")


async def test_the_key_may_come_as_x_api_key():
    served = app.create(Finished(make_group(1, 2)), GatewayConfig(max_body=1 << 20, api_key="right"))
    http = httpx.AsyncClient(transport=httpx.ASGITransport(served), base_url="http://gateway")
    right, wrong = [
        await http.post("/v1/messages", json=BODIES["messages"], headers={"x-api-key": key})
        for key in ("right", "wrong")
    ]
    assert (right.status_code, right.json()["stop_reason"]) == (200, "max_tokens")
    assert (wrong.status_code, wrong.json()["error"]["type"]) == (401, "authentication_error")


@pytest.mark.parametrize("route", BODIES)
async def test_a_stream_whose_tokens_change_ends_in_an_error(route):
    other = Group(id="a", prompt_ids=[1, 2], samples=[Sample(token_ids=[7], text="x")])
    http = gateway(Finished(make_group(1, 2), streamed=[other]))
    reply = await http.post(f"/v1/{route}", json=BODIES[route] | {"stream": True})
    name, data = reply.text.split("\n\n")[-2].splitlines()
    assert name == "event: error"
    assert "a worker died" in json.loads(data.removeprefix("data: "))["error"]["message"]


@pytest.mark.slow
async def test_the_sdks_read_thinking_text_and_calls(any_url, run, model):  # noqa: F811
    import anthropic
    import openai

    async with gateway_for(any_url, run, role_for(model)) as http:
        sdk = {
            "api_key": "k",
            "http_client": httpx2.AsyncClient(transport=httpx2.ASGITransport(http._transport.app)),
        }
        messages = anthropic.AsyncAnthropic(base_url="http://gateway", **sdk).messages
        ask = {"model": "m", "messages": QUESTION, "tools": [MESSAGES_TOOL]}
        counted = await messages.count_tokens(**ask)
        async with messages.stream(**ask, max_tokens=64) as stream:
            replies = [await stream.get_final_message(), await messages.create(**ask, max_tokens=64)]
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            await messages.create(**ask, system="x" * 9000, max_tokens=1, stream=True)

        responses = openai.AsyncOpenAI(base_url="http://gateway/v1", **sdk).responses
        ask = {"model": "m", "input": QUESTION, "tools": [RESPONSES_TOOL]}
        async with responses.stream(**ask) as stream:
            events = [event async for event in stream]
        whole = await responses.create(**ask)
        cut = await responses.create(**ask, max_output_tokens=2)

    for reply in replies:
        thinking, text, call = reply.content
        assert (thinking.thinking, text.text, call.name, call.input) == (
            "hmm 3",
            "Let me add.",
            "add",
            {"a": 3},
        )
        assert (reply.stop_reason, reply.usage.output_tokens) == ("tool_use", 10)
        assert reply.usage.input_tokens == counted.input_tokens
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(one.delta for one in events if one.type == "response.output_text.delta") == "Let me add."
    for reply in (events[-1].response, whole):
        thinking, _, call = reply.output
        assert (thinking.content[0].text, reply.output_text, call.arguments) == (
            "hmm 3",
            "Let me add.",
            '{"a": 3}',
        )
        assert (reply.status, reply.usage.input_tokens) == ("completed", counted.input_tokens)
    openai.types.responses.Response.model_validate(whole.to_dict())
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
