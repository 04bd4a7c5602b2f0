"""Biases, penalties, masks and min-p, above every backend's sampler.

A row that they change is sampled from a changed copy of its logits. The token is then scored on the unchanged
ones, so its logprob keeps its meaning, and `kept_logmass` is the difference between the two logprobs.

A processor's state is a function of its sample's tokens. Once built, it belongs to the model's thread, where
it learns each token as it is sampled. So a step may be queued before the last one's tokens are known.
"""

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.protocol.errors import InvalidRequest, PipelineError
from pipeline.protocol.limits import TOKENS
from pipeline.protocol.samples import Sampling
from workers.engine.grammar import Matcher, build_matchers
from workers.engine.protocol import EngineRequest
from workers.engine.samples import SampledToken, unpack_tokens
from workers.engine.stop import StopChecker
from workers.model.forward_batch import to_device
from workers.model.step import SamplingBatch
from workers.text.protocol import UNKNOWN, TokenizerLike
from workers.text.replies import thinking_after
from workers.text.response_templates import Thinking

SampleLogits = Callable[[Tensor, SamplingBatch, int], Tensor]

# What each byte of a mask adds to the logits of its eight tokens
_MASK_BYTES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf)
# gpt-oss thinks in a message of its own. A budget ends that, and the next may be a call or the answer.
_MESSAGE_ENDS = {"<|channel|>analysis<|message|>": "<|end|>"}


class Penalties:
    """The bias and the penalties of the tokens that have any. A new token changes one row of its table."""

    def __init__(self, sampling: Sampling, prompt_ids: list[int]) -> None:
        self._sampling = sampling
        self._rows: dict[int, int] = {}
        self._counts: dict[int, int] = {}  # in the sample
        self._table = np.empty((64, 4), np.float32)
        for token, bias in (sampling.logit_bias or {}).items():
            self._row(token)[1] = bias
        if sampling.repetition_penalty != 1:
            for token in set(prompt_ids):
                self._row(token)[2] = sampling.repetition_penalty

    @property
    def table(self) -> np.ndarray:
        """Rows of a token, its bias, its repetition penalty, and what is then subtracted from its logit."""
        return self._table[: len(self._rows)]

    def advance(self, token: int) -> None:
        """Count a token of the sample."""
        sampling = self._sampling
        self._counts[token] = count = self._counts.get(token, 0) + 1
        subtracted = sampling.presence_penalty + count * sampling.frequency_penalty
        if sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty:
            self._row(token)[2:] = sampling.repetition_penalty, subtracted

    def _row(self, token: int) -> np.ndarray:
        if token not in self._rows:
            if len(self._rows) == len(self._table):
                self._table = np.concatenate([self._table, self._table])
            self._table[len(self._rows)] = token, 0, 1, 0
            self._rows[token] = len(self._rows)
        return self._table[self._rows[token], :]


class ThinkingBudget:
    """Counts the tokens of the thinking that a sample begins with, and then forces its closing tag."""

    def __init__(self, tokenizer: TokenizerLike, thinking: Thinking, budget: int) -> None:
        self._opener, closer, self._is_open = thinking
        closer = _MESSAGE_ENDS.get(self._opener, closer)
        self._closer_ids = tokenizer.encode(closer)
        self._closing = StopChecker(
            tokenizer, [], Sampling(stop=[closer], ignore_eos=True, max_tokens=TOKENS)
        )
        self._tokenizer = tokenizer
        self._budget = budget
        self._tokens: list[int] = []  # of the opening tag so far, and then of the thinking
        self._is_over = False

    @property
    def forced(self) -> int | None:
        """The token that must come next, if any."""
        excess = len(self._tokens) - self._budget
        return self._closer_ids[excess] if self._is_open and not self._is_over and excess >= 0 else None

    def advance(self, token: int) -> None:
        """Take the sample's next token."""
        if self._is_over:
            return
        self._tokens.append(token)
        if self._is_open:
            was_forced = len(self._tokens) == self._budget + len(self._closer_ids)
            self._is_over = was_forced or self._closing.finish_reason(self._tokens) == "stop"
            return
        text = (self._tokenizer.decode(self._tokens, after=[], special=True) or "").lstrip()
        self._is_open = text.startswith(self._opener)
        if self._is_open or not text:
            self._tokens.clear()
        else:
            self._is_over = not self._opener.startswith(text.rstrip(UNKNOWN))


class Changes(NamedTuple):
    """What to do to one row of logits, in this order."""

    penalties: np.ndarray  # a `Penalties.table`
    mask: np.ndarray | None  # a bit for each token, the lowest first; 1 allows it
    min_p_gap: float  # how far below the highest logit a token may lie
    is_forced: bool


