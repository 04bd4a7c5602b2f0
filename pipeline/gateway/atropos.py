"""Atropos's vLLM dialect of `/generate`."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated

from pydantic import BeforeValidator, SkipValidation

from pipeline.compat.parameters import sampling_from
from pipeline.compat.unpacking import iter_field, iter_logprobs, iter_top_logprobs
from pipeline.gateway.encoding import LazyArray
from pipeline.gateway.run_client import RunClient
from pipeline.gateway.schema import JsonRequest, NoStreaming, TopLogprobs
from pipeline.protocol.messages import prompt_scores
from pipeline.protocol.samples import Prompt, Sample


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
    if scores := prompt_scores(group):
        reply["prompt_logprobs"] = LazyArray(chain([None], _logprob_entries(scores)))
    return reply


def _logprob_entries(sample: Sample) -> Iterator[dict[int, float]]:
    """Yield logprobs by token id for each position: first the sample's own token, then the likeliest."""
    for (id, logprob), top in zip(iter_logprobs(sample), iter_top_logprobs(sample), strict=True):
        yield {id: logprob, **dict(top)}
