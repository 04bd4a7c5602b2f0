"""A reward function as a source of rewards: its processes, and what happens when a call fails.

`RewardPool` has the processes. A call of a plain function has a process to itself. The calls of an async
function share a few. If one such call ends its process, the others run again, which does not count as a try.

`FunctionSource` makes the calls. A function may compare the samples of a call, and nothing shows whether it
does. So a call on a single sample only finds out whether that sample makes the function fail. The rewards
come from one call on all the others.

A sample is blamed only if it fails twice while a control, a call that has succeeded before, still does. If
the control fails alike, something that the function needs is away.
"""

import asyncio
import socket
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil

from pipeline.config import WorkerConfig
from pipeline.protocol.codec import pack
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import Sample
from pipeline.runtime.child import Child, cores, python
from pipeline.runtime.tasks import all_of, first_of
from workers.rewards.child import Activity, timeout_message
from workers.rewards.function import Traits, columns
from workers.rewards.grades import Grade
from workers.rewards.images import Arguments, HeldFiles
from workers.usercode import POLL_SECONDS, Link, exit_message, without_secrets

_STUCK_MARGIN = 0.2  # seconds beyond the timeout, for the gaps between an idle loop's records
_MAX_GROWTH = 512 << 20  # bytes of memory since the first reply

_SHARED_PROCESSES = 2
_MAX_UNEXPLAINED = 2  # ends of a shared process with no call running, after which its calls are isolated

_ASYNC_JOBS = 512
_RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class CallError:
    """Why a call gave no grades."""

    message: str
    ended_process: bool = False
    is_outage: bool = False


@dataclass(frozen=True)
class Interrupted:
    """The process ended while it was not running this call."""

    cause_is_known: bool  # another call was running, and got the error
    message: str


Outcome = list[Grade] | CallError | Interrupted


class RewardProcess:
    """One child process and the calls that it holds."""

    def __init__(self, name: str, timeout: float, digest: str | None = None) -> None:
        """`digest` is that of the code which the worker started with."""
        self.takes_calls = True
        self._what = f"the reward {name!r}"
        self._timeout = timeout
        self._digest = digest
        ours, child_socket = socket.socketpair()
        self._link = Link(ours, blocking=False)
        with child_socket, tempfile.TemporaryFile() as record:
            record.truncate(Activity.SIZE)
            self._activity = Activity(record.fileno())
            fds = child_socket.fileno(), record.fileno()
            command = python("workers.rewards.child", name, timeout, *fds)
            self._child = Child(command, without_secrets(), pass_fds=fds)
        self._kill = weakref.finalize(self, _kill, self._child, ours)
        self._traits: Traits | None = None
        self._requests: asyncio.Queue[bytes] = asyncio.Queue()
        self._calls: dict[int, asyncio.Future[Outcome]] = {}
        self._held = HeldFiles()
        self._last_call = 0
        self._busy_since = 0.0
        self._is_busy = asyncio.Event()
        self._first_memory: int | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def num_calls(self) -> int:
        return len(self._calls)

    def wait_for_traits(self) -> Traits:
        """Block until the function is loaded. Raises `InvalidRequest` if it cannot be."""
        self._traits = Traits(**self._link.wait_until_loaded(self._what, lambda: self._child.status))
        return self._traits

    def call(self, arguments: Arguments) -> asyncio.Future[Outcome]:
        """Start a call, and return its future outcome."""
        self._task = self._task or asyncio.create_task(self._serve())
        if not self._calls:
            self._busy_since = time.monotonic()
            self._is_busy.set()
        call = self._last_call = self._last_call + 1
        self._requests.put_nowait(pack([call, self._held.leave_out(arguments)]))
        outcome = self._calls[call] = asyncio.get_running_loop().create_future()
        return outcome

    def cancel(self, outcome: asyncio.Future[Outcome]) -> None:
        """Give up a call: an async function is cancelled, and the process of a plain one is killed."""
        for call in [call for call, future in self._calls.items() if future is outcome]:
            self._end_call(call)
            if self._traits and self._traits.is_async:
                self._requests.put_nowait(pack([call, None]))
            elif not self._calls:
                self.close()

    def close(self) -> None:
        self.takes_calls = False
        if self._task:
            self._task.cancel()  # it closes the socket once the loop has let go of it
        self._child.kill()

    async def _load(self) -> Traits:
        while not (first := self._link.poll_loaded(self._what, self._child.status)):
            await asyncio.sleep(POLL_SECONDS)
        if first["digest"] != self._digest:
            raise InvalidRequest(f"the code of {self._what} has changed; undo that, or restart the workers")
        return Traits(**first)

    async def _serve(self) -> None:
        """Move requests and replies until the process ends or is stuck, and then end its calls."""
        try:
            self._traits = self._traits or await self._load()
            self._busy_since = time.monotonic()
            message = await first_of(self._send(), self._receive(), self._watch())
            self._child.kill()
            for call, reply in self._link:
                self._take_reply(call, reply)
            active_call, _ = self._activity.read()
            interrupted = Interrupted(cause_is_known=active_call in self._calls, message=message)
            for call in list(self._calls):
                self._end_call(
                    call, CallError(message, ended_process=True) if call == active_call else interrupted
                )
        except Exception as error:  # the function no longer loads, or it has written to the socket
            for call in list(self._calls):
                self._end_call(call, CallError(str(error), is_outage=isinstance(error, InvalidRequest)))
        finally:
            self.takes_calls = False
            self._kill()

    async def _send(self) -> None:
        while True:
            await self._link.send_async(await self._requests.get())

    async def _receive(self) -> None:
        async for call, reply in self._link:
            self._take_reply(call, reply)
            self._check_memory()
        await asyncio.Future()  # `_watch` says how the process ended

    async def _watch(self) -> str:
        """Return what happened, once the process has ended or has been stuck for the timeout."""
        while (status := self._child.status) is None:
            _, since = self._activity.read()
            if (
                self._calls
                and time.monotonic() - max(since, self._busy_since) > self._timeout + _STUCK_MARGIN
            ):
                return timeout_message(self._timeout)
            await asyncio.sleep(POLL_SECONDS)
            await self._is_busy.wait()
        return exit_message(status)

    def _take_reply(self, call: int, reply: Any) -> None:
        if call in self._calls:
            is_error = isinstance(reply, dict)
            self._end_call(call, CallError(**reply) if is_error else [Grade(**fields) for fields in reply])

    def _end_call(self, call: int, outcome: Outcome | None = None) -> None:
        future = self._calls.pop(call)
        if outcome is not None and not future.done():
            future.set_result(outcome)
        if not self._calls:
            self._is_busy.clear()

    def _check_memory(self) -> None:
        """Take no more calls if the process has grown too much. The pool closes it after its last one."""
        with suppress(psutil.NoSuchProcess):
            memory = psutil.Process(self._child.pid).memory_info().rss
            self._first_memory = self._first_memory or memory
            if memory - self._first_memory > _MAX_GROWTH:
                self.takes_calls = False


