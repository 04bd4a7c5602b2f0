"""The same work in plain transformers."""

from functools import cache

import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness import MODEL


@cache
def model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


def generate(jobs):
    """One `generate` call for each group."""
    tokens, policy = 0, model()
    for prompt, sampling in jobs:
        inputs = torch.tensor([prompt], device=policy.device)
        tokens += generate_group(policy, sampling, input_ids=inputs, attention_mask=torch.ones_like(inputs))
    return tokens


@torch.inference_mode()
def generate_group(policy, sampling, **inputs):
    """Sample a group with the logprobs of its tokens, and count those."""
    out = policy.generate(
        **inputs,
        do_sample=True,
        top_k=0,
        num_return_sequences=sampling.n,
        max_new_tokens=sampling.max_tokens,
        eos_token_id=None,
        return_dict_in_generate=True,
        output_logits=True,
    )
    steps = zip(out.logits, out.sequences[:, -len(out.logits) :].T, strict=True)
    return sum(logits.log_softmax(-1).gather(1, sampled[:, None]).numel() for logits, sampled in steps)


@torch.inference_mode()
def padded(jobs):
    """One padded forward pass for each group. The head skips the prompt, and log-softmax runs by rows."""
    tokens = 0
    for prompt, completions in jobs:
        rows = [torch.tensor(prompt + completion) for completion in completions]
        inputs = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        # Right padding needs no mask under causal attention, and the pass is faster without one.
        output = model()(inputs, use_cache=False, logits_to_keep=max(map(len, completions)) + 1)
        for logits, completion in zip(output.logits, completions, strict=True):
            scores = logits[: len(completion)].log_softmax(-1)
            tokens += scores[range(len(completion)), completion].numel()
    return tokens


@torch.inference_mode()
def gap(group, other=None):
    """How far the logprobs of a group's last sample are from a plain forward pass."""
    prompt, completion, logprobs = group.prompt_ids, group.samples[-1].token_ids, group.samples[-1].logprobs
    policy = other or model()
    logits = policy(torch.tensor([prompt + completion], device=policy.device)).logits[0, len(prompt) - 1 : -1]
    expected = (logits.float().cpu() / group.sampling.temperature).log_softmax(-1)[
        range(len(completion)), completion
    ]
    return (expected - torch.tensor(logprobs)).abs().max().item()
