"""One group as the page reads it: its samples, and the tokens of one sequence."""

import codecs
from typing import Any, Self

from pydantic import BaseModel

from pipeline.inputs.vocabulary import Vocabulary
from pipeline.protocol.arrays import Array, as_list
from pipeline.protocol.images import image_part
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import Chat, Sample, Span
from pipeline.stats.tally import advantages, floored_rewards
from pipeline.viewer.table import Outcome, error_of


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
    messages: Chat | None
    tokens: int
    versions: list[int]

    @classmethod
    def of(cls, sequence: Sample) -> Self:
        return cls(
            text=sequence.text,
            messages=sequence.messages
            or ([{"role": "assistant", **sequence.reply}] if sequence.reply else None),
            tokens=sequence.num_tokens,
            versions=sorted({span.version for span in sequence.versions}),
        )


class SampleDetail(BaseModel):
    """A sample, without the fields that have an item for each token."""

    reward: float | None
    rewards: dict[str, float]
    advantage: float | None
    finish_reason: str | None
    drawn_tokens: int
    error: str | None
    sequences: list[SequenceDetail]  # its own, and then its branches


class GroupDetail(BaseModel):
    """A group or a failure."""

    id: str
    failure: str | None
    meta: dict[Any, Any]
    prompt: str | Chat | None = None
    prompt_tokens: int = 0
    prompt_images: list[str] = []  # their hashes
    rendered_prompt: str | list[dict[str, Any]] | None = (
        None  # `prompt_ids` as content, if the vocabulary is known
    )
    settings: dict[str, Any] = {}  # the sampling, and the chat's options
    samples: list[SampleDetail] = []
    references: list[str] = []  # the stages whose logprobs the samples have
    vocabulary_notice: str | None = None

    @classmethod
    def of(cls, outcome: Outcome, vocabulary: Vocabulary | None) -> Self:
        group, failure = outcome.group, outcome.failure
        detail = cls(
            id=outcome.id,
            failure=f"{failure.code}: {failure.message}" if failure else None,
            meta=outcome.result.meta,
        )
        if not group:
            return detail
        detail.prompt = group.prompt
        detail.prompt_tokens = group.num_prompt_tokens
        detail.prompt_images = group.image_hashes
        if vocabulary is None:
            detail.vocabulary_notice = "Tokens are shown as ids. For their text, add --tokenizer MODEL."
        elif group.tokenizer not in (None, vocabulary.fingerprint):
            detail.vocabulary_notice = (
                "These ids seem to be of another tokenizer, so their text may be wrong."
            )
        if vocabulary is not None and group.prompt_ids:
            detail.rendered_prompt = _rendered(group, vocabulary)
        options = {name: value for name, value in vars(group.chat_options).items() if value}
        detail.settings = {**group.sampling.model_dump(exclude_unset=True), **options}
        detail.references = sorted({stage for one in group.sequences for stage in _references(one)})
        rewards = floored_rewards(group.samples)
        detail.samples = [
            SampleDetail(
                reward=sample.reward,
                rewards=sample.rewards or {},
                advantage=None if reward is None else advantage,
                finish_reason=sample.finish_reason,
                drawn_tokens=sample.num_loss_tokens,
                error=error_of(sample),
                sequences=[SequenceDetail.of(sequence) for sequence in (sample, *(sample.branches or []))],
            )
            for sample, reward, advantage in zip(group.samples, rewards, advantages(rewards), strict=True)
        ]
        return detail


class Tokens(BaseModel):
    """The columns of one sequence."""

    ids: list[int]
    pieces: list[str] | None  # what each token adds to the text
    logprobs: list[float] | None
    references: dict[str, list[float]]
    loss_mask: list[int] | None
    versions: list[Span]
    images: list[ImageTokens]

    @classmethod
    def of(cls, sequence: Sample, vocabulary: Vocabulary | None) -> Self:
        return cls(
            ids=sequence.token_ids,
            pieces=None if vocabulary is None else _pieces(sequence.token_ids, vocabulary),
            logprobs=sequence.logprobs,
            references={stage: as_list(array) for stage, array in _references(sequence).items()},
            loss_mask=sequence.loss_mask,
            versions=sequence.versions,
            images=ImageTokens.all_of(sequence),
        )


def _rendered(group: Group, vocabulary: Vocabulary) -> str | list[dict[str, Any]]:
    """Return the prompt's ids as text, or as parts in which each image stands for its tokens."""
    pieces = _pieces(group.prompt_ids, vocabulary)
    parts: list[dict[str, Any]] = []
    end = 0
    for image in ImageTokens.all_of(group):
        parts.append({"text": "".join(pieces[end : image.start])})
        parts.append({**image_part(image.sha256), "tokens": image.end - image.start})
        end = image.end
    rest = "".join(pieces[end:])
    return [*parts, {"text": rest}] if parts else rest


def _references(sequence: Sample) -> dict[str, Array]:
    """Return the logprobs of the reference and of each teacher, by stage."""
    arrays = {"reference": sequence.peek("ref_logprobs")}
    arrays |= {f"reference:{name}": one.peek("logprobs") for name, one in (sequence.scores or {}).items()}
    return {stage: array for stage, array in arrays.items() if array is not None}


def _pieces(ids: list[int], vocabulary: Vocabulary) -> list[str]:
    """Return each token's text. A character that spans several tokens goes with the last."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    tokens = (vocabulary[id] for id in ids)
    return [token.name if token.data is None else decode(token.data) for token in tokens]
