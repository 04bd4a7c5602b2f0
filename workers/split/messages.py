"""The messages between a split client and its workers. The field names are part of the wire format.

`Open` is a job on the queue of a layer range. `StepRequest` and `Answer` travel over channels, which may
lose a message or deliver it twice. An `inbox` field is the name of the sender's channel.
"""

from typing import Annotated

from pydantic import Field

from pipeline.protocol.base import Message
from pipeline.protocol.limits import TOKENS
from pipeline.protocol.samples import Sampling
from workers.engine.sampling import SampledToken
from workers.split.hidden_states import HiddenStates

MAX_STEP_TOKENS = 256  # longer inputs are sent in chunks

HexId = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Position = Annotated[int, Field(ge=0, le=TOKENS)]


class Open(Message):
    """Asks a worker to start a session. The worker holds this job until the session ends."""

    session: HexId
    inbox: HexId
    fingerprint: str  # of the client's model
    dtype: str
    length: Position  # the tokens of KV cache to reserve
    sampling: Sampling
    stream: int = Field(ge=0, lt=2**64)  # the sample's RNG key


class StepRequest(Message):
    """Carries the hidden states of the tokens from `position` on. Without any, it ends the session."""

    session: HexId
    inbox: HexId
    position: Position = 0
    hidden: HiddenStates | None = None
    draw: Position | None = None  # if set, sample the token that has this index in the completion


class Answer(Message):
    """A worker's reply to the step at `position` or, if `inbox` is set, to `Open`."""

    session: HexId
    position: int | None = None
    inbox: HexId | None = None
    hidden: HiddenStates | None = None  # from a worker whose layers end before the head
    pick: SampledToken | None = None  # from the worker with the head, if the step set `draw`
    code: str = ""  # an error's code, if the step failed
    message: str = ""
