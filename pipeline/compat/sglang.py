"""SGLang's request and reply formats, which `Executor` and the gateway share."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Group, prompt_scores
from pipeline.protocol.samples import Sample, iter_field, iter_logprobs, iter_top_logprobs

DEFAULT_MAX_TOKENS = 128

_MakeArray = Callable[[Iterable[Any]], object]


def as_batch(prompts: Any) -> tuple[list[Any], bool]:
    """Return one prompt or several as a list of prompts, and whether the input was such a list."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    # A list of ids, or of chat messages, is one prompt.
    if isinstance(prompts, list | tuple) and prompts and not isinstance(prompts[0], int | float | dict):
        return list(prompts), True
    return [prompts], False


def for_each(value: Any, count: int, name: str) -> list[Any]:
    """Return a value for each of `count` prompts: a single one is repeated, and a list is checked."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InvalidRequest(f"{name}: {len(value)} items for {count} prompts")
    return list(value)


def replies(group: Group, start: int = 0) -> list[dict[str, Any]]:
    """Return a reply for each sample. If the prompt was scored, its logprobs are given from `start` on."""
    return [reply(group, index, start, array=list) for index in range(len(group.samples))]


def reply(group: Group, index: int, start: int, *, array: _MakeArray) -> dict[str, Any]:
    """Return the reply for one sample. `array` makes each array that has an item for every token."""
    sample = group.samples[index]
    meta_info = {
        "id": f"{group.id}-{index}",
        "finish_reason": _finish_reason(sample),
        "prompt_tokens": group.num_prompt_tokens,
        "completion_tokens": sample.num_tokens,
        "weight_version": str(sample.versions[-1].version),
        "weight_versions": weight_versions(sample),
        **sample.model_dump(include={"logprobs_kind", "kept_kv"}, exclude_none=True),
        "output_token_logprobs": array(_triples(iter_logprobs(sample))),
        **loss_columns(sample, array),
    }
    if (top := _top_logprobs(sample)) is not None:
        meta_info["output_top_logprobs"] = array(top)
    meta_info.update(_prompt_logprobs(group, start, array))
    output_ids = array(iter_field(sample, "token_ids"))
    return {"text": sample.text, "output_ids": output_ids, "meta_info": meta_info}


def loss_columns(sample: Sample, array: _MakeArray) -> dict[str, object]:
    """Return the columns that a trainer needs beside a sample's logprobs, if the sample has them."""
    names = [name for name in ("kept_logmass", "loss_mask") if sample.peek(name) is not None]
    return {name: array(iter_field(sample, name)) for name in names}


def weight_versions(sample: Sample) -> list[dict[str, Any]]:
    """Return a sample's `versions` as SGLang and vLLM write them, with each version as text."""
    return [{**dict(span), "version": str(span.version)} for span in sample.versions]


def _finish_reason(sample: Sample) -> dict[str, Any]:
    if sample.finish_reason == "length":
        return {"type": "length", "length": sample.num_tokens}
    return {"type": sample.finish_reason, "matched": sample.token_ids[-1]}


def _prompt_logprobs(group: Group, start: int, array: _MakeArray) -> dict[str, Any]:
    """Return the `input_*` fields of a reply. As in SGLang, the token at `start` has no logprob."""
    scores = prompt_scores(group)
    if not scores:
        return {}
    # The scores begin at the prompt's second token, so `scores[start:]` follows the token at `start`.
    first = [[None, id, None] for id in group.prompt_ids[start : start + 1]]
    fields = {"input_token_logprobs": array(chain(first, _triples(iter_logprobs(scores, start))))}
    if (top := _top_logprobs(scores, start)) is not None:
        fields["input_top_logprobs"] = array(chain([None] * len(first), top))
    return fields


def _top_logprobs(sample: Sample, start: int = 0) -> Iterator[list[Any]] | None:
    if sample.peek("top_logprobs") is None:
        return None
    return (list(_triples(top)) for top in iter_top_logprobs(sample, start))


def _triples(logprobs: Iterable[tuple[int, float]]) -> Iterator[list[Any]]:
    """Yield SGLang's `[logprob, token id, text]` for each token, with no text."""
    return ([logprob, id, None] for id, logprob in logprobs)
