"""A turn sends only its new ids, and gives what a job with the whole prompt gives."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import Group, InvalidRequest, Sample, Sampling
from pipeline.client.sessions import Sessions
from pipeline.protocol.errors import NonFinite, PromptTooLong
from pipeline.protocol.messages import GenerateJob, SessionHistory, Turn
from pipeline.runtime.tasks import cancel
from pipeline.streams.transport.connection import Connection
from tests.support.processes import until
from tests.support.serving import Scripted, serving, state, stub_tokens
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate, PrefixStore

SAMPLING = Sampling(max_tokens=5, seed=3)


class Noting(Generate):
    """Notes how many ids each job brought."""

    def __init__(self, step_seconds=0.0):
        self.engine = StubEngine(step_seconds)
        super().__init__(self.engine)
        self.received = []

    async def handle(self, job, context):
        self.received.append(len(job.prompt_ids))
        return await super().handle(job, context)


@asynccontextmanager
async def session_on(url, run, **options):
    async with Connection(url, run) as connection:
        sessions = Sessions(connection, **options)
        try:
            yield sessions.open("episode")
        finally:
            await sessions.close()


async def joined(url, run, count):
    async def all_have():
        return len((await state(url, run))["workers"]) == count

    await until(all_have)


async def turn(session, prompt, sampling=SAMPLING):
    """Run a turn, check it against the stub's own tokens, and return the whole sequence."""
    sample = await session.generate(prompt, sampling)
    assert [sample.token_ids] == stub_tokens(Group(id="0", prompt_ids=prompt, sampling=sampling))
    assert sample.text == bytes(sample.token_ids).decode()
    return prompt + sample.token_ids


async def test_a_turn_brings_only_what_its_worker_lacks(url, run):
    role = Noting()
    async with serving(url, run, role), session_on(url, run) as session:
        await joined(url, run, 1)
        main = await turn(session, [1] * 100)
        main = await turn(session, [*main, 2, 2])
        helper = await turn(session, [3] * 50)
        main, helper = await asyncio.gather(turn(session, [*main, 4]), turn(session, [*helper, 4]))
        await turn(session, main[:60] + [5] * 7)  # a rewritten history
        await turn(session, main)
    assert role.received == [100, 2, 50, 1, 1, 7, 1]


async def test_a_turn_that_moves_is_sent_whole_and_keeps_its_saved_tokens(url, run):
    first, second = Noting(step_seconds=0.01), Noting()
    async with session_on(url, run) as session:
        async with serving(url, run, first):
            await joined(url, run, 1)
            history = await turn(session, [1] * 100)
            moving = asyncio.create_task(turn(session, [*history, 2], Sampling(max_tokens=500, seed=1)))
            await until(lambda: first.report().tokens >= 15)
        async with serving(url, run, second):
            await turn(session, [*await moving, 3])
            status = await state(url, run)
    assert second.received == [1, 106, 1]
    assert second.report().tokens < 500
    assert status["stages"]["generate"]["failed"] == 0


@pytest.mark.parametrize("trouble", ["full", "slow", "gone"])
async def test_a_turn_stays_with_its_worker_until_that_cannot_take_it(any_url, run, trouble):
    url, first, second = any_url, Noting(), Noting()
    async with session_on(url, run) as session, serving(url, run, first) as (worker,):
        await joined(url, run, 1)
        history = await turn(session, [1] * 100)
        async with serving(url, run, second):
            await joined(url, run, 2)
            for _ in range(3):
                history = await turn(session, [*history, 2])
            if trouble == "full":
                first.engine.free_slots = lambda cached=False: 0
            elif trouble == "slow":
                worker._stragglers._compare = lambda peers: None  # so that it keeps this finding
                worker._stragglers.yields = True
            else:
                worker.stop()
                await joined(url, run, 1)
            history = await turn(session, [*history, 3])
            await turn(session, [*history, 4])
    assert (first.received, second.received) == ([100, 1, 1, 1], [1, 124, 1])


