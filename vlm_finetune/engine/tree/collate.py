"""Implements the collator of the fast path.

Its batches have a prefix tree in place of padding, and stored image features.
"""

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
    """Represents a micro-batch for the fast path.

    Its images are kept apart from `inputs`, once each, by their digests.
    """

    tree: PrefixTree | None = None
    """The rows' prefix tree, or None if the rows are padded."""
    layout: TreeLayout | None = None
    """The tree's blocks and masks. It is set when the batch goes through the model."""
    image_order: list[str] = field(default_factory=list)
    """The digest of each image in `input_ids`, in order."""
    features: dict[str, Features] = field(default_factory=dict)
    """The features of the images that were found in the store."""
    pixels: dict[str, Pixels] = field(default_factory=dict)
    """The pixels of the other images."""

    def pin_memory(self) -> None:
        super().pin_memory()
        for tensors in (*self.features.values(), *self.pixels.values()):
            tensors.update({name: tensor.pin_memory() for name, tensor in tensors.items()})


@dataclass
class FastCollator:
    """Turns encoded rows into a `FastBatch`. It decodes only the images whose features are not in the store."""

    encoder: RowEncoder
    dtype: torch.dtype
    path: FastPath
    store: FeatureStore | None = None
    padding_side: Side = "right"

    def __call__(self, rows: list[EncodedRow]) -> FastBatch:
        batch = self._packed(rows) if "packing" in self.path else self._padded(rows)
        images = {image.digest: (image, row) for row in batch.rows for image in row.images}
        for digest, (image, row) in images.items():
            features = self.store.get(digest) if self.store else None
            if features:
                batch.features[digest] = features
            else:
                batch.pixels[digest] = read_pixels(image, row, self.encoder, self.dtype)
        return batch

    def _padded(self, rows: list[EncodedRow]) -> FastBatch:
        inputs = padded_inputs(rows, self.encoder, self.padding_side)
        order = [image.digest for row in rows for image in row.images]
        return FastBatch(rows, inputs, Labels.of_padded(rows, inputs["input_ids"].shape[1]), image_order=order)

    def _packed(self, rows: list[EncodedRow]) -> FastBatch:
        """Return a batch whose `input_ids`, of shape (1, nodes), are the rows' prefix tree. It has no images yet."""
        image_token = self.encoder.spec.image_token_id
        trimmed, tree = tree_of(rows, image_token, "shared_prefix" in self.path)
        digest_by_last_node = {
            int(path[_image_positions(row, span, image_token)[-1]]): image.digest
            for row, path in zip(trimmed, tree.paths, strict=True)
            for image, span in zip(row.images, row.image_spans, strict=True)
        }
        inputs = {"input_ids": torch.from_numpy(tree.flatten([row.input_ids for row in trimmed]))[None]}
        order = [digest_by_last_node[node] for node in sorted(digest_by_last_node)]
        labels = Labels.of(rows, tree.paths)
        return FastBatch(trimmed, inputs, labels, tree=tree, image_order=order)


def tree_of(rows: list[EncodedRow], image_token: int | None, shares: bool) -> tuple[list[EncodedRow], PrefixTree]:
    """Return the rows cut off at their last labels, since later tokens do not affect the loss, and their tree.

    `shares` says whether rows share the nodes of a common prefix.
    """
    trimmed = [row.head(int(row.labels()[0][-1]) + 1) for row in rows]
    made_up_ids: dict[str | bytes, int] = {}

    def made_up_id(content: str | bytes) -> int:
        """Return a negative token id that stands for this content, and so equals no real token's."""
        return made_up_ids.setdefault(content, -1 - len(made_up_ids))

    keys = []
    for row in trimmed:
        key = row.input_ids.copy()
        # All images have the same token, but rows may share those nodes only if they have the same image.
        for image, span in zip(row.images, row.image_spans, strict=True):
            key[_image_positions(row, span, image_token)] = made_up_id(image.digest)
        # In a bidirectional prefix each token depends on all the others, so it is shared whole or not at all.
        if row.prefix_length:
            key[: row.prefix_length] = made_up_id(key[: row.prefix_length].tobytes())
        keys.append(key)
    tree = build_tree(keys, shares)
    if any(row.prefix_length for row in trimmed):
        ends = [
            np.where(np.arange(len(path)) < row.prefix_length, path[row.prefix_length - 1], -1)
            for row, path in zip(trimmed, tree.paths, strict=True)
        ]
        tree = replace(tree, two_way_end=tree.flatten(ends))
    return trimmed, tree


def _image_positions(row: EncodedRow, span: tuple[int, int], image_token: int | None) -> Numbers:
    """Return the positions of the image tokens within one image's span of the row. The span also has markers."""
    return span[0] + np.flatnonzero(row.input_ids[slice(*span)] == image_token)
