"""`predict`, through the command line."""

import hashlib
import json
import shutil

import pytest

from tests.support.answers import stock_answers
from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.runs import column, replacing, run_here, snapshot, train_flags
from tests.support.tiny import save_tiny_idefics
from vlm_finetune.engine.generation.generator import Generator


def predict(run, dataset, output, *flags):
    return run_here(*replacing("predict", run, "--dataset", dataset, "--output", output, "--max-new-tokens", 6, *flags))


@pytest.fixture(scope="module")
def predicted(trained, dataset, tmp_path_factory):
    output = tmp_path_factory.mktemp("predicted") / "out.jsonl"
    assert predict(trained, dataset, output) == 0
    return output


def test_batched_answers_are_those_of_stock_transformers_one_at_a_time(predicted, trained, tiny_model, dataset):
    rows, lines = read_jsonl(dataset), read_jsonl(predicted)
    expected = stock_answers(tiny_model, trained / "adapter", rows, dataset.parent, 6)
    assert len(set(expected)) > 3
    assert [line["prediction"] for line in lines] == expected
    assert [{name: line[name] for name in row} for row, line in zip(rows, lines, strict=True)] == rows


def test_one_image_prints_the_answer_alone(predicted, trained, dataset, capsys):
    flags = ["--image", dataset.parent / "0.png", "--prompt", "What colour is this?", "--max-new-tokens", 6]
    assert run_here("predict", trained, *flags) == 0
    assert capsys.readouterr().out == read_jsonl(predicted)[0]["prediction"] + "\n"


def test_rows_whose_media_are_not_read_get_no_blind_answers(trained, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "What is this?", "scan": "missing.png"}])
    assert predict(trained, rows, tmp_path / "out.jsonl") == 2
    assert "scan" in capsys.readouterr().err


def test_an_interrupted_job_continues(predicted, trained, dataset, tmp_path, monkeypatch):
    output, asked, generate = tmp_path / "out.jsonl", [], Generator.generate

    def answer(generator, rows, limit):
        asked.append(len(rows))
        if len(asked) == 3:
            raise KeyboardInterrupt
        return generate(generator, rows, limit)

    monkeypatch.setattr(Generator, "generate", answer)
    assert predict(trained, dataset, output, "--batch-size", 1) == 130
    assert len(read_jsonl(output)) == 8
    output.write_bytes(output.read_bytes()[:-9])
    assert predict(trained, dataset, output) == 0
    assert predict(trained, dataset, output) == 0
    assert asked == [4, 4, 4, 6]
    assert output.read_bytes() == predicted.read_bytes()


def test_a_folders_predictions_are_corrected_and_trained_on(trained, tiny_model, tmp_path):
    folder, output = tmp_path / "photos", tmp_path / "labels/out.jsonl"
    for seed in range(2):
        draw(folder / f"{seed}.png", seed)
    assert predict(trained, folder, output, "--prompt", "What is it?") == 0
    write_jsonl(output, [line | {"prediction": "red"} for line in read_jsonl(output)])
    output.write_bytes(b"\xef\xbb\xbf" + output.read_bytes().replace(b"\n", b"\r\n").rstrip())  # as Notepad saves it
    draw(folder / "2.png", 2)
    assert predict(trained, folder, output, "--prompt", "What is it?") == 0
    assert output.read_text().count('"prediction": "red"') == 2

    flags = ["--prompt", "What is it?", "--split", "train[:2]", "--max-steps", 1]
    assert run_here(*train_flags(tiny_model, output, tmp_path / "fed", *flags)) == 0
    rows = [{"image": str(folder / f"{seed}.png"), "answer": "red"} for seed in range(2)]
    assert run_here(*train_flags(tiny_model, write_jsonl(tmp_path / "r.jsonl", rows), tmp_path / "typed", *flags)) == 0
    assert column(tmp_path / "fed", "loss") == column(tmp_path / "typed", "loss")


def test_the_model_and_the_images_count_by_content(trained, tiny_model, tmp_path, capsys):
    rows = [{"image": draw(tmp_path / f"{seed}.png", seed).name, "question": "What is it?"} for seed in range(3)]
    dataset, output = write_jsonl(tmp_path / "rows.jsonl", rows[:2]), tmp_path / "out.jsonl"
    assert predict(trained, dataset, output) == 0
    write_jsonl(dataset, rows)
    assert predict(trained, dataset, output, "--model", shutil.copytree(tiny_model, tmp_path / "moved")) == 0
    written = output.read_bytes()
    assert predict(trained, dataset, output, "--model", save_tiny_idefics(tmp_path / "other", seed=1)) == 2
    assert "another --model" in capsys.readouterr().err
    for number in (2, 0):  # answered by the second command, and by the first
        draw(tmp_path / f"{number}.png", 9)
        assert predict(trained, dataset, output) == 2
        assert f"rows.jsonl:{number + 1} has changed" in capsys.readouterr().err
    assert output.read_bytes() == written


