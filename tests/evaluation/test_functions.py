"""`evaluate`, `Predictor` and `export`, called from Python."""

import json
import re
import shutil
from html.parser import HTMLParser

import pandas
import pytest
from PIL import Image

import vlm_finetune as vf
from tests.support.answers import stock_answers
from tests.support.data import read_jsonl
from tests.support.runs import column


@pytest.fixture(scope="module")
def rows(dataset):
    """With PIL images."""
    plain = [row for row in read_jsonl(dataset) if isinstance(row.get("image"), str) and "question" in row][:4]
    return [row | {"image": Image.open(dataset.parent / row["image"]).copy()} for row in plain]


@pytest.fixture(scope="module")
def predictor(trained):
    return vf.Predictor(trained, max_new_tokens=12)


def test_evaluate_returns_what_it_saves_with_the_users_metrics(trained, rows, tmp_path, capsys):
    metrics = {"same": lambda answer, reference: answer == reference, "length": lambda _, reference: len(reference)}
    report = vf.evaluate(trained, dataset=pandas.DataFrame(rows), metrics=metrics, output=tmp_path / "scores.json")
    saved = json.loads((tmp_path / "scores.json").read_text())
    assert (report.scores, report.answers) == (saved["scores"], saved["answers"])
    assert (report.scores["same"]["base"], report.scores["same"]["tuned"]) == (0, 1)
    assert report.scores["length"]["tuned"] == sum(len(row["answer"]) for row in rows) / len(rows)
    assert "was in the training data" not in capsys.readouterr().out and "Exact match on 4" in repr(report)

    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, values: tags.append((tag, dict(values)))
    parser.feed(report._repr_html_())
    ((tag, frame),) = tags
    assert (tag, frame["srcdoc"]) == ("iframe", (tmp_path / "scores.html").read_text(encoding="utf-8"))
    cells = "".join(
        f">{report.scores['same'][key]:.3f}</td>" for key in ("base", "constant", "swapped_images", "tuned")
    )
    assert f">same</td>{cells}" in re.sub("<td[^>]*", "", frame["srcdoc"]) and "sandbox" in frame


def test_an_image_is_taken_in_any_form(predictor, trained, tiny_model, dataset):
    row = read_jsonl(dataset)[0]
    path, (expected,) = (
        dataset.parent / row["image"],
        stock_answers(tiny_model, trained / "adapter", [row], dataset.parent, 12),
    )
    for image in (path, str(path), path.read_bytes(), Image.open(path), Image.open(path).copy(), [path]):
        assert predictor(row["question"], image) == expected
    assert [predictor("Say hi.")] == stock_answers(tiny_model, trained / "adapter", [{"question": "Say hi."}], None, 12)


def test_a_predictor_is_loaded_once_and_answers_rows(trained, rows, tmp_path):
    predictor = vf.Predictor(run := shutil.copytree(trained, tmp_path / "run"), max_new_tokens=12, batch_size=3)
    shutil.rmtree(run)
    questions = [{"image": row["image"], "question": row["question"]} for row in rows]
    assert predictor.predict(questions) == [predictor(**row) for row in questions] == [row["answer"] for row in rows]


def test_any_path_like_is_a_run_and_an_export_is_one(trained, tiny_model, unseen, tmp_path):
    class Run:
        def __fspath__(self):
            return str(trained)

    merged = vf.export(Run(), tmp_path / "merged", checkpoint=16)
    assert (merged.folder, merged.precision) == (tmp_path / "merged", "fp32")
    report = vf.evaluate(merged, unseen, model=tiny_model, precision="fp32", max_new_tokens=1)
    assert report.scores["loss"]["tuned"] == pytest.approx(column(trained, "val_loss")[1], rel=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: vf.evaluate(run, max_tokens=3), "no keyword max_tokens. Did you mean max_new_tokens"),
        (lambda run: vf.evaluate(run, batch_size=0), "must be at least 1"),
        (lambda run: vf.evaluate(run, metrics=[len]), "must map names to functions"),
        (lambda run: vf.evaluate(run, metrics={"loss": max}), "built-in score named loss"),
        (lambda run: vf.Predictor(run, precision="fp8"), "must be one of"),
        (lambda run: vf.Predictor(run, checkpoint=5), "no checkpoint of step 5"),
        (lambda run: vf.Predictor(None), "must be a path"),
        (lambda run: vf.export(run, "merged", batch_size=2), "no keyword batch_size"),
    ],
)
def test_wrong_arguments(trained, tmp_path, monkeypatch, call, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(vf.UserError, match=message):
        call(trained)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("Hi", b"text"), "not an image"), (("Hi", 3), "not int"), ((Image.new("L", (9, 9)), "Hi"), "image comes second")],
)
def test_wrong_question(predictor, arguments, message):
    with pytest.raises(vf.UserError, match=message):
        predictor(*arguments)
