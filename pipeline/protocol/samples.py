"""Prompts, chats, sampling parameters and samples: the part of the protocol that engines know."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self, TypedDict

from pydantic import (
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from pipeline.protocol import limits
from pipeline.protocol.arrays import (
    FloatRows,
    Floats,
    IdRows,
    Ids,
    Mask,
    Message,
    Number,
    PackedArray,
    TokenId,
    count_ones,
    row_lengths,
)
from pipeline.protocol.errors import InvalidRequest, explain
from pipeline.protocol.images import ImageHash, ImagePosition

Tools = list[dict[str, Any]]  # JSON schemas of functions, as in OpenAI's API

Chat = list[dict[str, Any]]
Prompt = str | list[int] | Chat
StopString = Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH)]
BiasedId = Annotated[int, Field(ge=0, lt=2**31)]  # not strict, since JSON's keys are text
Bias = Annotated[float, Field(ge=-100, le=100)]

CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
# The fields of `Sampling` that change the logits before a token is sampled
PROCESSORS = (
    "min_p",
    "min_tokens",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "thinking_budget",
    *CONSTRAINTS,
)
_processor_values = attrgetter(*PROCESSORS)

_UNPACK_ITEMS = 256  # numbers or rows at a time


class ChatKeywords(TypedDict, total=False):
    """The options of a chat, as keywords of `Pipeline.submit`."""

    tools: Tools | None
    """The JSON schemas of the functions that the chat template shows to the model."""
    chat_template_kwargs: dict[str, Any] | None
    """Variables for that template, such as `enable_thinking`."""
    continue_final_message: bool
    """Continue the chat's last message, and open no new turn."""
    chat_template: str | None
    """The text of a Jinja template, to use in place of the model's own."""
    processor_kwargs: dict[str, Any] | None
    """How the model's processor sizes and splits images, such as `max_pixels` or `do_image_splitting`."""


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """How a chat is rendered: the `ChatKeywords` as one value. Each is also a field of `Group`."""

    tools: Tools | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    processor_kwargs: dict[str, Any] | None = None

    def given(self) -> dict[str, Any]:
        """Return the options that are set, by name."""
        return {name: value for name, value in vars(self).items() if value}

    def over(self, defaults: "ChatOptions") -> Self:
        """Return these options with the template of `defaults`, and with its kwargs under their own."""
        variables = (defaults.chat_template_kwargs or {}) | (self.chat_template_kwargs or {})
        settings = (defaults.processor_kwargs or {}) | (self.processor_kwargs or {})
        return replace(
            self,
            chat_template=defaults.chat_template,
            chat_template_kwargs=variables or None,
            processor_kwargs=settings or None,
        )


DEFAULT_CHAT_OPTIONS = ChatOptions()
CHAT_OPTION_NAMES = tuple(vars(DEFAULT_CHAT_OPTIONS))


def is_chat(prompt: object) -> bool:
    """True if a prompt is a list of messages, and not text or token ids. It need not be valid."""
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


def is_text_part(part: object) -> bool:
    """True if a part of a message's content is text, in the form of any of OpenAI's APIs."""
    return (
        isinstance(part, dict)
        and part.get("type", "text") in ("text", "input_text", "output_text")
        and isinstance(part.get("text"), str)
    )


def content_text(content: object, separator: str = "") -> str:
    """Return a message's content as one text. Raises `InvalidRequest` for a part that is not text."""
    if not isinstance(content, list):
        return "" if content is None else str(content)
    for part in content:
        if not is_text_part(part):
            kind = part.get("type") if isinstance(part, dict) else None
            if kind in (None, "text"):
                raise InvalidRequest('each part of content must be {"type": "text", "text": TEXT}')
            raise InvalidRequest(f"content of the type {kind!r:.80} is not supported")
    return separator.join(part["text"] for part in content)


