"""A group's progress as a log of records, each with only the tokens that came since the last.

The same records resume the job on another worker, and stream it to a client.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pydantic import Field

from pipeline.protocol.arrays import Ids, Message
from pipeline.protocol.codec import decode_log, encode
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import GenerateJob
from pipeline.protocol.samples import SAMPLED_COLUMNS, Sample, Span

_COLUMNS = ("token_ids", *SAMPLED_COLUMNS)
_FLAGS = ("finish_reason", "logprobs_kind", "kept_kv")


class Tail(Message):
    """The tokens of sample `index` from position `start` on. Version spans count from the sample's start."""

    index: int = Field(ge=0)
    start: int = Field(ge=0)
    sample: Sample


class Progress(Message):
    """One record. Only a log's first has the prompt, and only if a reader would not know it."""

    id: str
    tails: list[Tail]
    prompt_ids: Ids = Field(default_factory=list)
    prompt_scores: Sample | None = None

    def follows(self, group: GenerateJob) -> bool:
        """True if each tail starts where the group's sample ends."""
        lengths = [len(sample.token_ids) for sample in group.samples]
        if not lengths:
            return all((tail.index, tail.start) == (index, 0) for index, tail in enumerate(self.tails))
        return all(lengths[tail.index : tail.index + 1] == [tail.start] for tail in self.tails)

    def apply(self, group: GenerateJob) -> None:
        """Extend a group that this record `follows`, in place."""
        group.prompt_ids = self.prompt_ids or group.prompt_ids
        group.prompt_scores = self.prompt_scores or group.prompt_scores
        if not group.samples:
            group.samples = [tail.sample for tail in self.tails]
            return
        for tail in self.tails:
            _extend(group.samples[tail.index], tail.sample)


def read_records(log: bytes) -> Iterator[Progress]:
    """Decode the records of a log, or of any part of one that was saved in one piece."""
    return decode_log(log, Progress)


class ProgressWriter:
    """Turns what a worker adds to a group into records."""

    def __init__(
        self,
        group: GenerateJob,
        saved: bytes,
        new_text: Callable[[int, Sample, int], str],
        new_reply: Callable[[int, Sample, str], dict[str, Any] | None] | None = None,
    ) -> None:
        """Extend `group` by the `saved` records.

        `new_text` gives the text of a sample that a client may be sent, after so many characters.
        `new_reply` gives what that text adds to the sample's parsed reply. Both get its index first.
        """
        self._group = group
        self._new_text = new_text
        self._new_reply = new_reply
        # A template may render another prompt tomorrow, so ids that a worker made are saved too.
        self._prompt_is_due = not saved and (not group.prompt_ids or bool(group.watcher))
        for record in read_records(saved):
            if record.follows(group):
                record.apply(group)
        self._tokens = [len(sample.token_ids) for sample in group.samples]
        self._characters = [len(sample.text or "") for sample in group.samples]

    @property
    def num_tokens(self) -> int:
        """How many tokens the log and the job's own samples hold."""
        return sum(self._tokens)

    def next_record(self) -> bytes:
        """Return a record of the group's new tokens, which is empty if there are none."""
        samples = self._group.samples
        if sum(len(sample.token_ids) for sample in samples) == self.num_tokens:
            return b""
        indices = [
            index
            for index, sample in enumerate(samples)
            if not self._tokens or len(sample.token_ids) > self._tokens[index]
        ]
        self._tokens = self._tokens or [0] * len(samples)
        self._characters = self._characters or [0] * len(samples)
        record = Progress(id=self._group.id, tails=[self._take_tail(index) for index in indices])
        if self._prompt_is_due:
            record.prompt_ids = self._group.prompt_ids
            record.prompt_scores = self._group.prompt_scores
            self._prompt_is_due = False
        with suppress(InvalidRequest):  # the job will fail when its result is encoded
            return encode(record)
        return b""

    def _take_tail(self, index: int) -> Tail:
        sample = self._group.samples[index]
        start = self._tokens[index]
        self._tokens[index] = len(sample.token_ids)
        tail = Sample(versions=[span for span in sample.versions if span.end > start])
        for name in _COLUMNS:
            column = getattr(sample, name)
            setattr(tail, name, None if column is None else column[start:])
        for name in _FLAGS:
            setattr(tail, name, getattr(sample, name))
        if self._group.watcher:
            tail.text = self._new_text(index, sample, self._characters[index])
            self._characters[index] += len(tail.text)
            tail.reply = self._new_reply(index, sample, tail.text) if self._new_reply else None
        return Tail(index=index, start=start, sample=tail)


def _extend(sample: Sample, tail: Sample) -> None:
    for name in _COLUMNS:
        column = getattr(sample, name)
        if getattr(tail, name) is None:
            setattr(sample, name, None)
        elif column is not None:
            column.extend(getattr(tail, name))
    for name in _FLAGS:
        setattr(sample, name, getattr(tail, name))
    if tail.text:
        sample.text = (sample.text or "") + tail.text
    if tail.reply:
        sample.reply = _join_replies(sample.reply or {}, tail.reply)
    sample.versions = _join_spans(sample.versions, tail.versions)


def _join_replies(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Join two pieces of a reply. Its texts grow, and its other fields come whole."""
    names = [name for name in ("content", "reasoning_content") if earlier.get(name)]
    return earlier | later | {name: earlier[name] + (later.get(name) or "") for name in names}


def _join_spans(earlier: list[Span], later: list[Span]) -> list[Span]:
    """Join two lists of spans. The first of `later` may be the last of `earlier`, grown longer."""
    return [span for span in earlier if not later or span.start < later[0].start] + later
