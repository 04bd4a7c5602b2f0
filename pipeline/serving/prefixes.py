"""The token ids that a generate worker keeps of its sessions, so that a turn need bring only its new ones."""

from array import array
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence

from pipeline.protocol.messages import GenerateJob
from pipeline.protocol.turns import SessionHistory, Turn

_MAX_TOKENS = 1 << 25  # 128 MiB
_SESSION_TOKENS = 256  # what a session counts as beside its ids, so that short ones are bounded too


class PrefixStore:
    """Keeps the histories of the sessions that had a turn here most recently."""

    def __init__(self, max_tokens: int = _MAX_TOKENS) -> None:
        self._histories: OrderedDict[str, SessionHistory] = OrderedDict()  # the least recent first
        self._free_tokens = max_tokens

    async def run_turn(
        self, job: GenerateJob, turn: Turn, generate: Callable[[GenerateJob], Awaitable[GenerateJob]]
    ) -> GenerateJob:
        """Call `generate` on the job with its whole prompt. Returns the result without it, or a miss."""
        history = self._histories.get(turn.session) or SessionHistory(turn.session)
        prefix = history.prefix_of(turn)
        if prefix is None:
            turn.missed = True
        else:
            ids = prefix + array("i", job.prompt_ids)
            job.prompt_ids = ids.tolist()
            job = await generate(job)
            self._add(turn.session, ids + array("i", job.samples[0].token_ids))
        return job.model_copy(update={"prompt_ids": []})

    def _add(self, session: str, ids: Sequence[int]) -> None:
        history = self._remove(session) if session in self._histories else SessionHistory(session)
        history.add(ids)
        self._histories[session] = history
        self._free_tokens -= history.num_tokens + _SESSION_TOKENS
        while self._free_tokens < 0:
            self._remove(next(iter(self._histories)))

    def _remove(self, session: str) -> SessionHistory:
        history = self._histories.pop(session)
        self._free_tokens += history.num_tokens + _SESSION_TOKENS
        return history
