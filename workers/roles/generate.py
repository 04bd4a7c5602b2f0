"""The generate role: samples each group from the policy, and keeps the ids of its sessions' turns."""

import asyncio
from array import array
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial

from pipeline.protocol.errors import Requeue
from pipeline.protocol.messages import GenerateJob, SessionHistory, Turn
from pipeline.protocol.progress import ProgressWriter
from pipeline.protocol.samples import Sample
from pipeline.protocol.status import WorkerInfo
from pipeline.runtime.lru import LruCache
from pipeline.runtime.tasks import first_of
from pipeline.serving.role import JobContext, Role
from pipeline.streams.transport.connection import Connection
from workers.engine.protocol import Engine, EngineRequest, ModelInput, TokenOutput
from workers.engine.samples import SampleWriter
from workers.engine.stop import StopChecker, TextStream
from workers.text.replies import Reply, ReplyStream, check_tools, parse_reply
from workers.text.response_templates import opens_thinking
from workers.text.tool_grammar import constrain_calls
from workers.validation import encode_prompt, prepare, prompt_input, text_settings
from workers.weights.watcher import WeightWatcher

_PREFIX_STORE_TOKENS = 1 << 25  # 128 MiB
_SESSION_TOKENS = 256  # what a session counts as beside its ids, so that short ones are bounded too

_TAG_TOKENS = 32  # the end of a prompt, in which an opening tag is looked for


class PrefixStore:
    """Keeps the histories of the sessions that had a turn here most recently."""

    def __init__(self, max_tokens: int = _PREFIX_STORE_TOKENS) -> None:
        self._histories = LruCache[str, SessionHistory](
            max_tokens, lambda one: one.num_tokens + _SESSION_TOKENS
        )

    async def run_turn(
        self, job: GenerateJob, turn: Turn, generate: Callable[[GenerateJob], Awaitable[GenerateJob]]
    ) -> GenerateJob:
        """Call `generate` on the job with its whole prompt. Returns the result without it, or a miss."""
        prefix = self._history_of(turn.session).prefix_of(turn)
        if prefix is None:
            turn.missed = True
        else:
            ids = prefix + array("i", job.prompt_ids)
            job.prompt_ids = ids.tolist()
            job = await generate(job)
            history = self._history_of(turn.session)  # other turns may have changed or evicted it
            history.add(ids + array("i", job.samples[0].token_ids))
            self._histories.put(turn.session, history)
        return job.model_copy(update={"prompt_ids": []})

    def _history_of(self, session: str) -> SessionHistory:
        return self._histories.get(session, touch=False) or SessionHistory(session)


