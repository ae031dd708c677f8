"""Defines the `Answerer` protocol, and the one loop that turns rows into answers.

`evaluate`, `compare`, `predict`, validation and the check of an export all call `answer_batches`. To get answers from
somewhere else, such as a remote endpoint, write a class with the methods of `Answerer` and pass it to that loop.
The server cannot wait for a whole batch, so it drives `Generator` itself, and shares the `Postprocessor`.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from math import ceil
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from vlm_finetune.data.encoding.encoder import EncodedRow
from vlm_finetune.data.linked_rows import batches_by_image
from vlm_finetune.data.row import Generation, Row
from vlm_finetune.engine.generation.sampling import Sampling
from vlm_finetune.utils.ranks import gather
from vlm_finetune.utils.terminal import ProgressBar

ROWS_PER_SLOT = 4
"""An answerer gets this many rows for each slot of its batch, so that a waiting row can replace one that is done."""

OnToken = Callable[[bool], None]
"""A function that is called after each generated token. Its argument is True if that token finished an answer."""


class Answerer(Protocol):
    """Answers rows. It may be a model in this process, a model on several devices, or a remote service."""

    def answer(self, rows: Sequence[Row], sampling: Sampling, on_token: OnToken | None = None) -> list[Generation]:
        """Return one answer for each row, in order.

        Calling `on_token` is optional. Without it, the progress bar moves once for each batch.
        """

    def identity(self) -> dict[str, Any]:
        """Return what decides the answers, apart from the rows and the sampling, as JSON values with labels.

        `predict` continues an interrupted file only if the identity is the same. Otherwise it names the label.
        """


@runtime_checkable
class ScoringAnswerer(Answerer, Protocol):
    """Answers rows, and also computes the log-probabilities of reference answers, from which the loss is taken."""

    def answer_and_score(
        self, rows: Sequence[Row], sampling: Sampling, references: Sequence[EncodedRow], on_token: OnToken | None = None
    ) -> tuple[list[Generation], list[Tensor]]:
        """Return the answers to `rows`, and a tensor of shape [labels, 2] for each of `references`.

        Column 0 has the log-probability of each label, and column 1 that of the model's likeliest token there.
        Answering and scoring are one call, so that a prompt that both need is computed only once.
        """


@dataclass(frozen=True)
class RowBatch:
    """Contains the rows that an answerer gets in one call. Each key is a row's position among all rows."""

    questions: dict[int, Row]
    """The rows to answer."""
    references: dict[int, list[EncodedRow]] = field(default_factory=dict)
    """The sequences to score: one for a row with an answer, and the chosen and the rejected one for a pair."""


@dataclass(frozen=True)
class AnsweredBatch:
    """Contains what one answerer returned for a batch, under the same keys."""

    batch: RowBatch
    answers: dict[int, Generation]
    log_probs: dict[int, list[Tensor]]
    """A tensor of shape [labels, 2] for each reference. Empty if the answerer is not a `ScoringAnswerer`."""


def answer_batches(
    answerers: Sequence[Answerer], batches: Iterable[RowBatch], sampling: Sampling, bar: ProgressBar | None = None
) -> Generator[list[AnsweredBatch], None, None]:
    """Answer each batch with every answerer, and yield their results in the order of `answerers`.

    All answerers finish a batch before the next batch begins, so that they can share the features of its images.
    `bar` is shown while the loop runs, and counts the answers of all answerers.
    """
    with bar or nullcontext():
        for batch in batches:
            answered = [_answer_batch(answerer, batch, sampling, bar) for answerer in answerers]
            if bar:
                bar.advance(0)  # only whole batches give the time left
            yield answered


def answer_rows(
    answerer: Answerer,
    rows: Sequence[Row],
    sampling: Sampling,
    batch_size: int,
    title: str = "Answering",
    rank: int = 0,
    world_size: int = 1,
) -> list[Generation]:
    """Return the answers to all rows, in order, and show a progress bar called `title`.

    With several ranks, each rank must call this with the same rows. Each answers a share, and gets all answers back.
    """
    groups = plan_batches(rows, batch_size, world_size)
    # A sharded model needs all ranks in every pass, so a rank that has run out of rows gets an empty batch.
    groups += [[]] * (-len(groups) % world_size)
    share = groups[rank::world_size]
    batches = (RowBatch({position: rows[position] for position in group}) for group in share)
    bar = ProgressBar(title, sum(map(len, share))) if rank == 0 else None

    answers: dict[int, Generation] = {}
    for (answered,) in answer_batches([answerer], batches, sampling, bar):
        answers |= answered.answers
    if world_size > 1:
        for answers_of_rank in gather(answers.copy()):
            answers |= answers_of_rank
    return [answers[position] for position in range(len(rows))]


def plan_batches(rows: Sequence[Row], batch_size: int, world_size: int = 1) -> list[list[int]]:
    """Divide the positions of the rows into batches that keep the rows about one image together.

    Each image is then encoded once. The batches are small enough that every rank has rows to answer.
    """
    return batches_by_image(rows, min(ROWS_PER_SLOT * batch_size, ceil(len(rows) / world_size)))


def _answer_batch(answerer: Answerer, batch: RowBatch, sampling: Sampling, bar: ProgressBar | None) -> AnsweredBatch:
    """Answer one batch with one answerer, and advance the bar by the number of answers."""
    rows = list(batch.questions.values())
    reported = 0

    def on_token(is_last: bool) -> None:
        nonlocal reported
        reported += is_last
        if bar:
            bar.advance(int(is_last), is_even=False)  # by 0 too, so that a long answer does not silence the log

    log_probs: dict[int, list[Tensor]] = {}
    if batch.references and isinstance(answerer, ScoringAnswerer):
        references = [sequence for sequences in batch.references.values() for sequence in sequences]
        answers, scores = answerer.answer_and_score(rows, sampling, references, on_token)
        remaining = iter(scores)
        for position, sequences in batch.references.items():
            log_probs[position] = [next(remaining) for _ in sequences]
    else:
        answers = answerer.answer(rows, sampling, on_token)
    if bar and reported < len(rows):
        bar.advance(len(rows) - reported, is_even=False)
    return AnsweredBatch(batch, dict(zip(batch.questions, answers, strict=True)), log_probs)
