"""Defines `Choices`, the closed set of answers that `--choices` allows for each row."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from vlm_finetune.data.layouts.choices import shown_options
from vlm_finetune.data.row import BadRow, Row
from vlm_finetune.utils.errors import UserError

AUTO = "auto"
MOST_CHOICES = 255


@dataclass(frozen=True)
class Choices:
    """Says which answers a row may get. Make one with `listed` or `from_training`."""

    for_all: tuple[str, ...] = ()
    by_question: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The answers that each question had in training. They serve rows that have no options of their own."""
    spells_options: bool = False
    """Whether training answered questions with lettered options by an option's text, and not by its letter."""
    without_training: str = ""
    """Why the training rows are unknown, if they are."""

    @classmethod
    def listed(cls, given: str | Sequence[str]) -> Self:
        """Return the same choices for every row. A text lists them with commas between them, or as JSON."""
        try:
            if isinstance(given, str):
                given = json.loads(given) if given.lstrip().startswith("[") else given.split(",")
            texts = tuple(text.strip() for text in given)
        except (ValueError, AttributeError) as error:
            raise UserError('--choices must be like cat,dog or, for texts with commas, ["a, b", "c"].') from error
        if not (all(texts) and 2 <= len(set(texts)) == len(texts) <= MOST_CHOICES):
            raise UserError(f"--choices needs from 2 to {MOST_CHOICES} different texts, and none may be empty.")
        return cls(texts)

    @classmethod
    def from_training(cls, answered: Iterable[tuple[str, str]]) -> Self:
        """Return the choices of `--choices auto`, from the question and the answer of each training row."""
        by_question: dict[str, set[str]] = {}
        spelt: list[bool] = []
        for question, answer in answered:
            if options := shown_options(question):
                spelt.append(answer.strip() in options.values())
            answers = by_question.setdefault(question.strip(), set())
            if answer.strip() and len(answers) <= MOST_CHOICES:
                answers.add(answer.strip())
        listed = {question: sorted(answers) for question, answers in by_question.items()}
        return cls(by_question=listed, spells_options=2 * sum(spelt) > len(spelt))

    def of(self, row: Row) -> Sequence[str]:
        """Return the answers that this row may get. Raise `BadRow` if they are unknown."""
        options = shown_options(row.question)
        shown = list(dict.fromkeys(options.values() if self.spells_options else options))
        found = self.for_all or shown or self.by_question.get(row.question.strip(), ())
        if 2 <= len(found) <= MOST_CHOICES:
            return found
        if self.without_training:
            cause = f"the run's training answers are unknown. {self.without_training}"
        elif found:
            cause = f"its question had {'only one answer' if len(found) == 1 else 'too many answers'} in training."
        else:
            cause = "no training row had its question."
        raise BadRow(f"it has no options, and {cause} In place of auto, list the --choices.")
