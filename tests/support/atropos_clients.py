"""Runs in an environment with atroposlib: `python atropos_clients.py MODEL BASE_URL`."""

import asyncio
import sys

from atroposlib.envs.server_handling.server_baseline import APIServerConfig
from atroposlib.envs.server_handling.sglang_server import SGLangServer
from atroposlib.envs.server_handling.vllm_server import VLLMServer

PROMPT = "The capital of France is"


async def main(model, url):
    for kind in (VLLMServer, SGLangServer):
        server = kind(APIServerConfig(model_name=model, base_url=url, api_key="none"))
        _, ids, logprobs, reasons = await server.tokens_and_logprobs_completion(
            prompt=PROMPT, n=2, max_tokens=2, temperature=0
        )
        assert (ids, len(reasons)) == ([[7042, 30]] * 2, 2), ids
        assert abs(logprobs[0][0] + 0.7565) < 1e-3, logprobs
        chat = await server.chat_completion(messages=[{"role": "user", "content": "Hi"}], n=2, max_tokens=3)
        text = await server.completion(prompt=PROMPT, max_tokens=1, temperature=0)
        assert (len(chat.choices), text.choices[0].text) == (2, " Paris")
        if kind is VLLMServer:
            scores = await server.get_logprobs(prompt=f"{PROMPT} Paris", top_k=2)
            assert abs(scores["prompt_topk_logprobs"][-1][0] + 0.7565) < 1e-3, scores


asyncio.run(main(*sys.argv[1:]))
