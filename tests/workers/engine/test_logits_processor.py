"""Biases, penalties, min-p, budgets and constraints, against transformers' processors on a plain pass."""

import asyncio
import math

import pytest
import torch
import transformers

from pipeline import InvalidRequest, Sample, Sampling
from pipeline.client.jobs import make_job
from pipeline.protocol.codec import decode, encode
from pipeline.protocol.errors import NonFinite
from pipeline.serving.role import JobContext
from tests.support.engines import generate, native
from tests.support.models import build, ids, oracle, oracle_rows, plain, save
from tests.support.serving import running
from tests.workers.engine.test_drafts import free_rows, outputs_of  # noqa: F401
from tests.workers.text.test_tool_grammar import CHANNEL_CALL, load  # noqa: F401
from workers.engine.grammar import Matcher
from workers.engine.logits_processor import ThinkingBudget
from workers.engine.stub import StubEngine
from workers.engine.transformers import TransformersEngine
from workers.roles.generate import Generate
from workers.text.replies import thinking_after
from workers.text.response_templates import ResponseTemplate

SMALL = {"num_hidden_layers": 1}
EOS = 2
EVERYTHING = {
    "logit_bias": {5: 4.0, 6: 3.5, 7: -100.0, EOS: 5.0},
    "repetition_penalty": 1.3,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.25,
    "min_p": 0.02,
    "min_tokens": 6,
}
THINKS = {
    "start_anchor": "<s>assistant: ",
    "fields": {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {}},
}


def on_transformers(name):
    return running(TransformersEngine(name, "cpu"))


@torch.no_grad()
def real_logprobs(name, prompt, completion, sampling):
    """The logprob of each token under transformers' processors, and OpenAI's formula for its penalties."""
    rows = plain(name)(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    bias = {(token,): value for token, value in (sampling.logit_bias or {0: 0.0}).items()}
    before = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor(bias),
            transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
            transformers.MinNewTokensLengthLogitsProcessor(len(prompt), sampling.min_tokens, EOS),
        ]
    )
    after = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(sampling.temperature or 1.0),
            transformers.MinPLogitsWarper(sampling.min_p),
            transformers.TopKLogitsWarper(sampling.top_k or rows.shape[1]),
            transformers.TopPLogitsWarper(sampling.top_p),
        ]
    )
    for position, row in enumerate(rows):
        context = torch.tensor([prompt + completion[:position]])
        counts = context[0, len(prompt) :].bincount(minlength=len(row))
        penalty = sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
        yield after(context, before(context, row[None]) - penalty)[0].log_softmax(-1)


@pytest.mark.parametrize("start", [native, pytest.param(on_transformers, marks=pytest.mark.slow)])
async def test_each_setting_alone_and_all_in_one_batch(tiny, start):
    name, prompt = tiny(**SMALL), ids(30)
    settings = [{key: value} for key, value in EVERYTHING.items()]
    settings += [{}, {"min_p": 0.7}, EVERYTHING | {"top_k": 5, "top_p": 0.9, "top_logprobs": 2}]
    async with start(name) as engine:
        jobs = [generate(engine, prompt, max_tokens=12, temperature=0.8, **one) for one in settings]
        groups = await asyncio.gather(*jobs)
    for setting, group in zip(settings, groups, strict=True):
        [sample] = group.samples
        assert sample.logprobs == pytest.approx(oracle(name, prompt, sample.token_ids, 0.8), abs=1e-4)
        assert (sample.kept_logmass is None, sample.loss_mask) == (not setting, None)
        rows = real_logprobs(name, prompt, sample.token_ids, group.sampling)
        expected = [row[token].item() for row, token in zip(rows, sample.token_ids, strict=True)]
        kept = sample.kept_logmass or [0] * sample.num_tokens
        assert [a - b for a, b in zip(sample.logprobs, kept, strict=True)] == pytest.approx(
            expected, abs=1e-4
        )
    top = oracle_rows(name, prompt, sample.token_ids, 0.8).topk(2)  # of the last job
    assert sample.top_token_ids == top.indices.tolist()


