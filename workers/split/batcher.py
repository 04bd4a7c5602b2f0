"""Runs the waiting steps of all sessions through a range of layers as one batch, within their KV cache."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import NamedTuple, cast

from torch import Tensor

from pipeline.protocol.errors import NonFinite, PipelineError, SessionLost, TooLarge
from workers.engine.block_manager import BlockManager
from workers.engine.model_runner import ModelRunner, ModelStep, StepOutput
from workers.engine.model_thread import OutOfMemory
from workers.engine.samples import SampledToken
from workers.model.step import Chunk, SampleRequest, SamplingBatch
from workers.split.messages import HiddenStates

_MAX_BATCH_TOKENS = 2048
_MERGE_BACKOFF_BATCHES = 32  # run without the merge wait after one that timed out, as for distant clients
_NON_FINITE = "the model's output held NaN or infinity"

# Hidden states if the layers end before the head. With the head, a token, or None if none was asked for.
StepResult = HiddenStates | SampledToken | PipelineError | None


@dataclass(eq=False)
class KVReservation:
    """One session's KV blocks. Once released they may belong to another session, so its steps are dropped."""

    block_table: list[int]
    # A hybrid's step reads the first and writes the second, so that a step that fails can run again.
    state_slots: list[int] = field(default_factory=list)
    released: bool = False

    def chunk(self, position: int, num_tokens: int, block_size: int) -> Chunk:
        """Describe the session's next step."""
        num_blocks = math.ceil((position + num_tokens) / block_size)
        state_from, state_slot = self.state_slots or (None, 0)
        block_table = self.block_table[:num_blocks]
        return Chunk(block_table, position, num_tokens, state_slot=state_slot, state_from=state_from)

    def commit_step(self) -> None:
        self.state_slots.reverse()


class KVReservations:
    """Gives each session the blocks for its whole length at once.

    A session cannot be preempted, because its inputs are not kept here and its cache could not be recomputed.
    """

    def __init__(self, num_blocks: int, block_size: int, num_state_slots: int = 0) -> None:
        self._blocks = BlockManager(num_blocks, block_size)
        self._slots = BlockManager(num_state_slots, block_size=1)
        self._slots_per_session = 2 if num_state_slots else 0

    @property
    def usage(self) -> float:
        """The share of the cache that is reserved: of the blocks or of the state slots, whichever is more."""
        return max(self._blocks.usage, self._slots.usage if self._slots_per_session else 0)

    def can_reserve(self, length: int) -> bool:
        """Whether `length` tokens fit now. Raises `TooLarge` if they would not fit in an empty cache."""
        needed = self._blocks.blocks_for(length)
        if needed > self._blocks.num_blocks:
            capacity = self._blocks.num_blocks * self._blocks.block_size
            raise TooLarge(f"the session needs {length} tokens, and the KV budget holds {capacity}")
        return needed <= self._blocks.num_free and self._slots_per_session <= self._slots.num_free

    @contextmanager
    def reserve(self, length: int) -> Iterator[KVReservation]:
        """Hold the blocks for `length` tokens. Check `can_reserve` first."""
        reservation = KVReservation(
            block_table=[self._blocks.allocate() for _ in range(self._blocks.blocks_for(length))],
            state_slots=[self._slots.allocate() for _ in range(self._slots_per_session)],
        )
        try:
            yield reservation
        finally:
            reservation.released = True
            self._blocks.free(reservation.block_table)
            self._slots.free(reservation.state_slots)


class _SessionStep(NamedTuple):
    reservation: KVReservation
    chunk: Chunk
    inputs: list[int] | HiddenStates
    sample_request: SampleRequest | None
    on_result: Callable[[StepResult], None]


