"""The rows of a page, as the JSON that `rows.js` shows."""

import json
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
OTHER_PIXELS = 200_000_000
"""Shared among all images but the large ones. As JPEG, that is about 25 MB."""


def row_data(
    models: Mapping[str, Scored], seen: Sequence[list[bool] | None], focus: int, with_confidence: bool
) -> dict[str, Any]:
    """`focus` is the number of the model whose mistakes are shown first. `seen` has an entry for each model."""
    scored = list(models.values())
    main = scored[focus]
    names = [name for name in dict.fromkeys([*main.leading, *main.tallies]) if name in main.tallies]
    first_score = next(iter(names), "")
    worst_first = sorted(
        main.answered, key=lambda place: (main.by_row[place].get(first_score, 0), -disagreement(main, place))
    )
    files = {image.digest: image for place in worst_first for image in main.answered[place].images}
    numbers = {digest: number for number, digest in enumerate(files)}

    def shown(place: int, row: Row) -> dict[str, Any]:
        answers = [_answer(model, place, with_confidence) for model in scored]
        for answer, own in zip(answers, seen, strict=True):
            answer["seen"] = bool(own and own[place])
        return {
            "row": row.location,
            "question": row.question,
            "accepted": right_answers(row),
            "images": [numbers[image.digest] for image in row.images],
            "answers": answers,
            "changed": has_changed(scored, place),
            **_labelled_boxes(main, place),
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
        "rows": [shown(place, row) for place, row in main.answered.items()],
        "images": _images(list(files.values())),
    }


def _labelled_boxes(model: Scored, place: int) -> dict[str, Any]:
    if (boxes := model.detections.labelled.get(place)) is None:
        return {}
    return {"boxes": [box.to_json() for box in boxes], "boxImage": boxes[0].image if boxes else 0}


def _answer(model: Scored, place: int, with_confidence: bool) -> dict[str, Any]:
    found = model.answer_json(place, with_confidence)
    scores = {name: round(value, 4) for name, value in model.by_row[place].items() if not name.startswith(FIELD)}
    is_settled = model.is_right(place) or "boxes" in found
    fields = [] if is_settled else _differing_fields(found["answer"], right_answers(model.answered[place]))
    right = model.is_right(place) if place in model.asked else None
    return found | {"scores": scores, "right": right, "fields": fields}


def _differing_fields(answer: str, references: Sequence[str]) -> list[list[str | None]]:
    """Each as its name, the nearest reference's value and the answer's. None where one of them lacks it."""
    found = structure_in(answer)

    def against(expected: Any) -> list[list[str | None]]:
        compared, written = ([fields_of(each, as_written=raw) for each in (expected, found)] for raw in (False, True))
        return [
            [name, *(_text(own[name]) if name in own else None for own in written)]
            for name in compared[0] | compared[1]
            if compared[0].get(name, ...) != compared[1].get(name, ...)
        ]

    return min((against(each) for each in map(parse_structure, references) if fields_of(each)), key=len, default=[])


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _address(file: MediaFile, side: int) -> str | None:
    if file.is_scalable:  # a PDF's page, whose size in points is too small to read
        scale = side / max(file.width, file.height)
        file = replace(file, width=ceil(file.width * scale), height=ceil(file.height * scale))
    return thumbnail_address(file, side)


def _images(files: Sequence[MediaFile]) -> list[dict[str, Any]]:
    """The first are large. The more others there are, the smaller each is, so that the page stays quick."""
    side = int(min(max(sqrt(OTHER_PIXELS / max(len(files) - LARGE_IMAGES, 1)), LEAST_SIDE), LARGE_SIDE))
    sides = [LARGE_SIDE if number < LARGE_IMAGES else side for number in range(len(files))]
    with ThreadPoolExecutor(4) as threads:
        addresses = list(threads.map(_address, files, sides))
    return [
        {"address": address, "path": file.path, "link": Path(file.path).absolute().as_uri()}
        | {"width": file.width, "height": file.height}
        for file, address in zip(files, addresses, strict=True)
    ]
