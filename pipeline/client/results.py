"""What a trainer iterates over."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from pipeline.client.background import Background
from pipeline.client.consumer import Consumer, Demand
from pipeline.protocol.messages import Failure, Group

Done = TypeVar("Done")  # what `commit` returns: an awaitable, or None behind the blocking wrapper


@dataclass(frozen=True)
class Batch(Generic[Done]):
    groups: list[Group]
    failures: list[Failure]
    commit: Callable[[], Done] = field(repr=False)
    """Says that the batch is safely used. Until then, a restarted trainer gets it again."""


class Results:
    def __init__(self, consumer: Consumer, thread: Background, demand: Demand) -> None:
        self._consumer, self._thread, self._demand = consumer, thread, demand

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Batch[Any]:
        outcomes: list[Group | Failure] = []
        while not outcomes:
            if not await self._thread.wait_on(self._consumer.gather(self._demand)):
                raise StopAsyncIteration
            outcomes = self._thread.block_on(self._consumer.hand_over(self._demand))
        ids = [outcome.id for outcome in outcomes]
        return Batch(
            groups=[outcome for outcome in outcomes if isinstance(outcome, Group)],
            failures=[outcome for outcome in outcomes if isinstance(outcome, Failure)],
            commit=lambda: self._thread.wait_on(self._consumer.commit(ids)),
        )
