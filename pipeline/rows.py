"""The rows of files: the columns that have a meaning, and the one encoder and reader of output rows."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple, TypeGuard

from pydantic_core import to_json

from pipeline.protocol.codec import strict_json
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.images import chat_image_hashes
from pipeline.protocol.messages import Failure, Group
from pipeline.protocol.samples import CHAT_OPTION_NAMES, CONSTRAINTS, Sampling

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "prompt_ids")
ROLLOUT_COLUMNS = ("completions", "completion_ids", "rewards", "logprobs")  # of rollouts made elsewhere
JSON_COLUMNS = {"messages", "prompt_ids", "sampling", *ROLLOUT_COLUMNS}  # in a table, their cells hold JSON
KNOWN_COLUMNS = {"id", "answer", *PROMPT_COLUMNS, *JSON_COLUMNS}

Fields = dict[str, Any]  # a row's values by column name; users choose both

_OUTPUT_PROMPT_COLUMNS = ("prompt", "prompt_ids", "image_hashes", *CHAT_OPTION_NAMES)
_GROUP_COLUMNS = (*_OUTPUT_PROMPT_COLUMNS, "image_positions", "tokenizer", "samples")
_COLUMNS = {"id", "seed", "sampling", "meta", "error", *_GROUP_COLUMNS}
_ROW_STARTS = b'{"id": "', b'{"id":"'

# Parquet holds these as JSON text, because their fields differ from row to row.
ROW_JSON = {"tools": list, "chat_template_kwargs": dict, "processor_kwargs": dict}
SAMPLE_JSON = {"messages": list, "reply": dict}
SAMPLING_JSON = {"json_schema": dict, "logit_bias": dict}


class Record(NamedTuple):
    """One row as a reader found it, before its columns are interpreted.

    `fields` is a string if the row is only a prompt, and an error if the row cannot be read.
    """

    where: str  # such as "line 3"
    fields: Fields | str | InvalidRequest
    is_torn: bool = False  # it is a last line of JSONL that opens an object and has no line end


def tidy(name: str) -> str:
    """Normalize a column name to lower case, with underscores for spaces."""
    return "_".join(name.replace("\ufeff", "").lower().split())


def json_cell(value: Any, name: str, kind: type) -> Any:
    """Return a cell's list or object, or None. In a table it is JSON text, which is parsed."""
    if isinstance(value, str):
        try:
            value = json.loads(value or "null")
        except (ValueError, RecursionError):
            raise InvalidRequest(f"{name}: expected JSON") from None
    if value is not None and not isinstance(value, kind):
        raise InvalidRequest(f"{name}: expected {'a list' if kind is list else 'an object'}")
    return value


def override(sampling: Sampling, fields: Fields) -> Sampling:
    """Return `sampling` with these fields. A constraint among them replaces its own, of whatever kind."""
    replaced = CONSTRAINTS if fields.keys() & CONSTRAINTS else ()
    return Sampling(**{name: value for name, value in sampling if name not in replaced} | fields)


def encode_row(row: Fields, *, compact: bool = False) -> bytes:
    """Return a row as a line of JSONL. A `compact` one has no spaces, and takes a tenth of the time."""
    if compact:
        return to_json(row, inf_nan_mode="null", bytes_mode="base64") + b"\n"
    return f"{strict_json(row)}\n".encode(errors="backslashreplace")


def scan(file: IO[bytes], first_line: int = 1) -> Iterator[tuple[bytes, Record]]:
    """Yield each line of a JSONL output with its record, from the file's position on."""
    for number, line in enumerate(file, first_line):
        where = f"line {number}"
        try:
            record = Record(where, json.loads(line))
        except (ValueError, RecursionError):
            record = Record(where, InvalidRequest("it is not JSON"), is_torn(line))
        yield line, record
        if not line.endswith(b"\n"):
            break  # if the file is growing, the rest of this line would look like another


def is_torn(line: bytes) -> bool:
    """True if a line that is not JSON is a last row that was cut short. A crash may pad it with zeros."""
    return not line.endswith(b"\n") and starts_as_row(line.rstrip(b"\0"))


def starts_as_row(data: bytes) -> bool:
    """True if `data` starts as `encode_row` starts a row, as far as it goes."""
    return any(start.startswith(data[: len(start)]) for start in _ROW_STARTS)


def is_output_row(row: object) -> TypeGuard[Fields]:
    """True if `row` has the shape of a result or of an error row. Its values may still be invalid."""
    match row:
        case {"id": str() | int(), "prompt_ids": list(), "samples": list()}:
            return True
        case {"id": str() | int(), "error": {"code": str(), "message": str()}}:
            return True
    return False


