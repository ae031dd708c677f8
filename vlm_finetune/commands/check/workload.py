"""Estimates how much a run will compute, by dividing some of its steps into passes just as training will."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from vlm_finetune.commands.check.shapes import Shapes
from vlm_finetune.data.encoding.encoder import EncodedRow
from vlm_finetune.data.partition import PassLimits, RowCost
from vlm_finetune.data.passes import foreseen_passes, largest_pass, share_out
from vlm_finetune.data.row import origin_of
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.fast_path import STOCK, FastPath
from vlm_finetune.engine.tree.collate import tree_of
from vlm_finetune.utils.cache import DEFAULT_CAP_BYTES, is_worth_filling

SAMPLED_ROWS = 2000
SAMPLED_EPOCHS = 20


@dataclass(frozen=True)
class Pass:
    """Contains the size of one forward pass."""

    tokens: int
    labels: int
    patches: int
    """The most image patches that the vision tower computes at one time."""
    tail_patches: int
    """The image patches that go through the trained part of the vision side, if it has one."""


@dataclass(frozen=True)
class Workload:
    """Contains the work of a whole run with the fast path, beside its work with the stock pass (`stock_*`)."""

    stock_tokens: int
    tokens: int
    """The tokens that go through the language model in the whole run."""
    stock_images: int
    images: int
    """The images that go through the vision tower in the whole run."""
    saved_share: float
    """The share of the stock pass's arithmetic that the fast path saves."""
    store: dict[str, int]
    """The `images` and `bytes` that the run would write to the feature store, and the store's `cap_bytes`."""


@dataclass(frozen=True)
class ImageWork:
    """Contains what a whole run does with its images. The fields are those of `Workload`."""

    stock_images: int
    images: int
    mean_patches: float
    store: dict[str, int]


def estimate_image_work(data: FinetuneDataModule, shapes: Shapes, path: FastPath, itemsize: int) -> ImageWork:
    """Return how many images the run encodes and stores. `itemsize` is the bytes of one stored value."""
    settings, index = data.settings, data.splits[0].index
    rows = (index.row(number) for step in _sampled_steps(data) for number in data.sampler.rows_of(step))
    image_sizes = {image.digest: shapes.measure(image) for row in rows for image in row.images}
    patches, values = np.mean(list(image_sizes.values()), axis=0).tolist() if image_sizes else (0, 0)
    cap = DEFAULT_CAP_BYTES if settings.fast.cache_gb is None else int(settings.fast.cache_gb * 10**9)
    # The index counts a clip as one image, but the tower may encode each of its frames.
    frames = max(len(image_sizes), 1) / max(len(set(map(origin_of, image_sizes))), 1)
    stock_images, images, stored = _image_counts(data, cap / max(frames * values * itemsize, 1))
    images, stored = round(images * frames), round(stored * frames)
    if "vision_cache" not in path or settings.data.augment:  # An augmented image differs at each visit.
        images, stored = stock_images, 0
    store = {"images": stored, "bytes": round(stored * values * itemsize), "cap_bytes": cap}
    return ImageWork(stock_images, images, patches, store)


def _sampled_steps(data: FinetuneDataModule) -> list[int]:
    """Return evenly spaced steps of the run, which have about `SAMPLED_ROWS` rows together."""
    count = min(data.total_steps, ceil(SAMPLED_ROWS / data.sampler.batch_size))
    return np.unique(np.linspace(0, data.total_steps - 1, count).astype(int)).tolist()


def estimate_workload(data: FinetuneDataModule, shapes: Shapes, path: FastPath, device: str, itemsize: int) -> Workload:
    """Return the run's work, scaled up from evenly spaced steps. `itemsize` is the bytes of one stored value."""
    settings, train, total = data.settings, data.splits[0], data.total_steps
    stock: list[Pass] = []
    fast: list[Pass] = []
    sampled_rows = 0
    sides = [
        (passes, parts, data.pass_limits(device, "packing" in parts, "shared_prefix" in parts))
        for passes, parts in ((stock, STOCK), (fast, path))
    ]
    for step in _sampled_steps(data):
        numbers = data.sampler.rows_of(step)
        sampled_rows += len(numbers)
        for passes, parts, limits in sides:
            for share in share_out(train.index, numbers, settings.trainer.world_size, limits):
                passes += [work for members in share for work in _passes(members, limits, parts, shapes, data)]
    epochs, rest = divmod(total, data.sampler.steps_per_epoch)
    scale = (epochs * len(train) + rest * data.sampler.batch_size) / sampled_rows
    stock_tokens, tokens = (round(scale * sum(work.tokens for work in passes)) for passes in (stock, fast))
    logits = round(scale * sum(work.labels for work in fast)) if "sparse_logits" in path else tokens
    seen = estimate_image_work(data, shapes, path, itemsize)

    def operations(passes: list[Pass], tokens: int, logits: int, images: int) -> float:
        """Count the multiplications: one for a weight going forward, one going backward, and one if it is trained."""
        language_uses = 3 if shapes.language.is_trained else 2
        tail_uses = 3 if shapes.vision.is_trained else 2
        language = tokens * shapes.language.weights * language_uses
        head = logits * shapes.width * shapes.vocabulary * language_uses
        frozen = images * seen.mean_patches * (1 - shapes.backward_share)
        tail = scale * sum(work.tail_patches for work in passes) * shapes.backward_share * tail_uses
        return language + head + (frozen + tail) * shapes.vision.weights

    stock_operations = operations(stock, stock_tokens, stock_tokens, seen.stock_images)
    saved = 1 - operations(fast, tokens, logits, seen.images) / stock_operations
    return Workload(stock_tokens, tokens, seen.stock_images, seen.images, saved, seen.store)


