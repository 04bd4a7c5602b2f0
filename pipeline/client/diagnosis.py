"""Says what is wrong with a run and where its time goes, from one snapshot.

Workers, trainers and publishers time their own work and report it with their heartbeats, so nothing here
needs an earlier reading or the history. A pause counts as a stall only when it is far longer than any that
the run has shown, or that its timeouts allow. Until then `summary` says how long it has lasted.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from pipeline.client.commands import advise, advise_worker
from pipeline.protocol.stages import Stage, is_group_stage
from pipeline.protocol.status import FAILING_FROM, Problem, ProblemKind, TrainerInfo, WorkerInfo
from pipeline.streams.status import ConsumerSnapshot, Info, QueueSnapshot, RunSnapshot
from pipeline.streams.transport.connection import Connection

Worker = ConsumerSnapshot[WorkerInfo]

_STALL_SECONDS = 120.0  # the least, for a worker
_PATIENT_SECONDS = 1800.0  # the least, for a trainer's step, and for loading a model or a version
_RHYTHM = 3  # a stall lasts this many times the longest pause so far
_NOTICED_SECONDS = 10.0  # a pause from which the summary mentions it
_RECENT_LEASES = 10  # for which a problem that is over is still shown: 5 minutes by default
_FULL_SHARE = 0.98  # of `maxmemory`; a full Redis that is being drained hovers just below it
_MAX_NAMES = 3


def unreachable(connection: Connection, error: Exception) -> Problem:
    """Return the problem to show when a run's status cannot be read."""
    text = f"Redis cannot be reached, so nothing is known of the run ({str(error) or 'no answer'})."
    return _problem("redis_unreachable", text, advise(connection, "Try again", "status"))


