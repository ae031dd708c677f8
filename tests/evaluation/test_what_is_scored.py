"""Which rows, which answers and which of their tokens a score is about."""

import json
import re

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.data import chat, draw, write_jsonl
from tests.support.runs import column, run_here, train_flags
from vlm_finetune.commands.evaluate.evaluate import evaluate
from vlm_finetune.commands.predict.predictor import Predictor

BOX = "<box>one<loc_7></box>"


@pytest.fixture(scope="module")
def boxes(tiny_model, tmp_path_factory):
    """A run that knows three answers by heart. It validates on chats that go on after them, with one not to learn."""
    folder = tmp_path_factory.mktemp("boxes")
    processor, model = (
        AutoProcessor.from_pretrained(tiny_model),
        AutoModelForImageTextToText.from_pretrained(tiny_model),
    )
    processor.tokenizer.add_tokens(["<box>", "</box>", "<loc_7>"], special_tokens=True)
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    for part in (processor, model):
        part.save_pretrained(folder / "model")
    draw(folder / "image.png", 0)
    pairs = [("What is it?", BOX), ("What colour is this?", "red"), ("How many are there?", "two")]
    write_jsonl(folder / "rows.jsonl", [chat([None, asked], answer, images=["image.png"]) for asked, answer in pairs])
    longer = [chat([None, asked], answer, "Say hi.", "no", images=["image.png"]) for asked, answer in pairs]
    for row in longer:
        row["messages"][-1]["weight"] = 0
    flags = ["--full", "--lr", 0.01, "--gbs", 3, "--max-steps", 40, "--max-image-tokens", 4, "--val-scores"]
    flags += ["--eval-dataset", write_jsonl(folder / "longer.jsonl", longer), "--set", "trainer.val_check_interval=40"]
    assert run_here(*train_flags(folder / "model", folder / "rows.jsonl", folder / "run", *flags)) == 0
    return folder


def test_special_tokens_inside_an_answer_are_kept(boxes, monkeypatch, capsys):
    monkeypatch.chdir(boxes)
    assert Predictor("run")("What is it?", "image.png") == BOX
    assert run_here("export", "run", "--output", "merged") == 0
    code = re.search(r"```python\n(.*)```", (boxes / "merged/README.md").read_text(), re.DOTALL)[1]
    capsys.readouterr()
    exec(code.replace("path/to/this/folder", "merged").replace("Your question", "What is it?"), {})
    assert capsys.readouterr().out == BOX + "\n"


def test_the_last_trained_answer_is_scored(boxes):
    found = evaluate(boxes / "run")
    assert [(each["reference"], each["tuned"]) for each in found.answers] == [(a, a) for a in (BOX, "red", "two")]
    assert found.answers[0]["question"] == "What is it?"
    assert (column(boxes / "run", "val_exact_match"), column(boxes / "run", "val_answers_cut")) == ([1], [0])
    assert "base 0.0%, constant 100.0%, tuned 100.0%" in repr(found)


def test_any_accepted_answer_counts(boxes, tmp_path):
    lists = [("What colour is this?", ["green", "green", "red"]), ("How many are there?", ["three", "3"])]
    rows = [{"image": str(boxes / "image.png"), "question": asked, "answers": answers} for asked, answers in lists]
    dataset = write_jsonl(tmp_path / "rows.jsonl", rows)
    found = evaluate(boxes / "run", dataset, metrics={"mine": lambda answer, reference: answer == reference})
    assert [found.scores[name]["tuned"] for name in ("exact_match", "anls", "mine")] == [0.5] * 3
    assert found.answers[0]["accepted"] == ["green", "red"]
    assert [each["scores"]["mine"] for each in found.answers] == [1, 0]

    flags = ["--eval-dataset", dataset, "--monitor", "exact_match", "--max-steps", 1, "--lr", 1e-9]
    assert run_here(*train_flags(boxes / "run/model", boxes / "rows.jsonl", tmp_path / "run", *flags)) == 0
    assert column(tmp_path / "run", "val_exact_match") == [0.5]


