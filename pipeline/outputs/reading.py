"""Reads an output, which a run may still be writing, to sum it up or to grade it again."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.inputs.prompts import Rows
from pipeline.inputs.source import Source
from pipeline.outputs.jsonl import partial_path, rows_path, settings_of
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.samples import Sampling
from pipeline.rows import Fields, job_of, outcome_of, upgrade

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


@dataclass(frozen=True)
class Rollout:
    """A row of an output file, and the outcome that it holds."""

    id: str
    where: str
    outcome: Group | Failure
    known_sampling: Fields  # the group's other sampling parameters are only defaults
    job: Group | None  # has the prompt and `meta` that an error row keeps


class Rollouts:
    """The rows of an output: a `Rollout` for each, or a `Failure` if it cannot be read.

    A row of the first release has no `sampling`. It gets `fallback`: the output's settings, or else `flags`.

    Args:
        rows: The output, opened as an input.
        flags: The sampling parameters that the command was given. One that contradicts a row is refused.
        needs_temperature: Refuse the output if the temperature of a row is not known.
    """

    def __init__(self, rows: Rows, flags: Mapping[str, Any], *, needs_temperature: bool) -> None:
        self._rows = rows
        self.fallback: dict[str, Any] = {}
        if rows.lacks_sampling:
            settings = settings_of(Path(rows.source.name))
            stored = {
                name: settings[name] for name in Sampling.model_fields if settings.get(name) is not None
            }
            self.fallback = {**flags, **stored}
            self.fallback.pop("seed", None)  # every row has its own
            if needs_temperature and "temperature" not in self.fallback:
                raise InvalidRequest(
                    f"{rows.source.name} does not say at which temperature it was drawn, and no settings "
                    "file beside it does; give that as --temperature"
                )
        if flags:
            self._refuse_contradiction(flags)

    def __iter__(self) -> Iterator[Rollout | Failure]:
        return self._rows.parsed(self._rollout)

    def _rollout(self, id: str, where: str, fields: Fields) -> Rollout:
        row = upgrade({**fields, "id": id}, self.fallback)
        outcome = outcome_of(row)
        job = outcome if isinstance(outcome, Group) else job_of(row)
        if job:
            job.image_files = self._rows.source.images.read(job.all_image_hashes)
        return Rollout(id, where, outcome, known_sampling=row["sampling"], job=job)

    def _refuse_contradiction(self, flags: Mapping[str, Any]) -> None:
        for row in self:
            if isinstance(row, Failure) or isinstance(row.outcome, Failure):
                continue
            for name, value in flags.items():
                used = getattr(row.outcome.sampling, name)
                if used != value:
                    raise InvalidRequest(
                        f"{self._rows.source.name}: {row.where} was drawn with {name} {used}, not {value}; "
                        "leave that flag out, or add --prompts-only to draw new samples"
                    )
