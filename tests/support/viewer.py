"""Groups for the viewer's tests, and what the tests of its page share."""

import io
import json

import pytest
from PIL import Image

from pipeline import Group, Sample
from pipeline.protocol.images import image_hash, image_part
from pipeline.protocol.samples import ChatOptions
from pipeline.rows import encode_row
from workers.engine.stub import ByteTokenizer
from workers.episodes.recorder import Recorder, share_prompt

# The browser belongs to the event loop that started it, so its tests and their async fixtures run there.
IN_CHROMIUM = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="session")]

MARKUP = (
    '<img src=x onerror="window.hacked=1"><script>window.hacked=1</script>'
    "</div><b>bold</b> &amp; [a](javascript:1) ${1} {{1}} \u202e \x1b[31m"
)


def rows(page):
    return page.locator(".groups tbody tr")


def sample(text, reward=None, version=0, **fields):
    ids = list(text.encode(errors="replace"))
    spans = [{"version": version, "start": 0, "end": len(ids)}]
    defaults = {"logprobs": [-0.5] * len(ids), "finish_reason": "stop", "versions": spans}
    return Sample(token_ids=ids, text=text, reward=reward, **{**defaults, **fields})


def group(id, *samples, prompt="2 + 2?", **fields):
    return Group(id=id, prompt=prompt, prompt_ids=[5, 6], samples=list(samples), **fields)


def episode(tokenizer):
    """A group whose first episode thinks, calls a tool, changes its version and branches."""
    question = [{"role": "user", "content": "What does tea cost?"}]
    call = {"type": "function", "function": {"name": "price", "arguments": json.dumps({"item": "tea"})}}
    messages = [
        *question,
        {"role": "assistant", "content": None, "reasoning_content": "Look it up.", "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "text", "text": "42 cents"}]},
        {"role": "assistant", "content": "It costs 42."},
    ]
    first, context, last = (
        tokenizer.encode(text, add_special_tokens=False) for text in ("price é", "42", "It")
    )
    ids = first + context + last
    mask = [1] * len(first) + [0] * len(context) + [1] * len(last)
    retry = [*messages[:3], {"role": "assistant", "content": "Forty-two."}]
    solved = Sample(
        token_ids=ids,
        text="It",
        loss_mask=mask,
        logprobs=[-2.5 * drawn for drawn in mask],
        ref_logprobs=[-3.5] * len(ids),
        versions=[
            {"version": 3, "start": 0, "end": len(first)},
            {"version": 4, "start": len(ids) - len(last), "end": len(ids)},
        ],
        messages=messages,
        reward=1,
        branches=[Sample(token_ids=last, logprobs=[-1.0] * len(last), messages=retry)],
    )
    guess = sample("10", 0, messages=[*question, {"role": "assistant", "content": "10"}])
    crashed = Sample(messages=question, error={"code": "agent_error", "message": "KeyError: 'tea'"})
    return group("tea", solved, guess, crashed, prompt=question)


def branching_episode():
    """An episode on the stub's bytes. Its agent writes a reply, and then starts again under a new version."""
    recorder = Recorder(ByteTokenizer())

    def say(role, content):
        return {"role": role, "content": content}

    def play(messages, text, version, **fields):
        reply = say("assistant", text)
        recorder.record(
            recorder.prompt(messages, ChatOptions()), sample(text, None, version, **fields), reply
        )
        return [*messages, reply]

    question = [say("user", "Where to?")]
    chat = play(question, "e", 3)
    play([*chat, say("user", "A wall."), say("assistant", "e"), say("user", "Again.")], "north", 3)
    summary = [*question, say("user", "In short:"), say("assistant", "north"), say("user", "A door.")]
    play(summary, "Your move", 4, loss_mask=[1, 1, 0, 0, 1, 1, 1, 1, 1])
    samples = [recorder.sample(1)]
    return Group(id="maze", prompt=question, prompt_ids=share_prompt(samples).ids, samples=samples)


def append(path, outcomes):
    with path.open("ab") as file:
        file.writelines(encode_row(outcome.row()) for outcome in outcomes)
    return path


def plain_image(colour, size=(6, 4), format="PNG"):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, format)
    return file.getvalue()


def with_images(id, asked, shown):
    """A group with the image `asked` in its prompt. A tool shows `shown` to the first of its two episodes."""
    first, second = image_hash(asked), image_hash(shown)
    question = [{"role": "user", "content": [image_part(first), {"type": "text", "text": "Which colour?"}]}]
    answer = {"role": "assistant", "content": "Red."}
    reply = {"role": "tool", "content": [{"type": "text", "text": "Zoomed:"}, image_part(second)]}
    looked = Sample(
        token_ids=[40, *[9] * 3000, 41],
        loss_mask=[1, *[0] * 3000, 1],
        logprobs=[-1.0, *[0.0] * 3000, -2.0],
        messages=[*question, {"role": "assistant", "content": "Let me look."}, reply, answer],
        image_hashes=[second],
        image_positions=[(1, 3001)],
    )
    return Group(
        id=id,
        prompt=question,
        prompt_ids=[50, *[9] * 2500, 51],
        processor_kwargs={"size": {"longest_edge": 64}},
        image_hashes=[first],
        image_positions=[(1, 2501)],
        image_files={first: asked, second: shown},
        samples=[looked, sample("Red.", messages=[*question, answer])],
    )
