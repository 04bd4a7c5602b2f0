"""One sequence on the split workers, as the client sees it."""

import logging
from collections.abc import Awaitable, Callable
from typing import Literal, Self, TypeVar

import torch
from torch import Tensor

from pipeline.protocol.errors import DeadLettered, InvalidRequest, SessionLost
from workers.engine.samples import SampledToken
from workers.split.link import Hop, Link, SessionParams
from workers.split.messages import MAX_STEP_TOKENS, HiddenStates

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 5

T = TypeVar("T")


class Session:
    """Sends one sequence's hidden states through a route of workers, and returns the sampled tokens.

    Use it as `async with client.open(...) as session`. It keeps all that it has sent, so that it can replay
    that on a new route if a worker is lost.
    """

    def __init__(self, link: Link, params: SessionParams, hidden_size: int, dtype: torch.dtype) -> None:
        self.position = 0  # where the next step begins
        self._link = link
        self._params = params
        self._hidden_size = hidden_size
        self._dtype = dtype
        self._state: Literal["idle", "busy", "ended"] = "idle"
        self._reconnecting = False  # after the first attempt, a gap in the route may be a restarting worker
        self._hops: list[Hop] = []  # in the order of the layers
        self._history: list[HiddenStates] = []
        self._sampled: dict[int, SampledToken] = {}  # by the position at which their step began
        self._bytes_of_closed_hops = 0

    async def __aenter__(self) -> Self:
        await self._with_retries(self._connect)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.end()

    @property
    def bytes_sent(self) -> int:
        """The bytes of all steps sent to all workers, resends and replays included."""
        return self._bytes_of_closed_hops + sum(hop.bytes_sent for hop in self._hops)

    async def step(self, hidden: Tensor | HiddenStates, position: int | None = None) -> SampledToken:
        """Sample the next token, given the front layers' `[tokens, hidden_size]` output for the new tokens.

        A step that is repeated with its `position` gives the same answer and changes nothing.
        """
        if position in self._sampled:
            return self._sampled[position]
        if position not in (None, self.position):
            raise InvalidRequest(f"no step began at {position}; the next begins at {self.position}")
        if self._state != "idle":
            raise InvalidRequest(f"the session is {self._state}")
        if isinstance(hidden, Tensor):
            if hidden.ndim == 3 and len(hidden) == 1:  # a batch of one, as transformers returns it
                hidden = hidden[0]
            hidden = HiddenStates.from_tensor(hidden.detach())
        hidden.validate(self._hidden_size, self._dtype)
        if self.position + hidden.num_tokens > self._params.length:
            raise InvalidRequest(f"the session was opened for {self._params.length} tokens")

        sampled = await self._with_retries(lambda: self._sample(hidden))
        self._sampled[self.position] = sampled
        self._history.append(hidden)
        self.position += hidden.num_tokens
        return sampled

    def end(self) -> None:
        """End the session, which frees its KV cache on the workers."""
        self._close_hops()
        self._history = []
        self._state = "ended"

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Run `attempt`. Each time that it loses a worker, close the route and run it again."""
        self._state = "busy"
        try:
            for _ in range(_MAX_ATTEMPTS):
                try:
                    return await attempt()
                except SessionLost as error:
                    log.warning("%s; replaying %d tokens", error, self.position)
                    self._close_hops()
                finally:
                    self._reconnecting = True
            raise DeadLettered(f"the session lost its workers {_MAX_ATTEMPTS} times in one step")
        except BaseException:
            self._close_hops()  # the workers' positions are unknown now, so a later step must replay
            raise
        finally:
            if self._state == "busy":  # `end` may have been called meanwhile
                self._state = "idle"

    async def _connect(self) -> None:
        """Open a route if there is none, and replay the history to rebuild the workers' KV caches."""
        if self._hops:
            return
        # One at a time and in layer order, so that two sessions never hold what the other waits for.
        for layers in await self._link.find_route(wait_if_incomplete=self._reconnecting):
            hop = self._link.open_hop(layers, self._params)
            self._hops.append(hop)
            await hop.wait_until_open()
        if self._history:
            await self._forward(HiddenStates.concat(self._history), position=0, sample_position=None)

    async def _sample(self, hidden: HiddenStates) -> SampledToken:
        await self._connect()
        sampled = await self._forward(hidden, self.position, sample_position=len(self._sampled))
        assert sampled
        return sampled

    async def _forward(
        self, hidden: HiddenStates, position: int, sample_position: int | None
    ) -> SampledToken | None:
        """Pass `hidden` through every hop, chunk by chunk. Only the last chunk may sample a token."""
        for start in range(0, hidden.num_tokens, MAX_STEP_TOKENS):
            chunk = hidden.rows(start, MAX_STEP_TOKENS)
            is_last = start + MAX_STEP_TOKENS >= hidden.num_tokens
            for hop in self._hops:
                answer = await hop.step(position + start, chunk, sample_position if is_last else None)
                chunk = answer.hidden or chunk
        return answer.pick

    def _close_hops(self) -> None:
        self._bytes_of_closed_hops = self.bytes_sent
        while self._hops:
            self._link.close_hop(self._hops.pop())
