"""`data.transform`: a user's function that rewrites records before a layout reads them."""

from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.support.data import read_jsonl, write_jsonl
from tests.support.runs import make_settings, run_here, train_flags
from vlm_finetune import FinetuneDataModule, Settings, UserError
from vlm_finetune.data.index import parallel, scan
from vlm_finetune.data.index.reading import read_rows
from vlm_finetune.data.media.images import load_image
from vlm_finetune.data.sources.memory import as_dataset


def colours(folder, name="colours.jsonl", count=4):
    """Write records that no layout knows. Record N has N colours."""
    records = [{"scan": "ab"[number % 2], "colours": ["red", "green", "blue"][:number]} for number in range(count)]
    return write_jsonl(folder / name, records)


def ask_colours(record, question="Which colour?"):
    rows = [{"image": f"{record['scan']}.png", "question": question, "answer": name} for name in record["colours"]]
    return rows or None


def rows_of(dataset, transform, split=None, **more):
    settings = Settings()
    settings.data.transform = transform
    return [row for _, row in read_rows(str(dataset), split, settings, **more)]


def test_records_are_rewritten_dropped_and_multiplied_and_keep_their_positions(folder):
    positions = []
    rows = rows_of(colours(folder, count=3), ask_colours, on_row=positions.append)
    assert [(Path(row.location).name, Path(row.images[0].path).name, row.answer) for row in rows] == [
        ("colours.jsonl:2", "b.png", "red"),
        ("colours.jsonl:3 (result 1)", "a.png", "red"),
        ("colours.jsonl:3 (result 2)", "a.png", "green"),
    ]
    assert positions == [1, 2, 2]
    assert [row.answer for row in rows_of(colours(folder), ask_colours, "train[2:3]")] == ["red", "green"]


def test_numbers_are_plain_and_untouched_ones_keep_their_spelling(folder):
    path = folder / "prices.jsonl"
    path.write_text('{"price": 1.50, "count": 3, "code": "007"}\n')

    def total(record):
        assert [type(value) for value in record.values()] == [float, int, str]
        return {
            "question": "Q",
            "answer": record | {"total": record["price"] * record["count"], "tax": np.float32(1.1)},
        }

    assert rows_of(path, total)[0].answer == '{"price": 1.50, "count": 3, "code": "007", "total": 4.5, "tax": 1.1}'


def test_a_result_may_have_images_bytes_and_paths_under_any_name(folder, read):
    pictures = [Image.open(folder / "a.png"), (folder / "b.png").read_bytes(), folder / "a.png", Path("b.png")]

    def show(record):
        return [{"shown": picture, "question": "Q", "answer": "A"} for picture in pictures]

    assert [turns[0] for turns in read(colours(folder, count=1), transform=show)] == ["user: {a}Q", "user: {b}Q"] * 2


@pytest.mark.parametrize("source", ["python", "parquet"])
def test_embedded_images_arrive_upright_and_keep_their_digests_unless_they_are_changed(source, folder):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(folder / "a.png").resize((40, 20)).save(folder / "turned.jpg", exif=exif)
    files = [folder / "turned.jpg", folder / "b.png"]
    records = [{"image": {"bytes": file.read_bytes(), "path": None}, "question": "Q", "answer": "A"} for file in files]
    dataset = as_dataset(records, None)
    if source == "parquet":
        dataset = folder / "rows.parquet"
        datasets.Dataset.from_list(records).to_parquet(dataset)
    originals = [row.images[0] for row in rows_of(dataset, None)]

    looked_at = rows_of(dataset, lambda record: record | {"answer": np.asarray(record["image"]).shape[0]})
    assert [(row.images[0].digest, row.answer) for row in looked_at] == [
        (image.digest, str(image.height)) for image in originals
    ]

    def invert_in_place(record):
        record["image"].paste(ImageOps.invert(record["image"]))
        return record

    for row, original in zip(rows_of(dataset, invert_in_place), originals, strict=True):
        assert load_image(row.images[0]).tobytes() == ImageOps.invert(load_image(original)).tobytes()


