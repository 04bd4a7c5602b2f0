"""Micro-batches, shared prefixes and chunked logits: the plain gradient, for less time and memory."""

import copy
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline import Group, InvalidRequest, Sample, Sampling
from tests.support.gradients import accumulate, distance, take_gradient
from tests.support.models import HYBRIDS, REFUSED, SUPPORTED, VOCAB_SIZE, build, ids, oracle
from tests.support.policies import new_policy
from workers import Recipe, advantages, completion_logprobs, policy_loss, to_tensors
from workers.training import logprobs, packing
from workers.training.gradient import accumulate_gradient
from workers.training.ranks import Ranks

TEMPERATURE = 0.7
RECIPE = Recipe(beta=0.1)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_CHUNK_VALUES", 16 * VOCAB_SIZE)
    monkeypatch.setattr(packing, "QUERY_BLOCK", 32)


def make_sample(model, prompt, tokens, temperature=TEMPERATURE, **fields):
    """A sample whose logprobs are off the model's by up to 0.3, so that some ratios are clipped."""
    exact = torch.tensor(oracle(model, prompt, tokens, temperature))
    offset = torch.linspace(-0.3, 0.3, len(tokens))
    old, reference = (exact + offset).tolist(), (exact - offset).tolist()
    return Sample(token_ids=tokens, logprobs=old, ref_logprobs=reference, **fields)


def make_group(model, lengths, prompt_length=5, temperature=TEMPERATURE):
    prompt = ids(prompt_length, seed=len(lengths))
    samples = [
        make_sample(model, prompt, ids(length, seed=10 + index), temperature, reward=index % 3)
        for index, length in enumerate(lengths)
    ]
    return Group(id="a", prompt_ids=prompt, sampling=Sampling(temperature=temperature), samples=samples)


def make_tree(model):
    """Two groups with a repeated sample, one that another continues, and branches behind a long context."""
    group = make_group(model, [3, 40, 1])
    prompt, trunk = group.prompt_ids, group.samples[1].token_ids
    branch = make_sample(model, prompt, trunk[:30] + ids(6, 1), loss_mask=[0] * 31 + [1, 0, 1, 1, 0])
    group.samples += [
        make_sample(model, prompt, trunk[:7], reward=1),
        make_sample(model, prompt, trunk[:7], reward=3),
        make_sample(model, prompt, trunk[:4] + ids(9, 2), reward=-1, branches=[branch]),
    ]
    return [group, make_group(model, [4, 2])]


def whole_batch(model, groups, beta=RECIPE.beta):
    """Return the loss and its gradient, from a plain forward pass for each sequence."""
    terms = []
    for group in groups:
        rewards = [sample.reward for sample in group.samples]
        for sample, advantage in zip(group.samples, advantages(rewards), strict=True):
            for one in sample.sequences:
                sequence = torch.tensor([*group.prompt_ids, *one.token_ids])
                start = len(group.prompt_ids)
                logits = model(sequence[None], use_cache=False).logits[0, start - 1 : -1]
                logits = logits / group.sampling.temperature
                new = -torch.nn.functional.cross_entropy(logits, sequence[start:], reduction="none")
                ratio = (new - torch.tensor(list(one.logprobs))).exp()
                ref_ratio = (torch.tensor(list(one.ref_logprobs)) - new).exp()
                surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
                term = beta * (ref_ratio - ref_ratio.log() - 1) - surrogate
                terms.append(term[torch.tensor(one.loss_mask or [1] * len(term)).bool()])
    loss = torch.cat(terms).mean()
    loss.backward()
    return loss.item(), take_gradient(model)


def record_passes(model):
    """Return a list that gets the shape of each micro-batch."""
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    return shapes


# gemma2 caps its scores and logits, granite scales them, and gpt_oss has sinks.
@pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(kind, marks=pytest.mark.slow) for kind in [*SUPPORTED, *HYBRIDS][1:])]
)
def test_shared_prefixes_give_the_plain_gradient(kind, monkeypatch):
    model = build(kind, attn_implementation="eager", initializer_range=0.05)
    groups = make_tree(model)
    loss, expected = whole_batch(model, groups)
    assert logprobs.can_pack(model)

    shapes = record_passes(model)
    result = accumulate(model, groups, RECIPE)
    assert shapes == [(1, (5 + 2 + 39 + 8 + 4) + (5 + 3 + 1))]
    assert result.loss == pytest.approx(loss, abs=1e-5)
    assert result.logprob_gap == pytest.approx(0.3, abs=1e-4)
    assert distance(take_gradient(model), expected) < 1e-5

    shapes.clear()
    monkeypatch.setattr(packing, "MAX_KEPT_COPIES", 0)
    accumulate(model, groups, RECIPE, micro_batch_tokens=20)
    assert len(shapes) > 2
    assert shapes == sorted(shapes, reverse=True)
    assert max(shapes) > (1, 20 + 24)  # recomputed, and two sequences behind their long context
    assert distance(take_gradient(model), expected) < 1e-5


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_transformers_own_checkpointing_gives_the_plain_gradient_too(kind):
    model = build(kind)
    groups = [make_group(model, [3, 9, 5])]
    _, expected = whole_batch(model, groups)
    model.train().activation_checkpointing_enable()
    accumulate(model, groups, RECIPE)
    assert distance(take_gradient(model), expected) < 1e-5
    assert model.is_activation_checkpointing


