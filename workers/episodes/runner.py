"""Runs episodes to their end: each attempt with its process, its requests and its limits."""

import asyncio
import logging
import signal
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pipeline.client.sessions import Session
from pipeline.config import WorkerConfig
from pipeline.gateway.openai_chat import ChatRequest
from pipeline.protocol.codec import pack
from pipeline.protocol.errors import InvalidRequest, PipelineError, Unavailable, WorkerError
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import EpisodeError, Sample
from pipeline.runtime.tasks import cancel, first_of
from workers.episodes.endpoint import Endpoint, Policy, RetryHeaders
from workers.episodes.processes import AgentProcesses, EpisodeProcess
from workers.episodes.progress import End, SavedEpisode, SavedResult
from workers.episodes.recorder import Outcome
from workers.episodes.turns import TurnRequest, Turns
from workers.usercode import describe

log = logging.getLogger(__name__)

# The codes of the failures that what the model wrote may have caused. Any other is ours, or a service's.
OWN_FAULTS = ("agent_error", "agent_crashed", "turn_limit", "episode_timeout")

_ATTEMPTS = 3  # on one worker


class TurnLimit(InvalidRequest):
    """The agent has used all of its turns."""

    code = "turn_limit"


class Interrupted(PipelineError):
    """An attempt ended for a reason that may be ours, so it is worth another."""

    code = "interrupted"


@dataclass(eq=False)
class _Answer:
    """A request's answer, which goes on when the client hangs up, so that a retry gets it."""

    task: asyncio.Task[int]  # gives the turn's number
    idempotency_key: str | None
    replayed: bool
    waiters: int = 0
    delivered: bool = False
    changed_at: float = field(default_factory=time.monotonic)  # when it began, or was delivered


class _AgentClock:
    """Measures the time in which an agent waits for nothing of ours."""

    def __init__(self, limit: float) -> None:
        self._left = limit
        self._waits = 0
        self._changed = asyncio.Event()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._waits += 1
        self._changed.set()
        try:
            yield
        finally:
            self._waits -= 1
            self._changed.set()

    async def run_out(self) -> None:
        """Return when the agent has had all of its time."""
        now = asyncio.get_running_loop().time
        while True:
            self._changed.clear()
            running = not self._waits
            began = now()
            try:
                async with asyncio.timeout(self._left if running else None):
                    await self._changed.wait()
            except TimeoutError:
                return
            if running:
                self._left -= now() - began


class Attempt:
    """Serves one run of the agent, from the start of its process to its end."""

    def __init__(self, turns: Turns, saved: SavedEpisode, *, max_turns: int, timeout: float) -> None:
        self._turns = turns
        self._saved = saved
        self._max_turns = max_turns
        self._timeout = timeout
        self._clock = _AgentClock(timeout)
        self._answers: defaultdict[str, list[_Answer]] = defaultdict(list)  # by the request's digest
        self._hit_turn_limit = False
        self._fault: asyncio.Future[EpisodeError] = asyncio.get_running_loop().create_future()

    async def run(self, process: EpisodeProcess, fields: dict[str, Any]) -> End:
        """Return how the episode ended, or raise `Interrupted` if that would not be the agent's doing."""
        try:
            outcome: Outcome = await first_of(
                asyncio.shield(self._fault), self._serve(process, fields), self._end_on_timeout()
            )
            undelivered = [one for one in self._all_answers() if not (one.delivered or one.replayed)]
            if undelivered and not self._fault.done():
                # Its client may have timed out because we were slow. A replay has the replies at once.
                await asyncio.wait([answer.task for answer in undelivered])
                if not self._fault.done():
                    raise Interrupted("the agent gave up waiting for a reply")
            if self._fault.done():
                outcome = self._fault.result()
        finally:
            await cancel(*(answer.task for answer in self._all_answers()))
        numbers = [answer.task.result() for answer in self._all_answers() if _succeeded(answer.task)]
        return End(outcome=outcome, turns=sorted(numbers))

    async def chat(self, request: ChatRequest, headers: RetryHeaders) -> Group:
        """Answer a request of the agent's. An SDK's retry gets the answer to the request that it repeats."""
        turn, digest = self._turns.read(request)
        answer = _find_retried(self._answers[digest], headers) or self._start_answer(turn, digest, headers)
        answer.waiters += 1
        try:
            await asyncio.wait([answer.task])
        finally:
            answer.waiters -= 1
        answer.delivered = True
        answer.changed_at = time.monotonic()
        if answer.task.cancelled() or self._fault.done():
            raise InvalidRequest("the episode has ended")
        return self._turns.as_group(answer.task.result())

    def _all_answers(self) -> list[_Answer]:
        return [answer for answers in self._answers.values() for answer in answers]

    def _start_answer(self, turn: TurnRequest, digest: str, headers: RetryHeaders) -> _Answer:
        refused = sum(answer.task.done() and not _succeeded(answer.task) for answer in self._all_answers())
        if len(self._all_answers()) - refused >= self._max_turns:
            self._hit_turn_limit = True
            raise TurnLimit(f"the episode has had its {self._max_turns} turns (--max-turns)")
        key = f"{digest}/{len(self._answers[digest])}"
        task = asyncio.create_task(self._answer_turn(turn, key))
        answer = _Answer(task, headers.idempotency_key, replayed=self._turns.is_saved(key))
        self._answers[digest].append(answer)
        return answer

    async def _answer_turn(self, turn: TurnRequest, key: str) -> int:
        try:
            with self._clock.paused():
                return await self._turns.answer(turn, key)
        except Exception as error:
            if not isinstance(error, InvalidRequest) and not self._fault.done():
                self._fault.set_result(_our_fault(error))
            raise

    async def _serve(self, process: EpisodeProcess, fields: dict[str, Any]) -> Outcome:
        """Send the episode's fields, answer the calls for `once`, and return the outcome that comes back."""
        await process.link.send_async(pack(fields))
        async for message in process.link:
            match message:
                case ["recall", number, key]:
                    with self._clock.paused():
                        result = await self._saved.recall(key)
                    await process.link.send_async(pack([number, result]))
                case ["record", number, key, result]:
                    with self._clock.paused():
                        await self._saved.add(once=SavedResult(key=key, result=result))
                    await process.link.send_async(pack([number, None]))
                case ["returned", reward]:
                    return reward
                case ["unavailable", description]:
                    return EpisodeError(code=Unavailable.code, message=description)
                case ["raised", description]:
                    code = TurnLimit.code if self._hit_turn_limit else "agent_error"
                    return EpisodeError(code=code, message=description)
        return _crash(await asyncio.shield(process.status))

    async def _end_on_timeout(self) -> EpisodeError:
        await self._clock.run_out()
        message = f"the agent took more than {self._timeout:g} s (--episode-timeout)"
        return EpisodeError(code="episode_timeout", message=message)


