"""The later stages read a group's ids, and pass on all of its arrays as they came."""

import pytest

from pipeline import Group, InvalidRequest
from pipeline.client.jobs import make_job
from pipeline.protocol.arrays import PackedArray
from pipeline.protocol.codec import decode, encode
from pipeline.runtime.tasks import first_of
from pipeline.serving.role import JobContext
from tests.support.serving import rewarder
from workers.engine.stub import StubEngine, logprob_of
from workers.roles.reference import Reference


async def handled(role):
    job = decode(encode(make_job([1], completion_ids=[[150, 7]], logprobs=[[-1, -2]])), Group)
    [sample] = (await first_of(role.handle(job, JobContext()), role.run())).samples
    assert [type(sample.peek(name)) for name in ("token_ids", "logprobs")] == [PackedArray] * 2
    return sample


async def test_the_reward_stage_leaves_arrays_packed():
    assert (await handled(rewarder("tests.support.rewards:first_id"))).reward == 0.5


async def test_the_reference_stage_leaves_arrays_packed():
    assert (await handled(Reference(StubEngine()))).ref_logprobs == [logprob_of(150), logprob_of(7)]


async def test_a_packed_id_outside_the_vocabulary_is_refused():
    engine = StubEngine()
    engine.tokenizer.vocab_size = 150
    with pytest.raises(InvalidRequest, match="token id 150"):
        await handled(Reference(engine))
