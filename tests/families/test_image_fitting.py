"""An image that a processor would distort badly is padded, and each image gets the grid of tiles that fits."""

import json
import random
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

import vlm_finetune as vf
from tests.boxes.test_conventions import listed
from tests.support.data import as_example, draw, write_jsonl
from tests.support.families import VISION_BUILDERS
from tests.support.runs import assert_same_run, column, make_settings, run_here, train_flags
from tests.support.tiny import save_tiny_idefics
from vlm_finetune.commands.check.boxes import box_warnings
from vlm_finetune.commands.check.notes import speed_notes
from vlm_finetune.commands.check.page import seen_pictures
from vlm_finetune.config.recipe.resolving import resolve_recipe
from vlm_finetune.data.boxes import Box
from vlm_finetune.data.collate import StockCollator
from vlm_finetune.data.encoding.box_answers import read_boxes
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.data.row import ImageFile
from vlm_finetune.models.image_fitting import ImageFitting
from vlm_finetune.models.spec import load_spec
from vlm_finetune.runs.card_images import preparation_code
from vlm_finetune.runs.saved_run import SavedRun

LINE, PAGE, PAPER = (512, 27), (210, 297), (240, 230, 200)
TILE_TOKENS = 4
# The size that a line is padded to. Every other family keeps its shape or pads it by itself.
PADDED_LINES = {
    **dict.fromkeys(["gemma3", "paligemma"], (512, 512)),
    **dict.fromkeys(["idefics3", "smolvlm"], (512, 256)),
    **dict.fromkeys(["internvl", "mistral3"], (512, 85)),
}


def encoder_of(model, **values):
    settings = make_settings(model, "unused", **{f"model__{name}": value for name, value in values.items()})
    return RowEncoder(load_spec(settings.model))


@pytest.fixture(scope="module")
def four_tiles(tmp_path_factory):
    """A tiny model that has up to 4 x 4 tiles, as SmolVLM has."""
    folder = save_tiny_idefics(tmp_path_factory.mktemp("four-tiles"))
    processor = AutoProcessor.from_pretrained(folder)
    processor.image_processor.size = {"longest_edge": 128}
    processor.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", VISION_BUILDERS)
def test_only_a_processor_that_would_distort_a_line_gets_it_padded(model_of, name):
    images = encoder_of(model_of(name)).image_tokens
    assert images.fitting.padded_size(LINE) == PADDED_LINES.get(name, LINE)
    assert images.fitting.padded_size(LINE[::-1]) == PADDED_LINES.get(name, LINE)[::-1]
    assert bool(images.fitting.canvases) == (name in PADDED_LINES)
    for photo in [(640, 480), (400, 200), (100, 300)]:
        assert images.fitted_size(*photo) == photo


@pytest.mark.parametrize("name", ["qwen2_vl", "lfm2_vl", "gemma4"])
def test_a_processor_that_keeps_the_shape_does_so_under_a_small_budget_too(model_of, name):
    for budget in (1, 5, 40):
        assert encoder_of(model_of(name), max_image_tokens=budget).image_tokens.fitting.canvases == []


@pytest.mark.parametrize("name", ["idefics3", "llava", "gemma3"])
def test_the_model_sees_all_of_a_line_undistorted_and_its_boxes_follow(model_of, tmp_path, name):
    encoder, line = encoder_of(model_of(name), max_image_tokens=TILE_TOKENS), Image.new("RGB", (480, 80), PAPER)
    square = Box("a", (380, 10, 440, 70))  # near the end, which LLaVA's crop would lose
    line.paste("black", square.corners)
    line.save(tmp_path / "line.png")
    (picture,) = seen_pictures(inspect_image(tmp_path / "line.png"), encoder)
    margin = (122, 116, 104) if name == "llava" else PAPER  # LLaVA pads with the mean colour of its training
    assert picture.getpixel((0, 0)) == pytest.approx(margin, abs=1)
    dark = np.array(picture.convert("L").point(lambda value: value < 115).getbbox()) / picture.width
    assert dark == pytest.approx(np.array([380, 210, 440, 270]) / 480, abs=1 / picture.width)

    part = listed(encoder, [square], line.size)
    written = np.array(part.frame.to_model(square).corners) / part.frame.scale[0]
    assert written[[1, 0, 3, 2] if part.frame.y_first else ...] == pytest.approx(dark, abs=1 / picture.width)
    assert read_boxes(part.text, part.frame, is_list=True)[0].corners == pytest.approx(square.corners, abs=0.5)


