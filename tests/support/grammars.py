"""Drives the matchers of a constraint without a model."""

import numpy as np

from workers.engine.grammar import build_matchers
from workers.engine.protocol import EngineRequest, ModelInput


async def matcher_for(tokenizer, prompt_ids, sampling, completion=()):
    request = EngineRequest(ModelInput(prompt_ids), sampling, {0: list(completion)})
    return (await build_matchers(tokenizer, request))[0]


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.allowed(), bitorder="little")).tolist()


async def accepts(tokenizer, prompt_ids, sampling, text):
    """True if a sample may be this text and then end."""
    matcher = await matcher_for(tokenizer, prompt_ids, sampling)
    for token in tokenizer.encode(text):
        if token not in allowed(matcher):
            return False
        matcher.advance(token)
    return tokenizer.stop_ids <= set(allowed(matcher))
