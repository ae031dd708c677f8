"""Scores predicted boxes. pycocotools matches them to the labelled ones, and mAP is computed here from the matches."""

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
from vlm_finetune.metrics.tallies import Tally
from vlm_finetune.metrics.text import lower_case
from vlm_finetune.utils.imports import require

BOX_SCORES = ("map50", "map50_95", "box_precision", "box_recall")
ROW_SCORE = "box_f1"
Floats = NDArray[np.float64]


def labelled_boxes(row: Row) -> list[Box] | None:
    """Return the boxes in the reference of a row from `scorable`, or None if the row is not scored by boxes.

    A row is scored by boxes if its answer has boxes on one image, or is an empty list of boxes. Points do not count.
    """
    parts = box_parts(row.turns[-1:])
    boxes = [box for part in parts for box in part.boxes]
    is_scored = parts and len({box.image for box in boxes}) < 2 and not any(box.is_point for box in boxes)
    return boxes if is_scored else None


def found_boxes(row: Row, answer: str) -> list[Box]:
    """Parse the boxes in a model's answer to a row with labelled boxes, in the pixels of the original image."""
    part = box_parts(row.turns[-1:])[0]
    assert part.frame, "the index stores rows as they were written for a model"
    return read_boxes(answer, part.frame, part.form == "list")


def require_scorer(rows: Iterable[Row]) -> None:
    """Raise a `UserError` if the rows have boxes and pycocotools is missing. Call it before generating answers."""
    if any(labelled_boxes(row) is not None for row in rows):
        require("pycocotools", "boxes", "Scoring boxes")


@dataclass(frozen=True)
class _ClassMatches:
    """Contains the matches between the labelled and the found boxes of one object class, over all rows."""

    labelled: NDArray[np.int64]
    """The position of the row of each labelled box that is not ignored. The shape is [labelled boxes]."""
    found: NDArray[np.int64]
    """The position of the row of each found box. The shape is [found boxes]."""
    hits: NDArray[np.bool_]
    """Whether a found box is matched, at each IoU threshold from 0.5 to 0.95. The shape is [10, found boxes]."""
    counts: NDArray[np.bool_]
    """Whether a found box counts, which it does not on an ignored object. The shape is that of `hits`."""


class Detections:
    """Contains the boxes that one model found, matched with the labelled ones."""

    def __init__(self, asked: Mapping[int, Row], answers: Mapping[int, str]) -> None:
        labelled = {position: labelled_boxes(row) for position, row in asked.items()}
        self.labelled = {position: boxes for position, boxes in labelled.items() if boxes is not None}
        self.found = {position: found_boxes(asked[position], answers[position]) for position in self.labelled}

    @cached_property
    def scores(self) -> dict[str, float]:
        """Return the values of `BOX_SCORES` over all rows. The dict is empty if there is no box to find."""
        if not any(len(matches.labelled) for matches in self._classes):
            return {}
        return dict(zip(BOX_SCORES, self.weighted(np.ones(max(self.labelled) + 1)).tolist(), strict=True))

    def f1_tally(self, rows: int) -> Tally:
        """Return the tally of each row's F1 score, at an IoU of 0.5. A row with no labelled and no found box has 1."""
        hits, boxes, tally = np.zeros(rows), np.zeros(rows), np.zeros((rows, 2))
        for matches in self._classes:
            hits += np.bincount(matches.found[matches.hits[0]], minlength=rows)
            boxes += np.bincount(np.r_[matches.found[matches.counts[0]], matches.labelled], minlength=rows)
        for position in self.labelled:
            tally[position] = 2 * hits[position] / boxes[position] if boxes[position] else 1, 1
        return tally

    def weighted(self, weights: Floats) -> Floats:
        """Return the values of `BOX_SCORES` if each row stood as many times as its weight says.

        A generated box has no confidence, so a class has one precision and one recall, and no curve. Its average
        precision is that precision at each of COCO's 101 recall levels that is reached, and 0 at the others.
        pycocotools' own sum would rank the boxes by their rows, and so depend on the order of the rows.
        """
        averages, hits, found, labelled = [], 0.0, 0.0, 0.0
        for matches in self._classes:
            box_weights, wanted = weights[matches.found], weights[matches.labelled].sum()
            right, counted = matches.hits @ box_weights, matches.counts @ box_weights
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
    def _classes(self) -> list[_ClassMatches]:
        """Return the matches of each object class, taken from pycocotools' results for each image."""
        images = defaultdict[int, list[dict[str, Any]]](list)
        for image in filter(None, self._evaluation.evalImgs if self.labelled else ()):
            images[image["category_id"]].append(image)

        def joined(of_class: list[dict[str, Any]]) -> _ClassMatches:
            positions = [image["image_id"] for image in of_class]
            labelled = np.repeat(positions, [np.count_nonzero(image["gtIgnore"] == 0) for image in of_class])
            matches, ignored = (
                np.concatenate([image[key] for image in of_class], 1) for key in ("dtMatches", "dtIgnore")
            )
            found = np.repeat(positions, [len(image["dtIds"]) for image in of_class])
            return _ClassMatches(labelled, found, (matches > 0) & ~ignored, ~ignored)

        return list(map(joined, images.values()))

    @cached_property
    def _evaluation(self) -> Any:
        """Return the finished `COCOeval`, in which each row is one image."""
        coco, cocoeval = (require(f"pycocotools.{name}", "boxes", "Scoring boxes") for name in ("coco", "cocoeval"))
        labels = dict.fromkeys(lower_case(box.label) for boxes in self.labelled.values() for box in boxes)
        numbers = {label: number for number, label in enumerate(labels, 1)}  # 0 is for all labels that are made up

        def category(position: int, box: Box) -> int:
            label, wanted = lower_case(box.label), {lower_case(other.label) for other in self.labelled[position]}
            # Where a reference box has no label, the overlap alone decides, whatever the model calls the object.
            return numbers.get("" if "" in wanted and label not in wanted else label, 0)

        def coco_dataset(boxes: Mapping[int, list[Box]]) -> Any:
            positioned = ((position, box) for position, of_row in boxes.items() for box in of_row)
            dataset = coco.COCO()
            dataset.dataset = {
                "images": [{"id": position} for position in boxes],
                "categories": [{"id": number} for number in range(len(numbers) + 1)],
                "annotations": [
                    {"id": number, "image_id": position, "category_id": category(position, box), **_coco(box)}
                    for number, (position, box) in enumerate(positioned, 1)
                ],
            }
            dataset.createIndex()
            return dataset

        with redirect_stdout(io.StringIO()):  # it prints its progress
            evaluation = cocoeval.COCOeval(coco_dataset(self.labelled), coco_dataset(self.found), "bbox")
            evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, np.inf]], ["all"]
            evaluation.params.maxDets = [max(map(len, self.found.values())) + 1]
            evaluation.evaluate()
        return evaluation


def _coco(box: Box) -> dict[str, Any]:
    """Return a box as the fields of a COCO annotation."""
    left, top, right, bottom = box.corners
    # COCO ignores a box whose area is out of range, which is what VOC does with a difficult one.
    area = -1 if box.ignored == "difficult" else (right - left) * (bottom - top)
    return {
        "bbox": [left, top, right - left, bottom - top],
        "area": area,
        "iscrowd": box.ignored == "crowd",
        "score": 1,
    }
