"""The constant answer and the swapped images, and what the closing sentences make of them. No model runs here."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from tests.support.scoring import FRAME, generated, row_with
from vlm_finetune.commands.evaluate.pages.page import evaluation_page
from vlm_finetune.config.model import ModelSettings
from vlm_finetune.data.boxes import Box, Boxes
from vlm_finetune.data.row import ImageFile, ToolCall, VideoFile
from vlm_finetune.metrics.constant import constant_answers
from vlm_finetune.metrics.controls import with_swapped_images
from vlm_finetune.metrics.display import show_conclusion, show_scores
from vlm_finetune.metrics.findings import steps_taken
from vlm_finetune.metrics.outputs import Outputs, PairedOutputs
from vlm_finetune.metrics.references import reply_of
from vlm_finetune.metrics.report import build_report, report_json
from vlm_finetune.metrics.swapping import swapped_answers
from vlm_finetune.metrics.trend import falling_loss

FACTS = {"run": "run", "checkpoint": None, "model": "model", "dataset": "rows.jsonl", "json_schema": None}


def image(name):
    return ImageFile(f"{name}.png", str(name), 512, 32)


def cat(left):
    return Boxes(
        f"cat {left:03} 000 {left + 100:03} 100", "list", (Box("cat", (left, 0, left + 100, 100)),), frame=FRAME
    )


def call(colour):
    return ToolCall("f", json.dumps({"it": colour}))


@pytest.mark.parametrize(
    ("name", "references", "best"),
    [
        ("exact_match", ["red", "red", "red", "No", "no.", "No", "NO"], "No"),
        ("exact_match", [["a", "any"], ["b", "any"], ["c", "any"], "d", "d"], "any"),
        ("cer", ["zzzz", "zzzz", "abcd", "abcx", "abyd", "awcd", "vbcd"], "abcd"),
        (
            "json_fields",
            ['{"a": 1, "b": 5}', '{"a": 1, "b": 6}', '{"a": 3, "b": 2}', '{"a": 4, "b": 2, "c": 0}'],
            '{"a": 1, "b": 2}',
        ),
        (
            "exact_match",
            [call("red"), call("blue"), call("blue"), "no"],
            '{"tool_calls": [{"name": "f", "arguments": {"it": "blue"}}]}',
        ),
        ("map50", [cat(800), cat(800), cat(0), cat(25), cat(50)], cat(25).text),
    ],
)
def test_the_constant_is_the_best_answer_to_the_training_rows_by_the_leading_score(name, references, best):
    answers = constant_answers({7: row_with("something else")}, list(map(row_with, references)), name, frozenset())
    assert reply_of(answers[7]).shown == best


def test_each_question_has_its_own_constant_and_a_new_one_gets_that_of_all_rows():
    training = [row_with("red", question="Colour?")] * 2 + [row_with("yes", question=f"Is it {n}?") for n in range(3)]
    asked = dict(enumerate(row_with("blue", question=text) for text in ("colour", "Is it 1?", "Why?")))
    answers = constant_answers(asked, training, "exact_match", frozenset())
    assert [answers[position].text for position in asked] == ["red", "yes", "yes"]


def what_it_shows(row):
    return generated(" ".join(file.digest for file in row.images))


def swap(rows):
    """The images that each row is shown, and the rows for which an answer was generated."""
    asked, rows = [], dict(enumerate(rows))

    def answer(changed):
        asked.extend(changed)
        return list(map(what_it_shows, changed))

    answers = swapped_answers(rows, {position: what_it_shows(row) for position, row in rows.items()}, answer)
    return {position: answer.text.split() for position, answer in answers.items()}, asked


@pytest.mark.parametrize("count", [2, 3, 30])
@pytest.mark.parametrize("shares_question", [True, False])
def test_swapping_is_a_fixed_derangement_and_generates_only_for_questions_of_their_own(count, shares_question):
    rows = [row_with("x", image(n), question="Why?" if shares_question else f"Why {n}?") for n in range(count)] * 2
    shown, asked = swap(rows)
    assert all(shown[position] != [row.images[0].digest] for position, row in enumerate(rows))
    assert sorted(int(shown[position][0]) for position in range(count)) == list(range(count))
    assert [row.question for row in asked] == ([] if shares_question else [row.question for row in rows])
    assert swap(rows[::-1])[0][0] == shown[len(rows) - 1]


def test_rows_with_several_images_a_video_or_none():
    clips = [VideoFile(f"{name}.mp4", name, 8, 8, times=(0,), seconds=1) for name in "vw"]
    rows = [row_with("x", image("reference"), image(name), question="Same?") for name in "ab"]
    rows += [row_with("x", image("c"), image("d")), row_with("x", image("d"), image("c"))]
    rows += [row_with("x", clip, question=clip.digest) for clip in clips] + [row_with("x")]
    shown, asked = swap(rows)
    assert [shown[0], shown[1], shown[4], shown[5]] == [["reference", "b"], ["reference", "a"], ["w"], ["v"]]
    assert all(len(shown[position]) == 2 and set(shown[position]) <= {"reference", "a", "b"} for position in (2, 3))
    assert (6 in shown, len(asked)) == (False, 4)


def report_of(references, base, tuned, constant, **more):
    rows = [row_with(reference, image(number)) for number, reference in enumerate(references)]

    def outputs(texts):
        return Outputs({n: generated(texts[n % len(texts)]) for n in range(len(rows))}, np.zeros((len(rows), 2)))

    paired = PairedOutputs(rows, outputs(base), outputs(tuned), 16, controls={"constant": outputs([constant])})
    return build_report(with_swapped_images(paired, answer_rows=None), (), **more)


CLASSES = ["red", "red", "blue", "green"] * 10


@pytest.mark.parametrize(
    ("references", "tuned", "names", "words"),
    [
        (
            CLASSES,
            CLASSES,
            [],
            "The tuned model beats the base model, beats the best constant answer and uses its images.",
        ),
        (CLASSES[:12], CLASSES, [], "too few to rule out chance"),
        (
            CLASSES,
            ["red"],
            ["no_better_than_constant", "ignores_images", "one_answer"],
            "'red' in 40 of 40 rows, though it is right in 20",
        ),
        (
            CLASSES,
            CLASSES[:3] + ["red", "red", "blue", "red", "blue"] * 8,
            ["no_better_than_constant", "ignores_images"],
            "--max-image-tokens",
        ),
        (
            CLASSES,
            [*CLASSES[:4], *["red"] * 36],
            ["no_better_than_constant", "ignores_images", "one_answer"],
            "within noise",
        ),
        (["red"] * 40, ["red"], ["no_better_than_constant", "ignores_images"], "too easy"),
    ],
)
def test_the_closing_sentences_name_what_is_wrong(references, tuned, names, words):
    saved = report_json(report_of(references, ["It is hard to say."], tuned, "red"), {})
    assert [finding["name"] for finding in saved["findings"]] == names
    assert words in saved["conclusion"]


@pytest.mark.parametrize(
    ("model", "advises_vision"),
    [
        ({}, True),
        ({"train_connector": True}, True),
        ({"full": True, "freeze_vision": True}, True),
        ({"train_vision_layers": 2}, False),
        ({"train_vision": True}, False),
        ({"full": True}, False),
    ],
)
@pytest.mark.parametrize("is_from_tune", [False, True])
def test_no_step_is_advised_that_the_run_has_taken_or_would_refuse(model, advises_vision, is_from_tune):
    taken = steps_taken(ModelSettings(**model), is_from_tune)
    text = report_of(CLASSES[:12], ["?"], ["red"], "red", taken=taken).conclusion.text
    assert ("--train-vision-layers" in text, "`tune`" in text) == (advises_vision, not is_from_tune)


@pytest.mark.parametrize(("chosen_on", "end"), [(40, "so judge the model on new ones."), (1, "uses its images.")])
def test_praise_on_the_rows_by_which_tune_chose_the_run_says_so(chosen_on, end):
    assert report_of(CLASSES, ["?"], CLASSES, "red", chosen_on=chosen_on).conclusion.text.endswith(end)


def test_one_answer_to_one_of_several_questions_is_named():
    report = report_of(CLASSES, ["?"], CLASSES[:20] + ["red"] * 20, "red")
    rows = [
        replace(row, turns=row_with(row.answer, *row.images, question=f"Half {n // 20}?").turns)
        for n, row in enumerate(report.comparison.rows)
    ]
    findings = build_report(replace(report.comparison, rows=rows), ()).conclusion.findings
    assert findings[-1].text.startswith(
        "The tuned model gives nearly always one answer to 'Half 1?': 'red' in 20 of 20 rows"
    )


def test_a_gain_over_a_rambling_base_model_is_no_success_where_a_constant_does_as_well(capsys):
    lines = [f"line {number:05}" for number in range(100, 140)]
    report = report_of(lines, ["This is a picture of some old print."], ["lime 00177"], "line 00110")
    score = report_json(report, {})["scores"]["cer"]
    assert score["base"] > 1 > score["tuned"] == score["swapped_images"] > score["constant"]
    assert score["interval"][1] < 0 < score["constant_interval"][0]
    assert report.headline.endswith(")") and "(+" in report.headline and "against the constant" in report.headline
    show_scores(report)
    show_conclusion(report)
    page = evaluation_page(report, FACTS, [])
    assert 'class="better">' not in page and 'class="worse">no better than a constant</td>' in page
    assert all(
        "The tuned model is no better than a constant answer: " in text for text in (page, capsys.readouterr().out)
    )


def test_the_pages_table_shows_its_last_column_and_the_constant_comes_first(tab):
    lines = [f"line {number:05}" for number in range(100, 140)]
    paired = report_of(lines, ["This is a picture of some old print."], ["lime 00177"], "line 00110").comparison
    report = build_report(replace(paired, controls=dict(reversed(paired.controls.items()))), ())
    assert report.titles[1:5] == ["Base", "Constant", "Swapped images", "Tuned"]
    tab.set_viewport_size({"width": 1200, "height": 800})
    tab.set_content(evaluation_page(report, FACTS, []))
    assert tab.locator(".wide").first.evaluate("box => box.scrollWidth - box.clientWidth") == 0


def run_of(loss, validations=None, steps=48):
    """Lines of metrics.jsonl under a cosine schedule. `loss` takes the share of all learning that has been done."""
    rates = np.array([1 + math.cos(math.pi * step / steps) for step in range(steps)])
    noise = np.random.RandomState(0).normal(1, 0.01, steps)
    done = rates.cumsum() / rates.sum()
    lines = [{"step": n + 1, "lr": rates[n], "loss": loss(done[n]) * noise[n]} for n in range(steps)]
    for number, value in enumerate(validations or [], 1):
        lines[number * steps // len(validations) - 1]["val_loss"] = value
    return lines


def falling(done):
    return 3 - 2 * done


@pytest.mark.parametrize(
    ("metrics", "scored_loss", "which"),
    [
        (run_of(falling), 1.1, "training"),
        (run_of(falling, [1.1]), 1.1, "training"),
        (run_of(falling), 2.5, None),  # it only learns its rows by heart
        (run_of(falling), None, None),
        (run_of(falling, steps=6), 1.1, None),
        (run_of(lambda done: max(1, 3 - 4 * done)), 1.1, None),
        (run_of(falling, [2, 1.4, 1.2]), 1.2, "validation"),
        (run_of(falling, [2, 1.21, 1.2]), 1.2, None),
        (run_of(falling, [1, 1.4, 1.2]), 1.2, None),
        (run_of(falling, [1, 0.01, 0.005]), 0.005, None),
    ],
)
def test_a_loss_that_was_still_falling(metrics, scored_loss, which):
    found = falling_loss(metrics, scored_loss)
    assert (found and found.split()[1]) == which


def test_a_good_model_that_was_still_improving_is_told_to_train_longer():
    report = report_of(CLASSES, ["?"], ["blue", *CLASSES[1:]], "red", metrics=run_of(falling, [2, 1.4, 1.2]))
    assert report.conclusion.text.endswith(
        "uses its images. It was still improving when training stopped: the validation loss fell from 1.4 to "
        "1.2 after step 32. Try next: more --epochs; `tune`, which searches for better settings."
    )
