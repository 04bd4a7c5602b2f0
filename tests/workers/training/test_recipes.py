"""The recipes' gradients against TRL's, and the learning rate's schedule."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from pipeline import Group, Sample, Sampling
from tests.support.models import ids, oracle
from workers import to_tensors
from workers.training.loss import accumulate_gradient
from workers.training.options import Recipe, TrainOptions

MAX_TOKENS = 9
PROMPT_TOKENS = 4


def make_groups(model):
    """Return two groups whose sampler and reference lie far enough from `model` for every clip to matter."""
    noise = torch.Generator().manual_seed(0)
    groups = []
    for seed in range(2):
        prompt, samples = ids(PROMPT_TOKENS, seed), []
        for length, reward in zip((7, 2, 5, 3), (1.0, 0.0, 0.25, seed), strict=True):
            tokens = ids(length, 10 * seed + length)
            exact = torch.tensor(oracle(model, prompt, tokens, 0.8))
            old, ref = (
                (exact + scale * torch.randn(length, generator=noise)).tolist() for scale in (1.2, 0.3)
            )
            samples.append(Sample(token_ids=tokens, logprobs=old, ref_logprobs=ref, reward=reward))
        sampling = Sampling(n=4, max_tokens=MAX_TOKENS, temperature=0.8)
        groups.append(Group(id=str(seed), prompt_ids=prompt, sampling=sampling, samples=samples))
    return groups


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "theirs"),
    [
        ({}, {"loss_type": "dapo", "beta": 0.01}),
        ({"mean_over": "sequences", "beta": 0.5}, {"loss_type": "grpo", "beta": 0.5}),
        ({"loss": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ({"loss": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        ({"loss": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
        (
            {"loss": "gspo"},
            {
                "loss_type": "grpo",
                "importance_sampling_level": "sequence",
                "epsilon": 3e-4,
                "epsilon_high": 4e-4,
            },
        ),
    ],
    ids=["grpo", "grpo by sequence", "dapo", "dr_grpo", "cispo", "gspo"],
)
def test_the_gradient_is_trls(recipe, theirs, tiny, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": MAX_TOKENS}
    plain = {"use_cpu": True, "bf16": False, "use_bias_correction_kl": False}
    config = GRPOConfig(tmp_path, temperature=0.8, **sizes, **plain, **theirs)
    trainer = GRPOTrainer(tiny(), lambda **_: [], config, Dataset.from_list([{"prompt": "a"}] * 8))
    trainer.model.eval()
    ours = AutoModelForCausalLM.from_pretrained(tiny())
    with torch.no_grad():
        groups = make_groups(ours)

    batch = to_tensors(groups, scale=config.scale_rewards != "none")
    mask = batch.completion_mask[:, PROMPT_TOKENS:].long()
    inputs = {
        "prompt_ids": batch.input_ids[:, :PROMPT_TOKENS],
        "prompt_mask": batch.attention_mask[:, :PROMPT_TOKENS].long(),
        "completion_ids": batch.input_ids[:, PROMPT_TOKENS:],
        "completion_mask": mask,
        "advantages": batch.advantages[:, PROMPT_TOKENS],
        "old_per_token_logps": batch.old_logprobs[:, PROMPT_TOKENS:],
        "ref_per_token_logps": batch.ref_logprobs[:, PROMPT_TOKENS:],
        "num_items_in_batch": mask.sum(),
    }
    trainer.compute_loss(trainer.model, inputs).backward()

    sizes = {"total_tokens": int(mask.sum()), "total_sequences": 8, "micro_batch_tokens": 22}
    losses = [accumulate_gradient(ours, group, Recipe(**recipe), **sizes, autocast=False) for group in groups]
    expected = gradient(trainer.model)
    assert (gradient(ours) - expected).norm() < 1e-5 * expected.norm()
    assert 0 < sum(loss.clipped for loss in losses) < mask.sum()


def test_a_given_setting_wins_over_its_preset():
    recipe = Recipe(loss="dapo", skip_uniform=False, beta=0.1)
    assert (recipe.clip_high, recipe.skip_uniform, recipe.beta) == (0.28, False, 0.1)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [2, 4, 4, 4, 4]), ("linear", [2, 4, 4, 8 / 3, 4 / 3]), ("cosine", [2, 4, 4, 3, 1])],
)
def test_the_learning_rate_warms_up_and_falls(schedule, rates):
    options = TrainOptions(model="m", steps=5, learning_rate=4, warmup_steps=2, schedule=schedule)
    assert list(map(options.learning_rate_at, range(5))) == pytest.approx(rates)
