"""The operator's commands: `rollstream status`, `dead` and `delete`."""

import asyncio
import json
from collections import Counter
from typing import Annotated, Literal

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from pipeline.cli import flags, terminal
from pipeline.client.admin import delete_run, find_dead_letters, job_id, resubmit, run_status
from pipeline.client.diagnosis import unreachable
from pipeline.protocol.errors import RedisUnavailable
from pipeline.protocol.status import Problem, RunStatus, StageStatus, WorkerStatus
from pipeline.streams.admin import DeadLetter, remove_dead_letter
from pipeline.streams.transport.connection import DEFAULT_URL, Connection

_REFRESH_SECONDS = 1


def status(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    as_json: flags.Json = False,
    redis: flags.Redis = DEFAULT_URL,
    run: flags.Run = "default",
) -> None:
    """Show a run's queues and workers, and what is wrong with it."""
    console = Console(width=None if Console().is_terminal else 160)

    async def redraw_in_place(connection: Connection) -> None:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                try:
                    live.update(render(await run_status(connection)), refresh=True)
                except RedisUnavailable as error:
                    live.update(_problem_lines(unreachable(connection, error)), refresh=True)
                await asyncio.sleep(_REFRESH_SECONDS)

    async def print_once(connection: Connection) -> None:
        state = await run_status(connection)
        if as_json:
            print(json.dumps(state.model_dump(exclude_unset=True)), flush=True)
        else:
            console.print(render(state), crop=False)

    async def main() -> None:
        in_place = watch and console.is_terminal and not as_json
        async with Connection(redis, run, outage_timeout=60 if watch and not in_place else 0) as connection:
            if in_place:
                await redraw_in_place(connection)
            else:
                await print_once(connection)
                while watch:
                    await asyncio.sleep(_REFRESH_SECONDS)
                    await print_once(connection)

    asyncio.run(main())


def render(state: RunStatus) -> RenderableType:
    """Lay out a run's status: a table of stages, a table of workers, the totals and any problems."""
    results = state.results
    totals = {"dead letters": state.dead_letters, **state.counts}
    if reward_errors := sum(worker.reward_errors or 0 for worker in state.workers):
        totals["reward errors"] = reward_errors
    lines = [
        f"bottleneck: {state.bottleneck or 'none'}",
        f"results: {results.waiting:,} waiting, {results.uncommitted:,} uncommitted, "
        f"{results.consumers} consumers, staleness {results.staleness or 0}"
        + ("" if results.wait_share is None else f", waiting {results.wait_share:.0%} of the time"),
        ", ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in totals.items()),
    ]
    slow_paths = Counter((worker.role, worker.slow_path) for worker in state.workers if worker.slow_path)
    for (role, reason), count in slow_paths.items():
        lines.append(f"slower path on {count} of the {role} workers: {reason}")
    return Group(
        Text(f"run {state.run}, policy version {state.version}", style="bold"),
        _stage_table(state.stages),
        _worker_table(state.workers, state.silent_workers),
        Text(terminal.printable("\n".join(lines))),
        Text(terminal.printable(state.summary)),
        *map(_problem_lines, state.diagnosis),
    )


def _problem_lines(problem: Problem) -> RenderableType:
    """Lay out a problem. Its command is never broken, so that it can be copied."""
    text = Text(terminal.printable(problem.text), style="bold red")
    if not problem.command:
        return text
    return Group(text, Text(f"  {terminal.printable(problem.command)}", no_wrap=True, overflow="ignore"))


def _stage_table(stages: dict[str, StageStatus]) -> Table:
    table = Table("stage", "workers", "backlog", "running", "oldest (s)", "jobs/s", "finished", "failed")
    for name, stage in stages.items():
        table.add_row(
            _cell(name),
            _cell(stage.workers),
            _cell(stage.backlog, ","),
            _cell(stage.running, ","),
            _cell(stage.oldest_seconds, ".0f"),
            _cell(stage.jobs_per_second, ",.1f"),
            _cell(stage.finished, ","),
            _cell(stage.failed, ","),
        )
    return table


def _worker_table(workers: list[WorkerStatus], silent: list[WorkerStatus]) -> Table:
    table = Table(
        "worker", "role", "device", "model", "version", "jobs", "tokens/s", "cache", "drafts", "swap (s)"
    )
    for worker in workers:
        table.add_row(
            _cell(worker.name),
            _cell(worker.role),
            _cell(worker.device),
            _cell(worker.model),
            _cell(worker.version),
            _cell(worker.jobs),
            _cell(worker.reported_tokens_per_second, ",.0f"),
            _cell(worker.cache, ".0%"),
            _cell(worker.draft_acceptance, ".0%"),
            _cell(worker.swap_seconds or None, ".2f"),
        )
    for worker in silent:
        name = _cell(f"{worker.name}, last heard {worker.heard_seconds:,.0f} s ago")
        table.add_row(name, _cell(worker.role), _cell(worker.device), _cell(worker.model), style="red")
    return table


def _cell(value: str | float | None, spec: str = "") -> Text:
    """Format a value as plain text, never as rich markup. None is an empty cell."""
    return Text("" if value is None else terminal.printable(format(value, spec)))


def dead(
    action: Annotated[Literal["list", "retry", "clear"], typer.Argument(help="What to do with them.")],
    ids: Annotated[list[str] | None, typer.Argument(help="Only these jobs.")] = None,
    as_json: flags.Json = False,
    redis: flags.Redis = DEFAULT_URL,
    run: flags.Run = "default",
) -> None:
    """Show, retry or clear the jobs that kept killing workers.

    Their owners already got a failure, so a retry is a new job, ID~retry, whose outcome goes to the results.
    """

    def show(dead_letter: DeadLetter) -> None:
        row = {"id": job_id(dead_letter), "stage": dead_letter.route[0], "message": dead_letter.message}
        print(json.dumps(row) if as_json else terminal.printable("\t".join(row.values())))

    async def main() -> None:
        async with Connection(redis, run, outage_timeout=10) as connection:
            dead_letters = await find_dead_letters(connection, ids)
            for dead_letter in dead_letters:
                if action == "list":
                    show(dead_letter)
                elif action == "clear":
                    await remove_dead_letter(connection, dead_letter)
                elif new_id := await resubmit(connection, dead_letter):
                    print(terminal.printable(new_id))
                    await remove_dead_letter(connection, dead_letter)
                else:
                    terminal.say(f"{dead_letter.id!r} is not a job that can be retried")
            terminal.say(f"{len(dead_letters)} dead letters")

    asyncio.run(main())


def delete(
    run: Annotated[str, flags.redis_option(metavar="NAME", help="The run to delete.")],
    force: Annotated[bool, typer.Option("--force", help="Even with jobs, results or workers in it.")] = False,
    redis: flags.Redis = DEFAULT_URL,
) -> None:
    """Delete all that Redis holds of a finished run."""

    async def main() -> None:
        async with Connection(redis, run, outage_timeout=10) as connection:
            terminal.say(f"deleted {await delete_run(connection, force=force)} keys of run {run!r}")

    asyncio.run(main())
