"""The base class and the field types of the dialects' JSON requests."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from pipeline.protocol import limits
from pipeline.protocol.errors import InvalidRequest, explain


class JsonRequest(BaseModel):
    """A request's body. It declares the fields that shape the reply, and keeps all others in `parameters`.

    Prompts are declared without validation, because `Pipeline` checks them when it builds the job.
    """

    model_config = ConfigDict(extra="allow")

    @classmethod
    def parse(cls, body: Mapping[str, object]) -> Self:
        """Validate a body. The error names the first bad field."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise InvalidRequest(explain(error)) from None

    @property
    def parameters(self) -> Mapping[str, object]:
        """The undeclared fields: sampling parameters under any server's names, and unknown names."""
        return self.model_extra or {}


def check_count(value: object, maximum: int) -> int | None:
    """Validate a whole number from 0 to `maximum`, or null."""
    if value is None:
        return None
    if not isinstance(value, int) or not 0 <= value <= maximum:
        raise ValueError(f"expected a whole number from 0 to {maximum}")
    return int(value)


def _refuse_streaming(value: object) -> bool:
    if value:
        raise ValueError("not supported on this route; use /v1/completions")
    return False


def _refuse_top_logprobs(value: object) -> None:
    if value:
        raise ValueError("on this route, give the number as logprobs")


Flag = Annotated[bool, BeforeValidator(bool)]  # clients also send null, 0 and 1
NoStreaming = Annotated[bool, BeforeValidator(_refuse_streaming)]
NoTopLogprobs = Annotated[None, BeforeValidator(_refuse_top_logprobs)]
TopLogprobs = Annotated[int | None, BeforeValidator(partial(check_count, maximum=limits.TOP_LOGPROBS))]
