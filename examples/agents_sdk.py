"""An agent of the OpenAI Agents SDK as an episode. Only the model's address comes from Rollstream.

    pip install openai-agents
    rollstream worker episode --model MODEL --agent examples/agents_sdk.py:solve

A row needs the column `answer`.
"""

import os

from agents import Agent, MaxTurnsExceeded, ModelBehaviorError, Runner, function_tool


@function_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def solve(episode):
    os.environ.update(episode.env)  # each episode has its own process
    agent = Agent(name="calculator", instructions="Use the tool for every sum.", tools=[add])
    try:
        result = await Runner.run(agent, episode.messages, max_turns=4)
    except (MaxTurnsExceeded, ModelBehaviorError):  # the policy's own mistakes earn 0
        return 0.0
    return float(str(episode.meta["answer"]) in result.final_output)
