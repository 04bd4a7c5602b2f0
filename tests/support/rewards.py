"""Reward functions for tests. Some fail in the way that a completion's text names."""

import asyncio
import json
import os
import re
import time
from pathlib import Path


def _length_or_fault(text):
    if text == "raise":
        raise KeyError(text)
    if text == "die":
        os._exit(3)
    return {"nan": float("nan"), "none": None}.get(text, len(text))


def moody(completions, **_):
    if "hang" in completions:
        re.match(r"(a+)+$", "a" * 99 + "b")  # backtracks for ever, and holds the GIL
    return list(map(_length_or_fault, completions))


async def moody_async(completions, **_):
    if "hang" in completions:
        await asyncio.Future()
    if "block" in completions:
        time.sleep(1000)
    if "cancel" in completions:
        raise asyncio.CancelledError
    return list(map(_length_or_fault, completions))


def trl_style(prompts, completions, completion_ids, weight):
    """Uses every column that it names, and takes no `**kwargs`."""
    rows = zip(prompts, completions, completion_ids, weight, strict=True)
    return [
        factor * (len(prompt[0]["content"]) + len(completion[0]["content"]) + len(ids))
        for prompt, completion, ids, factor in rows
    ]


def first_id(completion_ids, **_):
    """Rewards a high first token, which a tiny model learns in a few steps."""
    return [ids[0] / 300 for ids in completion_ids]


def high_first_id(completion_ids):
    return [ids[0] > 150 for ids in completion_ids]


def _count_call(calls):
    """Note a call in the file that the column `calls` names, and return how many there have been."""
    with Path(calls[0]).open("a") as file:
        file.write(".")
        return file.tell()


def ranks(completions, calls, failures):
    """Ranks a group by length. Raises in its first `failures` calls, and on the text "raise"."""
    if _count_call(calls) <= failures[0] or "raise" in completions:
        raise ValueError("cannot rank")
    return [sum(len(other) < len(text) for other in completions) for text in completions]


def is_variable(completions):
    return [name in os.environ for name in completions]


def constant(completions):
    return [1] * len(completions)


def judged(completions):
    """Takes each completion as the JSON of what to return for it."""
    return list(map(json.loads, completions))


def judged_with_a_metric(completions, log_metric):
    log_metric("steps", 9)
    return judged(completions)


def logs(completions, trainer_state, log_metric, log_extra):
    log_metric("samples", len(completions))
    log_extra("length", list(map(len, completions)))
    log_extra("text", completions)
    return {"score": [trainer_state.global_step] * len(completions), "note": completions}


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    right = _length_or_fault(solution_str) == ground_truth
    return {"score": extra_info["worth"] * right, "acc": right, "pred": data_source}


async def compute_score_async(solution_str, **keywords):
    return compute_score(solution_str=solution_str, **keywords)


def compute_scores(data_sources, solution_strs, ground_truths, extra_infos):
    return list(map(compute_score, data_sources, solution_strs, ground_truths, extra_infos))


_arrived = []
_all_arrived = asyncio.Event()


async def waits_for_all(completions, groups):
    """Answers only once `groups` calls are in its process at the same time."""
    _arrived.append(completions)
    if len(_arrived) == groups[0]:
        _all_arrived.set()
    await _all_arrived.wait()
    return list(map(len, completions))


async def slow_judge(completions, calls):
    """Fails in a task of its own, while the calls of other groups wait."""
    _count_call(calls)
    await asyncio.sleep(0.1)
    if "slow" in completions:
        time.sleep(0.2)
    rewards = await asyncio.create_task(moody_async(completions))
    await asyncio.sleep(0.1)
    return rewards


_leaked = []


def leaks(completions):
    _leaked.append(b"x" * (200 << 20))
    return [os.getpid()]


def red_in_images(completions, images, image):
    """Reports how much red each picture has, and then paints over them."""
    found = []
    for pictures, first in zip(images, image, strict=True):
        reds = {str(number): one.getpixel((0, 0))[0] for number, one in enumerate(pictures)}
        found.append({"score": first.getpixel((0, 0))[0] if first else -1, **reds})
        for one in pictures:
            one.paste("black", (0, 0, 2, 2))
    return found


async def red_in_one_sample(solution_str, images):
    return sum(one.getpixel((0, 0))[0] for one in images)


def saves_chats(prompts, completions, path, **columns):
    Path(path[0]).write_text(json.dumps([prompts[0], completions[0]]))
    return [len(one) for one in columns["images"]]


def names_its_container(completions, image="python:3.12"):
    return [len(image)]