def heaviest_passes(data: FinetuneDataModule, shapes: Shapes, path: FastPath, limits: PassLimits) -> list[Pass]:
    """Return the passes that may need the most memory.

    These are the run's largest pass, and a pass of one row each for the rows with the most tokens, labels and images.
    """
    train, ranks = data.splits[0], data.settings.trainer.world_size
    facts = train.index.facts
    alone = [train.numbers[[np.argmax(facts[name][train.numbers])]] for name in ("tokens", "labels", "image_count")]
    passes = [share_out(train.index, number, 1, limits)[0][0] for number in alone]
    if 1 not in (limits.rows, limits.tokens):
        passes.append(largest_pass(train.index, data.sampler, data.total_steps, ranks, limits))
    return [work for members in passes for work in _passes(members, limits, path, shapes, data)]


def _passes(
    members: list[RowCost], limits: PassLimits, path: FastPath, shapes: Shapes, data: FinetuneDataModule
) -> list[Pass]:
    """Return the sizes of the passes that these rows need. Rows whose answers are generated may need several."""
    foreseen = foreseen_passes(data.splits[0].index, members, data.encoder, limits)
    return [_pass(rows, path, shapes, data) for rows, _ in foreseen]


def _pass(rows: list[EncodedRow], path: FastPath, shapes: Shapes, data: FinetuneDataModule) -> Pass:
    """Return the size of one pass over these sequences, when they are padded or packed as `path` says."""
    patches = [shapes.patches(image) for row in rows for image in row.images]
    at_once = max(patches, default=0) if "vision_cache" in path else sum(patches)
    distinct = {image.digest: shapes.patches(image) for row in rows for image in row.images}
    in_tail = sum(distinct.values() if "vision_cache" in path and not data.settings.data.augment else patches)
    labels = sum(int(row.supervised.sum()) for row in rows)
    if "packing" not in path:
        return Pass(len(rows) * max(map(len, rows)), labels, at_once, in_tail)
    is_augmented = bool(data.settings.data.augment and patches)
    _, tree = tree_of(rows, data.encoder.spec.image_token_id, "shared_prefix" in path and not is_augmented)
    return Pass(len(tree), labels, at_once, in_tail)


def _image_counts(data: FinetuneDataModule, room: float) -> tuple[int, int, int]:
    """Return how many images the stock pass encodes, how many the fast path encodes, and how many it would store.

    `room` is the number of images whose features fit into the cache.
    """
    (train, validation), sampler = data.splits, data.sampler
    epochs, rest = divmod(data.total_steps, sampler.steps_per_epoch)
    shown = 0
    steps_with = np.zeros(train.index.summary["images"], dtype=np.int64)
    kinds = min(sampler.epochs_for_all, epochs, SAMPLED_EPOCHS)  # A weighted mix has other rows in each epoch.
    whole = [(len(range(epoch, epochs, kinds)), sampler.order(epoch)) for epoch in range(kinds)]
    for repeats, rows in (*whole, (1, sampler.order(epochs)[: rest * sampler.batch_size])):
        images, positions = train.index.images_of(rows)
        shown += repeats * len(images)
        np.add.at(steps_with, np.unique(np.stack([images, positions // sampler.batch_size]), axis=1)[0], repeats)
    kept = steps_with > (0 if data.settings.fast.cache_dir else 1)
    stored = int(kept.sum())
    if validation is not None:
        stored += len(validation.image_digests() - set(train.index.image_digests[kept].astype(str).tolist()))
    distinct, repeated = int((steps_with > 0).sum()), int(np.maximum(steps_with - 1, 0).sum())
    reused_share = min(room / max(stored, 1), 1) if is_worth_filling(room, distinct) else 0
    return shown, distinct + round(repeated * (1 - reused_share)), stored
