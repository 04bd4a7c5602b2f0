"""The CPU kernels against their plain versions, at every vector width and in both dtypes."""

import platform
import random
from itertools import pairwise

import pytest
import torch
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from pipeline import Sampling
from tests.support.models import FUSED, build, ids, oracle, save
from workers.model.attention import AttentionLayer
from workers.model.backends import plain_sampler
from workers.model.backends.cpu import sampler
from workers.model.backends.cpu.attention import CpuAttention
from workers.model.backends.cpu.kernels import Format, Kernels, load_kernels
from workers.model.backends.cpu.layers import PackedLinear, install_kernels
from workers.model.backends.cpu.packed_weight import pack_weights
from workers.model.backends.plain import PagedAttention
from workers.model.backends.protocol import Unsupported
from workers.model.builder import build_model
from workers.model.cache import KVCache, KVCacheSpec
from workers.model.forward_batch import ForwardBatch
from workers.model.recurrent import StateCache
from workers.model.step import Chunk, SampleRequest, SamplingBatch

DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(scope="module", params=[4, 8, "native"])
def kernels(request):
    """The narrow builds widen bfloat16. The native one uses the dot product, if the processor has it."""
    if not load_kernels():
        pytest.skip("no C compiler with OpenMP")
    return load_kernels() if request.param == "native" else Kernels(f"-DLANES={request.param}")


@pytest.mark.slow
def test_the_build_that_this_processor_does_not_get_compiles():
    if not load_kernels() or platform.machine() != "x86_64":
        pytest.skip("needs a C compiler for x86")
    has_dot = load_kernels().has_dot
    other = Kernels("-mavx512f", "-mno-avx512bf16" if has_dot else "-mavx512bf16")
    assert (other.width, other.has_dot) == (32, not has_dot)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_linear(kernels, dtype):
    shapes = [(1, 7, 5, False), (13, 64, 96, True), (200, 1100, 40, True), (5, 9, 64, False)]
    shapes += [(1, 34, 32 * panels - 3, panels % 2 == 0) for panels in range(1, 30)]
    for rows, inputs, outputs, rounded in shapes:
        layer, x = torch.nn.Linear(inputs, outputs).requires_grad_(False), torch.randn(1, rows, inputs)
        layer, x = (layer.bfloat16() if rounded else layer).to(dtype), x.to(dtype)
        expected = x.float() @ layer.weight.float().T + layer.bias.float()
        pack_weights(layer, kernels)
        if dtype == torch.bfloat16 and inputs % 2:
            with pytest.raises(Unsupported):
                PackedLinear(kernels, layer)
            continue
        assert (layer.weight.panels.format == Format.FLOAT32) == (dtype == torch.float32 and not rounded)
        sums = PackedLinear(kernels, layer, float32_output=True)(x)
        torch.testing.assert_close(sums, expected, atol=1e-5, rtol=1e-4)
        assert torch.equal(PackedLinear(kernels, layer)(x), sums.to(dtype))


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
def test_only_an_rms_norm_of_whole_rows_is_fused(kernels, dtype, rtol):
    class GroupedRMSNorm(LlamaRMSNorm):
        def forward(self, x):
            return self.weight * torch.rms_norm(x.unflatten(-1, (2, 64)), [64], eps=1e-6).flatten(-2)

    for kind, fused in [(LlamaRMSNorm, True), (Gemma2RMSNorm, True), (GroupedRMSNorm, False)]:
        norm, x = kind(128).requires_grad_(False).to(dtype), torch.randn(2, 20, 128).to(dtype)
        expected = norm.apply(lambda module: module.weight.normal_())(x)
        install_kernels(norm, kernels)
        assert ("forward" in vars(norm), norm(x).allclose(expected, rtol, atol=1e-5)) == (fused, True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
def test_experts(kernels, dtype, tolerance):
    model = build("qwen3_moe", **FUSED["qwen3_moe"], experts_implementation="eager")
    experts = model.model.layers[0].mlp.experts.requires_grad_(False).to(dtype).float()
    x, weights = torch.randn(150, 128).to(dtype), torch.rand(150, 3).to(dtype)
    chosen = (torch.rand(150, 19) * torch.arange(19) ** 2).topk(3).indices  # some are busy, and some idle
    expected = experts(x.float(), chosen, weights.float())
    pack_weights(experts.to(dtype), kernels)
    install_kernels(experts, kernels)
    found = experts(x, chosen, weights)
    torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=tolerance)
    for rows in (slice(1), slice(3, 9)):
        assert torch.equal(experts(x[rows], chosen[rows], weights[rows]), found[rows])
    with pytest.raises(ValueError, match="do not fit the tokens or the experts"):
        experts(x, chosen + 1, weights)


