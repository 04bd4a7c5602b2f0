"""Measures how far an engine's logprobs lie from a plain float32 forward pass, for `rollstream check`."""

import asyncio
import random
from contextlib import aclosing, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.protocol.errors import InvalidRequest
from pipeline.protocol.samples import Sampling
from pipeline.runtime.tasks import all_of
from workers.engine.protocol import Engine, EngineRequest, ModelInput
from workers.model import lora
from workers.model.checks import arbitrary_ids
from workers.model.transformers_model import TransformersModel
from workers.text.protocol import TokenizerLike

_TEXT = (
    "A baker has 48 rolls. She sells a third of them before noon, and gives 5 to a neighbour. To find how "
    "many are left, we first divide 48 by 3, which is 16, and then subtract. In Python that is "
    "`left = 48 - 48 // 3 - 5`. Later the wind turned, rain came in from the sea, and the shop closed early. "
)
_SHORT_PROMPT_TOKENS = 8
_SAMPLES = 2  # of each prompt
_COMPLETION_TOKENS = 32
_SCORED_TOKENS = 128  # the last ones of the long prompt
_NOISE_SCALES = (0.02, 0.05, 0.1, 0.2, 0.4)
_MIN_UPDATE_EFFECT = 0.3  # on the mean logprob: well past every limit, so that an ignored update shows


class Gap(NamedTuple):
    """The absolute differences between two sets of logprobs."""

    mean: float
    largest: float

    def within(self, limit: "Gap") -> bool:
        """Whether both numbers are within those of `limit`. NaN is not."""
        return self.mean <= limit.mean and self.largest <= limit.largest


# In half precision, rounding can send a token to another expert, so only the mean is limited.
LIMITS = {
    "float32": Gap(mean=1e-3, largest=1e-3),
    "float16": Gap(mean=0.03, largest=float("inf")),
    "bfloat16": Gap(mean=0.1, largest=float("inf")),
}


class AccuracyCheck:
    """Compares a running engine with `oracle`, the same model in float32.

    Every measurement uses the same prompts, so that a prefix cache that outlives an update shows.
    """

    def __init__(self, engine: Engine, oracle: TransformersModel, prompt_tokens: int) -> None:
        self._engine = engine
        self._oracle = oracle
        length = max(2, min(prompt_tokens, engine.tokenizer.max_model_len - _COMPLETION_TOKENS))
        self._long_prompt = _prompt(engine.tokenizer, length)
        self._num_scored = min(_SCORED_TOKENS, length - 1)

    async def generated(self) -> Gap:
        """Sample from a short and a long prompt at once, and compare the logprobs of the sampled tokens."""
        prompts = self._long_prompt[:_SHORT_PROMPT_TOKENS], self._long_prompt
        return _gap(torch.cat(await all_of(*map(self._generated_differences, prompts))))

    async def scored(self) -> Gap:
        """Have the engine score the long prompt, and compare the logprobs of its last tokens."""
        scores = await self._engine.score_prompt(ModelInput(self._long_prompt), 0)
        expected = await self._expected(self._long_prompt, self._num_scored)
        return _gap(torch.tensor(scores.logprobs)[-self._num_scored :] - expected)

    async def update_weights(self) -> Gap:
        """Add noise to the oracle's weights, and give them to the engine. Returns how far logprobs moved."""
        before = await self._expected(self._long_prompt, self._num_scored)
        generator = torch.Generator().manual_seed(0)
        for scale in _NOISE_SCALES:
            await asyncio.to_thread(_add_noise, self._oracle, scale, generator)
            effect = _gap(await self._expected(self._long_prompt, self._num_scored) - before)
            if effect.mean >= _MIN_UPDATE_EFFECT:
                break
        state = self._oracle.module.state_dict(keep_vars=True)
        names = {id(weight): name for name, weight in reversed(state.items())}  # one name for a tied weight
        weights = {name: state[name].detach() for name in names.values()}
        adapter = lora.installed(self._oracle.module)
        await self._engine.swap(weights, set(weights), self._engine.version + 1, adapter)
        return effect

    async def _generated_differences(self, prompt_ids: list[int]) -> Tensor:
        request = EngineRequest(
            ModelInput(prompt_ids),
            Sampling(n=_SAMPLES, max_tokens=_COMPLETION_TOKENS, ignore_eos=True, seed=0),
            completions={index: [] for index in range(_SAMPLES)},
            seed_is_random=True,
        )
        async with aclosing(self._engine.generate(request)) as steps:
            outputs = [output async for step in steps for output in step]
        differences = []
        for index in range(_SAMPLES):
            sampled = [output.sampled for output in outputs if output.sample_index == index]
            expected = await self._expected(prompt_ids + [one.token for one in sampled], len(sampled))
            differences.append(torch.tensor([one.logprob for one in sampled]) - expected)
        return torch.cat(differences)

    async def _expected(self, token_ids: list[int], count: int) -> Tensor:
        """Return the oracle's logprobs of the last `count` tokens."""
        logits = await asyncio.to_thread(self._oracle.forward, token_ids[:-1], count)
        return logits.log_softmax(-1)[range(count), token_ids[-count:]]


def _prompt(tokenizer: TokenizerLike, length: int) -> list[int]:
    """Return text as ids, or arbitrary ids if the model has no tokenizer that fits it.

    The text goes on with its own words at random. If it repeated, every logprob would be near 0.
    """
    more_words = random.Random(0).choices(_TEXT.split(), k=length)
    with suppress(InvalidRequest):
        token_ids = tokenizer.encode_prompt(_TEXT + " ".join(more_words))
        if len(token_ids) >= length and max(token_ids) < tokenizer.vocab_size:
            return token_ids[:length]
    return arbitrary_ids(length, tokenizer.vocab_size)


@torch.no_grad()
def _add_noise(model: TransformersModel, scale: float, generator: torch.Generator) -> None:
    """Change every parameter, by `scale` times the typical size of its values."""
    for weight in model.module.parameters():
        if weight.is_floating_point():
            size = max(float(weight.abs().mean()), 0.01)
            weight.add_(torch.randn(weight.shape, generator=generator), alpha=scale * size)


def _gap(differences: Tensor) -> Gap:
    return Gap(mean=float(differences.abs().mean()), largest=float(differences.abs().max()))
