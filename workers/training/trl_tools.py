"""Plays the rollouts of a TRL trainer that has tools or environments, token for token as its own loop would.

TRL expects plain tools to run on the trainer's thread, one at a time. So each rollout is a generator that
runs on that thread and yields the futures that it waits for. No rollout waits for another one's turn.
"""

import uuid
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from pipeline import Group, PromptTooLong, Sample
from pipeline.protocol.chat import ChatOptions, content_text
from pipeline.protocol.samples import Chat
from pipeline.runtime.extras import require
from workers.episodes.environment import error_result, is_parts
from workers.text.protocol import TokenizerLike, check_text_size
from workers.training import trl_internals

Steps = Generator[Future[Any], None, None]
StartTurn = Callable[[list[int], int, str], Future[Group]]  # takes a prompt, `max_tokens` and a session


class ToolRollout:
    """Rollout `index` of a batch: the model calls tools until it calls none, or reaches a limit."""

    def __init__(self, trainer: Any, index: int, tokenizer: TokenizerLike, options: ChatOptions) -> None:
        self.prompt_ids: list[int] = []
        self.completion_ids: list[int] = []
        self.logprobs: list[float] = []
        self.env_mask: list[int] = []  # 1 on the tokens that the policy sampled
        self.completion: Chat = []  # the messages after the prompt, for reward functions
        self.num_calls = 0
        self.num_failures = 0
        self._trainer = trainer
        self._index = index
        self._tokenizer = tokenizer
        self._options = options

    def play(self, messages: Chat, start_turn: StartTurn) -> Steps:
        """Run the rollout, for `run_together`."""
        session = uuid.uuid4().hex
        self.prompt_ids = self._tokenizer.encode_prompt(messages, self._options)
        context = self._tokenizer.max_model_len
        max_tokens = self._trainer.args.max_completion_length or context
        num_rounds = 0
        while len(self.completion_ids) < max_tokens:
            prompt_ids = self.prompt_ids + self.completion_ids
            yield (turn := start_turn(prompt_ids, max_tokens - len(self.completion_ids), session))
            [sample] = turn.result().samples
            self._extend(sample.token_ids, sample.logprobs)
            self.completion.append(reply := self._parse(prompt_ids, sample))
            if not reply.get("tool_calls") or num_rounds >= self._trainer.max_tool_calling_iterations:
                return
            num_rounds += 1

            results: Chat = []
            yield from self._call_tools(reply["tool_calls"], results)
            shown = with_text_content(results)
            try:
                check_text_size(self._tokenizer.encode, "".join(one["content"] for one in shown), context)
            except PromptTooLong:
                return
            ids = trl_internals.tool_result_ids(self._trainer, shown)
            length = len(self.completion_ids) + len(ids)
            if length > max_tokens or len(self.prompt_ids) + length >= context:
                return
            self._extend(ids)
            self.completion += results

    def _extend(self, ids: list[int], logprobs: list[float] | None = None) -> None:
        """Add tokens to the completion. Those without `logprobs` were not sampled."""
        self.completion_ids += ids
        self.logprobs += logprobs or [0.0] * len(ids)
        self.env_mask += [int(logprobs is not None)] * len(ids)

    def _parse(self, prompt_ids: list[int], sample: Sample) -> dict[str, Any]:
        """Parse a reply as TRL does, so that reward functions get messages in the form that they know."""
        parse_response = require("trl.chat_template_utils", "trl").parse_response
        tokenizer = trl_internals.tokenizer_of(self._trainer)
        reply: dict[str, Any] = parse_response(
            tokenizer, sample.token_ids, prefix=prompt_ids, tools=self._options.tools
        )
        calls = reply.get("tool_calls") or []
        if all(map(_is_well_formed, calls)):
            return reply
        return {"role": "assistant", "content": sample.text or ""}

    def _call_tools(self, calls: list[dict[str, Any]], results: Chat) -> Steps:
        """Add a message to `results` for each call. Raises if a tool meets an outage."""
        functions = [call["function"] for call in calls]
        running = trl_internals.start_tools(self._trainer, self._index, functions)
        for function, future in zip(functions, running, strict=True):
            yield future
            error = future.exception()
            self.num_calls += 1
            self.num_failures += error is not None
            result = future.result() if error is None else error_result(error)
            content = result if is_parts(result) else str(result)
            results.append({"role": "tool", "name": function["name"], "content": content})


def with_text_content(messages: Chat) -> Chat:
    """Return messages with their content parts joined, as a template joins them. Images are refused."""
    return [
        {**one, "content": content_text(one["content"])} if is_parts(one.get("content")) else one
        for one in messages
    ]


def run_together(rollouts: Iterable[Steps]) -> None:
    """Run generators to their ends on this thread, and resume each when the future that it yields is done."""
    ready: SimpleQueue[Steps] = SimpleQueue()
    waiting: dict[Steps, Future[Any]] = {}

    def resume(steps: Steps) -> None:
        waiting.pop(steps, None)
        if (future := next(steps, None)) is not None:
            waiting[steps] = future
            future.add_done_callback(partial(wake, steps))

    def wake(steps: Steps, _: Future[Any]) -> None:
        ready.put(steps)

    try:
        for steps in rollouts:
            resume(steps)
        while waiting:
            resume(ready.get())
    finally:
        for future in waiting.values():
            future.cancel()


def _is_well_formed(call: Any) -> bool:
    match call:
        case {"function": {"name": str(name), "arguments": dict()}}:
            return bool(name)
    return False
