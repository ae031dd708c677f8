"""A tiny model learns three images by heart, and every command gives their boxes back."""

import json
import sys

import pytest
from PIL import Image

from tests.support.browser import assert_fits_a_phone, drawn_box
from tests.support.clients import asker, image, text, user
from tests.support.clips import write_clip
from tests.support.data import chat, draw, read_jsonl, write_jsonl
from tests.support.families import save_tiny_gemma3
from tests.support.runs import make_settings, run_here, train_flags
from vlm_finetune import Predictor, Server
from vlm_finetune.commands.check.boxes import box_warnings
from vlm_finetune.commands.compare.same_rows import same_rows
from vlm_finetune.commands.evaluate.rows import rows_to_score
from vlm_finetune.config.recipe.building import default_recipe
from vlm_finetune.config.recipe.serialization import to_json
from vlm_finetune.data.row import Generation, ImageFile, Row, Turn
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.generation.generator import Sampling
from vlm_finetune.runs.answerer import RunAnswerer
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.files import write_json

SIZE = (666, 333)
OBJECTS = [[{"label": "red", "xyxy": [74, 37, 370, 222]}], [{"label": "two", "xyxy": [222, 111, 666, 296]}], []]


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("boxes")
    rows = [
        {"image": draw(folder / f"images/{seed}.png", seed, SIZE).name, "objects": own, "all_classes": ["two", "red"]}
        for seed, own in enumerate(OBJECTS)
    ]
    dataset = write_jsonl(folder / "rows.jsonl", rows)
    flags = ["--full", "--max-steps", 60, "--lr", 0.01, "--eval-dataset", dataset, "--monitor", "map50"]
    flags += ["--set", "trainer.val_check_interval=60", "--disable-ckpt"]
    assert run_here(*train_flags(tiny_model, dataset, folder / "run", *flags)) == 0
    return folder


def test_validation_and_evaluate_score_the_boxes(folder, tab):
    assert read_jsonl(folder / "run/metrics.jsonl")[-1]["val_map50"] == pytest.approx(1)
    assert run_here("evaluate", folder / "run") == 0
    report = json.loads((folder / "run/evaluation.json").read_text())
    assert list(report["scores"]) == ["map50", "map50_95", "box_precision", "box_recall", "box_f1", "loss"]
    for name in report["leading"][:4]:
        score = report["scores"][name]
        assert [score["base"], score["tuned"], score["groups"]] == pytest.approx([0, 1, 3])
    assert [(each["reference_boxes"], each["boxes"]) for each in report["answers"]] == [(own, own) for own in OBJECTS]

    tab.goto((folder / "run/evaluation.html").as_uri())
    tab.locator("article button").first.click()
    for place in (tab.locator("article").first, tab.locator("dialog")):
        for kind in ("labelled", "found"):
            assert drawn_box(place, place.locator(f".box.{kind}"), SIZE[0]) == pytest.approx([74, 37, 296, 185], abs=2)


def test_predict_gives_original_pixels_with_the_runs_prompt(folder, tmp_path):
    Image.open(folder / "images/0.png").resize((1332, 666), Image.Resampling.NEAREST).save(tmp_path / "large.png")
    predictor = Predictor(folder / "run")
    assert json.loads(predictor(image=tmp_path / "large.png")) == [{"label": "red", "xyxy": [148, 74, 740, 444]}]
    predictor.predict_to_file(folder / "images", tmp_path / "found.jsonl")
    assert [json.loads(line["prediction"]) for line in read_jsonl(tmp_path / "found.jsonl")] == OBJECTS
    with Server(folder / "run", port=0) as server:
        for stream in (False, True):
            reply = asker(server)(messages=user(image(tmp_path / "large.png")), stream=stream)
            assert text(reply) == predictor(image=tmp_path / "large.png")


def test_check_draws_the_boxes(tiny_model, tmp_path, capsys, tab):
    Image.new("RGB", (1120, 560), "white").save(tmp_path / "a.png")
    objects = [
        {"label": "<b>", "xyxy": [200, 200, 600, 400]},
        {"label": "条形码 Étiquette", "xyxy": [1100, 0, 1120, 40]},
    ]
    dataset = write_jsonl(tmp_path / "rows.jsonl", [{"image": "a.png", "objects": objects}])
    assert (
        run_here("check", "--model", tiny_model, "--dataset", dataset, "--json", "--report", tmp_path / "a.html") == 0
    )
    assert json.loads(capsys.readouterr().out)["rows"][0]["images"][0]["boxes"] == objects
    tab.goto((tmp_path / "a.html").as_uri())
    picture, labels = tab.locator(".picture"), tab.locator(".box span")
    picture.scroll_into_view_if_needed()
    assert drawn_box(picture, tab.locator(".box").first, 1120) == pytest.approx([200, 200, 400, 200], abs=1)
    assert labels.all_text_contents() == [each["label"] for each in objects]
    assert len(set(labels.evaluate_all("labels => labels.map(label => getComputedStyle(label).background)"))) == 2
    small, label = picture.bounding_box(), labels.last.bounding_box()
    assert label["width"] > 50 and label["x"] + label["width"] == pytest.approx(small["x"] + small["width"], abs=1)
    picture.click()
    assert picture.bounding_box()["width"] > 3 * small["width"]
    assert_fits_a_phone(tab)


