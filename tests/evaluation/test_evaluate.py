"""`evaluate`, through the command line."""

import json
import shutil

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.answers import stock_answers
from tests.support.browser import assert_fits_a_phone
from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.reference import stock_batch
from tests.support.runs import column, run_here, train_flags
from tests.support.tiny import save_tiny_idefics
from vlm_finetune.models.families import Family


def evaluate(run, output, *flags):
    assert run_here("evaluate", run, "--output", output / "scores.json", "--max-new-tokens", 6, *flags) == 0
    return json.loads((output / "scores.json").read_text())


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture
def encoded(monkeypatch):
    """Grows by one for each image that the tower encodes."""
    calls, encode = [], Family.encode_image
    monkeypatch.setattr(Family, "encode_image", lambda *arguments: calls.append(1) or encode(*arguments))
    return calls


@pytest.mark.parametrize("flags", [[], ["--plain", "--batch-size", 3]])
def test_answers_and_losses_are_those_of_stock_transformers(trained, tiny_model, unseen, tmp_path, capsys, flags):
    report, rows = evaluate(trained, tmp_path, *flags), read_jsonl(unseen)
    for side in ("base", "tuned"):
        expected = stock_answers(tiny_model, trained / "adapter", rows, unseen.parent, 6, tuned=side == "tuned")
        assert [each[side] for each in report["answers"]] == expected
    batch = stock_batch(AutoProcessor.from_pretrained(trained / "adapter"), rows, unseen.parent)
    loss = report["scores"]["loss"]
    assert loss["base"] == pytest.approx(AutoModelForImageTextToText.from_pretrained(tiny_model)(**batch).loss.item())
    assert loss["tuned"] == pytest.approx(column(trained, "val_loss")[-1], rel=1e-4)
    assert (loss["interval"], loss["groups"]) == (None, 4)
    assert (report["rows"], report["images"], report["rows_seen_in_training"]) == (7, 3, 0)
    out, err = capsys.readouterr()
    assert "Exact match on 7 unseen rows" in out and "No interval and no verdict" in out
    assert "training" not in err


def test_a_run_that_helped_is_shown_to(trained, dataset, tmp_path):
    scores = evaluate(trained, tmp_path, "--dataset", dataset, "--max-new-tokens", 12)["scores"]
    assert [scores["exact_match"][key] for key in ("base", "tuned", "difference")] == [0, 1, 1]
    assert scores["loss"]["difference"] < 0


def test_each_image_is_encoded_once_or_taken_from_the_store(trained, tmp_path, encoded):
    evaluate(trained, tmp_path, "--cache-dir", tmp_path / "warm")
    encoded.clear()
    evaluate(trained, tmp_path, "--cache-dir", tmp_path / "warm")
    assert len(encoded) == 3  # only those of the start-up comparison
    encoded.clear()
    evaluate(trained, tmp_path, "--cache-dir", tmp_path / "cold", "--batch-size", 1)
    assert len(encoded) == 3 + 3  # the comparison's, with and without shortcuts and for decoding, and the rows' own


def test_a_trained_tower_gives_each_model_its_own_features(tiny_model, dataset, unseen, tmp_path):
    run = tmp_path / "run"
    assert run_here(*train_flags(tiny_model, dataset, run, "--train-vision", "--max-steps", 3, "--lr", 0.05)) == 0
    fast, plain = (evaluate(run, tmp_path, "--dataset", unseen, *flags) for flags in ([], ["--plain"]))
    for side in ("base", "tuned"):
        assert [each[side] for each in fast["answers"]] == [each[side] for each in plain["answers"]]
        assert fast["scores"]["loss"][side] == pytest.approx(plain["scores"]["loss"][side], rel=1e-4)


def test_an_adapter_that_changes_the_base_is_compared_with_the_real_base(trained, tiny_model, unseen, tmp_path):
    flags = ["--set", "lora.init_lora_weights=pissa", "--max-steps", 1, "--max-image-tokens", 4]
    assert run_here(*train_flags(tiny_model, unseen, tmp_path / "run", "--eval-dataset", unseen, *flags)) == 0
    found, usual = (evaluate(run, tmp_path)["scores"]["loss"] for run in (tmp_path / "run", trained))
    assert found["base"] == pytest.approx(usual["base"], rel=1e-4)
    assert found["tuned"] == pytest.approx(column(tmp_path / "run", "val_loss")[-1], rel=1e-4)


def test_a_renamed_or_resized_training_image_and_a_repeated_prompt_are_reported(trained, dataset, tmp_path, capsys):
    shutil.copy(dataset.parent / "1.png", tmp_path / "copy.png")
    draw(tmp_path / "larger.png", 0, (128, 128))
    names = "new.png", "copy.png", "larger.png", None
    rows = [{"image": image, "question": "Say hi.", "answer": "x"} for image in names]
    draw(tmp_path / "new.png", 20)
    report = evaluate(trained, tmp_path, "--dataset", write_jsonl(tmp_path / "rows.jsonl", rows))
    assert report["rows_seen_in_training"] == 3
    assert "rows.jsonl:2" in capsys.readouterr().err
    assert "was in the training data" in (tmp_path / "scores.html").read_text()


