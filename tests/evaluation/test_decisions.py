"""`--choices`, thresholds for fields and the usual benchmarks' scores, through the commands and the server."""

import base64
import io
import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import openai
import pytest
from PIL import Image

import vlm_finetune as vf
from tests.support.clients import KEY, asker, client, health, image, text, user
from tests.support.data import read_jsonl, write_jsonl
from tests.support.families import save_tiny_causal
from tests.support.runs import run_here
from tests.support.scoring import generated, row_with
from tests.support.templates import real_template
from vlm_finetune.commands.evaluate.choices import check_choices
from vlm_finetune.commands.evaluate.rows import training_rows
from vlm_finetune.engine.generation.choices import Choices
from vlm_finetune.metrics.outputs import Outputs, Scored
from vlm_finetune.metrics.thresholds import accepted_fields, round_threshold
from vlm_finetune.runs.saved_run import SavedRun

CHOICES = ["red 1", "two three", "yes"]


def scored(rows, answers):
    return Scored.of(rows, Outputs(dict(enumerate(answers)), np.zeros((len(rows), 2))))


@pytest.fixture(scope="module")
def server(trained):
    with vf.Server(trained, port=0, api_key=KEY, max_new_tokens=12) as started:
        yield started


def test_predict_and_evaluate_give_the_same_probabilities(trained, unseen, tmp_path, capsys):
    output, flags = tmp_path / "out.jsonl", ("--dataset", unseen, "--choices", ",".join(CHOICES))
    assert run_here("predict", trained, *flags, "--output", output) == 0
    assert run_here("evaluate", trained, *flags, "--output", tmp_path / "scores.json") == 0
    report = json.loads((tmp_path / "scores.json").read_text())
    for line, row in zip(read_jsonl(output), report["answers"], strict=True):
        assert list(line["probabilities"]) == CHOICES and sum(line["probabilities"].values()) == pytest.approx(1)
        assert line["probabilities"] == pytest.approx(row["probabilities"], abs=1e-2)
        assert line["prediction"] == row["tuned"] and row["base"] in CHOICES
    assert report["leading"] == ["accuracy", "macro_f1", "calibration_error"]
    assert report["scores"]["accuracy"]["constant"] is not None
    assert report["scores"]["calibration_error"]["constant"] is None
    assert "Calibration error" in capsys.readouterr().out
    assert run_here("predict", trained, "--dataset", unseen, "--choices", "a,b", "--output", output) == 2
    assert "another --choices" in capsys.readouterr().err


def test_auto_offers_the_answers_that_the_question_had_in_training(trained):
    rows = training_rows(SavedRun.open(trained, {})).rows()
    question = Counter(row.question for row in rows).most_common(1)[0][0]
    answer = vf.Predictor(trained, choices="auto")(question)
    assert set(answer.probabilities) == {row.answer for row in rows if row.question == question}
    with pytest.raises(vf.UserError, match="no training row had its question"):
        vf.Predictor(trained, choices="auto", lazy=True)("Who?")


def test_macro_f1_and_calibration_error_have_the_values_of_their_definitions():
    cases = [("a", "a", 0.95), ("a", "b", 0.92), ("b", "b", 0.65), ("c", "b", 0.45)]
    answers = [replace(generated(text), confidence=p, probabilities={text: p}) for _, text, p in cases]
    totals = scored([row_with(reference) for reference, _, _ in cases], answers).totals
    assert (totals["accuracy"], totals["macro_f1"]) == pytest.approx((0.5, (2 / 3 + 2 / 4 + 0) / 3))
    assert totals["calibration_error"] == pytest.approx((0.87 + 0.35 + 0.45) / 4)


@pytest.mark.parametrize("seed", range(20))
def test_a_printed_threshold_keeps_exactly_its_rows(seed):
    rng = random.Random(seed)
    confidences = np.array(
        [rng.choice([0.0, 1 - 10 ** -rng.uniform(0, 15), 10 ** -rng.uniform(0, 30)]) for _ in "x" * 30]
    )
    for lowest in confidences:
        typed = float(repr(round_threshold(confidences, lowest)))
        assert np.array_equal(confidences >= typed, confidences >= lowest)


