import random
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
from PIL import ExifTags, Image

from tests.support.data import draw, write_jsonl
from vlm_finetune import UserError
from vlm_finetune.data.media.images import inspect_image, load_image
from vlm_finetune.data.sources.memory import as_dataset
from vlm_finetune.data.sources.python_values import image_content

FORMS = {
    "dicts": lambda rows: rows,
    "DataFrame": pandas.DataFrame,
    "Dataset": datasets.Dataset.from_list,
    "DatasetDict": lambda rows: datasets.DatasetDict(
        train=datasets.Dataset.from_list(rows), test=datasets.Dataset.from_list(rows[:1])
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_in_memory_are_those_of_a_file(form, folder, read):
    rows = [
        {"image": "a.png", "question": "Total?", "answer": "1.50"},
        {"image": "b.png", "question": "Code?", "answer": "007"},
        {"image": None, "question": "Say it.", "answer": "NaN"},
    ]
    held = [row | {"image": row["image"] and Image.open(folder / row["image"])} for row in rows]
    assert read(as_dataset(FORMS[form](held), None)) == read(write_jsonl(folder / "rows.jsonl", rows))


def test_images_are_found_in_lists_parts_bytes_and_relative_paths(folder, read, monkeypatch):
    a, b = Image.open(folder / "a.png"), (folder / "b.png").read_bytes()
    asking = {"role": "user", "content": [{"type": "image", "image": a}, {"type": "text", "text": "Q"}]}
    rows = [
        {"images": np.array([Path("b.png"), "a.png"]), "question": "Q", "answer": np.float32(1.1)},
        {"images": (a, b), "question": "Q", "answer": np.int64(3)},
        {"messages": [asking, {"role": "assistant", "content": "A"}]},
    ]
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        name = as_dataset(pandas.DataFrame(rows, dtype=object), None)
    assert read(name) == [
        ["user: {b}{a}Q", "assistant: 1.1"],
        ["user: {a}{b}Q", "assistant: 3"],
        ["user: {a}Q", "assistant: A"],
    ]


def test_a_dataset_keeps_its_class_names_its_selection_and_its_transform(read):
    rows = datasets.Dataset.from_dict({"question": ["one", "two"], "label": [0, 1]})
    named = rows.cast_column("label", datasets.ClassLabel(names=["cat", "dog"])).select([1])
    assert read(as_dataset(named, None)) == [["user: two", "assistant: dog"]]
    loud = rows.with_transform(lambda batch: batch | {"question": [text.upper() for text in batch["question"]]})
    assert [turns[0] for turns in read(as_dataset(loud, None))] == ["user: ONE", "user: TWO"]


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, "png") for mode in ("1", "L", "LA", "P", "RGBA", "I;16")),
        *((mode, "tiff") for mode in ("I", "F", "RGB")),
        *((mode, "jpg") for mode in ("RGB", "CMYK")),
    ],
)
def test_an_image_has_the_pixels_of_its_file(mode, suffix, tmp_path):
    picture = Image.open(draw(tmp_path / "drawn.png", 1))
    if mode in ("LA", "RGBA"):
        picture.putalpha(picture.convert("L"))
    if mode.startswith(("I", "F")):
        picture = picture.convert("I").point(lambda value: value * 200)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture.convert(mode).save(file := tmp_path / f"file.{suffix}", exif=exif)
    (copy := tmp_path / "copy").write_bytes(image_content(Image.open(file).copy()))
    assert np.array_equal(load_image(inspect_image(copy)), load_image(inspect_image(file)))
    assert load_image(inspect_image(copy)).size == (30, 90)


def test_the_name_follows_the_content(folder):
    image = Image.open(folder / "a.png")
    rows = [{"image": image, "question": "Q", "answer": "A"}]
    name = as_dataset(rows, None)
    written = Path(name).stat().st_ctime_ns
    image.load()
    assert as_dataset(pandas.DataFrame(rows), None) == name
    assert Path(name).stat().st_ctime_ns == written
    image.putpixel((0, 0), (1, 2, 3))
    assert as_dataset(rows, None) != name
    assert as_dataset(folder, None) == str(folder)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"question": "Q", "answer": "A", "image": "lost.png"}, "row 2.*lost.png does not exist"),
        ({"question": "Q", "answer": "A", "image": b"\xff\xfe"}, "row 2.*no image"),
        ({"question": float("nan"), "answer": "A"}, "row 2.*no question"),
        ("text", "row 2.*not str"),
    ],
)
def test_a_bad_row_is_named_by_its_number(second, message, read):
    with pytest.raises(UserError, match=message):
        read(as_dataset([{"question": "Q", "answer": "A"}, second], None))


@pytest.mark.parametrize(("rows", "message"), [([], "no rows"), ({"question": ["Q"]}, "list of dicts, not dict")])
def test_what_holds_no_rows_is_refused(rows, message):
    with pytest.raises(UserError, match=message):
        as_dataset(rows, None)


@pytest.mark.parametrize(("count", "chance", "changed_rows"), [(8, 0.02, range(8)), (600, 1, [599])])
def test_a_random_with_transform_is_refused_even_if_it_rarely_changes_a_row(count, chance, changed_rows):
    rng = random.Random(0)

    def tint(batch):
        is_changed = batch["number"][0] in changed_rows and rng.random() < chance
        return {"image": [Image.new("L", (2, 2), rng.randrange(1, 256) if is_changed else 0)], "text": ["A square."]}

    rows = datasets.Dataset.from_dict({"number": list(range(count))}).with_transform(tint)
    with pytest.raises(UserError, match=r"with_transform is random.*augment=.*--augment"):
        as_dataset(rows, None)


def test_a_with_transform_that_seeds_itself_by_the_row_is_not_random(folder, read):
    def choose(batch):
        name = random.Random(batch["seed"][0]).choice("ab")
        return {"image": [Image.open(folder / f"{name}.png")], "question": ["Which?"], "answer": [name]}

    rows = datasets.DatasetDict(train=datasets.Dataset.from_dict({"seed": [1, 0]})).with_transform(choose)
    assert read(as_dataset(rows, None)) == [["user: {a}Which?", "assistant: a"], ["user: {b}Which?", "assistant: b"]]
