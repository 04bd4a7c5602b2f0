"""Answers as vLLM 0.32 and SGLang 1.0 do, traps included, from a plain forward pass.

Like them, it has a prefix cache that goes stale unless it is reset after a weight update.
It takes the real servers' command lines: `python mock_engine.py -m MODULE FLAGS...`.
"""

import argparse
import asyncio
import json
import os
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from aiohttp import web
from mock_weights import Weights
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("-m", "--port", "--uds", "--config", "--api-key", "--admin-api-key", "--served-model-name"):
    parser.add_argument(flag)
parser.add_argument("--model", "--model-path")
parser.add_argument("--logprobs-mode", default="raw_logprobs")
parser.add_argument("--incremental-streaming-output", action="store_true")
parser.add_argument("--logprob-error", type=float, default=0.0)  # a fault: drawn tokens are so far off
options, rest = parser.parse_known_args()
if "--no-such-flag" in rest:
    parser.error("unrecognized arguments: --no-such-flag")
for flag, value in yaml.safe_load(Path(options.config).read_text()).items() if options.config else []:
    setattr(options, flag.replace("-", "_"), value)
torch.set_num_threads(1)
torch.set_grad_enabled(False)

prefix_cache = {}
weights = Weights(flush=prefix_cache.clear)
text_config = weights.model.config.get_text_config()
NAME = options.served_model_name or options.model
CONTEXT, CACHE_TOKENS, MASK_TOKENS = text_config.max_position_embeddings, 8192, 4096
routes, running = web.RouteTableDef(), asyncio.Event()
running.set()


class Step(NamedTuple):
    """A token, and the row of logprobs at its position in each meaning."""

    token: int
    raw: torch.Tensor
    tempered: torch.Tensor = None
    processed: torch.Tensor = None


def next_logits(ids, adapter):
    if (key := (adapter, *ids)) not in prefix_cache:
        prefix_cache[key] = weights.logits(ids, adapter)[-1:].clone()
    return prefix_cache[key]


async def draw(ids, count, fields, adapter, streams):
    """Yield the first token, then `stream_interval` at a time; or else all at once."""
    rng, temperature = (
        torch.Generator().manual_seed(fields.get("seed") or torch.seed()),
        fields["temperature"],
    )
    tokens, chunk = [], []
    while True:
        await asyncio.sleep(0.002)
        await running.wait()
        raw = next_logits(ids + tokens, adapter)
        tempered = raw / (temperature or 1)
        cut = MinPLogitsWarper(fields.get("min_p", 0.0))(None, tempered)
        cut = TopKLogitsWarper(max(fields.get("top_k", 0), 0) or raw.shape[1])(None, cut)
        cut = TopPLogitsWarper(fields.get("top_p", 1.0))(None, cut)
        token = int(torch.multinomial(cut.softmax(-1), 1, generator=rng) if temperature else raw.argmax())
        tokens.append(token)
        chunk.append(
            Step(token, *(row[0].log_softmax(-1) - options.logprob_error for row in (raw, tempered, cut)))
        )
        if len(tokens) == count or token in (fields.get("stop_token_ids") or []):
            yield chunk
            return
        if streams and (len(tokens) == 1 or len(chunk) >= fields.get("stream_interval", 1)):
            yield chunk
            chunk = []


def scored(ids, adapter):
    return list(map(Step, ids[1:], weights.logits(ids, adapter)[:-1].log_softmax(-1)))


def best(row, count):
    return row.topk(count).indices.tolist()


def refusal(message, status=400):
    return {"error": {"message": message, "code": status}}


