"""Every file and column is read, is harmless, or stops the run. The layouts are public datasets', with our contents."""

import gzip
import io
import json
import re
import shlex
import tarfile

import numpy as np
import pytest
from PIL import Image

from tests.support.clips import write_clip
from tests.support.data import draw, write_jsonl
from tests.support.runs import make_settings, run_here
from vlm_finetune import FinetuneDataModule, UserError
from vlm_finetune.data.encoding import tool_calls
from vlm_finetune.data.media.images import inspect_image, load_image
from vlm_finetune.data.media.videos import decode_video, inspect_video
from vlm_finetune.data.row import BadRow, Row, Turn

VOC = "<annotation><object><name>cat</name><bndbox>{}</bndbox></object></annotation>".format(
    "<xmin>5</xmin><ymin>5</ymin><xmax>20</xmax><ymax>20</ymax>"
)
YOLO = "0 0.5 0.5 0.2 0.2\n"


def tree(folder, files):
    """Write each text, with JSON for a dict or a list, and an image of 160 x 120 for None."""
    for seed, (name, content) in enumerate(files.items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            draw(folder / name, seed, (160, 120))
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


@pytest.fixture
def rows_of(tiny_model):
    def rows(dataset, **data):
        settings = make_settings(tiny_model, dataset, **{f"data__{name}": value for name, value in data.items()})
        return FinetuneDataModule(settings).splits[0].rows()

    return rows


def images(*names):
    return dict.fromkeys(names)


CLASSES = images("cat/1.png", "dog/2.png")
STOPPED_FOLDERS = {
    "Food-101": (images("images/pie/1.png", "images/soup/2.png") | {"meta/test.txt": "pie/1"}, "meta/test.txt"),
    "CUB-200": (CLASSES | {"train_test_split.txt": "1 0\n2 1"}, "train_test_split.txt"),
    "MVTec AD": (images("nut/train/good/1.png", "nut/test/bent/2.png", "pill/train/good/3.png"), "a class or a split"),
    "Intel scenes": (images("seg_train/sea/1.png", "seg_test/hill/2.png"), "look like splits"),
    "Kvasir-SEG": (images("images/1.png", "masks/1.png"), "their masks"),
    "FUNSD": (
        images("training_data/images/1.png", "testing_data/images/2.png") | {"training_data/annotations/1.json": {}},
        r"\*\.json",
    ),
    "KITTI": (
        images("image_2/1.png", "image_3/1.png") | {"label_2/1.txt": "Car 0.0 0 1.5 10 10 50 50"},
        "label_2/1.txt",
    ),
    "ICDAR 2015": (
        images("day/img_1.png", "night/img_2.png") | {"day/gt_img_1.txt": "1,1,9,1,9,9,1,9,EXIT"},
        "gt_img_1",
    ),
    "ICDAR's corners as captions": (images("a.png") | {"a.txt": "1,1,9,1,9,9,1,9,EXIT"}, "mainly numbers"),
    "a photo editor's sidecar": (CLASSES | images("dog/3.png") | {"cat/1.png.pp3": "[Version]"}, "only 1 of 3"),
    "a compressed table": (CLASSES | {"labels.csv.gz": "x"}, "labels.csv.gz"),
    "texts with a harmless name": (images("a/notice_1.png", "b/2.png") | {"text/notice_1.txt": "x"}, "notice_1.txt"),
    "BUSI": (CLASSES | images("cat/1_mask.png"), "the mask of another"),
    "lists with labels": (CLASSES | {"train.txt": "cat/1.png 0", "test.txt": "dog/2.png 1"}, "lists of splits"),
    "splits beside another folder": (
        images(*(f"{part}/a.png" for part in ("train_1", "test_1", "more")))
        | {f"{part}/a.txt": YOLO for part in ("train_1", "test_1", "more")},
        "look like splits",
    ),
    "DICOM without endings": ({"a/IM1": "\0" * 128 + "DICM"}, "DICOM"),
    "two texts": (images("a.png") | {"a.en.txt": "cat", "a.de.txt": "Katze"}, r"\*\.txt: 2"),
    "a spreadsheet above the splits": (
        images("train/cat/1.png", "train/dog/2.png", "val/cat/3.png") | {"labels.xlsx": "PK"},
        "xlsx",
    ),
}


@pytest.mark.parametrize(("files", "message"), STOPPED_FOLDERS.values(), ids=STOPPED_FOLDERS)
def test_a_folder_name_is_not_guessed_beside_something_unexplained(files, message, tmp_path, rows_of):
    with pytest.raises(UserError, match=message):
        rows_of(tree(tmp_path / "data", files), prompt="Q")


def test_the_flags_of_that_refusal_work_and_prediction_needs_none(tmp_path, rows_of, read):
    folder = tree(tmp_path / "set", CLASSES | {"cat/1.json": {}, "dog/2.json": {}, "my notes.docx": "PK"})
    with pytest.raises(UserError) as error:
        rows_of(folder, prompt="Q")
    (patterns,) = shlex.split(str(error.value).rpartition("--ignore-files")[2])
    for flags in ({"ignore_files": patterns}, {"folder_layout": "classes"}, {"reading_version": 1}):
        assert [row.answer for row in rows_of(folder, prompt="Q", **flags)] == ["cat", "dog"]
    assert len(read(folder, prompt="Q")) == 2


def test_harmless_files_stop_nothing(tmp_path, rows_of):
    others = [
        "README.dataset.txt",
        "LICENSE",
        "split.py",
        "cat/Thumbs.db",
        "all.zip",
        "runs/a/recipe.json",
        "runs/a/x.jsonl",
    ]
    folder = tree(tmp_path / "set", CLASSES | dict.fromkeys(others, "x") | {"classes.txt": "cat\ndog\n"})
    assert [row.answer for row in rows_of(folder, prompt="Q")] == ["cat", "dog"]


@pytest.mark.parametrize("ending", [".gt.txt", ".md", ".tex", ".caption", ".png.TXT"])
def test_plain_text_beside_an_image_is_its_answer(ending, tmp_path, rows_of):
    folder = tree(tmp_path / "set", CLASSES | {f"cat/1{ending}": "one\n", f"dog/2{ending}": "two"})
    assert [row.answer for row in rows_of(folder, prompt="Q")] == ["one", "two"]


def table(tmp_path, make, media="image"):
    """Write four rows, each with the columns that `make` gives for its number."""
    names = [f"{number}.png" if media == "image" else "clip.mp4" for number in range(4)]
    if media == "image":
        tree(tmp_path, images(*names))
    else:
        write_clip(tmp_path / "clip.mp4")
    return write_jsonl(tmp_path / "rows.jsonl", [{media: name} | make(number) for number, name in enumerate(names)])


def asked(number, **more):
    return {"question": f"What is thing {number}?", "answer": "red"} | more


STOPPED_COLUMNS = {
    "Open Images": (
        lambda n: asked(n, XMin=0.1, XMax=0.5 + n / 10, YMin=0.2, YMax=0.9, IsOccluded=0),
        "XMin, XMax, YMin, YMax",
    ),
    "Visual Genome": (lambda n: asked(n, region_id=n, x=10 + n, y=20, w=50, h=40), "x, y, w, h"),
    "Visual CoT": (lambda n: asked(n, bboxs=[[10, 10, 60 + n, 50]]), "bboxs"),
    "a box as text": (lambda n: asked(n, roi=f"10,10,{60 + n},50"), "roi"),
    "a nested box": (
        lambda n: asked(n, meta={"area": {"left": 5, "top": 5, "wide": 90, "high": n + 30}}),
        "meta.area.left",
    ),
    "unnamed corners": (lambda n: asked(n, p=n, q=n + 1, r=90 + n, s=80 + n), "p, q, r, s"),
    "numbered options": (lambda n: asked(n, ans1="a cat", ans2="a dog", answer=1 + n % 2), "ans1, ans2"),
    "VCR": (lambda n: asked(n, possible=["a cat", "a dog", "a cow"], answer="ABCA"[n]), "possible"),
    "options in one cell": (lambda n: asked(n, wahl="A. red B. blue", answer="AB"[n % 2]), "wahl"),
    "options, with one count": (
        lambda n: {"question": f"Which {n}?" if n else "How many?", "answer": n % 2, "wahl": ["two", "six"]},
        "wahl",
    ),
    "boxes, with one outside": (lambda n: asked(n, roi=[10, 10, 60 if n else 190, 50]), "roi"),
    "an unread instruction": (lambda n: {"todo": f"Name thing {n}.", "answer": "red"}, "todo"),
    "an unread question": (lambda n: {"frage": f"Was ist {n}?", "answer": "rot"}, "frage"),
}


@pytest.mark.parametrize(("make", "columns"), STOPPED_COLUMNS.values(), ids=STOPPED_COLUMNS)
def test_an_unread_column_that_changes_the_task_stops_the_run(make, columns, tmp_path, rows_of):
    path = table(tmp_path, make)
    with pytest.raises(UserError, match=rf"(?s)change the task: {columns}.*def to_row") as error:
        rows_of(path, prompt="Q")
    assert len(rows_of(path, prompt="Q", ignore_keys=str(error.value).rpartition("--ignore-keys ")[2])) == 4
    assert len(rows_of(path, prompt="Q", reading_version=1)) == 4


HARMLESS_COLUMNS = {
    "bookkeeping": lambda n: asked(n, id=n, date="2020-01-02", source="shop one", width=160, height=120, score=n / 4),
    "a patient": lambda n: asked(n, age=60 + n, weight=80 - n, pulse=70 + 9 * n, visits=n),
    "a count beside tags": lambda n: {"question": "How many cats?", "answer": n % 2, "tags": ["pet", "indoor"]},
    "a box that the answer has": lambda n: asked(n, answer="[62, 83, 375, 416]", bbox=[10, 10, 60, 50]),
    "one split": lambda n: asked(n, split="train"),
    "four flags": lambda n: asked(n, findings=[0, 1, n % 2, 1]),
    "years": lambda n: asked(n, years=[2019, 2020, 2021, 2022]),
}


@pytest.mark.parametrize("make", HARMLESS_COLUMNS.values(), ids=HARMLESS_COLUMNS)
def test_other_columns_stop_nothing(make, tmp_path, rows_of):
    assert len(rows_of(table(tmp_path, make))) == 4


@pytest.mark.parametrize(
    "span",
    [{"t0": 0.1, "t1": 0.4}, {"timestamps": [0.1, 0.4]}, {"from": "0:00", "to": "0:00.4"}, {"a_ms": 100, "b_ms": 400}],
)
def test_a_span_beside_a_video_stops_the_run(span, tmp_path, rows_of):
    with pytest.raises(UserError, match="a span of the video"):
        rows_of(table(tmp_path, lambda n: asked(n, **span), "video"))
    assert len(rows_of(table(tmp_path, lambda n: asked(n, start=417, end=427), "video"))) == 4  # it is cut already


@pytest.mark.parametrize(
    "verdict", [lambda n: {"winner": f"model_{'ab'[n % 2]}"}, lambda n: {"score_a": 2, "score_b": n}]
)
def test_a_winner_beside_two_answers_stops_the_run(verdict, tmp_path, rows_of):
    path = table(tmp_path, lambda n: {"question": "Q", "reply_a": "red", "reply_b": "blue"} | verdict(n))
    with pytest.raises(UserError, match="the better answer"):
        rows_of(path, answer_column="reply_a")


def coco(folder, image=lambda n: {}, annotation=lambda n: {}, categories=()):
    tables = {
        "categories": [*categories, {"id": 1, "name": "cat", "supercategory": "pets"}],
        "images": [{"id": n, "file_name": f"{n}.png", "date_captured": f"day {n}"} | image(n) for n in range(4)],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": [5, 5, 20, 20]} | annotation(n) for n in range(4)],
    }
    return tree(folder, images(*(f"{n}.png" for n in range(4))) | {"labels.json": tables}) / "labels.json"


def test_the_keys_of_coco_files_follow_the_same_rule(tmp_path, rows_of):
    for number, keys in enumerate(
        [
            {"image": lambda n: {"phrase": f"the cat number {n}"}},
            {"annotation": lambda n: {"utf8_string": ["EXIT", "Open", "24h", "Taxi"][n]}},
            {"annotation": lambda n: {"attributes": {"rotation": 30 * n}}},
        ]
    ):
        with pytest.raises(UserError, match=r"change the task: .*(phrase|utf8_string|rotation)"):
            rows_of(coco(tmp_path / str(number), **keys))
    ignored = coco(
        tmp_path,
        annotation=lambda n: {"token": f"9f3a{n}c0de", "ignore": n % 2, "segmentation": [[5, 5, 25, 5, 25, 25]]},
    )
    assert [row.answer == "[]" for row in rows_of(ignored)] == [False, True] * 2


def test_a_parent_category_without_boxes_is_no_class_except_in_an_earlier_run(tmp_path, rows_of):
    path = coco(tmp_path, categories=[{"id": 0, "name": "pets", "supercategory": "none"}])
    assert rows_of(path)[0].question.endswith(": cat.")
    assert rows_of(path, reading_version=1)[0].question.endswith(": cat, pets.")


def test_no_flags_are_advised_that_would_train_something_else(tmp_path, rows_of):
    for make in (
        lambda n: {"cat": n % 2, "dog": 1},
        lambda n: {"kind": "cat", "x1": n, "y1": 5, "x2": 90, "y2": 80},
        lambda n: {"dx": "nv", "sex": "male"},
    ):
        with pytest.raises(UserError, match=r"(?s)The first record is.*def to_row") as error:
            rows_of(table(tmp_path, make), prompt="Q")
        assert "--answer-column" not in str(error.value)


def names(rows):
    return [re.search(r"\w+/\w+(?=\.png)", row.images[0].path)[0] for row in rows]


def yolo(*stems):
    return images(*(f"{stem}.png" for stem in stems)) | {
        f"{stem.replace('images', 'labels')}.txt": YOLO for stem in stems
    }


def test_a_path_in_data_yaml_that_exists_wins(tmp_path, rows_of):
    config = f"names: [cat]\ntrain: [images/train, {tmp_path}/more/images/train]\nval: ../b/images\ntest: test/images\n"
    tree(tmp_path, yolo("a/images/train/one", "more/images/train/two", "b/images/three") | {"a/data.yaml": config})
    assert names(rows_of(tmp_path / "a/data.yaml")) == ["train/one", "train/two"]
    (row,) = rows_of(tmp_path / "a/data.yaml", split="val")
    assert (names([row]), row.answer[:3]) == (["images/three"], "cat")
    with pytest.raises(UserError, match="has no split test"):
        rows_of(tmp_path / "a/data.yaml", split="test")


def test_lists_of_splits_are_found_at_any_depth(tmp_path, rows_of):
    root = "VOCdevkit/VOC2007"
    files = images(f"{root}/JPEGImages/a.png", f"{root}/JPEGImages/b.png")
    files |= {f"{root}/Annotations/{stem}.xml": VOC for stem in "ab"}
    files |= {f"{root}/ImageSets/Main/train.txt": "a", f"{root}/ImageSets/Main/test.txt": "b"}
    files |= {f"{root}/ImageSets/Layout/train.txt": "b 1"}
    assert names(rows_of(tree(tmp_path / "voc", files))) == ["JPEGImages/a"]
    lists = {"cfg/train.txt": "data/obj/a.png", "cfg/valid.txt": "data/obj/b.png", "cfg/_darknet.labels": "cat"}
    (row,) = rows_of(tree(tmp_path / "darknet", yolo("obj/a", "obj/b") | lists))
    assert (names([row]), row.answer[:3]) == (["obj/a"], "cat")


def captioned(*stems):
    return images(*(f"{stem}.png" for stem in stems)) | {f"{stem}.txt": "cat" for stem in stems}


SPLIT_FOLDERS = {
    "autosplit": yolo("images/a", "images/b")
    | {"autosplit_train.txt": "./images/a.png", "autosplit_val.txt": "./images/b.png"},
    "YOLO sets": yolo("train_set/images/a", "test_set/images/b"),
    "captions with lists": captioned("lines/a", "lines/b") | {"train.txt": "lines/a.png", "test.txt": "b"},
    "captions further down": captioned("data/train/a", "data/holdout/b"),
    "classes with lists": images("cat/a.png", "dog/b.png")
    | {"meta/train_list.txt": "cat/a", "meta/val_list.txt": "dog/b"},
}


@pytest.mark.parametrize("files", SPLIT_FOLDERS.values(), ids=SPLIT_FOLDERS)
def test_every_kind_of_folder_keeps_its_held_out_images_apart(files, tmp_path, rows_of):
    folder = tree(tmp_path / "set", files)
    assert [name[-1] for name in names(rows_of(folder, prompt="Q"))] == ["a"]
    assert len(rows_of(folder, prompt="Q", reading_version=1)) == 2


@pytest.mark.parametrize(("name", "trained", "held_out"), [("part", "Train", "test"), ("is_valid", False, True)])
def test_a_column_of_splits_stops_the_run_wherever_its_held_out_rows_are(name, trained, held_out, tmp_path, rows_of):
    draw(tmp_path / "a.png", 0)
    rows = [asked(n, image="a.png", **{name: trained if n < 120 else held_out}) for n in range(121)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(UserError, match=f"{name}. The values look like the names of splits"):
        rows_of(path)
    assert len(rows_of(path, split="train[:120]")) == 120


def test_a_text_and_a_label_are_not_guessed_between(tmp_path, rows_of):
    path = table(tmp_path, lambda n: {"text": "a meme", "label": "kind"})
    with pytest.raises(UserError, match="either its text or its label"):
        rows_of(path, prompt="Q")
    for flags, expected in (
        ({"answer_column": "text"}, ("Q", "a meme")),
        ({"answer_column": "label"}, ("a meme", "kind")),
        ({"answer_column": "label", "ignore_keys": "text"}, ("Q", "kind")),
    ):
        row = rows_of(path, prompt="Q", **flags)[0]
        assert (row.question, row.answer) == expected


def test_a_split_that_a_folder_lacks_is_refused(tmp_path, rows_of):
    with pytest.raises(UserError, match="has no splits"):
        rows_of(tree(tmp_path / "set", CLASSES), prompt="Q", split="test")


@pytest.mark.parametrize("start", ["C:\\Users\\lab\\photos\\", "/home/nobody-here/photos/"])
def test_paths_from_another_machine_start_at_the_folder_of_the_same_name(start, tmp_path, rows_of):
    tree(tmp_path, images("photos/cat/1.png", "photos/dog/1.png"))
    path = write_jsonl(tmp_path / "a.jsonl", [asked(0, image=f"{start}{kind}/1.png") for kind in ("dog", "cat")])
    assert names(rows_of(path, image_root=str(tmp_path / "photos"))) == ["dog/1", "cat/1"]
    with pytest.raises(UserError, match="another machine's path"):
        rows_of(path, image_root=str(tmp_path / "photos/cat"))


def test_a_page_0_stops_the_whole_file(tmp_path, rows_of):
    Image.new("RGB", (40, 40)).save(tmp_path / "a.pdf", save_all=True, append_images=[Image.new("RGB", (40, 40))])
    path = write_jsonl(tmp_path / "a.jsonl", [asked(page, image="a.pdf", page=page) for page in (0, 1)])
    with pytest.raises(UserError, match="count pages from 0"):
        rows_of(path, skip_bad_rows=True)


def test_placeholders_and_markup_in_answers(tmp_path, rows_of):
    assert rows_of(table(tmp_path, lambda n: asked(n, answer="<img>A cat</img>")))[0].answer == "<img>A cat</img>"
    with pytest.raises(UserError, match="the placeholder <bbox>"):
        rows_of(table(tmp_path, lambda n: asked(n, answer="It is at <bbox>.")))


def test_a_pair_of_object_lists_is_converted(tmp_path, tiny_model):
    sides = {side: [{"label": "cat", "xyxy": [0, 0, 80, end]}] for side, end in (("chosen", 60), ("rejected", 120))}
    settings = make_settings(tiny_model, table(tmp_path, lambda n: {"question": "Q"} | sides), objective__name="dpo")
    row = FinetuneDataModule(settings).splits[0].rows()[0]
    assert (row.answer, row.rejected.answer) == ("cat 000 000 500 500", "cat 000 000 500 999")


@pytest.mark.parametrize(
    "answer",
    ['click(point="[1400, 700]")', "click(x=1400, y=700)", '{"xmin": 1400, "ymin": 700}', "<point>1400 700</point>"],
)
def test_coordinates_beyond_the_models_scale_stop_the_run(answer, tmp_path, tiny_model, capsys):
    draw(tmp_path / "a.png", 0, (1920, 1080))
    path = write_jsonl(tmp_path / "a.jsonl", [asked(0, image="a.png", answer=answer)])
    assert run_here("check", "--model", tiny_model, "--dataset", path) == 2
    assert "coordinates 1400, 700" in capsys.readouterr().err
    assert run_here("check", "--model", tiny_model, "--dataset", path, "--coordinates-as-written") == 0


@pytest.mark.parametrize(("top", "hot", "name"), [(np.uint16(4095), 65535, "a.png"), (np.float32(1), 1.02, "a.tif")])
def test_one_hot_pixel_does_not_darken_an_image(top, hot, name, tmp_path):
    values = np.full((200, 200), top)
    values[0, :2] = hot, 0
    Image.fromarray(values).save(tmp_path / name)
    assert np.asarray(load_image(inspect_image(tmp_path / name)))[0, :3, 0].tolist() == [255, 0, 255]


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_the_bits_that_a_16_bit_file_uses_fill_the_range(bits, tmp_path):
    Image.fromarray(np.array([[0, 2 ** (bits - 1), 2**bits - 1]], np.uint16)).save(tmp_path / "a.png")
    assert np.asarray(load_image(inspect_image(tmp_path / "a.png")))[0, :, 0].tolist() == [0, 128, 255]


def test_a_fax_gets_square_pixels_and_its_boxes_follow(tmp_path, rows_of):
    Image.new("1", (100, 50), 1).save(tmp_path / "a.tif", dpi=(200, 100))
    assert load_image(inspect_image(tmp_path / "a.tif")).size == (100, 100)
    path = write_jsonl(tmp_path / "a.jsonl", [{"image": "a.tif", "objects": [{"label": "x", "xyxy": [0, 0, 50, 50]}]}])
    assert rows_of(path)[0].answer == "x 000 000 500 999"


@pytest.mark.parametrize(
    ("content", "name"), [(bytes(128) + b"DICM", "DICOM"), (b"\0\0\0\x18ftypheic" + bytes(99), "HEIC")]
)
def test_formats_that_are_not_read_are_named(content, name, tmp_path):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(BadRow, match=f"is a {name}"):
        inspect_image(tmp_path / "a.jpg")


def test_hdr_video_is_tone_mapped(tmp_path):
    """HLG has its diffuse white at three quarters of the signal, which would be a grey of 191."""
    av = pytest.importorskip("av")
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=5, width=32, height=32)
        stream.codec_context.color_trc, stream.codec_context.color_primaries = 18, 9
        frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 191, np.uint8))
        container.mux([*stream.encode(frame), *stream.encode()])
    assert np.asarray(decode_video(inspect_video(tmp_path / "a.mp4", 1))[0]).min() > 245


