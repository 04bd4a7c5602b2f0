"""The client of split decode: it runs the first layers, and workers run the rest."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, NamedTuple, Self

from pipeline.client.jobs import make_job, random_seed
from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import Prompt, Sample, Sampling
from pipeline.runtime.tasks import all_of, first_of
from pipeline.streams.transport.connection import DEFAULT_URL, Connection
from workers.engine.model_runner import ModelRunner
from workers.engine.protocol import refuse_images
from workers.engine.samples import SampleWriter, refuse_processors, rng_keys
from workers.engine.stop import StopChecker, TextStream
from workers.model.checkpoint import architecture
from workers.model.devices import choose_devices, choose_dtype, dtype_name
from workers.split.batcher import Batcher, KVReservation, KVReservations
from workers.split.link import LayerRange, Link, ModelIdentity, SessionParams
from workers.split.messages import MAX_STEP_TOKENS, HiddenStates
from workers.split.session import Session
from workers.split.threads import InlineStepRunner
from workers.text.tokenizer import Tokenizer
from workers.validation import prepare

_CACHE_POLL_SECONDS = 0.02


class Token(NamedTuple):
    """One token of a stream, with the sample and its timings so far.

    `text` is the new text. Text that may belong to a stop string or an unfinished character is held back,
    and comes with a later token.
    """

    id: int
    logprob: float
    text: str
    sample: Sample
    first_token_seconds: float
    seconds_per_token: float
    bytes_sent: int


class _FrontLayers:
    """The layers that run on the client, with their KV cache."""

    def __init__(self, runner: ModelRunner) -> None:
        self.batcher = Batcher(runner, InlineStepRunner(runner).run_step)
        self.reservations = KVReservations(runner.num_blocks, runner.block_size, runner.num_state_slots)

    async def forward(self, reservation: KVReservation, position: int, token_ids: list[int]) -> HiddenStates:
        """Compute the hidden states of a session's tokens from `position` on, chunk by chunk."""
        parts = []
        for start in range(0, len(token_ids), MAX_STEP_TOKENS):
            chunk = token_ids[start : start + MAX_STEP_TOKENS]
            parts.append(await self.batcher.forward(reservation, position + start, chunk))
        return HiddenStates.concat(parts)


