"""A trainer rank's peak memory, alone and as one of four, through a load, a step, a publish and a save.

Under torchrun, `-m benchmarks.sharding URL FOLDER` is one rank. The first prints the highest peak.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

from benchmarks.harness import MODEL, Line
from benchmarks.memory import baseline, resident
from pipeline import Group, Sample
from pipeline.launch.private_redis import redis_or_private
from pipeline.runtime.child import free_port
from workers import Publisher
from workers.training.folder import CheckpointState, Folder
from workers.training.policy import Policy
from workers.training.ranks import Ranks
from workers.training.settings import RunIdentity, Settings
from workers.training.update import update

# Every rank gathers the embedding whole, so its share of the 0.5B matters. The last is Qwen2.5-0.5B's shape.
LAYERS_BY_VOCABULARY = {49_152: 30, 151_936: 24}


async def sharding(options):
    for vocabulary in LAYERS_BY_VOCABULARY:
        with tempfile.TemporaryDirectory() as folder:
            save_model(vocabulary, f"{folder}/model")
            async with redis_or_private(None) as url:
                one, four = [await asyncio.to_thread(peak, count, url, folder) for count in (1, 4)]
        measure = f"A trainer rank's peak memory, of four and alone: 0.5B, vocabulary of {vocabulary:,}"
        yield Line(measure, f"{four / 1e9:.2f} GB", f"{one / 1e9:.2f} GB", f"{four / one:.0%}")


def save_model(vocabulary, folder):
    config = Qwen2Config(
        vocab_size=vocabulary,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=LAYERS_BY_VOCABULARY[vocabulary],
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def peak(count, url, folder):
    """The most bytes that any of `count` ranks has held, beyond the interpreter and its imports."""
    torchrun = sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"
    address = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    command = *torchrun, *address, "-m", __name__, url, folder
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return int(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=on_cpu).stdout)


def run_rank(url, folder):
    ranks, model, peaks = Ranks(), f"{folder}/model", {}
    out = Folder(Path(folder, str(ranks.count)))
    identity = RunIdentity(model=model, input=None, seed=0, name="a")
    given = {"stages": [], "seeds_jobs": False, "served_dtype": torch.bfloat16, "identity": identity}
    settings = Settings(model=model, steps=1, micro_batch_tokens=8, store=out.path / "weights", **given)
    samples = [Sample(token_ids=[id] * 4, logprobs=[-12.0] * 4, reward=id) for id in (1, 2)]  # a pass each
    groups = [Group(id="a", prompt_ids=[3] * 4, samples=samples)]
    ranks.tune_allocator()  # as `train` does
    before = baseline()

    def note(phase):
        peaks[phase] = ranks.gather(resident("VmHWM") - before)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        if ranks.first:
            print(f"  {phase}:", *(f"{one / 1e9:.2f}" for one in peaks[phase]), "GB", file=sys.stderr)

    policy = Policy(model, ranks, settings)
    note("load")
    with Publisher(settings.store, url, f"ranks-{ranks.count}", dtype=settings.served_dtype) as publisher:
        publisher.publish_collective(policy.model, wait=True)  # so that the second one is a delta
        note("first publish")
        update(policy, groups, 1e-5)
        note("step")
        publisher.publish_collective(policy.model, wait=True)
        note("publish")
        state = CheckpointState(format=1, step=1, floor=0, ahead=[], consumers=[], identity=identity)
        out.save(state, policy, keep=1)
        note("save")
    if ranks.first:
        print(max(map(max, peaks.values())))
    ranks.close()


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