def _kill(child: Child, sock: socket.socket) -> None:
    child.kill()
    sock.close()


class RewardPool:
    """Runs calls of one function. `size` bounds its shared processes, and those with one call each."""

    def __init__(self, name: str, *, timeout: float, size: int | None) -> None:
        """Start the first process. Raises `InvalidRequest` if the function does not load."""
        self._name = name
        self._timeout = timeout
        first = RewardProcess(name, timeout)
        try:
            self.traits = first.wait_for_traits()
        except BaseException:
            first.close()
            raise
        self.max_isolated = size or min(cores(), 8) + 1
        self._max_shared = size or _SHARED_PROCESSES
        self._isolated_slots = asyncio.Semaphore(self.max_isolated)
        self._shared = [first] if self.traits.is_async else []
        self._isolated = [] if self.traits.is_async else [first]

    async def call(self, arguments: Callable[[], Arguments], *, isolate: bool) -> list[Grade] | CallError:
        """Call the function. With `isolate`, an async one has a process to itself too.

        `arguments` is called only when a process is ready, as its lists are far larger than the packed job.
        """
        unexplained = 0
        while self.traits.is_async and not isolate and unexplained < _MAX_UNEXPLAINED:
            outcome = await self._call(self._shared, self._max_shared, arguments)
            if not isinstance(outcome, Interrupted):
                return outcome
            unexplained += not outcome.cause_is_known
        async with self._isolated_slots:
            outcome = await self._call(self._isolated, self.max_isolated, arguments)
        return CallError(outcome.message, ended_process=True) if isinstance(outcome, Interrupted) else outcome

    def close(self) -> None:
        for process in self._shared + self._isolated:
            process.close()

    async def _call(
        self, processes: list[RewardProcess], size: int, arguments: Callable[[], Arguments]
    ) -> Outcome:
        """Run a call in an idle process, or else in a new one, or else in the one with the fewest calls."""
        usable = [process for process in processes if process.takes_calls]
        process = min(usable, key=lambda process: process.num_calls, default=None)
        if process is None or (process.num_calls and len(usable) < size):
            process = RewardProcess(self._name, self._timeout, self.traits.digest)
            processes.append(process)
        outcome = process.call(arguments())
        try:
            return await outcome
        except asyncio.CancelledError:
            process.cancel(outcome)
            raise
        finally:
            if not process.takes_calls and not process.num_calls and process in processes:
                processes.remove(process)
                process.close()