class Generate(Role[GenerateJob]):
    """Fills a group's samples with an engine's tokens. With a connection, it follows published weights."""

    stage = "generate"
    job_type = GenerateJob

    def __init__(self, engine: Engine, connection: Connection | None = None) -> None:
        self._engine = engine
        self._prefixes = PrefixStore()
        self._decoding: dict[JobContext, GenerateJob] = {}  # the jobs that have had a token from this worker
        self._num_preparing = 0  # jobs that are being resumed or encoded, which the engine does not count yet
        self._text_settings = text_settings(engine.tokenizer)
        self._weights = None
        if connection:
            self._weights = WeightWatcher(
                connection, engine.skeleton, engine.swap, lambda: engine.server_dtype
            )

    @property
    def version(self) -> int:
        return self._engine.version

    async def handle(self, job: GenerateJob, context: JobContext) -> GenerateJob:
        if job.parse_replies and job.tools:  # first, since the samples' columns follow the sampling
            job.sampling = constrain_calls(
                self._engine.tokenizer, job.sampling, job.chat_options, job.tool_choice
            )
        with self._preparing():
            saved = bytes(context.journal)
            progress = await asyncio.to_thread(self.resume, job, saved) if saved else self.resume(job, saved)
        context.collect = progress.next_record
        context.stream = job.watcher
        complete = partial(self._complete, context=context)
        if job.turn:
            result = await self._prefixes.run_turn(job, job.turn, complete)
            context.undone = "the worker lacks the turn's prefix" if job.turn.missed else ""
            return result
        if job.watcher:
            return await first_of(complete(job), _stream(progress, context))
        return await complete(job)

    async def _complete(self, job: GenerateJob, context: JobContext) -> GenerateJob:
        tokenizer = self._engine.tokenizer
        with self._preparing():
            if job.encode_only:
                await encode_prompt(tokenizer, job, job.encode_only)
                return job
            await prepare(tokenizer, job)
            prompt = await prompt_input(tokenizer, job)
        if job.parse_replies:
            check_tools(tokenizer, job.chat_options)
        job.tokenizer = tokenizer.fingerprint
        await self._wait_for_version(job)
        if job.score_prompt is not None:
            job.prompt_scores = await self._engine.score_prompt(prompt, job.score_prompt)
        await self._generate(job, prompt, context)
        stop = StopChecker(tokenizer, job.prompt_ids, job.sampling)
        prompt_end = tokenizer.decode(job.prompt_ids[-_TAG_TOKENS:], after=[], special=True) or ""
        for sample in job.samples:
            sample.text = stop.text(sample.token_ids)
            if opens_thinking(prompt_end):
                sample.starts_in_thinking = True
            if job.parse_replies and tokenizer.response_template(job.chat_template):
                sample.reply = parse_reply(tokenizer, job.prompt_ids, sample, job.chat_options)
        return job

    def resume(self, job: GenerateJob, saved: bytes) -> ProgressWriter:
        """Extend a job by its `saved` records, and return the writer of its next ones."""
        tokenizer = self._engine.tokenizer
        texts: dict[int, TextStream] = {}
        replies: dict[int, ReplyStream] = {}

        def new_text(index: int, sample: Sample, num_sent: int) -> str:
            if index not in texts:
                texts[index] = TextStream(StopChecker(tokenizer, job.prompt_ids, job.sampling), num_sent)
            return texts[index].read(sample.token_ids, finished=bool(sample.finish_reason))

        def new_reply(index: int, sample: Sample, text: str) -> Reply | None:
            if index not in replies:
                replies[index] = ReplyStream(tokenizer, job.prompt_ids, job.chat_options, Sample())
            return replies[index].read(sample, text)

        progress = ProgressWriter(job, saved, new_text, new_reply if job.parse_replies else None)
        for index, sample in enumerate(job.samples if job.parse_replies else []):  # the saved ones
            replies[index] = ReplyStream(tokenizer, job.prompt_ids, job.chat_options, sample)
        return progress

    def batch_size(self, held: int) -> int:
        """Count the unfinished samples. While a job waits for its first token, steps are not typical."""
        if len(self._decoding) < held:
            return 0
        return sum(not sample.finish_reason for job in self._decoding.values() for sample in job.samples)

    def free_slots(self, held: int) -> int:
        return max(self._engine.free_slots() - self._num_preparing, 0) if self._caught_up() else 0

    def session_slots(self) -> int:
        return self._engine.free_slots(cached=True) if self._caught_up() else 0

    async def run(self) -> None:
        if self._weights:
            await first_of(self._engine.run(), self._weights.run())
        else:
            await self._engine.run()

    def report(self) -> WorkerInfo:
        info = self._engine.report() | WorkerInfo(context=self._engine.tokenizer.max_model_len)
        info |= self._text_settings
        return info | self._weights.report() if self._weights else info

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        self._num_preparing += 1
        try:
            yield
        finally:
            self._num_preparing -= 1

    def _caught_up(self) -> bool:
        return not self._weights or self._weights.caught_up

    async def _wait_for_version(self, job: GenerateJob) -> None:
        """Wait until the engine holds the job's `min_version`, and no older one than its saved tokens."""
        if not self._weights:
            return
        saved = [span.version for sample in job.samples for span in sample.versions]
        waited = await self._weights.reach(max([job.min_version, *saved]))
        if waited and not self._engine.free_slots():
            raise Requeue  # waiting jobs take no slot, so more may have gathered here than can start

    async def _generate(self, job: GenerateJob, prompt: ModelInput, context: JobContext) -> None:
        """Extend each unfinished sample in place, so that the worker can save the job at any time."""
        request = EngineRequest(
            prompt=prompt,
            sampling=job.sampling,
            completions={
                index: sample.token_ids
                for index, sample in enumerate(job.samples)
                if not sample.finish_reason
            },
            streaming=job.watcher is not None,
            seed_is_random=job.seed_is_random,
        )
        writers = {index: SampleWriter(job.samples[index]) for index in request.completions}
        try:
            async with aclosing(self._engine.generate(request)) as steps:
                async for outputs in steps:
                    self._decoding[context] = job
                    _add_outputs(writers, outputs)
        finally:
            self._decoding.pop(context, None)


async def _stream(progress: ProgressWriter, context: JobContext) -> None:
    """Save a job often, which sends its tokens to its client. Decoding costs more as the text grows."""
    while True:
        await asyncio.sleep(0.05 + progress.num_tokens / 10_000)
        await context.append(progress.next_record())


def _add_outputs(writers: dict[int, SampleWriter], outputs: list[TokenOutput]) -> None:
    for index, sampled, version, finish_reason, logprobs_kind, kept_kv in outputs:
        writer = writers[index]
        writer.append(sampled, version)
        if finish_reason:
            writer.sample.finish_reason = finish_reason
        if logprobs_kind:
            writer.sample.logprobs_kind = logprobs_kind
        if kept_kv:
            writer.sample.kept_kv = True