def requests_of_all_kinds(vocab_size):
    kinds = [{}, {"temperature": 0.7}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.8, "temperature": 1.3}]
    return SamplingBatch.of(
        [
            SampleRequest(
                Sampling(**kinds[row % 5]), 2**64 - 1 - row, row, None if row % 7 else vocab_size - 1
            )
            for row in range(70)
        ]
    )


@pytest.mark.parametrize("vocab_size", [11, 512, 4501])
def test_the_sampler_draws_as_the_plain_one_in_any_batch(kernels, vocab_size):
    batch, logits = requests_of_all_kinds(vocab_size), torch.randn(70, vocab_size) * 2
    logits[::3, 3:-3] = -torch.inf
    logits[2, [4, -1]] = 20  # a tie for a greedy row
    found = sampler.sample_logits(kernels, logits.clone(), batch, 8)
    expected = plain_sampler.sample_logits(logits.clone(), batch, 8)
    assert found[:, 0].equal(expected[:, 0])
    torch.testing.assert_close(found, expected)
    for row in map(slice, range(10), range(1, 11)):
        assert sampler.sample_logits(kernels, logits[row], batch[row], 0).equal(found[row, :3])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_the_sampler_shows_logits_that_are_not_finite(kernels, value):
    batch, logits = requests_of_all_kinds(600), torch.randn(70, 600)
    logits[:10, 300], logits[10:20], logits[20:30] = value, value, -torch.inf
    tokens, logprobs, _ = sampler.sample_logits(kernels, logits, batch, 0).T
    assert logprobs.isfinite().tolist() == [False] * 30 + [True] * 40
    assert 0 <= tokens.min() <= tokens.max() < 600
    with pytest.raises(ValueError, match="do not fit"):
        sampler.sample_logits(kernels, logits[:, :599], batch, 0)


@pytest.mark.parametrize(
    ("kind", "changes", "fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 70}, True),
        ("qwen2", {}, True),
        ("qwen3", {"head_dim": 64}, True),
        ("mistral", {}, True),
        ("llama", {"hidden_act": "gelu"}, False),
        ("llama", {"head_dim": 12}, False),
    ],
)
@torch.inference_mode()
def test_a_fused_layer_follows_every_weight(kernels, kind, changes, fused, tmp_path, monkeypatch):
    monkeypatch.setattr("workers.model.backends.selection.load_kernels", lambda: kernels)
    reference, tokens = build(kind, num_hidden_layers=2, **changes), ids(50)
    model = build_model(save(reference, tmp_path), "cpu", cache_gib=0.001)
    assert is_fused(model) == fused
    for name, weight in reference.named_parameters():  # norms and biases too, which begin as 1 and 0
        model.update_weights({name: weight.add_(torch.randn_like(weight) / 20)})
        found = logprobs(model, tokens, [0, 48, 49])
        assert found == pytest.approx(oracle(reference, tokens[:1], tokens[1:]), abs=1e-3), name


def is_fused(model):
    """Only the fused call keeps its own number of threads."""
    return model.backend.runs_on_any_thread


def logprobs(model, tokens, cuts):
    blocks = list(range(model.kv_cache.num_blocks))
    steps = [
        model.forward(ForwardBatch([Chunk(blocks, a, b - a)], model.backend.block_size), tokens[a:b])
        for a, b in pairwise(cuts)
    ]
    return (
        torch.cat(list(model.logits(torch.cat(steps)))).log_softmax(-1)[range(cuts[-1]), tokens[1:]].tolist()
    )


