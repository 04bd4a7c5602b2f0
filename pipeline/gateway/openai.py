"""What OpenAI's completions and chat completions share: request fields, choices and streaming."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, field_validator
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from pipeline.compat.sglang import loss_columns
from pipeline.gateway.handlers import Flag, Gateway, GatewayConfig, JsonRequest, session_of
from pipeline.gateway.replies import LazyArray, ReplyEncoder, TextCursor, TokenNamer, json_fragments
from pipeline.inputs.vocabulary import load_vocabulary
from pipeline.protocol.errors import InvalidRequest, PipelineError, WorkerError
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import Prompt, Sample, Sampling, iter_field
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.http_server import error_body, while_connected

Json = dict[str, object]

_DONE = "data: [DONE]\n\n"


class _StreamOptions(BaseModel):
    include_usage: Flag = False


class OpenAIRequest(JsonRequest):
    """The fields that both routes take."""

    stream: Flag = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: Flag = False
    return_tokens_as_token_ids: Flag = False

    @field_validator("stream_options", mode="before")
    @classmethod
    def _ignore_unless_object(cls, options: object) -> object:
        return options if isinstance(options, dict) else {}


async def models(gateway: Gateway, _: Request) -> Response:
    """List the models that the generate workers serve."""
    lengths = {info.model: info.context for info in await gateway.client.workers("generate")}
    return JSONResponse(model_list(lengths))


def model_list(max_model_lens: Mapping[str | None, int | None]) -> Json:
    """Build the reply of `/v1/models`, from each model's maximum length by its name."""
    cards = [
        {"id": model, "object": "model", "created": 0, "owned_by": "rollstream", "max_model_len": length}
        for model, length in max_model_lens.items()
    ]
    return {"object": "list", "data": cards}


@dataclass
class Sent:
    """The part of a sample that a stream has sent."""

    token_ids: list[int] = field(default_factory=list)
    characters: Counter[str] = field(default_factory=Counter)  # of each text field
    cursor: TextCursor = field(default_factory=TextCursor)  # for `text_offset`
    opened: bool = False  # a chunk has been sent
    finished: bool = False

    def new_text(self, name: str, text: str | None) -> str:
        """Return the part of a text field that has not been sent, and count it as sent."""
        new = (text or "")[self.characters[name] :]
        self.characters[name] += len(new)
        return new


class Formatter(ABC):
    """Builds the JSON of one request's reply. Without `name_token`, the reply has no logprobs."""

    opens_with_role = False  # in a stream, each choice starts with a chunk that has no tokens

    def __init__(self, request: OpenAIRequest, model: str, name_token: TokenNamer | None = None) -> None:
        self.request = request
        self._name_token = name_token
        id = f"cmpl-{uuid.uuid4().hex}"
        self._header: Json = {"id": id, "created": int(time.time()), "model": model, "object": self._kind()}

    def whole(self, groups: list[Group]) -> Json:
        """Build a reply that is not streamed."""
        samples = ((group, sample) for group in groups for sample in group.samples)
        choices = (self._choice(index, *pair, Sent()) for index, pair in enumerate(samples))
        return {**self._body(choices, groups[0], Sent()), "usage": usage(groups)}

    def chunk(self, index: int, group: Group, sample: Sample, sent: Sent) -> Json:
        """Build the chunk of a stream that holds what a sample has added to the part already `sent`."""
        return self._body(iter([self._choice(index, group, sample, sent)]), group, sent)

    def usage_chunk(self, group: Group) -> Json:
        return {**self._header, "choices": [], "usage": usage([group])}

    @abstractmethod
    def _kind(self) -> str:
        """Return the reply's `object`."""

    @abstractmethod
    def _content(self, group: Group, sample: Sample, sent: Sent) -> Json:
        """Build the route's own fields of a choice, from what has not been `sent`."""

    def _body(self, choices: Iterator[Json], group: Group, sent: Sent) -> Json:
        return {**self._header, "choices": choices}

    def _choice(self, index: int, group: Group, sample: Sample, sent: Sent) -> Json:
        start = len(sent.token_ids)
        choice: Json = {"index": index, "finish_reason": sample.finish_reason, "logprobs": None}
        choice |= self._content(group, sample, sent)
        if self.request.return_token_ids:
            choice["token_ids"] = LazyArray(iter_field(sample, "token_ids", start))
        choice |= self._prompt_ids(group, sent)
        if sample.finish_reason:
            choice |= provenance(sample)
            if choice["logprobs"]:
                choice |= loss_columns(sample, LazyArray)
        return choice

    def _prompt_ids(self, group: Group, sent: Sent) -> Json:
        """Return the field of the prompt's ids, if it was asked for. Only a first chunk fills it."""
        if not self.request.return_token_ids:
            return {}
        return {"prompt_token_ids": None if sent.opened else LazyArray(iter_field(group, "prompt_ids"))}


