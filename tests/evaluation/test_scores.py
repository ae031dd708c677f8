"""Scores, against worked examples and a second library."""

import json
import unicodedata

import numpy as np
import pytest
from torchmetrics.functional.text import char_error_rate, chrf_score, word_error_rate

from tests.support.scoring import scores_for
from vlm_finetune.data.row import ToolCall
from vlm_finetune.metrics.intervals import percentile_interval, resampled_weights
from vlm_finetune.metrics.score import exact_match
from vlm_finetune.metrics.text import anls


def scores(answers, references):
    return scores_for(answers, references).totals


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        (" No. ", "no"),
        ("X-ray", "x ray"),
        ("red,green", "Red, green!"),
        ("**Yes**", "yes"),
        ("cafe\u0301", "CAFÉ"),
        ("猫。", "猫"),
        ("\ufb01sh", "Fish"),
        ("5 \u00b5g", "5 \u03bcg"),
        ("GRO\u1e9e", "groß"),
        ("It is 5.", "it is 5"),
        ("Yes!", '"yes."'),
        ("(B)", "b"),
        ("**Answer:** No", "answer: no"),
        ("It\u2019s a dog; it runs.", "it's a dog, it runs"),
        ("May 5, 2020", "may 5 2020"),
        ("No.5 High St.", "NO 5 HIGH ST"),
        ("N/A", "n/a"),
        ("T2-weighted", "t2 weighted"),
        ("AT&T", "at&t"),
        ("iPhone", "iphone"),
        ("5 KG at 3 PM", "5 kg at 3 pm"),
        ("Two 5 mW lasers.", "two 5 mW lasers"),
        ("\uff11\uff12", "12"),
        ("\u22125", "-5"),
        ("你好\uff0c世界\uff01", "你好世界"),
        ("Η γάτα", "η γάτα"),  # noqa: RUF001
        ("The root is x^2.", "the root is  x^2"),
        ("`f(x, y)`", "f(x,y)"),
        ('{"b": 1.50, "a": "X"}', '{"a": "x", "b": "1.50"}'),
    ],
)
def test_same_answer(answer, reference):
    assert exact_match(answer, reference)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        *[("1.5", "15"), ("1.5", "1 5"), ("1,5", "1.5"), ("-5", "5"), (".5", "5"), ("(5)", "5"), ("5%", "5")],
        *[
            ("0.3...", "0.3"),
            ("1½", "11/2"),
            ("10²", "102"),
            ("3 : 4", "3 4"),
            ("1, 2; 3", "1; 2, 3"),
            ("1, 234", "1,234"),
        ],
        *[("n", "n!"), ("5!", "5"), ("(n+1)!", "(n+1)"), ("f(x)", "f'(x)"), ("y'", "y"), ("y''", "y'"), ("z*", "z")],
        *[
            ("a*b", "a-b"),
            ("a-b", "a b"),
            ("A-b", "a-b"),
            ("ab*cd", "ab-cd"),
            ("(a + b) * c", "a + b * c"),
            ("|x|", "x"),
        ],
        *[("(1,2)", "[1,2]"), ("[0, 1)", "[0, 1]"), ("{a, b}", "(a, b)"), ("(a, b)", "(a; b)"), ("x^{2}y", "x^{2y}")],
        *[("x^2", "X^2"), ("x²", "x2"), ("X + 1", "x + 1"), ("Δt", "δt"), (r"\Pi", r"\pi"), ("F(x)", "f(x)")],
        *[("run()", "run"), ("a[0]", "a(0)"), ("x = 'a'", "x = a"), ("!done", "done"), ("a != b", "a = b")],
        *[("os.path", "os path"), ("getName", "getname"), ("x = True", "x = true"), ("C++", "C"), ("A-", "A")],
        *[("if a:\n  b\n  c", "if a:\n  b\nc"), ("5 mW", "5 MW"), ("8Gb", "8GB"), ("mA", "MA"), ("5'", '5"')],
        *[("2x", "2X"), ("$x$", "$X$"), ("a;b", "a,b"), ("i++;", "i++"), ("ls -a", "ls -A"), ("5 µM", "5 µm")],
        *[("3 nm", "3 Nm"), ("$5", "€5"), ("", "?"), ("not red", "red"), ("<loc_1>cat", "cat")],
        *[("daß", "dass"), ("Maße", "MASSE"), ("\u017fo", "so"), ("i\ufb05", "ist")],
    ],
)
def test_different_answer(answer, reference):
    assert not exact_match(answer, reference)
    assert scores([json.dumps({"a": answer})], [json.dumps({"a": reference})])["json_fields"] == 0


