"""A Parquet output that an interrupted run can resume, and its columns."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.inputs.source import read_row_groups
from pipeline.outputs.jsonl import Output, Settings, check_settings, partial_path, replacing, settings_path
from pipeline.protocol.codec import encodable, strict_json
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.images import ImageFiles
from pipeline.protocol.samples import COLUMNS, SCORE_COLUMNS, ChatKeywords
from pipeline.rows import ROW_JSON, SAMPLE_JSON, SAMPLING_JSON, Fields, plain_row

Batches = Callable[[], Iterator[list[Fields]]]  # reads all rows from the start, as JSONL holds them

_IDS = pa.list_(pa.int32())
_ERROR = pa.struct(dict.fromkeys(["code", "message"], pa.string()))
_SIMPLE_CHAT = pa.list_(pa.struct(dict.fromkeys(["role", "content"], pa.string())))
_VECTORS = {"float": pa.list_(pa.float64()), "id": _IDS, "mask": pa.list_(pa.int8())}
_COLUMNS = {
    name: pa.list_(_VECTORS[column.kind]) if column.has_rows else _VECTORS[column.kind]
    for name, column in COLUMNS.items()
}
_SCORE = pa.struct({name: _COLUMNS[name] for name in SCORE_COLUMNS})
_SEQUENCE = {
    "token_ids": _IDS,
    **dict.fromkeys(["text", "finish_reason", "logprobs_kind", "reward_error"], pa.string()),
    **{name: vector for name, vector in _COLUMNS.items() if name != "loss_mask"},
    "reward": pa.float64(),
    **dict.fromkeys(["kept_kv", "starts_in_thinking"], pa.bool_()),
    "versions": pa.list_(pa.struct(dict.fromkeys(["version", "start", "end"], pa.int64()))),
    "loss_mask": _COLUMNS["loss_mask"],  # here, as in the files that users already have
    **dict.fromkeys(SAMPLE_JSON, pa.string()),
}
_IMAGES = {"image_hashes": pa.list_(pa.string()), "image_positions": pa.list_(pa.list_(pa.int64()))}
_SAMPLING = {
    **dict.fromkeys(["n", "max_tokens", "top_k", "top_logprobs"], pa.int64()),
    **dict.fromkeys(["temperature", "top_p"], pa.float64()),
    "stop": pa.list_(pa.string()),
    "stop_token_ids": _IDS,
    **dict.fromkeys(["ignore_eos", "skip_special_tokens"], pa.bool_()),
    **dict.fromkeys(["min_tokens", "thinking_budget"], pa.int64()),
    **dict.fromkeys(["min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"], pa.float64()),
    **dict.fromkeys([*SAMPLING_JSON, "regex", "grammar"], pa.string()),
    "choices": pa.list_(pa.string()),
}

_BATCH_BYTES = 8 << 20  # of JSON; a batch becomes one row group


def schema_for(batches: Batches) -> pa.Schema:
    """Return the schema that holds all of these rows. It has columns for images only if they need them."""
    has_images = False
    prompt_types = set()
    reward_names: set[str] = set()
    score_names: set[str] = set()
    for rows in batches():
        for row in rows:
            has_images |= "image_hashes" in row or "processor_kwargs" in row
            if "prompt" in row:
                prompt_types.add(_prompt_type(row["prompt"]))
            for sample in row.get("samples", []):
                for sequence in (sample, *sample.get("branches", [])):
                    has_images |= "image_hashes" in sequence
                    reward_names.update(sequence.get("rewards", {}))
                    score_names.update(sequence.get("scores", {}))
    images = _IMAGES if has_images else {}
    json_columns = [name for name in ROW_JSON if has_images or name != "processor_kwargs"]
    sequence_fields = {
        **_SEQUENCE,
        **images,
        "rewards": _by_name(reward_names, pa.float64()),
        "scores": _by_name(score_names, _SCORE),
    }
    sample_fields = {**sequence_fields, "branches": pa.list_(pa.struct(sequence_fields)), "error": _ERROR}
    return pa.schema(
        {
            "id": pa.string(),
            "prompt_ids": _IDS,
            "seed": pa.int64(),
            "samples": pa.list_(pa.struct(sample_fields)),
            "error": _ERROR,
            "meta": _meta_type(batches),
            "prompt": pa.json_() if len(prompt_types) > 1 else next(iter(prompt_types), pa.string()),
            "sampling": pa.struct(_SAMPLING),
            **dict.fromkeys([*json_columns, "chat_template", "tokenizer"], pa.string()),
            **{name: pa.bool_() for name, kind in ChatKeywords.__annotations__.items() if kind is bool},
            **images,
        }
    )


def to_table(rows: list[Fields], schema: pa.Schema) -> pa.Table:
    """Return rows as a table, with JSON text where the schema has that."""
    json_columns = list(ROW_JSON)
    if schema.field("prompt").type == pa.json_():
        json_columns.append("prompt")
    if schema.field("meta").type == pa.string():
        json_columns.append("meta")
        rows = [{"meta": {}, **row} for row in rows]
    return pa.Table.from_pylist([_with_json(row, json_columns) for row in rows], schema)


def _with_json(fields: Fields, names: Iterable[str]) -> Fields:
    """Encode the named fields as JSON text, and likewise the JSON fields of nested sampling and samples."""
    stored = {**fields, **{name: strict_json(fields[name], ascii=True) for name in names if name in fields}}
    if "sampling" in fields:
        stored["sampling"] = _with_json(fields["sampling"], SAMPLING_JSON)
    for name in fields.keys() & {"samples", "branches"}:
        stored[name] = [_with_json(sample, SAMPLE_JSON) for sample in fields[name]]
    return stored


def _by_name(names: set[str], value: pa.DataType) -> pa.DataType:
    """Return a struct, because `datasets` cannot load a map. Parquet has no empty struct."""
    return pa.struct(dict.fromkeys(sorted(names), value)) if names else pa.null()


def _prompt_type(prompt: str | list[Fields]) -> pa.DataType:
    """Return the plainest type that gives this prompt back unchanged."""
    kind = pa.string() if isinstance(prompt, str) else _SIMPLE_CHAT
    try:
        return kind if pa.scalar(prompt, kind).as_py() == prompt else pa.json_()
    except (pa.ArrowException, ValueError):
        return pa.json_()


def _meta_type(batches: Batches) -> pa.DataType:
    """Return a struct if the rows' `meta` agree on one that Parquet can hold, else a string for JSON."""
    try:
        schemas = {
            pa.schema({"meta": pa.array([row.get("meta") for row in rows]).type}) for rows in batches()
        }
        schema = pa.unify_schemas(list(schemas), promote_options="permissive")
        for rows in batches():  # a dry run, since Arrow has types that Parquet cannot store
            pq.write_table(pa.Table.from_pylist(rows, schema), pa.MockOutputStream())
        return schema.field("meta").type
    except (pa.ArrowException, OverflowError, ValueError):
        return pa.string()


