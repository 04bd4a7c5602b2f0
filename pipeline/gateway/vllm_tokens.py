"""vLLM's routes that work on token ids: `/inference/v1/generate`, which verifiers calls, and `/tokenize`."""

from typing import Self

from pydantic import Field, StrictInt, model_validator
from starlette.requests import Request
from starlette.responses import Response

from pipeline.compat.parameters import refuse_misplaced, refuse_unsupported, sampling_from
from pipeline.compat.sglang import loss_columns, weight_versions
from pipeline.gateway.handlers import (
    Flag,
    Gateway,
    JsonRequest,
    NoStreaming,
    NoTopLogprobs,
    TopLogprobs,
    session_of,
)
from pipeline.gateway.openai import Json, find_token_namer, provenance, usage
from pipeline.gateway.openai_chat import ChatFields
from pipeline.gateway.replies import LazyArray, TokenNamer, prompt_logprobs, token_logprobs
from pipeline.protocol import limits
from pipeline.protocol.messages import Group, prompt_scores
from pipeline.protocol.samples import Sample, iter_field
from pipeline.runtime.http_server import while_connected


class _SamplingParams(JsonRequest):
    logprobs: TopLogprobs = None
    top_logprobs: NoTopLogprobs = None
    prompt_logprobs: TopLogprobs = None


class TokensRequest(JsonRequest):
    """The body of `/inference/v1/generate`."""

    token_ids: list[StrictInt] = Field(fail_fast=True)
    sampling_params: _SamplingParams = _SamplingParams()
    request_id: str | None = None
    stream: NoStreaming = False
    return_token_ids: Flag = False  # those of the prompt

    @model_validator(mode="after")
    def _refuse_misplaced(self) -> Self:
        refuse_misplaced(self.parameters)
        if misplaced := self.parameters.keys() & _SamplingParams.model_fields.keys():
            raise ValueError(f"{min(misplaced)}: belongs in sampling_params")
        return self


async def generate(gateway: Gateway, http: Request) -> Response:
    """Continue a prompt of ids, and answer with ids."""
    request = TokensRequest.parse(await gateway.read_json(http))
    params = request.sampling_params
    sampling = sampling_from(params.parameters, max_tokens=limits.TOKENS, top_logprobs=params.logprobs or 0)
    worker = (await gateway.client.workers("generate"))[0]
    name_token = await find_token_namer(worker, gateway.config, by_id=True)
    generating = gateway.client.generate(
        [request.token_ids], [sampling], score_prompt=params.prompt_logprobs, session=session_of(http)
    )
    [group] = await while_connected(http, generating)
    return await gateway.encoder.response(_generate_reply(request, group, name_token))


def _generate_reply(request: TokensRequest, group: Group, name_token: TokenNamer) -> Json:
    params = request.sampling_params

    def choice(index: int, sample: Sample) -> Json:
        return {
            "index": index,
            "token_ids": LazyArray(iter_field(sample, "token_ids")),
            "logprobs": None if params.logprobs is None else token_logprobs(sample, name_token),
            "finish_reason": sample.finish_reason,
            "weight_versions": weight_versions(sample),
            **provenance(sample),
            **loss_columns(sample, LazyArray),
        }

    reply: Json = {
        "request_id": request.request_id or group.id,
        "output_mode": "tokens",
        "choices": (choice(index, sample) for index, sample in enumerate(group.samples)),
        "usage": usage([group]),
    }
    if request.return_token_ids:
        reply["prompt_token_ids"] = LazyArray(iter_field(group, "prompt_ids"))
    if scores := prompt_scores(group):
        reply["prompt_logprobs"] = prompt_logprobs(scores, params.prompt_logprobs or 0, name_token)
    return reply


class TokenizeRequest(ChatFields):
    """The body of `/tokenize`: a text or a chat."""

    prompt: str | None = None
    return_token_strs: Flag = False

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give one of prompt and messages")
        refuse_unsupported(self.parameters)
        return self

    @property
    def bare(self) -> bool:
        """True if a text gets no special tokens, or a chat no generation prompt."""
        if self.messages is None:
            return self.add_special_tokens is False
        return self.add_generation_prompt is False and not self.continue_final_message


async def tokenize(gateway: Gateway, http: Request) -> Response:
    """Encode a text or a chat. A generate worker does it, exactly as it does for a prompt."""
    request = TokenizeRequest.parse(await gateway.read_json(http))
    worker = (await gateway.client.workers("generate"))[0]
    ids: list[int] = []
    if request.prompt or not request.bare or request.messages is not None:  # no job has an empty prompt
        prompt = request.prompt or request.messages or ""
        encoding = gateway.client.encode(prompt, "bare" if request.bare else "prompt", request.chat_options)
        ids = (await while_connected(http, encoding)).prompt_ids
    reply: Json = {"count": len(ids), "max_model_len": worker.context, "tokens": LazyArray(ids)}
    if request.return_token_strs:
        reply["token_strs"] = LazyArray(map(await find_token_namer(worker, gateway.config), ids))
    return await gateway.encoder.response(reply)
