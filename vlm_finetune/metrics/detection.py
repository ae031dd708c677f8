"""Scores boxes. pycocotools matches them. mAP is no mean over rows, so it is computed here."""

import io
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_finetune.data.boxes import Box, box_parts
from vlm_finetune.data.encoding.box_answers import read_boxes
from vlm_finetune.data.row import Row
from vlm_finetune.metrics.normalising import lower_case
from vlm_finetune.metrics.tallies import Tally
from vlm_finetune.utils.imports import require

BOX_SCORES = ("map50", "map50_95", "box_precision", "box_recall")
ROW_SCORE = "box_f1"
Floats = NDArray[np.float64]


def labelled_boxes(row: Row) -> list[Box] | None:
    """Of a row from `scorable`. None unless its answer holds boxes on one image, or is a list of none."""
    parts = box_parts(row.turns[-1:])
    boxes = [box for part in parts for box in part.boxes]
    is_scored = parts and len({box.image for box in boxes}) < 2 and not any(box.is_point for box in boxes)
    return boxes if is_scored else None


def found_boxes(row: Row, answer: str) -> list[Box]:
    """In the original's pixels, for a row that has labelled boxes."""
    part = box_parts(row.turns[-1:])[0]
    assert part.frame, "the index holds rows as they were written for a model"
    return read_boxes(answer, part.frame, part.form == "list")


def require_scorer(rows: Iterable[Row]) -> None:
    """So that a missing library is named before the answers are generated."""
    if any(labelled_boxes(row) is not None for row in rows):
        require("pycocotools", "boxes", "Scoring boxes")


@dataclass(frozen=True)
class _Class:
    labelled: NDArray[np.int64]
    """For each labelled box that counts, the place of its row."""
    found: NDArray[np.int64]
    """The same for each found box."""
    hits: NDArray[np.bool_]
    """For each threshold from 0.5 to 0.95 and each found box."""
    counts: NDArray[np.bool_]
    """Likewise. False for a box on an ignored object."""


class Detections:
    """The boxes that one model found, matched with the labelled ones."""

    def __init__(self, asked: Mapping[int, Row], answers: Mapping[int, str]) -> None:
        labelled = {place: labelled_boxes(row) for place, row in asked.items()}
        self.labelled = {place: boxes for place, boxes in labelled.items() if boxes is not None}
        self.found = {place: found_boxes(asked[place], answers[place]) for place in self.labelled}

    @cached_property
    def scores(self) -> dict[str, float]:
        """Empty where there is no box to find."""
        if not any(len(each.labelled) for each in self._classes):
            return {}
        return dict(zip(BOX_SCORES, self.weighted(np.ones(max(self.labelled) + 1)).tolist(), strict=True))

    def f1_tally(self, rows: int) -> Tally:
        """The one score of a single row, at an overlap of 0.5. It is 1 where there is nothing and nothing is found."""
        hits, boxes, tally = np.zeros(rows), np.zeros(rows), np.zeros((rows, 2))
        for each in self._classes:
            hits += np.bincount(each.found[each.hits[0]], minlength=rows)
            boxes += np.bincount(np.r_[each.found[each.counts[0]], each.labelled], minlength=rows)
        for place in self.labelled:
            tally[place] = 2 * hits[place] / boxes[place] if boxes[place] else 1, 1
        return tally

    def weighted(self, weights: Floats) -> Floats:
        """Return the values of `BOX_SCORES` if each row stood as many times as its weight says.

        A generated box has no confidence, so a class has one precision and one recall, and no curve. Its average
        precision is that precision at each of COCO's 101 recall levels that is reached, and 0 at the others.
        pycocotools' own sum would rank the boxes by their rows, and so depend on the order of the rows.
        """
        averages, hits, found, labelled = [], 0.0, 0.0, 0.0
        for each in self._classes:
            box_weights, wanted = weights[each.found], weights[each.labelled].sum()
            right, counted = each.hits @ box_weights, each.counts @ box_weights
            hits, found, labelled = hits + right[0], found + counted[0], labelled + wanted
            if wanted:
                levels = self._evaluation.params.recThrs
                reached = np.searchsorted(levels, right / wanted, side="right") / len(levels)
                averages.append(right / np.maximum(counted, 1) * reached)
        if not averages:
            return np.full(len(BOX_SCORES), np.nan)
        by_threshold = np.mean(averages, axis=0)
        return np.array([by_threshold[0], by_threshold.mean(), hits / max(found, 1), hits / labelled])

    @cached_property
    def _classes(self) -> list[_Class]:
        images = defaultdict[int, list[dict[str, Any]]](list)
        for image in filter(None, self._evaluation.evalImgs if self.labelled else ()):
            images[image["category_id"]].append(image)

        def joined(own: list[dict[str, Any]]) -> _Class:
            places = [image["image_id"] for image in own]
            labelled = np.repeat(places, [np.count_nonzero(image["gtIgnore"] == 0) for image in own])
            matches, ignored = (np.concatenate([image[key] for image in own], 1) for key in ("dtMatches", "dtIgnore"))
            found = np.repeat(places, [len(image["dtIds"]) for image in own])
            return _Class(labelled, found, (matches > 0) & ~ignored, ~ignored)

        return list(map(joined, images.values()))

    @cached_property
    def _evaluation(self) -> Any:
        coco, cocoeval = (require(f"pycocotools.{name}", "boxes", "Scoring boxes") for name in ("coco", "cocoeval"))
        labels = dict.fromkeys(lower_case(box.label) for boxes in self.labelled.values() for box in boxes)
        numbers = {label: number for number, label in enumerate(labels, 1)}  # 0 is for all labels that are made up

        def category(place: int, box: Box) -> int:
            label, wanted = lower_case(box.label), {lower_case(each.label) for each in self.labelled[place]}
            # Where a reference box has no label, the overlap alone decides, whatever the model calls the object.
            return numbers.get("" if "" in wanted and label not in wanted else label, 0)

        def table(boxes: Mapping[int, list[Box]]) -> Any:
            placed = ((place, box) for place, own in boxes.items() for box in own)
            made = coco.COCO()
            made.dataset = {
                "images": [{"id": place} for place in boxes],
                "categories": [{"id": number} for number in range(len(numbers) + 1)],
                "annotations": [
                    {"id": number, "image_id": place, "category_id": category(place, box), **_coco(box)}
                    for number, (place, box) in enumerate(placed, 1)
                ],
            }
            made.createIndex()
            return made

        with redirect_stdout(io.StringIO()):  # it prints its progress
            evaluation = cocoeval.COCOeval(table(self.labelled), table(self.found), "bbox")
            evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, np.inf]], ["all"]
            evaluation.params.maxDets = [max(map(len, self.found.values())) + 1]
            evaluation.evaluate()
        return evaluation


def _coco(box: Box) -> dict[str, Any]:
    left, top, right, bottom = box.corners
    # COCO ignores a box whose area is out of range, which is what VOC does with a difficult one.
    area = -1 if box.ignored == "difficult" else (right - left) * (bottom - top)
    return {
        "bbox": [left, top, right - left, bottom - top],
        "area": area,
        "iscrowd": box.ignored == "crowd",
        "score": 1,
    }
