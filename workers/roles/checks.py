"""The checks between a job and an engine. After them, an engine trusts the ids."""

import asyncio

from pipeline.protocol.errors import InvalidRequest, PromptTooLong, UniformRewards
from pipeline.protocol.messages import Group
from workers.engine.protocol import Engine

_LONGEST_TOKEN = 256  # characters; text longer than the context in such tokens is refused unread
_QUICK_TEXT = 20_000


async def encode_prompt(engine: Engine, job: Group) -> None:
    if not job.prompt_ids and job.prompt:
        size = len(str(job.prompt))
        if size > _LONGEST_TOKEN * engine.context:
            raise PromptTooLong(f"{size} characters; the model's context is {engine.context} tokens")
        encode = engine.text.encode_prompt
        job.prompt_ids = (
            encode(job.prompt) if size < _QUICK_TEXT else await asyncio.to_thread(encode, job.prompt)
        )
    if not job.prompt_ids:
        raise InvalidRequest("the prompt is empty")
    check_ids(engine.vocabulary, job.prompt_ids)


def check_ids(vocabulary: int, ids: list[int]) -> None:
    if ids and max(ids) >= vocabulary:
        raise InvalidRequest(f"token id {max(ids)} is outside the vocabulary of {vocabulary}")


def check_length(context: int, prompt: int, completion: int) -> None:
    if prompt + completion > context:
        more = f" and {completion} of completion" if prompt <= context else ""
        raise PromptTooLong(f"{prompt} tokens{more}; the model's context is {context}")


def check_variety(job: Group) -> None:
    rewards = {sample.reward for sample in job.samples} - {None}
    if job.skip_uniform and len(rewards) == 1:
        raise UniformRewards(f"every reward is {rewards.pop()}")
