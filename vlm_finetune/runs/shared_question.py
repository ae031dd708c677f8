"""Finds the question that all training rows share. Later commands use it as the run's prompt."""

from vlm_finetune.config import Settings
from vlm_finetune.data.index.reading import open_reader
from vlm_finetune.data.layouts import Reading
from vlm_finetune.data.row import Row, Text
from vlm_finetune.data.splits import Split


def shared_question(training: Split) -> str | None:
    """Return the question that every row asks, or None if the rows differ. It reads rows until one differs."""
    questions = (_only_question(training.index.row(number)) for number in training.numbers)
    first = next(questions, None)
    return first if first and all(question == first for question in questions) else None


def _only_question(row: Row) -> str | None:
    """Return the row's question if that is all that its user says, in one piece."""
    texts = [part for turn in row.turns if turn.role == "user" for part in turn.parts if isinstance(part, Text)]
    said = [part.text for part in texts if part.text.strip()]
    return said[0] if len(said) == 1 else None


def prompt_changes_own_text(dataset: str, split: str | None, without: Settings, with_prompt: Settings) -> bool:
    """Tell whether a prompt changes the dataset's first row, although that row has a question or is plain text.

    A prompt also guides how some data is recognised. With one, plain text is read as an answer, and so is the question
    in a table without a header.
    """
    own = _first_row(dataset, split, without)
    if own is None or not any(turn.text.strip() for turn in own.turns if turn.role in ("user", "document")):
        return False
    return own != _first_row(dataset, split, with_prompt)


def _first_row(dataset: str, split: str | None, settings: Settings) -> Row | None:
    """Return the dataset's first row, or None if it is bad or there is none."""
    reader = open_reader(dataset, split, settings)
    reader.for_training = False  # the row needs no answer
    readings = (reading for record in reader.source.records() for _, reading in reader.entries(record))
    first = next(readings, None)
    return first.row if isinstance(first, Reading) else None
