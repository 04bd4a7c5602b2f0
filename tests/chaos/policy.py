"""The policy of a chaos run: a tiny module whose weights tell their version, and its publisher."""

import itertools
import os
import time

import torch

from tests.chaos.conditions import Conditions
from tests.chaos.workload import RUN, read_json
from workers import Publisher


def policy(version):
    """Return the module of a version. Most weights stay the same, so that most versions are deltas."""
    module = torch.nn.Linear(256, 16).requires_grad_(False)
    module.weight.fill_(1)
    module.bias.fill_(version)
    return module


def publish(url, folder):
    """Publish a version every half second, or after each step of a paced trainer."""
    paced = read_json(folder / "workload", None)["paced"]
    conditions = Conditions(folder)
    conditions.hang_with_store()
    with Publisher(folder / "store", url, RUN, full_every=5) as publisher:
        conditions.set(f"joined {os.getpid()}")
        for version in itertools.count(1):
            assert publisher.publish(policy(version)) == version
            conditions.clear("stepped")
            time.sleep(0 if paced else 0.5)
            while paced and not conditions.holds("stepped"):
                time.sleep(0.01)
