"""Records an episode token for token, while its agent speaks in messages. It does no I/O.

    prompt = recorder.prompt(messages, options)    # changes nothing, so requests may overlap
    turn = recorder.record(prompt, sampled, reply)   # `sampled` is the `Sample` that followed `prompt.ids`
    sample = recorder.sample(reward)

`prompt` reuses recorded ids wherever the chat template keeps the history. `record` looks at ids and images
alone: a turn joins a sequence only if its prompt starts with all of that sequence, and else starts a branch.
So each sampled token has loss once, behind what it was sampled from, whatever the template does.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from pipeline.protocol.arrays import Ids, Message, as_list
from pipeline.protocol.images import chat_image_hashes
from pipeline.protocol.messages import common_length
from pipeline.protocol.samples import COLUMNS, SAMPLED_COLUMNS, Chat, ChatOptions, EpisodeError, Sample, Span
from workers.episodes import history
from workers.episodes.history import RunningValues, digest, has_other_reasoning, history_keys, prefix_digests
from workers.episodes.tokens import PlacedImage, Tokens, encode_chat
from workers.rewards.grades import total
from workers.text.chat import text_of
from workers.text.protocol import TokenizerLike

Outcome = float | dict[str, float] | EpisodeError | None  # what an agent returned, or why its episode failed


def build_sequence(tokens: Tokens, turns: list[tuple[int, Sample]]) -> Sample:
    """Return a sequence that has loss on `turns`, each given with its position in `tokens`."""
    last = turns[-1][1]
    sequence = Sample(text=last.text, finish_reason=last.finish_reason)
    _set_tokens(sequence, tokens.cut())
    sequence.loss_mask = [0] * len(tokens.ids)
    for start, sampled in turns:
        mask = as_list(sampled.peek("loss_mask") or [1] * sampled.num_tokens)  # 0 on forced tokens
        sequence.loss_mask[start : start + sampled.num_tokens] = mask
        sequence.versions += _shifted(sampled.versions, start)
        sequence.logprobs_kind = sequence.logprobs_kind or sampled.logprobs_kind
        sequence.kept_kv = sequence.kept_kv or sampled.kept_kv
    for name in SAMPLED_COLUMNS.keys() - {"loss_mask"}:
        parts = [(start, as_list(values)) for start, sampled in turns if (values := sampled.peek(name))]
        # A turn without `kept_logmass` kept the whole mass, whose log is 0.
        if len(parts) == len(turns) or (parts and name == "kept_logmass"):
            setattr(sequence, name, _column(len(tokens.ids), parts))
    return sequence


def share_prompt(samples: list[Sample]) -> Tokens:
    """Cut from all sequences the start that they share, and return it as the group's prompt.

    It holds no token of a turn, and is empty if the sequences differ in their first token.
    """
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    wholes = [
        Tokens.of(one.token_ids, one.image_hashes or [], one.image_positions or []) for one in sequences
    ]
    prompt = wholes[0] if wholes else Tokens()
    for sequence, whole in zip(sequences, wholes, strict=True):
        first_sampled = sequence.versions[0].start if sequence.versions else 0
        prompt = prompt.cut(end=min(first_sampled, prompt.common_length(whole)))
    for sequence, whole in zip(sequences, wholes, strict=True):
        _set_tokens(sequence, whole.cut(len(prompt.ids)))
        for name in COLUMNS:
            if (column := getattr(sequence, name)) is not None:
                setattr(sequence, name, column[len(prompt.ids) :])
        sequence.versions = _shifted(sequence.versions, -len(prompt.ids))
    return prompt


def _set_tokens(sequence: Sample, tokens: Tokens) -> None:
    sequence.token_ids = tokens.ids
    sequence.image_hashes = tokens.image_hashes or None
    sequence.image_positions = tokens.image_positions or None


def _column(length: int, parts: list[tuple[int, list[Any]]]) -> list[Any]:
    """Return a column with each part at its position, and zeros or rows of zeros between them."""
    item = parts[0][1][0]
    zero = [type(item[0])(0)] * len(item) if isinstance(item, list) else type(item)(0)
    column = [zero] * length
    for start, values in parts:
        column[start : start + len(values)] = values
    return column


def _shifted(spans: list[Span], offset: int) -> list[Span]:
    return [Span(version=span.version, start=span.start + offset, end=span.end + offset) for span in spans]


@dataclass(frozen=True)
class TurnPrompt:
    """A request, ready to be generated from."""

    tokens: Tokens
    text: str  # as the chat template renders `messages`
    messages: Chat  # the request's, with each recorded reply as it was sampled
    is_prefill: bool

    @property
    def ids(self) -> list[int]:
        return self.tokens.ids


class Turn(Message):
    """What a reply adds to the record. It refers to earlier turns, so turns are restored in their order."""

    sequence: int = Field(default=0, ge=0)
    shared_tokens: int = Field(default=0, ge=0)
    new_ids: Ids = Field(default_factory=list)
    """The prompt is the first `shared_tokens` ids of that sequence, and then these."""
    new_images: list[PlacedImage] = Field(default_factory=list)
    """Those in `new_ids`."""
    parent: int = Field(default=0, ge=0)
    shared_messages: int = Field(default=0, ge=0)
    new_messages: Chat
    """The conversation is the first `shared_messages` of that turn's, then these. The last is the reply."""
    prompt_chars: int = Field(ge=0)
    prompt_digest: bytes
    """With `prompt_chars`, it tells whether a later prompt's text starts with this one's."""
    drawn: Sample
    """The reply's tokens, as they were sampled."""


