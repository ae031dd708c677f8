"""The check as one HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence
from functools import cache, partial
from math import ceil
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from vlm_finetune.commands.check.display import describe
from vlm_finetune.commands.check.samples import Sample
from vlm_finetune.commands.check.seen_images import SeenImages
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.media.thumbnails import thumbnail_address
from vlm_finetune.utils.terminal import visible

THUMBNAIL_PIXELS = 560
MOST_BARS = 40
LISTED_BAD_ROWS = 1000


def render_page(
    statistics: dict[str, Any],
    facts: list[tuple[str, str]],
    lengths: Any,
    samples: Sequence[Sample],
    encoder: RowEncoder,
) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template("page.html.jinja").render(
        statistics=statistics,
        facts=facts,
        bad_rows=statistics["bad_rows"][:LISTED_BAD_ROWS],
        bars=_histogram(lengths),
        samples=samples,
        describe=describe,
        visible=visible,
        as_seen=SeenImages(encoder),
        thumbnail=cache(partial(thumbnail_address, pixels=THUMBNAIL_PIXELS)),
    )


def _histogram(lengths: Any) -> list[dict[str, int]]:
    """Each bar covers equally many whole lengths."""
    least = int(lengths.min())
    width = ceil((int(lengths.max()) - least + 1) / MOST_BARS)
    return [
        {"first": least + bar * width, "last": least + (bar + 1) * width - 1, "rows": rows}
        for bar, rows in enumerate(np.bincount((lengths - least) // width).tolist())
    ]
