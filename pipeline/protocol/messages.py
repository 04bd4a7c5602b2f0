"""The messages on the streams. A job is a `Group`, and each stage fills in its own fields.

An episode's `Turn` leaves out the start of its prompt, as client and worker each keep the latest sequences of
its session. A prefix is named by a hash of its ids, so a worker restores exactly those ids, or says that it
lacks them.
"""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    field_validator,
    model_validator,
)

from pipeline.protocol import limits
from pipeline.protocol.arrays import Ids, Message
from pipeline.protocol.errors import PipelineError, error_for
from pipeline.protocol.images import ImageFiles, ImageHash, ImagePosition, chat_image_hashes, decode_image
from pipeline.protocol.samples import (
    CHAT_OPTION_NAMES,
    DEFAULT_SAMPLING,
    PROCESSORS,
    Chat,
    ChatOptions,
    Sample,
    Sampling,
    Tools,
)
from pipeline.protocol.stages import check_group_stage, teacher_names

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_SEQUENCES = 4  # of one session: an agent, and a few sub-agents that take turns with it

GroupStage = Annotated[str, AfterValidator(check_group_stage)]
EncodeOnly = Literal["prompt", "bare"]


class Turn(Message):
    """Marks a generate job whose `prompt_ids` follow a prefix, and whose result has no prompt."""

    session: str = Field(max_length=limits.ID_LENGTH)
    prefix_tokens: int = Field(default=0, ge=0)
    prefix_hash: str = Field(default="", max_length=64)
    missed: bool = False
    """Set in the result if the worker lacks the prefix. The samples then have what earlier workers saved."""


