"""What runs in an episode's own process: the `Episode` that an agent gets, its `once`, and the agent's call.

The process and its worker exchange lists over a `Link`. The worker sends the episode's fields, and answers
each `recall` and `record`. The process ends with `returned`, `raised` or `unavailable`.
"""

import asyncio
import dataclasses
import hashlib
import inspect
import itertools
import json
import os
import random
import signal
import socket
import sys
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from typing import Any
from uuid import UUID

import msgpack
from PIL.Image import Image

from pipeline.protocol import limits
from pipeline.protocol.codec import pack, unpacker
from pipeline.protocol.errors import is_outage
from pipeline.protocol.images import decode_image, image_hash
from pipeline.protocol.samples import Chat
from workers.episodes.images import with_data_urls
from workers.usercode import Link, describe

_KNOWN_BY_TEXT = (os.PathLike, Number, date, time, timedelta, UUID, Enum)

# Without these, the OpenAI Agents SDK uploads each run, and Claude Code reports on its use.
NO_UPLOADS = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}

Agent = Callable[["Episode"], Any]


def call_digest(function: Callable[..., Any], args: Any, kwargs: Any, *, opaque: type) -> str:
    """Return a hash of a call. An argument that is no data, or is an `opaque`, counts by its type alone."""

    def describe(value: Any) -> Any:
        """Stand in for a value that is not JSON. Its `repr` may hold an address, which a replay changes."""
        if isinstance(value, opaque | type):
            return type(value).__qualname__
        if isinstance(value, bytes):
            return value.hex()
        if isinstance(value, Image):
            return [value.size, hashlib.sha256(value.convert("RGBA").tobytes()).hexdigest()]
        if isinstance(value, _KNOWN_BY_TEXT):
            return str(value)
        if isinstance(value, set | frozenset):
            return sorted(map(to_json, value))  # a set's order differs between processes
        if isinstance(value, Mapping):
            return dict(value)
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if hasattr(value, "model_dump"):  # such as an SDK's tool call
            return value.model_dump()
        if hasattr(value, "tolist"):  # an array or a tensor
            return value.tolist()
        return type(value).__qualname__

    def to_json(value: Any) -> str:
        return json.dumps(value, default=describe, skipkeys=True)

    while isinstance(function, partial):
        args = (*function.args, *args)
        kwargs = function.keywords | kwargs
        function = function.func
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return hashlib.sha256(to_json([name, args, kwargs]).encode()).hexdigest()[:32]


class _Worker:
    """The worker, as the process sees it. Any thread may call it."""

    def __init__(self, sock: socket.socket) -> None:
        self.link = Link(sock, blocking=True)
        self._pid = os.getpid()
        self._numbers = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._messages = self._read()
        self.fields: dict[str, Any] = next(self._messages)
        threading.Thread(target=self._deliver_answers, daemon=True).start()

    def call(self, kind: str, *arguments: Any) -> "Future[Any]":
        if os.getpid() != self._pid:  # the answer would go to the parent
            raise RuntimeError("once works only in the episode's own process, and not in one that it forks")
        number = next(self._numbers)
        answer = self._pending[number] = Future()
        answer.set_running_or_notify_cancel()  # so that a caller that gives up cannot cancel it
        self.link.send([kind, number, *arguments])
        return answer

    def _read(self) -> Iterator[Any]:
        try:
            yield from self.link
        finally:
            os.killpg(0, signal.SIGKILL)  # the worker is gone, or is done with this episode

    def _deliver_answers(self) -> None:
        for number, answer in self._messages:
            self._pending.pop(number).set_result(answer)


