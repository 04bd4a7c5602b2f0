"""Micro-batches and chunked logits: the gradient of the whole batch, in a fraction of the memory.

Under torchrun, this module is one rank of the test on two ranks.
"""

import subprocess
import sys
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from pipeline import Group, Sample, Sampling
from pipeline.runtime.child import free_port
from tests.support.models import SUPPORTED, build, ids, oracle
from workers.training import logprobs
from workers.training.loss import accumulate_gradient
from workers.training.options import Recipe
from workers.training.ranks import Ranks
from workers.training.tensors import advantages

TEMPERATURE = 0.7
BETA = 0.1


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_CHUNK_TOKENS", 16)


def make_group(model, lengths):
    """A group whose logprobs are off the model's by up to 0.3, so that some ratios are clipped."""
    prompt = ids(5, seed=len(lengths))
    samples = []
    for index, length in enumerate(lengths):
        completion = ids(length, seed=10 + length)
        exact = torch.tensor(oracle(model, prompt, completion, TEMPERATURE))
        offset = torch.linspace(-0.3, 0.3, length)
        old, reference = (exact + offset).tolist(), (exact - offset).tolist()
        samples.append(Sample(token_ids=completion, logprobs=old, ref_logprobs=reference, reward=index % 3))
    return Group(id="a", prompt_ids=prompt, sampling=Sampling(temperature=TEMPERATURE), samples=samples)


def whole_batch(model, groups):
    """Return the loss and its gradient, from plain forward passes and a single backward pass."""
    terms = []
    for group in groups:
        rewards = [sample.reward for sample in group.samples]
        for sample, advantage in zip(group.samples, advantages(rewards), strict=True):
            sequence = torch.tensor([*group.prompt_ids, *sample.token_ids])
            start = len(group.prompt_ids)
            logits = model(sequence[None]).logits[0, start - 1 : -1] / TEMPERATURE
            new = -torch.nn.functional.cross_entropy(logits, sequence[start:], reduction="none")
            ratio = (new - torch.tensor(list(sample.logprobs))).exp()
            ref_ratio = (torch.tensor(list(sample.ref_logprobs)) - new).exp()
            surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            terms.append(BETA * (ref_ratio - ref_ratio.log() - 1) - surrogate)
    loss = torch.cat(terms).mean()
    loss.backward()
    return loss.item(), gradients(model)


def accumulate(model, group, micro_batch_tokens, *, total_tokens=None, autocast=False):
    return accumulate_gradient(
        model,
        group,
        Recipe(beta=BETA),
        total_sequences=len(group.samples),
        total_tokens=total_tokens or sum(len(sample.token_ids) for sample in group.samples),
        micro_batch_tokens=micro_batch_tokens,
        autocast=autocast,
    )


def gradients(model):
    return {name: parameter.grad.cpu() for name, parameter in model.named_parameters()}


def assert_close(ours, expected, tolerance=1e-4):
    for name, gradient in expected.items():
        assert (ours[name] - gradient).norm() <= tolerance * gradient.norm() + 1e-7, name


def record_passes(model):
    """Return a list that gets the shape of each micro-batch."""
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    return shapes


@pytest.mark.parametrize("kind", SUPPORTED)  # gemma2 caps its logits, granite scales them, gpt2 has dropout
def test_micro_batches_add_up_to_the_whole_batch(kind, tiny):
    plain = AutoModelForCausalLM.from_pretrained(tiny(kind), attn_implementation="eager")
    group = make_group(plain, [3, 40, 1, 12, 9])
    loss, expected = whole_batch(plain, [group])

    model = logprobs.load_model(tiny(kind))
    shapes = record_passes(model)
    result = accumulate(model, group, micro_batch_tokens=36)
    assert shapes == [(1, 45), (2, 17), (2, 8)]
    assert result.loss == pytest.approx(loss, abs=1e-5)
    assert result.logprob_gap == pytest.approx(0.3, abs=1e-4)
    assert_close(gradients(model), expected)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2", "mamba2", "granitemoehybrid", "nemotron_h"])
def test_no_recurrent_state_passes_between_samples_or_comes_from_padding(kind):
    plain, model = build(kind), build(kind)
    group = make_group(plain, [3, 70, 1, 12, 9])  # a gated delta net works on 64 tokens at a time
    loss, expected = whole_batch(plain, [group])
    shapes = record_passes(model)
    result = accumulate(model, group, micro_batch_tokens=70)
    assert shapes == [(1, 75), (4, 17)]
    assert result.loss == pytest.approx(loss, abs=1e-5)
    assert result.logprob_gap == pytest.approx(0.3, abs=1e-4)
    assert_close(gradients(model), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast_multiplies_in_bfloat16_and_accumulates_in_float32(device):
    plain, model = build(initializer_range=0.02), build(initializer_range=0.02).to(device)
    group = make_group(plain, [3, 40])
    dtypes = set()
    for linear in (model.lm_head, model.model.layers[0].mlp.up_proj):
        linear.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    accumulate(model, group, micro_batch_tokens=36, autocast=True)
    assert dtypes == {torch.bfloat16}
    assert {gradient.dtype for gradient in gradients(model).values()} == {torch.float32}
    assert_close(gradients(model), whole_batch(plain, [group])[1], tolerance=0.1)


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


def peak_bytes(model, lengths, micro_batch_tokens):
    group = make_group(model, lengths)
    with PeakMemory() as memory:
        accumulate(model, group, micro_batch_tokens)
    return memory.peak


NARROW = {"hidden_size": 8, "head_dim": 2, "intermediate_size": 8}


def test_neither_pass_holds_the_logits_of_a_whole_sample():
    model = build(**NARROW, vocab_size=10_000, num_hidden_layers=1)
    one_sample = 400 * 10_000 * 4
    assert one_sample / 400 * 16 < peak_bytes(model, [400], micro_batch_tokens=4096) < one_sample / 3


def test_a_sample_longer_than_a_micro_batch_keeps_one_layer_of_activations():
    model = build(**{**NARROW, "intermediate_size": 512}, num_hidden_layers=8)
    kept = peak_bytes(model, [200], micro_batch_tokens=205)
    assert peak_bytes(model, [200], micro_batch_tokens=204) < kept / 3


RANK_LENGTHS = [[3, 40, 1, 12, 9], [2, 4]]


def run_rank(out):
    ranks = Ranks()
    model = build()
    group = make_group(model, RANK_LENGTHS[0 if ranks.first else 1])
    shapes = record_passes(model)
    accumulate(model, group, micro_batch_tokens=36, total_tokens=sum(map(sum, RANK_LENGTHS)))
    ranks.all_reduce_gradients(model.parameters())
    assert ranks.gather(len(shapes)) == [3, 1]
    save_file(gradients(model), f"{out}/{'first' if ranks.first else 'second'}")
    ranks.close()


@pytest.mark.slow
def test_ranks_with_unequal_numbers_of_micro_batches_get_the_whole_gradient(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    command = [*torchrun, f"--master-port={free_port()}", "-m", __name__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr

    model = build()
    _, expected = whole_batch(model, [make_group(model, lengths) for lengths in RANK_LENGTHS])
    for rank in ("first", "second"):
        assert_close(load_file(tmp_path / rank), expected)


if __name__ == "__main__":
    run_rank(sys.argv[1])