class SessionHistory:
    """The latest sequences of one session, each a prompt with its completion."""

    def __init__(self, session: str) -> None:
        self._session = session
        self._sequences: list[array[int]] = []

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self._sequences))

    def add(self, ids: Sequence[int]) -> None:
        """Keep a sequence, in place of those that it extends."""
        new = array("i", ids)
        others = [old for old in self._sequences if old != new[: len(old)]]
        self._sequences = [*others, new][-_MAX_SEQUENCES:]

    def turn_for(self, prompt_ids: Sequence[int]) -> Turn:
        """Name the longest kept prefix of a prompt that leaves at least one token to send."""
        ids = array("i", prompt_ids[:-1])
        length = max((common_length(ids, kept) for kept in self._sequences), default=0)
        if not length:
            return Turn(session=self._session)
        return Turn(session=self._session, prefix_tokens=length, prefix_hash=_hash(ids[:length]))

    def prefix_of(self, turn: Turn) -> "array[int] | None":
        """Return the ids that a turn left out, or None if they are not kept."""
        if not turn.prefix_tokens:
            return array("i")
        prefixes = (kept[: turn.prefix_tokens] for kept in reversed(self._sequences))
        return next((prefix for prefix in prefixes if _hash(prefix) == turn.prefix_hash), None)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return how many items two sequences of one type share at their start."""
    low = 0
    high = min(len(first), len(second))
    while low < high:  # a bisection, because slices are compared much faster than items
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def _hash(ids: "array[int]") -> str:
    return hashlib.blake2b(ids, digest_size=16).hexdigest()


class Group(Message):
    """One prompt and its samples. `prompt` is the text or chat as submitted, if there was one."""

    id: str = Field(min_length=1, max_length=limits.ID_LENGTH)
    prompt: str | Chat | None = None
    prompt_ids: Ids = Field(default_factory=list)
    sampling: Sampling = Field(default_factory=lambda: DEFAULT_SAMPLING)
    meta: dict[str, Any] = Field(default_factory=dict)
    """The caller's plain data. Reward functions get it as columns."""
    samples: list[Sample] = Field(default_factory=list, max_length=limits.SAMPLES)
    min_version: int = Field(default=0, ge=0, lt=2**53)
    """Generation waits for this policy version."""
    skip_uniform: bool | Annotated[str, Field(min_length=1, max_length=limits.ID_LENGTH)] = False
    """Drop the group before the reference stage if its rewards, or the parts of this name, are all equal."""
    tokenizer: str | None = None
    """The fingerprint of the vocabulary that its ids belong to, if a worker made them."""
    seed_is_random: bool = False
    """The caller gave no seed, so an engine that takes none need not refuse the job."""
    stages: list[GroupStage] = Field(default_factory=list)
    """The job's whole route, so that a stale group can be run again."""
    tools: Tools | None = None
    """The JSON schemas of the functions that the chat template shows to the model."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template."""
    continue_final_message: bool = False
    """The samples continue the chat's last message."""
    chat_template: str | None = Field(default=None, min_length=1, max_length=limits.META_BYTES)
    """A Jinja template to use in place of the model's own."""
    processor_kwargs: dict[str, Any] | None = None
    """How the model's processor sizes and splits the images."""
    image_hashes: list[ImageHash] = Field(default_factory=list, max_length=limits.IMAGES)
    """The prompt's images, in order. After episodes, those in the `prompt_ids` that they share."""
    image_positions: list[ImagePosition] = Field(default_factory=list, max_length=limits.IMAGES)
    """Where each lies in `prompt_ids`. Ids alone cannot say, since a model may sample a placeholder's id."""
    image_files: ImageFiles = Field(default_factory=dict, exclude=True, repr=False)
    """The files of `all_image_hashes`. They travel beside the message."""
    score_top_logprobs: int = Field(default=0, ge=0, le=limits.TOP_LOGPROBS)
    """How many of its most likely tokens each named reference returns at each position."""

    @field_validator("tools", "chat_template_kwargs", "processor_kwargs")
    @classmethod
    def _check_template_input(cls, value: Any) -> Any:
        limits.check_plain(value, limits.META_BYTES)
        return value or None

    @field_validator("meta")
    @classmethod
    def _check_meta(cls, meta: dict[str, Any]) -> dict[str, Any]:
        limits.check_plain(meta, limits.META_BYTES)
        return meta

    @field_validator("prompt")
    @classmethod
    def _check_chat(cls, prompt: str | Chat | None) -> str | Chat | None:
        if isinstance(prompt, list):
            limits.check_plain(prompt, limits.MESSAGE_BYTES)
            if not all(isinstance(turn.get("role"), str) for turn in prompt):
                raise ValueError("every chat message needs a role")
            if not all("content" in turn or "tool_calls" in turn for turn in prompt):
                raise ValueError("every chat message needs content")
        return prompt

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if not self._has_prompt():
            raise ValueError("the prompt is empty")
        if not self._has_episodes() and self.given_image_hashes != self.image_hashes:
            raise ValueError("image_hashes does not list the images of the chat's parts")
        return self

    def _has_episodes(self) -> bool:
        return any(sample.messages is not None for sample in self.samples)

    def _has_prompt(self) -> bool:
        return bool(self.prompt or self.num_prompt_tokens)

    @property
    def chat_options(self) -> ChatOptions:
        """The fields that say how a chat is rendered."""
        return ChatOptions(**{name: getattr(self, name) for name in CHAT_OPTION_NAMES})

    @property
    def num_prompt_tokens(self) -> int:
        """`len(prompt_ids)`, without unpacking them."""
        return len(self.peek("prompt_ids"))

    @property
    def top_logprobs_per_token(self) -> int:
        """How many top logprobs a token has at the end of the route: the policy's and each teacher's."""
        return self.sampling.top_logprobs + self.score_top_logprobs * len(teacher_names(self.stages))

    @property
    def seed(self) -> int | None:
        """The seed that the samples were generated with."""
        return self.sampling.seed

    @property
    def sequences(self) -> list[Sample]:
        """The sequences of all samples, in the order of the rows of `to_tensors`."""
        return [sequence for sample in self.samples for sequence in sample.sequences]

    @property
    def version(self) -> int | None:
        """The oldest policy version behind any of its tokens. None if its rollouts name none."""
        return min((span.version for sequence in self.sequences for span in sequence.versions), default=None)

    @property
    def given_image_hashes(self) -> list[str]:
        """The images of the prompt as it was submitted, in order."""
        if isinstance(self.prompt, list):
            return chat_image_hashes(self.prompt)
        # Episodes make a chat of a text that has images. So any others came from their environment.
        return [] if self.prompt and self.image_hashes and self._has_episodes() else self.image_hashes

    @property
    def all_image_hashes(self) -> list[str]:
        """The prompt's images in order, and then once each the others that its episodes were shown."""
        given = self.given_image_hashes
        shown = list(self.image_hashes)
        for sample in self.samples:
            shown += (hash for sequence in sample.sequences for hash in sequence.image_hashes or ())
            if sample.error:  # it may have kept only its messages
                shown += chat_image_hashes(sample.messages or [])
        return [*given, *(hash for hash in dict.fromkeys(shown) if hash not in given)]

    @property
    def images(self) -> "list[Image]":
        """The pictures of `all_image_hashes`, decoded."""
        return [decode_image(self.image_files[hash]) for hash in self.all_image_hashes]

    def image_files_of(self, sequence: Sample | None = None) -> list[bytes]:
        """Return the files of the images in the prompt and in one of its sequences, in order."""
        shown = (sequence and sequence.image_hashes) or []
        return [self.image_files[hash] for hash in (*self.image_hashes, *shown)]

    def image_positions_of(self, sequence: Sample | None = None) -> list[ImagePosition]:
        """Return where the images of `image_files_of` lie, counted from the start of the prompt."""
        offset = self.num_prompt_tokens
        shown = (sequence and sequence.image_positions) or []
        return [*self.image_positions, *((start + offset, end + offset) for start, end in shown)]

    def prompt_columns(self) -> dict[str, Any]:
        """Return the prompt as it was given, its images' hashes, and the options of its chat that are set."""
        prompt = {"prompt": self.prompt} if self.prompt else {"prompt_ids": self.prompt_ids}
        images = {"image_hashes": given} if (given := self.given_image_hashes) else {}
        return {**prompt, **images, **self.chat_options.given()}

    def row(self) -> dict[str, Any]:
        """Return the group as a row of `rollstream run`. It is an error row too if every episode failed."""
        samples = [sample.model_dump(exclude_none=True) for sample in self.samples]
        unused = set(PROCESSORS).difference(self.sampling.processors)
        row = {
            "id": self.id,
            **self.prompt_columns(),
            "prompt_ids": self.prompt_ids,
            "seed": self.seed,
            "sampling": self.sampling.model_dump(mode="json", exclude={"seed", *unused}),
            "meta": self.meta,
            "samples": samples,
        }
        if (
            self.image_hashes or "image_hashes" in row
        ):  # as `prompt_ids`, they may be those that episodes share
            row["image_hashes"] = self.image_hashes
        if self.image_positions:
            row["image_positions"] = self.image_positions
        if self.tokenizer:
            row["tokenizer"] = self.tokenizer
        if samples and all("error" in sample for sample in samples):
            row["error"] = samples[0]["error"]
        return row


