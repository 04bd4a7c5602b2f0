"""The transformers engine, on tiny models that the native engine refuses."""

import asyncio
import time

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, BloomForCausalLM

from pipeline import NonFinite, Sampling
from pipeline.client.jobs import make_job
from pipeline.protocol.errors import CacheTooSmall, ModelRefused, WorkerError
from pipeline.serving.role import JobContext
from tests.support.models import VOCAB_SIZE, build, ids, oracle, oracle_rows, save
from tests.support.serving import running
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.engine.protocol import EngineRequest, ModelInput
from workers.engine.transformers import TransformersEngine
from workers.roles.generate import Generate

SMALL = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "num_hidden_layers": 2}


def small(kind, **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **{**SMALL, **changes})).eval()


def served(name, **options):
    return running(TransformersEngine(name, "cpu", **options))


async def generate(engine, prompt, **sampling):
    sampling = Sampling(**{"seed": 1, "max_tokens": 6, "ignore_eos": True, **sampling})
    return (await Generate(engine).handle(make_job(prompt, sampling), JobContext())).samples


async def assert_exact(engine, name, prompt):
    samples = await generate(engine, prompt, n=2, temperature=0.8)
    completions = [sample.token_ids for sample in samples]
    scores = await engine.score(ModelInput(prompt), completions, Sampling(temperature=0.8))
    for sample, scored in zip(samples, scores, strict=True):
        expected = pytest.approx(oracle(name, prompt, sample.token_ids, 0.8), abs=1e-3)
        assert sample.logprobs == expected
        assert scored.logprobs == expected


@pytest.mark.expect_log("takes no cache")
@pytest.mark.parametrize(
    ("make", "backend"),
    [
        (lambda: build("bloom"), "cached"),
        (lambda: build("llama4_text"), "cached"),
        (lambda: small("rwkv"), "cached"),
        (lambda: small("xlstm", hidden_size=128, embedding_dim=128, num_heads=2, num_blocks=2), "cached"),
        (lambda: small("openai-gpt", num_attention_heads=2), "uncached"),
    ],
    ids=["bloom", "llama4", "rwkv", "xlstm", "openai-gpt"],
)
async def test_generation_and_scoring_equal_a_plain_pass(tmp_path, make, backend):
    name = save(make(), tmp_path)
    async with served(name, step_tokens=16) as engine:
        assert engine.report().backend == backend, engine.report().slow_path
        await assert_exact(engine, name, ids(62))


async def test_it_draws_what_the_native_engine_draws_and_resumes(tiny):
    options = {"n": 3, "top_p": 0.9, "top_logprobs": 2}
    async with running(NativeEngine(ModelRunner(tiny(), "cpu", cache_gib=0.01))) as native:
        expected = [sample.token_ids for sample in await generate(native, [5, 6], **options)]
    async with served(tiny(), max_sequences=2) as engine:
        samples = await generate(engine, [5, 6], **options)
        assert [sample.token_ids for sample in samples] == expected
        assert samples[0].top_token_ids == oracle_rows(tiny(), [5, 6], expected[0]).topk(2).indices.tolist()

        sampling = Sampling(seed=1, max_tokens=6, stop_token_ids=[expected[1][4]], **options)
        request = EngineRequest(ModelInput([5, 6]), sampling, completions={1: expected[1][:2]})
        outputs = [output async for step in engine.generate(request) for output in step]
        assert [output.sampled.token for output in outputs] == expected[1][2:5]
        assert outputs[-1].finish_reason == "stop"


async def test_each_token_has_the_logprob_of_its_version(tmp_path):
    """RWKV rescales the weights of its later layers when it first runs, unless it is kept from that."""
    options = {"num_hidden_layers": 3, "rescale_every": 1}
    old, new = small("rwkv", **options).train(), small("rwkv", **options).train()
    weights = {name: weight.add_(0.1 * torch.randn_like(weight)) for name, weight in new.state_dict().items()}
    outputs = []
    async with served(save(old, tmp_path)) as engine:
        request = EngineRequest(ModelInput([5, 6]), Sampling(seed=1, max_tokens=12, ignore_eos=True), {0: []})
        async for step in engine.generate(request):
            outputs += step
            if not engine.version:
                await engine.swap(weights, set(weights), 1)
    token_ids = [output.sampled.token for output in outputs]
    by_version = [oracle(model, [5, 6], token_ids) for model in (old, new)]
    assert {output.version for output in outputs} == {0, 1}
    assert [output.sampled.logprob for output in outputs] == pytest.approx(
        [by_version[output.version][index] for index, output in enumerate(outputs)], abs=1e-3
    )