def outcome_of(row: object) -> Group | Failure:
    """Return the outcome whose `row()` this is, from a record's fields, or raise `InvalidRequest`.

    Columns that were added to the file join `meta`. A row of the first release gives a group with no `prompt`
    and the default sampling. If its input was only graded, it has no `prompt_ids` either.
    """
    row = _checked(row)
    id = str(row["id"])
    if "samples" not in row:
        return Failure(id, row["error"]["code"], row["error"]["message"], meta_of(row))
    columns = {name: row[name] for name in _GROUP_COLUMNS if name in row}
    has_prompt = columns.get("prompt") or columns.get("prompt_ids")
    group = Group.checked(
        id=id,
        sampling={**row.get("sampling", {}), "seed": row.get("seed")},
        meta=meta_of(row),
        **(columns if has_prompt else {**columns, "prompt": "unknown"}),  # validation needs one
    )
    return group if has_prompt else group.model_copy(update={"prompt": None})


def job_of(row: object) -> Group | None:
    """Return a row's prompt as it was given and its `meta` as a job, or None if it has no valid ones."""
    try:
        row = _checked(row)
        columns = {name: row[name] for name in _OUTPUT_PROMPT_COLUMNS if name in row}
        columns["image_hashes"] = given_image_hashes(row)
        return Group.checked(id=str(row["id"]), meta=meta_of(row), **columns)
    except InvalidRequest:
        return None


def given_image_hashes(row: Fields) -> list[str]:
    """Return the `Group.given_image_hashes` of a row, without reading its samples' tokens."""
    if isinstance(prompt := row.get("prompt"), list):
        return chat_image_hashes([message for message in prompt if isinstance(message, dict)])
    has_episodes = any(isinstance(one, dict) and "messages" in one for one in row.get("samples") or ())
    return [] if prompt and has_episodes else row.get("image_hashes", [])


def prompt_key(row: Fields) -> str:
    """Return a name that plain rows share if they have the same prompt, with the same images and tools."""
    prompt = [row.get("prompt") or row.get("prompt_ids"), given_image_hashes(row), row.get("tools")]
    text = json.dumps(json.loads(strict_json(prompt)), sort_keys=True)  # files order a message's keys freely
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def lacks_sampling(row: Fields) -> bool:
    """True if a plain row has samples and does not say how they were sampled, as in the first release."""
    return "samples" in row and "temperature" not in row.get("sampling", {})


def upgrade(row: Fields, sampling: Fields) -> Fields:
    """Return a plain row of any release as one that can be graded or scored again.

    The first release stored no `sampling`, so this one fills in. Nor did it store a prompt's text, so a row
    whose prompt was never encoded is refused.
    """
    if "samples" in row and row.get("prompt_ids") == [] and not row.get("prompt"):
        raise InvalidRequest("the output's row has no prompt; grade the input that it was made from")
    return {**row, "sampling": {**sampling, **row.get("sampling", {})}}


def meta_of(row: Fields) -> Fields:
    """Return the `meta` of a plain row, with the columns that were added to the file over it."""
    added = {name: value for name, value in row.items() if name not in _COLUMNS}
    return {**row.get("meta", {}), **added}


def plain_row(row: Fields) -> Fields:
    """Return an output row as JSONL holds it: without a table's nulls, and with its JSON text parsed."""
    row = _parsed(row, {**ROW_JSON, "meta": dict, "sampling": dict, "samples": list})
    if "sampling" in row:
        row["sampling"] = _parsed(row["sampling"], SAMPLING_JSON)
    if "samples" in row:
        row["samples"] = [_plain_sample(sample) for sample in row["samples"]]
    return row


def _checked(row: object) -> Fields:
    """Return a record's fields as a plain row. Raises if it could not be read, or is no output row."""
    if isinstance(row, InvalidRequest):
        raise row
    if not is_output_row(row):
        raise InvalidRequest("it is not an output row, which has an id, and samples or an error")
    return plain_row(row)


def _plain_sample(sample: object) -> Fields:
    fields = _parsed(sample, {**SAMPLE_JSON, "rewards": dict, "scores": dict, "branches": list})
    for name in fields.keys() & {"rewards", "scores"}:
        if named := _parsed(fields.pop(name), {}):
            fields[name] = named
    if "branches" in fields:
        fields["branches"] = [_plain_sample(branch) for branch in fields["branches"]]
    return fields


def _parsed(fields: object, kinds: Mapping[str, type]) -> Fields:
    """Return an object's fields that are not null. Those in `kinds` are checked, and may be JSON text."""
    if not isinstance(fields, dict):
        raise InvalidRequest("samples: expected objects")
    values = {**fields, **{name: json_cell(fields.get(name), name, kind) for name, kind in kinds.items()}}
    return {name: value for name, value in values.items() if value is not None}
