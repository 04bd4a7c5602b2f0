"""Builds a job from a caller's arguments, refuses one that cannot work, and encodes it for the queue."""

import asyncio
import hashlib
import math
import secrets
from collections.abc import Mapping, Sequence
from operator import length_hint
from pathlib import Path
from typing import Any, Unpack, cast

from pipeline.protocol import limits
from pipeline.protocol.codec import count_ids, encode, pack, run_by_size
from pipeline.protocol.errors import InvalidRequest, TooLarge
from pipeline.protocol.image_sources import has_image_parts, read_images, take_images
from pipeline.protocol.images import chat_image_hashes
from pipeline.protocol.messages import EncodeOnly, GenerateJob, Group, ToolChoice
from pipeline.protocol.samples import DEFAULT_SAMPLING, Chat, ChatKeywords, Prompt, Sampling, Span, is_chat
from pipeline.protocol.stages import STAGES, Stage, after_sampling, has_kind, is_group_stage, teacher_names
from pipeline.streams.job_queue import EncodedJob
from pipeline.streams.status import Fleet
from pipeline.streams.transport.connection import Connection

_BYTES_PER_TOKEN = 24  # an id, up to three logprobs and some text
_BYTES_PER_SCORE = 4  # a named reference's logprob
_BYTES_PER_TOP_LOGPROB = 8  # an id and a logprob
_BYTES_PER_TEXT_TOKEN = 3  # to estimate the tokens of a text; most have more
_OPEN_ENDED_TOKENS = 1 << 17  # what a sample counts as, at most, if its job sets no real limit
_CONTEXT_MAX_AGE = 2.0  # seconds

_JOBS_PER_LOOP_ITERATION = 64


class JobOptions(ChatKeywords, total=False):
    """The keywords of `Pipeline.submit`. Each sets the `Group` field of its name, or one of its samples."""

    id: str | None
    """The job's id, random by default."""
    meta: dict[str, Any] | None
    """Plain data that comes back with the result. Reward functions get it as columns."""
    images: Sequence[Any] | None
    """Paths, data URLs, bytes or PIL images. They go to the prompt's `<image>` placeholders or empty image
    parts, or else before a chat's first question. Token ids must be those of the model's processor."""
    completions: Sequence[str] | None
    """The texts of rollouts made elsewhere. The job then skips generation."""
    completion_ids: Sequence[Sequence[int]] | None
    """The same as token ids."""
    rewards: Sequence[float | None] | None
    """A reward for each of those completions."""
    logprobs: Sequence[Sequence[float]] | None
    """The sampler's logprobs for each of `completion_ids`."""
    loss_masks: Sequence[Sequence[int]] | None
    """For each of `completion_ids`, 1 on the tokens that the policy sampled, else 0."""
    versions: Sequence[int | Sequence[Span]] | None
    """For each completion, the policy version that sampled it, or its spans. For staleness."""
    min_version: int
    """Generation waits for this policy version."""
    skip_uniform: bool | str
    """Drop the group before the reference stage if its rewards, or the parts of this name, are all equal."""
    score_top_logprobs: int
    """How many of its most likely tokens each named reference in `stages` returns."""


class GenerateOptions(JobOptions, total=False):
    """The keywords of `Pipeline.generate`. The gateway alone uses these, which `GenerateJob` describes."""

    score_prompt: int | None
    parse_replies: bool
    tool_choice: ToolChoice | None
    watcher: str | None
    encode_only: EncodeOnly | None


# The options that bring rollouts made elsewhere, and the field that each fills in a sample
_SAMPLE_FIELDS = {
    "completions": "text",
    "completion_ids": "token_ids",
    "rewards": "reward",
    "logprobs": "logprobs",
    "loss_masks": "loss_mask",
    "versions": "versions",
}


def check_keywords(options: Mapping[str, object], known: frozenset[str]) -> None:
    """Raise `TypeError` for a keyword that is not `known`, as a function that named each of them would."""
    if not known.issuperset(options):
        raise TypeError(f"unexpected keyword argument {min(options.keys() - known)!r}")


def make_job(
    prompt: Prompt, sampling: Sampling | None = None, **options: Unpack[GenerateOptions]
) -> GenerateJob:
    """Build a job, or raise `InvalidRequest`."""
    fields: dict[str, Any] = dict(options)
    columns = {field: fields.pop(name) for name, field in _SAMPLE_FIELDS.items() if name in fields}
    samples = _samples(columns)
    sampling = sampling or DEFAULT_SAMPLING
    if not isinstance(sampling, Sampling):
        raise InvalidRequest("sampling: expected a Sampling")
    seed_is_random = sampling.seed is None and not samples
    if seed_is_random:
        sampling = sampling.model_copy(update={"seed": random_seed()})
    fields |= _prompt_fields(prompt, fields.pop("images", None))
    if fields.get("id") is None:
        fields["id"] = secrets.token_hex(16)
    if fields.get("meta") is None:
        fields["meta"] = {}
    return GenerateJob.checked(**fields, sampling=sampling, samples=samples, seed_is_random=seed_is_random)


