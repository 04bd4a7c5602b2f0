"""Each route uses a field or refuses it by name, and answers in the shape that its clients read."""

import json

import openai
import pytest

from pipeline.gateway.openai import finished_response
from pipeline.gateway.openai_chat import ChatFormatter, ChatRequest
from tests.support.gateways import MESSAGES, Finished, events, gateway, growing, make_group

CHAT, TEXT, TOKENS = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
# Each place in which a client can put a field: the route, and a function from the fields to the body
PARAMETERS = {
    "chat": (CHAT, lambda fields: {"messages": MESSAGES, **fields}),
    "completion": (TEXT, lambda fields: {"prompt": "a", **fields}),
    "atropos": ("/generate", lambda fields: {"prompt": "a", **fields}),
    "atropos extra_body": ("/generate", lambda fields: {"prompt": "a", "extra_body": fields}),
    "sglang": ("/generate", lambda fields: {"input_ids": [5], "sampling_params": fields}),
    "tokens": (TOKENS, lambda fields: {"token_ids": [5], "sampling_params": fields}),
}
PLACES = PARAMETERS | {
    "atropos prompt": ("/generate", lambda fields: {"prompt": {"prompt_token_ids": [5], **fields}}),
    "beside sglang's": ("/generate", lambda fields: {"input_ids": [5], **fields}),
    "beside tokens'": (TOKENS, lambda fields: {"token_ids": [5], **fields}),
    "tokenize": ("/tokenize", lambda fields: {"messages": MESSAGES, **fields}),
}


class Recording(Finished):
    async def generate(self, _, samplings, **__):
        [self.sampling] = samplings
        return [self.group]


@pytest.fixture
def client():
    return Recording(make_group(n=1, tokens=2))


@pytest.fixture
async def post(client):
    async def post(place, **fields):
        route, body = PLACES[place]
        return await http.post(route, json=body(fields))

    async with gateway(client) as http:
        yield post


def assert_refused(reply, name):
    assert (reply.status_code, name in reply.text) == (400, True), name


async def test_a_field_that_would_change_the_result_is_refused_by_name_wherever_it_stands(post):
    fields = {
        "reasoning_budget": 64,
        "multi_modal_data": {"image": "a.png"},
        "return_routed_experts": True,
        "return_hidden_states": True,
        "session_params": {"id": "earlier"},
        "guided_whitespace_pattern": " ",
        "top_h": 0.4,
        "temprature": 0.5,
    }
    for place in PLACES:
        for name, value in fields.items():
            assert_refused(await post(place, **{name: value}), name)


async def test_a_field_that_only_other_routes_use_is_refused_by_name(post):
    for place in PLACES.keys() - {"chat", "tokenize"}:
        assert_refused(await post(place, documents=[{"text": "a"}]), "documents")
    for place, name, value in [
        ("chat", "input_ids", [5]),
        ("chat", "prompt_logprobs", 0),
        ("completion", "messages", MESSAGES),
        ("completion", "top_logprobs", 2),
        ("completion", "add_special_tokens", False),
        ("completion", "sampling_params", {"n": 2}),
        ("sglang", "logprobs", 5),
        ("sglang", "logprob_start_len", 0),
        ("beside sglang's", "sampling_seed", 1),
        ("beside tokens'", "max_new_tokens", 1),
        ("beside tokens'", "output_mode", "text"),
    ]:
        assert_refused(await post(place, **{name: value}), name)


async def test_values_that_only_look_neutral_are_refused(post):
    for name, value in [("logprob_start_len", 0), ("enable_thinking", False), ("web_search_options", {})]:
        assert_refused(await post("chat", **{name: value}), name)
    assert_refused(await post("sglang", max_tokens=1, max_new_tokens=2), "max_new_tokens")
    assert_refused(await post("chat", **{f"label_{number}": 1 for number in range(1025)}), "1,024")


async def test_every_route_passes_on_a_constraint_and_a_penalty(post, client):
    for count, place in enumerate(PARAMETERS, start=1):
        assert (await post(place, guided_regex=f"a{count}", frequency_penalty=1 / count)).status_code == 200
        assert (client.sampling.regex, client.sampling.frequency_penalty) == (f"a{count}", 1 / count)


async def test_replies_with_logprobs_say_what_a_trainer_must_correct_for(post, client):
    [sample] = client.group.samples
    sample.kept_logmass, sample.loss_mask = [0.5, 0.0], [1, 0]
    replies = [
        (await post(place, logprobs=1)).json()["choices"][0] for place in ("chat", "completion", "tokens")
    ]
    replies.append((await post("sglang")).json()["meta_info"])
    assert [(one["kept_logmass"], one["loss_mask"]) for one in replies] == [([0.5, 0], [1, 0])] * 4


