import random

import torch
from torch.overrides import TorchFunctionMode

from workers.model.forward_batch import BlockTables, ForwardBatch, to_device
from workers.model.step import Chunk


def test_the_metadata_of_a_prefill_a_decode_and_a_fork():
    chunks = [Chunk([5, 2], 2, 3), Chunk([7], 1, 1), Chunk([5, 9], 6, 2, copy_from=3)]
    batch = ForwardBatch(chunks, block_size=4)
    assert batch.cu_seqlens_q == [0, 3, 4, 6]
    assert batch.seq_lens == [5, 2, 8]
    assert batch.positions.tolist() == [2, 3, 4, 1, 6, 7]
    assert batch.block_table.tolist() == [[5, 2], [7, 0], [5, 9]]
    assert batch.slot_mapping.tolist() == [22, 23, 8, 29, 38, 39]
    assert batch.slot_copies.tolist() == [[3, 9, 0], [3, 9, 1]]


def test_kept_block_tables_follow_sequences_that_grow_come_and_go():
    rng, kept, tables = random.Random(0), BlockTables(), []
    for _ in range(500):
        if not tables or rng.random() < 0.2:
            tables.insert(rng.randint(0, len(tables)), rng.choices(range(1, 99), k=rng.choice([1, 3, 60])))
        elif len(tables) > 1 and rng.random() < 0.25:
            tables.pop(rng.randrange(len(tables)))
        rng.choice(tables).append(rng.randrange(1, 99))
        width = max(map(len, tables))
        assert kept.update(list(tables)).tolist() == [table + [0] * (width - len(table)) for table in tables]


def test_an_upload_from_memory_that_is_not_pinned_is_waited_for():
    """Otherwise Apple's GPUs read the array after it is freed."""
    non_blocking = []

    class Uploads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.Tensor.to:
                non_blocking.append((kwargs or {}).get("non_blocking", False))
            return func(*args, **(kwargs or {}))

    with Uploads():
        assert to_device([1, 2], torch.device("meta")).is_meta
    assert non_blocking == [False]
