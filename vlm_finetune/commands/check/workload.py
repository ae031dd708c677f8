"""What a run will compute, found by laying out some of its steps as training will."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from vlm_finetune.commands.check.shapes import Shapes
from vlm_finetune.data.encoding.encoder import EncodedRow
from vlm_finetune.data.largest_pass import largest_pass
from vlm_finetune.data.partition import PassLimits, RowCost
from vlm_finetune.data.row import origin_of
from vlm_finetune.data.steps import foreseen_passes, share_out
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.fast_path import STOCK, FastPath
from vlm_finetune.engine.tree.collate import tree_of
from vlm_finetune.utils.cache import DEFAULT_CAP_BYTES

SAMPLED_ROWS = 2000
SAMPLED_EPOCHS = 20


@dataclass(frozen=True)
class Pass:
    tokens: int
    labels: int
    patches: int
    """Those that the vision tower computes at one time."""


@dataclass(frozen=True)
class Workload:
    stock_tokens: int
    tokens: int
    """Through the language model, over the whole run."""
    stock_images: int
    images: int
    """Through the vision tower, over the whole run."""
    saved_share: float
    stored_images: int
    store_bytes: int
    store_cap_bytes: int


def estimate_workload(data: FinetuneDataModule, shapes: Shapes, path: FastPath, device: str, itemsize: int) -> Workload:
    settings, train, total = data.settings, data.splits[0], data.total_steps
    steps = np.unique(np.linspace(0, total - 1, min(total, ceil(SAMPLED_ROWS / settings.data.gbs))).astype(int))
    stock: list[Pass] = []
    fast: list[Pass] = []
    sampled_rows, image_sizes = 0, {}
    sides = [
        (passes, parts, data.pass_limits(device, "packing" in parts, "shared_prefix" in parts))
        for passes, parts in ((stock, STOCK), (fast, path))
    ]
    for step in steps.tolist():
        numbers = data.sampler.rows_of(step)
        sampled_rows += len(numbers)
        for image in (image for number in numbers for image in train.index.row(number).images):
            image_sizes[image.digest] = shapes.measure(image)
        for passes, parts, limits in sides:
            for share in share_out(train.index, numbers, settings.trainer.world_size, limits):
                passes += [each for members in share for each in _passes(members, limits, parts, shapes, data)]
    epochs, rest = divmod(total, data.sampler.steps_per_epoch)
    scale = (epochs * len(train) + rest * settings.data.gbs) / sampled_rows
    stock_tokens, tokens = (round(scale * sum(each.tokens for each in passes)) for passes in (stock, fast))
    logits = round(scale * sum(each.labels for each in fast)) if "sparse_logits" in path else tokens

    patches, values = np.mean(list(image_sizes.values()), axis=0).tolist() if image_sizes else (0, 0)
    cap = DEFAULT_CAP_BYTES if settings.fast.cache_gb is None else int(settings.fast.cache_gb * 10**9)
    frames = max(len(image_sizes), 1) / max(len(set(map(origin_of, image_sizes))), 1)  # the index has a clip as one
    stock_images, images, stored = _image_counts(data, cap / max(frames * values * itemsize, 1))
    images, stored = round(images * frames), round(stored * frames)
    if "vision_cache" not in path:
        images, stored = stock_images, 0

    def operations(tokens: int, logits: int, images: int) -> float:
        """Products with each weight: one forward, one more backward, and a third for a weight that is trained."""
        language = tokens * shapes.language.weights * (2 + shapes.language.is_trained)
        head = logits * shapes.width * shapes.vocabulary * (2 + shapes.language.is_trained)
        tower = images * patches * shapes.vision.weights * (1 + shapes.trains_vision + shapes.vision.is_trained)
        return language + head + tower

    saved = 1 - operations(tokens, logits, images) / operations(stock_tokens, stock_tokens, stock_images)
    store_bytes = round(stored * values * itemsize)
    return Workload(stock_tokens, tokens, stock_images, images, saved, stored, store_bytes, cap)


def heaviest_passes(data: FinetuneDataModule, shapes: Shapes, path: FastPath, limits: PassLimits) -> list[Pass]:
    """The pass that a run rehearses, and alone the rows with the most tokens, labels and images."""
    train, ranks = data.splits[0], data.settings.trainer.world_size
    facts = train.index.facts
    alone = [train.numbers[[np.argmax(facts[name][train.numbers])]] for name in ("tokens", "labels", "image_count")]
    passes = [share_out(train.index, number, 1, limits)[0][0] for number in alone]
    if 1 not in (limits.rows, limits.tokens):
        passes.append(largest_pass(train.index, data.sampler, data.total_steps, ranks, limits))
    return [each for members in passes for each in _passes(members, limits, path, shapes, data)]


def _passes(
    members: list[RowCost], limits: PassLimits, path: FastPath, shapes: Shapes, data: FinetuneDataModule
) -> list[Pass]:
    foreseen = foreseen_passes(data.splits[0].index, members, data.encoder, limits)
    return [_pass(rows, path, shapes, data) for rows, _ in foreseen]


def _pass(rows: list[EncodedRow], path: FastPath, shapes: Shapes, data: FinetuneDataModule) -> Pass:
    patches = [shapes.patches(image) for row in rows for image in row.images]
    at_once = max(patches, default=0) if "vision_cache" in path else sum(patches)
    labels = sum(int(row.supervised.sum()) for row in rows)
    if "packing" not in path:
        return Pass(len(rows) * max(map(len, rows)), labels, at_once)
    _, tree = tree_of(rows, data.encoder.spec.image_token_id, "shared_prefix" in path)
    return Pass(len(tree), labels, at_once)


def _image_counts(data: FinetuneDataModule, room: float) -> tuple[int, int, int]:
    """How often the stock pass encodes an image, how often the fast path does, and how many images it would store."""
    (train, validation), sampler = data.splits, data.sampler
    epochs, rest = divmod(data.total_steps, sampler.steps_per_epoch)
    shown = 0
    steps_with = np.zeros(train.index.summary["images"], dtype=np.int64)
    kinds = min(sampler.epochs_for_all, epochs, SAMPLED_EPOCHS)  # a weighted mix has other rows in each epoch
    whole = [(len(range(epoch, epochs, kinds)), sampler.order(epoch)) for epoch in range(kinds)]
    for repeats, rows in (*whole, (1, sampler.order(epochs)[: rest * sampler.batch_size])):
        images, places = train.index.images_of(rows)
        shown += repeats * len(images)
        np.add.at(steps_with, np.unique(np.stack([images, places // sampler.batch_size]), axis=1)[0], repeats)
    kept = steps_with > (0 if data.settings.fast.cache_dir else 1)
    stored = int(kept.sum())
    if validation is not None:
        stored += len(validation.image_digests() - set(train.index.image_digests[kept].astype(str).tolist()))
    distinct, repeated = int((steps_with > 0).sum()), int(np.maximum(steps_with - 1, 0).sum())
    return shown, distinct + round(repeated * max(1 - room / max(stored, 1), 0)), stored
