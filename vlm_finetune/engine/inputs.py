"""Turns a micro-batch into the model's keyword arguments.

On the fast path, image features take the place of pixels, and a prefix tree takes the place of padding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from vlm_finetune.data.batch import MicroBatch
from vlm_finetune.engine.fast_path import FastPath
from vlm_finetune.engine.kernels.product_attention import block_attention
from vlm_finetune.engine.overrides import given_features
from vlm_finetune.engine.tree.attention import TreeLayout
from vlm_finetune.engine.tree.collate import FastBatch
from vlm_finetune.engine.tree.prefix_tree import PrefixTree
from vlm_finetune.engine.vision.encoder import ImageEncoder
from vlm_finetune.models.families import Features
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.ranks import to_device


@contextmanager
def model_inputs(
    batch: MicroBatch, model: PreTrainedModel, spec: ModelSpec, path: FastPath, tower: ImageEncoder
) -> Iterator[dict[str, Any]]:
    """Yield the keyword arguments with which to call the model on this batch.

    Call the model inside the block: only there does it return the batch's image features in place of running its
    vision tower. For a packed batch, this also sets `batch.layout`.
    """
    family, device = spec.family, model.get_input_embeddings().weight.device
    inputs: dict[str, Any] = dict(batch.to(device).inputs)
    if not isinstance(batch, FastBatch):
        yield inputs
        return

    in_batches = path.takes("tower_batches")
    if "vision_cache" in path:
        features = tower.features(batch.features, batch.pixels, device, in_batches)
    else:
        features = tower.encode(batch.pixels, device, in_batches)
    images = [features[digest] for digest in batch.image_order]

    tree = batch.tree
    if tree is not None:
        is_image = tree.flatten([row.input_ids for row in batch.rows]) == spec.image_token_id
        batch.layout = TreeLayout(
            tree,
            is_image,
            partial(family.sees_whole_image, spec.config),
            device,
            prefers_varlen=path.takes("varlen_attention"),
            block_kernel=block_attention if path.takes("product_attention") else None,
        )
        inputs["tree_layout"] = batch.layout
        inputs["position_ids"] = to_device(_tree_positions(batch, tree, model, spec, features), device)
        if images and path.takes("merged_inputs"):
            image_positions = to_device(torch.from_numpy(np.flatnonzero(is_image)), device)
            input_ids = inputs.pop("input_ids")
            yield inputs | family.merged_inputs(model, input_ids, image_positions, images)
            return

    if images:
        inputs |= family.feature_inputs(model, inputs["input_ids"], images)
    with given_features(model, family.image_output(images) if images else None):
        yield inputs


def _tree_positions(
    batch: FastBatch, tree: PrefixTree, model: PreTrainedModel, spec: ModelSpec, features: dict[str, Features]
) -> torch.Tensor:
    """Return the `position_ids` of the tree's nodes, of shape (..., 1, nodes). Each row counts from its own start."""
    positions = []
    for row in batch.rows:
        images = [features[image.digest] for image in row.images]
        positions.append(spec.family.positions(model, torch.from_numpy(row.input_ids)[None], images).numpy())
    return torch.from_numpy(tree.flatten(positions))
