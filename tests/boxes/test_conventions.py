"""What is written for each family points at the object in the pixels that its processor makes."""

import json
import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from PIL import Image

from tests.support.families import BUILDERS
from vlm_finetune.config.model import ModelSettings
from vlm_finetune.data.boxes import Box, Boxes
from vlm_finetune.data.encoding.box_answers import list_in_pixels, read_boxes, sentence_in_pixels
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.row import BadRow, ImageFile, Row, Turn
from vlm_finetune.models.spec import load_spec

CAT = Box("cat", (160, 120, 320, 480))
MORE = ["internvl", "lfm2_vl", "paligemma"]


@pytest.fixture(scope="module")
def encoder_of(tmp_path_factory):
    @cache
    def encoder(family, **settings):
        model = BUILDERS[family](tmp_path_factory.mktemp(family))
        return RowEncoder(load_spec(ModelSettings(name=str(model), max_image_tokens=64, **settings)))

    return encoder


def written(encoder, parts, size=(640, 480)):
    row = Row("here", (Turn.of("user", ImageFile("a.png", "0", *size), "Find."), Turn.of("assistant", *parts)))
    return encoder.boxes.written(row).turns[-1]


def listed(encoder, boxes, size=(640, 480)):
    return written(encoder, [Boxes("", "list", tuple(boxes))], size).parts[0]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("idefics3", "cat 250 250 500 999"),
        ("qwen2_vl", "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(250,250),(500,1000)<|box_end|>"),
        ("qwen3_vl", '[{"bbox_2d": [250, 250, 500, 1000], "label": "cat"}]'),
        ("gemma3", '[{"box_2d": [250, 250, 1000, 500], "label": "cat"}]'),
        ("llava", "cat [0.250, 0.312, 0.500, 0.875]"),
        ("llava_next", "cat [0.250, 0.250, 0.500, 1.000]"),
        ("internvl", "<ref>cat</ref><box>[[250, 250, 500, 1000]]</box>"),
        ("lfm2_vl", '[{"label": "cat", "bbox": [0.250, 0.250, 0.500, 1.000]}]'),
        ("paligemma", "<loc0256><loc0256><loc1023><loc0512> cat"),
    ],
)
def test_each_family_has_its_own(family, text, encoder_of):
    assert listed(encoder_of(family), [CAT, replace(CAT, ignored="crowd")]).text == text
    assert listed(encoder_of(family), []).text == "[]"