def _prompt_fields(prompt: Any, images: object) -> dict[str, Any]:
    """Return the fields of a job that hold its prompt and its images."""
    if is_chat(prompt):
        prompt, files = take_images(prompt, images, folder=Path())
        hashes = chat_image_hashes(prompt) if files else []
    else:
        hashes, files = read_images(prompt, images, folder=Path())
    name = "prompt" if is_chat(prompt) or isinstance(prompt, str) else "prompt_ids"
    return {name: prompt, "image_hashes": hashes, "image_files": files}


def random_seed() -> int:
    """Return a seed of 53 bits, which every reader of JSON keeps exact."""
    return secrets.randbits(53)


def _samples(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """Turn the columns of rollouts made elsewhere into each sample's fields. A NaN reward becomes None."""
    given = {name: column for name, column in columns.items() if column is not None}
    if not given:
        return []
    if not given.keys() & {"text", "token_ids"}:
        raise InvalidRequest("rewards, logprobs, loss_masks and versions need completions or completion_ids")
    for field, keyword in (("logprobs", "logprobs"), ("loss_mask", "loss_masks")):
        if field in given and "token_ids" not in given:
            raise InvalidRequest(
                f"{keyword} need completion_ids: text may not encode to the tokens that were drawn"
            )
    keywords = "completions, completion_ids, rewards, logprobs, loss_masks and versions"
    if any(isinstance(column, str | dict) or not hasattr(column, "__len__") for column in given.values()):
        raise InvalidRequest(f"{keywords} are lists, one item a sample")
    lengths = {len(column) for column in given.values()}
    if len(lengths) > 1 or lengths == {0}:
        raise InvalidRequest(f"{keywords} need one length, at least 1")
    samples = [dict(zip(given, values, strict=True)) for values in zip(*given.values(), strict=True)]
    for sample in samples:
        reward = sample.get("reward")
        if isinstance(reward, float) and math.isnan(reward):
            sample["reward"] = None
        version = sample.get("versions", [])
        if not isinstance(version, list | tuple):  # one number, for all of the sample's tokens
            sample["versions"] = [
                {"version": version, "start": 0, "end": length_hint(sample.get("token_ids"))}
            ]
    return samples


def job_to_rescore(group: Group, stages: Sequence[str], score_top_logprobs: int) -> Group:
    """Return a copy of a finished group as a job for `stages`. If those grade it, it loses its rewards."""
    check_stages(stages)
    if not group.samples or not stages or any(Stage.parse(stage).paced for stage in stages):
        raise InvalidRequest("rescore takes a group with samples, and reward or reference stages")
    samples = group.samples
    if has_kind(stages, "reward"):
        ungraded = dict.fromkeys(["reward", "rewards", "reward_error"])
        samples = [sample.model_copy(update=ungraded) for sample in samples]
    names = ("id", "prompt", "prompt_ids", "sampling", "meta", "tokenizer")
    kept = {name: group.peek(name) for name in (*names, "image_hashes", "image_positions", "image_files")}
    options = vars(group.chat_options)
    return Group.checked(**kept, **options, samples=samples, score_top_logprobs=score_top_logprobs)


def route_for(job: Group, stages: Sequence[str] | None) -> list[str]:
    """Return the stages that the job will visit. A job that brings its samples skips generation."""
    check_score_top_logprobs(job.score_top_logprobs, stages or [])
    _check_uniform_part(job, stages or [])
    if stages is None:
        return ["reference" if job.samples else "generate"]
    check_stages(stages)
    if job.samples:
        return after_sampling(stages)
    if not stages or not Stage.parse(stages[0]).paced:
        raise InvalidRequest(
            "a job without completions must start at the generate stage or the episode stage"
        )
    if has_kind(stages, "episode") and not job.prompt:
        raise InvalidRequest("an episode's prompt is text or a chat, as an agent cannot read token ids")
    return list(stages)


def _check_uniform_part(job: Group, stages: Sequence[str]) -> None:
    """Refuse a `skip_uniform` that names a part which no sample has and no stage could give."""
    part = job.skip_uniform
    if not isinstance(part, str) or any(part in (sample.rewards or {}) for sample in job.samples):
        return
    if not any(str(stage).startswith(("reward", "episode")) for stage in stages):
        raise InvalidRequest(f"skip_uniform: the part {part!r} needs a reward stage or an episode stage")


def check_stages(stages: Sequence[str]) -> None:
    """Refuse a route that has an unknown stage, or the same stage twice."""
    known = all(isinstance(stage, str) and is_group_stage(stage) for stage in stages)
    if isinstance(stages, str) or not known or len(set(stages)) < len(stages):
        raise InvalidRequest(
            f"stages {stages!r}: list each of {', '.join(STAGES)} at most once; "
            "a named stage is written like reference:big"
        )
    if sum(Stage.parse(stage).paced for stage in stages) > 1:
        raise InvalidRequest(
            f"stages {stages!r}: list generate or one episode stage, as an episode generates its own turns"
        )


def check_score_top_logprobs(count: int, stages: Sequence[str]) -> None:
    """Refuse top logprobs that no stage of the route would give."""
    if count:
        check_stages(stages)
        if not teacher_names(stages):
            raise InvalidRequest("score_top_logprobs needs a teacher: a stage such as reference:big")


def prompt_digest(job: Group) -> str:
    """Return a hash of the prompt as it was given, with the options of its chat."""
    return hashlib.blake2b(pack(job.prompt_columns()), digest_size=8).hexdigest()


def check_final_turn(job: GenerateJob, route: Sequence[str]) -> None:
    """Refuse a chat whose last message is the assistant's and is not continued: it may be the answer."""
    is_answered = isinstance(job.prompt, list) and job.prompt and job.prompt[-1]["role"] == "assistant"
    if is_answered and not (job.continue_final_message or job.encode_only or has_kind(route, "episode")):
        raise InvalidRequest(
            "prompt: the chat ends with the assistant's message; remove it if it is the answer, "
            "or set continue_final_message to continue it"
        )


def wrap(job: Group, route: Sequence[str]) -> EncodedJob:
    """Record the route in the job, and encode it for the queue."""
    job.stages = list(route)
    body = encode(job)
    try:
        files = {hash: job.image_files[hash] for hash in job.all_image_hashes}
    except KeyError as error:
        raise InvalidRequest(f"the job lacks the file of its image {error}") from None
    cost = len(body) + sum(map(len, files.values()))
    return EncodedJob(id=job.id, route=",".join(route), cost=cost, body=body, image_files=files)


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
    if job.samples:  # the policy samples nothing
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


class JobEncoder:
    """Turns the arguments of `generate` and `submit` into jobs for the queue."""

    def __init__(self, connection: Connection) -> None:
        self._result_size = ResultSizeCheck(connection)
        self._slots = asyncio.Semaphore(_JOBS_PER_LOOP_ITERATION)

    async def throttle(self) -> None:
        """Let only a few calls encode their jobs in each iteration of the event loop.

        When thousands of calls start at once, the first jobs are then sent before the last are encoded.
        """
        await self._slots.acquire()
        asyncio.get_running_loop().call_soon(self._slots.release)

    async def encode(
        self,
        prompt: Prompt,
        sampling: Sampling | None,
        stages: Sequence[str] | None,
        options: Mapping[str, Any],
        allow_final_assistant: bool,
    ) -> EncodedJob:
        """Build and encode a job, or raise `InvalidRequest`. `options` are the keywords of `make_job`."""

        def build() -> tuple[Group, EncodedJob]:
            group = make_job(prompt, sampling, **options)
            route = route_for(group, stages)
            if not allow_final_assistant:
                check_final_turn(group, route)
            encoded = wrap(group, route)
            if options.get("id") is not None:  # a random id is never known
                encoded = encoded._replace(prompt_digest=prompt_digest(group))
            return group, encoded

        if options.get("images") is not None or (is_chat(prompt) and has_image_parts(cast(Chat, prompt))):
            group, encoded = await asyncio.to_thread(build)
        else:
            num_ids = _count_given_ids(prompt, options.get("completion_ids"))
            group, encoded = await run_by_size(build, num_items=num_ids)
        await self._result_size.check(group, len(encoded.body))
        return encoded

    async def encode_again(self, group: Group, stages: Sequence[str], score_top_logprobs: int) -> EncodedJob:
        """Encode a finished group for `Pipeline.rescore`, or raise `InvalidRequest`."""
        job = job_to_rescore(group, stages, score_top_logprobs)
        route = route_for(job, stages)
        encoded = await run_by_size(wrap, job, route, num_items=count_ids(job))
        await self._result_size.check(job, len(encoded.body))
        return encoded


def _count_given_ids(prompt: Prompt, completion_ids: Any) -> int:
    """Return about how many token ids a job has. The arguments are not validated yet."""
    completions = completion_ids if length_hint(completion_ids) else ()
    return length_hint(prompt) + sum(map(length_hint, completions))
