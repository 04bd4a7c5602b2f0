"""The interface between the roles and an engine, and the stream that carries a request's tokens."""

import asyncio
from array import array
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from pipeline.protocol.errors import ImagesRefused
from pipeline.protocol.samples import Sample, Sampling
from pipeline.protocol.status import WorkerInfo
from workers.engine.samples import SampledToken
from workers.text.protocol import ImageSpan, TokenizerLike

if TYPE_CHECKING:  # a stub worker imports this without torch
    from workers.model.lora import Adapter

FinishReason = Literal["stop", "length"]
LogprobsKind = Literal["untempered", "renormalised"]


@dataclass(frozen=True, slots=True)
class ModelInput:
    """What an engine computes on."""

    token_ids: list[int]
    images: tuple[ImageSpan, ...] = ()  # in order

    def followed_by(self, token_ids: list[int]) -> "ModelInput":
        """Return a copy with more tokens at its end."""
        return replace(self, token_ids=self.token_ids + token_ids)

    def cache_key(self, start: int, end: int) -> bytes:
        """Return all that the model reads at these positions. The prefix cache tells inputs apart by it."""
        ids = array("i", self.token_ids[start:end]).tobytes()
        images = (image for image in self.images if image.start < end and start < image.end)
        return ids + b"".join(image.key + image.start.to_bytes(4) for image in images)


def refuse_images(engine: str, *images: object) -> None:
    """Raise `ImagesRefused` if there are any, for an engine that would read only their placeholders."""
    if any(images):
        raise ImagesRefused(f"{engine} takes no images; use the native engine")


@dataclass(frozen=True)
class EngineRequest:
    """A prompt, and the samples to continue behind it."""

    prompt: ModelInput
    sampling: Sampling
    completions: dict[int, list[int]]  # each unfinished sample's index, and its tokens so far
    streaming: bool = False  # someone reads the tokens as they come
    seed_is_random: bool = False  # nobody chose the seed, so an engine that takes none may ignore it


class TokenOutput(NamedTuple):
    """One new token of one sample."""

    sample_index: int
    sampled: SampledToken
    version: int  # of the weights that gave it
    finish_reason: FinishReason | None  # set on the sample's last token
    logprobs_kind: LogprobsKind | None = None  # set if the logprob does not have the usual meaning
    kept_kv: bool = False  # it was sampled behind keys and values of older weights


class Engine(Protocol):
    """Generates tokens. Its methods make progress only while `run` is running."""

    tokenizer: TokenizerLike
    skeleton: Any  # a torch module with the weights' names and shapes, or None if it holds no weights

    @property
    def version(self) -> int:
        """The policy version that it holds."""

    @property
    def server_dtype(self) -> str | None:
        """The half precision of a server's weights, which its `skeleton` cannot show. It may come late."""

    def generate(self, request: EngineRequest) -> AsyncGenerator[list[TokenOutput], None]:
        """Yield new tokens until every sample has finished. Closing the generator aborts the request."""

    async def score_prompt(self, prompt: ModelInput, top_logprobs: int) -> Sample:
        """Return the untempered logprob of each token of the prompt but the first."""

    async def swap(
        self, weights: dict[str, Any], changed: set[str], version: int, adapter: "Adapter | None" = None
    ) -> asyncio.Event | None:
        """Load the changed weights, and `adapter` in place of any other, between two steps.

        Running samples continue on them. If it raises `BadWeights`, nothing has changed.
        The caller may change the tensors afterwards. An engine whose swaps pause decoding returns an event,
        which is set once it can afford another.
        """

    def free_slots(self, *, cached: bool = False) -> int:
        """Return how many more requests could start now.

        `cached` asks about requests whose prompts it has mostly cached, which may wait for a prefill to end.
        """

    async def run(self) -> None:
        """Run the engine's loop for ever. If it raises, the worker exits and its jobs go to another."""

    def report(self) -> WorkerInfo:
        """Describe the engine and its load, for `status`."""


class Scorer(Engine, Protocol):
    """An engine that can also score given completions, as a reference worker does."""

    async def score(
        self,
        prompt: ModelInput,
        completions: list[list[int]],
        sampling: Sampling,
        images: list[tuple[ImageSpan, ...]] | None = None,
    ) -> list[Sample]:
        """Return each completion with its logprobs, at the temperature and `top_logprobs` of `sampling`.

        `images` has the spans inside each completion, counted from the start of the prompt.
        """


class TokenStream:
    """Buffers the tokens of one request. It ends when every sample has finished, or with an error."""

    def __init__(self, num_samples: int, *, streaming: bool = False) -> None:
        self._unfinished = num_samples
        self._streaming = streaming
        self._num_awaited = 1  # the tokens that wake the reader
        self._outputs: list[TokenOutput] = []
        self._error: BaseException | None = None
        self._reader: asyncio.Future[None] | None = None  # set while the reader sleeps
        self._timer: asyncio.TimerHandle | None = None

    @property
    def exhausted(self) -> bool:
        """Whether every sample has finished, and every token has been read."""
        return not self._unfinished and not self._outputs

    def put(self, output: TokenOutput) -> None:
        """Add a token, and wake the reader if it has waited for no more."""
        self._outputs.append(output)
        if output.finish_reason:
            self._unfinished -= 1
        if output.finish_reason or len(self._outputs) == self._num_awaited:
            self._wake()

    def fail(self, error: BaseException) -> None:
        """End the stream with an error. The reader first gets the tokens that came before it."""
        self._error = self._error or error
        self._wake()

    async def get(self, timeout: float | None = None, steps: int = 1) -> list[TokenOutput]:
        """Wait for new tokens and return all of them, or none after `timeout` seconds.

        Unless it is streaming or a sample ends, the tokens of about so many `steps` may gather first.
        """
        self._num_awaited = 1 if self._streaming else 1 + (steps - 1) * self._unfinished
        loop = asyncio.get_running_loop()
        deadline = None if timeout is None else loop.time() + timeout
        while not self._outputs and not self._error and (deadline is None or loop.time() < deadline):
            # A timer for each step would cost more than its tokens, so an earlier call's is left to run.
            if deadline is not None and not self._timer:
                self._timer = loop.call_at(deadline, self._on_timer)
            self._reader = loop.create_future()
            await self._reader
        if self._error and not self._outputs:
            raise self._error
        outputs, self._outputs = self._outputs, []
        return outputs

    def _on_timer(self) -> None:
        self._timer = None
        self._wake()

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
        self._reader = None
