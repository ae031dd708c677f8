"""Recognises rows whose answers copy the text of an image, and counts the errors in such answers."""

import re
from collections.abc import Callable, Collection, Sequence

from rapidfuzz.distance import Levenshtein

from vlm_finetune.data.row import Row
from vlm_finetune.metrics.references import references_of

LINE_SHAPE = 4
"""An image that is at least this many times as wide as it is high is taken to be a line of text."""
_ASKS_FOR_THE_TEXT = re.compile(
    r"""trans[ck]ri | trascri | (?<![a-z])ocr(?![a-z]) | abschrift | транскри | 转录 | 轉錄 | 文字起こし | 書き起こ
    | 识别.{0,12}文字
    | \b(read|extract|recogni[sz]e|copy|write|output)\ (\w+\ ){0,4}(text|line|handwriting|characters)\b
    | \bconvert\ .{0,40}\b(to|into)\ (\w+\ )?(text|markdown|latex|html|docling|doctags|otsl)\b
    | \bwhat\ (is\ written|does\ (the|this)\ (\w+\ )?(text|line)\ say)""",
    re.IGNORECASE | re.VERBOSE,
)
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
# DocTags writes positions such as <loc_120> with ordinary tokens, so no tokenizer lists them.
_NUMBERED_TAG = re.compile(r"</?[a-z]+_\d+>")
_REMOVED = "\0"


def are_transcriptions(rows: Sequence[Row]) -> bool:
    """Tell whether these rows, whose references are plain text, ask for the text in their images.

    Such a task has one instruction for many rows, and another answer for each. That also holds for captions, so most
    rows must besides show a line of text, or have an instruction that asks for the text.
    """
    questions = {row.question for row in rows}
    answers = {references_of(row)[0] for row in rows}
    has_shared_instruction = len(questions) <= max(1, len(rows) / 2)
    return has_shared_instruction and 2 * len(answers) > len(rows) and 2 * sum(map(_asks_for_text, rows)) > len(rows)


def _asks_for_text(row: Row) -> bool:
    if not row.images:
        return False
    is_line = all(image.width >= LINE_SHAPE * image.height for image in row.images)
    return is_line or any(_ASKS_FOR_THE_TEXT.search(turn.text) for turn in row.prompt)


def error_share(
    answer: str, reference: str, markup: Collection[str], units: Callable[[str], Sequence[str]]
) -> tuple[int, int]:
    """Return the edit distance between two texts and the length of the reference, in characters or in words.

    `units` divides a text into those. The tags in `markup` are left out of both texts, unless the reference has nothing
    else.
    """
    if text := without_markup(reference, markup):
        answer, reference = without_markup(answer, markup), text
    expected = units(reference)
    return Levenshtein.distance(units(answer), expected), len(expected)


def without_markup(text: str, markup: Collection[str]) -> str:
    """Return the text without the tags in `markup`, and without numbered tags such as `<loc_120>`.

    Tags that stand together become one space, or one line break if there was one among them.
    """
    marked = _TAG.sub(lambda tag: _REMOVED if tag[0] in markup or _NUMBERED_TAG.fullmatch(tag[0]) else tag[0], text)
    if marked == text:
        return text

    def separator(gap: re.Match[str]) -> str:
        if _REMOVED not in gap[0]:
            return gap[0]
        return "\n" if "\n" in gap[0] else " "

    return re.sub(rf"[\s{_REMOVED}]+", separator, marked).strip()
