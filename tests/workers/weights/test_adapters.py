"""What is published computes the trainer's function, or is refused: PEFT's adapters, wrappers and folders."""

import copy
import json
import sys
from types import ModuleType

import peft
import pytest
import torch
from peft import LoraConfig, PeftType, get_peft_model
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from pipeline.protocol.errors import BadWeights, ModelRefused
from tests.support.adapters import PROMPT, TARGETS, lora, rounded, small, train
from tests.support.models import ids, oracle_rows, save
from tests.support.wrappers import build_wrapper
from workers.engine.remote.checkpoints import merge
from workers.model.checkpoint.adapter_folder import AdapterFolder
from workers.model.checkpoint.adapters import MERGEABLE
from workers.model.checkpoint.architecture import load_config
from workers.model.checkpoint.wrappers import keep_language_model
from workers.model.decoder import load_unmerged
from workers.model.lora import install
from workers.weights.layout import Layout
from workers.weights.saved import read_checkpoint
from workers.weights.snapshot import Snapshot, _device_checksum, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on configurations


def logprobs(model):
    return oracle_rows(model, [5], ids(20))


def served(policy, base):
    """Return the logprobs of a worker that has `base` and loads a snapshot."""
    layout = Layout.of(base)
    base.load_state_dict(layout.fit(policy.tensors), strict=False)
    adapter = {own: one for name, one in policy.adapter.items() if (own := layout.own_name(name))}
    install(base, adapter)
    return logprobs(base)


def assert_equal(first, second):
    assert first.fingerprint == second.fingerprint
    torch.testing.assert_close(first[:2], second[:2], rtol=0, atol=0)


def assert_no_gap(model, base):
    """The model is published exactly and left as it was, and so is its state dict beside an empty model."""
    state = copy.deepcopy(model.state_dict())
    untrained = logprobs(base)
    weights = snapshot(model, None)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    expected = logprobs(model)
    assert (untrained - expected).abs().max() > 5e-3
    assert (served(weights, base) - expected).abs().max() < 1e-4

    for weight in model.parameters():
        weight.data = weight.data.new_empty(0)  # as under ZeRO-3
    gathered = {f"module.{name}": tensor for name, tensor in state.items()}
    torch.testing.assert_close(snapshot(gathered, None, model=model)[:2], weights[:2])


OPTIONS = {
    "PROMPT_TUNING": PROMPT,
    "MULTITASK_PROMPT_TUNING": PROMPT,
    "P_TUNING": {**PROMPT, "encoder_hidden_size": 8},
    "PREFIX_TUNING": PROMPT,
    "CARTRIDGE": PROMPT,
    "CPT": {"task_type": "CAUSAL_LM"},
    "ADAPTION_PROMPT": {"task_type": "CAUSAL_LM", "adapter_len": 2, "adapter_layers": 1},
    "SHADOW": {"task_type": "CAUSAL_LM"},
    "ADALORA": {"target_modules": TARGETS, "total_step": 10},
    "ADAMSS": {"target_modules": TARGETS, "r": 8, "num_subspaces": 2},
    "BEFT": {"target_modules": ["q_proj", "v_proj"]},  # it needs layers that have a bias
    "C3A": {"target_modules": TARGETS, "block_size": 8},
    "FOURIERFT": {"target_modules": TARGETS, "n_frequency": 50},
    "IA3": {"target_modules": TARGETS, "feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm", "norm"]},
    "MISS": {"target_modules": TARGETS, "r": 8},
    "OFT": {"target_modules": TARGETS, "oft_block_size": 8},
    "ROAD": {"target_modules": TARGETS, "group_size": 8},
    "SHIRA": {"target_modules": TARGETS, "r": 2},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": ids(20)[:3]},
    "VBLORA": {"target_modules": TARGETS, "vector_length": 8, "num_vectors": 4},
    "WAVEFT": {"target_modules": TARGETS, "n_frequency": 50},
}


