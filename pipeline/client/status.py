"""The state of a run as plain data: what `status` prints and what the metrics count."""

from typing import Any

from pipeline.streams.connection import Connection
from pipeline.streams.survey import Queue, survey


async def describe(connection: Connection) -> dict[str, Any]:
    state = await survey(connection)
    stages = {name: _stage(name, queue, state.counts) for name, queue in state.stages.items()}
    # The stage that needs longest to clear what waits for it.
    delays = {
        name: s["backlog"] / (s["jobs_per_second"] or 1e-9) for name, s in stages.items() if s["backlog"]
    }
    return {
        "run": connection.run,
        "version": state.version,
        "stages": stages,
        "bottleneck": max(delays, key=lambda name: delays[name], default=None),
        "workers": [
            {"name": holder.name, "role": name, "jobs": holder.held, **holder.info}
            for name, queue in state.stages.items()
            for holder in queue.live
        ],
        "results": {
            "waiting": state.results.waiting,
            "uncommitted": state.results.length - state.results.waiting,
            "consumers": len(state.results.live),
            "staleness": max((one.info.get("staleness") or 0 for one in state.results.live), default=None),
        },
        "dead_letters": state.dead,
        "counts": {name: count for name, count in state.counts.items() if ":" not in name},
    }


def _stage(name: str, queue: Queue, counts: dict[str, int]) -> dict[str, Any]:
    return {
        "workers": len(queue.live),
        "backlog": queue.waiting,
        "running": queue.length - queue.waiting,
        "oldest_seconds": queue.oldest_seconds,
        "jobs_per_second": sum(holder.info.get("jobs_per_second", 0) for holder in queue.live),
        "finished": counts.get(f"finished:stage:{name}", 0),
        "failed": counts.get(f"failed:stage:{name}", 0),
    }