async def test_labels_hints_and_neutral_values_pass_and_parameters_are_used(post, client):
    fields = {"user": "me", "split": "train", "metadata": {"a": 1}, "cache_salt": "1", "priority": 3}
    fields |= {"routed_experts_prompt_start": 3, "return_routed_experts": False, "thinking_token_budget": -1}
    fields |= {"reasoning": {"enabled": True}, "documents": None, "min_p": 0.0, "logit_bias": {}}
    fields |= {"guided_decoding_backend": "xgrammar"}
    for top_k, place in enumerate(PARAMETERS, start=1):
        assert (await post(place, top_k=top_k, **fields)).status_code == 200
        assert client.sampling.top_k == top_k
    await post("beside sglang's", skip_special_tokens=False, return_logprob=True)
    assert not client.sampling.skip_special_tokens
    assert (await post("completion", prompt=[5], add_special_tokens=False)).status_code == 200
    assert (await post("chat", top_logprobs=2)).json()["choices"][0]["logprobs"]


@pytest.mark.parametrize("step", [None, 3])
async def test_the_sdk_gathers_each_streamed_logprob_once(step):
    group = make_group(n=3, tokens=7)
    async with gateway(Finished(group, growing(group, step) if step else ())) as http:
        sdk = openai.AsyncOpenAI(base_url="http://gateway/v1", api_key="none", http_client=http)
        async with sdk.chat.completions.stream(model="m", messages=MESSAGES, n=3, logprobs=True) as stream:
            choices = (await stream.until_done()).current_completion_snapshot.choices
    gathered = [[entry.logprob for entry in choice.logprobs.content] for choice in choices]
    assert gathered == [sample.logprobs for sample in group.samples]
    assert [choice.message.role for choice in choices] == ["assistant"] * 3


def test_an_episodes_stream_opens_with_the_role_alone():
    group = make_group(n=1, tokens=2)
    group.samples[0].reply = {"content": "4", "reasoning_content": "hmm"}
    request = ChatRequest.parse({"messages": MESSAGES, "stream": True})
    *lines, _ = finished_response(ChatFormatter(request, "m"), group).body.decode().split("\n\n")[:-1]
    assert [json.loads(line.removeprefix("data: "))["choices"][0]["delta"] for line in lines] == [
        {"role": "assistant", "content": ""},
        {"content": "4", "reasoning_content": "hmm", "reasoning": "hmm"},
    ]


def test_reasoning_is_read_under_either_name():
    sent = [{"reasoning": "a"}, {"reasoning_content": "b", "reasoning": "before an edit"}]
    vllms, ours = ChatRequest.parse({"messages": sent}).messages
    assert (vllms["reasoning_content"], ours) == ("a", {"reasoning_content": "b"})


async def test_the_token_route_gives_each_tokens_id_as_a_number_and_as_a_name(post, client):
    [sample] = client.group.samples
    reply = (await post("beside tokens'", sampling_params={"logprobs": 20}, return_token_ids=True)).json()
    [choice] = reply["choices"]
    assert (reply["output_mode"], reply["prompt_token_ids"]) == ("tokens", [1, 2])
    assert choice["weight_versions"] == [{"version": "1", "start": 0, "end": 2}]
    for entry, id, top in zip(
        choice["logprobs"]["content"], sample.token_ids, sample.top_token_ids, strict=True
    ):
        assert (entry["token_id"], entry["token"], entry["rank"]) == (id, f"token_id:{id}", top.index(id) + 1)
        assert [(one["rank"], one["token_id"]) for one in entry["top_logprobs"]] == list(enumerate(top, 1))


@pytest.mark.parametrize("count", [0, 2, 5])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_completions_top_logprobs_hold_the_sampled_token(post, client, count, stream):
    [sample] = client.group.samples  # each token is the fourth likeliest
    sample.top_token_ids = [row[:count] for row in sample.top_token_ids]
    sample.top_logprobs = [row[:count] for row in sample.top_logprobs]
    reply = await post("completion", logprobs=count, stream=stream)
    columns = (events(reply)[0] if stream else reply.json())["choices"][0]["logprobs"]
    tops = columns["top_logprobs"]
    assert [top[token] for top, token in zip(tops, columns["tokens"], strict=True)] == sample.logprobs
    assert [len(top) for top in tops] == [count + (count < 4)] * 2
