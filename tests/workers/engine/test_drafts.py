"""Drafts change no bit of a sample, and take only the rows that pay."""

import asyncio
import random
from contextlib import aclosing
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from pipeline import Pipeline, Sampling
from pipeline.config import WorkerConfig
from tests.support.engines import generate, native, tokens
from tests.support.models import build, oracle
from tests.support.processes import until
from tests.support.serving import joined, running, serving, state
from workers.cli.build import build_engine
from workers.engine import drafts
from workers.engine.drafts import Drafter, NgramIndex
from workers.engine.protocol import EngineRequest, ModelInput, TokenStream
from workers.engine.sequences import GeneratingSequence
from workers.model.backends.cpu.kernels import load_kernels
from workers.roles.generate import Generate

SMALL = {"num_hidden_layers": 1, "vocab_size": 12}  # so few tokens that many drafts come true
LONG = {"n": 3, "max_tokens": 50, "ignore_eos": True, "temperature": 0.5}


@pytest.fixture
def free_rows(monkeypatch):
    """Every step takes the same time, so the drafts of a test are always the same."""
    if not load_kernels():
        pytest.skip("no C compiler with OpenMP")
    monkeypatch.setattr(drafts, "time", SimpleNamespace(perf_counter=count().__next__))


def assert_accepted_and_rejected(engine):
    report = engine.report()
    assert 5 < report.accepted_tokens < report.drafted_tokens - 5


def swap_after(engine, num_tokens, weights):
    """Swap in version 1 behind the step that reaches so many tokens."""
    step, swaps = engine._step, []

    async def step_and_swap(scheduled):
        await step(scheduled)
        if engine.report().tokens >= num_tokens and not swaps:
            swaps.append(asyncio.create_task(engine.swap(weights, set(weights), 1)))
            await asyncio.sleep(0)  # it queues for the lock

    engine._step = step_and_swap


async def outputs_of(engine, prompt, sampling, saved, limit=None):
    """Continue each sample from its saved outputs. With `limit`, abort after about so many more."""
    outputs = {index: list(some) for index, some in saved.items()}
    completions = {
        index: [one.sampled.token for one in some]
        for index, some in saved.items()
        if not some or not some[-1].finish_reason
    }
    num_new = 0
    async with aclosing(engine.generate(EngineRequest(ModelInput(prompt), sampling, completions))) as steps:
        async for step in steps:
            for output in step:
                outputs[output.sample_index].append(output)
            if limit and (num_new := num_new + len(step)) >= limit:
                break
    return outputs


def random_job(rng, stops):
    sampling = Sampling(
        n=rng.randint(2, 3),
        max_tokens=rng.randint(30, 40),
        temperature=rng.choice([0, 0.5, 1]),
        top_k=rng.choice([0, 3]),
        top_logprobs=rng.choice([0, 2]),
        ignore_eos=True,
        seed=rng.randrange(100),
        **stops,
    )
    return rng.choices(range(12), k=rng.randint(1, 24)), sampling


@pytest.mark.parametrize("seed", [2, *(pytest.param(i, marks=pytest.mark.slow) for i in range(3, 8))])
async def test_the_same_bits_under_preemption_kills_and_updates(tiny, free_rows, seed):
    rng = random.Random(seed)
    stops = {}, {"stop_token_ids": [rng.randrange(12)]}, {"stop": ["#$", "!!"]}
    name, jobs = tiny(**SMALL), [random_job(rng, one) for one in stops]
    weights = {name: 1.3 * weight for name, weight in build(**SMALL).named_parameters()}

    async def interrupted(engine, prompt, sampling):
        """Stop a job, lose its last tokens as a killed worker does, and resume it."""
        outputs = await outputs_of(engine, prompt, sampling, {i: [] for i in range(sampling.n)}, limit=25)
        return await outputs_of(engine, prompt, sampling, {i: some[:-2] for i, some in outputs.items()})

    async with native(name, tokens=20, step_tokens=rng.choice([12, 64])) as engine, asyncio.timeout(60):
        engine._runner.asynchronous = seed % 2  # steps without drafts are then queued ahead
        swap_after(engine, 60, weights)
        found = await asyncio.gather(*(interrupted(engine, *job) for job in jobs))
        assert_accepted_and_rejected(engine)
        assert (engine.report().preemptions > 0, engine.report().cache, engine.version) == (True, 0, 1)

    async with native(name, drafts=False) as engine:
        for version in 0, 1:
            for job, outputs in zip(jobs, found, strict=True):
                before = {i: [one for one in some if one.version < version] for i, some in outputs.items()}
                expected = await outputs_of(engine, *job, before)
                for index, some in outputs.items():
                    num_sampled = sum(one.version <= version for one in some)
                    assert some[:num_sampled] == expected[index][: None if version else num_sampled]
            await engine.swap(weights, set(weights), 1)
        assert engine.report().drafted_tokens == 0