def test_a_row_takes_the_best_of_each_score_and_weighs_the_same_for_any_answer():
    references = [["ab", "wxyz"], ["yes"]]
    assert scores(["wxyz", "yes"], references) == {"exact_match": 1, "anls": 1, "cer": 0, "wer": 0, "chrf": 1}
    near = scores(["wxya", "yes"], references)
    assert (near["exact_match"], near["anls"], near["cer"]) == (0.5, (0.75 + 1) / 2, (3 * 0.25) / (3 + 3))
    assert [scores_for([each], references[:1]).tallies["cer"][0, 1] for each in ("ab", "wxyz")] == [3, 3]
    fields = scores(['{"a": 1, "b": 4}'], [['{"a": 1, "b": 2}', '{"a": 3, "b": 4}']])
    assert (fields["exact_match"], fields["json_fields"], fields["field:a"], fields["field:b"]) == (0, 0.5, 1, 1)


def test_anls_is_one_less_the_edit_share_and_nothing_from_half():
    assert anls("kitten", "Sitting") == pytest.approx(1 - 3 / 7)
    assert (anls("abcd", "abxy"), anls("abcd", "ABCD"), anls("", "a")) == (0, 1, 0)


def test_error_rates_and_chrf_agree_with_torchmetrics():
    answers = ["this is the prediction", "there is an other sample"]
    references = ["this is the reference", "there is another one"]
    found = scores(answers, references)
    assert found["cer"] == pytest.approx(char_error_rate(answers, references).item())
    assert found["wer"] == pytest.approx(word_error_rate(answers, references).item())
    each = [chrf_score([a], [[r]], n_word_order=0).item() for a, r in zip(answers, references, strict=True)]
    assert found["chrf"] == pytest.approx(np.mean(each), abs=1e-3)


def test_json_answers_are_scored_by_field():
    reference = '{"total": "1.50", "shop": {"name": "Oslo"}, "note": null}'
    answers = ['{"total": 1.50, "shop": {"name": "Riga"}}', f"```json\n{reference}\n```", '{"total": "1.50"', "7", "x"]
    found = scores(answers, [reference] * 4 + ["x"])
    assert found["json_valid"] == 1 / 4
    assert (found["field:total"], found["field:shop.name"], found["field:note"]) == (2 / 4, 1 / 4, 1 / 4)
    assert found["json_fields"] == 2 * 4 / (12 + 5)
    assert scores(["{}"], ["12"]).keys() == {"exact_match", "relaxed_accuracy", "anls", "cer", "wer", "chrf"}


@pytest.mark.parametrize(
    ("reference", "first"),
    [
        ("yes", "exact_match"),
        ("A dog runs along a beach.", "chrf"),
        ('{"a": 1}', "json_fields"),
        ("[1]", "exact_match"),
        ('[{"a": 1}]', "json_fields"),
        ("一只小狗正沿着海边的沙滩奔跑。", "chrf"),
        ("犬が海辺の砂浜を走っています。", "chrf"),
        ("สุนัขตัวหนึ่งกำลังวิ่งอยู่บนชายหาด", "chrf"),
        ("北京大学", "exact_match"),
        ("エレベーター", "exact_match"),
        ("สีแดง", "exact_match"),
    ],
)
def test_the_leading_score_suits_the_answers(reference, first):
    assert scores_for([""] * 3, [reference] * 3).leading[0] == first


