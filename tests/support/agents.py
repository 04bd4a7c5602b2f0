"""Agents for tests. `by_name` runs the one that a job's `meta["do"]` names."""

import asyncio
import json
import os
import random
import signal
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tests.support import service


def by_name(episode):
    return globals()[episode.meta["do"]](episode)


def post(episode, body, headers=None, timeout=60):
    """Return the status and the JSON of a chat request."""
    headers = {"Authorization": f"Bearer {episode.api_key}", **(headers or {})}
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(f"{episode.base_url}/chat/completions", data, headers)
    try:
        with urllib.request.urlopen(request, timeout=timeout) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def ask(episode, messages=None, headers=None, timeout=60, **fields):
    status, body = post(episode, {"messages": messages or episode.messages, **fields}, headers, timeout)
    if status != 200:
        raise RuntimeError(body["error"]["message"])
    return body["choices"][0]["message"]


def note(episode, text):
    """Leave a line for the test, which outlives this process."""
    with Path(episode.meta["folder"], str(episode.index)).open("a") as file:
        print(text, file=file)
    return text


def notes(folder, index=0):
    path = Path(folder, str(index))
    return path.read_text().splitlines() if path.exists() else []


def _turn(episode, result):
    episode.messages += [ask(episode), {"role": "user", "content": result}]


def tools(episode):
    """Take three turns. The episodes in `meta["pause"]` wait before the third, until the test says `go`."""
    note(episode, "start")
    for turn in range(3):
        if turn == 2 and episode.index in episode.meta.get("pause", []):
            note(episode, f"paused {os.getpid()}")
            while not Path(episode.meta["folder"], "go").exists():
                time.sleep(0.01)
        _turn(episode, f"{episode.once(note, episode, f'tool {turn}')} {random.random()}")
    return episode.index


async def tools_async(episode):
    async def tool(text):
        return (note(episode, text), b"\xff")

    results = await asyncio.gather(episode.once(tool, "a"), episode.once(tool, "a"))
    assert results == [["a", b"\xff"]] * 2
    await asyncio.to_thread(ask, episode)
    if notes(episode.meta["folder"]).count("killed") == 0:
        note(episode, "killed")
        os.kill(os.getpid(), signal.SIGKILL)
    return {"right": 1, "tidy": 0.5}


def diverges(episode):
    """Ask another second question after a kill."""
    attempt = len(notes(episode.meta["folder"]))
    note(episode, "start")
    _turn(episode, f"attempt {attempt}")
    _turn(episode, "end")
    if not attempt:
        os.kill(os.getpid(), signal.SIGKILL)
    return 1


def delegates(episode):
    """Ask a sub-agent, which makes a branch, and then take two turns."""
    ask(episode, [{"role": "user", "content": "Look it up."}])
    _turn(episode, "more")
    ask(episode)
    return episode.meta["rewards"][episode.index]


def misbehaves(episode):
    ask(episode)
    match episode.index:
        case 0:
            raise KeyError("no such tool")
        case 1:
            os._exit(3)
        case 2:
            note(episode, subprocess.Popen(["sleep", "600"]).pid)
            time.sleep(600)
        case 3:
            return float("nan")
        case 4:
            return "1"
        case 5:
            os.kill(os.getpid(), signal.SIGKILL)
        case 6:
            while True:
                _turn(episode, "more")
        case 7:
            episode.once(object)
    return 1


def holds_the_gil(episode):
    note(episode, subprocess.Popen(["sleep", "600"]).pid)
    note(episode, os.getpid())
    sum(range(10**13))


def swallows_errors(episode):
    with suppress(Exception):
        ask(episode, max_tokens=episode.index + 1)
    return 0


def asks_until_refused(episode):
    """Return 0 as soon as its URL fails, or 1 if the test has said `go`."""
    with suppress(Exception):  # a reply that is cut off raises no OSError
        while not Path(episode.meta["folder"], "go").exists():
            ask(episode, headers={"Idempotency-Key": "k"})
            note(episode, "answered")
        return 1
    note(episode, "refused")
    return 0


def gives_up(episode):
    note(episode, "start")
    try:
        ask(episode, timeout=0.3)
    except OSError:
        note(episode, "gave up")
        return 0
    return 1


def retries(episode):
    with suppress(OSError):
        ask(episode, timeout=0.05)
    first = ask(episode, headers={"x-stainless-retry-count": "1"})
    assert ask(episode, headers={"x-stainless-retry-count": "2"}) == first
    with ThreadPoolExecutor() as pool:
        keyed = list(pool.map(lambda _: ask(episode, headers={"Idempotency-Key": "k"}), range(2)))
    assert keyed[0] == keyed[1] != first
    assert ask(episode) not in (first, keyed[0])


def constrained(episode):
    """Take a free turn, and then one that has a constraint."""
    _turn(episode, "Which?")
    return int(ask(episode, guided_choice=["yes", "no"])["content"] in ("yes", "no"))


def bad_requests(episode):
    good = {"messages": episode.messages}
    cases = [
        (good, {"Authorization": "Bearer wrong"}),
        (b"{", None),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', None),
        ({"messages": [{"content": "no role"}]}, None),
        (good | {"n": 2}, None),
        (good | {"ignore_eos": True}, None),
        (good | {"skip_special_tokens": False}, None),
        (good | {"length_penalty": 2}, None),
        ({"messages": [{"role": "user", "content": "x" * 2**20}]}, None),
    ]
    for body, headers in cases:
        status, reply = post(episode, body, headers)
        note(episode, f"{status} {reply['error']['code']}")
    ask(episode, max_tokens=3, temperature=0, seed=5)
    _turn(episode, "")
    return int(not any(name.startswith("ROLLSTREAM_") for name in os.environ))


def streams(episode):
    from openai import OpenAI

    client = OpenAI(base_url=episode.base_url, api_key=episode.api_key)
    assert [model.id for model in client.models.list()] == [episode.model]
    request = {"model": episode.model, "messages": episode.messages, "logprobs": True}
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    assert sum(len(choice.logprobs.content) for choice in choices) == 5
    text = "".join(choice.delta.content for choice in choices)
    episode.messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Sure?"}]
    ask(episode)


def uses_a_service(episode):
    for _ in range(2):
        ask(episode)
        episode.once(service.call, episode.meta["url"])
        episode.messages.append({"role": "user", "content": "Go on."})
    return 1


def uses_a_key(episode):
    ask(episode)
    return len(os.environ["JUDGE_KEY"])


def saves_much(episode):
    for _ in range(3):
        episode.once(bytes, episode.meta["bytes"])
    return 1


class Counter:
    """An environment in TRL's convention."""

    def reset(self, start, **_):
        self.count = start
        return f" The count is {start}."

    def add(self, amount: int) -> int:
        """Add to the count.

        Args:
            amount: How much to add.
        """
        self.count += asyncio.run(asyncio.sleep(0, amount))  # as a blocking wrapper of an async client does
        return self.count

    async def get_reward(self):
        return self.count
