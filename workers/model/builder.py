"""Builds a `Model`: loads its weights, chooses and checks a backend, and allocates the KV cache."""

import math
from collections import Counter
from typing import Any

import torch

from pipeline.protocol.errors import InvalidRequest
from workers.model.backends.selection import choose_backend
from workers.model.cache import size_cache
from workers.model.checkpoint import architecture, wrappers
from workers.model.checks import LoadCheck
from workers.model.decoder import Decoder
from workers.model.devices import choose_devices, choose_dtype
from workers.model.forward_batch import ForwardBatch
from workers.model.model import Head, Model
from workers.model.step import Chunk


def build_model(
    name: str,
    device: str | None = None,
    dtype: str | None = None,
    layers: slice = slice(None),
    *,
    cache_gib: float | None = None,
    cache_share: float = 1.0,
    plain: bool = False,
    deterministic: bool = False,
) -> Model:
    """Load a range of a model's layers. Raises `ModelRefused` if our pass strays from transformers'.

    The KV cache takes `cache_gib` on each device or, without it, `cache_share` of the spare memory.
    `plain` rules out every backend but plain torch. `deterministic` refuses a backend that is not
    batch-invariant.
    """
    config = architecture.load_config(name)
    architecture.check_layer_types(config)
    layer_range = _layer_range(config, layers)
    devices = choose_devices(device)
    decoder = Decoder(config, layer_range, devices, choose_dtype(dtype, devices[0]))
    try:
        with torch.inference_mode():
            head = _build_head(decoder) if decoder.has_head else None
            check = LoadCheck(decoder, head)
            decoder.use_our_caches()
            backend = choose_backend(decoder, check, plain=plain, deterministic=deterministic)
    except Exception as error:
        raise architecture.refusal(config, architecture.one_line(error)) from error
    if deterministic and not backend.batch_invariant:
        raise InvalidRequest(f"--deterministic cannot be kept for {name}: {backend.slow_path}")

    specs = decoder.cache_specs.values()
    states = decoder.recurrent_states.values()
    tower_parameters = sum(math.prod(shape) for _, shape in wrappers.tower_shapes(decoder.module))
    towers = Counter({decoder.device: tower_parameters * decoder.dtype.itemsize})
    size = size_cache(specs, states, backend.block_size, gib=cache_gib, share=cache_share, late_bytes=towers)
    model = Model(decoder, head, backend, size.num_blocks, size.num_state_slots)
    model.update_weights({}, decoder.saved_adapter)
    # A cache that leaves no memory for a step fails now, not under load.
    model.forward(ForwardBatch([Chunk([0], 0, 1)], backend.block_size), decoder.dummy_inputs([0]))
    return model


def _build_head(decoder: Decoder) -> Head:
    """Build the head, while the model still has its own attention: a pass shows its type of output."""
    output = decoder.call_base_model(decoder.dummy_inputs([0]))
    return Head(decoder.module, type(output), decoder.dtype)


def _layer_range(config: Any, layers: slice) -> range:
    """Fill in a slice's open ends, and refuse one that is empty or lies outside the model."""
    num_layers = architecture.num_layers(config)
    start = layers.start or 0
    stop = num_layers if layers.stop is None else layers.stop
    if not 0 <= start < stop <= num_layers:
        raise InvalidRequest(f"layers {start}:{stop}: {config.name_or_path} has 0:{num_layers}")
    return range(start, stop)
