"""Whole tiny models through the CUDA backend. Without a GPU, `replay.py` stands in for CUDA graphs."""

from unittest import mock

import pytest
import torch

from pipeline import Sampling
from pipeline.client.jobs import make_job
from pipeline.protocol.errors import InvalidRequest
from pipeline.serving.role import JobContext
from tests.support.adapters import lora, train
from tests.support.models import build, ids, oracle, save
from tests.support.serving import running
from tests.support.unmerged import MIXED_RANKS, adapter_of
from tests.support.vision import chat, oracle_ids, oracle_logprobs, picture, tiny_vlm
from tests.triton.replay import RecordedGraph, RecordingPool
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.engine.protocol import EngineRequest, ModelInput
from workers.model.backends import selection
from workers.model.backends.cuda import attention, graphs, layers, matmul, sampler
from workers.model.backends.cuda.attention import TritonAttention
from workers.model.backends.cuda.backend import CudaBackend
from workers.model.backends.cuda.graphs import GraphPool
from workers.model.builder import build_model
from workers.model.checks import LoadCheck
from workers.model.forward_batch import ForwardBatch
from workers.model.step import Chunk
from workers.roles.generate import Generate

SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
PARENT, OTHER = ids(29), ids(6, seed=1)
CHILD = PARENT[:26] + ids(3, seed=2)
# A prefill in two chunks, a fork, and decode steps of 3, 3 and 1 sequences, in which the order changes.
STEPS = [
    [(PARENT, Chunk([4, 1], 0, 19))],
    [(OTHER, Chunk([0], 0, 3)), (PARENT, Chunk([4, 1], 19, 7))],
    [(CHILD, Chunk([4, 2], 26, 1, copy_from=1)), (PARENT, Chunk([4, 1], 26, 1))],
    [(PARENT, Chunk([4, 1], 27, 1)), (CHILD, Chunk([4, 2], 27, 1)), (OTHER, Chunk([0], 3, 1))],
    [(OTHER, Chunk([0], 4, 1)), (PARENT, Chunk([4, 1], 28, 1)), (CHILD, Chunk([4, 2], 28, 1))],
    [(OTHER, Chunk([0], 5, 1))],
]


@pytest.fixture
def pools():
    return []


@pytest.fixture
def load(device, half, pools, monkeypatch, tmp_path):
    """Loads a model or a folder on the CUDA backend: in float32 in the interpreter, unless `in_half`."""

    def new_pool(device):
        pools.append(GraphPool(device) if device.type == "cuda" else RecordingPool())
        return pools[-1]

    def load(reference, *, in_half=False, checked=False, **options):
        monkeypatch.setattr(
            selection,
            "_fast_backend",
            lambda decoder, deterministic: CudaBackend(
                decoder, deterministic=deterministic, new_pool=new_pool
            ),
        )
        dtype = str(half if in_half or device.type == "cuda" else torch.float32).removeprefix("torch.")
        with monkeypatch.context() as patch:
            if device.type == "cpu" and not checked:  # it takes the interpreter seconds
                patch.setattr(LoadCheck, "__call__", lambda *_: None)
                patch.setattr(sampler, "check", lambda *_: None)
            folder = reference if isinstance(reference, str) else save(reference, tmp_path)
            model = build_model(folder, device.type, dtype, cache_gib=0.002, **options)
        assert model.backend.name == "cuda", model.backend.slow_path
        return model

    return load


def small(kind, **changes):
    """A model whose norms and biases matter, which they do not as transformers starts them."""
    reference = build(kind, **SMALL | changes)
    for weight in reference.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    return reference


@torch.inference_mode()
def run(model, step):
    inputs = [token for tokens, chunk in step for token in tokens[chunk.start : chunk.end]]
    hidden = model.forward(ForwardBatch([chunk for _, chunk in step], model.backend.block_size), inputs)
    return torch.cat(list(model.logits(hidden))).cpu()


@torch.no_grad()
def assert_matches(model, reference, steps=STEPS):
    tolerance = max(1e-5, 8 * torch.finfo(model.dtype).eps)
    for step in steps:
        expected = torch.cat(
            [reference(torch.tensor([tokens])).logits[0, chunk.start : chunk.end] for tokens, chunk in step]
        )
        errors = (run(model, step) - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < tolerance


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 1}, {}),
        ("qwen2", {"layer_types": ["full_attention", "sliding_attention"]}, {}),
        ("qwen3", {}, {"in_half": True, "checked": True}),
    ],
)
def test_a_fused_model_matches_a_plain_pass_before_and_after_an_update(load, kind, changes, options):
    reference = small(kind, **changes)
    model = load(reference, **options)
    assert_matches(model, reference)
    for weight in reference.parameters():
        weight.data += 0.03 * torch.randn_like(weight)
    model.update_weights(dict(reference.named_parameters()))
    assert_matches(model, reference, STEPS[:4])  # the last of these replays a graph from before the update
    assert model.backend.slow_path is None


