"""Reads multiple-choice records. The question gets a lettered line for each option, and the answer is a letter."""

import re
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from vlm_finetune.data.layouts.cells import Agree, Cells
from vlm_finetune.data.layouts.placing import TAGS
from vlm_finetune.data.layouts.unsupported_keys import refusal
from vlm_finetune.data.layouts.values import is_empty, parsed_if_like, text_of, unpacked
from vlm_finetune.data.row import Text, Turn

LETTERS = ascii_uppercase
ANSWER_KEYS = (
    *("answer", "answer_idx", "answer_index", "answer_key", "answerkey", "answer_letter", "correct_answer"),
    *("correct_choice_idx", "correct_choice", "correct_option", "correct_index", "correct", "gold", "cop", "label"),
)
_LISTS = ("choices", "options", "answer_choices", "answer_options", "multiple_choices", "candidates", "endings")
_ONE_OPTION = re.compile(r"(option|choice|op)_?([a-z]|\d\d?)")
_LABEL = r"[(\[]?{}\s?[.):\]]\s*"
_FORMS = {"from_0": "counts from 0", "from_1": "counts from 1", "text": "is an option's text", "letter": "is a letter"}


def option_keys(cells: Cells) -> list[str]:
    """Return the column that lists all options, or the columns with one option each. Return [] if there are none."""
    unread = cells.unread()
    if name := next((name for name in _LISTS if name in unread), None):
        return [name]
    names = [name for name in unread if _ONE_OPTION.fullmatch(name)]
    if not names and "a" in unread and "b" in unread:
        is_sum = cells.spelled("a").islower() and re.fullmatch(r"[-\d. ]+", f"{unread['a']} {unread['b']}")
        is_lettered = not is_sum or str(cells.peek("answer")).lower() in unread
        names = [name for name in unread if is_lettered and len(name) == 1 and name in "abcdefghij"]
    return sorted(names, key=lambda name: (len(name), name)) if len(names) > 1 else []


def with_options(turns: list[Turn], cells: Cells, keys: list[str], agree: Agree) -> list[Turn]:
    """Add the options to the last question unless it already shows them, and turn the answer into a letter."""
    options = _options(cells, keys)
    position = max(number for number, turn in enumerate(turns) if turn.role == "user")
    asked, last = turns[position], turns[-1]
    shown = zip(LETTERS, options.values(), strict=False)
    is_shown = all(re.search(_LABEL.format(f"(?i:{key})") + re.escape(text), asked.text) for key, text in shown)
    if not is_shown:
        lines = [f"{letter}. {text}" for letter, text in zip(LETTERS, options.values(), strict=False)]
        question = "" if TAGS.sub("", asked.text).strip() else cells.settings.prompt or ""
        *before, end = asked.parts if isinstance(asked.parts[-1], Text) else (*asked.parts, Text(""))
        start = (end.text if isinstance(end, Text) else "") + question
        asked = replace(asked, parts=(*before, Text("\n".join([start, *lines] if start else lines))))
    turns = [*turns[:position], asked, *turns[position + 1 :]]
    # If the question already shows the options, an answer in words stays as its author wrote it.
    if last.role == "assistant" and not (is_shown and not last.text.strip().isdecimal()):
        letter = _letter(last.text.strip(), options, cells, ",".join(keys), agree)
        turns[-1] = replace(last, parts=(*filter(None, [last.reasoning]), Text(letter)))
    return turns


def shown_options(question: str) -> dict[str, str]:
    """Return the options that a question shows on lines of their own, by their letters. They must start at A."""
    options: dict[str, str] = {}
    for letter, text in re.findall(rf"(?m)^ *{_LABEL.format('([A-Z])')}(.+)$", question):
        if letter == "A":
            options = {}
        if LETTERS.index(letter) == len(options):
            options[letter] = text.strip()
    return options if len(options) > 1 else {}


