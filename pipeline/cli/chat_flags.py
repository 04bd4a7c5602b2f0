"""The flags that say how prompts are read, and how chats are rendered."""

from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel

from pipeline.files.chats import ChatFormat
from pipeline.files.columns import json_cell
from pipeline.files.rows import Rows
from pipeline.launch.config import Flag
from pipeline.protocol import limits
from pipeline.protocol.chat import ChatOptions
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.samples import Sampling


class PromptFlags(BaseModel, title="Prompts", use_attribute_docstrings=True):
    """How a command turns a file's rows into prompts."""

    prompt_column: str | None = None
    """The column that holds the prompt."""
    encoding: str | None = None
    """Default: UTF-8, or UTF-16 with a byte-order mark."""
    chat: bool = False
    """Wrap text in the model's chat template."""
    system: str | None = None
    """A system message. Implies --chat."""
    system_column: str | None = None
    """The column that holds the system message. Implies --chat."""
    chat_template: Annotated[Path | None, Flag(metavar="FILE")] = None
    """A Jinja template, in place of the model's."""
    chat_template_kwargs: Annotated[str | None, Flag(metavar="JSON")] = None
    """Variables for the chat template."""

    @cached_property
    def chat_options(self) -> ChatOptions:
        """The template and its variables. They are read once, as the template may be a pipe."""
        return chat_options(self.chat_template, self.chat_template_kwargs)

    def rows(self, file: str, sampling: Sampling) -> Rows:
        """Open a file of prompts."""
        chat = ChatFormat(
            chat=self.chat, system=self.system, system_column=self.system_column, options=self.chat_options
        )
        return Rows(file, sampling, prompt_column=self.prompt_column, chat=chat, encoding=self.encoding)


def chat_options(template: Path | None, variables: str | None) -> ChatOptions:
    """Read the values of `--chat-template` and `--chat-template-kwargs`."""
    return ChatOptions(
        chat_template=_read_template(template) if template else None,
        chat_template_kwargs=json_cell(variables, "--chat-template-kwargs", dict) or None,
    )


def _read_template(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(limits.META_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"--chat-template {path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidRequest(f"--chat-template {path}: it is not UTF-8") from None
    if len(text) > limits.META_BYTES:
        raise InvalidRequest(f"--chat-template {path}: it has more than {limits.META_BYTES:,} characters")
    # A JSON file that holds a template would be rendered too, braces and all.
    if "messages" not in text or path.suffix.lower() == ".json":
        raise InvalidRequest(f"--chat-template {path}: expected a Jinja template that reads `messages`")
    return text
