import pytest

from tests.support.data import draw
from vlm_finetune import Settings
from vlm_finetune.data.index.reading import read_rows
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.data.row import Reasoning, Text


@pytest.fixture
def folder(tmp_path):
    """Holds a.png and b.png."""
    for seed, name in enumerate("ab"):
        draw(tmp_path / "data" / f"{name}.png", seed)
    return tmp_path / "data"


@pytest.fixture
def read(folder):
    """Each row as a list of `role: text`, where {a} is the image a.png and `(assistant)` is not trained.

    Reasoning stands in brackets.
    """
    names = {inspect_image(folder / f"{name}.png").digest: f"{{{name}}}" for name in "ab"}

    def spelled(part):
        if isinstance(part, Reasoning):
            return f"[{part.text}]"
        return part.text if isinstance(part, Text) else names.get(part.digest, "{other}")

    def spell(row):
        return [
            (turn.role if turn.trained else f"({turn.role})") + ": " + "".join(map(spelled, turn.parts))
            for turn in row.turns
        ]

    def read(path, split="train", **data):
        settings = Settings()
        settings.data.dataset = str(path)
        for name, value in data.items():
            setattr(settings.data, name, value)
        return [spell(row) for _, row in read_rows(str(path), split, settings)]

    return read
