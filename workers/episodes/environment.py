"""Runs an environment class in TRL's convention as an agent.

`reset(**row)` starts an episode, an optional `get_reward()` ends it, and the other public methods are tools.
"""

import asyncio
import copy
import inspect
import json
from collections.abc import Callable
from typing import Any

import aiohttp

from pipeline.protocol.errors import InvalidRequest, PromptTooLong, TooLarge, is_outage
from pipeline.protocol.samples import Chat, content_text
from workers.episodes.agent import Episode

_NOT_TOOLS = ("reset", "get_reward")
_MEDIA = ("image", "image_url", "audio", "video")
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
            if (observation := _call(loop, environment.reset, row)) is not None:
                if not (isinstance(observation, str) or is_parts(observation)):
                    raise TypeError(f"reset must return text, content parts or None, not {observation!r:.80}")
                messages[-1]["content"] = as_text(messages[-1].get("content") or "") + as_text(observation)
            self._converse(loop, episode, environment)
            return _call(loop, environment.get_reward, {}) if hasattr(environment, "get_reward") else None

    def _converse(self, loop: asyncio.Runner, episode: Episode, environment: Any) -> None:
        messages = episode.messages
        for turn in range(episode.max_turns):
            try:
                reply = loop.run(self._ask(episode, messages))
            except PromptTooLong:
                if not turn:
                    raise
                return
            if not reply.get("tool_calls"):
                return
            messages.append(reply)
            calls = reply["tool_calls"]
            results = self._run_tools(loop, environment, [call["function"] for call in calls])
            for call, result in zip(calls, results, strict=True):
                name, content = call["function"]["name"], as_text(result)
                messages.append(
                    {"role": "tool", "tool_call_id": call["id"], "name": name, "content": content}
                )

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


def as_text(value: Any) -> str:
    """Return content or a tool's result as the model reads it under TRL. Only text parts are allowed."""
    return content_text(value) if is_parts(value) else str(value)


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return isinstance(item.get("text"), str) if item.get("type") == "text" else item.get("type") in _MEDIA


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
