"""The step loop of the engines that run a model in this process.

The event loop owns all state, and only the model runs on its thread. Weights change only between two steps.
"""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Collection, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import Any, Generic, TypeVar

from pipeline.protocol.errors import CacheTooSmall, NonFinite, PipelineError
from pipeline.protocol.limits import TOKENS
from pipeline.protocol.samples import Sample, Sampling
from pipeline.protocol.status import WorkerInfo
from workers.engine.logits_processor import LogitsProcessor, build_processors
from workers.engine.model_thread import ModelThread, StepSize
from workers.engine.protocol import EngineRequest, ModelInput, TokenOutput, TokenStream
from workers.engine.samples import SampledToken, SampleWriter, new_sample, rng_keys
from workers.engine.sequences import EngineSequence, GeneratingSequence, ScoringSequence
from workers.engine.stop import StopChecker
from workers.engine.swap_clock import SwapClock
from workers.model.checkpoint.loading import TowerUpdate, Weights
from workers.model.lora import Adapter
from workers.model.model import Model
from workers.model.step import pack_sampling
from workers.model.transformers_model import TransformersModel
from workers.text.protocol import ImageSpan, TokenizerLike
from workers.text.tokenizer import Tokenizer

ScheduledT = TypeVar("ScheduledT")


class LocalEngine(ABC, Generic[ScheduledT]):
    """A `Scorer` that turns requests into sequences. A subclass schedules each step, and runs it."""

    server_dtype = None
    _waiting: deque[EngineSequence]
    _running: Collection[EngineSequence]
    _max_sequence_len: float = math.inf  # what the KV cache holds

    def __init__(
        self, model: Model | TransformersModel, thread: ModelThread, info: WorkerInfo, step_size: int
    ) -> None:
        self.tokenizer: TokenizerLike = Tokenizer(model.name)
        self.skeleton = model.module
        self.version = 0
        self.model = model
        self._thread = thread
        self._info = info | WorkerInfo(tokenizer=self.tokenizer.fingerprint)
        self._step_size = StepSize(step_size)
        self._has_work = asyncio.Event()
        self._step_lock = asyncio.Lock()
        self._swap_is_waiting = False
        self._swap_clock = SwapClock()
        self._tokens = 0
        self._num_preparing = 0  # requests that wait for their processors or images; each will take a slot

    async def generate(self, request: EngineRequest) -> AsyncGenerator[list[TokenOutput], None]:
        """Yield each step's new tokens until every sample has finished."""
        prompt_ids = request.prompt.token_ids
        stop = StopChecker(self.tokenizer, prompt_ids, request.sampling)
        processors = await self._build_processors(request, stop) if request.sampling.processors else {}
        keys = rng_keys(request.sampling.seed, prompt_ids, request.completions)
        stream = TokenStream(len(request.completions), streaming=request.streaming)
        sequences = [
            GeneratingSequence(
                model_input=request.prompt.followed_by(completion),
                fork_position=len(prompt_ids) - 1,
                next_output=len(prompt_ids) + len(completion) - 1,
                max_shared=TOKENS,
                sample_index=index,
                sampling=request.sampling,
                stream=stream,
                completion=list(completion),
                rng_key=key,
                packed_sampling=pack_sampling(request.sampling, key),
                stop=stop,
                processor=processors.get(index),
            )
            for (index, completion), key in zip(request.completions.items(), keys, strict=True)
        ]
        async with aclosing(self._serve(sequences, stream)) as steps:
            async for outputs in steps:
                yield outputs

    async def score(
        self,
        prompt: ModelInput,
        completions: list[list[int]],
        sampling: Sampling,
        images: list[tuple[ImageSpan, ...]] | None = None,
    ) -> list[Sample]:
        """Return each completion with its logprobs. `images` has those within each completion."""
        images = images or [()] * len(completions)
        fork = len(prompt.token_ids) - 1
        stream = TokenStream(sum(map(bool, completions)))
        sequences = [
            ScoringSequence(
                model_input=ModelInput(prompt.token_ids + completion[:-1], prompt.images + images[index]),
                fork_position=fork,
                next_output=fork,
                max_shared=fork,
                sample_index=index,
                sampling=sampling,
                stream=stream,
                completion=completion,
            )
            for index, completion in enumerate(completions)
            if completion
        ]
        writers = [SampleWriter(new_sample(sampling)) for _ in completions]
        async with aclosing(self._serve(sequences, stream)) as steps:
            async for outputs in steps:
                for output in outputs:
                    writers[output.sample_index].append(output.sampled, output.version)
        return [writer.sample for writer in writers]

    async def score_prompt(self, prompt: ModelInput, top_logprobs: int) -> Sample:
        """Return the untempered logprob of each token of the prompt but the first."""
        first, *rest = prompt.token_ids
        [scores] = await self.score(
            ModelInput([first]), [rest], Sampling(top_logprobs=top_logprobs), [prompt.images]
        )
        return scores

    async def swap(
        self, weights: dict[str, Any], changed: set[str], version: int, adapter: Adapter | None = None
    ) -> asyncio.Event:
        """Load new weights between two steps. Returns an event that is set when the next swap is due.

        Running sequences recompute their caches, so that each logprob is exactly that of its version.
        """
        towers = self.model.towers
        tower_update = weights.towers if isinstance(weights, Weights) else TowerUpdate()
        if towers and (tower_update.weights or tower_update.adapter):
            tower_update = await asyncio.to_thread(towers.prepare, tower_update)
        self._swap_is_waiting = True
        async with self._step_lock:
            self._swap_is_waiting = False
            paused_at = time.monotonic()
            update = {name: weights[name] for name in changed}
            differs = await self._thread.call(self.model.update_weights, update, adapter)
            if towers is not None and await self._thread.call(towers.update, tower_update):
                differs = True
                self._expire_images()
            recomputing = self._expire_cache() if differs else []
            self.version = version
            return self._swap_clock.swapped(paused_at, recomputing)

    def report(self) -> WorkerInfo:
        """Describe the model and the load, for `status`."""
        return self._info | WorkerInfo(
            version=self.version, tokens=self._tokens, swap_seconds=self._swap_clock.pause_seconds
        )

    async def run(self) -> None:
        """Run steps for ever, and sleep while there is no work."""
        while True:
            self._has_work.clear()
            async with self._step_lock:
                if not self._running and not self._waiting:  # the load is over, and any shortage of memory
                    self._step_size.reset()
                if scheduled := self._schedule():
                    await self._step(scheduled)
            if not scheduled and not self._waiting:
                await self._has_work.wait()

    @abstractmethod
    def _schedule(self) -> ScheduledT | None:
        """Choose the next step, within the step size."""

    @abstractmethod
    async def _step(self, scheduled: ScheduledT) -> None:
        """Run a step and `_record` its tokens or, if it runs out of memory, lower the step size."""

    @abstractmethod
    def _expire_cache(self) -> list[EngineSequence]:
        """Drop what the old weights computed, and return the running sequences that must recompute it."""

    def _expire_images(self) -> None:
        """Drop what the old towers computed."""

    @abstractmethod
    def _remove(self, sequence: EngineSequence) -> None:
        """Drop a sequence, and free its cache."""

    async def _build_processors(
        self, request: EngineRequest, stop: StopChecker
    ) -> dict[int, LogitsProcessor]:
        with self._preparing():
            return await build_processors(request, stop)

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        self._num_preparing += 1
        try:
            yield
        finally:
            self._num_preparing -= 1

    async def _serve(
        self, sequences: Sequence[EngineSequence], stream: TokenStream
    ) -> AsyncGenerator[list[TokenOutput], None]:
        """Run a request's sequences, and yield their tokens from `stream`."""
        with self._queued(sequences):
            while not stream.exhausted:
                yield await stream.get()

    @contextmanager
    def _queued(self, sequences: Sequence[EngineSequence]) -> Iterator[None]:
        """Hand sequences to the loop. Leaving the block removes them."""
        self._waiting.extend(sequences)
        self._has_work.set()
        try:
            for sequence in sequences:
                self._fail_if_too_long(sequence)
            with self._swap_clock.serving(sequences):
                yield
        finally:
            for sequence in sequences:
                self._remove(sequence)

    def _record(self, owners: list[EngineSequence], tokens: list[SampledToken]) -> None:
        """Note that a step has run, and add its tokens."""
        self._add_tokens(owners, tokens)
        self._step_size.step_succeeded()
        self._swap_clock.resumed(owners)

    def _add_tokens(self, owners: list[EngineSequence], tokens: list[SampledToken]) -> None:
        """Add each token to its sequence and to its request's stream."""
        running, max_len = self._running, self._max_sequence_len
        for sequence, sampled in zip(owners, tokens, strict=True):
            if sequence not in running:  # it was aborted, or it ended while this step was queued
                continue
            if not math.isfinite(sampled.logprob):
                if sequence.processor and sequence.processor.error:
                    self._fail(sequence, sequence.processor.error)
                else:
                    self._on_non_finite(sequence)
                continue
            self._tokens += 1
            finish_reason = sequence.advance(sampled.token)
            fields = sequence.sample_index, sampled, self.version, finish_reason, None, sequence.kept_kv
            sequence.stream.put(tuple.__new__(TokenOutput, fields))  # in half the constructor's time
            if finish_reason:
                self._finish(sequence)
            elif len(sequence.token_ids) > max_len:
                self._fail_if_too_long(sequence)

    def _finish(self, sequence: EngineSequence) -> None:
        self._remove(sequence)

    def _on_non_finite(self, sequence: EngineSequence) -> None:
        self._fail(sequence, NonFinite(f"the logits of {self.model.name} held NaN or infinity"))

    def _fail_if_too_long(self, sequence: EngineSequence) -> None:
        if len(sequence.token_ids) > self._max_sequence_len:
            problem = f"the worker's KV budget holds {self._max_sequence_len} tokens; raise --cache-gib"
            self._fail(sequence, CacheTooSmall(problem))

    def _fail(self, sequence: EngineSequence, error: PipelineError) -> None:
        self._remove(sequence)
        sequence.stream.fail(error)
