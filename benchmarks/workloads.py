"""Seeded workloads. A round changes the ids, never the lengths."""

import json
import random

from benchmarks.harness import MODEL
from pipeline import Sampling
from workers.text.tokenizer import Tokenizer

BUDGETS = [16, 20, 24, 28, 32, 36, 40, 48, 56, 64, 72, 88, 104, 128, 176, 256]
COMPLETIONS = [16, 24, 32, 48, 64, 88, 128, 192]


def ids(count, *seed):
    return random.Random(repr(seed)).choices(range(100, 49000), k=count)


def prompts(round):
    lengths = random.Random(0).choices(range(32, 161), k=len(BUDGETS))
    return [ids(96, round, "prefix") + ids(length, round, number) for number, length in enumerate(lengths)]


def rollout(round):
    """16 prompts on a shared prefix, 8 samples each, with a long tail of lengths: 9,504 tokens."""
    budgets = random.Random(0).sample(BUDGETS, len(BUDGETS))
    return [
        (prompt, Sampling(n=8, max_tokens=budget, ignore_eos=True, seed=round))
        for prompt, budget in zip(prompts(round), budgets, strict=True)
    ]


def short(round):
    """The 4 shortest of those groups: 704 tokens."""
    return sorted(rollout(round), key=lambda job: job[1].max_tokens)[:4]


def scoring(round):
    """4 of those prompts, each with 8 completions: 2,368 tokens."""
    return [
        (prompt, [ids(length, round, number, length) for length in COMPLETIONS])
        for number, prompt in enumerate(prompts(round)[:4])
    ]


def sixteen(round):
    """16 separate samples: 8 tokens of prompt and 128 sampled."""
    return [(ids(8, round, row), Sampling(max_tokens=128, ignore_eos=True, seed=round)) for row in range(16)]


def single(round):
    return [(ids(8, round, "single"), Sampling(max_tokens=128, ignore_eos=True, seed=round))]


def long(round):
    """2 prompts of 2,048 tokens, 4 samples of 64 tokens each."""
    return [
        (ids(2048, round, row), Sampling(n=4, max_tokens=64, ignore_eos=True, seed=round)) for row in range(2)
    ]


def long_prompt(round):
    """16 samples of 128 tokens behind one prompt of 4,000."""
    return [(ids(4000, round), Sampling(n=16, max_tokens=128, ignore_eos=True, seed=round))]


def chat(file, round):
    """8 word problems in the chat template, 4 samples each, which stop by themselves or at 160 tokens."""
    encode = Tokenizer(MODEL).encode_prompt
    sampling = Sampling(n=4, max_tokens=160, temperature=0.7, seed=round)
    return [(encode([{"role": "user", "content": text}]), sampling) for text in questions(file, round, 8)]


def questions(file, round, count):
    """A round's word problems: from the `question` column of a JSONL file, or made up if there is none."""
    if file:
        return [
            json.loads(line)["question"] for line in file.read_text().splitlines()[count * round :][:count]
        ]
    return [_word_problem(random.Random(f"{round} {row}")) for row in range(count)]


def _word_problem(rng):
    a, b, c, d = rng.sample(range(3, 40), 4)
    thing = rng.choice(["loaves", "tickets", "plants", "notebooks", "candles"])
    return (
        f"{a} boxes of {thing} reach a shop on Monday, with {b} in each. On Tuesday it sells {c} {thing} "
        f"at ${d} each, and on Wednesday half of the rest at ${d - 1} each. How much money did it take?"
    )


ROLLOUT_WARM_UP = [(ids(40, "warm", i), Sampling(n=8, max_tokens=4 + i, ignore_eos=True)) for i in range(2)]
SCORING_WARM_UP = [(ids(64, "warm"), [ids(32, "warm", i) for i in range(4)])]


def linear_flops(model, prompts, num_outputs):
    """The arithmetic in the linear layers for tokens drawn or scored. A shared prefix counts once."""
    read = len({tuple(prompt[:end]) for prompt in prompts for end in range(1, len(prompt))})
    body = sum(weight.numel() for weight in model.model.layers.parameters())
    return 2 * (body * (read + num_outputs) + model.lm_head.weight.numel() * num_outputs)