class SplitClient:
    """Generates with the embedding and the first `layers` layers in this process, and the rest on workers.

    Use it as `async with SplitClient(model, 3, url) as client`. The front layers load at the first `stream`
    or `generate`; `open` never needs them. Other keywords (`threads`, `cache_gib`) are as for a worker.
    """

    def __init__(
        self,
        model: str,
        layers: int,
        url: str = DEFAULT_URL,
        run: str = "default",
        *,
        device: str | None = None,
        dtype: str | None = None,
        worker_timeout: float | None = 300.0,
        **front: Any,
    ) -> None:
        config = architecture.load_config(model)
        num_layers = architecture.num_layers(config)
        if not 0 < layers < num_layers:
            raise InvalidRequest(
                f"the client must keep 1 to {num_layers - 1} layers of {model}, not {layers}"
            )
        self._hidden_size = config.get_text_config().hidden_size
        self._dtype = choose_dtype(dtype, choose_devices(device)[0])
        self._tokenizer = Tokenizer(model)
        self._connection = Connection(url, run, outage_timeout=120)
        identity = ModelIdentity(model, architecture.fingerprint(config), dtype_name(self._dtype))
        self._link = Link(self._connection, identity, LayerRange(layers, num_layers), worker_timeout)
        self._make_runner = partial(ModelRunner, model, device, dtype, slice(0, layers), **front)
        self._front: _FrontLayers | None = None
        self._load_lock = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        await self._connection.__aenter__()
        self._tasks.append(asyncio.create_task(self._link.run()))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._connection.outage_timeout = 0  # do not wait for a Redis that is down
        self._link.close_all_hops()
        with suppress(PipelineError):
            await first_of(self._link.flush(), *self._tasks)  # this also cancels the tasks
        await self._link.close()
        await self._connection.close()

    def open(
        self,
        sampling: Sampling | None = None,
        *,
        length: int = 2048,
        prompt_ids: Sequence[int] = (),
        index: int = 0,
    ) -> Session:
        """Return a session of at most `length` tokens, for callers who run the front layers themselves.

        Given the `prompt_ids` and the sample's `index`, it samples the same tokens as unsplit generation.
        """
        sampling = sampling or Sampling()
        refuse_processors(sampling, "split decode")
        seed = random_seed() if sampling.seed is None else sampling.seed
        params = SessionParams(
            length=min(length, self._tokenizer.max_model_len),
            # Workers get only what the sampler needs; stops are checked here.
            sampling=Sampling(
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k,
                top_logprobs=sampling.top_logprobs,
            ),
            rng_key=rng_keys(seed, list(prompt_ids), [index])[0],
        )
        return Session(self._link, params, self._hidden_size, self._dtype)

    async def stream(self, prompt: Prompt, sampling: Sampling | None = None) -> AsyncGenerator[Token, None]:
        """Generate one sample, and yield each token as it arrives."""
        job = make_job(prompt, sampling)
        refuse_images("split decode", job.image_hashes)
        if job.sampling.n > 1:
            raise InvalidRequest("a stream is one sample; use `generate` for more")
        await prepare(self._tokenizer, job)
        text = TextStream(StopChecker(self._tokenizer, job.prompt_ids, job.sampling))
        async with aclosing(self._decode(job, 0)) as tokens:
            async for token in tokens:
                sample = token.sample
                yield token._replace(text=text.read(sample.token_ids, finished=bool(sample.finish_reason)))

    async def generate(self, prompt: Prompt, sampling: Sampling | None = None) -> Group:
        """Generate a group, as `Pipeline.generate` does. Concurrent calls are batched together."""
        job = make_job(prompt, sampling)
        refuse_images("split decode", job.image_hashes)
        await prepare(self._tokenizer, job)

        async def decode_to_end(index: int) -> None:
            async for _ in self._decode(job, index):
                pass

        await all_of(*map(decode_to_end, range(job.sampling.n)))
        return job

    async def _decode(self, job: Group, index: int) -> AsyncGenerator[Token, None]:
        """Fill in sample `index` of `job`, and yield its tokens without their text."""
        front = await self._load_front()
        sample = job.samples[index]
        writer = SampleWriter(sample)
        stop_checker = StopChecker(self._tokenizer, job.prompt_ids, job.sampling)
        length = len(job.prompt_ids) + stop_checker.max_tokens - 1  # the last token is never an input
        started_at = time.monotonic()
        first_token_at = None
        while not front.reservations.can_reserve(length):
            await asyncio.sleep(_CACHE_POLL_SECONDS)

        with front.reservations.reserve(length) as reservation, front.batcher.session(reservation):
            async with self.open(
                job.sampling, length=length, prompt_ids=job.prompt_ids, index=index
            ) as session:
                input_ids = job.prompt_ids
                while not sample.finish_reason:
                    hidden = await front.forward(reservation, session.position, input_ids)
                    sampled = await session.step(hidden)
                    writer.append(sampled, version=0)
                    sample.finish_reason = stop_checker.finish_reason(sample.token_ids)
                    if sample.finish_reason:
                        sample.text = stop_checker.text(sample.token_ids)
                    input_ids = [sampled.token]
                    now = time.monotonic()
                    first_token_at = first_token_at or now
                    yield Token(
                        id=sampled.token,
                        logprob=sampled.logprob,
                        text="",
                        sample=sample,
                        first_token_seconds=first_token_at - started_at,
                        seconds_per_token=(now - first_token_at) / max(1, len(sample.token_ids) - 1),
                        bytes_sent=session.bytes_sent,
                    )

    async def _load_front(self) -> _FrontLayers:
        """Return the front layers, loading them on first use. Raises if a background task has failed."""
        async with self._load_lock:
            for task in self._tasks:
                if task.done():
                    task.result()
            if not self._front:
                self._front = _FrontLayers(await asyncio.to_thread(self._make_runner))
                self._tasks.append(asyncio.create_task(self._front.batcher.run()))
        return self._front