def test_a_pdf_whose_text_would_be_blank_is_a_bad_row(tmp_path, rows_of):
    system = "/CIDSystemInfo << /Registry (Adobe) /Ordering (GB1) /Supplement 2 >>"
    inner = f"<< /Subtype /CIDFontType0 /BaseFont /Absent {system} >>"
    font = f"<< /Subtype /Type0 /BaseFont /Absent /Encoding /UniGB-UCS2-H /DescendantFonts [{inner}] >>"
    page = f"<< /Type /Page /MediaBox [0 0 99 99] /Resources << /Font << /F {font} >> >> /Contents 4 0 R >>"
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", "<< /Type /Pages /Count 1 /Kids [3 0 R] >>", page]
    objects.append("<< /Length 37 >>\nstream\nBT /F 28 Tf 20 20 Td <531795e8> Tj ET\nendstream")
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    (tmp_path / "a.pdf").write_text(f"%PDF-1.7\n{body}trailer << /Root 1 0 R >>\n%%EOF")
    drawn = pytest.importorskip("pypdfium2").PdfDocument(tmp_path / "a.pdf")[0].render().to_numpy()
    if drawn.min() < 255:
        pytest.skip("this machine has a Chinese font")
    with pytest.raises(UserError, match="does not embed its font Absent"):
        rows_of(write_jsonl(tmp_path / "a.jsonl", [asked(0, image="a.pdf")]))


