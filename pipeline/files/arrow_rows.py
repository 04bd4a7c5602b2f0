"""Reads Parquet files and Hugging Face datasets, which both come as Arrow batches."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.files.columns import Fields, Record
from pipeline.protocol.errors import InvalidRequest
from pipeline.runtime.extras import require

_BATCH_ROWS = 256
_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")  # `save_to_disk` writes one of these


def read_parquet(path: Path) -> Iterator[Record]:
    """Yield the rows of a Parquet file, holding one batch in memory."""
    return _records(read_row_groups(path))


def read_row_groups(path: Path) -> Iterator[list[Fields]]:
    """Yield a Parquet file's rows in batches. None spans two row groups, which are small if rows are long."""
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for index in range(file.num_row_groups):
            yield from map(_rows, file.iter_batches(_BATCH_ROWS, row_groups=[index]))


class Dataset:
    """One split of a Hugging Face dataset, named as FOLDER[:SPLIT] or NAME[:CONFIG]:SPLIT."""

    def __init__(self, name: str) -> None:
        self._dataset = _load_dataset(name).with_format("arrow")
        self.fingerprint: str = self._dataset._fingerprint

    def records(self) -> Iterator[Record]:
        return _records(map(_rows, self._dataset.iter(_BATCH_ROWS)))


def _load_dataset(name: str) -> Any:
    try:
        datasets = require("datasets", "datasets")
    except InvalidRequest as error:
        raise InvalidRequest(f"it is not a file. If it is a dataset, {error}") from None
    datasets.disable_progress_bars()
    location, *options = [name] if Path(name).exists() else name.split(":")
    try:
        if any(Path(location, file).exists() for file in _SAVED_DATASET_FILES):
            loaded = datasets.load_from_disk(location)
        else:
            loaded = datasets.load_dataset(location, *options[:-1])
    except Exception as error:
        raise InvalidRequest(f"it is neither a file nor a dataset NAME[:CONFIG]:SPLIT ({error})") from None
    if isinstance(loaded, dict):
        return _choose_split(loaded, location, options[-1] if options else None)
    return loaded


def _choose_split(splits: Mapping[str, object], location: str, wanted: str | None) -> object:
    """Return the split that was asked for, or the only one."""
    first = next(iter(splits))
    if wanted is None and len(splits) == 1:
        return splits[first]
    if wanted is None or wanted not in splits:
        raise InvalidRequest(f"add one of its splits, as in {location}:{first}: {', '.join(splits)}")
    return splits[wanted]


def _rows(batch: Any) -> list[Fields]:
    """Return the rows of an Arrow batch. A `prompt` of Arrow's JSON type is parsed: it may be a chat."""
    from pyarrow import JsonType

    rows = batch.to_pylist()
    if any(field.name == "prompt" and isinstance(field.type, JsonType) for field in batch.schema):
        return [{**row, "prompt": json.loads(row["prompt"] or "null")} for row in rows]
    return rows


def _records(batches: Iterable[list[Fields]]) -> Iterator[Record]:
    rows = (row for batch in batches for row in batch)
    for number, row in enumerate(rows, 1):
        yield Record(f"row {number}", _plain(row))


def _plain(value: Any) -> Any:
    """Return a value as data that a job can carry. Dates, decimals and UTF-8 bytes become text."""
    match value:
        case None | str() | int() | float() | list([int() | float(), *_]):
            return value
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                return value
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
    return str(value)
