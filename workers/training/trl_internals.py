"""All use of the private API of TRL's `GRPOTrainer`: its tools, images and importance correction."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from pipeline import InvalidRequest
from pipeline.protocol.samples import Chat
from workers.episodes.environment import unknown_tool


def tokenizer_of(trainer: Any) -> Any:
    """Return the trainer's transformers tokenizer, also where it has a processor."""
    return trainer._tokenizer


def tools_of(trainer: Any, index: int) -> list[Callable[..., Any]]:
    """Return the functions that the prompt of this rollout of the batch shows, in TRL's order."""
    if trainer.environment_factories is None:
        return list(trainer.tools)
    return list(trainer._env_tools[trainer._batch_environments[index]])


def start_tools(trainer: Any, index: int, functions: list[dict[str, Any]]) -> list[Future[Any]]:
    """Call a rollout's tools as TRL would: plain ones here and now, then async ones on TRL's event loop."""
    plain, asynchronous = trainer._sync_tool_dicts[index], trainer._async_tool_dicts[index]
    results: list[Future[Any]] = [Future() for _ in functions]
    for number, function in sorted(enumerate(functions), key=lambda one: one[1]["name"] in asynchronous):
        name, arguments = function["name"], function["arguments"]
        try:
            if name in asynchronous:
                coroutine = asynchronous[name](**arguments)
                results[number] = asyncio.run_coroutine_threadsafe(coroutine, trainer.async_loop)
            elif name in plain:
                results[number].set_result(plain[name](**arguments))
            else:
                raise unknown_tool(name)
        except Exception as error:
            results[number].set_exception(error)
    return results


def tool_result_ids(trainer: Any, results: Chat) -> list[int]:
    """Return the ids that TRL puts between a turn's calls and the next turn."""
    return list(trainer._get_tool_suffix_ids(results))


def enable_importance_correction(trainer: Any) -> None:
    """Make the trainer's loss correct for the workers' logprobs, which it does only under `use_vllm`."""
    if "_compute_loss" in vars(trainer):
        return
    compute_loss = trainer._compute_loss

    def corrected_loss(*args: Any, **kwargs: Any) -> Any:
        trainer.use_vllm = True  # anywhere else, the trainer would look for its own vLLM
        try:
            return compute_loss(*args, **kwargs)
        finally:
            trainer.use_vllm = False

    trainer._compute_loss = corrected_loss


def check_image_inputs(trainer: Any) -> None:
    """Make the trainer's pass refuse images whose pixels it lacks, and take their token types from the ids.

    TRL takes the types from a second encoding of the prompts, which may be padded on the other side.
    """
    forward = trainer._get_per_token_logps_and_entropies

    def checked_forward(model: Any, input_ids: Any, *args: Any, **inputs: Any) -> Any:
        in_image = input_ids == trainer.model.config.image_token_id
        if inputs.get("pixel_values") is None and in_image.any():
            raise InvalidRequest(
                "TRL would not train on these images; put them in the column image or images"
            )
        types = [name for name in ("token_type_ids", "mm_token_type_ids") if inputs.get(name) is not None]
        return forward(model, input_ids, *args, **inputs | dict.fromkeys(types, in_image.long()))

    trainer._get_per_token_logps_and_entropies = checked_forward


def skip_tool_loop(
    trainer: Any,
    *,
    masks: list[list[int]],
    completions: list[Chat],
    images: list[list[Any]],
    num_calls: int,
    num_failures: int,
) -> None:
    """Make the trainer take this batch's rollouts as finished.

    A trainer with tools ignores `env_mask`. It would call the tools again, and go on with its own model.
    """

    def finished_loop(_prompts: Any, _prompt_ids: Any, ids: Any, _parsed: Any, logprobs: Any, *_: Any) -> Any:
        del trainer._tool_call_loop  # the class's own method serves any other caller
        return masks, completions, ids, logprobs, None, num_calls, num_failures, images

    trainer._tool_call_loop = finished_loop
