"""Builds the row of an output for an input row's outcome."""

from contextlib import suppress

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
        job = _job(row)
        return {**outcome.row(), **job.prompt_columns(), "meta": job.meta} if job else outcome.row()
    if isinstance(row, Rollout):  # a default must not pass for how the samples were made
        return {**outcome.row(), "sampling": row.known_sampling or None}
    return outcome.row()


def _job(row: InputRow) -> Group | None:
    if isinstance(row, Row):
        with suppress(InvalidRequest):
            return make_job(**row.job)
    return row.job if isinstance(row, Rollout) else None