@pytest.mark.slow
async def test_a_killed_worker_saved_only_verified_tokens(tiny, free_rows, server, run, processes):
    name = tiny(**SMALL, max_position_embeddings=1024)
    sampling = Sampling(n=6, max_tokens=1000, temperature=0.5, top_logprobs=2, ignore_eos=True, seed=1)
    worker = processes.worker(server.url, run, "generate", f"--model={name}", "--lease=1")

    async def has_drafted():
        [info] = (await state(server.url, run))["workers"]
        return info["tokens"] > 1000 and 0 < info["accepted_tokens"] < info["drafted_tokens"]

    await joined(server.url, run, 1)
    async with Pipeline(server.url, run) as pipe:
        job = asyncio.create_task(pipe.generate([5, 6], sampling))
        await until(has_drafted, 120)
        worker.kill()
        config = WorkerConfig(model=name, device="cpu", cache_gib=0.02, drafts=False)
        async with serving(server.url, run, Generate(successor := build_engine(config))):
            resumed = await job
            assert 0 < successor.report().tokens < 6000
            assert resumed.samples == (await pipe.generate([5, 6], sampling)).samples


async def test_kept_keys_are_those_of_the_accepted_tokens(tiny, free_rows):
    weights = {name: 1.3 * weight for name, weight in build(**SMALL).named_parameters()}

    async def sample_with_a_swap(after, **options):
        async with native(tiny(**SMALL), keep_kv=True, **options) as engine:
            swap_after(engine, after, weights)
            return engine, (await generate(engine, [5, 6], **LONG | {"n": 1, "max_tokens": 90})).samples[0]

    engine, drafted = await sample_with_a_swap(40)
    _, plain = await sample_with_a_swap(drafted.versions[0].end, drafts=False)
    assert_accepted_and_rejected(engine)
    assert (drafted, drafted.kept_kv) == (plain, True)


async def test_a_sample_ends_at_the_context_length_and_its_next_turn_finds_its_keys(tiny, free_rows):
    found = []
    for options in {"drafts": False}, {}:
        async with native(tiny(**SMALL, max_position_embeddings=70), **options) as engine:
            group = await generate(engine, [5, 6], **LONG | {"max_tokens": 100})
            sizes, forward = [], engine.model.forward
            engine.model.forward = lambda b, x, sizes=sizes, f=forward: sizes.append(len(x)) or f(b, x)
            later = await generate(engine, [5, 6, *tokens(group)[0][:66]], max_tokens=1)
            found.append((group.samples, later.samples, sizes))
    assert_accepted_and_rejected(engine)
    assert found[0] == found[1]
    assert (len(tokens(group)[0]), sizes) == (68, [4])


@pytest.mark.expect_log("out of memory")
@pytest.mark.parametrize("fault", ["memory", "nan"])
async def test_a_fault_in_a_step_with_drafts_changes_nothing(tiny, free_rows, fault):
    async with native(tiny(**SMALL)) as engine:
        expected, forward, faults = await generate(engine, [5, 6], **LONG), engine.model.forward, []

        def faulty(batch, inputs):
            hidden = forward(batch, inputs).clone()
            if len(inputs) > 8 and not faults:
                faults.append(fault)
                if fault == "memory":
                    raise torch.OutOfMemoryError
                hidden[1:] = torch.nan
            return hidden

        engine.model.forward = faulty
        assert (await generate(engine, [5, 6], **LONG)).samples == expected.samples
        assert faults


