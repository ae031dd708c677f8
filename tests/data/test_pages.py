"""PDFs and multi-page TIFFs, wherever an image can stand."""

import base64
import json
import sys
from io import BytesIO

import datasets
import pytest
from PIL import Image, TiffImagePlugin

import vlm_finetune as vf
from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.families import VISION_BUILDERS
from tests.support.runs import assert_same_run, make_settings, run_here, train_flags
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.index.reading import read_rows
from vlm_finetune.data.media import images, pages
from vlm_finetune.data.media.images import load_image
from vlm_finetune.data.media.pages import inspect_pages
from vlm_finetune.data.media.thumbnails import thumbnail
from vlm_finetune.data.row import BadRow, Row, Turn
from vlm_finetune.data.sources.memory import as_dataset
from vlm_finetune.models.spec import load_spec
from vlm_finetune.utils.errors import UserError

COLOURS = {"r": (255, 0, 0), "g": (0, 255, 0), "b": (0, 0, 255)}
ASKED = {"question": "What is it?", "answer": "red"}


def pdf(*drawings, page="", catalog="", more=(), trailer=""):
    """Vector pages of 200 x 100 points. The objects in `more` are numbered from 3."""
    numbers = range(3 + len(more), 3 + len(more) + 2 * len(drawings), 2)
    kids = " ".join(f"{number} 0 R" for number in numbers)
    objects = [f"<</Type/Catalog/Pages 2 0 R{catalog}>>", f"<</Type/Pages/Kids[{kids}]/Count {len(drawings)}>>", *more]
    for number, drawing in zip(numbers, drawings, strict=True):
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 100]/Contents {number + 1} 0 R{page}>>")
        objects.append(f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream")
    text, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{each}\nendobj\n"
    end = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + table + end).encode()


def tiff(*frames):
    with TiffImagePlugin.AppendingTiffWriter(content := BytesIO()) as file:
        for colour, size, tags in frames:
            Image.new("RGB", size, COLOURS[colour]).save(file, "TIFF", tiffinfo=tags)
            file.newFrame()
        return content.getvalue()


PDF = pdf(*(f"{colour} rg 0 0 200 100 re f" for colour in ("1 0 0", "0 1 0", "0 0 1")))
TIFF = tiff(("r", (20, 10), {}), ("g", (10, 30), {}), ("b", (8, 8), {}))
ENCODED = base64.b64encode(PDF).decode()
URI = f"data:application/pdf;base64,{ENCODED}"
LOCKED = pdf("", trailer=f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>>>/ID[<01><01>]")


def colours(files):
    names = {colour: name for name, colour in COLOURS.items()}
    return "".join(names.get(load_image(file).getpixel((2, 2)), "?") for file in files)


@pytest.fixture
def shown(folder):
    """The colour of each page of each row. Another image is a question mark."""
    (folder / "doc.pdf").write_bytes(PDF)
    (folder / "doc.tif").write_bytes(TIFF)

    def shown(rows, **data):
        path = write_jsonl(folder / "rows.jsonl", [rows]) if isinstance(rows, dict) else rows
        settings = make_settings("unused", path, **{f"data__{name}": value for name, value in data.items()})
        return [colours(row.images) for _, row in read_rows(str(path), None, settings)]

    return shown


@pytest.mark.parametrize("name", ["doc.pdf", "doc.tif"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        *(({"page": page}, "g") for page in (2, "2", " 2 ", 2.0, [2])),
        *(({"page": page}, "rgb") for page in (None, "", [], "1-3", "1 \u2013 3")),
        *(({"page": page}, "br") for page in ([3, 1], "3, 1", "[3, 1]")),
        ({"Page Number": 3}, "b"),
        ({"pages": [1, 2]}, "rg"),
        ({"pages": 3}, "rgb"),
    ],
)
def test_the_page_column(name, cells, expected, shown):
    assert shown({"image": name, **cells, **ASKED}) == [expected]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"pdf": "doc.pdf", "page": 2}, "g"),
        ({"image": "doc.pdf#page=2-3", "page": 1}, "gb"),
        ({"image": URI, "page": 3}, "b"),
        ({"image": ENCODED}, "rgb"),
        ({"images": ["doc.pdf", "doc.tif"], "page": 2}, "gg"),
        ({"images": ["doc.pdf", "doc.tif"], "page": [3, [1, 2]]}, "brg"),
        ({"images": ["a.png", "doc.pdf"], "page": [1, 3]}, "?rb"),
        ({"images": ["a.png", "doc.pdf"], "page": [None, 3]}, "?b"),
        ({"image": "a.png", "page": "xiv", "page_index": 3}, "?"),
        ({"scan": "a.png", "pdf": "doc.pdf", "page": 2}, "?"),
        ({"source": "doc.pdf", "page": 2}, ""),
    ],
)
def test_columns(cells, expected, shown):
    assert shown(cells | ASKED) == [expected]


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ({"type": "image", "image": "doc.pdf", "page": 2}, "g"),
        ({"type": "image_url", "image_url": {"url": "doc.tif#page=3"}}, "b"),
        ({"type": "file", "file": {"filename": "x.pdf", "file_data": URI}}, "rgb"),
        ({"type": "input_file", "filename": "x.pdf", "file_data": URI}, "rgb"),
        ({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ENCODED}}, "rgb"),
        ({"inlineData": {"mimeType": "application/pdf", "data": ENCODED}}, "rgb"),
        ({"document": {"format": "pdf", "name": "x", "source": {"bytes": ENCODED}}}, "rgb"),
        ({"type": "text", "text": "<img>doc.pdf#page=1</img>"}, "r"),
    ],
)
def test_parts(part, expected, shown):
    turns = [{"role": "user", "content": [part, {"type": "text", "text": "Q"}]}, {"role": "assistant", "content": "A"}]
    assert shown({"messages": turns}) == [expected]


