"""What holds for every family, on a tiny model with its real processor."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from tests.support.data import as_example, chat, write_jsonl
from tests.support.families import BUILDERS, CAUSAL_BUILDERS, SEQ2SEQ_BUILDERS, UNLIKE, VISION_BUILDERS
from tests.support.runs import make_settings
from tests.support.steps import quiet_trainer
from tests.support.stock import FRAMES, Stock, step_equals_stock
from vlm_finetune import FinetuneDataModule, FinetuneModule
from vlm_finetune.commands.check.plan import plan_facts
from vlm_finetune.data.collate import StockCollator
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.engine.fast_path import PARTS, FastPath, candidate_parts
from vlm_finetune.engine.generation.generator import Generator
from vlm_finetune.engine.kernels.shortcuts import candidate_shortcuts
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.tree.collate import FastCollator
from vlm_finetune.models.anatomy import vision_parameters
from vlm_finetune.models.families import family_of
from vlm_finetune.models.loading import load_trainable_model, outline_model
from vlm_finetune.models.spec import load_spec

FAST_PARTS = {
    **dict.fromkeys(VISION_BUILDERS, PARTS),
    "mllama": ("vision_cache", "sparse_logits"),
    **dict.fromkeys(CAUSAL_BUILDERS, ("packing", "shared_prefix", "sparse_logits")),
    **dict.fromkeys(SEQ2SEQ_BUILDERS, ("sparse_logits",)),
}
TEXT_ROWS = [chat("Say hi.", "Hi!"), chat("Say no, and say it in many words.", "no no no"), chat("Say hi.", "yes")]
TWO_TURNS = chat("one", "two", "three", "yes")
IMAGE_ROWS = [
    chat([None, "What is it?"], "red", images=["0.png"]),
    chat([None, "What is it?"], "green", images=["4.png"]),
    chat([None, "What colour is this?"], "blue one", images=["0.png"]),
    chat(["What is it?", None], "white", images=["1.png"]),
    chat([None, None, "one"], "two", images=["2.png", "0.png"]),
    chat([None, "What is it?"], "red", [None, "three"], "black", images=["0.png", "3.png"]),
]


def mixed_rows(name):
    return TEXT_ROWS + [TWO_TURNS] * (name not in SEQ2SEQ_BUILDERS) + IMAGE_ROWS * (name in VISION_BUILDERS)


def as_row(fields, folder):
    turns = [[part.get("text") for part in each["content"]] for each in fields["messages"]]
    return as_example(turns, [inspect_image(folder / name) for name in fields["images"]])


def encoder_of(model, train_on="answers", **values):
    return RowEncoder(load_spec(make_settings(model, "unused", **values).model), train_on)


@pytest.mark.parametrize("name", BUILDERS)
def test_answers_and_their_end_tokens_are_supervised(model_of, folder, name):
    encoder, frame = encoder_of(model_of(name)), FRAMES[name]
    row = encoder.encode(
        as_row(IMAGE_ROWS[-1] if name in VISION_BUILDERS else chat("one", "red", "two", "black"), folder)
    )
    one_answer = [*SEQ2SEQ_BUILDERS, "paligemma"]
    answers = ["black"] if name in one_answer else ["red", "black"]
    assert encoder.spec.tokenizer.decode(row.labels()[1]) == "".join(frame.before + a + frame.after for a in answers)
    if encoder.spec.tokenizer.bos_token not in (None, "<|im_start|>") and name not in one_answer:
        assert np.flatnonzero(row.input_ids == encoder.spec.tokenizer.bos_token_id).tolist() == [0]


@pytest.mark.parametrize("name", [name for name in VISION_BUILDERS if name != "paligemma"])
def test_training_on_all_text_skips_image_tokens(model_of, folder, name):
    encoder = encoder_of(model_of(name), "all")
    trained = encoder.spec.tokenizer.decode(encoder.encode(as_row(IMAGE_ROWS[-1], folder)).labels()[1])
    assert all(text in trained for text in ("What is it?", "red", "three", "black", FRAMES[name].after))
    assert not any(mark in trained for mark in ("image", "img", "vision", "row_"))


@pytest.mark.parametrize("plain", [False, True], ids=["fast", "plain"])
@pytest.mark.parametrize("name", BUILDERS)
def test_mixed_batch_has_the_stock_loss_and_gradients(model_of, folder, name, plain):
    """The stock side reloads the saved adapter and processor."""
    module, _ = step_equals_stock(model_of(name), FRAMES[name], mixed_rows(name), folder, fast__plain=plain)
    assert module.network.path.on == ([] if plain else list(FAST_PARTS[name]))
    assert not module.network.path.dropped
    assert ("fused_lora" in module.network.path.taken) != plain


@pytest.mark.parametrize("name", [name for name in VISION_BUILDERS if family_of(name).batches_images])
def test_with_the_shortcuts_of_a_gpu(model_of, folder, as_on_a_gpu, name):
    module, _ = step_equals_stock(model_of(name), FRAMES[name], mixed_rows(name), folder)
    assert not module.network.path.dropped
    assert as_on_a_gpu["encode_images"] > 1  # the first is the start-up comparison's
    assert bool(as_on_a_gpu["varlen_attn"]) == (name not in ("gemma3", "paligemma"))  # not causal


@pytest.mark.parametrize("name", ["idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "llava", "gemma3"])
def test_a_pass_over_stored_features_never_reads_from_the_device(model_of, folder, monkeypatch, name):
    """The meta device holds no values, so whatever would wait for a GPU's answer fails on it."""
    settings, encoder = make_settings(model_of(name), "unused"), encoder_of(model_of(name))
    network = Network(load_trainable_model(encoder.spec, settings, torch.float32), encoder, torch.float32)
    shortcuts = candidate_shortcuts(network.base, encoder.spec.family, settings, network.dtype)
    network.path = FastPath(shortcuts=(*shortcuts, "merged_inputs", "varlen_attention"))
    batch = network.collator()([encoder.encode(as_row(row, folder)) for row in mixed_rows(name)])
    batch.features, batch.pixels = network.images.frozen_features({}, batch.pixels, network.device, False), {}
    network.images.begin_step(())
    monkeypatch.setattr("vlm_finetune.engine.network.autocast", lambda *_: nullcontext())
    with network.to("meta").passes():
        network(batch).sum().backward()
    assert all(each.grad.is_meta for each in network.parameters() if each.requires_grad)