def test_answers_cut_at_the_limit_are_counted(boxes, tmp_path, capsys):
    assert run_here("evaluate", boxes / "run", "--max-new-tokens", 3, "--output", tmp_path / "cut.json") == 0
    report = json.loads((tmp_path / "cut.json").read_text())
    assert report["answers_cut"] == {"base": 3, "tuned": 1}
    assert [each["tuned_cut"] for each in report["answers"]] == [True, False, False]
    for text in (" ".join(capsys.readouterr().err.split()), (tmp_path / "cut.html").read_text()):
        assert "base 3 and tuned 1 of 3" in text

    flags = ["--eval-dataset", boxes / "rows.jsonl", "--val-scores", "--set", "evaluation.max_new_tokens=3"]
    flags += ["--max-steps", 1, "--lr", 1e-9]
    assert run_here(*train_flags(boxes / "run/model", boxes / "rows.jsonl", tmp_path / "run", *flags)) == 0
    assert column(tmp_path / "run", "val_answers_cut") == [1]
    assert "1 answer cut at the token limit" in " ".join(capsys.readouterr().out.split())


def test_any_spelling_of_the_runs_dataset_keeps_its_subset(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for subset in ("one", "two"):
        write_jsonl(tmp_path / f"data/{subset}/train.jsonl", [{"question": "Which?", "answer": subset}])
    subsets = "- config_name: one\n  data_dir: one\n  default: true\n- config_name: two\n  data_dir: two\n"
    (tmp_path / "data/README.md").write_text(f"---\nconfigs:\n{subsets}---\n")
    (tmp_path / "link").symlink_to("data")
    flags = ["--dataset-config", "two", "--image-column", "", "--max-steps", 1]
    assert run_here(*train_flags(tiny_model, "data", "run", *flags)) == 0
    for spelling in ("./data/", tmp_path / "data", "link"):
        assert [each["reference"] for each in evaluate("run", spelling, max_new_tokens=1).answers] == ["two"]
    assert run_here("predict", "run", "--dataset", "link", "--output", "out.jsonl", "--max-new-tokens", 1) == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["answer"] == "two"


def test_trained_rows_that_are_read_in_another_way_are_not_scored_as_unseen(tiny_model, tmp_path):
    """A row without an image is known only by its prompt, so nothing shows that a reworded one was trained."""
    rows = [{"question": f"Which is {n}?", "answer": str(n)} for n in range(12)]
    for n in range(6):
        rows[n]["image"] = draw(tmp_path / f"{n}.png", n).name
    dataset, run = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    assert run_here(*train_flags(tiny_model, dataset, run, "--val-fraction", 0.5, "--max-steps", 1, "--plain")) == 0

    def scored(**flags):
        return {int(answer["reference"]) for answer in evaluate(run, max_new_tokens=1, plain=True, **flags).answers}

    held_out = scored()
    assert scored(transform=lambda row: row | {"question": "Now, " + row["question"]}) == held_out & set(range(6))


def test_a_changed_file_does_not_redraw_the_rows_held_out(tiny_model, tmp_path, capsys):
    rows = [{"image": draw(tmp_path / f"{n}.png", n).name, "question": "Which?", "answer": str(n)} for n in range(14)]
    dataset, run = write_jsonl(tmp_path / "rows.jsonl", rows[:10]), tmp_path / "run"
    assert run_here(*train_flags(tiny_model, dataset, run, "--val-fraction", 0.3, "--max-steps", 1)) == 0

    def scored():
        found = evaluate(run, max_new_tokens=1, plain=True)
        return [int(each["reference"]) for each in found.answers], json.loads(found.path.read_text())["dataset"]

    held, _ = scored()
    write_jsonl(dataset, rows[::-1])
    assert (len(held), scored()[0]) == (3, held)
    write_jsonl(dataset, [row for number, row in enumerate(rows) if number != held[0]])
    assert scored() == (held[1:], f"2 of the 3 rows of {dataset} that training held out")
    assert "no longer has 1 of the 3 rows" in " ".join(capsys.readouterr().err.split())

    sources = json.loads((run / "sources.json").read_text())
    del sources["held_out"]  # as the first release wrote it
    (run / "sources.json").write_text(json.dumps(sources))
    (run / "split.json").unlink()
    assert scored() == ([*held[1:], 10, 11, 12, 13], f"the rows of {dataset} that training did not see")
    write_jsonl(dataset, rows[10:])
    assert run_here("evaluate", run) == 2
