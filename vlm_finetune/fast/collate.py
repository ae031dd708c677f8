"""The fast batch: a prefix tree in place of padding, and stored features in place of pixels."""

from dataclasses import dataclass, field

import numpy as np
import torch

from vlm_finetune.data.batch import Labels, MicroBatch
from vlm_finetune.data.collate import Side, pad_rows, read_image
from vlm_finetune.data.encoding import EncodedRow, RowEncoder
from vlm_finetune.data.index import Numbers
from vlm_finetune.fast.attention import TreeLayout
from vlm_finetune.fast.parts import FastPath
from vlm_finetune.fast.store import FeatureStore
from vlm_finetune.fast.tree import PrefixTree, build_tree
from vlm_finetune.models.families import Features, Pixels


@dataclass
class FastBatch(MicroBatch):
    tree: PrefixTree | None = None
    """None where the rows are padded."""
    labelled: Numbers = field(default_factory=lambda: np.empty(0, dtype=np.int64))
    """The tree's nodes that have a label, each once."""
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
                assert self.encoder.image_tokens is not None
                batch.pixels[digest] = self.encoder.image_tokens.pixels(read_image(image, row), self.dtype)
        return batch

    def _padded(self, rows: list[EncodedRow]) -> FastBatch:
        inputs = pad_rows(rows, self.encoder.spec.tokenizer.pad_token_id, self.padding_side)
        order = [image.digest for row in rows for image in row.images]
        return FastBatch(rows, inputs, Labels.of_padded(rows, inputs["input_ids"].shape[1]), image_order=order)

    def _packed(self, rows: list[EncodedRow]) -> FastBatch:
        # No loss depends on a token after the last position that has a label.
        needed = [row.head(int(row.labels()[0][-1]) + 1) for row in rows]
        numbers: dict[str, int] = {}
        tree = build_tree([self._keys(row, numbers) for row in needed], "shared_prefix" in self.path)
        placed = {
            int(path[self._image_positions(row, span)[-1]]): image.digest
            for row, path in zip(needed, tree.paths, strict=True)
            for image, span in zip(row.images, row.image_spans, strict=True)
        }
        inputs = {"input_ids": torch.from_numpy(tree.flatten([row.input_ids for row in needed]))[None]}
        order = [placed[node] for node in sorted(placed)]
        labels = Labels.of(rows, tree.paths)
        return FastBatch(needed, inputs, labels, tree=tree, labelled=np.unique(labels.positions), image_order=order)

    def _keys(self, row: EncodedRow, numbers: dict[str, int]) -> Numbers:
        """The row's tokens, where an image token is identified by its image."""
        keys = row.input_ids.copy()
        for image, span in zip(row.images, row.image_spans, strict=True):
            keys[self._image_positions(row, span)] = -1 - numbers.setdefault(image.digest, len(numbers))
        return keys

    def _image_positions(self, row: EncodedRow, span: tuple[int, int]) -> Numbers:
        start, stop = span
        return start + np.flatnonzero(row.input_ids[start:stop] == self.encoder.spec.image_token_id)
