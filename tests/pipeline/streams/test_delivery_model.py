"""The delivery protocol under any order of operations, against a model of who holds what."""

import asyncio
import uuid
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from pipeline.protocol.images import image_hash
from pipeline.protocol.status import WorkerInfo
from pipeline.streams.job_queue import EncodedJob, JobQueue
from pipeline.streams.queue_consumer import Checkpoint, QueueConsumer, take_paced, take_results
from pipeline.streams.transport.connection import Connection

GENERATE = "stage:generate"
REFERENCE = "stage:reference"
RESULTS = "reply:results"
STREAMS = [GENERATE, GENERATE, REFERENCE, REFERENCE, RESULTS]  # of each consumer
NEXT = {GENERATE: REFERENCE, REFERENCE: RESULTS}
CONSUMERS = st.integers(0, len(STREAMS) - 1)
IDS = st.sampled_from("abcde")
IMAGES = st.sets(st.sampled_from([b"x", b"yy", b"zzz"])).map(
    lambda files: {image_hash(one): one for one in sorted(files)}
)


def take(consumer, stream, max_jobs):
    if stream == GENERATE:
        return take_paced(consumer, max_jobs, version=0)
    if stream == RESULTS:
        return take_results(consumer, max_jobs, max_in_flight=None)
    return consumer.take(max_jobs)


