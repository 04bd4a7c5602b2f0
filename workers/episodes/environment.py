"""Runs an environment class in TRL's convention as an agent.

`reset(**row)` starts an episode, an optional `get_reward()` ends it, and the other public methods are tools.
"""

import asyncio
import copy
import inspect
import json
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

import aiohttp
from PIL.Image import Image

from pipeline.protocol.errors import InvalidRequest, PromptTooLong, TooLarge, is_outage
from pipeline.protocol.image_sources import is_image, take_images
from pipeline.protocol.samples import Chat, content_text
from workers.episodes.agent import Episode
from workers.episodes.images import with_data_urls

_NOT_TOOLS = ("reset", "get_reward")
_OTHER_MEDIA = ("audio", "video")  # parts that are refused by name
_TOO_LONG = (PromptTooLong.code, TooLarge.code, "http_413")


class EnvironmentAgent:
    """Lets the model call an environment's tools until it calls none, or has no turn or context left.

    A replay calls the tools again, which is how a new instance gets the state of the one that died.
    """

    def __init__(self, environment_class: type) -> None:
        from transformers.utils import get_json_schema  # slow to import, and other agents do without

        if not callable(getattr(environment_class, "reset", None)):
            raise InvalidRequest("an environment class needs a reset method")
        self._class = environment_class
        self._schemas = {
            name: get_json_schema(method)
            for name, method in inspect.getmembers(environment_class, inspect.isfunction)
            if not name.startswith("_") and name not in _NOT_TOOLS
        }

    def __call__(self, episode: Episode) -> Any:
        """Play an episode. As in TRL, plain methods run outside the event loop, so they may start one."""
        with asyncio.Runner() as loop:
            environment = self._class()
            messages = episode.messages
            row = {**episode.meta, "prompt": copy.deepcopy(messages)}
            if episode.tools:
                row["tools"] = episode.tools
            if episode.images:
                row |= {"image": episode.images[0], "images": episode.images}
            if (observation := _call(loop, environment.reset, row)) is not None:
                if not (isinstance(observation, str) or _is_content(observation)):
                    raise TypeError(f"reset must return text, parts, images or None, not {observation!r:.80}")
                parts = _as_parts(messages[-1].get("content") or "") + _as_parts(observation)
                messages[-1]["content"] = _joined(parts)
            self._converse(loop, episode, environment)
            return _call(loop, environment.get_reward, {}) if hasattr(environment, "get_reward") else None

    def _converse(self, loop: asyncio.Runner, episode: Episode, environment: Any) -> None:
        messages, files = take_images(episode.messages, folder=Path())
        for turn in range(episode.max_turns):
            try:
                # The endpoint knows the earlier images by their hashes, so only the new ones are sent.
                reply = loop.run(self._ask(episode, with_data_urls(messages, files)))
            except PromptTooLong:
                if not turn:
                    raise
                return
            if not reply.get("tool_calls"):
                return
            calls = reply["tool_calls"]
            results = self._run_tools(loop, environment, [call["function"] for call in calls])
            answers, files = take_images(list(map(_tool_message, calls, results)), folder=Path())
            messages += [reply, *answers]

    async def _ask(self, episode: Episode, messages: Chat) -> dict[str, Any]:
        request = {"messages": messages, "tools": list(self._schemas.values()) or None}
        headers = {"Authorization": f"Bearer {episode.api_key}"}
        async with (
            aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as http,
            http.post(f"{episode.base_url}/chat/completions", json=request) as response,
        ):
            body = await response.json()
        if error := body.get("error"):
            raise (PromptTooLong if error["code"] in _TOO_LONG else InvalidRequest)(error["message"])
        return body["choices"][0]["message"]

    def _run_tools(
        self, loop: asyncio.Runner, environment: Any, functions: list[dict[str, str]]
    ) -> list[Any]:
        """Return the results of a turn's calls. As in TRL, async tools run last, and together."""
        results: list[Any] = []
        for function in functions:
            try:
                if function["name"] not in self._schemas:
                    raise unknown_tool(function["name"])
                results.append(getattr(environment, function["name"])(**json.loads(function["arguments"])))
            except Exception as error:
                results.append(error_result(error))
        return loop.run(_await_all(results))


def unknown_tool(name: str) -> Exception:
    """Return the error of a call to a tool that does not exist, worded as a model reads it under TRL."""
    return ValueError(f"Tool {name} not found.")


def error_result(error: BaseException) -> dict[str, str]:
    """Return a tool's exception as the result that the model reads. An outage is raised instead."""
    if is_outage(error) or not isinstance(error, Exception):
        raise error
    return {"error": str(error)}


def is_parts(value: Any) -> bool:
    """Return whether a value is the parts of a message's content, and not a list of other things."""
    return isinstance(value, list) and bool(value) and all(map(_is_part, value))


def _tool_message(call: dict[str, Any], result: Any) -> dict[str, Any]:
    name, content = call["function"]["name"], _joined(_as_parts(result))
    return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": content}


def _is_content(value: Any) -> bool:
    """True for parts, a PIL image, or a list that has one among texts and parts."""
    items = value if isinstance(value, list | tuple) else [value]
    others = [item for item in items if not isinstance(item, Image)]
    has_picture = len(others) < len(items)
    return is_parts(value) or (has_picture and all(isinstance(one, str) or _is_part(one) for one in others))


def _as_parts(value: Any) -> list[dict[str, Any]]:
    """Return a result as content parts. As under TRL, the model reads any other value as `str` prints it."""
    if not _is_content(value):
        return [{"type": "text", "text": str(value)}]
    if isinstance(value, Image):
        return [{"type": "image", "image": value}]
    return [item if isinstance(item, dict) else _as_parts(item)[0] for item in value]


def _joined(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Return content whose texts are joined as under TRL, with nothing between them."""
    if not any(map(is_image, parts)):
        return content_text(parts)
    joined: list[dict[str, Any]] = []
    for are_images, run in groupby(parts, is_image):
        if are_images:
            joined += run
        elif text := content_text(list(run)):
            joined.append({"type": "text", "text": text})
    return joined


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    if item.get("type") == "text":
        return isinstance(item.get("text"), str)
    return is_image(item) or item.get("type") in _OTHER_MEDIA


async def _await_all(results: list[Any]) -> list[Any]:
    async def finish(result: Any) -> Any:
        try:
            return await result if inspect.iscoroutine(result) else result
        except Exception as error:
            return error_result(error)

    return await asyncio.gather(*map(finish, results))


def _call(loop: asyncio.Runner, method: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    result = method(**keywords)
    return loop.run(result) if inspect.iscoroutine(result) else result
