"""The agent and the reward of a chaos run. Each needs a service, and fails on a host that is sick.

The agent takes five turns, each followed by a tool call through `once`. It notes in a journal each time that
it starts, that the tool runs, and that `once` returns.
"""

import http.client
import json
import os
import secrets
import time
import zlib
from pathlib import Path
from urllib.parse import urlsplit

from tests.chaos.conditions import Conditions
from tests.support import service

TURNS = 5
TOOL_SECONDS = 0.05
SLOW_SECONDS = 6  # one call of about every fiftieth episode, which a paced trainer's steps overtake


def note(folder, *words):
    """Append a line to the journal that all processes share. Its order is the order in time."""
    with (folder / "journal").open("a") as journal:
        journal.write(" ".join(map(str, words)) + "\n")


def chat(episode, messages):
    url = urlsplit(episode.base_url)
    connection = http.client.HTTPConnection(url.netloc)
    headers = {"Authorization": f"Bearer {episode.api_key}", "Content-Type": "application/json"}
    body = json.dumps({"model": episode.model, "messages": messages})
    try:
        connection.request("POST", f"{url.path}/chat/completions", body, headers)
        return json.load(connection.getresponse())["choices"][0]["message"]
    except Exception:
        raise ChatFailed from None


class ChatFailed(Exception):
    pass


def meets(kind):
    """True if this worker is under a fault of this kind, which falls on the first worker that looks."""
    conditions = Conditions(Path(os.environ["CHAOS_FOLDER"]))
    own = f"{kind} {os.environ['CHAOS_WORKER']}"
    conditions.rename(kind, own)
    if holds := conditions.holds(own):
        conditions.note_hit(kind)
    return holds


def reward_of(token_ids):
    return sum(token_ids) % 64 / 64


def grade(completion_ids):
    if meets("sicken reward"):
        raise KeyError("JUDGE_KEY")
    service.call(os.environ["CHAOS_JUDGE"])
    return list(map(reward_of, completion_ids))


def solve(episode):
    """Swallow every error of the model's, as many agents do. The reward of -9 must never reach a trainer."""
    try:
        return play(episode, Path(os.environ["CHAOS_FOLDER"]))
    except ChatFailed:
        return -9.0


def play(episode, folder):
    name = f"{episode.messages[0]['content'].split()[1]}/{episode.index}"
    is_slow = zlib.crc32(name.encode()) % 50 == 0
    attempt = secrets.token_hex(4)
    note(folder, "started", attempt, name)

    def tool(turn, text):
        if meets("sicken episode"):
            raise KeyError("TOOL_KEY")
        service.call(os.environ["CHAOS_TOOL"])
        note(folder, "ran", attempt, f"{name}/{turn}")
        time.sleep(SLOW_SECONDS if is_slow and turn == 2 else TOOL_SECONDS)
        return {"checksum": zlib.crc32(text.encode()), "attempt": attempt}

    messages = list(episode.messages)
    for turn in range(TURNS):
        reply = chat(episode, messages)
        result = episode.once(tool, turn, reply["content"])
        note(folder, "returned", attempt, f"{name}/{turn}", result["attempt"])
        if turn == 1:
            (folder / "conditions" / f"busy episode {os.environ['CHAOS_WORKER']}").touch()
        messages += [reply, {"role": "user", "content": f"checksum {result['checksum']}"}]
    return result["checksum"] % 100 / 100
