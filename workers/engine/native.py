"""The native engine. Each step is three moves: schedule, run the model, and record what came out.

The event loop owns all state. Only the model runs elsewhere, on the runner's thread. Where the
device leaves the host free, a decode step is queued behind the one that runs, which is recorded meanwhile.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Sequence
from operator import attrgetter
from typing import Any

from pipeline.protocol.errors import CacheTooSmall, NonFinite, PipelineError, Requeue
from pipeline.protocol.status import WorkerInfo
from workers.engine.block_manager import BlockManager
from workers.engine.garbage import collect_rarely
from workers.engine.hybrid_scheduler import HybridScheduler
from workers.engine.local import LocalEngine
from workers.engine.model_runner import ModelRunner, QueuedStep
from workers.engine.model_thread import OutOfMemory
from workers.engine.protocol import TokenOutput
from workers.engine.sampling import SampledToken
from workers.engine.scheduler import Scheduler
from workers.engine.sequences import EngineSequence
from workers.engine.step_size import StepSize
from workers.engine.steps import Scheduled, Step, build_decode_step, build_step
from workers.engine.swap_clock import SwapClock
from workers.engine.token_stream import TokenStream
from workers.text.protocol import TokenizerLike
from workers.text.tokenizer import Tokenizer


class NativeEngine(LocalEngine):
    """Generates and scores with our own scheduler and model runner. It is a `Scorer`.

    A request that has waited `requeue_timeout` seconds for KV cache raises `Requeue`, since another worker
    may be idle. With `keep_kv`, running samples keep their keys and values across a weight swap.
    """

    def __init__(
        self,
        runner: ModelRunner,
        max_sequences: int | None = None,
        step_tokens: int | None = None,
        requeue_timeout: float | None = None,
        keep_kv: bool = False,
    ) -> None:
        self.model = runner.model
        self.tokenizer: TokenizerLike = Tokenizer(self.model.name)
        self.skeleton = self.model.module
        self.version = 0
        self._runner = runner
        self._requeue_timeout = requeue_timeout
        self._keep_kv = keep_kv
        self._info = runner.report() | WorkerInfo(engine="native", tokenizer=self.tokenizer.fingerprint)
        self._step_size = StepSize(step_tokens or runner.default_step_tokens)
        self._scheduler: Scheduler[EngineSequence] = _make_scheduler(
            runner, self._step_size.limit, max_sequences or runner.default_max_sequences
        )
        self._has_work = asyncio.Event()
        self._step_lock = asyncio.Lock()  # weights change only between two steps
        self._swap_is_waiting = False
        self._request_sizes: dict[TokenStream, tuple[int, int]] = {}  # in sequences, and in tokens
        self._tokens = 0
        self._swap_clock = SwapClock()

    async def swap(self, weights: dict[str, Any], changed: set[str], version: int) -> asyncio.Event:
        """Load new weights between two steps. Returns an event that is set when the next swap is due.

        Running sequences recompute their keys and values, so that each logprob is exactly what a forward
        pass of its version gives. With `keep_kv` those that are decoding do not, and their tokens say so.
        """
        self._swap_is_waiting = True
        async with self._step_lock:
            self._swap_is_waiting = False
            paused_at = time.monotonic()
            await self._runner.update_weights({name: weights[name] for name in changed})
            preempted = []
            if changed:
                preempted = self._scheduler.expire_cache(keep=lambda one: self._keep_kv and one.decoding)
            self.version = version
            return self._swap_clock.swapped(paused_at, preempted)

    def free_slots(self, *, cached: bool = False) -> int:
        """Return how many more requests would start in the next step, if as large as the largest held.

        That is a guess, so it at most doubles the requests held.
        """
        sizes = self._request_sizes.values() or [(1, 1)]
        num_sequences, num_tokens = map(max, zip(*sizes, strict=True))
        return min(len(sizes), self._scheduler.free_slots(num_sequences, num_tokens, cached=cached))

    def report(self) -> WorkerInfo:
        """Describe the model and the load, for `status`."""
        return self._info | WorkerInfo(
            version=self.version,
            slow_path=self.model.backend.slow_path,  # an update can change it
            tokens=self._tokens,
            swap_seconds=self._swap_clock.pause_seconds,
            cache=self._scheduler.usage,
        )

    async def run(self) -> None:
        """Run steps for ever, and sleep while there is no work."""
        with collect_rarely(self._scheduler.max_sequences):
            await self._run_steps()

    async def _run_steps(self) -> None:
        while True:
            self._has_work.clear()
            async with self._step_lock:
                self._scheduler.step_tokens = self._step_size.limit
                scheduled = self._scheduler.schedule()
                if scheduled:
                    await self._step(scheduled)
            if not scheduled and not self._scheduler.waiting:
                self._step_size.reset()
                self._scheduler.step_tokens = self._step_size.limit
                await self._has_work.wait()

    async def _serve(
        self, sequences: Sequence[EngineSequence], stream: TokenStream
    ) -> AsyncGenerator[list[TokenOutput], None]:
        """Hand a request's sequences to the scheduler, and yield their tokens. Leaving removes them."""
        self._scheduler.waiting.extend(sequences)
        self._has_work.set()
        if sequences:
            own_tokens = sum(len(sequence.token_ids) - sequence.fork_position for sequence in sequences)
            self._request_sizes[stream] = len(sequences), sequences[0].fork_position + own_tokens
        try:
            for sequence in sequences:
                self._fail_if_too_long(sequence)
            with self._swap_clock.serving(sequences):
                while not stream.exhausted:
                    if outputs := await stream.get(self._requeue_timeout):
                        yield outputs
                    elif self._only_waits_for_cache(sequences):
                        raise Requeue
        finally:
            self._request_sizes.pop(stream, None)
            for sequence in sequences:
                self._scheduler.remove(sequence)

    def _only_waits_for_cache(self, sequences: Sequence[EngineSequence]) -> bool:
        """Return whether a request is held up by a full cache, and would lose nothing by moving."""
        running = self._scheduler.running
        idle = all(sequence not in running and sequence.resumable for sequence in sequences)
        return idle and self._scheduler.out_of_blocks

    async def _step(self, scheduled: Scheduled) -> None:
        """Run the scheduled step, and as many more as can each be queued before the last has ended."""
        step = build_step(scheduled)
        queued = self._runner.submit(step.model_step)
        runs_ahead = self._runner.asynchronous and all(sequence.decoding for sequence, _ in scheduled)
        while runs_ahead and (following := self._schedule_ahead()):
            next_step = build_decode_step(following, token_ids=[])
            next_queued = self._runner.submit_after(queued, next_step.model_step, _rows_of(next_step, step))
            # Until the device has its work, the model's thread should not have to share the interpreter.
            await self._runner.wait(next_queued.launched)
            if not await self._complete(scheduled, step, queued):
                return
            self._scheduler.adopt(following)
            scheduled, step, queued = following, next_step, next_queued
        await self._complete(scheduled, step, queued)

    def _schedule_ahead(self) -> Scheduled:
        if self._swap_is_waiting:
            return []
        return self._scheduler.schedule_ahead(goes_on=attrgetter("draws_after_next"))

    async def _complete(self, scheduled: Scheduled, step: Step, queued: QueuedStep) -> bool:
        """Wait for a step, commit it, and record its tokens. Returns False if it ran out of memory."""
        try:
            output = await self._runner.wait(queued.output)
        except OutOfMemory:
            self._halve_step(scheduled[0][0], sum(chunk.size for _, chunk in scheduled))
            return False
        self._scheduler.commit()
        self._record(step.owners, output.tokens)
        self._step_size.step_succeeded()
        self._swap_clock.resumed(step.owners)
        if self._scheduler.out_of_blocks:  # those that wait are held up by the cache, and not by a swap
            self._swap_clock.resumed(self._scheduler.waiting)
        return True

    def _record(self, owners: list[EngineSequence], tokens: list[SampledToken]) -> None:
        """Add each token to its sequence and to its request's stream."""
        running, max_len = self._scheduler.running, self._scheduler.max_sequence_len
        for sequence, sampled in zip(owners, tokens, strict=True):
            if sequence not in running:  # it was aborted, or it ended while this step was queued
                continue
            if not math.isfinite(sampled.logprob):
                self._retry_or_fail_non_finite(sequence)
                continue
            self._tokens += 1
            finish_reason = sequence.advance(sampled.token)
            fields = sequence.sample_index, sampled, self.version, finish_reason, None, sequence.kept_kv
            sequence.stream.put(tuple.__new__(TokenOutput, fields))  # in half the constructor's time
            if finish_reason:
                self._scheduler.finish(sequence)
            elif len(sequence.token_ids) > max_len:
                self._fail_if_too_long(sequence)

    def _retry_or_fail_non_finite(self, sequence: EngineSequence) -> None:
        """Retry a sequence once without the prefix cache, since NaN may have come from another's block."""
        self._scheduler.reset_prefix_cache()
        if sequence.max_shared:
            sequence.max_shared = 0
            self._scheduler.preempt(sequence)
        else:
            self._fail(sequence, NonFinite(f"the logits of {self.model.name} held NaN or infinity"))

    def _halve_step(self, first: EngineSequence, num_tokens: int) -> None:
        """Recover from running out of memory with smaller steps. If one token was too much, it fails."""
        self._scheduler.preempt_all()
        self._step_size.step_failed(num_tokens)
        if num_tokens == 1:
            self._fail(first, CacheTooSmall("the worker ran out of memory on a single token of this job"))

    def _fail_if_too_long(self, sequence: EngineSequence) -> None:
        limit = self._scheduler.max_sequence_len
        if len(sequence.token_ids) > limit:
            problem = f"the worker's KV budget holds {limit} tokens; raise --cache-gib"
            self._fail(sequence, CacheTooSmall(problem))

    def _fail(self, sequence: EngineSequence, error: PipelineError) -> None:
        self._scheduler.remove(sequence)
        sequence.stream.fail(error)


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
