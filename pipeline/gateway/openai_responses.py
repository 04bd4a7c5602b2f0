"""OpenAI's Responses API, translated to a chat request and back. No response is stored."""

import itertools
import time
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from pipeline.gateway.handlers import JsonRequest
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
from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import Chat, content_text
from pipeline.runtime.http_server import error_body

_Items = list[dict[str, Any]]

_NEED_STORAGE = ("previous_response_id", "conversation", "background", "prompt", "context_management")
_EVENTS = {
    REASONING: "response.reasoning_text",
    CONTENT: "response.output_text",
    CALL: "response.function_call_arguments",
}


class _Reasoning(BaseModel):
    effort: str | None = None


class _Text(BaseModel):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class _Body(JsonRequest):
    """The fields that a chat request lacks, or has in another form. It reads or refuses the others."""

    input: str | _Items = ""
    instructions: str | None = None
    tools: _Items | None = None
    tool_choice: str | dict[str, Any] | None = None
    max_output_tokens: int | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    include: list[str] | None = None


class OpenAIResponses(Translation):
    """A request of `/v1/responses`."""

    def __init__(self, body: Mapping[str, object]) -> None:
        super().__init__(body)
        self._numbers = itertools.count()
        self._echoed = {
            "created_at": int(time.time()),
            "instructions": body.get("instructions"),
            "metadata": body.get("metadata"),
            "tools": body.get("tools") or [],
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        }

    def _chat_fields(self, body: Mapping[str, object]) -> Json:
        request = _Body.parse(body)
        for name in _NEED_STORAGE:
            if body.get(name):
                raise InvalidRequest(f"{name}: not supported, as nothing is stored; send the whole input")
        if body.get("truncation") not in (None, "disabled"):
            raise InvalidRequest('truncation: only "disabled" is supported')
        if "message.output_text.logprobs" in (request.include or []):
            raise InvalidRequest("include: for logprobs, use /v1/chat/completions")
        if not request.input:
            raise InvalidRequest("input: must not be empty")
        text = request.text or _Text()
        effort = request.reasoning.effort if request.reasoning else None
        fields = {
            "messages": _chat(request),
            "tools": [_tool(tool) for tool in request.tools or []],
            "tool_choice": _tool_choice(request.tool_choice),
            "max_tokens": request.max_output_tokens,
            "response_format": _response_format(text.format),
            "verbosity": text.verbosity,
            **({"thinking_budget": 0} if effort == "none" else {"reasoning_effort": effort}),
        }
        return {**request.parameters, **{name: value for name, value in fields.items() if value is not None}}

    def _whole(self, group: Group) -> Json:
        [sample] = group.samples
        response: Json = {
            "id": f"resp_{self._id}",
            "object": "response",
            "model": self.model,
            "status": "in_progress",
            "output": [self._item(part) for part in self._parts],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **self._echoed,
        }
        if not self._sent.finished:
            return response
        response["usage"] = {
            "input_tokens": group.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": sample.num_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},  # clients need these, and we do not count them
            "total_tokens": group.num_prompt_tokens + sample.num_tokens,
        }
        if sample.finish_reason == "length":
            return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"status": "completed"}

    def _start(self, group: Group) -> list[Json]:
        response = self._whole(group)
        return [self._event(f"response.{name}", response=response) for name in ("created", "in_progress")]

    def _open(self, part: Part) -> list[Json]:
        item = self._item(part) | {"status": "in_progress"}
        if part.kind == CALL:
            return [self._event("response.output_item.added", output_index=part.index, item=item)]
        return [
            self._event("response.output_item.added", output_index=part.index, item=item | {"content": []}),
            self._part_event("response.content_part.added", part, part=_content(part)),
        ]

    def _delta(self, part: Part, text: str) -> Json:
        return self._part_event(f"{_EVENTS[part.kind]}.delta", part, delta=text)

    def _close(self, part: Part) -> list[Json]:
        done = f"{_EVENTS[part.kind]}.done"
        if part.kind == CALL:
            events = [self._part_event(done, part, name=part.name, arguments=part.text)]
        else:
            events = [
                self._part_event(done, part, text=part.text),
                self._part_event("response.content_part.done", part, part=_content(part)),
            ]
        return [
            *events,
            self._event("response.output_item.done", output_index=part.index, item=self._item(part)),
        ]

    def _end(self, group: Group) -> list[Json]:
        response = self._whole(group)
        return [self._event(f"response.{response['status']}", response=response)]

    def _failure(self, error: PipelineError) -> Json:
        nested = error_body(error.code, str(error))  # on which the SDK raises
        return self._event("error", code=error.code, message=str(error), **nested)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _part_event(self, kind: str, part: Part, /, **fields: object) -> Json:
        if part.kind != CALL:
            fields["content_index"] = 0
        if kind.startswith(_EVENTS[CONTENT]):
            fields["logprobs"] = []
        return self._event(kind, item_id=self._item_id(part), output_index=part.index, **fields)

    def _item_id(self, part: Part) -> str:
        if part.kind == CALL:
            return f"fc_{part.call_id}"  # the same in a replay, as an agent may pass the call to `once`
        return f"{'rs' if part.kind == REASONING else 'msg'}_{self._id}{part.index}"

    def _item(self, part: Part) -> Json:
        item: Json = {"id": self._item_id(part), "status": "completed"}
        if part.kind == REASONING:
            return item | {"type": "reasoning", "summary": [], "content": [_content(part)]}
        if part.kind == CONTENT:
            return item | {"type": "message", "role": "assistant", "content": [_content(part)]}
        return item | {
            "type": "function_call",
            "call_id": part.call_id,
            "name": part.name,
            "arguments": part.text,
        }


