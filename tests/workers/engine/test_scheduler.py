"""The scheduler against a model of the KV cache that holds each slot's whole history."""

import random

import pytest

from tests.support.schedules import SIZE, play, sequence
from workers.engine.block_manager import BlockManager
from workers.engine.protocol import ModelInput
from workers.engine.scheduler import Scheduler


def play_drafts(scheduler, store, one, rng, max_count):
    """Write the keys of a random draft behind a sequence, and sample a token behind each that is accepted."""
    start = one.num_computed
    guess = one.token_ids[:start] + rng.choices([0, 1], k=min(max_count, rng.randint(0, 6)))
    positions = [at for at in range(start, len(guess)) if scheduler.draft_chunk(one, at)]
    for at in positions:
        store[one.block_table[at // SIZE], at % SIZE] = guess[: at + 1]
    for at in positions:
        if scheduler.accept_draft(one, at, guess[at]):
            one.token_ids.append(rng.randint(0, 1))
            one.next_output += 1


@pytest.mark.parametrize("seed", range(150))
def test_any_mix_finishes_within_the_budget_and_frees_it(seed):
    rng = random.Random(seed)
    blocks = BlockManager(rng.randint(7, 30), SIZE)
    scheduler, store, ends = Scheduler(blocks, rng.randint(1, 40), rng.randint(1, 12)), {}, {}
    for turn in range(5000):
        if turn < 30 and rng.random() < 0.5:
            prompt = [0] * rng.randint(0, 9) + rng.choices([0, 1], k=rng.randint(1, 9))
            for one in [sequence(prompt) for _ in range(rng.randint(1, 4))]:
                ends[one] = len(prompt) + rng.randint(1, 10)
                scheduler.waiting.append(one)
        if turn < 60 and rng.random() < 0.03:
            scheduler.preempt_all()
        for one, chunk in play(scheduler, store):
            if chunk.end == len(one.token_ids):
                one.token_ids.append(rng.randint(0, 1))
                one.next_output += 1
                if chunk.size == 1 and chunk.start > one.fork_position:
                    play_drafts(scheduler, store, one, rng, ends[one] - len(one.token_ids))
            if len(one.token_ids) == ends[one] or rng.random() < 0.02:
                scheduler.remove(one)
                del ends[one]
        if turn > 30 and not ends:
            break
    assert (ends, scheduler.schedule(), blocks.num_free) == ({}, [], blocks.num_blocks)


@pytest.mark.parametrize("length", [1, 2, 8, 9, 10, 12, 23])
def test_a_prompt_is_computed_once_for_its_group(length):
    scheduler = Scheduler(BlockManager(100, SIZE), 1000, 100)
    scheduler.waiting.extend(sequence(range(length)) for _ in range(8))
    assert sum(chunk.size for _, chunk in play(scheduler, {})) == length + 7
    assert 100 - scheduler.blocks.num_free == (length - 1) // SIZE + 8


def test_inputs_with_the_same_ids_and_other_cache_keys_share_nothing():
    class Other(ModelInput):
        def cache_key(self, start, end):
            return b"other" + super().cache_key(start, end)

    scheduler = Scheduler(BlockManager(100, SIZE), 1000, 100)
    scheduler.waiting.extend(sequence(range(10), kind) for kind in (ModelInput, Other, Other))
    assert [chunk.size for _, chunk in play(scheduler, {})] == [10, 10, 1]


def test_a_later_turn_reuses_the_conversation_until_the_cache_is_dropped():
    scheduler, store = Scheduler(BlockManager(100, SIZE), 1000, 100), {}
    for length, computed, drop in [(16, 16, False), (22, 6, True), (22, 22, False)]:
        scheduler.waiting.append(turn := sequence(range(length)))
        assert [chunk.size for _, chunk in play(scheduler, store)] == [computed]
        scheduler.remove(turn)
        if drop:
            scheduler.preempt_all()


def test_a_step_counts_only_once_it_is_committed():
    scheduler = Scheduler(BlockManager(100, SIZE), 6, 100)
    scheduler.waiting.extend([kept := sequence(range(4)), aborted := sequence(range(10, 20))])
    assert [chunk.size for _, chunk in scheduler.schedule()] == [4, 2]
    assert (kept.num_computed, aborted.num_computed) == (0, 0)
    scheduler.remove(aborted)
    scheduler.commit()
    assert (kept.num_computed, aborted.num_computed) == (4, 0)


@pytest.mark.parametrize(
    ("num_blocks", "step_tokens", "max_sequences", "room", "cached_room"),
    [(1000, 1000, 20, 4, 4), (1000, 61, 40, 3, 9), (41, 1000, 100, 2, 2), (1000, 1000, 4, 0, 0)],
)
def test_room_is_limited_by_sequences_tokens_and_blocks(
    num_blocks, step_tokens, max_sequences, room, cached_room
):
    scheduler = Scheduler(BlockManager(num_blocks, SIZE), step_tokens, max_sequences)
    scheduler.waiting.extend(sequence(range(17)) for _ in range(4))
    play(scheduler, {})
    assert scheduler.free_slots(num_sequences=4, num_tokens=21) == room
    assert scheduler.free_slots(num_sequences=4, num_tokens=21, cached=True) == cached_room
