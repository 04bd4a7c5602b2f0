"""A run's status as Prometheus metrics. It is read from Redis, so any one gateway reports the whole run."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import get_args

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from pipeline.client.admin import run_status
from pipeline.client.diagnosis import unreachable
from pipeline.gateway.handlers import Gateway
from pipeline.protocol.errors import RedisUnavailable
from pipeline.protocol.status import Problem, ProblemKind, RunStatus, StageStatus, WorkerStatus

_READ_SECONDS = 8  # Prometheus gives up after 10, and would then not hear that Redis is away


async def metrics(gateway: Gateway, _: Request) -> Response:
    """Report the run's status in Prometheus's text format."""
    connection = gateway.client.connection
    try:
        async with asyncio.timeout(_READ_SECONDS):
            status = await run_status(connection)
        collectors = [_StatusCollector(status), _ProblemCollector(connection.run, status.diagnosis)]
    except (RedisUnavailable, TimeoutError) as error:
        collectors = [_ProblemCollector(connection.run, [unreachable(connection, error)])]
    return Response(b"".join(map(generate_latest, collectors)), media_type=CONTENT_TYPE_LATEST)


class _ProblemCollector(Collector):
    """Counts a run's problems by kind. Every kind has a sample, so that an alert sees it rise from 0."""

    def __init__(self, run: str, problems: list[Problem]) -> None:
        self._run = run
        self._counts = Counter(problem.kind for problem in problems)

    def collect(self) -> Iterator[Metric]:
        family = GaugeMetricFamily("rollstream_problems", "What is wrong, by kind.", labels=["run", "kind"])
        for kind in get_args(ProblemKind):
            family.add_metric([self._run, kind], self._counts[kind])
        yield family


class _StatusCollector(Collector):
    """Turns one `RunStatus` into metrics. A value that is unknown gets no sample."""

    def __init__(self, status: RunStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        yield from self._stage_metrics()
        yield from self._worker_metrics()
        yield from self._run_metrics()
        yield from self._vllm_metrics()

    def _stage_metrics(self) -> Iterator[Metric]:
        def metric(name: str, description: str, value: Callable[[StageStatus], float]) -> Metric:
            values = {label: value(stage) for label, stage in self._status.stages.items()}
            return self._labelled(f"rollstream_stage_{name}", description, "stage", values)

        yield metric("backlog", "Jobs that wait for a worker.", lambda stage: stage.backlog)
        yield metric("running", "Jobs that workers hold.", lambda stage: stage.running)
        yield metric("workers", "Live workers.", lambda stage: stage.workers)
        yield metric("oldest_seconds", "The age of the oldest job.", lambda stage: stage.oldest_seconds)
        yield metric("still_seconds", "With jobs to do, and no work.", lambda stage: stage.still_seconds)
        yield metric("finished_total", "Jobs that finished.", lambda stage: stage.finished)
        yield metric("failed_total", "Jobs that failed.", lambda stage: stage.failed)

    def _worker_metrics(self) -> Iterator[Metric]:
        def metric(name: str, description: str, value: Callable[[WorkerStatus], float | None]) -> Metric:
            values = {worker.name: value(worker) for worker in self._status.workers}
            return self._labelled(f"rollstream_worker_{name}", description, "worker", values)

        yield metric(
            "tokens_per_second",
            "Over the last half minute.",
            lambda worker: worker.reported_tokens_per_second,
        )
        yield metric("cache", "The share of the KV budget in use.", lambda worker: worker.cache)
        yield metric("version", "The policy version held.", lambda worker: worker.version)
        yield metric(
            "reward_errors",
            "Samples that got no reward since the worker started.",
            lambda worker: worker.reward_errors,
        )

    def _run_metrics(self) -> Iterator[Metric]:
        status = self._status
        results = {"waiting": status.results.waiting, "uncommitted": status.results.uncommitted}
        yield self._labelled(
            "rollstream_events_total", "Reclaims, regenerations and failures.", "event", status.counts
        )
        yield self._labelled("rollstream_results", "Results by state.", "state", results)
        yield self._gauge(
            "rollstream_staleness", "Of the latest batch, in versions.", status.results.staleness
        )
        yield self._gauge("rollstream_policy_version", "The latest version.", status.version)
        yield self._gauge("rollstream_dead_letters", "Jobs that kept killing workers.", status.dead_letters)
        yield self._gauge(
            "rollstream_trainer_wait_share", "Of its time, waiting for batches.", status.results.wait_share
        )
        bottleneck = {name: name == status.bottleneck for name in (*status.stages, "trainer")}
        yield self._labelled("rollstream_bottleneck", "1 where the time goes.", "stage", bottleneck)

    def _vllm_metrics(self) -> Iterator[Metric]:
        """Show the generate stage as one vLLM engine. prime-rl sets its concurrency by these.

        The workers share one queue, so their caches count as one. Counters stay apart, since their sum would
        fall when a worker leaves.
        """
        stage = self._status.stages["generate"]
        workers = [worker for worker in self._status.workers if worker.role == "generate"]
        yield self._gauge("vllm:num_requests_running", "Generate jobs that workers hold.", stage.running)
        yield self._gauge("vllm:num_requests_waiting", "Generate jobs that wait for a worker.", stage.backlog)
        tokens = {worker.name: worker.tokens for worker in workers}
        yield self._labelled("vllm:generation_tokens_total", "Tokens sampled.", "worker", tokens)
        preemptions = {worker.name: worker.preemptions for worker in workers}
        yield self._labelled("vllm:num_preemptions_total", "For lack of KV cache.", "worker", preemptions)

        caches = [
            (one.cache_tokens, one.cache or 0) for one in workers if one.cache_tokens and not one.refusing
        ]
        if size := sum(size for size, _ in caches):
            usage = sum(size * share for size, share in caches) / size
            yield self._gauge("vllm:kv_cache_usage_perc", "The share of the KV caches in use.", usage)
            yield self._labelled(
                "vllm:cache_config_info", "Their size.", "kv_cache_size_tokens", {str(size): 1}
            )

    def _labelled(
        self, name: str, description: str, label: str, values: Mapping[str, float | None]
    ) -> Metric:
        """Build a metric with a sample for each value of `label`. A name in `_total` makes it a counter."""
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(name, description, labels=["run", label])
        for key, value in values.items():
            if value is not None:
                family.add_metric([self._status.run, key], value)
        return family

    def _gauge(self, name: str, description: str, value: float | None) -> Metric:
        family = GaugeMetricFamily(name, description, labels=["run"])
        if value is not None:
            family.add_metric([self._status.run], value)
        return family
