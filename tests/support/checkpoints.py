"""Builds a tiny random model of any causal-LM type, with weights that make a mistake show."""

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.configs import tiny_config

MODEL_TYPES = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MAX_PARAMETERS = 30_000_000


def build(model_type, **changes):
    """Build the model as its checkpoints hold it: a wrapper comes with its vision tower."""
    config = tiny_config(model_type, **changes)
    is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto_class = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
    with torch.device("meta"):
        size = auto_class.from_config(config, attn_implementation="eager").num_parameters()
    if size > _MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager", dtype=torch.float32)
    _randomise(model)
    return model.eval().requires_grad_(False)


@torch.no_grad()
def _randomise(model):
    """Give every layer a say in the output, and move norms, biases and gates away from 0 and 1."""
    buffers = {name for name, _ in model.named_buffers()}
    for name, weight in model.state_dict().items():
        if not weight.is_floating_point():
            continue
        if name.endswith("A_log"):
            weight.uniform_(-4, -1)  # a slow decay, so that a recurrent state lasts for many tokens
        elif weight.squeeze().ndim < 2:
            weight += 0.2 * torch.randn_like(weight) * weight.where(weight != 0, 1)
        elif name not in buffers:  # those are tables, such as a causal mask
            has_few_inputs = weight[0].numel() < 16  # such as a short convolution
            weight.normal_(std=0.5 if has_few_inputs else 0.09)
