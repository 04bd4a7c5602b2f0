"""Times weight updates as a trainer sees them, in a process of its own.

Arguments: the model's folder, a run, a weight store and the number of rounds. Redis is `ROLLSTREAM_REDIS`. It
starts one worker, and prints the seconds from each `publish` to the first token of that version, as JSON.
"""

import json
import os
import subprocess
import sys
import time

import torch
from safetensors.torch import load_file

from pipeline import BlockingPipeline, Sampling
from workers import Publisher

CHANGED_SHARE = 0.01


def train_step(weights):
    """Flip the lowest bit of a random hundredth of each tensor's values."""
    for tensor in weights.values():
        bits = tensor.view(-1).view(torch.int16)
        bits[torch.randint(len(bits), [int(CHANGED_SHARE * len(bits))])] ^= 1


def time_updates(model, url, run, store, rounds):
    weights = {name: tensor.clone() for name, tensor in load_file(f"{model}/model.safetensors").items()}
    seconds = {"full": [], "delta": []}
    with BlockingPipeline(url, run) as pipe, Publisher(store, url, run, full_every=2) as publisher:
        pipe.generate([5], Sampling(max_tokens=1))
        for kind in ["full", "delta"] * rounds:
            train_step(weights)
            began = time.perf_counter()
            pipe.generate([5], Sampling(max_tokens=1), min_version=publisher.publish(weights))
            seconds[kind].append(time.perf_counter() - began)
            publisher.wait()
    return seconds


def main(url, model, run, store, rounds):
    torch.manual_seed(0)
    flags = [f"--model={model}", "--device=cpu", "--dtype=bfloat16", "--cache-gib=0.1", "--quiet"]
    command = [sys.executable, "-m", "workers", "generate", *flags, f"--run={run}"]
    with subprocess.Popen(command, stdout=sys.stderr) as worker:
        try:
            print(json.dumps(time_updates(model, url, run, store, int(rounds))))
        finally:
            worker.kill()


if __name__ == "__main__":
    main(os.environ["ROLLSTREAM_REDIS"], *sys.argv[1:])
