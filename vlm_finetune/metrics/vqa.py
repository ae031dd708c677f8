"""VQA accuracy, as the VQA challenge defines it for questions that several annotators have answered."""

import re
from collections.abc import Sequence

from vlm_finetune.metrics.normalising import lower_case

MIN_ANNOTATORS = 3
_VOTES_FOR_FULL_CREDIT = 3

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_ARTICLES = {"a", "an", "the"}
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_CONTRACTED = {
    "n't": "ai are ca could did does do had has have is might must need ought sha should was were wo would",
    "'ve": "could might must not should they we what where who would you",
    "'ll": "how it somebody someone something they what who why you",
    "'re": "there they what why you",
    "'d": "he how it somebody someone something there they where who you",
    "'s": "he how somebody someone that there what when where who why",
    "'clock": "o",
    "'am": "ma",
    "'all": "y",
}
"""By its ending, each contraction that is the same word with or without its apostrophe."""
_CONTRACTIONS = [start + ending for ending, starts in _CONTRACTED.items() for start in starts.split()]
_SPELLINGS = {
    "none": "0",
    **{word: str(number) for number, word in enumerate(_NUMBER_WORDS)},
    **{word.replace("'", ""): word for word in _CONTRACTIONS},
}


def vqa_accuracy(answer: str, annotations: Sequence[str]) -> float:
    """Return a third for each annotator who agrees, up to 1, averaged over leaving out each annotator in turn."""
    wanted = _vqa_form(answer)
    agrees = [_vqa_form(annotation) == wanted for annotation in annotations]
    votes = sum(agrees)
    credits = [min(votes - left_out, _VOTES_FOR_FULL_CREDIT) for left_out in agrees]
    return sum(credits) / (_VOTES_FOR_FULL_CREDIT * len(credits))


def _vqa_form(text: str) -> str:
    """Remove case, punctuation and articles, and write numbers up to ten as digits."""
    original = text = " ".join(lower_case(text).split())
    has_digit_groups = re.search(r"\d,\d", original)
    for sign in _PUNCTUATION:
        is_dropped = has_digit_groups or f"{sign} " in original or f" {sign}" in original
        text = text.replace(sign, "" if is_dropped else " ")
    words = re.sub(r"\.(?!\d)", "", text).split()
    return " ".join(_SPELLINGS.get(word, word) for word in words if word not in _ARTICLES)
