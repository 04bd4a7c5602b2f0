"""One group as the page reads it: its samples, and the tokens of one sequence."""

import heapq
from typing import Any, Self

from pydantic import BaseModel

from pipeline.inputs.vocabulary import Vocabulary
from pipeline.protocol.arrays import Array, as_list
from pipeline.protocol.images import image_part
from pipeline.protocol.messages import Group, common_length
from pipeline.protocol.samples import Sample, Span
from pipeline.stats.tally import advantages, floored_rewards
from pipeline.viewer.conversation import Content, MessageDetail, as_text, marked_conversations, turns_of
from pipeline.viewer.table import Outcome, error_of
from pipeline.viewer.token_text import Lookup, lookup_for, partial_bytes, pieces

_LEAST_LIKELY = 20  # as many as the page steps through


class ImageTokens(BaseModel):
    """The tokens from `start` to `end`, which the page shows as their image."""

    sha256: str
    start: int
    end: int

    @classmethod
    def all_of(cls, owner: Group | Sample) -> list[Self]:
        """Return those of a group's prompt, or of a sequence."""
        pairs = zip(owner.image_hashes or (), owner.image_positions or (), strict=False)
        return [cls(sha256=hash, start=start, end=end) for hash, (start, end) in pairs]


class SequenceDetail(BaseModel):
    """A sample's own sequence, or a branch."""

    text: str | None
    messages: list[MessageDetail] | None  # from where they leave the prompt, or the sample's own
    shared_messages: int  # how many a branch leaves out because the sample's own sequence has them
    tokens: int
    loss_tokens: int
    forced_tokens: int
    versions: list[Span]
    least_likely: list[tuple[float, int]]  # the logprobs and positions of such tokens with loss

    @classmethod
    def all_of(cls, sample: Sample, group: Group, lookup: Lookup | None) -> list[Self]:
        """Return a sample's own sequence, and then its branches."""
        sequences = [sample, *(sample.branches or [])]
        prompt = group.prompt if isinstance(group.prompt, list) else []
        given = [common_length((one.messages or [])[:-1], prompt) for one in sequences]
        chats = marked_conversations(sample, given, lookup)
        details = []
        for sequence, chat, start in zip(sequences, chats, given, strict=True):
            shared = 0
            if sequence is not sample:
                own = (index for index, one in enumerate(chat) if one.origin in ("sampled", "unknown"))
                shared = common_length((sequence.messages or [])[: next(own, -1)], sample.messages or [])
            if sequence.reply and not chat:
                chat = [MessageDetail.of({"role": "assistant", **sequence.reply})]
            mask = sequence.loss_mask or [1] * sequence.num_tokens
            logprobs = [(value, index) for index, value in enumerate(sequence.logprobs or ()) if mask[index]]
            detail = cls(
                text=None if chat else sequence.text,
                messages=chat[max(start, shared) :] or None,
                shared_messages=shared if shared > start else 0,
                tokens=sequence.num_tokens,
                loss_tokens=sum(mask),
                forced_tokens=len(_forced(sequence, group)),
                versions=sequence.versions,
                least_likely=heapq.nsmallest(_LEAST_LIKELY, logprobs),
            )
            details.append(detail)
        return details


class SampleDetail(BaseModel):
    """A sample, without the fields that have an item for each token."""

    reward: float | None
    rewards: dict[str, float]
    advantage: float | None
    finish_reason: str | None
    error: str | None
    sequences: list[SequenceDetail]  # its own, and then its branches


