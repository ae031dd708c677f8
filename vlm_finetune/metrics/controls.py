"""Adds the two controls to an evaluation: the best constant answers, and the tuned model with swapped images."""

from dataclasses import replace

import numpy as np
from transformers import PreTrainedTokenizerBase

from vlm_finetune.data.linked_rows import positions_by_dataset
from vlm_finetune.data.row import Generation, Row
from vlm_finetune.data.sampler import random_state
from vlm_finetune.data.splits import Split
from vlm_finetune.metrics.constant import constant_answers
from vlm_finetune.metrics.detection import labelled_boxes
from vlm_finetune.metrics.leading import leading_score
from vlm_finetune.metrics.outputs import CONSTANT, SWAPPED, Outputs, PairedOutputs
from vlm_finetune.metrics.references import scorable
from vlm_finetune.metrics.swapping import AnswerRows, swapped_answers

MOST_TRAINING_ROWS = 50_000
"""Of more training rows than this, a random sample decides the constant answers."""


def with_constant(paired: PairedOutputs, training: Split, tokenizer: PreTrainedTokenizerBase) -> PairedOutputs:
    """Add the best constant answer to each question. In a mix, each dataset's own training rows decide it."""
    sample = np.sort(random_state(0).permutation(training.numbers)[:MOST_TRAINING_ROWS])
    trained, rows = list(scorable(map(training.index.row, sample)).values()), _answered_rows(paired)
    if not rows:
        return paired
    if all(labelled_boxes(row) is None for row in rows.values()):
        trained = [row for row in trained if labelled_boxes(row) is None]
    if not trained:
        return paired.without(CONSTANT, "The training rows have no answers of this kind.")
    markup = frozenset(tokenizer.get_added_vocab())
    answers: dict[int, Generation] = {}
    datasets = positions_by_dataset(paired.rows) or {"": list(rows)}
    for dataset, positions in datasets.items():
        asked = {position: rows[position] for position in positions if position in rows}
        own = [row for row in trained if row.dataset == dataset] or trained
        answers |= constant_answers(asked, own, paired.chosen or leading_score(asked.values()).name, markup)
    # A user's reward function may read an answer's tokens.
    tokens = {
        text: tokenizer.encode(text, add_special_tokens=False) for text in {each.text for each in answers.values()}
    }
    answers = {position: replace(answer, token_ids=tokens[answer.text]) for position, answer in answers.items()}
    if any(answer.probabilities for answer in paired.tuned.answers.values()):  # it then gets the scores of choices too
        answers = {position: replace(each, probabilities={each.text: 1.0}) for position, each in answers.items()}
    return _with_control(paired, CONSTANT, answers)


def with_swapped_images(paired: PairedOutputs, answer_rows: AnswerRows) -> PairedOutputs:
    """Add the tuned model's answers with the images swapped. A row that gets no other image keeps its answer."""
    rows = _answered_rows(paired)
    if not any(row.images for row in rows.values()):
        return paired
    swapped = swapped_answers(rows, paired.tuned.answers, answer_rows)
    if not swapped:
        return paired.without(SWAPPED, "The rows have too few different images.")
    return _with_control(paired, SWAPPED, paired.tuned.answers | swapped)


def _answered_rows(paired: PairedOutputs) -> dict[int, Row]:
    """Return the rows that the tuned model has answered, by position. Each ends with its reference, if it has one."""
    asked = scorable(paired.rows)
    return {position: asked.get(position, paired.rows[position]) for position in sorted(paired.tuned.answers)}


def _with_control(paired: PairedOutputs, name: str, answers: dict[int, Generation]) -> PairedOutputs:
    without_loss = Outputs(answers, loss=np.zeros((len(paired.rows), 2)))
    return replace(paired, controls=paired.controls | {name: without_loss})
