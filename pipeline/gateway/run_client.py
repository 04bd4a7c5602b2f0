"""The gateway's client of a run. Every dialect submits its jobs through it, and a trainer can pause it."""

import asyncio
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pipeline.client.pipeline import Pipeline
from pipeline.protocol import limits
from pipeline.protocol.errors import (
    BadWeights,
    NoWorkers,
    PipelineError,
    QueueFull,
    TooLarge,
    VersionUnavailable,
)
from pipeline.protocol.image_sources import has_image_parts, take_images
from pipeline.protocol.images import chat_image_hashes
from pipeline.protocol.messages import EncodeOnly, GenerateJob, Group
from pipeline.protocol.progress import Progress, read_records
from pipeline.protocol.samples import (
    CHAT_OPTION_NAMES,
    DEFAULT_CHAT_OPTIONS,
    ChatOptions,
    Prompt,
    Sampling,
    is_chat,
)
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.tasks import all_of, cancel
from pipeline.streams.channel import Channel
from pipeline.streams.status import Fleet
from pipeline.streams.transport.connection import Connection

PAUSE_TIMEOUT = 600.0  # seconds that a request is held, in case the trainer has died

_SNAPSHOT_MAX_AGE = 0.5  # seconds
_POLL_SECONDS = 0.1
WORKER_TIMEOUT = 120.0  # seconds that a request waits for a worker that may be restarting
FIRST_WORKER_TIMEOUT = 5.0  # the same for a stage that shows no sign of ever having had one
_VERSION_TIMEOUT = 600.0


