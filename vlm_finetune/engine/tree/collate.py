"""The fast batch: a prefix tree in place of padding, and stored features in place of pixels."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from vlm_finetune.data.batch import Labels, MicroBatch
from vlm_finetune.data.collate import Side, padded_inputs, read_pixels
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.index.row_index import Numbers
from vlm_finetune.engine.fast_path import FastPath
from vlm_finetune.engine.tree.attention import TreeLayout
from vlm_finetune.engine.tree.prefix_tree import PrefixTree, build_tree
from vlm_finetune.engine.vision.store import FeatureStore
from vlm_finetune.models.families import Features, Pixels


@dataclass
class FastBatch(MicroBatch):
    tree: PrefixTree | None = None
    """None where the rows are padded."""
    layout: TreeLayout | None = None
    """Of the tree, once the batch has been through the model."""
    image_order: list[str] = field(default_factory=list)
    """The digest of each image in `input_ids`, in order."""
    features: dict[str, Features] = field(default_factory=dict)
    pixels: dict[str, Pixels] = field(default_factory=dict)
    """Of the images whose features are not stored."""

    def pin_memory(self) -> None:
        super().pin_memory()
        for tensors in (*self.features.values(), *self.pixels.values()):
            tensors.update({name: tensor.pin_memory() for name, tensor in tensors.items()})


@dataclass
class FastCollator:
    encoder: RowEncoder
    dtype: torch.dtype
    path: FastPath
    store: FeatureStore | None = None
    padding_side: Side = "right"

    def __call__(self, rows: list[EncodedRow]) -> FastBatch:
        batch = self._packed(rows) if "packing" in self.path else self._padded(rows)
        images = {image.digest: (image, row) for row in batch.rows for image in row.images}
        for digest, (image, row) in images.items():
            if self.store and (features := self.store.get(digest)):
                batch.features[digest] = features
            else:
                batch.pixels[digest] = read_pixels(image, row, self.encoder, self.dtype)
        return batch

    def _padded(self, rows: list[EncodedRow]) -> FastBatch:
        inputs = padded_inputs(rows, self.encoder, self.padding_side)
        order = [image.digest for row in rows for image in row.images]
        return FastBatch(rows, inputs, Labels.of_padded(rows, inputs["input_ids"].shape[1]), image_order=order)

    def _packed(self, rows: list[EncodedRow]) -> FastBatch:
        image_token = self.encoder.spec.image_token_id
        needed, tree = tree_of(rows, image_token, "shared_prefix" in self.path)
        placed = {
            int(path[_image_positions(row, span, image_token)[-1]]): image.digest
            for row, path in zip(needed, tree.paths, strict=True)
            for image, span in zip(row.images, row.image_spans, strict=True)
        }
        inputs = {"input_ids": torch.from_numpy(tree.flatten([row.input_ids for row in needed]))[None]}
        order = [placed[node] for node in sorted(placed)]
        labels = Labels.of(rows, tree.paths)
        return FastBatch(needed, inputs, labels, tree=tree, image_order=order)


def tree_of(rows: list[EncodedRow], image_token: int | None, shares: bool) -> tuple[list[EncodedRow], PrefixTree]:
    """The rows up to their last labels, after which no token affects the loss, and their tree."""
    needed, numbers = [row.head(int(row.labels()[0][-1]) + 1) for row in rows], dict[str | bytes, int]()
    keys = [row.input_ids.copy() for row in needed]
    for row, own in zip(needed, keys, strict=True):  # an image token is identified by its image
        for image, span in zip(row.images, row.image_spans, strict=True):
            own[_image_positions(row, span, image_token)] = -1 - numbers.setdefault(image.digest, len(numbers))
        if row.prefix_length:  # each of its tokens sees all the others, so it is shared whole or not at all
            own[: row.prefix_length] = -1 - numbers.setdefault(own[: row.prefix_length].tobytes(), len(numbers))
    tree = build_tree(keys, shares)
    if any(row.prefix_length for row in needed):
        ends = [
            np.where(np.arange(len(path)) < row.prefix_length, path[row.prefix_length - 1], -1)
            for row, path in zip(needed, tree.paths, strict=True)
        ]
        tree = replace(tree, two_way_end=tree.flatten(ends))
    return needed, tree


def _image_positions(row: EncodedRow, span: tuple[int, int], image_token: int | None) -> Numbers:
    return span[0] + np.flatnonzero(row.input_ids[slice(*span)] == image_token)
