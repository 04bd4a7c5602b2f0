"""The engines that are timed. Each imports only what it needs, since vLLM may have its own environment.

A contender is called with prompts and a length. It samples that many tokens behind each, at temperature 1,
and returns a `Completion` for each.
"""

import asyncio
import atexit
from functools import partial
from typing import NamedTuple

from benchmarks.gpu.shapes import BATCHES


class Completion(NamedTuple):
    token_ids: list[int]
    logprobs: list[float] | None


class Ours:
    """The generate role on the native engine, without Redis."""

    def __init__(self, folder, device, **runner_options):
        from workers.engine.model_runner import ModelRunner
        from workers.engine.native import NativeEngine
        from workers.roles.generate import Generate

        runner = ModelRunner(str(folder), device, "bfloat16", **runner_options)
        self._role = Generate(NativeEngine(runner, max_sequences=max(BATCHES)))
        self._loop = asyncio.Runner()
        self._running = self._loop.get_loop().create_task(self._role.run())
        atexit.register(self._loop.close)

    def describe(self):
        info = self._role.report()
        return f"backend {info.backend}; slow path: {info.slow_path or 'none'}"

    def __call__(self, prompts, new_tokens):
        return self._loop.run(self._generate(prompts, new_tokens))

    async def _generate(self, prompts, new_tokens):
        from pipeline import Sampling
        from pipeline.client.jobs import make_job
        from pipeline.serving.role import JobContext

        sampling = Sampling(max_tokens=new_tokens, ignore_eos=True, seed=0)
        groups = asyncio.gather(
            *(self._role.handle(make_job(prompt, sampling), JobContext()) for prompt in prompts)
        )
        await asyncio.wait([groups, self._running], return_when=asyncio.FIRST_COMPLETED)
        if self._running.done():
            self._running.result()  # raises what stopped the engine
        return [Completion(group.samples[0].token_ids, group.samples[0].logprobs) for group in await groups]


class Transformers:
    """One batched call of `generate`. It is spared the logprobs."""

    def __init__(self, folder, device):
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").to(device).eval()

    def describe(self):
        return "transformers' default attention and cache"

    def __call__(self, prompts, new_tokens):
        import torch

        inputs = torch.tensor(prompts, device=self._model.device)
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": new_tokens, "eos_token_id": None}
        rows = self._model.generate(inputs, attention_mask=torch.ones_like(inputs), **options)
        return [Completion(row, None) for row in rows[:, inputs.shape[1] :].tolist()]

    def logprobs(self, prompt, token_ids):
        """Score a completion in one plain forward pass."""
        import torch

        with torch.inference_mode():
            inputs = torch.tensor([prompt + token_ids], device=self._model.device)
            logits = self._model(inputs).logits[0, len(prompt) - 1 : -1]
            return logits.float().log_softmax(-1)[range(len(token_ids)), token_ids].tolist()


class Vllm:
    """vLLM's offline engine with its defaults. It finds the device by itself."""

    def __init__(self, folder, device):
        from vllm import LLM

        self._engine = LLM(str(folder), dtype="bfloat16", skip_tokenizer_init=True, max_num_seqs=max(BATCHES))

    def describe(self):
        import vllm

        return f"vLLM {vllm.__version__}"

    def __call__(self, prompts, new_tokens):
        from vllm import SamplingParams

        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, logprobs=0, detokenize=False)
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = self._engine.generate(inputs, sampling, use_tqdm=False)
        return [Completion(list(output.outputs[0].token_ids), None) for output in outputs]


CONTENDERS = {
    "ours": Ours,
    "deterministic": partial(Ours, deterministic=True),
    "plain": partial(Ours, plain=True),
    "generate": Transformers,
    "vllm": Vllm,
}
