"""A group with a picture on a real vision-language model: its speed, and the bytes that Redis writes."""

import io
import itertools
import random
import time
from functools import partial

import torch
from PIL import Image
from redis.asyncio import Redis
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.harness import Line, fleet, gap_line, rates, run_contender, speedup
from benchmarks.peers import generate_group
from benchmarks.rollout import Ours
from pipeline import Sampling
from pipeline.config import WorkerConfig

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
STAGES = ["generate", "reward", "reference"]
SAMPLING = Sampling(n=8, max_tokens=256, ignore_eos=True)
WARM_UP = Sampling(n=8, max_tokens=4, ignore_eos=True)
ONE_TILE = {"do_image_splitting": False}
_SIDE = 578  # a PNG of so much noise has 1 MB
_seeds = itertools.count()


def new_picture():
    """No two calls give the same one, so no cache helps."""
    file, noise = io.BytesIO(), random.Random(next(_seeds)).randbytes(3 * _SIDE**2)
    Image.frombytes("RGB", (_SIDE, _SIDE), noise).save(file, "PNG")
    return file.getvalue()


def question(image):
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe this picture in detail."}]
    return [{"role": "user", "content": parts}]


class Peer:
    """One `generate` call for each group, which encodes the picture once, with the sampled logprobs."""

    def __init__(self, dtype):
        self.processor = AutoProcessor.from_pretrained(MODEL)
        self.model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype).eval()

    def inputs(self, file):
        return self.processor.apply_chat_template(
            question(Image.open(io.BytesIO(file))),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=dict(ONE_TILE),
        ).to(self.model.dtype)

    def __call__(self, jobs):
        return sum(generate_group(self.model, sampling, **self.inputs(file)) for file, sampling in jobs)

    @torch.inference_mode()
    def gap(self, group):
        """How far one sample's logprobs, and the reference's, are from a plain forward pass."""
        inputs = self.inputs(*group.image_files_of())
        [prompt], placeholder = inputs.pop("input_ids").tolist(), self.model.config.image_token_id
        del inputs["attention_mask"]
        # The plain pass would take a sampled placeholder for an image's.
        sample = next(sample for sample in group.samples if placeholder not in sample.token_ids)
        logits = self.model(torch.tensor([prompt + sample.token_ids]), **inputs).logits
        expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(sample.num_tokens), sample.token_ids]
        return (torch.tensor([sample.logprobs, sample.ref_logprobs]) - expected).abs().max().item()


async def fastest(peers):
    """Return the peer that is faster on a short group, once both are warm."""
    seconds = {}
    for peer in peers * 2:
        began = time.perf_counter()
        await run_contender(peer, [(new_picture(), WARM_UP)])
        seconds[peer] = time.perf_counter() - began
    return min(peers, key=seconds.get)


async def images(options):
    exact = Peer(torch.float32)
    peer = await fastest([exact, Peer(torch.bfloat16)])
    workers = [WorkerConfig(role=role, model=MODEL) for role in ("generate", "reference")]
    workers.append(WorkerConfig(role="reward", reward="exact_match"))
    # Workers of one fleet share the cores, so generation alone has its own, as the peer does.
    async with (
        fleet(workers[0]) as alone,
        fleet(*workers) as pipe,
        Redis.from_url(pipe.url, protocol=2) as redis,
    ):

        def generate(pipe, stages, file, sampling):
            keywords = {"stages": stages, "processor_kwargs": ONE_TILE, "meta": {"answer": "Noise."}}
            return pipe.generate(question(file), sampling, **keywords)

        def workload(_):
            return [(new_picture(), SAMPLING)]

        ours, staged = Ours(partial(generate, alone, STAGES[:1])), Ours(partial(generate, pipe, STAGES))
        contenders = {"ours": ours, "three stages": staged, "generate": peer}
        found = await rates(contenders, workload, options.rounds, [(new_picture(), WARM_UP)])

        await redis.config_set("auto-aof-rewrite-percentage", 0)  # a rewrite would shrink the file
        before, file = (await redis.info("persistence"))["aof_current_size"], new_picture()
        await generate(pipe, STAGES, file, SAMPLING)
        written = (await redis.info("persistence"))["aof_current_size"] - before

    measure = f"A group of 8 with a picture against `generate` in {str(peer.model.dtype).split('.')[1]}"
    yield speedup(measure, found["ours"], found["generate"])
    yield speedup(
        "The same, with a reward and a reference on our side", found["three stages"], found["generate"]
    )
    yield Line(
        "Bytes that Redis writes for that group, against its picture",
        f"{written / 1e6:.2f} MB",
        f"{len(file) / 1e6:.2f} MB",
        f"{written / len(file):.2f}x",
        None if written < 2 * len(file) else "the picture was written to Redis more than once",
    )
    yield gap_line("Logprobs against a plain forward pass", exact.gap(staged.groups[0]))