class LogitsProcessor:
    """Says how to change the logits at each position of one sample. Its sample takes no drafts."""

    def __init__(
        self,
        sampling: Sampling,
        stop: StopChecker,
        thinking: Thinking | None,
        matcher: Matcher | None,
        completion: list[int],
    ) -> None:
        """`matcher` has already read `completion`."""
        self.error: PipelineError | None = None  # why its last token's logprob is not finite
        self._vocab_size = stop.tokenizer.vocab_size
        self._penalties = Penalties(sampling, stop.prompt_ids)
        self._budget = None
        if thinking and sampling.thinking_budget is not None:
            self._budget = ThinkingBudget(stop.tokenizer, thinking, sampling.thinking_budget)
        self._min_tokens = sampling.min_tokens
        self._without_stops = ~self._mask_of(stop.stop_ids) if sampling.min_tokens else None
        self._min_p_gap = -sampling.temperature * math.log(sampling.min_p) if sampling.min_p else math.inf
        self._matcher = matcher
        self._length = 0
        self._sampled: int | None = None  # at position `_length`; a step that is run again replaces it
        for token in completion:
            self._advance(token)

    def changes(self, position: int) -> Changes | None:
        """Return the changes at this position, or None if there are none, or if it sets `error`."""
        try:
            if position > self._length:
                if self._sampled is None:  # the step before failed, so this one's token will be dropped
                    return None
                if self._matcher:
                    self._matcher.advance(self._sampled)
                self._advance(self._sampled)
            forced = self._budget.forced if self._budget else None
            mask = self._allowed() if forced is None else self._mask_of([forced])
        except PipelineError as error:
            self.error = error
            return None
        table = self._penalties.table
        if mask is None and not len(table) and self._min_p_gap == math.inf:
            return None
        return Changes(table, mask, self._min_p_gap, is_forced=forced is not None)

    def record(self, position: int, sampled: SampledToken) -> SampledToken:
        """Note the token of this position. Returns it, with a logprob of NaN if the sample has failed."""
        if self.error:
            sampled = sampled._replace(logprob=math.nan)
        is_kept = position == self._length and math.isfinite(sampled.logprob)
        self._sampled = sampled.token if is_kept else None
        return sampled

    def _advance(self, token: int) -> None:
        self._length += 1
        self._sampled = None
        self._penalties.advance(token)
        if self._budget:
            self._budget.advance(token)

    def _allowed(self) -> np.ndarray | None:
        if self._matcher:  # it applies `min_tokens` itself, since a complete answer must end
            return self._matcher.allowed()[: math.ceil(self._vocab_size / 8)]
        return self._without_stops if self._length < self._min_tokens else None

    def _mask_of(self, tokens: Iterable[int]) -> np.ndarray:
        is_member = np.zeros(self._vocab_size, bool)
        is_member[[token for token in tokens if token < self._vocab_size]] = True
        return np.packbits(is_member, bitorder="little")


async def build_processors(request: EngineRequest, stop: StopChecker) -> dict[int, LogitsProcessor]:
    """Build the processor of each of a request's samples, from its tokens so far."""
    tokenizer, sampling = stop.tokenizer, request.sampling
    matchers = await build_matchers(tokenizer, request)

    def build() -> dict[int, LogitsProcessor]:
        thinking = None
        if sampling.thinking_budget is not None:
            thinking = thinking_after(tokenizer, stop.prompt_ids)  # None also if the prompt has closed it
            template = tokenizer.response_template()
            if sampling.thinking_budget and not thinking and not (template and template.thinking_tags):
                raise InvalidRequest("thinking_budget: this model has no known tags around its thinking")
        return {
            index: LogitsProcessor(sampling, stop, thinking, matchers.get(index), completion)
            for index, completion in request.completions.items()
        }

    return await asyncio.to_thread(build)


def sample_processed(
    logits: Tensor,
    batch: SamplingBatch,
    num_top: int,
    processors: dict[int, LogitsProcessor],
    sample_logits: SampleLogits,
) -> list[SampledToken]:
    """Sample or score one token for each row of `logits`. `processors` has those of some rows."""
    positions = batch.position.tolist()
    changed = {
        row: one for row, processor in processors.items() if (one := processor.changes(positions[row]))
    }
    rows = np.array(list(changed), np.int64)
    real_logprobs: list[float] = []
    if changed:
        copy = _apply(list(changed.values()), logits.index_select(0, to_device(rows, logits.device)))
        sampled = sample_logits(copy, batch[rows], 0).cpu().numpy()
        with np.errstate(invalid="ignore"):
            real_logprobs = (sampled[:, 1] - sampled[:, 2]).tolist()
        batch = replace(batch, token=batch.token.copy())
        batch.token[rows] = sampled[:, 0]
    tokens = unpack_tokens(sample_logits(logits, batch, num_top).cpu().numpy(), batch)
    for (row, changes), real_logprob in zip(changed.items(), real_logprobs, strict=True):
        logprob = tokens[row].logprob
        if not math.isfinite(real_logprob) and not math.isnan(logprob):  # the model is not at fault
            processors[row].error = InvalidRequest("the sampling parameters leave no token to sample")
        kept_logmass = float(np.float32(logprob - real_logprob))
        tokens[row] = tokens[row]._replace(kept_logmass=kept_logmass, has_loss=int(not changes.is_forced))
    for row, processor in processors.items():
        tokens[row] = processor.record(positions[row], tokens[row])
    return tokens


def _apply(changes: Sequence[Changes], logits: Tensor) -> Tensor:
    """Change each row of `logits` in place, with a few operations for all of them."""
    device, vocab_size = logits.device, logits.shape[1]
    if len(table := np.concatenate([one.penalties for one in changes])):
        starts = np.repeat(np.arange(len(changes)) * vocab_size, [len(one.penalties) for one in changes])
        places = to_device(starts + table[:, 0].astype(np.int64), device)
        _, bias, repetition, subtracted = to_device(table, device, np.float32).T
        values = logits.take(places) + bias
        logits.view(-1)[places] = (
            torch.where(values > 0, values / repetition, values * repetition) - subtracted
        )
    if any(one.mask is not None for one in changes):
        everything = np.full(math.ceil(vocab_size / 8), 255, np.uint8)
        masks = to_device([everything if one.mask is None else one.mask for one in changes], device, np.uint8)
        added = to_device(_MASK_BYTES, device, np.float32).index_select(0, masks.view(-1).int())
        logits += added.view(len(changes), -1)[:, :vocab_size]
    if any(one.min_p_gap < math.inf for one in changes):
        gaps = to_device([one.min_p_gap for one in changes], device, np.float32)
        logits.masked_fill_(logits < (logits.amax(1) - gaps)[:, None], -torch.inf)
    return logits
