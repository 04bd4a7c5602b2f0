"""Environment classes, against an endpoint that answers with a script."""

import asyncio
import base64
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image

from pipeline import InvalidRequest
from pipeline.protocol.errors import Unavailable
from pipeline.protocol.images import decode_image, image_hash, image_part
from workers.episodes.environment import EnvironmentAgent


def text(words):
    return {"type": "text", "text": words}


class Room:
    """Its `meta` says what each method gives. An exception is raised."""

    def reset(self, prompt, **row):
        self.prompt, self.row, self.opened = prompt, row, asyncio.Event()
        return self._give("observation")

    def look(self):
        """Look around."""
        return self._give("sight")

    async def listen(self):
        """Listen."""
        return self._give("sight")

    async def wait(self):
        """Wait for the door to open."""
        await asyncio.wait_for(self.opened.wait(), 5)
        return "in"

    async def open(self):
        """Open the door."""
        self.opened.set()
        return "open"

    def get_reward(self):
        return self._give("reward") or {"prompt": self.prompt, **self.row}

    def _give(self, name):
        if isinstance(value := self.row.get(name), Exception):
            raise value
        return value


async def play(*tools, content="Go.", job_tools=None, refusal=None, asked=None, images=(), **meta):
    """Play an episode whose first reply calls `tools`. Return its reward, and its last request's contents."""
    asked = [] if asked is None else asked

    async def chat(request):
        asked.append([message["content"] for message in (await request.json())["messages"]])
        if refusal and len(asked) > 1:
            return web.json_response({"error": {"code": refusal, "message": "no"}}, status=400)
        calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in tools]
        message = {"role": "assistant", "content": "", "tool_calls": calls if len(asked) == 1 else None}
        return web.json_response({"choices": [{"message": message}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    async with TestServer(app) as server:
        fields = {"messages": [{"role": "user", "content": content}], "tools": job_tools, "meta": meta}
        fields["images"] = images
        episode = SimpleNamespace(base_url=server.make_url("/v1"), api_key="key", max_turns=3, **fields)
        return await asyncio.to_thread(EnvironmentAgent(Room), episode), asked[-1]


@pytest.mark.parametrize(
    ("sight", "shown"),
    [
        ([text("A red door.")], "A red door."),
        ([text("A red "), text("door.")], "A red door."),
        ([{"type": "door"}], "[{'type': 'door'}]"),
        ([], "[]"),
        (None, "None"),
        (KeyError("dark"), """{'error': "'dark'"}"""),
    ],
)
async def test_what_the_model_reads_of_a_result(sight, shown):
    _, contents = await play("look", "listen", "reset", sight=sight)
    assert contents[2:] == [shown, shown, "{'error': 'Tool reset not found.'}"]


@pytest.mark.parametrize("content", ["Go.", [text("Go.")]])
@pytest.mark.parametrize("observation", [" Dark.", [text(" Dark"), text(".")]])
async def test_reset_gets_the_row_and_adds_to_the_prompt(content, observation):
    row, contents = await play("look", content=content, job_tools=[{"name": "f"}], observation=observation)
    assert contents[0] == "Go. Dark."
    assert (row["prompt"], row["tools"]) == ([{"role": "user", "content": content}], [{"name": "f"}])


@pytest.mark.parametrize("form", ["PIL", "list", "part", "path", "data URL"])
async def test_an_image_is_sent_once_and_then_named_by_its_hash(form, tmp_path):
    picture = Image.new("RGB", (3, 2), "red")
    picture.save(tmp_path / "a.png")
    url = "data:image/png;base64," + base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    result = {
        "PIL": picture,
        "list": ["", picture],
        "part": [{"type": "image", "image": picture}],
        "path": [{"type": "image", "path": str(tmp_path / "a.png")}],
        "data URL": [{"type": "image_url", "image_url": {"url": url}}],
    }[form]
    asked = []
    await play("look", asked=asked, observation=result, sight=["A ", "door:", Image.new("RGB", (1, 1))])
    [[[go, shown]], [first, _, [door, seen]]] = asked
    file = base64.b64decode(shown["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert decode_image(file).tobytes() == picture.tobytes()
    assert first == [go, image_part(image_hash(file))]
    assert (go, door, seen["type"]) == (text("Go."), text("A door:"), "image_url")


async def test_reset_gets_the_prompts_pictures():
    reward, _ = await play(images=["a picture"])
    assert reward["images"] == ["a picture"]


async def test_what_is_neither_text_nor_an_image_is_refused():
    for name in "observation", "sight":
        with pytest.raises(InvalidRequest, match="'video'"):
            await play("look", **{name: [text("See:"), {"type": "video", "video": "a.mp4"}]})
        with pytest.raises(InvalidRequest, match="not an image"):
            await play("look", **{name: [text("See:"), {"type": "image", "image": b"junk"}]})
    with pytest.raises(TypeError, match="reset must return text"):
        await play(observation={"room": 1})


async def test_a_turns_async_tools_run_together():
    _, contents = await play("wait", "open")
    assert contents[2:] == ["in", "open"]


@pytest.mark.parametrize("code", ["prompt_too_long", "too_large", "http_413"])
async def test_a_result_that_does_not_fit_ends_the_episode_with_its_reward(code):
    reward, _ = await play("look", refusal=code, reward=1.0)
    assert reward == 1.0


@pytest.mark.parametrize("outage", [ConnectionError("away"), Unavailable("busy")], ids=repr)
@pytest.mark.parametrize(
    ("tool", "source"), [("look", "sight"), ("listen", "sight"), ("look", "observation"), ("look", "reward")]
)
async def test_an_outage_is_raised_and_never_shown(tool, source, outage):
    asked = []
    with pytest.raises(type(outage)) as raised:
        await play(tool, asked=asked, **{source: outage})
    assert raised.value is outage
    assert str(outage) not in str(asked)
