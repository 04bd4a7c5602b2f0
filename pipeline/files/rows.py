"""Turns an input's records into the arguments of `Pipeline.submit`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import UnionType
from typing import Any, TypeGuard, TypeVar

from pipeline.files.chats import ChatColumns, ChatFormat
from pipeline.files.columns import (
    JSON_COLUMNS,
    KNOWN_COLUMNS,
    PROMPT_COLUMNS,
    ROLLOUT_COLUMNS,
    Fields,
    Record,
    json_cell,
    tidy,
)
from pipeline.files.output_rows import is_output_row, lacks_sampling, meta_of, plain_row
from pipeline.files.source import Source
from pipeline.protocol.chat import CHAT_OPTION_NAMES, is_chat
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Failure
from pipeline.protocol.samples import Sampling

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    """An input row that can be submitted."""

    id: str
    where: str  # such as "line 3"
    job: dict[str, Any]  # the keywords of `Pipeline.submit`


class Rows:
    """The rows of an input: a `Row` for each good one, and a `Failure` for each bad one. No two share an id.

    The input is read once at the start, to count its rows, to collect their ids, and to refuse an input
    that has no usable row. `system_column` is the column that gives system messages, if one does.

    If the input `is_output`, these are its prompts, without its samples. It `lacks_sampling` if some of its
    results do not say how they were drawn.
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
        any_usable = self.is_output
        missing_column = self.system_column
        problem = "it has no rows"
        for record in self.source:
            self.count += 1
            try:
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
                any_usable = any_usable or bool(self._job(fields))
            except InvalidRequest as error:
                if self.count == 1:
                    problem = f"{record.where}: {error}"
        if not any_usable:
            raise InvalidRequest(f"{self.source.name}: {problem}")
        if missing_column:
            raise InvalidRequest(f"{self.source.name}: --system-column: no column is {missing_column!r}")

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
        prompt = self._chats.job(self._pop_prompt(fields), fields)
        sampling = self._pop_sampling(fields)
        rollouts = {name: json_cell(fields.pop(name, None), name, list) for name in ROLLOUT_COLUMNS}
        return {**prompt, "sampling": sampling, **rollouts, "meta": fields}

    def _job_of_output(self, fields: Fields) -> dict[str, Any]:
        """Return the job that draws new samples for an output's row. The command's chat options win."""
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
        overrides = _without_nulls(json_cell(fields.pop("sampling", None), "sampling", dict) or {})
        if not overrides:
            return self._sampling
        return Sampling(**{**dict(self._sampling), **overrides})


def _is_list_of(value: object, kind: type | UnionType) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _without_nulls(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def _pop_id(fields: Fields) -> str | None:
    id = fields.pop("id", None)
    return None if id in (None, "") else str(id)
