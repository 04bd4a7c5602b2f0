"""Large replies are encoded in pieces, between which the gateway's event loop serves other requests."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from pipeline import Group
from pipeline.compat import sglang
from pipeline.gateway import replies as encoding
from pipeline.gateway.replies import PIECE_BYTES, LazyArray, ReplyEncoder, json_fragments
from pipeline.protocol.arrays import PackedArray
from pipeline.protocol.messages import GenerateJob
from pipeline.runtime.tasks import cancel
from tests.support.gateways import (
    COLUMNS,
    MESSAGES,
    Finished,
    events,
    gateway,
    growing,
    make_group,
    make_sample,
)

CHAT = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 20, "return_token_ids": True}
COMPLETION = {"prompt": "Hello", "logprobs": 20, "return_token_ids": True}


@asynccontextmanager
async def bytes_encoded_by_turn(monkeypatch):
    """Yield a list that gets, for each turn of the event loop, how much JSON was encoded in it."""
    turns = [0]

    def dumps(value, dumps=encoding._dumps):
        text = dumps(value)
        turns[-1] += len(text)
        return text

    async def count_turns():
        while True:
            await asyncio.sleep(0)
            turns.append(0)

    monkeypatch.setattr(encoding, "_dumps", dumps)
    counter = asyncio.create_task(count_turns())
    yield turns
    await cancel(counter)


def chat_content(sample):
    def describe(id, logprob):
        return {"token": f"token_id:{id}", "logprob": logprob, "bytes": None}

    rows = zip(*(getattr(sample, name) for name in COLUMNS), strict=True)
    return [
        {**describe(id, one), "top_logprobs": list(map(describe, ids, top))} for id, one, ids, top in rows
    ]


@pytest.fixture(scope="module")
def group():
    samples = make_group(n=2, tokens=700).samples
    return GenerateJob(id="a", prompt_ids=[1, 2], samples=samples, prompt_scores=make_sample(700, seed=9))


@pytest.mark.parametrize(
    ("route", "body"),
    [
        pytest.param("/v1/chat/completions", CHAT, id="chat"),
        pytest.param("/v1/chat/completions", {**CHAT, "stream": True}, id="streamed chat"),
        pytest.param("/v1/completions", COMPLETION, id="completion"),
        pytest.param("/v1/completions", {**COMPLETION, "stream": True}, id="streamed completion"),
        pytest.param("/generate", {"prompt": "Hello", "logprobs": 20}, id="atropos"),
        pytest.param("/generate", {"text": ["Hello"], "top_logprobs_num": 20}, id="sglang"),
    ],
)
async def test_a_turn_of_the_loop_encodes_a_small_part_of_a_reply(group, monkeypatch, route, body):
    client = Finished(group)
    async with gateway(client) as http, bytes_encoded_by_turn(monkeypatch) as turns:
        reply = await http.post(route, json=body)
    assert len(reply.content) > 10 * PIECE_BYTES
    assert sum(turns) > 0.9 * len(reply.content)
    assert max(turns) < 3 * PIECE_BYTES
    assert all(isinstance(sample.peek("top_logprobs"), PackedArray) for sample in client.group.samples)


async def test_many_large_replies_share_one_piece_in_each_turn(monkeypatch):
    async def finish(pieces):
        return [piece async for piece in pieces]

    encoder = ReplyEncoder()
    replies = [encoder.pieces(json_fragments(LazyArray(["x" * 100] * 3000))) for _ in range(10)]
    for pieces in replies:
        await anext(pieces)
    async with bytes_encoded_by_turn(monkeypatch) as turns:
        await asyncio.gather(*map(finish, replies))
    assert sum(turns) > 30 * PIECE_BYTES
    assert max(turns) < 1.5 * PIECE_BYTES


@pytest.mark.slow
async def test_livez_answers_throughout_a_chat_of_16_samples_with_top_logprobs():
    group = Group(id="a", prompt_ids=[1], samples=[make_sample(2000)] * 16)
    async with gateway(Finished(group)) as http:
        chat = asyncio.create_task(http.post("/v1/chat/completions", json={**CHAT, "n": 16}))
        answered = 0
        while not chat.done():
            answered += (await http.get("/livez")).is_success
            await asyncio.sleep(0)
    assert chat.result().content.count(b'"logprob":') == 16 * 2000 * 21
    assert answered > 16 * 2000 / 200  # once in 200 tokens


async def test_the_pieces_add_up_to_each_dialects_reply(group):
    async with gateway(Finished(group)) as http:
        chat = (await http.post("/v1/chat/completions", json=CHAT)).json()
        completion = (await http.post("/v1/completions", json=COMPLETION)).json()
        atropos = (await http.post("/generate", json={"prompt": "Hello"})).json()
        replies = (await http.post("/generate", json={"text": ["Hello"], "logprob_start_len": 1})).json()
    assert replies == sglang.replies(group, start=1)
    assert chat["prompt_token_ids"] == atropos["prompt_token_ids"] == [1, 2]
    for index, sample in enumerate(group.samples):
        assert chat["choices"][index]["logprobs"]["content"] == chat_content(sample)
        assert chat["choices"][index]["message"]["content"] == sample.text
        assert completion["choices"][index]["token_ids"] == atropos["token_ids"][index] == sample.token_ids
        logprobs = completion["choices"][index]["logprobs"]
        assert [list(top.values()) for top in logprobs["top_logprobs"]] == sample.top_logprobs
        assert logprobs["text_offset"][-1] == len("".join(logprobs["tokens"][:-1]))
        assert [sorted(map(int, entry)) for [entry] in atropos["logprobs"][index]] == [
            sorted(ids) for ids in sample.top_token_ids
        ]


async def test_a_small_reply_has_a_length():
    async with gateway(Finished(make_group(n=1, tokens=3))) as http:
        reply = await http.post("/v1/chat/completions", json=CHAT)
    assert int(reply.headers["content-length"]) == len(reply.content)


async def test_a_stream_of_a_group_that_grows_in_place_sends_each_token_once():
    group = make_group(n=2, tokens=30)
    async with gateway(Finished(group, growing(group, step=10))) as http:
        chunks = events(await http.post("/v1/chat/completions", json={**CHAT, "stream": True}))
    assert [chunk["prompt_token_ids"] for chunk in chunks] == [[1, 2], None] * 2 + [None] * 6
    for index, sample in enumerate(group.samples):
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert [part["finish_reason"] for part in parts] == [None, None, None, None, "length"]
        assert [id for part in parts for id in part["token_ids"]] == sample.token_ids
        assert "".join(part["delta"]["content"] for part in parts) == sample.text
        assert [entry for part in parts for entry in part["logprobs"]["content"]] == chat_content(sample)


class CountsReads(list):
    """A list that counts the items which are read from it."""

    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found

    def __iter__(self):
        self.reads += len(self)
        return super().__iter__()


async def test_an_update_reads_only_its_new_tokens():
    def updates():
        for partial in growing(group, step=2):
            if not columns:
                for name in COLUMNS:
                    columns.append(CountsReads(getattr(partial.samples[0], name)))
                    setattr(partial.samples[0], name, columns[-1])
            yield partial

    group, columns = make_group(n=1, tokens=200), []
    async with gateway(Finished(group, updates())) as http:
        assert len(events(await http.post("/v1/completions", json={**COMPLETION, "stream": True}))) == 101
    assert all(200 <= column.reads <= 4 * 200 for column in columns)


async def test_a_stream_fails_if_the_result_differs_from_what_was_sent():
    other = Group(id="a", prompt_ids=[1, 2], samples=[make_sample(5, seed=1)])
    async with gateway(Finished(make_group(n=1, tokens=10), growing(other, step=5))) as http:
        first, error = events(await http.post("/v1/completions", json={**COMPLETION, "stream": True}))
    assert first["choices"][0]["finish_reason"] is None
    assert "other tokens" in error["error"]["message"]