def test_graphs_follow_an_adapter_and_are_kept_while_its_ranks_are(load, pools):
    def reference():
        return small("qwen2", num_hidden_layers=1)

    def swap_to(adapted, adapter):
        """Returns whether the graphs were captured again."""
        before = len(pools)
        model.update_weights({}, adapter)
        assert_matches(model, adapted, [[(OTHER, Chunk([0], 0, 3))], [(OTHER, Chunk([0], 3, 1))]])
        return len(pools) > before

    model = load(reference())
    first, other = lora(reference(), **MIXED_RANKS), lora(reference(), target_modules=["k_proj", "up_proj"])
    assert swap_to(first, adapter_of(first))
    assert not swap_to(train(first, seed=1), adapter_of(first))
    assert swap_to(other, adapter_of(other))
    assert swap_to(reference(), None)
    assert model.backend.slow_path is None


async def test_the_engine_generates_through_graphs(load, pools, tmp_path):
    reference = small("llama", num_hidden_layers=1)
    model = load(reference)
    with mock.patch("workers.engine.model_runner.build_model", return_value=model):
        runner = ModelRunner(str(tmp_path))
    async with running(NativeEngine(runner)) as engine:
        group = await Generate(engine).handle(
            make_job(ids(14), Sampling(n=3, max_tokens=5, ignore_eos=True)), JobContext()
        )
    tolerance = 1e-4 if model.dtype == torch.float32 else 0.2
    for sample in group.samples:
        expected = oracle(reference, group.prompt_ids, sample.token_ids)
        assert sample.logprobs == pytest.approx(expected, abs=tolerance)
    assert model.backend.slow_path is None
    if model.device.type == "cpu":
        assert len(pools[-1].graphs) == 2  # for the loader's one token, and for the three samples


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])  # fused, and in its own loop
async def test_images_are_served_and_leave_decode_steps_in_graphs(load, family):
    model = load(tiny_vlm(family))
    with mock.patch("workers.engine.model_runner.build_model", return_value=model):
        runner = ModelRunner(model.name)
    messages, files = chat(picture(), "?")
    prompt_ids = oracle_ids(model.name, messages, files)
    async with running(NativeEngine(runner, step_tokens=16)) as engine:
        spans = engine.tokenizer.images.spans(prompt_ids, list(files.values()), None)
        request = EngineRequest(
            ModelInput(prompt_ids, spans), Sampling(max_tokens=3, ignore_eos=True), {0: []}
        )
        engine._images._encoder._passed = model.device.type == "cpu"  # the check takes the interpreter long
        with mock.patch.object(model.backend, "_replay", wraps=model.backend._replay) as replay:
            sampled = [output.sampled async for step in engine.generate(request) for output in step]
    expected = oracle_logprobs(model.name, prompt_ids, [one.token for one in sampled], files)
    tolerance = 1e-4 if model.dtype == torch.float32 else 0.2
    assert [one.logprob for one in sampled] == pytest.approx(expected, abs=tolerance)
    assert replay.call_count == (2 if family == "qwen3_vl" else 0)


def test_joined_weights_are_held_once(load):
    module = load(small("qwen2")).module
    storages = {weight.untyped_storage().data_ptr(): weight for weight in module.model.layers.parameters()}
    joined = module.model.layers[0].self_attn
    assert joined.q_proj.weight.untyped_storage() is joined.v_proj.weight.untyped_storage()
    held = sum(weight.untyped_storage().nbytes() for weight in storages.values())
    assert held == sum(weight.nbytes for weight in module.model.layers.parameters())


@pytest.mark.parametrize("layers", [slice(0, 1), slice(1, 2)])
def test_a_range_of_layers_passes_the_load_check(load, layers):
    assert load(small("mistral"), layers=layers, checked=True).backend.slow_path is None


def test_another_family_keeps_its_own_loop_around_the_attention_kernel(load):
    reference = small("gemma2", attn_implementation="eager")
    model = load(reference)
    assert model.backend.slow_path.startswith("its layers cannot be fused")
    assert_matches(model, reference)
    with pytest.raises(InvalidRequest, match=r"--deterministic cannot be kept .* cannot be fused"):
        load(reference, deterministic=True)


def test_only_the_layers_with_large_heads_leave_the_attention_kernel(load):
    """Gemma 4's local heads have the size 256, and its global ones 512."""
    layer_types = ["sliding_attention", "full_attention"]
    sizes = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 24, "hidden_size_per_layer_input": 0}
    reference = build("gemma4_text", **SMALL, **sizes, layer_types=layer_types)
    for layer in reference.model.layers:  # it does not scale its scores, but learns small norms
        layer.self_attn.q_norm.weight.data /= 16
    model = load(reference)
    assert model.backend.slow_path.startswith("attention is plain torch in 1 of 2 layers")
    with mock.patch.object(attention, "paged_attention", wraps=attention.paged_attention) as kernel:
        assert_matches(model, reference)
    assert [call.args[2].layer_index for call in kernel.call_args_list] == [0] * len(STEPS)


def test_fused_layers_with_large_heads_run_without_graphs(load, pools):
    reference = small("llama", num_hidden_layers=1, head_dim=512)
    model = load(reference)
    assert_matches(model, reference, STEPS[:4])
    assert model.backend.slow_path.startswith("attention is plain torch in 1 of 1 layers")
    assert not pools


