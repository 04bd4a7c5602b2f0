"""Random models with the shapes of real ones."""

from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Gemma3TextConfig,
    Qwen3_5TextConfig,
    Qwen3Config,
    Qwen3MoeConfig,
)

from benchmarks.harness import MODEL

SHAPES = {
    "qwen3-0.6b": Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ),
    # 0.5B, with SmolLM2's vocabulary
    "qwen3-moe": Qwen3MoeConfig(
        vocab_size=49152,
        hidden_size=1024,
        num_hidden_layers=12,
        num_attention_heads=16,
        num_key_value_heads=4,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=384,
        norm_topk_prob=True,
        tie_word_embeddings=True,
    ),
    # 0.3B: the layers of Qwen3.5-0.8B, half as many, with SmolLM2's vocabulary
    "qwen3.5": Qwen3_5TextConfig(
        vocab_size=49152,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=12,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    # Gemma 3 270M
    "gemma3": Gemma3TextConfig(
        vocab_size=262144,
        hidden_size=640,
        intermediate_size=2048,
        num_hidden_layers=18,
        num_attention_heads=4,
        num_key_value_heads=1,
        sliding_window=512,
        max_position_embeddings=32768,
    ),
}


def checkpoint(shape):
    """Return the folder of a random model in bfloat16. It is kept, so that vLLM compiles only once."""
    folder = Path(__file__).parents[1] / f"out/benchmarks/{shape}-shape"
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(SHAPES[shape], dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)
