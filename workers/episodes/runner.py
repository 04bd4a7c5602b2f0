"""Runs episodes to their end: it starts the agent, and starts it again after an interruption."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

from pipeline.client.sessions import Session
from pipeline.launch.config import WorkerConfig
from pipeline.protocol.codec import pack
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import EpisodeError, Sample
from pipeline.runtime.tasks import first_of
from workers.episodes.attempt import OWN_FAULTS, Attempt, Interrupted, TurnLimit
from workers.episodes.endpoint import Endpoint, Policy
from workers.episodes.processes import AgentProcesses
from workers.episodes.progress import End, SavedEpisode
from workers.episodes.turns import Turns

_ATTEMPTS = 3  # on one worker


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
            access = stack.enter_context(self._endpoint.open(policy, attempt.chat))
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
            }
            await process.link.send_async(pack(fields))
            return await attempt.run(process)
