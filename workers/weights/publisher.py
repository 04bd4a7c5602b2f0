"""Publishes a trainer's weights: it copies them, and a background thread writes and announces them.

A publisher reports its state to the run, and that report is also a lease. A run has one publisher, and
another takes its place only once it has gone silent.
"""

import asyncio
import logging
import math
import os
import re
import socket
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from pipeline.protocol.errors import BadWeights, InvalidRequest, PipelineError, RedisUnavailable
from pipeline.protocol.status import PublisherInfo, WorkerInfo
from pipeline.runtime.child import unique_name
from pipeline.runtime.tasks import Backoff, LoopThread, cancel
from pipeline.streams.status import read_snapshot
from pipeline.streams.transport.connection import DEFAULT_URL, Connection
from pipeline.streams.versions import Announcement, PublisherSnapshot, VersionRegistry
from workers.model.checkpoint.architecture import one_line
from workers.model.devices import DTYPES
from workers.weights import delta, distributed
from workers.weights.layout import Layout
from workers.weights.snapshot import Snapshot, snapshot
from workers.weights.spool import Spooled, chunks
from workers.weights.store import Version, WeightStore, read
from workers.weights.towers import DroppedTowers, TowerChooser

# A write is shown in `status` once it takes this much longer than it would at the least speed.
_SLOW_WRITE_SECONDS = 5.0
_LEAST_BYTES_PER_SECOND = 50e6
_CLAIM_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)

# What a wrong path causes. In a store that has not been written to yet, these are not waited out.
_WRONG_PATH_ERRORS = (FileExistsError, NotADirectoryError, PermissionError)


class _Unwritten(NamedTuple):
    """A version that is still to be written."""

    policy: Snapshot
    layout: Layout | None  # which its names fit, if a worker was up
    dropped: DroppedTowers | None


class PublisherReport:
    """One publisher's report. It starts with the first version, so a rank that never publishes has none."""

    def __init__(self, versions: VersionRegistry) -> None:
        self.promised = 0  # the version that paced workers wait for; 0 if none is being written
        self.store_error: str | None = None  # why the write is being tried again
        self.writing_since: float | None = None  # in `time.monotonic()`
        self.writing_bytes = 0
        self.failure: PublisherInfo | None = None
        self._versions = versions
        self._name = unique_name()
        self._first_version = 0
        self._holds_run = False
        self._lock = asyncio.Lock()  # or a promise could overtake its withdrawal

    async def claim(self) -> None:
        """Become or remain the run's publisher. If there is another, wait to see whether it is alive."""
        first_seen = None
        while other := await self._send(claim=True):
            first_seen = first_seen or other
            if other != first_seen:
                raise InvalidRequest(
                    f"another publisher ({other.name}) is at work on this run; close it or use another run. "
                    "The ranks of one trainer publish from one process, or with `publish_collective`"
                )
            await asyncio.sleep(_CLAIM_POLL_SECONDS)

    async def send(self) -> None:
        """Send the report and renew the promise. Both lapse unless this is repeated."""
        await self._send(claim=False)

    async def fail(self, version: int, problem: str) -> None:
        """Tell the trainers that a version will not come, and then let the workers go on without it."""
        self.promised = 0
        self.failure = PublisherInfo(failed=version, problem=problem)
        with suppress(RedisUnavailable):
            await self.send()
            if self._holds_run:
                await self._versions.promise(0)

    async def withdraw(self) -> None:
        """Remove the report, and the promise of a version that is still unwritten."""
        with suppress(RedisUnavailable):
            if self._holds_run:
                if self.promised:
                    await self._versions.promise(0)
                await self._versions.leave(self._name)

    async def _send(self, *, claim: bool) -> PublisherSnapshot | None:
        """Report, or return the publisher that holds the run. Only a `claim` can begin to hold it."""
        async with self._lock:
            if not (claim or self._holds_run):
                return None
            self._first_version = self._first_version or self.promised
            info = self.failure or PublisherInfo(problem=self._problem())
            other = await self._versions.report(self._name, info, first_version=self._first_version)
            self._holds_run = not other
            if other:
                self._first_version = 0
            elif self.promised:
                await self._versions.promise(self.promised)
            return other

    def _problem(self) -> str | None:
        seconds = 0 if self.writing_since is None else time.monotonic() - self.writing_since
        if (
            not self.store_error
            and seconds < _SLOW_WRITE_SECONDS + self.writing_bytes / _LEAST_BYTES_PER_SECOND
        ):
            return None
        problem = f"has waited {seconds:.0f} s for the weight store"
        return f"{problem}: {self.store_error}" if self.store_error else problem