class Sampling(Message):
    """Sampling parameters. The defaults sample from the model's own distribution, unchanged."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    n: int = Field(default=1, ge=1, le=limits.SAMPLES)
    """The number of samples in the group."""
    max_tokens: int = Field(default=256, ge=1, le=limits.TOKENS)
    """The most tokens that a sample may have."""
    temperature: float = Field(default=1.0, ge=0, le=1e6)
    """Divides the logits. 0 means greedy."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Keep the likeliest tokens up to this much probability. Applied after `top_k`. 1 turns it off."""
    top_k: int = Field(default=0, ge=0, lt=2**31)
    """Keep so many of the likeliest tokens. 0, -1 and None turn it off."""
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    """A job without a seed gets a random one, which its result records."""
    stop: list[StopString] = Field(default_factory=list, max_length=limits.STOP_STRINGS)
    """Strings that end a sample. They are cut from `text`, but not from `token_ids`."""
    stop_token_ids: list[TokenId] = Field(default_factory=list, max_length=limits.SAMPLES)
    """Tokens that end a sample, even with `ignore_eos`."""
    ignore_eos: bool = False
    """Go on past the model's own end-of-sequence tokens."""
    top_logprobs: int = Field(default=0, ge=0, le=limits.TOP_LOGPROBS)
    """How many of the most likely tokens to return at each position."""
    skip_special_tokens: bool = True
    """Leave special tokens out of `text`, but for those around reasoning and tool calls."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Drop the tokens that are less than so many times as likely as the likeliest. Applied before `top_k`."""
    min_tokens: int = Field(default=0, ge=0, le=limits.TOKENS)
    """No stop token is sampled until a sample has so many tokens. Stop strings still end it."""
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    """Above 1, it makes the tokens of the prompt and of the sample less likely, as in transformers."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Subtracted from the logit of each token that the sample has."""
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Subtracted from a token's logit for each time that the sample has it."""
    logit_bias: dict[BiasedId, Bias] | None = Field(default=None, max_length=limits.LOGIT_BIASES)
    """What to add to the logits of these token ids, from -100 to 100."""
    thinking_budget: int | None = Field(default=None, ge=0, le=limits.TOKENS)
    """The most tokens of thinking. Then its closing tag is forced, and has no loss."""
    json_schema: dict[str, Any] | None = None
    """The answer is JSON that fits this schema."""
    regex: str | None = Field(default=None, min_length=1)
    """The whole answer matches this regular expression."""
    choices: list[str] | None = Field(default=None, min_length=1)
    """The answer is one of these texts."""
    grammar: str | None = Field(default=None, min_length=1)
    """The answer follows this grammar, in Lark's syntax or in GBNF."""

    if not TYPE_CHECKING:  # type checkers keep the signature that the fields give

        def __init__(self, /, **fields: Any) -> None:
            try:
                super().__init__(**fields)
            except ValidationError as error:
                raise InvalidRequest(explain(error)) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop or []

    @field_validator("top_k", mode="before")
    @classmethod
    def _normalise_top_k(cls, top_k: Any) -> Any:
        return 0 if top_k is None or top_k == -1 else top_k

    @field_validator("temperature")
    @classmethod
    def _check_temperature(cls, temperature: float) -> float:
        if 0 < temperature < 1e-6:
            raise ValueError("must be 0 (greedy) or at least 1e-6")
        return temperature

    @field_validator("logit_bias")
    @classmethod
    def _normalise_logit_bias(cls, bias: dict[int, float] | None) -> dict[int, float] | None:
        return bias or None

    @field_validator("thinking_budget", mode="before")
    @classmethod
    def _normalise_thinking_budget(cls, budget: Any) -> Any:
        return None if budget == -1 else budget

    @field_validator(*CONSTRAINTS)
    @classmethod
    def _check_constraint(cls, constraint: Any, info: ValidationInfo) -> Any:
        if constraint is None:
            return None
        if others := [name for name in CONSTRAINTS if info.data.get(name) is not None]:
            raise ValueError(f"cannot be used with {others[0]}")
        try:
            limits.check_plain(constraint, limits.CONSTRAINT_BYTES)
            return json.loads(json.dumps(constraint, allow_nan=False))  # so it holds only what JSON can
        except (InvalidRequest, TypeError) as error:
            raise ValueError(str(error)) from None

    @property
    def processors(self) -> list[str]:
        """The names of the `PROCESSORS` that are set."""
        values = _processor_values(self)
        if values == _PROCESSORS_OFF:
            return []
        return [name for name, on, off in zip(PROCESSORS, values, _PROCESSORS_OFF, strict=True) if on != off]

    @property
    def has_kept_logmass(self) -> bool:
        """True if tokens are sampled from another distribution than that of their `logprobs`."""
        return self.truncated or (self.temperature > 0 and bool(self.processors))

    @property
    def truncated(self) -> bool:
        """True if top-k or top-p cuts the distribution."""
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)


