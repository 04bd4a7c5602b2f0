"""Single steps of the trainer, on batches that are made by hand."""

import pytest
import torch

from pipeline import Batch, Group, PipelineError, Sample
from pipeline.protocol.samples import EpisodeError, Span
from tests.support.models import oracle, plain
from tests.support.policies import IDENTITY
from workers.training.folder import Folder
from workers.training.grpo import Trainer
from workers.training.ranks import Ranks
from workers.training.settings import Settings


@pytest.fixture
def new_trainer(tiny, tmp_path):
    def new(**options):
        given = {"stages": ["generate", "reward"], "seeds_jobs": True, "served_dtype": torch.float32}
        settings = Settings(model=tiny(), steps=9, store=tmp_path, identity=IDENTITY, **given | options)
        return Trainer(settings, [], Folder(tmp_path), Ranks())

    return new


def batch_of(*groups, version=0):
    return Batch(list(groups), [], [], version, lambda: None)


def test_results_without_a_checkpoint_are_kept(new_trainer, tmp_path):
    for number in 1, 2:
        (tmp_path / "rollouts").mkdir()
        (tmp_path / "rollouts" / "step-1.jsonl").write_text("rows")
        (tmp_path / "metrics.jsonl").write_text(f"line {number}")
        new_trainer()._prepare_folder()
        assert (tmp_path / f"earlier-{number}" / "metrics.jsonl").read_text() == f"line {number}"
        assert (tmp_path / f"earlier-{number}" / "rollouts" / "step-1.jsonl").read_text() == "rows"
        assert (tmp_path / "metrics.jsonl").read_text() == ""


def test_a_gradient_that_is_not_finite_is_skipped_and_in_the_end_stops_the_run(new_trainer):
    def step(logprob):
        samples = [Sample(token_ids=[id], logprobs=[logprob], reward=id) for id in (5, 6)]
        return trainer._learn(batch_of(Group(id="a/0", prompt_ids=[4], samples=samples)))["grad_norm"]

    trainer = new_trainer()
    head = trainer._policy.model.lm_head.weight
    before = head.clone()
    assert step(-1e30) is None and head.equal(before)
    assert step(-5.0) > 0 and not head.equal(before)
    assert [step(-1e30), step(-1e30)] == [None, None]
    with pytest.raises(PipelineError, match="not finite in 3 steps"):
        step(-1e30)


def test_each_minibatch_is_an_update_whose_ratio_is_to_the_weights_before_the_step(new_trainer, tiny):
    model = plain(tiny())
    samples = [
        Sample(token_ids=ids, logprobs=oracle(model, [4, 9], ids, 1.0), reward=reward)
        for reward, ids in enumerate([[5, 7], [6, 8, 3]])
    ]
    groups = [Group(id=f"a/{number}", prompt_ids=[4, 9], samples=samples) for number in range(2)]
    trainer = new_trainer(minibatches=2, beta=0, learning_rate=0.1)
    measured = trainer._learn(batch_of(*groups))
    assert {int(state["step"]) for state in trainer._policy.optimizer.state.values()} == {2}
    assert measured["logprob_gap"] < 1e-4
    assert (measured["tokens"], measured["trained"]) == (10, [0, 1])
    assert 0 < measured["clip_fraction"] <= 0.5  # only the second update can be clipped


def test_failed_episodes_count_neither_for_the_reward_nor_for_staleness(new_trainer):
    failed = Sample(loss_mask=[], messages=[], error=EpisodeError(code="agent_error", message="KeyError"))
    good = Sample(token_ids=[7], logprobs=[-1.0], reward=1.0, versions=[Span(version=5, start=0, end=1)])
    batch = batch_of(
        Group.model_construct(id="a/0", prompt_ids=[], samples=[failed]),
        Group.model_construct(id="a/1", prompt_ids=[6], samples=[good]),
        version=5,
    )
    measured = new_trainer(beta=0, stages=["episode"])._learn(batch)
    assert (measured["reward"], measured["staleness"], measured["tokens"]) == (1, 0, 1)
