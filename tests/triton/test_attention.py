"""Paged attention in Triton, against plain attention and against itself in other batches."""

from typing import NamedTuple

import pytest
import torch
import triton.language as tl

from tests.triton.support import recorded_launches
from workers.model.attention import AttentionLayer
from workers.model.backends.cuda import attention
from workers.model.backends.cuda import attention_kernels as kernels
from workers.model.backends.cuda.attention import TritonAttention, paged_attention, plan_attention
from workers.model.backends.plain import PagedAttention
from workers.model.cache import KVCache, KVCacheSpec, LayerCache
from workers.model.forward_batch import ForwardBatch
from workers.model.recurrent import StateCache
from workers.model.step import Chunk

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Shape(NamedTuple):
    num_kv_heads: int
    group: int
    head_size: int
    value_size: int
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False

    def layer(self, device):
        num_heads = self.num_kv_heads * self.group
        sinks = torch.linspace(-2, 6, num_heads, device=device) if self.sinks else None
        return AttentionLayer(0, num_heads, self.head_size**-0.5, self.window, self.softcap, sinks)

    def random_tokens(self, count, device, dtype):
        """Queries, keys and values, with the strides that transformers gives them."""
        heads = self.num_kv_heads
        sizes = (heads * self.group, self.head_size), (heads, self.head_size), (heads, self.value_size)
        return [torch.randn(n, count, size).to(device, dtype).transpose(0, 1) for n, size in sizes]

    def cache(self, device, dtype, num_blocks=64):
        """A cache that holds NaN, as unwritten memory may."""
        spec = KVCacheSpec(self.num_kv_heads, self.head_size, self.value_size, dtype, device)
        cache = KVCache({0: spec}, num_blocks, TritonAttention().allocate, StateCache({}, 0))
        for blocks in cache.layers[0]:
            blocks.fill_(torch.nan)
        return cache


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def short_splits(monkeypatch):
    """Sequences that the interpreter gets through quickly have several splits, of several tiles."""
    monkeypatch.setattr(attention, "SPLIT_KEYS", 128)


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_matches(actual, expected):
    tolerance = TOLERANCE[actual.dtype]
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("shape", "full_precision"),
    [
        (Shape(2, 1, 8, 8), True),
        (Shape(1, 3, 40, 24, window=131, softcap=1.5, sinks=True), True),
        (Shape(1, 2, 256, 256, window=7), False),
    ],
)
def test_mixed_steps_match_plain_attention(device, half, short_splits, shape, full_precision):
    dtype = torch.float32 if full_precision else half
    blocks = (torch.randperm(63) + 1).tolist()
    long, short, fork = blocks[:17], blocks[17:20], [blocks[17], blocks[20]]
    steps = [
        [Chunk(long, 0, 140), Chunk(short, 0, 19), Chunk(fork, 19, 1, copy_from=short[1])],
        [Chunk(short, 19, 1), Chunk(long, 140, 1), Chunk(blocks[21:22], 0, 1), Chunk(fork, 20, 12)],
    ]
    layer = shape.layer(device)
    cache, plain_cache = shape.cache(device, dtype), shape.cache(device, torch.float32)
    for chunks in steps:
        tokens = shape.random_tokens(sum(chunk.size for chunk in chunks), device, dtype)
        expected = PagedAttention()(
            ForwardBatch(chunks, 16), plain_cache, layer, *(x.float() for x in tokens)
        )
        assert_matches(TritonAttention()(ForwardBatch(chunks, 16), cache, layer, *tokens), expected)


def filled_cache(shape, length, device, dtype):
    """Return a cache that holds one sequence in shuffled blocks, the sequence's blocks, and its queries."""
    num_blocks = length // 16 + 2
    blocks = (torch.randperm(num_blocks - 1) + 1).tolist()
    cache = shape.cache(device, dtype, num_blocks).layers[0]
    query, *new = shape.random_tokens(length, device, dtype)
    slots = torch.as_tensor(ForwardBatch([Chunk(blocks, 0, length)], 16).slot_mapping).to(device)
    for stored, tokens in zip(cache, new, strict=True):
        stored.flatten(0, 1)[slots] = tokens
    return cache, blocks, query


def read(reader, cache, layer, blocks, query, spans):
    """Attend with each span of one sequence's queries, as a chunk of one step."""
    batch = ForwardBatch([Chunk(blocks, start, end - start) for start, end in spans], 16)
    return reader.read(batch, cache, layer, torch.cat([query[start:end] for start, end in spans]))


@pytest.mark.parametrize(
    "shape", [Shape(2, 7, 16, 16, sinks=True), Shape(1, 71, 16, 16), Shape(1, 2, 16, 16, window=515)]
)
def test_long_sequences_match_plain_attention(device, shape):
    cache, blocks, query = filled_cache(shape, 1030, device, torch.float32)
    arguments = cache, shape.layer(device), blocks, query, [(512, 513), (1029, 1030), (511, 513)]
    assert_matches(read(TritonAttention(), *arguments), read(PagedAttention(), *arguments))