def test_page_is_self_contained_and_text_stays_text(trained, tmp_path, tab):
    text = '</dd><script>alert("x")</script> [bold]&amp;'
    row = {"image": draw(tmp_path / "<b>.png", 20).name, "question": text, "answer": json.dumps({text: text})}
    report = evaluate(trained, tmp_path, "--dataset", write_jsonl(tmp_path / "<i>.jsonl", [row]))
    assert report["leading"] == ["json_fields", "json_valid", f"field:{text}"]

    fetched = []
    tab.on("request", lambda request: fetched.append(request.url))
    tab.goto(page := (tmp_path / "scores.html").as_uri())
    assert fetched == [page]
    assert tab.locator("article dd").first.text_content() == text
    assert {text, f"Field {text}"} <= set(tab.locator("td").all_text_contents())
    assert (tab.locator("script").count(), tab.locator("b, link").count()) == (2, 0)
    assert tab.locator("article img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 64
    assert [len(line.get_attribute("points").split()) for line in tab.locator("polyline").all()] == [24, 3]
    assert_fits_a_phone(tab)


def test_a_moved_run_opens_from_another_directory(tiny_model, dataset, tmp_path, monkeypatch):
    shutil.copytree(dataset.parent, tmp_path / "project/data")
    shutil.copytree(tiny_model, tmp_path / "project/model")
    monkeypatch.chdir(tmp_path / "project")
    assert run_here(*train_flags("model", "data/rows.jsonl", "run", "--val-fraction", 0.3, "--max-steps", 2)) == 0
    monkeypatch.chdir(tmp_path)
    run = (tmp_path / "project/run").rename(tmp_path / "moved")
    assert run_here("evaluate", "moved/adapter") == 0
    report = json.loads((run / "evaluation.json").read_text())
    assert report["scores"]["loss"]["tuned"] == pytest.approx(column(run, "val_loss")[-1], rel=1e-4)

    (tmp_path / "project/model").rename(tmp_path / "elsewhere")
    assert run_here("evaluate", "moved") == 2
    assert evaluate(run, tmp_path, "--model", "elsewhere")["scores"]["loss"] == report["scores"]["loss"]


def test_other_base_weights_are_refused(trained, tmp_path, capsys):
    other = save_tiny_idefics(tmp_path / "other", seed=1)
    assert run_here("evaluate", trained, "--model", other, "--output", tmp_path / "scores.json") == 2
    assert "not those that the run started from" in capsys.readouterr().err


def test_a_checkpoint_of_an_unfinished_run(trained, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("adapter", "summary.json"))
    assert run_here("evaluate", run) == 2
    assert "--checkpoint 24" in capsys.readouterr().err
    loss = evaluate(run, tmp_path, "--checkpoint", 16)["scores"]["loss"]["tuned"]
    assert loss == pytest.approx(column(trained, "val_loss")[1], rel=1e-4)


def test_code_named_in_the_run_folder_does_not_run(trained, tiny_model, tmp_path, capsys):
    run, model = shutil.copytree(trained, tmp_path / "run"), shutil.copytree(tiny_model, tmp_path / "model")
    for folder in (run / "adapter", model):
        (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Own", "AutoProcessor": "own.Own"}}
    edit_json(run / "adapter/processor_config.json", lambda config: config.update(own))
    edit_json(model / "config.json", lambda config: config.update(own))
    edit_json(run / "recipe.json", lambda recipe: recipe["model"].update(trust_remote_code=True, name=str(model)))
    edit_json(run / "recipe.json", lambda recipe: recipe["trainer"].update(logger={"$class": "own.Own"}))
    evaluate(run, tmp_path)
    edit_json(run / "adapter/adapter_config.json", lambda config: config.update(megatron_config={"a": 1}))
    assert run_here("evaluate", run) == 2
    assert "--trust-remote-code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "The run folder nowhere does not exist"),
        (["."], "has no recipe.json"),
        (["run", "--output", "run/recipe.json"], "is not an earlier evaluation"),
        (["run", "--output", "scores.html"], "must end in .json"),
        (["run", "--output", "run/metrics.jsonl/scores.json"], "Cannot write"),
        (["run", "--dataset", "questions.jsonl"], "questions.jsonl:1"),
        (["run", "--checkpoint", "5"], "It has those of steps"),
        (["run", "--batch-size", "0"], "at least 1"),
        (["run"], "are damaged"),
    ],
)
def test_wrong_input(trained, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "run")
    (tmp_path / "run/adapter/adapter_model.safetensors").write_bytes(b"cut short")
    write_jsonl(tmp_path / "questions.jsonl", [{"question": "No answer?"}])
    assert run_here("evaluate", *words) == 2
    assert message in capsys.readouterr().err
