"""A small GRPO trainer, on Rollstream's public API alone."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline import Batch, Group, Pipeline, PipelineError
from workers import Publisher, to_tensors
from workers.training.folder import Folder
from workers.training.ranks import Ranks
from workers.training.tasks import nth

_CLIP = 0.2
_EMPTY: Batch[Any] = Batch([], [], [], 0, lambda: None)


@dataclass(frozen=True)
class Settings:
    model: str
    steps: int
    groups: int
    learning_rate: float
    beta: float
    max_staleness: int
    save_every: int
    seed: int
    seeded_draws: bool
    store: str | Path
    served_dtype: torch.dtype | None
    identity: dict[str, Any]  # what must not change when the run resumes


def backward(model: Any, group: Group, beta: float, all_tokens: int) -> tuple[float, float]:
    """Adds one group's gradient. Returns its summed KL, and its widest sampler/trainer logprob gap."""
    batch = to_tensors([group]).to(model.device)
    assert batch.old_logprobs is not None
    start = len(group.prompt_ids)
    # Right padding needs no mask. Logits are made for the completions only.
    keep = batch.input_ids.shape[1] - start + 1
    logits = model(batch.input_ids, use_cache=False, logits_to_keep=keep).logits[:, -keep:-1]
    mask = batch.completion_mask
    rows = (logits[mask[:, start:]].float() / (group.sampling.temperature or 1.0)).log_softmax(-1)
    logprobs = rows.gather(1, batch.input_ids[mask][:, None])[:, 0]

    drift, advantages = logprobs - batch.old_logprobs[mask], batch.advantages[mask]
    gain = torch.min(drift.exp() * advantages, drift.exp().clamp(1 - _CLIP, 1 + _CLIP) * advantages)
    away = (logprobs if batch.ref_logprobs is None else batch.ref_logprobs[mask]) - logprobs
    kl = away.exp() - away - 1
    ((beta * kl - gain).sum() / all_tokens).backward()
    return kl.sum().item(), drift.abs().max().item()