async def test_a_worker_that_is_busy_with_prefill_takes_its_own_turns_and_no_other_job(any_url, run):
    url, first, second = any_url, Noting(), Noting()
    async with session_on(url, run) as session, serving(url, run, first):
        await joined(url, run, 1)
        history = await turn(session, [1] * 100)
        first.engine.free_slots = lambda cached=False: int(cached)
        async with serving(url, run, second):
            await joined(url, run, 2)
            for number in range(3):
                history = await turn(session, [*history, 2])
                await turn(session._sessions.open(str(number)), [1] * 50)
    assert (first.received, second.received) == ([100, 1, 1, 1], [50] * 3)


async def test_a_miss_is_no_evidence_of_any_workers_health(url, run):
    class Failing(Noting):
        async def handle(self, job, context):
            if 666 in job.prompt_ids:
                raise NonFinite("NaN")
            return await super().handle(job, context)

    async with session_on(url, run) as session, serving(url, run, Failing()) as (first,):
        await joined(url, run, 1)
        history = await turn(session, [1] * 100)
        async with serving(url, run, Noting()) as (second,):
            await joined(url, run, 2)
            job = GenerateJob(id="0", prompt_ids=[666], turn=session._history.turn_for([*history, 666]))
            result = await session._sessions.ask(job, session._affinity)
            await first._queue.renew(first._report())
    assert result.turn.missed
    assert (first._health._failures, first._queue.refuted, second._health.proven) == (1, 0, False)


async def test_a_bad_turn_raises_its_own_error_and_the_session_goes_on(fake_url, run):
    role = Noting()
    role.engine.tokenizer.max_model_len, role.engine.tokenizer.vocab_size = 110, 256
    async with serving(fake_url, run, role), session_on(fake_url, run) as session:
        await joined(fake_url, run, 1)
        history = await turn(session, [1] * 90)
        with pytest.raises(PromptTooLong, match="115 tokens"):
            await turn(session, history + [2] * 20)
        with pytest.raises(InvalidRequest, match="token id 999"):
            await turn(session, [*history, 999])
        await turn(session, [*history, 2])
    assert role.received[-1] == 1


async def test_the_turn_of_a_client_that_fell_silent_is_cancelled(any_url, run):
    class Endless(Scripted):
        async def handle(self, job, context):
            job.meta = {"seconds": 60}
            return await super().handle(job, context)

    role = Endless()
    async with serving(any_url, run, role, lease=0.4), session_on(any_url, run, reply_ttl=0.3) as session:
        waiting = asyncio.create_task(session.generate([1], SAMPLING))
        await until(lambda: role.begun)
        await cancel(session._sessions._producer._task)
        await until(lambda: role.cancelled)
        await cancel(waiting)


sequences = st.lists(st.integers(0, 1), min_size=1, max_size=8)


@given(st.lists(sequences, max_size=4), st.lists(sequences, max_size=6), sequences)
def test_a_prefix_is_the_longest_and_is_restored_exactly_or_not_at_all(sent, elsewhere, prompt):
    client, other = SessionHistory("s"), SessionHistory("s")
    for history, kept in ((client, sent), (other, elsewhere)):
        for ids in kept:
            history.add(ids)
    named = client.turn_for(prompt)
    shared = [size for size in range(len(prompt)) if any(ids[:size] == prompt[:size] for ids in sent)]
    assert named.prefix_tokens == max(shared, default=0)
    assert client.prefix_of(named).tolist() == prompt[: named.prefix_tokens]
    assert other.prefix_of(named) in (None, client.prefix_of(named))


async def test_a_worker_forgets_its_least_recent_session_when_it_has_too_many_ids():
    store = PrefixStore(max_tokens=3000)

    async def generate(job):
        job.samples = [Sample(token_ids=[1])]
        return job

    async def missed(session, *, whole):
        history = SessionHistory(session)
        history.add([1] * 1000)
        named = Turn(session=session) if whole else history.turn_for([1] * 1001)
        job = GenerateJob(id="0", prompt_ids=[1] * (1001 - named.prefix_tokens), turn=named)
        result = await store.run_turn(job, named, generate)
        assert result.prompt_ids == []
        return result.turn.missed

    for session in "abac":
        await missed(session, whole=True)
    assert [await missed(session, whole=False) for session in "abc"] == [False, True, False]
