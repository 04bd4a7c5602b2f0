"""What must hold after a chaos run: each job was consumed once, with the right result, and Redis is empty."""

import asyncio
import json
from collections import Counter

from pipeline import Group, Sample
from pipeline.client.jobs import make_job
from pipeline.serving.role import JobContext
from tests.chaos import actors
from tests.chaos.agent import reward_of
from tests.support.serving import running, stub_tokens
from workers.engine.stub import ByteTokenizer, logprob_of
from workers.roles.generate import Generate

CLEAN = {"lost": [], "repeated": [], "wrong": [], "failed": [], "left_in_redis": [], "tracebacks": 0}


def keys_with_jobs(client):
    """Return the names of the Redis keys that still hold or count jobs."""
    keys = {key.partition("}:")[2]: key for key in client.keys("rollstream:*")}
    streams = [
        name
        for name, key in keys.items()
        if name.startswith(("stage:", "reply:", "backlog")) and client.xlen(key)
    ]
    jobs = streams + [name for name in keys if name.startswith(("ledger:", "load:", "saved:", "moved:"))]
    # An image with an expiry is the history's, or one whose sender was killed before it sent the job.
    return jobs or [name for name, key in keys.items() if name.startswith("image") and client.ttl(key) == -1]


async def tokens_without_faults(workload, model):
    """Return each job's token ids, as a native engine in this process samples them."""
    from workers.engine.model_runner import ModelRunner
    from workers.engine.native import NativeEngine

    async with running(NativeEngine(ModelRunner(model, "cpu", cache_gib=0.1))) as engine:
        groups = await asyncio.gather(
            *(Generate(engine).handle(make_job(*workload.job(n)), JobContext()) for n in range(workload.jobs))
        )
    return [[sample.token_ids for sample in group.samples] for group in groups]


def check_histories(folder, workload, is_right):
    """List the jobs that are lost, repeated, wrong or failed in the ranks' checkpointed histories.

    A poison job is right only as a dead letter. Also returns how many outcomes each rank had, and how many
    policy versions drew tokens.
    """
    seen = Counter()
    wrong = []
    failed = []
    by_rank = [0] * actors.RANKS
    versions = set()
    for rank in range(actors.RANKS):
        for id, line in actors.history(folder, rank):
            row = json.loads(line)
            seen[id] += 1
            by_rank[rank] += 1
            versions.update(span["version"] for one in row.get("samples", []) for span in one["versions"])
            if int(id) in workload.poison:
                if row.get("error", {}).get("code") != "dead_lettered":
                    wrong.append(id)
            elif "error" in row:
                failed.append((id, row["error"]))
            elif not is_right(row):
                wrong.append(id)
    lost = [id for id in map(str, range(workload.jobs)) if id not in seen]
    repeated = [id for id, count in seen.items() if count > 1]
    verdict = {"lost": lost, "repeated": repeated, "wrong": wrong, "failed": failed}
    return verdict, {"by_rank": by_rank, "versions": len(versions)}


def is_right(row, workload, model, expected_tokens):
    """True if a result has its job's prompt, and the right tokens, logprobs, rewards and version spans."""
    number = int(row["id"])
    prompt, sampling = workload.job(number)
    prompt, seen = as_the_stub_reads(prompt) if isinstance(prompt[0], dict) else (prompt, prompt)
    samples = [Sample(**sample) for sample in row["samples"]]
    lengths = [len(sample.token_ids) for sample in samples]
    if row["prompt_ids"] != prompt or lengths != [sampling.max_tokens] * sampling.n:
        return False
    if not all(map(has_valid_spans, samples)):
        return False
    if any(sample.reward != reward_of(sample.token_ids) for sample in samples):
        return False
    if not model:
        return matches_stub(samples, Group(id=row["id"], prompt_ids=seen, sampling=sampling))
    if [sample.token_ids for sample in samples] != expected_tokens[number]:
        return False
    return all(matches_forward_pass(sample, prompt, model) for sample in samples)


def as_the_stub_reads(chat):
    """Return the ids of a chat with a picture, and those with the picture's key, which decide the tokens."""
    job, tokenizer = make_job(chat), ByteTokenizer()
    ids = tokenizer.encode_prompt(job.prompt, files=job.image_files)
    [span] = tokenizer.images.spans(ids, job.image_files_of(), None)
    return ids, [*ids, *span.key]


def has_valid_spans(sample):
    """True if the version spans cover every token once, with rising versions."""
    versions = [span.version for span in sample.versions]
    starts = [span.start for span in sample.versions]
    ends = [span.end for span in sample.versions]
    return [*starts, len(sample.token_ids)] == [0, *ends] and versions == sorted(set(versions))


def matches_stub(samples, job):
    for sample, token_ids in zip(samples, stub_tokens(job), strict=True):
        logprobs = list(map(logprob_of, token_ids))
        if (sample.token_ids, sample.logprobs, sample.ref_logprobs) != (token_ids, logprobs, logprobs):
            return False
    return True


def matches_forward_pass(sample, prompt, model):
    from tests.support.models import oracle

    expected = oracle(model, prompt, sample.token_ids)
    per_token = zip(expected, sample.logprobs, sample.ref_logprobs, strict=True)
    return all(max(logprobs) - min(logprobs) <= 1e-3 for logprobs in per_token)
