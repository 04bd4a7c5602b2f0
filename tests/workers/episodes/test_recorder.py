"""The recorder, on the stub's tokenizer. `test_templates.py` has real chat templates."""

import pytest

from pipeline import Group, Sample, Span
from pipeline.protocol.codec import decode, encode
from pipeline.protocol.samples import ChatOptions, EpisodeError
from pipeline.runtime.tasks import first_of
from pipeline.serving.role import JobContext
from workers import to_tensors
from workers.engine.stub import ByteTokenizer, StubEngine, logprob_of
from workers.episodes.recorder import Recorder, Turn, share_prompt
from workers.roles.reference import Reference


class TaggedTokenizer(ByteTokenizer):
    """Each turn is `[`, the role's first letter, the content and `]`."""

    def render_chat(self, messages, options, add_generation_prompt=True):
        text = "".join(f"[{turn['role'][0]}{turn['content']}]" for turn in messages)
        return text[:-1] if options.continue_final_message else text + "[a" * add_generation_prompt


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def draw(recorder, prompt, content, ending="", version=0, **fields):
    ids = list((content + ending).encode())
    spans = [Span(version=version, start=0, end=len(ids))]
    drawn = Sample(token_ids=ids, text=content, logprobs=list(map(logprob_of, ids)), versions=spans, **fields)
    return recorder.record(prompt, drawn, assistant(content))


def ask(recorder, messages, content, ending="]", prefill=False, **fields):
    prompt = recorder.prompt(messages, ChatOptions(continue_final_message=prefill))
    return draw(recorder, prompt, content, ending, **fields)


def rows(sample):
    """Each sequence as text, with the tokens that have loss in capitals."""
    pairs = (zip(one.token_ids, one.loss_mask, strict=True) for one in sample.sequences)
    return ["".join(chr(id).upper() if loss else chr(id) for id, loss in row) for row in pairs]


@pytest.fixture
def recorder():
    return Recorder(TaggedTokenizer())


def test_a_growing_history_is_one_sequence_with_every_column(recorder):
    top = {"top_token_ids": [[7, 8]] * 2, "top_logprobs": [[-1, -2]] * 2, "kept_logmass": [-0.5] * 2}
    ask(recorder, [user("1")], "x", version=3, **top)
    ask(recorder, [user("1"), assistant("x"), user("2")], "y", version=4, kept_kv=True, **top)
    sample = recorder.sample({"right": 1.0, "tidy": 0.5})
    assert bytes(share_prompt([sample]).ids) == b"[u1][a"
    sample = decode(encode(sample), Sample)
    assert rows(sample) == ["X][u2][aY]"]
    assert sample.loss_mask == [1, 1, 0, 0, 0, 0, 0, 0, 1, 1]
    assert sample.logprobs == [*map(logprob_of, b"x]"), *[0] * 6, *map(logprob_of, b"y]")]
    assert sample.kept_logmass == [-0.5 * loss for loss in sample.loss_mask]
    assert sample.top_token_ids == [[7 * loss, 8 * loss] for loss in sample.loss_mask]
    assert sample.versions == [Span(version=3, start=0, end=2), Span(version=4, start=8, end=10)]
    assert sample.messages == [user("1"), assistant("x"), user("2"), assistant("y")]
    assert (sample.reward, sample.rewards["tidy"], sample.text, sample.kept_kv) == (1.5, 0.5, "y", True)


def test_only_some_turns_have_a_kept_mass_or_forced_tokens(recorder):
    turns = [
        ask(recorder, [user("1")], "x", loss_mask=[0, 1]),
        ask(recorder, [user("1"), assistant("x"), user("2")], "y", kept_logmass=[0.5, -2]),
    ]
    replayed = Recorder(TaggedTokenizer())
    for turn in turns:
        replayed.restore(decode(encode(turn), type(turn)))
    for sample in (recorder.sample(), replayed.sample(), replayed.only([0, 1]).sample()):
        assert bytes(share_prompt([sample]).ids) == b"[u1][a"
        assert (sample.loss_mask, sample.kept_logmass) == ([0, 1, *[0] * 6, 1, 1], [*[0] * 8, 0.5, -2])


def test_a_growing_history_is_one_sequence_on_the_stub_engine():
    recorder = Recorder(ByteTokenizer())
    ask(recorder, [user("1")], "x", "")
    ask(recorder, [user("1"), assistant("x"), user("2")], "y", "")
    assert rows(recorder.sample()) == ["user: 1\nX\nuser: 2\nY"]


