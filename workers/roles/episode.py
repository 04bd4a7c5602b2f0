"""The episode role: runs an agent once for each of a group's samples."""

import asyncio
import logging
import math
import resource
import uuid
from contextlib import suppress

from pipeline.client.sessions import Sessions
from pipeline.config import WorkerConfig
from pipeline.inputs.vocabulary import load_vocabulary
from pipeline.protocol.codec import run_by_size
from pipeline.protocol.errors import InvalidRequest, ModelRefused, Unavailable, WorkerError
from pipeline.protocol.image_sources import take_images
from pipeline.protocol.messages import GenerateJob, Group
from pipeline.protocol.samples import Sample
from pipeline.protocol.stages import Stage, has_kind
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.tasks import all_of, first_of
from pipeline.serving.role import JobContext, Role
from pipeline.streams.status import read_snapshot
from pipeline.streams.transport.connection import Connection
from workers.engine.stub import ByteTokenizer
from workers.episodes.endpoint import Policy
from workers.episodes.progress import SavedEpisode, read_episodes
from workers.episodes.recorder import share_prompt
from workers.episodes.runner import EpisodeRunner
from workers.text.protocol import TokenizerLike
from workers.text.response_templates import read_response_template
from workers.validation import check_uniform_part, drop_if_uniform, template_digest, text_settings

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_MAX_LOGGED_ERRORS = 5


