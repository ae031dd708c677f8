"""Rows that belong together: how they are read, and that --val-fraction keeps them on one side."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from tests.data.test_pages import pdf, tiff
from tests.support.data import chat, draw, write_jsonl
from tests.support.runs import make_settings
from vlm_finetune import FinetuneDataModule
from vlm_finetune.commands.check.overlap import overlap_facts, overlap_statistics
from vlm_finetune.commands.check.plan import plan_facts
from vlm_finetune.commands.evaluate.rows import rows_to_score, seen_locations
from vlm_finetune.commands.train.provenance import ProvenanceWriter
from vlm_finetune.data.linked_rows import group_key
from vlm_finetune.models.loading import outline_model
from vlm_finetune.runs.folder import SOURCES, RunFolder
from vlm_finetune.runs.provenance import Provenance
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import RunError, UserError

ASKED = {"question": "What is it?", "answer": "red"}


@pytest.fixture
def data_of(tiny_model, tmp_path):
    """Write rows to a file, and return a data module that reads it."""

    def make(rows, name="rows.jsonl", **settings):
        return FinetuneDataModule(make_settings(tiny_model, write_jsonl(tmp_path / name, rows), **settings))

    return make


def record_sources(data, folder):
    """Write the sources.json of a run on this data, and return its content."""
    folder.mkdir(exist_ok=True)
    ProvenanceWriter(RunFolder(folder), data).on_train_start(None, None)
    return json.loads((folder / SOURCES).read_text())


@pytest.mark.parametrize("column", ["Patient ID", "meta.patient"])
def test_the_group_column_is_read_and_leaves_the_digest_alone(column, data_of, folder):
    values = [7, "7", 7.0, " 7 ", "007", None, ""]
    rows = [{"image": "data/a.png", **ASKED, "patient_id": value, "meta": {"patient": value}} for value in values]
    index = data_of(rows, data__group_column=column).splits[0].index
    assert [index.row(number).group for number in range(7)] == ["7", "7", "7", "7", "007", None, None]
    assert index.summary["digest"] == data_of(rows).splits[0].index.summary["digest"]


def test_the_group_key_is_the_column_or_else_all_files_or_else_the_prompt(data_of, tmp_path):
    for seed in range(3):
        draw(tmp_path / f"{seed}.png", seed)
    (tmp_path / "report.pdf").write_bytes(pdf("", "", ""))
    rows_by_group = [
        [{"image": "0.png", **ASKED, "patient": "a"}, {"image": "1.png", **ASKED, "patient": "a"}],
        [chat([None, None, "one"], "two", images=pair) for pair in (["0.png", "1.png"], ["1.png", "0.png"])],
        [chat([None, None, "one"], "two", images=["0.png", "2.png"])],
        [{"image": f"report.pdf#page={pages}", **ASKED} for pages in ("1", "2", "2-3")],
        [ASKED, ASKED | {"answer": "blue"}],
        [ASKED | {"question": "Say hi."}],
    ]
    rows = data_of([row for group in rows_by_group for row in group], data__group_column="patient").splits[0].rows()
    numbers = {}
    found = [numbers.setdefault(group_key(row), len(numbers)) for row in rows]
    assert found == [number for number, group in enumerate(rows_by_group) for _ in group]


@pytest.mark.parametrize(("others", "expected"), [([], True), ([{"image": "data/b.png", **ASKED}], False)])
def test_one_answer_without_a_box_is_noticed_outside_the_sample(others, expected, data_of, folder, monkeypatch):
    monkeypatch.setattr("vlm_finetune.commands.train.provenance._SAMPLED_ROWS", 2)
    boxed = {"image": "data/a.png", "objects": [{"label": "cat", "xyxy": [1, 2, 30, 40]}]}
    sources = record_sources(data_of([boxed, *others, boxed, boxed]), folder / "run")
    assert (sources["boxes"]["in_every_answer"], sources["boxes"]["images"]) == (expected, [0])


def asked(image, **more):
    return {"image": image, **ASKED, **more}


def sides(data):
    """Return the line numbers, from 0, of the training rows and of the validation rows."""
    return [set(split.numbers.tolist()) for split in data.splits]


def photo(path, seed, brightness=1.0, size=(96, 72)):
    """Save a smooth random picture. The same seed gives the same picture."""
    cells = np.random.RandomState(seed).randint(0, 230, (9, 12, 3), dtype=np.uint8)
    ImageEnhance.Brightness(Image.fromarray(cells).resize(size)).enhance(brightness).save(path)
    return path.name


def linked_pair(kind, number, folder):
    """Return two rows that are linked in this way to each other, and to no row with another number."""
    first = photo(folder / f"{number}.png", number)
    if kind == "image":
        return asked(first), asked(first, question="And now?")
    if kind == "near_copy":
        return asked(first), asked(photo(folder / f"{number}.jpg", number, 1.2, (80, 60)))
    if kind == "document":
        (folder / f"{number}.pdf").write_bytes(pdf("", f"% {number}"))
        return asked(f"{number}.pdf#page=1"), asked(f"{number}.pdf#page=2")
    if kind == "tiff":
        (folder / f"{number}.tif").write_bytes(tiff(("r", (20 + number, 20), {}), ("g", (20, 20), {})))
        return asked(f"{number}.tif#page=1"), asked(f"{number}.tif#page=2")
    if kind == "prompt":
        return {"question": f"Say {number}.", "answer": "one"}, {"question": f"Say {number}.", "answer": "two"}
    return asked(first, patient=number), asked(photo(folder / f"other-{number}.png", 100 + number), patient=number)


def flags_for(kind):
    return {"group": {"data__group_column": "patient"}, "prompt": {"data__image_column": ""}}.get(kind, {})


KINDS = pytest.mark.parametrize("kind", ["image", "near_copy", "document", "tiff", "prompt", "group"])


def two_halves(kind, folder, count=8):
    """Return two lists of rows, in which the rows at the same place are linked."""
    return map(list, zip(*(linked_pair(kind, number, folder) for number in range(count)), strict=True))


@KINDS
@pytest.mark.parametrize("is_mixed", [False, True])
def test_linked_rows_stay_on_one_side(kind, is_mixed, data_of, tmp_path):
    firsts, seconds = two_halves(kind, tmp_path)
    settings = {"data__val_fraction": 0.5, **flags_for(kind)}
    if is_mixed:
        settings["data__mix"] = [str(write_jsonl(tmp_path / "more.jsonl", seconds[::-1]))]
    _, held = sides(data_of(firsts if is_mixed else firsts + seconds[::-1], **settings))
    assert len(held) == 8
    assert held == {15 - number for number in held}


@KINDS
def test_the_plan_check_and_evaluate_report_the_same_overlap(kind, data_of, tmp_path):
    firsts, seconds = two_halves(kind, tmp_path, count=5)
    other = write_jsonl(tmp_path / "other.jsonl", seconds[1:])
    data = data_of(firsts[:3], data__eval_dataset=str(other), **flags_for(kind))
    statistics = overlap_statistics(data)
    assert statistics["validation_rows"] == statistics["rows_by_link"][kind.replace("tiff", "document")] == 2
    plan = dict(plan_facts(data, outline_model(data.encoder.spec, data.settings)))
    assert "sees 2 of the 4 validation rows" in plan["Overlap"]
    run = finished_run(data, tmp_path / "run")
    assert seen_locations(run, rows_to_score(run, None)[0]) == {f"{other}:1", f"{other}:2"}


def finished_run(data, folder):
    """Leave what a finished run on this data would, apart from its weights, and return it as `evaluate` sees it."""
    record_sources(data, folder)
    (folder / "adapter").mkdir()
    for name in ("recipe.json", "adapter/adapter_config.json", "adapter/adapter_model.safetensors"):
        (folder / name).write_text("{}")
    run = SavedRun(RunFolder(folder), data.settings, Provenance.read(RunFolder(folder)), {}, False)
    vars(run)["encoder"] = data.encoder
    return run


@KINDS
def test_a_later_run_keeps_the_sides_of_the_whole_chain(kind, data_of, tmp_path):
    firsts, seconds = two_halves(kind, tmp_path, count=16)
    settings = {"data__val_fraction": 0.25, **flags_for(kind)}
    first = data_of(firsts[:8], "first.jsonl", **settings)
    finished_run(first, tmp_path / "first")
    second = data_of(firsts[8:12], "second.jsonl", model__init_from=str(tmp_path / "first"), **flags_for(kind))
    finished_run(second, tmp_path / "second")

    third = data_of(seconds, "third.jsonl", model__init_from=str(tmp_path / "second"), seed=1, **settings)
    held_before, held = sides(first)[1], sides(third)[1]
    assert {number for number in held if number < 12} == held_before
    assert len(held) == 2 + 1  # and a quarter of the four new rows
    run = finished_run(third, tmp_path / "third")
    shutil.rmtree(tmp_path / "second")
    scored, _ = rows_to_score(run, None)
    assert (set(scored.numbers.tolist()), seen_locations(run, scored)) == (held, set())


def test_copies_of_trained_images_are_recognised_after_those_are_gone(data_of, tmp_path):
    firsts, seconds = two_halves("near_copy", tmp_path)
    finished_run(data_of(firsts[:7], "first.jsonl"), tmp_path / "first")
    for row in firsts:
        (tmp_path / row["image"]).unlink()
    assert sides(data_of(seconds, model__init_from=str(tmp_path / "first"), data__val_fraction=0.5))[1] == {7}


def test_a_later_run_keeps_the_sides_of_a_run_without_split_json(data_of, tmp_path):
    rows, _ = two_halves("image", tmp_path)
    finished_run(first := data_of(rows, data__val_fraction=0.25, data__split_version=1), tmp_path / "first")
    (tmp_path / "first" / "split.json").unlink()
    later = data_of(rows, model__init_from=str(tmp_path / "first"), data__val_fraction=0.25, seed=3)
    assert sides(later) == sides(first) != sides(data_of(rows, data__val_fraction=0.25, seed=3))


def politely(record):
    return record | {"question": "Please. " + record["question"]}


def test_text_rows_that_an_earlier_transform_reworded_are_not_held_out(data_of, tmp_path):
    rows = [{"question": f"What is {number}?", "answer": "red"} for number in range(8)]
    text_only = {"data__image_column": "", "data__val_fraction": 0.25}
    finished_run(first := data_of(rows, data__transform=politely, **text_only), tmp_path / "first")
    later = {"model__init_from": str(tmp_path / "first"), "seed": 3, **text_only}
    assert sides(data_of(rows, data__transform=politely, **later)) == sides(first)
    with pytest.raises(UserError, match="another transform"):
        sides(data_of(rows, **later))


def test_the_plan_says_what_an_earlier_run_did_with_these_rows(data_of, tmp_path):
    rows, _ = two_halves("image", tmp_path)
    finished_run(data_of(rows, "first.jsonl", data__val_fraction=0.25), start := tmp_path / "first")
    named = data_of([asked(photo(tmp_path / "new.png", 50))], model__init_from=str(start))
    named.settings.data.eval_dataset = str(tmp_path / "first.jsonl")
    assert f"--init-from {start} has trained on 6 of them" in dict(overlap_facts(named))["Overlap"]
    assert "trains on 2 rows that" in dict(overlap_facts(data_of(rows, model__init_from=str(start))))["Note"]


def test_rows_that_an_earlier_run_trained_on_cannot_be_held_out(data_of, tmp_path):
    rows, _ = two_halves("image", tmp_path, count=3)
    finished_run(data_of(rows), tmp_path / "first")
    with pytest.raises(UserError, match=r"has trained on these rows.*--eval-dataset"):
        sides(data_of(rows, model__init_from=str(tmp_path / "first"), data__val_fraction=0.5))


def test_a_resumed_run_keeps_its_rows_where_the_search_for_copies_would_differ(data_of, tmp_path, monkeypatch):
    firsts, seconds = two_halves("near_copy", tmp_path)
    settings = {"data__val_fraction": 0.5, "output_dir": str(tmp_path / "run")}
    record_sources(data := data_of(firsts + seconds, **settings), tmp_path / "run")
    (tmp_path / "run" / "checkpoints" / "step-00000001").mkdir(parents=True)
    monkeypatch.setattr("vlm_finetune.data.index.links.cached_copies", lambda *_: np.zeros((0, 2), dtype=int))
    assert sides(data_of(firsts + seconds, **settings)) != sides(data)
    assert sides(data_of(firsts + seconds, checkpoint__resume=True, **settings)) == sides(data)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("image", r"they share images \(the most frequent image is .*0.png\)"),
        ("near_copy", "their images are near copies"),
        ("document", "they show pages of the same PDF"),
        ("prompt", "they have no image and share their prompt"),
        ("group", "they have the same value in --group-column. Choose a --group-column with more"),
    ],
)
def test_one_group_of_all_rows_is_explained(kind, cause, data_of, tmp_path):
    data = data_of(linked_pair(kind, 0, tmp_path), data__val_fraction=0.5, **flags_for(kind))
    with pytest.raises(UserError, match=f"all 2 rows are linked: {cause}.*--eval-dataset"):
        sides(data)


def test_the_slices_that_the_message_suggests_work(data_of, tmp_path):
    (tmp_path / "book.pdf").write_bytes(pdf(*[""] * 10))
    rows = [asked(f"book.pdf#page={page}") for page in range(1, 11)]
    data = data_of(rows, data__split="train[:90%]", data__eval_split="train[90%:]")
    assert list(map(len, data.splits)) == [9, 1]


@pytest.mark.parametrize("seed", range(4))
def test_a_group_with_most_of_the_rows_is_trained(seed, data_of, tmp_path):
    rows = [asked(photo(tmp_path / f"{n}.png", n), patient=max(n, 5)) for n in range(8)]
    assert sides(data_of(rows, data__val_fraction=0.5, data__group_column="patient", seed=seed))[1] in ({6}, {7})


def test_a_missing_group_column_is_refused_and_empty_cells_are_reported(data_of, tmp_path):
    rows = [asked(photo(tmp_path / f"{n}.png", n), patient=[7, 7, "", None][n], site=None) for n in range(4)]
    for column, message in [("patent", "has no column patent.*patient"), ("site", "site is empty in every row")]:
        with pytest.raises(UserError, match=message):
            sides(data_of(rows, data__group_column=column))
    data = data_of(rows, data__group_column="patient")
    assert len(set(data.splits[0].links(data.settings).groups())) == 3
    plan = dict(plan_facts(data, outline_model(data.encoder.spec, data.settings)))
    assert f"empty in 2 rows of {tmp_path / 'rows.jsonl'}, first at {tmp_path / 'rows.jsonl'}:3" in plan["Warning"]


def rows_of_every_kind(folder):
    kinds = ["image", "near_copy", "document", "tiff", "prompt"] * 3
    return [row for number, kind in enumerate(kinds) for row in linked_pair(kind, number, folder)]


@pytest.mark.parametrize(
    ("seed", "expected"), [(0, [7, 13, 15, 17, 18, 20, 21, 23, 27]), (5, [3, 4, 5, 7, 14, 18, 23, 29])]
)
def test_split_version_1_draws_what_release_0_1_drew(seed, expected, data_of, tmp_path):
    data = data_of(rows_of_every_kind(tmp_path), data__val_fraction=0.3, data__split_version=1, seed=seed)
    assert sorted(sides(data)[1]) == expected


@pytest.mark.parametrize("error", [-1, 1])
def test_a_row_is_never_cut_to_a_wrong_count(error, data_of, folder):
    data = data_of([asked("data/a.png")])
    index = data.splits[0].index
    index.facts = index.facts.copy()
    index.facts["tokens"] += error
    with pytest.raises(RunError, match=r"rows.jsonl:1 has \d+ tokens, but \d+ were counted"):
        index.sequences(0, data.encoder)
