"""Encodes and checks a job before it reaches an engine, which then trusts the ids."""

import asyncio
import hashlib
from collections.abc import Collection

from pipeline.protocol.errors import InvalidRequest, PromptTooLong, UniformRewards
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import Chat
from pipeline.protocol.status import WorkerInfo
from workers.engine.samples import new_sample
from workers.text.protocol import TokenizerLike, check_text_size
from workers.text.response_templates import ResponseTemplate

_MAX_TOKEN_CHARS = 256  # text that is only encoded need not fit the context, but for one of such tokens
_INLINE_CHARS = 20_000  # longer text, and any chat, is encoded on a thread, so that the event loop stays free


async def prepare(tokenizer: TokenizerLike, job: Group) -> None:
    """Make a job ready for generation: encode its prompt, check its ids, and create its samples."""
    await encode_prompt(tokenizer, job)
    check_length(tokenizer.max_model_len, len(job.prompt_ids), 1)
    check_ids(tokenizer.vocab_size, job.sampling.stop_token_ids)
    if job.sampling.stop:
        tokenizer.encode("")  # raises if the model has no tokenizer, which stop strings need
    if not job.samples:
        job.samples = [new_sample(job.sampling) for _ in range(job.sampling.n)]
    for sample in job.samples:
        check_ids(tokenizer.vocab_size, sample.token_ids)


async def encode_prompt(tokenizer: TokenizerLike, job: Group) -> None:
    """Fill `job.prompt_ids` from the job's text or chat, unless it has ids already, and check them."""
    if not job.prompt_ids and job.prompt:
        if isinstance(job.prompt, str) and (given := list(job.chat_options.given())):
            raise InvalidRequest(f"{given[0]} needs chat messages, and the prompt is text")
        if isinstance(job.prompt, str) and len(job.prompt) < _INLINE_CHARS:
            job.prompt_ids = _encode(tokenizer, job.prompt, job)
        else:
            job.prompt_ids = await asyncio.to_thread(_encode, tokenizer, job.prompt, job)
    if not job.prompt_ids:
        raise InvalidRequest("the prompt is empty")
    check_ids(tokenizer.vocab_size, job.prompt_ids)


def _encode(tokenizer: TokenizerLike, prompt: str | Chat, job: Group) -> list[int]:
    is_bare = job.encode_only == "bare"
    text = prompt if isinstance(prompt, str) else tokenizer.render_chat(prompt, job.chat_options, not is_bare)
    context = tokenizer.max_model_len
    if not job.encode_only:
        check_text_size(tokenizer.encode, text, context)
    elif len(text) > _MAX_TOKEN_CHARS * context:
        raise PromptTooLong(f"{len(text)} characters; the model's context is {context} tokens")
    return (
        tokenizer.encode_prompt(text) if isinstance(prompt, str) and not is_bare else tokenizer.encode(text)
    )


async def encode_completion(tokenizer: TokenizerLike, text: str) -> list[int]:
    """Encode a completion that was given as text."""
    if len(text) < _INLINE_CHARS:
        return tokenizer.encode(text)
    await asyncio.to_thread(check_text_size, tokenizer.encode, text, tokenizer.max_model_len)
    return await asyncio.to_thread(tokenizer.encode, text)


def text_settings(tokenizer: TokenizerLike) -> WorkerInfo:
    """Report what decides a sample's prompt, its end and its parsed reply. A stage's workers must agree."""
    try:
        template = tokenizer.response_template()
    except InvalidRequest:
        template = None
    return WorkerInfo(
        chat_template=tokenizer.template_fingerprint,
        response_template=template_digest(template),
        stop_tokens=",".join(map(str, sorted(tokenizer.stop_ids))),
    )


def template_digest(template: ResponseTemplate | None) -> str:
    """Return a name for a response template, or for having none, by which workers are compared."""
    return hashlib.sha256(template.delimiters.encode()).hexdigest()[:12] if template else "none"


def check_ids(vocab_size: int, ids: list[int]) -> None:
    """Refuse a token id that the model does not have."""
    if ids and max(ids) >= vocab_size:
        raise InvalidRequest(f"token id {max(ids)} is outside the vocabulary of {vocab_size}")


def check_length(max_model_len: int, prompt_len: int, completion_len: int) -> None:
    """Refuse a prompt and completion that do not fit in the model's context."""
    if prompt_len + completion_len > max_model_len:
        completion = f" and {completion_len} of completion" if prompt_len <= max_model_len else ""
        raise PromptTooLong(f"{prompt_len} tokens{completion}; the model's context is {max_model_len}")


def check_uniform_part(job: Group, known: Collection[str] = ()) -> None:
    """Raise if `skip_uniform` names a part that the rewarded samples lack, unless it is a `known` one."""
    rewarded = [sample for sample in job.samples if sample.reward is not None]
    if isinstance(job.skip_uniform, str) and rewarded:
        parts = {*known, *(name for sample in rewarded for name in sample.rewards or {})}
        if job.skip_uniform not in parts:
            raise InvalidRequest(
                f"skip_uniform: the reward has no part {job.skip_uniform!r}; "
                f"it has {', '.join(sorted(parts)) or 'none'}"
            )


def drop_if_uniform(job: Group) -> None:
    """Raise `UniformRewards` if the job has `skip_uniform`, and the rewards or parts it means are equal."""
    rewarded = [sample for sample in job.samples if sample.reward is not None]
    if isinstance(job.skip_uniform, str):
        what = f"{job.skip_uniform!r} reward"
        values = {(sample.rewards or {}).get(job.skip_uniform) for sample in rewarded} - {None}
    else:
        what = "reward"
        values = {sample.reward for sample in rewarded}
    if job.skip_uniform and len(values) == 1:
        raise UniformRewards(f"every {what} is {values.pop()}")