class Episodes(Role[Group]):
    """Fills a group's samples with episodes. Their turns are jobs for the run's generate workers."""

    job_type = Group

    def __init__(self, connection: Connection, config: WorkerConfig) -> None:
        """Load the agent. The tokenizer is that of `--model`, or else of the generate workers' model."""
        if not config.agent:
            raise InvalidRequest("an episode worker needs --agent")
        _raise_open_file_limit()
        self.stage = str(Stage("episode", config.name))
        self._agent = config.agent
        self._connection = connection
        self._model = config.model
        self._response_template = (
            read_response_template(config.response_template) if config.response_template else None
        )
        self._runner = EpisodeRunner(config.agent, config)
        self._sessions = Sessions(connection)
        self._policy: Policy | None = None
        self._max_episodes = config.max_episodes
        self._group_size = config.max_episodes  # of the latest job; until there is one, it takes one job
        self._num_jobs = 0
        self._num_episodes = 0  # the unfinished ones of those jobs
        self._num_errors = 0

    async def handle(self, job: Group, context: JobContext) -> Group:
        assert self._policy  # it takes no job before
        _check_job(job)
        if isinstance(job.prompt, str) and job.image_hashes:  # only a chat says where its images go
            chat = [{"role": "user", "content": job.prompt}]
            job.prompt, _ = await asyncio.to_thread(take_images, chat, job.image_files_of(), folder=None)
        episodes = await run_by_size(read_episodes, context, job.sampling.n, num_bytes=len(context.journal))
        progress = sum(map(self._runner.count_progress, episodes))
        self._group_size = len(episodes)
        name = uuid.uuid4().hex
        self._num_jobs += 1
        try:
            job.samples = await all_of(
                *(self._play(job, index, saved, self._policy, name) for index, saved in enumerate(episodes))
            )
        finally:
            self._num_jobs -= 1
        unfinished = [one.error for one, saved in zip(job.samples, episodes, strict=True) if not saved.end]
        if errors := [error for error in unfinished if error]:
            outage = next((Unavailable(one.message) for one in errors if one.code == Unavailable.code), None)
            progressed = sum(map(self._runner.count_progress, episodes)) > progress
            await context.try_elsewhere(outage or WorkerError(errors[0].message), progressed=progressed)
            if outage:
                raise outage
        self._log_errors(job)
        if all(sample.error for sample in job.samples):  # no sibling to be compared with
            job.samples = [
                Sample(loss_mask=[], messages=one.messages, error=one.error) for one in job.samples
            ]
        shared = await asyncio.to_thread(share_prompt, job.samples)
        job.prompt_ids = shared.ids
        job.image_hashes, job.image_positions = shared.image_hashes, shared.image_positions
        job.tokenizer = self._policy.tokenizer.fingerprint
        is_graded = all(one.reward is not None or one.error for one in job.samples)
        if is_graded and not has_kind(job.stages, "reward"):
            check_uniform_part(job)
            drop_if_uniform(job)
        return job

    def free_slots(self, held: int) -> int:
        """Count the jobs that would fill the free processes. A job that has not begun counts as typical."""
        if not self._policy:
            return 0
        episodes = self._num_episodes + (held - self._num_jobs) * self._group_size
        return math.ceil((self._max_episodes - episodes) / self._group_size)

    async def run(self) -> None:
        try:
            await first_of(self._runner.run(), self._load_policy())
        finally:
            await self._sessions.close()

    def report(self) -> WorkerInfo:
        info = WorkerInfo(
            model=self._agent,
            agent_digest=self._runner.digest,
            response_template=template_digest(self._response_template),
        )
        if not self._policy:
            return info | WorkerInfo(
                problem="it waits for a generate worker's tokenizer", problem_kind="waiting"
            )
        return info | WorkerInfo(tokenizer=self._policy.tokenizer.fingerprint)

    async def _play(self, job: Group, index: int, saved: SavedEpisode, policy: Policy, name: str) -> Sample:
        session = self._sessions.open(f"{name}/{index}", group=name)
        self._num_episodes += 1
        try:
            return await self._runner.play(job, index, saved, policy, session)
        finally:
            self._num_episodes -= 1

    def _log_errors(self, job: Group) -> None:
        for index, sample in enumerate(job.samples):
            if sample.error and self._num_errors < _MAX_LOGGED_ERRORS:
                self._num_errors += 1
                log.warning("episode %d of job %r failed: %r", index, job.id, sample.error.message)

    async def _load_policy(self) -> None:
        """Load the tokenizer of the model that the run serves, and then wait for ever."""
        tokenizer = await asyncio.to_thread(_load_tokenizer, self._model) if self._model else None
        served = await self._wait_for_generate_worker()
        name = served.model or ""
        if served.engine == "stub":
            tokenizer = ByteTokenizer()
        elif not tokenizer:
            tokenizer = await asyncio.to_thread(_load_tokenizer, name)
        if tokenizer.fingerprint != served.tokenizer:
            raise ModelRefused(f"{self._model} has another tokenizer than {name}, which this run serves")
        if self._response_template:
            tokenizer.use_response_template(self._response_template)
        ours = text_settings(tokenizer)
        for field in ("chat_template", "stop_tokens"):
            if getattr(served, field) not in (None, getattr(ours, field)):
                raise ModelRefused(
                    f"{self._model or name} here differs from {name}, which this run serves, in its "
                    f"{field.replace('_', ' ')}; give a chat template of your own with --chat-template"
                )
        vocabulary = (
            await asyncio.to_thread(load_vocabulary, self._model or name) if served.tokenizer else None
        )
        self._policy = Policy(name, tokenizer, vocabulary)
        await asyncio.Future()

    async def _wait_for_generate_worker(self) -> WorkerInfo:
        while True:
            for info in (await read_snapshot(self._connection, ["generate"], brief=True)).workers("generate"):
                if info.engine:
                    return info
            await asyncio.sleep(_POLL_SECONDS)


def _check_job(job: Group) -> None:
    if not job.prompt:
        raise InvalidRequest("an episode's prompt is text or a chat, as an agent cannot read token ids")
    if job.continue_final_message:
        raise InvalidRequest("continue_final_message: in an episode, the agent's request sets it")
    if isinstance(job, GenerateJob) and (job.score_prompt is not None or job.watcher):
        raise InvalidRequest("an episode cannot be streamed, and its prompt cannot be scored")


def _load_tokenizer(model: str) -> TokenizerLike:
    from workers.text.tokenizer import Tokenizer  # imports transformers

    try:
        return Tokenizer(model)
    except InvalidRequest as error:
        raise ModelRefused(f"an episode worker needs the policy's tokenizer, by --model: {error}") from None


def _raise_open_file_limit() -> None:
    """Allow as many open files as the system does. Each episode holds two sockets or more."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
