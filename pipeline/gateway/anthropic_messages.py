"""Anthropic's Messages API, translated to a chat request and back."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from pipeline.gateway.handlers import Gateway, JsonRequest
from pipeline.gateway.openai import Json
from pipeline.gateway.translation import (
    CALL,
    CONTENT,
    REASONING,
    Part,
    Translation,
    function_tool,
    tool_call,
    unsupported,
)
from pipeline.protocol.errors import InvalidRequest, PipelineError, PromptTooLong
from pipeline.protocol.image_sources import is_image
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import Chat, content_text
from pipeline.runtime.http_server import error_response, error_status, while_connected

_Blocks = list[dict[str, Any]]

_SIGNATURE = "unsigned"  # clients send a thinking block back only if it has one
_DELTAS = {
    REASONING: ("thinking_delta", "thinking"),
    CONTENT: ("text_delta", "text"),
    CALL: ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | _Blocks


class _OutputConfig(BaseModel):
    model_config = ConfigDict(extra="forbid")

    effort: str | None = None
    format: dict[str, Any] | None = None


class _ContextManagement(BaseModel):
    edits: _Blocks = []


class _Body(JsonRequest):
    """The fields that a chat request lacks, or has in another form. It reads or refuses the others."""

    messages: list[_Message] = Field(min_length=1)
    system: str | _Blocks | None = None
    tools: _Blocks | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    stop_sequences: list[str] | None = None
    output_config: _OutputConfig | None = None
    output_format: dict[str, Any] | None = None  # the older place of `output_config.format`
    context_management: _ContextManagement | None = None


class AnthropicMessages(Translation):
    """A request of `/v1/messages`."""

    def _chat_fields(self, body: Mapping[str, object]) -> Json:
        request = _Body.parse(body)
        for name in ("container", "mcp_servers"):
            if body.get(name):
                raise InvalidRequest(f"{name}: not supported; the agent runs its own tools")
        for edit in request.context_management.edits if request.context_management else []:
            if edit.get("keep") != "all":
                raise unsupported("context_management", edit)
        messages = _chat(request)
        output = request.output_config or _OutputConfig()
        fields = {
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant",
            "tools": [_tool(tool) for tool in request.tools or []],
            "stop": request.stop_sequences,
            "thinking_budget": _thinking_budget(request.thinking),
            "reasoning_effort": None if output.effort == "high" else output.effort,  # the API's default
            "response_format": _response_format(output.format or request.output_format),
            **_tool_choice(request.tool_choice),
        }
        return {**request.parameters, **{name: value for name, value in fields.items() if value is not None}}

    def _whole(self, group: Group) -> Json:
        [sample] = group.samples
        stop_reason = None
        if self._sent.finished:
            has_calls = self._parts[-1].kind == CALL
            is_cut = sample.finish_reason == "length"
            stop_reason = "max_tokens" if is_cut else "tool_use" if has_calls else "end_turn"
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [_block(part) for part in self._parts],
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": {"input_tokens": group.num_prompt_tokens, "output_tokens": sample.num_tokens},
        }

    def _start(self, group: Group) -> list[Json]:
        return [{"type": "message_start", "message": self._whole(group)}]

    def _open(self, part: Part) -> list[Json]:
        return [{"type": "content_block_start", "index": part.index, "content_block": _block(part)}]

    def _delta(self, part: Part, text: str) -> Json:
        kind, name = _DELTAS[part.kind]
        return {"type": "content_block_delta", "index": part.index, "delta": {"type": kind, name: text}}

    def _close(self, part: Part) -> list[Json]:
        stop: Json = {"type": "content_block_stop", "index": part.index}
        if part.kind != REASONING:
            return [stop]
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return [{"type": "content_block_delta", "index": part.index, "delta": signature}, stop]

    def _end(self, group: Group) -> list[Json]:
        message = self._whole(group)
        delta = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        return [
            {"type": "message_delta", "delta": delta, "usage": message["usage"]},
            {"type": "message_stop"},
        ]

    def _failure(self, error: PipelineError) -> Json:
        return _error_body(error_status(error), error.code, str(error))


def _chat(request: _Body) -> Chat:
    """Translate the system prompt and the messages. The assistant's messages in a row are one turn."""
    chat: Chat = [{"role": "system", "content": request.system}] if request.system else []
    for index, message in enumerate(request.messages):
        content = message.content
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if message.role != "assistant":
            chat += [_tool_result(block) for block in blocks if block.get("type") == "tool_result"]
            others = [block for block in blocks if block.get("type") != "tool_result"]
            if others or not blocks:
                chat.append({"role": message.role, "content": others})
            continue
        if not chat or chat[-1]["role"] != "assistant":
            chat.append({"role": "assistant", CONTENT: ""})
        turn = chat[-1]
        for block in blocks:
            match block:
                case {"type": "text", "text": str(text)}:
                    turn[CONTENT] += text
                case {"type": "thinking", "thinking": str(text)}:
                    turn[REASONING] = turn.get(REASONING, "") + text
                case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
                    call = tool_call(id, name, json.dumps(arguments, ensure_ascii=False))
                    turn.setdefault(CALL, []).append(call)
                case _:
                    raise unsupported(f"messages[{index}]", block)
    return chat


