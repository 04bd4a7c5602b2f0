"""Finds where a model's thinking ends, by the tags that the common model families use."""

import re

THINKING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_TAG = re.compile("|".join(map(re.escape, [*THINKING_TAGS, *THINKING_TAGS.values()])))
_IN_A_SENTENCE = re.compile(r"(?<=[^\s>] )|(?<=[`'\"(])")  # behind a word and a space, or in quotes


def opens_thinking(prompt: str) -> bool:
    """Return whether a prompt ends with an opening tag, so that its completions have only the closing one."""
    return prompt.rstrip().endswith(tuple(THINKING_TAGS))


def after_thinking(text: str, *, starts_in_thinking: bool = False, has_thought: bool = False) -> str:
    """Return the text behind the thinking. It is empty if the thinking never ends.

    Once the model has thought, a tag in a sentence is part of its answer. With `has_thought`, the text is a
    message's content, whose thinking was taken out.
    """
    is_thinking, start = starts_in_thinking, 0
    for tag in _TAG.finditer(text):
        if has_thought and not is_thinking and _IN_A_SENTENCE.match(text, tag.start()):
            continue
        is_thinking = tag[0] in THINKING_TAGS
        if not is_thinking:
            has_thought, start = True, tag.end()
    return "" if is_thinking else text[start:]
