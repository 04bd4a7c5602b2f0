"""What holds up an on-policy step: a slow worker, and a group's longest sample."""

import asyncio
import itertools
import os
import statistics
import sys
import time

from benchmarks.harness import MODEL, RUN, Line, fleet
from pipeline import Sampling
from pipeline.config import WorkerConfig
from pipeline.streams.transport.connection import Connection
from pipeline.streams.versions import Announcement, VersionRegistry
from workers.engine.samples import rng_keys
from workers.engine.stub import token_at

_STUB = WorkerConfig(role="generate", engine="stub", step_seconds=0.02)
_GROUPS = 64
_SLOWDOWN = 20


def slowdown(measure, ours, peer, error=None):
    return Line(measure, f"{ours:.2f} s", f"{peer:.2f} s", f"{ours / peer:.2f}x", error)


def stub_samples(prompt, sampling):
    """Return the token ids that the stub engine must draw for each sample of a job."""
    samples = []
    for key in rng_keys(sampling.seed, prompt, range(sampling.n)):
        samples.append([])
        for position in range(sampling.max_tokens):
            samples[-1].append(token_at(key, position))
            if samples[-1][-1] in sampling.stop_token_ids:
                break
    return samples


def is_right(group, version):
    """True if a group has the stub's tokens, all drawn from this policy version."""
    versions = {span.version for sample in group.samples for span in sample.versions}
    tokens = [sample.token_ids for sample in group.samples]
    return versions == {version} and tokens == stub_samples(group.prompt_ids, group.sampling)


async def on_policy_steps(workers, steps):
    """Return the seconds that each step waited for its batch, and whether every group was right."""
    seconds, right = [], True
    async with fleet(*workers) as pipe, Connection(pipe.url, RUN) as connection:
        results = pipe.results(groups=_GROUPS, max_staleness=0)
        for version in range(steps):
            sampling = Sampling(n=8, max_tokens=100, seed=version)
            began = time.perf_counter()
            await asyncio.gather(*(pipe.submit([number], sampling) for number in range(_GROUPS)))
            batch = await anext(results)
            seconds.append(time.perf_counter() - began)
            print(f"  {len(workers)} workers, step {version + 1}: {seconds[-1]:.2f} s", file=sys.stderr)
            right &= len(batch.groups) == _GROUPS and all(is_right(one, version) for one in batch.groups)
            await batch.commit()
            following = Announcement(version=version + 1, base=version + 1, url="", digest="")
            await VersionRegistry(connection).announce(following)
    return seconds, right


async def stragglers(options):
    """Three workers and a slow one, against the three alone. The first step knows no speeds yet."""
    slow = _STUB.replace(step_seconds=_SLOWDOWN * _STUB.step_seconds)
    alone, alone_right = await on_policy_steps([_STUB] * 3, 1 + options.rounds)
    mixed, mixed_right = await on_policy_steps([_STUB] * 3 + [slow], 1 + options.rounds)
    error = None if alone_right and mixed_right else "a batch lacks groups, or has wrong tokens or versions"
    measure = f"on-policy step with a fourth worker that is {_SLOWDOWN} times slower, against without"
    yield slowdown(f"First {measure}", mixed[0], alone[0], error)
    yield slowdown(f"Later {measure}", statistics.median(mixed[1:]), statistics.median(alone[1:]))


def long_tailed_stub_jobs(count):
    """Return jobs of 16 samples whose longest is at least three times as long as any other."""

    def is_long_tailed(job):
        *_, second, longest = sorted(map(len, stub_samples(*job)))
        return longest >= 3 * second

    sampling = Sampling(n=16, max_tokens=400, seed=0, stop_token_ids=list(b"ab"))
    jobs = (([number], sampling) for number in itertools.count())
    return list(itertools.islice(filter(is_long_tailed, jobs), count))


async def whole_and_apart(pipe, jobs, rounds):
    """Return the median seconds for these groups, and for samples of the same lengths as jobs of their own.

    The second is the best case of spreading a group over workers: any worker may take any sample.
    """

    async def timed(jobs):
        began = time.perf_counter()
        groups = await asyncio.gather(*(pipe.generate(*job) for job in jobs))
        return time.perf_counter() - began, groups

    _, groups = await timed(jobs)
    samples = [
        (group.prompt_ids, Sampling(max_tokens=len(sample.token_ids), ignore_eos=True))
        for group in groups
        for sample in group.samples
    ]
    lengths = [sampling.max_tokens for _, sampling in samples]
    print(f"  lengths: median {statistics.median(lengths):.0f}, longest {max(lengths)}", file=sys.stderr)
    found = [((await timed(jobs))[0], (await timed(samples))[0]) for _ in range(rounds)]
    return map(statistics.median, zip(*found, strict=True))


async def long_tail(options):
    """Groups that each stay on one worker, against their samples spread over all workers."""
    measure = "long-tailed groups of 16 against their samples as separate jobs"
    jobs = long_tailed_stub_jobs(_GROUPS)
    async with fleet(*[_STUB.replace(max_sequences=64)] * 4) as pipe:
        for count in (4, _GROUPS):
            times = await whole_and_apart(pipe, jobs[:count], options.rounds)
            yield slowdown(f"{count} {measure}, 4 stub workers", *times)
    native = WorkerConfig(role="generate", model=MODEL, threads=1)
    sampling = Sampling(n=16, max_tokens=200, seed=0, stop=[" and", " of", " to"])
    async with fleet(native, native, cores=sorted(os.sched_getaffinity(0))) as pipe:
        for count in (3, 8):
            jobs = [(f"Fact {number} about rivers is that", sampling) for number in range(count)]
            times = await whole_and_apart(pipe, jobs, options.rounds)
            yield slowdown(f"{count} {measure}, 2 native workers", *times)