class ToolChoice(Message):
    """Which tool calls a reply may have. The defaults leave that to the model."""

    required: bool = False
    """The reply has at least one call."""
    name: str | None = None
    """The reply is one call, of this tool."""
    parallel: bool = True
    """The reply may have several calls."""


class GenerateJob(Group):
    """A group with the fields that only the gateway or an episode's turn gives the generate stage."""

    watcher: str | None = Field(default=None, pattern="^[0-9a-f]{32}$")
    """The channel to which partial samples are streamed."""
    parse_replies: bool = False
    """Fill each sample's `reply`, if the model's replies have any markup."""
    tool_choice: ToolChoice | None = None
    """With `parse_replies`, the tool calls that a grammar holds the samples to."""
    score_prompt: int | None = Field(default=None, ge=0, le=limits.TOP_LOGPROBS)
    """If set, the policy scores the prompt too, with this many top logprobs."""
    encode_only: EncodeOnly | None = None
    """If set, the generate stage only fills `prompt_ids`. "bare" adds no BOS and no generation prompt."""
    prompt_scores: Sample | None = None
    """The policy's logprobs of the prompt, from its second token on."""
    turn: Turn | None = None
    """Set on the generate jobs of an episode, which leave out the ids that their worker has."""

    def _has_prompt(self) -> bool:
        return bool(self.turn) or super()._has_prompt()


GENERATE_FIELDS = frozenset(GenerateJob.model_fields.keys() - Group.model_fields.keys())


def prompt_scores(group: Group) -> Sample | None:
    """Return the policy's logprobs of the prompt, if the group's job had `score_prompt`."""
    return group.prompt_scores if isinstance(group, GenerateJob) else None


@dataclass(frozen=True)
class Failure:
    """The outcome of a job that failed or was dropped. `code` names the error, and `meta` is the job's."""

    id: str
    code: str
    message: str
    meta: dict[str, Any]
    prompt_columns: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The job's `Group.prompt_columns`, if it reached a worker."""
    image_files: ImageFiles = field(default_factory=dict, compare=False, repr=False)
    """In a trainer's batch, the files of that prompt's images."""

    @property
    def error(self) -> PipelineError:
        """The failure as an exception of the class that `code` names."""
        return error_for(self.code, self.message)

    def row(self) -> dict[str, Any]:
        """Return the failure as an output row, as `rollstream run` writes it."""
        return {"id": self.id, "error": {"code": self.code, "message": self.message}}


def failure_of(group: Group) -> Failure | None:
    """Return the failure of a group whose episodes all failed. It has the first one's error."""
    errors = [sample.error for sample in group.samples if sample.error]
    if not errors or len(errors) < len(group.samples):
        return None
    return Failure(group.id, errors[0].code, errors[0].message, group.meta)