DEFAULT_SAMPLING = Sampling()
_PROCESSORS_OFF = _processor_values(DEFAULT_SAMPLING)


class Column(NamedTuple):
    """A field of `Sample` that has an item for each token."""

    kind: Literal["float", "id", "mask"]
    has_rows: bool = False  # each item is a list
    token_field: str | None = (
        None  # where an engine's `SampledToken` has the item, if engines fill the column
    )
    is_wanted: Callable[[Sampling], object] = lambda _: True  # whether they do for these parameters


# Validation, saved progress, episodes, engines' samples, Parquet and `to_tensors` all follow this table.
COLUMNS = {
    "logprobs": Column("float", token_field="logprob"),
    "kept_logmass": Column("float", token_field="kept_logmass", is_wanted=attrgetter("has_kept_logmass")),
    "ref_logprobs": Column("float"),
    "top_token_ids": Column(
        "id", has_rows=True, token_field="top_token_ids", is_wanted=attrgetter("top_logprobs")
    ),
    "top_logprobs": Column(
        "float", has_rows=True, token_field="top_logprobs", is_wanted=attrgetter("top_logprobs")
    ),
    "loss_mask": Column(
        "mask", token_field="has_loss", is_wanted=lambda sampling: sampling.thinking_budget is not None
    ),
}
SAMPLED_COLUMNS = {name: column for name, column in COLUMNS.items() if column.token_field}


class Span(Message):
    """Tokens `start` to `end` (exclusive) were sampled from policy `version`."""

    version: int = Field(ge=0)
    start: int = Field(ge=0)
    end: int = Field(ge=0)


class EpisodeError(Message):
    """Why an episode has no result. `code` is an error's code, as in a `Failure`."""

    code: str
    message: str


class Scores(Message):
    """What a named reference, such as a teacher, makes of a sequence, at the job's temperature."""

    logprobs: Floats
    """Its logprob of each of the sequence's tokens."""
    top_token_ids: IdRows | None = None
    """Its most likely tokens at each position, if the job's `score_top_logprobs` is set."""
    top_logprobs: FloatRows | None = None
    """The logprobs of `top_token_ids`."""


SCORE_COLUMNS = tuple(Scores.model_fields)


