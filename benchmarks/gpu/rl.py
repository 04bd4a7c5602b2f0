"""The parts that do what an RL run does: long samples in a full cache, weight updates and a training step.

Each is checked against a plain transformers pass.
"""

import math
import sys
import time

import torch

from benchmarks.gpu.contenders import Ours, Transformers, plain_logprobs
from benchmarks.gpu.measure import check_logprobs, emit, find_model, main
from pipeline import Group, Sample, Sampling
from workers import advantages
from workers.model.lora import Lora
from workers.training.gradient import accumulate_gradient, micro_batches
from workers.training.logprobs import can_pack
from workers.training.options import TrainOptions
from workers.training.policy import Policy
from workers.training.ranks import Ranks
from workers.training.update import update as train_step

_GROUPS, _GROUP_SIZE = 4, 16
_SAMPLES = _GROUPS * _GROUP_SIZE
_LORA_RANK = 32
_NOISE_FACTOR = 3  # the packed gradient may be off by so many times as much as plain rows are in bfloat16
_MAX_GRADIENT_ERROR = 0.3  # however noisy plain rows are


def long(shape_name, models, device):
    """Sample long groups in a cache that holds half of them."""
    shape, folder = find_model(shape_name, models)
    length = shape.long_tokens
    ours = Ours(folder, device, cache_gib=_SAMPLES * length / 2 * shape.cache_bytes / 2**30)
    computed, execute = [], ours.runner.execute
    ours.runner.execute = lambda step, *args: computed.append(len(step.inputs)) or execute(step, *args)

    began = time.perf_counter()
    groups = ours.groups(shape.prompts(_GROUPS, "long"), length, n=_GROUP_SIZE)
    seconds = time.perf_counter() - began
    info = ours.engine.report()
    emit(
        note=f"{_SAMPLES} samples of {length:,} tokens in a cache of {info.cache_tokens:,}: "
        f"{info.tokens / seconds:,.0f} tokens/s, {info.preemptions} preemptions, and "
        f"{sum(computed) / info.tokens:.2f} tokens computed for each one sampled, with drafts; "
        f"{ours.describe()}"
    )
    if not info.preemptions:
        sys.exit("error: the cache was never full")

    oracle, found, cut = Transformers(folder, device), {}, length * 3 // 4
    for name, index in {"first": 0, "last": -1}.items():  # the last is the first to be preempted
        prompt, sample = groups[index].prompt_ids, groups[index].samples[index]
        expected = oracle.logprobs(prompt + sample.token_ids[:cut], sample.token_ids[cut:])
        found[f"the {name} sample's end"] = sample.logprobs[cut:], expected
    check_logprobs(found)