class Diagnosis:
    """Judges a snapshot that was read `in_full`. `memory_share` is Redis's use of its `maxmemory`."""

    def __init__(self, connection: Connection, snapshot: RunSnapshot, memory_share: float) -> None:
        self._connection = connection
        self._run = snapshot
        self._memory_share = memory_share
        self._trainers = [trainer.info for trainer in snapshot.results.live]
        self._held_back = sum(queue.held_back for queue in snapshot.stages.values())
        self._for_trainer = self._held_back + snapshot.results.waiting  # the groups that wait for one
        self._active = {
            name: queue for name, queue in snapshot.stages.items() if queue.length > queue.held_back
        }
        self._recent_seconds = _RECENT_LEASES * (
            max((one.lease for one in snapshot.workers()), default=0) or 30
        )
        self._trainer_wait = max((one.waiting_seconds for one in self._trainers), default=0.0)

    def problems(self) -> list[Problem]:
        """Return all that is wrong, the gravest first."""
        found = [*self._of_redis(), *self._of_trainers(), *self._of_publishers(), *self._of_producers()]
        for stage, queue in self._run.stages.items():
            found += self._of_stage(stage, queue)
        if dead := self._run.dead:
            text = f"The run has {_count(dead, 'dead letter')}, from jobs that kept killing their workers."
            advice = advise(self._connection, "To see which", "dead", "list")
            found.append(_problem("dead_letters", text, advice))
        return sorted(found, key=lambda problem: get_args(ProblemKind).index(problem.kind))

    def summary(self) -> str:
        """Say what the run is doing, which holds whether or not that is a problem."""
        sentences = [
            f"A {stage} worker began to load {duration(queue.loading_seconds)} ago."
            for stage, queue in self._run.stages.items()
            if queue.loading_seconds is not None and not queue.live
        ]
        still = {stage: self.still_seconds(stage) for stage in self._active}
        for stage, seconds in still.items():
            if seconds >= _NOTICED_SECONDS and is_group_stage(stage):
                sentences.append(
                    f"At {stage}, no token has come and no job has ended for {duration(seconds)}."
                )
        if any(self._active[stage].live and seconds < _NOTICED_SECONDS for stage, seconds in still.items()):
            sentences.insert(0, "Work is moving.")
        if self._for_trainer and not self._trainers:
            sentences.append(self._describe_absence())
        elif self._for_trainer and not self._trainer_wait:
            sentences.append(self._describe_step())
        elif self._trainer_wait >= _NOTICED_SECONDS:
            sentences.append(f"The trainer has waited {duration(self._trainer_wait)} for its batch.")
        if not self._active and not self._for_trainer:
            sentences.append("No job is queued.")
        return " ".join(sentences) or "Jobs are queued."

    def still_seconds(self, stage: str) -> float:
        """Return for how long a stage has had jobs to do, and none of its workers has shown any work."""
        queue = self._run.stages[stage]
        if stage not in self._active:
            return 0.0
        if queue.length > queue.waiting:
            seconds = min(_held_still(worker.info) for worker in queue.live if worker.held)
        else:
            # Pacing may have held the jobs back until the trainer asked for them.
            is_paced = self._run.paced and Stage.parse(stage).paced
            waited = min(queue.oldest_seconds, self._trainer_wait if is_paced else math.inf)
            seconds = min([waited, *(worker.info.still_seconds for worker in queue.live)])
        called = Stage.parse(stage).calls
        return min(seconds, self.still_seconds(called)) if called in self._active else seconds

    def wait_share(self) -> float | None:
        """Return the share of their recent time that the trainers waited for batches, once they had one."""
        shares = [one.wait_share for one in self._trainers if one.wait_share is not None]
        return sum(shares) / len(shares) if shares else None

    def bottleneck(self) -> str | None:
        """Return where the time goes: `trainer`, or else the stage in which a job spends longest."""
        share = self.wait_share()
        trainer_waits = share is not None and share > 0.5
        if self._for_trainer and not trainer_waits and (share is not None or not self._active):
            return "trainer"
        # Between two steps of a paced run the stages are empty, and their last jobs tell.
        stages = self._run.stages if trainer_waits and (self._active or self._for_trainer) else self._active
        seconds = {name: time for name, queue in stages.items() if (time := _seconds_in(queue))}
        for name in list(seconds):  # an episode's time is that of its turns, if those have to wait
            called = Stage.parse(name).calls
            if called in seconds and stages[called].waiting and stages[name].live:
                del seconds[name]
        return max(seconds, key=lambda name: seconds[name], default=None)

    def _of_redis(self) -> Iterator[Problem]:
        if self._memory_share >= _FULL_SHARE:
            text = "Redis is full, so `submit` waits. Raise its maxmemory, or delete a finished run."
            yield self._watched("redis_full", text)
        if (lost := self._run.data_lost_seconds) is not None and lost < self._recent_seconds:
            text = (
                f"Redis was found to have lost data {duration(lost)} ago. Open clients send their jobs "
                "again; those of a client that has closed must be submitted anew."
            )
            yield self._watched("redis_lost_data", text)
        consumers = [*self._run.workers(), *self._trainers]
        outages = [one.outage_seconds for one in consumers if one.outage_seconds is not None]
        if recent := [seconds for seconds in outages if seconds < self._recent_seconds]:
            text = (
                f"Redis restarted, was cut off or was very slow {duration(min(recent))} ago, "
                f"for {len(recent):,} of the {len(consumers):,} workers and trainers."
            )
            yield self._watched("redis_interrupted", text)

    def _of_trainers(self) -> Iterator[Problem]:
        results = self._run.results
        if not self._trainers:
            if self._for_trainer and (self._held_back or self._run.has_had_trainer):
                text = self._describe_absence()
                if results.silent:
                    heard = duration(min(one.heard_seconds for one in results.silent))
                    text += f" The last was heard {heard} ago."
                yield self._watched("trainer_gone", f"{text} Start it again, from its checkpoint.")
            return
        newest = min(one.age_seconds for one in self._trainers)  # a later one has replaced the silent one
        if ranks := [one for one in _lately_silent(results) if one.heard_seconds < newest]:
            heard = duration(min(one.heard_seconds for one in ranks))
            text = f"Trainer {_names(ranks)} was killed, frozen or cut off, and last heard {heard} ago."
            yield self._watched("trainer_gone", text)
        # Stages that work while pacing holds the groups back do so for the trainer, as in an evaluation.
        evaluates = self._held_back and self._active
        if self._for_trainer and not evaluates and all(map(_is_overdue, self._trainers)):
            yield self._watched("trainer_stalled", f"{self._describe_step()} It may hang.")

    def _describe_absence(self) -> str:
        return f"No trainer is connected, with {_count(self._for_trainer, 'group')} waiting for one."

    def _describe_step(self) -> str:
        busy = min(one.busy_seconds for one in self._trainers)
        longest = max(one.longest_step_seconds for one in self._trainers)
        groups = _count(self._for_trainer, "group")
        text = f"The trainer has not asked for a batch for {duration(busy)}, with {groups}"
        if busy > max(longest, _NOTICED_SECONDS) and longest >= 1:
            return f"{text} waiting; its longest step before took {duration(longest)}."
        return f"{text} waiting."

    def _of_publishers(self) -> Iterator[Problem]:
        for name, _, info in self._run.publishers:
            if info.problem:
                kind: ProblemKind = "weights_unavailable" if info.failed else "weight_store"
                yield self._watched(kind, f"Publisher {name}: {info.problem}.")
        waiting = [one for one in self._run.workers("generate") if one.problem_kind == "waiting"]
        if self._run.publisher_silent and waiting:
            text = "The publisher was killed, frozen or cut off, and jobs wait for a version from it."
            yield self._watched("publisher_gone", f"{text} Start the trainer again.")

    def _of_producers(self) -> Iterator[Problem]:
        leases = self._run.producer_leases
        # Beside a live producer, one that went silent long ago has probably been replaced.
        oldest = -self._recent_seconds if any(left > 0 for left in leases) else -math.inf
        silent = [left for left in leases if oldest < left <= 0]
        # A trainer's step may block its own producer, which then needs a moment to be heard again.
        starves = any(one.waiting_seconds > min(one.lease, 5) for one in self._trainers)
        if silent and starves and not self._run.unconsumed:
            text = (
                "The trainer waits, no job is queued, and a producer that did not close has been silent for "
                f"over {duration(-max(silent))}. Start it again."
            )
            yield self._watched("producer_gone", text)

    def _of_stage(self, stage: str, queue: QueueSnapshot[WorkerInfo]) -> Iterator[Problem]:
        start_one = advise_worker(self._connection, stage, self._run.roster)
        callers = [one for name, one in self._active.items() if Stage.parse(name).calls == stage]
        jobs = queue.length or sum(caller.length for caller in callers)
        is_loading = queue.loading_seconds is not None and queue.loading_seconds < _PATIENT_SECONDS
        if all(worker.info.refusing for worker in queue.live):
            if jobs and not is_loading:
                text = f"No {stage} worker serves, with {_count(jobs, 'job')} waiting for one."
                yield _problem("no_worker", text, start_one, stage)
        elif is_group_stage(stage) and (stall := self._describe_stall(stage, queue)):
            yield self._watched("stalled", stall, stage)

        if silent := _lately_silent(queue):
            heard = duration(min(one.heard_seconds for one in silent))
            text = f"{_workers(stage, silent)}: killed, frozen or cut off, and last heard {heard} ago."
            yield _problem("worker_silent", f"{text} It may need replacing.", start_one, stage)
        if error := _common_failure(queue.live, self._recent_seconds):
            yield self._watched("jobs_failing", f"The latest jobs at {stage} have all failed: {error}", stage)
        for kind in get_args(ProblemKind):
            if workers := [one for one in queue.live if _reported_kind(one.info) == kind]:
                [(commonest, _)] = Counter(one.info.problem for one in workers).most_common(1)
                yield self._watched(kind, f"{_workers(stage, workers)}: {commonest}", stage)

    def _describe_stall(self, stage: str, queue: QueueSnapshot[WorkerInfo]) -> str | None:
        """Say so if workers hold jobs and show no work, or if none takes the jobs that wait."""
        if Stage.parse(stage).calls in self._active:  # it waits for that stage, which is judged by itself
            return None
        if busy := [worker for worker in queue.live if worker.held]:
            stalled = [one for one in busy if _held_still(one.info) > _stall_limit(one.info)]
            if not stalled:
                return None
            jobs = _count(sum(one.held for one in stalled), "job")
            still = min(one.info.still_seconds for one in stalled)
            said = next((f" It says: {one.info.problem}" for one in stalled if one.info.problem), "")
            text = f"no token has come and no job has ended for {duration(still)}, with {jobs} held."
            return f"{_workers(stage, stalled)}: {text}{said}"

        if any(one.info.problem_kind == "service_away" for one in queue.live):  # the jobs wait for that
            return None
        still = self.still_seconds(stage)
        if Stage.parse(stage).paced:  # pacing may wait for a group at any stage
            if any(one.length > one.waiting for one in self._run.stages.values()):
                return None
            if queue.length and not self._active:  # all are held back, though the trainer may ask for more
                still = min([self._trainer_wait, *(one.still_seconds for one in self._run.workers())])
        awaits_version = any(
            one.version not in (None, self._run.version) for one in self._run.workers("generate")
        )
        is_loading = awaits_version or any(one.info.starting for one in queue.live)
        if still <= (_PATIENT_SECONDS if is_loading else _STALL_SECONDS):
            return None
        return f"No {stage} worker has taken a job for {duration(still)}, with {queue.length:,} waiting."

    def _watched(self, kind: ProblemKind, text: str, stage: str | None = None) -> Problem:
        """Return a problem that no command of ours mends."""
        return _problem(kind, text, advise(self._connection, "To follow it", "status", "--watch"), stage)


