"""The example judge, in a reward worker that calls a gateway in front of a model that says a script."""

import asyncio
import json
import runpy
from pathlib import Path

import pytest
from openai.types.chat.chat_completion import Choice

from pipeline import Pipeline, PipelineError
from pipeline.config import WorkerConfig
from pipeline.protocol.errors import is_outage
from tests.support.gateways import Gateway
from tests.support.scripted_model import real_template, save_scripted
from tests.support.serving import rewarder, serving
from workers.cli.build import build_engine
from workers.roles.generate import Generate
from workers.usercode import import_with_digest

JUDGE = str(Path(__file__).parents[3] / "examples/judge.py")


class Recording(Generate):
    async def handle(self, job, context):
        self.question = job.prompt[-1]["content"]
        return await super().handle(job, context)


@pytest.mark.slow
@pytest.mark.expect_log("the reward .* failed on job", "did not rank")
async def test_the_judge_ranks_a_group_or_gives_an_error(any_url, run, tmp_path, monkeypatch):
    script = ["<think>", "RANKING: 1 > 2 > 3", "</think>", "RANKING: 2 > 3 > 1"]
    model = save_scripted(tmp_path, script, real_template("qwen3"), special=["<think>", "</think>"])
    judge = Recording(build_engine(WorkerConfig(model=model, device="cpu", cache_gib=0.01)))
    with Gateway(any_url, f"{run}-judge") as gateway:
        monkeypatch.setenv("JUDGE_URL", f"{gateway.url}/v1")
        async with (
            serving(any_url, gateway.run, judge),
            serving(any_url, run, rewarder(f"{JUDGE}:rank")),
            Pipeline(any_url, run=run) as pipe,
        ):

            async def rewards(texts):
                await pipe.submit("Name a river.", completions=texts, stages=["reward"])
                batch = await anext(pipe.results(groups=1, until_empty=True))
                if batch.failures:
                    raise batch.failures[0].error
                return [sample.reward for sample in batch.groups[0].samples]

            texts = ["Nile", "Alps", "Rhine", "Nile"]
            ranked = await rewards(texts)
            shown = sorted(set(texts), key=judge.question.index)
            assert ranked == [dict(zip(shown, [0, 1, 0.5], strict=True))[text] for text in texts]
            with pytest.raises(PipelineError, match="did not rank 2 responses"):
                await rewards(["Nile", "Alps"])


@pytest.mark.parametrize(
    ("verdict", "finish_reason"),
    [
        ("RANKING: 2 < 1", "stop"),
        ("RANKING: 2 = 1", "stop"),
        ("2 > 1", "stop"),
        ("RANKING: 1 > 1", "stop"),
        ("RANKING: 2", "stop"),
        ("RANKING: 2 > 1", "length"),
    ],
)
def test_an_unreadable_verdict_raises(verdict, finish_reason):
    choice = Choice(index=0, finish_reason=finish_reason, message={"role": "assistant", "content": verdict})
    with pytest.raises(ValueError, match="did not rank"):
        import_with_digest(f"{JUDGE}:read_ranking")[0](choice, 2)


@pytest.mark.parametrize(
    ("status", "body", "outage"),
    [
        ("hangs up", {}, True),
        ("is silent", {}, True),
        (429, {}, True),
        (503, {}, True),
        (200, {"error": "overloaded"}, True),
        (200, {"choices": [{"finish_reason": "abort", "message": {"content": "RANKING: 2 > 1"}}]}, True),
        (200, {"choices": [{"finish_reason": "stop", "message": {"content": "Both are fine."}}]}, False),
        (401, {}, False),
    ],
)
async def test_a_judge_that_fails_gives_no_reward(monkeypatch, status, body, outage):
    async def answer(reader, writer):
        await reader.readuntil(b"2048")
        if isinstance(status, int):
            data = json.dumps(body)
            head = f"HTTP/1.1 {status} X\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
            writer.write(f"{head}\r\n\r\n{data}".encode())
        if status != "hangs up":
            await reader.read()
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1")
        monkeypatch.setenv("JUDGE_TIMEOUT", "0.1" if status == "is silent" else "60")
        judge = runpy.run_path(JUDGE)
        async with judge["client"]:
            [error] = await asyncio.gather(judge["rank"](["q"], ["Nile", "Alps"]), return_exceptions=True)
    assert isinstance(error, Exception)
    assert is_outage(error) == outage


def test_the_judge_is_shown_each_image_once_and_not_as_text():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    chat = [{"role": "user", "content": [image]}]
    text, *images = runpy.run_path(JUDGE)["as_content"]({"task": chat, "responses": {1: chat}})
    assert json.loads(text["text"])["task"] == [{"role": "user", "content": [{"image": 1}]}]
    assert images == [image]
