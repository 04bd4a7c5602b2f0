"""The adapter for TRL: `GRPOTrainer` gets its rollouts from workers, also with tools and environments.

TRL expects plain tools to run on the trainer's thread, one at a time. So each rollout is a generator that
runs on that thread and yields the futures that it waits for. No rollout waits for another one's turn.
"""

import itertools
import random
import uuid
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

from transformers.utils import get_json_schema

from pipeline import Group, InvalidRequest, Pipeline, PromptTooLong, Sample, Sampling
from pipeline.client.blocking import BackgroundPipeline
from pipeline.protocol.images import decode_image
from pipeline.protocol.samples import Chat, ChatOptions
from pipeline.runtime.extras import require
from pipeline.streams.transport.connection import DEFAULT_URL
from workers.episodes.environment import error_result, is_parts
from workers.rewards.builtin import text_parts
from workers.text.protocol import check_text_size
from workers.text.tokenizer import Tokenizer
from workers.training import trl_internals
from workers.training.trl_images import ImageChat, placeholder_ids, sizing_options
from workers.weights.publisher import Publisher

Steps = Generator[Future[Any], None, None]
# Takes a prompt, its images, `max_tokens` and a session.
StartTurn = Callable[[list[int], list[bytes], int, str], Future[Group]]

# The options of `GRPOConfig` that workers cannot follow, each with the value at which it does nothing.
_UNSUPPORTED = {
    "generation_kwargs": None,
    "use_vllm": False,
    "vllm_max_model_length": None,
}
# Likewise, those that the loss can only correct for token by token.
_NEED_TOKEN_WEIGHTS = {"min_p": None, "repetition_penalty": 1.0, "vllm_structured_outputs_regex": None}


class ToolRollout:
    """Rollout `index` of a batch: the model calls tools until it calls none, or reaches a limit."""

    def __init__(self, trainer: Any, index: int, tokenizer: Tokenizer, options: ChatOptions) -> None:
        self.prompt_ids: list[int] = []
        self.completion_ids: list[int] = []
        self.logprobs: list[float] = []
        self.env_mask: list[int] = []  # 1 on the tokens that the policy sampled
        self.completion: Chat = []  # the messages after the prompt, for reward functions
        self.prompt_images: list[bytes] = []
        self.tool_images: list[bytes] = []
        self.num_calls = 0
        self.num_failures = 0
        self._trainer = trainer
        self._index = index
        self._tokenizer = tokenizer
        self._options = options

    def play(self, prompt: ImageChat, start_turn: StartTurn) -> Steps:
        """Run the rollout, for `run_together`."""
        session = uuid.uuid4().hex
        self.prompt_ids = self._tokenizer.encode_prompt(prompt.chat, self._options, prompt.files)
        self.prompt_images = prompt.images
        context = self._tokenizer.max_model_len
        max_tokens = self._trainer.args.max_completion_length or context
        num_rounds = 0
        while len(self.completion_ids) < max_tokens:
            prompt_ids = self.prompt_ids + self.completion_ids
            images = self.prompt_images + self.tool_images
            yield (turn := start_turn(prompt_ids, images, max_tokens - len(self.completion_ids), session))
            [sample] = turn.result().samples
            self._extend(sample.token_ids, _sampling_logprobs(sample, self._trainer.args))
            self.completion.append(reply := self._parse(prompt_ids, sample))
            if not reply.get("tool_calls") or num_rounds >= self._trainer.max_tool_calling_iterations:
                return
            num_rounds += 1

            results: Chat = []
            yield from self._call_tools(reply["tool_calls"], results)
            shown = ImageChat.of(results, self._trainer)
            try:
                check_text_size(self._tokenizer.encode, "".join(map(text_parts, shown.chat)), context)
            except PromptTooLong:
                return
            ids = trl_internals.tool_result_ids(self._trainer, shown.with_pictures())
            length = len(self.completion_ids) + len(ids)
            if length > max_tokens or len(self.prompt_ids) + length >= context:
                return
            self._extend(ids)
            self.completion += results
            self.tool_images += shown.images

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


