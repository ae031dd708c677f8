"""The model with its forward pass, stock or fast."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_finetune.data.batch import Collator, MicroBatch, to_device
from vlm_finetune.data.collate import Side, StockCollator
from vlm_finetune.data.encoding import RowEncoder
from vlm_finetune.data.index import Numbers
from vlm_finetune.fast.attention import TREE_ATTENTION, TreeLayout, without_cudnn_attention
from vlm_finetune.fast.collate import FastBatch, FastCollator
from vlm_finetune.fast.head import CHUNK_LOGITS, chunked_loss, weighted_loss
from vlm_finetune.fast.overrides import Forwards, given_features, overridden
from vlm_finetune.fast.parts import STOCK, FastPath
from vlm_finetune.fast.shortcuts import shortcut_forwards
from vlm_finetune.fast.tree import PrefixTree
from vlm_finetune.fast.vision import ImageEncoder
from vlm_finetune.models.families import Features
from vlm_finetune.models.loading import unwrap
from vlm_finetune.models.precision import autocast


class Network(nn.Module):
    """Under FSDP2 this is the root, and `ENTRY_POINTS` are the other methods that gather its weights."""

    ENTRY_POINTS = ("label_logits", "generate")
    model: Any

    def __init__(self, model: nn.Module, encoder: RowEncoder, dtype: torch.dtype, attention: str | None = None) -> None:
        super().__init__()
        self.model, self.encoder, self.dtype = model, encoder, dtype
        self.path: FastPath = STOCK
        self._forwards_of = self.path
        self._forwards: Forwards = {}
        self.images = ImageEncoder(self.base, encoder.spec.family)
        self._stock_attention = self.base.get_decoder().get_correct_attn_implementation(attention)

    @property
    def base(self) -> PreTrainedModel:
        return unwrap(self.model)

    @property
    def device(self) -> torch.device:
        return self.base.get_input_embeddings().weight.device

    def collator(self) -> Collator:
        """Makes the batches that `forward` takes on the current path."""
        return self._collator(self.path, "right")

    def prompt_collator(self) -> Collator:
        """Makes the batches that `generate` takes."""
        from_features = self.encoder.spec.family.generates_from_features
        return self._collator(self.path.without("packing", "generation") if from_features else STOCK, "left")

    def _collator(self, path: FastPath, side: Side) -> Collator:
        if "packing" in path or "vision_cache" in path:
            return FastCollator(self.encoder, self.dtype, path, self.images.store, side)
        return StockCollator(self.encoder, self.dtype, side)

    @contextmanager
    def passes(self) -> Iterator[None]:
        """Wraps forward and backward passes alike, since checkpointed layers run again during backward."""
        if self._forwards_of is not self.path:
            self._forwards_of, self._forwards = self.path, shortcut_forwards(self.base, self.path)
        with ExitStack() as stack:
            stack.enter_context(overridden(self._forwards))
            stack.enter_context(without_cudnn_attention())
            if "packing" in self.path:
                decoder = self.base.get_decoder()
                stack.callback(decoder.set_attn_implementation, self._stock_attention)
                decoder.set_attn_implementation(TREE_ATTENTION)
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode. Afterwards each module has its own mode back, so a frozen tower stays in eval."""
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training

    def forward(self, batch: MicroBatch, weight: float = 1.0) -> Tensor:
        """`weight` times the loss summed over the batch's labels."""
        with self._autocast():
            if "sparse_logits" not in self.path:
                return weighted_loss(self._dense_logits(batch), batch.labels.targets, batch.labels.counts * weight)
            head = self.base.get_output_embeddings()
            chunk_rows = max(CHUNK_LOGITS // self.encoder.spec.vocabulary_size, 1)
            frozen = not any(parameter.requires_grad for parameter in head.parameters())
            return chunked_loss(self._label_states(batch), self._head, batch.labels, weight, chunk_rows, frozen)

    def label_logits(self, batch: MicroBatch) -> Tensor:
        """The logits behind `forward`'s loss, one row for each label."""
        with self._autocast():
            return self._head(self._label_states(batch)) if "sparse_logits" in self.path else self._dense_logits(batch)

    @torch.no_grad()
    def generate(self, batch: MicroBatch, **options: Any) -> Tensor:
        """The tokens that follow each prompt."""
        with self._autocast(), without_cudnn_attention(), self._inputs(batch) as inputs:
            tokens: Tensor = self.base.generate(**inputs, **options)
        return tokens[:, 1 if self.encoder.spec.kind == "seq2seq" else inputs["input_ids"].shape[1] :]

    def _autocast(self) -> torch.autocast:
        # T5 overflows fp16 unless some layers stay in fp32, as transformers loads them. Autocast would undo that.
        as_loaded = self.dtype == torch.float16 and self.encoder.spec.kind == "seq2seq"
        return autocast(self.device, torch.float32 if as_loaded else self.dtype)

    def _dense_logits(self, batch: MicroBatch) -> Tensor:
        with self._inputs(batch) as inputs:
            logits: Tensor = self.base(**inputs, use_cache=False).logits
        return logits.flatten(0, 1)[batch.labels.positions.to(logits.device)]

    def _label_states(self, batch: MicroBatch) -> Tensor:
        with self._inputs(batch) as inputs:
            states = self.encoder.spec.family.final_states(self.base, inputs)
        return states.flatten(0, 1)[batch.labels.positions.to(states.device)]

    def _head(self, states: Tensor) -> Tensor:
        return self.encoder.spec.family.finish_logits(self.base.config, self.base.get_output_embeddings()(states))

    @contextmanager
    def _inputs(self, batch: MicroBatch) -> Iterator[dict[str, Any]]:
        inputs: dict[str, Any] = dict(batch.to(self.device).inputs)
        if not isinstance(batch, FastBatch):
            yield inputs
            return
        family, features = self.encoder.spec.family, self._features(batch)
        images = [features[digest] for digest in batch.image_order]
        if batch.tree is not None:
            is_image = batch.tree.flatten([row.input_ids for row in batch.rows]) == self.encoder.spec.image_token_id
            inputs |= self._tree_inputs(batch, batch.tree, features, is_image)
            if images and self.path.takes("merged_inputs"):
                places, input_ids = self._on_device(np.flatnonzero(is_image)), inputs.pop("input_ids")
                inputs, images = inputs | family.merged_inputs(self.base, input_ids, places, images), []
        with given_features(self.base, family.image_output(images) if images else None):
            yield inputs | family.feature_inputs(self.base, inputs["input_ids"], images) if images else inputs

    def _features(self, batch: FastBatch) -> dict[str, Features]:
        in_batches = self.path.takes("tower_batches")
        if "vision_cache" not in self.path:
            return self.images.encode(batch.pixels, self.device, in_batches)
        return self.images.frozen_features(batch.features, batch.pixels, self.device, in_batches)

    def _tree_inputs(
        self, batch: FastBatch, tree: PrefixTree, features: dict[str, Features], is_image: NDArray[np.bool_]
    ) -> dict[str, Any]:
        spec = self.encoder.spec
        positions = [
            spec.family.positions(
                self.base, torch.from_numpy(row.input_ids)[None], [features[image.digest] for image in row.images]
            ).numpy()
            for row in batch.rows
        ]
        batch.layout = TreeLayout(
            tree,
            is_image,
            partial(spec.family.sees_whole_image, spec.config),
            self.device,
            labelled=self._on_device(batch.labelled),
            prefers_varlen=self.path.takes("varlen_attention"),
        )
        return {"position_ids": self._on_device(tree.flatten(positions)), "tree_layout": batch.layout}

    def _on_device(self, numbers: Numbers) -> Tensor:
        return to_device(torch.from_numpy(numbers), self.device)
