"""The trainer's forward pass: logprobs with a gradient, without ever holding a whole sequence's logits.

A pass calls the model once and each layer once, whatever its size, so the ranks of FSDP stay in step.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.modeling_layers import GradientCheckpointingLayer

from pipeline.protocol.errors import InvalidRequest, ModelRefused
from workers.model.backends.plain_sampler import MIN_LOGPROB
from workers.model.checkpoint import architecture
from workers.model.images import EncodedImage, StepImages
from workers.model.model import replace_forward
from workers.model.recurrent import is_recurrent
from workers.text.protocol import ImageSpan
from workers.training.packing import Context, Encode, Packing, Padding, our_attention, recomputed
from workers.training.tensors import BatchImages, Tensors
from workers.training.towers import encode_span

log = logging.getLogger(__name__)

LOGITS_CHUNK_VALUES = 1 << 26  # 0.27 GB in float32: 440 tokens with a vocabulary of 150,000

_can_pack: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def completion_logprobs(
    model: Any, batch: Tensors, *, temperature: float = 1.0, checkpoint_layers: bool = False
) -> Tensor:
    """Return a model's logprobs with a gradient, as a column like `batch.old_logprobs`.

    A prefix or an image that sequences share is computed once, and the logits are computed a chunk at a time.

    Args:
        model: a causal or a vision-language model of transformers, with or without a PEFT adapter.
        batch: from `to_tensors`, padded or packed, on the model's device.
        temperature: the one that the batch was sampled at.
        checkpoint_layers: save memory by running each layer again in the backward pass.
    """
    token_ids = batch.input_ids[batch.completion_mask]
    logprobs, _ = logprobs_and_entropy(
        model,
        contexts_of(batch),
        batch.sequences(batch.completion_mask),
        token_ids[:, None],
        temperature=temperature,
        packed=can_pack(model),
        checkpoint_layers=checkpoint_layers,
        encode=_own_encoder(model, batch.images) if batch.images else None,
    )
    return batch.column(logprobs[:, 0])


def _own_encoder(model: Any, images: BatchImages) -> Encode:
    """Return a function that runs the model's own towers, once for each image."""
    if any(isinstance(module, FSDPModule) for module in model.modules()):  # ranks differ in their images
        raise InvalidRequest("completion_logprobs takes no images under FSDP; give the model `model_inputs`")
    encoded: dict[bytes, EncodedImage] = {}

    def encode(span: ImageSpan) -> EncodedImage:
        if span.key not in encoded:
            encoded[span.key] = encode_span(_without_peft_wrapper(model), images.processor, span)
        return encoded[span.key]

    return encode


def contexts_of(batch: Tensors) -> list[Context]:
    """Return what the model must see of each sequence: all that lies before its last token with loss."""
    contexts = []
    sequences = zip(batch.sequences(batch.input_ids), batch.sequences(batch.completion_mask), strict=True)
    for number, (ids, mask) in enumerate(sequences):
        length = int(mask.nonzero()[-1]) if mask.any() else 1
        spans = batch.images.spans[number] if batch.images else ()
        contexts.append(Context(ids[:length].cpu(), [span for span in spans if span.end <= length]))
    return contexts


