"""The batches that a trainer gets, and the iterator that yields them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from pipeline.client.trainer.consumer import Consumer
from pipeline.client.trainer.staleness import BatchOptions, Outcome, batch_staleness
from pipeline.client.trainer.state import State as State
from pipeline.client.trainer.state import TrainerState
from pipeline.outputs.steps import BatchSaver
from pipeline.protocol.errors import Dropped
from pipeline.protocol.messages import Failure, Group
from pipeline.runtime.tasks import LoopThread
from pipeline.stats.tally import Mean, Tally

Done = TypeVar("Done")  # what `commit` returns: an awaitable, or None behind the blocking wrapper


@dataclass(frozen=True)
class Batch(Generic[Done]):
    """The groups for one training step, and the jobs that gave no group meanwhile."""

    groups: list[Group]
    failures: list[Failure]
    dropped: list[Failure]
    """Groups left out on purpose, with the code `stale` or `uniform_rewards`."""
    version: int
    """The run's policy version when the batch was made. A group's staleness is this minus its own."""
    commit: Callable[[], Done] = field(repr=False)
    """Acknowledges the batch. Until then, a restarted trainer gets it again."""
    regenerated: int = 0
    """How many stale groups were sent back to be generated again while this batch was collected."""

    @property
    def tally(self) -> Tally:
        """The sums behind `metrics`, which can be merged with those of other ranks."""
        outcomes: list[Outcome] = [*self.groups, *self.failures, *self.dropped]
        tally = Tally.of(outcomes)
        if arrived := len(outcomes) + self.regenerated:
            tally.means["regenerated"] = Mean(self.regenerated, arrived)
        return tally

    @property
    def metrics(self) -> dict[str, float]:
        """Means over the samples, and shares of the jobs. One with nothing to average is absent.

        The means are `reward`, `reward/NAME` for each part, `length`, `truncated` and `errors`. The shares
        are `failed`, `dropped` and `regenerated`.
        """
        return self.tally.metrics()


class Results:
    """An async iterator over batches, as `Pipeline.results` returns it."""

    def __init__(
        self,
        consumer: Consumer,
        thread: LoopThread,
        options: BatchOptions,
        state: State | Sequence[State],
        saver: BatchSaver | None,
    ) -> None:
        self._consumer = consumer
        self._thread = thread
        self._options = options
        self._saver = saver
        if resumed := TrainerState.merge([state] if isinstance(state, dict) else state):
            thread.block_on(consumer.restore(resumed))

    def state_dict(self) -> State:
        """Return what this trainer has consumed, as plain data. Save it with the checkpoint, then commit."""
        return self._thread.block_on(self._consumer.checkpoint()).model_dump(mode="json")

    async def commit(self) -> None:
        """Commit every batch so far."""
        await self._thread.wait_on(self._consumer.commit())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch[Any]:
        outcomes: list[Outcome] = []
        while not outcomes:
            if not await self._thread.wait_on(self._consumer.wait_for_batch(self._options)):
                raise StopAsyncIteration
            outcomes, regenerated = self._thread.block_on(self._consumer.pop_batch(self._options))
        if self._saver:  # not on a thread, because a caller who stopped waiting would lose the batch
            self._saver.save(outcomes, staleness=batch_staleness(outcomes, self._consumer.version))
        ids = [outcome.id for outcome in outcomes]
        not_groups = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        return Batch(
            groups=[outcome for outcome in outcomes if isinstance(outcome, Group)],
            failures=[one for one in not_groups if not isinstance(one.error, Dropped)],
            dropped=[one for one in not_groups if isinstance(one.error, Dropped)],
            version=self._consumer.version,
            commit=lambda: self._thread.wait_on(self._consumer.commit(ids)),
            regenerated=regenerated,
        )