def _problem(kind: ProblemKind, text: str, advice: tuple[str, str], stage: str | None = None) -> Problem:
    purpose, command = advice
    return Problem(kind=kind, text=f"{text.rstrip('.')}. {purpose}", command=command, stage=stage)


def _lately_silent(queue: QueueSnapshot[Info]) -> list[ConsumerSnapshot[Info]]:
    return [one for one in queue.silent if -one.lease_left < _RECENT_LEASES * one.info.lease]


def _reported_kind(info: WorkerInfo) -> ProblemKind | None:
    if not info.problem or info.problem_kind == "waiting":
        return None
    return info.problem_kind or "worker_sick"


def _held_still(info: WorkerInfo) -> float:
    return 0.0 if info.idle else info.still_seconds


def _stall_limit(info: WorkerInfo) -> float:
    is_loading = info.starting or info.reading is not None or info.problem_kind == "waiting"
    least = _PATIENT_SECONDS if is_loading else _STALL_SECONDS
    return max(least, _RHYTHM * info.longest_pause_seconds, info.allowed_pause_seconds)


def _is_overdue(trainer: TrainerInfo) -> bool:
    return trainer.busy_seconds > max(_PATIENT_SECONDS, _RHYTHM * trainer.longest_step_seconds)


def _common_failure(workers: Sequence[Worker], recent_seconds: float) -> str | None:
    """Return the last error, if several jobs have failed lately and no worker has completed one since."""
    successes = [
        one.info.succeeded_seconds + one.heard_seconds
        for one in workers
        if one.info.succeeded_seconds is not None
    ]
    since = min(successes, default=math.inf)
    failures = sorted(
        (ago + one.heard_seconds, one.info.last_error)
        for one in workers
        for ago in one.info.failed_seconds
        if ago + one.heard_seconds < since
    )
    return failures[0][1] if len(failures) >= FAILING_FROM and failures[0][0] < recent_seconds else None


def _seconds_in(queue: QueueSnapshot[WorkerInfo]) -> float:
    """Estimate how long a job that comes to a stage now will be there, waiting and running."""
    waiting = queue.waiting - queue.held_back
    if waiting and queue.unserved:
        return math.inf
    rate = sum(worker.info.jobs_per_second for worker in queue.live)
    wait = 0.0 if not waiting else waiting / rate if rate else queue.oldest_seconds
    return wait + sum(worker.info.job_seconds for worker in queue.live) / (len(queue.live) or 1)


def _workers(stage: str, workers: Sequence[Worker]) -> str:
    if len(workers) == 1:
        return f"The {stage} worker {_names(workers)}"
    return f"{len(workers):,} {stage} workers ({_names(workers)})"


def _names(consumers: Sequence[ConsumerSnapshot[Info]]) -> str:
    names = sorted(one.name for one in consumers)
    return ", ".join(names[:_MAX_NAMES]) + (" and others" if len(names) > _MAX_NAMES else "")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """Write a length of time for a sentence."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"
