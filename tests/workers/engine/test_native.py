"""The native engine's behaviour, on a tiny model."""

import asyncio
import json
from pathlib import Path

import pytest
import torch

from pipeline import InvalidRequest, NonFinite, PromptTooLong, Sampling
from pipeline.client.jobs import make_job
from pipeline.protocol.errors import CacheTooSmall, Requeue
from pipeline.runtime.tasks import cancel
from pipeline.serving.role import JobContext
from tests.support.engines import generate, native, tokens
from tests.support.models import QUESTION, VOCAB_SIZE, build, ids, oracle, oracle_rows, save
from tests.support.processes import until
from workers.engine.model_thread import StepSize
from workers.engine.protocol import EngineRequest, ModelInput
from workers.roles.reference import Reference


@pytest.fixture
async def engine(tiny):
    async with native(tiny()) as engine:
        yield engine


async def test_a_small_budget_makes_work_wait_and_changes_no_draw(tiny, engine):
    options = {"n": 4, "max_tokens": 40, "ignore_eos": True}
    prompts = [ids(20 + 9 * seed, seed) for seed in range(5)]
    alone = [tokens(await generate(engine, prompt, **options)) for prompt in prompts]
    async with native(tiny(), tokens=160, step_tokens=16) as tight:
        crowded = await asyncio.gather(*(generate(tight, prompt, **options) for prompt in prompts))
        assert tight.report().cache == 0
        with pytest.raises(CacheTooSmall, match="--cache-gib"):
            await generate(tight, ids(150), **options)
    assert list(map(tokens, crowded)) == alone


async def test_seeds_and_prompts_share_no_samples(engine):
    """At this temperature every token is as likely as any other, so only the noise decides."""
    options = {"n": 4, "max_tokens": 12, "ignore_eos": True, "temperature": 1e6}
    groups = [await generate(engine, [id], seed=seed, **options) for seed in (1, 2) for id in (5, 6)]
    assert len({tuple(sample) for group in groups for sample in tokens(group)}) == 16
    assert tokens(await generate(engine, [6], seed=2, **options)) == tokens(groups[-1])


async def test_the_engine_takes_ids_and_yields_the_tokens_that_continue_them(tiny, engine):
    sampling = Sampling(n=2, max_tokens=6, ignore_eos=True, seed=1)
    whole = tokens(await generate(engine, [5, 6], **dict(sampling)))[1]
    request = EngineRequest(ModelInput([5, 6]), sampling, completions={1: whole[:2]})
    outputs = [output async for step in engine.generate(request) for output in step]
    assert [(one.sample_index, one.sampled.token) for one in outputs] == [(1, token) for token in whole[2:]]
    assert [one.finish_reason for one in outputs] == [None, None, None, "length"]
    assert [one.sampled.logprob for one in outputs] == pytest.approx(
        oracle(tiny(), [5, 6], whole)[2:], abs=1e-3
    )
    assert request.completions == {1: whole[:2]}


@pytest.mark.parametrize(("streaming", "sizes"), [(False, [2, 8, 8, 2]), (True, [2] * 10)])
async def test_a_large_batch_hands_over_several_steps_at_once(tiny, monkeypatch, streaming, sizes):
    monkeypatch.setattr("workers.engine.native._SEQUENCES_PER_READ", 0.5)
    sampling = Sampling(n=2, max_tokens=10, ignore_eos=True)
    request = EngineRequest(ModelInput([5, 6]), sampling, {0: [], 1: []}, streaming=streaming)
    async with native(tiny(), drafts=False) as engine:
        assert [len(outputs) async for outputs in engine.generate(request)] == sizes


async def test_top_logprobs_and_spans(tiny, engine):
    [sample] = (await generate(engine, [5, 6], max_tokens=4, temperature=0.7, top_logprobs=3)).samples
    values, best = oracle_rows(tiny(), [5, 6], sample.token_ids, 0.7).topk(3)
    assert sample.top_token_ids == best.tolist()
    torch.testing.assert_close(torch.tensor(sample.top_logprobs), values, atol=1e-3, rtol=0)
    assert [dict(span) for span in sample.versions] == [{"version": 0, "start": 0, "end": 4}]


async def test_every_stop_id_stops_and_stays(tmp_path, engine):
    [free] = tokens(await generate(engine, [5], max_tokens=8))
    [sample] = (await generate(engine, [5], max_tokens=8, stop_token_ids=[free[3]])).samples
    assert (sample.token_ids, sample.finish_reason) == (free[:4], "stop")
    name = save(build(), tmp_path)
    Path(name, "generation_config.json").write_text(json.dumps({"eos_token_id": [2, free[2]]}))
    async with native(name) as other:
        assert tokens(await generate(other, [5], max_tokens=8)) == [free[:3]]
        assert tokens(await generate(other, [5], max_tokens=8, ignore_eos=True)) == [free]


async def test_a_stop_string_may_span_tokens(engine):
    [free] = (await generate(engine, "a", max_tokens=120, ignore_eos=True)).samples
    stop = next(pair for i in range(9, 99) if (pair := free.text[i : i + 2]).isascii() and pair.isprintable())
    [sample] = (await generate(engine, "a", max_tokens=120, ignore_eos=True, stop=["never", stop])).samples
    assert (sample.text, sample.finish_reason) == (free.text.partition(stop)[0], "stop")
    assert sample.token_ids == free.token_ids[: len(sample.logprobs)]
    assert engine.tokenizer.decode(sample.token_ids, []).endswith(stop)