def _content(part: Part) -> Json:
    if part.kind == REASONING:
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": []}


def _chat(request: _Body) -> Chat:
    """Translate the instructions and the input. A reply's items become one message again."""
    chat: Chat = [{"role": "system", "content": request.instructions}] if request.instructions else []

    def turn(*, needs_no_content: bool = True) -> dict[str, Any]:
        """Return the assistant's message that an item belongs to."""
        if not chat or chat[-1]["role"] != "assistant" or (needs_no_content and chat[-1][CONTENT]):
            chat.append({"role": "assistant", CONTENT: ""})
        return chat[-1]

    items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    for index, item in enumerate(items):
        match {"type": "message"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                turn()[CONTENT] = content_text(content)
            case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
                chat.append({"role": role, "content": content})
            case {"type": "reasoning"}:
                message, thought = turn(), _reasoning(item, f"input[{index}]")
                message[REASONING] = "\n".join(filter(None, [message.get(REASONING), thought]))
            case {"type": "function_call", "call_id": str(id), "name": str(name), "arguments": str(text)}:
                turn(needs_no_content=False).setdefault(CALL, []).append(tool_call(id, name, text))
            case {"type": "function_call_output", "call_id": str(id), "output": output}:
                chat.append({"role": "tool", "tool_call_id": id, "content": output})
            case _:
                raise unsupported(f"input[{index}]", item)
    return chat


def _reasoning(item: dict[str, Any], where: str) -> str:
    match item.get("content") or item.get("summary") or []:
        case [] if item.get("encrypted_content"):
            raise InvalidRequest(f"{where}: encrypted_content cannot be read; send the reasoning as content")
        case [*parts] if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            return "\n".join(part["text"] for part in parts)
    raise unsupported(where, item)


def _tool(tool: dict[str, Any]) -> Json:
    if tool.get("type") != "function":
        raise unsupported("tools", tool)
    return function_tool(tool, "parameters")


def _tool_choice(choice: str | dict[str, Any] | None) -> object:
    match choice:
        case None | str():
            return choice
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
    raise unsupported("tool_choice", choice)


def _response_format(format: dict[str, Any] | None) -> Json | None:
    match format:
        case {"type": "json_schema", **schema}:
            return {"type": "json_schema", "json_schema": schema}
    return format