class PauseGate:
    """Lets requests pass unless it is paused, and knows whether any that passed are still running."""

    def __init__(self) -> None:
        self._open = asyncio.Event()
        self._idle = asyncio.Event()
        self._running = 0
        self._open.set()
        self._idle.set()

    def pause(self) -> None:
        self._open.clear()

    def resume(self) -> None:
        self._open.set()

    async def drained(self) -> None:
        """Wait until no request is running."""
        await self._idle.wait()

    async def opened(self) -> None:
        """Wait while it is paused."""
        try:
            async with asyncio.timeout(PAUSE_TIMEOUT):
                while not self._open.is_set():
                    await self._open.wait()
        except TimeoutError:
            raise VersionUnavailable(
                f"the gateway has been paused for a weight update for {PAUSE_TIMEOUT:g} s; POST /resume"
            ) from None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Count a request as running."""
        self._running += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()


class RunClient:
    """Finds a run's live workers, and generates on them. A full queue raises, in place of waiting."""

    def __init__(
        self, url: str, run: str, *, max_jobs: int, chat_options: ChatOptions = DEFAULT_CHAT_OPTIONS
    ) -> None:
        self.connection = Connection(url, run, outage_timeout=10)
        self.pipe = Pipeline(
            url,
            run,
            max_jobs=max_jobs,
            max_bytes=8 << 30,
            wait_when_full=False,
            worker_timeout=WORKER_TIMEOUT,
            reply_ttl=30,
        )
        self.gate = PauseGate()
        self._max_jobs = max_jobs
        self._waiting = 0  # requests that wait for a worker or at the gate
        self._polling: defaultdict[tuple[str, ...], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._min_version = 0
        self._served_stages: set[str] = set()  # those that have been seen with a worker or a finished job
        self._chat_options = chat_options  # the operator's
        self._channel = Channel(self.connection)
        self._updates: dict[str, asyncio.Queue[Progress | None]] = {}  # by job id; None ends a stream
        self._fleet = Fleet(self.connection)

    async def receive_updates(self) -> None:
        """Pass the progress records that workers send to their `stream` calls, until cancelled."""
        while True:
            with suppress(PipelineError):
                await self._channel.run(self._on_update)
            await asyncio.sleep(1)

    def _on_update(self, message: bytes) -> None:
        with suppress(PipelineError):
            for record in read_records(message):
                if updates := self._updates.get(record.id):
                    updates.put_nowait(record)

    async def workers(self, *stages: str, wait: bool = True) -> list[WorkerInfo]:
        """Return the workers that take jobs of these stages, or raise `NoWorkers` if none comes in time."""
        for max_age in (_SNAPSHOT_MAX_AGE, 0):  # a cached snapshot may miss a worker that has just started
            if ready := await self._ready_workers(stages, max_age):
                return ready
        if wait:
            timeout = FIRST_WORKER_TIMEOUT if self._served_stages.isdisjoint(stages) else WORKER_TIMEOUT
            with self._count_waiting(), suppress(TimeoutError):
                return await asyncio.wait_for(self._poll_workers(stages), timeout)
        raise NoWorkers(f"no {' or '.join(stages)} worker serves this run")

    async def require_version(self, version: int) -> None:
        """Let later jobs sample from no older weights than `version`, and wait until a worker holds it."""
        self._min_version = max(self._min_version, version)
        await self._fleet.snapshot(0)
        deadline = time.monotonic() + _VERSION_TIMEOUT
        while time.monotonic() < deadline:
            live = (await self._fleet.snapshot(_SNAPSHOT_MAX_AGE)).workers("generate")
            if any((info.version or 0) >= version for info in live):
                return
            if live and all(info.refused == version for info in live):
                raise BadWeights(f"every generate worker {live[0].problem}")
            await asyncio.sleep(_POLL_SECONDS)
        raise VersionUnavailable(f"no worker loaded version {version} in {_VERSION_TIMEOUT:g} s")

    async def _poll_workers(self, stages: tuple[str, ...]) -> list[WorkerInfo]:
        async with self._polling[stages]:  # one request polls, and the others then find its snapshot
            while not (ready := await self._ready_workers(stages)):
                await asyncio.sleep(_POLL_SECONDS)
        return ready

    @contextmanager
    def _count_waiting(self) -> Iterator[None]:
        """Hold the requests that are not jobs yet to the same limit as the jobs."""
        if self._waiting >= self._max_jobs:
            raise QueueFull(f"{self._waiting} requests are already waiting")
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    async def _ready_workers(
        self, stages: Sequence[str], max_age: float = _SNAPSHOT_MAX_AGE
    ) -> list[WorkerInfo]:
        snapshot = await self._fleet.snapshot(max_age)
        for stage in stages:
            if snapshot.stages[stage].consumers or snapshot.counts.get(f"finished:stage:{stage}"):
                self._served_stages.add(stage)
        live = snapshot.workers(*stages)
        return [info for info in live if info.model_fields_set and not (info.refusing or info.starting)]

    def _with_chat_defaults(self, job: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords of a chat's job, with the operator's template and kwargs."""
        options = ChatOptions(**{name: job[name] for name in CHAT_OPTION_NAMES if name in job})
        return job | vars(options.over(self._chat_options))

    async def generate(self, prompts: list[Prompt], samplings: list[Sampling], **job: Any) -> list[Group]:
        """Generate a group for each prompt. Takes the keywords of `Pipeline.generate`."""
        if len(prompts) > self._max_jobs:
            raise TooLarge(f"{len(prompts)} prompts; the queue holds {self._max_jobs}")
        if any(map(is_chat, prompts)):
            job = self._with_chat_defaults(job)
            job["allow_final_assistant"] = True  # as in OpenAI's API
        # Clients often set `max_tokens` very high. No sample outgrows the context.
        max_model_len = max(info.context or limits.TOKENS for info in await self.workers("generate"))
        capped = [
            sampling.model_copy(update={"max_tokens": min(sampling.max_tokens, max_model_len)})
            for sampling in samplings
        ]
        pairs = zip(prompts, capped, strict=True)
        with self._count_waiting():
            await self.gate.opened()
        # A run that was deleted and begun again counts its versions from 0.
        job["min_version"] = min(self._min_version, self._fleet.latest.version if self._fleet.latest else 0)
        with self.gate.running():
            jobs = (self._run(prompt, sampling, **job) for prompt, sampling in pairs)
            return await all_of(*jobs)

    async def encode(self, prompt: Prompt, mode: EncodeOnly, options: ChatOptions) -> Group:
        """Return a group that has only the prompt's ids, as a generate worker encodes it."""
        options = options.over(self._chat_options) if is_chat(prompt) else options
        return await self._run(prompt, Sampling(max_tokens=1), encode_only=mode, **vars(options))

    async def _run(self, prompt: Any, sampling: Sampling, **job: Any) -> Group:
        """Run a request's job. Its images are read here, since `Pipeline` would open a path that it names."""
        if is_chat(prompt) and has_image_parts(prompt):
            prompt, files = await asyncio.to_thread(take_images, prompt, folder=None)
            job["images"] = [files[hash] for hash in chat_image_hashes(prompt)]
        return await self.pipe.generate(prompt, sampling, **job)

    async def stream(self, prompt: Prompt, sampling: Sampling, **options: Any) -> AsyncGenerator[Group, None]:
        """Yield one group as it grows in place, and last the finished group.

        Closing the generator cancels the job. After a record that Redis lost, the rest comes at the end.
        """
        id = uuid.uuid4().hex
        updates: asyncio.Queue[Progress | None] = asyncio.Queue()
        self._updates[id] = updates
        generating = self.generate([prompt], [sampling], id=id, watcher=self._channel.name, **options)
        job = asyncio.create_task(generating)
        job.add_done_callback(lambda _: updates.put_nowait(None))
        try:
            partial = None
            while record := await updates.get():
                if not partial and record.prompt_ids:
                    partial = GenerateJob(id=id, prompt_ids=record.prompt_ids, sampling=sampling)
                if not partial or not record.follows(partial):
                    break  # a later record may fit by its position, and yet continue other tokens
                record.apply(partial)
                yield partial
            yield (await job)[0]
        finally:
            del self._updates[id]
            await cancel(job)
