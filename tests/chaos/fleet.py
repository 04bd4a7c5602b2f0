"""The processes of a chaos run, and the faults that can be injected into them and into their weight store."""

import asyncio
import os
import re
import signal
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from pipeline.runtime.child import Child
from tests.chaos import actors, agent, policy, worker
from tests.chaos.conditions import Conditions
from tests.chaos.forked import Forked
from tests.chaos.workload import RUN, read_json, write_json
from tests.support.processes import ROLLSTREAM, until

SIGNALS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "freeze": signal.SIGSTOP}
ROLES = ("generate", "reward", "reference", "produce", "train")
PROCESS_FAULTS = [
    *(f"{action} {role}" for action in ("kill", "freeze") for role in ROLES),
    "terminate generate",
]
JUDGE_FAULTS = ["stop judge", "limit judge", "sicken reward"]
STUB_FAULTS = ["sicken generate", "slow generate", "poison generate", "hang store", "unmount store"]
EPISODE_FAULTS = [  # a kind that is listed twice comes twice as often
    *("kill episode", "kill episode", "terminate episode", "freeze episode"),
    *("kill generate", "kill generate", "freeze generate", "sicken generate"),
    *("restart", "restart_empty", "cut_connections", "drop_replies", "fill_memory"),
    *("stop tool", "limit tool", "sicken episode", *JUDGE_FAULTS),
]
# These last for a while, and begin before the jobs that they hit.
CONDITIONS = [*STUB_FAULTS, *JUDGE_FAULTS, "stop tool", "limit tool", "sicken episode"]
RATE_LIMIT = 5  # requests a second

# In the workers' leases. A rank's lease outlasts its freeze: one that is frozen for longer still trains on
# the batches that it was given, and cannot know that another rank has them too.
FREEZE_LEASES = 1.5
CONDITION_LEASES = 3
RANK_LEASES = 6


def launchers(url, folder, model, lease, log, episodes, services):
    """Return the function that starts each process of the run, by role and index."""

    def forked(function, *arguments):
        return partial(Forked, function, arguments, log.name)

    def command(arguments):
        return partial(Child, [ROLLSTREAM, "worker", *arguments], {"OMP_NUM_THREADS": "1"}, log)

    def with_user_code(index, arguments):
        return forked(worker.serve, arguments, {**variables, "CHAOS_WORKER": str(index)})

    if model:
        engine = ["--model", model, "--device=cpu", "--cache-gib=0.02", "--threads=1"]
    else:
        engine = ["--engine=stub", "--step-seconds=0.001"]
    shared = ["--redis", url, "--run", RUN, f"--lease={lease}", "--grace=0.1"]
    flags = [*engine, *shared]
    variables = {f"CHAOS_{name.upper()}": one.url for name, one in services.items()}
    variables |= {"CHAOS_FOLDER": str(folder), "PYTHONPATH": str(Path(__file__).parents[2])}
    found = {}
    for index in range(3):
        arguments = ["generate", *flags]
        found["generate", index] = (
            command(arguments) if model else forked(worker.serve_faulty, folder, index, arguments)
        )
    for index in range(2):
        arguments = ["reference", *flags]
        found["reference", index] = command(arguments) if model else forked(worker.serve, arguments, {})
        arguments = ["reward", *shared, f"--reward={agent.__name__}:grade", "--reward-processes=2"]
        found["reward", index] = with_user_code(index, arguments)
    for index in range(3 if episodes else 0):
        arguments = ["episode", *shared, f"--agent={agent.__name__}:solve", "--max-episodes=32"]
        found["episode", index] = with_user_code(index, arguments)
    for index in range(actors.PRODUCERS):
        found["produce", index] = forked(actors.main, actors.produce, url, folder, index, lease)
    for rank in range(actors.RANKS):
        found["train", rank] = forked(actors.main, actors.train, url, folder, rank, RANK_LEASES * lease)
    if not model:
        found["publish", 0] = forked(policy.publish, url, folder)
    return found


