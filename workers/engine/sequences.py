"""The local engines' two kinds of sequence: one samples its tokens, and the other scores given ones."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from pipeline.protocol.samples import Sampling
from workers.engine.logits_processor import LogitsProcessor
from workers.engine.protocol import FinishReason, TokenStream
from workers.engine.scheduler import Sequence
from workers.engine.stop import StopChecker
from workers.model.step import SampleRequest
from workers.text.protocol import ImageSpan


@dataclass(eq=False, kw_only=True, slots=True)
class EngineSequence(Sequence, ABC):
    """A sequence that knows what to sample at each position, and where its tokens go."""

    sample_index: int
    sampling: Sampling
    stream: TokenStream
    processor: LogitsProcessor | None = None
    shifts: tuple[int, ...] = (0,)  # of its positions: before its first image, and behind each

    def ids_of(self, image: ImageSpan) -> list[int]:
        """Return the tokens of one of its images."""
        return self.token_ids[image.start : image.end]

    @abstractmethod
    def sample_request(self, position: int) -> SampleRequest:
        """Say what to do with the logits at this position."""

    @abstractmethod
    def advance(self, token: int) -> FinishReason | None:
        """Take the token of the next output position. Returns a reason if it was the last."""

    @property
    def resumable(self) -> bool:
        """Whether another worker could take it over without repeating its outputs."""
        return True

    @property
    def decoding(self) -> bool:
        """Whether it samples tokens, and has the keys and values of all but its last."""
        return False

    @property
    def samples_after_next(self) -> bool:
        """Whether it is decoding, and its length limit lets it go on after the next token."""
        return False


@dataclass(eq=False, kw_only=True, slots=True)
class GeneratingSequence(EngineSequence):
    """Samples tokens until its stop checker ends it."""

    completion: list[int]
    rng_key: int
    packed_sampling: bytes  # its row of a `SamplingBatch`
    stop: StopChecker

    def sample_request(self, position: int) -> SampleRequest:
        return SampleRequest(self.sampling, self.rng_key, position - self.fork_position)

    def advance(self, token: int) -> FinishReason | None:
        self.next_output += 1
        self.token_ids.append(token)
        self.completion.append(token)
        return self.stop.finish_reason(self.completion)

    @property
    def decoding(self) -> bool:
        return self.num_computed == self.next_output

    @property
    def samples_after_next(self) -> bool:
        return self.num_computed == self.next_output and len(self.completion) + 1 < self.stop.max_tokens


@dataclass(eq=False, kw_only=True, slots=True)
class ScoringSequence(EngineSequence):
    """Scores the tokens of a given completion. Its last token is scored, but is never an input."""

    completion: list[int]

    def ids_of(self, image: ImageSpan) -> list[int]:
        last = self.completion[-1:] if image.end > len(self.token_ids) else []
        return self.token_ids[image.start : image.end] + last

    def sample_request(self, position: int) -> SampleRequest:
        index = position - self.fork_position
        return SampleRequest(self.sampling, 0, index, self.completion[index])

    def advance(self, token: int) -> FinishReason | None:
        self.next_output += 1
        return "length" if self.next_output == len(self.token_ids) else None

    @property
    def resumable(self) -> bool:
        return self.next_output == self.fork_position  # scores are not saved as progress


def processors_of(owners: list[EngineSequence]) -> list[tuple[int, LogitsProcessor]]:
    """Return the processors that the sequences of these rows have, each with its row."""
    return [(row, owner.processor) for row, owner in enumerate(owners) if owner.processor]
