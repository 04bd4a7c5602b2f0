"""The options of `rollstream train`. Each field is a flag. This imports no torch, so help is quick."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, model_validator

from pipeline.config import Flag

# Each preset holds the settings in which it differs from the defaults.
_PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {"beta": 0, "clip_high": 0.28, "skip_uniform": True},
    "dr_grpo": {"beta": 0, "scale_rewards": False, "mean_over": "max_tokens"},
    "gspo": {
        "beta": 0,
        "ratio": "sequence",
        "clip_low": 3e-4,
        "clip_high": 4e-4,
        "mean_over": "sequences",
        "importance": "truncate",  # a ratio to the sampler would be clipped for its rounding alone
    },
    "cispo": {"beta": 0, "objective": "cispo", "clip_high": 4.0},
}


class Recipe(BaseModel, frozen=True, use_attribute_docstrings=True):
    """The settings of a policy loss. `loss` names a preset, which any other given field overrides."""

    loss: Annotated[Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"], Flag("Loss")] = "grpo"
    """A preset of the settings below."""
    objective: Annotated[Literal["ppo", "cispo"], Flag("Loss")] = "ppo"
    """Clip the surrogate, or only cap each token's weight."""
    ratio: Annotated[Literal["token", "sequence"], Flag("Loss")] = "token"
    """Each token's own ratio to the sampler, or its sequence's geometric mean."""
    clip_low: Annotated[float, Flag("Loss", min=0, max=1)] = 0.2
    """The ratio is clipped at 1 minus this."""
    clip_high: Annotated[float, Flag("Loss", min=0)] = 0.2
    """The ratio is clipped at 1 plus this."""
    mean_over: Annotated[Literal["tokens", "sequences", "max_tokens"], Flag("Loss")] = "tokens"
    """What the loss is averaged over: the step's tokens, each sequence first, or --max-tokens for each."""
    scale_rewards: Annotated[bool, Flag("Loss", negatable=True)] = True
    """Divide advantages by their group's standard deviation."""
    importance: Annotated[Literal["none", "truncate", "mask"], Flag("Loss")] = "none"
    """Weigh each token by the trainer's probability over the sampler's, and cap or drop large weights."""
    importance_cap: Annotated[float, Flag("Loss", min=1)] = 3.0
    """The largest such weight."""
    overlong_buffer: Annotated[int, Flag("Loss", min=0, metavar="TOKENS")] = 0
    """Penalise samples that reach into so many last tokens of --max-tokens."""
    overlong_penalty: Annotated[float, Flag("Loss", min=0)] = 1.0
    """What a sample of --max-tokens then loses from its reward."""
    beta: Annotated[float, Flag("Loss", min=0)] = 0.01
    """The KL term's weight. 0 needs no reference."""
    teacher_weight: Annotated[float, Flag("Loss", min=0)] = 1.0
    """The weight of the KL to the teachers."""
    skip_uniform: Annotated[bool, Flag("Loss", negatable=True)] = False
    """Replace groups whose rewards are all equal."""
    skip_uniform_on: Annotated[str | None, Flag("Loss", metavar="NAME")] = None
    """Replace groups in which this part of the reward is all equal."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        # With several updates the ratio is to the trainer, so only these weights correct for the sampler.
        implied = {"importance": "truncate"} if given.get("minibatches", 1) != 1 else {}
        return implied | _PRESETS.get(given.get("loss", "grpo"), {}) | given


class TrainOptions(Recipe, frozen=True, title="Training"):
    """What the user chooses for a training run."""

    model: str
    """The model to start from, and the reference."""
    steps: Annotated[int, Flag(min=1)]
    """The step at which the run ends."""
    groups: Annotated[int, Flag(min=1)] = 4
    """Prompts in a step, for each rank."""
    minibatches: Annotated[int, Flag(min=1)] = 1
    """Updates in a step, each on a part of its groups."""
    lora_rank: Annotated[int, Flag(min=0)] = 0
    """Train a LoRA adapter of this rank. 0 trains all weights."""
    lora_alpha: Annotated[float, Flag(min=0)] = 32
    """The adapter is scaled by this over its rank."""
    train_towers: Annotated[bool, Flag(negatable=True)] = False
    """Train a vision-language model's towers and projector too."""
    trainer_ranks: Annotated[int | None, Flag(min=1, metavar="N")] = None
    """The trainer's processes. Default: half of the GPUs, or as many as it needs, and 1 on a CPU."""
    trainer_tp: Annotated[int, Flag(min=1, metavar="N")] = 1
    """The trainer's tensor parallelism."""
    trainer_ep: Annotated[int, Flag(min=1, metavar="N")] = 1
    """The trainer's expert parallelism."""
    micro_batch_tokens: Annotated[int, Flag(min=1)] = 4096
    """Tokens in a forward pass. A longer sample runs alone. By default, fewer if memory is short."""
    n: Annotated[int, Flag("Sampling", min=1)] = 8
    """Samples for each prompt."""
    max_tokens: Annotated[int | None, Flag("Sampling", min=1)] = None
    """The most tokens that a sample may have. Default: 256, and 16 for the sums."""
    learning_rate: Annotated[float, Flag(min=0)] = 2e-5
    """AdamW's learning rate."""
    warmup_steps: Annotated[int, Flag(min=0)] = 0
    """Steps over which the learning rate rises to its full value."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate then falls, to 0 after the last step."""
    max_staleness: Annotated[int, Flag(min=0)] = 0
    """Versions that a rollout may lag."""
    save_every: Annotated[int, Flag(min=1)] = 4
    """Steps between checkpoints."""
    keep_checkpoints: Annotated[int, Flag(min=1)] = 3
    """How many of the latest checkpoints stay."""
    rollouts: Annotated[bool, Flag(negatable=True)] = True
    """Write each step's groups to DIR/rollouts."""
    report_to: Annotated[list[str] | None, Flag(metavar="tensorboard|wandb")] = None
    """Send the metrics there too. Repeatable."""
    seed: Annotated[int, Flag(min=0, max=2**20)] = 0
    """Seeds the order of the prompts and the sampling."""
    eval: Annotated[str | None, Flag(metavar="FILE")] = None
    """Held-out prompts, for before and after training."""
    eval_every: Annotated[int | None, Flag(min=1, metavar="N")] = None
    """Evaluate after every N steps too."""

    def learning_rate_at(self, step: int) -> float:
        """Return the learning rate of the step that follows `step` steps."""
        if step < self.warmup_steps:
            return self.learning_rate * (step + 1) / self.warmup_steps
        done = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * shares[self.schedule]
