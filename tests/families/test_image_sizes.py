"""The tokens that are counted from an image's size are the processor's and the model's, under any budget."""

import random
import re

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from tests.support.data import chat, write_jsonl
from tests.support.runs import column, make_settings, run_here, train_flags
from tests.support.stock import FRAMES, Stock
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.models.loading import load_base_model
from vlm_finetune.models.spec import load_spec

# The fewest tokens that a large image can take, and the most that one takes with the tiny model's own settings.
RANGES = {
    "internvl": (4, 28),
    "lfm2_vl": (1, 80),
    "llava_next": (21, 51),
    "llava_onevision": (21, 54),
    "mistral3": (4, 36),
    "paligemma": (9, 9),
    "qwen3_vl_moe": (1, 64),
}


@pytest.mark.parametrize("name", RANGES)
def test_tokens_of_any_size(model_of, name):
    rng, (least, most) = random.Random(0), RANGES[name]
    for budget in {1, least, (least + 2 * most) // 3, 1024}:
        settings = make_settings(model_of(name), "unused", model__max_image_tokens=budget).model
        spec = load_spec(settings)
        images, model, counts = RowEncoder(spec).image_tokens, load_base_model(spec, settings, torch.float32), []
        sizes = [(1, 1), (1, 300), (300, 2), (200, 200), (300, 200)]
        sizes += [(round(200 ** rng.random() ** 0.4), round(200 ** rng.random() ** 0.4)) for _ in range(60)]
        for number, size in enumerate(sizes):
            image = Image.new("RGB", size)
            text = spec.processor(text=[images.placeholder], images=[[images.fitted(image)]], add_special_tokens=False)
            stock = spec.tokenizer.decode(text["input_ids"][0]).removesuffix("<bos>\n")  # as PaliGemma's adds
            assert images.expansion(*size) == stock, (budget, size)
            counts.append(stock.count(images.placeholder))
            if number < 12:
                with torch.no_grad():
                    features = spec.family.encode_image(model, images.pixels(image, torch.float32))
                (embeds,) = (each for each in features.values() if each.is_floating_point())
                assert embeds.shape[-2] * (len(embeds) if "batched" in features else 1) == counts[-1], (budget, size)
        assert max(counts) <= max(budget, least), budget
        assert max(counts) > min(budget, most) / 2, budget


def test_a_budget_that_lowers_llavas_grids_reaches_the_card_and_the_export(model_of, folder):
    """The model has the list of grids too, and fails on the pixels of a processor that has another."""
    rows, run = [chat([None, "What is it?"], "red", images=["0.png"])], folder / "run"
    flags = train_flags(model_of("llava_onevision"), write_jsonl(folder / "rows.jsonl", rows), run, "--max-steps", 1)
    assert run_here(*flags, "--max-image-tokens", 21, "--lr", 0) == 0
    assert run_here("export", run, "--output", folder / "merged") == 0
    for result in (run / "adapter", folder / "merged"):
        code = re.search(r"```python\n(.*?processor = .*?\n)", (result / "README.md").read_text(), re.DOTALL)[1]
        code = code.replace("path/to/the/base/model", str(model_of("llava_onevision")))
        exec(code.replace("path/to/this/folder", str(result)), names := {})
        stock = Stock(model_of("llava_onevision"), run / "adapter", FRAMES["llava_onevision"], folder)
        stock.model, stock.processor = names["model"].requires_grad_(), names["processor"]
        assert stock.processor.image_processor.image_grid_pinpoints == [[24, 24]]
        assert [stock.backward(rows)[0]] == pytest.approx(column(run, "loss"), rel=1e-4)
    assert len(AutoProcessor.from_pretrained(model_of("llava_onevision")).image_processor.image_grid_pinpoints) == 9
