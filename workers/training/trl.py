"""The adapter for TRL: `GRPOTrainer` gets its rollouts from workers, and publishes its weights to them."""

import itertools
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Self

from transformers.utils import get_json_schema

from pipeline import Group, InvalidRequest, Pipeline, Sampling
from pipeline.client.blocking import BackgroundPipeline
from pipeline.protocol.chat import ChatOptions
from pipeline.runtime.extras import require
from pipeline.streams.connection import DEFAULT_URL
from workers.text.tokenizer import Tokenizer
from workers.training import trl_internals
from workers.training.trl_tools import Steps, ToolRollout, run_together, with_text_content
from workers.weights.publisher import Publisher

# The options of `GRPOConfig` that workers cannot follow, each with the value at which it does nothing.
_UNSUPPORTED = {
    "min_p": None,
    "repetition_penalty": 1.0,
    "generation_kwargs": None,
    "use_vllm": False,
    "vllm_structured_outputs_regex": None,
    "vllm_max_model_length": None,
}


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
        prompts = [prompt if isinstance(prompt, str) else with_text_content(prompt) for prompt in prompts]
        trl_internals.enable_importance_correction(trainer)
        step = trainer.state.global_step
        weights = trainer, step, trainer.is_in_train  # at its end, a trainer may load its best checkpoint
        if weights != self._published:
            self._version = self._publish(trainer)
            self._published = weights
            self._seeds.seed(f"{trainer.args.seed} {trainer.args.process_index} {step}")

        if trainer.tools:
            return self._play_with_tools(prompts, trainer)
        return self._generate(prompts, trainer)

    def _generate(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """Sample single turns. TRL has repeated each prompt, and consecutive repeats become one job."""
        groups: dict[int, Group] = {}
        tokenizer = self._tokenizer(trainer)

        def generate(position: int, prompt: Any, n: int) -> Steps:
            # The trainer's tokenizer and template may differ from the workers'.
            if isinstance(prompt, str):
                ids = trl_internals.tokenizer_of(trainer).encode(prompt)
            else:
                ids = tokenizer.encode_prompt(prompt, _chat_options(trainer))
            max_tokens = trainer.args.max_completion_length or tokenizer.max_model_len
            yield (job := self._start(trainer, self._seeds, ids, max_tokens, n=n))
            groups[position] = job.result()

        repeats = [(prompt, len(list(same))) for prompt, same in itertools.groupby(prompts)]
        run_together(generate(position, prompt, n) for position, (prompt, n) in enumerate(repeats))
        rows = [(group, sample) for _, group in sorted(groups.items()) for sample in group.samples]
        return {
            "prompt_ids": [group.prompt_ids for group, _ in rows],
            "completion_ids": [sample.token_ids for _, sample in rows],
            "logprobs": [sample.logprobs for _, sample in rows],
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
        trl_internals.skip_tool_loop(
            trainer,
            masks=masks,
            completions=[rollout.completion for rollout in rollouts],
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
            seed=seeds.getrandbits(63),
            stop_token_ids=trainer.eos_token_ids,
            ignore_eos=True,  # the trainer's stop tokens, and no others
        )
        job = self._client.pipe.generate(prompt, sampling, min_version=self._version, session=session)
        return self._client.thread.start(job)

    def _tokenizer(self, trainer: Any) -> Tokenizer:
        loaded = trl_internals.tokenizer_of(trainer)
        if loaded not in self._tokenizers:
            config = trainer.model.config
            self._tokenizers[loaded] = Tokenizer(config.name_or_path, config=config, loaded=loaded)
        return self._tokenizers[loaded]

    def _publish(self, trainer: Any) -> int:
        """Publish the weights from the main process, and return their version or raise on every rank."""
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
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
    by_sequence = args.vllm_importance_sampling_mode.startswith("sequence")
    if args.loss_type == "vespo" and args.vllm_importance_sampling_correction and by_sequence:
        raise InvalidRequest(
            "the vespo loss needs a vllm_importance_sampling_mode of token_truncate or token_mask"
        )


def _chat_options(trainer: Any, tools: Sequence[Callable[..., Any]] = ()) -> ChatOptions:
    """Return the options with which TRL renders a chat. With tools, it may have chosen another template."""
    template = trainer.chat_template or trainer.processing_class.chat_template
    return ChatOptions(
        tools=[get_json_schema(tool) for tool in tools],
        chat_template_kwargs=trainer.args.chat_template_kwargs,
        chat_template=template if isinstance(template, str) else None,  # a tokenizer chooses among several
    )
