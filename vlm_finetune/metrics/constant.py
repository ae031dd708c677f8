"""Chooses the best constant answer to each question, from the training rows alone.

It shows what a model scores that knows the usual answers and never looks at an image.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from vlm_finetune.config.evaluation import LOWER_IS_BETTER
from vlm_finetune.data.row import Generation, Row
from vlm_finetune.data.sampler import random_state
from vlm_finetune.metrics.detection import BOX_SCORES, ROW_SCORE
from vlm_finetune.metrics.references import Reply, references_of
from vlm_finetune.metrics.score import score_answers, score_empty_answers
from vlm_finetune.metrics.tallies import ratio
from vlm_finetune.metrics.text import normalised

MOST_REFERENCES = 256
"""A candidate is scored against this many of a question's distinct references, the commonest ones."""
LEAST_CANDIDATES = 8
SCORED_CHARACTERS = 1_000_000
"""More candidates are tried as long as all of them together are scored against this much text."""


@dataclass(frozen=True)
class _References:
    """Contains the training rows of one question. Rows with the same references are one row with a count."""

    rows: list[Row]
    """The commonest come first, and equally common ones are in random order."""
    counts: list[int]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        shuffled = [rows[position] for position in random_state(0).permutation(len(rows))]
        keys = [(references_of(row)[0], row.accepted) for row in shuffled]
        row_of, commonest = dict(zip(keys, shuffled, strict=True)), Counter(keys).most_common(MOST_REFERENCES)
        return cls([row_of[key] for key, _ in commonest], [count for _, count in commonest])

    @property
    def replies(self) -> Counter[Reply]:
        """Return how many rows accept each answer."""
        found = Counter[Reply]()
        for row, count in zip(self.rows, self.counts, strict=True):
            found.update(dict.fromkeys(references_of(row), count))
        return found

    @property
    def characters(self) -> int:
        return sum(len(reference.shown) for row in self.rows for reference in references_of(row))

    def best_answer(self, name: str, candidate_count: int, markup: frozenset[str]) -> Generation:
        """Return the one answer that scores best on these rows, by the score `name` or else by their leading score."""
        replies = self.replies
        candidates = [reply for reply, _ in replies.most_common(candidate_count)] + _commonest_fields(replies)
        answers = [Generation([], reply.text, True, calls=reply.calls, markup=markup) for reply in candidates]
        if len(answers) == 1:
            return answers[0]
        scores = score_empty_answers(self.rows)
        name = name if name in scores.totals else scores.leading[0]
        name = ROW_SCORE if name in BOX_SCORES else name  # mAP has no value for a single row

        def quality(answer: Generation) -> float:
            tally = score_answers(self.rows, dict.fromkeys(range(len(self.rows)), answer), only=name).tallies[name]
            return ratio(tally * np.array(self.counts)[:, None]) * (-1 if name in LOWER_IS_BETTER else 1)

        return max(answers, key=quality)


def constant_answers(
    asked: Mapping[int, Row], training: Sequence[Row], name: str, markup: frozenset[str]
) -> dict[int, Generation]:
    """Return an answer for each of the `asked` rows, by position. Only a row's question decides it.

    A question that no training row has gets the best answer to all training rows together.

    Args:
        asked: The rows to answer.
        training: The training rows, from `scorable`. There must be at least one.
        name: The score by which an answer is the best.
        markup: The model's tags, which the error rates leave out.
    """
    question_of = {text: normalised(text) for text in {row.question for row in (*training, *asked.values())}}
    rows_of = defaultdict[str | None, list[Row]](list, {None: list(training)})
    for row in training:
        rows_of[question_of[row.question]].append(row)
    questions = {position: question_of[row.question] for position, row in asked.items()}
    keys = {position: question if question in rows_of else None for position, question in questions.items()}
    references = {key: _References.of(rows_of[key]) for key in set(keys.values())}
    characters = sum(of_question.characters for of_question in references.values())
    candidate_count = max(LEAST_CANDIDATES, SCORED_CHARACTERS // max(characters, 1))
    best = {key: of_question.best_answer(name, candidate_count, markup) for key, of_question in references.items()}
    return {position: best[key] for position, key in keys.items()}


def _commonest_fields(replies: Counter[Reply]) -> list[Reply]:
    """Return a JSON object with the commonest value of each usual field, or nothing if the answers are no objects.

    It is often better than any one answer, since the commonest values need not occur together.
    """
    objects: list[tuple[Any, int]] = []
    for reply, count in replies.items():
        with suppress(ValueError, RecursionError):
            objects.append((json.loads(reply.text), count))
    value = _commonest_value(objects) if objects else None
    return [Reply(json.dumps(value, ensure_ascii=False))] if isinstance(value, dict) else []


def _commonest_value(values: list[tuple[Any, int]]) -> Any:
    """Return the commonest of some JSON values, each of which has a count. Objects are put together field by field."""
    if not all(isinstance(value, dict) for value, _ in values):
        texts = Counter[str]()
        for value, count in values:
            texts[json.dumps(value)] += count
        return json.loads(texts.most_common(1)[0][0])
    fields = defaultdict[str, list[tuple[Any, int]]](list)
    for value, count in values:
        for key, item in value.items():
            fields[key].append((item, count))
    total = sum(count for _, count in values)
    usual = {key: items for key, items in fields.items() if 2 * sum(count for _, count in items) > total}
    return {key: _commonest_value(items) for key, items in usual.items()}