class TrlRollouts:
    """A rollout function for TRL. Pass it as `GRPOTrainer(rollout_func=...)`.

    It publishes the trainer's weights whenever they have changed. Other keywords are those of `Publisher`.
    """

    def __init__(
        self, store: str | Path, url: str = DEFAULT_URL, run: str = "default", **publishing: Any
    ) -> None:
        require("trl", "trl")
        self._client = BackgroundPipeline(Pipeline(url, run))
        self._publisher = Publisher(store, url, run, **publishing)
        self._published: tuple[Any, ...] = ()  # what tells whether the trainer's weights have changed
        self._seeds = random.Random()
        self._version = 0
        self._tokenizers: dict[Any, Tokenizer] = {}  # by the trainer's own
        self._sizing: dict[Any, dict[str, Any]] = {}  # the `processor_kwargs` of each trainer that had images
        self._banned_ids: list[int] = []  # in this batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Finish publishing, and disconnect."""
        self._client.close()
        self._publisher.close()

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """Sample one completion for each item of `prompts`, from the trainer's current weights."""
        _check_config(trainer.args)
        # TRL has repeated each prompt.
        repeats = [
            (prompt if isinstance(prompt, str) else ImageChat.of(prompt, trainer), len(list(same)))
            for prompt, same in itertools.groupby(prompts)
        ]
        has_images = any(isinstance(prompt, ImageChat) and prompt.files for prompt, _ in repeats)
        may_have_images = has_images or trainer.tools or trainer in self._sizing
        self._banned_ids = placeholder_ids(trainer) if may_have_images else []
        trl_internals.enable_importance_correction(trainer)
        step = trainer.state.global_step
        weights = trainer, step, trainer.is_in_train  # at its end, a trainer may load its best checkpoint
        if weights != self._published:
            self._version = self._publish(trainer)
            self._published = weights
            self._seeds.seed(f"{trainer.args.seed} {trainer.args.process_index} {step}")

        if trainer.tools:
            return self._play_with_tools([prompt for prompt, n in repeats for _ in range(n)], trainer)
        return self._generate(repeats, trainer)

    def _generate(self, repeats: list[tuple[str | ImageChat, int]], trainer: Any) -> dict[str, Any]:
        """Sample single turns, in one job for each prompt and its repeats."""
        groups: dict[int, Group] = {}
        tokenizer = self._tokenizer(trainer)

        def generate(position: int, prompt: str | ImageChat, n: int) -> Steps:
            # The trainer's tokenizer and template may differ from the workers'.
            if isinstance(prompt, str):
                ids, images = trl_internals.tokenizer_of(trainer).encode(prompt), []
            else:
                ids = tokenizer.encode_prompt(prompt.chat, _chat_options(trainer), prompt.files)
                images = prompt.images
            max_tokens = trainer.args.max_completion_length or tokenizer.max_model_len
            yield (job := self._start(trainer, self._seeds, ids, images, max_tokens, n=n))
            groups[position] = job.result()

        run_together(generate(position, prompt, n) for position, (prompt, n) in enumerate(repeats))
        rows = [(group, sample) for _, group in sorted(groups.items()) for sample in group.samples]
        return {
            "prompt_ids": [group.prompt_ids for group, _ in rows],
            "completion_ids": [sample.token_ids for _, sample in rows],
            "logprobs": [_sampling_logprobs(sample, trainer.args) for _, sample in rows],
        }

    def _play_with_tools(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """Play a conversation for each prompt. `env_mask` is 1 on the tokens that the policy sampled."""
        if any(isinstance(prompt, str) for prompt in prompts):
            raise InvalidRequest("tools and environments need prompts that are chat messages")
        tokenizer = self._tokenizer(trainer)
        rollouts = [
            ToolRollout(
                trainer, index, tokenizer, _chat_options(trainer, trl_internals.tools_of(trainer, index))
            )
            for index in range(len(prompts))
        ]
        # Turns start in any order, so each rollout has seeds of its own.
        run_together(
            rollout.play(prompt, partial(self._start, trainer, random.Random(self._seeds.getrandbits(64))))
            for rollout, prompt in zip(rollouts, prompts, strict=True)
        )

        masks = [rollout.env_mask for rollout in rollouts]
        # By itself, TRL finds only the images of a dataset's columns. Any that it gets here replace those.
        has_others = trainer.environment_factories is not None or any(one.tool_images for one in rollouts)
        picture = cache(decode_image)
        images = [one.prompt_images + one.tool_images if has_others else [] for one in rollouts]
        trl_internals.skip_tool_loop(
            trainer,
            masks=masks,
            completions=[rollout.completion for rollout in rollouts],
            images=[list(map(picture, files)) for files in images],
            num_calls=sum(rollout.num_calls for rollout in rollouts),
            num_failures=sum(rollout.num_failures for rollout in rollouts),
        )
        return {
            "prompt_ids": [rollout.prompt_ids for rollout in rollouts],
            "completion_ids": [rollout.completion_ids for rollout in rollouts],
            "logprobs": [rollout.logprobs for rollout in rollouts],
            "env_mask": masks,
        }

    def _start(
        self,
        trainer: Any,
        seeds: random.Random,
        prompt: list[int],
        images: list[bytes],
        max_tokens: int,
        session: str | None = None,
        *,
        n: int = 1,
    ) -> Future[Group]:
        """Start a job on the published weights, with the trainer's sampling parameters."""
        args = trainer.args
        sampling = Sampling(
            n=n,
            max_tokens=max_tokens,
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k,
            min_p=args.min_p or 0,
            repetition_penalty=args.repetition_penalty or 1,
            regex=args.vllm_structured_outputs_regex or None,
            logit_bias=dict.fromkeys(self._banned_ids, -100) or None,
            seed=seeds.getrandbits(63),
            stop_token_ids=trainer.eos_token_ids,
            ignore_eos=True,  # the trainer's stop tokens, and no others
        )
        if images and trainer not in self._sizing:
            self._sizing[trainer] = sizing_options(trainer)
            trl_internals.check_image_inputs(trainer)
        job = self._client.pipe.generate(
            prompt,
            sampling,
            images=images or None,
            processor_kwargs=self._sizing[trainer] if images else None,
            min_version=self._version,
            session=session,
        )
        return self._client.thread.start(job)

    def _tokenizer(self, trainer: Any) -> Tokenizer:
        loaded = trainer.processing_class
        if loaded not in self._tokenizers:
            config = trainer.model.config
            self._tokenizers[loaded] = Tokenizer(config.name_or_path, config=config, loaded=loaded)
        return self._tokenizers[loaded]

    def _publish(self, trainer: Any) -> int:
        """Publish the weights from the main process, and return their version or raise on every rank."""
        if trainer.is_fsdp_enabled:
            return self._publisher.publish_collective(trainer.model_wrapped, wait=True)
        if trainer.is_deepspeed_enabled:
            state_dict = trainer.accelerator.get_state_dict(trainer.model_wrapped)  # every rank takes part
            return self._publisher.publish_collective(state_dict, model=trainer.model, wait=True)
        return self._publisher.publish_collective(trainer.model, wait=True)


def _check_config(args: Any) -> None:
    """Refuse a `GRPOConfig` that the workers cannot follow, or that TRL refuses for its own vLLM."""
    for name, neutral in _UNSUPPORTED.items():
        if (getattr(args, name) or neutral) != neutral:
            raise InvalidRequest(f"Rollstream's rollouts do not support {name}; leave it at its default")
    if not args.temperature > 0:
        raise InvalidRequest("temperature must be above 0, since TRL's loss divides the logits by it")
    needs = [
        name for name, neutral in _NEED_TOKEN_WEIGHTS.items() if (getattr(args, name) or neutral) != neutral
    ]
    if args.loss_type == "vespo":
        needs.append("the vespo loss")
    if needs and args.vllm_importance_sampling_correction and _weighs_sequences(args):
        raise InvalidRequest(
            f"{needs[0]} needs a vllm_importance_sampling_mode of token_truncate or token_mask"
        )


def _weighs_sequences(args: Any) -> bool:
    return bool(args.vllm_importance_sampling_mode.startswith("sequence"))


def _sampling_logprobs(sample: Sample, args: Any) -> list[float] | None:
    """Return the logprobs that TRL's importance weight divides by: those that the tokens were sampled with.

    A weight for a whole sequence leaves the kept mass out, as its product over a long sample is about 0.
    """
    if sample.logprobs is None or sample.kept_logmass is None or _weighs_sequences(args):
        return sample.logprobs
    return [logprob - mass for logprob, mass in zip(sample.logprobs, sample.kept_logmass, strict=True)]


def _chat_options(trainer: Any, tools: Sequence[Callable[..., Any]] = ()) -> ChatOptions:
    """Return the options with which TRL renders a chat. With tools, it may have chosen another template."""
    template = trainer.chat_template or trainer.processing_class.chat_template
    return ChatOptions(
        tools=[get_json_schema(tool) for tool in tools],
        chat_template_kwargs=trainer.args.chat_template_kwargs,
        chat_template=template if isinstance(template, str) else None,  # a tokenizer chooses among several
    )
