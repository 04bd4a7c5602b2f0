"""The commands that `status` and `NoWorkers` advise, written out so that they work in any shell."""

import shlex
from collections.abc import Mapping

from pipeline.config import MODEL_ROLES
from pipeline.protocol.stages import Stage
from pipeline.protocol.status import WorkerInfo
from pipeline.streams.transport.address import without_passwords
from pipeline.streams.transport.connection import Connection

# What a worker cannot start without, for a stage that has never had one.
_PLACEHOLDERS = {"reward": ("--reward", "REWARD"), "episode": ("--agent", "AGENT")}


def advise(connection: Connection, purpose: str, *arguments: str) -> tuple[str, str]:
    """Return a sentence that leads to a command of `rollstream` for this run, and that command."""
    url = without_passwords(connection.url)
    note = "" if url == connection.url else " (add Redis's password to the URL)"
    return f"{purpose}{note}:", shlex.join(
        ["rollstream", *arguments, f"--redis={url}", f"--run={connection.run}"]
    )


def advise_worker(connection: Connection, stage: str, roster: Mapping[str, WorkerInfo]) -> tuple[str, str]:
    """Return a sentence and the command that starts a worker, with the flags of the stage's last one."""
    parsed = Stage.parse(stage)
    arguments = ["worker", parsed.kind]
    if parsed.kind == "split":
        arguments.append(f"--layers={parsed.name or ':'}")
    elif parsed.name:
        arguments.append(f"--name={parsed.name}")
    # Unless it is a teacher, a model's worker starts from the policy's first weights.
    is_policy = parsed.kind in MODEL_ROLES and not (parsed.kind == "reference" and parsed.name)
    models = ("generate", "reference") if is_policy else ()
    for known in (stage, *models):
        if known in roster and roster[known].flags:
            return advise(connection, "Start one", *arguments, *roster[known].flags)
    flag, placeholder = _PLACEHOLDERS.get(parsed.kind, ("--model", "MODEL"))
    return advise(connection, f"Start one, with your own {placeholder}", *arguments, f"{flag}={placeholder}")