@pytest.mark.parametrize("size", [(640, 480), (333, 901), (3000, 20)])
def test_qwen25_boxes_are_pixels_of_what_the_processor_makes(size, encoder_of):
    encoder, corners = encoder_of("qwen2_5_vl"), (size[0] // 4, 0, size[0] // 2, size[1] // 2)
    image = Image.new("RGB", size, "white")
    image.paste("black", corners)
    _, *grid = encoder.image_tokens.pixels(image, torch.float32)["image_grid_thw"][0].tolist()
    sides = [cells * encoder.spec.processor.image_processor.patch_size for cells in reversed(grid)]
    dark = encoder.image_tokens.fitted(image).resize(sides).convert("L").point(lambda value: value < 200).getbbox()
    assert json.loads(listed(encoder, [Box("a", corners)], size).text)[0]["bbox_2d"] == pytest.approx(dark, abs=1)


def test_llava_boxes_of_an_earlier_run_are_shares_of_its_crop(encoder_of):
    encoder, image = encoder_of("llava", family_table=2), Image.new("RGB", (640, 480))
    image.paste("white", CAT.corners)
    bright = encoder.image_tokens.pixels(image, torch.float32)["pixel_values"][0, 0] > 0
    seen = [edge / len(bright) for edge in Image.fromarray(bright.numpy()).getbbox()]
    cropped_away = Box("dog", (0, 0, 70, 100))
    assert json.loads(listed(encoder, [CAT, cropped_away]).text.removeprefix("cat")) == pytest.approx(seen, abs=0.01)
    with pytest.raises(BadRow, match="outside the square"):
        written(encoder, [Boxes("", "box", (cropped_away,))])


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3", "llava", *MORE])
def test_what_is_written_is_read_back(family, encoder_of):
    rng = random.Random(0)
    for _ in range(50):
        width, height = rng.randint(300, 900), rng.randint(300, 900)
        spans = [[(side - 300) / 2 + at for at in sorted(rng.sample(range(300), 2))] for side in (width, height)]
        label = rng.choice(["cat", 'a "b" {c}', "größe 007", "50", "item 100"])
        box = Box(label, (spans[0][0], spans[1][0], spans[0][1], spans[1][1]))
        part = listed(encoder_of(family), [box, box], (width, height))
        step = max(seen / scale for seen, scale in zip(part.frame.seen, part.frame.scale, strict=True))
        found = read_boxes(part.text, part.frame, is_list=True)
        assert [each.label for each in found] == [label] * 2
        assert found[1].corners == pytest.approx(
            box.corners, abs=step / (2000 if family in ("llava", "lfm2_vl") else 2) + 1e-6
        )


def test_boxes_in_a_sentence(encoder_of):
    parts = [
        Boxes("", "name", (Box("cat", ()),)),
        Boxes("", "box", (CAT,)),
        " at ",
        Boxes("", "box", (Box("", (64, 48)),)),
    ]
    for family, text, label in [
        ("qwen3_vl", "cat[250, 250, 500, 1000] at [100, 100]", ""),
        ("qwen2_vl", "<|box_start|>(250,250),(500,1000)<|box_end|> at <|box_start|>(100,100)<|box_end|>", "cat"),
        ("internvl", "<ref>cat</ref><box>[[250, 250, 500, 1000]]</box> at <box>[[100, 100]]</box>", "cat"),
    ]:
        turn = written(encoder_of(family), parts)
        assert turn.text.endswith(text) and turn.parts[1].boxes[0].label == label
        back = sentence_in_pixels(turn.text, turn.parts[1].frame)
        assert back == "cat[160.0, 120.0, 320.0, 480.0] at [64.0, 48.0]"


def test_paligemmas_labels_follow_their_boxes(encoder_of):
    part = listed(encoder_of("paligemma"), [CAT, Box("a; b", (0, 0, 640, 48))])
    assert part.text == "<loc0000><loc0000><loc0102><loc1023> a; b ; <loc0256><loc0256><loc1023><loc0512> cat"
    assert [box.label for box in read_boxes(part.text, part.frame, is_list=True)] == ["a; b", "cat"]
    assert len(read_boxes(part.text[:-14], part.frame, is_list=True)) == 1
    assert sentence_in_pixels("At <loc0000><loc1023>.", part.frame) == "At [640.0, 0.0]."


def test_a_run_on_lists_leaves_other_answers_alone(encoder_of):
    part = listed(encoder_of("qwen3_vl"), [CAT])
    assert json.loads(list_in_pixels(f"```json\n{part.text}\n```", part.frame)) == [CAT.to_json()]
    for text in ("[]", "Between [2, 5].", "[1, 2, 3, 4]", '{"sizes": [1, 2, 3, 4]}'):
        assert list_in_pixels(text, part.frame) == text


def test_a_box_that_was_cut_off_is_not_found(encoder_of):
    for family, cut in [("idefics3", 1), ("qwen3_vl", 4), ("qwen2_vl", 12)]:
        part = listed(encoder_of(family), [CAT, CAT])
        assert len(read_boxes(part.text[:-cut], part.frame, is_list=True)) == 1


@pytest.mark.parametrize("family", ["idefics3", "llava", "gemma3", "qwen2_vl", "qwen3_vl", *MORE])
def test_a_list_of_objects_is_told_from_other_numbers(family, encoder_of):
    boxes = (encoder := encoder_of(family)).boxes
    assert all(boxes.is_list(listed(encoder, [CAT] * count).text) for count in (1, 2))
    assert not any(map(boxes.is_list, ["Shop\nTel 555 123 456 789", "Sizes: [1, 2, 3, 4].", '[{"label": "x"}]']))