class Trainer:
    def __init__(
        self, settings: Settings, jobs: Sequence[dict[str, Any]], folder: Folder, ranks: Ranks
    ) -> None:
        self._settings, self._jobs, self._folder, self._ranks = settings, jobs, folder, ranks
        saved = folder.saved()
        source = folder.checkpoint if saved else settings.model
        self._model = (
            AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(ranks.device).eval()
        )
        self._tokenizer = AutoTokenizer.from_pretrained(source)
        self._optimizer = torch.optim.AdamW(
            self._model.parameters(), settings.learning_rate, weight_decay=0, fused=True
        )
        if saved:
            folder.restore(self._optimizer)
        # Prompts are numbered. All below `floor` are consumed, and so are those in `ahead`.
        saved = saved or {"step": 0, "floor": 0, "ahead": [], "consumers": []}
        self._step, self._floor, self._ahead = saved["step"], saved["floor"], set(saved["ahead"])
        self._consumers, self._submitted = saved["consumers"], self._floor

    async def train(self, url: str, run: str, show: Callable[[dict[str, Any]], None]) -> None:
        settings, first, start = self._settings, self._ranks.first, self._submitted
        with Publisher(settings.store, url, run, dtype=settings.served_dtype) as publisher:
            async with Pipeline(url, run) as pipe:
                results = pipe.results(
                    settings.groups,
                    max_staleness=settings.max_staleness,
                    state=self._consumers,
                    until_empty=True,
                )
                if first:
                    self._folder.rewind(self._step)
                while self._step < settings.steps:
                    began = time.monotonic()
                    if first:
                        version = publisher.publish(self._model)
                        if self._submitted > start and settings.max_staleness:
                            version = 0  # pacing sees to it, and training goes on while the files are written
                        else:
                            publisher.wait()
                        await self._feed(pipe, version)
                    self._ranks.gather(None)
                    asked = time.monotonic()
                    batch = await anext(results, _EMPTY)
                    metrics = self._learn(batch, waited=time.monotonic() - asked)
                    if first:
                        self._folder.log(metrics := {**metrics, "seconds": time.monotonic() - began})
                        show(metrics)
                    if self._step % settings.save_every == 0 or self._step == settings.steps:
                        self._save(self._ranks.gather(results.state_dict()))
                        await results.commit()

    async def _feed(self, pipe: Pipeline, version: int) -> None:
        """Keeps as many prompts submitted as the next steps may have under way."""
        settings = self._settings
        steps = min(settings.max_staleness + 1, settings.steps - self._step)
        stages = ["generate", "reward", *(["reference"] if settings.beta else [])]
        while self._submitted < self._floor + len(self._ahead) + steps * settings.groups * self._ranks.count:
            number, self._submitted = self._submitted, self._submitted + 1
            if number not in self._ahead:
                job = nth(self._jobs, number, settings.seed)
                seed = settings.seed << 32 | number if settings.seeded_draws else None
                sampling = job["sampling"].model_copy(update={"seed": seed})
                job = {**job, "sampling": sampling, "id": f"{settings.identity['name']}/{number}"}
                await pipe.submit(**job, stages=stages, min_version=version)

    def _learn(self, batch: Batch[Any], waited: float) -> dict[str, Any]:
        samples = [sample for group in batch.groups for sample in group.samples]
        tokens = sum(self._ranks.gather(sum(len(sample.token_ids) for sample in samples)))
        measured = [backward(self._model, group, self._settings.beta, tokens) for group in batch.groups]
        self._ranks.add_gradients(self._model.parameters())
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._step += 1

        mine: dict[str, list[Any]] = {
            "rewards": [sample.reward for sample in samples if sample.reward is not None],
            "errors": [sample.reward_error for sample in samples if sample.reward_error],
            "measured": measured,
            "staleness": [batch.version - (group.version or 0) for group in batch.groups],
            "trained": [group.id for group in batch.groups],
            "lost": [(lost.id, lost.message) for lost in batch.failures + batch.dropped],
        }
        everyone = self._ranks.gather(mine)
        step = {name: [item for rank in everyone for item in rank[name]] for name in mine}
        if not step["rewards"]:
            reason = [*step["errors"], *(message for _, message in step["lost"]), "no group came"][0]
            raise PipelineError(f"step {self._step} has no reward to learn from: {reason}")
        trained, dropped = self._consume(step["trained"]), self._consume([id for id, _ in step["lost"]])
        return {
            "step": self._step,
            "reward": statistics.fmean(step["rewards"]),
            "kl": sum(kl for kl, _ in step["measured"]) / tokens,
            "staleness": max(step["staleness"]),
            "logprob_gap": max(gap for _, gap in step["measured"]),
            "seconds_waited": waited,
            "tokens": tokens,
            "trained": trained,
            "dropped": dropped,
        }

    def _consume(self, ids: list[str]) -> list[int]:
        prefix = f"{self._settings.identity['name']}/"
        if strange := [id for id in ids if not id.startswith(prefix)]:
            raise PipelineError(f"job {strange[0]!r} is not this trainer's; give it a --run of its own")
        numbers = sorted(int(id.removeprefix(prefix)) for id in ids if "~" not in id)  # not retries
        self._ahead.update(numbers)
        while self._floor in self._ahead:
            self._ahead.remove(self._floor)
            self._floor += 1
        return numbers

    def _save(self, consumers: list[dict[str, Any]]) -> None:
        if self._ranks.first:
            progress = {"step": self._step, "floor": self._floor, "ahead": sorted(self._ahead)}
            state = {**progress, "consumers": consumers, "identity": self._settings.identity}
            self._folder.save(state, self._optimizer, self._model, self._tokenizer)
            self._folder.plot()
        self._ranks.gather(None)  # no rank commits before the checkpoint is safe
