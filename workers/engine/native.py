"""The native engine. Each step is three moves: schedule, run the model, and commit.

Where the device leaves the host free, a decode step is queued behind the one that runs, which is recorded
meanwhile. A decode step may instead have more rows, for drafts.
"""

import gc
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from operator import attrgetter
from typing import NamedTuple, cast

import numpy as np

from pipeline.protocol.errors import CacheTooSmall, Requeue
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.tasks import first_of
from workers.engine.block_manager import BlockManager
from workers.engine.drafts import Draft, Drafter
from workers.engine.hybrid_scheduler import HybridScheduler
from workers.engine.images import ImageCache, ImageEncoder
from workers.engine.local import LocalEngine
from workers.engine.model_runner import ModelRunner, ModelStep, QueuedStep
from workers.engine.model_thread import OutOfMemory
from workers.engine.protocol import TokenOutput, TokenStream
from workers.engine.samples import SampledToken
from workers.engine.scheduler import Scheduler
from workers.engine.sequences import EngineSequence, GeneratingSequence, processors_of
from workers.model.model import Model
from workers.model.step import Chunk, SamplingBatch

_OBJECTS_PER_SEQUENCE = 48  # twice the tuples of two steps in flight, and of the tokens that wait to be read
# A larger batch hands each request the tokens of several steps at once, which takes the host far less time.
_SEQUENCES_PER_READ = 128
_MAX_STEPS_PER_READ = 8

Scheduled = list[tuple[EngineSequence, Chunk]]


@contextmanager
def collect_rarely(max_sequences: int) -> Iterator[None]:
    """Raise the collector's threshold above what a step allocates and then frees.

    Below that, a step's tuples outlive collections and count as old. They then bring on full collections,
    which read every token of every sequence, and cost as much as all the rest of the host's work.
    """
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _OBJECTS_PER_SEQUENCE * max_sequences), *older)  # 0 means off
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


class Step(NamedTuple):
    """A model step, and the sequence of each token that it samples."""

    model_step: ModelStep
    chunks: Scheduled  # those of the model step, each with its sequence
    owners: list[EngineSequence]
    decodes: bool = False  # whether all its sequences are decoding
    drafts: Sequence[Draft] = ()  # those of its last tokens


def build_step(scheduled: Scheduled) -> Step:
    """Gather the tokens of the chunks, and a sample request for each position that has no output yet."""
    token_ids: list[int] = []
    rows = []
    requests = []
    owners = []
    for sequence, chunk in scheduled:
        for position in range(max(chunk.start, sequence.next_output), chunk.end):
            rows.append(len(token_ids) + position - chunk.start)
            requests.append(sequence.sample_request(position))
            owners.append(sequence)
        token_ids += sequence.token_ids[chunk.start : chunk.end]
    chunks = [chunk for _, chunk in scheduled]
    sampling = SamplingBatch.of(requests)
    return Step(
        ModelStep(chunks, token_ids, np.array(rows, np.int64), sampling, processors_of(owners)),
        scheduled,
        owners,
    )


def build_decode_step(scheduled: Scheduled, token_ids: list[int], drafts: Sequence[Draft] = ()) -> Step:
    """Build a step in which each row takes one token and samples the next. The last rows are `drafts`."""
    owners = [sequence for sequence, _ in scheduled]
    chunks = [chunk for _, chunk in scheduled]
    sampling = SamplingBatch.of_packed(
        [sequence.packed_sampling for sequence in cast(list[GeneratingSequence], owners)],
        positions=[chunk.start - sequence.fork_position for sequence, chunk in scheduled],
    )
    model_step = ModelStep(chunks, token_ids, np.arange(len(chunks)), sampling, processors_of(owners))
    return Step(model_step, scheduled, owners, True, drafts)


def _with_rows_by_sequence(step: Step, token_ids: list[int]) -> Step:
    """Run each sequence's rows side by side, so that attention reads its keys once. Outputs do not move."""
    rank = {sequence: index for index, sequence in enumerate(dict.fromkeys(step.owners))}
    order = sorted(range(len(token_ids)), key=lambda row: rank[step.owners[row]])
    chunks = [step.chunks[row] for row in order]
    model_step = step.model_step._replace(
        chunks=[chunk for _, chunk in chunks],
        inputs=[token_ids[row] for row in order],
        sample_rows=np.argsort(order),
    )
    return step._replace(model_step=model_step, chunks=chunks)


