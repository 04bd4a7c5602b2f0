"""`WorkerConfig`: every option of a worker, declared once, and the values of `--reward` and `--teacher`.

The commands build their flags from these declarations, the supervisor turns a config back into a worker's
command line, and the worker builds its role from it.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.stages import Stage, reference_stage

_NAMED = re.compile(r"(\w[\w.-]*)=(.*)", re.DOTALL)
_MODEL = "model:"

_DEFAULT_NAME = "teacher"

RoleName = Literal["generate", "episode", "reference", "reward", "split"]
EngineName = Literal["native", "transformers", "vllm", "sglang", "stub"]

LOCAL_ENGINES: tuple[EngineName, ...] = ("native", "transformers")  # they run a model in the worker
REMOTE_ENGINES: tuple[EngineName, ...] = ("vllm", "sglang")
_REAL_ENGINES = (*LOCAL_ENGINES, *REMOTE_ENGINES)
MODEL_ROLES: tuple[RoleName, ...] = ("generate", "reference", "split")
REWARD_MODEL_OPTIONS = ("device", "dtype", "step_tokens", "memory_share", "threads", "stall_timeout")
_SHARED_OPTIONS = (
    *("model", "engine", "dtype", "tp", "deterministic", "response_template"),
    *("agent", "max_turns", "episode_timeout", "reward", "reward_timeout"),
)


@dataclass(frozen=True)
class RewardSpec:
    """One reward of a run."""

    name: str
    source: str  # a built-in's name, `module:function`, `file.py:function` or `model:PATH`
    weight: float
    is_bare: bool  # it was written without a name and without a weight

    @property
    def model(self) -> str | None:
        """The PATH of `model:PATH`, or None for a function."""
        return _model_path(self.source)

    def __str__(self) -> str:
        return self.source if self.is_bare else f"{self.name}={self.source}@{self.weight}"


def parse_rewards(texts: str | Sequence[str]) -> list[RewardSpec]:
    """Parse the value of one `--reward` or of several. Their names must differ."""
    specs = [_parse(text) for text in ([texts] if isinstance(texts, str) else texts)]
    names = [spec.name for spec in specs]
    for name in names:
        if names.count(name) > 1:
            raise InvalidRequest(f"two rewards are named {name!r}; name each, as in --reward NAME=SOURCE")
    return specs


def reward_identity(texts: str | Sequence[str] | None) -> str | None:
    """Return a text that is equal for the same rewards in any order. One bare reward is its own text."""
    return " + ".join(sorted(map(str, parse_rewards(texts)))) if texts else None


def _parse(text: str) -> RewardSpec:
    name, rest = _split_name(text)
    source, weight = _split_weight(rest)
    if not source or source == _MODEL:
        raise InvalidRequest(f"reward {text!r}: write [NAME=]SOURCE[@WEIGHT]")
    return RewardSpec(
        name=name or _default_name(source), source=source, weight=weight, is_bare=source == text
    )


def _split_name(text: str) -> tuple[str | None, str]:
    named = _NAMED.fullmatch(text)
    if not named or Path(text.rpartition(":")[0]).is_file():
        return None, text
    return named[1], named[2]


def _split_weight(text: str) -> tuple[str, float]:
    source, at, tail = text.rpartition("@")
    model = _model_path(text)
    if not at or ":" in tail or "/" in tail or (model and Path(model).exists()):
        return text, 1.0
    try:
        weight = float(tail)
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise InvalidRequest(f"reward {text!r}: the weight after @ must be a number, such as 0.5")
    return source, weight


def _model_path(source: str) -> str | None:
    if not source.startswith(_MODEL):
        return None
    path = source.removeprefix(_MODEL)
    is_function = path.isidentifier() and Path("model.py").is_file() and not Path(path).is_dir()
    return None if is_function else path


def _default_name(source: str) -> str:
    if model := _model_path(source):
        return Path(model).name or "model"
    return source.rpartition(":")[2].replace("-", "_")


def parse_teachers(specs: Iterable[str] | None) -> dict[str, str]:
    """Turn `[NAME=]MODEL` values into each teacher's model by its name."""
    teachers: dict[str, str] = {}
    for spec in specs or ():
        name, equals, model = spec.partition("=")
        if not equals or "/" in name:  # a path such as runs/lr=1e-5
            name, model = _DEFAULT_NAME, spec
        if not name or not model:
            raise InvalidRequest(f"--teacher {spec!r}: write MODEL or NAME=MODEL")
        reference_stage(name)  # refuses a bad name
        if name in teachers:
            raise InvalidRequest(f"two teachers are named {name!r}; give each its own --teacher NAME=MODEL")
        teachers[name] = model
    return teachers


@dataclass(frozen=True)
class Flag:
    """Says more about the flag of a pydantic field. Its name, type, default and help are the field's."""

    group: str | None = None  # its heading in `--help`; by default the model's title
    _: KW_ONLY
    min: float | None = None
    max: float | None = None
    metavar: str | None = None
    negatable: bool = False  # a switch that also has the form `--no-NAME`
    lines: bool = False  # its variable has one value a line, since values may have spaces


