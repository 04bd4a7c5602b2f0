"""The files beside an output.

A hidden one records its input and settings, so that two runs are never mixed. Others hold what is unfinished.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pipeline.protocol.errors import InvalidRequest

FORMAT = 1

Settings = Mapping[str, object]  # any JSON values


def settings_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.rollstream")


def partial_path(output: Path) -> Path:
    """Return the JSONL file in which the rows of a Parquet output collect."""
    return output.with_name(f"{output.name}.partial")


def rows_path(output: Path) -> Path:
    """Return the file that has an output's rows. Until a Parquet output is finished, that is another."""
    return partial_path(output) if not output.exists() and partial_path(output).exists() else output


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path`. A power cut leaves the old or the new."""
    temporary = path.with_name(f".{path.name}.new")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_settings(path: Path, settings: Settings) -> None:
    with replacing(path) as temporary:  # a crash must not leave an empty file, which fits any run
        temporary.write_text(json.dumps({"format": FORMAT, "settings": settings}))


def read_settings(path: Path) -> Settings:
    """Return the stored settings. An empty file has none, and so fits any run."""
    if not (content := path.read_bytes().strip()):
        return {}
    try:
        stored = json.loads(content)
        if stored["format"] == FORMAT:
            return dict(stored["settings"])
    except (ValueError, KeyError, TypeError):
        pass
    raise InvalidRequest(f"{path} is damaged or from a newer release; make it empty to continue unchecked")


def settings_of(output: Path) -> Settings:
    """Return the settings that a JSONL or Parquet output was begun with, or none if their file is gone."""
    stored = settings_path(partial_path(output) if output.suffix.lower() == ".parquet" else output)
    return read_settings(stored) if stored.exists() else {}


def models_of(output: Path) -> list[str]:
    """Return the models that an output's settings name, the policy first."""
    try:
        settings = settings_of(output)
    except InvalidRequest:
        return []
    return [model for name in ("model", "reference") if isinstance(model := settings.get(name), str)]


def check_settings(path: Path, settings: Settings, output: Path) -> None:
    """Raise if one of `settings` differs from that stored at `path`, and store those that are new.

    `output` is for the message.
    """
    if not path.exists():
        raise InvalidRequest(
            f"{output} exists without {path.name}, which says how it was begun; put that beside it, or "
            "choose another output. If you are sure that this command began it, create that file empty"
        )
    earlier = read_settings(path)
    if changed := [name for name, value in settings.items() if earlier.get(name, value) != value]:
        raise InvalidRequest(
            f"{output} was begun with another {', '.join(changed)}; delete it or choose another output"
        )
    if settings.keys() - earlier.keys():
        write_settings(path, {**earlier, **settings})
