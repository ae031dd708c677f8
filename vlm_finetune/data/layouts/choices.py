"""Multiple choice: a lettered line for each option, and the letter as the answer."""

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
    """The column with all options, or the columns with one each."""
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
    options = _options(cells, keys)
    place = max(number for number, turn in enumerate(turns) if turn.role == "user")
    asked, last = turns[place], turns[-1]
    shown = zip(LETTERS, options.values(), strict=False)
    is_shown = all(re.search(_LABEL.format(f"(?i:{key})") + re.escape(text), asked.text) for key, text in shown)
    if not is_shown:
        lines = [f"{letter}. {text}" for letter, text in zip(LETTERS, options.values(), strict=False)]
        question = "" if TAGS.sub("", asked.text).strip() else cells.settings.prompt or ""
        *before, end = asked.parts if isinstance(asked.parts[-1], Text) else (*asked.parts, Text(""))
        start = (end.text if isinstance(end, Text) else "") + question
        asked = replace(asked, parts=(*before, Text("\n".join([start, *lines] if start else lines))))
    turns = [*turns[:place], asked, *turns[place + 1 :]]
    # Under options that the question already shows, an answer in words is as its author wants it.
    if last.role == "assistant" and not (is_shown and not last.text.strip().isdecimal()):
        letter = _letter(last.text.strip(), options, cells, ",".join(keys), agree)
        turns[-1] = replace(last, parts=(*filter(None, [last.reasoning]), Text(letter)))
    return turns


def _options(cells: Cells, keys: list[str]) -> dict[str, str]:
    """Each under the label that the data gives it, or else under its letter."""
    value: Any = [cells.take(key) for key in keys]
    if len(keys) == 1:
        value = unpacked(parsed_if_like(value[0], r"[\[{]"), keys[0])
    if isinstance(value, str) and re.match(_LABEL.format("[Aa]"), value):
        value = value.strip().splitlines()
    if isinstance(value, list) and all(isinstance(each, dict) and {"label", "text"} <= each.keys() for each in value):
        value = {str(each["label"]): each["text"] for each in value}
    if isinstance(value, list) and len(value) <= len(LETTERS):
        labels = [key.upper()[-1] for key in keys] if len(keys) > 1 and keys[0][-1] == "a" else LETTERS
        value = dict(zip(labels, value, strict=False))
    options = {str(key): each for key, each in value.items() if not is_empty(each)} if isinstance(value, dict) else {}
    has_gap = isinstance(value, dict) and list(value)[: len(options)] != list(options)
    is_plain = all(
        len(key) <= 2 and key.isalnum() and not isinstance(each, dict | list) for key, each in options.items()
    )
    if not 2 <= len(options) <= len(LETTERS) or has_gap or not is_plain:
        raise refusal(f"its {keys[0]} are no list of 2 to 26 options", ",".join(keys), "Write them as a JSON list")
    texts = {key: text_of(each, keys[0]).strip() for key, each in options.items()}
    bare = {key: re.sub(rf"(?i)^{_LABEL.format(key)}", "", text) for key, text in texts.items()}
    return bare if all(bare[key] not in (text, "") and key.isalpha() for key, text in texts.items()) else texts


def _letter(answer: str, options: dict[str, str], cells: Cells, keys: str, agree: Agree) -> str:
    readings = _readings(answer, options)
    if (given := cells.settings.choice_answers) != "auto":
        readings = {form: place for form, place in readings.items() if form in (given, "letter")}
        readings = {given: readings[given]} if given in readings else readings
    if not readings:
        if re.fullmatch(rf"[A-{LETTERS[len(options) - 1]}]((, ?| )?[A-{LETTERS[len(options) - 1]}])+", answer):
            return answer  # several are right
        mend = "Write its letter as the answer"
        raise refusal(f"its answer {answer[:40]!r} is none of its {len(options)} options", keys, mend)
    forms = agree("choices", set(readings))
    if "from_0" in readings or "from_1" in readings:
        numbers = agree("numbered choices", set(readings))
        forms = forms or numbers
    elif not forms:
        forms = set(readings)
    if len({readings[form] for form in forms}) != 1:
        doubt = " or ".join(_FORMS[form] for form in _FORMS if form in forms) or "counts from 0 or counts from 1"
        mend = "Pass --choice-answers " + " or ".join(sorted(forms) or ["from_0", "from_1"])
        raise refusal(f"the file does not show whether an answer among its {keys} {doubt}", keys, mend)
    return LETTERS[readings[forms.pop()]]


def _readings(answer: str, options: dict[str, str]) -> dict[str, int]:
    """The option that the answer means, in each way that it can be read."""
    found = {}
    for place, (label, text) in enumerate(options.items()):
        named = rf"[(\[]?{re.escape(label)}[)\]]?[.:]?(\s*{re.escape(text)})?"
        if re.fullmatch(named, answer, re.IGNORECASE) or (label.isdecimal() and answer == LETTERS[place]):
            found["letter"] = place
        if answer == text or (answer.casefold() == text.casefold() and answer not in options.values()):
            found.setdefault("text", place)
    if (number := re.fullmatch(r"(\d{1,2})(\.0)?", answer)) and not next(iter(options)).isdecimal():
        places = {"from_0": int(number[1]), "from_1": int(number[1]) - 1}
        found |= {form: place for form, place in places.items() if 0 <= place < len(options)}
    return found
