"""Decides which outcomes make a trainer's batch, and how many policy versions a group may lag."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pipeline.protocol.codec import encode
from pipeline.protocol.errors import Dropped, InvalidRequest, VersionUnavailable
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.stages import Stage, has_kind
from pipeline.streams.queue_consumer import Delivery
from pipeline.streams.status import RunSnapshot
from pipeline.streams.versions import PolicySnapshot

if TYPE_CHECKING:
    from pipeline.client.trainer.state import TrainerState


Outcome = Group | Failure

# With this many failures or drops, or a batch's worth if that is more, a batch is returned short of groups.
# Otherwise a trainer would never hear of a run in which every job fails.
_MAX_FAILURES = 16
_MAX_DROPS = 1024


@dataclass(frozen=True)
class BatchOptions:
    """The arguments of `Pipeline.results`."""

    groups: int
    max_staleness: int | None
    on_stale: str
    timeout: float | None
    until_empty: bool

    def __post_init__(self) -> None:
        if self.groups < 1 or (self.max_staleness or 0) < 0:
            raise InvalidRequest("groups must be at least 1, and max_staleness at least 0")
        if self.on_stale not in ("regenerate", "drop"):
            raise InvalidRequest('on_stale: use "regenerate" or "drop"')


class BatchBuffer:
    """The outcomes that were taken from Redis and not yet given to the trainer, in order of arrival."""

    def __init__(self) -> None:
        self._outcomes: dict[str, Outcome] = {}

    def __len__(self) -> int:
        return len(self._outcomes)

    def add(self, id: str, outcome: Outcome) -> None:
        self._outcomes[id] = outcome

    def get(self, id: str) -> Outcome | None:
        return self._outcomes.get(id)

    def ids(self) -> list[str]:
        return list(self._outcomes)

    def discard(self, id: str) -> None:
        self._outcomes.pop(id, None)

    def missing(self, batch_size: int) -> int:
        """Return how many more groups a batch needs. It needs none if too many jobs gave no group."""
        not_groups = [outcome for outcome in self._outcomes.values() if isinstance(outcome, Failure)]
        failures = sum(not isinstance(outcome.error, Dropped) for outcome in not_groups)
        if failures >= max(batch_size, _MAX_FAILURES) or len(not_groups) >= max(batch_size, _MAX_DROPS):
            return 0
        groups = len(self._outcomes) - len(not_groups)
        return batch_size - groups

    def pop_batch(self, batch_size: int) -> dict[str, Outcome]:
        """Remove and return the first `batch_size` groups and every failure, by id."""
        batch = {}
        groups = 0
        for id, outcome in list(self._outcomes.items()):
            groups += isinstance(outcome, Group)
            if groups <= batch_size or isinstance(outcome, Failure):
                batch[id] = self._outcomes.pop(id)
        return batch


class Lineage:
    """Knows which of the run's versions are abandoned: those that the trainer's weights do not descend from.

    A trainer publishes before it asks for its first batch, so the version at that batch is its own. If it
    resumed, all between its checkpoint's and that one are abandoned. If not, those of earlier publishers are.
    Version 0, the model that the workers loaded, never is.
    """

    def __init__(self, resumed: "TrainerState | None" = None) -> None:
        self.resumed_at = resumed.version if resumed else None  # until the first batch
        self.abandoned = resumed.abandoned if resumed else []
        self._inherited = self.abandoned
        self._settled = False

    def update(self, policy: PolicySnapshot) -> None:
        """Work out the abandoned versions anew, unless they are settled."""
        if self._settled:
            return
        if self.resumed_at is None:
            first, last = 1, min(policy.first_version, policy.version) - 1
        else:
            first, last = self.resumed_at + 1, policy.version - 1
        # A range that reaches the current version is from another run, which has numbers of its own.
        self.abandoned = [span for span in self._inherited if span[1] < policy.version]
        if first <= last:
            self.abandoned.append((first, last))

    def settle(self) -> None:
        """Record that the trainer had a batch, or found the run empty. Later versions are its own."""
        self._settled = True
        self.resumed_at = None

    def is_behind(self, policy: PolicySnapshot) -> bool:
        """True if the run still serves weights that were trained after the checkpoint that we resumed from.

        A publisher's first version, and the one right after the checkpoint's, may hold the checkpoint's own
        weights. A publisher that began after the checkpoint and is alive is taken for the trainer's own.
        """
        if self.resumed_at is None or not policy.first_version:
            return False
        is_own = policy.first_version > self.resumed_at and bool(policy.publishers)
        return not is_own and policy.version > max(policy.first_version, self.resumed_at + 1)

    def why_stale(self, group: Group, version: int, max_staleness: int) -> str | None:
        """Say why the group is stale for a trainer at `version`, or return None if it is fresh."""
        made_by = sorted({span.version for sequence in group.sequences for span in sequence.versions})
        if made_by and version - made_by[0] > max_staleness:
            return f"made by version {made_by[0]}, and the trainer is at {version}"
        for number in made_by:
            if number < version and any(first <= number <= last for first, last in self.abandoned):
                return f"made by version {number}, which the trainer's weights do not descend from"
        return None


def newest_version(batch: Iterable[Outcome]) -> int:
    """Return the latest version behind any token of the batch, or 0 if there is none."""
    sequences = (one for outcome in batch if isinstance(outcome, Group) for one in outcome.sequences)
    return max((span.version for sequence in sequences for span in sequence.versions), default=0)


def batch_staleness(batch: Iterable[Outcome], version: int) -> int | None:
    """Return the lag of the batch's oldest group, or None if no group has a version."""
    versions = [outcome.version for outcome in batch if isinstance(outcome, Group)]
    return max((version - made_by for made_by in versions if made_by is not None), default=None)


def max_in_flight(options: BatchOptions, missing: int) -> int | None:
    """Return how many groups pacing may have in flight for this trainer, or None for any number.

    That is what this batch is `missing`, and as many more as can be trained on before they are too stale.
    """
    if options.max_staleness is None:
        return None
    return missing + options.max_staleness * options.groups


def can_regenerate(group: Group) -> bool:
    """True if the run sampled the group. Rollouts that were made elsewhere cannot be made again."""
    return any(Stage.parse(stage).paced for stage in group.stages)


def restarted(delivery: Delivery, group: Group, *, version: int) -> Delivery:
    """Return a stale group as a job that starts its route again, on `version` or a later one."""
    job = group.model_copy(update={"samples": [], "min_version": version})
    if has_kind(group.stages, "episode"):
        job.prompt_ids = []  # they are the start that the old episodes shared
        job.image_hashes, job.image_positions = group.given_image_hashes, []
    return replace(delivery, body=encode(job), route=",".join(group.stages))


def check_version_loadable(snapshot: RunSnapshot) -> None:
    """Raise if the current version was refused and no worker can serve it, so no fresh group can come."""
    workers = [worker.info for worker in snapshot.stages["generate"].live]
    refusals = [worker.problem for worker in workers if worker.refused == snapshot.version]
    if refusals and all(worker.cannot_serve(snapshot.version) for worker in workers):
        raise VersionUnavailable(f"every generate worker {refusals[0]}")
