"""SGLang's dialect of `/generate`."""

from typing import Any

from pipeline.client import sglang
from pipeline.client.parameters import refuse_unsupported, sampling_from
from pipeline.gateway.backend import Backend, count
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.limits import TOKENS


async def generate(backend: Backend, fields: dict[str, Any]) -> Any:
    given = [fields[name] for name in ("input_ids", "text") if fields.get(name) is not None]
    if len(given) != 1:
        raise InvalidRequest("give one of prompt, input_ids and text")
    if fields.get("stream"):
        raise InvalidRequest("stream: not supported on /generate; use /v1/completions")
    refuse_unsupported(fields)
    prompts, several = sglang.as_batch(given[0])
    top = count(fields, "top_logprobs_num") or 0
    samplings = [
        sampling_from(parameters, max_tokens=sglang.DEFAULT_MAX_TOKENS, top_logprobs=top)
        for parameters in sglang.for_each(
            fields.get("sampling_params") or {}, len(prompts), "sampling_params"
        )
    ]
    start = None if fields.get("logprob_start_len") == -1 else count(fields, "logprob_start_len", TOKENS)
    groups = await backend.generate(prompts, samplings, score_prompt=None if start is None else top)
    replies = [reply for group in groups for reply in sglang.replies(group, start or 0)]
    return replies if several or len(replies) > 1 else replies[0]