def _options(cells: Cells, keys: list[str]) -> dict[str, str]:
    """Return the options' texts by their labels, which are letters unless the data gives others."""
    value: Any = [cells.take(key) for key in keys]
    if len(keys) == 1:
        value = unpacked(parsed_if_like(value[0], r"[\[{]"), keys[0])
    if isinstance(value, str) and re.match(_LABEL.format("[Aa]"), value):
        value = value.strip().splitlines()
    if isinstance(value, list) and all(
        isinstance(option, dict) and {"label", "text"} <= option.keys() for option in value
    ):
        value = {str(option["label"]): option["text"] for option in value}
    if isinstance(value, list) and len(value) <= len(LETTERS):
        labels = [key.upper()[-1] for key in keys] if len(keys) > 1 and keys[0][-1] == "a" else LETTERS
        value = dict(zip(labels, value, strict=False))
    options = (
        {str(key): option for key, option in value.items() if not is_empty(option)} if isinstance(value, dict) else {}
    )
    has_gap = isinstance(value, dict) and list(value)[: len(options)] != list(options)
    is_plain = all(
        len(key) <= 2 and key.isalnum() and not isinstance(option, dict | list) for key, option in options.items()
    )
    if not 2 <= len(options) <= len(LETTERS) or has_gap or not is_plain:
        raise refusal(f"its {keys[0]} are no list of 2 to 26 options", ",".join(keys), "Write them as a JSON list")
    texts = {key: text_of(option, keys[0]).strip() for key, option in options.items()}
    without_labels = {key: re.sub(rf"(?i)^{_LABEL.format(key)}", "", text) for key, text in texts.items()}
    return (
        without_labels
        if all(without_labels[key] not in (text, "") and key.isalpha() for key, text in texts.items())
        else texts
    )


def _letter(answer: str, options: dict[str, str], cells: Cells, keys: str, agree: Agree) -> str:
    """Return the letter of the option that an answer means. Raise BadRow if it means none, or if that is unclear.

    A number may count from 0 or from 1, or may be an option's text. --choice-answers or the other records decide.
    """
    positions = _interpretations(answer, options)
    given = cells.settings.choice_answers
    if given != "auto":
        positions = {form: position for form, position in positions.items() if form in (given, "letter")}
        positions = {given: positions[given]} if given in positions else positions
    if not positions:
        if re.fullmatch(rf"[A-{LETTERS[len(options) - 1]}]((, ?| )?[A-{LETTERS[len(options) - 1]}])+", answer):
            return answer  # the answer names several correct options
        advice = "Write its letter as the answer"
        raise refusal(f"its answer {answer[:40]!r} is none of its {len(options)} options", keys, advice)
    forms = agree("choices", set(positions))
    if "from_0" in positions or "from_1" in positions:
        numbers = agree("numbered choices", set(positions))
        forms = forms or numbers
    elif not forms:
        forms = set(positions)
    if len({positions[form] for form in forms}) != 1:
        doubt = " or ".join(_FORMS[form] for form in _FORMS if form in forms) or "counts from 0 or counts from 1"
        advice = "Pass --choice-answers " + " or ".join(sorted(forms) or ["from_0", "from_1"])
        raise refusal(f"the file does not show whether an answer among its {keys} {doubt}", keys, advice)
    return LETTERS[positions[forms.pop()]]


def _interpretations(answer: str, options: dict[str, str]) -> dict[str, int]:
    """Return the position of the option that an answer means, for each way in which it can be read."""
    found = {}
    for position, (label, text) in enumerate(options.items()):
        named = rf"[(\[]?{re.escape(label)}[)\]]?[.:]?(\s*{re.escape(text)})?"
        if re.fullmatch(named, answer, re.IGNORECASE) or (label.isdecimal() and answer == LETTERS[position]):
            found["letter"] = position
        if answer == text or (answer.casefold() == text.casefold() and answer not in options.values()):
            found.setdefault("text", position)
    number = re.fullmatch(r"(\d{1,2})(\.0)?", answer)
    if number and not next(iter(options)).isdecimal():
        by_counting = {"from_0": int(number[1]), "from_1": int(number[1]) - 1}
        found |= {form: position for form, position in by_counting.items() if 0 <= position < len(options)}
    return found