class NativeEngine(LocalEngine[Scheduled]):
    """Generates and scores with our own scheduler and model runner.

    A request that has waited `requeue_timeout` seconds for KV cache raises `Requeue`, since another worker
    may be idle. With `keep_kv`, samples that are decoding keep their keys and values across a weight swap,
    and their tokens say so. A hybrid takes no `drafts`, since its state cannot be cut back.
    """

    model: Model

    def __init__(
        self,
        runner: ModelRunner,
        max_sequences: int | None = None,
        step_tokens: int | None = None,
        requeue_timeout: float | None = None,
        keep_kv: bool = False,
        drafts: bool = True,
    ) -> None:
        info = runner.report() | WorkerInfo(engine="native")
        super().__init__(runner.model, runner, info, step_tokens or runner.default_step_tokens)
        self._runner = runner
        self._requeue_timeout = requeue_timeout
        self._keep_kv = keep_kv
        self._scheduler = _make_scheduler(
            runner, self._step_size.limit, max_sequences or runner.default_max_sequences
        )
        self._waiting, self._running = self._scheduler.waiting, self._scheduler.running
        self._max_sequence_len = self._scheduler.max_sequence_len
        self._request_sizes: dict[TokenStream, tuple[int, int]] = {}  # in sequences, and in tokens
        self._drafter = Drafter(enabled=drafts and not runner.num_state_slots)
        self._num_drafted = self._num_accepted = 0
        self._images = ImageCache(ImageEncoder(self.model, self.tokenizer.images), runner, self._step_lock)

    def free_slots(self, *, cached: bool = False) -> int:
        """Return how many more requests would start in the next step, if as large as the largest held.

        That is a guess, so it at most doubles the requests held.
        """
        sizes = self._request_sizes.values() or [(1, 1)]
        num_sequences, num_tokens = map(max, zip(*sizes, strict=True))
        slots = min(len(sizes), self._scheduler.free_slots(num_sequences, num_tokens, cached=cached))
        return max(0, slots - self._num_preparing)

    def report(self) -> WorkerInfo:
        return super().report() | WorkerInfo(
            slow_path=self.model.backend.slow_path,  # an update can change it
            cache=self._scheduler.usage,
            cache_tokens=self._runner.num_blocks * self._runner.block_size,
            preemptions=self._scheduler.preemptions,
            drafted_tokens=self._num_drafted,
            accepted_tokens=self._num_accepted,
            encoding=self._images.is_encoding,
        )

    async def run(self) -> None:
        with collect_rarely(self._scheduler.max_sequences):
            await first_of(super().run(), self._images.run())

    async def _serve(
        self, sequences: Sequence[EngineSequence], stream: TokenStream
    ) -> AsyncGenerator[list[TokenOutput], None]:
        """Yield a request's tokens, note its size for `free_slots`, and requeue it if it cannot start."""
        if sequences:
            own_tokens = sum(len(sequence.token_ids) - sequence.fork_position for sequence in sequences)
            self._request_sizes[stream] = len(sequences), sequences[0].fork_position + own_tokens
        try:
            async with self._with_images(sequences):
                with self._drafter.serving(sequences, stream), self._queued(sequences):
                    steps = 1
                    while not stream.exhausted:
                        if outputs := await stream.get(self._requeue_timeout, steps):
                            yield outputs
                            steps = min(len(self._running) // _SEQUENCES_PER_READ, _MAX_STEPS_PER_READ) or 1
                        elif self._only_waits_for_cache(sequences):
                            raise Requeue
        finally:
            self._request_sizes.pop(stream, None)

    @asynccontextmanager
    async def _with_images(self, sequences: Sequence[EngineSequence]) -> AsyncIterator[None]:
        """Wait until a request's images are encoded, and keep them for the length of the block."""
        with self._images.holding(sequences):
            with self._preparing():
                for sequence in sequences:
                    await self._images.lay_out(sequence)
            yield

    def _only_waits_for_cache(self, sequences: Sequence[EngineSequence]) -> bool:
        """Return whether a request is held up by a full cache, and would lose nothing by moving."""
        idle = all(sequence not in self._running and sequence.resumable for sequence in sequences)
        return idle and self._scheduler.out_of_blocks

    def _schedule(self) -> Scheduled:
        self._scheduler.step_tokens = self._step_size.limit
        return self._scheduler.schedule()

    async def _step(self, scheduled: Scheduled) -> None:
        """Run the scheduled step, and as many more as can each be queued before the last has ended."""
        decodes = all(sequence.decoding for sequence, _ in scheduled)
        step = self._build_with_drafts(scheduled) if decodes else build_step(scheduled)
        has_images = bool(self._images.users)
        if has_images and (errors := await self._images.restore(step.chunks)):
            self._scheduler.preempt_all()
            for sequence, error in errors.items():
                self._fail(sequence, error)
            return
        queued = self._runner.submit(self._showing_images(step) if has_images else step.model_step)
        runs_ahead = self._runner.asynchronous and decodes and not step.drafts
        while runs_ahead and (following := self._schedule_ahead()):
            next_step = build_decode_step(following, token_ids=[])
            model_step = self._showing_images(next_step) if has_images else next_step.model_step
            next_queued = self._runner.submit_after(queued, model_step, _rows_of(next_step, step))
            # Until the device has its work, the model's thread should not have to share the interpreter.
            await self._runner.wait(next_queued.launched)
            if not await self._complete(scheduled, step, queued):
                return
            self._scheduler.adopt(following)
            scheduled, step, queued = following, next_step, next_queued
        await self._complete(scheduled, step, queued)

    def _showing_images(self, step: Step) -> ModelStep:
        """Return the model step with what images change in it, if they change anything."""
        images = [self._images.for_chunk(sequence, chunk) for sequence, chunk in step.chunks]
        return step.model_step._replace(images=images if any(map(any, images)) else ())

    def _build_with_drafts(self, scheduled: Scheduled) -> Step:
        """Build a decode step, with a row for each draft that pays and has room in the cache."""
        sequences = cast(list[GeneratingSequence], [sequence for sequence, _ in scheduled])
        token_ids = [sequence.token_ids[-1] for sequence in sequences]
        rows, drafts = scheduled.copy(), []
        for draft in self._drafter.propose(sequences, self._step_size.limit):
            if chunk := self._scheduler.draft_chunk(draft.sequence, draft.position):
                rows.append((draft.sequence, chunk))
                token_ids.append(draft.tokens[-1])
                drafts.append(draft)
        step = build_decode_step(rows, token_ids, drafts)
        return _with_rows_by_sequence(step, token_ids) if drafts else step

    def _schedule_ahead(self) -> Scheduled:
        lock_is_wanted = self._swap_is_waiting or self._images.is_encoding
        if lock_is_wanted or self._drafter.is_awake(len(self._running)):  # drafts need the tokens
            return []
        return self._scheduler.schedule_ahead(goes_on=attrgetter("samples_after_next"))

    async def _complete(self, scheduled: Scheduled, step: Step, queued: QueuedStep) -> bool:
        """Wait for a step, commit it, and record its tokens. Returns False if it ran out of memory."""
        try:
            output = await self._runner.wait(queued.output)
        except OutOfMemory:
            self._halve_step(scheduled[0][0], sum(chunk.size for chunk in step.model_step.chunks))
            return False
        self._scheduler.commit()
        num_sequences = len(step.owners) - len(step.drafts)
        self._record(step.owners[:num_sequences], output.tokens[:num_sequences])
        num_accepted = self._verify(step.drafts, output.tokens[num_sequences:])
        self._drafter.step_ended(num_sequences if step.decodes else 0, len(step.drafts), num_accepted)
        if self._scheduler.out_of_blocks:  # those that wait are held up by the cache, and not by a swap
            self._swap_clock.resumed(self._waiting)
        return True

    def _verify(self, drafts: Sequence[Draft], tokens: list[SampledToken]) -> int:
        """Add the token that was sampled behind each draft that came true. Returns how many did."""
        num_accepted = 0
        for draft, sampled in zip(drafts, tokens, strict=True):
            if self._scheduler.accept_draft(draft.sequence, draft.position, draft.tokens[-1]):
                self._add_tokens([draft.sequence], [sampled])
                num_accepted += 1
        self._num_drafted += len(drafts)
        self._num_accepted += num_accepted
        return num_accepted

    def _expire_cache(self) -> list[EngineSequence]:
        return self._scheduler.expire_cache(keep=lambda sequence: self._keep_kv and sequence.decoding)

    def _expire_images(self) -> None:
        self._images.clear()

    def _remove(self, sequence: EngineSequence) -> None:
        self._scheduler.remove(sequence)

    def _finish(self, sequence: EngineSequence) -> None:
        self._scheduler.finish(sequence)

    def _on_non_finite(self, sequence: EngineSequence) -> None:
        """Retry a sequence once without the prefix cache, since NaN may have come from another's block."""
        self._scheduler.reset_prefix_cache()
        if sequence.max_shared:
            sequence.max_shared = 0
            self._scheduler.preempt(sequence)
        else:
            super()._on_non_finite(sequence)

    def _halve_step(self, first: EngineSequence, num_tokens: int) -> None:
        """Recover from running out of memory with smaller steps. If one token was too much, it fails."""
        self._scheduler.preempt_all()
        num_tokens = min(num_tokens, self._step_size.limit)  # a two-way run may have gone over the limit
        self._step_size.step_failed(num_tokens)
        if num_tokens == 1:
            self._fail(first, CacheTooSmall("the worker ran out of memory on a single token of this job"))


def _rows_of(step: Step, previous: Step) -> Sequence[int]:
    """Return the row that each sequence of a decode step had in the one before."""
    if len(step.owners) == len(previous.owners):
        return range(len(step.owners))
    goes_on = set(step.owners)
    return [row for row, sequence in enumerate(previous.owners) if sequence in goes_on]


def _make_scheduler(runner: ModelRunner, step_tokens: int, max_sequences: int) -> Scheduler[EngineSequence]:
    blocks = BlockManager(runner.num_blocks, runner.block_size)
    if runner.num_state_slots:
        return HybridScheduler(blocks, runner.num_state_slots, step_tokens, max_sequences)
    return Scheduler(blocks, step_tokens, max_sequences)
