"""The check as one HTML file, with no script and nothing to fetch."""

from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from io import BytesIO
from math import ceil
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from vlm_finetune.data.conversation import BadRow, ImageFile
from vlm_finetune.data.images import load_image
from vlm_finetune.inspection.display import describe, visible
from vlm_finetune.inspection.samples import Sample

THUMBNAIL_PIXELS = 560
MOST_BARS = 40
LISTED_BAD_ROWS = 1000


def render_page(figures: dict[str, Any], facts: list[tuple[str, str]], lengths: Any, samples: Sequence[Sample]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template("page.html.jinja").render(
        figures=figures,
        facts=facts,
        bad_rows=figures["bad_rows"][:LISTED_BAD_ROWS],
        bars=_histogram(lengths),
        samples=samples,
        describe=describe,
        visible=visible,
        thumbnail=cache(_thumbnail),
    )


def _histogram(lengths: Any) -> list[dict[str, int]]:
    """Each bar covers equally many whole lengths."""
    least = int(lengths.min())
    width = ceil((int(lengths.max()) - least + 1) / MOST_BARS)
    return [
        {"first": least + bar * width, "last": least + (bar + 1) * width - 1, "rows": rows}
        for bar, rows in enumerate(np.bincount((lengths - least) // width).tolist())
    ]


def _thumbnail(file: ImageFile) -> str | None:
    try:
        image = load_image(file)
    except BadRow:
        return None
    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    image.save(content := BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{b64encode(content.getvalue()).decode()}"