def _our_fault(error: Exception) -> EpisodeError:
    """Describe why a turn failed. Any error but a `PipelineError` is a bug, and is logged."""
    if isinstance(error, PipelineError):
        return EpisodeError(code=error.code, message=str(error))
    log.error("a turn failed", exc_info=error)
    return EpisodeError(code=WorkerError.code, message=describe(error))


def _find_retried(answers: list[_Answer], headers: RetryHeaders) -> _Answer | None:
    """Return the earlier one of these equal requests that a request repeats, if it is a retry."""
    if headers.idempotency_key:
        return next((answer for answer in answers if answer.idempotency_key == headers.idempotency_key), None)
    if not headers.is_retry:
        return None
    # First one whose client has hung up. Else the latest: its reply was lost, or a proxy hides the hang-up.
    return max(answers, key=lambda one: (not (one.waiters or one.delivered), one.changed_at), default=None)


def _succeeded(task: asyncio.Task[Any]) -> bool:
    return task.done() and not task.cancelled() and not task.exception()


def _crash(status: int | None) -> EpisodeError:
    """Describe the end of a process that sent no outcome. Raises if it was killed from outside."""
    if status is None:
        raise Interrupted("the worker could not start another process")
    if -status in (signal.SIGKILL, signal.SIGTERM):
        raise Interrupted(f"the agent's process was killed by {signal.Signals(-status).name}")
    return EpisodeError(code="agent_crashed", message=f"the agent's process ended with status {status}")


class EpisodeRunner:
    """Runs any number of one agent's episodes, while `run` runs."""

    def __init__(self, agent: str, config: WorkerConfig) -> None:
        self._config = config
        self._endpoint = Endpoint(config.episode_host)
        self._processes = AgentProcesses(agent)
        self.digest = f"{self._processes.digest} {config.max_turns}"
        self._slots = asyncio.Semaphore(config.max_episodes)

    async def run(self) -> None:
        await first_of(self._endpoint.run(), self._processes.run())

    async def play(
        self, job: Group, index: int, saved: SavedEpisode, policy: Policy, session: Session
    ) -> Sample:
        """Finish an episode, unless it is saved as finished. Its sequences are whole, with their prompts.

        A failure is not saved, so that another worker can go on with the episode. The turn limit is.
        """
        restore = partial(Turns, job, index, saved, tokenizer=policy.tokenizer, session=session)
        turns = restore()
        attempts = 0
        end = saved.end
        while not end:
            if not self._config.replay and (saved.turns or saved.results):
                await saved.add(restart=True)
                turns = restore()
            await saved.flush()  # an earlier attempt may have ended in the middle of a save
            attempts += 1
            try:
                end = await self._attempt(job, index, saved, policy, turns)
            except Interrupted as error:
                if attempts < _ATTEMPTS:
                    continue
                message = f"it was interrupted {attempts} times, last because {error}"
                end = End(outcome=EpisodeError(code=error.code, message=message))
            if self._endpoint.closed:
                # The worker is stopping, which the agent may have seen as an error. The next one replays it.
                await asyncio.Future()
            if not isinstance(end.outcome, EpisodeError) or end.outcome.code == TurnLimit.code:
                await saved.add(end=end)
        if isinstance(end.outcome, EpisodeError) and end.outcome.code in OWN_FAULTS:
            sample = turns.sample(None, end.turns)  # with its tokens, so that it can be trained against
            sample.error = end.outcome
            return sample
        return turns.sample(end.outcome, end.turns)

    def count_progress(self, saved: SavedEpisode) -> int:
        """Count what a later attempt need not repeat. An agent that always asks anew reaches a bound."""
        steps = min(len(saved.turns), self._config.max_turns) if self._config.replay else 0
        return steps + bool(saved.end)

    async def _attempt(
        self, job: Group, index: int, saved: SavedEpisode, policy: Policy, turns: Turns
    ) -> End:
        config = self._config
        attempt = Attempt(turns, saved, max_turns=config.max_turns, timeout=config.episode_timeout)
        async with self._slots, AsyncExitStack() as stack:
            process = await stack.enter_async_context(self._processes.start())
            access = stack.enter_context(self._endpoint.open(policy, attempt.chat, turns.count_tokens))
            messages = (
                [{"role": "user", "content": job.prompt}] if isinstance(job.prompt, str) else job.prompt
            )
            fields = {
                "base_url": access.base_url,
                "api_key": access.api_key,
                "model": policy.name,
                "messages": messages,
                "tools": job.tools,
                "meta": job.meta,
                "index": index,
                "seed": job.seed or 0,
                "max_turns": config.max_turns,
                "_files": job.image_files_of(),
            }
            return await attempt.run(process, fields)