@pytest.mark.parametrize("name", VISION_BUILDERS)
def test_trained_tower(model_of, folder, name):
    settings = {"model__train_vision": True, "model__gradient_checkpointing": True}
    module, gradients = step_equals_stock(
        model_of(name), FRAMES[name], IMAGE_ROWS[:3] + TEXT_ROWS[:1], folder, **settings
    )
    assert module.network.path.on == [part for part in FAST_PARTS[name] if part != "vision_cache"]
    in_tower = gradients.keys() & vision_parameters(module.network.base).keys()
    assert any(gradients[each].any() for each in in_tower if "q_proj" in each or "qkv" in each)


@pytest.mark.parametrize(
    ("name", "layers", "in_batches"),
    [
        *((name, 1, False) for name in VISION_BUILDERS),
        *((name, 0, False) for name in ("idefics3", "qwen3_vl", "llava", "gemma4", "mllama")),
        *((name, 1, True) for name in ("smolvlm", "qwen2_5_vl")),
    ],
)
def test_the_end_of_the_vision_side_trains_from_the_store(
    model_of, folder, request, monkeypatch, name, layers, in_batches
):
    if in_batches:
        request.getfixturevalue("as_on_a_gpu")
    rows = IMAGE_ROWS[:5] + TEXT_ROWS[:1]
    settings = {"model__train_vision_layers": layers, "model__gradient_checkpointing": True}
    module, gradients = step_equals_stock(
        model_of(name), FRAMES[name], rows, folder, fast__cache_dir=str(folder / "cache"), **settings
    )
    network = module.network
    assert network.path.on == list(FAST_PARTS[name])
    assert network.path.takes("tower_batches") == in_batches
    on_vision_side = {key: gradients[key] for key in gradients.keys() & vision_parameters(network.base).keys()}
    assert any(gradient.any() for key, gradient in on_vision_side.items() if ".modules_to_save." in key)
    # An adapter in LLaVA's last layer, which it never reads, would have no gradient.
    assert all(gradient.any() for key, gradient in on_vision_side.items() if ".lora_" in key)
    assert len({re.search(r".*\.\d+\.", key)[0] for key in on_vision_side if ".lora_" in key}) == layers

    # A later step has the same gradients, though no image can be decoded.
    monkeypatch.delattr("vlm_finetune.engine.tree.collate.read_pixels")
    network.zero_grad()
    network.images.begin_step(())
    with network.passes():
        for row in rows:
            log_probs = network(network.collator()([network.encoder.encode(as_row(row, folder))]))
            (-log_probs.sum() / module.latest_metrics["supervised_tokens"]).backward()
    for key, gradient in on_vision_side.items():
        assert (network.base.get_parameter(key).grad - gradient).norm() <= 1e-4 * gradient.norm(), key


def test_a_model_that_reads_a_block_which_was_not_stored_computes_its_tower(model_of, folder, monkeypatch):
    monkeypatch.setattr("vlm_finetune.models.vision_cut.output_blocks", lambda _: [])  # as if DeepStack were unknown
    module, _ = step_equals_stock(
        model_of("qwen3_vl"), FRAMES["qwen3_vl"], IMAGE_ROWS[:2], folder, model__train_vision_layers=0
    )
    assert list(module.network.path.off) == ["vision_cache"]
    assert module.network.images.store is None


