"""Tiny random models, and the oracle: a plain transformers forward pass."""

import random
from functools import cache

import tokenizers
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
P = [504, 3575, 282, 4649, 314]  # "The capital of France is"
PARIS = 7042
QUESTION = [{"role": "user", "content": "What is 2+2?"}]
C = [36, 2]

VOCAB_SIZE = 300
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 72,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
_EXPERTS = {"num_experts_per_tok": 2}
SUPPORTED = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 2},
    "qwen3": {},
    "mistral": {"sliding_window": 24},
    "gemma2": {"sliding_window": 24, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mixtral": {**_EXPERTS, "num_local_experts": 4},
    "gpt_oss": {**_EXPERTS, "num_local_experts": 4, "sliding_window": 24, "intermediate_size": 64},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_SMALL_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": {**_DELTA_NET, **_EXPERTS, **_SMALL_EXPERTS},
    "qwen3_next": {**_DELTA_NET, **_EXPERTS, **_SMALL_EXPERTS},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 64,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "mamba2": {"num_heads": 8, "state_size": 16, "n_groups": 2, "chunk_size": 16},
}
_TWO_LAYERS = {"num_hidden_layers": 2}
_TWO_KINDS = {**_TWO_LAYERS, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24}
_MIXTURE = {**_TWO_LAYERS, **_EXPERTS, **_SMALL_EXPERTS, "intermediate_size": 64}
_SHORT_HYBRID = {**_TWO_LAYERS, "layer_types": ["linear_attention", "full_attention"]}
# The changes with which each family, beside those like Llama, is fused on any CPU.
FUSED = {
    "qwen3_moe": {**_MIXTURE, "num_experts": 19, "num_experts_per_tok": 3, "norm_topk_prob": True},
    "qwen2_moe": {**_MIXTURE, "mlp_only_layers": [0]},
    "mixtral": {**_TWO_LAYERS, "intermediate_size": 64},
    "olmoe": _MIXTURE,
    "olmo2": _TWO_LAYERS,
    "olmo3": _TWO_KINDS,
    "gemma": _TWO_LAYERS,
    "gemma2": _TWO_KINDS,
    "gemma3_text": {**_TWO_KINDS, "query_pre_attn_scalar": 20},
    "qwen3_5_text": {**_SHORT_HYBRID, "head_dim": 160},
    "qwen3_5_moe_text": _SHORT_HYBRID,
    "qwen3_next": _SHORT_HYBRID,
}
REFUSED = {
    "llama4_text": {"attention_chunk_size": 64, "num_local_experts": 2, "intermediate_size_mlp": 32},
    "bloom": {},
}


class Zoo:
    def __init__(self, folder):
        self._folder, self._made = folder, {}

    def __call__(self, kind="llama", **changes):
        key = repr((kind, changes))
        if key not in self._made:
            self._made[key] = save(build(kind, **changes), self._folder / f"{kind}-{len(self._made)}")
        return self._made[key]


def build(kind="llama", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind, **{**_COMMON, **(SUPPORTED | HYBRIDS | REFUSED).get(kind, {}), **changes}
    )
    return AutoModelForCausalLM.from_config(config).eval()


def save(model, folder):
    model.save_pretrained(folder, max_shard_size="500kB")
    _tokenizer().save_pretrained(folder)
    return str(folder)


def _tokenizer():
    """Bytes, and a BOS that both the tokenizer and the chat template add."""
    pieces = ["<unk>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = (
        "{% for turn in messages %}<s>{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant: {% endif %}"
    )
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


@cache
def plain(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def oracle_rows(model, prompt, completion, temperature=1.0):
    """Log-softmax at each position of the completion."""
    model = plain(model) if isinstance(model, str) else model
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / (temperature or 1.0)).log_softmax(-1)


def oracle(model, prompt, completion, temperature=1.0):
    rows = oracle_rows(model, prompt, completion, temperature)
    return rows[range(len(completion)), completion].tolist()


def ids(count, seed=0):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=count)