@pytest.mark.expect_log("differs from a plain pass")
@pytest.mark.parametrize(
    ("forgets", "backend", "reason"),
    [(lambda size: True, "uncached", "whole sequence"), (lambda size: size > 1, "cached", "in one step")],
    ids=["always", "on chunks"],
)
async def test_a_wrong_cache_is_not_used(tiny, monkeypatch, caplog, forgets, backend, reason):
    forward = BloomForCausalLM.forward

    def forgetful(self, input_ids, cache=None, **keywords):
        return forward(self, input_ids, cache=None if forgets(input_ids.shape[1]) else cache, **keywords)

    monkeypatch.setattr(BloomForCausalLM, "forward", forgetful)
    async with served(tiny("bloom"), step_tokens=4) as engine:
        assert engine.report().backend == backend
        assert "differs from a plain pass" in engine.report().slow_path
        assert reason in caplog.text
        await assert_exact(engine, tiny("bloom"), ids(11))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_is_not_causal_is_refused(tmp_path, dtype):
    name = save(small("bert", num_attention_heads=2, intermediate_size=32), tmp_path)
    with pytest.raises(ModelRefused, match="not causal"):
        TransformersEngine(name, "cpu", dtype)


@pytest.mark.expect_log("each token recomputes its whole sequence")  # RoBERTa, behind a padding token
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mpt", {"max_seq_len": 20, "num_attention_heads": 2}),
        ("roberta", {"max_position_embeddings": 22, "num_attention_heads": 2, "is_decoder": True}),
    ],
)
async def test_a_sample_ends_at_the_last_position_that_the_model_has(tmp_path, kind, changes):
    async with served(save(small(kind, **changes), tmp_path)) as engine:
        [sample] = await generate(engine, ids(17), max_tokens=9)
    assert (len(sample.token_ids), sample.finish_reason) == (3, "length")


def test_logits_are_not_rounded_to_half_precision(tiny):
    logits = TransformersEngine(tiny("bloom"), "cpu", "bfloat16").model.forward([5, 6], 1)
    assert not logits.equal(logits.bfloat16().to(logits.dtype))


def test_the_native_refusal_names_this_engine(tiny):
    with pytest.raises(ModelRefused, match="--engine transformers"):
        ModelRunner(tiny("bloom"), "cpu")


@pytest.mark.expect_log("out of memory")
async def test_a_fault_in_one_sequence_fails_only_its_job(tiny):
    def fault(_module, _arguments, keywords, output):
        if keywords["input_ids"].shape[1] == 7:
            raise MemoryError
        if keywords["input_ids"].shape[1] == 8:
            output.logits.fill_(torch.nan)

    async with served(tiny("bloom")) as engine:
        [alone] = await generate(engine, ids(9))
        engine.skeleton.register_forward_hook(fault, with_kwargs=True)
        jobs = [generate(engine, ids(length)) for length in (7, 8, 9)]
        too_large, non_finite, [good] = await asyncio.gather(*jobs, return_exceptions=True)
        assert engine.free_slots()
    assert (type(too_large), type(non_finite)) == (CacheTooSmall, NonFinite)
    assert good.token_ids == alone.token_ids


@pytest.mark.expect_log("out of memory")
async def test_after_running_out_of_memory_it_runs_fewer_sequences_and_then_all_again(tiny):
    running_at_once = []

    def fails_once(*_):
        running_at_once.append(len(engine._running))
        if len(running_at_once) == 1:
            raise MemoryError

    async with served(tiny("bloom"), max_sequences=2) as engine:
        expected = await generate(engine, [5, 6], n=2)
        engine.skeleton.register_forward_pre_hook(fails_once)
        samples = await generate(engine, [5, 6], n=2)
    assert running_at_once[:6] == [2, 1, 1, 1, 1, 2]
    assert [sample.token_ids for sample in samples] == [sample.token_ids for sample in expected]


async def test_the_watchdog_ends_a_hung_step(tiny):
    engine = TransformersEngine(tiny("bloom"), "cpu", stall_timeout=0.05)
    engine.skeleton.register_forward_pre_hook(lambda *_: time.sleep(0.5))
    job = asyncio.create_task(generate(engine, [5]))
    with pytest.raises(WorkerError, match="hangs"):
        await engine.run()
    job.cancel()
