"""Validation, `evaluate`, `compare` and the rewards give the same scores to the same answers."""

import json
from dataclasses import replace

import pytest

import vlm_finetune as vf
from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.families import save_tiny_qwen3_vl
from tests.support.runs import run_here, train_flags
from vlm_finetune.config.objective import NamedReward
from vlm_finetune.engine.generation.generator import Generator
from vlm_finetune.metrics.rewards import Rewards

CAT = [{"label": "cat", "xyxy": [0, 0, 32, 24]}]
TOOLS = [{"name": "say", "parameters": {"type": "object", "properties": {"it": {"type": "string"}}}}]


def call(colour):
    return {"name": "say", "arguments": {"it": colour}}


def written_call(colour):
    return f"<tool_call>\n{json.dumps(call(colour))}\n</tool_call>"


# By question: the row's other columns, and the answer that the model is made to give.
CASES = {
    "Find one.": ({"objects": CAT}, '[{"bbox_2d": [1, 0, 500, 500], "label": "cat"}]'),
    "Find two.": ({"objects": CAT}, '[{"bbox_2d": [600, 600, 900, 900], "label": "cat"}]'),
    "Is it?": ({"answer": "yes"}, "Yes."),
    "Which?": ({"answers": ["red"] * 8 + ["blue"] * 2}, "blue"),
    "Read it.": ({"answer": '{"a": 1}'}, '{"a": 1, "b": 2, "c": 3}'),
    "Say red.": ({"tools": TOOLS, "answer": [call("red")]}, written_call("red")),
    "Say blue.": ({"tools": TOOLS, "answer": [call("blue")]}, written_call("red")),
}
EXPECTED = {
    "box_f1": 1 / 2,
    "exact_match": 3 / 5,
    "vqa_accuracy": 0.6,
    "json_fields": 1 / 2,
    "tool_name": 1,
    "tool_arguments": 1 / 2,
    "tool_choice": 1,
}


@pytest.fixture
def given_answers(monkeypatch):
    """The model still runs, but each answer's text is replaced by that of `CASES`."""
    generate = Generator.generate_and_score

    def with_given_text(generator, rows, *arguments):
        answers, losses = generate(generator, rows, *arguments)
        return [replace(each, text=CASES[row.question][1]) for row, each in zip(rows, answers, strict=True)], losses

    monkeypatch.setattr(Generator, "generate_and_score", with_given_text)


def test_all_four_agree_on_boxes_questions_json_and_calls(tmp_path, given_answers):
    model = save_tiny_qwen3_vl(tmp_path / "model", max_position_embeddings=2048)
    image = draw(tmp_path / "a.png", 0, (64, 48)).name
    rows = [{"image": image, "question": question} | columns for question, (columns, _) in CASES.items()]
    dataset, run = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    flags = ["--eval-dataset", dataset, "--monitor", "vqa_accuracy", "--max-steps", 1, "--plain"]
    flags += ["--set", "evaluation.max_new_tokens=1"]
    assert run_here(*train_flags(model, dataset, run, *flags)) == 0

    last = read_jsonl(run / "metrics.jsonl")[-1]
    validation = {name.removeprefix("val_"): value for name, value in last.items() if name.startswith("val_")}
    del validation["supervised_tokens"]
    assert validation.pop("answers_cut") == len(CASES)
    assert {name: validation[name] for name in EXPECTED} == pytest.approx(EXPECTED)
    evaluation = vf.evaluate(run, plain=True)
    assert {name: score["tuned"] for name, score in evaluation.scores.items()} == pytest.approx(validation, rel=1e-4)
    for each in vf.compare(run, run, output=tmp_path / "both.json", plain=True).runs:
        assert {name: score["value"] for name, score in each["scores"].items()} == pytest.approx(validation, rel=1e-4)

    names, tuned = [*EXPECTED, "anls", "chrf", "cer"], evaluation.report.tuned
    rewards = Rewards(list(map(NamedReward.parse, names)))
    for place, row in tuned.answered.items():
        scores = evaluation.answers[place]["scores"]
        expected = {name: -scores[name] if name == "cer" else scores[name] for name in names if name in scores}
        assert rewards(row, [tuned.outputs.answers[place]])[0].parts == expected
