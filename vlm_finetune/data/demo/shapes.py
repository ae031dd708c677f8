"""Draws the data of the boxes recipe: coloured shapes on a plain background."""

import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from vlm_finetune.data.column_names import ALL_CLASSES, OBJECTS

IMAGES = 200
SHAPES = ("circle", "square", "triangle")
WIDTH, HEIGHT, SIDE = 500, 400, 200
GRID = 10
"""Shapes are placed on a grid of this many steps a side. A small model is slow to learn finer coordinates."""


def shape_rows(folder: Path) -> list[dict[str, Any]]:
    """Draw the images into a folder, and return a row with the boxes of each."""
    rng, names = random.Random("train"), [f"{number:03}.png" for number in range(IMAGES)]
    return [{"image": name, OBJECTS: _draw(folder / name, rng), ALL_CLASSES: SHAPES} for name in names]


def _draw(path: Path, rng: random.Random) -> list[dict[str, Any]]:
    """Save an image with up to two shapes that do not overlap, and return their labels and boxes."""
    image = Image.new("RGB", (WIDTH, HEIGHT), tuple(rng.randint(215, 255) for _ in "RGB"))
    draw, found, wanted = ImageDraw.Draw(image), list[dict[str, Any]](), rng.choices((0, 1, 2), (1, 16, 3))[0]
    for _ in range(50):
        kind = rng.randrange(len(SHAPES))
        left, top = (rng.randrange(0, length - SIDE + 1, length // GRID) for length in (WIDTH, HEIGHT))
        others = (box["xywh"] for box in found)
        if len(found) == wanted or any(abs(left - x) < SIDE and abs(top - y) < SIDE for x, y, *_ in others):
            continue
        right, bottom, colour = left + SIDE - 1, top + SIDE - 1, f"hsl({rng.randrange(360)}, 80%, 40%)"
        if SHAPES[kind] == "triangle":
            draw.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], colour)
        else:
            (draw.ellipse if SHAPES[kind] == "circle" else draw.rectangle)((left, top, right, bottom), colour)
        found.append({"label": SHAPES[kind], "xywh": [left, top, SIDE, SIDE]})
    image.save(path)
    return found
