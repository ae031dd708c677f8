"""The check page shows the pixels that the model gets."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.data import as_example, draw, write_jsonl
from tests.support.families import VISION_BUILDERS
from tests.support.runs import make_settings, run_here, train_flags
from vlm_finetune.commands.check import page as check_page
from vlm_finetune.commands.check.page import seen_pictures
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.models.spec import load_spec


def distance(picture, expected):
    return np.abs(np.asarray(picture, float) - np.asarray(expected.resize(picture.size), float)).mean()


@pytest.mark.parametrize("name", ["idefics3", "qwen2_vl", "qwen3_vl", "gemma3", "gemma4", "llava", "mllama", "lfm2_vl"])
def test_the_processors_tensors_turn_back_into_the_image(name, tmp_path):
    encoder = RowEncoder(load_spec(make_settings(VISION_BUILDERS[name](tmp_path / "model"), "rows").model))
    path = draw(tmp_path / "image.png", 0, (192, 96))
    image, pictures = Image.open(path), seen_pictures(inspect_image(path), encoder)
    expected = {
        "idefics3": [image, image],  # the tiles joined, and the overview
        "lfm2_vl": [image.crop((0, 0, 96, 96)), image.crop((96, 0, 192, 96)), image],
        "llava": [ImageOps.pad(image, (192, 192), color=(122, 116, 104))],
        "mllama": [image.crop((0, 0, 96, 96)), image.crop((96, 0, 192, 96))],
    }.get(name, [image])
    for picture, wanted in zip(pictures, expected, strict=True):
        assert distance(picture, wanted) < 6 < distance(picture, wanted.transpose(Image.Transpose.FLIP_LEFT_RIGHT))


def test_an_image_that_is_shrunk_for_its_neighbours_is_shown_so(tmp_path):
    encoder = RowEncoder(load_spec(make_settings(VISION_BUILDERS["llava_onevision"](tmp_path / "model"), "rows").model))
    image = inspect_image(draw(tmp_path / "image.png", 0, (48, 24)))
    shown = [encoder.encode(as_example([[None] * count, "a"], [image] * count)).images[0] for count in (1, 2)]
    assert [len(seen_pictures(each, encoder)) for each in shown] == [3, 1]


def test_the_page_shows_what_the_budget_leaves_and_enlarges_it(tiny_model, tmp_path, tab, monkeypatch):
    rows = [
        {"image": draw(tmp_path / f"{n}.png", n, (640, 320)).name, "question": "Hi", "answer": "no"} for n in (0, 1)
    ]
    flags = train_flags(tiny_model, write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run")

    def widths(*more):
        assert run_here("check", *flags, "--report", tmp_path / "check.html", *more) == 0
        tab.goto((tmp_path / "check.html").as_uri())
        return tab.locator(".seen img").evaluate_all("images => images.map(image => image.naturalWidth)")

    (tile, _), tiled = widths("--max-image-tokens", 4), widths()
    assert tiled[0] > tiled[1] == tile
    picture = tab.locator(".seen img").first
    picture.click()
    assert picture.bounding_box()["width"] == 2 * tiled[0]
    monkeypatch.setattr(check_page, "PAGE_BYTES", 1)
    assert widths() == tiled[:2]
    assert "The page is full" in tab.locator("article").last.text_content()
