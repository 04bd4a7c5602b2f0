"""The dialects' typed requests, without a server."""

import pytest

from pipeline import InvalidRequest
from pipeline.gateway import dialects
from pipeline.gateway.openai_chat import ChatRequest
from pipeline.gateway.openai_completions import CompletionRequest


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        (dialects.AtroposRequest, {"prompt": "a", "logprobs": "2"}, "logprobs: expected a whole number"),
        (dialects.AtroposRequest, {"prompt": "a", "stream": True}, "stream: not supported"),
        (dialects.SGLangRequest, {"logprob_start_len": -2}, "logprob_start_len: expected a whole number"),
        (CompletionRequest, {"prompt_logprobs": 0, "stream": True}, "prompt_logprobs: not supported"),
        (ChatRequest, {}, "messages: "),
        (ChatRequest, {"messages": [{"content": [{"type": "video_url"}]}]}, "messages: .*'video_url'"),
        (ChatRequest, {"messages": [{"content": [{"type": "audio", "text": ""}]}]}, "messages: .*'audio'"),
    ],
)
def test_an_error_starts_with_the_field(kind, body, message):
    with pytest.raises(InvalidRequest, match=f"^{message}"):
        kind.parse(body)


def test_nulls_and_unknown_names_pass():
    request = CompletionRequest.parse({"stream": None, "stream_options": None, "user": "me", "top_k": 3})
    assert not request.stream
    assert not request.stream_options.include_usage
    assert request.parameters == {"user": "me", "top_k": 3}


def test_prompts_are_unwrapped_but_not_converted():
    assert dialects.AtroposRequest.parse({"prompt": {"prompt_token_ids": [1, "2"]}}).prompt == [1, "2"]
    turn = {"role": "user", "content": [{"text": "a"}, {"text": "b"}], "name": "me"}
    assert ChatRequest.parse({"messages": [turn]}).messages == [{**turn, "content": "a\nb"}]