class Publisher:
    """Publishes a trainer's weights as the run's policy versions.

    Use it as `with Publisher(store, url, run) as publisher`, from one process of the trainer,
    or from all its ranks with `publish_collective`. A run takes one publisher at a time.

    Args:
        store: a folder that all workers can read, or an fsspec URL.
        dtype: the dtype to publish in. By default the workers' if that is half precision, else each weight's.
        full_every: at least one in this many changes of the weights is written in full, and not as a delta.
        store_timeout: seconds for which a write that failed is tried again, before the version is given up.
    """

    def __init__(
        self,
        store: str | Path,
        url: str = DEFAULT_URL,
        run: str = "default",
        *,
        dtype: torch.dtype | None = None,
        full_every: int = 20,
        store_timeout: float = 300.0,
    ) -> None:
        self._connection = Connection(url, run, outage_timeout=120)
        self._versions = VersionRegistry(self._connection)
        self._dtype = dtype
        self._full_every = full_every
        self._store_timeout = store_timeout
        self._report = PublisherReport(self._versions)
        try:
            self._store = WeightStore(f"{str(store).rstrip('/')}/{run}")
            self._last_number = self._store.last_number()
        except Exception as error:
            raise InvalidRequest(f"cannot use the weight store: {one_line(error)}") from error
        self._last_written = Version()
        self._pending: tuple[int, _Unwritten] | None = None  # the version to write next
        self._towers = TowerChooser()
        self._last_lora: Snapshot | None = None  # kept so that its base is not copied again
        self._writer: asyncio.Task[None] | None = None
        self._thread = LoopThread()
        try:
            self._thread.block_on(self._start())
        except BaseException:
            self._thread.close()
            raise
        # Unlike those of `atexit`, this hook runs while thread pools still take work.
        threading._register_atexit(_close_at_exit, weakref.ref(self), os.getpid())  # type: ignore[attr-defined]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(wait=kind is None)

    def publish(self, weights: nn.Module | Mapping[str, Tensor], *, model: nn.Module | None = None) -> int:
        """Copy the weights and return their version. They are written and announced in the background.

        If writing falls behind, a version whose write has not begun is skipped for the next one.
        If the previous write failed, this raises its error. So does a trainer's wait for its next batch.

        Args:
            weights: a model, or its full state dict.
            model: the PEFT model that the state dict is from, which may be sharded. It says how the
                adapters apply: a state dict has neither their scale nor which of them are active.
        """
        return self._publish(weights, model)

    def publish_collective(
        self, weights: nn.Module | Mapping[str, Tensor], *, model: nn.Module | None = None, wait: bool = False
    ) -> int:
        """Publish from rank 0, and return the version or raise the error on every rank. All must call it.

        A sharded model is gathered one tensor at a time, into a temporary file of rank 0. Only FSDP1 is
        gathered whole. With `wait`, it returns once the version is announced.
        """
        if isinstance(weights, nn.Module) and distributed.is_fsdp1(weights):
            model = weights
            weights = distributed.full_state_dict(model)
        with distributed.together():
            sharded = distributed.has_dtensors(weights)
            version = self._publish(weights, model, sharded) if sharded or distributed.rank() == 0 else 0
            if wait:
                self.wait()
            return distributed.agree(version)[0]

    def layout(self) -> Layout | None:
        """Return the weights that the run's workers have, if any worker is up."""
        layout_json = self._thread.block_on(self._versions.layout())
        return Layout.model_validate_json(layout_json) if layout_json else None

    def wait(self) -> None:
        """Block until the last version is written and announced. Raises if that failed."""
        self._thread.block_on(self._join_writer())

    def close(self, wait: bool = True) -> None:
        """Stop the background thread, with `wait` only once the last version is announced."""
        if self._thread.closed:
            return
        try:
            if wait:
                self.wait()
        finally:
            self._thread.block_on(self._stop())
            self._thread.close()

    def _publish(
        self, weights: nn.Module | Mapping[str, Tensor], model: nn.Module | None, sharded: bool = False
    ) -> int:
        """Take a snapshot and queue it. With `sharded`, the other ranks help with it and return 0."""
        only_helps = sharded and distributed.rank() != 0
        layout = None if only_helps else self.layout()
        workers_dtype = layout.dtype if layout else None
        if sharded:
            workers_dtype = distributed.agree(workers_dtype)[0]
        dtype = self._dtype or DTYPES.get(workers_dtype or "")
        policy = snapshot(weights, dtype, model=model, sharded=sharded, last=self._last_lora)
        if sharded:
            distributed.agree(None)  # nothing is published unless every rank has come this far
        self._last_lora = policy if policy.fingerprint else None
        if only_helps:
            return 0
        if layout:
            policy = policy._replace(tensors=layout.fit(policy.tensors) | layout.fit_towers(policy.tensors))
        dropped = DroppedTowers.of(weights if isinstance(weights, nn.Module) else model)
        return self._thread.block_on(self._enqueue(_Unwritten(policy, layout, dropped)))

    async def _start(self) -> None:
        await self._connection.__aenter__()
        self._heartbeat_task = asyncio.create_task(self._heartbeat())

    async def _stop(self) -> None:
        await cancel(*(task for task in (self._heartbeat_task, self._writer) if task))
        self._connection.outage_timeout = 0  # closing must not wait for a Redis that is down
        await self._report.withdraw()
        await self._connection.close()

    async def _join_writer(self) -> None:
        """Wait for the writer task, and raise its error once."""
        if writer := self._writer:
            await asyncio.wait([writer])
            self._writer = None
            if self._report.failure:
                self._report.failure = None
                with suppress(RedisUnavailable):
                    await self._report.send()
            writer.result()

    async def _enqueue(self, unwritten: _Unwritten) -> int:
        """Give the weights the next version number, promise it to the run, and see that it gets written."""
        if self._writer and self._writer.done():
            await self._join_writer()
        await self._report.claim()
        self._last_number = max(self._last_number, await self._versions.current()) + 1
        if self._report.failure:  # the writer failed during that await
            await self._join_writer()
        self._pending = self._last_number, unwritten
        self._report.promised = self._last_number
        if not self._writer or self._writer.done():
            self._writer = asyncio.create_task(self._write_pending())
        await self._report.send()
        return self._last_number

    async def _write_pending(self) -> None:
        """Write versions until none is pending. A failure withdraws the promise, which workers wait on."""
        while self._pending:
            number, unwritten = self._pending
            self._pending = None
            try:
                await self._write_and_announce(number, unwritten)
            except Exception as error:
                problem = f"version {number} was not published: {one_line(error)}"
                log.error("%s", problem)
                await self._report.fail(number, problem)
                if isinstance(error, PipelineError):
                    raise
                raise PipelineError(f"version {number} was not written: {one_line(error)}") from error
        self._report.promised = 0

    async def _write_and_announce(self, number: int, unwritten: _Unwritten) -> None:
        """Write one version, announce it, and delete the versions that no worker can still need."""
        previous = await self._versions.announce(self._last_written.announcement)
        # A worker that refused a version can only recover from a full one.
        workers = await self._generate_workers()
        parent = None if any(worker.refused for worker in workers) else previous
        tensors, towers = await asyncio.to_thread(
            self._towers.choose, unwritten.policy.tensors, unwritten.dropped, unwritten.layout, workers
        )
        policy = unwritten.policy._replace(tensors=tensors)
        self._report.writing_bytes = sum(tensor.nbytes for tensor in tensors.values())
        self._store.adopt(previous, await self._versions.experiment() or _location(self._connection.url))
        version = await self._with_retries(partial(self._write, number, policy, parent, towers))
        if policy.adapter:
            version = await self._with_retries(
                partial(self._store.write_adapter, number, policy.adapter, version)
            )

        await self._report.claim()  # another may have taken over while this process was frozen
        self._last_written = version
        written = version.announcement
        if not written or await self._versions.announce(written) != written:
            raise PipelineError(f"version {number} was overtaken: another publisher is at work on this run")

        # The previous version stays, because a worker may be reading it and not have reported that yet.
        kept = previous or written
        readers = [worker for worker in await self._generate_workers() if worker.reading]
        first_base = min([kept.base, *(worker.reading or 0 for worker in readers)])
        first_adapter = min([kept.version, *((worker.version or 0) + 1 for worker in readers)])
        try:
            await asyncio.to_thread(self._store.delete_before, first_base, first_adapter)
        except OSError as error:  # the version is published, and the next one deletes them
            log.warning("old versions were not deleted: %s", one_line(error))

    async def _with_retries(self, write: Callable[[], Version]) -> Version:
        """Write a folder. A store that is away or silent is tried again for `store_timeout` seconds."""
        self._report.writing_since = time.monotonic()
        deadline = None
        backoff = Backoff(0.25, 4.0)
        try:
            while True:
                try:
                    return await asyncio.to_thread(write)
                except OSError as error:
                    deadline = deadline or time.monotonic() + self._store_timeout
                    wrong_path = isinstance(error, _WRONG_PATH_ERRORS) and not self._last_written.announcement
                    if wrong_path or time.monotonic() >= deadline:
                        raise
                    if not self._report.store_error:
                        log.warning("waiting for the weight store: %s", one_line(error))
                    self._report.store_error = one_line(error)
                await asyncio.sleep(backoff.next_delay())
        finally:
            self._report.writing_since = self._report.store_error = None

    async def _generate_workers(self) -> list[WorkerInfo]:
        return [worker.info for worker in (await read_snapshot(self._connection)).stages["generate"].live]

    def _write(
        self, number: int, policy: Snapshot, previous: Announcement | None, towers: str | None
    ) -> Version:
        """Check a version and write its weights, unless they are an adapter's base that is stored already."""
        tensors, adapter, _ = policy
        for name, lora in adapter.items():
            _check_finite(f"the adapter of {name}", lora.a, lora.b, torch.tensor(lora.scale))
        parent = self._load_parent(previous, tensors) if previous else None
        if adapter and parent and _are_equal(parent.tensors, tensors):
            return replace(parent, tensors=tensors, towers=towers)

        if parent and parent.depth + 1 >= self._full_every:
            parent = None
        version = self._store.write(number, tensors, parent, towers)
        for name, tensor in tensors.items():
            if version.checksums[name] != self._last_written.checksums.get(name):
                _check_finite(name, tensor)
        return version

    def _load_parent(self, announcement: Announcement, tensors: dict[str, Tensor]) -> Version | None:
        """Return the version that `tensors` can build on, or None if they must be written in full."""
        if not self._store.holds(announcement):
            return None
        if announcement == self._last_written.announcement:
            return self._last_written
        # An earlier publisher wrote it, and reading it takes memory for the whole model.
        if any(isinstance(tensor, Spooled) for tensor in tensors.values()):
            return None
        try:
            return read(announcement, held=Version())
        except Exception:  # a full version needs no parent
            return None

    async def _heartbeat(self) -> None:
        """Renew the report, and announce again in case Redis lost its data."""
        while True:
            await asyncio.sleep(1)
            with suppress(PipelineError):
                await self._versions.announce(self._last_written.announcement)
                await self._report.send()


def _close_at_exit(reference: weakref.ref[Publisher], pid: int) -> None:
    """Finish the last version of a publisher that was left open. A forked child has no thread to do that."""
    if (publisher := reference()) and os.getpid() == pid:
        with suppress(PipelineError):  # the writer has logged it
            publisher.close()


def _location(url: str) -> bytes:
    """Name a Redis by this machine and its URL without passwords. A loss of its data changes neither."""
    address = re.sub(r"(?<=//).*@|password=[^&]*", "", url)
    return f"{socket.gethostname()} {uuid.getnode()} {address}".encode()


def _are_equal(old: dict[str, Tensor], new: dict[str, Tensor]) -> bool:
    return old.keys() == new.keys() and all(delta.diff(old[name], new[name]) is None for name in new)


def _check_finite(name: str, *tensors: Tensor) -> None:
    """Raise `BadWeights` for NaN or infinity. Only the minimum and maximum are tested, to save memory."""
    parts = (part for tensor in tensors if tensor.is_floating_point() for part in chunks(tensor))
    if not all(math.isfinite(extreme) for part in parts for extreme in part.aminmax()):
        raise BadWeights(f"{name} holds NaN or infinity")
