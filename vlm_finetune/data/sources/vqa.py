"""Joins a file of questions with a file of their answers, as VQAv2 and OK-VQA store them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm_finetune.data.column_names import ANSWERS, IMAGES, QUESTIONS
from vlm_finetune.data.row import BadRow
from vlm_finetune.data.sources.base import Record

_ASKING, _ANSWERING = {"questions", "question"}, {"annotations", "annotation", "answers", "answer"}
_KEYS = ("question_id", "questionId", "qid", "id")


def pair_of(path: Path) -> tuple[Path, Path] | None:
    """Return the questions file and the answers file if `path` is one of such a pair, or else None.

    The two names must differ only in a word such as `questions` or `annotations`.
    """
    words = _words(path)
    is_asking = bool(words & _ASKING)
    if is_asking == bool(words & _ANSWERING):
        return None
    kinds, wanted = _ASKING | _ANSWERING | {"openended"}, _ANSWERING if is_asking else _ASKING
    siblings = (other for other in path.parent.glob(f"*{path.suffix}") if other != path)
    others = [other for other in siblings if _words(other) & wanted and _words(other) - kinds == words - kinds]
    if len(others) != 1:
        return None
    return (path, others[0]) if is_asking else (others[0], path)


def joined(named: Path, pair: tuple[Path, Path], read: Callable[[Path], Iterator[Record]]) -> Iterator[Record]:
    """Yield each question's record with its answer added.

    The files are joined only if they share an id column, one lacks the answers and the other lacks the questions.
    Otherwise yield the records of `named`, which is the file that the user passed.
    """
    asked, answered = (_fields(next(read(path), None)) for path in pair)
    key = next((key for key in _KEYS if key in asked and key in answered), None)
    if not key or asked.keys() & set(ANSWERS) or answered.keys() & set(QUESTIONS) or not answered.keys() & set(ANSWERS):
        yield from read(named)
        return
    answers: dict[str, dict[str, Any]] = {}
    for record in read(pair[1]):
        if isinstance(record.fields, BadRow):
            yield record
        elif answers.setdefault(str(record.fields.get(key)), record.fields) is not record.fields:
            yield replace(record, fields=BadRow(f"an earlier answer has its {key} too. List them under answers."))
    for record in read(pair[0]):
        if isinstance(record.fields, dict):
            fields = answers.get(str(record.fields.get(key)), {}) | record.fields
            if "image_id" in fields and not fields.keys() & set(IMAGES):
                fields["image"] = fields.pop("image_id")
            record = replace(record, fields=fields)
        yield record


def _fields(record: Record | None) -> dict[str, Any]:
    return record.fields if record and isinstance(record.fields, dict) else {}


def _words(path: Path) -> set[str]:
    """Return the lower-case words of a file's name."""
    return set(re.findall("[a-z0-9]+", path.stem.lower()))