def test_a_compressed_shard_is_unpacked_a_fixed_number_of_times(tmp_path, read, monkeypatch):
    picture, rewinds = draw(tmp_path / "a.png", 0).read_bytes(), []
    members = [(f"{n}.png", picture) for n in range(50)] + [(f"{n}.txt", b"A") for n in reversed(range(50))]
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    seek = gzip.GzipFile.seek
    monkeypatch.setattr(
        "gzip.GzipFile.seek",
        lambda file, to, *more: rewinds.append(not more and to < seek(file, 0, 1)) or seek(file, to, *more),
    )
    assert len(read(tmp_path / "a.tar.gz", prompt="Q")) == 50
    assert sum(rewinds) < 10


def test_an_argument_that_its_schema_calls_text_stays_text():
    properties = {"zip": {"$ref": "#/$defs/Zip"}, "floor": {"enum": ["2"]}, "ref": {"oneOf": [{"type": "string"}]}}
    parameters = {"$defs": {"Zip": {"type": "string"}}, "properties": properties | {"count": {"type": "integer"}}}
    tools = json.dumps([{"type": "function", "function": {"name": "f", "parameters": parameters}}])
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>2</arg_value>" for key in parameters["properties"])
    schemas = tool_calls.schemas_of(Row("here", (Turn.of("user", "Q"),)).with_tools(tools))
    _, (call,) = tool_calls.SYNTAXES["GLM"].parse(f"<tool_call>f{pairs}</tool_call>", schemas)
    assert json.loads(call.arguments) == {"zip": "2", "floor": "2", "ref": "2", "count": 2}
