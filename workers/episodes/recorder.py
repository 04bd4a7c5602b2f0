"""Records an episode token for token, while its agent speaks in messages. It does no I/O.

    prompt = recorder.prompt(messages, options)    # changes nothing, so requests may overlap
    turn = recorder.record(prompt, drawn, reply)   # `drawn` is the sample that was drawn behind `prompt.ids`
    sample = recorder.sample(reward)

`prompt` reuses recorded ids wherever the chat template keeps the history. `record` looks at ids alone: a turn
joins a sequence only if its prompt starts with all of that sequence, and else starts a branch. So each drawn
token has loss once, behind the ids that it was drawn from, whatever the template does.
"""

from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from pipeline.protocol.arrays import Ids, Message, as_list
from pipeline.protocol.messages import common_length
from pipeline.protocol.samples import COLUMNS, SAMPLED_COLUMNS, Chat, ChatOptions, EpisodeError, Sample, Span
from workers.episodes import history
from workers.episodes.history import RunningValues, digest, has_other_reasoning, history_keys, prefix_digests
from workers.rewards.grades import total
from workers.text.chat import text_of
from workers.text.protocol import TokenizerLike, check_text_size

Outcome = float | dict[str, float] | EpisodeError | None  # what an agent returned, or why its episode failed


def build_sequence(token_ids: list[int], turns: list[tuple[int, Sample]]) -> Sample:
    """Return a sequence that has loss on `turns`, each given with its position in `token_ids`."""
    last = turns[-1][1]
    sequence = Sample(text=last.text, finish_reason=last.finish_reason)
    sequence.token_ids = list(token_ids)
    sequence.loss_mask = [0] * len(token_ids)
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
            setattr(sequence, name, _column(len(token_ids), parts))
    return sequence


def share_prompt(samples: list[Sample]) -> list[int]:
    """Cut from all sequences the start that they share, and return it as the group's `prompt_ids`.

    It holds no token of a turn, and is empty if the sequences differ in their first token.
    """
    sequences = [sequence for sample in samples for sequence in sample.sequences]
    prompt_ids = sequences[0].token_ids if sequences else []
    for sequence in sequences:
        first_sampled = sequence.versions[0].start if sequence.versions else 0
        prompt_ids = prompt_ids[: min(first_sampled, common_length(prompt_ids, sequence.token_ids))]
    for sequence in sequences:
        for name in ("token_ids", *COLUMNS):
            if (column := getattr(sequence, name)) is not None:
                setattr(sequence, name, column[len(prompt_ids) :])
        sequence.versions = _shifted(sequence.versions, -len(prompt_ids))
    return prompt_ids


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

    ids: list[int]
    text: str  # as the chat template renders `messages`
    messages: Chat  # the request's, with each recorded reply as it was drawn
    is_prefill: bool


class Turn(Message):
    """What a reply adds to the record. It refers to earlier turns, so turns are restored in their order."""

    sequence: int = Field(default=0, ge=0)
    shared_tokens: int = Field(default=0, ge=0)
    new_ids: Ids = Field(default_factory=list)
    """The prompt is the first `shared_tokens` ids of that sequence, and then these."""
    parent: int = Field(default=0, ge=0)
    shared_messages: int = Field(default=0, ge=0)
    new_messages: Chat
    """The conversation is the first `shared_messages` of that turn's, then these. The last is the reply."""
    prompt_chars: int = Field(ge=0)
    prompt_digest: bytes
    """With `prompt_chars`, it tells whether a later prompt's text starts with this one's."""
    drawn: Sample


@dataclass(eq=False)
class _Sequence:
    """The ids of one training row, and the turns that were drawn in it."""

    ids: list[int]
    turns: list["_RecordedTurn"] = field(default_factory=list)


@dataclass(eq=False)
class _RecordedTurn:
    """A turn, with its references resolved."""

    stored: Turn
    sequence: _Sequence
    start: int  # the position of its first drawn token
    messages: Chat  # up to and with its reply
    keys: list[bytes]  # the `history_keys` of those
    drawn_text: str | None = None  # with its special tokens, once a prompt has needed it

    @property
    def ids(self) -> list[int]:
        """The prompt and the reply."""
        return self.sequence.ids[: self.start + self.stored.drawn.num_tokens]

    def is_in(self, keys: list[bytes]) -> bool:
        """True if the conversation that has these keys starts with this turn's."""
        return len(keys) >= len(self.keys) and keys[len(self.keys) - 1] == self.keys[-1]