async def test_plain_torch_verifies_drafts_too(tiny, free_rows):
    name = tiny("gpt_oss", **SMALL, layer_types=["sliding_attention"])
    async with native(name) as engine:
        group = await generate(engine, [5, 6], **LONG)
        assert_accepted_and_rejected(engine)
    for sample in group.samples:
        assert sample.logprobs == pytest.approx(oracle(name, [5, 6], sample.token_ids, 0.5), abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "options", "drafted"),
    [("llama", {}, True), ("llama", {"drafts": False}, False), ("lfm2", {}, False)],
)
async def test_drafts_are_on_unless_switched_off_or_on_a_hybrid(tiny, free_rows, kind, options, drafted):
    config = WorkerConfig(model=tiny(kind, vocab_size=12), device="cpu", cache_gib=0.01, **options)
    async with running(build_engine(config)) as engine:
        await generate(engine, [5, 6], **LONG | {"max_tokens": 16})
        assert bool(engine.report().draft_acceptance) == drafted


def sequences_of(prompt, n):
    stream, stop = TokenStream(n), SimpleNamespace(max_tokens=10**6, stop_ids=set())
    fork = len(prompt) - 1
    return [
        GeneratingSequence(
            model_input=ModelInput(list(prompt)),
            fork_position=fork,
            next_output=fork,
            max_shared=0,
            sample_index=index,
            sampling=None,
            stream=stream,
            completion=[],
            rng_key=0,
            packed_sampling=b"",
            stop=stop,
        )
        for index in range(n)
    ]


def test_the_index_has_the_prompt_once_and_all_samples_and_prefers_a_longer_match():
    first, second = sequences = sequences_of([1, 2, 3, *range(10, 20)], 2)
    first.token_ids += [4, 2, 5]
    second.token_ids += [6, 7]
    index = NgramIndex(sequences)
    assert (index.update(14), index.predict((*range(30, 40), 6))) == (0, None)
    assert index.update(10) == 6
    found = [index.predict((*range(30, 40), *end)) for end in [(1, 2), (2,), (19, 6), (7,)]]
    assert found == [(3, 2), (5, 1), (7, 2), None]


class Simulation:
    """A drafter on texts that are known in advance, with a clock that a step advances by its cost."""

    def __init__(self, monkeypatch):
        self.now, self.rng = 0.0, random.Random(0)
        monkeypatch.setattr(drafts, "time", SimpleNamespace(perf_counter=lambda: self.now))
        self.drafter = Drafter(enabled=True)

    def speedup(self, cost, *, repeats, n=4, length=600):
        """Decode a group whose text repeats a phrase, or is random, and compare its time with plain steps."""
        sequences, began = sequences_of([0], n), self.now
        period = 20 if repeats else length
        texts = {one: [0, *self.rng.sample(range(10**6), period) * length] for one in sequences}
        with self.drafter.serving(sequences, sequences[0].stream):
            while sequences := [one for one in sequences if len(one.completion) < length]:
                proposed = self.drafter.propose(sequences, 512)
                right = [one for one in proposed if one.tokens[-1] == texts[one.sequence][one.position]]
                for one in sequences + [draft.sequence for draft in right]:
                    one.token_ids.append(texts[one][len(one.token_ids)])
                    one.completion.append(0)
                self.now += cost(len(sequences) + len(proposed)) * self.rng.uniform(0.95, 1.05)
                self.drafter.step_ended(len(sequences), len(proposed), len(right))
        return length * cost(n) / (self.now - began)


def test_drafts_take_the_rows_that_pay_go_when_none_does_and_come_back(monkeypatch):
    simulation = Simulation(monkeypatch)

    def eight_are_free(rows):
        return 1 if rows <= 8 else rows

    assert simulation.speedup(eight_are_free, repeats=True) > 1.6
    assert simulation.speedup(eight_are_free, repeats=False) > 0.98
    assert simulation.speedup(lambda rows: rows**1.5 / 8, repeats=True, length=1000) > 0.97
    assert simulation.speedup(eight_are_free, repeats=True, length=2000) > 1.5


def test_the_indexes_forget_what_exceeds_their_limit(monkeypatch):
    monkeypatch.setattr(drafts, "_MAX_NGRAMS", 100)  # less than one round of the phrases
    assert Simulation(monkeypatch).speedup(lambda _: 1, repeats=True, length=100) < 1.1
    monkeypatch.setattr(drafts, "_MAX_NGRAMS", 1000)
    assert Simulation(monkeypatch).speedup(lambda _: 1, repeats=True, length=100) > 1.5


def test_a_drafter_whose_own_time_does_not_pay_rests(monkeypatch):
    """As on a GPU, where a step that waits for drafts cannot be queued ahead."""
    simulation = Simulation(monkeypatch)
    assert simulation.speedup(lambda _: 1.3 if simulation.drafter.is_awake(4) else 1, repeats=False) > 0.97