@dataclass(frozen=True, kw_only=True)
class Option(Flag):
    """The flag of a field of `WorkerConfig`, and the workers that use it."""

    roles: Collection[RoleName] = get_args(RoleName)
    engines: Collection[EngineName] = get_args(EngineName)
    secret: bool = False  # it reaches a child by environment, since anyone can read a command line
    negatable: bool = True  # so that a command can override the environment that its workers inherit


_model = partial(Option, "Model", roles=MODEL_ROLES)
_capacity = partial(Option, "KV cache and batching", roles=MODEL_ROLES)
_server = partial(Option, "vLLM and SGLang", roles=["generate", "reference"], engines=REMOTE_ENGINES)
_episode = partial(Option, "Episodes", roles=["episode"])
_reward = partial(Option, "Reward", roles=["reward"])
_timeout = partial(Option, "Timeouts")


def _listed(values: object) -> list[str] | None:
    """Let a repeatable option be given as one text. A blank text is no value."""
    texts = [values] if isinstance(values, str) else values or []
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise ValueError("expected a text, or a list of texts")
    return [text.strip() for text in texts if text.strip()] or None


class WorkerConfig(BaseModel):
    """One worker's role and options.

    Only the options that were set are passed to a child. It takes the others from the environment, or else
    from the defaults here.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    role: RoleName = "generate"

    model: Annotated[str | None, Option("Model")] = None
    """A model's name on the hub, or a folder."""
    name: Annotated[str | None, _model(roles=["reference", "reward", "episode"])] = None
    """Serve the stage ROLE:NAME, as a teacher or for one task."""
    engine: Annotated[EngineName, _model()] = "native"
    """What runs the model. The stub needs none, and is for tests."""
    layers: Annotated[str | None, _model(roles=["split"], metavar="A:B")] = None
    """A split worker's layers."""
    device: Annotated[str | None, _model()] = None
    """The device: cpu, cuda:1, or cuda:0,cuda:1 to spread one model."""
    dtype: Annotated[str | None, _model()] = None
    """The model's dtype. Default: float32 on a CPU; bfloat16 on CUDA, or float16 if the card lacks that."""
    response_template: Annotated[str | None, _model(roles=["generate", "episode"], metavar="FILE")] = None
    """A JSON file that says how replies mark reasoning and tool calls. Default: the model's."""
    # Passed on with any engine, so that one that cannot keep the promise refuses it.
    deterministic: Annotated[bool, _model()] = False
    """Give a logprob the same bits in any batch, or refuse the model. Slower on a GPU."""
    threads: Annotated[int | None, _model(engines=LOCAL_ENGINES, min=1)] = None
    """CPU threads. Default: all cores, shared by a command's workers."""

    memory_share: Annotated[float | None, _capacity(engines=_REAL_ENGINES, min=0.01, max=1)] = None
    """The share of a GPU's total memory for weights, activations and cache. Default: planned."""
    cache_gib: Annotated[float | None, _capacity(engines=["native"], min=0)] = None
    """The KV cache's size on each device."""
    cache_share: Annotated[float | None, _capacity(engines=["native"], min=0, max=1)] = None
    """The cache's share of the spare memory. Default: 1, shared by a command's workers on a CPU."""
    max_sequences: Annotated[int | None, _capacity(min=1)] = None
    """The most samples at once."""
    step_tokens: Annotated[
        int | None, _capacity(roles=["generate", "reference"], engines=LOCAL_ENGINES, min=1)
    ] = None
    """The most tokens in one step."""
    keep_kv: Annotated[bool, _capacity(roles=["generate"], engines=["native"])] = False
    """On new weights, running samples keep their old keys and values, and are marked kept_kv."""
    drafts: Annotated[bool, _capacity(roles=["generate"], engines=["native"])] = True
    """Verify guessed tokens in the rows that a step has to spare, or else decode one token a step."""
    step_seconds: Annotated[float, _capacity(engines=["stub"], min=0)] = 0.0
    """The stub engine's time for a step."""

    # Passed on with any engine, so that a worker with the wrong one says which it needs.
    engine_url: Annotated[str | None, _server(engines=get_args(EngineName), secret=True)] = None
    """Attach to this server, and launch none."""
    tp: Annotated[int | None, _server(min=1, metavar="N")] = None
    """Tensor parallelism: the GPUs of each server. Default: those of --device, or one."""
    engine_model: Annotated[str | None, _server()] = None
    """The attached server's name for --model."""
    engine_key: Annotated[str | None, _server(secret=True)] = None
    """The attached server's API key."""
    engine_python: Annotated[str | None, _server()] = None
    """Launch the server with this Python."""
    engine_args: Annotated[str, _server()] = ""
    """More flags for the server, as one string."""
    engine_timeout: Annotated[float, _server(min=0)] = 900
    """Seconds that the server has to start."""
    engine_weights: Annotated[str | None, _server()] = None
    """A folder for weight updates, which the server can read too."""

    agent: Annotated[str | None, _episode(metavar="NAME")] = None
    """The agent: file.py:function, or an environment class."""
    max_episodes: Annotated[int, _episode(min=1)] = 256
    """Episodes at once, each in a process."""
    max_turns: Annotated[int, _episode(min=1)] = 100
    """The most model calls in an episode."""
    episode_timeout: Annotated[float, _episode(min=0.01)] = 3600
    """Seconds for an agent, less its waits for the model."""
    replay: Annotated[bool, _episode()] = True
    """Give a restarted agent its recorded replies, or else begin anew."""
    episode_host: Annotated[str, _episode(metavar="HOST")] = "127.0.0.1"
    """This machine's address at which agents call the model."""

    reward: Annotated[list[str] | None, BeforeValidator(_listed), _reward(metavar="SOURCE", lines=True)] = (
        None
    )
    """exact_match, last_number, math_verify, run_tests, model:PATH or file.py:function, as in
    format=my.py:tidy@0.2 with a name and a weight. Repeatable."""
    reward_timeout: Annotated[float, _reward(min=0.01)] = 30
    """Seconds for one call of the reward."""
    reward_processes: Annotated[int | None, _reward(min=1)] = None
    """Processes for each reward function."""
    reward_concurrency: Annotated[int | None, _reward(min=1)] = None
    """Groups graded at once. Default: 512 with an async reward."""

    history_mib: Annotated[float, Option("History", min=0)] = 64
    """Redis's memory for the rollouts that `view` shows. 0 keeps none."""

    lease: Annotated[float | None, _timeout(min=0.2)] = None
    """Seconds until a dead worker's jobs move: 30, or 5 for split."""
    grace: Annotated[float, _timeout(min=0)] = 20
    """Seconds to finish jobs after SIGTERM."""
    outage_timeout: Annotated[float, _timeout(roles=["reward", "episode"], min=0)] = 600
    """Seconds that a job waits for a service."""
    session_timeout: Annotated[float, _timeout(roles=["split"], min=0.1)] = 300
    """Seconds until an idle session ends."""
    stall_timeout: Annotated[float, _timeout(roles=MODEL_ROLES, engines=_REAL_ENGINES, min=0.2)] = 300
    """Seconds until a step counts as hung."""

    @property
    def stage(self) -> str:
        """The stage that this worker serves, such as `generate` or `reference:big`."""
        return str(Stage(self.role, self.name))

    @property
    def has_reward_model(self) -> bool:
        """Whether this is a reward worker that loads a classifier."""
        return self.role == "reward" and any(spec.model for spec in parse_rewards(self.reward or []))

    def uses(self, name: str) -> bool:
        """Whether the option `name` applies to this worker's role and engine."""
        if name in REWARD_MODEL_OPTIONS and self.has_reward_model:
            return True
        option = OPTIONS[name]
        return self.role in option.roles and self.engine in option.engines

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these fields set."""
        return self.model_validate({**self.model_dump(exclude_unset=True), **changes})

    def for_role(self, role: RoleName, **changes: Any) -> Self:
        """Return a copy for `role` with `changes`, less the options that such a worker does not use."""
        config = self.replace(role=role, **changes)
        used = {name: value for name, value in config._given().items() if config.uses(name)}
        return type(self)(role=role, **used)

    def arguments(self) -> list[str]:
        """Return the arguments of `rollstream worker` for this config. Secrets are left to `environment`."""
        public = {name: value for name, value in self._given().items() if not OPTIONS[name].secret}
        return [self.role, *(flag for name, value in public.items() for flag in _flags(name, value))]

    def shared_arguments(self) -> list[str]:
        """Return the flags that say what this worker serves, which one on another host needs too."""
        given = self._given()
        return [flag for name in _SHARED_OPTIONS if name in given for flag in _flags(name, given[name])]

    def environment(self) -> dict[str, str]:
        """Return the variables that carry this config's secrets to a worker."""
        return {variable_name(name): value for name, value in self._given().items() if OPTIONS[name].secret}

    def _given(self) -> dict[str, Any]:
        return self.model_dump(exclude={"role"}, exclude_unset=True, exclude_none=True)


OPTIONS: dict[str, Option] = {
    name: option
    for name, field in WorkerConfig.model_fields.items()
    for option in field.metadata
    if isinstance(option, Option)
}


def flag_name(option: str) -> str:
    """Return an option's flag: `cache_gib` is `--cache-gib`, and `n` is `-n`."""
    return ("-" if len(option) == 1 else "--") + option.replace("_", "-")


def _flags(option: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [flag_name(option if value else f"no_{option}")]
    return [f"{flag_name(option)}={item}" for item in (value if isinstance(value, list) else [value])]


def variable_name(option: str) -> str:
    """Return an option's environment variable: `cache_gib` and `--cache-gib` are `ROLLSTREAM_CACHE_GIB`."""
    return "ROLLSTREAM_" + option.lstrip("-").upper().replace("-", "_")
