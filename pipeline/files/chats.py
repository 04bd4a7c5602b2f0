"""Turns a row's prompt and columns into a chat and its options, or says why they cannot be used."""

from dataclasses import dataclass
from typing import Any

from pipeline.files.columns import Fields, json_cell, tidy
from pipeline.protocol.chat import DEFAULT_CHAT_OPTIONS, ChatOptions, is_chat
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.limits import NESTING
from pipeline.protocol.samples import Chat

_SYSTEM_COLUMNS = ("system", "system_prompt")
_MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
# The usual order of the keys of messages and of tool schemas. Other keys follow these, by name.
_KEY_ORDER = (
    *("role", "content", "id", "type", "function", "name", "items", "enum", "description"),
    *("arguments", "parameters", "properties", "required"),
)
_KEY_RANKS = {key: rank for rank, key in enumerate(_KEY_ORDER)}


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """What a command's flags say about chats. Setting any other field implies `chat`."""

    chat: bool = False
    system: str | None = None
    system_column: str | None = None
    options: ChatOptions = DEFAULT_CHAT_OPTIONS

    @property
    def wraps_text(self) -> bool:
        """Whether a prompt that is text becomes a user's message."""
        return bool(self.chat or self.system or self.system_column) or self.options != DEFAULT_CHAT_OPTIONS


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
                    f"{name}: only text is supported; if the model need not see this column, rename it"
                )
        system_columns = self.system_columns(fields)
        if not (self._format.wraps_text if isinstance(prompt, str) else is_chat(prompt)):
            if unused := [*system_columns, *self._options(filled).given()]:
                needed = "--chat" if isinstance(prompt, str) else "a chat, not token ids"
                raise InvalidRequest(
                    f"{unused[0]}: it needs {needed}; if the model need not see this column, rename it"
                )
            return {"prompt": prompt}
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
        variables = json_cell(
            self.as_written(filled.get("chat_template_kwargs")), "chat_template_kwargs", dict
        )
        continues = str(filled.get("continue_final_message", False)).strip().lower()
        if continues not in ("true", "false", "1", "0"):
            raise InvalidRequest("continue_final_message: expected true or false")
        return ChatOptions(
            tools=json_cell(self.as_written(filled.get("tools")), "tools", list),
            chat_template_kwargs=variables,
            continue_final_message=continues in ("true", "1"),
        )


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
