"""Images on every route that takes a chat."""

import base64
import io
import random

import httpx
import pytest
from PIL import Image

from pipeline import Group, Sample
from pipeline.client.jobs import make_job
from pipeline.gateway import app
from pipeline.gateway.handlers import GatewayConfig
from pipeline.gateway.run_client import RunClient
from pipeline.protocol.images import image_hash, image_part
from pipeline.protocol.status import WorkerInfo

_file = io.BytesIO()
Image.frombytes("RGB", (40, 40), random.Random(0).randbytes(4800)).save(_file, "PNG")
FILE = _file.getvalue()
BASE64 = base64.b64encode(FILE).decode()
URL = f"data:image/png;base64,{BASE64}"
PART = image_part(image_hash(FILE))
MAX_BODY = 2000  # less than the picture


def chat(part):
    return [{"role": "user", "content": [part]}]


def openai(url):
    return {"type": "image_url", "image_url": {"url": url}}


def anthropic(url):
    source = {"type": "base64", "media_type": "image/png", "data": BASE64}
    return {"type": "image", "source": source if url == URL else {"type": "url", "url": url}}


def result(url, **fields):
    return chat({"type": "tool_result", "tool_use_id": "1", "content": [anthropic(url)], **fields})


def call_output(url):
    output = [{"type": "input_image", "image_url": url, "detail": "auto"}]
    return [{"type": "function_call_output", "call_id": "1", "output": output}]


REQUESTS = [
    ("/v1/chat/completions", lambda url: {"messages": chat(openai(url))}),
    ("/tokenize", lambda url: {"messages": chat(openai(url))}),
    ("/generate", lambda url: {"prompt": chat(openai(url))}),
    ("/v1/messages", lambda url: {"messages": chat(anthropic(url))}),
    ("/v1/messages", lambda url: {"messages": result(url)}),
    ("/v1/messages/count_tokens", lambda url: {"messages": result(url)}),
    ("/v1/responses", lambda url: {"input": chat({"type": "input_image", "image_url": url})}),
    ("/v1/responses", lambda url: {"input": call_output(url)}),
]


@pytest.fixture
def jobs():
    return []


@pytest.fixture
async def http(jobs, monkeypatch):
    """A gateway whose jobs are built as the client builds them, and then finish at once."""

    async def workers(*_):
        return [WorkerInfo(model="m")]

    async def generate(prompt, sampling, session=None, allow_final_assistant=False, **options):
        jobs.append(make_job(prompt, sampling, **options))
        return Group(id="a", prompt_ids=[1], samples=[Sample(text="", finish_reason="stop")])

    client = RunClient("redis://unused.invalid", "run", max_jobs=9)
    monkeypatch.setattr(client, "workers", workers)
    monkeypatch.setattr(client.pipe, "generate", generate)
    served = app.create(client, GatewayConfig(max_body=MAX_BODY, image_room=len(URL)))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(served), base_url="http://gateway") as http:
        yield http


@pytest.mark.parametrize(("route", "body"), REQUESTS)
async def test_a_route_takes_an_image_but_no_path_and_no_url(http, jobs, tmp_path, route, body):
    path = tmp_path / "private.png"
    path.write_bytes(FILE)
    for name in (str(path), path.as_uri(), "https://example.invalid/a.png"):
        reply = await http.post(route, json=body(name))
        assert (reply.status_code, "send a base64 data URL" in reply.text) == (400, True)
    reply = await http.post(route, json=body(URL))
    assert reply.status_code == 200, reply.text
    [job] = jobs
    assert (job.prompt[0]["content"], job.image_files_of()) == ([PART], [FILE])


async def test_an_error_keeps_its_image_and_the_processors_kwargs_reach_the_job(http, jobs):
    await http.post("/v1/messages", json={"messages": result(URL, is_error=True)})
    assert jobs[0].prompt[0]["content"] == [{"type": "text", "text": "Error:"}, PART]
    for name in ("mm_processor_kwargs", "processor_kwargs"):
        await http.post("/v1/chat/completions", json={"messages": chat(openai(URL)), name: {"max_pixels": 9}})
    assert [job.processor_kwargs for job in jobs] == [None, {"max_pixels": 9}, {"max_pixels": 9}]


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"type": "video_url", "video_url": {"url": "a"}}, "video_url"),
        ({"type": "input_audio", "input_audio": {"data": "a"}}, "input_audio"),
        ({"type": "file", "file": {"file_id": "a"}}, "'file'"),
        (PART, "0 given"),  # a hash must not name an image of another's job
    ],
)
async def test_other_parts_are_refused_by_name_beside_an_image(http, part, words):
    messages = [{"role": "user", "content": [openai(URL), part]}]
    reply = await http.post("/v1/chat/completions", json={"messages": messages})
    assert (reply.status_code, words in reply.text) == (400, True), reply.text


async def test_only_images_may_take_a_body_past_its_limit(http):
    for body in ({"prompt": [1] * MAX_BODY}, {"prompt": chat(openai(URL)) * 2}):
        assert (await http.post("/generate", json=body)).status_code == 413
