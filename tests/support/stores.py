"""Weights to publish, and stored versions."""

import hashlib
from pathlib import Path

import torch

from pipeline.streams.versions import Announcement

FIXTURES = Path(__file__).parents[1] / "fixtures"


def announced(folder):
    digest = hashlib.sha256((folder / "manifest.json").read_bytes()).hexdigest()
    return Announcement(version=int(folder.name[1:9]), base=1, url=f"file://{folder}", digest=digest)


def perturb(model, seed, share=0.01):
    """Change a random share of the model's weights in place."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data += (torch.rand(weight.shape, generator=generator) < share) * 0.05
    return model