class Batcher:
    """Schedules the steps of sessions, first come, first served. A session is known by its reservation.

    `run_step` runs a batch on `runner`, and chooses the thread: see `workers.split.threads`.
    """

    def __init__(self, runner: ModelRunner, run_step: Callable[[ModelStep], Awaitable[StepOutput]]) -> None:
        self.num_computed_tokens = 0
        self._run_step = run_step
        self._block_size = runner.block_size
        self._takes_token_ids = runner.model.layers.start == 0
        self._token_budget = _MAX_BATCH_TOKENS
        self._waiting: deque[_SessionStep] = deque()
        self._expected: set[KVReservation] = set()  # sessions of the last batch whose next step has not come
        self._merge_deadline = 0.0
        self._merge_backoff = 0  # batches left to run without the merge wait
        self._changed = asyncio.Event()

    @contextmanager
    def session(self, reservation: KVReservation) -> Iterator[None]:
        """Span a session's life. On exit, batches stop waiting for its next step."""
        try:
            yield
        finally:
            self._stop_expecting(reservation)

    def submit(
        self,
        reservation: KVReservation,
        position: int,
        inputs: list[int] | HiddenStates,
        sample_request: SampleRequest | None,
        on_result: Callable[[StepResult], None],
    ) -> None:
        """Queue a step. `on_result` is called when it is done, unless the reservation is released first."""
        num_tokens = inputs.num_tokens if isinstance(inputs, HiddenStates) else len(inputs)
        chunk = reservation.chunk(position, num_tokens, self._block_size)
        self._waiting.append(_SessionStep(reservation, chunk, inputs, sample_request, on_result))
        self._stop_expecting(reservation)

    def forward(
        self, reservation: KVReservation, position: int, token_ids: list[int]
    ) -> asyncio.Future[HiddenStates]:
        """Queue a step of a client's front layers, and return a future of its hidden states."""
        future: asyncio.Future[HiddenStates] = asyncio.Future()

        def resolve(result: StepResult) -> None:
            if future.cancelled():
                return
            if isinstance(result, PipelineError):
                future.set_exception(result)
            else:
                future.set_result(cast(HiddenStates, result))

        self.submit(reservation, position, token_ids, sample_request=None, on_result=resolve)
        return future

    async def run(self, after_batch: Callable[[], Awaitable[None]] | None = None) -> None:
        """Run batches until cancelled. `after_batch` is awaited once a batch's results are delivered."""
        while True:
            while not self._waiting:
                if not self._expected:  # the load is over, and with it any shortage of memory
                    self._token_budget = _MAX_BATCH_TOKENS
                await self._wait_for_change()
            await self._wait_to_merge()
            batch, num_tokens = self._schedule()
            if not batch:
                continue

            started_at = time.monotonic()
            try:
                results = await self._compute(batch)
            except OutOfMemory:
                if len(batch) > 1:
                    self._waiting.extendleft(reversed(batch))
                    self._token_budget = num_tokens // 2
                    continue
                results = [TooLarge("the worker ran out of memory on one step of this session")]
            except Exception as error:
                for step in (*batch, *self._waiting):
                    self._deliver(step, SessionLost(f"the model failed: {error}"))
                raise
            finished_at = time.monotonic()

            self._merge_deadline = finished_at + (finished_at - started_at) / 2
            self.num_computed_tokens += num_tokens
            self._expected.clear()
            for step, result in zip(batch, results, strict=True):
                step.reservation.commit_step()
                self._deliver(step, result)
            if after_batch:
                await after_batch()

    def _stop_expecting(self, reservation: KVReservation) -> None:
        self._expected.discard(reservation)
        self._changed.set()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _wait_to_merge(self) -> None:
        """Wait up to half a step for the last batch's sessions, so that sessions out of phase merge.

        Without this, two sets of sessions that alternate would stay in separate batches for ever.
        """
        if self._merge_backoff:
            self._merge_backoff -= 1
            return
        timeout = self._merge_deadline - time.monotonic()
        if not self._expected or timeout <= 0:
            return
        try:
            async with asyncio.timeout(timeout):
                while self._expected and sum(step.chunk.size for step in self._waiting) < self._token_budget:
                    await self._wait_for_change()
        except TimeoutError:
            self._merge_backoff = _MERGE_BACKOFF_BATCHES

    def _schedule(self) -> tuple[list[_SessionStep], int]:
        """Take the next batch, and count its tokens. Its first step may exceed the token budget."""
        batch: list[_SessionStep] = []
        num_tokens = 0
        while self._waiting:
            if batch and num_tokens + self._waiting[0].chunk.size > self._token_budget:
                break
            step = self._waiting.popleft()
            if not step.reservation.released:
                batch.append(step)
                num_tokens += step.chunk.size
        return batch, num_tokens

    def _deliver(self, step: _SessionStep, result: StepResult) -> None:
        if not step.reservation.released:
            self._expected.add(step.reservation)
            step.on_result(result)

    async def _compute(self, batch: list[_SessionStep]) -> list[StepResult]:
        """Run one model step. Returns a result for each session, so that NaN fails only its own."""
        cu_seqlens = [0]
        sample_rows = []
        sample_requests = []
        for step in batch:
            cu_seqlens.append(cu_seqlens[-1] + step.chunk.size)
            if step.sample_request:
                sample_rows.append(cu_seqlens[-1] - 1)
                sample_requests.append(step.sample_request)
        chunks = [step.chunk for step in batch]
        sampling = SamplingBatch.of(sample_requests)
        output = await self._run_step(ModelStep(chunks, self._inputs(batch), sample_rows, sampling))

        if output.hidden is not None:
            hidden = HiddenStates.from_tensor(output.hidden)
            parts = [hidden.rows(start, end - start) for start, end in pairwise(cu_seqlens)]
            return [part if part.is_finite() else NonFinite(_NON_FINITE) for part in parts]
        tokens = (
            token if math.isfinite(token.logprob) else NonFinite(_NON_FINITE) for token in output.tokens
        )
        return [next(tokens) if step.sample_request else None for step in batch]

    def _inputs(self, batch: list[_SessionStep]) -> list[int] | Tensor:
        """Concatenate the inputs of a batch: token ids on a client, and hidden states on a worker."""
        parts = [step.inputs for step in batch]
        if self._takes_token_ids:
            return list(chain.from_iterable(cast("list[list[int]]", parts)))
        return HiddenStates.concat(cast("list[HiddenStates]", parts)).to_tensor()