def test_the_margins_of_a_very_long_image_stay_small():
    fitting = ImageFitting([[128, 32], [96, 96]], 3)
    assert fitting.pad(Image.new("RGB", (100_000, 1))).size == (4096, 1024)
    assert fitting.pad(Image.new("RGB", (3, 100_000))).size == (1024, 4096)
    assert fitting.padded_size((100_000, 1)) == (100_000, 25_000)


@pytest.mark.parametrize(
    ("tiles", "size", "grid"),
    [(16, (210, 297), (3, 4)), (16, (300, 300), (3, 3)), (3, (100, 200), (1, 2)), (3, (210, 297), (0, 0))],
)
def test_an_image_gets_the_grid_that_fits(four_tiles, tiles, size, grid):
    text = encoder_of(four_tiles, max_image_tokens=tiles * TILE_TOKENS).image_tokens.expansion(*size)
    assert (text.count("<row_1_"), text.count("_col_1>")) == grid


@pytest.mark.parametrize("tiles", [1, 3, 6, 9, 16])
def test_an_image_that_fits_is_treated_as_stock_does_and_none_is_over_the_budget(four_tiles, tmp_path, tiles):
    encoder, rng = encoder_of(four_tiles, max_image_tokens=tiles * TILE_TOKENS), random.Random(tiles)
    stock, images, rows = AutoProcessor.from_pretrained(four_tiles), encoder.image_tokens, []
    for number, size in enumerate([(128, 96), (128, 97), (33, 128)] + [(rng.randint(9, 200), 100) for _ in range(12)]):
        file = inspect_image(draw(tmp_path / f"{number}.png", number, size))
        rows.append(encoder.encode(as_example([[None], "a"], [file])))
        image = Image.open(file.path)
        pixels = images.pixels(image, torch.float32)["pixel_values"]
        expected = stock.image_processor(images.fitted(image), return_tensors="pt")["pixel_values"]
        assert rows[-1].input_ids.tolist().count(encoder.spec.image_token_id) == pixels.shape[1] * TILE_TOKENS
        assert pixels.shape[1] <= tiles
        assert expected.shape[1] > tiles or torch.equal(pixels, expected), size
    collate = StockCollator(encoder, torch.float32)
    for row, in_batch in zip(rows, collate(rows).inputs["pixel_values"], strict=True):
        (alone,) = collate([row]).inputs["pixel_values"]
        assert torch.equal(in_batch[: len(alone)], alone) and not in_batch[len(alone) :].any()


def test_only_changed_images_get_stored_features_of_their_own(four_tiles):
    encoders = [encoder_of(four_tiles, max_image_tokens=64, max_stretch=stretch) for stretch in (None, 3, 100)]
    assert len({encoder.spec.image_fingerprint() for encoder in encoders}) == 1
    assert len({encoder.spec.token_fingerprint() for encoder in encoders}) == 3
    for size, different in [((300, 300), 1), ((210, 297), 2), (LINE, 3)]:
        row = as_example([[None], "a"], [ImageFile("a.png", "0", *size)])
        assert len({encoder.encode(row).images[0].digest for encoder in encoders}) == different


