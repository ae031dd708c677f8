"""`data.augment`: new at each visit, the same in every process, and never in validation."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms

from tests.support.data import draw, write_jsonl
from tests.support.families import BUILDERS
from tests.support.runs import make_settings
from tests.support.steps import one_step
from vlm_finetune import FinetuneDataModule, UserError
from vlm_finetune.data.steps import Placement

CROP = transforms.RandomResizedCrop(24)


def noisy(image):
    """Draws from all three generators, and changes the size."""
    return CROP(image).rotate(random.uniform(0, 90) + np.random.uniform(0, 90))


@pytest.fixture
def rows(tmp_path):
    draw(tmp_path / "a.png", 0)
    return write_jsonl(tmp_path / "a.jsonl", [{"image": "a.png", "question": "What?", "answer": a} for a in "abc"])


def pixels_by_row(step):
    return {batch.row_numbers[0]: batch.inputs["pixel_values"].numpy().tobytes() for batch in step.micro_batches}


def generator_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_each_visit_is_new_and_depends_only_on_the_seed_the_step_and_the_row(tiny_model, rows):
    settings = make_settings(tiny_model, rows, data__augment=noisy, data__mbs=1, data__eval_dataset=str(rows))
    data = FinetuneDataModule(settings)
    steps, before = data.train_dataloader().dataset, generator_states()
    first, second = pixels_by_row(steps[0]), pixels_by_row(steps[1])
    assert generator_states() == before
    assert len({*first.values(), *second.values()}) == 6

    on_two_ranks = [pixels_by_row(replace(steps, placement=Placement(rank, 2))[1]) for rank in range(2)]
    assert on_two_ranks[0] | on_two_ranks[1] == second
    assert pixels_by_row(replace(steps, seed=1)[0]) != first
    settings.data.workers = 1
    assert pixels_by_row(next(iter(data.train_dataloader()))) == first

    settings.data.workers = 0
    validated = pixels_by_row(next(iter(data.val_dataloader())))
    settings.data.augment = None
    assert validated == pixels_by_row(next(iter(data.train_dataloader())))


def collate_fn(examples, processor):
    texts = [f"<image>{example['answer']}" for example in examples]
    batch = processor(text=texts, images=[[example["image"]] for example in examples], return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["input_ids"] == processor.image_token_id, -100)}


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"model__train_vision_layers": 1},
        {"data__collate_fn": collate_fn},
        {"objective__name": "grpo", "objective__rewards": ["exact_match"], "objective__max_new_tokens": 4},
    ],
)
def test_the_model_sees_the_augmented_image_and_no_stored_features(values, tiny_model, rows, tmp_path):
    def step(**more):
        module, _ = one_step(make_settings(tiny_model, rows, **values, **more))
        answers = [answer.text for group in getattr(module.objective, "groups", []) for answer in group.answers]
        return module.latest_metrics, answers

    cache = str(tmp_path / "cache")
    original, original_answers = step(fast__cache_dir=cache)
    stored = set((tmp_path / "cache").glob("features/**/*"))
    augmented, answers = step(fast__cache_dir=cache, data__augment=ImageOps.invert)
    assert set((tmp_path / "cache").glob("features/**/*")) == stored
    assert augmented["images_reused"] == 0

    ImageOps.invert(Image.open(tmp_path / "a.png").convert("RGB")).save(tmp_path / "a.png")
    inverted, inverted_answers = step()
    assert (augmented["loss"], answers) == (pytest.approx(inverted["loss"], rel=1e-5), inverted_answers)
    assert (original["loss"], original_answers) != (pytest.approx(inverted["loss"], rel=1e-5), inverted_answers)


def test_both_sides_of_a_pair_see_the_same_pixels(tiny_model, rows, tmp_path):
    pair = {"image": "a.png", "question": "What?", "chosen": "a", "rejected": "b"}
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [pair])
    (step,) = FinetuneDataModule(
        make_settings(tiny_model, pairs, data__augment=noisy, objective__name="dpo")
    ).train_dataloader()
    chosen, rejected = step.micro_batches[0].inputs["pixel_values"]
    assert torch.equal(chosen, rejected)


@pytest.mark.parametrize(
    ("family", "dataset"),
    [("qwen2_vl", "builtin:motion"), ("idefics3", "builtin:motion"), ("idefics3", "builtin:invoices")],
)
def test_videos_and_pages_are_augmented_too(family, dataset, tmp_path):
    settings = make_settings(BUILDERS[family](tmp_path), dataset, data__split="train[:1]", data__video_frames=2)

    def pixels(augment):
        settings.data.augment = augment
        (step,) = FinetuneDataModule(settings).train_dataloader()
        return [value.tolist() for name, value in step.micro_batches[0].inputs.items() if "pixel_values" in name]

    assert pixels(None) == pixels(Image.Image.copy) != pixels(noisy)


def test_boxes_and_tensors_are_refused(tiny_model, rows):
    with pytest.raises(UserError, match="has boxes or points, and --augment cannot move them"):
        FinetuneDataModule(make_settings(tiny_model, "builtin:shapes", data__augment=noisy)).prepare_data()
    with pytest.raises(UserError, match="must return a PIL image, and returned a Tensor"):
        FinetuneDataModule(make_settings(tiny_model, rows, data__augment=transforms.ToTensor())).check_augment()
