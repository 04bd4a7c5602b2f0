"""Builds the row of an output for an input row's outcome."""

from pipeline.client.jobs import make_job
from pipeline.files.columns import Fields
from pipeline.files.rollouts import Rollout
from pipeline.files.rows import Row
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Failure, Group

InputRow = Row | Rollout | Failure


def output_row(row: InputRow, outcome: Group | Failure) -> Fields:
    """Return `outcome.row()`. An error row also gets its prompt and `meta`, if the input had valid ones."""
    if isinstance(outcome, Failure):
        return {**outcome.row(), **_prompt_and_meta(row)}
    if isinstance(row, Rollout):  # a default must not pass for how the samples were drawn
        return {**outcome.row(), "sampling": row.known_sampling or None}
    return outcome.row()


def _prompt_and_meta(row: InputRow) -> Fields:
    if isinstance(row, Failure):
        return {}
    if isinstance(row, Rollout):
        return row.prompt_and_meta
    try:
        job = make_job(**row.job)
    except InvalidRequest:
        return {}
    return {**job.prompt_columns(), "meta": job.meta}
