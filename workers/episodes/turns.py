"""Answers an episode's requests: from its saved turns where it has them, and else by generating.

A request is known by its content and by how many equal ones came before it, and not by its place among the
others. So an agent that sends several at once is replayed in any order, and samples with the same seeds.
"""

import asyncio
import hashlib
import json
from dataclasses import dataclass
from typing import Any

from pipeline.client.sessions import Session
from pipeline.gateway.openai_chat import ChatRequest
from pipeline.protocol import limits
from pipeline.protocol.errors import InvalidRequest, PipelineError, TooLarge, WorkerError
from pipeline.protocol.messages import Group, ToolChoice
from pipeline.protocol.samples import DEFAULT_SAMPLING, Chat, ChatOptions, Sample, Sampling
from pipeline.rows import override
from workers.episodes.history import RunningValues
from workers.episodes.images import RequestImages
from workers.episodes.progress import SavedEpisode, SavedTurn
from workers.episodes.recorder import Outcome, Recorder, TurnPrompt
from workers.episodes.tokens import Tokens, encode_chat
from workers.text.chat import normalize
from workers.text.protocol import TokenizerLike
from workers.text.replies import check_tools, parse_reply
from workers.text.template_process import TemplateOverLimit
from workers.text.tool_grammar import constrain_calls
from workers.validation import check_length

MAX_TEXT_BYTES = 64 << 20  # of a request, beside its images

_GENERATE_ATTEMPTS = 3
_FIXED_BY_THE_JOB = ("ignore_eos", "skip_special_tokens")


class GenerationFailed(PipelineError):
    """A turn could not be generated, through no fault of the agent's. The agent is not told."""

    code = "generation_failed"


@dataclass(frozen=True)
class TurnRequest:
    """What decides a turn's prompt and its sample."""

    messages: Chat
    options: ChatOptions
    sampling: Sampling
    tool_choice: ToolChoice | None = None

    @staticmethod
    def of(request: ChatRequest, messages: Chat, job: Group) -> "TurnRequest":
        """Combine an agent's request with its job. `messages` are the request's, with hashes for images.

        The agent may lower `max_tokens` and `thinking_budget`, add stops, and replace the other processors.
        """
        asked = request.sampling()
        given = job.sampling
        if asked.n != 1:
            raise InvalidRequest("n: an episode's request gets one reply; send the request several times")
        if asked.top_logprobs > given.top_logprobs:
            raise InvalidRequest(f"top_logprobs: the job's sampling allows {given.top_logprobs}")
        for name in _FIXED_BY_THE_JOB:
            if getattr(asked, name) not in (getattr(given, name), getattr(DEFAULT_SAMPLING, name)):
                raise InvalidRequest(f"{name}: in an episode, the job's sampling sets it")
        max_tokens = min(given.max_tokens, asked.max_tokens)
        budgets = [one.thinking_budget for one in (given, asked) if one.thinking_budget is not None]
        changes = _processors(asked) | {
            "n": 1,
            "max_tokens": max_tokens,
            "min_tokens": min(asked.min_tokens or given.min_tokens, max_tokens),
            "thinking_budget": min(budgets, default=None),
            "stop": list(dict.fromkeys(given.stop + asked.stop)),
            "stop_token_ids": list(dict.fromkeys(given.stop_token_ids + asked.stop_token_ids)),
        }
        options = request.chat_options.over(job.chat_options)
        if options.processor_kwargs != job.processor_kwargs:  # the trainer knows only the job's
            raise InvalidRequest("mm_processor_kwargs: in an episode, the job's processor_kwargs size images")
        return TurnRequest(messages, options, override(given, changes), request.calls)


