"""The gateway as a real process, called as its clients call it, and the executor."""

import asyncio
import base64
import io
import json
import os
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer

from pipeline import Executor, PromptTooLong
from pipeline.runtime.child import free_port
from tests.support.gateways import Gateway
from tests.support.models import QUESTION, SMOL, ids, oracle, oracle_rows
from tests.support.processes import Processes, rollstream, until
from tests.support.serving import Scripted, serving, state

pytestmark = pytest.mark.slow


@contextmanager
def fleet(url, model):
    async def both():
        return len((await state(url, run))["workers"]) == 2

    run = uuid.uuid4().hex
    with Processes() as processes, Gateway(url, run) as gateway:
        for role in ("generate", "reference"):
            processes.worker(url, run, role, "--model", model, "--device=cpu", "--cache-gib=0.2")
        asyncio.run(until(both, 120))
        yield gateway


@pytest.fixture(scope="module")
def gateway(any_url, tiny):
    with fleet(any_url, tiny()) as gateway:
        yield gateway


@pytest.fixture
def sdk(gateway):
    return openai.OpenAI(
        base_url=f"{gateway.url}/v1", api_key="none", max_retries=0, http_client=gateway.http
    )


def near(values):
    return pytest.approx(values, abs=1e-3)


def test_atropos(gateway, tiny):
    assert gateway.http.get("/health").json() == {"status": "ok"}
    body = {"prompt": {"prompt_token_ids": ids(6)}, "n": 2, "max_tokens": 3, "logprobs": 0, "split": "train"}
    answer = gateway.http.post("/generate", json={**body, "prompt_logprobs": 2}).json()
    assert len(answer["finish_reasons"]) == 2
    for sample in answer["logprobs"]:
        tokens, logprobs = zip(*(next(iter(position[0].items())) for position in sample), strict=True)
        assert list(logprobs) == near(oracle(tiny(), ids(6), list(map(int, tokens))))
    first, *rest = answer["prompt_logprobs"]
    assert first is None
    for token, entry, row in zip(ids(6)[1:], rest, oracle_rows(tiny(), ids(6)[:1], ids(6)[1:]), strict=True):
        assert entry == near({str(id): float(row[id]) for id in [token, *row.topk(2).indices.tolist()]})


def test_sglang(gateway, tiny):
    assert gateway.http.get("/health_generate").status_code == 200
    body = {"input_ids": ids(6), "sampling_params": {"max_new_tokens": 3, "temperature": 0.7, "top_k": -1}}
    one = gateway.http.post("/generate", json={**body, "return_logprob": True, "logprob_start_len": 2}).json()
    logprobs, tokens, _ = zip(*one["meta_info"]["output_token_logprobs"], strict=True)
    assert (list(tokens), list(logprobs)) == (
        one["output_ids"],
        near(oracle(tiny(), ids(6), list(tokens), 0.7)),
    )
    scores, tokens, _ = zip(*one["meta_info"]["input_token_logprobs"], strict=True)
    assert (list(tokens), scores[0], list(scores[1:])) == (
        ids(6)[2:],
        None,
        near(oracle(tiny(), ids(6)[:3], ids(6)[3:])),
    )
    only = {**body, "sampling_params": {"max_new_tokens": 0}, "logprob_start_len": 0}
    scored = gateway.http.post("/generate", json=only).json()
    assert (scored["output_ids"], len(scored["meta_info"]["input_token_logprobs"])) == ([], 6)
    several = gateway.http.post(
        "/generate", json={"text": ["a", "b"], "sampling_params": {"n": 2, "max_new_tokens": 1}}
    )
    assert len(several.json()) == 4


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK deprecates this route
def test_openai_completions(sdk, tiny):
    [card] = sdk.models.list().data
    options = {"n": 2, "max_tokens": 4, "logprobs": 2, "seed": 3, "extra_body": {"return_token_ids": True}}
    answer = sdk.completions.create(model=card.id, prompt=[ids(4), ids(5)], **options)
    assert (len(answer.choices), answer.usage.prompt_tokens) == (4, 9)
    for choice in answer.choices:
        assert choice.logprobs.token_logprobs == near(
            oracle(tiny(), choice.prompt_token_ids, choice.token_ids)
        )
    again = sdk.completions.create(model=card.id, prompt=[ids(4), ids(5)], **options)
    for first, second in zip(answer.choices, again.choices, strict=True):
        assert second.token_ids == first.token_ids
        assert second.logprobs.token_logprobs == near(first.logprobs.token_logprobs)


