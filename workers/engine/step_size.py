"""The limit on a step's size: halved when a step runs out of memory, and doubled again when steps succeed."""

_FIRST_INTERVAL = 4  # steps between two doublings
_STABLE_STEPS = 1024  # after so many at the full size, earlier errors are forgotten


class StepSize:
    """Shrinks and grows `limit`, up to `full_size`. Its owner chooses the unit: tokens or sequences.

    A step that runs out of memory can cost the whole KV cache. So each time that growing leads to another
    error, it waits twice as long before it grows again.
    """

    def __init__(self, full_size: int) -> None:
        self._full_size = full_size
        self.reset()

    def reset(self) -> None:
        """Return to the full size, and forget all errors."""
        self.limit = self._full_size
        self._interval = _FIRST_INTERVAL
        self._good_steps = 0  # at this size
        self._has_grown = False  # since the last error

    def step_failed(self, size: int) -> None:
        """Note that a step of this size ran out of memory."""
        self.limit = max(1, size // 2)
        if self._has_grown:
            self._interval *= 2
        self._good_steps = 0
        self._has_grown = False

    def step_succeeded(self) -> None:
        """Note that a step ran."""
        self._good_steps += 1
        if self.limit < self._full_size and self._good_steps >= self._interval:
            self.limit = min(2 * self.limit, self._full_size)
            self._good_steps = 0
            self._has_grown = True
        elif self.limit == self._full_size and self._good_steps >= _STABLE_STEPS:
            self.reset()
