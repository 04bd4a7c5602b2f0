"""The kernels of a fused layer, against their reference implementations."""

import pytest
import torch

from workers.model.backends.cuda import layers, matmul, plain_layers
from workers.model.backends.cuda.plain_layers import Norm, Rotary
from workers.model.cache import LayerCache


@pytest.fixture(params=["float32", "half"])
def random(request, device, half):
    torch.manual_seed(0)
    dtype = half if request.param == "half" else torch.float32
    return lambda *shape: torch.randn(shape).to(device, dtype)


def assert_close(output, expected):
    """Allow two steps of rounding in half precision."""
    tolerance = max(1e-5, 2 * torch.finfo(expected[0].dtype).eps)
    torch.testing.assert_close(output, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("rows", "width"), [(1, 8), (37, 72), (3, 3584)])
@pytest.mark.parametrize("has_residual", [False, True])
def test_residual_and_norm(random, rows, width, has_residual):
    x = 0.1 * random(rows, width)
    arguments = x, random(rows, width) if has_residual else None, Norm(random(width), 0.01)
    assert_close(layers.add_rms_norm(*arguments), plain_layers.add_rms_norm(*arguments))


def test_a_norm_sums_squares_that_float16_cannot_hold(random):
    x = 300 * random(2, 64)
    normed, _ = layers.add_rms_norm(x, None, Norm(torch.ones_like(x[0]), 1e-6))
    assert normed.float().square().mean(-1).tolist() == pytest.approx([1, 1], abs=0.01)


@pytest.mark.parametrize(("rows", "heads", "kv_heads", "size"), [(2, 1, 1, 128), (35, 6, 2, 48)])
@pytest.mark.parametrize("has_norms", [False, True])
def test_rotary_and_cache_write(random, device, rows, heads, kv_heads, size, has_norms):
    qkv = random(rows, (heads + 2 * kv_heads) * size)
    angles = 3 * random(100, size // 2)
    norms = (Norm(random(size), 0.01), Norm(random(size), 0.01)) if has_norms else None
    rotary = Rotary(torch.cat([angles.cos(), angles.sin()], -1), norms)
    positions = torch.randint(100, (rows,), dtype=torch.int32).to(device)
    slot_mapping = torch.randperm(48, dtype=torch.int32)[:rows].to(device)
    slot_mapping[-1] = -1
    before = random(2, 3, 16, kv_heads, size)

    def run(module):
        cache = LayerCache(*before.clone())
        return module.rotate_and_write(qkv, positions, slot_mapping, rotary, cache), *cache

    query, keys, values = run(layers)
    assert_close((query, keys, values), run(plain_layers))
    assert (keys != before[0]).flatten(2).any(-1).sum() == rows - 1


@pytest.mark.parametrize(("rows", "width"), [(1, 8), (37, 72), (2, 4100)])
def test_gated_activation(random, rows, width):
    gate_up = random(rows, 2 * width)
    gate_up[0, :2] = torch.tensor([-80, 80])
    assert_close([layers.gated_silu(gate_up)], [plain_layers.gated_silu(gate_up)])


@pytest.mark.parametrize(("rows", "inner", "columns"), [(1, 8, 3), (70, 300, 130), (1100, 24, 70)])
def test_the_product(random, rows, inner, columns):
    x, weight = random(rows, inner), random(columns, inner) / inner**0.5
    for bias in (None, random(columns)):
        exact = torch.nn.functional.linear(
            x.double(), weight.double(), bias if bias is None else bias.double()
        )
        assert_close([matmul.linear(x, weight, bias)], [exact.to(x.dtype)])
    assert_close([matmul.linear(x[None], weight, bias, out_dtype=torch.float32)], [exact.float()[None]])


def test_a_row_of_the_product_has_the_same_bits_in_any_batch(random):
    x, weight = random(70, 300), random(40, 300)
    together = matmul.linear(x, weight, out_dtype=torch.float32)
    for rows in (slice(69, 70), slice(3, 20)):
        assert torch.equal(matmul.linear(x[rows], weight, out_dtype=torch.float32), together[rows])


@pytest.mark.triton
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_at_the_shapes_of_an_8b_model(compiler, capability):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    x = empty(5, 4096)
    indices = empty(5, dtype=torch.int32)
    cache = LayerCache(empty(9, 16, 8, 128), empty(9, 16, 8, 128))
    head_norm = Norm(empty(128), 1e-6)

    def between_products():
        for residual in (None, x):
            layers.add_rms_norm(x, residual, Norm(empty(4096), 1e-6))
        for norms in (None, (head_norm, head_norm)):
            layers.rotate_and_write(empty(5, 6144), indices, indices, Rotary(empty(99, 128), norms), cache)
        layers.gated_silu(empty(5, 2 * 12288))

    def products():
        matmul.linear(x, empty(6144, 4096), empty(6144))
        matmul.linear(x, empty(151936, 4096), out_dtype=torch.float32)

    for kernel in compiler.compile(between_products, capability):
        assert "ld.global.v4" in kernel.ptx, f"{kernel.name} does not load 16 bytes at once"
    for kernel in compiler.compile(products, capability):
        assert ("wgmma" if capability == 90 else "mma.sync") in kernel.ptx
        assert "cp.async" in kernel.ptx, "loads do not overlap with arithmetic"
