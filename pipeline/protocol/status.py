"""What workers and trainers report to a run, and the run status that `rollstream status` shows."""

from typing import Literal, Self

from pydantic import BaseModel

RELEASE = 3  # counts the releases; the workers of a run are all of one
FAILING_FROM = 3  # failures in a row, from which a stage counts as failing every job

# The kinds of problem, the gravest first. They are labels in `/metrics`, so their names stay.
ProblemKind = Literal[
    "redis_unreachable",
    "redis_full",
    "no_worker",
    "jobs_failing",
    "trainer_gone",
    "trainer_stalled",
    "publisher_gone",
    "producer_gone",
    "weight_store",
    "weights_unavailable",
    "service_away",
    "stalled",
    "redis_lost_data",
    "redis_interrupted",
    "worker_silent",
    "worker_sick",
    "worker_slow",
    "dead_letters",
]


class Problem(BaseModel):
    """One thing that is wrong with a run."""

    kind: ProblemKind
    text: str  # plain sentences; if there is a command, the last one says what that does
    command: str | None = None  # a line for a shell
    stage: str | None = None

    def __str__(self) -> str:
        return f"{self.text} `{self.command}`" if self.command else self.text


class ConsumerInfo(BaseModel):
    """What a consumer of a stream reports with each heartbeat.

    Only the fields that were set are stored. Unknown ones, as from a later release, are ignored.
    """

    lease: float = 0.0  # seconds
    outage_seconds: float | None = None  # since Redis last failed to answer it

    def __or__(self, other: Self) -> Self:
        """Return a copy with the fields that `other` sets, as `|` does for dicts."""
        return self.model_copy(update={name: getattr(other, name) for name in other.model_fields_set})


class TrainerInfo(ConsumerInfo):
    """What a consumer of results reports."""

    staleness: int | None = None  # of its latest batch, in versions
    age_seconds: float = 0.0
    waiting_seconds: float = 0.0  # for its next batch; 0 unless it waits now
    busy_seconds: float = 0.0  # since it last waited; 0 if it waits now
    longest_step_seconds: float = 0.0  # between two waits, with any evaluation or checkpoint
    wait_share: float | None = None  # of its recent time; None before its first batch


class WorkerInfo(ConsumerInfo):
    """What a worker reports. Its engine, its role and the worker loop each set their own fields."""

    # The process
    release: int | None = None
    host: str | None = None
    pid: int | None = None

    # What it serves
    flags: list[str] = []  # of `rollstream worker`: those that another worker of its stage needs
    engine: str | None = None
    model: str | None = None
    fingerprint: str | None = None  # of the model's weights as it loaded them
    tokenizer: str | None = None  # the fingerprint of the vocabulary
    chat_template: str | None = None  # a hash of it, of the special tokens and of the processor's settings
    response_template: str | None = None  # a hash of its fields
    stop_tokens: str | None = None
    device: str | None = None
    dtype: str | None = None
    backend: str | None = None  # the code that runs the model
    slow_path: str | None = None  # why a faster backend is not in use
    context: int | None = None  # the model's maximum length, in tokens
    reward: str | None = None
    reward_digest: str | None = None  # of the rewards' code and weights
    agent_digest: str | None = None  # of the agent's code and its limit on turns

    # Split decode
    layers: tuple[int, int] | None = None  # the first layer, and the one after the last
    hidden_dtype: str | None = None
    inbox: str | None = None  # the channel on which it receives steps

    # Health
    starting: bool = False  # its engine is not up yet
    refusing: bool = False  # it is alive, but takes no jobs
    problem: str | None = None
    problem_kind: ProblemKind | Literal["waiting"] | None = None  # `waiting` is normal; None means sick

    # Whether its work moves
    still_seconds: float = 0.0  # since it last gave a token, saved progress, ended a job or ceased to be idle
    idle: bool = False  # it held no job at this heartbeat, so that time says nothing of one that it holds now
    longest_pause_seconds: float = 0.0  # the longest such time so far, while it held jobs
    allowed_pause_seconds: float = 0.0  # by its own timeouts
    job_seconds: float = 0.0  # the mean of its last jobs, or the time of one that has run for longer
    succeeded_seconds: float | None = None  # since it last completed a job
    failed_seconds: list[float] = []  # since each of its last few failures
    last_error: str = ""

    # Policy versions
    version: int | None = None
    reading: int | None = None  # the full version behind the one that it is fetching
    refused: int | None = None  # the version that it could not load
    swap_seconds: float | None = None  # how long the last weight update paused decoding

    # Load
    tokens: int = 0
    tokens_per_second: float = 0.0
    jobs_per_second: float = 0.0
    cache: float | None = None  # the share of the KV cache in use
    cache_tokens: int | None = None  # the size of the KV cache
    preemptions: int | None = None  # how often a sample lost its KV cache for lack of room, not to an update
    drafted_tokens: int | None = None  # the draft tokens that had a row in a step
    accepted_tokens: int | None = None  # those of them that were right
    encoding: bool = False  # its engine is busy with an image, and gives no tokens meanwhile
    reward_errors: int | None = None

    @property
    def draft_acceptance(self) -> float | None:
        """The share of its draft tokens that were accepted, or None if it has verified none."""
        return (self.accepted_tokens or 0) / self.drafted_tokens if self.drafted_tokens else None

    def cannot_serve(self, version: int) -> bool:
        """True if it has refused this policy version, or lacks it and takes no jobs."""
        return self.refused == version or (self.refusing and (self.version or 0) < version)


class PublisherInfo(BaseModel):
    """What a publisher of weights reports."""

    failed: int | None = None  # the version that it gave up on, until its trainer has had the error from it
    problem: str | None = None


class WorkerStatus(WorkerInfo):
    """A worker: its own report, and what Redis knows of it."""

    name: str
    role: str  # its stage
    jobs: int  # held now
    heard_seconds: float = 0.0  # since its last heartbeat

    @property
    def reported_tokens_per_second(self) -> float | None:
        """The worker's rate, or None if it has reported none."""
        return self.tokens_per_second if "tokens_per_second" in self.model_fields_set else None


class StageStatus(BaseModel):
    """The queue of one stage."""

    workers: int
    backlog: int
    running: int
    oldest_seconds: float
    jobs_per_second: float
    finished: int
    failed: int
    still_seconds: float = 0.0  # for which it has had jobs to do, and has given no token and ended no job


class ResultsStatus(BaseModel):
    """The stream that trainers consume."""

    waiting: int
    uncommitted: int
    consumers: int
    staleness: int | None
    wait_share: float | None = None  # of the trainers' recent time, spent waiting for a batch


class RunStatus(BaseModel):
    """A whole run. `rollstream status --json` prints the fields that are set."""

    run: str
    version: int
    stages: dict[str, StageStatus]
    bottleneck: str | None  # where the time goes: a stage, or `trainer`
    workers: list[WorkerStatus]  # the live ones
    silent_workers: list[WorkerStatus] = []  # those whose lease ran out lately, with their last reports
    results: ResultsStatus
    dead_letters: int
    counts: dict[str, int]
    time: float = 0.0  # on Redis's clock, in seconds since 1970
    summary: str = ""  # what the run is doing, whether or not that is a problem
    diagnosis: list[Problem] = []  # the gravest first
    problems: list[str] = []  # the same, as text
