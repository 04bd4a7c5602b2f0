"""Turns a `WorkerConfig` into the `Role` that a worker serves.

Modules that need torch are imported only where they are used, so that help, errors and stub workers start
at once.
"""

import re
from typing import TYPE_CHECKING, Any

from pipeline.config import MODEL_ROLES, REMOTE_ENGINES, WorkerConfig, parse_rewards
from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.stages import Stage
from pipeline.serving.role import Role
from pipeline.streams.transport.connection import Connection
from workers.engine.protocol import Engine, Scorer
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate
from workers.roles.reference import Reference
from workers.roles.reward import Reward
from workers.text.response_templates import read_response_template

if TYPE_CHECKING:
    from workers.engine.model_runner import ModelRunner
    from workers.engine.remote.engine import RemoteEngine

_DEFAULT_MAX_SESSIONS = 256
_REQUEUE_TIMEOUT = 2.0  # seconds that a job waits for KV cache before another worker may have it


def check_config(config: WorkerConfig) -> None:
    """Refuse options that contradict the worker's role or engine."""
    role = config.role
    remote = config.engine in REMOTE_ENGINES
    parse_rewards(config.reward or [])  # refuses a malformed one
    if (role == "split") != bool(config.layers):
        raise InvalidRequest("a split worker needs --layers, and no other role takes it")
    if config.name is not None:
        if not config.uses("name"):
            raise InvalidRequest("only a reference, reward or episode worker takes --name")
        Stage(role, config.name)  # refuses a bad name
    if role == "split" and config.engine != "native":
        raise InvalidRequest(f"a {role} worker cannot use the {config.engine} engine")
    if role == "generate" and not remote and (config.engine_url or config.engine_args):
        raise InvalidRequest("--engine-url and --engine-args need --engine vllm or --engine sglang")
    if role == "generate" and config.engine not in ("native", "stub") and config.keep_kv:
        raise InvalidRequest(f"--keep-kv needs the native engine; {config.engine} always recomputes")
    if role in MODEL_ROLES and config.engine not in ("native", "stub") and config.deterministic:
        raise InvalidRequest(f"--deterministic needs the native engine, not {config.engine}")


def build_role(config: WorkerConfig, connection: Connection) -> Role[Any]:
    """Load what a checked config names, and return its role."""
    match config.role:
        case "generate":
            return Generate(build_engine(config), connection)
        case "episode":
            from workers.roles.episode import Episodes

            return Episodes(connection, config)
        case "reference":
            return Reference(_load_engine(config), config.name)
        case "reward":
            return Reward(config)
        case "split":
            return _split_role(config, connection)


def build_engine(config: WorkerConfig) -> Engine:
    """Load the engine of a generate worker."""
    template = read_response_template(config.response_template) if config.response_template else None
    engine = _load_engine(config)
    if template:
        engine.tokenizer.use_response_template(template)
    return engine


def parse_layers(text: str) -> slice:
    """Parse a range of layers, such as `3:17`. Either end may be left out."""
    match = re.fullmatch(r"(\d{0,6}):(\d{0,6})", text)
    if not match:
        raise InvalidRequest(f"layers {text!r}: write a range such as :3, 3:17 or 17:")
    return slice(*(int(end) if end else None for end in match.groups()))


def _split_role(config: WorkerConfig, connection: Connection) -> Role[Any]:
    runner = _model_runner(config)
    from workers.roles.split import Split

    max_sessions = config.max_sequences or _DEFAULT_MAX_SESSIONS
    return Split(runner, connection, max_sessions, config.session_timeout)


def _load_engine(config: WorkerConfig) -> Scorer:
    if config.engine in REMOTE_ENGINES:
        return _remote_engine(config)
    if config.engine == "stub":
        return StubEngine(step_seconds=config.step_seconds, max_sequences=config.max_sequences)
    if config.engine == "transformers":
        return _transformers_engine(config)
    runner = _model_runner(config)
    from workers.engine.native import NativeEngine

    return NativeEngine(
        runner,
        max_sequences=config.max_sequences,
        step_tokens=config.step_tokens,
        requeue_timeout=_REQUEUE_TIMEOUT,
        keep_kv=config.keep_kv,
        drafts=config.drafts,
    )


def _transformers_engine(config: WorkerConfig) -> Scorer:
    if not config.model:
        raise InvalidRequest(f"a {config.role} worker needs --model")
    from workers.engine.transformers import TransformersEngine
    from workers.model.devices import loading_within_share

    with loading_within_share(config.device, config.memory_share):
        return TransformersEngine(
            config.model,
            device=config.device,
            dtype=config.dtype,
            max_sequences=config.max_sequences,
            step_tokens=config.step_tokens,
            threads=config.threads,
            stall_timeout=config.stall_timeout,
        )


def _model_runner(config: WorkerConfig) -> "ModelRunner":
    if not config.model:
        raise InvalidRequest(f"a {config.role} worker needs --model")
    layers = parse_layers(config.layers or ":")
    if config.layers and not layers.start:
        raise InvalidRequest("layers: the client holds layer 0, so a split worker begins at 1 or later")
    from workers.engine.model_runner import ModelRunner
    from workers.model.devices import loading_within_share

    with loading_within_share(config.device, config.memory_share):
        return ModelRunner(
            config.model,
            device=config.device,
            dtype=config.dtype,
            layers=layers,
            cache_gib=config.cache_gib,
            cache_share=1.0 if config.cache_share is None else config.cache_share,
            deterministic=config.deterministic,
            threads=config.threads,
            stall_timeout=config.stall_timeout,
        )


def _remote_engine(config: WorkerConfig) -> "RemoteEngine":
    if not config.model:
        raise InvalidRequest(
            f"a {config.role} worker needs --model, for its tokenizer and its weights' names"
        )
    from workers.engine.remote.engine import RemoteEngine
    from workers.engine.remote.server import Launch, Server
    from workers.model.checkpoint import architecture

    architecture.load_config(config.model)  # refuses a bad name
    launch = Launch(
        model=architecture.base_name(config.model),
        device=config.device,
        dtype=config.dtype,
        python=config.engine_python,
        arguments=config.engine_args,
        tp=config.tp,
        memory_share=config.memory_share,
    )
    server = Server(
        config.engine,
        launch=None if config.engine_url else launch,
        url=config.engine_url,
        key=config.engine_key,
        start_timeout=config.engine_timeout,
        stall_timeout=config.stall_timeout,
    )
    return RemoteEngine(
        config.model,
        server,
        folder=config.engine_weights,
        max_sequences=config.max_sequences,
        alias=config.engine_model,
    )
