"""Agents that show the model pictures. They read them from `meta["folder"]`, by the names in `meta`."""

import base64
import json
import os
import time
import urllib.request
from pathlib import Path

from tests.support.agents import ask, note


def by_name(episode):
    return globals()[episode.meta["do"]](episode)


def encoded(episode, name):
    return base64.b64encode(Path(episode.meta["folder"], name).read_bytes()).decode()


def shown(episode, name, role="tool"):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(episode, name)}"}}
    return {"role": role, "content": [{"type": "text", "text": "See:"}, image]}


def looks(episode):
    """Answer each reply with the next of this episode's pictures. With `pause`, wait before the last."""
    *names, last = episode.meta["pictures"][episode.index]
    for name in names:
        episode.messages += [ask(episode, **episode.meta.get("fields", {})), shown(episode, name)]
    episode.messages += [ask(episode, **episode.meta.get("fields", {})), shown(episode, last)]
    if episode.meta.get("pause"):
        note(episode, f"paused {os.getpid()}")
        while not Path(episode.meta["folder"], "go").exists():
            time.sleep(0.01)
    ask(episode, **episode.meta.get("fields", {}))
    return sum(picture.width for picture in episode.images)


def ignores_the_prompt(episode):
    ask(episode, [shown(episode, episode.meta["pictures"][episode.index], "user")])
    return 1


def uses_each_api(episode):
    """Get a picture from a tool through each API, and then count the tokens of the last request."""

    def post(path, **body):
        headers = {"Authorization": f"Bearer {episode.api_key}"}
        request = urllib.request.Request(f"{episode.base_url}/{path}", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    url = f"data:image/png;base64,{encoded(episode, 'a')}"
    output = [{"type": "input_image", "image_url": url, "detail": "auto"}]
    post("responses", input=[{"type": "function_call_output", "call_id": "1", "output": output}])
    source = {"type": "base64", "media_type": "image/png", "data": encoded(episode, "b")}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": source}]}
    body = {"messages": [{"role": "user", "content": [result]}], "max_tokens": 4}
    used = post("messages", **body)["usage"]["input_tokens"]
    return int(post("messages/count_tokens", **body)["input_tokens"] == used)
