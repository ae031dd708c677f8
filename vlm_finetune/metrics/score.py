"""Scores answers against their rows. Validation, `evaluate`, `compare` and the built-in rewards all call this."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median

import numpy as np

from vlm_finetune.config.evaluation import LOWER_IS_BETTER
from vlm_finetune.data.encoding.tool_calls import with_calls
from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.data.layouts.choices import shown_options
from vlm_finetune.data.row import Generation, Row, uses_tools
from vlm_finetune.metrics.choice_scores import ChoiceScores
from vlm_finetune.metrics.detection import ROW_SCORE, Detections, labelled_boxes
from vlm_finetune.metrics.json_fields import (
    canonical,
    fields_of,
    has_fields,
    is_json,
    leaf_f1,
    parse_structure,
    structure_in,
)
from vlm_finetune.metrics.references import Reply, references_of, reply_of
from vlm_finetune.metrics.short_answers import class_of, is_near, letter_in, number_in
from vlm_finetune.metrics.tallies import FIELD, LABELS, Share, Tally, ratio, values_by_row
from vlm_finetune.metrics.text import MIN_ANNOTATORS, anls, composed, normalised, vqa_accuracy, word_count, words
from vlm_finetune.metrics.tool_calls import CALL_LABELS, call_shares, same_calls
from vlm_finetune.metrics.transcriptions import are_transcriptions, error_share

MOST_FIELDS = 50
SHORT_ANSWER_WORDS = 4
UNREADABLE_CALLS = (
    "The chat template writes tool calls in a syntax that cannot be parsed, so calls cannot be scored. "
    "Train with a --chat-template whose calls can be parsed."
)


@dataclass(frozen=True)
class AnswerScores:
    """Contains the built-in scores of one model's answers."""

    scored_rows: dict[int, Row]
    """The rows that got a score, by position."""
    tallies: dict[str, Tally]
    """The tally of each score that a single row can have, by name."""
    detections: Detections
    """The rows with boxes, and their scores such as mAP, which are not defined for a single row."""
    unreadable: list[int]
    """The positions of the rows that got no score, because they need a call that cannot be parsed."""
    choices: ChoiceScores
    """The scores of the answers that were chosen from a closed set."""

    @property
    def totals(self) -> dict[str, float]:
        """Return the value of every score over all rows, by name."""
        return (
            {name: ratio(tally) for name, tally in self.tallies.items()} | self.detections.scores | self.choices.scores
        )

    def is_right(self, position: int) -> bool:
        """Return whether this answer is wholly right. An answer that got no score is not."""
        name = ROW_SCORE if position in self.detections.labelled else "exact_match"
        return position in self.scored_rows and values_by_row(self.tallies[name][position : position + 1]) == [1]

    @cached_property
    def leading(self) -> list[str]:
        """Return the names of the scores that suit these rows best, with the most informative one first."""
        if self.choices.scores:
            return ["accuracy", *self.choices.scores]
        rows = [row for position, row in self.scored_rows.items() if position not in self.detections.labelled]
        if len(self.detections.labelled) > len(rows):
            return [*self.detections.scores, ROW_SCORE]
        names = _leading_scores(rows) if rows else []
        if "json_fields" in names:
            names += [name for name in self.tallies if name.startswith(FIELD)]
        return [name for name in names if name in self.tallies]


def score_answers(rows: Sequence[Row], answers: Mapping[int, Generation], only: str | None = None) -> AnswerScores:
    """Score each answer against the last turn of the row at its position. The answers must have passed `with_calls`.

    A row's reference decides which scores it gets: those of boxes, of tool calls, or of text and JSON. Rows with boxes
    get no text scores, because as text a box that is one pixel off is wrong. A row without a reference gets no score.

    If `only` names a score, the other text scores are not computed.
    """
    scored_rows, unreadable = {}, []
    shares: list[dict[str, Share]] = [{} for _ in rows]
    for position, answer in answers.items():
        row = rows[position]
        if row.turns[-1].calls and answer.calls is None:
            unreadable.append(position)
        elif row.answer is not None:
            scored_rows[position] = row
            shares[position] = _row_shares(row, answer, only) if labelled_boxes(row) is None else {}
    if any(number_in(row.answer or "") is not None for row in scored_rows.values()):
        for position, row in scored_rows.items():
            if "exact_match" in shares[position]:
                text = reply_of(answers[position]).text
                is_close = any(is_near(text, reference.text) for reference in references_of(row))
                shares[position]["relaxed_accuracy"] = is_close or shares[position]["exact_match"][0] > 0, 1
    fields = Counter(name for row_shares in shares for name in row_shares if name.startswith(FIELD))
    names = [name for name in LABELS if any(name in row_shares for row_shares in shares)]
    names += [name for name, _ in fields.most_common(MOST_FIELDS)]
    tallies = {
        name: np.array([row_shares.get(name, (0, 0)) for row_shares in shares], dtype=np.float64) for name in names
    }
    detections = Detections(scored_rows, {position: reply_of(answers[position]).text for position in scored_rows})
    if detections.labelled:
        tallies[ROW_SCORE] = detections.f1_tally(len(rows))
    chosen = {}
    for position, row in scored_rows.items():
        if "accuracy" in shares[position]:
            answer, reference = answers[position], references_of(row)[0].text
            text = reference if shares[position]["accuracy"][0] else answer.text
            chosen[position] = class_of(reference, row.question), class_of(text, row.question), answer.confidence
    return AnswerScores(scored_rows, tallies, detections, unreadable, ChoiceScores(chosen))


