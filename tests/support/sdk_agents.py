"""One agent in each SDK, plain and streaming. Each takes three turns, and reads only `episode.env`."""

import asyncio
import json
import os
import time
from contextlib import suppress
from pathlib import Path

import agents
import anthropic
import openai

from tests.support.agents import note

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TURNS = 3


def with_messages(episode, add, stream):
    client = anthropic.Anthropic().messages
    system = [{"type": "text", "text": "Add.", "cache_control": {"type": "ephemeral"}}]
    tools = [{"name": "add", "input_schema": SCHEMA}]
    ask = {"model": "m", "system": system, "tools": tools, "messages": episode.messages}
    counted = client.count_tokens(**ask).input_tokens
    for turn in range(TURNS):
        if stream:
            with client.stream(**ask, max_tokens=64) as events:
                reply = events.get_final_message()
        else:
            reply = client.create(**ask, max_tokens=64)
        assert turn or reply.usage.input_tokens == counted
        call = reply.content[-1]
        result = {"type": "tool_result", "tool_use_id": call.id, "content": add(**call.input)}
        episode.messages.append({"role": "assistant", "content": reply.content})
        episode.messages.append({"role": "user", "content": [result]})


def with_responses(episode, add, stream):
    client = openai.OpenAI().responses
    tools = [{"type": "function", "name": "add", "parameters": SCHEMA}]
    ask = {"model": "m", "instructions": "Add.", "tools": tools, "input": episode.messages, "store": False}
    for _ in range(TURNS):
        if stream:
            with client.stream(**ask) as events:
                reply = events.get_final_response()
        else:
            reply = client.create(**ask)
        call = reply.output[-1]
        output = add(**json.loads(call.arguments))
        episode.messages += reply.output
        episode.messages.append({"type": "function_call_output", "call_id": call.call_id, "output": output})


def with_agents_sdk(episode, add, stream):
    async def run():
        agent = agents.Agent(name="adder", instructions="Add.", tools=[agents.function_tool(add)])
        if stream:
            async for _ in agents.Runner.run_streamed(
                agent, episode.messages, max_turns=TURNS
            ).stream_events():
                pass
        else:
            await agents.Runner.run(agent, episode.messages, max_turns=TURNS)

    with suppress(agents.MaxTurnsExceeded):
        asyncio.run(run())


CASES = [(sdk, stream) for sdk in (with_messages, with_responses, with_agents_sdk) for stream in (0, 1)]


def solve(episode):
    """Run the case of this episode's index. Its second tool call waits until the test says `go`."""
    assert agents.trace("probe").export() is None  # nothing is uploaded, even without `episode.env`
    os.environ.update(episode.env)
    results = []

    def add(a: int) -> str:
        if len(results) == 1:
            note(episode, "paused")
            while not Path(episode.meta["folder"], "go").exists():
                time.sleep(0.05)
        results.append(episode.once(note, episode, f"sum {a + len(results)}"))
        return results[-1]

    sdk, stream = CASES[episode.index]
    sdk(episode, add, stream)
    return len(results)