class GroupDetail(BaseModel):
    """A group or a failure."""

    id: str
    failure: str | None
    columns: list[tuple[str, str]]
    prompt: str | list[MessageDetail] | None = None
    prompt_key: str | None = None  # by which the table follows it
    prompt_tokens: int = 0
    prompt_images: list[str] = []  # their hashes
    rendered_prompt: Content | None = None  # `prompt_ids`, if their vocabulary is known
    settings: list[tuple[str, str]] = []  # the sampling, and the chat's options
    samples: list[SampleDetail] = []
    references: list[str] = []  # the stages whose logprobs the samples have
    vocabulary_notice: str | None = None

    @classmethod
    def of(cls, outcome: Outcome, vocabulary: Vocabulary | None) -> Self:
        group, failure = outcome.group, outcome.failure
        detail = cls(
            id=outcome.id,
            failure=f"{failure.code}: {failure.message}" if failure else None,
            columns=_fields(outcome.result.meta),
        )
        if not group:
            return detail
        prompt = group.prompt
        detail.prompt = [MessageDetail.of(one) for one in prompt] if isinstance(prompt, list) else prompt
        detail.prompt_key = outcome.prompt_key
        detail.prompt_tokens = group.num_prompt_tokens
        detail.prompt_images = group.image_hashes
        lookup, detail.vocabulary_notice = lookup_for(group, vocabulary)
        if lookup and group.prompt_ids:
            detail.rendered_prompt = _rendered(group, lookup)
        options = {name: value for name, value in vars(group.chat_options).items() if value}
        detail.settings = _fields({**group.sampling.model_dump(exclude_unset=True), **options})
        detail.references = sorted({stage for one in group.sequences for stage in _references(one)})
        rewards = floored_rewards(group.samples)
        detail.samples = [
            SampleDetail(
                reward=sample.reward,
                rewards=sample.rewards or {},
                advantage=None if reward is None else advantage,
                finish_reason=sample.finish_reason,
                error=error_of(sample),
                sequences=SequenceDetail.all_of(sample, group, lookup),
            )
            for sample, reward, advantage in zip(group.samples, rewards, advantages(rewards), strict=True)
        ]
        return detail


class Tokens(BaseModel):
    """The columns of one sequence."""

    ids: list[int]
    pieces: list[str] | None  # what each token adds to the text
    partial_bytes: dict[int, str]  # by id, of the tokens that hold part of a character
    logprobs: list[float] | None
    references: dict[str, list[float]]
    loss_mask: list[int] | None
    forced: list[int]  # positions
    versions: list[Span]
    images: list[ImageTokens]

    @classmethod
    def of(cls, sequence: Sample, group: Group, vocabulary: Vocabulary | None) -> Self:
        lookup, _ = lookup_for(group, vocabulary)
        return cls(
            ids=sequence.token_ids,
            pieces=pieces(sequence.token_ids, lookup) if lookup else None,
            partial_bytes=partial_bytes(sequence.token_ids, lookup) if lookup else {},
            logprobs=sequence.logprobs,
            references={stage: as_list(array) for stage, array in _references(sequence).items()},
            loss_mask=sequence.loss_mask,
            forced=_forced(sequence, group),
            versions=sequence.versions,
            images=ImageTokens.all_of(sequence),
        )


def _fields(values: dict[Any, Any]) -> list[tuple[str, str]]:
    """Return names and values as text. They are pairs, since JavaScript sorts an object's numeric keys."""
    return [(str(name), as_text(value) or '""') for name, value in values.items()]


def _forced(sequence: Sample, group: Group) -> list[int]:
    """Return the positions that a thinking budget forced. Other masks came with rollouts made elsewhere."""
    mask = sequence.loss_mask
    if not mask or (group.sampling.thinking_budget is None and sequence.messages is None):
        return []
    turns = (turn for turn in turns_of(sequence) if turn.loss_tokens < turn.end - turn.start)
    return [index for turn in turns for index in range(turn.start, turn.end) if not mask[index]]


def _rendered(group: Group, lookup: Lookup) -> Content:
    """Return the prompt's ids as text, in which each image stands for its tokens."""
    texts = pieces(group.prompt_ids, lookup)
    parts: Content = []
    end = 0
    for image in ImageTokens.all_of(group):
        parts.append("".join(texts[end : image.start]))
        parts.append({**image_part(image.sha256), "tokens": image.end - image.start})
        end = image.end
    return [*parts, "".join(texts[end:])]


def _references(sequence: Sample) -> dict[str, Array]:
    """Return the logprobs of the reference and of each teacher, by stage."""
    arrays = {"reference": sequence.peek("ref_logprobs")}
    arrays |= {f"reference:{name}": one.peek("logprobs") for name, one in (sequence.scores or {}).items()}
    return {stage: array for stage, array in arrays.items() if array is not None}
