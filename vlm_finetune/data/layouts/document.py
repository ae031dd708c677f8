"""Reads plain text: a `text` column with no image and no question. Every token of it is trained."""

from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.column_names import IMAGES, chosen_names
from vlm_finetune.data.layouts.cells import Cells
from vlm_finetune.data.layouts.columns import column_roles
from vlm_finetune.data.layouts.values import looks_like_image, text_of
from vlm_finetune.data.row import Turn


def matches(cells: Cells, settings: DataSettings) -> bool:
    """Return whether the record has a `text` column, and neither a question nor an image."""
    if "text" not in cells or settings.prompt is not None or column_roles(cells, settings) != (None, "text"):
        return False
    if settings.image_column == "":
        return True
    named = (*chosen_names(settings.image_column), *IMAGES)
    others = (cells.peek(name) for name in cells.names() if name != "text")
    return not any(map(cells.peek, named)) and not any(map(looks_like_image, others))


def read(cells: Cells, settings: DataSettings) -> list[Turn]:
    """Return the text as a single turn with the role `document`."""
    text = cells.take(cells.first([settings.answer_column, "text"]))
    return [Turn.of("document", "" if text is None else text_of(text, "text"))]
