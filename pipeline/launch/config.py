"""`WorkerConfig`: every option of a worker, declared once.

The commands build their flags from these declarations, the supervisor turns a config back into a worker's
command line, and the worker builds its role from it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict

from pipeline.launch.reward_specs import parse_rewards
from pipeline.protocol import limits
from pipeline.protocol.stages import Stage

RoleName = Literal["generate", "episode", "reference", "reward", "split"]
EngineName = Literal["native", "transformers", "vllm", "sglang", "stub"]

LOCAL_ENGINES: tuple[EngineName, ...] = ("native", "transformers")  # they run a model in the worker
REMOTE_ENGINES: tuple[EngineName, ...] = ("vllm", "sglang")
MODEL_ROLES: tuple[RoleName, ...] = ("generate", "reference", "split")
REWARD_MODEL_OPTIONS = ("device", "dtype", "step_tokens", "memory_share", "threads", "stall_timeout")

# Headings in `--help`
_MODEL = "Model"
_CAPACITY = "KV cache and batching"
_SERVER = "vLLM and SGLang"
_EPISODES = "Episodes"
_REWARD = "Reward"
_HISTORY = "History"
_FAULTS = "Timeouts"


@dataclass(frozen=True)
class Option:
    """Describes one field of `WorkerConfig`: its flag, and the workers that use it."""

    group: str
    help: str
    roles: Collection[RoleName] = get_args(RoleName)
    engines: Collection[EngineName] = get_args(EngineName)
    min: float | None = None
    max: float | None = None
    metavar: str | None = None
    secret: bool = False  # it reaches a child by environment, since anyone can read a command line


def _server_option(help: str, *, min: float | None = None, secret: bool = False) -> Option:
    return Option(_SERVER, help, roles=["generate"], engines=REMOTE_ENGINES, min=min, secret=secret)


def _episode_option(help: str, *, min: float | None = None, metavar: str | None = None) -> Option:
    return Option(_EPISODES, help, roles=["episode"], min=min, metavar=metavar)


def _native_option(group: str, help: str, *, min: float, max: float | None = None) -> Option:
    return Option(group, help, roles=MODEL_ROLES, engines=["native"], min=min, max=max)


def _listed(value: object) -> object:
    """Let a repeatable option be given as one text. An empty text is no value."""
    if isinstance(value, str):
        return [value] if value else None
    return value


class WorkerConfig(BaseModel):
    """One worker's role and options.

    Only the options that were set are passed to a child. It takes the others from the environment, or else
    from the defaults here.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    role: RoleName = "generate"

    model: Annotated[str | None, Option(_MODEL, "A model's name on the hub, or a folder.")] = None
    name: Annotated[
        str | None, Option(_MODEL, "Serve the stage reference:NAME, as a teacher.", roles=["reference"])
    ] = None
    engine: Annotated[EngineName, Option(_MODEL, "What generates.", roles=MODEL_ROLES)] = "native"
    layers: Annotated[
        str | None, Option(_MODEL, "A split worker's layers.", roles=["split"], metavar="A:B")
    ] = None
    device: Annotated[
        str | None, Option(_MODEL, "cpu, cuda:1, or cuda:0,cuda:1 to spread one model.", roles=MODEL_ROLES)
    ] = None
    dtype: Annotated[
        str | None, Option(_MODEL, "Default: float32 on a CPU, bfloat16 on CUDA.", roles=MODEL_ROLES)
    ] = None
    response_template: Annotated[
        str | None,
        Option(
            _MODEL,
            "A JSON file that says how replies mark reasoning and tool calls. Default: the model's.",
            roles=["generate", "episode"],
            metavar="FILE",
        ),
    ] = None
    # Passed on with any engine, so that one that cannot keep the promise refuses it.
    deterministic: Annotated[
        bool,
        Option(
            _MODEL,
            "Give a logprob the same bits in any batch, or refuse the model. Slower on a GPU.",
            roles=MODEL_ROLES,
        ),
    ] = False
    threads: Annotated[
        int | None,
        Option(
            _MODEL,
            "CPU threads. Default: all cores, shared by a command's workers.",
            roles=MODEL_ROLES,
            engines=LOCAL_ENGINES,
            min=1,
        ),
    ] = None

    memory_share: Annotated[
        float | None,
        Option(
            _CAPACITY,
            "The share of a GPU's total memory for weights, activations and cache. Default: planned.",
            roles=MODEL_ROLES,
            engines=[*LOCAL_ENGINES, *REMOTE_ENGINES],
            min=0.01,
            max=1,
        ),
    ] = None
    cache_gib: Annotated[
        float | None, _native_option(_CAPACITY, "The KV cache's size on each device.", min=0)
    ] = None
    cache_share: Annotated[
        float | None,
        _native_option(
            _CAPACITY,
            "Or this share of the spare memory. Default: 1, shared by a command's workers on a CPU.",
            min=0,
            max=1,
        ),
    ] = None
    max_sequences: Annotated[
        int | None, Option(_CAPACITY, "The most samples at once.", roles=MODEL_ROLES, min=1)
    ] = None
    step_tokens: Annotated[
        int | None,
        Option(
            _CAPACITY,
            "The most tokens in one step.",
            roles=["generate", "reference"],
            engines=LOCAL_ENGINES,
            min=1,
        ),
    ] = None
    keep_kv: Annotated[
        bool,
        Option(
            _CAPACITY,
            "On new weights, running samples keep their old keys and values, and are marked kept_kv.",
            roles=["generate"],
            engines=["native"],
        ),
    ] = False
    step_seconds: Annotated[
        float,
        Option(_CAPACITY, "The stub engine's time for a step.", roles=MODEL_ROLES, engines=["stub"], min=0),
    ] = 0.0

    # Passed on with any engine, so that a worker with the wrong one says which it needs.
    engine_url: Annotated[
        str | None,
        Option(_SERVER, "Attach to this server, and launch none.", roles=["generate"], secret=True),
    ] = None
    engine_model: Annotated[str | None, _server_option("That server's name for --model.")] = None
    engine_key: Annotated[str | None, _server_option("That server's API key.", secret=True)] = None
    engine_python: Annotated[str | None, _server_option("Launch the server with this Python.")] = None
    engine_args: Annotated[str, _server_option("More flags for the server, as one string.")] = ""
    engine_timeout: Annotated[float, _server_option("Seconds that the server has to start.", min=0)] = 900
    engine_weights: Annotated[str | None, _server_option("A folder that the server can read too.")] = None

    agent: Annotated[
        str | None, _episode_option("file.py:function, or an environment class.", metavar="NAME")
    ] = None
    max_episodes: Annotated[int, _episode_option("Episodes at once, each in a process.", min=1)] = 256
    max_turns: Annotated[int, _episode_option("The most model calls in an episode.", min=1)] = 100
    episode_timeout: Annotated[
        float, _episode_option("Seconds for an agent, less its waits for the model.", min=0.01)
    ] = 3600
    replay: Annotated[
        bool, _episode_option("Give a restarted agent its recorded replies, or else begin anew.")
    ] = True
    episode_host: Annotated[
        str, _episode_option("This machine's address at which agents call the model.", metavar="HOST")
    ] = "127.0.0.1"

    reward: Annotated[
        list[str] | None,
        BeforeValidator(_listed),
        Option(
            _REWARD,
            "exact_match, last_number, math_verify, model:PATH or file.py:function, as in "
            "format=my.py:tidy@0.2 with a name and a weight. Repeatable.",
            roles=["reward"],
            metavar="SOURCE",
        ),
    ] = None
    reward_timeout: Annotated[
        float, Option(_REWARD, "Seconds for one call of the reward.", roles=["reward"], min=0.01)
    ] = 30
    reward_processes: Annotated[
        int | None, Option(_REWARD, "Processes for each reward function.", roles=["reward"], min=1)
    ] = None
    reward_concurrency: Annotated[
        int | None,
        Option(_REWARD, "Groups graded at once. Default: 512 with an async reward.", roles=["reward"], min=1),
    ] = None

    history_mib: Annotated[
        float, Option(_HISTORY, "Redis's memory for the rollouts that `view` shows. 0 keeps none.", min=0)
    ] = limits.HISTORY_MIB

    lease: Annotated[
        float | None, Option(_FAULTS, "Seconds until a dead worker's jobs move: 30, or 5 for split.", min=0.2)
    ] = None
    grace: Annotated[float, Option(_FAULTS, "Seconds to finish jobs after SIGTERM.", min=0)] = 20
    outage_timeout: Annotated[
        float,
        Option(_FAULTS, "Seconds that a job waits for a service.", roles=["reward", "episode"], min=0),
    ] = limits.OUTAGE_SECONDS
    session_timeout: Annotated[
        float, Option(_FAULTS, "Seconds until an idle session ends.", roles=["split"], min=0.1)
    ] = 300
    stall_timeout: Annotated[
        float,
        Option(
            _FAULTS,
            "Seconds until a step counts as hung.",
            roles=MODEL_ROLES,
            engines=[*LOCAL_ENGINES, *REMOTE_ENGINES],
            min=0.2,
        ),
    ] = 300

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
    """Return an option's flag: `cache_gib` is `--cache-gib`."""
    return "--" + option.replace("_", "-")


def _flags(option: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [flag_name(option if value else f"no_{option}")]
    return [f"{flag_name(option)}={item}" for item in (value if isinstance(value, list) else [value])]


def variable_name(option: str) -> str:
    """Return an option's environment variable: `cache_gib` and `--cache-gib` are `ROLLSTREAM_CACHE_GIB`."""
    return "ROLLSTREAM_" + option.lstrip("-").upper().replace("-", "_")