def logprobs_and_entropy(
    model: Any,
    contexts: Sequence[Context],
    masks: Sequence[Tensor],
    token_ids: Tensor,
    *,
    temperature: float,
    packed: bool,
    checkpoint_layers: bool = False,
    encode: Encode | None = None,
) -> tuple[Tensor, Tensor]:
    """Run one pass. Returns the logprobs of `token_ids`, and the entropy, which has no gradient.

    Both have a row for each token in `masks`, as has `token_ids`, which is `[tokens, k]`.
    """
    model = _without_peft_wrapper(model)
    decoder, device = _decoder(model), token_ids.device
    layout = (Packing if packed else Padding)(contexts, encode)
    # Position t predicts token t + 1. Tokens behind the same context share their logits.
    before = [one[mask.cpu().nonzero()[:, 0] - 1] for one, mask in zip(layout.places, masks, strict=True)]
    places, rows = torch.cat(before).to(device).unique(return_inverse=True)

    def forward() -> tuple[Tensor, Tensor]:
        inputs = {name: value.to(device) for name, value in layout.inputs.items()}
        with ExitStack() as stack:
            stack.enter_context(our_attention(model) if packed else nullcontext())
            layers = [one for one in decoder.modules() if isinstance(one, GradientCheckpointingLayer)]
            windows = architecture.sliding_windows(model) if packed else [None] * len(layers)
            for layer, window in zip(layers, windows, strict=True):
                run = partial(_run_layer, model, layer, layer.forward, layout, window)
                recomputes = checkpoint_layers or layer.gradient_checkpointing
                stack.enter_context(replace_forward(layer, recomputed(run, recomputes)))
            if layout.images:
                inputs["position_ids"] = _positions(layout.images, inputs["input_ids"])
                _show_images(stack, layout.images, model.get_input_embeddings(), layers)
            output = decoder(**inputs, use_cache=False)
        hidden = output.last_hidden_state.flatten(0, 1)[places]
        return _chunked(partial(_logits, model, type(output), temperature), model, hidden, rows, token_ids)

    with replace_forward(model, forward):
        return model()


def _positions(images: StepImages, input_ids: Tensor) -> Tensor:
    """Return `position_ids` in the shape of `input_ids`, behind an axis of their own if they have several."""
    return torch.as_tensor(images.positions).unflatten(-1, input_ids.shape).to(input_ids.device)


def _show_images(stack: ExitStack, images: StepImages, embedding: Any, layers: Sequence[Any]) -> None:
    """Put the towers' rows into the outputs of the embedding and the first layers, until `stack` closes."""

    def changed(
        forward: Callable[..., Tensor], change: Callable[[Tensor], None], *args: Any, **kwargs: Any
    ) -> Tensor:
        output = forward(*args, **kwargs).clone(memory_format=torch.contiguous_format)
        change(output.flatten(0, 1))
        return output

    changes = [(embedding, images.replace_embeddings)]
    changes += [
        (layers[index], partial(images.add_deepstack, index)) for index in range(images.deepstack_layers)
    ]
    for module, change in changes:
        stack.enter_context(replace_forward(module, partial(changed, module.forward, change)))


def _without_peft_wrapper(model: Any) -> Any:
    """Return the transformers model, with its adapter. PEFT's wrapper would call it past FSDP's hooks."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _decoder(model: Any) -> Any:
    """Return the model without its head. For Llama 4, `get_decoder` gives the whole model."""
    return model.model if model.get_decoder() is model else model.get_decoder()


def _run_layer(
    model: Any,
    layer: Any,
    forward: Callable[..., Any],
    layout: Packing | Padding,
    window: int | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run a layer on a layout, and set up all that this needs, since the backward pass may call it again."""
    with ExitStack() as stack:
        if isinstance(layout, Packing):
            stack.enter_context(layout.applied(model, layer, window))
        if layer.gradient_checkpointing:  # transformers would recompute without the layout
            layer.gradient_checkpointing = False
            stack.callback(setattr, layer, "gradient_checkpointing", True)
        return forward(*args, **kwargs)


def _logits(model: Any, output_type: type, temperature: float, hidden: Tensor) -> Tensor:
    """Apply the model's head, with any scale or cap, and without the hooks that FSDP has on the model."""
    output = output_type(last_hidden_state=hidden[None])
    unused_ids = hidden.new_zeros(1, len(hidden), dtype=torch.long)
    with replace_forward(_decoder(model), lambda *_, **__: output):
        logits = type(model).forward(model, input_ids=unused_ids, use_cache=False).logits.squeeze(0).float()
    # Greedy samples have their logprobs at 1.
    return logits if temperature in (0, 1) else logits / temperature


class _ChosenLogprobs(torch.autograd.Function):
    """`logits.log_softmax(1)[rows, ids]` and each row's entropy, with one temporary in place of four."""

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = logits.softmax(1)
        top, log_top = logits.amax(1), probabilities.amax(1).log()
        with torch.autocast(logits.device.type, enabled=False):
            entropy = top - log_top - (probabilities[:, None] @ logits[:, :, None]).flatten()
        context.save_for_backward(probabilities, rows, ids)
        context.mark_non_differentiable(entropy)
        return logits[rows, ids] - top[rows] + log_top[rows], entropy

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        probabilities, rows, ids = context.saved_tensors
        totals = gradient.new_zeros(len(probabilities), 1).index_add_(0, rows[:, 0], gradient.sum(1, True))
        return probabilities.mul_(-totals).index_put_((rows, ids), gradient, accumulate=True), None, None