def alternate_rows(rows, count, *_, **__):
    return torch.arange(len(rows)) % count, count


@pytest.mark.parametrize("kind", [kind.value for kind in PeftType])
def test_every_kind_of_adapter_has_no_gap_or_is_refused_by_name(kind, tmp_path, monkeypatch):
    if kind == "ADAMSS":  # it groups rows with scikit-learn, which we do not depend on. Any grouping will do.
        monkeypatch.setitem(sys.modules, "sklearn", ModuleType("sklearn"))
        monkeypatch.setattr("peft.tuners.adamss.layer.clustering_Z", alternate_rows)
    base_kind = "llama" if kind == "ADAPTION_PROMPT" else "qwen2"
    options = OPTIONS.get(kind, {"target_modules": TARGETS})
    if kind == "XLORA":
        lora().save_pretrained(tmp_path)
        options = {"task_type": "CAUSAL_LM", "hidden_size": 32, "adapters": {"0": str(tmp_path)}}
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind](**options)
    model = train(get_peft_model(small(base_kind, use_cache=False), config))
    with pytest.raises(BadWeights, match="from a PEFT model"):
        snapshot(model.state_dict(), None)
    if kind in MERGEABLE:
        assert_no_gap(model, small())
    else:
        with pytest.raises(BadWeights, match=f"kind {kind},"):
            snapshot(model, None)


TOKENS = ids(20)[:3]
LORAS = [
    ("qwen3_moe", {"target_modules": "all-linear"}),
    ("mixtral", {"target_modules": "all-linear"}),
    ("gpt_oss", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
    ("qwen2", {"use_dora": True}),
    ("qwen2", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 3}}),
    ("qwen2", {"lora_dropout": 0.5, "bias": "all"}),
    ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True}),
    ("qwen2", {"init_lora_weights": "pissa"}),
    ("qwen2", {"target_modules": ["embed_tokens", "lm_head"]}),
    ("qwen2", {"target_modules": ["embed_tokens"], "use_dora": True}),
    ("qwen2", {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
    ("qwen2", {"trainable_token_indices": TOKENS}),
    ("llama", {"trainable_token_indices": TOKENS}),  # this and the next have tied embeddings
    ("gemma2", {"trainable_token_indices": TOKENS}),
    ("llama", {"target_modules": ["lm_head"]}),
    ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
]


@pytest.mark.parametrize(("kind", "options"), LORAS, ids=str)
def test_lora_has_no_gap_as_a_model_a_state_dict_or_a_folder(kind, options, tmp_path):
    base = small(kind)
    base.save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    model = lora(base, **options)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    from_folder = snapshot(read_checkpoint(str(tmp_path / "adapter")), None)
    assert (served(from_folder, small(kind)) - logprobs(model)).abs().max() < 1e-4
    assert_no_gap(model, small(kind))


def two_adapters(**options):
    model = lora(modules_to_save=["norm"], **options)
    model.add_adapter("other", LoraConfig(r=2, target_modules=["q_proj", "up_proj"], **options))
    model.set_adapter("other")
    return train(model, seed=1)


@pytest.mark.parametrize("use_dora", [False, True])
def test_only_active_adapters_are_published(use_dora):
    assert_no_gap(two_adapters(use_dora=use_dora), small())
    both = two_adapters(use_dora=use_dora)
    both.base_model.set_adapter(["default", "other"])
    assert_no_gap(both, small())


def test_adapters_of_mixed_kinds_and_injected_ones_have_no_gap():
    mixed = get_peft_model(small(), LoraConfig(target_modules=TARGETS), mixed=True)
    mixed.add_adapter("other", peft.LoHaConfig(target_modules=TARGETS))
    mixed.set_adapter(["default", "other"])
    assert_no_gap(train(mixed), small())
    assert_no_gap(train(peft.inject_adapter_in_model(LoraConfig(target_modules=TARGETS), small())), small())


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"trainable_token_indices": TOKENS}], ids=str)
@pytest.mark.parametrize("merged", [False, True])
def test_disabled_adapters_are_left_out_and_merged_ones_count_once(options, merged):
    model = lora(modules_to_save=["norm"], **options)
    if merged:
        model.merge_adapter()
    assert (served(snapshot(model, None), small()) - logprobs(model)).abs().max() < 1e-4
    with model.disable_adapter():
        assert (served(snapshot(model, None), small()) - logprobs(model)).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("qwen2", {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "aLoRA"),
        ("qwen2", {"target_modules": ["down_proj"], "lora_bias": True}, "no bias"),
        ("llama", {"target_modules": ["embed_tokens"]}, "tied"),
        ("llama", {"modules_to_save": ["lm_head"]}, "tied"),
        ("llama", {"layer_replication": [(0, 2), (1, 2)]}, "no weight named"),
    ],
    ids=str,
)
def test_lora_that_the_workers_model_cannot_hold_is_refused(kind, options, message):
    with pytest.raises(BadWeights, match=message):
        served(snapshot(lora(small(kind), **options), None), small(kind))


