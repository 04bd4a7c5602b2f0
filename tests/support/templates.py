"""Tokenizers with each family's chat template, and episodes on them."""

import json
import random
import re
from dataclasses import dataclass
from functools import cache

import pytest
import transformers

from pipeline import Sample
from pipeline.protocol.codec import decode, encode
from pipeline.protocol.messages import common_length
from pipeline.protocol.samples import ChatOptions
from tests.support.scripted_model import byte_tokenizer, real_template
from workers.episodes.recorder import Recorder, Turn, share_prompt
from workers.text.tokenizer import Tokenizer

PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": "string", "description": name} for name in "ab"},
}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Look.", "parameters": PARAMETERS}}]
WORD = "word"  # one token when it is encoded, but the model draws it letter by letter


@dataclass(frozen=True)
class Family:
    """A template's stop tokens and abilities, and how many rows its two fixed conversations take."""

    stops: tuple[str, ...] = ("<|im_end|>",)
    calls: bool = True
    thinks: bool = False
    chat_rows: int = 1  # for three questions. Three tool calls in a row always take one.


FAMILIES = {
    "smollm2": Family(calls=False),
    "qwen2_5": Family(),
    "qwen3": Family(thinks=True, chat_rows=3),
    "qwen3_instruct_2507": Family(),
    "qwen3_5_think": Family(thinks=True, chat_rows=3),
    "qwen3_coder": Family(),
    "nemotron_3_nano": Family(thinks=True, chat_rows=3),
    "llama3_1": Family(("<|eot_id|>",)),
    "llama3_2": Family(("<|eot_id|>",)),
    "gptoss": Family(("<|return|>", "<|call|>"), thinks=True, chat_rows=3),
    "glm4moe": Family(("<|user|>", "<|observation|>"), thinks=True, chat_rows=3),
    "gemma3": Family(("<end_of_turn>",), calls=False),
    "phi3": Family(("<|end|>",), calls=False),
    "mistral_v3": Family(("</s>",), calls=False),
}


@pytest.fixture(scope="module")
def tokenizer_of(tmp_path_factory):
    @cache
    def load(name):
        folder = tmp_path_factory.mktemp(name)
        stops = FAMILIES[name].stops
        # A template that shows today's date would change at midnight.
        template = real_template(name).replace("strftime_now(", "(")
        loaded = byte_tokenizer(template, special=stops, eos=stops[0], pieces=[WORD])
        loaded.save_pretrained(folder)
        stop_ids = loaded.convert_tokens_to_ids(list(stops))
        transformers.LlamaConfig(eos_token_id=stop_ids).save_pretrained(folder)
        return Tokenizer(str(folder))

    return load


