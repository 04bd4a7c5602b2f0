"""Sequences for a scheduler, and a loop that plays its steps."""

from workers.engine.protocol import ModelInput
from workers.engine.scheduler import Sequence

SIZE = 4


def sequence(prompt, kind=ModelInput):
    fork = len(prompt) - 1
    return Sequence(model_input=kind(list(prompt)), fork_position=fork, next_output=fork, max_shared=10**6)


def play(scheduler, store):
    """Runs one step, and checks that every sequence reads just its own past."""
    step = scheduler.schedule()
    assert sum(chunk.size for _, chunk in step) <= scheduler.step_tokens
    for one, chunk in step:
        for at in range(chunk.start, chunk.end):
            store[chunk.block_table[at // SIZE], at % SIZE] = one.token_ids[: at + 1]
    store.update(
        ((chunk.block_table[chunk.start // SIZE], offset), store[chunk.copy_from, offset])
        for _, chunk in step
        for offset in range(chunk.start % SIZE if chunk.copy_from is not None else 0)
    )
    for one, chunk in step:
        assert chunk.size > 0
        assert all(
            store[chunk.block_table[at // SIZE], at % SIZE] == one.token_ids[: at + 1]
            for at in range(chunk.end)
        )
    scheduler.commit()
    return step
