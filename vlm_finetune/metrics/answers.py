"""Scores answers against their rows. Validation, `evaluate`, `compare` and the built-in rewards all call this."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import numpy as np

from vlm_finetune.data.encoding.replies import with_calls
from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.data.row import Generation, Row, uses_tools
from vlm_finetune.metrics.detection import ROW_SCORE, Detections, labelled_boxes
from vlm_finetune.metrics.normalising import word_count
from vlm_finetune.metrics.references import references_of
from vlm_finetune.metrics.replies import Reply, reply_of
from vlm_finetune.metrics.structures import has_fields, parse_structure
from vlm_finetune.metrics.tallies import FIELD, LABELS, Share, Tally, best_shares, ratio, values_by_row
from vlm_finetune.metrics.tool_calls import CALL_LABELS
from vlm_finetune.metrics.vqa import MIN_ANNOTATORS, vqa_accuracy

MOST_FIELDS = 50
SHORT_ANSWER_WORDS = 4
UNREADABLE_CALLS = (
    "The chat template writes tool calls in a syntax that cannot be parsed, so calls cannot be scored. "
    "Train with a --chat-template whose calls can be parsed."
)


@dataclass(frozen=True)
class AnswerScores:
    """The built-in scores of one model's answers."""

    scored_rows: dict[int, Row]
    """By place, the rows that got a score."""
    tallies: dict[str, Tally]
    """By name, the scores that each row has for itself. A row to which a score does not apply adds nothing to it."""
    detections: Detections
    """The rows with boxes, and the scores such as mAP that only all of them together have."""
    unreadable: list[int]
    """The places of the rows that got no score, because they need a call and the model's calls cannot be parsed."""

    @property
    def totals(self) -> dict[str, float]:
        """Every score over all rows, by name."""
        return {name: ratio(tally) for name, tally in self.tallies.items()} | self.detections.scores

    def is_right(self, place: int) -> bool:
        """Return whether this answer is wholly right. An answer that got no score is not."""
        name = ROW_SCORE if place in self.detections.labelled else "exact_match"
        return place in self.scored_rows and values_by_row(self.tallies[name][place : place + 1]) == [1]

    @cached_property
    def leading(self) -> list[str]:
        """The names of the scores that suit these rows, the most telling first."""
        rows = [row for place, row in self.scored_rows.items() if place not in self.detections.labelled]
        if len(self.detections.labelled) > len(rows):
            return [*self.detections.scores, ROW_SCORE]
        names = _leading_scores(rows) if rows else []
        if "json_fields" in names:
            names += [name for name in self.tallies if name.startswith(FIELD)]
        return [name for name in names if name in self.tallies]


def score_answers(rows: Sequence[Row], answers: Mapping[int, Generation]) -> AnswerScores:
    """Score each answer against the last turn of the row at its place. The answers must have passed `with_calls`.

    A row's reference decides which scores it gets: those of boxes, of tool calls, or of text and JSON. Rows with boxes
    get no text scores, because as text a box that is one pixel off is wrong. A row without a reference gets no score.
    """
    scored_rows, unreadable = {}, []
    shares: list[dict[str, Share]] = [{} for _ in rows]
    for place, answer in answers.items():
        row = rows[place]
        if row.turns[-1].calls and answer.calls is None:
            unreadable.append(place)
        elif row.answer is not None:
            scored_rows[place] = row
            shares[place] = _row_shares(row, answer) if labelled_boxes(row) is None else {}
    fields = Counter(name for own in shares for name in own if name.startswith(FIELD))
    names = [name for name in LABELS if any(name in own for own in shares)]
    names += [name for name, _ in fields.most_common(MOST_FIELDS)]
    tallies = {name: np.array([own.get(name, (0, 0)) for own in shares], dtype=np.float64) for name in names}
    detections = Detections(scored_rows, {place: reply_of(answers[place]).text for place in scored_rows})
    if detections.labelled:
        tallies[ROW_SCORE] = detections.f1_tally(len(rows))
    return AnswerScores(scored_rows, tallies, detections, unreadable)


def score_empty_answers(rows: Sequence[Row], chat: ToolChatFormat | None = None) -> AnswerScores:
    """Score an empty answer to each row, which shows what scores the rows get before any answer is generated.

    Without `chat`, the model's calls are taken to be readable.
    """
    empty = Generation([], "", finished=True)
    with_no_call = Generation([], "", finished=True, calls=())
    answers = [with_calls(chat, row, empty) if chat else with_no_call for row in rows]
    return score_answers(rows, dict(enumerate(answers)))


def _row_shares(row: Row, answer: Generation) -> dict[str, Share]:
    reply = reply_of(answer)
    shares = best_shares(reply, references_of(row))
    if len(row.accepted) >= MIN_ANNOTATORS and not row.turns[-1].calls:
        shares["vqa_accuracy"] = vqa_accuracy(reply.text, [Reply.of(text).text for text in row.accepted]), 1
    if uses_tools(row.turns) and answer.calls is not None:
        shares["tool_choice"] = bool(reply.calls) == bool(row.turns[-1].calls), 1
    return shares


def _leading_scores(rows: Sequence[Row]) -> list[str]:
    references = [references_of(row)[0] for row in rows]
    if any(reference.calls for reference in references):
        return ["exact_match", *CALL_LABELS]
    parsed = [parse_structure(reference.text) for reference in references]
    structures = [structure for structure in parsed if structure is not None]
    if 2 * len(structures) > len(rows):
        return ["json_fields" if any(map(has_fields, structures)) else "exact_match", "json_valid"]
    if median(word_count(reference.text) for reference in references) > SHORT_ANSWER_WORDS:
        return ["chrf", "cer"]
    votes = [row.accepted for row in rows if len(row.accepted) >= MIN_ANNOTATORS]
    # Lists in which no answer ever repeats are other spellings of one answer, and not the votes of annotators.
    if 2 * len(votes) > len(rows) and any(len(set(listed)) < len(listed) for listed in votes):
        return ["vqa_accuracy", "exact_match", "anls"]
    return ["exact_match", "anls"]
