"""The options of `rollstream train`. Each field is a flag. This imports no torch, so help is quick."""

from typing import Annotated

from pydantic import BaseModel

from pipeline.config import Flag


class TrainOptions(BaseModel, frozen=True, title="Training", use_attribute_docstrings=True):
    """What the user chooses for a training run."""

    model: str
    """The model to start from, and the reference."""
    steps: Annotated[int, Flag(min=1)]
    groups: Annotated[int, Flag(min=1)] = 4
    """Prompts in a step, for each rank."""
    micro_batch_tokens: Annotated[int, Flag(min=1)] = 4096
    """Tokens in a forward pass. A longer sample runs alone."""
    n: Annotated[int, Flag("Sampling", min=1)] = 8
    """Samples for each prompt."""
    max_tokens: Annotated[int | None, Flag("Sampling", min=1)] = None
    """Default: 256, and 16 for the sums."""
    learning_rate: Annotated[float, Flag(min=0)] = 2e-5
    beta: Annotated[float, Flag(min=0)] = 0.01
    """The KL term's weight. 0 needs no reference."""
    teacher_weight: Annotated[float, Flag(min=0)] = 1.0
    """The weight of the KL to the teachers."""
    max_staleness: Annotated[int, Flag(min=0)] = 0
    """Versions that a rollout may lag."""
    skip_uniform: bool = False
    """Drop groups whose rewards are all equal."""
    skip_uniform_on: Annotated[str | None, Flag(metavar="NAME")] = None
    """The same, comparing only this part of the reward."""
    save_every: Annotated[int, Flag(min=1)] = 4
    """Steps between checkpoints."""
    rollouts: Annotated[bool, Flag(negatable=True)] = True
    """Write each step's groups to DIR/rollouts."""
    seed: Annotated[int, Flag(min=0, max=2**20)] = 0
    eval: Annotated[str | None, Flag(metavar="FILE")] = None
    """Held-out prompts, for before and after training."""
    eval_every: Annotated[int | None, Flag(min=1, metavar="N")] = None
    """Evaluate after every N steps too."""
