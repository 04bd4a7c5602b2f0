"""Schedules a hybrid, whose sequences each need a state slot as well as blocks.

A state cannot be cut back to an earlier token, so a prefix is shared only where one was saved: at the end of
a prompt, for its other samples, and at the end of a sample, for the conversation's next turn.
"""

from collections.abc import Callable

from workers.engine.block_manager import BlockManager
from workers.engine.scheduler import S, Scheduler
from workers.model.step import Chunk

_SLOTS_TO_START = 2  # a sequence's own, and one for the saved state that it reads or writes


class HybridScheduler(Scheduler[S]):
    """A `Scheduler` that also allocates state slots. Saved states are evicted like cached blocks."""

    def __init__(self, blocks: BlockManager, num_slots: int, step_tokens: int, max_sequences: int) -> None:
        super().__init__(blocks, step_tokens, min(max_sequences, num_slots - 1))
        self.slots = BlockManager(num_slots, block_size=1)
        self._slot_of: dict[S, int] = {}
        self._saving: dict[int, bytes] = {}  # the slots that this step saves to, and their prefix hashes

    @property
    def usage(self) -> float:
        return max(self.blocks.usage, self.slots.usage)

    def schedule_ahead(self, goes_on: Callable[[S], bool]) -> list[tuple[S, Chunk]]:
        """Schedule nothing: a step past a sample's end would change the state that `finish` saves."""
        return []

    def commit(self) -> None:
        for slot, prefix_hash in self._saving.items():
            self.slots.cache(slot, prefix_hash)
        super().commit()

    def finish(self, sequence: S) -> None:
        """Keep the sequence's state and its last block for a later turn."""
        end = sequence.num_computed
        if end <= sequence.max_shared and not sequence.kept_kv:
            prefix_hash = self._prefix_hash(sequence, end)
            self.blocks.cache(sequence.block_table[self.blocks.blocks_for(end) - 1], prefix_hash)
            self.slots.cache(self._slot_of[sequence], prefix_hash)
        super().finish(sequence)

    def reset_prefix_cache(self) -> None:
        super().reset_prefix_cache()
        self.slots.reset_prefix_cache()

    def _admit(self, sequence: S, budget: int) -> Chunk | None:
        """Start a sequence from the last saved state on its way. It waits for one that is being computed."""
        if self.slots.num_free < _SLOTS_TO_START or self._prompt_is_being_computed(sequence):
            return None
        reusable = min(sequence.next_output, sequence.max_shared)
        self._reuse_full_blocks(sequence, reusable)
        if self._spare_blocks(sequence) >= 0:
            self._move_to(sequence, self._last_saved_position(sequence, reusable))
        needs_copy = sequence.num_computed % self.blocks.block_size > 0
        if self._spare_blocks(sequence) < needs_copy:
            self._free(sequence)
            self.out_of_blocks = True
            return None

        state_from = copy_from = None
        if sequence.num_computed:
            prefix_hash = self._prefix_hash(sequence, sequence.num_computed)
            state_from = self.slots.acquire_cached(prefix_hash)
            copy_from = self.blocks.acquire_cached(prefix_hash) if needs_copy else None
        self._slot_of[sequence] = self.slots.allocate()
        self._allocate_or_preempt(sequence)
        return self._next_chunk(sequence, budget)._replace(copy_from=copy_from, state_from=state_from)

    def _prompt_is_being_computed(self, sequence: S) -> bool:
        fork = sequence.fork_position
        return any(
            other.num_computed < other.fork_position == fork
            and other.model_input.cache_key(0, fork) == sequence.model_input.cache_key(0, fork)
            for other in self.running
        )

    def _last_saved_position(self, sequence: S, limit: int) -> int:
        """Return the longest prefix, within `limit`, for which both the state and the blocks are cached."""
        block_size = self.blocks.block_size
        can_copy = self._spare_blocks(sequence) > 0  # a block is held while it is copied
        for position in range(min(limit, sequence.num_computed + block_size - 1), 0, -1):
            prefix_hash = self._prefix_hash(sequence, position)
            has_blocks = position % block_size == 0 or (can_copy and self.blocks.is_cached(prefix_hash))
            if has_blocks and self.slots.is_cached(prefix_hash):
                return position
        return 0

    def _move_to(self, sequence: S, position: int) -> None:
        """Make a sequence start at `position`, and give up the cached blocks that reach past it."""
        num_kept = position // self.blocks.block_size
        self.blocks.free(sequence.block_table[num_kept:])
        del sequence.block_table[num_kept:]
        del sequence.block_hashes[num_kept:]
        sequence.num_computed = position

    def _next_chunk(self, sequence: S, budget: int) -> Chunk:
        """Return a sequence's next tokens.

        If they reach the prompt's fork and a slot is free, the chunk ends there and saves the state.
        """
        fork = sequence.fork_position
        to_fork = fork - sequence.num_computed
        saves = 0 < to_fork <= budget and fork <= sequence.max_shared and self.slots.num_free > 0
        chunk = super()._next_chunk(sequence, to_fork if saves else budget)
        save_to = None
        if saves:
            save_to = self.slots.allocate()
            self._saving[save_to] = self._prefix_hash(sequence, fork)
        return chunk._replace(state_slot=self._slot_of[sequence], save_state_to=save_to)

    def _end_step(self) -> None:
        self.slots.free([chunk.state_from for _, chunk in self._scheduled if chunk.state_from is not None])
        self.slots.free(list(self._saving))
        self._saving = {}
        super()._end_step()

    def _free(self, sequence: S) -> None:
        if sequence in self._slot_of:
            self.slots.free([self._slot_of.pop(sequence)])
        super()._free(sequence)