@dataclass(eq=False)
class _Sequence:
    """The tokens of one training row, and the turns that were sampled in it."""

    tokens: Tokens
    turns: list["_RecordedTurn"] = field(default_factory=list)


@dataclass(eq=False)
class _RecordedTurn:
    """A turn, with its references resolved."""

    stored: Turn
    sequence: _Sequence
    start: int  # the position of its first sampled token
    messages: Chat  # up to and with its reply
    keys: list[bytes]  # the `history_keys` of those
    sampled_text: str | None = None  # with its special tokens, once a prompt has needed it

    @property
    def tokens(self) -> Tokens:
        """The prompt and the reply."""
        return self.sequence.tokens.cut(end=self.start + self.stored.drawn.num_tokens)

    def is_in(self, keys: list[bytes]) -> bool:
        """True if the conversation that has these keys starts with this turn's."""
        return len(keys) >= len(self.keys) and keys[len(self.keys) - 1] == self.keys[-1]


class Recorder:
    """The record of one episode. A retry is answered with its stored reply, and is not recorded again."""

    def __init__(self, tokenizer: TokenizerLike, files: Mapping[str, bytes] = {}) -> None:
        """`files` has the images of each request, by the time that it is given to `prompt`."""
        self._tokenizer = tokenizer
        self._files = files
        self._turns: list[_RecordedTurn] = []
        self._sequences: list[_Sequence] = []
        self._keys = RunningValues(b"", lambda key, message, _: history_keys([message], before=key)[0])

    def prompt(self, messages: Chat, options: ChatOptions) -> TurnPrompt:
        """Return the prompt for a request, or raise `InvalidRequest` if it cannot be rendered."""
        keys = self._keys.of(messages)
        parent = self._find_parent(messages, keys[:-1] if options.continue_final_message else keys)
        if parent:
            messages = parent.messages + messages[len(parent.messages) :]
        text = self._tokenizer.render_chat(messages, options)

        def preference(turn: _RecordedTurn) -> tuple[int, bool, int]:
            return turn.stored.prompt_chars, turn is parent, turn.stored.drawn.num_tokens

        digests = prefix_digests(text, (turn.stored.prompt_chars for turn in self._turns))
        earlier = [
            turn for turn in self._turns if digests[turn.stored.prompt_chars] == turn.stored.prompt_digest
        ]
        for turn in sorted(earlier, key=preference, reverse=True):
            new_text = self._text_after(turn, text, options, passed_back=turn.is_in(keys))
            if new_text is not None:
                tokens = turn.tokens
                tokens.extend(self._encode_after(tokens.ids[-1], new_text, options))
                break
        else:
            tokens = encode_chat(self._tokenizer, text, options, self._files, whole=True)
        return TurnPrompt(tokens, text, messages, is_prefill=options.continue_final_message)

    def record(self, prompt: TurnPrompt, sampled: Sample, reply: dict[str, Any]) -> Turn:
        """Record the tokens sampled behind a prompt, and the message that the agent gets for them.

        Returns the turn to store. Its size follows its new tokens, and not the length of the history.
        """
        messages = [*prompt.messages, reply]
        if prompt.is_prefill:
            prefill = prompt.messages[-1]
            messages[-2:] = [prefill | reply | {"content": _continued(prefill, text_of(reply))}]
        sequence, shared_tokens = self._closest_sequence(prompt.tokens)
        new = prompt.tokens.cut(shared_tokens)
        parent, shared_messages = self._closest_turn(messages[:-1])
        turn = Turn(
            sequence=sequence,
            shared_tokens=shared_tokens,
            new_ids=new.ids,
            new_images=new.images,
            parent=parent,
            shared_messages=shared_messages,
            new_messages=messages[shared_messages:],
            prompt_chars=len(prompt.text),
            prompt_digest=digest(prompt.text),
            drawn=sampled,
        )
        self.restore(turn)
        return turn

    def restore(self, turn: Turn) -> None:
        """Add a turn that `record` returned, here or on another worker. It needs no tokenizer."""
        base = self._sequences[turn.sequence].tokens if turn.shared_tokens else Tokens()
        if base.ids and turn.shared_tokens == len(base.ids):
            sequence = self._sequences[turn.sequence]
        else:
            sequence = _Sequence(base.cut(end=turn.shared_tokens))
            self._sequences.append(sequence)
        sequence.tokens.extend(Tokens(as_list(turn.peek("new_ids")), turn.new_images))
        start = len(sequence.tokens.ids)
        sequence.tokens.ids += as_list(turn.drawn.peek("token_ids"))

        messages: Chat = []
        keys: list[bytes] = []
        if turn.shared_messages:
            messages = self._turns[turn.parent].messages[: turn.shared_messages]
            keys = self._turns[turn.parent].keys[: turn.shared_messages]
        messages += turn.new_messages
        keys += history_keys(turn.new_messages, before=keys[-1] if keys else b"")
        recorded = _RecordedTurn(stored=turn, sequence=sequence, start=start, messages=messages, keys=keys)
        sequence.turns.append(recorded)
        self._turns.append(recorded)

    def prompt_ids(self, number: int) -> list[int]:
        """Return the ids behind which a turn was sampled. Turns count from 0, in the recorded order."""
        turn = self._turns[number]
        return turn.sequence.tokens.ids[: turn.start]

    def only(self, numbers: list[int]) -> "Recorder":
        """Return a record of these turns alone, for its `sample`."""
        recorder = Recorder(self._tokenizer)
        for number in numbers:
            turn = self._turns[number]
            tokens = turn.sequence.tokens.cut(end=turn.start)
            prompt = TurnPrompt(tokens, "", turn.messages[:-1], is_prefill=False)
            recorder.record(prompt, turn.stored.drawn, turn.messages[-1])
        return recorder

    def sample(self, outcome: Outcome = None) -> Sample:
        """Return the episode as a sample, whose sequences are whole until `share_prompt` cuts their start.

        The sample itself is the sequence of the last turn. A failed episode keeps only its messages.
        """
        last = self._turns[-1] if self._turns else None
        if isinstance(outcome, EpisodeError):
            return Sample(loss_mask=[], messages=last.messages if last else [], error=outcome)
        sample = Sample(loss_mask=[], messages=[])
        if last:
            sample = _as_sample(last.sequence)
            sample.branches = [_as_sample(one) for one in self._sequences if one is not last.sequence] or None
        if isinstance(outcome, dict):
            sample.rewards = outcome or None
            sample.reward = total(outcome)
        else:
            sample.reward = outcome
        return sample

    def _find_parent(self, messages: Chat, keys: list[bytes]) -> _RecordedTurn | None:
        """Return the latest turn that these messages go on from. Of equals, one that is not continued."""
        turns = sorted(
            self._turns, key=lambda turn: (len(turn.keys), turn is turn.sequence.turns[-1]), reverse=True
        )
        fitting = (
            one for one in turns if one.is_in(keys) and not has_other_reasoning(messages, one.messages)
        )
        return next(fitting, None)

    def _text_after(
        self, turn: _RecordedTurn, text: str, options: ChatOptions, *, passed_back: bool
    ) -> str | None:
        """Return what follows a turn in a text that starts with its prompt, or None if its reply is absent.

        Only a reply that the agent `passed_back` unchanged may be rendered otherwise than it was sampled.
        """
        stored = turn.stored
        rendered = text[stored.prompt_chars :]
        whole = turn.sequence.tokens.ids
        ids = whole[turn.start : turn.start + stored.drawn.num_tokens]
        if turn.sampled_text is None:
            turn.sampled_text = self._tokenizer.decode(ids, whole[: turn.start], special=True) or ""
        sampled = turn.sampled_text
        rest = history.after_exact(rendered, sampled)
        if rest is not None or not passed_back:
            return rest
        if (rest := history.after_respaced(rendered, sampled)) is not None:
            return rest

        reply = turn.messages[-1]
        if not ids or ids[-1] not in self._tokenizer.stop_ids:
            # The agent's own stop is among the sampled ids, but not in the reply.
            is_stopped = stored.drawn.finish_reason == "stop" and not reply.get("tool_calls")
            return history.after_respaced(rendered, stored.drawn.text or "") if is_stopped else None
        stop_token = self._tokenizer.token_texts[ids[-1]]
        if not reply.get("tool_calls") or not stop_token or sampled.count(stop_token) != 1:
            return None

        def turn_length() -> int:
            closed = self._tokenizer.render_chat(turn.messages, options, add_generation_prompt=False)
            return len(closed) - stored.prompt_chars

        return history.after_tool_calls(rendered, reply, stop_token=stop_token, turn_length=turn_length)

    def _encode_after(self, token: int, text: str, options: ChatOptions) -> Tokens:
        """Encode the text that follows a token. Encoded alone, it could gain a leading space."""
        if token in self._tokenizer.stop_ids:
            joined = self._tokenizer.token_texts[token] + text
            tokens = encode_chat(self._tokenizer, joined, options, self._files, whole=False)
            if tokens.ids[:1] == [token]:
                return tokens.cut(1)
        return encode_chat(self._tokenizer, text, options, self._files, whole=False)

    def _closest_turn(self, messages: Chat) -> tuple[int, int]:
        """Return the last turn if `messages` extend it, or else the closest, and how many they share."""
        if self._turns and (last := self._turns[-1].messages) == messages[: len(last)]:
            return len(self._turns) - 1, len(last)
        shared = [common_length(turn.messages, messages) for turn in self._turns] or [0]
        return shared.index(max(shared)), max(shared)

    def _closest_sequence(self, tokens: Tokens) -> tuple[int, int]:
        """Return the sequence that `tokens` extend or else share the most with, and how many they share."""
        recorded = [sequence.tokens for sequence in self._sequences]
        shared = [tokens.common_length(one) for one in recorded]
        extended = [index for index, one in enumerate(recorded) if shared[index] == len(one.ids)]
        index = max(extended or range(len(shared)), key=shared.__getitem__, default=0)
        return index, shared[index] if shared else 0


def _continued(prefill: dict[str, Any], text: str) -> str | list[dict[str, Any]]:
    """Return the content of a message that the model continued with this text."""
    if chat_image_hashes([prefill]):
        return [*prefill["content"], {"type": "text", "text": text}]
    return text_of(prefill) + text


def _as_sample(sequence: _Sequence) -> Sample:
    sample = build_sequence(sequence.tokens, [(turn.start, turn.stored.drawn) for turn in sequence.turns])
    sample.messages = sequence.turns[-1].messages
    return sample