class Episode:
    """Plays both the agent and the model, and notes each draw with the ids that it was drawn from."""

    def __init__(self, tokenizer, family, seed):
        self.tokenizer = tokenizer
        self.family = family
        self.random = random.Random(seed)
        self.options = ChatOptions(tools=TOOLS if family.calls else None)
        self.recorder = Recorder(tokenizer)
        self.draws = []  # prompt ids, drawn ids
        self.stored = []
        self.respelled = {}  # each drawn text, to the template's spelling of it
        self.count = 0

    def words(self):
        self.count += 1
        return f"{WORD} {self.count}é {WORD}{self.count}."

    def question(self):
        return {"role": "user", "content": self.words()}

    def render(self, messages, add_generation_prompt=True):
        return self.tokenizer.render_chat(messages, self.options, add_generation_prompt)

    def turn(self, messages, kind):
        """Draw a reply of this kind. Returns the grown history, and whether the template keeps the turn."""
        prompt = self.recorder.prompt(list(map(self.as_sent, messages)), self.options)
        self.check_shows(prompt.ids, messages)
        if self.random.random() < 0.3:  # a retry after a failed attempt
            assert self.recorder.prompt(list(map(self.as_sent, messages)), self.options).ids == prompt.ids

        reply, following = self.reply(kind)
        text = self.spelling(reply, following)
        if kind == "cut":
            field = self.random.choice([name for name in ("reasoning_content", "content") if name in reply])
            text = text[: text.index(reply[field]) + len(reply[field]) - 2]
            reply = {**reply, "content": "", field: reply[field][:-2]}
        grown = [*messages, reply, following]
        kept = self.render(grown).startswith(self.render(messages) + text)

        ids = self.draw(self.respell(text) if kind == "call" else text)
        logprobs = [-1.0 - len(self.draws)] * len(ids)  # which tells the draws apart
        drawn = Sample(token_ids=ids, logprobs=logprobs, finish_reason="length" if kind == "cut" else "stop")
        self.stored.append(encode(self.recorder.record(prompt, drawn, reply)))
        self.draws.append((prompt.ids, ids))
        return grown, kept

    def draw(self, text):
        """Return ids that spell a text, and that encoding it would not give."""
        return [
            id for piece in re.split(f"(?<=w)(?={WORD[1:]})", text) for id in self.tokenizer.encode(piece)
        ]

    def reply(self, kind):
        """Return a reply, and the message that answers it."""
        reply = {"role": "assistant", "content": self.words()}
        if self.family.thinks:
            reply["reasoning_content"] = self.words()
        if kind != "call":
            return reply, self.question()
        function = {"name": "look", "arguments": json.dumps({"a": self.words(), "b": self.words()})}
        call = {"id": f"call{self.count:05}", "type": "function", "function": function}
        result = {"role": "tool", "tool_call_id": call["id"], "content": self.words()}
        return {**reply, "content": None, "tool_calls": [call]}, result

    def spelling(self, reply, following):
        """Return the reply as the template teaches a model to write it, up to its stop token."""
        messages = [self.question()]
        before = self.render(messages)
        closed = self.render([*messages, reply], add_generation_prompt=False)
        # GLM stops on the header of the next turn.
        header = self.family.stops[-1 if following["role"] == "tool" else 0]
        text = closed[common_length(before, closed) :] + header
        return text[: min(text.index(stop) + len(stop) for stop in self.family.stops if stop in text)]

    def respell(self, text):
        """Write a call's JSON as a model may: without spaces, or with escapes."""
        drawn = self.random.choice(
            [text, text.replace('": ', '":'), re.sub('é(?=[^"<]*")', r"\\u00e9", text)]
        )
        self.respelled[drawn] = text
        return drawn

    def as_sent(self, message):
        """Return a message as an agent may pass it back."""
        message = dict(message)
        if self.random.random() < 0.5:
            message.pop("reasoning_content", None)
        if calls := message.get("tool_calls"):
            arguments = json.loads(calls[0]["function"]["arguments"])
            arguments = self.random.choice(
                [arguments, json.dumps(dict(reversed(arguments.items())), indent=1)]
            )
            message["tool_calls"] = [{**calls[0], "function": {"name": "look", "arguments": arguments}}]
            message["content"] = self.random.choice([None, ""])
        elif message["role"] == "assistant" and self.random.random() < 0.5:
            message |= {"tool_calls": None, "refusal": None}
        return message

    def check_shows(self, prompt_ids, messages):
        """The prompt is the template's text, but for the model's own spelling of its calls."""
        text = self.tokenizer.decode(prompt_ids, after=[], special=True)
        for drawn, spelled in self.respelled.items():
            text = text.replace(drawn, spelled)
        assert text == self.render(messages)

    def check_losses(self, sample=None):
        """Every drawn token has loss once, behind the ids that it was drawn from, and no other has any."""
        sample = sample or self.recorder.sample()
        prompt_ids = share_prompt([sample]).ids
        found = []
        for sequence in decode(encode(sample), Sample).sequences:
            assert sequence.loss_mask == [int(logprob != 0) for logprob in sequence.logprobs]
            for logprob in set(sequence.logprobs) - {0}:
                start = sequence.logprobs.index(logprob)
                drawn = sequence.token_ids[start : start + sequence.logprobs.count(logprob)]
                found.append((prompt_ids + sequence.token_ids[:start], drawn))
        assert sorted(found) == sorted(self.draws)

    def restart(self):
        self.recorder = Recorder(self.tokenizer)
        for body in self.stored:
            self.recorder.restore(decode(body, Turn))

    @property
    def rows(self):
        return len(self.recorder.sample().sequences)