@pytest.mark.parametrize(
    "reference", ["Grüße aus Köln", '{"Größe": "Köln"}', ToolCall("grüße", '{"Größe": ["Köln"]}')], ids=str
)
def test_unicode_normal_forms_agree_in_every_score(reference):
    def decomposed(text):
        return unicodedata.normalize("NFD", text)

    is_text = isinstance(reference, str)
    other = decomposed(reference) if is_text else ToolCall(decomposed(reference.name), decomposed(reference.arguments))
    perfect = scores([reference], [reference])
    assert other != reference and perfect["exact_match"] == 1
    assert scores([other], [reference]) == scores([reference], [other]) == perfect


TEA, JAM = {"name": "tea", "price": 2}, {"name": "jam", "price": 3}


@pytest.mark.parametrize(
    ("found", "reference", "f1"),
    [
        ({"a": 1, "b": 2, "c": 3}, {"a": 1}, 2 / 4),
        ({"a": 1}, {"a": 1, "b": 2, "c": 3}, 2 / 4),
        ({"items": [TEA, JAM | {"price": 9}]}, {"items": [TEA, JAM]}, 6 / 8),
        ({"items": [JAM]}, {"items": [TEA, JAM]}, 4 / 6),
        ([JAM, TEA], [TEA, JAM], 1),
        ([TEA | {"price": 3}, JAM | {"price": 2}], [TEA, JAM], 4 / 8),
        ([TEA, TEA, TEA], [TEA], 4 / 8),
        ({"items": [], "note": None}, {"items": [], "note": None}, 1),
        ({"items": [TEA]}, {"items": []}, 0),
    ],
)
def test_json_fields_is_an_f1_over_leaves(found, reference, f1):
    assert scores([json.dumps(found)], [json.dumps(reference)])["json_fields"] == pytest.approx(f1)


@pytest.mark.parametrize(("votes", "accuracy"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy_of_ten_annotators(votes, accuracy):
    assert scores(["Yes."], [["yes"] * votes + ["no"] * (10 - votes)])["vqa_accuracy"] == pytest.approx(accuracy)


@pytest.mark.parametrize(
    ("found", "listed", "accuracy"),
    [
        *[("Two", "2", 1), ("a cat", "cat", 1), ("dont know", "don't know", 1), ("1,000", "1000", 1)],
        *[("black/white", "black white", 1), ("1.5", "15", 0), ("cats", "cat", 0), ("were", "we're", 0)],
    ],
)
def test_vqa_accuracy_normalises_as_the_challenge_does(found, listed, accuracy):
    assert scores([found], [[listed] * 10])["vqa_accuracy"] == accuracy


def test_vqa_accuracy_leads_only_where_annotators_voted_on_short_answers():
    def leading(*references):
        return scores_for([""] * len(references), references).leading[0]

    votes, caption = ["red", "red", "pink"], "A dog runs along a beach."
    assert leading(votes, votes, "blue") == "vqa_accuracy"
    assert leading(votes, "red", "blue") == leading(["NYC", "New York", "N.Y."]) == "exact_match"
    assert leading([caption] * 3) == "chrf"
    assert "vqa_accuracy" not in scores(["red"], [["red", "red"]])


def test_interval_is_the_binomial_one_and_copies_of_an_image_do_not_narrow_it():
    def interval(values, groups):
        draws = [np.average(values, weights=weights) for weights in resampled_weights(groups)]
        return percentile_interval(np.array(draws), len(set(groups)))

    values, groups = np.arange(400) % 2, [str(row) for row in range(400)]
    alone = interval(values, groups)
    assert alone == pytest.approx((0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025), abs=0.005)
    assert interval(np.tile(values, 5), groups * 5) == interval(values[::-1], groups[::-1]) == alone
    assert interval(values, ["one"] * 400) is None