class QueueModel(RuleBasedStateMachine):
    def __init__(self, url):
        super().__init__()
        self.runner = asyncio.Runner()
        self.connection = Connection(url, uuid.uuid4().hex)
        self.jobs = JobQueue(self.connection)
        self.consumers = [QueueConsumer(self.connection, stream, 600) for stream in STREAMS]
        self.stream = {}  # id -> where the job is
        self.body = {}
        self.progress = {}
        self.images = {}
        self.holder = {}  # id -> the consumer's index, and its delivery
        self.committed = set()
        self.expired = set()  # consumers whose lease has expired
        self.deliveries = []  # all that were ever made, so that a consumer can act on one that it has lost

    def do(self, work):
        async def wrapped():
            return await work

        return self.runner.run(wrapped())

    @rule(id=IDS, images=IMAGES)
    def submit(self, id, images):
        job = EncodedJob(id, "generate,reference", 7, b"job", image_files=images)
        [new] = self.do(self.jobs.submit([job], 99, 999))
        assert new == (id not in self.stream and id not in self.committed)
        if new:
            self.stream[id] = GENERATE
            self.body[id] = b"job"
            self.images[id] = images
            self.progress[id] = b""

    @rule(index=CONSUMERS, max_jobs=st.integers(1, 3), reply_lost=st.booleans())
    def take(self, index, max_jobs, reply_lost):
        consumer = self.consumers[index]
        for delivery in self.do(take(consumer, STREAMS[index], max_jobs)):
            assert (self.stream[delivery.id], self.body[delivery.id]) == (STREAMS[index], delivery.body)
            assert delivery.progress == self.progress[delivery.id]
            assert delivery.id not in self.holder or self.holder[delivery.id][0] in self.expired
            self.holder[delivery.id] = index, delivery
            if reply_lost:
                consumer.drop(delivery)
            else:
                self.deliveries.append((index, delivery))
        self.expired.discard(index)

    def holds(self, index, delivery):
        if delivery.id not in self.holder:
            return False
        holder, held = self.holder[delivery.id]
        return (holder, held.entry, held.attempt) == (index, delivery.entry, delivery.attempt)

    @precondition(lambda self: self.deliveries)
    @rule(data=st.data(), action=st.sampled_from(["finish", "fail", "save", "release"]))
    def act(self, data, action):
        index, delivery = data.draw(st.sampled_from(self.deliveries[::-1]))
        consumer = self.consumers[index]
        if STREAMS[index] == RESULTS or (action == "save" and STREAMS[index] != GENERATE):
            return
        outcome = replace(delivery, body=delivery.body + b"+", code="error" if action == "fail" else "")
        saved = self.progress.get(delivery.id, b"")
        if action == "save":
            twice = [Checkpoint(delivery, len(saved), b"+", None)] * 2
            length = len(saved) + 1 if self.holds(index, delivery) else -1
            assert self.do(consumer.save(twice)) == [length, length]
        elif action == "release":
            self.do(consumer.release(outcome, count_attempt=False))
        else:
            self.do(consumer.finish([outcome]))
        if not self.holds(index, delivery):
            return
        if action == "save":
            self.progress[delivery.id] = saved + b"+"
        elif action != "release":
            self.body[delivery.id] = outcome.body
            self.progress[delivery.id] = b""
        if action != "save":
            del self.holder[delivery.id]
            consumer.drop(delivery)
        if action == "finish":
            self.stream[delivery.id] = NEXT[STREAMS[index]]
        elif action == "fail":
            self.stream[delivery.id] = RESULTS

    @precondition(lambda self: self.deliveries)
    @rule(data=st.data(), images=IMAGES.filter(bool))
    def add_images(self, data, images):
        index, delivery = data.draw(st.sampled_from(self.deliveries[::-1]))
        if STREAMS[index] != RESULTS:
            self.do(self.consumers[index].add_images(delivery, images))
            if self.holds(index, delivery):
                self.images[delivery.id] = self.images[delivery.id] | images

    @rule(index=CONSUMERS)
    def expire_lease(self, index):
        key = f"{self.connection.prefix}leases:{STREAMS[index]}"
        self.do(self.connection.redis.zadd(key, {self.consumers[index].name: 1}, xx=True))
        self.do(self.connection.redis.delete(f"{self.connection.prefix}clock:{STREAMS[index]}"))
        self.expired.add(index)

    @rule(index=CONSUMERS, leave=st.booleans())
    def renew(self, index, leave):
        consumer = self.consumers[index]
        self.do(consumer.leave() if leave else consumer.renew(WorkerInfo()))
        self.connection.last_outage = float("-inf")
        self.expired.discard(index)
        self.holder = {
            id: (holder, delivery)
            for id, (holder, delivery) in self.holder.items()
            if holder != index or delivery.entry in consumer.held
        }
        expected = {id for id, (holder, _) in self.holder.items() if holder == index}
        assert {delivery.id for delivery in consumer.held.values()} == expected

    @rule(id=IDS, commit=st.booleans())
    def delete(self, id, commit):
        if id not in self.stream:
            return
        self.do(self.jobs.commit([id]) if commit else self.jobs.forget([id]))
        del self.stream[id]
        self.holder.pop(id, None)
        if commit:
            self.committed.add(id)

    @invariant()
    def each_job_is_in_one_place(self):
        found = [
            (fields[b"id"].decode(), GENERATE if stream == "backlog" else stream)
            for stream in {*STREAMS, "backlog"}
            for _, fields in self.do(self.connection.redis.xrange(self.connection.prefix + stream))
        ]
        assert sorted(found) == sorted(self.stream.items())

    @invariant()
    def redis_has_the_images_of_the_live_jobs(self):
        keys = self.do(self.connection.redis.keys(f"{self.connection.prefix}image:*"))
        assert {key[-64:].decode() for key in keys} == {
            hash for id in self.stream for hash in self.images[id]
        }

    def teardown(self):
        """From any state, new consumers bring each job to the trainer once, and nothing is left."""
        try:
            for index in range(len(STREAMS)):
                self.expire_lease(index)
            for stream in NEXT:
                worker = QueueConsumer(self.connection, stream, 600)
                self.do(worker.finish(self.do(take(worker, stream, 9))))
            trainer = QueueConsumer(self.connection, RESULTS, 600)
            results = [delivery.id for delivery in self.do(take(trainer, RESULTS, 9))]
            assert sorted(results) == sorted(self.stream)
            self.do(self.jobs.commit(results))
            keys = self.do(self.connection.redis.keys(f"{self.connection.prefix}*"))
            assert not {key.split(b":")[2] for key in keys} & {b"ledger", b"load", b"saved", b"moved"}
            assert not [key for key in keys if b"image" in key]
        finally:
            self.do(self.connection.close())
            self.runner.close()


@pytest.mark.slow
def test_any_order_of_operations(any_url):
    run_state_machine_as_test(
        lambda: QueueModel(any_url), settings=settings(max_examples=120, stateful_step_count=50)
    )
