import pytest

from tests.support.data import draw
from vlm_finetune import Settings
from vlm_finetune.data.index.reading import read_rows
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.data.row import Text


@pytest.fixture
def folder(tmp_path):
    """Holds a.png and b.png."""
    for seed, name in enumerate("ab"):
        draw(tmp_path / "data" / f"{name}.png", seed)
    return tmp_path / "data"


@pytest.fixture
def read(folder):
    """Each row as a list of `role: text`, where {a} is the image a.png and `(assistant)` is not trained."""
    names = {inspect_image(folder / f"{name}.png").digest: f"{{{name}}}" for name in "ab"}

    def spell(row):
        images = (names.get(image.digest, "{other}") for image in row.images)
        return [
            (turn.role if turn.trained else f"({turn.role})")
            + ": "
            + "".join(part.text if isinstance(part, Text) else next(images) for part in turn.parts)
            for turn in row.turns
        ]

    def read(path, split="train", **data):
        settings = Settings()
        settings.data.dataset = str(path)
        for name, value in data.items():
            setattr(settings.data, name, value)
        return [spell(row) for _, row in read_rows(str(path), split, settings)]

    return read
