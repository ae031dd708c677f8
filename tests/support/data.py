"""Images and datasets that the tests make for themselves."""

import json

import numpy as np
from PIL import Image

from vlm_finetune.data.row import Row, Turn

SIZES = [(64, 64), (90, 30), (30, 70), (50, 48)]


def draw(path, seed, size=None):
    width, height = size or SIZES[seed % len(SIZES)]
    cells = np.random.RandomState(seed).randint(0, 256, (4, 4, 3), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(cells).resize((width, height), Image.Resampling.NEAREST).save(path)
    return path


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def chat(*turns, images=()):
    """Alternating user and assistant turns. In a turn that is a list, None is an image."""

    def content(turn):
        parts = [turn] if isinstance(turn, str) else turn
        return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]

    messages = [{"role": ("user", "assistant")[n % 2], "content": content(turn)} for n, turn in enumerate(turns)]
    return {"messages": messages, "images": list(images)}


def mixed_dataset(folder, name="rows.jsonl"):
    """Thirteen rows: shared images, two images in a row, several turns and text only. Four a step leave one over."""
    for seed in range(4):
        draw(folder / f"{seed}.png", seed)
    questions = [("What colour is this?", "red"), ("How many are there?", "two three"), ("What is it?", "A grid.")]
    rows = [
        {"image": f"{seed}.png", "question": question, "answer": f"{answer} {seed}"}
        for seed in range(3)
        for question, answer in questions
    ]
    rows += [
        chat([None, "one", None, "two"], "green", "What is it?", "blue", images=["3.png", "0.png"]),
        {"image": None, "question": "Say hi.", "answer": "Hi!"},
        {"question": "Say no.", "answer": "no no no no"},
        chat("one", "two", "three", "yes"),
    ]
    return write_jsonl(folder / name, rows)


def as_example(turns, images=()):
    """Alternating user and assistant turns. In a turn that is a list, None is the next of `images`."""
    files = iter(images)
    parts = [[turn] if isinstance(turn, str) else [next(files) if p is None else p for p in turn] for turn in turns]
    return Row("here", tuple(Turn.of(("user", "assistant")[n % 2], *own) for n, own in enumerate(parts)))