def test_an_output_of_the_first_release_is_continued(predicted, trained, dataset, tmp_path, capsys):
    output, weights = tmp_path / "out.jsonl", (trained / "adapter/adapter_model.safetensors").read_bytes()
    output.write_bytes(b"".join(predicted.read_bytes().splitlines(keepends=True)[:5]))
    job = json.dumps([[hashlib.sha256(weights).hexdigest()], None, 6])
    (tmp_path / ".out.jsonl.job").write_text(hashlib.sha256(job.encode()).hexdigest()[:32])
    assert predict(trained, dataset, output, "--checkpoint", 8) == 2
    assert "other weights" in capsys.readouterr().err
    assert predict(trained, dataset, output) == 0
    assert snapshot(tmp_path)[tmp_path / ".out.jsonl.job"] == (predicted.parent / ".out.jsonl.job").read_bytes()
    assert output.read_bytes() == predicted.read_bytes()


@pytest.mark.parametrize("rest", [b"", b'{"image": "'])
def test_an_output_without_marks_of_cut_answers_is_continued(predicted, trained, dataset, tmp_path, rest):
    """Version 0.1.0 wrote the column only with a schema."""
    output = shutil.copytree(predicted.parent, tmp_path / "copy") / predicted.name
    lines = read_jsonl(predicted)
    begun = [{name: value for name, value in line.items() if name != "prediction_cut"} for line in lines[:1]]
    output.write_bytes(write_jsonl(output, begun).read_bytes() + rest)
    assert predict(trained, dataset, output) == 0
    assert read_jsonl(output) == begun + lines[1:]


def test_a_long_prompt_does_not_cut_its_neighbours_answers(trained, tmp_path, capsys):
    rows = [{"question": "Say no."}, {"question": "#" * 500}]
    for name, part in (("both", rows), ("alone", rows[:1])):
        dataset = write_jsonl(tmp_path / f"{name}.jsonl", part)
        assert predict(trained, dataset, tmp_path / f"{name}-out.jsonl", "--max-new-tokens", 20) == 0
    assert read_jsonl(tmp_path / "both-out.jsonl")[:1] == read_jsonl(tmp_path / "alone-out.jsonl")
    assert "had not ended at the token limit" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--checkpoint", 8], "other weights"),
        (["--max-new-tokens", 7], "another --max-new-tokens"),
        (["--layout", "columns"], "another --layout"),
        (["--question-column", "question"], "another --question-column"),
        (["--image-column", "image"], "another --image-column"),
        (["--precision", "bf16"], "another --precision"),
        (["--split", "train[1:]"], "its row 1 is not a prediction for"),
        (["--split", "train[:3]"], "more rows than the dataset"),
        (["--output", "notes.jsonl"], "cannot be continued"),
        (["--dataset", "out.jsonl"], "is the dataset itself"),
        (["--dataset", "bad.jsonl", "--output", "new.jsonl"], "bad.jsonl:2: its prompt has"),
        (["--output", "out.xlsx"], "must end in .jsonl, .csv or .parquet"),
        (["--image", "a.png"], "Keep one"),
    ],
)
def test_wrong_input_loses_nothing(predicted, trained, dataset, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(shutil.copytree(predicted.parent, tmp_path / "copy"))
    write_jsonl(tmp_path / "copy/bad.jsonl", [{"question": "Hi"}, {"question": "#" * 600}])
    (tmp_path / "copy/notes.jsonl").write_text('{"note": "no newline"}')
    before = snapshot(tmp_path)
    assert predict(trained, dataset, "out.jsonl", *flags) == 2
    assert message in capsys.readouterr().err
    assert {path: content for path, content in snapshot(tmp_path).items() if path.suffix != ".lock"} == {
        path: content for path, content in before.items() if path.suffix != ".lock"
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "nothing to answer"),
        (["--image", __file__], "Pass --prompt"),
        (["--image", __file__, "--prompt", "x"], "no image in a known format"),
        (["--image", "none.png", "--prompt", "x"], "does not exist"),
    ],
)
def test_wrong_question(trained, capsys, flags, message):
    assert run_here("predict", trained, *flags) == 2
    assert message in capsys.readouterr().err