def test_bytes_and_objects(shown, folder):
    rows = [{"image": PDF, "page": 2, **ASKED}, {"image": TIFF, "page": 3, **ASKED}]
    datasets.Dataset.from_list(rows).to_parquet(folder / "rows.parquet")
    assert shown(folder / "rows.parquet") == ["g", "b"]
    with Image.open(folder / "doc.tif") as first_page:
        assert shown(as_dataset([*rows, {"image": first_page, **ASKED}], None)) == ["g", "b", "r"]


def test_folders(shown, tmp_path, capsys):
    for name in ("bills/one.pdf", "letters/two.pdf", "letters/three.pdf", "paper.pdf"):
        (path := tmp_path / "classes" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(PDF)
    assert shown(tmp_path / "classes", prompt="What is it?") == ["rgb"] * 3
    assert shown(tmp_path / "classes", prompt="What is it?", page="2") == ["g"] * 3
    draw(tmp_path / "classes/letters/three.png", 0)
    assert shown(tmp_path / "classes", prompt="What is it?") == ["?"]
    assert "not read: 3, such as bills/one.pdf" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("content", "cells", "message"),
    [
        (TIFF, {"page": "2-4"}, "page 4, and .* has 3 pages"),
        (PDF, {"page": "xiv"}, "its page is 'xiv'"),
        (PDF, {"page": 1.5}, "its page is '1.5'"),
        (PDF, {"page_index": 1}, "from 0 or from 1"),
        (PDF, {}, "more than 2 pages of the 3 .*--max-pages"),
        (TIFF, {}, "more than 2 pages"),
        (LOCKED, {}, "is encrypted"),
        (PDF[:-40], {"page": 1}, "damaged or cut short"),
        (b"%PDF-1.4\nnothing\n%%EOF", {}, "damaged or cut short"),
        (b"<html>Not found</html>", {}, "is damaged"),
        (TIFF[: len(TIFF) // 2], {"page": 1}, "file.bin"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_rows(content, cells, message, shown, folder):
    (folder / "file.bin").write_bytes(content)
    with pytest.raises(UserError, match=f"(?s)1 bad row.*rows.jsonl:1: .*{message}"):
        shown({"image": "file.bin", **cells, **ASKED}, max_pages=2)


@pytest.mark.parametrize("name", ["doc.pdf", "doc.tif"])
def test_the_limit_on_a_file(name, shown, monkeypatch):
    monkeypatch.setattr(pages, "MAX_FILE_PAGES", 2)
    with pytest.raises(UserError, match="over the limit of 2 pages"):
        shown({"image": name, "page": 1, **ASKED})


def test_a_missing_extra_is_named(shown, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(UserError, match=r"doc.pdf needs the pdf extra.*pip install '.\[pdf\]'"):
        shown({"image": "doc.pdf", **ASKED})
    assert shown({"image": "doc.tif", **ASKED}) == ["rgb"]


def test_a_tiffs_previews_are_no_pages_and_each_page_is_upright(tmp_path):
    (path := tmp_path / "a.tif").write_bytes(
        tiff(("r", (20, 10), {}), ("g", (4, 4), {254: 1}), ("b", (30, 9), {274: 6}))
    )
    files = inspect_pages(path, None, 9)
    assert colours(files) == "rb"
    assert [load_image(file).size for file in files] == [(f.width, f.height) for f in files] == [(20, 10), (9, 30)]


def test_a_turned_page_is_upright_and_a_filled_field_is_drawn(tmp_path):
    field = "<</Type/Annot/Subtype/Widget/FT/Tx/T(a)/V(MMMM)/Rect[0 0 200 100]/F 4/DA(/Helv 50 Tf 0 g)>>"
    form = pdf("", page="/Rotate 90/Annots[3 0 R]", catalog="/AcroForm<</Fields[3 0 R]>>", more=[field])
    (path := tmp_path / "a.pdf").write_bytes(form)
    image = load_image(*inspect_pages(path, None, 9))
    assert (image.size, thumbnail(*inspect_pages(path, None, 9), 600).size) == ((100, 200), (300, 600))
    assert image.convert("L").getextrema() == (0, 255)


def test_a_file_that_changes_is_noticed(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(PDF)
    (file,) = inspect_pages(path, "2", 9)
    path.write_bytes(PDF + b"\n")
    with pytest.raises(BadRow, match="changed after"):
        load_image(file)


@pytest.mark.parametrize(
    "family", [name for name in VISION_BUILDERS if name not in ("idefics3", "qwen2_vl") and "moe" not in name]
)
def test_a_page_is_drawn_at_the_size_that_the_budget_needs(family, tmp_path):
    """No larger image would get more tokens, and none of its pixels comes from enlarging."""
    (path := tmp_path / "a.pdf").write_bytes(pdf("0 0 100 100 re f"))
    spec = load_spec(make_settings(VISION_BUILDERS[family](tmp_path / "model"), "unused").model)
    encoder = RowEncoder(spec)
    (page,) = encoder.encode(
        Row("", (Turn.of("user", *inspect_pages(path, None, 9)), Turn.of("assistant", "A")))
    ).images
    image, expansion = load_image(page), encoder.image_tokens.expansion
    assert image.size == (page.width, page.height)
    assert abs(page.width - 2 * page.height) <= 1
    assert len(expansion(*image.size)) == len(expansion(2 * page.width, 2 * page.height))
    assert page.width < 1000
    greys = [image.convert("L").getpixel((x, 1)) for x in range(image.width)]
    assert sum(0 < grey < 255 for grey in greys) <= 1


def test_through_the_whole_product(tiny_model, shown, folder, tmp_path, monkeypatch, capsys):
    drawn, render = [], images.render_page
    monkeypatch.setattr(images, "render_page", lambda *given: drawn.append(given[2:]) or render(*given))
    answers = [("doc.pdf", 1, "red"), ("doc.pdf", 3, "blue"), ("doc.tif", 2, "green"), ("doc.tif", None, "three")]
    rows = [
        {"image": name, "page": page, "question": "What is it?", "answer": answer} for name, page, answer in answers
    ]
    rows, flags = write_jsonl(folder / "rows.jsonl", rows), ["--max-steps", 30, "--lr", 0.01]
    assert run_here("check", *train_flags(tiny_model, rows, tmp_path / "no", "--json")) == 0
    samples = json.loads(capsys.readouterr().out)["rows"]
    assert [image["page"] for image in samples[-1]["images"]] == [1, 2, 3]
    for name, more in (("fast", []), ("plain", ["--plain"])):
        assert run_here(*train_flags(tiny_model, rows, tmp_path / name, "--max-steps", 2, *more)) == 0
    assert_same_run(tmp_path / "fast", tmp_path / "plain")
    run = tmp_path / "run"
    assert run_here(*train_flags(tiny_model, rows, run, *flags)) == 0
    assert {page for page, _ in drawn} == {1, 3}
    assert (1, (64, 32)) in drawn

    assert vf.evaluate(run, dataset=rows).scores["exact_match"]["tuned"] == 1
    predictor = vf.Predictor(run)
    predictor.predict_to_file(rows, tmp_path / "out.jsonl")
    assert [line["prediction"] for line in read_jsonl(tmp_path / "out.jsonl")] == [each[2] for each in answers]
    assert predictor("What is it?", TIFF) == "three"
    capsys.readouterr()
    assert run_here("predict", run, "--image", f"{folder}/doc.pdf#page=3", "--prompt", "What is it?") == 0
    assert capsys.readouterr().out == "blue\n"
