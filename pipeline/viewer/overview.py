"""What the page shows of a whole run: its metrics, and what is wrong with it."""

from collections import Counter

from pydantic import BaseModel

from pipeline.protocol.status import RunStatus

_MOSTLY = 0.5
_MAX_NAMED_WORKERS = 3


class Point(BaseModel):
    """The metrics of the groups from position `start` to `end`."""

    start: float
    end: float
    values: dict[str, float]


class Problem(BaseModel):
    """One sentence. `filter` selects the groups that it is about, if there are any."""

    text: str
    filter: dict[str, str | float] | None = None


class DeadLetterRow(BaseModel):
    """A job that kept killing its workers."""

    id: str
    stage: str
    message: str


class Overview(BaseModel):
    """The view of the run. Only a live run has `status` and `dead_letters`."""

    series: dict[str, list[Point]]
    totals: dict[str, float] = {}  # of a whole output
    problems: list[Problem]
    status: RunStatus | None = None
    dead_letters: list[DeadLetterRow] = []


def status_problems(status: RunStatus) -> list[Problem]:
    """Say what holds up a live run, the gravest first."""
    texts = [
        f"The {name} stage has a backlog of {stage.backlog:,} and no worker. Start one with `rollstream up`."
        for name, stage in status.stages.items()
        if stage.backlog and not stage.workers
    ]
    texts += _worker_problems(status)
    if status.dead_letters:
        texts.append(f"Dead letters: {status.dead_letters:,}. `rollstream dead retry` runs them again.")
    return [Problem(text=text) for text in texts]


def _worker_problems(status: RunStatus) -> list[str]:
    """Return `all_problems`. Many sick workers get one sentence for each stage."""
    sick = [one for one in status.workers if one.problem]
    if len(sick) <= _MAX_NAMED_WORKERS:
        return status.all_problems
    texts = list(status.problems)
    for name, stage in status.stages.items():
        if problems := Counter(one.problem for one in sick if one.role == name):
            refusing = sum(one.refusing for one in sick if one.role == name)
            [(commonest, _)] = problems.most_common(1)
            texts.append(
                f"Sick {name} workers: {problems.total()} of {stage.workers}, "
                f"with {refusing} taking no jobs. Most often: {commonest}"
            )
    return texts


def outcome_problems(
    metrics: dict[str, float], *, where: str, filter: dict[str, str | float]
) -> list[Problem]:
    """Say what is wrong with the groups that have these metrics. `where` and `filter` name those groups."""
    checks = [
        ("failed", 0, "of the jobs failed", {"problem": "failed"}),
        ("errors", 0, "of the samples have an error in place of a reward", {"problem": "samples"}),
        ("dropped", _MOSTLY, "of the groups were dropped", {"problem": "dropped"}),
        ("truncated", _MOSTLY, "of the samples were cut off at their token limit", {"finish": "length"}),
    ]
    return [
        Problem(text=f"{where}, {100 * metrics[name]:.3g}% {what}.", filter={**filter, **more})
        for name, threshold, what, more in checks
        if metrics.get(name, 0) > threshold
    ]
