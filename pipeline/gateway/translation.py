"""What Messages and Responses share: each becomes a chat request, and its reply is a list of parts."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from pipeline.gateway.handlers import Gateway, session_of
from pipeline.gateway.openai import Json, Sent, check_finished_sample
from pipeline.gateway.openai_chat import ChatRequest
from pipeline.protocol.codec import strict_json
from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.protocol.messages import Group
from pipeline.runtime.http_server import while_connected

REASONING, CONTENT, CALL = "reasoning_content", "content", "tool_calls"


@dataclass
class Part:
    """A run of a reply's reasoning or content, or one tool call, whose text is its arguments."""

    index: int
    kind: str
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Translation(ABC):
    """One request of another API. `chat` is what it asks for, and the methods write its reply."""

    model = ""  # the name in the reply

    def __init__(self, body: Mapping[str, object]) -> None:
        fields = self._chat_fields(body)
        for name, neutral in {"n": 1, "logprobs": 0, "top_logprobs": 0, "return_token_ids": 0}.items():
            if fields.get(name) not in (None, neutral):
                raise InvalidRequest(f"{name}: not supported on this route; use /v1/chat/completions")
        self.chat = ChatRequest.parse({name: value for name, value in fields.items() if value is not None})
        self._id = uuid.uuid4().hex
        self._parts: list[Part] = []
        self._sent = Sent()

    @abstractmethod
    def _chat_fields(self, body: Mapping[str, object]) -> Json:
        """Translate a request's body to that of a chat request. Nulls are left out afterwards."""

    @abstractmethod
    def _whole(self, group: Group) -> Json:
        """Build the reply from all of its parts."""

    @abstractmethod
    def _start(self, group: Group) -> list[Json]:
        """Build the events that begin a stream."""

    @abstractmethod
    def _open(self, part: Part) -> list[Json]:
        """Build the stream events that open a block of reasoning or content, or a tool call."""

    @abstractmethod
    def _delta(self, part: Part, text: str) -> Json:
        """Build the event that adds text to a part."""

    @abstractmethod
    def _close(self, part: Part) -> list[Json]:
        """Build the stream events that close such a block."""

    @abstractmethod
    def _end(self, group: Group) -> list[Json]:
        """Build the events that end a stream."""

    @abstractmethod
    def _failure(self, error: PipelineError) -> Json:
        """Build the event that ends a stream with an error."""

    def finished_response(self, group: Group) -> Response:
        """Answer with a group that is already finished. A stream then has each part in one piece."""
        events = list(self._new_events(group))
        if self.chat.stream:
            return Response(_encode(events), media_type="text/event-stream")
        return Response(strict_json(self._whole(group), ascii=True), media_type="application/json")

    async def stream(self, updates: AsyncGenerator[Group, None]) -> AsyncGenerator[str, None]:
        """Yield the events of a growing group. An error is raised before the first, and is an event after."""
        async with aclosing(updates):
            try:
                async for group in updates:
                    if text := _encode(self._new_events(group)):
                        yield text
            except PipelineError as error:
                if not self._sent.opened:
                    raise
                yield _encode([self._failure(error)])

    def _new_events(self, group: Group) -> Iterator[Json]:
        """Add to the parts what the group's sample has gained, and yield the events that say so."""
        sent = self._sent
        if sent.finished or not group.samples:
            return
        [sample] = group.samples
        check_finished_sample(sample, sent)
        sent.token_ids += sample.token_ids[len(sent.token_ids) :]
        if not sent.opened:
            sent.opened = True
            yield from self._start(group)
        reply = sample.reply or {CONTENT: sample.text}
        for kind in (REASONING, CONTENT):
            if text := sent.new_text(kind, reply.get(kind)):
                if not self._parts or self._parts[-1].kind != kind:
                    yield from self._next_part(kind)
                yield self._add(text)
        if not sample.finish_reason:
            return
        sent.finished = True
        for call in reply.get(CALL) or []:
            yield from self._next_part(CALL, call["id"], call["function"]["name"])
            yield self._add(call["function"]["arguments"])
        if all(part.kind == REASONING for part in self._parts):  # agents expect an answer, even an empty one
            yield from self._next_part(CONTENT)
        yield from self._close(self._parts[-1])
        yield from self._end(group)

    def _next_part(self, kind: str, call_id: str = "", name: str = "") -> Iterator[Json]:
        if self._parts:
            yield from self._close(self._parts[-1])
        self._parts.append(Part(len(self._parts), kind, call_id, name))
        yield from self._open(self._parts[-1])

    def _add(self, text: str) -> Json:
        self._parts[-1].pieces.append(text)
        return self._delta(self._parts[-1], text)


def _encode(events: Iterable[Json]) -> str:
    return "".join(f"event: {event['type']}\ndata: {strict_json(event, ascii=True)}\n\n" for event in events)


def function_tool(tool: Mapping[str, Any], schema_field: str) -> Json:
    """Return a tool in the chat's shape. Only what describes it to the model is kept."""
    for name in ("defer_loading", "input_examples"):
        if tool.get(name):
            raise InvalidRequest(f"tools: {name} is not supported")
    names = {"name": "name", "description": "description", "parameters": schema_field, "strict": "strict"}
    function = {ours: tool[theirs] for ours, theirs in names.items() if tool.get(theirs) is not None}
    return {"type": "function", "function": function}


def tool_call(id: str, name: str, arguments: str) -> Json:
    """Return a tool call in the chat's shape."""
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def unsupported(where: str, item: object) -> InvalidRequest:
    """Return the error for an item of a request that has an unknown type, or lacks a field."""
    kind = item.get("type") if isinstance(item, dict) else item
    return InvalidRequest(f"{where}: {kind!r:.80} is not supported, or is malformed")


async def serve(api: type[Translation], gateway: Gateway, http: Request) -> Response:
    """Write the next turn of a chat, for a request of this API."""
    translation = api(await gateway.read_json(http))
    chat = translation.chat
    sampling, options = chat.sampling(), chat.chat_options
    translation.model = (await gateway.client.workers("generate"))[0].model or ""
    parse_replies = bool(options.tools or sampling.skip_special_tokens)
    job: dict[str, Any] = {"parse_replies": parse_replies, "tool_choice": chat.calls, **vars(options)}
    job["session"] = session_of(http)
    if not chat.stream:
        [group] = await while_connected(http, gateway.client.generate([chat.messages], [sampling], **job))
        return translation.finished_response(group)
    pieces = translation.stream(gateway.client.stream(chat.messages, sampling, **job))
    first = await while_connected(http, anext(pieces))  # before the headers, so a refused job gets its status

    async def body() -> AsyncGenerator[str, None]:
        async with aclosing(pieces):
            yield first
            async for piece in pieces:
                yield piece

    return StreamingResponse(body(), media_type="text/event-stream")
