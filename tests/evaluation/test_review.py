"""Reading the mistakes. The answers are written here, so no model runs, and the page is tried in a browser."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.support.browser import assert_fits_a_phone
from tests.support.data import draw
from vlm_finetune.commands.evaluate.pages import row_data
from vlm_finetune.commands.evaluate.pages.page import evaluation_page
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.data.row import Generation, Row, Turn
from vlm_finetune.metrics.display import show_scores
from vlm_finetune.metrics.outputs import Outputs, PairedOutputs
from vlm_finetune.metrics.report import build_report, report_json
from vlm_finetune.metrics.text import loops
from vlm_finetune.utils.html import in_iframe

FACTS = {"run": "run", "checkpoint": None, "model": "model", "dataset": "rows.jsonl", "json_schema": None}


def report_of(cases, trained_on=(), base_answer="maybe", loss=1.0):
    """A case has a `reference` and the tuned `answer`. The base model always gives the same answer."""
    rows, answers = [], {}
    for place, case in enumerate(cases):
        asked = Turn.of("user", *case.get("images", []), case.get("question", f"Question {place}?"))
        turns = asked, Turn.of("assistant", case["reference"])
        rows.append(Row(f"rows.jsonl:{place + 1}", turns, case.get("accepted", ())))
        answers[place] = Generation([], case["answer"], not case.get("cut"), confidence=case.get("confidence", 0.5))
        answers[place] = replace(answers[place], **case.get("details", {}))
    base = dict.fromkeys(answers, Generation([], base_answer, True))
    sides = (Outputs(each, np.tile([loss, 1.0], (len(rows), 1))) for each in (base, answers))
    return build_report(PairedOutputs(rows, *sides, 16), trained_on, with_confidence=True)


def show(tab, report, folder):
    (path := folder / "page.html").write_text(evaluation_page(report, FACTS, []), encoding="utf-8")
    tab.goto(path.as_uri())


def lines_shown(tab):
    return [int(text.split()[0].partition(":")[2]) for text in tab.locator("article dd:last-child").all_text_contents()]


@pytest.mark.parametrize("text", ["no " * 9, "It is" + " the left lung, and" * 3 + " so on.", "!" * 30, "很好" * 12])
def test_a_loop_is_found(text):
    assert loops(text)


@pytest.mark.parametrize("text", ["", "no no no", "1000000000", json.dumps([{"a": [n]} for n in range(30)], indent=12)])
def test_other_answers_do_not_loop(text):
    assert not loops(text)


def test_confusion_matrix_and_accuracy_by_confidence():
    cases = [
        {"reference": "Yes", "answer": "yes.", "confidence": 0.9},
        {"reference": "Yes", "answer": "No", "confidence": 0.2},
        {"reference": "yes", "answer": "I cannot tell", "confidence": 0.2},
        {"reference": "No", "answer": "none", "accepted": ("No", "none"), "confidence": 0.8},
        {"reference": "No", "answer": "no", "confidence": 0.6},
        {"reference": "Axial", "answer": "yes", "confidence": 0.7},
    ]
    found = report_json(report_of(cases), {})
    assert found["confusion"] == {"labels": ["Yes", "No"], "counts": [[1, 1, 1], [0, 2, 0]]}
    kept = [(each["threshold"], each["rows"], each["accuracy"]) for each in found["kept_by_confidence"]]
    assert kept == [(0.9, 1, 1), (0.8, 2, 1), (0.7, 3, 2 / 3), (0.6, 4, 3 / 4), (0.2, 6, 1 / 2)]
    assert (
        report_of([{"reference": f"{n} kg", "answer": "1 kg"} for n in [1, 1, 2, 2, *range(3, 20)]]).confusion is None
    )


def test_conflicts_are_found_by_content(tmp_path):
    one, copy, other = (inspect_image(draw(tmp_path / f"{name}.png", seed)) for name, seed in enumerate([0, 0, 1]))
    labelled = [(one, "yes"), (other, "no"), (copy, "no"), (other, "No.")]
    cases = [{"images": [image], "question": "Is it?", "reference": text, "answer": ""} for image, text in labelled]
    cases += [{"question": "Which?", "reference": text, "accepted": (text, "red"), "answer": ""} for text in "ab"]
    assert report_json(report_of(cases), {})["conflicting_labels"] == [
        [{"row": "rows.jsonl:1", "reference": "yes"}, {"row": "rows.jsonl:3", "reference": "no"}]
    ]


def test_five_thousand_rows_are_paged_searched_and_filtered(tmp_path, tab, monkeypatch):
    for name, value in {"LARGE_IMAGES": 1, "OTHER_PIXELS": 4 * 100**2}.items():
        monkeypatch.setattr(row_data, name, value)
    rng, images = random.Random(0), [inspect_image(draw(tmp_path / f"{n}.png", n, (800, 600))) for n in range(5)]
    cases = [
        {"images": [images[n % 5]], "reference": rng.choice(["yes", "no"]), "answer": rng.choice(["yes", "no"])}
        for n in range(5000)
    ]
    cases[4321] |= {"answer": "ok " * 20, "cut": True}
    show(tab, report_of(cases), tmp_path)
    wrong = [line for line, case in enumerate(cases, 1) if case["answer"] != case["reference"]]
    assert lines_shown(tab) == wrong[:50]
    tab.get_by_role("button", name="Next").last.click()
    assert (lines_shown(tab), tab.locator("output").first.inner_text()) == (wrong[50:100], "51 to 100 of 5,000")
    sizes = tab.evaluate("""() => Promise.all(data.images.map(({address}) => {
        const image = Object.assign(new Image(), {src: address});
        return image.decode().then(() => image.naturalWidth);
    }))""")
    assert sizes == [800, 100, 100, 100, 100]

    tab.fill("[name=search]", "4999? QUESTION")
    assert lines_shown(tab) == [5000]
    tab.get_by_title("Enlarge").click()
    assert tab.locator("dialog img").bounding_box()["width"] > 2 * tab.locator("article img").bounding_box()["width"]
    tab.keyboard.press("Escape")
    tab.click("[name=clear]")
    tab.fill("[name=most]", "50")
    assert tab.locator("output").first.inner_text() == f"1 to 50 of {len(wrong):,}, out of 5,000"
    for kind in ("cut", "loops"):
        tab.select_option("[name=kind]", kind)
        assert lines_shown(tab) == [4322]
    assert tab.locator("article .mark").all_text_contents() == ["cut at the token limit", "loops"]
    tab.click("[name=clear]")
    tab.locator("[title='labelled no, answered yes']:visible").click()
    assert lines_shown(tab) == [line for line in wrong if cases[line - 1]["answer"] == "yes"][:50]


def test_json_answers_show_and_filter_the_fields_that_differ(tab):
    reference = {"shop": {"name": "Aldi"}, "total": "1.50"}
    answers = [{"shop": {"name": "ALDI"}, "total": 1.5}, {"total": "1.50", "tax": "<b>"}, reference]
    report = report_of([{"reference": json.dumps(reference), "answer": json.dumps(each)} for each in answers])
    tab.set_content(in_iframe(evaluation_page(report, FACTS, []), "Evaluation"))  # as in a notebook
    frame = tab.frame_locator("iframe")
    for field, line, cells in [
        ("total", 1, ["total", "1.50", "1.5"]),
        ("shop.name", 2, ["shop.name", "Aldi", "absent", "tax", "absent", "<b>"]),
    ]:
        frame.locator("[name=field]").select_option(label=field)
        assert (lines_shown(frame), frame.locator("article td").all_text_contents()) == ([line], cells)


def test_a_cell_of_the_matrix_shows_the_chosen_models_rows_and_drops_other_filters(tab, tmp_path):
    cases = [{"reference": reference, "answer": answer} for reference, answer in ["aa", "ab", "bb", "bb", "ba"]]
    show(tab, report_of(cases, base_answer="a"), tmp_path)
    cell = tab.locator("[title='labelled b, answered a']:visible")
    tab.fill("[name=search]", "no such words")
    cell.click()
    assert (cell.text_content(), lines_shown(tab)) == ("1", [5])
    tab.select_option("[name=model]", label="Base")
    assert (cell.text_content(), lines_shown(tab)) == ("3", [3, 4, 5])
    assert tab.get_by_role("heading", name="Confusion matrix").text_content().endswith("of the base model")
    cell.click()
    assert len(lines_shown(tab)) == 5


def test_a_bound_keeps_the_rows_that_show_it_and_belongs_to_one_score(tab, tmp_path):
    cases = [{"reference": "abcdefghijklm", "answer": answer} for answer in ("abcdefghi", "abcdefghijklm")]
    show(tab, report_of(cases, loss=0.00246), tmp_path)
    tab.select_option("[name=score]", label="ANLS")
    assert "ANLS 69.2% · Loss 0.002 " in tab.locator("article").first.text_content()
    tab.fill("[name=most]", "69.2")
    assert lines_shown(tab) == [1]
    tab.select_option("[name=score]", label="Loss")
    assert (tab.input_value("[name=most]"), len(lines_shown(tab))) == ("", 2)


def test_each_threshold_lists_the_rows_that_it_does_not_keep(tab, tmp_path):
    cases = [
        {
            "reference": '{"a": "x"}',
            "answer": json.dumps({"a": "x" if n > 4 else "z"}),
            "confidence": 1 - 0.0004 * (n + 1),
            "details": {"field_confidence": {"a": n / 20}},
        }
        for n in range(20)
    ]
    cases[19] |= {"answer": "{}", "details": {}}
    show(tab, report := report_of(cases), tmp_path)
    *levels, field = tab.get_by_role("button", name="Rows below").all()
    for button, kept in zip(levels, report.kept, strict=True):
        button.click()
        assert lines_shown(tab) == list(range(20, kept.rows, -1))
    field.click()
    assert lines_shown(tab) == [20, 1, 2, 3, 4, 5]  # a value that is missing is never accepted
    assert tab.locator("article").last.locator(".meters span").all_text_contents()[1:] == ["✗ a", "0.2"]
    assert "Confidence 0.9996" in tab.locator("article").nth(1).text_content()
    assert_fits_a_phone(tab)


def test_a_row_shows_its_most_probable_choices_in_order(tab, tmp_path):
    probabilities = {"1": 0.01, "2": 0.5, "<b>": 0.3, "4": 0.1, "5": 0.06, "6": 0.03}
    show(tab, report_of([{"reference": "2", "answer": "2", "details": {"probabilities": probabilities}}]), tmp_path)
    assert " ".join(tab.locator(".meters span").all_text_contents()[1:]) == "2 0.5 <b> 0.3 4 0.1 5 0.06 6 0.03"


def test_the_link_to_an_image_opens_from_a_file_and_over_http(tab, tmp_path):
    image = inspect_image(draw(tmp_path / "a.png", 0, (80, 60)))
    show(tab, report_of([{"images": [image], "reference": "yes", "answer": "no"}]), tmp_path)
    tab.route("http://127.0.0.1/page.html", lambda route: route.fulfill(path=tmp_path / "page.html"))
    for address in (tab.url, "http://127.0.0.1/page.html"):
        tab.goto(address)
        tab.get_by_title("Enlarge").click()
        with tab.expect_popup() as opened:
            tab.locator("dialog a").click()
        assert opened.value.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 80


def test_a_dataset_of_prompts_that_nothing_scores_gets_no_table():
    asked, answered = Turn.of("user", "Is it?"), Turn.of("assistant", "yes")
    rows = [Row("a:1", (asked, answered), dataset="labelled"), Row("b:1", (asked,), dataset="prompts")]
    outputs = Outputs(dict.fromkeys(range(2), Generation([], "yes", True)), np.array([[1.0, 1.0], [0.0, 0.0]]))
    show_scores(report := build_report(PairedOutputs(rows, outputs, outputs, 16), ()))
    assert (list(report.datasets), list(report.tuned.answered)) == (["labelled"], [0, 1])
