"""An engine that generates and scores on a vLLM or SGLang server.

Each sample is one streamed request. An update closes every stream before the weights change, and the samples
go on in new requests, so all tokens of a stream have the version under which it was opened. Where a sample
ends is decided here, as for every engine.
"""

import asyncio
import logging
import math
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.protocol.errors import (
    BadWeights,
    EngineDied,
    InvalidRequest,
    ModelRefused,
    NonFinite,
    PipelineError,
    Requeue,
    WorkerError,
)
from pipeline.protocol.samples import Sample, Sampling
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.tasks import all_of, cancel, first_of
from workers.engine.protocol import EngineRequest, ModelInput, TokenOutput, TokenStream, refuse_images
from workers.engine.remote.dialects import RouteRefused
from workers.engine.remote.server import Server
from workers.engine.remote.updates import UNKNOWN_VERSION, Updates
from workers.engine.samples import SampledToken, SampleWriter, new_sample, rng_keys
from workers.engine.stop import StopChecker
from workers.engine.swap_clock import SwapClock
from workers.model import lora
from workers.model.checkpoint import architecture
from workers.text.protocol import ImageSpan, TokenizerLike
from workers.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_CHUNK_TOKENS = 16  # that a server sends at once. An update discards the chunk that is under way.
_GROWTH_TOKENS = 128  # of cache that each sample needs beyond its length: a block, or room to go on
_LENGTH_WEIGHT = 0.02  # of a finished sample, in the running mean of lengths
_STEPS_WITHOUT_PREFILL = 64  # after so many, samples that have not resumed are waiting for room in the server


class _Held(NamedTuple):
    """A job that the server is working on."""

    prompt_tokens: int
    completions: dict[int, list[int]]  # the unfinished ones, which grow in place
    min_tokens: int = 0  # of cache that each of them counts for, however short it still is