def test_a_run_from_before_padding_keeps_its_pixels(four_tiles, tmp_path):
    rows = rows_about(tmp_path, [LINE, PAGE, (300, 300), (100, 200)])
    old, run, new = tmp_path / "old", tmp_path / "run", tmp_path / "new"

    def train(output, *more):
        limits = "--max-steps", 2, "--save-every", 1, "--max-image-tokens", 64
        assert run_here(*train_flags(four_tiles, rows, output, *limits, *more)) == 0

    def is_as_before(folder, **flags):
        """Before, the processor had the edge of a square, 3 tiles, and got each image as it is."""
        stock, images = AutoProcessor.from_pretrained(four_tiles), SavedRun.open(folder, flags).encoder.image_tokens
        return [
            torch.equal(
                images.pixels(image, torch.float32)["pixel_values"],
                stock.image_processor(image, size={"longest_edge": 96}, return_tensors="pt")["pixel_values"],
            )
            for image in (Image.open(tmp_path / f"{number}.png") for number in range(3))
        ]

    train(old, "--set", "model.max_stretch=null")
    shutil.copytree(old, run, ignore=shutil.ignore_patterns("step-00000002", "adapter", "summary.json"))
    recipe = json.loads((run / "recipe.json").read_text())
    del recipe["model"]["max_stretch"]
    (run / "recipe.json").write_text(json.dumps(recipe | {"format_version": 3}))
    assert all(is_as_before(run, checkpoint="1"))
    train(run, "--resume")
    assert_same_run(run, old)
    train(tmp_path / "continued", "--init-from", run, "--max-steps", 1)
    bare = shutil.copytree(run / "adapter", tmp_path / "bare")
    assert all(is_as_before(run) + is_as_before(tmp_path / "continued") + is_as_before(bare))

    train(new)  # it finds the old run's features in the store
    train(tmp_path / "plain", "--plain")
    assert_same_run(new, tmp_path / "plain")
    assert column(new, "loss") != column(old, "loss")
    bare = shutil.copytree(new / "adapter", tmp_path / "new bare")
    assert is_as_before(new) == is_as_before(bare) == [False, False, True]


def rows_about(folder, sizes):
    images = [draw(folder / f"{number}.png", number, size).name for number, size in enumerate(sizes)]
    return write_jsonl(folder / "rows.jsonl", [{"image": name, "question": "Hi", "answer": "no"} for name in images])


def card_of(folder, base):
    """The card's text with single spaces, and its code with the paths filled in."""
    card = (folder / "README.md").read_text()
    code = re.search(r"```python\n(.*)```", card, re.DOTALL)[1]
    code = code.replace("path/to/this/folder", str(folder)).replace("path/to/the/base/model", str(base))
    return " ".join(card.split()), code.replace("generate(**inputs)", "generate(**inputs, max_new_tokens=1)")


@pytest.mark.parametrize(
    ("name", "sizes", "padded", "resized"),
    [
        ("four tiles", [LINE, PAGE, PAGE, (300, 300)], "1 of", "1 of"),
        ("four tiles", [PAGE] * 4, None, None),  # the exported processor has the pages' size
        ("qwen2_vl", [(900, 10), PAGE, PAGE, PAGE], "1 of", None),  # too thin for the processor at this budget
    ],
)
def test_the_cards_code_gives_the_pixels_of_training(
    name, sizes, padded, resized, four_tiles, model_of, tmp_path, monkeypatch, capsys
):
    model, run = four_tiles if name == "four tiles" else model_of(name), tmp_path / "run"
    flags = train_flags(model, rows_about(tmp_path, sizes), run, "--max-steps", 1, "--max-image-tokens", 64)
    assert run_here(*flags) == 0
    assert (f"Padding {padded} 4 training images" in " ".join(capsys.readouterr().out.split())) == bool(padded)
    export = vf.export(run, tmp_path / "merged")
    assert (export.compared_rows, export.differing_rows) == (4, [])
    assert ("Training padded" in capsys.readouterr().err) == bool(padded)
    card, code = card_of(export.folder, model)
    assert (f"Training padded {padded} the 4" in card) == bool(padded)
    assert ("ther servers" in card, "another `longest_edge`" in card) == (bool(padded), bool(resized))

    monkeypatch.chdir(tmp_path)
    exec(card_of(run / "adapter", model)[1], adapter := {})
    images = SavedRun.open(run, {}).encoder.image_tokens
    for size in {*sizes, LINE}:
        image = Image.open(draw(tmp_path / "image.png", 0, size))
        exec(code, names := {})
        prepared = adapter["prepare"](image, adapter["processor"])
        expected = images.pixels(image, torch.float32)["pixel_values"]
        assert torch.equal(names["inputs"]["pixel_values"], expected)
        assert torch.equal(
            adapter["processor"].image_processor(prepared, return_tensors="pt")["pixel_values"], expected
        )
    if not padded:
        alone = AutoProcessor.from_pretrained(export.folder).image_processor(Image.open("0.png"), return_tensors="pt")
        assert torch.equal(alone["pixel_values"], images.pixels(Image.open("0.png"), torch.float32)["pixel_values"])


