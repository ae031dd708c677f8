import json
import shutil
import unicodedata

import datasets
import pytest

from tests.support.data import draw, write_jsonl
from vlm_finetune import UserError
from vlm_finetune.data.sources import text

ANSWERS = ["1.50", "007", "None", "null", "NA", 'Café, "two"\nlines']
ROWS = [{"image": f"{'ab'[n % 2]}.png", "question": "Q", "answer": answer} for n, answer in enumerate(ANSWERS)]
EXPECTED = [[f"user: {{{row['image'][0]}}}Q", f"assistant: {row['answer']}"] for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("image", "question", "answer")):
    quoted = [[row["image"], "Q", row["answer"]] for row in ROWS]
    quoted[-1][-1] = '"' + ANSWERS[-1].replace('"', '""') + '"'
    return "".join(separator.join(cells) + "\n" for cells in [header, *quoted])


FILES = {
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n") + "{}\n",
    "numbers.jsonl": JSONL.replace('"1.50"', "1.50"),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "clean.csv": table(),
    "clean.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "spaced.csv": table(", "),
    "excel.CSV": "\ufeff" + (table(";", ("Image ", " QUESTION", "Answer", "")) + ";;;\n\n").replace("\n", "\r\n"),
    "title.csv": "Image, and other exports\n,,\n" + table(),
    "joined.csv": table().replace("b.png", "image,question,answer\nb.png", 1),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it(name, folder, read):
    (folder / name).write_bytes(FILES[name].encode())
    assert read(folder / name) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table().encode("cp1252"), "not UTF-8.*CSV UTF-8"),
        ("a.jsonl", JSONL.encode("utf-16"), "not UTF-8"),
        ("a.csv", b"question,answer\nQ,A\nQ,red, green\n", r"a\.csv:3: it has 3 cells, and the header has 2"),
        ("a.csv", b'question,answer\nQ,"A\nQ,B\n', r"a\.csv:2: its quotes do not pair up"),
        ("a.csv", b"answer,question,answer\n", "two columns are named answer"),
        ("a.csv", b"question,answer\n", "no rows"),
        ("a.jsonl", b"", "no rows"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n5\n', r"(?s)2 bad rows.*:3: not valid JSON.*:4: not a JSON object"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "'text' twice"),
        ("a.jsonl", b'{"text": ' + b"[" * 101 + b"]" * 101 + b"}", "nested more than 100"),
        ("a.jsonl", b'{"text": ' + b"[" * 10**5, "nested more than 100"),
        ("a.json", b'[{"text": ' + b"[" * 10**5, "nested more than 100"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', r"a\.json:4: not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}', "ends before the closing"),
        ("a.json", b'[\n{"text": "a"},\n\n{"foo": "b"}]', r"a\.json:4: its columns"),
        ("a.parquet", b"text", "as Parquet"),
        ("a.xlsx", b"PK", "CSV UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read(name, content, message, folder, read):
    (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(folder / name)


@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.csv", "text\n%s")]
)
def test_a_row_may_be_long_up_to_the_limit(name, form, folder, read, monkeypatch):
    monkeypatch.setattr(text, "MAX_ROW_CHARACTERS", 300_000)
    (folder / name).write_text(form % ("x" * 290_000))
    assert read(folder / name) == [["document: " + "x" * 290_000]]
    (folder / name).write_text(form % ("x" * 310_000))
    with pytest.raises(UserError, match="over the limit of 300,000 characters"):
        read(folder / name)


def test_an_array_is_read_across_many_blocks(folder, read):
    rows = [{"text": f"é{'x' * (number % 97)}", "more": [True, None, -1.5e3]} for number in range(6000)]
    (folder / "a.json").write_text(json.dumps(rows, indent=1))
    assert read(folder / "a.json") == [[f"document: {row['text']}"] for row in rows]


def test_numbers_in_a_json_answer_stay_as_typed(folder, read):
    (folder / "a.jsonl").write_text('{"question": "Q", "answer": {"total":1.50,"n":[1e3,"2"]}}')
    assert read(folder / "a.jsonl") == [["user: Q", 'assistant: {"total": 1.50, "n": [1e3, "2"]}']]


@pytest.mark.parametrize(("split", "rows"), [("[:2]", slice(2)), ("[-2:]", slice(4, 6)), ("[50%:5]", slice(3, 5))])
def test_slices(split, rows, folder, read):
    assert read(write_jsonl(folder / "a.jsonl", ROWS), f"train{split}") == EXPECTED[rows]


def test_paths_from_other_systems(folder, read):
    (folder / "my images").mkdir()
    shutil.copy(folder / "a.png", folder / "my images" / unicodedata.normalize("NFD", "é 1.png"))
    paths = ["my images\\é 1.png", " ./my images/é 1.png ", (folder / "a.png").as_uri(), str(folder / "a.png")]
    rows = [{"image": path, "question": "Q"} for path in paths]
    assert read(write_jsonl(folder / "a.jsonl", rows)) == [["user: {a}Q"]] * 4


def test_the_image_root_is_found_or_given(folder, read):
    path = write_jsonl(folder / "deep" / "rows.jsonl", ROWS)
    assert read(path) == EXPECTED
    for seed, name in enumerate("ba"):
        draw(path.parent / "images" / f"{name}.png", seed)
    with pytest.raises(UserError, match=r"could be in .* or in .*--image-root"):
        read(path)
    assert read(path, image_root=str(folder)) == EXPECTED


def test_a_missing_image_is_not_taken_from_another_folder(folder, read):
    draw(folder / "images" / "c.png", 2)
    with pytest.raises(UserError, match=r"c\.png does not exist"):
        read(write_jsonl(folder / "a.jsonl", [*ROWS, {"image": "c.png", "question": "Q"}]))


def embedded(folder):
    rows = [row | {"image": {"bytes": (folder / row["image"]).read_bytes(), "path": None}} for row in ROWS]
    return datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())


def test_parquet_and_save_to_disk(folder, read, tmp_path):
    rows = embedded(folder)
    rows.to_parquet(tmp_path / "one.parquet")
    assert read(tmp_path / "one.parquet") == EXPECTED
    for shard in range(2):
        rows.shard(2, shard).to_parquet(tmp_path / "hub" / "data" / f"train-0000{shard}-of-00002.parquet")
    assert read(tmp_path / "hub") == EXPECTED
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved", "train[:3]") == EXPECTED[:3]
    assert read(tmp_path / "saved", None) == read(tmp_path / "saved" / "test") == EXPECTED[1:2]


def test_column_types_do_not_change_answers(read, tmp_path):
    for feature, value, answer in [
        (datasets.ClassLabel(names=["cat", "dog"]), 1, "dog"),
        (datasets.Value("float32"), 1.1, "1.1"),
        *([(datasets.Json(), {"a": "007"}, '{"a": "007"}')] if hasattr(datasets, "Json") else []),
    ]:
        features = datasets.Features(question=datasets.Value("string"), label=feature)
        datasets.Dataset.from_list([{"question": "Q", "label": value}], features).to_parquet(tmp_path / "a.parquet")
        assert read(tmp_path / "a.parquet") == [["user: Q", f"assistant: {answer}"]]


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_subsets_as_the_hub_declares_them(suffix, folder, read):
    for name, rows in {"one/train": range(5), "one/validation": [2], "two/train": [0, 1]}.items():
        path, chosen = folder / f"{name}.{suffix}", [ROWS[row] for row in rows]
        path.parent.mkdir(exist_ok=True)
        if suffix == "parquet":
            embedded(folder).select(rows).to_parquet(path)
        elif suffix == "csv":
            path.write_text("".join(",".join(row) + "\n" for row in [ROWS[0], *(row.values() for row in chosen)]))
        else:
            write_jsonl(path, chosen)
    subsets = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in ("one", "two"))
    (folder / "README.md").write_text(f"---\nconfigs:\n{subsets}---\n")
    assert read(folder, "train[1:]", config="one") == EXPECTED[1:5]
    assert read(folder, None, config="one") == EXPECTED[2:3]
    assert read(folder, config="two") == EXPECTED[:2]
    shutil.copy(folder / f"one/validation.{suffix}", path)
    assert read(folder, config="two") == EXPECTED[2:3]
    with pytest.raises(UserError, match=r"--dataset-config.*one.*two"):
        read(folder)


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "annotations.jsonl"])
def test_split_folders_with_a_table_each(name, folder, read, tmp_path):
    content = (table() if name.endswith("csv") else JSONL).replace("image", "file_name")
    for split, prefix in (("train", "Q"), ("valid", "V"), ("test", "T")):
        shutil.copytree(folder, tmp_path / "set" / split)
        (tmp_path / "set" / split / name).write_text(content.replace("Q", prefix), encoding="utf-8")
    assert read(tmp_path / "set") == EXPECTED
    assert [read(tmp_path / "set", split)[0][0][-1] for split in (None, "validation", "test")] == ["V", "V", "T"]
    with pytest.raises(UserError, match=r"no split other.*test, train, valid"):
        read(tmp_path / "set", "other")


