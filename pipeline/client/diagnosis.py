"""Says what is wrong with a run."""

from pipeline.protocol.errors import RedisUnavailable
from pipeline.protocol.status import Problem
from pipeline.streams.transport.connection import Connection


def unreachable(connection: Connection, error: RedisUnavailable) -> Problem:
    """Return the problem to show when a run's status cannot be read."""
    return Problem(kind="redis_unreachable", text=f"Redis does not answer: {error}.")