def test_an_openai_stream_comes_in_parts_and_adds_up(sdk):
    options = {"model": "any", "messages": QUESTION, "n": 2, "max_tokens": 400, "seed": 1, "logprobs": True}
    options |= {"top_logprobs": 2, "stop": ["never said"], "extra_body": {"ignore_eos": True}}
    whole = sdk.chat.completions.create(**options)
    *chunks, last = sdk.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert last.usage == whole.usage
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert [part.finish_reason for part in parts[-2:]] == [None, "length"]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        streamed = [entry.logprob for part in parts for entry in part.logprobs.content]
        assert streamed == near([entry.logprob for entry in choice.logprobs.content])


def test_the_token_route(gateway, tiny):
    params = {"n": 2, "max_tokens": 5, "temperature": 0.7, "logprobs": 1, "skip_special_tokens": False}
    params |= {"stop_token_ids": [2], "routed_experts_prompt_start": 3, "prompt_logprobs": 0}
    body = {"model": "any", "token_ids": ids(6), "sampling_params": params, "cache_salt": "1", "priority": 0}
    answer = gateway.http.post("/inference/v1/generate", json=body).json()
    assert len(answer["choices"]) == 2
    for choice in answer["choices"]:
        entries = choice["logprobs"]["content"]
        assert [entry["token"] for entry in entries] == [f"token_id:{id}" for id in choice["token_ids"]]
        expected = oracle(tiny(), ids(6), choice["token_ids"], 0.7)
        assert [entry["logprob"] for entry in entries] == near(expected)
        assert choice["finish_reason"] == ("stop" if choice["token_ids"][-1] == 2 else "length")
    assert [list(entry) for entry in answer["prompt_logprobs"][1:]] == [[str(id)] for id in ids(6)[1:]]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(gateway, tiny, max_tokens):
    prompt = AutoTokenizer.from_pretrained(tiny()).encode("né!")
    body = {"prompt": ["né!", prompt, prompt[:1]], "echo": True, "logprobs": 3, "temperature": 0}
    body |= {"max_tokens": max_tokens, "ignore_eos": True, "return_token_ids": True}
    answer = gateway.http.post("/v1/completions", json=body).json()
    as_text, as_ids, one_token = answer["choices"]
    assert (as_text["text"][:3], as_ids["text"][:6]) == ("né!", "<s>né!")
    assert as_text["logprobs"]["text_offset"][:6] == [0, 0, 1, 1, 2, 3][: 5 + max_tokens]
    assert as_ids["logprobs"]["tokens"][:5] == ["<s>", "n", r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert len(one_token["logprobs"]["token_logprobs"]) == 1 + max_tokens
    assert answer["usage"]["completion_tokens"] == 3 * max_tokens
    for choice in (as_text, as_ids):
        scored = prompt[1:] + choice["token_ids"]
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert (first, rest) == (None, near(oracle(tiny(), prompt[:1], scored)))
        rows = oracle_rows(tiny(), prompt[:1], scored)
        for top, row, own in zip(choice["logprobs"]["top_logprobs"][1:], rows, scored, strict=True):
            listed = dict.fromkeys([*row.topk(3).indices.tolist(), own])
            assert list(top.values()) == near([float(row[id]) for id in listed])


def test_a_stream_echoes_its_prompt_once(gateway):
    body = {"prompt": "né!", "echo": True, "max_tokens": 200, "seed": 1, "ignore_eos": True}
    [whole] = gateway.http.post("/v1/completions", json=body).json()["choices"]
    *events, _ = gateway.http.post("/v1/completions", json={**body, "stream": True}).text.split("\n\n")[:-1]
    parts = [json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events]
    assert ("".join(parts), parts[0][:3]) == (whole["text"], "né!")


def test_prompt_logprobs_are_ranked(gateway, tiny):
    body = {"prompt": [ids(6)], "max_tokens": 1, "prompt_logprobs": 2}
    [choice] = gateway.http.post("/v1/completions", json=body).json()["choices"]
    first, *rest = choice["prompt_logprobs"]
    assert first is None
    for token, entry, row in zip(ids(6)[1:], rest, oracle_rows(tiny(), ids(6)[:1], ids(6)[1:]), strict=True):
        best, second = row.topk(2).indices.tolist()
        ranks = {token: 3, best: 1, second: 2}
        assert {int(id): item["rank"] for id, item in entry.items()} == ranks
        assert [entry[str(id)]["logprob"] for id in ranks] == near([float(row[id]) for id in ranks])


def test_tokenize_agrees_with_transformers(gateway, tiny):
    def tokens(**body):
        answer = gateway.http.post("/tokenize", json=body).json()
        assert answer["count"] == len(answer["tokens"])
        return answer["tokens"]

    tokenizer = AutoTokenizer.from_pretrained(tiny())
    for text in ("né!", "longer than the context " * 50):
        assert tokens(prompt=text) == tokenizer.encode(text)
        assert tokens(prompt=text, add_special_tokens=False) == tokenizer.encode(text)[1:]
    assert tokens(prompt="", add_special_tokens=False) == []
    for opens in (True, False):
        expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=opens, return_dict=False)
        assert tokens(messages=QUESTION, add_generation_prompt=opens) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_refused_in_words_that_clients_know(sdk, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        sdk.chat.completions.create(
            model="m", messages=[{"role": "user", "content": "a" * 600}], stream=stream
        )
    assert "context_length_exceeded" in str(caught.value)  # LangChain
    assert "is longer than the model's context length" in caught.value.body["message"]  # LiteLLM
    assert caught.value.code == "prompt_too_long"


def test_a_cold_sharp_draw_is_strict_json(gateway):
    body = {"prompt": "a", "temperature": 0.01, "top_p": 0.3, "logprobs": 5, "max_tokens": 3}
    for route in ("/generate", "/v1/completions"):
        answer = gateway.http.post(route, json=body)
        assert answer.status_code == 200
        json.loads(answer.text, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/generate", b"{", "JSON"),
        ("/generate", b"[" * 100_000, "JSON"),
        ("/generate", b'{"prompt": "a", "temperature": NaN}', "temperature"),
        ("/generate", b'{"prompt": "\\ud800"}', ""),
        ("/generate", {}, "input_ids"),
        ("/generate", {"prompt": "a", "n": 0}, "n:"),
        ("/generate", {"prompt": "a", "logprobs": "many"}, "logprobs"),
        ("/generate", {"input_ids": [999]}, "vocabulary"),
        ("/generate", {"input_ids": [5], "sampling_params": {"min_p": 2}}, "min_p"),
        ("/generate", {"input_ids": [5], "sampling_params": 3}, "sampling_params"),
        ("/v1/completions", {"prompt": "a", "length_penalty": 1.1}, "length_penalty"),
        ("/v1/completions", {"prompt": [5] * 600, "stream": True}, "context"),
        ("/generate", {"input_ids": [5], "temperature": 0}, "sampling_params"),
        ("/v1/completions", {}, "prompt"),
        ("/v1/chat/completions", {"messages": QUESTION, "tools": [{}]}, "tools"),
        ("/v1/chat/completions", {"messages": "hi"}, "messages"),
        ("/v1/completions", {"prompt": "a", "echo": True, "logprobs": 1, "stream": True}, "echo"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ("/v1/chat/completions", {"messages": QUESTION, "prompt_logprobs": 0}, "prompt_logprobs"),
        ("/inference/v1/generate", {"token_ids": "text"}, "token_ids"),
        ("/inference/v1/generate", {"token_ids": [5], "features": {"image": 1}}, "features"),
        ("/inference/v1/generate", {"token_ids": [5], "temperature": 0}, "sampling_params"),
        ("/inference/v1/generate", {"token_ids": [5], "sampling_params": {"min_p": 2}}, "min_p"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"messages": QUESTION, "chat_template": "a"}, "chat_template"),
        ("/upload", b"\xff" * 9, "parts"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_gets_a_400_that_names_the_field(gateway, route, body, words):
    answer = gateway.http.post(route, content=body if isinstance(body, bytes) else json.dumps(body))
    assert (answer.status_code, words in answer.json()["error"]["message"]) == (400, True)


def test_neutral_values_pass(gateway):
    neutral = {
        "frequency_penalty": 0,
        "repetition_penalty": 1.0,
        "logit_bias": {},
        "echo": False,
        "stop": None,
    }
    assert gateway.http.post("/v1/completions", json={"prompt": "a", **neutral}).status_code == 200


def test_an_oversized_body_is_refused_before_it_is_sent(gateway):
    with socket.create_connection(("127.0.0.1", gateway.port)) as raw:
        raw.sendall(b"POST /generate HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999999\r\n\r\n")
        assert b" 413 " in raw.recv(99)


def test_a_large_picture_reaches_the_worker_by_default(gateway):
    Image.new("RGB", (3000, 2000)).save(file := io.BytesIO(), "BMP")  # 23 MiB as base64
    part = {
        "type": "image_url",
        "image_url": f"data:image/bmp;base64,{base64.b64encode(file.getvalue()).decode()}",
    }
    reply = gateway.http.post("/tokenize", json={"messages": [{"role": "user", "content": [part]}]})
    assert (reply.status_code, "takes no images" in reply.text) == (400, True), reply.text


def frame(parts):
    return len(parts).to_bytes(4) + b"".join(len(part).to_bytes(4) + part for part in parts)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def unframe(body):
    stream = io.BytesIO(body)
    header, *rest = [
        stream.read(int.from_bytes(stream.read(4))) for _ in range(int.from_bytes(stream.read(4)))
    ]
    return json.loads(header), *(torch.load(io.BytesIO(part), weights_only=True) for part in rest)


def test_two_simple_grpo_ranks_get_each_batch_once(gateway, tiny):
    sent, got = {}, []
    for number in range(12):
        rows = torch.tensor([ids(4, number) + ids(3, 99), [*ids(3, number), 7, 9, 2, 2]])
        sent[number] = rows, torch.tensor([0.5, -1.25]), *[-torch.rand(2, 3).bfloat16()] * (number % 2)
        body = frame([json.dumps({"plen": 4, "number": number}).encode(), *map(saved, sent[number])])
        assert gateway.http.post("/upload", content=body).content == b"tensor"

    async def scored():
        return (await state(gateway.redis, gateway.run))["results"]["waiting"] == 12

    def rank():
        while (body := gateway.http.get("/get").content) != b"empty":
            got.append(unframe(body))

    asyncio.run(until(scored))
    got.append(unframe(gateway.http.get("/get").content))
    with ThreadPoolExecutor() as ranks:
        [one.result() for one in [ranks.submit(rank), ranks.submit(rank)]]
    assert (got[0][0]["number"], sorted(batch[0]["number"] for batch in got)) == (11, list(range(12)))
    for header, rows, rewards, reference, *logprobs in got:
        torch.testing.assert_close((rows, rewards, *logprobs), sent[header["number"]], rtol=0, atol=0)
        for row, scores in zip(rows.tolist(), reference.tolist(), strict=True):
            assert scores == near(oracle(tiny(), row[:4], row[4:]))


def test_an_upload_that_cannot_be_scored_comes_back_as_its_error(gateway):
    async def answer():
        reply = gateway.http.get("/get")
        return reply if reply.content != b"empty" else None

    body = frame([b'{"plen": 1}', saved(torch.tensor([[5, 999]])), saved(torch.ones(1))])
    assert gateway.http.post("/upload", content=body).content == b"tensor"
    reply = asyncio.run(until(answer))
    [header] = unframe(reply.content)
    assert (reply.status_code, "vocabulary" in header["error"]["message"]) == (400, True)


def test_an_upload_holds_only_tensors_of_a_sane_size(gateway):
    for rows, status in [
        (Path("an object"), 400),
        (torch.ones(1, 1, dtype=torch.long).expand(9999, 9999), 413),
    ]:
        body = frame([b'{"plen": 1}', saved(rows), saved(torch.ones(1))])
        assert gateway.http.post("/upload", content=body).status_code == status


def test_metrics(gateway):
    text = gateway.http.get("/metrics").text
    assert f'rollstream_stage_backlog{{run="{gateway.run}",stage="reference"}} 0.0' in text
    assert f'rollstream_stage_workers{{run="{gateway.run}",stage="generate"}} 1.0' in text


async def test_keys_no_workers_a_full_queue_and_a_hang_up(any_url, run):
    role, body = Scripted(), {"prompt": [1]}
    role.handle = lambda job, context, handle=role.handle: handle(
        job.model_copy(update={"meta": {"seconds": 60}}), context
    )
    with Gateway(any_url, run, "--max-jobs=1", "--api-key=sesame") as gateway:
        async with httpx.AsyncClient(base_url=gateway.url, trust_env=False, timeout=30) as http:
            assert (await http.post("/generate", json=body)).status_code == 401
            http.headers["Authorization"] = "Bearer sesame"
            assert (await http.post("/generate", json=body)).status_code == 503
            async with serving(any_url, run, role, lease=1):
                await until(lambda: state(any_url, run))
                first = asyncio.create_task(http.post("/generate", json=body))
                await until(lambda: role.begun)
                assert (await http.post("/generate", json=body)).status_code == 429
                first.cancel()
                await until(lambda: role.cancelled)


def test_web_pages_and_open_addresses_are_refused(gateway, any_url):
    assert gateway.http.get("/get", headers={"Origin": "http://page.invalid"}).status_code == 403
    done = rollstream("serve", "--host=0.0.0.0", f"--port={free_port()}", "--redis", any_url)
    assert (done.returncode, "--no-auth" in done.stderr) == (2, True)


def test_the_executor(gateway, tiny):
    executor, results = Executor(gateway.redis, gateway.run), {}
    prompts = {"a": ids(3), "long": ids(600), "b": ids(4), "later": ids(5)}
    parameters = [{"max_new_tokens": count} for count in (1, 1, 2)]
    executor.submit(input_ids=list(prompts.values())[:3], sampling_params=parameters, keys=list(prompts)[:3])
    for request in executor.as_completed():
        results[request.key()] = request.exception() or request.result()
        if len(results) == 1:
            executor.submit(
                prompt_token_ids=prompts["later"], sampling_params={"max_new_tokens": 1}, keys="later"
            )
    executor.join()
    assert isinstance(results.pop("long"), PromptTooLong)
    assert results.keys() == {"a", "b", "later"}
    for key, reply in results.items():
        logprobs = [logprob for logprob, *_ in reply["meta_info"]["output_token_logprobs"]]
        assert logprobs == near(oracle(tiny(), prompts[key], reply["output_ids"]))


@pytest.mark.engines
def test_the_real_atropos_clients(any_url):
    with fleet(any_url, SMOL) as gateway:
        script = Path(__file__).parents[2] / "support" / "atropos_clients.py"
        done = subprocess.run(
            [os.environ["TEST_ATROPOS_PYTHON"], script, SMOL, f"{gateway.url}/v1"], capture_output=True
        )
    assert done.returncode == 0, done.stderr.decode()