def test_relative_paths_of_python_rows_survive_a_new_dict(folder, read, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        dataset = as_dataset([{"scan": "a.png"}], None)
    assert read(dataset, transform=lambda record: {"image": record["scan"], "question": "Q", "answer": "A"}) == [
        ["user: {a}Q", "assistant: A"]
    ]


def first_colour(record):
    return {"question": "Q", "answer": record["colours"][0]}


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (
            first_colour,
            rf"jsonl:1: --transform failed at .*transform.py:{first_colour.__code__.co_firstlineno + 1}: Index",
        ),
        (lambda record: "text", "jsonl:1: --transform must return a dict, a list of dicts or None, not str"),
        (lambda record: {"answer": (name for name in "ab")}, "jsonl:1: --transform returned a value that cannot be"),
        (lambda record: None, "--transform dropped every record of"),
    ],
)
def test_a_mistake_in_the_function_is_named(transform, message, folder):
    with pytest.raises(UserError, match=message):
        rows_of(colours(folder), transform)


def test_a_line_that_is_not_json_is_a_bad_row_and_not_the_functions_fault(folder):
    path = colours(folder)
    path.write_text(path.read_text() + "{oops\n")
    with pytest.raises(UserError, match=r"jsonl:5: not valid JSON"):
        rows_of(path, ask_colours)


def test_a_parallel_scan_calls_the_function_once_for_each_record_of_each_dataset(folder, tiny_model, monkeypatch):
    monkeypatch.setattr(parallel, "SERIAL_SECONDS", 0)
    monkeypatch.setattr(parallel, "core_count", lambda: 2)
    monkeypatch.setattr(scan, "TASK_ROWS", 2)
    log = folder / "calls.txt"

    def logged(record):
        with log.open("a") as file:
            file.write(str(len(record["colours"])))
        return ask_colours(record)

    settings = make_settings(
        tiny_model,
        colours(folder),
        data__transform=logged,
        data__eval_dataset=str(colours(folder, "held.jsonl", 2)),
        data__mix=[str(colours(folder, "more.jsonl", 3))],
    )
    train, validation = FinetuneDataModule(settings).splits
    assert log.read_text() == "0123" + "01" + "012"
    assert [len(part) for part in train.parts.values()] == [6, 3]
    assert [row.answer for row in validation.rows()] == ["red"]
    assert train.parts["colours"].index.summary["transform"] == {"records": 4, "dropped": 1, "added": 3}


def test_an_index_is_reused_only_for_the_same_function_and_arguments(folder, tiny_model):
    path = colours(folder)

    def training_rows(question):
        settings = make_settings(tiny_model, path, data__transform=partial(ask_colours, question=question))
        return FinetuneDataModule(settings).splits[0]

    first, other, again = map(training_rows, ["One?", "Two?", "One?"])
    assert [split.rows()[0].question for split in (first, other, again)] == ["One?", "Two?", "One?"]
    assert first.index.folder == again.index.folder != other.index.folder


def test_check_counts_what_the_function_did_and_predict_writes_its_records(folder, tiny_model, tmp_path, capsys):
    path, run, output = colours(folder), tmp_path / "run", tmp_path / "answers.jsonl"
    transform = "--transform", f"{__file__}:ask_colours"
    flags = train_flags(tiny_model, path, run, *transform, "--plain", "--max-steps", 1)
    assert run_here("check", *flags) == 0
    plan = " ".join(capsys.readouterr().out.split())
    assert "--transform read 4 records" in plan
    assert "dropped 1 and added 3" in plan

    assert run_here("train", *flags) == 0
    answering = "--dataset", colours(folder, "new.jsonl", 3), *transform, "--plain", "--max-new-tokens", 2
    assert run_here("predict", run, *answering, "--output", output) == 0
    assert [line["answer"] for line in read_jsonl(output)] == ["red", "red", "green"]
    assert run_here("evaluate", run, *answering) == 0
    assert "3 rows" in capsys.readouterr().out.rpartition("answers.jsonl")[2]
