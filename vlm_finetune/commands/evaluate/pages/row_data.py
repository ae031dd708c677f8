"""Builds the JSON data from which `rows.js` draws the rows of a page."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from math import ceil, sqrt
from pathlib import Path
from typing import Any

from vlm_finetune.config.evaluation import LOWER_IS_BETTER
from vlm_finetune.data.media.thumbnails import thumbnail_address
from vlm_finetune.data.row import MediaFile, Row
from vlm_finetune.metrics.analysis import disagreement
from vlm_finetune.metrics.json_fields import fields_of, parse_structure, structure_in
from vlm_finetune.metrics.outputs import Scored, has_changed
from vlm_finetune.metrics.references import right_answers
from vlm_finetune.metrics.tallies import FIELD, is_share, label

LARGE_IMAGES, LARGE_SIDE, LEAST_SIDE = 100, 1280, 96
SHOWN_CHOICES = 5
OTHER_PIXELS = 200_000_000
"""The pixels that all images except the large ones share. As JPEG, that is about 25 MB."""


def row_data(
    models: Mapping[str, Scored], seen: Sequence[list[bool] | None], focus: int, with_confidence: bool
) -> dict[str, Any]:
    """Return the models, scores, rows and images of a page, ready for JSON.

    `focus` is the number of the model whose mistakes are shown first. `seen` says for each model which rows it has seen
    in training.
    """
    scored = list(models.values())
    main = scored[focus]
    names = [name for name in dict.fromkeys([*main.leading, *main.tallies]) if name in main.tallies]
    first_score = next(iter(names), "")
    sign = -1 if first_score in LOWER_IS_BETTER else 1
    worst_first = sorted(
        main.answered,
        key=lambda position: (sign * main.by_row[position].get(first_score, 0), -disagreement(main, position)),
    )
    files = {image.digest: image for position in worst_first for image in main.answered[position].images}
    numbers = {digest: number for number, digest in enumerate(files)}

    def shown(position: int, row: Row) -> dict[str, Any]:
        answers = [_answer(model, position, with_confidence) for model in scored]
        for answer, seen_rows in zip(answers, seen, strict=True):
            answer["seen"] = bool(seen_rows and seen_rows[position])
        return {
            "row": row.location,
            "question": row.question,
            "accepted": right_answers(row),
            "images": [numbers[image.digest] for image in row.images],
            "answers": answers,
            "changed": has_changed(scored, position),
            **_labelled_boxes(main, position),
        }

    return {
        "models": list(models),
        "focus": focus,
        "scores": [
            {
                "name": name,
                "label": label(name),
                "isShare": is_share(name),
                "sign": -1 if name in LOWER_IS_BETTER else 1,
            }
            for name in names
            if not name.startswith(FIELD)
        ],
        "rows": [shown(position, row) for position, row in main.answered.items()],
        "images": _images(list(files.values())),
    }


def _labelled_boxes(model: Scored, position: int) -> dict[str, Any]:
    """Return a row's reference boxes and the number of their image, or an empty dict if it has no box labels."""
    boxes = model.detections.labelled.get(position)
    if boxes is None:
        return {}
    return {"boxes": [box.to_json() for box in boxes], "boxImage": boxes[0].image if boxes else 0}


def _answer(model: Scored, position: int, with_confidence: bool) -> dict[str, Any]:
    """Return one model's answer to one row, with its scores and the fields that it got wrong."""
    found = model.answer_json(position, with_confidence)
    scores = {name: value for name, value in model.by_row[position].items() if not name.startswith(FIELD)}
    if "probabilities" in found:  # Lists keep their order in JavaScript, and objects with numbers as keys do not.
        found["probabilities"] = Counter(found["probabilities"]).most_common(SHOWN_CHOICES)
    is_settled = model.is_right(position) or "boxes" in found
    fields = [] if is_settled else _differing_fields(found["answer"], right_answers(model.answered[position]))
    right = model.is_right(position) if position in model.asked else None
    return found | {"scores": scores, "right": right, "fields": fields}


def _differing_fields(answer: str, references: Sequence[str]) -> list[list[str | None]]:
    """Return the fields in which a structured answer differs from the reference that is nearest to it.

    Each item is the field's name, the reference's value and the answer's value. A missing value is None.
    """
    found = structure_in(answer)

    def differences(expected: Any) -> list[list[str | None]]:
        # Fields are compared in their normalised form, and shown as they were written.
        wanted, given = fields_of(expected, as_written=False), fields_of(found, as_written=False)
        written = fields_of(expected, as_written=True), fields_of(found, as_written=True)
        return [
            [name, *(_text(fields[name]) if name in fields else None for fields in written)]
            for name in wanted | given
            if wanted.get(name, ...) != given.get(name, ...)
        ]

    structures = [structure for structure in map(parse_structure, references) if fields_of(structure)]
    return min(map(differences, structures), key=len, default=[])


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _thumbnail(file: MediaFile, side: int) -> str | None:
    """Return a data URI of the image, with at most `side` pixels on a side, or None if it cannot be decoded."""
    if file.is_scalable:  # a PDF's page, whose size in points is too small to read
        scale = side / max(file.width, file.height)
        file = replace(file, width=ceil(file.width * scale), height=ceil(file.height * scale))
    return thumbnail_address(file, side)


def _images(files: Sequence[MediaFile]) -> list[dict[str, Any]]:
    """Return the thumbnail, path and size of each file.

    The first files get large thumbnails. The more other files there are, the smaller theirs are, so that the page stays
    quick.
    """
    side = int(min(max(sqrt(OTHER_PIXELS / max(len(files) - LARGE_IMAGES, 1)), LEAST_SIDE), LARGE_SIDE))
    sides = [LARGE_SIDE if number < LARGE_IMAGES else side for number in range(len(files))]
    with ThreadPoolExecutor(4) as threads:
        addresses = list(threads.map(_thumbnail, files, sides))
    return [
        {"address": address, "path": file.path, "link": Path(file.path).absolute().as_uri()}
        | {"width": file.width, "height": file.height}
        for file, address in zip(files, addresses, strict=True)
    ]