def test_a_hybrid_passes_the_load_check(load):
    model = load(small("lfm2", layer_types=["conv", "full_attention"]), checked=True)
    assert model.backend.slow_path.startswith("its layers cannot be fused")


@pytest.mark.parametrize("adapted", [False, True])
def test_deterministic_logits_have_the_same_bits_in_decode_and_in_one_prefill(load, adapted):
    reference = small("qwen3", num_hidden_layers=1 if adapted else 2)
    model = load(reference, in_half=True, deterministic=True)
    if adapted:
        reference = lora(reference, **MIXED_RANKS)
        model.update_weights({}, adapter_of(reference))
    parent_rows = []
    for step in STEPS[:4]:
        parts = run(model, step).split([chunk.size for _, chunk in step])
        parent_rows += [part for part, (tokens, _) in zip(parts, step, strict=True) if tokens is PARENT]
    whole = [(PARENT, Chunk([5, 3], 0, 28))]
    assert torch.equal(torch.cat(parent_rows), run(model, whole))
    assert_matches(model, reference, [whole])


def doubled(function):
    def wrong(*args, **kwargs):
        output = function(*args, **kwargs)
        return 2 * output if torch.is_tensor(output) else (2 * output[0], output[1])

    return wrong


def never_compiles(_):
    def fail(*_):
        raise RuntimeError("no compiler")

    return fail


def fills_once(fill):
    return lambda self, *step: None if self._replays else fill(self, *step)


@pytest.mark.expect_log("a slower path runs")
@pytest.mark.parametrize(
    ("part", "owner", "name", "damage"),
    [
        ("the norm kernel", layers, "add_rms_norm", doubled),
        ("the rotary kernel", layers, "rotate_and_write", doubled),
        ("the activation kernel", layers, "gated_silu", never_compiles),
        ("the attention kernel", TritonAttention, "read", doubled),
        ("a CUDA graph", graphs.DecodeGraphs, "_fill", fills_once),
    ],
)
def test_a_broken_part_steps_down_alone(load, monkeypatch, caplog, part, owner, name, damage):
    monkeypatch.setattr(owner, name, damage(getattr(owner, name)))
    reference = small("qwen3", num_hidden_layers=1)
    model = load(reference)
    assert [record.message for record in caplog.records] == [model.backend.slow_path]
    assert model.backend.slow_path.startswith(f"{part} failed")
    assert_matches(model, reference, STEPS[:4])


@pytest.mark.expect_log("a slower path runs")
def test_deterministic_is_refused_if_its_product_fails(load, monkeypatch):
    monkeypatch.setattr(matmul, "linear", doubled(matmul.linear))
    with pytest.raises(InvalidRequest, match="the batch-invariant product failed"):
        load(small("llama", num_hidden_layers=1), deterministic=True)


@pytest.mark.expect_log("a slower path runs")
def test_a_capture_that_fails_while_serving_steps_down(load, pools):
    reference = small("llama", num_hidden_layers=1)
    model = load(reference)
    pools[-1].capture = never_compiles(None)
    assert_matches(model, reference, STEPS[:4])
    assert model.backend.slow_path.startswith("a CUDA graph failed (no compiler)")


@pytest.mark.triton
@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize("device", [torch.device("cpu")])
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_launches_of_a_decode_step(load, pools, deterministic):
    model = load(small("qwen3", max_position_embeddings=1024), deterministic=deterministic)
    for token in (5, 6):
        model.forward(ForwardBatch([Chunk([0], 0, 1)], 16), [token])
    [graph] = pools[-1].graphs
    product = "_linear_kernel" if deterministic else "linear"
    layer = [
        *("_add_rms_norm_kernel", product, "_rotate_and_write_kernel", "attention_kernel", "merge_kernel"),
        *(product, "_add_rms_norm_kernel", product, "_gated_silu_kernel", product),
    ]
    assert graph.names == [
        "new_zeros",
        "plan_kernel",
        "embedding",
        *layer * 2,
        "_add_rms_norm_kernel",
        "copy_",
    ]


@pytest.mark.triton
def test_the_stand_in_for_graphs_bakes_in_what_a_gpu_would():
    source, target, factor = torch.ones(2), torch.zeros(2), [2]
    graph = RecordedGraph(lambda: target.copy_(source * factor[0]))
    source += 1
    factor[0] = 5
    graph.replay()
    assert target.tolist() == [4, 4]
    with pytest.raises(AssertionError, match="cannot capture"):
        RecordedGraph(lambda: source.sum().item())


@pytest.mark.triton
def test_batch_sizes_share_a_few_graphs_with_little_padding():
    sizes = {count: graphs.padded_size(count) for count in range(1, graphs.MAX_BATCH_SIZE + 1)}
    assert all(count <= size <= max(count + 7, count * 9 / 8) for count, size in sizes.items())
    assert (len(set(sizes.values())), sizes[1], max(sizes.values())) == (43, 1, graphs.MAX_BATCH_SIZE)
