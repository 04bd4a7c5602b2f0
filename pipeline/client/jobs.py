"""Builds a validated job from a caller's arguments, and encodes it for the queue."""

import hashlib
import math
import secrets
from collections.abc import Sequence
from operator import length_hint
from typing import Any

from pipeline.protocol.chat import Tools, is_chat
from pipeline.protocol.codec import encode, pack
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import EncodeOnly, Group
from pipeline.protocol.samples import DEFAULT_SAMPLING, Prompt, Sampling, Span
from pipeline.protocol.stages import STAGES, Stage, after_sampling, is_group_stage, teacher_names
from pipeline.streams.job_queue import EncodedJob


def make_job(
    prompt: Prompt,
    sampling: Sampling | None = None,
    *,
    id: str | None = None,
    meta: dict[str, Any] | None = None,
    completions: Sequence[str] | None = None,
    completion_ids: Sequence[Sequence[int]] | None = None,
    rewards: Sequence[float | None] | None = None,
    logprobs: Sequence[Sequence[float]] | None = None,
    loss_masks: Sequence[Sequence[int]] | None = None,
    versions: Sequence[int | Sequence[Span]] | None = None,
    min_version: int = 0,
    skip_uniform: bool | str = False,
    tools: Tools | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    continue_final_message: bool = False,
    chat_template: str | None = None,
    score_top_logprobs: int = 0,
    score_prompt: int | None = None,
    watcher: str | None = None,
    parse_replies: bool = False,
    encode_only: EncodeOnly | None = None,
) -> Group:
    """Build a job, or raise `InvalidRequest`. `Pipeline.submit` and `Group` describe the arguments."""
    samples = _samples(
        text=completions,
        token_ids=completion_ids,
        reward=rewards,
        logprobs=logprobs,
        loss_mask=loss_masks,
        versions=versions,
    )
    sampling = sampling or DEFAULT_SAMPLING
    if not isinstance(sampling, Sampling):
        raise InvalidRequest("sampling: expected a Sampling")
    seed_is_random = sampling.seed is None and not samples
    if seed_is_random:
        sampling = sampling.model_copy(update={"seed": random_seed()})
    prompt_field = "prompt" if is_chat(prompt) or isinstance(prompt, str) else "prompt_ids"
    return Group.checked(
        id=secrets.token_hex(16) if id is None else id,
        sampling=sampling,
        meta={} if meta is None else meta,
        samples=samples,
        min_version=min_version,
        skip_uniform=skip_uniform,
        tools=tools,
        chat_template_kwargs=chat_template_kwargs,
        continue_final_message=continue_final_message,
        chat_template=chat_template,
        seed_is_random=seed_is_random,
        score_top_logprobs=score_top_logprobs,
        score_prompt=score_prompt,
        watcher=watcher,
        parse_replies=parse_replies,
        encode_only=encode_only,
        **{prompt_field: prompt},
    )


def random_seed() -> int:
    """Return a seed of 53 bits, which every reader of JSON keeps exact."""
    return secrets.randbits(53)


def _samples(**columns: Any) -> list[dict[str, Any]]:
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
    if any(Stage.parse(stage).kind == "reward" for stage in stages):
        ungraded = dict.fromkeys(["reward", "rewards", "reward_error"])
        samples = [sample.model_copy(update=ungraded) for sample in samples]
    kept = {
        name: group.peek(name) for name in ("id", "prompt", "prompt_ids", "sampling", "meta", "tokenizer")
    }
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
    if stages[0] == "episode" and not job.prompt:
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
    if {"generate", "episode"} <= set(stages):
        raise InvalidRequest(
            f"stages {stages!r}: list generate or episode, as an episode generates its own turns"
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


def check_final_turn(job: Group, route: Sequence[str]) -> None:
    """Refuse a chat whose last message is the assistant's and is not continued: it may be the answer."""
    is_answered = isinstance(job.prompt, list) and job.prompt and job.prompt[-1]["role"] == "assistant"
    if is_answered and not (job.continue_final_message or job.encode_only or "episode" in route):
        raise InvalidRequest(
            "prompt: the chat ends with the assistant's message; remove it if it is the answer, "
            "or set continue_final_message to continue it"
        )


def wrap(job: Group, route: Sequence[str]) -> EncodedJob:
    """Record the route in the job, and encode it for the queue."""
    job.stages = list(route)
    body = encode(job)
    return EncodedJob(id=job.id, route=",".join(route), cost=len(body), body=body)
