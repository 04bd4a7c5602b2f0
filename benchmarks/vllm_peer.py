"""vLLM's offline engine, compiled, with prefix caching. This file runs in vLLM's own environment too."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from ctypes.util import find_library
from pathlib import Path


@contextmanager
def peer(python, model, dtype, drafts=0):
    """Yields a contender, with n-gram drafts of up to `drafts` tokens.

    Between its turns it is frozen, so that its threads do not spin.
    """
    cores = sorted(os.sched_getaffinity(0))
    preload = [find_library("tcmalloc_minimal"), *map(str, Path(python).parents[1].glob("lib/libiomp5.so"))]
    print(f"  vLLM preloads {preload}", file=sys.stderr)
    env = {
        **os.environ,
        "PATH": f"{Path(python).parent}:{os.environ['PATH']}",
        "LD_PRELOAD": ":".join(filter(None, preload)),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "VLLM_CPU_KVCACHE_SPACE": "4",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "ERROR",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [python, "-P", __file__, model, dtype, str(drafts)], env=env, start_new_session=True, **pipes
    ) as process:

        def contender(jobs):
            os.killpg(process.pid, signal.SIGCONT)
            print(
                json.dumps([(prompt, dict(sampling)) for prompt, sampling in jobs]),
                file=process.stdin,
                flush=True,
            )
            line = next(line for line in process.stdout if line.startswith("tokens "))
            os.killpg(process.pid, signal.SIGSTOP)
            return int(line.split()[1])

        try:
            yield contender
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def serve(model, dtype, drafts):
    from vllm import LLM, SamplingParams

    ngram = {
        "method": "ngram",
        "num_speculative_tokens": drafts,
        "prompt_lookup_min": 2,
        "prompt_lookup_max": 4,
    }

    # With its default blocks of 128 tokens, samples would share little of their prompt.
    engine = LLM(
        model,
        dtype=dtype,
        generation_config="vllm",
        enable_prefix_caching=True,
        block_size=32,
        max_model_len=8192,
        speculative_config=ngram if drafts else None,
    )
    for jobs in map(json.loads, sys.stdin):
        # No seed and no text: both would only slow it.
        names = "n", "max_tokens", "temperature", "ignore_eos"
        samplings = [
            SamplingParams(logprobs=0, detokenize=False, **{k: one[k] for k in names}) for _, one in jobs
        ]
        outputs = engine.generate([{"prompt_token_ids": ids} for ids, _ in jobs], samplings, use_tqdm=False)
        print("\ntokens", sum(len(one.token_ids) for group in outputs for one in group.outputs), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], int(sys.argv[3]))
