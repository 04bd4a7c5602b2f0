"""When each fault of a chaos run comes, and which combinations are left out because nothing is promised."""

import asyncio
import time
from contextlib import nullcontext

from tests.chaos import actors, agent
from tests.chaos.fleet import CONDITIONS
from tests.chaos.workload import Workload, write_json
from tests.support.processes import until

TIMEOUT = 300  # seconds for any one wait


def plan_faults(kinds, faults, rng):
    """Return `faults` faults. Every kind comes once, in a random order, before any comes again."""
    return [kind for _ in range(faults) for kind in rng.sample(kinds, len(kinds))][:faults]


def share_size(plan, jobs):
    """Return how many more jobs the producers may submit with each fault."""
    return jobs // (len(plan) + 2)


def plan_workload(plan, jobs, large, native):
    """Return the jobs for a plan. The `large` groups are spread out, and a poison job begins its share."""
    share = share_size(plan, jobs)
    poison = [(step + 1) * share for step, fault in enumerate(plan) if fault == "poison generate"]
    spread = [1 + jobs * index // large for index in range(large)]
    large = [number + (number in poison) for number in spread]
    return Workload(
        jobs=jobs, long_tokens=40 if native else 200, large=large, poison=poison, pictures=not native
    )


class Schedule:
    """Injects faults in order. Each comes with a share of the jobs, so that it hits jobs in flight."""

    def __init__(self, folder, fleet, redis, workload, rng):
        self._folder = folder
        self._fleet = fleet
        self._redis = redis
        self._workload = workload
        self._rng = rng

    async def run(self, plan):
        """Return when every fault was injected, and the ranks have as many outcomes as there are jobs."""
        share = share_size(plan, self._workload.jobs)
        self._allow(share)
        for step, fault in enumerate(plan, 1):
            submitted = step * share
            # A restarted producer submits everything again, which would hide an earlier loss.
            await self._wait_for(submitted if fault == "kill produce" else max(1, submitted - share))
            await self._keep_a_healthy_worker(fault, submitted)
            # A Redis that has lost data cannot know which results the ranks have had, and a rank knows only
            # its own and its checkpoint's. So a job that is sent again could reach a second rank.
            async with self._fleet.one_rank() if fault in self._redis.lose_data else nullcontext():
                print(f"{time.strftime('%X')} fault {step}: {fault}", file=self._fleet.log, flush=True)
                await self._inject(fault, quota=submitted + share)
        self._allow(self._workload.jobs)
        await self._wait_for(self._workload.jobs)

    async def _keep_a_healthy_worker(self, fault, submitted):
        """Wait until this fault cannot leave a sick worker as the only one, where jobs would rightly fail.

        Sickness never meets a poison job, which kills one worker after the other. While it lasts, the other
        generate workers are taken down one at a time. A sick reward or episode host keeps its peers, and
        Redis keeps its record of them.
        """
        sickness = "sicken generate"
        if fault == "poison generate":
            await until(lambda: not self._fleet.lasts(sickness), TIMEOUT)
        if fault == sickness:
            await self._wait_for(sum(number < submitted for number in self._workload.poison), "failures")
        role = fault.rpartition(" ")[2]
        if fault == f"sicken {role}" or self._fleet.lasts(f"sicken {role}"):
            await self._fleet.wait_until_up(role)
        if role in ("reward", "episode") or fault in self._redis.lose_data:
            for one in ("reward", "episode"):
                await until(lambda one=one: not self._fleet.lasts(f"sicken {one}"), TIMEOUT)

    async def _inject(self, fault, quota):
        """Begin a lasting fault before its share of the jobs, and any other a moment after."""
        if fault in CONDITIONS:
            if fault != "poison generate":
                await self._fleet.inject(fault, self._rng)
            self._allow(quota)
            return
        self._allow(quota)
        await asyncio.sleep(self._rng.uniform(0.05, 0.3))
        if fault in self._redis.faults:
            await getattr(self._redis, fault)()
            if fault in self._redis.lose_data:
                agent.note(self._folder, "data_lost")
        else:
            await self._fleet.inject(fault, self._rng)

    def _allow(self, jobs):
        write_json(self._folder / "quota", jobs)

    async def _wait_for(self, count, what="outcomes"):
        """Wait until the ranks have `count` outcomes or failures. Only a wait without any times out."""
        while (done := actors.progress(self._folder, what)) < count:
            await until(lambda done=done: actors.progress(self._folder, what) > done, TIMEOUT)