def update(shape_name, models, device):
    """Swap in new weights, an adapter and then another, each from host memory while long samples decode."""
    shape, folder = find_model(shape_name, models)
    context, length = shape.long_tokens // 4, shape.new_tokens
    cache_tokens = _SAMPLES * (context + length + 64)  # with room for each sample's last block
    ours = Ours(folder, device, cache_gib=cache_tokens * shape.cache_bytes / 2**30)
    oracle = Transformers(folder, device)
    rolled = {name: weight.detach().roll(1, 0).cpu() for name, weight in oracle.model.named_parameters()}
    updates = {
        "all weights": (rolled, {}),
        "a first adapter": ({}, _random_adapter(oracle.model, seed=1)),
        "the next adapter": ({}, _random_adapter(oracle.model, seed=2)),
    }
    found = {}
    for version, (name, (weights, adapter)) in enumerate(updates.items(), 1):
        prompts = shape.prompts(_SAMPLES, name, context)
        groups, load_seconds = ours.groups_across_swap(prompts, length, weights, version, adapter)
        emit(
            note=f"{name}: loaded in {load_seconds:.2f} s, and {_SAMPLES} samples of {context:,} tokens "
            f"paused for {ours.engine.report().swap_seconds:.2f} s"
        )
        crossed = [group for group in groups if len(group.samples[0].versions) == 2]
        if not crossed:
            sys.exit(f"error: no sample went on across the update of {name}")
        middle = crossed[len(crossed) // 2]
        prompt, sample = middle.prompt_ids, middle.samples[0]
        old = oracle.logprobs(prompt, sample.token_ids)
        oracle.update(weights, adapter)
        new = oracle.logprobs(prompt, sample.token_ids)
        cut = sample.versions[1].start
        found[f"tokens before {name}"] = sample.logprobs[:cut], old[:cut]
        found[f"tokens after {name}"] = sample.logprobs[cut:], new[cut:]
        moved = (torch.tensor(old) - torch.tensor(new)).abs().mean()
        emit(note=f"{name}: the update moved logprobs by {moved:.3f}")
    emit(note=f"at the end: {ours.describe()}")
    check_logprobs(found)


def _random_adapter(model, seed):
    """Make an adapter for each linear layer but the head. It is large, so that a missed update shows."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: Lora(
            a=torch.randn(_LORA_RANK, layer.in_features, generator=generator) / layer.in_features**0.5,
            b=torch.randn(layer.out_features, _LORA_RANK, generator=generator) / _LORA_RANK**0.5,
            scale=0.5,
        )
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings()
    }


class _Settings(TrainOptions, frozen=True):
    """What a policy needs of a run's settings, whose module imports packages that the wheels leave out."""

    served_dtype: None = None


def train(shape_name, models, device):
    """Check the gradient of the trainer's packed pass in bfloat16, and time a step on long samples."""
    shape, folder = find_model(shape_name, models)
    name, ranks = str(folder), Ranks()
    ranks.device = device
    policy = Policy(name, ranks, _Settings(model=name, steps=1, beta=0))
    policy.autocast = True  # also on a CPU that has to emulate bfloat16
    if not can_pack(policy.model):
        sys.exit("error: the trainer does not pack this model's rows")
    check_gradient(policy, shape)

    group = _random_group(shape, shape.prompt_tokens, [shape.long_tokens] * _GROUP_SIZE)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    metrics = train_step(policy, [group], learning_rate=1e-6)
    finite = policy.is_finite()  # waits for the device
    seconds = time.perf_counter() - began
    peak = f", and {torch.cuda.max_memory_allocated() / 1e9:.0f} GB at most" if device == "cuda" else ""
    emit(
        note=f"a step on {_GROUP_SIZE} samples of {shape.long_tokens:,} tokens took {seconds:.1f} s: "
        f"{metrics['tokens'] / seconds:,.0f} tokens/s{peak}"
    )
    if not (finite and metrics["grad_norm"]):
        sys.exit(f"error: the step's gradient has the norm {metrics['grad_norm']}, or a weight is not finite")


def check_gradient(policy, shape):
    """Compare the packed pass with plain rows in float32, and allow for what bfloat16 does to plain rows."""
    model, settings = policy.model, policy.settings
    unit = shape.long_tokens // 80
    group = _random_group(shape, 5 * unit, [unit * (1 + index) for index in range(_GROUP_SIZE)])
    tokens = sum(sample.num_tokens for sample in group.samples)
    with torch.no_grad():
        for sample in group.samples:
            sample.logprobs = plain_logprobs(model, group.prompt_ids, sample.token_ids).tolist()

    def take_gradient():
        gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        model.zero_grad()
        return gradient

    def plain_rows(autocast):
        rewards = [sample.reward for sample in group.samples]
        for sample, advantage in zip(group.samples, advantages(rewards), strict=True):
            with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
                logprobs = plain_logprobs(model, group.prompt_ids, sample.token_ids)
            ratio = (logprobs - logprobs.new_tensor(sample.logprobs)).exp()
            clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
            (-torch.minimum(ratio * advantage, clipped * advantage).sum() / tokens).backward()
        return take_gradient()

    def error(gradient):
        return math.sqrt((gradient - exact).square_().sum() / exact.square().sum())

    exact = plain_rows(autocast=False)
    noise = error(plain_rows(autocast=True))
    totals = {"total_tokens": tokens, "total_sequences": _GROUP_SIZE}
    # Short samples share a pass, and the longest ones recompute their layers.
    for micro in micro_batches([group], settings, max_tokens=18 * unit):
        accumulate_gradient(model, micro, settings, **totals, autocast=True)
    packed = error(take_gradient())
    emit(note=f"against float32, the gradient is off by {packed:.1%} packed, and {noise:.1%} in plain rows")
    if not packed <= min(_NOISE_FACTOR * noise, _MAX_GRADIENT_ERROR):
        sys.exit("error: the packed pass gives a wrong gradient")


def _random_group(shape, prompt_length, lengths):
    """Make a group whose tokens were sampled uniformly."""
    samples = [
        Sample(
            token_ids=shape.prompts(1, index, length)[0],
            logprobs=[-math.log(shape.vocab_size)] * length,
            reward=index % 2,
        )
        for index, length in enumerate(lengths)
    ]
    [prompt] = shape.prompts(1, "prompt", prompt_length)
    return Group(id="group", prompt_ids=prompt, sampling=Sampling(max_tokens=max(lengths)), samples=samples)


if __name__ == "__main__":
    main(long, update, train)
