"""Defines `Network`, which wraps the model and runs its forward pass, either the stock one or the fast path."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vlm_finetune.data.batch import Collator, MicroBatch
from vlm_finetune.data.collate import Side, StockCollator
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.engine.fast_path import STOCK, FastPath
from vlm_finetune.engine.head import CHUNK_LOGITS, Head, chunked_log_probs, log_probs_of
from vlm_finetune.engine.inputs import model_inputs
from vlm_finetune.engine.kernels.adapter_casts import cast_together
from vlm_finetune.engine.kernels.fused_layers import DecodingLayers
from vlm_finetune.engine.kernels.liger import Liger
from vlm_finetune.engine.kernels.shortcuts import language_adapters, lora_forwards, shortcut_forwards
from vlm_finetune.engine.overrides import Forwards, overridden
from vlm_finetune.engine.tree.attention import TREE_ATTENTION, without_cudnn_attention
from vlm_finetune.engine.tree.collate import FastCollator
from vlm_finetune.engine.tree.decoding import Prefixes, Step
from vlm_finetune.engine.tree.mixers import TreeMixers
from vlm_finetune.engine.vision.encoder import ImageEncoder
from vlm_finetune.models.anatomy import language_layers
from vlm_finetune.models.gathering import GatheredLayers
from vlm_finetune.models.loading import unwrap
from vlm_finetune.models.precision import autocast
from vlm_finetune.utils.ranks import to_device


class Network(nn.Module):
    """Computes log-probabilities and generates tokens with a transformers model.

    `path` says which optimizations are on. Make batches with `collator()`, and run them inside `passes()`.

    Under FSDP2 this is the root module. `ENTRY_POINTS` names the methods other than `forward` that must gather its
    weights.
    """

    ENTRY_POINTS = ("label_logits", "generate", "prefill", "decode")
    model: Any

    def __init__(self, model: nn.Module, encoder: RowEncoder, dtype: torch.dtype, attention: str | None = None) -> None:
        super().__init__()
        self.model = model
        self.encoder = encoder
        self.dtype = dtype
        self.path: FastPath = STOCK
        self.liger: Liger | None = None
        self._forwards_path = self.path
        self._forwards: Forwards = {}
        """The replacement forward functions of the path `_forwards_path`. They are built again when `path` changes."""
        self._adapters: list[nn.Linear] = []
        """The adapter's matrices that those functions take in 16 bits."""
        self._decoding_layers = DecodingLayers([])
        self._in_passes = self._is_evaluating = False
        self.images = ImageEncoder(self.base, encoder.spec.family)
        self.gathered = GatheredLayers(self, dtype.itemsize, None)
        """Training replaces this once it has sharded the network."""
        self._stock_attention = self.base.get_decoder().get_correct_attn_implementation(attention)

    @property
    def base(self) -> PreTrainedModel:
        """Return the transformers model without PEFT's wrapper. The adapter's layers are still inside it."""
        return unwrap(self.model)

    @property
    def device(self) -> torch.device:
        return self.base.get_input_embeddings().weight.device

    def collator(self) -> Collator:
        """Return the collator whose batches `forward` takes on the current path."""
        return self._collator(self.path, "right")

    def prompt_collator(self) -> Collator:
        """Return the collator whose batches `generate` takes. It pads on the left, and never packs."""
        from_features = self.encoder.spec.family.generates_from_features
        return self._collator(self.path.without("packing", "generation") if from_features else STOCK, "left")

    def _collator(self, path: FastPath, side: Side) -> Collator:
        if "packing" in path or "vision_cache" in path:
            return FastCollator(self.encoder, self.dtype, path, self.images.store, side)
        return StockCollator(self.encoder, self.dtype, side)

    @contextmanager
    def passes(self) -> Iterator[None]:
        """Install the path's kernels and tree attention in the model inside the block. Blocks may be nested.

        Run backward passes inside the block too, since checkpointed layers run their forward pass again then.
        """
        if self._in_passes:
            yield
            return
        if self._forwards_path is not self.path:
            self._forwards_path = self.path
            self._forwards = shortcut_forwards(self.base, self.path)
            self._adapters = language_adapters(self.base, self.path)
            fused_layers = language_layers(self.base) if self.path.takes("fused_layers") else []
            self._decoding_layers = DecodingLayers(fused_layers)
            if "packing" in self.path:
                self._forwards = {**self._forwards, **TreeMixers().forwards(self.base)}
        with ExitStack() as stack:
            self._in_passes = True
            stack.callback(setattr, self, "_in_passes", False)
            stack.enter_context(overridden(self._forwards))
            stack.enter_context(without_cudnn_attention())
            if "packing" in self.path:
                decoder = self.base.get_decoder()
                stack.callback(decoder.set_attn_implementation, self._stock_attention)
                decoder.set_attn_implementation(TREE_ATTENTION)
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch to eval mode inside the block. Blocks may be nested.

        Afterwards each module gets its own mode back, so a frozen tower stays in eval mode.
        """
        if self._is_evaluating:
            yield
            return
        modes = {module: module.training for module in self.modules()}
        self.eval()
        self._is_evaluating = True
        try:
            yield
        finally:
            self._is_evaluating = False
            for module, training in modes.items():
                if module.training != training:
                    module.training = training

    def forward(self, batch: MicroBatch) -> Tensor:
        """Return the log-probability of every label in the batch, row after row, with shape (labels,).

        The result is the same on every path. Labels that several rows share in the prefix tree are computed once, and
        `spread` repeats them for each of those rows.
        """
        batch.to(self.device)  # now, because a later copy of the labels would wait for the whole pass
        with self._autocast():
            return batch.labels.spread(self._distinct_log_probs(batch))

    @torch.no_grad()
    def label_and_top_log_probs(self, batch: MicroBatch) -> Tensor:
        """Return the log-probabilities of each label and of the likeliest token: (labels, 2), without gradients.

        Column 0 is what `forward` returns. Column 1 is the log-probability of the likeliest token at that position.
        """
        with self._autocast():
            if "sparse_logits" in self.path:
                return self._label_and_top(self._label_states(batch), self._head, batch)
            return self._label_and_top(self._dense_logits(batch), lambda logits: logits, batch)

    def label_logits(self, batch: MicroBatch) -> Tensor:
        """Return the logits at every label, with shape (labels, vocabulary), in the order of `forward`."""
        with self._autocast():
            is_sparse = "sparse_logits" in self.path
            logits = self._head(self._label_states(batch)) if is_sparse else self._dense_logits(batch)
        return batch.labels.spread(logits)

    @torch.no_grad()
    def generate(self, batch: MicroBatch, **options: Any) -> Tensor:
        """Return the tokens that stock `generate` writes after each prompt, with shape (prompts, new tokens).

        The adapter's output is added in the same way as in training.
        """
        adapters = lora_forwards(self.base.modules(), self.path)
        with self._autocast(), without_cudnn_attention(), overridden(adapters), self._inputs(batch) as inputs:
            tokens: Tensor = self.base.generate(**inputs, **options)
        # A seq2seq model's output begins with the decoder's start token, and any other model's with the prompt.
        start = 1 if self.encoder.spec.is_seq2seq else inputs["input_ids"].shape[1]
        return tokens[:, start:]

    @torch.no_grad()
    def prefill(
        self, prompts: Sequence[EncodedRow], scored: Sequence[EncodedRow] = ()
    ) -> tuple[Tensor, Sequence[Tensor], Prefixes]:
        """Run the prompts as one prefix tree, to begin generating. The `scored` rows are computed in the same pass.

        Return three things: the logits of each prompt's next token, with shape (prompts, vocabulary); what
        `label_and_top_log_probs` gives for each scored row; and the keys and values that `decode` needs.
        """
        batch = self.collator()([*map(_with_placeholder_label, prompts), *scored])
        count = len(prompts)
        with self._autocast(), self._inputs(batch) as inputs:
            layout = inputs["tree_layout"]
            layout.kept, layout.prompts = [], count  # each layer appends what it needs for decoding
            states = self.encoder.spec.family.final_states(self.base, inputs)[0]
            states = states[batch.labels.positions.to(states.device)]
            logits = self._head(states[batch.labels.shared[:count].to(states.device)])
            log_probs = batch.labels.by_row(self._label_and_top(states, self._head, batch))[count:] if scored else ()
        positions = inputs["position_ids"].cpu().numpy()
        return logits, log_probs, Prefixes(layout.tree.paths, positions, layout.kept, layout.carried)

    @torch.no_grad()
    def decode(self, tokens: Sequence[int], step: Step) -> Tensor:
        """Run one decoding step, with one new token for each cursor of `step`. Return logits: (tokens, vocabulary)."""
        input_ids = to_device(torch.tensor([tokens]), self.device)
        positions = to_device(step.positions, self.device)
        inputs = {"input_ids": input_ids, "position_ids": positions, "tree_layout": step}
        if self not in step.memo:
            step.memo[self] = self._decoding_layers.forwards()
        with self._autocast(casts_adapters=not step.memo[self]), overridden(step.memo[self]):
            return self._head(self.encoder.spec.family.final_states(self.base, inputs)[0])

    def _distinct_log_probs(self, batch: MicroBatch) -> Tensor:
        """Return the log-probability of each distinct label in the batch, with shape (distinct labels,)."""
        targets = batch.labels.targets
        if "sparse_logits" not in self.path:
            return log_probs_of(_apply_temperature(self._dense_logits(batch), batch.temperature), targets)
        states, head = self._label_states(batch), self.base.get_output_embeddings()
        if self.liger and "cross-entropy" in self.liger.kernels and batch.temperature == 1:  # it takes no temperature
            return self.liger.log_probs(states, head, targets, self.dtype)
        is_frozen = not any(parameter.requires_grad for parameter in head.parameters())
        logits_of = partial(self._head, temperature=batch.temperature)
        return chunked_log_probs(states, logits_of, targets, self._chunk_rows(), is_frozen)

    def _label_and_top(self, states: Tensor, head: Head, batch: MicroBatch) -> Tensor:
        """Compute `label_and_top_log_probs` from the states at the distinct labels, one chunk at a time."""
        size = self._chunk_rows()
        chunks = []
        for chunk, targets in zip(states.split(size), batch.labels.targets.split(size), strict=True):
            log_probs = head(chunk).log_softmax(-1, dtype=torch.float32)
            at_label = log_probs.gather(1, targets.to(log_probs.device)[:, None])
            chunks.append(torch.cat([at_label, log_probs.amax(1, keepdim=True)], 1))
        return batch.labels.spread(torch.cat(chunks))

    def _chunk_rows(self) -> int:
        """Return for how many positions the logits are computed at a time."""
        return max(CHUNK_LOGITS // self.encoder.spec.vocabulary_size, 1)

    @contextmanager
    def _autocast(self, casts_adapters: bool = True) -> Iterator[None]:
        """Compute in the network's dtype inside the block. Every pass of the model runs in it."""
        # T5 overflows fp16 unless some layers stay in fp32, as transformers loads them. Autocast would undo that.
        as_loaded = self.dtype == torch.float16 and self.encoder.spec.is_seq2seq
        dtype = torch.float32 if as_loaded else self.dtype
        adapters = self._adapters if casts_adapters and self._in_passes and dtype != torch.float32 else []
        with cast_together(adapters, dtype), autocast(self.device, dtype):
            yield

    def _dense_logits(self, batch: MicroBatch) -> Tensor:
        """Compute logits at every position, and return those at the labels: (distinct labels, vocabulary)."""
        with self._inputs(batch) as inputs:
            logits: Tensor = self.base(**inputs, use_cache=False).logits
        return logits.flatten(0, 1)[batch.labels.positions.to(logits.device)]

    def _label_states(self, batch: MicroBatch) -> Tensor:
        """Return the last hidden states at the positions that predict a label: (distinct labels, hidden size)."""
        with self._inputs(batch) as inputs:
            states = self.encoder.spec.family.final_states(self.base, inputs)
        return states.flatten(0, 1)[batch.labels.positions.to(states.device)]

    def _head(self, states: Tensor, temperature: float = 1.0) -> Tensor:
        """Turn hidden states of shape (..., hidden size) into logits of shape (..., vocabulary)."""
        logits = self.encoder.spec.family.finish_logits(self.base.config, self.base.get_output_embeddings()(states))
        return _apply_temperature(logits, temperature)

    def _inputs(self, batch: MicroBatch) -> AbstractContextManager[dict[str, Any]]:
        return model_inputs(batch, self.base, self.encoder.spec, self.path, self.images)


def _apply_temperature(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits.float() / temperature


def _with_placeholder_label(prompt: EncodedRow) -> EncodedRow:
    """Return the prompt with one dummy label at its end, so that a pass computes the logits of the next token."""
    return replace(
        prompt, input_ids=np.append(prompt.input_ids, 0), supervised=np.arange(len(prompt) + 1) == len(prompt)
    )
