"""Turns an input's records into the arguments of `Pipeline.submit`, as text, ids or chats."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import UnionType
from typing import Any, TypeGuard, TypeVar

from pipeline.inputs.images import IMAGE_COLUMNS, image_sources, pop_images, with_images
from pipeline.inputs.source import Source
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.limits import NESTING
from pipeline.protocol.messages import Failure
from pipeline.protocol.samples import (
    CHAT_OPTION_NAMES,
    DEFAULT_CHAT_OPTIONS,
    Chat,
    ChatOptions,
    Sampling,
    is_chat,
)
from pipeline.rows import (
    JSON_COLUMNS,
    KNOWN_COLUMNS,
    PROMPT_COLUMNS,
    ROLLOUT_COLUMNS,
    ROW_JSON,
    SAMPLING_JSON,
    Fields,
    Record,
    is_output_row,
    job_of,
    json_cell,
    lacks_sampling,
    meta_of,
    override,
    plain_row,
    tidy,
)

_SYSTEM_COLUMNS = ("system", "system_prompt")
_MEDIA_COLUMNS = ("video", "videos", "audio", "audios")
# The usual order of the keys of messages and of tool schemas. Other keys follow these, by name.
_KEY_ORDER = (
    *("role", "content", "id", "type", "function", "name", "items", "enum", "description"),
    *("arguments", "parameters", "properties", "required"),
)
_KEY_RANKS = {key: rank for rank, key in enumerate(_KEY_ORDER)}

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """What a command's flags say about chats. Any of it but `processor_kwargs` implies `chat`."""

    chat: bool = False
    system: str | None = None
    system_column: str | None = None
    options: ChatOptions = DEFAULT_CHAT_OPTIONS

    @property
    def wraps_text(self) -> bool:
        """Whether a prompt that is text becomes a user's message."""
        return bool(self.chat or self.system or self.system_column or _needing_chat(self.options))


class ChatColumns:
    """Reads the columns that shape a row's chat. One that would have no effect fails the row."""

    def __init__(self, format: ChatFormat, *, has_structs: bool) -> None:
        self._format = format
        self._has_structs = has_structs

    def job(self, prompt: str | list[Any], fields: Fields) -> dict[str, Any]:
        """Return a row's prompt and chat options, as keywords of `Pipeline.submit`."""
        filled = _filled(fields)
        for name in _MEDIA_COLUMNS:
            if filled.get(name, "[]") != "[]":
                raise InvalidRequest(
                    f"{name}: not supported; if the model need not see this column, rename it"
                )
        system_columns = self.system_columns(fields)
        if not (self._format.wraps_text if isinstance(prompt, str) else is_chat(prompt)):
            if unused := [*system_columns, *_needing_chat(self._options(filled))]:
                needed = "--chat" if isinstance(prompt, str) else "a chat, not token ids"
                raise InvalidRequest(
                    f"{unused[0]}: it needs {needed}; if the model need not see this column, rename it"
                )
            settings = self._options(filled).over(self._format.options).processor_kwargs
            return {"prompt": prompt, **ChatOptions(processor_kwargs=settings).given()}
        if system_columns and self._format.system and not self._format.system_column:
            raise InvalidRequest(
                f"{system_columns[0]}: --system is given too; name this column with --system-column, "
                "or rename it"
            )
        options = self._options(filled).over(self._format.options).given()
        return {"prompt": self._with_system(prompt, system_columns, filled), **options}

    def system_columns(self, fields: Fields) -> list[str]:
        """Return the columns that hold this row's system message."""
        named = self._format.system_column
        return [name for name in ([tidy(named)] if named else _SYSTEM_COLUMNS) if name in _filled(fields)]

    def as_written(self, cell: Any) -> Any:
        """Return a cell's value, without what a Parquet struct has added to it."""
        return _canonical(cell) if self._has_structs else cell

    def _with_system(self, prompt: str | Chat, columns: list[str], filled: Fields) -> Chat:
        for column in columns:
            system = filled[column]
            if not isinstance(system, str):
                raise InvalidRequest(f"{column}: expected text")
            prompt = in_chat(prompt, system)
            if prompt[0].get("content") != system:
                raise InvalidRequest(f"the chat has a system message, and the column {column!r} has another")
        return in_chat(prompt, self._format.system)

    def _options(self, filled: Fields) -> ChatOptions:
        """Return the options that the row's own columns give."""
        cells = {
            name: json_cell(self.as_written(filled.get(name)), name, kind) for name, kind in ROW_JSON.items()
        }
        continues = str(filled.get("continue_final_message", False)).strip().lower()
        if continues not in ("true", "false", "1", "0"):
            raise InvalidRequest("continue_final_message: expected true or false")
        return ChatOptions(**cells, continue_final_message=continues in ("true", "1"))


def _needing_chat(options: ChatOptions) -> list[str]:
    """Return the names of the options that are set, and that mean nothing for a text or for token ids."""
    return [name for name in options.given() if name != "processor_kwargs"]