async def test_a_sample_that_fills_the_context_ends_with_length(engine):
    [sample] = (await generate(engine, ids(509), max_tokens=50, ignore_eos=True)).samples
    assert (len(sample.token_ids), sample.finish_reason) == (3, "length")


async def test_a_tokenizer_that_adds_bos_adds_one(engine):
    as_chat = (await generate(engine, QUESTION, max_tokens=1)).prompt_ids
    as_text = (await generate(engine, "<s>user: What is 2+2?</s><s>assistant: ", max_tokens=1)).prompt_ids
    assert as_chat == as_text
    assert as_chat[0] == 1 != as_chat[1]
    assert (await generate(engine, "plain", max_tokens=1)).prompt_ids[0] == 1


async def test_bad_ids_and_lengths_are_refused(engine):
    with pytest.raises(InvalidRequest, match="vocabulary"):
        await generate(engine, [VOCAB_SIZE])
    with pytest.raises(InvalidRequest, match="vocabulary"):
        await Reference(engine).handle(make_job([5], completion_ids=[[VOCAB_SIZE]]), JobContext())
    with pytest.raises(PromptTooLong):
        await generate(engine, ids(512))
    with pytest.raises(PromptTooLong):
        await Reference(engine).handle(make_job(ids(500), completion_ids=[ids(13)]), JobContext())


async def test_text_and_empty_completions_are_scored(tiny, engine):
    group = await Reference(engine).handle(make_job("ab", completions=["cd", ""]), JobContext())
    first, empty = group.samples
    assert first.ref_logprobs == pytest.approx(oracle(tiny(), group.prompt_ids, first.token_ids), abs=1e-3)
    assert (len(first.token_ids), empty.ref_logprobs) == (2, [])


async def test_nan_fails_its_job_and_not_one_that_shares_its_prefix(tmp_path):
    model, prefix = build("qwen3"), [id for id in ids(70) if id != 7][:65]
    model.get_input_embeddings().weight.data[7] = torch.nan
    async with native(save(model, tmp_path)) as engine:
        jobs = (generate(engine, [*prefix[:63], *end], n=2, max_tokens=2) for end in ([8, 7], [8, 9]))
        bad, good = await asyncio.gather(*jobs, return_exceptions=True)
    assert isinstance(bad, NonFinite)
    assert good.samples[0].logprobs == pytest.approx(
        oracle(model, good.prompt_ids, tokens(good)[0]), abs=1e-3
    )


async def test_cancelling_frees_the_cache(engine):
    job = asyncio.create_task(generate(engine, ids(50), n=4, max_tokens=400, ignore_eos=True))
    await until(lambda: engine.report().tokens)
    job.cancel()
    await asyncio.wait([job])
    assert engine.report().cache == 0


@pytest.mark.expect_log("out of memory")
async def test_running_out_of_memory_shrinks_the_step_before_it_fails_a_job(engine, monkeypatch):
    expected, forward, most = await generate(engine, ids(90), n=3, max_tokens=5), engine.model.forward, 10

    def cramped(batch, inputs, *rest):
        if len(inputs) > most:
            raise torch.OutOfMemoryError
        return forward(batch, inputs, *rest)

    monkeypatch.setattr(engine.model, "forward", cramped)
    other = asyncio.create_task(generate(engine, ids(90, 1), max_tokens=5))
    assert tokens(await generate(engine, ids(90), n=3, max_tokens=5)) == tokens(expected)
    await other
    most = 0
    with pytest.raises(CacheTooSmall, match="memory"):
        await generate(engine, ids(90))


@pytest.mark.expect_log("out of memory")
async def test_the_step_size_recovers_under_a_backlog(engine, monkeypatch):
    sizes, forward = [], engine.model.forward

    def fails_once(batch, inputs):
        sizes.append(len(inputs))
        if len(sizes) == 3:
            raise torch.OutOfMemoryError
        return forward(batch, inputs)

    monkeypatch.setattr(engine.model, "forward", fails_once)
    backlog = asyncio.create_task(generate(engine, ids(9), n=4, max_tokens=400, ignore_eos=True))
    await until(lambda: len(sizes) > 40)
    await generate(engine, ids(450, 1), max_tokens=1)
    assert sizes[2:4] == [4, 2]
    assert max(sizes) >= 450
    assert not backlog.done()
    await cancel(backlog)


def test_a_lasting_limit_on_memory_is_tried_ever_more_rarely():
    size, errors = StepSize(512), []
    for step in range(10_000):
        if size.limit > 100:
            errors.append(step)
            size.step_failed(size.limit)
        else:
            size.step_succeeded()
    assert size.limit == 64
    assert len(errors) < 16
    assert errors[-1] > 5_000


async def test_a_reference_with_another_tokenizer_refuses(engine):
    group = await generate(engine, [5], max_tokens=1)
    assert group.tokenizer
    with pytest.raises(InvalidRequest, match="another tokenizer"):
        await Reference(engine).handle(group.model_copy(update={"tokenizer": "other"}), JobContext())


async def test_a_job_that_only_waits_for_cache_is_given_back(tiny):
    async with native(tiny(), tokens=512, requeue_timeout=0.02) as engine:
        first = asyncio.create_task(generate(engine, ids(300), max_tokens=200, ignore_eos=True))
        await until(lambda: engine.report().tokens)
        with pytest.raises(Requeue):
            await generate(engine, ids(300, 1))
        assert len(tokens(await first)[0]) == 200
