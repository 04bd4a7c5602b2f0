"""Encodes and checks a job before it reaches an engine, which then trusts the ids."""

import asyncio
import hashlib
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from pipeline.protocol.arrays import as_list
from pipeline.protocol.codec import run_by_size
from pipeline.protocol.errors import InvalidRequest, PromptTooLong, UniformRewards
from pipeline.protocol.image_sources import PLACEHOLDER
from pipeline.protocol.images import ImagePosition, image_part
from pipeline.protocol.messages import EncodeOnly, Group
from pipeline.protocol.samples import DEFAULT_CHAT_OPTIONS, Sample
from pipeline.protocol.status import WorkerInfo
from workers.engine.protocol import ModelInput
from workers.engine.samples import new_sample
from workers.text.images import files_of, image_mark
from workers.text.protocol import ImageSpan, TokenizerLike, check_text_size
from workers.text.response_templates import ResponseTemplate

_EDGE = "rollstreamedge"  # text on both sides of an image, to find what a template writes for it
_MAX_TOKEN_CHARS = 256  # text that is only encoded need not fit the context, but for one of such tokens


async def prepare(tokenizer: TokenizerLike, job: Group) -> None:
    """Make a job ready for generation: encode its prompt, check its ids, and create its samples."""
    await encode_prompt(tokenizer, job)
    check_length(tokenizer.max_model_len, len(job.prompt_ids), 1)
    check_ids(tokenizer.vocab_size, [*job.sampling.stop_token_ids, *(job.sampling.logit_bias or ())])
    if job.sampling.stop:
        tokenizer.encode("")  # raises if the model has no tokenizer, which stop strings need
    if not job.samples:
        job.samples = [new_sample(job.sampling) for _ in range(job.sampling.n)]
    for sample in job.samples:
        check_ids(tokenizer.vocab_size, sample.token_ids)


async def encode_prompt(tokenizer: TokenizerLike, job: Group, encode_only: EncodeOnly | None = None) -> None:
    """Fill `job.prompt_ids` from the job's text or chat, unless it has ids already, and check them."""
    if not job.prompt_ids and job.prompt:
        encode = partial(_encode, tokenizer, job, encode_only)
        given = [name for name in job.chat_options.given() if name != "processor_kwargs"]
        if isinstance(job.prompt, str) and given:
            raise InvalidRequest(f"{given[0]} needs chat messages, and the prompt is text")
        if isinstance(job.prompt, str) and not job.image_hashes:
            job.prompt_ids, job.image_positions = await run_by_size(encode, num_items=len(job.prompt))
        else:  # a template or an image may be slow however short the prompt is
            job.prompt_ids, job.image_positions = await asyncio.to_thread(encode)
    if not job.prompt_ids:
        raise InvalidRequest("the prompt is empty")
    check_ids(tokenizer.vocab_size, job.prompt_ids)


def _encode(
    tokenizer: TokenizerLike, job: Group, encode_only: EncodeOnly | None
) -> tuple[list[int], list[ImagePosition]]:
    prompt, is_bare = job.prompt or "", encode_only == "bare"
    text = prompt if isinstance(prompt, str) else tokenizer.render_chat(prompt, job.chat_options, not is_bare)
    if job.image_hashes:
        text = _mark_images(tokenizer, text, job.image_hashes) if isinstance(prompt, str) else text
        return tokenizer.images.expand(text, job.image_files, job.processor_kwargs, whole=not is_bare)
    context = tokenizer.max_model_len
    if not encode_only:
        check_text_size(tokenizer.encode, text, context)
    elif len(text) > _MAX_TOKEN_CHARS * context:
        raise PromptTooLong(f"{len(text)} characters; the model's context is {context} tokens")
    encode = tokenizer.encode_prompt if isinstance(prompt, str) and not is_bare else tokenizer.encode
    return encode(text), []


def _mark_images(tokenizer: TokenizerLike, text: str, hashes: list[str]) -> str:
    """Mark a text's images. `<image>` may stand for what the model's chat template writes for one."""
    token = tokenizer.images.image_token
    if token not in text and PLACEHOLDER in text:
        edge = {"type": "text", "text": _EDGE}
        chat = [{"role": "user", "content": [edge, image_part(hashes[0]), edge]}]
        written = tokenizer.render_chat(chat, DEFAULT_CHAT_OPTIONS).split(_EDGE)[1]
        text = text.replace(PLACEHOLDER, written.replace(image_mark(hashes[0]), token))
    return tokenizer.images.mark(text, hashes)


async def prompt_input(tokenizer: TokenizerLike, job: Group) -> ModelInput:
    """Return an encoded prompt with its images' spans, and note in the job where those lie."""
    spans = await _image_spans(tokenizer, job, job.prompt_ids, job)
    job.image_positions = [(span.start, span.end) for span in spans]
    return ModelInput(job.prompt_ids, spans)


async def sequence_spans(tokenizer: TokenizerLike, job: Group, sequence: Sample) -> tuple[ImageSpan, ...]:
    """Return the spans of the images inside a sequence, counted from the start of its prompt."""
    ids = as_list(sequence.peek("token_ids")) if sequence.image_hashes else []
    spans, offset = await _image_spans(tokenizer, job, ids, sequence), job.num_prompt_tokens
    return tuple(replace(span, start=span.start + offset, end=span.end + offset) for span in spans)


async def _image_spans(
    tokenizer: TokenizerLike, job: Group, ids: list[int], owner: Group | Sample
) -> tuple[ImageSpan, ...]:
    if not owner.image_hashes:
        return ()
    files = files_of(owner.image_hashes, job.image_files)
    return await asyncio.to_thread(
        tokenizer.images.spans, ids, files, job.processor_kwargs, owner.image_positions, owner.image_hashes
    )


async def encode_completion(tokenizer: TokenizerLike, text: str) -> list[int]:
    """Encode a completion that was given as text."""

    def encode() -> list[int]:
        check_text_size(tokenizer.encode, text, tokenizer.max_model_len)
        return tokenizer.encode(text)

    return await run_by_size(encode, num_items=len(text))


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
