"""Numbers that are no boxes stay as the model wrote them, in `predict` and `serve` alike."""

from dataclasses import replace

import pytest

from vlm_finetune.data.row import BadRow, Generation, ImageFile, Row, Turn
from vlm_finetune.engine.generation.generator import Sampling
from vlm_finetune.runs.answerer import RunAnswerer
from vlm_finetune.runs.provenance import Provenance
from vlm_finetune.runs.saved_run import SavedRun

ROW = Row("", (Turn.of("user", ImageFile("a.png", "0", 1998, 1998), "Read it."),))
SENTENCES = {"convention": "plain", "forms": ["box"], "numbers": [4], "prompt": None}
LISTS = SENTENCES | {"forms": ["list"], "prompt": "Detect."}
ONLY_BOXES, ALSO_TEXT = {"in_every_answer": True}, {"in_every_answer": False}
RECEIPT = "Shop\nTel 555 123 656 789"


def test_a_box_is_converted_by_the_image_that_training_had_boxes_on(tiny_model):
    def answerer(images):
        boxes = SENTENCES | ONLY_BOXES | {"images": images}
        return RunAnswerer(replace(SavedRun.open(tiny_model, {}), provenance=Provenance(".", "", [], boxes=boxes)))

    row = Row("", (Turn.of("user", ImageFile("b.png", "1", 999, 999), *ROW.turns[0].parts),))
    answer = answerer([1]).postprocessor.apply(row, Sampling(1), Generation([], "[10, 20, 30, 40]", True))
    assert answer.text == "[20.0, 40.0, 60.0, 80.0]"
    with pytest.raises(BadRow, match="differ in size"):
        answerer([0, 1]).check(row)


@pytest.mark.parametrize(
    ("boxes", "written", "expected"),
    [
        (SENTENCES | ALSO_TEXT, "[2019, 2020]", None),
        (SENTENCES | ALSO_TEXT, "Pages [3, 14], marks [9, 7, 5, 3]", None),
        (SENTENCES | ALSO_TEXT, "From (1, 2), (3, 4)", None),
        (SENTENCES | ALSO_TEXT, RECEIPT, None),
        (SENTENCES | ALSO_TEXT, "At [10, 20, 30, 40].", "At [20.0, 40.0, 60.0, 80.0]."),
        (SENTENCES | ALSO_TEXT | {"numbers": [2]}, "[2019, 2020] at [3, 14]", "[2019, 2020] at [6.0, 28.0]"),
        (SENTENCES | ALSO_TEXT | {"convention": "qwen2"}, "[10, 20, 30, 40]", None),
        (
            SENTENCES | ALSO_TEXT | {"convention": "qwen2"},
            "<|box_start|>(0,0),(500,1003)<|box_end|>",
            "[0.0, 0.0, 999.0, 1998.0]",
        ),
        (SENTENCES, "Pages [3, 14]", None),  # a run of 0.1.0 does not say what else it learnt
        (SENTENCES | ONLY_BOXES, "[2019, 2020]", None),
        (SENTENCES | ONLY_BOXES, "[10, 20, 30, 1003]", "[20.0, 40.0, 60.0, 1998.0]"),
        (LISTS | ALSO_TEXT, RECEIPT, None),
        (LISTS, RECEIPT, None),
        (LISTS | ALSO_TEXT, "red 100 100 200 200", '[{"label": "red", "xyxy": [200.0, 200.0, 400.0, 400.0]}]'),
    ],
)
def test_only_boxes_become_pixels(tiny_model, boxes, written, expected):
    run = replace(SavedRun.open(tiny_model, {}), provenance=Provenance(".", "", [], boxes=boxes))
    answer = RunAnswerer(run).postprocessor.apply(ROW, Sampling(1), Generation([], written, True))
    assert answer.text == (expected or written)
