"""The cache of one side of split decode, shared out among its sessions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pipeline.protocol.errors import TooLarge
from workers.engine.pages import Pages
from workers.model.attention import Store


@dataclass(eq=False)
class Seat:
    """One session's pages. Once it is left, they may be another's, so its steps are dropped."""

    pages: list[int]
    left: bool = False


class Seats:
    def __init__(self, store: Store) -> None:
        self.pages = Pages(store.pages, store.page_size)

    def fits(self, length: int) -> bool:
        """Whether a session could have its pages now."""
        if self.pages.needed(length) > self.pages.count:
            most = self.pages.count * self.pages.size
            raise TooLarge(f"the session needs {length} tokens, and the KV budget holds {most}")
        return self.pages.needed(length) <= self.pages.free

    @contextmanager
    def reserve(self, length: int) -> Iterator[Seat]:
        """All at once, because a session's inputs are not kept here and could not be computed again."""
        seat = Seat([self.pages.take() for _ in range(self.pages.needed(length))])
        try:
            yield seat
        finally:
            seat.left = True
            self.pages.release(seat.pages)
