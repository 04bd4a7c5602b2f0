"""Other servers' parameters and replies, and the executor's keys."""

import asyncio
import weakref

import pytest

from pipeline import Executor, InvalidRequest, Sample, Sampling, Span
from pipeline.compat import sglang
from pipeline.compat.parameters import sampling_from
from pipeline.protocol.messages import GenerateJob
from tests.support.serving import serving, stubs


def test_aliases_nulls_and_neutral_values_are_accepted():
    fields = {"max_new_tokens": 5, "top_p": None, "repetition_penalty": 1.0, "min_p": 0, "user": "me"}
    assert sampling_from(fields, max_tokens=9, top_p=0.5) == Sampling(max_tokens=5, top_p=0.5)


@pytest.mark.parametrize(
    "field",
    [
        {"length_penalty": 1.1},
        {"do_sample": False},
        {"guided_json": "{"},
        {"structured_outputs": {"structural_tag": "a"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
        {"guided_regex": "a", "regex": "b"},
        {"grammar": "a", "regex": "b"},
    ],
)
def test_a_parameter_that_would_change_the_samples_is_refused_by_name(field):
    with pytest.raises(InvalidRequest, match=next(iter(field))):
        sampling_from(field)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"response_format": {"type": "text"}, "regex": "", "thinking_token_budget": -1}, {}),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": None}}}},
            {"json_schema": {"const": None}},
        ),
        (
            {"structured_outputs": {"choice": ["a"], "json": None, "disable_any_whitespace": False}},
            {"choices": ["a"]},
        ),
        ({"json_schema": '{"type": "null"}'}, {"json_schema": {"type": "null"}}),
        ({"ebnf": 'root ::= "a"', "min_new_tokens": 2}, {"grammar": 'root ::= "a"', "min_tokens": 2}),
        ({"logit_bias": {"7": -1}, "max_thinking_tokens": 0}, {"logit_bias": {7: -1}, "thinking_budget": 0}),
    ],
)
def test_other_servers_words_are_translated(theirs, ours):
    assert sampling_from(theirs) == Sampling(**ours)


async def test_the_executor_uses_a_parameter_or_refuses_it_by_name(fake_url, run):
    def use():
        with Executor(fake_url, run) as executor:
            return executor.submit([[5], [5]], [{"max_new_tokens": 1, "top_logprobs": 2}, {"typical_p": 0.5}])

    async with serving(fake_url, run, *stubs()):
        used, refused = await asyncio.to_thread(use)
    assert [len(top) for top in used.result()["meta_info"]["output_top_logprobs"]] == [2]
    with pytest.raises(InvalidRequest, match="typical_p"):
        refused.result()


def test_prompt_logprobs_begin_at_start_with_a_token_that_has_none():
    scores = Sample(
        token_ids=[6, 7], logprobs=[-1.0, -2.0], top_token_ids=[[1], [2]], top_logprobs=[[-0.5], [-0.25]]
    )
    sample = Sample(
        token_ids=[8], logprobs=[-3.0], finish_reason="stop", versions=[Span(version=2, start=0, end=1)]
    )
    group = GenerateJob(id="a", prompt_ids=[5, 6, 7], prompt_scores=scores, samples=[sample])
    [reply] = sglang.replies(group, start=1)
    assert reply["meta_info"] == {
        "id": "a-0",
        "finish_reason": {"type": "stop", "matched": 8},
        "prompt_tokens": 3,
        "completion_tokens": 1,
        "weight_version": "2",
        "weight_versions": [{"version": "2", "start": 0, "end": 1}],
        "output_token_logprobs": [[-3.0, 8, None]],
        "input_token_logprobs": [[None, 6, None], [-2.0, 7, None]],
        "input_top_logprobs": [None, [[-0.25, 2, None]]],
    }


async def test_each_reply_comes_back_under_the_key_of_its_prompt(fake_url, run):
    def prompt_lengths():
        short = {"max_new_tokens": 2}
        with Executor(fake_url, run) as executor:
            executor.submit([[5], [5, 5]], short)
            executor.submit([[5] * 3, [5] * 4], short, keys=("a", "b"))
            executor.submit([5] * 5, short, keys=("one", "key"))
            return {one.key(): one.result()["meta_info"]["prompt_tokens"] for one in executor.as_completed()}

    async with serving(fake_url, run, *stubs()):
        assert await asyncio.to_thread(prompt_lengths) == {0: 1, 1: 2, "a": 3, "b": 4, ("one", "key"): 5}


async def test_an_executor_used_through_its_futures_frees_the_results(fake_url, run):
    def use():
        with Executor(fake_url, run) as executor:
            requests = executor.submit([[5]] * 20, {"max_new_tokens": 2})
            for request in requests[2:]:
                request.result()
            kept = requests[2]
            alive = weakref.WeakSet(requests)
            del requests, request
            executor.join()
            return len(alive), sorted(request.key() for request in executor.as_completed()), kept.key()

    async with serving(fake_url, run, *stubs()):
        assert await asyncio.to_thread(use) == (3, [0, 1, 2], 2)
