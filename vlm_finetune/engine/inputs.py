"""From a batch to the model's arguments: features in place of pixels, and the tree in place of padding."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from vlm_finetune.data.batch import MicroBatch
from vlm_finetune.data.index.row_index import Numbers
from vlm_finetune.engine.fast_path import FastPath
from vlm_finetune.engine.kernels.product_attention import block_attention
from vlm_finetune.engine.overrides import given_features
from vlm_finetune.engine.tree.attention import TreeLayout
from vlm_finetune.engine.tree.collate import FastBatch
from vlm_finetune.engine.vision.encoder import ImageEncoder
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.ranks import to_device


@contextmanager
def model_inputs(
    batch: MicroBatch, model: PreTrainedModel, spec: ModelSpec, path: FastPath, tower: ImageEncoder
) -> Iterator[dict[str, Any]]:
    """They hold inside the block."""
    family, device = spec.family, model.get_input_embeddings().weight.device
    inputs: dict[str, Any] = dict(batch.to(device).inputs)
    if not isinstance(batch, FastBatch):
        yield inputs
        return

    def on_device(numbers: Numbers) -> torch.Tensor:
        return to_device(torch.from_numpy(numbers), device)

    encode = partial(tower.frozen_features, batch.features) if "vision_cache" in path else tower.encode
    features = encode(batch.pixels, device, path.takes("tower_batches"))
    images = [features[digest] for digest in batch.image_order]
    if (tree := batch.tree) is not None:
        is_image = tree.flatten([row.input_ids for row in batch.rows]) == spec.image_token_id
        positions = [
            family.positions(model, torch.from_numpy(row.input_ids)[None], [features[i.digest] for i in row.images])
            for row in batch.rows
        ]
        inputs["position_ids"] = on_device(tree.flatten([each.numpy() for each in positions]))
        sees_whole_image = partial(family.sees_whole_image, spec.config)
        kernels = path.takes("varlen_attention"), block_attention if path.takes("product_attention") else None
        batch.layout = TreeLayout(tree, is_image, sees_whole_image, device, *kernels)
        inputs["tree_layout"] = batch.layout
        if images and path.takes("merged_inputs"):
            inputs |= family.merged_inputs(model, inputs.pop("input_ids"), on_device(np.flatnonzero(is_image)), images)
            images = []
    with given_features(model, family.image_output(images) if images else None):
        yield inputs | family.feature_inputs(model, inputs["input_ids"], images) if images else inputs