class Turns:
    """The turns of one episode, over all of its attempts. A turn's number is its place among the saved."""

    def __init__(
        self, job: Group, index: int, saved: SavedEpisode, *, tokenizer: TokenizerLike, session: Session
    ) -> None:
        self._job = job
        self._index = index
        self._saved = saved
        self._tokenizer = tokenizer
        self._session = session
        self._images = RequestImages(saved.image_files)
        self._recorder = Recorder(tokenizer, self._images.files)
        self._recorder_lock = asyncio.Lock()  # a prompt is built on a thread
        self._numbers = {turn.key: number for number, turn in enumerate(saved.turns)}
        self._min_version = job.min_version
        self._hashes = RunningValues((hashlib.sha256(b"[["), 0), _check_and_hash)
        for turn in saved.turns:
            self._recorder.restore(turn.turn)
            self._note_versions(turn.turn.drawn)

    def read(self, request: ChatRequest) -> tuple[TurnRequest, str]:
        """Check a request. Returns it with a hash of what the agent chose, by which saved turns are named.

        That is the hash of `[messages, options, limits]` as JSON, and then of any other choices. Only new
        messages are checked and hashed.
        """
        messages = self._images.take(request.messages)
        hashed = self._hashes.of(messages)[-1][0].copy()
        turn = TurnRequest.of(request, messages, self._job)
        options = turn.options.tools, turn.options.chat_template_kwargs, turn.options.continue_final_message
        ends = turn.sampling.max_tokens, turn.sampling.stop, turn.sampling.stop_token_ids
        hashed.update(f"], {_as_json(options)}, {_as_json(ends)}]".encode())
        chosen = _processors(turn.sampling)
        if chosen or turn.tool_choice:
            hashed.update(_as_json([chosen, turn.tool_choice and dict(turn.tool_choice)]).encode())
        return turn, hashed.hexdigest()[:32]

    async def count_tokens(self, request: ChatRequest) -> int:
        """Count a prompt's tokens as the tokenizer encodes it. That is no turn."""
        turn, _ = self.read(request)

        def count() -> int:
            text = self._tokenizer.render_chat(turn.messages, turn.options)
            return len(encode_chat(self._tokenizer, text, turn.options, self._images.files, whole=True).ids)

        return await asyncio.to_thread(count)

    def is_saved(self, key: str) -> bool:
        return key in self._numbers

    async def answer(self, request: TurnRequest, key: str) -> int:
        """Return the number of the turn that answers a request, once that turn is saved.

        Raises `InvalidRequest` for a request that is the agent's to mend, and else `GenerationFailed`.
        """
        if key in self._numbers:
            return self._numbers[key]
        async with self._recorder_lock:
            prompt = await asyncio.to_thread(self._prompt, request)
        sampling = await asyncio.to_thread(
            constrain_calls, self._tokenizer, request.sampling, request.options, request.tool_choice
        )
        await self._saved.keep_images({hash: self._images.files[hash] for hash in prompt.tokens.image_hashes})
        sampled = await self._generate(prompt.tokens, self._seeded(sampling, key))
        reply = await asyncio.to_thread(parse_reply, self._tokenizer, prompt.ids, sampled, request.options)
        async with self._recorder_lock:
            turn = self._recorder.record(prompt, sampled, reply)
        self._note_versions(sampled)
        number = self._numbers[key] = len(self._saved.turns)
        await self._saved.add(turn=SavedTurn(key=key, turn=turn, reply=reply if prompt.is_prefill else None))
        return number

    def as_group(self, number: int) -> Group:
        """Return a turn as the group of one sample from which a chat reply is built."""
        saved = self._saved.turns[number]
        reply: dict[str, Any] = saved.reply or saved.turn.new_messages[-1]
        sample = saved.turn.drawn.model_copy(update={"reply": reply})
        prompt_ids = self._recorder.prompt_ids(number)
        return Group.model_construct(id=self._job.id, prompt_ids=prompt_ids, samples=[sample])

    def sample(self, outcome: Outcome, numbers: list[int]) -> Sample:
        """Return the episode that had these turns. The others led to no reward, so they get no loss."""
        recorder = self._recorder if len(numbers) == len(self._numbers) else self._recorder.only(numbers)
        return recorder.sample(outcome)

    def _note_versions(self, sampled: Sample) -> None:
        """Keep later turns from being sampled with older weights than this one."""
        self._min_version = max([self._min_version, *(span.version for span in sampled.versions)])

    def _prompt(self, request: TurnRequest) -> TurnPrompt:
        try:
            prompt = self._recorder.prompt(request.messages, request.options)
        except TemplateOverLimit as error:  # the job chose the template, so the agent cannot mend it
            raise GenerationFailed(str(error)) from None
        check_tools(self._tokenizer, request.options)
        check_length(self._tokenizer.max_model_len, len(prompt.ids), 1)
        return prompt

    def _seeded(self, sampling: Sampling, key: str) -> Sampling:
        digest = hashlib.sha256(f"{self._job.seed} {self._index} {key}".encode()).digest()
        return sampling.model_copy(update={"seed": int.from_bytes(digest[:8]) >> 1})

    async def _generate(self, prompt: Tokens, sampling: Sampling) -> Sample:
        """Sample a reply. A failure that is not the request's is tried again."""
        for _ in range(_GENERATE_ATTEMPTS):
            try:
                return await self._generate_once(prompt, sampling)
            except PipelineError as error:
                # `TooLarge` is about the workers' memory, which the agent cannot know.
                if isinstance(error, InvalidRequest) and not isinstance(error, TooLarge):
                    raise
                problem = f"{error.code}: {error}"
        raise GenerationFailed(f"a turn failed {_GENERATE_ATTEMPTS} times, last with {problem}")

    async def _generate_once(self, prompt: Tokens, sampling: Sampling) -> Sample:
        sampled = await self._session.generate(
            prompt.ids,
            sampling,
            min_version=self._min_version,
            seed_is_random=self._job.seed_is_random,
            image_hashes=prompt.image_hashes,
            image_positions=prompt.image_positions,
            image_files=self._saved.image_files,
            processor_kwargs=self._job.processor_kwargs,
        )
        if self._session.tokenizer != self._tokenizer.fingerprint:
            raise WorkerError("the generate workers have another tokenizer than the episode worker")
        return sampled


def _processors(sampling: Sampling) -> dict[str, Any]:
    return {name: getattr(sampling, name) for name in sampling.processors}


def _check_and_hash(
    before: tuple["hashlib._Hash", int], message: dict[str, Any], index: int
) -> tuple["hashlib._Hash", int]:
    """Refuse a malformed message. Returns the hash and the length of a request's JSON up to its end."""
    limits.check_plain({"messages": [message]}, MAX_TEXT_BYTES)
    normalize([message], index)
    text = ", " * bool(index) + _as_json(message)
    hashed, length = before[0].copy(), before[1] + len(text)
    if length > MAX_TEXT_BYTES:
        raise TooLarge(f"the messages are larger than {MAX_TEXT_BYTES:,} bytes, beside their images")
    hashed.update(text.encode())
    return hashed, length


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=repr)