def _chunked(
    head: Callable[[Tensor], Tensor], model: Any, hidden: Tensor, rows: Tensor, token_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the logprobs of `token_ids[i]` behind `hidden[rows[i]]`, and the entropy there."""

    def run_chunk(hidden: Tensor, rows: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        logits = head(hidden)
        last_id = logits.shape[1] - 1  # a teacher's embedding may be padded beyond it
        ids = token_ids.clamp(max=last_id)
        chosen, entropy = _ChosenLogprobs.apply(logits, rows[:, None], ids)  # type: ignore[no-untyped-call]
        return chosen.masked_fill(token_ids > last_id, MIN_LOGPROB), entropy[rows]

    size = max(1, LOGITS_CHUNK_VALUES // model.config.get_text_config().vocab_size)
    chunks = hidden.split(size)
    numbers, order = (rows // size).sort()
    members = order.split(numbers.bincount(minlength=len(chunks)).tolist())
    results = [
        # The backward pass begins with the last chunk, so keeping that one adds nothing to the peak.
        recomputed(run_chunk, chunk is not chunks[-1])(chunk, rows[chosen] % size, token_ids[chosen])
        for chunk, chosen in zip(chunks, members, strict=True)
    ]
    logprobs, entropy = (torch.cat(parts)[order.argsort()] for parts in zip(*results, strict=True))
    return logprobs, entropy


def can_pack(model: Any) -> bool:
    """Whether a packed row gives this model the logprobs of plain rows. Logs why if it does not.

    The first call tries both, so all ranks of a sharded model must make it.
    """
    if model not in _can_pack:
        try:
            _check_packing(model)
            _can_pack[model] = True
        except Exception as error:  # a model can fail in any way on an attention that is not its own
            reason = architecture.one_line(error)
            log.warning(
                "this model trains more slowly, on padded rows that each repeat their prompt: %s", reason
            )
            _can_pack[model] = False
        for module in model.modules():  # without a backward pass, FSDP leaves some weights gathered
            if isinstance(module, FSDPModule):
                module.reshard()
    return _can_pack[model]


@torch.no_grad()
def _check_packing(model: Any) -> None:
    try:  # chunked attention, for one, would show only in long sequences
        architecture.check_layer_types(model.config)
    except ModelRefused:
        raise ValueError(
            "it has other layers than full attention, sliding windows and recurrent ones"
        ) from None
    parts = (part for layer in filter(is_recurrent, model.modules()) for part in layer.modules())
    if any(isinstance(module, FSDPModule) for module in parts):  # ranks would call it unequally often
        raise ValueError("its recurrent layers have parts that are sharded on their own, such as an adapter")
    ids = torch.randint(model.config.get_text_config().vocab_size, (4, 8), generator=torch.Generator())
    ids[1:3, :3] = ids[0, :3]
    ids[2, :5] = ids[1, :5]
    masks = [torch.arange(8) > 0] * 4
    contexts = [Context(row[:-1]) for row in ids]
    run = partial(logprobs_and_entropy, model, contexts, masks, ids[:, 1:].reshape(-1, 1).to(model.device))
    dtypes = set()  # what the passes compute in, which autocast and FSDP may set
    with (
        model.get_output_embeddings().register_forward_hook(lambda _, __, logits: dtypes.add(logits.dtype)),
        # A float32 adapter on bfloat16 weights may count on autocast.
        torch.autocast(model.device.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16),
    ):
        try:
            packed, _ = run(temperature=1, packed=True)
        finally:  # a whole pass also ends the one that an error left open in FSDP
            plain, _ = run(temperature=1, packed=False)
    if not (gap := float((packed - plain).abs().mean())) <= (1e-3 if dtypes == {torch.float32} else 0.15):
        raise ValueError(f"packing changes its logprobs by {gap:.2g}")