def test_each_field_gets_the_lowest_threshold_that_meets_the_error_rate():
    rows = [row_with('{"a": "x", "b": "y"}')] * 40
    answers = [
        replace(
            generated(json.dumps({"a": "x" if n >= 10 else "z", "b": "z"})), field_confidence={"a": n / 40, "b": 0.9}
        )
        for n in range(40)
    ]
    first, second = accepted_fields(scored(rows, answers), 0.1)
    assert (first.accepted, first.wrong, first.threshold, first.too_few_rows) == (33, 3, 7 / 40, True)
    assert (second.accepted, second.threshold, second.too_few_rows) == (0, None, False)
    safe = accepted_fields(scored(rows, answers), 0.2)[0]
    assert (safe.accepted, safe.wrong, safe.cells()["Error rate up to"], safe.cells()["Note"]) == (31, 1, "16.2%", "")


def test_a_threshold_without_a_note_holds_on_new_rows():
    """The confidences are calibrated, and spread as Beta(5, 1), so the true error rate of a threshold is known."""
    rng, true_errors = np.random.default_rng(0), []
    for _ in range(40):
        answers = [
            replace(generated(json.dumps({"a": "x" if rng.random() < sure else "z"})), field_confidence={"a": sure})
            for sure in rng.beta(5, 1, 200).tolist()
        ]
        (field,) = accepted_fields(scored([row_with('{"a": "x"}')] * 200, answers), 0.1)
        if not field.too_few_rows:
            true_errors.append(1 - 5 / 6 * (1 - field.threshold**6) / (1 - field.threshold**5))
    assert len(true_errors) >= 20 and np.mean(np.array(true_errors) > 0.1) <= 0.1


def test_a_letter_and_its_options_text_are_one_choice(capsys):
    question = "Which?\nA. blue\nB. red"
    rows = [row_with(reference, question=question) for reference in ("red", "blue")]
    model = scored(rows, [replace(generated(letter), probabilities={letter: 1.0}) for letter in "BA"])
    assert (model.totals["accuracy"], model.totals["macro_f1"], model.is_right(0)) == (1, 1, True)
    check_choices(Choices(), rows)
    assert capsys.readouterr().err == ""
    for answer, offered in (("2", ["blue", "red"]), ("B", ["A", "B"])):
        assert Choices.from_training([("How many?\nA. 1\nB. 2", answer)]).of(rows[0]) == offered


def test_choices_in_brackets_must_be_json():
    assert Choices.listed('[ "a, b", "c" ]').for_all == ("a, b", "c")
    for typed in ("['a', 'b']", "[1,2]", "[a,b]"):
        with pytest.raises(vf.UserError, match="must be like"):
            Choices.listed(typed)


@pytest.mark.parametrize(
    ("answer", "is_right"),
    [("B. red", 1), ("(b)", 1), ("The answer is B.", 1), ("red", 1), ("A. red", 0), ("A red one", 0), ("C", 0)],
)
def test_an_option_counts_by_its_letter(answer, is_right):
    row = row_with("B", question="Which?\nA. blue\nB. red")
    assert scored([row], [generated(answer)]).totals["option_letter"] == is_right


def test_relaxed_accuracy_allows_five_percent_and_is_exact_for_words():
    cases = [("15", "14.9"), ("15", "15.0"), ("1,200", "$1250"), ("Asia", "asia."), ("15", "14"), ("0", "0.01")]
    model = scored([row_with(reference) for reference, _ in cases], [generated(answer) for _, answer in cases])
    assert [row["relaxed_accuracy"] for row in model.by_row] == [1, 1, 1, 1, 0, 0]
    assert "relaxed_accuracy" not in scored([row_with("Asia")], [generated("Asia")]).totals


