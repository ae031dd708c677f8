"""Rows that belong together: how they are read, and that --val-fraction keeps them on one side."""

import json

import pytest

from tests.data.test_pages import pdf
from tests.support.data import chat, draw, write_jsonl
from tests.support.runs import make_settings
from vlm_finetune import FinetuneDataModule
from vlm_finetune.data.subjects import group_key
from vlm_finetune.saved_runs.provenance import FILE_NAME, ProvenanceWriter
from vlm_finetune.saved_runs.run_folder import RunFolder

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
    return json.loads((folder / FILE_NAME).read_text())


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
    monkeypatch.setattr("vlm_finetune.saved_runs.provenance._SAMPLED_ROWS", 2)
    boxed = {"image": "data/a.png", "objects": [{"label": "cat", "xyxy": [1, 2, 30, 40]}]}
    sources = record_sources(data_of([boxed, *others, boxed, boxed]), folder / "run")
    assert sources["boxes"]["in_every_answer"] is expected