@dataclass
class Episode:
    """One run of an agent on one prompt. `base_url`, `api_key` and `model` are for an OpenAI client."""

    base_url: str
    api_key: str = field(repr=False)
    model: str
    messages: Chat
    """The prompt as a chat, with its images as data URLs. The agent may change the list."""
    tools: list[dict[str, Any]] | None
    """The job's tools, if it has any. A request has only the tools that it lists itself."""
    meta: dict[str, Any]
    index: int
    """Which of the group's samples this is."""
    seed: int
    """The job's seed. All episodes of a group have the same."""
    max_turns: int
    _files: list[bytes] = field(repr=False)  # of the prompt's images
    _worker: _Worker = field(repr=False)
    _calls: Counter[str] = field(default_factory=Counter, repr=False)
    _calls_lock: threading.Lock = field(default_factory=threading.Lock, repr=False)
    _coroutines: list[Coroutine[Any, Any, Any]] = field(default_factory=list, repr=False)  # from `once`

    @cached_property
    def images(self) -> list[Image]:
        """The prompt's pictures, in order."""
        return [decode_image(file) for file in self._files]

    @property
    def env(self) -> dict[str, str]:
        """The variables that point OpenAI's and Anthropic's SDKs and command-line agents at this episode.

        They are not in `os.environ`, where they would turn a call to a judge into a turn of the policy.
        """
        return {
            **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], self.base_url),
            "ANTHROPIC_BASE_URL": self.base_url.removesuffix("/v1"),
            **dict.fromkeys(["OPENAI_API_KEY", "CODEX_API_KEY", "ANTHROPIC_API_KEY"], self.api_key),
            # Any name will do. From some, clients would infer a provider or settings.
            **dict.fromkeys(["OPENAI_MODEL", "OPENAI_DEFAULT_MODEL", "ANTHROPIC_MODEL"], "policy"),
            "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # a line of the system prompt that changes every turn
            **{name: os.environ.get(name, value) for name, value in NO_UPLOADS.items()},
        }

    def once(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` and save its result, or return the result that an earlier attempt saved.

        Await it in async code. The result must be plain data. An exception is not saved.
        """
        key = self._key(function, args, kwargs)
        if _in_event_loop():
            coroutine = self._once_async(key, function, args, kwargs)
            self._coroutines.append(coroutine)
            return coroutine
        saved = self._worker.call("recall", key).result()
        if saved is None:
            saved = _pack_result(_wait_if_async(function(*args, **kwargs)))
            self._worker.call("record", key, saved).result()
        return _unpack_result(saved)

    async def _once_async(self, key: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        saved = await asyncio.wrap_future(self._worker.call("recall", key))
        if saved is None:
            result = function(*args, **kwargs)
            saved = _pack_result(await result if inspect.isawaitable(result) else result)
            await asyncio.wrap_future(self._worker.call("record", key, saved))
        return _unpack_result(saved)

    def _check_awaited(self) -> None:
        """Raise if the agent took the coroutine that `once` returned for its tool's result."""
        if any(inspect.getcoroutinestate(one) == inspect.CORO_CREATED for one in self._coroutines):
            raise RuntimeError("a call of once in async code was never awaited, so its function did not run")

    def _key(self, function: Callable[..., Any], args: Any, kwargs: Any) -> str:
        """Name a call by its function, its arguments, and how many equal calls came before it."""
        digest = call_digest(function, args, kwargs, opaque=Episode)  # a replay has another URL and key
        with self._calls_lock:
            self._calls[digest] += 1
            return f"{digest}/{self._calls[digest]}"


def run_episode(agent: Agent, sock: socket.socket) -> None:
    """Run the agent on the episode that the worker sends, and tell the worker how it ended."""
    worker = _Worker(sock)
    episode = Episode(**worker.fields, _worker=worker)
    episode.messages = with_data_urls(episode.messages, {image_hash(file): file for file in episode._files})
    _seed_global_generators(episode)
    outcome: tuple[str, Any]
    try:
        reward = _check_reward(_wait_if_async(agent(episode)))
        episode._check_awaited()
        outcome = "returned", reward
    except BaseException as error:
        outcome = "unavailable" if is_outage(error) else "raised", describe(error)
    sys.stdout.flush()  # the worker kills the process as soon as it has the outcome
    sys.stderr.flush()
    worker.link.send(outcome)


def _seed_global_generators(episode: Episode) -> None:
    """Give each episode its own random numbers, and the same ones in a replay."""
    random.seed(f"{episode.seed} {episode.index}")
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed([episode.seed >> 32, episode.seed & 0xFFFFFFFF, episode.index])
    if torch := sys.modules.get("torch"):
        torch.manual_seed(random.Random(f"torch {episode.seed} {episode.index}").getrandbits(63))


def _check_reward(reward: Any) -> float | dict[str, float] | None:
    if reward is None:
        return None
    if isinstance(reward, Mapping):
        if "score" in reward:  # the other values are only logged, and need not be numbers
            reward = {
                key: part for key, part in reward.items() if key == "score" or hasattr(part, "__float__")
            }
        return {str(name): _check_number(part) for name, part in reward.items()} or None
    return _check_number(reward)


def _check_number(value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"the agent must return a number, a dict of numbers or None, not {value!r:.80}")
    if not abs(float(value)) <= limits.MAX_FLOAT:
        raise ValueError(f"the agent's reward is {value}, which is not finite in float32")
    return float(value)


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _wait_if_async(result: Any) -> Any:
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def _pack_result(result: Any) -> bytes:
    try:
        packed = pack(result)
        _unpack_result(packed)
    except (TypeError, ValueError, msgpack.UnpackException) as error:
        raise TypeError(f"once can save only plain data, as in JSON, and bytes: {error}") from None
    if len(packed) > limits.MESSAGE_BYTES:
        raise ValueError(f"once got a result of {len(packed):,} bytes; the limit is {limits.MESSAGE_BYTES:,}")
    return packed


def _unpack_result(packed: bytes) -> Any:
    """Unpack a result. The first attempt gets it this way too, so that it sees what a replay would."""
    reader = unpacker()
    reader.feed(packed)
    return reader.unpack()