@pytest.mark.slow
@pytest.mark.expect_log("trains more slowly")
@pytest.mark.parametrize("kind", [*REFUSED, "unknown recurrent layer"])
def test_a_model_that_packing_would_change_gets_padded_rows(kind, monkeypatch, caplog):
    monkeypatch.setattr(packing, "is_recurrent", lambda _: False)
    model = build(kind if kind in REFUSED else "lfm2")
    groups = [make_group(model, [3, 40, 1, 12, 9])]
    _, expected = whole_batch(model, groups)
    assert not logprobs.can_pack(model)
    assert "trains more slowly" in caplog.text
    shapes = record_passes(model)
    accumulate(model, groups, RECIPE, micro_batch_tokens=36, packed=False)
    assert shapes == [(1, 44), (2, 16), (2, 7)]
    assert distance(take_gradient(model), expected) < 1e-5


def test_each_group_has_its_own_temperature():
    model = build()
    groups = [make_group(model, [3, 5], temperature=temperature) for temperature in (0.5, 1.0)]
    _, expected = whole_batch(model, groups)
    accumulate(model, groups, RECIPE)
    assert distance(take_gradient(model), expected) < 1e-5


def test_rows_without_a_gradient_are_not_computed_and_still_count_in_the_mean():
    model = build()
    groups = [make_group(model, [3, 20, 4]), make_group(model, [6])]  # the rewards 0, 1 and 2, and one alone
    _, expected = whole_batch(model, groups, beta=0)
    shapes = record_passes(model)
    assert accumulate(model, groups, Recipe(beta=0)).tokens == 3 + 4
    assert shapes == [(1, 5 + 2 + 3)]
    assert distance(take_gradient(model), expected) < 1e-5


def test_an_idle_pass_gives_every_parameter_a_gradient_of_zero():
    model = build("mixtral")
    assert accumulate_gradient(model, None, RECIPE, total_tokens=0, total_sequences=0).tokens == 0
    assert not take_gradient(model).any()


@pytest.mark.slow
def test_with_an_adapter_the_reference_is_the_model_without_it():
    from peft import LoraConfig, get_peft_model

    base = build()
    config = LoraConfig(r=2, lora_alpha=0.5, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(copy.deepcopy(base), config).eval()
    group = make_group(model, [3, 20, 4])
    for sample in group.samples:
        sample.ref_logprobs = oracle(base, group.prompt_ids, sample.token_ids, TEMPERATURE)
    _, expected = whole_batch(model, [group])
    for sample in group.samples:
        sample.ref_logprobs = None
    assert logprobs.can_pack(model)
    assert accumulate(model, [group], RECIPE, micro_batch_tokens=12).kl_sum > 0.1
    assert distance(take_gradient(model), expected) < 1e-5


@pytest.mark.slow
def test_a_float32_adapter_on_bfloat16_weights_is_packed(tiny, monkeypatch):
    monkeypatch.setattr(Ranks, "has_bfloat16", True)
    assert logprobs.can_pack(new_policy(tiny(), lora_rank=2, served_dtype=torch.bfloat16).model)


@pytest.mark.parametrize("packed", [False, True])
def test_a_loop_of_ones_own_gets_the_plain_gradient(packed):
    model = build(num_hidden_layers=2)
    groups = make_tree(model)
    _, expected = whole_batch(model, groups)
    empty = Sample(logprobs=[], ref_logprobs=[], reward=0)
    batch = to_tensors([*groups, Group(id="b", prompt_ids=[1], samples=[empty])], packed=packed)
    new = completion_logprobs(model, batch, temperature=TEMPERATURE)
    policy_loss(new, batch, RECIPE).loss.backward()
    assert distance(take_gradient(model), expected) < 1e-5
    with pytest.raises(InvalidRequest, match="needs max_tokens"):
        policy_loss(new, batch, Recipe(loss="dr_grpo"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast_multiplies_in_bfloat16_and_accumulates_in_float32(device):
    plain, model = build(initializer_range=0.02), build(initializer_range=0.02).to(device)
    groups = [make_group(plain, [3, 40])]
    dtypes = set()
    for linear in (model.lm_head, model.model.layers[0].mlp.up_proj):
        linear.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    accumulate(model, groups, RECIPE, micro_batch_tokens=36, autocast=True)
    assert dtypes == {torch.bfloat16}
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}
    assert distance(take_gradient(model), whole_batch(plain, groups)[1]) < 0.1


class PeakMemory(TorchDispatchMode):
    """Measures the most bytes that the tensors made inside the block hold at one time."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._live = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self._live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self._live.values()))
        return result


def peak_bytes(model, lengths, micro_batch_tokens, prompt_length=5):
    group = make_group(model, lengths, prompt_length)
    with PeakMemory() as memory:
        accumulate(model, [group], RECIPE, micro_batch_tokens)
    return memory.peak


NARROW = {"hidden_size": 8, "head_dim": 2, "intermediate_size": 8}


def test_neither_pass_holds_the_logits_of_a_whole_sample(monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_CHUNK_VALUES", 16 * 10_000)
    model = build(**NARROW, vocab_size=10_000, num_hidden_layers=1)
    one_sample = 400 * 10_000 * 4
    assert one_sample / 400 * 16 < peak_bytes(model, [400], micro_batch_tokens=4096) < one_sample / 3


def test_a_sample_longer_than_a_micro_batch_keeps_one_layer_of_activations():
    model = build(**{**NARROW, "intermediate_size": 512}, num_hidden_layers=8)
    kept = peak_bytes(model, [200], micro_batch_tokens=204)
    assert peak_bytes(model, [200], micro_batch_tokens=203) < kept / 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_memory_is_linear_in_the_length(kind):
    model = build(kind, **NARROW, num_hidden_layers=1, attn_implementation="eager")
    short, long = (peak_bytes(model, [size, size], 10_000, prompt_length=2 * size) for size in (100, 400))
    assert long < 4.2 * short
