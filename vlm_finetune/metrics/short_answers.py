"""Compares short answers as the usual benchmarks do: numbers within a tolerance, and options by their letter."""

import re

from vlm_finetune.data.layouts.choices import shown_options
from vlm_finetune.metrics.text import normalised

NUMBER_TOLERANCE = 0.05
_NUMBER = re.compile(r"[$€£]?(?P<digits>[-+]?(?:\d{1,3}(?:,\d{3})+|\d*)\.?\d*) ?%?")
_LETTER_FORMS = (
    r"\A\W*([A-Za-z])\W*\Z",  # b, or (B).
    r"\A\W*([A-Z])[.):\]]",  # B. red
    r"(?i:answer|option|choice)(?: is)?\W+([A-Z])\b(?! [a-z])",  # The answer is B, but not: The answer is A dog
)


def number_in(text: str) -> float | None:
    """Return the number that the whole text is, or None. A sign for a currency or for percent is ignored."""
    found = _NUMBER.fullmatch(text.strip().removesuffix("."))
    try:
        return float(found["digits"].replace(",", "")) if found else None
    except ValueError:
        return None


def is_near(answer: str, reference: str) -> bool:
    """Tell whether the answer is a number within 5% of the reference, as in ChartQA (Masry et al. 2022)."""
    found, expected = number_in(answer), number_in(reference)
    return found is not None and expected is not None and abs(found - expected) <= NUMBER_TOLERANCE * abs(expected)


def class_of(answer: str, question: str) -> str:
    """Return one form for all the ways to name a choice: its option's letter if it has one, or else its plain text."""
    return letter_in(answer, shown_options(question)) or normalised(answer)


def letter_in(answer: str, options: dict[str, str]) -> str | None:
    """Return the letter of the option that an answer names, by its letter or by its whole text."""
    by_text = [letter for letter, text in options.items() if normalised(text) == normalised(answer)]
    by_letter = [found[1].upper() for form in _LETTER_FORMS if (found := re.search(form, answer))]
    return next((letter for letter in (*by_letter, *by_text) if letter in options), None)
