"""Predictions for a program or a spreadsheet: schemas, confidence, CSV and Parquet, and several devices."""

import csv
import json
import random
import subprocess

import jsonschema
import psutil
import pytest
from pyarrow import parquet

import vlm_finetune as vf
from tests.support.data import read_jsonl
from tests.support.runs import run_here
from vlm_finetune.commands.predict.tables import Table
from vlm_finetune.data.sources.delimited import as_text_cell, from_text_cell, read_delimited
from vlm_finetune.runs.answerer import RunAnswerer

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
FORMULAS = ["=1+1", "+49 30", "-2+3", "@SUM(A1)", " =1", "\t1", "'=1"]


@pytest.fixture(scope="module")
def predictor(trained):
    return vf.Predictor(trained, max_new_tokens=6, batch_size=1, confidence=True)


def read_table(path):
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_answers_fit_the_schema_and_cut_ones_are_flagged(trained, unseen, tmp_path, capsys):
    (schema := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    words = ["predict", trained, "--dataset", unseen, "--split", "train[:3]", "--json-schema", schema, "--output"]
    assert run_here(*words, tmp_path / "whole.jsonl", "--max-new-tokens", 300) == 0
    for line in read_jsonl(tmp_path / "whole.jsonl"):
        jsonschema.validate(json.loads(line["prediction"]), SCHEMA)
        assert line["prediction_cut"] is False
    assert run_here(*words, tmp_path / "cut.jsonl", "--max-new-tokens", 2) == 0
    assert [line["prediction_cut"] for line in read_jsonl(tmp_path / "cut.jsonl")] == [True] * 3
    assert "3 answers had not ended" in capsys.readouterr().err
    assert vf.Predictor(trained, json_schema=SCHEMA, max_new_tokens=2)("Say no.").cut

    schema.write_text(json.dumps(SCHEMA | {"required": []}))
    assert run_here(*words, tmp_path / "cut.jsonl", "--max-new-tokens", 2) == 2
    assert "another --json-schema" in capsys.readouterr().err


def test_every_output_marks_the_answers_that_were_cut(trained, dataset, tmp_path, capsys):
    whole = vf.Predictor(trained, max_new_tokens=6, plain=True).predict(dataset)
    short = vf.Predictor(trained, max_new_tokens=2, plain=True)
    answers = short.predict(dataset)
    cuts = [answer.cut for answer in answers]
    assert set(cuts) == {False, True}
    assert all(answer.cut for answer, expected in zip(answers, whole, strict=True) if answer != expected)
    for name in ("out.jsonl", "out.csv", "out.parquet"):
        short.predict_to_file(dataset, tmp_path / name)
        rows = read_jsonl(tmp_path / name) if name == "out.jsonl" else read_table(tmp_path / name)
        assert [row["prediction_cut"] for row in rows] == (list(map(json.dumps, cuts)) if name == "out.csv" else cuts)
    capsys.readouterr()
    assert run_here("predict", trained, "--prompt", "Say no.", "--max-new-tokens", 1) == 0
    assert "It is incomplete." in capsys.readouterr().err


def test_an_answer_names_its_row_when_bad_rows_are_skipped(trained):
    rows = [{"question": text} for text in ("", "Say no.", "a <end_of_utterance>", "#" * 600, "one")]
    predictor = vf.Predictor(trained, max_new_tokens=3, plain=True, skip_bad_rows=True)
    assert {answer.row: answer for answer in predictor.predict(rows)} == {1: predictor("Say no."), 4: predictor("one")}


def test_confidence_is_higher_for_what_was_learnt(predictor, trained, tmp_path, capsys):
    rows = [{"question": "Say no."}, {"question": "blue How many?"}]
    predictor.predict_to_file(rows, output := tmp_path / "out.jsonl")
    learnt, new = (line["confidence"] for line in read_jsonl(output))
    assert 0 < new < learnt <= 1
    assert [answer.confidence for answer in predictor.predict(rows)] == [learnt, new]
    assert run_here("predict", trained, "--prompt", "Say no.", "--confidence", "--max-new-tokens", 6) == 0
    assert float(capsys.readouterr().err.rpartition("Confidence:")[2]) == pytest.approx(learnt, rel=1e-3)

    rows = [{"question": "Say no.", "prediction": "old", "confidence": "high"}] * 2
    vf.Predictor(trained, max_new_tokens=1).predict_to_file(rows, tmp_path / "kept.jsonl")
    assert [line["confidence"] for line in read_jsonl(tmp_path / "kept.jsonl")] == ["high"] * 2
    assert capsys.readouterr().err.count("has a column confidence, which is kept") == 1
    predictor.predict_to_file(rows[:1], tmp_path / "new.jsonl")
    assert read_jsonl(tmp_path / "new.jsonl")[0]["confidence"] == pytest.approx(learnt, rel=1e-4)
    with pytest.raises(vf.UserError, match="has a column confidence"):
        predictor.predict_to_file([{"question": "Say no.", "confidence": "high"}], tmp_path / "own.jsonl")


def test_a_file_with_the_inputs_confidence_is_continued_and_not_taken_for_ours(predictor, trained, tmp_path):
    row, output = {"question": "Say no.", "prediction": "old", "confidence": 0.5}, tmp_path / "out.jsonl"
    (plain := vf.Predictor(trained, max_new_tokens=6, plain=True)).predict_to_file([row], output)
    (begun,) = read_jsonl(output)
    # As it was written before there was a --confidence.
    head, prompts = (job := tmp_path / ".out.jsonl.job").read_text().split("\n")
    job.write_text(f"{json.dumps({k: v for k, v in json.loads(head).items() if 'confidence' not in k})}\n{prompts}")
    with pytest.raises(vf.UserError, match="another --confidence"):
        predictor.predict_to_file([row, row], output)
    assert plain.predict_to_file([row, row], output) == 2
    assert read_jsonl(output)[0] == begun


def test_text_stays_text_in_csv_and_is_read_back_as_it_was(predictor, tmp_path):
    notes = [*FORMULAS, "-5", 'a;=1,"b"\nü', "'tis", "a\rb", "a\r\nb"]
    predictor.predict_to_file([{"question": "Say no.", "note": note, "=head": 1} for note in notes], tmp_path / "o.csv")
    rows = read_table(tmp_path / "o.csv")
    assert list(rows[0]) == ["question", "note", "'=head", "prediction", "confidence", "prediction_cut"]
    assert [row["note"] for row in rows] == [f"'{note}" if note in FORMULAS else note for note in notes]
    assert (tmp_path / "o.csv").read_bytes().startswith(b'\xef\xbb\xbf"question"')
    assert [record.fields["note"] for record in read_delimited(tmp_path / "o.csv", vf.Settings().data)] == notes


def test_any_text_survives_its_apostrophe():
    rng = random.Random(0)
    for text in ("".join(rng.choices("'=+-@ \t\n5.a", k=rng.randrange(5))) for _ in range(5000)):
        assert from_text_cell(cell := as_text_cell(text)) == text
        assert not cell.lstrip().startswith(("=", "+", "-", "@")) or float(cell) < 0


def test_parquet_keeps_each_value(predictor, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(
        '{"question": "=1", "id": "007", "n": 1, "price": 1.50, "tags": ["a"], "mixed": 1, "ok": true}\n'
        '{"question": "Hi", "id": "8", "n": null, "price": 2.5, "tags": [], "mixed": {"a": 1.0}, "late": "\\ud83d"}\n'
    )
    predictor.predict_to_file(rows, tmp_path / "out.parquet")
    columns, answers = parquet.read_table(tmp_path / "out.parquet").to_pydict(), predictor.predict(rows)
    assert columns == {
        **{"question": ["=1", "Hi"], "id": ["007", "8"], "n": [1, None], "price": ["1.50", "2.5"]},
        **{"tags": [["a"], []], "mixed": ["1", '{"a": 1.0}'], "ok": [True, None], "late": [None, "\\ud83d"]},
        **{"prediction": answers, "confidence": [answer.confidence for answer in answers]},
        "prediction_cut": [answer.cut for answer in answers],
    }


def test_parquet_rounds_no_long_number_to_a_float(tmp_path):
    table, long = Table(tmp_path / "out.parquet"), 2**53 + 1
    table.lines.write_text(f'{{"a": {long}, "b": {long}, "c": 1}}\n{{"a": 0.5, "b": 1, "c": 0.5}}\n')
    table.write([])
    assert parquet.read_table(table.path).to_pydict() == {"a": [str(long), "0.5"], "b": [long, 1], "c": [1, 0.5]}


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_an_interrupted_table_continues_and_an_edited_one_is_left(predictor, dataset, tmp_path, monkeypatch, name):
    expected, output, asked, answer = predictor.predict(dataset), tmp_path / name, [], RunAnswerer.answer

    def interrupted(answerer, rows, *more):
        asked.append(len(rows))
        if len(asked) == 3:
            raise KeyboardInterrupt
        return answer(answerer, rows, *more)

    monkeypatch.setattr(RunAnswerer, "answer", interrupted)
    with pytest.raises(KeyboardInterrupt):
        predictor.predict_to_file(dataset, output)
    assert len(read_table(output)) == 8
    predictor.predict_to_file(dataset, output)
    assert asked == [4, 4, 4, 4, 1]
    assert [row["prediction"] for row in read_table(output)] == expected

    output.write_bytes(edited := output.read_bytes() + b"mine")
    with pytest.raises(vf.UserError, match="has been changed since"):
        predictor.predict_to_file(dataset, output)
    assert output.read_bytes() == edited
    output.unlink()
    predictor.predict_to_file([{"question": "Say no."}], output)
    assert len(read_table(output)) == 1


def test_two_devices_write_what_one_does(predictor, trained, dataset, tmp_path, monkeypatch):
    expected, here, answer = predictor.predict(dataset), [], RunAnswerer.answer
    monkeypatch.setattr(RunAnswerer, "answer", lambda own, rows, *more: here.extend(rows) or answer(own, rows, *more))
    children = set(psutil.Process().children())
    words = ["--dataset", dataset, "--output", tmp_path / "out.jsonl", "--max-new-tokens", 6, "--batch-size", 1]
    assert run_here("predict", trained, *words, "--devices", 2, "--accelerator", "cpu") == 0
    assert [line["prediction"] for line in read_jsonl(tmp_path / "out.jsonl")] == expected
    assert len(here) == 7
    assert set(psutil.Process().children()) <= children


def test_a_lambda_as_transform_works_on_two_devices(predictor, trained):
    flags = {"max_new_tokens": 6, "devices": 2, "accelerator": "cpu"}
    on_two = vf.Predictor(trained, transform=lambda record: {"question": record["odd"]}, **flags)
    questions = ["Say no.", "Say hi."]
    assert on_two.predict([{"odd": question} for question in questions]) == list(map(predictor, questions))


def test_a_lost_device_is_named(trained, dataset, monkeypatch):
    def killed(*arguments, start=subprocess.Popen, **options):
        (process := start(*arguments, **options)).kill()
        return process

    predictor = vf.Predictor(trained, devices=2, accelerator="cpu", max_new_tokens=1, plain=True)
    monkeypatch.setattr(subprocess, "Popen", killed)
    with pytest.raises(vf.RunError, match="device 1 ended with status -9"):
        predictor.predict(dataset)
