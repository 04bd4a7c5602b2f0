"""Faults that last for a while, in processes that stay up. The harness sets them, and the processes look."""

import sys
import time
from collections import Counter
from contextlib import suppress


class Conditions:
    """A condition holds while a file of its name exists. A process notes each time that one has hit it."""

    def __init__(self, folder):
        self._store = str(folder / "store")
        self._folder = folder / "conditions"
        self._folder.mkdir(exist_ok=True)
        self._hits = folder / "hits"

    def set(self, name):
        (self._folder / name).touch()

    def clear(self, name):
        (self._folder / name).unlink(missing_ok=True)
        for taken in self._folder.glob(f"{name} *"):
            taken.unlink(missing_ok=True)

    def rename(self, name, new_name):
        with suppress(FileNotFoundError):
            (self._folder / name).rename(self._folder / new_name)

    def holds(self, name):
        return (self._folder / name).exists()

    def note_hit(self, kind):
        with self._hits.open("a") as hits:
            print(kind, file=hits)

    def hits(self):
        """Return how often each kind has hit."""
        return Counter(self._hits.read_text().splitlines() if self._hits.exists() else [])

    def hang_with_store(self):
        """Block each thread of this process that opens a file of the weight store while the store hangs."""

        def hook(event, arguments):
            if event == "open" and str(arguments[0]).startswith(self._store) and self.holds("hang store"):
                self.note_hit("hang store")
                while self.holds("hang store"):
                    time.sleep(0.05)

        sys.addaudithook(hook)