def test_split_files_and_a_doubtful_choice(folder, read):
    write_jsonl(folder / "one.jsonl", ROWS[:1])
    write_jsonl(folder / "two.jsonl", ROWS[:2])
    with pytest.raises(UserError, match="Several files could contain the rows"):
        read(folder)
    write_jsonl(folder / "train.jsonl", ROWS[:3])
    write_jsonl(folder / "my_test.jsonl", ROWS[:4])
    assert [len(read(folder, split)) for split in ("two", "train", None)] == [2, 3, 4]


def test_image_folders(folder, read):
    (folder / "._a.png").write_bytes(b"from macOS")
    assert read(folder, prompt="Q") == [["user: {a}Q"], ["user: {b}Q"]]
    for name, label in (("a", "bus"), ("b", "train")):
        (folder / label).mkdir()
        (folder / f"{name}.png").rename(folder / label / f"{name}.png")
    classes = [["user: {a}Q", "assistant: bus"], ["user: {b}Q", "assistant: train"]]
    assert read(folder, prompt="Q") == classes
    (folder / "bus" / "a.txt").write_bytes(b"\xef\xbb\xbf007\r\n")
    assert read(folder, prompt="Q") == [["user: {a}Q", "assistant: 007"], ["user: {b}Q"]]
    assert read(folder, prompt="Q", folder_layout="classes") == classes


def test_coco_captions(folder, read, tmp_path):
    shutil.copytree(folder, tmp_path / "coco" / "train2017")
    images = [{"id": 7, "file_name": "a.png"}, {"id": 8, "file_name": "b.png"}]
    (tmp_path / "coco" / "annotations").mkdir()
    for kind, annotations in (
        ("captions", [{"image_id": 8, "caption": "B"}, {"image_id": 7, "caption": "A"}]),
        ("panoptic", [{"segments_info": []}]),
    ):
        path = tmp_path / "coco" / "annotations" / f"{kind}_train2017.json"
        path.write_text(json.dumps({"images": images, "annotations": annotations}))
    assert read(tmp_path / "coco", prompt="Q") == [["user: {b}Q", "assistant: B"], ["user: {a}Q", "assistant: A"]]
    with pytest.raises(UserError, match="neither captions nor boxes"):
        read(path)
