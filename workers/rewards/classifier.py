"""A sequence classifier as a source of rewards: `--reward model:PATH`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from pipeline.config import WorkerConfig
from pipeline.protocol.errors import InvalidRequest, ModelRefused
from pipeline.protocol.images import chat_image_hashes
from pipeline.protocol.limits import MAX_FLOAT
from pipeline.protocol.messages import Group
from pipeline.protocol.samples import DEFAULT_CHAT_OPTIONS, Chat, Sample
from workers.engine.model_thread import ModelThread, OutOfMemory, StepSize, detect_out_of_memory
from workers.model.checkpoint import architecture
from workers.model.classifier import Classifier
from workers.model.devices import loading_within_share
from workers.rewards.grades import NO_TEXT, Grade
from workers.text.chat import ChatRenderer, normalize
from workers.text.protocol import check_text_size
from workers.text.tokenizer import has_vocabulary, load_tokenizer

_DEFAULT_STEP_TOKENS = 8192


@dataclass(frozen=True)
class _Request:
    ids: list[int]
    grade: asyncio.Future[Grade]


class ClassifierSource:
    """Scores the samples of all the groups that the worker holds, in batches of similar length."""

    max_jobs = 64
    pointwise = True

    def __init__(self, name: str, worker: WorkerConfig) -> None:
        """Load the model. A batch has at most `step_tokens` with its padding; a longer sample runs alone."""
        config = architecture.load_config(name)
        self.digest = architecture.fingerprint(config) or ""
        self._thread = ModelThread(worker.threads, worker.stall_timeout)
        with loading_within_share(worker.device, worker.memory_share):
            self._model = self._thread.thread.submit(Classifier, config, worker.device, worker.dtype).result()
        self._encoder = _Encoder(config)
        self._encoder_thread = ThreadPoolExecutor(1, "tokenizer")
        self._step_size = StepSize(worker.step_tokens or _DEFAULT_STEP_TOKENS)
        self._waiting: asyncio.Queue[_Request] = asyncio.Queue()

    async def grade(self, job: Group, samples: list[Sample]) -> list[Grade]:
        return await asyncio.gather(*(self._grade(job, sample) for sample in samples))

    async def run(self) -> None:
        while True:
            requests = [await self._waiting.get()]
            requests += [self._waiting.get_nowait() for _ in range(self._waiting.qsize())]
            requests.sort(key=lambda request: len(request.ids), reverse=True)
            while requests := [request for request in requests if not request.grade.done()]:
                size = max(1, self._step_size.limit // len(requests[0].ids)) if self._model.can_pad else 1
                await self._run_batch(requests[:size])

    async def _grade(self, job: Group, sample: Sample) -> Grade:
        loop = asyncio.get_running_loop()
        try:
            ids = await loop.run_in_executor(self._encoder_thread, self._encoder.encode, job, sample)
        except InvalidRequest as error:
            return Grade(error=str(error))
        request = _Request(ids, loop.create_future())
        self._waiting.put_nowait(request)
        return await request.grade

    async def _run_batch(self, batch: list[_Request]) -> None:
        """Grade a batch, or else lower the budget so that the next one is half its size."""
        try:
            grades = await self._thread.call(self._score, [request.ids for request in batch])
            self._step_size.step_succeeded()
        except OutOfMemory:
            longest = len(batch[0].ids)
            if len(batch) > 1:
                self._step_size.step_failed(len(batch) * longest)
                return
            grades = [Grade(error=f"the reward model ran out of memory on {longest} tokens")]
        for request, grade in zip(batch, grades, strict=True):
            if not request.grade.done():  # its job may have been cancelled
                request.grade.set_result(grade)

    def _score(self, sequences: list[list[int]]) -> list[Grade]:
        with detect_out_of_memory():
            scores = self._model.score(sequences)
        not_finite = Grade(error="the reward model gave NaN or infinity")
        return [Grade(score) if abs(score) <= MAX_FLOAT else not_finite for score in scores]


class _Encoder:
    """Encodes a prompt and its completion with the classifier's own tokenizer and chat template."""

    def __init__(self, config: Any) -> None:
        name = config.name_or_path
        try:
            self._tokenizer = load_tokenizer(config)
        except Exception as error:
            reason = architecture.one_line(error)
            raise ModelRefused(f"cannot load the tokenizer of {name}: {reason}") from error
        if not has_vocabulary(self._tokenizer):
            raise ModelRefused(f"cannot load the tokenizer of {name}: its folder has no tokenizer files")
        self._chat = ChatRenderer(self._tokenizer, name)
        self._name = name
        self._reads_cls_token = self._tokenizer.cls_token is not None  # as BERT does
        self._max_length = architecture.max_model_len(config)
        if self._reads_cls_token:  # RoBERTa's config counts two positions that no token can have
            self._max_length = min(self._max_length, self._tokenizer.model_max_length)

    def encode(self, job: Group, sample: Sample) -> list[int]:
        """Return a sample's ids, or raise `InvalidRequest`. Nothing is cut: the answer is at the end."""
        if job.image_hashes or sample.image_hashes or chat_image_hashes(sample.messages or []):
            raise InvalidRequest(
                f"the reward model {self._name} is given only text, so it cannot grade images"
            )
        whole = _whole(job, sample)
        if isinstance(whole, str):
            text, add_special_tokens = whole, self._reads_cls_token
        elif self._tokenizer.chat_template:
            text, add_special_tokens = self._chat.render(whole, DEFAULT_CHAT_OPTIONS, False), False
        else:
            raise InvalidRequest(f"the reward model {self._name} has no chat template, so it reads only text")
        encode = partial(self._tokenizer.encode, verbose=False)
        check_text_size(partial(encode, add_special_tokens=False), text, self._max_length)
        ids = list(encode(text, add_special_tokens=add_special_tokens))
        if not 0 < len(ids) <= self._max_length:
            raise InvalidRequest(
                f"the prompt and the sample have {len(ids)} tokens, "
                f"and the reward model takes 1 to {self._max_length}"
            )
        return ids


def _whole(job: Group, sample: Sample) -> str | Chat:
    """Return the prompt followed by the sample."""
    if sample.messages is not None:
        return sample.messages
    if sample.text is None:
        raise InvalidRequest(NO_TEXT)
    if job.prompt is None:
        raise InvalidRequest("a reward model has its own tokenizer, so it needs the prompt as text or chat")
    if isinstance(job.prompt, str):
        return job.prompt + sample.text
    if job.continue_final_message:
        *earlier, last = normalize(job.prompt)
        return [*earlier, {**last, "content": last["content"] + sample.text}]
    return [*job.prompt, {"role": "assistant", "content": sample.text}]