def test_more_sequences_than_one_search_covers(device, short_splits, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(kernels, "_SEARCH_WIDTH", tl.constexpr(2))
    shape = Shape(1, 2, 16, 16)
    cache, blocks, query = filled_cache(shape, 270, device, torch.float32)
    spans = [(3, 40), (130, 131)] * kernels._SEARCH_WIDTH.value + [(269, 270)]
    arguments = cache, shape.layer(device), blocks, query, spans
    assert_matches(read(TritonAttention(), *arguments), read(PagedAttention(), *arguments))


@pytest.mark.gpu
def test_decode_and_prefill_agree_at_full_size():
    shape, device = Shape(8, 4, 128, 128), torch.device("cuda")
    cache, blocks, query = filled_cache(shape, 32768, device, torch.bfloat16)
    layer = shape.layer(device)
    prefilled = read(TritonAttention(), cache, layer, blocks, query, [(0, 32768)])
    decodes = [(position, position + 1) for position in range(31, 32768, 32)]
    assert torch.equal(read(TritonAttention(), cache, layer, blocks, query, decodes), prefilled[31::32])
    exact = LayerCache(cache.keys.float(), cache.values.float())
    expected = read(PagedAttention(), exact, layer, blocks, query.float(), decodes[::100])
    assert_matches(prefilled[31::3200], expected)


@pytest.mark.parametrize(
    ("shape", "full_precision"),
    [
        (Shape(1, 3, 24, 24), True),
        (Shape(1, 3, 24, 24, window=200, softcap=5, sinks=True), True),
        (Shape(1, 2, 128, 128), False),
    ],
)
def test_a_token_has_the_same_bits_in_any_step(
    device, half, short_splits, monkeypatch, shape, full_precision
):
    cache, blocks, query = filled_cache(shape, 390, device, torch.float32 if full_precision else half)

    def attend(*spans):
        return read(TritonAttention(), cache, shape.layer(device), blocks, query, spans)

    prefilled = dict(zip(range(370, 390), attend((350, 390))[20:], strict=True))
    assert torch.equal(attend((389, 390))[0], prefilled[389])

    # Scratch memory has room for the splits of one sequence, and each program gets several tasks.
    monkeypatch.setattr(attention, "MAX_SPLITS", 5)
    monkeypatch.setattr(attention, "_MAX_GRID_HEIGHT", 3)
    mixed = attend((383, 384), (384, 385), (382, 387))
    assert torch.equal(mixed, torch.stack([prefilled[position] for position in (383, 384, *range(382, 387))]))


def test_the_longest_decoding_sequences_are_split(device, monkeypatch):
    monkeypatch.setattr(attention, "MAX_SPLITS", 9)
    seq_lens = int32([1025, 512, 9000, 2000, 1025, 513], device)
    plan = plan_attention(int32([[0]] * 6, device), seq_lens, int32([0, 1, 2, 4, 5, 6, 7], device))
    assert plan.first_splits.tolist() == [4, -1, -1, 0, -1, -1]
    assert plan.split_seqs[: plan.num_splits.item()].tolist() == [3, 3, 3, 3, 0, 0, 0]


def test_padding_reads_no_slot_and_changes_no_result(device):
    shape = Shape(1, 2, 16, 16)
    cache, blocks, query = filled_cache(shape, 20, device, torch.float32)
    layer = shape.layer(device)
    table = int32([[0] * 40, blocks + [0] * 38, [0] * 40], device)
    plan = plan_attention(table, int32([0, 20, 0], device), int32([0, 1, 2, 2], device))
    out = paged_attention(plan, cache, layer, query[18:])
    assert not out[0].any()
    assert_matches(out[1:], read(PagedAttention(), cache, layer, blocks, query, [(19, 20)]))


def test_offsets_pass_32_bits(device, tmp_path):
    """The last block starts past 2**31 elements. On a CPU, the cache is a sparse file."""
    shape = Shape(1, 1, 16, 16)
    num_blocks = 2**31 // (16 * 16) + 3
    size = num_blocks * 16 * 16
    if device.type == "cpu":
        memory = torch.from_file(str(tmp_path / "cache"), shared=True, size=size, dtype=torch.float16)
        (tmp_path / "cache").unlink()
    else:
        memory = torch.empty(size, dtype=torch.float16, device=device)
    blocks = memory.view(num_blocks, 16, 1, 16)
    large = shape.cache(device, torch.float16)
    large.layers[0] = LayerCache(keys=blocks[1:], values=blocks[:-1])
    query, key, value = shape.random_tokens(6, device, torch.float16)

    def attend(cache, source, target):
        batch = ForwardBatch([Chunk([source], 0, 5), Chunk([target], 5, 1, copy_from=source)], 16)
        return TritonAttention()(batch, cache, shape.layer(device), query, key, value)

    small = shape.cache(device, torch.float16)
    assert torch.equal(attend(large, num_blocks - 2, num_blocks - 4), attend(small, 1, 2))


def decode_step(shape, num_seqs, max_len):
    """Run a decode step in bfloat16, on tensors that hold no data."""
    meta = torch.device("meta")
    table = torch.empty(num_seqs, max_len // 16, dtype=torch.int32, device=meta)
    plan = plan_attention(table, table.new_empty(num_seqs), table.new_empty(num_seqs + 1))
    query = shape.random_tokens(num_seqs, meta, torch.bfloat16)[0]
    paged_attention(plan, shape.cache(meta, torch.bfloat16).layers[0], shape.layer(meta), query)


@pytest.mark.triton
def test_scratch_memory_is_bounded(interpreter):
    with recorded_launches(run=False) as launches:
        decode_step(Shape(8, 4, 128, 128), num_seqs=1024, max_len=32768)
    _, attend, _ = launches
    assert attend.kwargs["scratch"].nbytes < 17 * 2**20


@pytest.mark.triton
@pytest.mark.parametrize(("capability", "product"), [(80, "mma.sync"), (90, "wgmma")])
@pytest.mark.parametrize("shape", [Shape(4, 7, 128, 128), Shape(2, 2, 256, 256, softcap=50, sinks=True)])
def test_attention_compiles_to_tensor_cores(compiler, shape, capability, product):
    _, attend, merge = compiler.compile(lambda: decode_step(shape, 4, 4096), capability)
    assert product in attend.ptx
    assert "cp.async" in attend.ptx, "loads do not overlap with arithmetic"
    assert "fma.rn.f32" not in attend.ptx + merge.ptx, "the two kernels may round differently"
