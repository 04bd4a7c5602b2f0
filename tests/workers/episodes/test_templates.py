"""Random conversations through the real chat templates that the installed TRL ships."""

import os

import pytest
import tokenizers
import transformers

from pipeline import Sample
from pipeline.protocol.samples import ChatOptions
from tests.support.templates import FAMILIES, Episode
from tests.support.templates import tokenizer_of as tokenizer_of
from workers.episodes.recorder import Recorder
from workers.text.replies import parse_reply
from workers.text.tokenizer import Tokenizer

SEEDS = int(os.environ.get("TEST_SEEDS", "3"))


def rewrite(episode, messages):
    """Compact a history: drop its start and keep its last exchange, which an agent then holds as text."""
    last = next(one for one in reversed(messages) if one["role"] == "assistant" and not one.get("tool_calls"))
    return [episode.question(), {"role": "assistant", "content": last["content"] or "?"}, episode.question()]


@pytest.mark.parametrize("name", FAMILIES)
def test_random_conversations_are_recorded_exactly(tokenizer_of, name):
    family = FAMILIES[name]
    kinds = ["answer", "cut", *["call", "call"] * family.calls]
    for seed in range(SEEDS):
        episode = Episode(tokenizer_of(name), family, f"{name} {seed}")
        messages, kept = episode.turn([episode.question()], "answer")
        for _ in range(7):
            event = episode.random.choice(["grow"] * 4 + ["restart", "sub-agent", "draw twice", "rewrite"])
            if event == "restart":
                episode.restart()
            elif event == "sub-agent":
                episode.turn([episode.question()], episode.random.choice(kinds))
            elif event == "draw twice":
                episode.turn(messages, episode.random.choice(kinds))
                kept = False
            elif event == "rewrite":
                messages = rewrite(episode, messages)
                kept = False
            expected_rows = episode.rows + (not kept)
            messages, kept = episode.turn(messages, episode.random.choice(kinds))
            assert episode.rows == expected_rows
        episode.check_losses()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_history_that_only_grows_branches_only_where_thinking_is_dropped(tokenizer_of, name):
    family = FAMILIES[name]
    for kind, rows in [("answer", family.chat_rows), *[("call", 1)] * family.calls]:
        episode = Episode(tokenizer_of(name), family, name)
        messages = [episode.question()]
        for _ in range(3):
            messages, _ = episode.turn(messages, kind)
        assert episode.rows == rows
        episode.check_losses()


@pytest.mark.parametrize("kind", ["answer", "call"])
def test_a_reply_that_stops_on_the_wrong_token_is_not_extended(tokenizer_of, kind):
    """GLM's stop token is the next turn's header, and here the model expects the other role."""
    episode = Episode(tokenizer_of("glm4moe"), FAMILIES["glm4moe"], seed=0)
    reply, following = episode.reply(kind)
    text = episode.spelling(reply, {"role": "user" if kind == "call" else "tool"})
    messages = [episode.question()]
    drawn = Sample(token_ids=episode.tokenizer.encode(text), finish_reason="stop")
    episode.recorder.record(episode.recorder.prompt(messages, episode.options), drawn, reply)
    episode.turn([*messages, reply, following], "answer")
    assert episode.rows == 2


def test_the_text_after_a_stop_token_gains_no_leading_space(tmp_path):
    """A SentencePiece tokenizer puts a space before the first word of a text."""
    pieces = ["</s>", "\N{LOWER ONE EIGHTH BLOCK}", *"[]abc"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    template = (
        "{% for turn in messages %}"
        "{{ '[' ~ turn.content ~ ']' if turn.role == 'user' else turn.content ~ '</s>' }}"
        "{% endfor %}"
    )
    loaded = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, eos_token="</s>"
    )
    loaded.save_pretrained(tmp_path)
    transformers.LlamaConfig(eos_token_id=0).save_pretrained(tmp_path)
    tokenizer = Tokenizer(str(tmp_path))
    messages = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant", "user"], "abc", strict=True)
    ]
    recorder = Recorder(tokenizer)
    drawn = Sample(token_ids=loaded.convert_tokens_to_ids(["b", "</s>"]))
    recorder.record(recorder.prompt(messages[:1], ChatOptions()), drawn, messages[1])
    assert recorder.prompt(messages, ChatOptions()).ids == tokenizer.encode_prompt(messages)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1"])
def test_parsed_calls_and_malformed_ones_stay_in_one_sequence(tokenizer_of, name):
    episode = Episode(tokenizer_of(name), FAMILIES[name], name)
    messages = [episode.question()]
    for is_malformed in (False, False, True, False):
        prompt = episode.recorder.prompt(messages, episode.options)
        ids = episode.tokenizer.encode(episode.spelling(*episode.reply("call")))
        drawn = Sample(token_ids=ids[:-20] if is_malformed else ids)
        drawn.finish_reason = "length" if is_malformed else "stop"
        reply = parse_reply(episode.tokenizer, prompt.ids, drawn, episode.options)
        assert ("tool_calls" not in reply) == is_malformed
        episode.recorder.record(prompt, drawn, reply)
        reply = {field: value for field, value in reply.items() if field != "reasoning_content"}
        messages = [*messages, reply, {"role": "tool", "content": episode.words()}]
    assert episode.rows == 1
