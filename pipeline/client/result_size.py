"""Refuses a job whose result could outgrow a message, before any work is spent on it."""

import asyncio

from pipeline.protocol import limits
from pipeline.protocol.errors import TooLarge
from pipeline.protocol.messages import GenerateJob, Group
from pipeline.protocol.stages import teacher_names
from pipeline.streams.connection import Connection
from pipeline.streams.status import Fleet

_BYTES_PER_TOKEN = 24  # an id, up to three logprobs and some text
_BYTES_PER_SCORE = 4  # a named reference's logprob
_BYTES_PER_TOP_LOGPROB = 8  # an id and a logprob
_BYTES_PER_TEXT_TOKEN = 3  # to estimate the tokens of a text; most have more
_OPEN_ENDED_TOKENS = 1 << 17  # what a sample counts as, at most, if its job sets no real limit
_CONTEXT_MAX_AGE = 2.0  # seconds


class ResultSizeCheck:
    """Compares a job's largest result with the message limit. It asks Redis only about jobs that are over."""

    def __init__(self, connection: Connection) -> None:
        self._fleet = Fleet(connection, ["generate"], brief=True)
        self._read_lock = asyncio.Lock()

    async def check(self, job: Group, job_bytes: int) -> None:
        """Raise `TooLarge` if the result of `job`, which is `job_bytes` long when encoded, may not fit."""
        free = limits.MESSAGE_BYTES - job_bytes - _prompt_growth(job)
        if job.samples:
            tokens = sum(
                one.num_tokens or len(one.text or "") // _BYTES_PER_TEXT_TOKEN for one in job.samples
            )
            if tokens * _bytes_per_token(job) > free:
                raise _too_large(
                    f"completions of {tokens:,} tokens in all{_describe_scores(job)}",
                    "split them over several jobs",
                )
            return
        if free < 0:
            raise _too_large("this prompt", "shorten it, or ask for fewer of its top logprobs")
        sampling = job.sampling
        fitting = free // (sampling.n * _bytes_per_token(job))
        if sampling.max_tokens > fitting and await self._longest_sample(job) > fitting:
            raise _too_large(
                f"n = {sampling.n}, max_tokens = {sampling.max_tokens:,} "
                f"and top_logprobs = {sampling.top_logprobs}{_describe_scores(job)}",
                f"lower one of them (max_tokens = {fitting:,} fits)",
            )

    async def _longest_sample(self, job: Group) -> int:
        """Return how many tokens a sample counts as. A huge `max_tokens` means "up to the context"."""
        max_tokens = job.sampling.max_tokens
        max_model_len = await self._read_max_model_len()
        if max_model_len is None:
            return min(max_tokens, _OPEN_ENDED_TOKENS)
        tokens = min(max_tokens, max_model_len - job.num_prompt_tokens)
        is_open_ended = tokens < max_tokens or max_tokens == max_model_len
        return min(tokens, _OPEN_ENDED_TOKENS) if is_open_ended and not job.sampling.ignore_eos else tokens

    async def _read_max_model_len(self) -> int | None:
        """Return the context of a live generate worker, if it reports one."""
        async with self._read_lock:
            for max_age in (_CONTEXT_MAX_AGE, 0):  # a cached snapshot may miss a worker that has just started
                workers = (await self._fleet.snapshot(max_age)).workers()
                if workers and workers[0].context:
                    return workers[0].context
            return None


def _bytes_per_token(job: Group) -> int:
    """Return the bytes that the job's stages may add for each token of a sample."""
    top_logprobs = job.top_logprobs_per_token
    if job.samples:  # the policy draws nothing
        top_logprobs -= job.sampling.top_logprobs
    scores = len(teacher_names(job.stages))
    return _BYTES_PER_TOKEN + _BYTES_PER_SCORE * scores + _BYTES_PER_TOP_LOGPROB * top_logprobs


def _describe_scores(job: Group) -> str:
    teachers = ", ".join(teacher_names(job.stages))
    return f", scored by {teachers} with score_top_logprobs = {job.score_top_logprobs}" if teachers else ""


def _prompt_growth(job: Group) -> int:
    """Return the bytes that the prompt's ids and scores may add."""
    tokens = job.num_prompt_tokens or len(str(job.prompt)) // _BYTES_PER_TEXT_TOKEN
    ids = 0 if job.num_prompt_tokens else 4 * tokens
    if not isinstance(job, GenerateJob) or job.score_prompt is None:
        return ids
    return ids + tokens * _BYTES_PER_TOP_LOGPROB * (1 + job.score_prompt)


def _too_large(cause: str, advice: str) -> TooLarge:
    limit = limits.MESSAGE_BYTES >> 20
    return TooLarge(f"with {cause}, the result could exceed the {limit} MiB limit of a message; {advice}")