class Recorder:
    """The record of one episode. A retry is answered with its stored reply, and is not recorded again."""

    def __init__(self, tokenizer: TokenizerLike) -> None:
        self._tokenizer = tokenizer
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
                ids = turn.ids
                ids += self._encode_after(ids[-1], new_text)
                break
        else:
            ids = self._encode(text)
        return TurnPrompt(ids=ids, text=text, messages=messages, is_prefill=options.continue_final_message)

    def record(self, prompt: TurnPrompt, drawn: Sample, reply: dict[str, Any]) -> Turn:
        """Record the tokens drawn behind a prompt, and the message that the agent gets for them.

        Returns the turn to store. Its size follows its new tokens, and not the length of the history.
        """
        messages = [*prompt.messages, reply]
        if prompt.is_prefill:
            prefill = prompt.messages[-1]
            messages[-2:] = [prefill | reply | {"content": text_of(prefill) + text_of(reply)}]
        sequence, shared_tokens = self._closest_sequence(prompt.ids)
        parent, shared_messages = self._closest_turn(messages[:-1])
        turn = Turn(
            sequence=sequence,
            shared_tokens=shared_tokens,
            new_ids=prompt.ids[shared_tokens:],
            parent=parent,
            shared_messages=shared_messages,
            new_messages=messages[shared_messages:],
            prompt_chars=len(prompt.text),
            prompt_digest=digest(prompt.text),
            drawn=drawn,
        )
        self.restore(turn)
        return turn

    def restore(self, turn: Turn) -> None:
        """Add a turn that `record` returned, here or on another worker. It needs no tokenizer."""
        base = self._sequences[turn.sequence].ids if turn.shared_tokens else []
        if base and turn.shared_tokens == len(base):
            sequence = self._sequences[turn.sequence]
        else:
            sequence = _Sequence(base[: turn.shared_tokens])
            self._sequences.append(sequence)
        sequence.ids += as_list(turn.peek("new_ids"))
        start = len(sequence.ids)
        sequence.ids += as_list(turn.drawn.peek("token_ids"))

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
        """Return the ids behind which a turn was drawn. Turns count from 0, in the order of their record."""
        turn = self._turns[number]
        return turn.sequence.ids[: turn.start]

    def only(self, numbers: list[int]) -> "Recorder":
        """Return a record of these turns alone, for its `sample`."""
        recorder = Recorder(self._tokenizer)
        for number in numbers:
            turn = self._turns[number]
            prompt = TurnPrompt(self.prompt_ids(number), "", turn.messages[:-1], is_prefill=False)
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

        Only a reply that the agent `passed_back` unchanged may be rendered otherwise than it was drawn.
        """
        stored = turn.stored
        rendered = text[stored.prompt_chars :]
        ids = turn.sequence.ids[turn.start : turn.start + stored.drawn.num_tokens]
        if turn.drawn_text is None:
            turn.drawn_text = self._tokenizer.decode(ids, turn.sequence.ids[: turn.start], special=True) or ""
        drawn = turn.drawn_text
        rest = history.after_exact(rendered, drawn)
        if rest is not None or not passed_back:
            return rest
        if (rest := history.after_respaced(rendered, drawn)) is not None:
            return rest

        reply = turn.messages[-1]
        if not ids or ids[-1] not in self._tokenizer.stop_ids:
            # The agent's own stop is among the drawn ids, but not in the reply.
            is_stopped = stored.drawn.finish_reason == "stop" and not reply.get("tool_calls")
            return history.after_respaced(rendered, stored.drawn.text or "") if is_stopped else None
        stop_token = self._tokenizer.token_texts[ids[-1]]
        if not reply.get("tool_calls") or not stop_token or drawn.count(stop_token) != 1:
            return None

        def turn_length() -> int:
            closed = self._tokenizer.render_chat(turn.messages, options, add_generation_prompt=False)
            return len(closed) - stored.prompt_chars

        return history.after_tool_calls(rendered, reply, stop_token=stop_token, turn_length=turn_length)

    def _encode_after(self, token: int, text: str) -> list[int]:
        """Encode the text that follows a token. Encoded alone, it could gain a leading space."""
        if token in self._tokenizer.stop_ids:
            ids = self._encode(self._tokenizer.token_texts[token] + text)
            if ids[:1] == [token]:
                return ids[1:]
        return self._encode(text)

    def _encode(self, text: str) -> list[int]:
        check_text_size(self._tokenizer.encode, text, self._tokenizer.max_model_len)
        return self._tokenizer.encode(text)

    def _closest_turn(self, messages: Chat) -> tuple[int, int]:
        """Return the last turn if `messages` extend it, or else the closest, and how many they share."""
        if self._turns and (last := self._turns[-1].messages) == messages[: len(last)]:
            return len(self._turns) - 1, len(last)
        shared = [common_length(turn.messages, messages) for turn in self._turns] or [0]
        return shared.index(max(shared)), max(shared)

    def _closest_sequence(self, ids: list[int]) -> tuple[int, int]:
        """Return the sequence that `ids` extend or else share the most with, and how many ids they share."""
        shared = [common_length(sequence.ids, ids) for sequence in self._sequences]
        extended = [index for index, one in enumerate(self._sequences) if shared[index] == len(one.ids)]
        index = max(extended or range(len(shared)), key=shared.__getitem__, default=0)
        return index, shared[index] if shared else 0


def _as_sample(sequence: _Sequence) -> Sample:
    sample = build_sequence(sequence.ids, [(turn.start, turn.stored.drawn) for turn in sequence.turns])
    sample.messages = sequence.turns[-1].messages
    return sample
