"""Reward functions that misbehave on cue."""

import asyncio
import os
import re
import time


def _one(text):
    if text == "raise":
        raise KeyError(text)
    if text == "die":
        os._exit(3)
    return {"nan": float("nan"), "none": None}.get(text, len(text))


def moody(completions, **_):
    if "hang" in completions:
        re.match(r"(a+)+$", "a" * 99 + "b")  # holds the interpreter's lock
    return list(map(_one, completions))


async def moody_async(completions, **_):
    if "hang" in completions:
        await asyncio.Future()
    if "block" in completions:
        time.sleep(1000)
    if "cancel" in completions:
        raise asyncio.CancelledError
    return list(map(_one, completions))


def trl_style(prompts, completions, completion_ids, weight):
    rows = zip(prompts, completions, completion_ids, weight, strict=True)
    return [w * (len(p[0]["content"]) + len(c[0]["content"]) + len(ids)) for p, c, ids, w in rows]


def first_id(completion_ids, **_):
    return [ids[0] / 300 for ids in completion_ids]
