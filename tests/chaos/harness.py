"""Runs jobs through real processes while it injects faults, and then checks the ranks' histories."""

import asyncio
import math
import random
import time
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import asdict, replace

from pipeline.runtime.tasks import cancel
from tests.chaos.checks import check_histories, is_right, keys_with_jobs, tokens_without_faults
from tests.chaos.conditions import Conditions
from tests.chaos.episode_checks import check_journal, is_same_group, read_journal, read_rows
from tests.chaos.fleet import EPISODE_FAULTS, JUDGE_FAULTS, PROCESS_FAULTS, STUB_FAULTS, Fleet
from tests.chaos.observer import Observer
from tests.chaos.schedule import TIMEOUT, Schedule, plan_faults, plan_workload
from tests.chaos.workload import GROUP_EPISODES, PACED_GROUPS, Workload, write_json
from tests.support.deployments import SETUPS, Single
from tests.support.processes import until
from tests.support.service import Service


async def chaos(
    program, folder, *, jobs, faults, large=0, seed=0, setup="single", model=None, kinds=None, lease=1.0
):
    """Run `jobs` jobs under `faults` faults. Returns the verdict, which should be `CLEAN`, and a summary.

    `program` is the Redis server to start. `large` of the jobs are groups of 16 x 8,192 tokens. `kinds`
    limits the kinds of fault. With no `model`, the workers use the stub engine. `lease` is the workers' lease
    in seconds, and sets how long faults last.
    """
    rng = random.Random(seed)
    began = time.monotonic()
    async with SETUPS[setup](program, folder) as redis:
        kinds = kinds or [*redis.faults, *PROCESS_FAULTS, *JUDGE_FAULTS, *([] if model else STUB_FAULTS)]
        plan = plan_faults(kinds, faults, rng)
        workload = plan_workload(plan, jobs, large, native=bool(model))
        remains, named = await _run(redis, folder, workload, plan, rng, model, lease)
    expected_tokens = await tokens_without_faults(workload, model) if model else None
    counts, seen = check_histories(
        folder, workload, lambda row: is_right(row, workload, model, expected_tokens)
    )
    summary = {
        "jobs": jobs,
        "large": len(workload.large),
        "poison": len(workload.poison),
        **seen,
        "faults": dict(Counter(plan)),
        "hits": dict(Conditions(folder).hits()),
        "named": named,
        "seconds": round(time.monotonic() - began),
    }
    return {**counts, **remains}, summary


async def episode_chaos(
    program, folder, *, episodes, faults, seed=0, kinds=EPISODE_FAULTS, lease=1.0, paced=False
):
    """Run episodes without faults, and then again under `faults` faults. Returns a verdict and a summary."""
    rng = random.Random(seed)
    began = time.monotonic()
    plan = plan_faults(kinds, faults, rng)
    jobs = PACED_GROUPS * math.ceil(episodes / GROUP_EPISODES / PACED_GROUPS)
    workload = Workload(jobs=jobs, long_tokens=0, large=[], poison=[], episodes=True)
    undisturbed = folder / "undisturbed"
    async with Single(program, undisturbed) as redis:
        await _run(redis, undisturbed, workload, [], rng, None, lease)
    async with Single(program, folder) as redis:
        remains, named = await _run(redis, folder, replace(workload, paced=paced), plan, rng, None, lease)
    expected = read_rows(undisturbed)
    counts, seen = check_histories(folder, workload, lambda row: is_same_group(row, expected[row["id"]]))
    repeated_calls, calls = check_journal(read_journal(folder), paced)
    counts["repeated"] += repeated_calls
    summary = {
        "episodes": jobs * GROUP_EPISODES,
        **seen,
        **calls,
        "faults": dict(Counter(plan)),
        "hits": dict(Conditions(folder).hits()),
        "named": named,
        "seconds": round(time.monotonic() - began),
    }
    return {**counts, **remains}, summary


@asynccontextmanager
async def running_fleet(redis, folder, workload, model, lease):
    """Start a run's services and processes, and yield its fleet. No job is allowed yet."""
    write_json(folder / "workload", asdict(workload))
    async with Service() as judge, Service() as tool:
        services = {"judge": judge, "tool": tool}
        fleet = Fleet(redis.url, folder, model, lease, workload, services)
        running = asyncio.create_task(fleet.run())
        try:
            if not model:
                await fleet.wait_until_all_up()
            yield fleet
        finally:
            await cancel(running)
    for name, service in services.items():
        for answer, action in (("reset", "stop"), (429, "limit")):
            for _ in range(service.answers[answer]):
                fleet.conditions.note_hit(f"{action} {name}")


async def _run(redis, folder, workload, plan, rng, model, lease):
    """Run a workload under the faults of `plan`.

    Returns what remains in Redis and in the log, and the problems that the diagnosis named.
    """
    observer = Observer(redis.url)
    async with running_fleet(redis, folder, workload, model, lease) as fleet, observer.watching():
        await Schedule(folder, fleet, redis, workload, rng).run(plan)
        await until(lambda: not keys_with_jobs(redis.master.client), TIMEOUT)
        await asyncio.sleep(2 * lease if plan else 0)  # a duplicate may still be in flight
        left_in_redis = keys_with_jobs(redis.master.client)
    tracebacks = (folder / "log").read_text().count("Traceback")
    return {"left_in_redis": left_in_redis, "tracebacks": tracebacks}, observer.named