class RemoteEngine:
    """A `Scorer` in front of one server, which it restarts or attaches to again when it dies.

    Args:
        model: the model whose tokenizer and weight names the server has.
        folder: where to write checkpoints, if the server cannot read this host's temporary folder.
        alias: an attached server's own name for the model.
    """

    def __init__(
        self,
        model: str,
        server: Server,
        folder: str | None = None,
        max_sequences: int | None = None,
        alias: str | None = None,
    ) -> None:
        self.tokenizer: TokenizerLike = Tokenizer(model)
        self._updates = Updates(model, server, folder)
        self.skeleton: Any = self._updates.skeleton
        self._server = server
        self._max_sequences = max_sequences or 256
        self._served_name = alias or architecture.base_name(model)
        self._has_alias = bool(alias)
        self._info = WorkerInfo(
            engine=server.name,
            model=model,
            tokenizer=self.tokenizer.fingerprint,
            fingerprint=architecture.fingerprint(architecture.load_config(model), download=False),
        )
        self._started = False
        self._up = asyncio.Event()
        self._needs_restart = asyncio.Event()
        self._swap_lock = asyncio.Lock()
        self._swap_clock = SwapClock()
        self._request_ended = asyncio.Event()
        self._interrupted = asyncio.Event()  # closes every stream
        self._check_lock = asyncio.Lock()
        self._checked_at = 0.0
        self._held: dict[object, _Held] = {}
        self._mean_length = 0.0  # of the samples that finished lately
        self._cache_tokens: int | None = None
        self._tokens_at_last_resume = 0
        self._in_flight = 0
        self._tokens = 0

    @property
    def server_dtype(self) -> str | None:
        return self._updates.server_dtype

    @property
    def version(self) -> int:
        return self._updates.version

    async def generate(self, request: EngineRequest) -> AsyncGenerator[list[TokenOutput], None]:
        """Yield new tokens until every sample has finished."""
        refuse_images(self._server.name, request.prompt.images)
        stream = TokenStream(len(request.completions))
        completions = {index: list(ids) for index, ids in request.completions.items()}
        max_tokens = request.sampling.max_tokens
        expected = min(int(self._mean_length) or max_tokens // 2, max_tokens)
        with self._holding(_Held(len(request.prompt.token_ids), completions, expected // 2)):
            task = asyncio.create_task(self._generate_samples(request, completions, stream))
            try:
                while not stream.exhausted:
                    yield await stream.get()
            finally:
                await cancel(task)

    async def score(
        self,
        prompt: ModelInput,
        completions: list[list[int]],
        sampling: Sampling,
        images: list[tuple[ImageSpan, ...]] | None = None,
    ) -> list[Sample]:
        """Return each completion with its logprobs. The servers give those only without a temperature."""
        refuse_images(self._server.name, prompt.images, *images or ())
        if sampling.temperature not in (0, 1):
            raise InvalidRequest(
                f"temperature: {self._server.name} scores only at 1, not at {sampling.temperature:g}; "
                "give this worker --engine native"
            )

        async def score_one(completion: list[int]) -> Sample:
            scores = SampleWriter(new_sample(sampling))
            if completion:
                async with self._request():
                    ids, adapter = prompt.token_ids + completion, self._updates.adapter_name
                    tokens = await self._server.dialect.score(
                        ids, sampling.top_logprobs, adapter, len(prompt.token_ids)
                    )
                    await self._check(tokens)
                    for sampled in tokens:
                        scores.append(sampled, self.version)
            return scores.sample

        with self._holding(_Held(len(prompt.token_ids), dict(enumerate(completions)))):
            return await all_of(*map(score_one, completions))

    async def score_prompt(self, prompt: ModelInput, top_logprobs: int) -> Sample:
        """Return the untempered logprob of each token of the prompt but the first."""
        refuse_images(self._server.name, prompt.images)
        first, *rest = prompt.token_ids
        [scores] = await self.score(ModelInput([first]), [rest], Sampling(top_logprobs=top_logprobs))
        return scores

    async def swap(
        self, weights: dict[str, Any], changed: set[str], version: int, adapter: lora.Adapter | None = None
    ) -> asyncio.Event:
        """Have the server load new weights. Returns an event that is set when the next swap is due."""
        await self._up.wait()
        try:
            await self._updates.swap(weights, changed, version, adapter, self._paused)
        except (PipelineError, EngineDied, OSError) as error:
            raise BadWeights(str(error)) from error
        self._tokens_at_last_resume = self._tokens
        return self._swap_clock.swapped(self._paused_at, recomputing=self._swap_clock.samples)

    def free_slots(self, *, cached: bool = False) -> int:
        """Return 1 if the server has room for another request, and else 0.

        A young sample counts for half of its expected length, which is what it needs on average. If samples
        outgrow the cache, the server preempts the youngest.
        """
        sequences = sum(len(job.completions) for job in self._held.values())
        tokens = self._held_tokens(reserved=True)
        has_room = sequences < self._max_sequences and tokens < (self._cache_tokens or math.inf)
        return int(has_room and self._serving and not self._swap_lock.locked())

    def report(self) -> WorkerInfo:
        """Return what `status` shows: the server, its version, its tokens, and why it refuses jobs."""
        info = self._info | WorkerInfo(version=self.version, tokens=self._tokens, starting=not self._started)
        info.dtype = self._server.dtype
        if self._cache_tokens:
            info.cache_tokens = self._cache_tokens
            info.cache = min(1.0, self._held_tokens(reserved=False) / self._cache_tokens)
        info.swap_seconds = self._swap_clock.pause_seconds
        if self._up.is_set() and not self._serving and not self._swap_lock.locked():  # not during an update
            info.refusing = True
            info.problem = "its server holds weights from an earlier update; restart the server, or publish"
            info.problem_kind = "weights_unavailable"
        return info

    async def run(self) -> None:
        """Keep the server up, for ever."""
        async with self._updates.open():
            while True:
                async with self._server.up():
                    reason = await self._serve_until_failure()
                log.warning("%s", reason)

    @property
    def _serving(self) -> bool:
        return self._up.is_set() and self.version != UNKNOWN_VERSION

    @contextmanager
    def _holding(self, job: _Held) -> Iterator[None]:
        key = object()
        self._held[key] = job
        try:
            yield
        finally:
            del self._held[key]

    def _held_tokens(self, *, reserved: bool) -> int:
        """Estimate the KV cache that running jobs use, in tokens. `reserved` adds their expected growth."""
        total = 0
        for prompt_tokens, completions, min_tokens in self._held.values():
            least = min_tokens if reserved else 0
            total += prompt_tokens + sum(
                max(len(ids), least) + _GROWTH_TOKENS for ids in completions.values()
            )
        return total

    async def _serve_until_failure(self) -> str:
        """Set up a server that has just become healthy, and return what went wrong once it fails."""

        async def raise_on_death() -> None:
            raise WorkerError(await self._server.wait_for_death())

        async def wait_for_restart() -> str:
            await self._needs_restart.wait()
            return f"{self._server.name} failed"

        try:
            await first_of(self._set_up(), raise_on_death())
            return await first_of(self._server.wait_for_death(), wait_for_restart())
        except EngineDied as error:
            return str(error)
        except RouteRefused as error:  # a wrong key or address, which starting again cannot mend
            raise ModelRefused(str(error)) from None
        finally:
            self._up.clear()
            self._interrupted.set()

    async def _set_up(self) -> None:
        """Check that the server has our model, and bring it to the latest weights."""
        info = await self._server.dialect.inspect()
        self.tokenizer.max_model_len = min(self.tokenizer.max_model_len, info.max_model_len)
        self._cache_tokens, self._info.slow_path = info.cache_tokens, info.slow_path
        names = info.model_names
        if not self._server.launch and not any(_same_model(self._served_name, name) for name in names):
            raise ModelRefused(
                f"the server has {names[0]}; if that is {self._served_name}, say so with --engine-model"
            )
        if not (self._server.launch or self._has_alias):
            await asyncio.to_thread(_refuse_namesake, self._served_name, names)
        await self._updates.restore()
        self._started = True
        self._needs_restart.clear()
        self._interrupted.clear()
        self._up.set()

    @asynccontextmanager
    async def _paused(self) -> AsyncIterator[None]:
        """Close every stream, wait for what is being scored, and hold back new requests."""
        async with self._swap_lock:
            self._paused_at = time.monotonic()
            self._interrupted.set()
            try:
                while self._in_flight:
                    self._request_ended.clear()
                    await self._request_ended.wait()
            finally:
                self._interrupted.clear()
            await self._up.wait()
            try:
                yield
            except Exception:
                self._needs_restart.set()  # it may hold a part of the update
                raise

    async def _generate_samples(
        self, request: EngineRequest, completions: dict[int, list[int]], stream: TokenStream
    ) -> None:
        """Extend all `completions` at once, and remove each as it ends.

        Their tokens, and the first error, go to `stream`.
        """
        dialect, prompt_ids = self._server.dialect, request.prompt.token_ids
        stop = StopChecker(self.tokenizer, prompt_ids, request.sampling)
        chunk_tokens = 1 if request.streaming else _CHUNK_TOKENS

        async def read_sample(index: int, rng_key: int) -> None:
            completion, version = completions[index], self.version
            start = len(completion)
            logprobs_kind = dialect.check_request(request)
            sampling = _sampling_from(start, request.sampling, stop, rng_key)
            chunks = dialect.sample(
                prompt_ids + completion, sampling, self._updates.adapter_name, chunk_tokens
            )
            async with aclosing(chunks):
                async for tokens in chunks:
                    await self._check(tokens)
                    self._note_progress((stream, index))
                    for sampled in tokens:
                        self._tokens += 1
                        completion.append(sampled.token)
                        finish_reason = stop.finish_reason(completion)
                        stream.put(TokenOutput(index, sampled, version, finish_reason, logprobs_kind))
                        if finish_reason:
                            del completions[index]
                            weight = _LENGTH_WEIGHT if self._mean_length else 1
                            self._mean_length += weight * (len(completion) - self._mean_length)
                            return
            if len(completion) == start:
                raise WorkerError(f"{self._server.name} returned no tokens")

        async def generate_sample(index: int, rng_key: int) -> None:
            with self._swap_clock.serving([(stream, index)]):
                while index in completions:
                    async with self._request():
                        await first_of(read_sample(index, rng_key), self._interrupted.wait())
                    if index in completions and not self._up.is_set():
                        raise EngineDied(f"{self._server.name} failed")

        keys = rng_keys(request.sampling.seed, prompt_ids, request.completions)
        try:
            await all_of(*map(generate_sample, request.completions, keys))
        except Exception as error:
            stream.fail(error)

    @asynccontextmanager
    async def _request(self) -> AsyncIterator[None]:
        """Count a request as in flight, so that no update overlaps it."""
        async with self._swap_lock:
            if not self._serving:
                raise Requeue
            self._in_flight += 1
        try:
            yield
        except EngineDied:
            self._up.clear()
            self._needs_restart.set()
            raise
        finally:
            self._in_flight -= 1
            self._request_ended.set()

    async def _check(self, tokens: list[SampledToken]) -> None:
        """Raise unless tokens that have just arrived are finite, and from the weights that we expect."""
        if not all(math.isfinite(sampled.logprob) for sampled in tokens):
            raise NonFinite(f"{self._server.name} returned a logprob that is not finite")
        arrived_at = time.monotonic()
        async with self._check_lock:
            if self._checked_at <= arrived_at:  # one check vouches for all that arrived before it began
                began = time.monotonic()
                await self._updates.check()
                self._checked_at = began

    def _note_progress(self, sample: Hashable) -> None:
        """End a swap's pause once each sample has a new token, or the server has no room for the rest."""
        clock = self._swap_clock
        if clock.is_recomputing(sample):
            clock.resumed([sample])
            self._tokens_at_last_resume = self._tokens
        elif self._tokens - self._tokens_at_last_resume > _STEPS_WITHOUT_PREFILL * len(clock.samples):
            clock.resumed(clock.samples)


def _sampling_from(start: int, sampling: Sampling, stop: StopChecker, rng_key: int) -> Sampling:
    """Return the parameters that request the rest of one sample, from position `start` on."""
    changes = {
        "n": 1,
        "max_tokens": stop.max_tokens - start,
        "seed": hash((rng_key, start)) % 2**63,  # the same seed could repeat the noise of its first tokens
        "stop_token_ids": sorted(stop.stop_ids),
    }
    return sampling.model_copy(update=changes)


def _refuse_namesake(ours: str, names: list[str]) -> None:
    """Refuse a server whose model only has the name of ours, as `checkpoint-500` of another run has.

    That shows only where this host has the weights of both.
    """

    def fingerprint(name: str) -> str | None:
        return architecture.fingerprint(architecture.load_config(name), download=False)

    for name in names:
        is_here = Path(name).is_absolute() and os.access(Path(name, "config.json"), os.R_OK)
        if is_here and _same_model(ours, name) and len({fingerprint(ours), fingerprint(name)} - {None}) > 1:
            raise ModelRefused(f"the server has {name}, whose weights are not those of {ours}")


def _same_model(ours: str, theirs: str) -> bool:
    """Compare two model names by their last part. The server's may be a folder of the hub's cache."""
    last = Path(ours).name
    return last == Path(theirs).name or f"--{last}/" in theirs