async def answer(request, replies):
    """Send the only reply, or each as an event. A stream has begun with 200 before any error."""
    if not (await request.json()).get("stream"):
        reply = await anext(replies)
        return web.json_response(reply, status=reply.get("error", {}).get("code", 200))
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    async for reply in replies:
        await response.write(f"data: {json.dumps(reply)}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


@web.middleware
async def require_key(request, handler):
    key = None if request.path in ("/health", "/metrics") else options.api_key
    if request.path == "/update_weights_from_disk":
        key = options.admin_api_key or "without one, nobody may"
    if key and request.headers.get("Authorization") != f"Bearer {key}":
        return web.json_response({"error": "Unauthorized"}, status=401)
    return await handler(request)


@routes.get("/health")
async def fine(_):
    return web.Response()


@routes.get("/metrics")
async def metrics(_):
    labels = f'block_size="128",engine="0",kv_cache_size_tokens="{CACHE_TOKENS}"'
    return web.Response(text=f"# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{{{labels}}} 1.0\n")


@routes.post("/pause")
@routes.post("/resume")
async def pause(request):
    running.set() if request.path == "/resume" else running.clear()
    return web.Response()


@routes.get("/v1/models")
@routes.get("/weight_info")
@routes.get("/model_info")
@routes.get("/server_info")
async def server_info(_):
    info = {
        "data": [{"id": NAME, "root": options.model, "max_model_len": CONTEXT}],
        "max_req_input_len": CONTEXT - 6,
        "max_total_num_tokens": CACHE_TOKENS,
        "incremental_streaming_output": options.incremental_streaming_output,
        "sampling_mask_max_tokens": MASK_TOKENS,
    }
    return web.json_response(info | weights.info())


@routes.post("/reset_prefix_cache")
async def reset_prefix_cache(_):
    prefix_cache.clear()
    return web.json_response({"success": True})


@routes.post("/v1/completions")
async def completions(request):
    body = await request.json()
    ids, adapter = body["prompt"], None if body["model"] == NAME else body["model"]
    if adapter and adapter not in weights.adapters:
        return web.json_response(refusal("no such model", 404), status=404)
    if max(ids) >= text_config.vocab_size or len(ids) + body["max_tokens"] > CONTEXT:
        return web.json_response(refusal("out of range"), status=400)

    def candidates(step):
        row = getattr(step, options.logprobs_mode.partition("_")[0])
        others = body.get("logprob_token_ids") or best(row, body.get("logprobs", 0))
        return {f"token_id:{id}": max(float(row[id]), -9999.0) for id in [step.token, *others]}

    async def replies():
        async for steps in draw(ids, body["max_tokens"], body, adapter, body.get("stream")):
            tops = list(map(candidates, steps))
            logprobs = {"token_logprobs": [next(iter(top.values())) for top in tops], "top_logprobs": tops}
            choice = {"token_ids": [step.token for step in steps], "logprobs": logprobs}
            if (count := body.get("prompt_logprobs")) is not None:  # never tempered
                choice["prompt_logprobs"] = [None] + [
                    {id: {"logprob": float(step.raw[id])} for id in [step.token, *best(step.raw, count)]}
                    for step in scored(ids, adapter)
                ]
            yield {"choices": [choice]}

    return await answer(request, replies())


@routes.post("/generate")
async def generate(request):
    body = await request.json()
    ids, fields, adapter = body["input_ids"], body["sampling_params"], body.get("lora_path")
    if max(ids) >= text_config.vocab_size or "sampling_seed" in fields:
        os._exit(1)

    def columns(side, tokens, rows):
        count = body.get("top_logprobs_num", 0)
        return {
            f"{side}_token_logprobs": [[float(r[t]), t, None] for t, r in zip(tokens, rows, strict=True)],
            f"{side}_top_logprobs": [[[float(r[id]), id, None] for id in best(r, count)] for r in rows],
        }

    async def replies():
        if "seed" in fields or len(ids) + fields["max_new_tokens"] > CONTEXT:
            yield refusal("out of range")
            return
        if body.get("return_sampling_mask") and not 0 < fields["top_k"] <= MASK_TOKENS:
            end = {"type": "abort", "status_code": 400, "message": "the mask needs a finite top_k"}
            yield {"meta_info": {"finish_reason": end}} if body.get("stream") else refusal(end["message"])
            return
        steps = []
        async for new in draw(ids, fields["max_new_tokens"], fields, adapter, body.get("stream")):
            steps = new if options.incremental_streaming_output else steps + new
            info = columns("output", [step.token for step in steps], [step.tempered for step in steps])
            if body.get("return_sampling_mask"):
                info["output_token_sampling_logprobs"] = [float(one.processed[one.token]) for one in steps]
            if (start := body.get("logprob_start_len")) is not None:
                info |= columns("input", ids[start + 1 :], [one.raw for one in scored(ids, adapter)[start:]])
                info["input_token_logprobs"].insert(0, [None, ids[start], None])
                info["input_top_logprobs"].insert(0, None)
            yield {"meta_info": info}

    return await answer(request, replies())


app = web.Application(middlewares=[require_key])
app.add_routes([*routes, *weights.routes])
address = {"path": options.uds} if options.uds else {"host": "127.0.0.1", "port": int(options.port)}
web.run_app(app, **address, handler_cancellation=True)
