"""A trainer's view of real episodes that branch: versions, staleness, pacing, rewards and tensors."""

import asyncio
from math import sqrt

import pytest
import torch

from pipeline import Pipeline, Sampling
from tests.support.processes import until
from tests.support.serving import episodes, rewarder, serving, state
from tests.support.trainers import announce, generator, paced
from workers import to_tensors
from workers.engine.stub import StubEngine, logprob_of
from workers.roles.generate import Generate
from workers.roles.reference import Reference

TURN_TOKENS = 4


async def submit(pipe, rewards, stages=("episode",), **job):
    """Submit a group with an episode for each reward. Each has a branch of one turn, and then two turns."""
    sampling = Sampling(n=len(rewards), max_tokens=TURN_TOKENS)
    meta = {"do": "delegates", "rewards": rewards, "answer": 123456789}
    await pipe.submit("Hi", sampling, stages=list(stages), meta=meta, **job)


def token_versions(sequence):
    """Return the version of each token with loss, and check that no other token has one."""
    versions = {at: span.version for span in sequence.versions for at in range(span.start, span.end)}
    assert list(versions) == [at for at, drawn in enumerate(sequence.loss_mask) if drawn]
    return list(versions.values())


def turns_at(*versions):
    return [version for version in versions for _ in range(TURN_TOKENS)]


@pytest.mark.parametrize(
    ("max_staleness", "on_stale", "branch", "main"),
    [(2, "drop", [0], [1, 2]), (1, "regenerate", [2], [2, 2]), (1, "drop", None, None)],
)
async def test_each_turn_has_its_version_and_an_old_branch_makes_the_group_stale(
    any_url, run, max_staleness, on_stale, branch, main
):
    class Updated(Generate):
        """Gets a new version after each of its first two turns."""

        async def handle(self, job, context):
            result = await super().handle(job, context)
            if (version := self.version + 1) <= 2:
                await announce(any_url, run, version)
                await until(lambda: self.version == version)
            return result

    async def finished():
        return (await state(any_url, run))["results"]["waiting"]

    async with (
        serving(any_url, run, lambda own: Updated(StubEngine(), own), episodes()),
        Pipeline(any_url, run) as pipe,
    ):
        await submit(pipe, [1])
        await until(finished)
        batch = await anext(pipe.results(max_staleness=max_staleness, on_stale=on_stale))
    if main is None:
        assert (batch.groups, [job.code for job in batch.dropped]) == ([], ["stale"])
    else:
        (group,) = batch.groups
        assert list(map(token_versions, group.sequences)) == [turns_at(*main), turns_at(*branch)]
        assert group.version == branch[0]


async def test_paced_episodes_and_their_branches_are_on_policy(any_url, run):
    async with serving(any_url, run, generator, generator, episodes()), Pipeline(any_url, run) as pipe:
        results, first = await paced(pipe, 2)
        await asyncio.gather(*(submit(pipe, [0, 1]) for _ in range(8)))
        for version in range(3):
            batch = await (anext(results) if version else first)
            sequences = [sequence for group in batch.groups for sequence in group.sequences]
            assert list(map(token_versions, sequences)) == [turns_at(version, version), turns_at(version)] * 4
            await batch.commit()
            assert (await state(any_url, run))["stages"]["episode"]["finished"] == 2 * (version + 1)
            await announce(any_url, run, version + 1)
        assert "regenerated" not in (await state(any_url, run))["counts"]


async def test_episodes_of_unequal_rewards_reach_the_trainer_as_scored_rows(any_url, run):
    groups = {"equal": [1, 1], "unequal": [0, 1], "graded equal": [None, 0], "graded unequal": [None, 1]}
    roles = generator, episodes(), rewarder("last_number", processes=1), Reference(StubEngine())
    async with serving(any_url, run, *roles), Pipeline(any_url, run) as pipe:
        for id, rewards in groups.items():
            await submit(pipe, rewards, ["episode", "reward", "reference"], id=id, skip_uniform=True)
        batches = [batch async for batch in pipe.results(4, until_empty=True)]
    kept = [group for batch in batches for group in batch.groups]
    assert {job.id for batch in batches for job in batch.dropped} == {"equal", "graded equal"}
    assert {group.id for group in kept} == {"unequal", "graded unequal"}
    for group in kept:
        assert [sample.reward for sample in group.samples] == [0, 1]
        assert [len(sample.branches) for sample in group.samples] == [1, 1]

    tensors = to_tensors(kept[:1])
    drawn = tensors.completion_mask
    assert drawn.sum(1).tolist() == [2 * TURN_TOKENS, TURN_TOKENS] * 2
    scores = torch.tensor([logprob_of(token) for token in tensors.input_ids[drawn].tolist()])
    torch.testing.assert_close(tensors.old_logprobs[drawn], scores)
    torch.testing.assert_close(tensors.ref_logprobs[drawn], scores)
    torch.testing.assert_close(tensors.advantages, sqrt(0.5) * drawn * torch.tensor([[-1], [-1], [1], [1]]))
