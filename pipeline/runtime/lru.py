"""A cache that is bounded by the total size of its values."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class LruCache(Generic[Key, Value]):
    """Keeps the most recently used values, whose sizes add up to at most `capacity`. Any thread may call."""

    def __init__(self, capacity: int, size: Callable[[Value], int] = lambda _: 1) -> None:
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()  # the least recently used first
        self._capacity = self._free = capacity
        self._size = size
        self._lock = threading.Lock()

    def get(self, key: Key, *, touch: bool = True) -> Value | None:
        """Return a value, if it is kept. Without `touch`, that does not count as a use."""
        with self._lock:
            if key not in self._entries:
                return None
            if touch:
                self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Key, value: Value) -> Value:
        """Store a value and return it. One that has changed in place must be put again, to be measured."""
        size = self._size(value)
        with self._lock:
            _, old_size = self._entries.pop(key, (None, 0))
            self._entries[key] = value, size
            self._free += old_size - size
            while self._free < 0:
                _, (_, dropped_size) = self._entries.popitem(last=False)
                self._free += dropped_size
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._free = self._capacity