def test_a_merge_that_changes_a_layers_output_is_refused(monkeypatch):
    model = lora(lora_bias=True, target_modules=["q_proj"])
    delta = peft.tuners.lora.Linear.get_delta_weight
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda *args: 0.99 * delta(*args))
    with pytest.raises(BadWeights, match=r"lora adapter of model.layers.0.self_attn.q_proj .* its output"):
        snapshot(model, None)


def test_a_half_precision_model_is_merged_in_float32_and_rounded_once():
    model = lora(small().bfloat16(), use_dora=True)
    random_state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        weights = snapshot(model.train(), torch.bfloat16)
    assert model.training
    assert torch.equal(torch.get_rng_state(), random_state)
    expected = model.float().merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(weights.tensors, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("qwen2", {"use_dora": True}), ("qwen2", {"target_modules": ["embed_tokens"]}), LORAS[1]],
    ids=str,
)
def test_a_merge_is_refused_where_rounding_would_lose_the_update(kind, options):
    model = get_peft_model(rounded(small(kind)), LoraConfig(**{"target_modules": TARGETS, **options}))
    snapshot(model, torch.bfloat16)  # nothing is learned yet
    for weight in model.parameters():
        weight.data += 1e-6 * weight.requires_grad
    with pytest.raises(BadWeights, match=r"merged into bfloat16 weights, only \d+% of"):
        snapshot(model, torch.bfloat16)
    snapshot(model, torch.float32)


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_a_server_gets_a_lora_merged_unless_rounding_would_lose_it(kind):
    model = lora(rounded(small(kind)), target_modules="all-linear")
    worker = small(kind)
    weights, adapter, _ = snapshot(model, None)
    merged = Snapshot(merge(worker, weights, adapter, torch.float32), {}, None)
    assert (served(merged, worker) - logprobs(model)).abs().max() < 1e-4
    early = {name: one._replace(scale=1e-4) for name, one in adapter.items()}
    merge(worker, weights, early, torch.float32)
    for dtype in torch.bfloat16, None:
        with pytest.raises(BadWeights, match="merged into bfloat16"):
            merge(worker, weights, early, dtype)


