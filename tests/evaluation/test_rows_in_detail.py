"""Each row's own figures, wrong labels, a user's metric, and answers for a program."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

import vlm_finetune as vf
from benchmarks import wrong_labels
from tests.support import rewards
from tests.support.data import read_jsonl, write_jsonl
from tests.support.reference import stock_batch
from tests.support.runs import run_here


@pytest.mark.parametrize("plain", [False, True])
def test_a_rows_loss_and_disagreement_are_those_of_stock_logits(trained, tiny_model, dataset, tmp_path, plain):
    rows = [row | {"image": str(dataset.parent / row["image"]), "answer": "blue 7"} for row in read_jsonl(dataset)[:4]]
    flags = {"max_new_tokens": 1, "batch_size": 2, "plain": plain, "confidence": True}
    found = vf.evaluate(trained, rows, output=tmp_path / "scores.json", **flags)
    processor = AutoProcessor.from_pretrained(trained / "adapter")
    model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(tiny_model), trained / "adapter")
    doubts = {each["row"]: each["disagreement"] for each in found.suspect_labels}
    for row, answer in zip(rows, found.answers, strict=True):
        with torch.no_grad():
            output = model(**(batch := stock_batch(processor, [row], dataset.parent)))
        labels = batch["labels"][0, 1:]
        probs, labels = output.logits[0, :-1][labels >= 0].softmax(-1), labels[labels >= 0]
        doubt = (probs.amax(-1) - probs[range(len(labels)), labels]).max().item() * answer["confidence"]
        assert (answer["loss"], doubts[answer["row"]]) == pytest.approx((output.loss.item(), doubt), rel=1e-4)
        assert (answer["image"], answer["scores"]["exact_match"]) == (row["image"], 0)


def test_a_wrong_label_comes_first_with_its_file_and_line(trained, dataset, tmp_path, capsys, tab):
    rows = read_jsonl(dataset)[:9]
    rows[3]["answer"] = "red 2"
    path = write_jsonl(tmp_path / "rows.jsonl", [*rows, rows[0] | {"answer": "red 1"}])
    flags = ["--dataset", path, "--image-root", dataset.parent, "--output", tmp_path / "labels.json"]
    assert run_here("evaluate", trained, *flags, "--max-new-tokens", 12) == 0
    suspects, out = json.loads((tmp_path / "labels.json").read_text())["suspect_labels"], capsys.readouterr().out
    assert {each["row"] for each in suspects[:2]} == {f"{path}:4", f"{path}:10"}
    assert [each["disagreement"] > 0 for each in suspects] == [True] * 2 + [False] * 8
    assert 'labelled "red 2", answered "red 1"' in out and f'{path}:1 "red 0", {path}:10 "red 1"' in out
    tab.goto((tmp_path / "labels.html").as_uri())
    assert f"{suspects[0]['row']} " in tab.locator("article").first.text_content()
    tab.get_by_text("Show them").click()
    assert tab.locator("article").count() == 2


def test_the_benchmark_counts_the_labels_that_it_flipped(tmp_path):
    rows = [{"image": "a.png", "answer": answer} for answer in ["Yes", "no", "left"] * 10]
    wrong_labels.corrupt(write_jsonl(tmp_path / "rows.jsonl", rows), corrupted := tmp_path / "corrupted.jsonl", 0)
    flipped = [line for line, row in enumerate(read_jsonl(corrupted), 1) if row["answer"] != rows[line - 1]["answer"]]
    ranked = [flipped[0], *(line for line in range(1, 31) if line not in flipped), flipped[1]]
    (tmp_path / "found.json").write_text(json.dumps({"suspect_labels": [{"row": f"rows:{n}"} for n in ranked]}))
    assert "1 of 2 flipped labels" in wrong_labels.count(corrupted, tmp_path / "found.json")[0]


def test_answers_fit_a_schema_or_are_flagged_as_cut(trained, tmp_path, capsys):
    schema = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema := schema | {"additionalProperties": False}))
    found = vf.evaluate(trained, output=tmp_path / "a.json", json_schema=schema, max_new_tokens=200, confidence=True)
    answers = [json.loads(each[side]) for each in found.answers for side in ("base", "tuned")]
    assert all(answer in ({"colour": "red"}, {"colour": "blue"}) for answer in answers)
    lowest = min(each["confidence"] for each in found.answers)
    assert 0.99 * lowest <= found.kept_by_confidence[-1]["threshold"] <= lowest  # it is rounded down to three digits
    flags = ["--json-schema", path, "--max-new-tokens", 3, "--confidence", "--output", tmp_path / "a.json"]
    assert run_here("evaluate", trained, *flags) == 0
    assert all(each["tuned_cut"] for each in json.loads(found.path.read_text())["answers"])
    out, err = capsys.readouterr()
    assert "Confidence from" in out and "base 7 and tuned 7 of 7" in err


def test_a_metric_may_have_any_name_that_no_score_of_these_rows_has(trained, tmp_path):
    rows, flags = [{"question": "Say no.", "answer": "no"}], {"output": tmp_path / "a.json", "plain": True}
    own = dict.fromkeys(["map50", "box_f1", "tool_name", "prefers_chosen", "reward"], lambda *_: 0.25)
    found = vf.evaluate(trained, rows, metrics=own, max_new_tokens=1, **flags)
    assert [found.scores[name]["tuned"] for name in own] == [0.25] * 5
    assert found.report.leading == ["exact_match", "anls"]
    with pytest.raises(vf.UserError, match="built-in score named reward"):
        vf.evaluate(trained, rows, metrics=own, reward="exact_match", max_new_tokens=1, **flags)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--metric", "own.py"], "Write it as FILE.py:FUNCTION"),
        (["--metric", "none.py:one"], "none.py does not exist"),
        (["--metric", "own.py:other"], "has no function other()"),
        (["--metric", "own.py:one"], "must take (answer, reference)"),
        (["--metric", "own.py:two", "--metric", "own.py:two"], "Two metrics are named two"),
        (["--metric", "own.py:loss"], "built-in score named loss"),
        (["--metric", "broken.py:one"], "broken.py:2: ZeroDivisionError"),
        (["--json-schema", "own.py"], "own.py is not JSON"),
    ],
)
def test_wrong_input_is_refused_before_the_weights_load(trained, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("vlm_finetune.commands.evaluate.evaluate.open_network")
    (tmp_path / "own.py").write_text("one = lambda answer: 1\ntwo = loss = lambda answer, reference: 2")
    (tmp_path / "broken.py").write_text("\n1 / 0")
    assert run_here("evaluate", trained, "--output", "scores.json", *words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("reward", [None, rewards.vowels])
def test_a_prompt_alone_is_on_the_page_with_its_answer(trained, tmp_path, tab, reward):
    """The run is made to look like one of GRPO, whose rows need no answers and whose own reward is not trusted."""
    recipe = shutil.copytree(trained, tmp_path / "run") / "recipe.json"
    saved = json.loads(recipe.read_text())
    saved["objective"] |= {"name": "grpo", "rewards": [rewards.named(rewards.vowels)]}
    recipe.write_text(json.dumps(saved))
    rows = [{"question": "Say no.", "answer": "no"}, {"question": "Say hi.", "answer": None}]
    found = vf.evaluate(recipe.parent, rows, reward=reward, max_new_tokens=6, plain=True)
    assert [(each["reference"], each["tuned"]) for each in found.answers[1:]] == [(None, "Hi!")]
    tab.goto(found.path.with_suffix(".html").as_uri())
    alone = tab.locator("article", has_text="Say hi.")
    assert alone.locator("dt").all_text_contents() == ["Question", "Base", "Tuned", "Row"]