@pytest.mark.parametrize("name", UNLIKE)
def test_overfits_four_rows_and_answers_as_stock_generation_does(model_of, folder, name):
    """A vision model's four rows differ only in their image, so it cannot learn them without looking."""
    colours = ["red", "green", "blue one", "white"]
    if name in VISION_BUILDERS:
        rows = [chat([None, "What is it?"], colour, images=[f"{n}.png"]) for n, colour in enumerate(colours)]
    else:
        rows = [chat(*pair) for pair in zip(["one", "Say hi.", "How many are there?", "no no"], colours, strict=True)]
    dataset = write_jsonl(folder / "rows.jsonl", rows)
    settings = make_settings(model_of(name), dataset, data__gbs=4, optimizer__lr=0.01, model__max_image_tokens=70)
    module = FinetuneModule(settings)
    quiet_trainer(max_steps=30).fit(module, FinetuneDataModule(settings))
    module.save(folder / "adapter")

    asked = rows + mixed_rows(name)[1::2] + mixed_rows(name)[-2:-1]
    answers = Generator(module.network).generate([as_row(each, folder) for each in asked], 6)
    assert [(answer.text, answer.finished) for answer in answers[:4]] == [(colour, True) for colour in colours]
    stock = Stock(model_of(name), folder / "adapter", FRAMES[name], folder)
    assert [answer.text for answer in answers] == [stock.answer(each, 6) for each in asked]


@pytest.mark.parametrize("name", VISION_BUILDERS)
def test_loss_depends_on_the_image(model_of, folder, name):
    """The two images have one size, and so the same tokens."""
    settings, encoder = make_settings(model_of(name), "unused"), encoder_of(model_of(name))
    network = Network(load_trainable_model(encoder.spec, settings, torch.float32), encoder, torch.float32)
    network.path = candidate_parts(encoder.spec, settings, trains_whole_tower=False)
    rows = [network.encoder.encode(as_row(IMAGE_ROWS[0] | {"images": [image]}, folder)) for image in ("0.png", "4.png")]
    with network.passes():
        first, second = (network(network.collator()([row])).sum().item() for row in rows)
    assert rows[0].input_ids.tolist() == rows[1].input_ids.tolist()
    assert first != pytest.approx(second, rel=1e-3)


# A budget below the tiny model's own, and the fewest tokens that a large image takes if that budget cannot hold.
BUDGETS = {
    **dict.fromkeys(["idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"], (10, None)),
    "gemma4": (100, None),
    "llava": (4, 9),
    "gemma3": (4, 9),
    "paligemma": (4, 9),
    "mllama": (4, 20),
    **dict.fromkeys(["llava_next", "llava_onevision"], (4, 21)),
    **dict.fromkeys(["internvl", "mistral3", "lfm2_vl", "qwen3_vl_moe", "qwen3_5_moe"], (10, None)),
}


@pytest.mark.parametrize("name", VISION_BUILDERS)
def test_image_budget_holds_after_reloading_or_the_plan_says_why_not(model_of, folder, name):
    budget, least = BUDGETS[name]
    dataset = write_jsonl(folder / "rows.jsonl", IMAGE_ROWS[:1])
    data = FinetuneDataModule(make_settings(model_of(name), dataset, model__max_image_tokens=budget))
    spec = data.encoder.spec
    plan = " ".join(text for _, text in plan_facts(data, outline_model(spec, data.settings)))
    assert f"cannot go below {least} tokens" in plan if least else "cannot go below" not in plan

    def stock_tokens(processor, size):
        ids = processor(text=[str(processor.image_token)], images=[[Image.new("RGB", size)]])["input_ids"][0]
        return list(map(int, ids)).count(spec.image_token_id)

    spec.processor.save_pretrained(folder / "saved")
    reloaded = AutoProcessor.from_pretrained(folder / "saved")
    for size in [(5, 7) if name != "mistral3" else (17, 7), (17, 40), (64, 64), (333, 100), (90, 700)]:
        Image.new("RGB", size).save(folder / "sized.png")
        row = as_example([[None, "one"], "two"], [inspect_image(folder / "sized.png")])
        tokens = data.encoder.encode(row).input_ids.tolist().count(spec.image_token_id)
        assert tokens == stock_tokens(reloaded, size)
        assert least or tokens <= budget
    assert least or stock_tokens(AutoProcessor.from_pretrained(model_of(name)), (300, 300)) > budget
    before = reloaded.to_json_string()
    spec.family.apply_image_budget(reloaded, budget)
    assert reloaded.to_json_string() == before


@pytest.mark.parametrize("name", VISION_BUILDERS)
def test_tiny_and_very_thin_images(model_of, folder, name):
    encoder = encoder_of(model_of(name), model__max_image_tokens=70)
    for size in [(1, 1), (1, 3000), (1500, 10)]:
        Image.new("RGB", size, "red").save(folder / "0.png")
        row = encoder.encode(as_row(IMAGE_ROWS[0], folder))
        stock = StockCollator(encoder, torch.float32)([row]).inputs["pixel_values"]
        fast = FastCollator(encoder, torch.float32, FastPath())([row]).pixels[row.images[0].digest]["pixel_values"]
        assert torch.equal(fast, stock)
        assert row.input_ids.tolist().count(encoder.spec.image_token_id) <= 70 or BUDGETS[name][1]
