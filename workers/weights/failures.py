"""Records why a worker could not load a policy version, and decides when it gives up and tries again."""

import logging
import time

from pipeline.protocol.errors import BadWeights
from pipeline.runtime.tasks import Backoff

log = logging.getLogger(__name__)

STORE_TIMEOUT = 300.0  # seconds that a store which is away or silent is waited for, before jobs fail
_MISSING_FILE_TIMEOUT = 3.0  # a store may show new files late


class MissingFile(BadWeights):
    """The store has a version's manifest, but not another file that the version needs."""


class LoadFailures:
    """The failures since a worker last loaded a version."""

    def __init__(self) -> None:
        self.problem = ""  # the last failure, for `status`
        self.refused = 0  # the version that it has given up waiting for
        self._backoff = Backoff(5.0, 300.0)  # between the tries of a damaged version
        self._retry_at = 0.0
        self._away_since: float | None = None
        self._missing_since: float | None = None

    @property
    def is_damaged(self) -> bool:
        """True if the last failure was a version's fault, and not the store's."""
        return bool(self.refused) and self._away_since is None

    def may_try(self, version: int) -> bool:
        """Return False while a damaged version waits for its next try."""
        return version != self.refused or time.monotonic() >= self._retry_at

    def store_failed(self, version: int, error: OSError, *, others_can_read: bool) -> None:
        """Record that the store is away or silent. Past the deadline, the version counts as refused."""
        self.problem = f"cannot read version {version} from the weight store: {error}"[:500]
        self._missing_since = None
        self._retry_at = 0.0
        if self._away_since is None:
            self._away_since = time.monotonic()
            log.warning("%s", self.problem)
        overdue = time.monotonic() > self._away_since + STORE_TIMEOUT
        # A refusal makes the publisher write full versions, which cannot help a worker that is cut off.
        self.refused = version if overdue and not others_can_read else 0

    def version_failed(self, version: int, error: BadWeights) -> None:
        """Refuse a version, unless it only lacks a file that may still appear."""
        self._away_since = None
        if isinstance(error, MissingFile):
            self._missing_since = self._missing_since or time.monotonic()
            if time.monotonic() < self._missing_since + _MISSING_FILE_TIMEOUT:
                return
        if version != self.refused:
            self._backoff.reset()
        self._retry_at = time.monotonic() + self._backoff.next_delay()
        self.refused = version
        self.problem = f"refused version {version}: {error}"[:500]
        log.error("%s", self.problem)
