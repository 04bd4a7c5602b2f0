"""`Pipeline`, the asynchronous client of a run."""

import asyncio
import itertools
import uuid
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, Unpack

from pipeline.client.evaluation import Evaluation, Evaluator, HeldOut, held_out_jobs
from pipeline.client.jobs import GenerateOptions, JobEncoder, JobOptions, check_keywords, check_stages
from pipeline.client.producer import Producer, QueueLimits
from pipeline.client.trainer.consumer import Consumer
from pipeline.client.trainer.results import Results, State
from pipeline.client.trainer.staleness import BatchOptions
from pipeline.outputs.steps import BatchSaver
from pipeline.protocol.codec import decode_outcome, run_by_size
from pipeline.protocol.errors import InvalidRequest, JobTimeout, PipelineError
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.samples import Prompt, Sampling
from pipeline.protocol.stages import reference_stage
from pipeline.runtime.tasks import LoopThread
from pipeline.stats.summary import PassMark
from pipeline.streams.job_queue import EncodedJob, Reply, affinity_of
from pipeline.streams.transport.connection import DEFAULT_URL, RESULTS, Connection
from pipeline.streams.versions import VersionRegistry


class Pipeline:
    """A client of a run: `async with Pipeline(url, run="exp1") as pipe`.

    `generate`, `score` and `evaluate` wait for their own jobs. `submit` queues a job for a trainer to read
    from `results`.

    Args:
        url: The address of Redis.
        run: The run's name. Runs on one Redis do not see each other's jobs or workers.
        max_jobs: Submitting waits while this many jobs are unconsumed. Jobs from `submit` share one limit
            across the run. Jobs from `generate` and `score` have one limit for each client.
        max_bytes: The same limit in bytes. A job counts with its size as submitted. Submitted jobs also wait
            to start while the results that no trainer has read weigh this much.
        wait_when_full: If False, a job over either limit raises `QueueFull` instead of waiting.
        worker_timeout: Seconds to wait on a stage with no live worker before raising `NoWorkers`.
            None waits for ever.
        redis_timeout: Seconds to wait for Redis to come back before raising `RedisUnavailable`.
        reply_ttl: Seconds without a heartbeat from this client after which the jobs that it awaits are
            cancelled and deleted.
        lease: Seconds after which a dead consumer's uncommitted results go to another consumer.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        run: str = "default",
        *,
        max_jobs: int = 10_000,
        max_bytes: int = 1 << 30,
        wait_when_full: bool = True,
        worker_timeout: float | None = 300.0,
        redis_timeout: float = 120.0,
        reply_ttl: float = 300.0,
        lease: float = 10.0,
    ) -> None:
        if min(max_jobs, max_bytes, reply_ttl, lease) <= 0:
            raise InvalidRequest("max_jobs, max_bytes, reply_ttl and lease must be above 0")
        self._redis_timeout = redis_timeout
        self._limits = QueueLimits(
            max_jobs=max_jobs,
            max_bytes=max_bytes,
            worker_timeout=worker_timeout,
            reply_ttl=reply_ttl,
            wait_when_full=wait_when_full,
            lease=lease,
        )
        self._request_ids = itertools.count()
        self._lease = lease
        self._worker_timeout = worker_timeout
        self._consuming: tuple[Consumer, LoopThread] | None = None
        self._open(url, run)

    def _open(self, url: str, run: str) -> None:
        """Create the connection and the producers, so that a closed pipeline can be entered on any loop."""
        self._connection = Connection(url, run, self._redis_timeout)
        self._awaited = Producer(self._connection, uuid.uuid4().hex, self._limits)  # `generate` and `score`
        self._streamed = Producer(self._connection, RESULTS, self._limits)  # `submit`
        # `evaluate` has a limit of its own, so that a long list neither fails on it nor holds up other calls.
        waiting = replace(self._limits, wait_when_full=True)
        self._evaluated = Producer(self._connection, uuid.uuid4().hex, waiting)
        self._encoder = JobEncoder(self._connection)
        self._closed = False

    async def __aenter__(self) -> Self:
        if self._closed:
            self._open(self._connection.url, self._connection.run)
        await self._connection.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Cancel the jobs that are still awaited, and release uncommitted results. Submitted jobs go on."""
        self._closed = True
        self._connection.outage_timeout = 0  # closing must not wait for a Redis that is down
        await self._awaited.close()
        await self._evaluated.close()
        await self._streamed.close()
        if self._consuming:
            consumer, thread = self._consuming
            self._consuming = None
            await thread.wait_on(consumer.close())
            thread.close()
        await self._connection.close()

    async def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        stages: Sequence[str] | None = None,
        timeout: float | None = None,
        session: str | None = None,
        allow_final_assistant: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> Group:
        """Run one job and return its group, or raise its `PipelineError`.

        After `timeout` seconds the job is cancelled and `JobTimeout` is raised. Cancelling the call cancels
        the job too. The other arguments are those of `submit`, except that `id` need not be unique.

        Calls with the same `session`, from any client, go to the worker that has their prefix cached, unless
        that one is full, slow or gone. It changes no result. With `allow_final_assistant`, a chat may end
        with the assistant's message, and then gets another turn.
        """
        check_keywords(options, GenerateOptions.__optional_keys__)
        encoded = await self._encode(prompt, sampling, stages, options, allow_final_assistant)
        return await self._wait_for(encoded._replace(affinity=affinity_of(session)), timeout)

    async def rescore(
        self,
        group: Group,
        stages: Sequence[str],
        *,
        score_top_logprobs: int = 0,
        timeout: float | None = None,
    ) -> Group:
        """Return a finished group after it has passed these reward or reference stages again.

        Its ids, masks, branches, versions and temperature stay. A reward stage replaces all of its rewards.
        """
        encoded = await self._encoder.encode_again(group, stages, score_top_logprobs)
        self._check_open()
        return await self._wait_for(encoded, timeout)

    async def score(
        self,
        prompt: Prompt,
        completions: Sequence[Sequence[int]],
        *,
        name: str | None = None,
        temperature: float = 1.0,
        images: Sequence[Any] | None = None,
        processor_kwargs: dict[str, Any] | None = None,
        timeout: float | None = None,
    ) -> list[list[float]]:
        """Return a reference model's logprob of each token of each completion, given as token ids.

        With a `name`, that is the model of the stage `reference:NAME`. `JobOptions` describes `images`.
        """
        sampling = Sampling(temperature=temperature)
        group = await self.generate(
            prompt,
            sampling,
            stages=[reference_stage(name)],
            completion_ids=completions,
            images=images,
            processor_kwargs=processor_kwargs,
            timeout=timeout,
        )
        if name is None:
            return [sample.ref_logprobs or [] for sample in group.samples]
        return [(sample.scores or {})[name].logprobs for sample in group.samples]

    async def evaluate(
        self,
        prompts: Sequence[HeldOut],
        sampling: Sampling | None = None,
        *,
        stages: Sequence[str] = ("generate", "reward"),
        version: int | None = None,
        pass_reward: str | None = None,
        pass_threshold: float | None = None,
        timeout: float | None = None,
    ) -> Evaluation:
        """Run held-out prompts on one policy version, and return their groups, failures and metrics.

        The jobs are not paced, and never reach `results`. A prompt that fails costs only itself.

        Args:
            prompts: Each is a prompt, or a dict with `prompt` and any of these keywords of `submit`: `meta`,
                `id`, `sampling`, `images` and the chat's options. The default id is its position.
            sampling: For the prompts that have none of their own.
            stages: The stages to visit, as for `submit`.
            version: What `publish` returned. If a later version replaces it before the last token is sampled,
                `VersionUnavailable` is raised. The default is the latest, even if it is still being written.
                The evaluation then starts again on a later one, twice at most.
            pass_reward: The part of the reward that decides whether a sample passes, for pass@k.
            pass_threshold: The least reward that passes, by default 1. A reward of several parts has a
                pass@k only with one of these two.
            timeout: Seconds after which all jobs are cancelled and `JobTimeout` is raised.
        """
        self._check_open()
        check_stages(stages)
        jobs = held_out_jobs(prompts, sampling)
        run_job = partial(self._run_held_out, stages=stages)
        evaluator = Evaluator(
            VersionRegistry(self._connection), run_job, PassMark(pass_reward, pass_threshold)
        )
        try:
            async with asyncio.timeout(timeout):
                return await evaluator.evaluate(jobs, version)
        except TimeoutError:
            raise JobTimeout(f"the evaluation was cancelled after {timeout} s") from None

    async def submit(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        stages: Sequence[str] | None = None,
        **options: Unpack[JobOptions],
    ) -> str:
        """Queue a job whose outcome goes to `results`, and return its id once Redis has it.

        Args:
            prompt: Token ids, text or chat messages.
            sampling: The sampling parameters.
            stages: The stages to visit, in order. The default is `generate`, or `reference` for a job that
                brings its completions.
            options: See `JobOptions`. An `id` that the run already knows is not run again, and with another
                prompt it raises `InvalidRequest`.
        """
        check_keywords(options, JobOptions.__optional_keys__)
        encoded = await self._encode(prompt, sampling, stages, options)
        await self._streamed.submit(encoded)
        return encoded.id

    def results(
        self,
        groups: int = 1,
        *,
        max_staleness: int | None = None,
        on_stale: Literal["regenerate", "drop"] = "regenerate",
        state: State | Sequence[State] = (),
        timeout: float | None = None,
        until_empty: bool = False,
        save_to: str | Path | None = None,
    ) -> Results:
        """Iterate over the outcomes of submitted jobs, in batches. Commit each batch once it is used.

        Args:
            groups: The number of groups in a batch. A batch also carries the failures that arrived
                meanwhile, and has fewer groups if failures fill it while no more jobs are in flight.
            max_staleness: How many policy versions a group may lag. Generation is paced to match.
            on_stale: Whether a group that lags more is generated again or dropped.
            state: What `state_dict()` returned at the checkpoint: this trainer's, or a list of every rank's.
                Jobs that were committed after it can then be submitted again.
            timeout: Seconds after which a partial batch is returned. An empty one raises `JobTimeout`.
            until_empty: Stop when the run has no jobs left. The last batch may be partial.
            save_to: A folder to which each batch is written before it is returned, for `rollstream view`.
        """
        options = BatchOptions(groups, max_staleness, on_stale, timeout, until_empty)
        saver = BatchSaver(Path(save_to)) if save_to else None
        if not self._consuming:
            # The consumer has its own thread and connection, so that it renews its lease while a training
            # step blocks the caller's event loop.
            shared = self._connection
            connection = Connection(shared.url, shared.run, shared.outage_timeout)
            self._consuming = Consumer(connection, self._lease, self._worker_timeout), LoopThread()
        consumer, thread = self._consuming
        return Results(consumer, thread, options, state, saver)

    async def _run_held_out(
        self, prompt: Prompt, sampling: Sampling | None, stages: Sequence[str], **options: Unpack[JobOptions]
    ) -> Group | Failure:
        id = options["id"] or ""
        try:
            encoded = await self._encode(prompt, sampling, stages, options)
        except InvalidRequest as error:
            return Failure(id, error.code, str(error), options.get("meta") or {})
        outcome = await _decode(await self._evaluated.ask(encoded._replace(id=str(next(self._request_ids)))))
        return replace(outcome, id=id) if isinstance(outcome, Failure) else outcome

    async def _wait_for(self, encoded: EncodedJob, timeout: float | None) -> Group:
        """Run a job and return its group, or raise its error."""
        id = encoded.id
        # In the queue the job has an id of this client's own, so callers need not keep theirs distinct.
        encoded = encoded._replace(id=str(next(self._request_ids)))
        try:
            async with asyncio.timeout(timeout):
                reply = await self._awaited.ask(encoded)
        except TimeoutError:
            raise JobTimeout(f"job {id!r} was cancelled after {timeout} s") from None
        outcome = await _decode(reply)
        if isinstance(outcome, Failure):
            raise outcome.error
        return outcome

    async def _encode(
        self,
        prompt: Prompt,
        sampling: Sampling | None,
        stages: Sequence[str] | None,
        options: Mapping[str, Any],
        allow_final_assistant: bool = False,
    ) -> EncodedJob:
        """Encode a job, unless the pipeline is closed before or meanwhile."""
        await self._encoder.throttle()
        self._check_open()
        encoded = await self._encoder.encode(prompt, sampling, stages, options, allow_final_assistant)
        self._check_open()
        return encoded

    def _check_open(self) -> None:
        if self._closed:
            raise PipelineError("the pipeline was closed")


def _decode(reply: Reply) -> Awaitable[Group | Failure]:
    return run_by_size(decode_outcome, *reply, num_bytes=len(reply.body))
