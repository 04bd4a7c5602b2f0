"""An engine with no model and no torch, for testing a trainer or the queue.

Ids are bytes. Like a GPU, it takes the same time for a step however many samples are in it.
A token and its logprob are functions of the seed, the prompt and its images, the sample and the position.
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.images import ImageFiles, chat_image_hashes, is_image_part
from pipeline.protocol.samples import DEFAULT_CHAT_OPTIONS, Chat, ChatOptions, Sample, Sampling
from pipeline.protocol.status import WorkerInfo
from workers.engine.protocol import EngineRequest, ModelInput, TokenOutput, TokenStream
from workers.engine.samples import SampledToken, SampleWriter, new_sample, refuse_processors, rng_keys
from workers.engine.stop import StopChecker
from workers.text.chat import normalize
from workers.text.images import Images, Layout, ProcessorKwargs, image_mark, read_picture
from workers.text.protocol import ImageSpan, TokenizerLike, TokenTexts
from workers.text.response_templates import ResponseTemplate

_ALPHABET = b"abcdefghijklmnopqrstuvwxyz 0123456789"

Step = Callable[[], bool]  # does one step of a request, and returns whether the request has finished


class _Request(NamedTuple):
    """How many samples a request began with, and those that still take a slot."""

    num_samples: int
    unfinished: Sized


class _ByteImages(Images):
    """Gives each picture the same four placeholders, so that only its span tells it from another."""

    image_token = "<image>"
    placeholder_ids = frozenset([0])

    def _new_layout(self, key: bytes, file: bytes, kwargs: ProcessorKwargs) -> Layout:
        read_picture(file)
        return Layout("\0" * 4, [0] * 4)

    def _tokenize(self, text: str, whole: bool = False) -> list[int]:
        return list(text.encode())


class ByteTokenizer:
    """A `TokenizerLike` whose ids are the bytes of UTF-8."""

    def __init__(self) -> None:
        self.vocab_size = 2**31
        self.max_model_len = 1 << 20
        self.stop_ids: set[int] = set()
        self.fingerprint: str | None = None
        self.template_fingerprint: str | None = None
        self.token_texts = TokenTexts(lambda token: self.decode([token], after=[]))
        self.images: Images = _ByteImages(lambda: None, "the stub engine", self.max_model_len)
        self._response_template: ResponseTemplate | None = None

    def encode_prompt(
        self, prompt: str | Chat, options: ChatOptions = DEFAULT_CHAT_OPTIONS, files: ImageFiles | None = None
    ) -> list[int]:
        text = prompt if isinstance(prompt, str) else self.render_chat(prompt, options)
        return self.images.expand(text, files, options.processor_kwargs)[0] if files else self.encode(text)

    def render_chat(self, messages: Chat, options: ChatOptions, add_generation_prompt: bool = True) -> str:
        """Write a line for each turn, and one before them for each option that a template would read."""
        normalize(messages)  # refuses video and audio, as a model's tokenizer does
        shown = {"tools": options.tools, **(options.chat_template_kwargs or {})}
        lines = [f"{name}: {json.dumps(value)}\n" for name, value in shown.items() if value is not None]
        for turn in messages:
            calls = json.dumps(turn["tool_calls"]) if turn.get("tool_calls") else ""
            # No generation prompt opens a reply, so it has no label, and an episode's history only grows.
            label = "" if turn["role"] == "assistant" else f"{turn['role']}: "
            content = turn.get("content") or ""
            if chat_image_hashes([turn]):
                content = "".join(map(_part_text, turn["content"]))
            lines.append(f"{label}{content}{calls}\n")
        text = "".join(lines)
        return text.removesuffix("\n") if add_generation_prompt and options.continue_final_message else text

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int], after: list[int], special: bool = False) -> str:
        return bytes(id % 256 for id in ids).decode(errors="replace")

    def definition(self) -> tuple[str, int]:
        raise InvalidRequest("the stub engine has no tokenizer to build a grammar on")

    def response_template(self, chat_template: str | None = None) -> ResponseTemplate | None:
        return self._response_template

    def use_response_template(self, template: ResponseTemplate) -> None:
        self._response_template = template


def _part_text(part: dict[str, Any]) -> str:
    return image_mark(part["sha256"]) if is_image_part(part) else part["text"]


def token_at(rng_key: int, position: int) -> int:
    """Return the token that the stub samples at this position of a sample."""
    return _ALPHABET[hash((rng_key, position)) % len(_ALPHABET)]


def logprob_of(token: int) -> float:
    """Return the logprob that the stub gives this token, wherever it stands."""
    return -(token % 16 + 1) / 4


def _sampled(token: int, top_logprobs: int) -> SampledToken:
    top_ids = list(range(token, token + top_logprobs))
    return SampledToken(token, logprob_of(token), 0.0, top_ids, list(map(logprob_of, top_ids)))


class StubEngine:
    """A `Scorer` that makes up its tokens, one for each sample every `step_seconds`."""

    skeleton: Any = None
    server_dtype = None

    def __init__(self, step_seconds: float = 0.0, max_sequences: int | None = None) -> None:
        self.tokenizer: TokenizerLike = ByteTokenizer()
        self.version = 0
        self.step_seconds = step_seconds
        self._max_sequences = max_sequences or 256
        self._requests: dict[Step, _Request] = {}
        self._has_work = asyncio.Event()
        self._tokens = 0

    async def generate(self, request: EngineRequest) -> AsyncGenerator[list[TokenOutput], None]:
        prompt_ids, sampling = request.prompt.token_ids, request.sampling
        refuse_processors(sampling, "the stub engine")
        stop = StopChecker(self.tokenizer, prompt_ids, sampling)
        unfinished = {index: list(completion) for index, completion in request.completions.items()}
        seen = [*prompt_ids, *b"".join(image.key for image in request.prompt.images)]
        keys = dict(zip(unfinished, rng_keys(sampling.seed, seen, unfinished), strict=True))
        stream = TokenStream(len(unfinished))

        def step() -> bool:
            for index, completion in list(unfinished.items()):
                completion.append(token_at(keys[index], len(completion)))
                finish_reason = stop.finish_reason(completion)
                sampled = _sampled(completion[-1], sampling.top_logprobs)
                stream.put(TokenOutput(index, sampled, self.version, finish_reason))
                self._tokens += 1
                if finish_reason:
                    del unfinished[index]
            return not unfinished

        with self._running(step, unfinished):
            while not stream.exhausted:
                yield await stream.get()

    async def score(
        self,
        prompt: ModelInput,
        completions: list[list[int]],
        sampling: Sampling,
        images: list[tuple[ImageSpan, ...]] | None = None,
    ) -> list[Sample]:
        stepped = asyncio.Event()

        def step() -> bool:
            stepped.set()
            return True

        with self._running(step, completions):
            await stepped.wait()
        self._tokens += sum(map(len, completions))
        if sampling.top_logprobs:
            return [
                await self.score_prompt(ModelInput([0, *ids]), sampling.top_logprobs) for ids in completions
            ]
        return [Sample(token_ids=ids, logprobs=list(map(logprob_of, ids))) for ids in completions]

    async def score_prompt(self, prompt: ModelInput, top_logprobs: int) -> Sample:
        scores = SampleWriter(new_sample(Sampling(top_logprobs=top_logprobs)))
        for token in prompt.token_ids[1:]:
            scores.append(_sampled(token, top_logprobs), self.version)
        return scores.sample

    async def swap(
        self, weights: dict[str, Any], changed: set[str], version: int, adapter: Any = None
    ) -> None:
        self.version = version

    def free_slots(self, *, cached: bool = False) -> int:
        """Guess how many requests fit from the largest one so far, and at most double their number."""
        sizes = [request.num_samples for request in self._requests.values()]
        spare = self._max_sequences - sum(len(request.unfinished) for request in self._requests.values())
        if spare <= 0:
            return 0
        return max(1, min(spare // max([1, *sizes]), len(sizes)))

    def report(self) -> WorkerInfo:
        return WorkerInfo(
            engine="stub", model="stub", fingerprint="stub", version=self.version, tokens=self._tokens
        )

    async def run(self) -> None:
        step_end = 0.0
        while True:
            if not self._requests:
                self._has_work.clear()
                await self._has_work.wait()
            batch = list(self._requests)
            # Steps follow each other without a gap, unless the loop has fallen half a step behind.
            step_start = max(step_end, time.monotonic() - self.step_seconds / 2)
            step_end = step_start + self.step_seconds
            await asyncio.sleep(step_end - time.monotonic())
            for step in batch:
                if step in self._requests and step():
                    del self._requests[step]

    @contextmanager
    def _running(self, step: Step, unfinished: Sized) -> Iterator[None]:
        """Call `step` once in each of the engine's steps, until it has finished or the block is left."""
        self._requests[step] = _Request(len(unfinished), unfinished)
        self._has_work.set()
        try:
            yield
        finally:
            self._requests.pop(step, None)