class Fleet:
    """The run's workers, producers, ranks and publisher, as child processes that share one log."""

    def __init__(self, url, folder, model, lease, workload, services):
        self._services = services
        self.conditions = Conditions(folder)
        self.log = (folder / "log").open("a")
        self._launchers = launchers(url, folder, model, lease, self.log, workload.episodes, services)
        self._folder = folder
        self._lease = lease
        self._all_ranks = self._ranks = 1 if workload.paced else actors.RANKS
        self._children = {}
        self._lasting = {}  # by fault, the task that ends it
        self._held = None  # the fault that does not end by itself
        self._victims = {}  # by fault, the name of the last process that it was aimed at
        (folder / "weights").mkdir()
        self._mount_store("weights")

    async def run(self):
        """Start every process, and restart each one that exits, until cancelled."""
        with self.log:
            try:
                while True:
                    exited = [name for name, child in self._children.items() if child.status is not None]
                    for name in exited:
                        self._children.pop(name).kill()
                    if any(role == "train" for role, _ in exited):
                        self._restart_trainer(self._ranks)
                    for name in self._wanted():
                        is_kept_down = self._held in (f"kill {name[0]}", f"terminate {name[0]}")
                        if name not in self._children and not is_kept_down:
                            self._children[name] = self._launchers[name]()
                    await asyncio.sleep(0.05)
            finally:
                for task in self._lasting.values():
                    task.cancel()
                for child in self._children.values():
                    child.kill()

    def lasts(self, fault):
        """True while this fault has begun and is not over."""
        return fault in self._lasting and not self._lasting[fault].done()

    async def wait_until_all_up(self):
        for role in {role for role, _ in self._launchers} - {"produce"}:
            await self.wait_until_up(role)

    async def wait_until_up(self, role):
        """Wait until every process of this role has joined the run, and none is frozen.

        The ranks, the publisher and the stub's generate workers say so. Any other worker's log does.
        """

        def has_joined(name):
            child = self._children.get(name)
            if not child or child.status is not None:
                return False
            if role in ("reward", "reference", "episode"):
                return re.search(rf"-{child.pid}-\w+ has joined", (self._folder / "log").read_text())
            return self.conditions.holds(f"joined {child.pid}")

        await until(
            lambda: all(map(has_joined, self._wanted(role))) and not self.lasts(f"freeze {role}"), 120
        )

    @asynccontextmanager
    async def one_rank(self):
        """Resume the trainer with one rank for the block and a while after it, and then with all again."""
        if self._all_ranks == 1:
            yield
            return
        if self.lasts("one rank"):
            self._lasting["one rank"].cancel()
        else:
            self._restart_trainer(1)
        await self.wait_until_up("train")
        yield
        self._end_after(CONDITION_LEASES, "one rank", lambda: self._restart_trainer(self._all_ranks))

    @asynccontextmanager
    async def hold(self, fault, rng, *, everyone=False):
        """Make a fault last exactly for the block. With `everyone`, all processes of its role get its signal.

        Yields a function that returns the pid of the one process that it has hit, if there is one yet.
        """
        action, role = fault.split()
        await self.wait_until_all_up()

        def victim():
            sick = (name for name in self._wanted(role) if self.conditions.holds(f"{fault} {name[1]}"))
            name = next(sick, self._victims.get(fault))
            return self._children[name].pid if name in self._children else pids.get(name)

        pids = {name: child.pid for name, child in self._children.items()}
        self._held = fault
        if everyone:
            for name in self._wanted(role):
                self._signal(fault, self._children[name], SIGNALS[action])
        else:
            await self.inject(fault, rng)
        yield victim
        self._held = None
        await until(lambda: not self.lasts(fault))

    async def inject(self, fault, rng):
        """Begin a fault, once the last one of its kind is over. It hits a random process of its role."""
        action, target = fault.split()
        if self.lasts(fault):
            await self._lasting[fault]
        if fault == "unmount store":
            self._mount_store("nowhere")
            self._end_after(CONDITION_LEASES, fault, lambda: self._mount_store("weights"))
            return
        if service := self._services.get(target):
            name, value = ("is_down", True) if action == "stop" else ("rate", RATE_LIMIT)
            setattr(service, name, value)
            refusals = partial(service.answers.get, "reset" if action == "stop" else 429)
            self._end_after(CONDITION_LEASES, fault, lambda: setattr(service, name, None), refusals)
            return
        condition = fault
        if action in SIGNALS or action == "slow":
            name = await self._busy_episode_worker(rng) if target == "episode" else None
            name = name or rng.choice(self._wanted(target))
            child = await until(lambda: self._children.get(name))
            condition = f"{fault} {name[1]}"
            self._victims[fault] = name
        if action in SIGNALS:
            self._signal(fault, child, SIGNALS[action])
            return
        hits = (lambda: self.conditions.hits()[fault]) if action == "sicken" else None
        self.conditions.set(condition)
        if action == "slow":  # it starts anew, as a worker that was fast a moment ago counts as fast
            self._signal(fault, child, signal.SIGKILL)
            await self.wait_until_up(target)
        self._end_after(CONDITION_LEASES, fault, lambda: self.conditions.clear(condition), hits)

    async def _busy_episode_worker(self, rng):
        """Return the name of a worker that is in the middle of an episode, or None if none gets there."""
        names = {f"busy episode {name[1]}": name for name in self._wanted("episode")}
        for condition in names:
            self.conditions.clear(condition)
        with suppress(TimeoutError):
            busy = await until(lambda: list(filter(self.conditions.holds, names)), RANK_LEASES * self._lease)
            return names[rng.choice(busy)]

    def _wanted(self, role=None):
        """Return the names of the processes that should be running, or of those with this role."""
        left_out = [("train", rank) for rank in range(self._ranks, actors.RANKS)]
        return [name for name in self._launchers if name not in left_out and role in (None, name[0])]

    def _signal(self, fault, child, number):
        """Signal a process. A frozen worker resumes after its lease has expired."""
        if child.status is None:
            with suppress(ProcessLookupError):
                os.kill(child.pid, number)
        if number == signal.SIGSTOP:
            self._end_after(FREEZE_LEASES, fault, lambda: self._signal(fault, child, signal.SIGCONT))
        elif number != signal.SIGCONT:
            self.conditions.clear(f"joined {child.pid}")

    def _end_after(self, leases, fault, end, count_hits=None):
        """End a fault after so many leases. With `count_hits`, it lasts longer while it has hit nothing."""
        before = count_hits and count_hits()

        async def wait_and_end():
            if self._held == fault:
                await until(lambda: self._held != fault, None)
            else:
                await asyncio.sleep(leases * self._lease)
                with suppress(TimeoutError):
                    await until(lambda: not count_hits or count_hits() != before, 4 * leases * self._lease)
            end()

        self._lasting[fault] = asyncio.create_task(wait_and_end())

    def _mount_store(self, name):
        """Point the store's path at a folder. If that does not exist, every read and write fails."""
        link = self._folder / "link"
        link.symlink_to(name)
        link.replace(self._folder / "store")

    def _restart_trainer(self, ranks):
        """Kill every rank, as torchrun does when one dies. `run` resumes `ranks` of them from all states."""
        for name in [name for name in self._children if name[0] == "train"]:
            self._children.pop(name).kill()
        saved = [actors.checkpoint(self._folder, rank)["state"] for rank in range(actors.RANKS)]
        resumed = read_json(self._folder / "states", [])
        states = [state for state in saved if state]
        # These ranks checkpoint one by one. Until all have, the states that they resumed from still count.
        if any(state is None or state in resumed for state in saved[: self._ranks]):
            states += [state for state in resumed if state not in states]
        write_json(self._folder / "states", states)
        self._ranks = ranks