def score_empty_answers(rows: Sequence[Row], chat: ToolChatFormat | None = None) -> AnswerScores:
    """Score an empty answer to each row, which shows what scores the rows get before any answer is generated.

    Without `chat`, the model's calls are taken to be readable.
    """
    empty = Generation([], "", finished=True)
    with_no_call = Generation([], "", finished=True, calls=())
    answers = [with_calls(chat, row, empty) if chat else with_no_call for row in rows]
    return score_answers(rows, dict(enumerate(answers)))


def _row_shares(row: Row, answer: Generation, only: str | None) -> dict[str, Share]:
    """Return the scores of one answer to a row that has a reference and no boxes."""
    reply = reply_of(answer)
    shares = best_shares(reply, references_of(row), answer.markup, only)
    options, reference = shown_options(row.question), references_of(row)[0].text
    if options and (letter := letter_in(reference, options)):
        shares["option_letter"] = letter_in(reply.text, options) == letter, 1
    if answer.probabilities is not None and "exact_match" in shares:  # a letter and its option's text are one choice
        shares["accuracy"] = shares["exact_match"] = max(shares["exact_match"], shares.get("option_letter", (0, 1)))
    if len(row.accepted) >= MIN_ANNOTATORS and not row.turns[-1].calls:
        shares["vqa_accuracy"] = vqa_accuracy(reply.text, [Reply.of(text).text for text in row.accepted]), 1
    if uses_tools(row.turns) and answer.calls is not None:
        shares["tool_choice"] = bool(reply.calls) == bool(row.turns[-1].calls), 1
    return shares


def _leading_scores(rows: Sequence[Row]) -> list[str]:
    """Choose the scores to show first, by whether the references are calls, JSON, transcriptions, long or short."""
    references = [references_of(row)[0] for row in rows]
    if any(reference.calls for reference in references):
        return ["exact_match", *CALL_LABELS]
    parsed = [parse_structure(reference.text) for reference in references]
    structures = [structure for structure in parsed if structure is not None]
    if 2 * len(structures) > len(rows):
        return ["json_fields" if any(map(has_fields, structures)) else "exact_match", "json_valid"]
    if are_transcriptions(rows):
        return ["cer", "wer"]
    if median(word_count(reference.text) for reference in references) > SHORT_ANSWER_WORDS:
        return ["chrf", "cer"]
    votes = [row.accepted for row in rows if len(row.accepted) >= MIN_ANNOTATORS]
    # Lists in which no answer ever repeats are other spellings of one answer, and not the votes of annotators.
    if 2 * len(votes) > len(rows) and any(len(set(listed)) < len(listed) for listed in votes):
        return ["vqa_accuracy", "exact_match", "anls"]
    return ["exact_match", "anls"]


def same_reply(first: Reply, second: Reply) -> bool:
    """Return whether two replies are an exact match. Text never matches a call, even if it spells one."""
    if first.calls or second.calls:
        return same_calls(first.calls, second.calls)
    return exact_match(first.text, second.text)


def exact_match(answer: str, reference: str) -> bool:
    """Tell whether two texts are equal after normalisation. If the reference is JSON, the values are compared."""
    expected = parse_structure(reference)
    if expected is not None:
        return bool(canonical(structure_in(answer)) == canonical(expected))
    return normalised(answer) == normalised(reference)


def best_shares(
    answer: Reply, references: Sequence[Reply], markup: Collection[str], only: str | None
) -> dict[str, Share]:
    """Return the scores of one answer, each against the reference that gives it the best value.

    Which scores there are depends on the references alone. A score's denominator is the mean over the references, so
    that a row weighs the same whichever of them the answer comes near.
    """
    by_reference = [
        call_shares(answer.calls, reference.calls)
        if reference.calls
        else _text_shares(answer.text, reference.text, markup, only)
        for reference in references
    ]
    best = {}
    for name in dict.fromkeys(name for shares in by_reference for name in shares):
        candidates = [shares[name] for shares in by_reference if name in shares]
        weight = fmean(denominator for _, denominator in candidates)
        numerators = [numerator * weight / denominator for numerator, denominator in candidates]
        best[name] = min(numerators) if name in LOWER_IS_BETTER else max(numerators), weight
    return best


def _text_shares(answer: str, reference: str, markup: Collection[str], only: str | None) -> dict[str, Share]:
    """Return the scores of a text answer against one reference.

    The JSON scores apply only if the reference is JSON, and a field's score only if the reference has that field.
    """
    from sacrebleu.metrics import CHRF  # imported here, because it is slow to import and most runs score nothing

    answer, reference = composed(answer.strip()), composed(reference.strip())
    scores: dict[str, Callable[[], Share]] = {
        "exact_match": lambda: (exact_match(answer, reference), 1),
        "anls": lambda: (anls(answer, reference), 1),
        "chrf": lambda: (CHRF().sentence_score(answer, [reference]).score / 100, 1),
    }
    if reference:
        scores["cer"] = lambda: error_share(answer, reference, markup, units=str)
        scores["wer"] = lambda: error_share(answer, reference, markup, units=words)
    shares = {name: score() for name, score in scores.items() if only in (None, name)}
    expected = parse_structure(reference)
    if expected is not None:
        found = structure_in(answer)
        shares |= {"json_valid": (is_json(answer), 1), "json_fields": leaf_f1(found, expected)}
        found_fields = fields_of(found)
        for name, value in fields_of(expected).items():
            shares[FIELD + name] = name in found_fields and found_fields[name] == value, 1
    return shares