async def find_token_namer(worker: WorkerInfo, config: GatewayConfig, *, by_id: bool = False) -> TokenNamer:
    """Load the served model's tokenizer, for logprobs. Without one, tokens are named by id."""
    tokenizer = config.tokenizer or (worker.model if worker.tokenizer else None)
    vocabulary = await asyncio.to_thread(load_vocabulary, tokenizer) if tokenizer else None
    if config.tokenizer and vocabulary is not None:
        fingerprint = await asyncio.to_thread(lambda: vocabulary.fingerprint)
        if worker.tokenizer not in (None, fingerprint):
            raise InvalidRequest(f"the gateway's --tokenizer has another vocabulary than {worker.model}")
    return TokenNamer(vocabulary, by_id=by_id)


def provenance(sample: Sample) -> Json:
    """Return our own fields of a finished choice, which say how its tokens were sampled."""
    return sample.model_dump(include={"versions", "logprobs_kind", "kept_kv"}, exclude_none=True)


def usage(groups: list[Group]) -> Json:
    """Count the tokens of a reply."""
    prompt = sum(group.num_prompt_tokens for group in groups)
    completion = sum(sample.num_tokens for group in groups for sample in group.samples)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


async def respond(
    gateway: Gateway,
    http: Request,
    formatter: Formatter,
    prompts: list[Prompt],
    sampling: Sampling,
    **job: Any,
) -> Response:
    """Generate, and answer with JSON or server-sent events. Takes the keywords of `Pipeline.generate`."""
    job["session"] = session_of(http)
    if not formatter.request.stream:
        groups = await while_connected(
            http, gateway.client.generate(prompts, [sampling] * len(prompts), **job)
        )
        return await gateway.encoder.response(formatter.whole(groups))
    if len(prompts) > 1:
        raise InvalidRequest("stream: takes one prompt")
    pieces = _stream(gateway.encoder, formatter, gateway.client.stream(prompts[0], sampling, **job))
    first = await while_connected(http, anext(pieces))  # before the headers, so a refused job gets its status

    async def body() -> AsyncGenerator[str, None]:
        async with aclosing(pieces):
            try:
                yield first
                async for piece in pieces:
                    yield piece
            except PipelineError as error:
                yield "".join(_events([error_body(error.code, str(error))]))
        yield _DONE

    return StreamingResponse(body(), media_type="text/event-stream")


def finished_response(formatter: Formatter, group: Group) -> Response:
    """Answer with a group that is already finished. A stream then has each sample in one chunk."""
    if not formatter.request.stream:
        return Response("".join(json_fragments(formatter.whole([group]))), media_type="application/json")
    chunks = list(_new_chunks(formatter, group, defaultdict(Sent)))
    if formatter.request.stream_options.include_usage:
        chunks.append(formatter.usage_chunk(group))
    return Response("".join(_events(chunks)) + _DONE, media_type="text/event-stream")


async def _stream(
    encoder: ReplyEncoder, formatter: Formatter, updates: AsyncGenerator[Group, None]
) -> AsyncGenerator[str, None]:
    """Yield the text of a stream: a chunk whenever a sample has grown, and last the usage if asked for.

    The group grows in place, so each update is encoded to its end before the next is asked for.
    """
    sent: defaultdict[int, Sent] = defaultdict(Sent)
    async with aclosing(updates):
        async for group in updates:
            for index, sample in enumerate(group.samples):
                check_finished_sample(sample, sent[index])
            async for piece in encoder.pieces(_events(_new_chunks(formatter, group, sent))):
                yield piece
    if formatter.request.stream_options.include_usage:
        yield "".join(_events([formatter.usage_chunk(group)]))


def check_finished_sample(sample: Sample, sent: Sent) -> None:
    """Raise if a sample has just finished, and does not begin with the tokens that were streamed."""
    just_finished = sample.finish_reason and not sent.finished
    if just_finished and sample.token_ids[: len(sent.token_ids)] != sent.token_ids:
        raise WorkerError("a worker died, and its successor drew other tokens than were streamed")


def _new_chunks(formatter: Formatter, group: Group, sent_samples: Mapping[int, Sent]) -> Iterator[Json]:
    """Yield a chunk for each sample that has grown or finished, and record it in `sent_samples`."""
    for index, sample in enumerate(group.samples):
        sent = sent_samples[index]
        # OpenAI's SDK needs the choices to open in order, and counts the logprobs of a first chunk twice.
        if formatter.opens_with_role and not sent.opened:
            yield formatter.chunk(index, group, Sample(), sent)
            sent.opened = True
        if not sent.finished and (sample.finish_reason or sample.num_tokens > len(sent.token_ids)):
            yield formatter.chunk(index, group, sample, sent)
            sent.opened = True
            sent.token_ids += sample.token_ids[len(sent.token_ids) :]
            sent.finished = bool(sample.finish_reason)


def _events(chunks: Iterable[Json]) -> Iterator[str]:
    """Yield the fragments of a server-sent event for each chunk."""
    for chunk in chunks:
        yield "data: "
        yield from json_fragments(chunk)
        yield "\n\n"
