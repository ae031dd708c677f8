import random
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.support.scoring import FRAME, scores_for
from vlm_finetune.config.objective import ObjectiveSettings
from vlm_finetune.data.boxes import Box, Boxes
from vlm_finetune.data.row import Generation, Row, Turn
from vlm_finetune.metrics.detection import Detections
from vlm_finetune.metrics.rewards import Rewards


def detections(pairs):
    """Each pair is the labelled boxes and the found ones."""
    rows = [Row("", (Turn.of("assistant", Boxes("", "list", tuple(own), frame=FRAME)),)) for own, _ in pairs]
    answers = ["\n".join(f"{box.label} {list(box.corners)}" for box in found) for _, found in pairs]
    return Detections(dict(enumerate(rows)), dict(enumerate(answers)))


def random_pairs(seed):
    rng = random.Random(seed)

    def box():
        left, top = rng.randint(20, 700), rng.randint(20, 700)
        return Box(rng.choice("abc"), (left, top, left + rng.randint(60, 200), top + rng.randint(60, 200)))

    def near(box):
        return replace(box, corners=tuple(each + rng.randint(-20, 20) for each in box.corners))

    labelled = [[box() for _ in range(rng.randint(0, 4))] for _ in range(12)]
    return [(own, [near(each) for each in own if rng.random() < 0.8] + [box()] * rng.randint(0, 1)) for own in labelled]


@pytest.mark.parametrize("seed", range(3))
def test_map_is_cocos_own_with_the_false_boxes_first_and_equals_the_sums_that_are_resampled(seed):
    """Boxes that share one confidence have one precision. COCO finds it where no right box outranks a false one."""

    def annotations(side):
        return [
            {"image_id": place, "category_id": ord(box.label), "bbox": [x, y, right - x, bottom - y], "score": 1}
            for place, pair in enumerate(pairs)
            for box in pair[side]
            for x, y, right, bottom in [box.corners]
        ]

    pairs, empty = random_pairs(seed), COCO()
    empty.dataset = {"images": [{"id": n} for n in range(12)], "categories": [{"id": ord(n)} for n in "abc"]}
    empty.createIndex()

    def coco_evaluation(found, threshold):
        evaluation = COCOeval(empty.loadRes(annotations(0)), empty.loadRes(found), "bbox")
        evaluation.params.iouThrs, evaluation.params.areaRng = np.array([threshold]), [[0, 1e10]]
        evaluation.evaluate(), evaluation.accumulate()
        return evaluation

    def coco_map(threshold):
        matched = filter(None, coco_evaluation(annotations(1), threshold).evalImgs)
        right = {number for image in matched for number in np.array(image["dtIds"])[image["dtMatches"][0] > 0]}
        ranked = [box | {"score": 0.5 if number in right else 1} for number, box in enumerate(annotations(1), 1)]
        return coco_evaluation(ranked, threshold).eval["precision"][..., -1].mean()

    ours, theirs = detections(pairs), [coco_map(threshold) for threshold in np.linspace(0.5, 0.95, 10)]
    assert 0.1 < ours.scores["map50_95"] < ours.scores["map50"] < 0.95
    assert [ours.scores["map50_95"], ours.scores["map50"]] == pytest.approx([np.mean(theirs), theirs[0]])
    assert ours.weighted(np.ones(12)) == pytest.approx(list(ours.scores.values()))
    assert ours.weighted(np.arange(12) % 2.0) == pytest.approx(list(detections(pairs[1::2]).scores.values()))


def test_what_counts_as_found():
    cat, dog, inside_dog = Box("cat", (0, 0, 100, 100)), Box("dog", (500, 500, 900, 900)), (500, 500, 600, 600)
    found = detections(
        [
            ([cat, dog], [replace(cat, label="CAT"), cat, replace(dog, label="wolf")]),
            ([replace(dog, ignored="crowd")], [Box("dog", inside_dog)]),
            ([replace(dog, ignored="difficult")], [dog, Box("dog", inside_dog)]),
            ([], []),
        ]
    )
    assert found.scores == pytest.approx({"map50": 0.25, "map50_95": 0.25, "box_precision": 0.25, "box_recall": 0.5})
    assert found.f1_tally(5).tolist() == [[0.4, 1], [1, 1], [0, 1], [1, 1], [0, 0]]
    assert set(detections([([cat], [])]).scores.values()) == {0}
    assert detections([([], [cat])]).scores == detections([]).scores == {}


def test_box_f1_is_a_reward():
    row = Row("", (Turn.of("assistant", Boxes("", "list", (Box("cat", (0, 0, 100, 100)),), frame=FRAME)),))
    texts = ["cat 000 000 090 100", "cat 000 000 090 100\ndog 000 000 090 100", "[]"]
    rewards = Rewards(ObjectiveSettings(name="grpo", rewards=["box_f1"]).named_rewards)
    rewarded = rewards(row, [Generation([], text, True) for text in texts])
    assert [each.total for each in rewarded] == pytest.approx([1, 2 / 3, 0])


def test_map_does_not_depend_on_the_order_of_the_rows():
    cat, elsewhere = Box("cat", (0, 0, 100, 100)), Box("cat", (500, 500, 600, 600))
    pairs = [([cat], [cat])] * 20 + [([cat], [elsewhere])] * 20
    for ordered in (pairs, pairs[::-1], random.Random(0).sample(pairs, 40)):
        assert detections(ordered).scores["map50"] == pytest.approx(0.5 * 51 / 101)


@pytest.mark.parametrize(
    "answer",
    [
        "[100, 100, 300, 300]",
        '[{"bbox_2d": [100, 100, 300, 300], "label": "cat"}]',
        "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(100,100),(300,300)<|box_end|>",
        "<ref>cat</ref><box>[[100, 100, 300, 300]]</box>",
    ],
)
def test_a_right_box_counts_under_any_name_where_the_reference_has_none(answer):
    def scores(label, corners):
        return scores_for([answer], [Boxes("box", "box", (Box(label, corners),), frame=FRAME)]).totals

    assert set(scores("", (100, 100, 300, 300)).values()) == {1}
    assert set(scores("", (500, 500, 700, 700)).values()) == set(scores("dog", (100, 100, 300, 300)).values()) == {0}
