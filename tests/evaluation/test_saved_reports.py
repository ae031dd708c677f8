"""`evaluate` and `compare` lose neither an earlier report nor a generated answer."""

import json
import shutil

import pytest

import vlm_finetune as vf
from tests.support.data import draw, write_jsonl
from tests.support.runs import run_here, snapshot
from vlm_finetune.utils import terminal

QUICK = {"plain": True, "max_new_tokens": 6}
ROWS = [{"question": "Say hi.", "answer": "Hi!"}]


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "test.jsonl", ROWS)
    return shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("evaluation*"))


def test_other_rows_and_checkpoints_get_files_of_their_own(run, tmp_path):
    write_jsonl(tmp_path / "other/test.jsonl", ROWS * 2)
    write_jsonl(tmp_path / "first.jsonl", ROWS * 3)
    (run / "evaluation-test-2.json").write_text("my own notes")
    calls = [("first.jsonl", None), ("test.jsonl", None), ("test.jsonl", 16), ("other/test.jsonl", None)]
    paths = [vf.evaluate(run, dataset, checkpoint=step, **QUICK).path for dataset, step in calls]
    names = ["evaluation", "evaluation-test", "evaluation-test-step-16", "evaluation-test-3"]
    assert paths == [run / f"{name}.json" for name in names]
    saved = [json.loads(path.read_text()) for path in paths]
    assert [(each["dataset"], each["checkpoint"]) for each in saved] == calls
    assert (run / "evaluation-test-2.json").read_text() == "my own notes"

    before = set(snapshot(run))
    assert [vf.evaluate(run, dataset, **QUICK).path for dataset in ("./first.jsonl", "test.jsonl")] == paths[:2]
    assert set(snapshot(run)) == before


def test_an_evaluation_of_rows_that_have_since_changed_is_kept_beside_the_new_one(run, tmp_path):
    first = vf.evaluate(run, "test.jsonl", **QUICK)
    write_jsonl(tmp_path / "test.jsonl", [ROWS[0] | {"answer": "no"}])
    assert vf.evaluate(run, "test.jsonl", **QUICK).path == first.path
    assert json.loads((run / "evaluation-earlier.json").read_text())["answers"] == first.answers
    assert (run / "evaluation-earlier.html").read_text(encoding="utf-8") == first.page


def test_a_comparison_of_other_runs_gets_a_file_of_its_own(run, tmp_path):
    shutil.copytree(run, "twin")
    orders = [("run", "twin"), ("twin", "run"), ("run", "twin")]
    names = [vf.compare(*runs, dataset="test.jsonl", **QUICK).path.name for runs in orders]
    assert names == ["comparison.json", "comparison-twin-run-test.json", "comparison.json"]


def test_no_json_file_is_written_without_its_page(run, monkeypatch):
    monkeypatch.setattr("vlm_finetune.commands.evaluate.pages.page.row_data", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        vf.evaluate(run, "test.jsonl", **QUICK)
    assert not list(run.glob("evaluation*"))


def leave(answer, reference):
    raise SystemExit(3)


@pytest.mark.parametrize("command", ["evaluate", "compare"])
@pytest.mark.parametrize(
    ("rows", "code", "failure", "message"),
    [
        (ROWS, {"metrics": {"mine": lambda *_: 1 / 0}}, vf.UserError, "(?s)ZeroDivisionError.*saved in out.json"),
        (ROWS, {"metrics": {"mine": leave}}, SystemExit, "3"),
        ([{"question": "Say hi."}], {"reward": lambda completions: 1 / 0}, vf.UserError, "saved in out.json"),
    ],
)
def test_a_failing_metric_or_reward_loses_no_answer(run, tmp_path, tab, command, rows, code, failure, message):
    runs = [run] if command == "evaluate" else [run, run]
    with pytest.raises(failure, match=message):
        getattr(vf, command)(*runs, dataset=rows, output="out.json", **code, **QUICK)
    (saved,) = json.loads((tmp_path / "out.json").read_text())["answers"]
    answers = [saved["tuned"]] if command == "evaluate" else [each["answer"] for each in saved["answers"]]
    assert answers == ["Hi!"] * len(runs)
    tab.goto((tmp_path / "out.html").as_uri())
    assert "Hi!" in tab.locator("article .answer").last.text_content()


def test_a_log_file_shows_progress_before_the_first_answer_is_finished(run, capsys, monkeypatch):
    monkeypatch.setattr(terminal, "LOG_LINE_SECONDS", 0)
    assert run_here("evaluate", run, "--dataset", "test.jsonl", "--plain", "--max-new-tokens", 6) == 0
    out, err = capsys.readouterr()
    assert out.startswith("Reading the rows.\nLoading the model.\nAnswering 1 row with the base and the tuned model.")
    assert all(f"Answering {done}/2" in err for done in range(3))


def test_photos_without_answers_are_sent_to_predict(run, tmp_path, capsys):
    draw(tmp_path / "photos/a.png", 0)
    assert run_here("evaluate", run, "--dataset", "photos", "--prompt", "What is it?") == 2
    message = " ".join(capsys.readouterr().err.split())
    assert "use predict" in message and "learn" not in message
