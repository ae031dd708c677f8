"""Which rows count as transcriptions, and what their error rates leave out. No model runs here."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.support.scoring import generated, row_with
from vlm_finetune.commands.compare.compare import _with_same_markup
from vlm_finetune.commands.compare.ranking import ComparedRun
from vlm_finetune.data.row import ImageFile, Row, Turn
from vlm_finetune.metrics.leading import leading_score
from vlm_finetune.metrics.outputs import Outputs, Scored
from vlm_finetune.metrics.score import score_answers

LINE, PAGE = (512, 30), (600, 800)
SENTENCES = [f"and then {number} of them went home" for number in range(6)]
DOCTAGS = frozenset(["<doctag>", "</doctag>", "<text>", "</text>", "<ecel>", "\n\n"])


@pytest.mark.parametrize(
    ("question", "size", "answers", "name"),
    [
        ("Transcribe this page.", PAGE, SENTENCES, "cer"),
        ("Convert this page to docling.", PAGE, SENTENCES, "cer"),
        ("Read all the text.", PAGE, ["one", "two", "three"], "cer"),
        ("Mitä tässä lukee?", LINE, SENTENCES, "cer"),
        ("Describe this picture of a democracy.", PAGE, SENTENCES, "chrf"),
        ("Transcribe this.", None, SENTENCES, "chrf"),
        ("Which script is this?", LINE, ["Latin", "Greek"] * 3, "exact_match"),
        ("Read the text, and answer question {}.", PAGE, ["one", "two", "three"], "exact_match"),
        ("Extract the text.", PAGE, [json.dumps({"total": text}) for text in SENTENCES], "json_fields"),
    ],
)
def test_only_transcriptions_lead_with_the_character_error_rate(question, size, answers, name):
    images = [ImageFile("a.png", "a", *size)] if size else []
    rows = [row_with(answer, *images, question=question.format(number)) for number, answer in enumerate(answers)]
    assert leading_score(rows) == (name, "min" if name == "cer" else "max")
    leading = score_answers(rows, dict.fromkeys(range(len(rows)), generated(""))).leading
    assert (leading == ["cer", "wer"]) == (name == "cer")


def test_plain_text_is_ranked_by_its_loss():
    assert leading_score([Row("a.txt", (Turn.of("document", "Once upon a time"),))]) == ("loss", "min")


@pytest.mark.parametrize(
    ("answer", "reference", "cer", "wer"),
    [
        ("<doctag><text><loc_0><loc_500>ab cd</text>\n</doctag>", "ab cd", 0, 0),
        ("<text>ab</text>\n<text>cd</text>", "ab\ncd", 0, 0),
        ("<doctag><text></text></doctag>", "<doctag><text>ab cd</text></doctag>", 1, 1),
        ("ab cx", "<text>ab cd</text>", 1 / 5, 1 / 2),
        ("a <b>", "a", 4, 1),
        ("<text>", "<ecel>", 4 / 6, 1),
        ("北京大字", "北京大学", 1 / 4, 1 / 4),
    ],
)
def test_error_rates_leave_out_the_models_own_tags(answer, reference, cer, wer):
    totals = score_answers([row_with(reference)], {0: replace(generated(answer), markup=DOCTAGS)}).totals
    assert (totals["cer"], totals["wer"], totals["exact_match"]) == (cer, wer, 0)


def test_compared_runs_get_the_same_error_rate_for_the_same_answer_whatever_their_tokenizers():
    def run_with(markup):
        outputs = Outputs({0: replace(generated("abcx"), markup=markup)}, np.zeros((1, 2)))
        return ComparedRun("run", {}, Scored.of([row_with("<text>abcd</text>")], outputs), None, [])

    runs = _with_same_markup([run_with(DOCTAGS), run_with(frozenset())])
    assert [run.scored.totals["cer"] for run in runs] == [1 / 4, 1 / 4]
