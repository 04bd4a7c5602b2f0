"""Checks and encodes a client's jobs, without holding up its event loop."""

import asyncio
from collections.abc import Mapping, Sequence
from operator import length_hint
from typing import Any

from pipeline.client.jobs import check_final_turn, job_to_rescore, make_job, prompt_digest, route_for, wrap
from pipeline.client.result_size import ResultSizeCheck
from pipeline.protocol.codec import count_ids, run_by_size
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import Prompt, Sampling
from pipeline.streams.connection import Connection
from pipeline.streams.job_queue import EncodedJob

_JOBS_PER_LOOP_ITERATION = 64


class JobEncoder:
    """Turns the arguments of `generate` and `submit` into jobs for the queue."""

    def __init__(self, connection: Connection) -> None:
        self._result_size = ResultSizeCheck(connection)
        self._slots = asyncio.Semaphore(_JOBS_PER_LOOP_ITERATION)

    async def throttle(self) -> None:
        """Let only a few calls encode their jobs in each iteration of the event loop.

        When thousands of calls start at once, the first jobs are then sent before the last are encoded.
        """
        await self._slots.acquire()
        asyncio.get_running_loop().call_soon(self._slots.release)

    async def encode(
        self,
        prompt: Prompt,
        sampling: Sampling | None,
        stages: Sequence[str] | None,
        options: Mapping[str, Any],
        allow_final_assistant: bool,
    ) -> EncodedJob:
        """Build and encode a job, or raise `InvalidRequest`. `options` are the keywords of `make_job`."""

        def build() -> tuple[Group, EncodedJob]:
            group = make_job(prompt, sampling, **options)
            route = route_for(group, stages)
            if not allow_final_assistant:
                check_final_turn(group, route)
            encoded = wrap(group, route)
            if options.get("id") is not None:  # a random id is never known
                encoded = encoded._replace(prompt_digest=prompt_digest(group))
            return group, encoded

        num_ids = _count_given_ids(prompt, options.get("completion_ids"))
        group, encoded = await run_by_size(build, num_items=num_ids)
        await self._result_size.check(group, len(encoded.body))
        return encoded

    async def encode_again(self, group: Group, stages: Sequence[str], score_top_logprobs: int) -> EncodedJob:
        """Encode a finished group for `Pipeline.rescore`, or raise `InvalidRequest`."""
        job = job_to_rescore(group, stages, score_top_logprobs)
        route = route_for(job, stages)
        encoded = await run_by_size(wrap, job, route, num_items=count_ids(job))
        await self._result_size.check(job, len(encoded.body))
        return encoded


def _count_given_ids(prompt: Prompt, completion_ids: Any) -> int:
    """Return about how many token ids a job has. The arguments are not validated yet."""
    completions = completion_ids if length_hint(completion_ids) else ()
    return length_hint(prompt) + sum(map(length_hint, completions))
