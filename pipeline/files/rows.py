"""From an input's records to the arguments of `Pipeline.submit`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.files.columns import KNOWN, PROMPTS, READY_MADE, STRUCTURED, Record, tidy
from pipeline.files.records import Source
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Chat, Failure, Sampling


@dataclass(frozen=True)
class Row:
    id: str
    where: str
    job: dict[str, Any]


class Rows:
    """Reads its input once at the start, to count the rows and to refuse an input that has no prompts."""

    def __init__(
        self,
        file: str,
        sampling: Sampling,
        prompt_column: str | None,
        chat: bool,
        system: str | None,
        encoding: str | None,
    ) -> None:
        self.source = Source(file, prompt_column, encoding)
        self._sampling, self._chat, self._system = sampling, chat or bool(system), system
        self._prompts = (tidy(prompt_column),) if prompt_column else PROMPTS
        self._given_ids: set[str] = set()
        self.count, usable, problem = 0, False, "it has no rows"
        for record in self.source:
            self.count += 1
            try:
                fields = self._fields(record)
                if (id := _id(fields)) is not None:
                    self._given_ids.add(id)
                usable = usable or bool(self._prompt_name(fields))
            except InvalidRequest as error:
                problem = f"{record.where}: {error}" if self.count == 1 else problem
        if not usable:
            raise InvalidRequest(f"{self.source.name}: {problem}")

    def __iter__(self) -> Iterator[Row | Failure]:
        unused = set(self._given_ids)
        for number, record in enumerate(self.source):
            id, where = str(number), record.where
            id = f"{id} ({where})" if id in self._given_ids else id
            try:
                fields = self._fields(record)
                if (given := _id(fields)) is not None:
                    id = given if given in unused else f"{given} ({where}, row {number})"
                    if id != given:
                        raise InvalidRequest(f"an earlier row has the id {given!r}")
                    unused.remove(given)
                yield Row(id, where, {"id": id, **self._job(fields)})
            except InvalidRequest as error:
                yield Failure(id, error.code, f"{where}: {error}", {})

    def _fields(self, record: Record) -> dict[str, Any]:
        if isinstance(record.fields, InvalidRequest):
            raise record.fields
        if isinstance(record.fields, str):
            return {self._prompts[0]: record.fields}
        fields: dict[str, Any] = {}
        for given, value in record.fields.items():
            name = tidy(given)
            name = name if name in KNOWN or name in self._prompts else given
            if name in fields:
                raise InvalidRequest(f"two columns are named {name!r}")
            fields[name] = value
        return fields

    def _prompt_name(self, fields: dict[str, Any]) -> str:
        present = [name for name in self._prompts if name in fields]
        names = [name for name in present if fields[name] not in (None, "")] or present[:1]
        if len(names) != 1:
            doubt = (
                f"{' or '.join(names)} could be the prompt"
                if names
                else f"no column is {' or '.join(self._prompts)}"
            )
            raise InvalidRequest(f"{doubt}; name one with --prompt-column: {', '.join(list(fields)[:40])}")
        return names[0]

    def _job(self, fields: dict[str, Any]) -> dict[str, Any]:
        name = self._prompt_name(fields)
        prompt = _structured(name, fields.pop(name)) if name in STRUCTURED else fields.pop(name)
        if not isinstance(prompt, str | list) or not prompt:
            raise InvalidRequest(
                "the prompt is empty" if prompt in (None, "", []) else f"{name}: expected text or a list"
            )
        if isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt):
            # Parquet gives each turn the keys of all, and templates ask whether a key is there.
            prompt = [{key: value for key, value in turn.items() if value is not None} for turn in prompt]
        if self._chat and isinstance(prompt[0], str | dict):
            prompt = in_chat(prompt, self._system)
        overrides = _structured("sampling", fields.pop("sampling", None), dict) or {}
        overrides = {key: value for key, value in overrides.items() if value is not None}
        sampling = Sampling(**{**dict(self._sampling), **overrides}) if overrides else self._sampling
        ready_made = {key: _structured(key, fields.pop(key, None)) for key in READY_MADE}
        return {"prompt": prompt, "sampling": sampling, **ready_made, "meta": fields}


def in_chat(prompt: str | Chat, system: str | None) -> Chat:
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    has_own = isinstance(turns[0], dict) and turns[0].get("role") == "system"
    return [{"role": "system", "content": system}, *turns] if system and not has_own else turns


def _id(fields: dict[str, Any]) -> str | None:
    id = fields.pop("id", None)
    return None if id in (None, "") else str(id)


def _structured(name: str, value: Any, kind: type = list) -> Any:
    """In a table, such a cell holds JSON."""
    try:
        value = json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InvalidRequest(f"{name}: expected JSON") from None
    if value is not None and not isinstance(value, kind):
        raise InvalidRequest(f"{name}: expected {'a list' if kind is list else 'an object'}")
    return value