def in_chat(prompt: str | Chat, system: str | None) -> Chat:
    """Return a prompt as chat messages. `system` goes first, unless the chat has its own system message."""
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    has_system = isinstance(turns[0], dict) and turns[0].get("role") == "system"
    if system and not has_system:
        return [{"role": "system", "content": system}, *turns]
    return turns


def _filled(fields: Fields) -> Fields:
    return {tidy(name): value for name, value in fields.items() if value not in (None, "", [])}


def _canonical(value: Any, depth: int = 0) -> Any:
    """Return a value in the one form that it has both before and after it is stored in a Parquet struct.

    A struct gives each object the keys of all rows, in one order and with null for those that it lacks. It
    also makes floats of integers that share a field with one. A template would print all of that.
    """
    if depth > NESTING:  # the job will be refused
        return value
    if isinstance(value, list):
        return [_canonical(item, depth + 1) for item in value]
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: (_KEY_RANKS.get(key, len(_KEY_RANKS)), key))
        return {key: _canonical(value[key], depth + 1) for key in keys if value[key] is not None}
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return value


@dataclass(frozen=True)
class Row:
    """An input row that can be submitted."""

    id: str
    where: str  # such as "line 3"
    job: dict[str, Any]  # the keywords of `Pipeline.submit`

    @cached_property
    def image_bytes(self) -> int:
        """About how much memory its images take once they are read."""
        with suppress(OSError):  # the row will fail
            sources = image_sources(self.job)
            return sum(one.stat().st_size if isinstance(one, Path) else len(one) for one in sources)
        return 0


