"""Shrinks the default config of any model type: by the names of its fields, and then by a few overrides."""

import dataclasses
from itertools import cycle, islice

from transformers import AutoConfig, PreTrainedConfig

from tests.support.models import VOCAB_SIZE

NUM_LAYERS = 4
WIDTH = 128  # four heads of 32, which the attention kernel covers
# Every length at which a model changes its behaviour. It is shorter than the sweep's sequences and, as in a
# real checkpoint, longer than the load-time check's short one.
WINDOW = 72


def _by_name(names_by_value):
    return {name: value for value, names in names_by_value for name in names.split()}


# These replace a field that has a value. One that defaults to None is left for the config to derive.
_SIZES = _by_name(
    [
        (VOCAB_SIZE, "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size"),
        (VOCAB_SIZE, "shape_vocab_size pronunciation_vocab_size ngram_vocab_size_base"),
        (VOCAB_SIZE, "encoder_hash_byte_group_vocab"),
        (512, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length"),
        (NUM_LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
        (NUM_LAYERS, "num_decoder_layers num_encoder_layers num_blocks"),
        (WIDTH, "hidden_size d_model n_embd emb_dim embedding_size embedding_dim input_embedding_size"),
        (
            WIDTH,
            "output_embedding_size out_hidden_size ple_embed_dim shape_embed_dim pronunciation_embed_dim",
        ),
        (WIDTH, "hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size vision_output_dim"),
        (WIDTH, "projector_input_dim projector_output_dim"),
        (96, "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff d_inner dim_ff"),
        (96, "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_dim"),
        (96, "mlp_only_intermediate_size feed_forward_size"),
        (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
        (32, "shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size"),
        (4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
        (4, "decoder_attention_heads encoder_attention_heads"),
        (4, "num_decoder_attention_heads num_encoder_attention_heads"),
        (2, "num_key_value_heads swa_num_key_value_heads"),
        (32, "head_dim swa_head_dim d_head dim_head kv_channels attention_head_size query_pre_attn_scalar"),
        (16, "rotary_dim"),
        # Latent attention, and the indexers of sparse attention.
        (32, "q_lora_rank kv_lora_rank o_lora_rank index_head_dim indexer_head_dim"),
        (16, "qk_nope_head_dim qk_rope_head_dim v_head_dim"),
        (32, "index_n_heads indexer_n_heads"),  # with few heads many scores are 0, and top-k breaks the ties
        # Experts.
        (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
        (2, "num_experts_per_tok num_experts_per_token moe_topk moe_k"),
        (1, "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers"),
        # Recurrent layers.
        (16, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size"),
        (16, "state_size mamba_chunk_size chunk_size mamba_head_dim"),
        (8, "mamba_n_heads mamba_num_heads"),
        (4, "linear_num_value_heads linear_num_heads"),
        (2, "linear_num_key_heads n_groups"),
        (16, "hidden_size_per_layer_input laurel_rank hc_lowrank router_hidden_size adapter_rank"),
        (1, "depth num_global_layers conf_num_hidden_layers"),
        (WINDOW, "sliding_window sliding_window_size window_size attention_window_size keep_window_size"),
        (WINDOW, "attention_chunk_size local_attention local_attention_window_len index_topk indexer_budget"),
        (WINDOW, "floor_scale log_scaling_n_floor rel_extent"),
    ]
)
# These are set even if they default to None, which would turn a feature off or leave the config unusable.
_OPTIONAL = ("sliding_window", "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
_OPTIONAL += ("indexer_n_heads", "indexer_head_dim", "indexer_budget")
_LAYER_PATTERNS = ("layer_types", "layers_block_type", "mlp_layer_types", "indexer_types", "no_rope_layers")

_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_SOME_WINDOWS = {"use_sliding_window": True, "max_window_layers": 2}
_GEMMA4 = {"global_head_dim": 64, "num_kv_shared_layers": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [6, 6, 4]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {
        "head_dim": 32,
        "swa_head_dim": 32,
        **{f"swa_{name}": 4 for name in ("num_attention_heads", "num_key_value_heads")},
        **{f"swa_{name}": 16 for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")},
        **{f"swa_{name}": 32 for name in ("q_lora_rank", "kv_lora_rank")},
    },
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense"] * NUM_LAYERS},
    "emu3": {"vocabulary_map": {"<image>": 2, "<|extra_200|>": 2}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": (1, 1), "attn_resolutions": (1,)},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_num_local_tokens": 16, "index_pool_size": 80},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "longcat_flash": {"num_layers": 2, "head_dim": 16},
    "mamba2": {"num_heads": 8},
    "minimax": {"block_size": 16},
    "ministral3": {
        "rope_parameters": _ROPE | {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": WINDOW}
    },
    "mllama_text_model": {"cross_attention_layers": [1]},
    "qwen2": _SOME_WINDOWS,
    "qwen2_moe": _SOME_WINDOWS,
    "qwen3": _SOME_WINDOWS,
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "reformer": {"is_decoder": True, "attn_layers": ["local"] * 2, "axial_pos_embds_dim": (64, 64)},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type, **changes):
    """Return a small config of this type that keeps each kind of layer that the default one has."""
    default = AutoConfig.for_model(model_type)
    return type(default)(**_tiny_fields(default) | changes)


def _tiny_fields(default):
    """Choose the keywords that make a small config of the same class as `default`."""
    fields = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, PreTrainedConfig):
            fields[name] = type(value)(**_tiny_fields(value))
        elif name in _SIZES and (name in _OPTIONAL or (type(field.default) is int and field.default > 0)):
            fields[name] = _SIZES[name]
        elif name in _LAYER_PATTERNS and value and len(kinds := dict.fromkeys(value)) > 1:
            fields[name] = list(islice(cycle(kinds), NUM_LAYERS))
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value > 2:
            fields[name] = 2
    if "kv_lora_rank" in fields:  # latent attention has a key for each head, and derives the head's size
        fields.pop("head_dim", None)
        fields["num_key_value_heads"] = _SIZES["num_attention_heads"]
    return fields | OVERRIDES.get(default.model_type, {})
