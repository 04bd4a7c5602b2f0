"""The gated delta net's kernel against the module's own `forward`."""

import pytest
import torch

from tests.support.models import FUSED, build, ids, oracle, save
from tests.workers.model.backends.test_cpu import logprobs
from workers.model.backends.cpu.delta_net import DeltaNet
from workers.model.backends.cpu.kernels import DTYPES, load_kernels
from workers.model.backends.cpu.packed_weight import pack_weights
from workers.model.backends.protocol import Unsupported
from workers.model.builder import build_model
from workers.model.forward_batch import ForwardBatch
from workers.model.lora import Lora, is_linear
from workers.model.recurrent import RecurrentLayer, StateCache, is_recurrent
from workers.model.step import Chunk

# The values take a whole strip and a rest at every vector width but the narrowest.
SHAPE = {"linear_key_head_dim": 32, "linear_value_head_dim": 80, "linear_num_value_heads": 6}


@pytest.fixture
def kernels():
    return load_kernels() or pytest.skip("no C compiler with OpenMP")


def recurrent_module(kind, **changes):
    module = next(filter(is_recurrent, build(kind, **changes).modules())).requires_grad_(False)
    for weight in module.parameters():
        weight.add_(torch.randn_like(weight) / 20)
    return module


def runner(kernels, module, threads):
    """Return a function that runs a step on the kernel, with slots that begin as NaN."""
    layer = RecurrentLayer(module, 1)
    _, example = layer(module.conv1d.weight.new_zeros(1, 1, 128), None, {})
    states = StateCache({layer: example}, 4)
    for slots in states.slots_of(module).tensors():
        slots[:4] = torch.nan
    net = DeltaNet(kernels, module)

    def step(*chunks):
        """Each chunk comes with its whole sequence."""
        hidden = torch.cat([sequence[chunk.start : chunk.end] for chunk, sequence in chunks])
        batch = ForwardBatch([chunk for chunk, _ in chunks], 16)
        return net(batch, states, hidden[None], threads)[0].split([chunk.size for chunk in batch.chunks])

    return step


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_next"])
@torch.inference_mode()
def test_any_chunks_and_threads_give_the_modules_output_with_the_same_bits(kernels, kind, dtype):
    module = recurrent_module(kind, **SHAPE).to(dtype)
    module.A_log.sub_(4)  # so that the state remembers
    parent = torch.randn(30, 128).to(dtype)
    child = torch.cat([parent[:10], torch.randn(20, 128).to(dtype)])
    expected = module.float()(torch.stack([parent, child]).float())
    pack_weights(module.to(dtype), kernels)

    whole = runner(kernels, module, 1)((Chunk([], 0, 30), parent), (Chunk([], 0, 30, state_slot=1), child))
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    torch.testing.assert_close(torch.stack(whole).float(), expected, atol=tolerance, rtol=tolerance)

    step = runner(kernels, module, 3)
    [first] = step((Chunk([], 0, 1, state_slot=3), parent))
    [second] = step((Chunk([], 1, 9, state_slot=3, save_state_to=0), parent))
    [third] = step((Chunk([], 10, 1, state_slot=3), parent))
    forked, fourth, again = step(
        (Chunk([], 10, 20, state_slot=2, state_from=0), child),
        (Chunk([], 11, 19, state_slot=3), parent),
        (Chunk([], 10, 1, state_slot=1, state_from=0), parent),
    )
    assert torch.equal(torch.cat([first, second, third, fourth]), whole[0])
    assert torch.equal(forked, whole[1][10:])
    assert torch.equal(again, third)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("mamba2", {}), ("qwen3_5_text", {"hidden_act": "gelu"}), ("qwen3_5_text", {"linear_key_head_dim": 6})],
)
def test_other_recurrent_layers_are_refused(kernels, kind, changes):
    module = recurrent_module(kind, **changes)
    pack_weights(module, kernels)
    with pytest.raises(Unsupported):
        DeltaNet(kernels, module)


@pytest.mark.slow
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("kind", "fused"), [("qwen3_5_text", True), ("qwen3_next", False)])
@torch.inference_mode()
def test_it_follows_every_weight_and_an_adapter(kind, fused, tmp_path, monkeypatch):
    reference, tokens = build(kind, **FUSED[kind]), ids(30)
    model = build_model(save(reference, tmp_path), "cpu", cache_gib=0.002)
    if not fused:
        model.backend.unfuse("for this test")
    monkeypatch.delattr(StateCache, "run")  # so only the kernel can run them

    def assert_follows(name):
        expected = oracle(reference, tokens[:1], tokens[1:])
        assert logprobs(model, tokens, [0, 20, 28, 29]) == pytest.approx(expected, abs=1e-3), name

    prefix = "model.layers.0.linear_attn"
    for name, weight in reference.get_submodule(prefix).named_parameters(prefix):
        model.update_weights({name: weight.add_(torch.randn_like(weight) / 5)})
        assert_follows(name)
    adapter = {}
    for name, layer in reference.get_submodule(prefix).named_modules(prefix=prefix):
        if is_linear(layer):
            rank = 3 + 9 * len(adapter)
            a, b = torch.randn(rank, layer.in_features) / 10, torch.randn(layer.out_features, rank) / 10
            layer.weight += b @ a
            adapter[name] = Lora(a, b)
    model.update_weights({}, adapter)
    assert_follows("the adapter")
    assert model.backend.batch_invariant == fused
