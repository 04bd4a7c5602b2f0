"""Serves one model type with each engine, and compares the logprobs with a plain forward pass."""

import asyncio
import re
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import torch

from pipeline import Sampling
from pipeline.client.jobs import make_job
from pipeline.protocol.errors import ModelRefused
from pipeline.serving.role import JobContext
from tests.support.checkpoints import build
from tests.support.configs import WINDOW
from tests.support.models import ids, save
from tests.support.serving import running
from workers.engine.model_runner import ModelRunner
from workers.engine.native import NativeEngine
from workers.engine.protocol import ModelInput
from workers.engine.transformers import TransformersEngine
from workers.roles.generate import Generate
from workers.roles.reference import Reference

TOLERANCE = 1e-3
_STEP_TOKENS = 48
_SAMPLING = Sampling(n=2, max_tokens=6, temperature=0.8, ignore_eos=True, seed=1)
_PROMPT = [*ids(10), 0, 1, 2, *ids(WINDOW - 16, seed=1)]  # with every special id, padding included
# One token; a prompt that leaves the window while it decodes; and one that extends it, well past the window.
_PROMPTS = [[5], _PROMPT, _PROMPT + ids(70, seed=2)]


class Outcome(StrEnum):
    NATIVE = "native"
    TRANSFORMERS = "--engine transformers"
    NOT_CAUSAL = "not causal"
    NOT_BUILT = "cannot be built"
    REFUSED = "refused"
    WRONG = "WRONG"


class Result(NamedTuple):
    outcome: Outcome
    detail: str


def _native_engine(name):
    return NativeEngine(ModelRunner(name, "cpu", cache_gib=0.02), step_tokens=_STEP_TOKENS)


def _transformers_engine(name):
    return TransformersEngine(name, "cpu", step_tokens=_STEP_TOKENS)


ENGINES = {Outcome.NATIVE: _native_engine, Outcome.TRANSFORMERS: _transformers_engine}


async def try_model_type(model_type, folder, engines=ENGINES, **changes):
    """Find the first engine that takes a tiny model of this type, and whether it serves the model exactly."""
    try:
        model = build(model_type, **changes)
        causal = _is_causal(model)
        name = save(model, folder)
    except Exception as error:
        return Result(Outcome.NOT_BUILT, _describe(error))

    refusals = []
    for outcome, load_engine in engines.items():
        try:
            engine = load_engine(name)
            error = await _largest_error(engine, model)
        except ModelRefused as refusal:
            refusals.append(_reason(refusal))
            continue
        except Exception as crash:
            return Result(Outcome.WRONG, f"{outcome}: {_describe(crash)}")
        if not (causal and error <= TOLERANCE):
            return Result(
                Outcome.WRONG, f"{outcome}: {error:.2g} off" + ("" if causal else ", and not causal")
            )
        notes = [f"{error:.0e}", engine.report().slow_path, *refusals]
        return Result(outcome, "; ".join(filter(None, notes)))
    if causal:
        return Result(Outcome.REFUSED, refusals[-1])
    if changes or getattr(model.config, "is_decoder", True):
        return Result(Outcome.NOT_CAUSAL, refusals[-1])
    # An encoder is counted by its default config, but must not be wrong as a decoder either.
    decoder = await try_model_type(model_type, Path(folder, "decoder"), engines, is_decoder=True)
    outcome = Outcome.WRONG if decoder.outcome == Outcome.WRONG else Outcome.NOT_CAUSAL
    return Result(outcome, f"with is_decoder, {decoder.outcome}: {decoder.detail}")


def _logits(model, token_ids):
    return model(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0]


def _is_causal(model):
    """Whether the logits at a position stay the same when later tokens change."""
    start = ids(WINDOW)
    one, other = (_logits(model, start + ids(20, seed))[:WINDOW] for seed in (1, 2))
    return bool((one - other).abs().max() < TOLERANCE / 10)


async def _largest_error(engine, model):
    """Generate for all prompts at once and score the samples. Returns the largest error of any logprob."""
    async with asyncio.timeout(60), running(engine):
        jobs = [make_job(prompt, _SAMPLING) for prompt in _PROMPTS]
        groups = await asyncio.gather(*(Generate(engine).handle(one, JobContext()) for one in jobs))
        await asyncio.gather(*(Reference(engine).handle(one, JobContext()) for one in groups))
        # The prompt's own logprobs show a mistake at any position, and not only at the last few.
        scored = await engine.score_prompt(ModelInput(_PROMPTS[-1]), top_logprobs=0)

    errors = [torch.tensor(scored.logprobs) - _logprobs(model, _PROMPTS[-1][:1], _PROMPTS[-1][1:], 1.0)]
    for group in groups:
        for sample in group.samples:
            expected = _logprobs(model, group.prompt_ids, sample.token_ids, _SAMPLING.temperature)
            errors += [
                torch.tensor(logprobs) - expected for logprobs in (sample.logprobs, sample.ref_logprobs)
            ]
    return torch.cat(errors).abs().max().item()


def _logprobs(model, prompt, completion, temperature):
    logits = _logits(model, prompt + completion)[len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]


def _describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _reason(refusal):
    """Take the reason from a refusal, without the folder's name and the advice."""
    return re.sub(r"^.* refuses .*?: |\. Serve it.*", "", str(refusal))
