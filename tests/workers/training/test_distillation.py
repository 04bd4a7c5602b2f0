"""The distillation loss against the KL over the whole vocabulary, and `rollstream train --teacher`."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from pipeline import Group, Sample, Sampling, Scores
from tests.support import gradients
from tests.support.gradients import take_gradient
from tests.support.models import build, ids, oracle, oracle_rows, plain
from tests.support.processes import rollstream
from workers.training.options import Recipe

VOCAB_SIZE = 12
PROMPT = [3, 4, 5]


def log_distribution(model, temperature):
    """The next token's logprobs behind `PROMPT`, with a gradient."""
    return (model(torch.tensor([PROMPT])).logits[0, -1] / temperature).log_softmax(-1)


def scores_of(rows, token_ids, k):
    top = {"top_token_ids": rows.topk(k).indices, "top_logprobs": rows.topk(k).values} if k else {}
    return Scores(logprobs=rows[range(len(token_ids)), token_ids], **top)


def accumulate(model, samples, *, total_tokens, temperature=1.0, micro_batch_tokens=100, **options):
    group = Group(id="a", prompt_ids=PROMPT, sampling=Sampling(temperature=temperature), samples=samples)
    recipe = Recipe(**{"beta": 0, **options})
    return gradients.accumulate(model, [group], recipe, micro_batch_tokens, total_tokens=total_tokens)


@pytest.mark.parametrize(
    ("k", "teacher_size", "stale"),
    [(0, 12, False), (4, 12, False), (12, 12, False), (0, 12, True), (4, 12, True), (16, 16, False)],
)
@pytest.mark.slow
def test_over_all_draws_the_gradient_is_that_of_the_whole_reverse_kl(k, teacher_size, stale):
    student = build(vocab_size=VOCAB_SIZE)
    sampler = build("mistral", vocab_size=VOCAB_SIZE, num_hidden_layers=2) if stale else student
    sampler_logprobs = log_distribution(sampler, 0.8).detach()
    log_q = log_distribution(build("gpt2", vocab_size=teacher_size), 0.8).detach()
    log_p = log_distribution(student, 0.8)
    kl = (log_p.exp() * (log_p - log_q[:VOCAB_SIZE])).sum()
    kl.backward()
    expected = take_gradient(student)

    estimate = 0
    for token, logprob in enumerate(sampler_logprobs.tolist()):
        scores = {"big": scores_of(log_q[None], [token], k)}
        sample = Sample(token_ids=[token], logprobs=[logprob], scores=scores)
        chance = sampler_logprobs[token].exp().item()
        loss = accumulate(student, [sample], total_tokens=1 / chance, temperature=0.8)
        estimate += chance * loss.teacher_kl_sums["big"]

    assert kl > 0.1
    assert estimate == pytest.approx(kl.item(), rel=1e-4)
    assert (take_gradient(student) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("micro_batch_tokens", [4, 100])
def test_the_mean_kl_to_the_teachers_adds_to_the_loss_of_the_rewards(micro_batch_tokens):
    student = build()
    teachers = {"a": build("gpt2"), "b": build("qwen3")}
    completions, masks, rewards = [ids(3, 1), ids(6, 2)], [[1, 1, 1], [1, 0, 0, 1, 1, 1]], [1.0, 0.0]
    samples = []
    plain_loss = 0
    for completion, mask, reward in zip(completions, masks, rewards, strict=True):
        rows = {name: oracle_rows(teacher, PROMPT, completion) for name, teacher in teachers.items()}
        scores = {name: scores_of(log_q, completion, k=300) for name, log_q in rows.items()}
        logprobs = oracle(student, PROMPT, completion)
        samples.append(
            Sample(token_ids=completion, logprobs=logprobs, loss_mask=mask, reward=reward, scores=scores)
        )
        log_p = student(torch.tensor([PROMPT + completion])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
        kl = sum((log_p.exp() * (log_p - log_q)).sum(1) for log_q in rows.values()) / 2
        advantage = (reward - 0.5) / 0.5**0.5
        per_token = 0.3 * kl - advantage * log_p[range(len(completion)), completion]
        plain_loss += (per_token * torch.tensor(mask)).sum() / 7
    plain_loss.backward()
    expected = take_gradient(student)

    accumulate(student, samples, total_tokens=7, teacher_weight=0.3, micro_batch_tokens=micro_batch_tokens)
    assert (take_gradient(student) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.slow
def test_train_distils_a_teacher_without_a_reward(tiny, tmp_path):
    prompts = tmp_path / "in.txt"
    prompts.write_text("a\nb\n")
    teacher = tiny("qwen3", vocab_size=320)
    models = f"--model={tiny()}", f"--teacher={teacher}", "--beta=0", "--cache-gib=0.05"
    sizes = "--steps=12", "--groups=2", "-n", "16", "--max-tokens=2", "--score-top-logprobs=64"
    done = rollstream("train", prompts, *models, *sizes, "--learning-rate=3e-4", f"--out={tmp_path / 'out'}")
    assert done.returncode == 0, done.stderr
    assert "kl to teacher" in done.stderr
    lines = [json.loads(line) for line in (tmp_path / "out" / "metrics.jsonl").read_text().splitlines()]
    assert {line["reward"] for line in lines} == {None}
    assert all(line["teacher_kl"].keys() == {"teacher"} for line in lines)

    def first_token_kl(student):
        """From plain passes, because a step's own estimate from 64 tokens varies by a third."""
        inputs = AutoTokenizer.from_pretrained(tiny())(["a", "b"], return_tensors="pt")["input_ids"]
        log_p, log_q = (plain(name)(inputs).logits[:, -1].log_softmax(-1) for name in (student, teacher))
        return (log_p.exp() * (log_p - log_q[:, : log_p.shape[1]])).sum().item()

    assert first_token_kl(str(tmp_path / "out/checkpoint")) < 0.7 * first_token_kl(tiny())
    assert (tmp_path / "out" / "reward.png").stat().st_size
