"""Random conversations through an episode's whole request path: retries, saved turns, and the real parser.

`test_templates.py` tests the recorder alone. Here the model's text is cut at any token, and the agent
passes back whatever the parser made of it.
"""

import asyncio
import json
import os

import pytest

from pipeline import Group, Sample, Sampling
from pipeline.gateway.openai_chat import ChatRequest
from pipeline.protocol.samples import ChatOptions
from pipeline.serving.role import JobContext
from tests.support.templates import FAMILIES, Episode, tokenizer_of  # noqa: F401
from workers.engine.stop import StopChecker
from workers.episodes.endpoint import RetryHeaders
from workers.episodes.progress import read_episodes
from workers.episodes.runner import Attempt
from workers.episodes.turns import Turns

SEEDS = int(os.environ.get("TEST_SEEDS", "1"))
JOB = Group(id="job", prompt="Hi", sampling=Sampling(max_tokens=1000, seed=1))


class Model:
    """Stands in for a session. It says what the test has chosen, and notes each draw."""

    def __init__(self, episode):
        self.episode = episode
        self.tokenizer = episode.tokenizer.fingerprint
        self.next_ids = None

    async def generate(self, prompt_ids, sampling, **_):
        ids, self.next_ids = self.next_ids, None
        assert ids, "a retry or a replay was generated"
        stop = StopChecker(self.episode.tokenizer, prompt_ids, sampling)
        logprobs = [-1.0 - len(self.episode.draws)] * len(ids)
        self.episode.draws.append((list(prompt_ids), ids))
        reason = stop.finish_reason(ids) or "length"
        return Sample(token_ids=ids, logprobs=logprobs, text=stop.text(ids), finish_reason=reason)


class Conversation:
    """An agent's side of an episode, over any number of attempts."""

    def __init__(self, episode):
        self.episode = episode
        self.model = Model(episode)
        self.context = JobContext()
        self.history = []  # each request, with its reply
        self.start_attempt()

    def start_attempt(self):
        self.context = JobContext(bytearray(self.context.journal))
        [saved] = read_episodes(self.context, 1)
        self.turns = Turns(JOB, 0, saved, tokenizer=self.episode.tokenizer, session=self.model)
        self.attempt = Attempt(self.turns, saved, max_turns=100, timeout=60)

    async def replay(self):
        self.start_attempt()
        for body, reply in self.history:
            assert await self.send(body) == reply

    async def send(self, body, **headers):
        turn = await self.attempt.chat(ChatRequest.parse(json.loads(body)), RetryHeaders(**headers))
        return turn.samples[0].reply

    async def turn(self, messages, kind):
        """Ask for a reply of this kind, perhaps with retries. Returns the grown history."""
        episode = self.episode
        ids = episode.draw(episode.spelling(*episode.reply(kind)))
        self.model.next_ids = ids[: episode.random.randrange(1, len(ids))] if kind == "cut" else ids
        body = json.dumps({"messages": messages, "tools": episode.options.tools})
        key = episode.random.choice([None, str(len(self.history))])
        retries = [{"is_retry": not key}] * episode.random.randrange(3)
        replies = await asyncio.gather(
            *(self.send(body, idempotency_key=key, **one) for one in [{}, *retries])
        )
        reply = replies[0]
        assert all(other == reply for other in replies)
        assert ("tool_calls" in reply) == (kind == "call")
        self.history.append((body, reply))
        following = episode.question()
        if kind == "call":
            following |= {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"]}
        return [*messages, episode.as_sent(reply), following]

    def sample(self):
        return self.turns.sample(None, list(range(len(self.history))))


@pytest.fixture
def converse(tokenizer_of):  # noqa: F811
    def converse(name, seed):
        episode = Episode(tokenizer_of(name), FAMILIES[name], f"{name} {seed}")
        template = episode.tokenizer.response_template(None)
        if not (template and template.has_calls):
            episode.options = ChatOptions()
        return Conversation(episode)

    return converse


@pytest.mark.parametrize("name", FAMILIES)
async def test_each_draw_has_loss_once_through_retries_and_replays(converse, name):
    for seed in range(SEEDS):
        conversation = converse(name, seed)
        episode = conversation.episode
        kinds = ["answer", "cut", *["call"] * bool(episode.options.tools)]
        messages = [episode.question()]
        for _ in range(5):
            event = episode.random.choice(["grow", "grow", "replay", "draw twice", "rewrite"])
            if event == "replay":
                await conversation.replay()
            elif event == "draw twice":
                await conversation.turn(messages, episode.random.choice(kinds))
            elif event == "rewrite":
                messages = [episode.question(), *messages[1:]]
            messages = await conversation.turn(messages, episode.random.choice(kinds))
        episode.check_losses(conversation.sample())


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_growing_history_is_one_row_through_retries_and_replays(converse, name):
    """Templates that drop past thinking keep it within a run of tool calls."""
    for seed in range(SEEDS):
        conversation = converse(name, seed)
        episode = conversation.episode
        kinds = ["call"] * bool(episode.options.tools) + ["answer", "cut"] * (not episode.family.thinks)
        messages = [episode.question()]
        for _ in range(3 if kinds else 0):
            messages = await conversation.turn(messages, episode.random.choice(kinds))
            await conversation.replay()
        messages = await conversation.turn(messages, "answer")
        assert len(conversation.sample().sequences) == 1
