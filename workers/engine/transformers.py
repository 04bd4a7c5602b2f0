"""The transformers engine: the model's own forward pass and cache, for what the native engine refuses.

Running sequences take turns, one to a step, so no padding or packing can change a logprob.
After running out of memory it runs fewer at once, so its step size counts sequences.
"""

import logging
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from functools import partial
from typing import Any

from pipeline.protocol.errors import CacheTooSmall, ModelRefused, PipelineError
from pipeline.protocol.status import WorkerInfo
from workers.engine import model_runner
from workers.engine.local import LocalEngine
from workers.engine.model_thread import ModelThread, OutOfMemory, detect_out_of_memory
from workers.engine.protocol import TokenOutput, TokenStream, refuse_images
from workers.engine.samples import SampledToken
from workers.engine.sequences import EngineSequence, processors_of
from workers.model.backends.hardware import hardware_of
from workers.model.backends.plain_sampler import sample_logits
from workers.model.checkpoint import architecture
from workers.model.devices import dtype_name
from workers.model.step import SampleRequest, SamplingBatch
from workers.model.transformers_model import CacheSupport, TransformersModel, check_model

log = logging.getLogger(__name__)

_DEFAULT_MAX_SEQUENCES = 8  # more would add caches, and no speed
_MAX_SCORED_TOKENS = 512  # in one step: the model's own pass returns all their logits at once


class TransformersEngine(LocalEngine[EngineSequence]):
    """Generates and scores with any causal model that transformers loads."""

    model: TransformersModel

    def __init__(
        self,
        name: str,
        device: str | None = None,
        dtype: str | None = None,
        *,
        max_sequences: int | None = None,
        step_tokens: int | None = None,
        threads: int | None = None,
        stall_timeout: float | None = None,
    ) -> None:
        thread = ModelThread(threads, stall_timeout)
        model, self._cache_support = thread.thread.submit(_load, name, device, dtype).result()
        info = _describe(model, self._cache_support)
        super().__init__(model, thread, info, max_sequences or _DEFAULT_MAX_SEQUENCES)
        self.tokenizer.max_model_len = self.model.max_model_len
        if info.slow_path:
            log.warning("%s: %s", name, info.slow_path)
        self._hardware = hardware_of(self.model.device)
        self._step_tokens = step_tokens or self._hardware.step_tokens
        self._waiting = deque()
        self._running: dict[EngineSequence, Any] = {}  # each with its cache, in the order of their turns

    def free_slots(self, *, cached: bool = False) -> int:
        """Return 1 if another request would start in the next step, and else 0."""
        return int(len(self._running) + len(self._waiting) + self._num_preparing < self._step_size.limit)

    def _serve(
        self, sequences: Sequence[EngineSequence], stream: TokenStream
    ) -> AsyncGenerator[list[TokenOutput], None]:
        refuse_images("the transformers engine", *(sequence.model_input.images for sequence in sequences))
        return super()._serve(sequences, stream)

    def _schedule(self) -> EngineSequence | None:
        while self._waiting and len(self._running) < self._step_size.limit:
            self._running[self._waiting.popleft()] = None
        return next(iter(self._running), None)

    async def _step(self, sequence: EngineSequence) -> None:
        """Run a sequence's next tokens, and put it last in line."""
        start, end = sequence.num_computed, len(sequence.token_ids)
        if self._cache_support.chunks:
            end = min(end, start + self._step_tokens, sequence.next_output + _MAX_SCORED_TOKENS)
        requests = [sequence.sample_request(position) for position in range(sequence.next_output, end)]
        owners = [sequence] * len(requests)
        try:
            tokens, cache = await self._thread.call(
                self._execute,
                self._running[sequence],
                sequence.token_ids[start:end],
                requests,
                processors_of(owners),
            )
        except OutOfMemory:
            self._free_memory(sequence)
            return
        if sequence not in self._running:  # it was aborted during the step
            return
        del self._running[sequence]
        self._running[sequence] = cache
        sequence.num_computed = 0 if cache is None else end
        self._record(owners, tokens)

    def _execute(
        self,
        cache: Any,
        token_ids: list[int],
        requests: list[SampleRequest],
        processors: model_runner.Processors,
    ) -> tuple[list[SampledToken], Any]:
        """Run the model on its thread, and sample from the last positions. Returns the new cache too."""
        with detect_out_of_memory():
            if self._cache_support.single_tokens:
                logits, cache = self.model.extend(cache, token_ids, len(requests))
            else:
                logits = self.model.forward(token_ids, len(requests))
            vocab_size = self.model.vocab_size
            max_rows = max(1, self._hardware.logit_bytes // (4 * vocab_size))
            tokens = model_runner.sample_rows(
                (rows.float().contiguous() for rows in logits.split(max_rows)),
                SamplingBatch.of(requests),
                vocab_size=vocab_size,
                sample_logits=partial(sample_logits, top_p_candidates=self._hardware.top_p_candidates),
                processors=processors,
            )
            return tokens, cache

    def _free_memory(self, sequence: EngineSequence) -> None:
        """Preempt a sequence whose step ran out of memory, and run fewer at once. Alone, it fails."""
        if sequence not in self._running:
            return
        if len(self._running) == 1:
            problem = f"the worker ran out of memory on a sequence of {len(sequence.token_ids)} tokens"
            self._fail(sequence, CacheTooSmall(problem))
            return
        self._step_size.step_failed(len(self._running))
        self._remove(sequence)
        self._waiting.appendleft(sequence)
        self._swap_clock.resumed([sequence])

    def _expire_cache(self) -> list[EngineSequence]:
        for sequence in self._running:
            self._running[sequence] = None
            sequence.num_computed = 0
        return list(self._running)

    def _remove(self, sequence: EngineSequence) -> None:
        sequence.num_computed = 0
        if sequence in self._running:
            del self._running[sequence]
        elif sequence in self._waiting:
            self._waiting.remove(sequence)


def _load(name: str, device: str | None, dtype: str | None) -> tuple[TransformersModel, CacheSupport]:
    """Load and check a model. Raises `ModelRefused` if it cannot be served."""
    try:
        model = TransformersModel(name, device, dtype)
        return model, check_model(model)
    except PipelineError:
        raise
    except Exception as error:
        reason = architecture.one_line(error)
        raise ModelRefused(f"the transformers engine refuses {name}: {reason}") from error


def _describe(model: TransformersModel, cache: CacheSupport) -> WorkerInfo:
    cost = "a prompt runs in one step" if cache.single_tokens else "each token recomputes its whole sequence"
    return WorkerInfo(
        engine="transformers",
        model=model.name,
        fingerprint=architecture.fingerprint(model.config),
        device=",".join(map(str, model.devices)),
        dtype=dtype_name(model.dtype),
        backend="cached" if cache.single_tokens else "uncached",
        slow_path=f"{cache.reason}, so {cost}" if cache.reason else None,
    )
