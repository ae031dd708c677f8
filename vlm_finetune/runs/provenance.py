"""Defines `sources.json`, which tells later commands where a run's inputs were and what it was trained on."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Self

from vlm_finetune.data.column_names import PREDICTION, plain_name
from vlm_finetune.data.row import Row
from vlm_finetune.data.splits import Split
from vlm_finetune.runs.folder import SOURCES, RunFolder
from vlm_finetune.utils.errors import UserError, first_line


@dataclass(frozen=True)
class Provenance:
    """Records a run's inputs, as `sources.json`.

    A field is None if it does not apply, or if an older run did not record it.
    """

    working_directory: str
    """The folder from which the relative paths in `recipe.json` start."""
    base_weights: str
    """The signature of the base model's weights."""
    trained_on: list[str]
    """The digests of the images, documents, prompts and groups of the training rows and of those behind --init-from."""
    base_commit: str | None = None
    """The commit of the base model, if that is from the Hub."""
    held_out: list[str] | None = None
    """The digests of the rows that --val-fraction held out."""
    system: str | None = None
    """The system turn that the training rows had in common."""
    reasons: bool | None = None
    """Whether most of the training answers had reasoning."""
    boxes: dict[str, Any] | None = None
    """A description of the rows' boxes, if they had any.

    It has their `convention`, their `forms`, the `prompt` that all lists of boxes shared, how many `numbers` a box had
    (2 for a point), the `most_tokens` in a row's answers, the positions of the `images` that they lay on, and whether
    boxes were `in_every_answer` that was trained.
    """
    tools: str | None = None
    """The tool definitions that the training rows had in common."""
    layouts: list[str] | None = None
    """The layouts that the training rows were read with."""
    images_first: bool | None = None
    """Whether the training messages began with the image (True) or the text (False). None if both orders occurred."""
    chosen_on: list[str] | None = None
    """The digests of the validation rows on which `tune` chose this run. Its scores on these rows are too good."""
    prompt: str | None = None
    """The question that all training rows had in common."""
    rows_digest: str | None = None
    """The digest of the training datasets, with the rows that --val-fraction held out."""
    model_labelled: bool | None = None
    """Whether answers came from a `prediction` column, and so from a model. A person may have corrected some."""

    @classmethod
    def read(cls, run: RunFolder) -> Self | None:
        """Return the run's record, or None if it has none."""
        path = run.path / SOURCES
        try:
            saved = json.loads(path.read_bytes())
            return cls(**{field.name: saved[field.name] for field in fields(cls) if field.name in saved})
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged ({first_line(error)}). Delete it: the run works without.") from error


def row_digests(split: Split) -> list[str]:
    """Return a digest of each row's text and images, which is the same wherever the row stands."""
    return split.index.row_digests(split.numbers)


def is_model_labelled(split: Split) -> bool:
    """Return whether any of the split's datasets has answers that were read from the column that `predict` writes."""
    layouts = (layout for part in split.parts.values() for layout in part.index.summary["layouts"].values())
    return any(PREDICTION in map(plain_name, layout["columns"]) for layout in layouts)


def images_come_first(rows: Iterable[Row]) -> bool | None:
    """Return whether the messages that have both an image and text begin with the image, or None if they differ."""
    turns = (turn for row in rows for turn in row.turns if turn.media and turn.text.strip())
    orders = {turn.parts[0] == turn.media[0] for turn in turns}
    return orders.pop() if len(orders) == 1 else None
