"""Chooses the tokens of each step: continuous batching, chunked prefill, prefix caching and preemption.

It uses only integers and lists, so it runs without a model, and it knows no groups. A block enters the prefix
cache as soon as it is scheduled, so a later sequence with the same start shares it even within that step.
That is how a prompt is computed and stored once for its samples, for other groups, and for a later turn.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from math import ceil
from typing import Generic, TypeVar

from workers.engine.block_manager import BlockManager
from workers.engine.protocol import ModelInput
from workers.model.step import Chunk


@dataclass(eq=False, kw_only=True, slots=True)
class Sequence:
    """The tokens of one sample, and the blocks that hold their keys and values."""

    model_input: ModelInput  # its own copy, which grows with each sampled token
    token_ids: list[int] = field(init=False)  # the list in `model_input`, which each step reads
    fork_position: int  # the other samples of its prompt have the same tokens before this position
    next_output: int  # the first position whose logits are still needed
    max_shared: int  # only so many leading tokens use the prefix cache
    num_computed: int = field(default=0, init=False)  # leading tokens that have their keys and values
    block_table: list[int] = field(default_factory=list, init=False)
    block_hashes: list[bytes] = field(default_factory=list, init=False)  # one for each full, shared block
    kept_kv: bool = field(default=False, init=False)  # its blocks hold keys and values of older weights
    two_way: tuple[range, ...] = field(default=(), init=False)  # runs whose tokens all see each other

    def __post_init__(self) -> None:
        self.token_ids = self.model_input.token_ids


S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """Holds the waiting and running sequences. Each step is `schedule`, a forward pass, and `commit`."""

    def __init__(self, blocks: BlockManager, step_tokens: int, max_sequences: int) -> None:
        self.blocks = blocks
        self.step_tokens = step_tokens
        self.max_sequences = max_sequences
        self.waiting: deque[S] = deque()
        self.running: dict[S, None] = {}  # an ordered set, oldest first
        self.out_of_blocks = False  # whether the last step held a sequence back for lack of blocks
        self.preemptions = 0  # those for lack of blocks
        self._scheduled: list[tuple[S, Chunk]] = []  # the step that is not committed yet

    @property
    def max_sequence_len(self) -> int:
        """The length of the longest sequence that fits in the KV cache."""
        return self.blocks.num_blocks * self.blocks.block_size

    @property
    def usage(self) -> float:
        """The share of the cache that sequences use."""
        return self.blocks.usage

    def free_slots(self, num_sequences: int, num_tokens: int, *, cached: bool = False) -> int:
        """Return how many more requests of this size would start in the next step, the last maybe in part.

        Requests whose prompts are mostly `cached` need only blocks, and may start in a later step.
        """
        free_sequences = self.max_sequences - len(self.running) - len(self.waiting)
        if free_sequences <= 0 or (self.out_of_blocks and self.waiting):
            return 0
        unscheduled = self._unscheduled_tokens()
        spare_blocks = self.blocks.num_free - len(self.running) - self.blocks.blocks_for(unscheduled)
        by_blocks = max(1, spare_blocks // (self.blocks.blocks_for(num_tokens) + 2 * num_sequences))
        slots = min(ceil(free_sequences / num_sequences), by_blocks)
        return slots if cached else min(slots, max(0, ceil((self.step_tokens - unscheduled) / num_tokens)))

    def schedule(self) -> list[tuple[S, Chunk]]:
        """Choose the next step: running sequences first, then waiting ones, within `step_tokens`.

        The caller runs the whole step and calls `commit`, or calls `preempt_all` if it cannot.
        """
        step: list[tuple[S, Chunk]] = []
        budget = self.step_tokens
        self.out_of_blocks = False
        block_size = self.blocks.block_size
        for sequence in list(self.running):
            has_blocks = len(sequence.token_ids) <= len(sequence.block_table) * block_size
            if budget > 0 and (
                has_blocks or (sequence in self.running and self._allocate_or_preempt(sequence))
            ):
                chunk = self._next_chunk(sequence, budget)
                step.append((sequence, chunk))
                budget -= chunk.size
        while (
            budget > 0 and self.waiting and len(self.running) < self.max_sequences and not self.out_of_blocks
        ):
            sequence = self.waiting[0]
            first_chunk = self._admit(sequence, budget)
            if not first_chunk:
                break
            self.running[self.waiting.popleft()] = None
            step.append((sequence, first_chunk))
            budget -= first_chunk.size
        self._scheduled = step
        return step

    def schedule_ahead(self, goes_on: Callable[[S], bool]) -> list[tuple[S, Chunk]]:
        """While a decode step runs, choose the next: one more token for each sequence that `goes_on`.

        It is empty if `schedule` might admit or preempt instead. Otherwise the caller commits the running
        step, adds its tokens to their sequences, and passes this step to `adopt`.
        """
        can_admit = self.waiting and len(self.running) < self.max_sequences
        if can_admit or len(self.running) > min(self.blocks.num_free, len(self._scheduled)):
            return []
        step = []
        block_size = self.blocks.block_size
        for sequence, _ in self._scheduled:
            if sequence in self.running and goes_on(sequence):
                position = len(sequence.token_ids)
                if position == len(sequence.block_table) * block_size:
                    sequence.block_table.append(self.blocks.allocate())
                step.append((sequence, Chunk(sequence.block_table, position, 1)))
        return step

    def adopt(self, step: list[tuple[S, Chunk]]) -> None:
        """Make a step from `schedule_ahead` the scheduled one, now that its tokens are known.

        A sequence that has ended meanwhile still writes one slot. It lies past all that the prefix cache
        knows of its block, and the block's next owner runs in a later step.
        """
        block_size = self.blocks.block_size
        for sequence, chunk in step:
            if (chunk.start + 1) % block_size == 0 and sequence in self.running:
                self._cache_blocks(sequence, chunk.start, chunk.end)
        self._scheduled = step

    def commit(self) -> None:
        """Record that the scheduled step has run, for the sequences that were not removed meanwhile."""
        for sequence, chunk in self._scheduled:
            if sequence in self.running:
                sequence.num_computed = chunk.start + chunk.size
        self._end_step()

    def draft_chunk(self, sequence: S, position: int) -> Chunk | None:
        """Return a row for a draft token of a decoding sequence, or None if no block can be spared for it.

        The prefix cache learns of its keys and values only through `accept_draft`.
        """
        if position == len(sequence.block_table) * self.blocks.block_size:
            if self.out_of_blocks or self.blocks.num_free <= len(self.running):
                return None
            sequence.block_table.append(self.blocks.allocate())
        has_block = position < len(sequence.block_table) * self.blocks.block_size
        return Chunk(sequence.block_table, position, 1) if has_block else None

    def accept_draft(self, sequence: S, position: int, token: int) -> bool:
        """After `commit`, keep a draft's keys and values if the sequence has just got that token there."""
        if sequence.num_computed != position or sequence.token_ids[position] != token:
            return False
        sequence.num_computed = self._next_chunk(sequence, 1).end
        return True

    def finish(self, sequence: S) -> None:
        """Between two steps, drop a running sequence that has all its tokens."""
        self.remove(sequence)

    def remove(self, sequence: S) -> None:
        """Drop a sequence, and free its blocks."""
        if sequence in self.running:
            del self.running[sequence]
            self._free(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def preempt(self, sequence: S) -> None:
        """Free a sequence's blocks and put it first in line. It recomputes its keys and values later."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def preempt_all(self) -> None:
        """Preempt every running sequence, drop a step that was not committed, and reset the prefix cache."""
        self._end_step()
        for sequence in reversed(list(self.running)):
            self.preempt(sequence)
        self.reset_prefix_cache()

    def reset_prefix_cache(self) -> None:
        """Share nothing that was computed so far."""
        self.blocks.reset_prefix_cache()

    def expire_cache(self, keep: Callable[[S], bool]) -> list[S]:
        """Between two steps, note that the weights have changed. Returns the sequences that it preempts.

        Those that `keep` chooses go on with their blocks. Nothing that they hold or add is shared again.
        """
        self.reset_prefix_cache()
        preempted = [sequence for sequence in self.running if not keep(sequence)]
        for sequence in reversed(preempted):
            self.preempt(sequence)
        for sequence in self.running:
            sequence.kept_kv = True
        return preempted

    def _end_step(self) -> None:
        self.blocks.free([chunk.copy_from for _, chunk in self._scheduled if chunk.copy_from is not None])
        self._scheduled = []

    def _unscheduled_tokens(self) -> int:
        """Estimate the tokens that are known and not yet scheduled. A shared prompt counts once."""
        tokens = sum(len(sequence.token_ids) - sequence.num_computed for sequence in self.running)
        tokens -= sum(chunk.size for sequence, chunk in self._scheduled if sequence in self.running)
        prompts = set()
        for sequence in self.waiting:
            fork = sequence.fork_position
            tokens += len(sequence.token_ids) - fork
            # Its length, its end and its first image tell prompts apart.
            first_image = [image.key for image in sequence.model_input.images[:1]]
            prompt = fork, *sequence.token_ids[fork - 2 : fork], *first_image
            if prompt not in prompts:
                prompts.add(prompt)
                tokens += fork
        return tokens

    def _allocate_or_preempt(self, sequence: S) -> bool:
        """Allocate blocks for all of a sequence's tokens, preempting the youngest sequences if none is free.

        Returns False if the sequence itself was preempted.
        """
        while len(sequence.block_table) < self.blocks.blocks_for(len(sequence.token_ids)):
            if self.blocks.num_free:
                sequence.block_table.append(self.blocks.allocate())
                continue
            self.out_of_blocks = True
            self.preemptions += 1
            youngest = next(reversed(self.running))
            self.preempt(youngest)
            if youngest is sequence:
                return False
        return True

    def _admit(self, sequence: S, budget: int) -> Chunk | None:
        """Give a waiting sequence its blocks and return its first chunk, or None if blocks are short."""
        reusable = min(sequence.next_output, sequence.max_shared)
        self._reuse_full_blocks(sequence, reusable)
        spare_blocks = self._spare_blocks(sequence)
        if spare_blocks < 0:
            self._free(sequence)
            self.out_of_blocks = True
            return None

        # The block in which the prompt ends is copied, not shared, since each sample adds its own tokens.
        copy_from = None
        fork = sequence.fork_position
        fork_in_next_block = sequence.num_computed < fork <= sequence.num_computed + self.blocks.block_size
        if fork_in_next_block and fork <= reusable and spare_blocks > 0:
            copy_from = self.blocks.acquire_cached(self._prefix_hash(sequence, fork))
        if copy_from is not None:
            sequence.num_computed = fork
        self._allocate_or_preempt(sequence)
        return self._next_chunk(sequence, budget)._replace(copy_from=copy_from)

    def _spare_blocks(self, sequence: S) -> int:
        """Count the blocks that would be left if a waiting sequence started. Below 0, it cannot.

        One is kept for each running sequence, or the newcomer would soon be preempted.
        """
        needed = self.blocks.blocks_for(len(sequence.token_ids)) - len(sequence.block_table)
        return self.blocks.num_free - needed - len(self.running)

    def _reuse_full_blocks(self, sequence: S, limit: int) -> None:
        """Start a sequence with the full blocks that the prefix cache has, up to `limit` tokens."""
        while (end := sequence.num_computed + self.blocks.block_size) <= limit:
            prefix_hash = self._prefix_hash(sequence, end)
            block = self.blocks.acquire_cached(prefix_hash)
            if block is None:
                return
            sequence.block_table.append(block)
            sequence.block_hashes.append(prefix_hash)
            sequence.num_computed = end

    def _next_chunk(self, sequence: S, budget: int) -> Chunk:
        """Return a sequence's next tokens, at most `budget`, and cache the blocks that they fill.

        A chunk goes over its budget to finish a two-way run, whose keys depend on all of its tokens.
        """
        start = sequence.num_computed
        end = len(sequence.token_ids)
        if end > start + budget:
            cut = start + budget
            end = min(end, next((run.stop for run in sequence.two_way if run.start < cut < run.stop), cut))
        if start < sequence.fork_position or end - start > 1 or end % self.blocks.block_size == 0:
            self._cache_blocks(sequence, start, end)
        return Chunk(sequence.block_table, start, end - start)

    def _cache_blocks(self, sequence: S, start: int, end: int) -> None:
        """Enter the blocks that tokens `start` to `end` fill in the prefix cache, and the fork's block."""
        if sequence.kept_kv:
            return
        end = min(end, sequence.max_shared)
        fork = sequence.fork_position
        while True:
            index = len(sequence.block_hashes)
            block_start = index * self.blocks.block_size
            block_end = block_start + self.blocks.block_size
            if max(start, block_start) < fork <= min(end, block_end - 1):
                self.blocks.cache(sequence.block_table[index], self._prefix_hash(sequence, fork))
            if block_end > end:
                return
            sequence.block_hashes.append(self._prefix_hash(sequence, block_end))
            self.blocks.cache(sequence.block_table[index], sequence.block_hashes[-1])

    def _prefix_hash(self, sequence: S, end: int) -> bytes:
        """Hash the input before `end`, given the hashes of all the blocks before its own."""
        index = (end - 1) // self.blocks.block_size
        parent = sequence.block_hashes[index - 1] if index else b""
        content = sequence.model_input.cache_key(index * self.blocks.block_size, end)
        return blake2b(content, key=parent, digest_size=16).digest()

    def _free(self, sequence: S) -> None:
        self.blocks.free(sequence.block_table)
        sequence.block_table = []  # a new list, since a running step may be reading the old one
        sequence.block_hashes = []
        sequence.num_computed = 0
        sequence.kept_kv = False
