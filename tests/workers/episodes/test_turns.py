"""A turn's work follows its new messages, and its request keeps the name that saved progress has."""

import hashlib
import json

import pytest

from pipeline import Group, InvalidRequest, Sample, Sampling
from pipeline.gateway.openai_chat import ChatRequest
from pipeline.protocol.samples import ChatOptions
from pipeline.serving.role import JobContext
from workers.engine.stub import ByteTokenizer
from workers.episodes import history
from workers.episodes.progress import SavedEpisode
from workers.episodes.recorder import Recorder
from workers.episodes.turns import GenerationFailed, Turns
from workers.text.template_process import TemplateOverLimit

JOB = Group(id="a", prompt="Hi")


def turns_with(tokenizer):
    return Turns(JOB, 0, SavedEpisode(JobContext(), 0, []), tokenizer=tokenizer, session=None)


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def test_a_request_has_the_name_that_earlier_releases_saved_whatever_came_before_it():
    turns = turns_with(ByteTokenizer())
    for texts in (["a"], ["a", "é"], ["a", "é", "c"], ["a", "x", "c"], ["a"], ["b"]):
        messages = list(map(user, texts))
        whole = json.dumps([messages, [None, None, False], [3, ["z"], []]], sort_keys=True)
        _, name = turns.read(ChatRequest.parse({"messages": messages, "max_tokens": 3, "stop": "z"}))
        assert name == hashlib.sha256(whole.encode()).hexdigest()[:32]


def test_a_request_may_replace_the_jobs_processors_and_is_saved_under_them():
    job = Group(
        id="a", prompt="Hi", sampling=Sampling(regex="a+", thinking_budget=5, min_tokens=9, min_p=0.1)
    )
    turns = Turns(job, 0, SavedEpisode(JobContext(), 0, []), tokenizer=ByteTokenizer(), session=None)

    def read(**fields):
        return turns.read(ChatRequest.parse({"messages": [user("a")], "tools": [{"name": "f"}], **fields}))

    turn, _ = read(response_format={"type": "json_object"}, thinking_budget=8, max_tokens=4)
    assert turn.sampling == Sampling(
        json_schema={"type": "object"}, thinking_budget=5, min_tokens=4, max_tokens=4, min_p=0.1
    )
    choices = [
        {},
        {"regex": "b"},
        {"logit_bias": {"1": 2}},
        {"tool_choice": "required"},
        {"parallel_tool_calls": False},
    ]
    assert len({read(**fields)[1] for fields in choices}) == len(choices)


def test_an_image_in_a_later_request_is_refused_by_name_each_time():
    turns = turns_with(ByteTokenizer())
    turns.read(ChatRequest.parse({"messages": [user("a")]}))
    for _ in range(2):
        with pytest.raises(InvalidRequest, match=r"messages\[1\].*'images'"):
            turns.read(ChatRequest.parse({"messages": [user("a"), user("b", images=["a.png"])]}))


async def test_a_template_that_passes_a_limit_is_not_the_agents_fault():
    class Endless(ByteTokenizer):
        def render_chat(self, *_):
            raise TemplateOverLimit("it did not end")

    turns = turns_with(Endless())
    with pytest.raises(GenerationFailed, match="did not end"):
        await turns.answer(*turns.read(ChatRequest.parse({"messages": [user("a")]})))


def test_the_recorder_hashes_and_encodes_each_message_a_fixed_number_of_times(monkeypatch):
    hashed, encoded = [], []
    normalise = history._normalise
    monkeypatch.setattr(history, "_normalise", lambda message: hashed.append(1) or normalise(message))
    tokenizer = ByteTokenizer()
    tokenizer.encode = lambda text: encoded.append(len(text)) or list(text.encode())
    recorder, messages = Recorder(tokenizer), []
    for _ in range(100):
        messages.append(user("more"))
        prompt = recorder.prompt(list(messages), ChatOptions())
        messages.append({"role": "assistant", "content": "x"})
        recorder.record(prompt, Sample(token_ids=list(b"x"), text="x"), messages[-1])
    assert len(hashed) <= 2 * len(messages)
    assert sum(encoded) < recorder.sample().num_tokens