def test_a_missing_scorer_is_named_before_training(folder, tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pycocotools", None)
    flags = ["--eval-dataset", folder / "rows.jsonl", "--val-scores"]
    assert run_here(*train_flags(tiny_model, folder / "rows.jsonl", tmp_path / "run", *flags)) == 2
    assert "'.[boxes]'" in capsys.readouterr().err and not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("size", "fields", "count", "warns"),
    [
        ((1600, 900), {"answer": "[100, 200, 1300, 400]"}, 1, True),
        ((640, 480), {"answer": "(100,200),(600,400)"}, 20, True),
        ((640, 480), {"answer": "[100, 200, 600, 400]", "question": "Where, in pixels?"}, 1, True),
        ((640, 480), {"answer": "[100, 200, 600, 400]"}, 1, False),
        ((640, 480), {"answer": "[100, 200, 600, 900]"}, 20, False),
        ((640, 480), {"answer": "<bbox>", "objects": {"bbox": [[10, 20, 300, 200]]}}, 20, False),
    ],
)
def test_pixels_in_an_answers_own_text(size, fields, count, warns, tiny_model, tmp_path):
    draw(tmp_path / "a.png", 0, size)
    dataset = write_jsonl(tmp_path / "rows.jsonl", [{"image": "a.png", "question": "Where?"} | fields] * count)
    data = FinetuneDataModule(make_settings(tiny_model, dataset))
    warnings = box_warnings(data.splits[0], data.encoder.spec)
    assert [f"in pixels of its image of {size[0]} x {size[1]}" in each for each in warnings] == [True] * warns


def test_compare_finds_the_same_rows_in_other_families_and_with_other_frames(tiny_model, tmp_path):
    draw(tmp_path / "a.png", 0, SIZE), write_clip(tmp_path / "a.mp4")
    rows = [{"image": "a.png", "objects": OBJECTS[0]}, {"video": "a.mp4", "question": "Which?", "answer": "red"}]
    dataset = write_jsonl(tmp_path / "rows.jsonl", rows)
    write_json((folder := RunFolder(tmp_path)).recipe, to_json(default_recipe()))
    runs = [
        SavedRun(folder, make_settings(model, dataset, data__video_frames=frames), None, {}, False)
        for model, frames in ((tiny_model, 2), (save_tiny_gemma3(tmp_path / "gemma"), 3))
    ]
    for run in runs:
        run.__dict__["encoder"] = FinetuneDataModule(run.settings).encoder
    first, second = (split.rows() for split in same_rows(runs, str(dataset))[0])
    assert len(first) == len(second) == 2
    assert first[0].answer != second[0].answer and first[1].images != second[1].images


def test_a_mix_keeps_its_other_tasks(tiny_model, tmp_path):
    boxes = write_jsonl(tmp_path / "rows.jsonl", [{"image": str(draw(tmp_path / "a.png", 0)), "objects": []}])
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": "one two"}])
    flags = ["--mix", texts, "--set", f"data.mix.texts.eval_dataset={texts}", "--max-steps", 1, "--plain"]
    assert run_here(*train_flags(tiny_model, boxes, tmp_path / "run", *flags)) == 0
    run = SavedRun.open(tmp_path / "run", {}, [])
    assert [row.turns[0].role for row in rows_to_score(run, None)[0].rows()] == ["document"]

    row = Row("", (Turn.of("user", ImageFile("a.png", "0", 999, 999), "Read it."),))
    for said, given in [("Shop\nTel 555 123 656 789", "Shop\n"), ("red 100 100 200 200", '[{"label": "red"')]:
        answer = RunAnswerer(run).postprocessor.apply(row, Sampling(1), Generation([], said, True))
        assert answer.text.startswith(given)

    assert run_here("export", tmp_path / "run", "--output", tmp_path / "out") == 0
    assert "left, top, right, bottom, from 0 to 999" in (tmp_path / "out/README.md").read_text()


def test_a_mix_converts_only_what_can_be_a_box_in_a_sentence(tiny_model, tmp_path):
    image, turns = str(draw(tmp_path / "a.png", 0)), chat("<image>Where is it?", "At <bbox>.")
    boxes = write_jsonl(tmp_path / "rows.jsonl", [turns | {"images": [image], "objects": {"bbox": [[4, 4, 20, 20]]}}])
    flags = ["--mix", write_jsonl(tmp_path / "texts.jsonl", [{"text": "one two"}]), "--max-steps", 1, "--plain"]
    assert run_here(*train_flags(tiny_model, boxes, tmp_path / "run", *flags)) == 0
    answerer = RunAnswerer(SavedRun.open(tmp_path / "run", {}, []))
    row = Row("", (Turn.of("user", ImageFile("a.png", "0", 1998, 1998), "Read it."),))
    others = "Pages [3, 14], years [2019, 2020, 2021, 2022], marks [9, 7, 5, 3]"
    said = Generation([], f"{others} at [10, 20, 30, 40].", True)
    assert answerer.postprocessor.apply(row, Sampling(1), said).text == f"{others} at [20.0, 40.0, 60.0, 80.0]."


def test_held_out_rows_are_found_again_under_the_recorded_prompt(folder, tiny_model, tmp_path):
    flags = ["--val-fraction", 0.34, "--max-steps", 1]
    assert run_here(*train_flags(tiny_model, folder / "rows.jsonl", tmp_path / "run", *flags)) == 0
    assert run_here("evaluate", tmp_path / "run", "--max-new-tokens", 2) == 0
    assert json.loads((tmp_path / "run/evaluation.json").read_text())["dataset"].startswith("the share of")
