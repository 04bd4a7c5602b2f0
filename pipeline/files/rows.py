"""From an input file's records to the arguments of `Pipeline.submit`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pipeline.files.records import Record
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.messages import Failure, Sampling

_PROMPTS = ("prompt", "messages", "prompt_ids")
_READY_MADE = ("completions", "completion_ids", "rewards", "logprobs")


@dataclass(frozen=True)
class Row:
    id: str
    where: str
    job: dict[str, Any]


@dataclass(frozen=True)
class Reading:
    """How to understand a record."""

    sampling: Sampling = field(default_factory=Sampling)
    prompt_column: str | None = None
    chat: bool = False
    system: str | None = None

    def rows(self, records: Iterable[Record]) -> Iterator[Row | Failure]:
        seen: set[str] = set()
        for number, (where, fields) in enumerate(records):
            id = str(number)
            try:
                if isinstance(fields, InvalidRequest):
                    raise fields
                id = id if (given := fields.pop("id", None)) is None else str(given)
                if id in seen:
                    id, taken = f"{id} ({where})", id
                    raise InvalidRequest(f"an earlier row has the id {taken!r}")
                seen.add(id)
                yield Row(id, where, {"id": id, **self._job(fields)})
            except InvalidRequest as error:
                yield Failure(id, error.code, f"{where}: {error}", {})

    def _job(self, fields: dict[str, Any]) -> dict[str, Any]:
        names = [
            name for name in ([self.prompt_column] if self.prompt_column else _PROMPTS) if name in fields
        ]
        if len(names) != 1:
            raise InvalidRequest(f"expected one prompt column among {', '.join(fields)}; use --prompt-column")
        prompt, overrides = fields.pop(names[0]), fields.pop("sampling", None) or {}
        if isinstance(prompt, str) and prompt and (self.chat or self.system):
            prompt = [{"role": "user", "content": prompt}]
        is_chat = isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)
        if self.system and is_chat and prompt[0].get("role") != "system":
            prompt = [{"role": "system", "content": self.system}, *prompt]
        if not isinstance(overrides, dict):
            raise InvalidRequest("sampling: expected an object")
        sampling = Sampling(**{**dict(self.sampling), **overrides}) if overrides else self.sampling
        ready_made = {name: fields.pop(name, None) for name in _READY_MADE}
        return {"prompt": prompt, "sampling": sampling, **ready_made, "meta": fields}