def test_a_sub_agent_and_a_compaction_are_branches(recorder):
    ask(recorder, [user("1")], "x")
    ask(recorder, [user("sub")], "s")
    ask(recorder, [user("1"), assistant("x"), user("2")], "y")
    ask(recorder, [user("summary")], "z")
    assert rows(recorder.sample()) == ["[usummary][aZ]", "[u1][aX][u2][aY]", "[usub][aS]"]


def test_overlapping_requests_give_their_common_reply_loss_once(recorder):
    ask(recorder, [user("1")], "x")
    prompts = [recorder.prompt([user("1"), assistant("x"), user(text)], ChatOptions()) for text in "23"]
    draw(recorder, prompts[1], "z", "]")
    draw(recorder, prompts[0], "y", "]")
    assert rows(recorder.sample()) == ["[u1][ax][u2][aY]", "[u1][aX][u3][aZ]"]


def test_equal_requests_are_two_draws_and_each_can_go_on(recorder):
    for _ in range(2):
        ask(recorder, [user("1")], "x")
    for content in "yz":
        ask(recorder, [user("1"), assistant("x"), user("2")], content)
    assert rows(recorder.sample()) == ["[u1][aX][u2][aZ]", "[u1][aX][u2][aY]"]


def test_an_edited_reply_is_shown_as_edited(recorder):
    ask(recorder, [user("1")], "x y")
    ask(recorder, [user("1"), assistant("xy"), user("2")], "z")
    assert rows(recorder.sample()) == ["[u1][axy][u2][aZ]", "[u1][aX Y]"]


@pytest.mark.parametrize(("ending", "reason"), [("", "length"), ("stop", "stop")])
def test_a_reply_without_its_closing_token_gets_it_as_context(recorder, ending, reason):
    ask(recorder, [user("1")], "x", ending, finish_reason=reason)
    ask(recorder, [user("1"), assistant("x"), user("2")], "y")
    sample = recorder.sample()
    assert rows(sample) == [f"[u1][aX{ending.upper()}][u2][aY]"]
    assert sample.num_loss_tokens == 3 + len(ending)


def test_a_prefill_and_a_continued_reply_stay_in_the_sequence(recorder):
    ask(recorder, [user("1"), assistant("p")], "x", "", prefill=True)
    ask(recorder, [user("1"), assistant("px")], "y", prefill=True)
    ask(recorder, [user("1"), assistant("pxy"), user("2")], "z")
    assert rows(recorder.sample()) == ["[u1][apXY][u2][aZ]"]


@pytest.mark.parametrize("rewrites", [False, True])
def test_a_stored_turn_does_not_grow_with_the_history(recorder, rewrites):
    messages = [user("long " * 1000)]
    stored = []
    for _ in range(30):
        stored.append(encode(ask(recorder, messages, "thought reply")))
        messages += [assistant("reply" if rewrites else "thought reply"), user("more " * 20)]
    assert max(map(len, stored[1:])) < min(1.1 * len(stored[1]), len(stored[0]) / 10)
    restored = Recorder(tokenizer=None)
    for body in stored:
        restored.restore(decode(body, Turn))
    assert restored.sample() == recorder.sample()
    assert len(restored.sample().sequences) == (30 if rewrites else 1)


async def test_episodes_that_share_no_token_are_scored_and_trained_on():
    recorders = [Recorder(ByteTokenizer()) for _ in range(4)]
    ask(recorders[0], [user("1")], "x", "")
    ask(recorders[1], [{"role": "system", "content": "2"}], "y", "")
    ask(recorders[2], [user("1")], "z", "")  # this one fails, and the last never calls the model
    outcomes = [1.0, 0.0, EpisodeError(code="timeout", message="too slow"), 0.5]
    samples = [recorder.sample(outcome) for recorder, outcome in zip(recorders, outcomes, strict=True)]
    job = Group(id="a", prompt=[user("1")], prompt_ids=share_prompt(samples).ids, samples=samples)
    role = Reference(StubEngine())
    group = await first_of(role.handle(decode(encode(job), Group), JobContext()), role.run())
    batch = to_tensors([group], packed=True, scale=False)
    assert group.prompt_ids == []
    assert batch.input_ids[0].tolist() == samples[0].token_ids + samples[1].token_ids
    assert batch.ref_logprobs[batch.completion_mask].tolist() == list(map(logprob_of, b"xy"))
    assert batch.advantages[batch.completion_mask].tolist() == [0.5, -0.5]
