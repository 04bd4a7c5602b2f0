"""The rollout workload on a random Qwen3.5 of 0.3B parameters."""

from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig

from benchmarks import peers, workloads
from benchmarks.harness import MODEL, fleet, gap_line, rates, speedup
from benchmarks.rollout import Ours
from pipeline.config import WorkerConfig
from pipeline.runtime.child import scratch_folder
from workers.model.backends.cpu.kernels import keep_freed_memory

# The layers of Qwen3.5-0.8B, half as many, with SmolLM2's vocabulary
QWEN3_5 = Qwen3_5TextConfig(
    vocab_size=49152,
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=12,
    num_attention_heads=8,
    num_key_value_heads=2,
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
)


async def hybrid(options):
    """One round, as the peer takes minutes. The checkpoint is in bfloat16, and both sides run in float32."""
    keep_freed_memory()  # the peer gains from it too
    torch.manual_seed(0)
    with scratch_folder() as folder:
        AutoModelForCausalLM.from_config(QWEN3_5, dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        async with fleet(WorkerConfig(role="generate", model=str(folder))) as pipe:
            ours = Ours(pipe.generate)
            contenders = {"ours": ours, "generate": partial(peers.generate, other=model)}
            found = await rates(contenders, workloads.rollout, 1, workloads.ROLLOUT_WARM_UP)
    size = f"{model.num_parameters() / 1e9:.2f}B"
    yield speedup(
        f"Rollout on a {size} Qwen3.5 against `generate` per group", found["ours"], found["generate"]
    )
    gap = max(peers.gap(group, model) for group in ours.groups[::4])
    yield gap_line("Its logprobs against a plain forward pass", gap)
