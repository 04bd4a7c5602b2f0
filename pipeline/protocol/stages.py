"""The stages that a job can visit. A stage is written `kind` or `kind:name`, as in `reference:big`.

Each stage has a queue of its own. How that queue behaves depends only on the stage's kind.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from pipeline.protocol.errors import InvalidRequest

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_:-]{0,63}")


@dataclass(frozen=True)
class StageKind:
    """The properties that all stages of one kind share."""

    paced: bool = False  # jobs for the trainers wait in a backlog until a trainer will use them in time
    saves_progress: bool = False  # a job that moves to another worker resumes where it was
    takes_groups: bool = True  # so a job's `stages` may list it
    calls: str | None = None  # the stage to which its workers send jobs of their own, and which they wait for


# streams/lua/lib.lua has the same table for the scripts. A test holds the two equal.
KINDS = {
    "generate": StageKind(paced=True, saves_progress=True),
    "episode": StageKind(paced=True, saves_progress=True, calls="generate"),
    "reward": StageKind(saves_progress=True),
    "reference": StageKind(),
    "split": StageKind(takes_groups=False),
}

# The unnamed stages that a group can visit.
STAGES = tuple(name for name, kind in KINDS.items() if kind.takes_groups)
# A run's status always shows these, and any other stage while it has jobs or workers.
BASIC_STAGES = ("generate", "reward", "reference")


@dataclass(frozen=True)
class Stage:
    """One stage. `Stage.parse` reads it from text, and `str` gives the text back."""

    kind: str
    name: str | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InvalidRequest(f"stage {str(self)!r}: the kind must be one of {', '.join(STAGES)}")
        if self.name is None:
            return
        if self.kind == "generate":
            raise InvalidRequest(f"stage {str(self)!r}: {self.kind} takes no name, as a run has one policy")
        if not _NAME.fullmatch(self.name):
            raise InvalidRequest(f"stage {str(self)!r}: a name has 1 to 64 letters, digits, '_', ':' or '-'")

    @staticmethod
    @lru_cache(maxsize=256)
    def parse(text: str) -> "Stage":
        """Read `kind` or `kind:name`. Raises `InvalidRequest` for anything else."""
        kind, colon, name = text.partition(":")
        return Stage(kind, name if colon else None)

    def __str__(self) -> str:
        return self.kind if self.name is None else f"{self.kind}:{self.name}"

    @property
    def paced(self) -> bool:
        return KINDS[self.kind].paced

    @property
    def saves_progress(self) -> bool:
        return KINDS[self.kind].saves_progress

    @property
    def calls(self) -> str | None:
        return KINDS[self.kind].calls


def reference_stage(name: str | None) -> str:
    """Return the stage of the reference with this name, or of the unnamed one."""
    return str(Stage("reference", name))


def teacher_names(route: Iterable[str]) -> list[str]:
    """Return the names of the named references in a route."""
    return [stage.name for stage in map(Stage.parse, route) if stage.kind == "reference" and stage.name]


def has_kind(route: Iterable[str], kind: str) -> bool:
    """True if a route has a stage of this kind, with or without a name."""
    return any(Stage.parse(stage).kind == kind for stage in route)


def after_sampling(route: Iterable[str]) -> list[str]:
    """Return the stages of a route that grade or score samples, and generate none."""
    return [stage for stage in route if not Stage.parse(stage).paced]


def is_group_stage(text: str) -> bool:
    """True if `text` names a stage that a group can visit."""
    try:
        return KINDS[Stage.parse(text).kind].takes_groups
    except InvalidRequest:
        return False


def check_group_stage(text: str) -> str:
    """Return `text` if it names a stage that a group can visit. Raises `ValueError`, for pydantic."""
    if not is_group_stage(text):
        raise ValueError(f"expected one of {', '.join(STAGES)}, or a named stage such as reference:big")
    return text
