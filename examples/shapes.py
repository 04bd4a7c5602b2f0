"""Draws pictures of coloured shapes with their rows, and grades answers about them. See images.toml.

python examples/shapes.py out/shapes
"""

import itertools
import json
import random
import re
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLORS = ("red", "green", "blue", "purple")
SHAPES = ("circle", "square", "triangle")
QUESTION = "What color and shape is this?"
SIZE = 256


def score(completions, color, shape, **_):
    """Give 1 to an answer that names the colour and the shape, and no others.

    With half a point for each, the model would learn to say only the colour.
    """
    rewards = []
    for completion, its_color, its_shape in zip(completions, color, shape, strict=True):
        words = set(re.findall("[a-z]+", completion[-1]["content"].lower()))
        rewards.append(float(words & {*COLORS, *SHAPES} == {its_color, its_shape}))
    return rewards


def draw(color, shape, rng):
    """Return a picture of one shape, at a random place and size."""
    radius = rng.randint(50, 90)
    center = [rng.randint(radius, SIZE - radius) for _ in "xy"]
    picture = Image.new("RGB", (SIZE, SIZE), "white")
    if shape == "circle":
        ImageDraw.Draw(picture).circle(center, radius, fill=color)
    else:
        ImageDraw.Draw(picture).regular_polygon((*center, radius), 4 if shape == "square" else 3, fill=color)
    return picture


def write(folder, name, copies):
    """Write NAME.jsonl, with so many pictures of each colour and shape."""
    rng, rows = random.Random(name), []
    for color, shape, _ in itertools.product(COLORS, SHAPES, range(copies)):
        image = f"{name}-{len(rows)}.png"
        draw(color, shape, rng).save(folder / image)
        rows.append({"prompt": QUESTION, "image": image, "color": color, "shape": shape})
    (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    write(folder, "train", copies=2)
    write(folder, "held_out", copies=1)
