"""When a difference gets an interval and a verdict, and how each output says so. No model runs here."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.support.scoring import FRAME, generated, row_with
from vlm_finetune.commands.compare.display import show_comparison
from vlm_finetune.commands.compare.ranking import ComparedRun, RunComparison, comparison_json
from vlm_finetune.commands.evaluate.pages.page import evaluation_page
from vlm_finetune.data.boxes import Box, Boxes
from vlm_finetune.data.row import ImageFile
from vlm_finetune.metrics.display import CUT_MARK, show_answers, show_labels, show_scores
from vlm_finetune.metrics.intervals import MIN_GROUPS
from vlm_finetune.metrics.outputs import Outputs, PairedOutputs
from vlm_finetune.metrics.report import build_report, report_json
from vlm_finetune.utils.terminal import console

FACTS = {"run": "run", "checkpoint": None, "model": "model", "dataset": "rows.jsonl", "json_schema": None}


def questions(count, reference="yes", **fields):
    return [row_with(reference, question=f"Question {number}?", **fields) for number in range(count)]


def report_of(rows, base, tuned, finished=True):
    """`base` and `tuned` are the answers, which repeat until each row has one."""

    def outputs(texts):
        answers = {position: generated(texts[position % len(texts)], finished) for position in range(len(rows))}
        return Outputs(answers, np.zeros((len(rows), 2)), doubts=dict.fromkeys(answers, 0.5))

    return build_report(PairedOutputs(rows, outputs(base), outputs(tuned), 16), ())


def comparison_of(report):
    runs = [ComparedRun(name, FACTS, model, None, []) for name, model in (("a", report.base), ("b", report.tuned))]
    return RunComparison(runs, {}, "rows.jsonl", 16, False)


def printed(capsys):
    return " ".join(" ".join(capsys.readouterr()).split())


@pytest.mark.parametrize("count", [2, MIN_GROUPS - 1])
def test_few_groups_get_no_interval_and_no_verdict_in_any_output(count, capsys):
    report = report_of(questions(count) * 30, ["no"], ["yes"])
    score = report_json(report, {})["scores"]["exact_match"]
    expected = {"base": 0, "tuned": 1, "difference": 1, "interval": None, "tuned_interval": None, "groups": count}
    assert expected.items() <= score.items()
    assert comparison_json(comparison_of(report))["pairs"][0]["scores"]["exact_match"]["verdict"] == "no interval"
    page = evaluation_page(report, FACTS, [])
    assert set(re.findall(r'<td data-title="Result" class="([^"]+)">', page)) == {"no interval"}
    show_scores(report)
    of_evaluate = printed(capsys)
    show_comparison(comparison_of(report))
    of_compare = printed(capsys)
    for text in (page, of_evaluate, of_compare):
        assert f"only {count} independent groups, and {MIN_GROUPS} are needed" in text
    assert not re.search("noise|better", of_evaluate + of_compare)


@pytest.mark.parametrize(
    ("tuned", "verdict"), [(["yes"], "better"), (["no"], "worse"), (["no", "yes"], "within noise")]
)
def test_enough_groups_get_a_verdict(tuned, verdict):
    report = report_of(questions(MIN_GROUPS), ["yes", "no"], tuned)
    low, high = report.scores[0].interval
    assert low < report.scores[0].difference < high and report.interval_note is None
    comparison = comparison_of(report)
    assert comparison_json(comparison)["pairs"][0]["scores"]["exact_match"]["verdict"] == verdict
    assert f"which is {verdict}." in comparison.conclusions[0]


def test_rows_are_grouped_by_all_their_images_or_by_their_group():
    def image(name):
        return ImageFile(f"{name}.png", str(name), 8, 8)

    rows = [row_with("yes", image("reference"), image(number)) for number in range(MIN_GROUPS)]
    assert report_of(rows, ["no"], ["yes"]).scores[0].verdict == "better"
    rows = [replace(row, group=str(number % 3)) for number, row in enumerate(rows)]
    assert report_of(rows, ["no"], ["yes"]).scores[0].groups == 3


@pytest.mark.parametrize(("count", "verdict"), [(2, "no interval"), (MIN_GROUPS, "better")])
def test_each_score_counts_only_the_groups_that_it_applies_to(count, verdict):
    boxes = Boxes("cat", "list", (Box("cat", (0, 0, 100, 100)),), frame=FRAME)
    rows = questions(count, boxes) + questions(2 * MIN_GROUPS, "cat 000 000 100 100")
    verdicts = {score.name: score.verdict for score in report_of(rows, ["no"], ["cat 000 000 100 100"]).scores}
    assert [verdicts[name] for name in ("exact_match", "map50", "box_f1")] == ["better", verdict, verdict]


def test_compare_counts_the_rows_whose_leading_score_moved():
    reference = {"a": 1, "b": 2, "c": 3}
    one_right, two_right = (json.dumps(reference | wrong) for wrong in ({"b": 0, "c": 0}, {"c": 0}))
    report = report_of(questions(MIN_GROUPS, json.dumps(reference)), [one_right], [two_right] * 19 + ["{}"])
    comparison = comparison_of(report)
    assert comparison.conclusions[0].endswith("which is better. By Field F1, 19 rows got better, and 1 worse.")
    (pair,) = comparison_json(comparison)["pairs"]
    assert [pair[key] for key in ("became_right", "got_better", "got_worse")] == [0, 19, 1]


def test_a_cut_answer_is_marked_wherever_it_is_shown(capsys, monkeypatch):
    monkeypatch.setattr(console, "width", 200)  # so that no table wraps its cells
    rows = questions(1, dataset="first")
    report = replace(report_of(rows, ["ye"], ["no"], finished=False), seen=[True])
    for show, answers in [
        (lambda: show_answers(report, 1), ["ye", "no"]),
        (lambda: show_labels(report), ['"no"']),
        (lambda: show_comparison(comparison_of(report)), ["ye", "no"]),
    ]:
        show()
        text = printed(capsys)
        assert all(f"{answer} {CUT_MARK}" in text for answer in answers)
    saved = report_json(report, {})
    assert saved["suspect_labels"][0]["tuned_cut"] is True
    assert saved["datasets"]["first"]["answers_cut"] == {"base": 1, "tuned": 1}
