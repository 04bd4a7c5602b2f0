"""The two dialects of `/generate`: Atropos's, which is vLLM's, and SGLang's."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Annotated

from pydantic import BeforeValidator, SkipValidation

from pipeline.compat import sglang
from pipeline.compat.parameters import refuse_misplaced, sampling_from
from pipeline.gateway.handlers import JsonRequest, NoStreaming, TopLogprobs, check_count
from pipeline.gateway.replies import LazyArray
from pipeline.gateway.run_client import RunClient
from pipeline.protocol import limits
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Group, prompt_scores
from pipeline.protocol.samples import Prompt, Sample, Sampling, iter_field, iter_logprobs, iter_top_logprobs

_Parameters = Mapping[str, object]


def _unwrap_prompt(prompt: object) -> object:
    """Take the ids or the text out of vLLM's `{"prompt_token_ids": ...}` or `{"prompt": ...}`."""
    if not isinstance(prompt, dict):
        return prompt
    given = {name for name, value in prompt.items() if value}
    if others := given - {"prompt_token_ids", "prompt", "type", "cache_salt"}:
        raise ValueError(f"{min(others):.80} is not supported, and it would change the result")
    return prompt.get("prompt_token_ids", prompt.get("prompt"))


class AtroposRequest(JsonRequest):
    """One prompt, with its sampling parameters beside it."""

    prompt: Annotated[Prompt, SkipValidation, BeforeValidator(_unwrap_prompt)]
    stream: NoStreaming = False
    logprobs: TopLogprobs = None
    prompt_logprobs: TopLogprobs = None


async def generate_atropos(client: RunClient, request: AtroposRequest, session: str | None) -> object:
    """Generate one group, and return the reply for `ReplyEncoder`."""
    sampling = sampling_from(request.parameters, top_logprobs=request.logprobs or 0)
    [group] = await client.generate(
        [request.prompt], [sampling], score_prompt=request.prompt_logprobs, session=session
    )
    samples = group.samples
    reply: dict[str, object] = {
        "text": (sample.text for sample in samples),
        "prompt_token_ids": LazyArray(iter_field(group, "prompt_ids")),
        "token_ids": (LazyArray(iter_field(sample, "token_ids")) for sample in samples),
        "logprobs": (LazyArray([entry] for entry in _logprob_entries(sample)) for sample in samples),
        "finish_reasons": [sample.finish_reason for sample in samples],
        "versions": (LazyArray(map(dict, sample.versions)) for sample in samples),
        "logprobs_kind": samples[0].logprobs_kind,
    }
    columns = [sglang.loss_columns(sample, LazyArray) for sample in samples]
    reply |= {name: iter([one.get(name) for one in columns]) for name in columns[0]}
    if scores := prompt_scores(group):
        reply["prompt_logprobs"] = LazyArray(chain([None], _logprob_entries(scores)))
    return reply


def _logprob_entries(sample: Sample) -> Iterator[dict[int, float]]:
    """Yield logprobs by token id for each position: first the sample's own token, then the likeliest."""
    for (id, logprob), top in zip(iter_logprobs(sample), iter_top_logprobs(sample), strict=True):
        yield {id: logprob, **dict(top)}


def _check_start(value: object) -> int | None:
    """Validate `logprob_start_len`, where -1 means that the prompt is not scored."""
    return None if value == -1 else check_count(value, limits.TOKENS)


class SGLangRequest(JsonRequest):
    """One prompt or a batch, with one set of sampling parameters or a set for each prompt."""

    input_ids: SkipValidation[list[int] | list[list[int]] | None] = None
    text: SkipValidation[str | list[str] | None] = None
    sampling_params: SkipValidation[_Parameters | list[_Parameters] | None] = None  # see `sampling_from`
    stream: NoStreaming = False
    skip_special_tokens: bool | None = None  # for sampling parameters that lack it
    top_logprobs_num: TopLogprobs = None
    logprob_start_len: Annotated[int | None, BeforeValidator(_check_start)] = None


async def generate_sglang(client: RunClient, request: SGLangRequest, session: str | None) -> object:
    """Generate a group for each prompt. Returns an array of replies, or the reply alone if there is one."""
    if (request.input_ids is None) == (request.text is None):
        raise InvalidRequest("give one of prompt, input_ids and text")
    refuse_misplaced(request.parameters)

    prompts, is_batch = sglang.as_batch(request.text if request.input_ids is None else request.input_ids)
    per_prompt = sglang.for_each(request.sampling_params or {}, len(prompts), "sampling_params")
    samplings = [_sampling(parameters, request) for parameters in per_prompt]
    score_prompt = None if request.logprob_start_len is None else request.top_logprobs_num or 0
    groups = await client.generate(prompts, samplings, score_prompt=score_prompt, session=session)

    replies = _replies(groups, per_prompt, start=request.logprob_start_len or 0)
    return replies if is_batch or samplings[0].n > 1 else next(replies)


def _replies(groups: list[Group], per_prompt: list[_Parameters], start: int) -> Iterator[object]:
    """Yield the reply of each sample, for `ReplyEncoder`."""
    for group, parameters in zip(groups, per_prompt, strict=True):
        if _only_scores(parameters):
            group.samples = [
                Sample(text="", finish_reason="length", versions=sample.versions) for sample in group.samples
            ]
        for index in range(len(group.samples)):
            yield sglang.reply(group, index, start, array=LazyArray)


def _only_scores(parameters: object) -> bool:
    """True if the caller wants the prompt's logprobs and no new tokens."""
    return isinstance(parameters, dict) and parameters.get("max_new_tokens") == 0


def _sampling(parameters: _Parameters, request: SGLangRequest) -> Sampling:
    if _only_scores(parameters):  # a job samples at least one token, which the reply then leaves out
        parameters = {**parameters, "max_new_tokens": 1}
    return sampling_from(
        parameters,
        max_tokens=sglang.DEFAULT_MAX_TOKENS,
        top_logprobs=request.top_logprobs_num or 0,
        skip_special_tokens=request.skip_special_tokens is not False,
    )