def test_a_server_refuses_a_lora_on_a_tied_head():
    weights, adapter, _ = snapshot(lora(small("llama"), target_modules=["lm_head"]), None)
    with pytest.raises(BadWeights, match="untie"):
        merge(small("llama"), weights, adapter, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "change",
    [
        Tensor.neg_,
        lambda w: w.mul_(2),
        lambda w: w.copy_(w.flip(0)),
        lambda w: w.view(torch.uint8)[3, 0].add_(1),
    ],
    ids=["sign", "scale", "order", "one bit"],
)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_loras_base_is_copied_again_only_if_it_has_changed(dtype, change, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr("workers.weights.snapshot._host_checksum", _device_checksum)
    model = lora(small().to(dtype))
    first = snapshot(model, None)
    assert snapshot(train(model), None, last=first).tensors is first.tensors
    assert snapshot(model, torch.float16, last=first).tensors is not first.tensors
    weight = model.get_decoder().layers[1].mlp.up_proj.weight
    change(weight.data)
    assert snapshot(model, None, last=first).tensors["model.layers.1.mlp.up_proj.weight"].equal(weight)


def test_a_state_dict_must_match_its_peft_model():
    model = lora()
    state = model.state_dict()
    name = next(name for name in state if "lora_B" in name)
    with pytest.raises(BadWeights, match=r"holds .*lora_B.other"):
        snapshot({**state, name.replace("default", "other"): state[name]}, None, model=model)
    del state[name]
    with pytest.raises(BadWeights, match=r"lacks .*lora_B.default"):
        snapshot(state, None, model=model)


def test_a_parameter_that_zero_3_has_emptied_is_refused():
    model = small()
    weight = model.model.norm.weight
    weight.ds_numel, weight.data = weight.numel(), torch.empty(0)
    with pytest.raises(BadWeights, match=r"model.norm.weight is sharded"):
        snapshot(model, None)


WRAPPERS = {"c": torch.compile, "d": torch.nn.DataParallel, "a": checkpoint_wrapper}


@pytest.mark.parametrize("order", ["cd", "dc", "dcd", "adc", "cad"])
@pytest.mark.parametrize("make", [small, lora])
@pytest.mark.slow
def test_wrappers_nest_in_any_order(order, make):
    model = make()
    expected = snapshot(model, None)
    layers = model.get_decoder().layers
    layers[0].self_attn.q_proj = checkpoint_wrapper(layers[0].self_attn.q_proj)
    layers[1] = torch.compile(checkpoint_wrapper(layers[1]))
    for letter in order:
        model = WRAPPERS[letter](model)
    assert_equal(snapshot(model, None), expected)
    assert_equal(snapshot(model.state_dict(), None, model=model), expected)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("with_config", [True, False])
def test_a_checkpoint_may_have_the_names_of_wrappers(kind, with_config, tmp_path):
    model = train(small(kind))
    state = {f"_orig_mod.module.{name}": tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    if with_config:
        model.config.save_pretrained(tmp_path)
    weights = snapshot(read_checkpoint(str(tmp_path)), None)
    assert (served(weights, small(kind)) - logprobs(model)).abs().max() < 1e-4


def test_two_weights_of_one_name_are_refused(tmp_path):
    with pytest.raises(BadWeights, match="two weights are named w"):
        snapshot({"w": torch.zeros(1), "module.w": torch.ones(1)}, None)
    for name in "ab":
        save_file({"w": torch.zeros(1)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(BadWeights, match=r"w is in b.safetensors and in another"):
        read_checkpoint(str(tmp_path))


@pytest.fixture
def base(tmp_path):
    """A model that an adapter's folder can name as its base."""
    model = small()
    model.name_or_path = save(model, tmp_path / "base")
    return model


@pytest.mark.parametrize(
    ("options", "is_plain"),
    [
        ({"use_rslora": True, "alpha_pattern": {"q_proj": 3}}, True),
        ({"use_dora": True}, False),
        ({"modules_to_save": ["norm"]}, False),
        ({"init_lora_weights": "pissa"}, False),
    ],
    ids=str,
)
def test_a_folder_gives_a_plain_lora_unmerged_and_leaves_its_base_alone(options, is_plain, base, tmp_path):
    model, worker = lora(base, **options), small()
    model.save_pretrained(tmp_path)
    adapter = AdapterFolder.find(str(tmp_path)).unmerged(worker)
    torch.testing.assert_close(worker.state_dict(), small().state_dict(), rtol=0, atol=0)
    assert (adapter is not None) == is_plain
    if is_plain:
        assert (
            served(Snapshot(worker.state_dict(), adapter, None), worker) - logprobs(model)
        ).abs().max() < 1e-4


def test_a_worker_refuses_a_folder_whose_merge_it_would_round_away(base, tmp_path):
    model = lora(base, target_modules=["embed_tokens"])
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    load_unmerged(load_config(str(tmp_path)), torch.bfloat16)
    model.get_input_embeddings().lora_embedding_A["default"].data *= 1e-5
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    load_unmerged(load_config(str(tmp_path)), torch.float32)
    with pytest.raises(ModelRefused, match="merged into bfloat16"):
        load_unmerged(load_config(str(tmp_path)), torch.bfloat16)


def test_a_lora_on_a_tied_head_fits_a_worker_that_has_untied_it():
    model = lora(small("llama"), target_modules=["q_proj", "lm_head"])
    model.get_decoder().norm.weight.data = torch.ones(32, 4)[:, 0]  # not contiguous
    worker = small("llama", tie_word_embeddings=False)
    assert (served(snapshot(model, None), worker) - logprobs(model)).abs().max() < 1e-4


@pytest.mark.parametrize("damage", ["extra", "missing", "untargeted", "pickle", "init", "bare"])
def test_an_adapter_folder_that_cannot_be_loaded_in_full_is_refused(damage, base, tmp_path):
    lora(base).save_pretrained(tmp_path)
    file, config_file = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    tensors, config = copy.deepcopy(load_file(file)), json.loads(config_file.read_text())
    name = next(name for name in tensors if "q_proj.lora_B" in name)
    if damage == "extra":
        tensors[name.replace("layers.0", "layers.9")] = tensors[name].clone()
    elif damage == "missing":
        del tensors[name]
    elif damage == "untargeted":
        config["target_modules"] = ["down_proj"]
    elif damage == "init":
        config["init_lora_weights"] = "pissa_niter_4"
    save_file(tensors, file)
    config_file.write_text(json.dumps(config))
    if damage == "pickle":
        file.rename(tmp_path / "adapter_model.bin")
    message = {"pickle": "no adapter_model.safetensors", "init": "pissa_niter_4", "bare": "PEFT model"}.get(
        damage, "q_proj"
    )
    with pytest.raises(BadWeights, match=message):
        snapshot(read_checkpoint(str(file if damage == "bare" else tmp_path)), None)


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_folder_of_prompt_or_prefix_tuning_is_refused(config, base, tmp_path):
    get_peft_model(base, config(**PROMPT)).save_pretrained(tmp_path)
    with pytest.raises(BadWeights, match="_TUNING"):
        snapshot(read_checkpoint(str(tmp_path)), None)


@pytest.mark.expect_log("not those in its folders other")
def test_an_adapter_folder_may_hold_new_tokens_and_more_adapters(base, tmp_path, caplog):
    folder = tmp_path / "adapter"
    base.resize_token_embeddings(310, mean_resizing=False)
    model = lora(base)
    model.add_adapter("other", LoraConfig(target_modules=TARGETS))
    model.save_pretrained(folder, save_embedding_layers=True)
    weights = snapshot(read_checkpoint(str(folder)), None)
    assert (served(weights, small(vocab_size=310)) - logprobs(model)).abs().max() < 1e-4
    assert "not those in its folders other" in caplog.text


@pytest.mark.parametrize("kind", ["qwen3_5", "llava"])
@pytest.mark.parametrize("saved", ["whole", "without towers", "adapter"])
def test_the_folder_of_a_multimodal_wrapper_has_no_gap(kind, saved, tmp_path):
    model, worker = build_wrapper(kind), build_wrapper(kind)
    keep_language_model(worker)
    if saved == "adapter":
        model.name_or_path = save(model, tmp_path / "base")
        model = lora(model)
    elif saved == "without towers":
        keep_language_model(model)
    train(model).save_pretrained(tmp_path)
    weights = snapshot(read_checkpoint(str(tmp_path)), None)
    assert (served(weights, worker) - logprobs(model)).abs().max() < 1e-3