async def test_greedy_takes_the_best_changed_logit(tiny):
    name, prompt = tiny(**SMALL), ids(30)
    async with native(name) as engine:
        group = await generate(engine, prompt, max_tokens=12, temperature=0, **EVERYTHING)
        [short] = (await generate(engine, prompt, min_tokens=3, logit_bias={EOS: 100})).samples
    [sample] = group.samples
    rows = real_logprobs(name, prompt, sample.token_ids, group.sampling)
    assert (sample.token_ids, sample.kept_logmass) == ([row.argmax() for row in rows], None)
    assert (short.token_ids.index(EOS), short.finish_reason) == (3, "stop")


@pytest.mark.slow
@pytest.mark.parametrize("ahead", [False, True])
async def test_the_same_bits_after_kills_and_preemption_and_beside_drafts(tiny, free_rows, ahead):  # noqa: F811
    name = tiny(**SMALL)
    long = {"n": 2, "max_tokens": 60, "seed": 3}
    jobs = [
        (ids(20), Sampling(**long | EVERYTHING | {"min_tokens": 50})),
        ("<think>", Sampling(**long, thinking_budget=4, regex="[ab]{40}", frequency_penalty=1)),
        (ids(3) * 6, Sampling(**long, temperature=0, ignore_eos=True)),
    ]

    async def interrupted(engine, prompt, sampling):
        outputs = await outputs_of(engine, prompt, sampling, {0: [], 1: []}, limit=14)
        return await outputs_of(engine, prompt, sampling, {i: some[:-2] for i, some in outputs.items()})

    async with native(name, drafts=False) as engine:
        jobs = [(engine.tokenizer.encode(one) if isinstance(one, str) else one, job) for one, job in jobs]
        expected = [await outputs_of(engine, *job, {0: [], 1: []}) for job in jobs]
    async with native(name, tokens=36, step_tokens=16, drafts=not ahead) as engine:
        engine._runner.asynchronous = ahead
        assert await asyncio.gather(*(interrupted(engine, *job) for job in jobs)) == expected
        assert engine.report().preemptions


@pytest.mark.parametrize("budget", [0, 5])
async def test_a_budget_forces_the_closing_tag_without_loss(tiny, budget):
    name, context = tiny(**SMALL), JobContext()
    sampling = Sampling(max_tokens=20, thinking_budget=budget, ignore_eos=True, seed=1)
    async with native(name) as engine:
        role = Generate(engine)
        group = await role.handle(make_job("<think>", sampling), context)
        closer = engine.tokenizer.encode("</think>")
        role.resume(resumed := make_job("<think>", sampling), context.collect())
    [sample] = group.samples
    forced = slice(budget, budget + len(closer))
    assert sample.token_ids[forced] == closer
    assert sample.loss_mask == resumed.samples[0].loss_mask == [1] * budget + [0] * 8 + [1] * (12 - budget)
    assert sample.kept_logmass[forced] == sample.logprobs[forced]
    assert sample.logprobs == pytest.approx(oracle(name, group.prompt_ids, sample.token_ids), abs=1e-4)


@pytest.mark.parametrize(
    ("prompt", "written", "is_forced"),
    [
        ("Hi", "\n<think>0123456789", True),
        ("Hi", "<think>012345678", False),
        ("Hi", "<think>0</think>0123456789", False),
        ("Hi", "Write <think>0123456789", False),
        ("<s>assistant: <think></think>", "<think>0123456789", False),
    ],
)
async def test_a_budget_counts_only_the_thinking(tiny, prompt, written, is_forced):
    async with native(tiny(**SMALL)) as engine:
        engine.tokenizer.use_response_template(ResponseTemplate(THINKS))
        job = make_job(prompt, Sampling(max_tokens=len(written) + 1, thinking_budget=10))
        job.samples = [Sample(token_ids=engine.tokenizer.encode(written), loss_mask=[1] * len(written))]
        [sample] = (await Generate(engine).handle(job, JobContext())).samples
    assert sample.loss_mask[-1] == (not is_forced)


