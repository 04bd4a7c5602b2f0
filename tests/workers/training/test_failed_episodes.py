"""A training step on a batch in which one group has only failed episodes."""

from pipeline import Batch, Group, Sample
from pipeline.protocol.samples import EpisodeError, Span
from workers.training.folder import Folder, Settings
from workers.training.grpo import Trainer
from workers.training.launch import run_identity
from workers.training.ranks import Ranks


def test_they_count_neither_for_the_reward_nor_for_staleness(tiny, tmp_path):
    folder, ranks = Folder(tmp_path), Ranks()
    identity = run_identity(folder, ranks, model=tiny(), input=None, seed=0)
    settings = Settings(
        model=tiny(),
        steps=1,
        groups=2,
        micro_batch_tokens=64,
        learning_rate=1e-6,
        beta=0,
        stages=["episode"],
        max_staleness=0,
        save_every=1,
        seed=0,
        seeded_draws=True,
        store=tmp_path,
        served_dtype=None,
        identity=identity,
    )
    failed = Sample(loss_mask=[], messages=[], error=EpisodeError(code="agent_error", message="KeyError"))
    good = Sample(token_ids=[7], logprobs=[-1.0], reward=1.0, versions=[Span(version=5, start=0, end=1)])
    groups = [
        Group.model_construct(id=f"{identity.name}/0", prompt_ids=[], samples=[failed]),
        Group.model_construct(id=f"{identity.name}/1", prompt_ids=[6], samples=[good]),
    ]
    trainer = Trainer(settings, [], folder, ranks)
    reports, _ = trainer._optimize(Batch(groups, [], [], 5, lambda: None))
    metrics = trainer._record(reports, step_began=0, seconds_waited=0)
    assert (metrics.reward, metrics.staleness, metrics.tokens) == (1, 0, 1)
