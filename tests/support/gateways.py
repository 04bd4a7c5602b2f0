"""Gateways to test against, and the groups that they answer with."""

import json
import random

import httpx

from pipeline import Group, Sample
from pipeline.gateway import app
from pipeline.gateway.handlers import GatewayConfig
from pipeline.protocol.codec import decode, encode
from pipeline.protocol.samples import Span
from pipeline.protocol.status import WorkerInfo
from tests.support.processes import ROLLSTREAM, Listener


class Gateway(Listener):
    def __init__(self, redis, run, *flags):
        super().__init__()
        self.redis = redis
        self.run = run
        self.flags = flags
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)

    def command(self):
        return [
            ROLLSTREAM,
            "serve",
            f"--port={self.port}",
            "--redis",
            self.redis,
            "--run",
            self.run,
            *self.flags,
        ]


MESSAGES = [{"role": "user", "content": "Hello"}]
COLUMNS = "token_ids", "logprobs", "top_token_ids", "top_logprobs"


def make_sample(tokens, seed=0):
    draw = random.Random(seed)
    top_ids = [draw.sample(range(150_000), 20) for _ in range(tokens)]
    top_logprobs = [[-draw.randrange(1 << 20) / (1 << 16) for _ in range(20)] for _ in range(tokens)]
    return Sample(
        token_ids=[row[3] for row in top_ids],
        logprobs=[row[3] for row in top_logprobs],
        top_token_ids=top_ids,
        top_logprobs=top_logprobs,
        text="".join(draw.choices("abé\u2028", k=tokens)),
        finish_reason="length",
        versions=[Span(version=1, start=0, end=tokens)],
    )


def make_group(n, tokens):
    return Group(id="a", prompt_ids=[1, 2], samples=[make_sample(tokens, seed) for seed in range(n)])


class Finished:
    """Stands in for `RunClient`. Its jobs give `group`, packed as it comes from Redis."""

    def __init__(self, group, streamed=()):
        self.group = decode(encode(group), Group)
        self._streamed = streamed

    async def workers(self, *_):
        return [WorkerInfo(model="m")]

    async def generate(self, *_, **__):
        return [self.group]

    async def stream(self, *_, **__):
        for group in self._streamed:
            yield group
        yield self.group


def growing(group, step):
    """Yield one group that is extended in place by `step` tokens, up to the tokens of `group`."""
    partial = Group(id="a", prompt_ids=group.prompt_ids)
    partial.samples = [Sample(**{name: [] for name in COLUMNS}) for _ in group.samples]
    for start in range(0, len(group.samples[0].token_ids), step):
        for ours, whole in zip(partial.samples, group.samples, strict=True):
            ours.text = whole.text[: start + step - 1]  # the text lags, as it does before a stop string
            for name in COLUMNS:
                getattr(ours, name).extend(getattr(whole, name)[start : start + step])
        yield partial


def gateway(client):
    transport = httpx.ASGITransport(app.create(client, GatewayConfig(max_body=1 << 20)))
    return httpx.AsyncClient(transport=transport, base_url="http://gateway")


def events(reply):
    *chunks, last = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
    assert last == "[DONE]"
    return [json.loads(chunk) for chunk in chunks]