def _tool_result(block: dict[str, Any]) -> dict[str, Any]:
    content = block.get("content")
    prefix = "Error: " if block.get("is_error") else ""  # chat templates have no such flag
    if not isinstance(content, list) or not any(map(is_image, content)):
        content = prefix + content_text(content, "\n")
    elif prefix:
        content = [{"type": "text", "text": prefix.strip()}, *content]
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}


def _tool(tool: dict[str, Any]) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unsupported("tools", tool)
    return function_tool(tool, "input_schema")


def _tool_choice(choice: dict[str, Any] | None) -> Json:
    chosen: object
    match choice:
        case None:
            return {}
        case {"type": "auto" | "none" | "any" as kind}:
            chosen = "required" if kind == "any" else kind
        case {"type": "tool", "name": name}:
            chosen = {"type": "function", "function": {"name": name}}
        case _:
            raise unsupported("tool_choice", choice)
    return {"tool_choice": chosen, "parallel_tool_calls": not choice.get("disable_parallel_tool_use")}


def _thinking_budget(thinking: dict[str, Any] | None) -> int | None:
    match thinking:
        case None | {"type": "adaptive"}:
            return None
        case {"type": "disabled"}:
            return 0
        case {"type": "enabled", "budget_tokens": int(budget)}:
            return budget
    raise unsupported("thinking", thinking)


def _response_format(format: dict[str, Any] | None) -> Json | None:
    match format:
        case None:
            return None
        case {"type": "json_schema", "schema": schema}:
            return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}
    raise unsupported("output_config.format", format)


def _block(part: Part) -> Json:
    if part.kind == REASONING:
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE if part.pieces else ""}
    if part.kind == CONTENT:
        return {"type": "text", "text": part.text}
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": json.loads(part.text or "{}")}


def _error_body(status: int, code: str, message: str) -> Json:
    if code == PromptTooLong.code:
        message = f"prompt is too long: {message}"  # the words on which agents compact their history
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": code}}


def error_for(http: Request, error: Exception, status: int | None = None) -> Response:
    """Answer an error in Anthropic's shape on its routes, and in OpenAI's on all others."""
    return error_response(error, status, shape=_error_body if "/v1/messages" in http.scope["path"] else None)


async def count_tokens(gateway: Gateway, http: Request) -> Response:
    """Count the tokens of a request's prompt. A generate worker encodes it."""
    chat = AnthropicMessages(await gateway.read_json(http)).chat
    await gateway.client.workers("generate")
    job = gateway.client.encode(chat.messages, "prompt", chat.chat_options)
    return JSONResponse({"input_tokens": (await while_connected(http, job)).num_prompt_tokens})
