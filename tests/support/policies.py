"""A `Policy` and a checkpoint's state, without a run around them."""

import torch

from workers.training.folder import CheckpointState
from workers.training.policy import Policy
from workers.training.ranks import Ranks
from workers.training.settings import RunIdentity, Settings

IDENTITY = RunIdentity(model="m", input=None, seed=0, name="a")


def new_policy(model, ranks=None, *, resume=None, **options):
    """A float32 policy, which is new or has the checkpoint of the folder `resume`."""
    given = {"stages": [], "seeds_jobs": True, "served_dtype": torch.float32, "identity": IDENTITY}
    settings = Settings(model=str(model), steps=9, store="", **given | options)
    policy = Policy(resume.checkpoint if resume else model, ranks or Ranks(), settings)
    if resume:
        resume.load(policy)
    return policy


def checkpoint_state(step=1):
    return CheckpointState(format=1, step=step, floor=0, ahead=[], consumers=[], identity=IDENTITY)