def test_the_cards_code_widens_an_image_of_one_token_as_training_does(model_of):
    encoder = encoder_of(model_of("mistral3"))
    exec(preparation_code(encoder.spec, has_processor=False), names := {})
    assert encoder.image_tokens.fitted_size(4, 4) != (4, 4)
    for size in [(side, other) for side in range(1, 40) for other in (4, side)]:
        image = Image.new("RGB", size, PAPER)
        assert names["prepare"](image) == encoder.image_tokens.fitted(image)


def test_a_run_on_an_export_gets_the_grids_of_the_original_model(four_tiles, tmp_path):
    folder = shutil.copytree(four_tiles, tmp_path / "export")
    encoder_of(four_tiles, max_image_tokens=64).spec.processor.save_pretrained(folder)
    for budget in (64, 1024):
        original, exported = (encoder_of(model, max_image_tokens=budget).image_tokens for model in (four_tiles, folder))
        assert all(exported.expansion(*size) == original.expansion(*size) for size in (PAGE, (9, 9)))


def test_a_run_with_a_collate_fn_pads_in_no_command(tiny_model, tmp_path):
    settings = make_settings(tiny_model, rows_about(tmp_path, [LINE]), data__collate_fn=print)
    assert vf.FinetuneDataModule(settings).encoder.image_tokens.fitted_size(*LINE) == LINE
    (tmp_path / "collate.py").write_text("def collate(examples): ...")
    recipe = resolve_recipe(None, {"--dataset": "rows", "--collate-fn": f"{tmp_path / 'collate.py'}:collate"}, [])
    assert recipe.model.max_stretch is None


def test_typed_coordinates_on_a_padded_image_get_a_warning(tiny_model, tmp_path):
    for size, count in [(LINE, 1), (PAGE, 0)]:
        row = {"image": draw(tmp_path / f"{count}.png", 0, size).name, "question": "Where?", "answer": "[0, 0, 1, 1]"}
        data = vf.FinetuneDataModule(make_settings(tiny_model, write_jsonl(tmp_path / f"{count}.jsonl", [row])))
        assert sum("is padded" in warning for warning in box_warnings(data.splits[0], data.encoder.spec)) == count


@pytest.mark.parametrize(("size", "is_advised"), [((100, 100), True), ((1240, 1754), False)])
def test_the_plan_advises_few_tokens_only_for_small_images(model_of, tmp_path, size, is_advised):
    model = shutil.copytree(model_of("qwen2_vl"), tmp_path / "model")
    processor = AutoProcessor.from_pretrained(model)
    processor.image_processor.size = {"shortest_edge": 16**2, "longest_edge": 400 * 16**2}  # up to 400 tokens
    processor.save_pretrained(model)
    (note,) = speed_notes(vf.FinetuneDataModule(make_settings(model, rows_about(tmp_path, [size]))), "cpu")
    assert ("--max-image-tokens 64" in note, "not small print" in note) == (is_advised, not is_advised)
