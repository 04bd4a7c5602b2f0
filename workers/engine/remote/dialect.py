"""The interface over what differs between vLLM and SGLang: command lines, routes and replies."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pipeline.protocol.errors import WorkerError
from pipeline.protocol.samples import Sampling
from workers.engine.protocol import EngineRequest, LogprobsKind
from workers.engine.sampling import SampledToken

# Takes a path and a JSON body (none for GET), and returns the JSON reply.
Call = Callable[..., Awaitable[Any]]

_LOG_ZERO = -1e30  # stands for minus infinity among top logprobs


class RouteRefused(WorkerError):
    """The server lacks the route, or does not let this worker use it."""


@dataclass(frozen=True)
class LaunchPlan:
    """What a dialect needs to build a server's command line."""

    model: str
    port: int
    dtype: str
    gpus: int
    key: str
    folder: Path  # for files that the server needs
    memory_share: float | None = None  # of each GPU's total memory; None leaves it to the server
    free_share: float = 1.0  # how much of that memory is free now


@dataclass(frozen=True)
class ServerInfo:
    """What a running server says about its model."""

    max_model_len: int
    model_names: list[str]


class Dialect(Protocol):
    """Speaks to one kind of server, through the `Call` that it is built with."""

    liveness_path: str  # a route that answers quickly while the server is alive

    @staticmethod
    def command(plan: LaunchPlan) -> tuple[list[str], dict[str, str]]:
        """Return the arguments to Python, and the environment, that launch the server."""

    async def inspect(self) -> ServerInfo:
        """Ask a server that has just come up about its model and its settings."""

    async def weights_label(self) -> str:
        """Return the name that the last update gave the server's weights."""

    def check_request(self, request: EngineRequest) -> LogprobsKind | None:
        """Refuse a request that the server cannot honour, and return what its logprobs will mean."""

    async def sample(self, ids: list[int], sampling: Sampling) -> list[SampledToken]:
        """Generate one completion of `ids`."""

    async def score(self, ids: list[int], top_logprobs: int) -> list[SampledToken]:
        """Return the logprob of each of `ids` but the first."""

    async def load(self, folder: Path, label: str) -> None:
        """Load a checkpoint under a label, and reset the prefix cache. No request is in flight."""


def parse_token(
    token: int, logprob: float | None, candidates: Mapping[int, float | None], top_logprobs: int
) -> SampledToken:
    """Build a token from a server's reply, with the likeliest `top_logprobs` of the `candidates`.

    JSON has no NaN or infinity, so servers send null for those.
    """
    logprobs = {id: _LOG_ZERO if value is None else value for id, value in candidates.items()}
    top_ids = sorted(logprobs, key=lambda id: -logprobs[id])[:top_logprobs]
    return SampledToken(
        token=token,
        logprob=float("nan") if logprob is None else logprob,
        top_token_ids=top_ids,
        top_logprobs=[logprobs[id] for id in top_ids],
    )
