"""Sets up one rank of `rollstream train`: its trainer and, on the first rank, a private Redis and workers."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

from pipeline import InvalidRequest
from pipeline.launch.plan import Plan
from pipeline.launch.private_redis import redis_or_private
from pipeline.launch.rollout import stages_needed
from pipeline.launch.supervisor import Supervisor
from pipeline.outputs.steps import StepMetrics
from pipeline.protocol.status import WorkerInfo
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import VersionRegistry
from workers.training.folder import Folder
from workers.training.grpo import Trainer
from workers.training.held_out import HeldOut
from workers.training.ranks import Ranks
from workers.training.settings import RunIdentity, Settings
from workers.training.tasks import Task


def run_identity(
    folder: Folder, ranks: Ranks, *, model: str, input: str | None, seed: int, train_towers: bool = False
) -> RunIdentity:
    """Return the run's identity: a new one, or the checkpoint's, which must match these options."""
    saved = folder.saved()
    name = ranks.gather(folder.name() if ranks.first else "")[0]
    identity = RunIdentity(model=model, input=input, seed=seed, name=name, train_towers=train_towers)
    if not saved:
        return identity
    if changed := saved.identity.changed_options(identity):
        raise InvalidRequest(
            f"{folder.path} was begun with another {', '.join(changed)}; choose another --out"
        )
    return saved.identity


async def train_rank(
    settings: Settings,
    tasks: Sequence[Task],
    *,
    folder: Folder,
    ranks: Ranks,
    plan: Plan | None,
    has_own_workers: bool,
    url: str | None,
    is_private: bool,
    run: str,
    on_served: Callable[[str, WorkerInfo], None],
    on_step: Callable[[StepMetrics], None],
    held_out: HeldOut | None,
) -> None:
    """Train this rank. The first one also runs the workers of `plan`, and Redis if there is no `url`.

    Unless the command `has_own_workers`, `on_served` gets a worker's report for each stage, and may refuse
    it by raising. `is_private` says that Redis ends with the command.
    """

    async def work(supervisor: Supervisor, url: str) -> None:
        await asyncio.sleep(0)  # let the workers start, so that they load while the trainer does
        if plan and plan.workers_load_first:
            await supervisor.ready()
            ranks.barrier()
        trainer = Trainer(settings, tasks, folder, ranks)
        await supervisor.ready()
        if has_own_workers:  # however long they take to load
            await supervisor.served(stages_needed(settings.stages))
        await trainer.train(url, run, on_step, held_out)

    if ranks.device == "cpu":
        ranks.tune_allocator()
    foreign_stages = [] if has_own_workers else settings.stages
    owns_versions = is_private or Path(settings.store).is_relative_to(folder.path)
    async with AsyncExitStack() as stack:
        if not url:
            private_url = await stack.enter_async_context(redis_or_private(None)) if ranks.first else ""
            url = ranks.gather(private_url)[0]
        if owns_versions and ranks.first:  # so that, on a new Redis, it still deletes those of its last start
            async with Connection(url, run) as connection:
                await VersionRegistry(connection).name_experiment(f"{folder.name()} {folder.path.resolve()}")
        supervisor = Supervisor(url, run, plan.workers if plan and ranks.first else [])
        await supervisor.run(
            supervisor.run_checked(partial(work, supervisor, url), foreign_stages, on_served)
        )
