"""Draws the data of the video recipe: clips of a moving shape.

Played backwards, a clip has the same frames but the opposite direction, growth and change of colour. So a model can
answer only from the order of the frames.
"""

import random
from pathlib import Path

from PIL import Image, ImageDraw

from vlm_finetune.utils.imports import require

TRAINING_CLIPS, HELD_OUT_CLIPS = 32, 24
SIDE, FRAMES, RATE = 256, 32, 8
DIRECTIONS = ("left", "right", "up", "down")
COLOURS = ("red", "green", "blue", "yellow")


def motion_rows(folder: Path) -> list[dict[str, str]]:
    """Draw the clips into a folder, and return their rows.

    First come four questions about each training clip. Then come the colour questions of the validation clips, and last
    their direction questions.
    """
    clips = [draw_clip(folder, number) for number in range(TRAINING_CLIPS + HELD_OUT_CLIPS)]
    held_out = [rows[question] for question in range(2) for rows in clips[TRAINING_CLIPS:]]
    return [row for rows in clips[:TRAINING_CLIPS] for row in rows] + held_out


def draw_clip(folder: Path, number: int) -> list[dict[str, str]]:
    """Save one clip, and return four questions about it."""
    rng, direction = random.Random(number), DIRECTIONS[number % len(DIRECTIONS)]
    colours, shape, grows = rng.sample(COLOURS, 2), rng.choice(["circle", "square"]), rng.random() < 0.5
    ends = sorted([rng.uniform(0.17, 0.3), rng.uniform(0.7, 0.83)], reverse=direction in ("left", "up"))
    radii = sorted([rng.uniform(0.05, 0.08), rng.uniform(0.13, 0.16)], reverse=not grows)
    lane, name = rng.uniform(0.35, 0.65), f"clip-{number:02}.mp4"

    av = require("av", "video", "Drawing the clips of builtin:motion")
    with av.open(str(folder / name), "w") as container:
        stream = container.add_stream("mpeg4", RATE, width=SIDE, height=SIDE, bit_rate=10**6, thread_count=1)
        for frame in range(FRAMES):
            along, radius = (first + (last - first) * frame / (FRAMES - 1) for first, last in (ends, radii))
            x, y = (along, lane) if direction in ("left", "right") else (lane, along)
            image = Image.new("RGB", (SIDE, SIDE), "lightgrey")
            draw = ImageDraw.Draw(image)
            box = [SIDE * edge for edge in (x - radius, y - radius, x + radius, y + radius)]
            (draw.ellipse if shape == "circle" else draw.rectangle)(box, fill=colours[2 * frame // FRAMES])
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())

    answers = {
        "How does its colour change?": " to ".join(colours),
        "Which way does it move: left, right, up or down?": direction,
        "Does it grow or shrink?": "grow" if grows else "shrink",
        "What shape is it?": shape,
    }
    return [{"video": name, "question": question, "answer": answer} for question, answer in answers.items()]