class Rows:
    """The rows of an input: a `Row` for each good one, and a `Failure` for each bad one. No two share an id.

    The input is read once at the start, to count its rows, to collect their ids, and to refuse an input
    that has no usable row. `system_column` is the column that gives system messages, if one does.

    If the input `is_output`, these are its prompts, without its samples. It `lacks_sampling` if some of its
    results do not say how they were sampled.
    """

    def __init__(
        self,
        file: str,
        sampling: Sampling,
        prompt_column: str | None,
        chat: ChatFormat,
        encoding: str | None,
    ) -> None:
        self.source = Source(file, prompt_column, encoding)
        self.count = 0
        self._sampling = sampling
        self._chats = ChatColumns(chat, has_structs=self.source.has_structs)
        self.system_column = chat.system_column
        self._prompt_columns = (tidy(prompt_column),) if prompt_column else PROMPT_COLUMNS
        self._chat_options = chat.options
        self._given_ids: set[str] = set()
        objects = (record.fields for record in self.source if isinstance(record.fields, dict))
        self.is_output = is_output_row(next(objects, None))
        self.lacks_sampling = False
        if self.is_output and not {"prompt", "prompt_ids"} & {*self._prompt_columns}:
            raise InvalidRequest(
                f"{self.source.name} is an output, which names its prompts; omit --prompt-column"
            )
        self._scan()

    def __iter__(self) -> Iterator[Row | Failure]:
        job = self._job_of_output if self.is_output else self._job
        return self.parsed(lambda id, where, fields: Row(id, where, {"id": id, **job(fields)}))

    def parsed(self, parse: Callable[[str, str, Fields], T]) -> Iterator[T | Failure]:
        """Yield what `parse` makes of each row's id, place and other fields, or a `Failure` if it is bad."""
        unused_ids = set(self._given_ids)
        for number, record in enumerate(self.source):
            where = record.where
            id = str(number)
            if id in self._given_ids:  # another row has this number as its own id
                id = f"{id} ({where})"
            try:
                fields = self._fields(record)
                given_id = _pop_id(fields)
                if given_id in unused_ids:
                    id = given_id
                    unused_ids.remove(id)
                elif given_id is not None:
                    id = f"{given_id} ({where}, row {number})"
                    raise InvalidRequest(f"an earlier row has the id {given_id!r}")
                yield parse(id, where, fields)
            except InvalidRequest as error:
                yield Failure(id, error.code, f"{where}: {error}", {})

    def _scan(self) -> None:
        """Count the rows and collect their ids. If none is usable, raise the first row's error."""
        if not self.is_output:
            self._require_usable_row()
        missing_column = self.system_column
        for record in self.source.skim(without=IMAGE_COLUMNS):
            self.count += 1
            with suppress(InvalidRequest):
                fields = self._fields(record)
                if (id := _pop_id(fields)) is not None:
                    self._given_ids.add(id)
                if self.is_output:
                    self.lacks_sampling |= lacks_sampling(fields)
                    fields = meta_of(fields)
                if missing_column and tidy(missing_column) in map(tidy, fields):
                    missing_column = None
                self.system_column = self.system_column or next(
                    iter(self._chats.system_columns(fields)), None
                )
        if missing_column:
            raise InvalidRequest(f"{self.source.name}: --system-column: no column is {missing_column!r}")

    def _require_usable_row(self) -> None:
        problem = None
        for record in self.source:
            try:
                fields = self._fields(record)
                _pop_id(fields)
                self._job(fields)
                return
            except InvalidRequest as error:
                problem = problem or f"{record.where}: {error}"
        raise InvalidRequest(f"{self.source.name}: {problem or 'it has no rows'}")

    def _fields(self, record: Record) -> Fields:
        """Return a record's values, with the names of known columns normalized."""
        if isinstance(record.fields, InvalidRequest):
            raise record.fields
        if isinstance(record.fields, str):
            return {self._prompt_columns[0]: record.fields}
        if self.is_output:
            return plain_row(record.fields)
        fields: Fields = {}
        for given_name, value in record.fields.items():
            name = tidy(given_name)
            if name not in KNOWN_COLUMNS and name not in self._prompt_columns:
                name = given_name
            if name in fields:
                raise InvalidRequest(f"two columns are named {name!r}")
            fields[name] = value
        return fields

    def _find_prompt_column(self, fields: Fields) -> str:
        """Return the one prompt column that is filled, or the first if all are empty.

        A copy of it does not count, nor does the bare question beside a chat, as in verl's files.
        """
        present = [name for name in self._prompt_columns if name in fields]
        candidates = [name for name in present if fields[name] not in (None, "")] or present[:1]
        if "prompt" in candidates and is_chat(fields["prompt"]):
            candidates = [name for name in candidates if name not in ("question", "problem")]
        if candidates and all(fields[name] == fields[candidates[0]] for name in candidates):
            return candidates[0]
        if candidates:
            problem = f"{' or '.join(candidates)} could be the prompt"
        else:
            problem = f"no column is {' or '.join(self._prompt_columns)}"
        raise InvalidRequest(f"{problem}; name one with --prompt-column: {', '.join(list(fields)[:40])}")

    def _job(self, fields: Fields) -> dict[str, Any]:
        """Take the known columns out of `fields`. What remains becomes the job's `meta`."""
        given = self._pop_prompt(fields)
        images = pop_images(fields, self.source.folder)
        prompt = with_images(self._chats.job(given, fields), images, self.source.folder)
        sampling = self._pop_sampling(fields)
        rollouts = {name: json_cell(fields.pop(name, None), name, list) for name in ROLLOUT_COLUMNS}
        return {**prompt, "sampling": sampling, **rollouts, "meta": fields}

    def _job_of_output(self, fields: Fields) -> dict[str, Any]:
        """Return the job that makes new samples for an output's row. The command's chat options win."""
        prompt = next((fields[name] for name in self._prompt_columns if fields.get(name)), None)
        if not isinstance(prompt, str | list):
            raise InvalidRequest("the output's row has no prompt")
        meta = meta_of(fields)
        is_token_ids = isinstance(prompt, list) and not is_chat(prompt)  # they hold what `meta` gave a chat
        job = self._chats.job(prompt, {} if is_token_ids else meta)
        if is_chat(job["prompt"]):
            job.update({name: fields[name] for name in CHAT_OPTION_NAMES if name in fields})
            if template := self._chat_options.chat_template:
                job["chat_template"] = template
            if variables := self._chat_options.chat_template_kwargs:
                job["chat_template_kwargs"] = {**job["chat_template_kwargs"], **variables}
        if "processor_kwargs" in fields or self._chat_options.processor_kwargs:
            own = fields.get("processor_kwargs", {})
            job["processor_kwargs"] = own | (self._chat_options.processor_kwargs or {})
        if (old := job_of({**fields, "id": "0"})) and (hashes := old.given_image_hashes):
            files = self.source.images.read(hashes)
            job["images"] = [files[hash] for hash in hashes]
        return {**job, "sampling": self._sampling, "meta": meta}

    def _pop_prompt(self, fields: Fields) -> str | list[Any]:
        name = self._find_prompt_column(fields)
        cell = self._chats.as_written(fields.pop(name))
        prompt = json_cell(cell, name, list) if name in JSON_COLUMNS else cell
        if prompt in (None, "", []):
            raise InvalidRequest("the prompt is empty")
        if isinstance(prompt, str) or _is_list_of(prompt, dict) or _is_list_of(prompt, int | float):
            return prompt
        raise InvalidRequest(f"{name}: expected text, a list of messages or a list of token ids")

    def _pop_sampling(self, fields: Fields) -> Sampling:
        cell = fields.pop("sampling", None)
        overrides = _without_nulls(json_cell(cell, "sampling", dict) or {})
        if self.source.has_structs and isinstance(cell, dict):
            if isinstance(cell.get("json_schema"), dict):
                raise InvalidRequest(
                    "json_schema: store it as JSON text, since a struct mixes the keys of all rows' schemas"
                )
            if isinstance(bias := cell.get("logit_bias"), dict):
                overrides["logit_bias"] = _without_nulls(bias)
        for name in overrides.keys() & SAMPLING_JSON:
            overrides[name] = json_cell(overrides[name], name, dict)
        return override(self._sampling, overrides) if overrides else self._sampling


def _is_list_of(value: object, kind: type | UnionType) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _without_nulls(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def _pop_id(fields: Fields) -> str | None:
    id = fields.pop("id", None)
    return None if id in (None, "") else str(id)
