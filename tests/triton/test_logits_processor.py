"""Logits processors above the device sampler, against the same above the plain one."""

import pytest
import torch

from pipeline import Sampling
from workers.engine.logits_processor import LogitsProcessor, sample_processed
from workers.engine.stop import StopChecker
from workers.engine.stub import ByteTokenizer
from workers.model.backends import plain_sampler
from workers.model.backends.cuda import sampler
from workers.model.step import SampleRequest, SamplingBatch

VOCAB_SIZE = 1001
THREE_TOKENS = {"min_tokens": 9, "stop_token_ids": list(range(3, VOCAB_SIZE))}  # whole blocks are masked
KINDS = [
    Sampling(**THREE_TOKENS, top_k=50, top_p=0.8),
    Sampling(**THREE_TOKENS, temperature=0),
    Sampling(min_p=0.3, top_p=0.9, temperature=0.7),
    Sampling(logit_bias={5: 9}, repetition_penalty=1.5, frequency_penalty=1),
]


def test_the_same_tokens_as_with_the_plain_sampler(device):
    tokenizer = ByteTokenizer()
    tokenizer.vocab_size = VOCAB_SIZE
    logits = torch.randn(len(KINDS), VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
    batch = SamplingBatch.of([SampleRequest(sampling, row, 2) for row, sampling in enumerate(KINDS)])

    def sample(logits, sample_logits):
        processors = {
            row: LogitsProcessor(sampling, StopChecker(tokenizer, [1], sampling), None, None, [5, 5])
            for row, sampling in enumerate(KINDS)
        }
        tokens = sample_processed(logits.clone(), batch, 0, processors, sample_logits)
        return [number for token in tokens for number in token[:3]]

    expected = sample(logits, plain_sampler.sample_logits)
    assert sample(logits.to(device), sampler.sample_logits) == pytest.approx(expected, abs=1e-4)
