"""After a change, the scan does only the new work, and gives what it would on an empty cache."""

import csv
import json
import os

import pytest

from tests.support.data import draw, write_jsonl
from tests.support.runs import make_settings
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.index import damaged_images, image_finder
from vlm_finetune.data.splits import scan_splits
from vlm_finetune.models.spec import load_spec

ROWS = [{"image": f"{name}.png", "question": f"What is {n}?", "answer": "red"} for n, name in enumerate("abab")]
NEW = {"image": "c.png", "question": "And this?", "answer": "blue"}


def contents(index):
    files = ("rows.jsonl", "bad_rows.jsonl", "summary.json", "facts.npy", "images.npy", "digests.npy")
    return {name: (index.folder / name).read_bytes().split(b"\n") for name in files}


@pytest.fixture(scope="module")
def encoder(tiny_model):
    return RowEncoder(load_spec(make_settings(tiny_model, "").model))


@pytest.fixture
def scanned(folder, tmp_path, encoder):
    draw(folder / "c.png", 2)

    def scanned(path, cache="cache", **values):
        settings = make_settings("unused", path, fast__cache_dir=str(tmp_path / cache), **values)
        train = scan_splits(encoder, settings)[0]
        return contents(train.index), train.damaged

    return scanned


def save(path, rows):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        write_jsonl(path, rows)
    return path


@pytest.mark.parametrize(
    ("name", "more", "values"),
    [
        ("a.jsonl", {}, {}),
        ("a.json", {}, {}),
        ("a.csv", {}, {"data__skip_bad_rows": True}),
        ("a.jsonl", {"rejected": "no"}, {"objective__name": "dpo"}),
        ("a.jsonl", {}, {"objective__name": "grpo", "objective__rewards": ["exact_match"]}),
        ("a.jsonl", {"answer": "no " * 40}, {"data__max_length": 70, "data__truncate": True}),
    ],
)
def test_only_appended_rows_cost_work(name, more, values, folder, scanned, monkeypatch):
    scanned(save(folder / name, [row | more for row in ROWS]), **values)
    path, work = save(folder / name, [row | more for row in [*ROWS, NEW]]), []

    def watch(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: work.append(repr(given)) or function(*given))

    for owner, name in [(RowEncoder, "encode"), (RowEncoder, "encode_prompt")]:
        watch(owner, name)
    for owner, name in [
        (image_finder, "inspect_pages"),
        (image_finder, "require_decodable"),
        (damaged_images, "_decode"),
    ]:
        watch(owner, name)
    again = scanned(path, **values)
    assert len(work) >= 3
    assert [each for each in work if "c.png" not in each] == []
    assert again == scanned(path, "empty", **values)


def same_size_and_time(path, change):
    status = path.stat()
    change()
    assert path.stat().st_size == status.st_size
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def append(path, text=None):
    path.write_text(path.read_text() + (text or json.dumps(NEW) + "\n"))


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


def damage(path):
    path.write_bytes(path.read_bytes()[:-40])


CHANGES = {
    "an earlier row is edited": ([], lambda path: edit(path, "red", "r d")),
    "a row is taken out": ([], lambda path: edit(path, json.dumps(ROWS[0]) + "\n", "")),
    "an image is replaced": ([], lambda path: draw(path.with_name("a.png"), 5)),
    "an image is replaced unseen": (
        [NEW | {"image": "d.bmp"}],
        lambda path: same_size_and_time(image := path.with_name("d.bmp"), lambda: draw(image, 1, (32, 60))),
    ),
    "an image is damaged": ([], lambda path: damage(path.with_name("a.png"))),
    "an image goes": ([], lambda path: path.with_name("a.png").unlink()),
    "an image comes": ([NEW | {"image": "e.png"}], lambda path: draw(path.with_name("e.png"), 3)),
    "an id gets a second file": ([NEW | {"image": "a"}], lambda path: draw(path.with_name("a.jpg"), 3)),
    "a bad row is mended": ([NEW | {"answer": " "}], lambda path: edit(path, '" "', '"a"')),
    "the images' folder is another": (
        [],
        lambda path: (
            [draw(path.parent / "images" / f"{name}.png", 7) for name in "abc"] + [path.with_name("b.png").unlink()]
        ),
    ),
    "lists stop being wrappers": (
        [NEW | {"answer": ["red"]}] * 3,
        lambda path: append(path, json.dumps(NEW | {"answer": ["red", "blue"]}) + "\n"),
    ),
    "options turn out to count from 1": (
        [NEW | {"choices": ["x", "y"], "answer": 1}],
        lambda path: append(path, json.dumps(NEW | {"choices": ["x", "y"], "answer": 2}) + "\n"),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_is_stale(change, folder, scanned):
    draw(folder / "d.bmp", 0, (60, 32))
    rows, make = CHANGES[change]
    scanned(path := write_jsonl(folder / "a.jsonl", ROWS + rows))
    unchanged = scanned(append(path) or path, "before")
    make(path)
    assert scanned(path) == scanned(path, "empty") != unchanged


@pytest.mark.parametrize(("cut", "rest"), [(1, "\n"), (1, ""), (4, 'd too"}\n')])
def test_a_last_line_without_a_newline(cut, rest, folder, scanned):
    path = write_jsonl(folder / "a.jsonl", ROWS)
    path.write_text(path.read_text()[:-cut])
    before = scanned(path)
    append(path, rest + json.dumps(NEW))
    assert scanned(path) == scanned(path, "empty") != before


@pytest.mark.parametrize("values", [{"data__system": "Look."}, {"data__max_length": 45}, {"data__prompt_first": True}])
def test_other_settings_reuse_nothing(values, folder, scanned):
    scanned(path := write_jsonl(folder / "a.jsonl", [*ROWS, {"question": "a", "answer": "b"}]))
    append(path)
    assert scanned(path, **values) == scanned(path, "empty", **values) != scanned(path)