class Sample(Message):
    """One completion, or one episode. A field that no stage has filled is None."""

    token_ids: Ids = Field(default_factory=list)
    """The sampled ids, including a stop token. They are never decoded and encoded again."""
    text: str | None = None
    """The decoded completion, cut at a stop string."""
    reply: dict[str, Any] | None = None
    """With `parse_replies`, the text as an assistant message: content, reasoning and tool calls."""
    logprobs: Floats | None = None
    """`log_softmax(logits / temperature)[token]` over the whole vocabulary, in float32."""
    logprobs_kind: Literal["untempered", "renormalised"] | None = None
    """Set only if the engine could not give `logprobs` their usual meaning."""
    kept_logmass: Floats | None = None
    """`logprobs - kept_logmass` is the logprob under the distribution that was really sampled from."""
    top_token_ids: IdRows | None = None
    """The most likely tokens at each position, if `Sampling.top_logprobs` is set."""
    top_logprobs: FloatRows | None = None
    """The logprobs of `top_token_ids`."""
    ref_logprobs: Floats | None = None
    """The reference model's logprobs, at the same temperature."""
    reward: Number | None = None
    reward_error: str | None = None
    """Why the reward function gave no reward."""
    finish_reason: Literal["stop", "length"] | None = None
    versions: list[Span] = Field(default_factory=list)
    """The policy version that each token was sampled from."""
    kept_kv: bool | None = None
    """True if some tokens were sampled behind keys and values of older weights, as `--keep-kv` allows."""
    starts_in_thinking: bool | None = None
    """True if the prompt ends with a tag such as `<think>`, so that `text` is thinking until it is closed."""
    loss_mask: Mask | None = None
    """1 on the tokens that the policy sampled, and 0 on context and forced tokens. None means all 1."""
    messages: Chat | None = None
    """An episode's conversation, to read and to grade."""
    branches: list["Sample"] | None = None
    """An episode's other sequences, each behind the group's `prompt_ids`. They share this sample's reward."""
    rewards: dict[str, Number] | None = None
    """The reward's parts by name, without their weights."""
    error: EpisodeError | None = None
    """Set if the episode failed. It then has no reward, and has tokens only if it failed by its own fault."""
    image_hashes: list[ImageHash] | None = Field(default=None, max_length=limits.IMAGES)
    """The images whose tokens lie in `token_ids`, in order, such as those of an episode's tools."""
    image_positions: list[ImagePosition] | None = Field(default=None, max_length=limits.IMAGES)
    """Where each of them lies in `token_ids`."""
    scores: dict[str, Scores] | None = None
    """The scores of each named reference: the stage `reference:big` fills `scores["big"]`."""

    @property
    def sequences(self) -> list["Sample"]:
        """The sequences to train on: the sample itself, then its branches.

        An episode without tokens has none: we failed it, or its agent never called the model.
        """
        is_episode = self.error or self.messages is not None
        return [] if is_episode and not self.num_tokens else [self, *(self.branches or [])]

    @property
    def starts_with_context(self) -> bool:
        """True if the first token has no loss. Only such a sequence can do without `prompt_ids`."""
        return next(iter(self.peek("loss_mask") or []), 1) == 0

    @property
    def num_loss_tokens(self) -> int:
        """How many tokens carry loss, in all of `sequences`."""
        return sum(
            sequence.num_tokens if (mask := sequence.peek("loss_mask")) is None else count_ones(mask)
            for sequence in self.sequences
        )

    @property
    def num_tokens(self) -> int:
        """`len(token_ids)`, without unpacking them."""
        return len(self.peek("token_ids"))

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        _check_columns(self, COLUMNS, self.num_tokens)
        for scores in (self.scores or {}).values():
            _check_columns(scores, SCORE_COLUMNS, self.num_tokens)
        return self

    @model_validator(mode="after")
    def _check_episode(self) -> Self:
        if self.error and self.reward is not None:
            raise ValueError("a failed episode has no reward")
        if any(branch.branches for branch in self.branches or []):
            raise ValueError("a branch has no branches of its own")
        return self


def _check_columns(message: Sample | Scores, names: Iterable[str], num_tokens: int) -> None:
    """Refuse a column that lacks an item for each token, and top logprobs whose rows differ in length."""
    for name in names:
        values = message.peek(name)
        if values is not None and len(values) != num_tokens:
            raise ValueError(f"{len(values)} {name} for {num_tokens} token ids")
    for rows in (message.peek("top_token_ids"), message.peek("top_logprobs")):
        lengths = row_lengths(rows or [])
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError("every position needs the same number of top logprobs, at least one")


def iter_field(message: Message, name: str, start: int = 0) -> Iterator[Any]:
    """Yield the numbers or the rows of an array field from `start` on, and nothing if the field is None."""
    array = message.peek(name)
    if not isinstance(array, PackedArray):
        yield from (array or [])[start:]
        return
    for first in range(start, len(array), _UNPACK_ITEMS):
        item_bytes = len(array.data) // len(array)
        data = array.data[first * item_bytes : (first + _UNPACK_ITEMS) * item_bytes]
        yield from PackedArray(array.dtype, [len(data) // item_bytes, *array.shape[1:]], data).tolist()


def iter_logprobs(sample: Sample, start: int = 0) -> Iterator[tuple[int, float]]:
    """Yield the id and the logprob of each token from `start` on."""
    return zip(iter_field(sample, "token_ids", start), iter_field(sample, "logprobs", start), strict=False)


def iter_top_logprobs(sample: Sample, start: int = 0) -> Iterator[Iterator[tuple[int, float]]]:
    """Yield the ids and the logprobs of the likeliest tokens, if any, at each position from `start` on."""
    ids = iter_field(sample, "top_token_ids", start)
    logprobs = iter_field(sample, "top_logprobs", start)
    for _ in range(start, sample.num_tokens):
        yield zip(next(ids, ()), next(logprobs, ()), strict=True)