@pytest.mark.parametrize(("thought", "is_forced"), [("0123456789", True), ("0<|end|>", False)])
def test_a_budget_ends_the_message_in_which_gpt_oss_thinks(load, thought, is_forced):  # noqa: F811
    tokenizer, prompt = load("channels")
    budget = ThinkingBudget(tokenizer, thinking_after(tokenizer, prompt), 10)
    forced = []
    for token in tokenizer.encode(f"<|channel|>analysis<|message|>{thought}<|start|>assistant{CHANNEL_CALL}"):
        while (closer := budget.forced) is not None:
            forced.append(closer)
            budget.advance(closer)
        budget.advance(token)
    assert forced == tokenizer.encode("<|end|>") * is_forced


def test_a_schema_holds_only_what_json_can():
    assert Sampling(json_schema={"items": {1: 2}}).json_schema == {"items": {"1": 2}}
    for value in (b"x", float("inf")):
        with pytest.raises(InvalidRequest, match="json_schema"):
            Sampling(json_schema={"const": value})


@pytest.mark.parametrize("ahead", [False, True])
async def test_a_bad_job_fails_alone(tiny, monkeypatch, ahead):
    def advance(matcher, token):
        raise InvalidRequest("regex: too slow")

    monkeypatch.setattr(Matcher, "advance", advance)
    async with native(tiny(**SMALL), drafts=False) as engine:
        engine._runner.asynchronous = ahead
        vocab_size = engine.tokenizer.vocab_size
        bad = {
            "outside the vocabulary": {"logit_bias": {vocab_size: 1}},
            "leave no token": {"min_tokens": 1, "stop_token_ids": list(range(vocab_size))},
            "no known tags": {"thinking_budget": 3},
            "too slow": {"regex": "a+"},
        }
        jobs = [generate(engine, ids(9), max_tokens=9, **one) for one in [{"min_p": 0.1}, *bad.values()]]
        good, *errors = await asyncio.gather(*jobs, return_exceptions=True)
        assert good.samples == (await generate(engine, ids(9), max_tokens=9, min_p=0.1)).samples
        assert (await generate(engine, ids(9), max_tokens=1, thinking_budget=0)).samples[0].loss_mask == [1]
        assert (engine.report().cache, engine.free_slots()) == (0, 1)
    for message, error in zip(bad, errors, strict=True):
        assert isinstance(error, InvalidRequest)
        assert message in str(error)


async def test_nan_is_still_the_fault_of_the_model(tmp_path):
    model = build(**SMALL)
    async with native(save(model, tmp_path), drafts=False) as engine:
        engine._runner.asynchronous = True
        await engine.swap({"model.norm.weight": model.model.norm.weight * math.nan}, {"model.norm.weight"}, 1)
        with pytest.raises(NonFinite):
            await generate(engine, ids(9), regex="a+", **EVERYTHING)


async def test_the_stub_refuses_by_name():
    async with running(StubEngine()) as engine:
        with pytest.raises(InvalidRequest, match="min_p, logit_bias: not supported by the stub"):
            await generate(engine, "Hi", min_p=0.1, logit_bias={1: 1})


def test_the_fields_travel_and_are_checked():
    job = make_job("Hi", Sampling(**EVERYTHING, json_schema={"b": 1, "a": 2}))
    assert decode(encode(job), type(job)).sampling.model_dump_json() == job.sampling.model_dump_json()
    assert not Sampling(logit_bias={}, thinking_budget=-1).processors
    for bad in {"regex": "a", "choices": ["a"]}, {"logit_bias": {-1: 1}}, {"grammar": "a" * 2**21}:
        with pytest.raises(InvalidRequest, match=list(bad)[-1]):
            Sampling(**bad)