@pytest.mark.parametrize("rope", ["default", "dynamic", "yarn"])
@torch.inference_mode()
def test_rotary_angles_grow_up_to_max_model_len(rope, tmp_path):
    scaling = {"rope_type": rope, "rope_theta": 100.0, **({} if rope == "default" else {"factor": 4.0})}
    reference, tokens = build(max_position_embeddings=200, rope_parameters=scaling), ids(200)
    model = build_model(save(reference, tmp_path), "cpu", cache_gib=0.001)
    found = logprobs(model, tokens, [0, 39, 40, 41, 150, 198, 199])
    assert found == pytest.approx(oracle(reference, tokens[:1], tokens[1:]), abs=1e-3)


@torch.inference_mode()
def test_a_layer_that_an_update_cannot_fuse_leaves_no_stale_weights(kernels, tmp_path, monkeypatch):
    def refuse(*_):
        raise Unsupported

    monkeypatch.setattr("workers.model.backends.selection.load_kernels", lambda: kernels)
    reference, tokens = build(), ids(30)
    model = build_model(save(reference, tmp_path), "cpu", cache_gib=0.001)
    for layer in (0, 2, 3):
        name = f"model.layers.{layer}.mlp.up_proj.weight"
        model.update_weights({name: reference.get_parameter(name).mul_(2)})
        assert is_fused(model) == (layer == 0)
        assert logprobs(model, tokens, [0, 28, 29]) == pytest.approx(
            oracle(reference, tokens[:1], tokens[1:]), abs=1e-3
        )
        monkeypatch.setattr("workers.model.backends.cpu.fused.FusedNorm", refuse)


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (5, None), (40, 3.0)])
@pytest.mark.parametrize("heads", [2, 10, 52])
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_over_sequences_that_share_blocks(kernels, window, softcap, heads, dtype):
    """Each sequence forks from an earlier one at any position. Then all decode, in order and shuffled."""
    rng, size, free = random.Random(heads), kernels.width, iter(range(400))
    chunks = [Chunk([next(free) for _ in range(20)], 0, 110)]
    steps = [chunks[:]]
    for _ in range(11):
        parent = rng.choice([chunks[0], chunks[-1], chunks[-1]])
        fork = rng.choice([rng.randrange(parent.end), min(100, parent.end - 1)])
        blocks = parent.block_table[: fork // size] + [next(free) for _ in range(20 - fork // size)]
        chunks.append(Chunk(blocks, fork, rng.randint(1, 30), parent.block_table[fork // size]))
        steps.append(chunks[-1:])
    steps.append([Chunk(chunk.block_table, chunk.end, 1) for chunk in chunks])
    steps.append(
        [Chunk(chunk.block_table, chunk.end + 1, rng.choice([1, 3, 9])) for chunk in rng.sample(chunks, 12)]
    )

    layer = AttentionLayer(0, heads, scale=0.2, window=window, softcap=softcap)
    spec = KVCacheSpec(2, 64, 64, torch.float32, torch.device("cpu"))
    plain, fast = PagedAttention(size), CpuAttention(kernels, torch.get_num_threads())
    plain_cache, fast_cache = (
        KVCache({0: spec._replace(dtype=held)}, 400, attention.allocate, StateCache({}, 0))
        for attention, held in [(plain, torch.float32), (fast, dtype)]
    )
    for part in (*plain_cache.layers[0], *fast_cache.layers[0]):
        part.fill_(torch.nan)
    for step in steps:
        batch = ForwardBatch(step, size)
        qkv = [torch.randn(batch.cu_seqlens_q[-1], count, 64).to(dtype) * 2 for count in (heads, 2, 2)]
        expected = plain(batch, plain_cache, layer, *(part.float() for part in qkv))
        tolerance = 1e-4 if dtype == torch.float32 else 1e-2  # the softmax's numerators and the output round
        found = fast(batch, fast_cache, layer, *qkv).float()
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
