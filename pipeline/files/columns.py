"""What the columns of an input file mean."""

from typing import Any, NamedTuple

from pipeline.protocol.errors import InvalidRequest

PROMPTS = ("prompt", "question", "problem", "messages", "prompt_ids")
READY_MADE = ("completions", "completion_ids", "rewards", "logprobs")
STRUCTURED = {"messages", "prompt_ids", "sampling", *READY_MADE}
KNOWN = {"id", "answer", *PROMPTS, *STRUCTURED}


class Record(NamedTuple):
    """`fields` is an error if the row at `where` cannot be read, and text if the row is only a prompt."""

    where: str
    fields: dict[str, Any] | str | InvalidRequest


def tidy(name: str) -> str:
    return "_".join(name.replace("\ufeff", "").lower().split())
