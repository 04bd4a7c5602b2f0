"""Runs a model step and its sampler: the one place for generation, scoring and split decode."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.protocol.status import WorkerInfo
from workers.engine.logits_processor import LogitsProcessor, SampleLogits, sample_processed
from workers.engine.model_thread import ModelThread, detect_out_of_memory
from workers.engine.samples import SampledToken, unpack_tokens
from workers.model.builder import build_model
from workers.model.checkpoint import architecture
from workers.model.devices import dtype_name
from workers.model.forward_batch import BlockTables, ForwardBatch, to_device
from workers.model.images import ChunkImages
from workers.model.model import Model
from workers.model.step import Chunk, SamplingBatch

Processors = Sequence[tuple[int, LogitsProcessor]]  # each with the row of logits that it is for


def sample(
    model: Model, hidden: Tensor, batch: SamplingBatch, processors: Processors = ()
) -> list[SampledToken]:
    """Sample or score one token for each row of `hidden`."""
    return sample_rows(
        model.logits(hidden),
        batch,
        vocab_size=model.vocab_size,
        sample_logits=model.backend.sample_logits,
        processors=processors,
    )


@torch.inference_mode()
def sample_rows(
    slices: Iterable[Tensor],
    batch: SamplingBatch,
    *,
    vocab_size: int,
    sample_logits: SampleLogits,
    processors: Processors = (),
) -> list[SampledToken]:
    """Sample or score one token for each row of these slices of logits.

    Without processors, it waits for the device once.
    """
    if not batch:
        return []
    num_top = min(batch.num_top, vocab_size)
    parts = []
    tokens = []
    start = 0
    for logits in slices:
        end = start + len(logits)
        if processors:
            own = {row - start: processor for row, processor in processors if start <= row < end}
            tokens += sample_processed(logits, batch[start:end], num_top, own, sample_logits)
        else:
            parts.append(sample_logits(logits, batch[start:end], num_top))
        start = end
        del logits  # before the next slice is computed
    return tokens or unpack_tokens(torch.cat(parts).cpu().numpy(), batch)


class ModelStep(NamedTuple):
    """One forward pass, and the tokens to sample from it."""

    chunks: Sequence[Chunk]
    inputs: Sequence[int] | Tensor  # the chunks' token ids in order or, past the first layer, hidden states
    sample_rows: Sequence[int] | np.ndarray  # the rows of the output to sample from
    sampling: SamplingBatch  # what to do with each of those rows
    processors: Processors = ()
    images: Sequence[ChunkImages] = ()  # one for each chunk, or none


class StepOutput(NamedTuple):
    """A token for each sample request or, if the layers end before the head, all hidden states."""

    tokens: list[SampledToken]
    hidden: Tensor | None


class QueuedStep(NamedTuple):
    """A step that was given to the model's thread."""

    output: Future[StepOutput]
    launched: Future[None]  # for a step behind another: done once the device has its forward pass


class ModelRunner(ModelThread):
    """Owns a model, its KV cache and its thread, and runs steps under a watchdog."""

    def __init__(
        self,
        name: str,
        device: str | None = None,
        dtype: str | None = None,
        layers: slice = slice(None),
        *,
        cache_gib: float | None = None,
        cache_share: float = 1.0,
        threads: int | None = None,
        stall_timeout: float | None = None,
        plain: bool = False,
        deterministic: bool = False,
    ) -> None:
        super().__init__(threads, stall_timeout)
        self.model = self.thread.submit(
            build_model,
            name,
            device,
            dtype,
            layers,
            cache_gib=cache_gib,
            cache_share=cache_share,
            plain=plain,
            deterministic=deterministic,
        ).result()
        backend = self.model.backend
        self.num_blocks = self.model.kv_cache.num_blocks
        self.num_state_slots = self.model.kv_cache.states.num_slots
        self.block_size = backend.block_size
        self.asynchronous = backend.hardware.asynchronous
        self._block_tables = BlockTables()
        self.default_step_tokens = backend.hardware.step_tokens
        self.default_max_sequences = backend.hardware.max_sequences(self.threads)

    @property
    def runs_on_any_thread(self) -> bool:
        """Whether `execute` may be called from another thread without starting a second OpenMP team."""
        return self.threads == 1 and self.model.backend.runs_on_any_thread

    def execute(self, step: ModelStep, on_launch: Callable[[], None] = lambda: None) -> StepOutput:
        """Run a step on the calling thread, with no watchdog."""
        with detect_out_of_memory():
            batch = ForwardBatch(step.chunks, self.block_size, self._block_tables, step.images)
            hidden = self.model.forward(batch, step.inputs)
            on_launch()
            if not self.model.has_head:
                return StepOutput(tokens=[], hidden=hidden)
            rows = hidden[to_device(step.sample_rows, hidden.device)]
            return StepOutput(tokens=sample(self.model, rows, step.sampling, step.processors), hidden=None)

    async def run(self, step: ModelStep) -> StepOutput:
        """Run a step on the model's thread."""
        return await self.call(self.execute, step)

    def submit(self, step: ModelStep) -> QueuedStep:
        """Queue a step on the model's thread."""
        return QueuedStep(self.thread.submit(self.execute, step), Future())

    def submit_after(self, previous: QueuedStep, step: ModelStep, input_rows: Sequence[int]) -> QueuedStep:
        """Queue a step whose inputs are the tokens in these rows of `previous`. If that fails, so does it."""
        launched: Future[None] = Future()
        launched.set_running_or_notify_cancel()  # so that a waiter who gives up cannot cancel it

        def execute() -> StepOutput:
            try:
                tokens = previous.output.result().tokens
                inputs = [tokens[row].token for row in input_rows]
                return self.execute(step._replace(inputs=inputs), lambda: launched.set_result(None))
            finally:
                if not launched.done():
                    launched.set_result(None)

        return QueuedStep(self.thread.submit(execute), launched)

    def report(self) -> WorkerInfo:
        """Describe the model and its hardware."""
        model = self.model
        return WorkerInfo(
            model=model.name,
            fingerprint=architecture.fingerprint(model.config),
            device=",".join(map(str, model.devices)),
            dtype=dtype_name(model.dtype),
            backend=model.backend.name,
            slow_path=model.backend.slow_path,
        )
