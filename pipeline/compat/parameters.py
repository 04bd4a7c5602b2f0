"""Translates other servers' sampling parameters to `Sampling`, and refuses those that we cannot honour.

The names are those of OpenAI's API, vLLM, SGLang and transformers. Any other name passes as a client's own
label, unless it is of a family of unsupported names, or looks like a misspelt parameter.
"""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.samples import CONSTRAINTS, Sampling
from pipeline.rows import json_cell

_ALIASES = {
    **dict.fromkeys(["max_new_tokens", "max_completion_tokens"], "max_tokens"),
    **dict.fromkeys(["thinking_token_budget", "max_thinking_tokens"], "thinking_budget"),
    **dict.fromkeys(["ebnf", "guided_grammar"], "grammar"),
    "sampling_seed": "seed",
    "min_new_tokens": "min_tokens",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
}
_STRUCTURED_OUTPUTS = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}
_ANY_OBJECT = {"type": "object"}
_SUPPORTED = {*Sampling.model_fields, *_ALIASES, "response_format", "structured_outputs"}
_MAX_FIELDS = 1024  # of one object

# What a route declares never reaches these tables, so they also hold the fields of the other routes.
_OFF_IF_FALSE = """
    top_a top_h min_length
    max_length max_time use_beam_search allowed_token_ids bad_words bad_words_ids
    suppress_tokens begin_suppress_tokens
    sequence_bias force_words_ids stop_strings eos_token_id penalty_alpha epsilon_cutoff eta_cutoff mirostat
    no_repeat_ngram_size repetition_detection trace_decode_token_ids watermark
    max_output_tokens stop_sequences stop_strs stop_regex_strs
    logits_processors custom_logit_processor custom_params extra_args vllm_xargs extra_body sampling_params
    structural_tag stop_regex
    include_stop_str_in_output no_stop_trim echo token_ids_logprob token_ids_logprob_rows logprob_token_ids
    prompt_logprob_token_ids top_logprobs_num multi_item_delimiter_indices token_indices_to_pool
    prompt text messages input_ids token_ids prompt_token_ids system suffix documents tools functions task
    truncate_prompt_tokens continue_final_message chat_template chat_template_kwargs doc_split_options
    reasoning_effort require_reasoning session_params kv_transfer_params ec_transfer_params
    bidir_prefix_len decision_layout positional_embed_overrides input_embeds prompt_embeds
    multi_modal_data features content_parts image_data audio_data video_data image images audio
    media_io_kwargs images_config min_dynamic_patch max_dynamic_patch
    lora_path lora_id lora_request
"""
_OFF_IF_NULL = "prompt_logprobs thinking enable_thinking web_search_options moderation"
_ON_IF_TRUE = "add_generation_prompt add_special_tokens do_sample include_reasoning separate_reasoning"
_FALSE: tuple[object, ...] = (False, "", [], {})
# Each unsupported parameter, with the values besides null at which it has no effect
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(_OFF_IF_FALSE.split(), _FALSE),
    **dict.fromkeys(_OFF_IF_NULL.split(), ()),
    **dict.fromkeys(_ON_IF_TRUE.split(), (True,)),
    **dict.fromkeys(["length_penalty", "typical_p", "guidance_scale"], (1,)),
    **dict.fromkeys(["best_of", "num_beams", "beam_width", "num_return_sequences"], (1,)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none",)),
    # Replies that have no switch for these always hold them.
    **dict.fromkeys(["logprobs", "return_logprob", "return_token_ids"], (False, True)),
    "return_tokens_as_token_ids": (False, True),
    "logprob_start_len": (-1,),
    "modalities": ([], ["text"]),
    "output_mode": ("tokens",),
    "verbosity": ("medium",),
    "reasoning": ({}, {"enabled": True}),  # Atropos sends it for every model that thinks
}
_UNSUPPORTED_FAMILIES = re.compile(r"^return_|^guided_(?!decoding_backend$)|_(penalty|budget|embeds)$")


def refuse_unsupported(fields: Mapping[str, Any]) -> None:
    """Raise `InvalidRequest` if a parameter that we do not implement is set to change the result."""
    if len(fields) > _MAX_FIELDS:
        raise InvalidRequest(f"{len(fields):,} fields; the limit is {_MAX_FIELDS:,}")
    for key, value in fields.items():
        name = str(key)[:80]
        if value is None or name in _SUPPORTED:
            continue
        if name in _NEUTRAL or _UNSUPPORTED_FAMILIES.search(name):
            if value not in _NEUTRAL.get(name, _FALSE):
                raise InvalidRequest(f"{name}: not supported here, and it would change the result")
        elif meant := get_close_matches(name.lower(), _SUPPORTED, n=1, cutoff=0.85):
            raise InvalidRequest(f"{name}: unknown; did you mean {meant[0]}?")


def refuse_misplaced(fields: Mapping[str, Any]) -> None:
    """Check the fields that lie beside a request's `sampling_params`, where no parameter is read."""
    if misplaced := [name for name in fields.keys() & _SUPPORTED if fields[name] is not None]:
        raise InvalidRequest(f"{min(misplaced)}: belongs in sampling_params")
    refuse_unsupported(fields)


def sampling_from(fields: Mapping[str, Any], **defaults: Any) -> Sampling:
    """Build a `Sampling` from a request's fields. A field that is missing or null takes its default."""
    if not isinstance(fields, Mapping):
        raise InvalidRequest("sampling_params: expected an object")
    if isinstance(extra := fields.get("extra_body"), Mapping):  # Atropos passes the SDK's keyword on as it is
        fields = {**fields, "extra_body": None, **extra}
    refuse_unsupported(fields)
    given = {name: value for name, value in fields.items() if name in _SUPPORTED and value is not None}
    if "max_completion_tokens" in given:  # OpenAI's newer name wins
        given.pop("max_tokens", None)
    ours: dict[str, Any] = {}
    for key in sorted(given, key=lambda key: key not in Sampling.model_fields):
        for name, value in _translate(key, given[key]):
            if name == "json_schema":  # SGLang's is JSON text, and vLLM's may be
                value = json_cell(value, key, dict)
            if ours.setdefault(name, value) is not value and ours[name] != value:
                raise InvalidRequest(f"{key}: contradicts {name}")
    return Sampling(**(defaults | ours))


def _translate(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the fields of `Sampling` that one of a request's parameters sets."""
    name = _ALIASES.get(key, key)
    if key == "response_format":
        match value:
            case {"type": "json_object"}:
                yield "json_schema", _ANY_OBJECT
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                yield "json_schema", schema
            case _ if value != {"type": "text"}:
                raise InvalidRequest(
                    f"{key}: expected the type text, json_object, or json_schema with json_schema.schema"
                )
    elif key == "structured_outputs":
        for option, setting in (json_cell(value, key, dict) or {}).items():
            if option in _STRUCTURED_OUTPUTS:
                yield from _translate(_STRUCTURED_OUTPUTS[option], setting)
            elif setting and option == "json_object":
                yield "json_schema", _ANY_OBJECT
            elif setting:
                raise InvalidRequest(
                    f"{key}: {option!s:.80} is not supported, and it would change the result"
                )
    elif name not in CONSTRAINTS or value not in (None, "", []):
        yield name, value