def test_a_suffix_follows_every_question_once(trained, tmp_path):
    rows = [{"question": question, "answer": "yes"} for question in ("Say yes.", "Say so.\nBe brief.")]
    found = vf.evaluate(
        trained, write_jsonl(tmp_path / "a.jsonl", rows), suffix="Be brief.", output=tmp_path / "a.json"
    )
    assert [row["question"] for row in found.answers] == ["Say yes.\nBe brief.", "Say so.\nBe brief."]


def test_decisions_are_those_of_choices_and_share_the_image(server, trained, unseen):
    photo, question = unseen.parent / "11.png", "What colour is this?"
    content = [{"type": "input_image", "image_url": image(photo)["image_url"]["url"], "detail": "original"}]
    questions = [
        {"type": "choice", "name": "colour", "instructions": question, "choices": [{"value": c} for c in CHOICES]},
        {"type": "score", "instructions": question, "levels": [{"label": choice} for choice in CHOICES]},
        {"type": "predicate", "instructions": "Say yes."},
        {"type": "choice", "instructions": "Is it?", "choices": [{"value": True}, {"value": False}]},
    ]
    before, create = health(server)["images_encoded"], client(server).decisions.create
    reply = create(model="run", input=[{"role": "user", "content": content}], questions=questions)
    openai.types.Decision.model_validate(reply.to_dict())
    choice, score, predicate, truth = reply.answers
    expected = vf.Predictor(trained, choices=CHOICES)(question, photo)
    assert (choice.name, choice.choice) == ("colour", expected)
    assert {each.value: each.probability for each in choice.probabilities} == pytest.approx(
        expected.probabilities, abs=1e-2
    )
    assert score.score == pytest.approx(sum(n * each.probability for n, each in enumerate(choice.probabilities)))
    assert 0 < predicate.probability < 1 and isinstance(truth.choice, bool)
    assert health(server)["images_encoded"] == before + 1
    assert create(model="base", input="A text.", questions=questions[2:3]).model == "base"
    with pytest.raises(openai.BadRequestError, match="its choices must differ"):
        create(model="run", input="A text.", questions=[questions[0] | {"choices": [{"value": "a"}] * 2}])


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_ends_before_its_stop_text(server, stream):
    ask = asker(server)
    whole = text(ask(model="base"))
    stop = whole[len(whole) // 2 :][:3]
    assert text(ask(model="base", stop=["never said", stop], stream=stream)) == whole[: whole.index(stop)]
    assert ask(model="base", stop=stop).choices[0].finish_reason == "stop"


def test_valid_requests_of_other_clients_are_answered(server):
    ask, content = asker(server), io.BytesIO()
    Image.new("RGB", (40, 30), "red").save(content, "PDF")
    url = "data:application/pdf;base64," + base64.b64encode(content.getvalue()).decode()
    as_file = {"type": "file", "file": {"filename": "a.pdf", "file_data": url}}
    assert text(ask(messages=user(as_file, "What is it?"))) == text(ask(messages=user(image(url=url), "What is it?")))
    neutral = {"top_k": -1, "repetition_penalty": 1.0, "skip_special_tokens": False}
    assert text(ask(tool_choice="none", reasoning_effort="none", verbosity="medium", extra_body=neutral)) == text(ask())
    earlier = {"role": "assistant", "content": "no", "parsed": {"a": 1}}
    tagged, plain = (
        ask(messages=[*user("Hi"), earlier, *user(said)]) for said in ("Is <img>a.png</img> right?", "Is right?")
    )
    assert tagged.usage.prompt_tokens > plain.usage.prompt_tokens


def test_a_named_tool_is_called_with_arguments_that_fit_its_schema(tmp_path):
    model = save_tiny_causal(tmp_path / "model", "llama", max_position_embeddings=4096)
    (model / "chat_template.jinja").write_text(real_template("qwen3"))
    schema = {
        "type": "object",
        "properties": {"a": {"enum": ["red"]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    with vf.Server(model, port=0, api_key=KEY, max_new_tokens=200) as server:
        named = {"type": "function", "function": {"name": "f"}}
        (choice,) = asker(server)(tools=tools, tool_choice=named, parallel_tool_calls=False).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"a": "red"})
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
