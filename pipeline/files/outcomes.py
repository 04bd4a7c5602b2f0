"""Streams the outcomes of an output file, which a run may still be writing."""

import logging
from collections.abc import Iterator
from pathlib import Path

from pipeline.files.output_rows import outcome_of
from pipeline.files.output_settings import partial_path, rows_path
from pipeline.files.source import Source
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Failure, Group

log = logging.getLogger(__name__)


def read_outcomes(name: str) -> Iterator[Group | Failure]:
    """Yield each row's outcome. `name` is a file, or `-` for standard input.

    A last row that is cut short is left out with a warning. Any other bad row raises `InvalidRequest`.
    """
    source = Source(name if name == "-" else str(_rows_file(Path(name))), tables=False)
    for record in source:
        try:
            outcome = outcome_of(record.fields)
        except InvalidRequest as error:
            if not record.is_torn:
                raise InvalidRequest(f"{source.name}: {record.where}: {error}") from None
            log.warning(
                "%s: %s is cut short, and is left out; its run is still writing, or was stopped",
                source.name,
                record.where,
            )
        else:
            yield outcome


def _rows_file(output: Path) -> Path:
    """Return the file that has the output's rows, and warn if some are still to come."""
    path = rows_path(output)
    if not path.exists() or path.is_dir():
        raise InvalidRequest(f"cannot read {path}: {'it is a folder' if path.is_dir() else 'no such file'}")
    if path != output:
        log.warning("%s is not finished; these are the rows so far, from %s", output, path)
    elif partial_path(output).exists():
        log.warning("%s is not finished; the rows in %s are not counted", output, partial_path(output))
    return path