class ParquetOutput(Output):
    """Collects rows in a JSONL file, and converts it at the end, because Parquet cannot be appended to.

    The Parquet file of an earlier run stays whole until then, when collected rows replace those of their ids.
    """

    def __init__(self, path: Path, settings: Settings, *, retry_failed: bool = False) -> None:
        self._partial = partial_path(path)
        self._converted = path.exists()  # by an earlier run
        self._has_other_rows = self._converted
        if self._converted:  # first, so that a refusal leaves no partial file
            check_settings(settings_path(self._partial), settings, path)
        super().__init__(self._partial, settings, retry_failed=retry_failed)
        self.path = path
        self._collected_ids = {encodable(id) for id in self.done}
        if self._converted:
            self._read_converted_rows(retry_failed)

    def write(self, row: dict[str, Any], images: ImageFiles | None = None) -> None:
        super().write(row, images)
        self._collected_ids.add(encodable(row["id"]))

    def earlier_rows(self) -> Iterator[Fields]:
        done = {encodable(id) for id in self.done}
        if done:
            yield from (row for rows in self._batches() for row in rows if row["id"] in done)

    def finish(self) -> None:
        """Convert the collected rows to Parquet, and delete the JSONL file."""
        if self._collected_ids or not self._converted:
            self._convert()
        self._partial.unlink()

    def _read_converted_rows(self, retry_failed: bool) -> None:
        """Add the Parquet file's rows to `done` and `failed`, except those that are to be replaced."""
        try:
            table = pq.read_table(self.path, columns=["id", "error"])
        except pa.ArrowException as error:
            raise InvalidRequest(f"cannot read {self.path}: {error}") from None
        for id, failed in zip(table["id"].to_pylist(), table["error"].is_valid().to_pylist(), strict=True):
            if id not in self._collected_ids and not (failed and retry_failed):
                self.done.add(id)
                self.failed += failed

    def _convert(self) -> None:
        """Write the Parquet file under another name and rename it, so that it is never seen half written."""
        schema = schema_for(self._batches)
        with replacing(self.path) as temporary, pq.ParquetWriter(temporary, schema) as writer:
            for rows in self._batches():
                writer.write_table(to_table(rows, schema))

    def _batches(self) -> Iterator[list[Fields]]:
        """Yield all rows of the finished file, in batches: the earlier ones that stay, then the collected."""
        if self._converted:
            for stored in read_row_groups(self.path):
                if rows := [plain_row(row) for row in stored if row["id"] not in self._collected_ids]:
                    yield rows
        with self._partial.open("rb") as file:
            while rows := [json.loads(line) for line in file.readlines(_BATCH_BYTES)]:
                yield [{**row, "id": encodable(row["id"])} for row in rows]
