"""Text that cannot fit, a checkpoint's response template, and what the workers of a stage must share."""

import asyncio
from pathlib import Path

import pytest
import transformers

from pipeline import InvalidRequest, Pipeline, PromptTooLong, Sampling
from pipeline.client.jobs import make_job
from pipeline.config import WorkerConfig
from pipeline.protocol.errors import ModelRefused
from pipeline.protocol.samples import ChatOptions
from pipeline.protocol.status import WorkerInfo
from pipeline.serving.role import JobContext
from pipeline.serving.worker import Worker
from pipeline.streams.transport.connection import Connection
from tests.support.scripted_model import byte_tokenizer, real_template
from tests.support.serving import episodes, serving
from workers.engine.stub import StubEngine
from workers.episodes.recorder import Recorder
from workers.roles import episode
from workers.roles.generate import Generate
from workers.roles.reference import Reference
from workers.text.response_templates import ResponseTemplate
from workers.text.tokenizer import Tokenizer
from workers.validation import prepare

CONTEXT = 131_072
OUTPUT = "a line of a log\n" * 250_000  # 4 MB
THINKS = {
    "start_anchor": "assistant\n",
    "fields": {"thinking": {"open": "<t>", "close": "</t>"}, "content": {}},
}


def load(template="smollm2", context=CONTEXT, eos_token_id=256, response_template=None, pieces=()):
    loaded = byte_tokenizer(real_template(template), pieces=pieces)
    loaded.response_template = response_template
    config = transformers.LlamaConfig(max_position_embeddings=context, eos_token_id=eos_token_id)
    config.name_or_path = str(Path(__file__).parent)  # a folder without a model's files
    return Tokenizer("model", config=config, loaded=loaded)


def engine_with(tokenizer):
    engine = StubEngine()
    engine.tokenizer = tokenizer
    return engine


@pytest.mark.parametrize("entry", ["text", "chat", "completion", "episode"])
async def test_a_huge_text_is_refused_at_a_cost_that_follows_the_context(entry, monkeypatch):
    tokenizer, sizes = load(), []
    encode = tokenizer._loaded.encode
    monkeypatch.setattr(
        tokenizer._loaded, "encode", lambda text, **kw: sizes.append(len(text)) or encode(text, **kw)
    )
    chat = [{"role": "user", "content": "Show the log."}, {"role": "tool", "content": OUTPUT}]
    with pytest.raises(PromptTooLong, match=f"context of {CONTEXT}"):
        if entry == "completion":
            await Reference(engine_with(tokenizer)).handle(make_job([1], completions=[OUTPUT]), JobContext())
        elif entry == "episode":
            Recorder(tokenizer).prompt(chat, ChatOptions())
        else:
            await prepare(tokenizer, make_job(chat if entry == "chat" else OUTPUT))
    assert max(sizes) < CONTEXT / 4
    assert sum(sizes) < 3 * CONTEXT


async def test_a_text_that_just_fits_is_taken_however_long_its_tokens_are():
    token = "-" * 299 + "|"
    job = make_job(token * 999)
    await prepare(load(context=1000, pieces=[token]), job)
    assert len(job.prompt_ids) == 999


async def test_an_unusable_response_template_refuses_only_the_jobs_that_need_it(fake_url, run):
    unusable = {**THINKS, "fields": {"citations": {"open": "<c>", "close": "</c>"}}}
    tokenizer = load(response_template=unusable)
    async with serving(fake_url, run, Generate(engine_with(tokenizer))), Pipeline(fake_url, run) as pipe:
        assert (await pipe.generate("Hi", Sampling(max_tokens=2))).samples[0].text
    with pytest.raises(InvalidRequest, match=r"'citations'.*--response-template"):
        await Generate(engine_with(tokenizer)).handle(make_job("Hi", parse_replies=True), JobContext())
    tokenizer.use_response_template(given := ResponseTemplate(THINKS))
    assert tokenizer.response_template() is given
    assert load("qwen3", response_template=unusable).response_template().has_calls


@pytest.mark.parametrize(
    ("role", "other", "named"),
    [
        (Generate, {"template": "gemma3"}, "chat template"),
        (Generate, {"pieces": ["<tool>"]}, "chat template"),
        (Generate, {"eos_token_id": [256, 10]}, "stop tokens"),
        (Generate, {"response_template": THINKS}, "response template"),
        (Reference, {"template": "gemma3"}, "chat template"),
    ],
)
async def test_a_worker_that_would_give_other_results_is_refused(fake_url, run, role, other, named):
    first, same = role(engine_with(load())), role(engine_with(load()))
    async with serving(fake_url, run, first, same), Connection(fake_url, run) as connection:
        async with Pipeline(fake_url, run) as pipe:
            await pipe.generate(
                [1], Sampling(max_tokens=1), completion_ids=[[2]] if role is Reference else None
            )
        async with asyncio.timeout(10):
            with pytest.raises(ModelRefused, match=named):
                await Worker(connection, role(engine_with(load(**other))), WorkerConfig()).run()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "named"), [({"template": "gemma3"}, "chat template"), ({"eos_token_id": 10}, "stop tokens")]
)
async def test_an_episode_worker_must_agree_with_the_generate_workers(
    fake_url, run, monkeypatch, other, named
):
    engine = engine_with(load())
    engine.report = lambda: WorkerInfo(engine="native", model="m", tokenizer=engine.tokenizer.fingerprint)
    monkeypatch.setattr(episode, "_load_tokenizer", lambda _: load(**other))
    async with serving(fake_url, run, Generate(engine)), Connection(fake_url, run) as connection:
        role = episodes()(connection)
        async with asyncio.timeout(30):
            with pytest.raises(ModelRefused, match=named):
                await Worker(connection, role, WorkerConfig()).run()
