"""Every error that Rollstream raises. A class's `code` is its name on the wire and in output rows."""

import errno
import traceback
from typing import ClassVar, Literal

from pydantic import ValidationError

_BY_CODE: dict[str, type["PipelineError"]] = {}
# The connection errors of aiohttp, httpx, requests, urllib3, http.client and the OpenAI and Anthropic SDKs.
# They go by name, as none of those packages need be installed.
_CONNECTION_ERRORS = {
    "APIConnectionError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectError",
    "ConnectTimeout",
    "ConnectTimeoutError",
    "ConnectionError",
    "IncompleteRead",
    "NetworkError",
    "PoolTimeout",
    "ReadTimeout",
    "ReadTimeoutError",
    "RemoteProtocolError",
    "WriteTimeout",
    "gaierror",
}
_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETUNREACH)


class PipelineError(Exception):
    """The base class of Rollstream's errors. `code` names the error in failures and output rows.

    `fault` says whose fault it is. The job's fault ends the job. A worker's sends it to another worker. The
    run's is a state of the whole run, such as a full queue.
    """

    code: ClassVar[str] = "error"
    fault: ClassVar[Literal["job", "worker", "run"]] = "job"

    def __init_subclass__(cls) -> None:
        _BY_CODE.setdefault(cls.code, cls)


class InvalidRequest(PipelineError, ValueError):
    """The caller's input is wrong, so sending it again cannot help."""

    code = "invalid_request"


class PromptTooLong(InvalidRequest):
    """The prompt does not fit in the model's maximum length."""

    code = "prompt_too_long"


class TooLarge(InvalidRequest):
    """The input is over a limit on size or nesting, or needs more than any worker's whole KV cache."""

    code = "too_large"


class CacheTooSmall(TooLarge):
    """The job needs more memory than this worker has. Another worker may have more."""

    fault = "worker"


class ModelRefused(InvalidRequest):
    """The model does not load, or would be computed wrongly."""

    code = "model_refused"


class ImagesRefused(InvalidRequest):
    """This worker's engine or model takes no images. Another worker's may."""

    fault = "worker"


class BadMessage(PipelineError):
    """The bytes on a stream are not a valid message."""

    code = "bad_message"


class UnknownFormat(BadMessage):
    """The message has a format version that this release cannot read."""

    code = "unknown_format"
    fault = "worker"


class NonFinite(PipelineError):
    """The model's logits held NaN or infinity."""

    code = "non_finite"
    fault = "worker"


class DeadLettered(PipelineError):
    """The job was moved to the dead-letter queue, because every worker that took it died."""

    code = "dead_lettered"


class WorkerError(PipelineError):
    """The worker is at fault; its log has the details."""

    code = "worker_error"
    fault = "worker"


class RewardFailed(PipelineError):
    """The reward failed on every sample of the group. Another worker may be able to reach the judge."""

    code = "reward_failed"
    fault = "worker"


class Unavailable(PipelineError):
    """A service that a reward or an agent needs is away, or limits its rate. The work waits for it."""

    code = "unavailable"
    fault = "worker"


class BadWeights(InvalidRequest):
    """A policy version is damaged, or does not fit the model."""

    code = "bad_weights"


class VersionUnavailable(PipelineError):
    """No worker holds the policy version that was asked for."""

    code = "version_unavailable"
    fault = "run"


class SessionLost(PipelineError):
    """A split worker does not have the session, or has dropped it."""

    code = "session_lost"
    fault = "run"


class ImageLost(PipelineError):
    """One of the job's images is missing from Redis or damaged there, and no producer sent it again."""

    code = "image_lost"
    fault = "run"


class Dropped(PipelineError):
    """The group was left out on purpose. This is not a fault."""

    code = "dropped"


class Stale(Dropped):
    """The group lags more policy versions than `max_staleness` allows."""

    code = "stale"


class UniformRewards(Dropped):
    """The group's rewards are all equal, and the job set `skip_uniform`."""

    code = "uniform_rewards"


class NoWorkers(PipelineError):
    """A stage that the job needs had no live worker for `worker_timeout` seconds."""

    code = "no_workers"
    fault = "run"


class QueueFull(PipelineError):
    """The queue is at `max_jobs`, `max_bytes` or Redis's `maxmemory`, and `wait_when_full` is False."""

    code = "queue_full"
    fault = "run"


class JobTimeout(PipelineError, TimeoutError):
    """The call's `timeout` passed before a result arrived."""

    code = "timeout"
    fault = "run"


class RedisUnavailable(PipelineError):
    """Redis could not be reached, or did not come back within `redis_timeout` seconds."""

    code = "redis_unavailable"
    fault = "run"


class Requeue(Exception):
    """Raised inside a worker to give a job back to the queue. It does not count as an attempt."""


class EngineDied(Requeue):
    """The engine died during the job. The job is requeued, and the attempt counts: it may be the cause."""


def error_for(code: str, message: str) -> PipelineError:
    """Build the error that `code` names. An unknown code gives a plain `PipelineError`."""
    return _BY_CODE.get(code, PipelineError)(message)


def is_outage(error: BaseException) -> bool:
    """Return whether an exception from a user's code, or one that caused it, says that a service is away."""
    if isinstance(error, BaseExceptionGroup):
        return any(is_outage(member) for member in error.exceptions)
    if isinstance(error, BrokenPipeError | TimeoutError) and _came_through_http(error):
        return True
    if isinstance(error, BrokenPipeError):  # a sample's own program, which has closed its input
        return False
    names = {cls.__name__ for cls in type(error).__mro__}
    if (
        isinstance(error, Unavailable)
        or names & _CONNECTION_ERRORS
        or getattr(error, "errno", 0) in _NO_ROUTE
    ):
        return True
    for holder in error, getattr(error, "response", None):
        status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
        if isinstance(status, int):
            return status == 429 or 500 <= status < 600
    cause = error.__cause__ or getattr(error, "reason", None)  # urllib's URLError has a `reason`
    return isinstance(cause, BaseException) and cause is not error and is_outage(cause)


def _came_through_http(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(("http.", "urllib", "aiohttp")) for module in modules)


def explain(error: ValidationError) -> str:
    """Describe the first validation problem in one line that names the field."""
    first = error.errors(include_url=False, include_input=False)[0]
    field = ".".join(str(part)[:80] for part in first["loc"])
    problem = first["msg"].removeprefix("Value error, ")
    return f"{field}: {problem}" if field else problem
