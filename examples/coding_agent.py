"""A coding agent with a shell in a sandbox, for a model that can call tools. It needs the `openai` package.

rollstream run examples/shell.jsonl -o out.jsonl --model M --agent examples/coding_agent.py:solve
"""

import json

from openai import OpenAI

from workers import Sandbox

TURNS = 8
SHELL = {
    "type": "function",
    "function": {
        "name": "shell",
        "description": "Run a bash command. Files last from one command to the next.",
        "parameters": {
            "type": "object",
            "properties": {"command": {"type": "string"}},
            "required": ["command"],
        },
    },
}


def shell(episode, box, arguments):
    try:
        command = str(json.loads(arguments)["command"])
    except (ValueError, KeyError, TypeError):
        return "error: give a command"
    # After a kill the command runs again, which brings its files back. The model is shown the output that
    # it saw before, because a new one may differ, as in a time or a random number.
    result = box.run(command)
    ending = f"killed at the {result.exceeded} limit" if result.exceeded else f"exit code {result.exit_code}"
    return episode.once(lambda: f"{(result.stdout + result.stderr)[-2000:]}[{ending}]")


def solve(episode):
    client = OpenAI(base_url=episode.base_url, api_key=episode.api_key)
    messages = episode.messages
    with Sandbox() as box:
        for _ in range(min(TURNS, episode.max_turns)):
            reply = client.chat.completions.create(model=episode.model, messages=messages, tools=[SHELL])
            message = reply.choices[0].message
            if not message.tool_calls:
                break
            messages.append(message)
            for call in message.tool_calls:
                output = shell(episode, box, call.function.arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
        # The expected output never enters the box.
        result = box.run("python main.py", stdin=episode.meta["stdin"])
    return float(result.exit_code == 0 and result.stdout.split() == episode.meta["stdout"].split())