_Result = list[Grade] | CallError


class FunctionSource:
    """Grades groups with a function that runs in child processes."""

    def __init__(self, name: str, config: WorkerConfig) -> None:
        self._pool = RewardPool(name, timeout=config.reward_timeout, size=config.reward_processes)
        self._control: tuple[Group, list[Sample]] | None = None
        self.digest = self._pool.traits.digest
        self.pointwise = self._pool.traits.pointwise
        # A plain function's process that finishes finds its next job already here.
        self.max_jobs = _ASYNC_JOBS if self._pool.traits.is_async else 2 * self._pool.max_isolated

    async def grade(self, job: Group, samples: list[Sample]) -> list[Grade]:
        if self._pool.traits.per_sample:
            return await self._grade_each(job, samples, isolate=False)
        [result] = await self._try_twice(job, [samples], isolate=False)
        if not isinstance(result, CallError) or result.is_outage or len(samples) == 1:
            return _grades(result, len(samples))
        alone = await self._grade_each(job, samples, isolate=result.ended_process)
        if self.pointwise:
            return alone
        if outage := next((grade for grade in alone if grade.is_outage), None):
            return [outage] * len(samples)
        good = [index for index, grade in enumerate(alone) if not grade.error]
        if len(good) > 1:
            [result] = await self._try_twice(job, [[samples[index] for index in good]], isolate=False)
        else:
            result = CallError(f"no other sample of its group could be graded with it: {result.message}")
        if isinstance(result, CallError) and result.is_outage:
            return _grades(result, len(samples))
        together = dict(zip(good, _grades(result, len(good)), strict=True))
        return [together.get(index, grade) for index, grade in enumerate(alone)]

    async def run(self) -> None:
        try:
            await asyncio.Future()
        finally:
            self._pool.close()

    async def _grade_each(self, job: Group, samples: list[Sample], *, isolate: bool) -> list[Grade]:
        results = await self._try_twice(job, [[sample] for sample in samples], isolate=isolate)
        return [_grades(result, 1)[0] for result in results]

    async def _try_twice(self, job: Group, calls: list[list[Sample]], *, isolate: bool) -> list[_Result]:
        """Make the calls, and those that fail once more. With `isolate`, each has a process to itself."""
        results = await self._try_once(job, calls, isolate=isolate)
        errors = {index: one for index, one in enumerate(results) if isinstance(one, CallError)}
        if errors and not any(error.is_outage for error in errors.values()):
            await asyncio.sleep(_RETRY_SECONDS)
            isolate |= any(error.ended_process for error in errors.values())
            again = await self._try_once(job, [calls[index] for index in errors], isolate=isolate)
            for index, result in zip(errors, again, strict=True):
                results[index] = result
        return results

    async def _try_once(self, job: Group, calls: list[list[Sample]], *, isolate: bool) -> list[_Result]:
        """Make the calls. Those that fail count as an outage if the control fails in the same way."""
        results = await all_of(*(self._call(job, samples, isolate=isolate) for samples in calls))
        if self._control and any(isinstance(one, CallError) and not one.is_outage for one in results):
            control = await self._call(*self._control)
            if isinstance(control, CallError):
                return [_as_outage(one, control) for one in results]
        return results

    async def _call(self, job: Group, samples: list[Sample], *, isolate: bool = False) -> _Result:
        def arguments() -> Arguments:
            return Arguments.of(job, samples, columns(job, samples), self._pool.traits.image_columns)

        result = await self._pool.call(arguments, isolate=isolate)
        if not isinstance(result, CallError):
            self._control = job, samples
        return result


def _as_outage(result: _Result, control: CallError) -> _Result:
    """Mark an error that the control had too. With another, the function may just not repeat a call."""
    if not isinstance(result, CallError):
        return result
    is_alike = result.message.partition(":")[0] == control.message.partition(":")[0]
    return replace(result, is_outage=True) if is_alike or control.is_outage else result


def _grades(result: _Result, count: int) -> list[Grade]:
    if isinstance(result, CallError):
        return [Grade(error=result.message, is_outage=result.is_outage)] * count
    return result
