"""The restart policy for child processes: exponential backoff, which a long run resets."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from pipeline.protocol.errors import WorkerError
from pipeline.runtime.child import Child
from pipeline.runtime.tasks import Backoff

log = logging.getLogger(__name__)

_HEALTHY_SECONDS = 60.0  # a process that ran so long starts a new count of crashes


class RestartingChild:
    """A child process that is started again whenever it exits.

    `name` is for messages. `max_crashes` is how many crashes in a row are tolerated; None is any number.
    """

    def __init__(self, name: str, start: Callable[[], Child], *, max_crashes: int | None = None) -> None:
        self._name = name
        self._start = start
        self._max_crashes = max_crashes
        self.child: Child | None = None  # the latest one

    async def keep_alive(self, is_fatal: Callable[[int], bool] = lambda status: False) -> NoReturn:
        """Start and restart the child, until it crashes too often or its exit status `is_fatal`.

        Cancelling this leaves the child running, so that the caller can choose how to stop it.
        """
        backoff = Backoff(0.5, 30.0)
        while True:
            started_at = time.monotonic()
            self.child = self._start()
            status = await self.child.wait()
            self.child.kill()  # what it left in its process group
            if time.monotonic() - started_at >= _HEALTHY_SECONDS:
                backoff.reset()
            delay = backoff.next_delay()
            too_many = self._max_crashes is not None and backoff.failures > self._max_crashes
            if is_fatal(status) or too_many:
                raise WorkerError(f"the {self._name} cannot stay up (exit status {status})")
            log.warning("the %s ended with status %d; starting another in %g s", self._name, status, delay)
            await asyncio.sleep(delay)
