"""The trainer's forward pass: logprobs with a gradient, without ever holding a whole sequence's logits."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from workers.model.backends.plain_sampler import MIN_LOGPROB
from workers.model.checkpoint import architecture, loading
from workers.model.model import Head, replace_forward

LOGITS_CHUNK_TOKENS = 512  # with a vocabulary of 150,000, their logits take 0.3 GB in float32


def load_model(source: str | Path) -> Any:
    """Load a model to train, in float32 and with dropout off. An adapter is merged, and all weights train."""
    config = architecture.load_config(str(source))
    # The default attention leaves out a soft cap on its scores, which the workers apply.
    attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    return loading.load(config, torch.float32, attention=attention).requires_grad_(True)


def completion_logprobs(
    model: Any,
    input_ids: Tensor,
    completion_mask: Tensor,
    *,
    temperature: float,
    checkpoint_layers: bool,
    token_ids: Tensor | None = None,
) -> Tensor:
    """Return the model's logprob of every completion token, as one flat float32 tensor.

    With `token_ids` of the shape `[completion tokens, k]`, return their logprobs at those positions.

    Logits are computed a chunk at a time, and again in the backward pass. With `checkpoint_layers`, so are
    the activations inside each layer.
    """
    base_model = model.get_decoder()
    with ExitStack() as stack:
        if checkpoint_layers:  # transformers' own switch needs training mode, which turns dropout on
            for layer in base_model.modules():
                if isinstance(layer, GradientCheckpointingLayer):
                    forward = partial(checkpoint, layer.forward, use_reentrant=False)
                    stack.enter_context(replace_forward(layer, forward))
        # Right padding needs no mask. Packing or left padding would leak into a hybrid's recurrent state.
        output = base_model(input_ids=input_ids, use_cache=False)
    head = Head(model, type(output), model.dtype)

    def chunk_logprobs(hidden: Tensor, token_ids: Tensor) -> Tensor:
        logits = head(hidden)
        last_id = logits.shape[1] - 1  # a teacher's embedding may be padded beyond it
        logprobs = (logits / temperature).log_softmax(-1).gather(1, token_ids.clamp(max=last_id))
        return logprobs.masked_fill(token_ids > last_id, MIN_LOGPROB)

    hidden = output.last_hidden_state[:, :-1][completion_mask[:, 1:]]  # position t predicts token t + 1
    columns = input_ids[completion_mask][:, None] if token_ids is None else token_ids
    chunks = zip(hidden.split(LOGITS_CHUNK_TOKENS), columns.split(LOGITS_CHUNK_TOKENS), strict=True)
    logprobs = torch.cat([checkpoint(chunk_logprobs, *chunk, use_reentrant=False) for chunk in chunks])
    return logprobs[:, 0] if token_ids is None else logprobs
