"""Scores, against worked examples and a second library."""

import numpy as np
import pytest
from torchmetrics.functional.text import char_error_rate, chrf_score

from vlm_finetune.scores.bootstrap import intervals
from vlm_finetune.scores.tallies import anls, exact_match, leading_scores, ratio, tally_scores


def scores(answers, references):
    return {name: ratio(tally) for name, tally in tally_scores(answers, references).items()}


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        (" No. ", "no"),
        ("X-ray", "x ray"),
        ("red,green", "Red, green!"),
        ("**Yes**", "yes"),
        ("cafe\u0301", "CAFÉ"),
        ("猫。", "猫"),
        ("It is 5.", "it is 5"),
        ('{"b": 1.50, "a": "X"}', '{"a": "x", "b": "1.50"}'),
    ],
)
def test_same_answer(answer, reference):
    assert exact_match(answer, reference)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [("1.5", "15"), ("1.5", "1 5"), ("-5", "5"), (".5", "5"), ("C++", "C"), ("A-", "A"), ("", "?"), ("not red", "red")],
)
def test_different_answer(answer, reference):
    assert not exact_match(answer, reference)


def test_anls_is_one_less_the_edit_share_and_nothing_from_half():
    assert anls("kitten", "Sitting") == pytest.approx(1 - 3 / 7)
    assert (anls("abcd", "abxy"), anls("abcd", "ABCD"), anls("", "a")) == (0, 1, 0)


def test_character_error_rate_and_chrf_agree_with_torchmetrics():
    answers = ["this is the prediction", "there is an other sample"]
    references = ["this is the reference", "there is another one"]
    found = scores(answers, references)
    assert found["cer"] == pytest.approx(char_error_rate(answers, references).item())
    each = [chrf_score([a], [[r]], n_word_order=0).item() for a, r in zip(answers, references, strict=True)]
    assert found["chrf"] == pytest.approx(np.mean(each), abs=1e-3)


def test_json_answers_are_scored_by_field():
    reference = '{"total": "1.50", "shop": {"name": "Oslo"}, "note": null}'
    answers = ['{"total": 1.50, "shop": {"name": "Riga"}}', f"```json\n{reference}\n```", '{"total": "1.50"', "7", "x"]
    found = scores(answers, [reference] * 4 + ["x"])
    assert found["json_valid"] == 1 / 4
    assert (found["field:total"], found["field:shop.name"], found["field:note"]) == (2 / 4, 1 / 4, 1 / 4)
    assert found["json_fields"] == 4 / 12
    assert scores(["{}"], ["12"]).keys() == {"exact_match", "anls", "cer", "chrf"}


@pytest.mark.parametrize(
    ("reference", "first"),
    [
        ("yes", "exact_match"),
        ("A dog runs along a beach.", "chrf"),
        ('{"a": 1}', "json_fields"),
        ("[1]", "exact_match"),
    ],
)
def test_the_leading_score_suits_the_answers(reference, first):
    assert leading_scores([reference] * 3)[0] == first


def test_interval_is_the_binomial_one_and_copies_of_an_image_do_not_narrow_it():
    tally = np.array([(row % 2, 1) for row in range(400)], dtype=float)
    (alone,) = intervals([tally], range(400))
    assert alone == pytest.approx((0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025), abs=0.005)
    assert intervals([np.repeat(tally, 5, axis=0)], np.repeat(range(400), 5).tolist()) == [alone]
    assert intervals([tally], [0] * 400) == [None]
