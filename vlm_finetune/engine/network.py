"""The model with its forward pass, stock or fast."""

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
from vlm_finetune.engine.kernels.liger import Liger
from vlm_finetune.engine.kernels.shortcuts import lora_forwards, shortcut_forwards
from vlm_finetune.engine.overrides import Forwards, overridden
from vlm_finetune.engine.tree.attention import TREE_ATTENTION, without_cudnn_attention
from vlm_finetune.engine.tree.collate import FastCollator
from vlm_finetune.engine.tree.decoding import Prefixes, Step
from vlm_finetune.engine.tree.mixers import TreeMixers
from vlm_finetune.engine.vision.encoder import ImageEncoder
from vlm_finetune.models.loading import unwrap
from vlm_finetune.models.precision import autocast
from vlm_finetune.utils.ranks import to_device


class Network(nn.Module):
    """Under FSDP2 this is the root, and `ENTRY_POINTS` are the other methods that gather its weights."""

    ENTRY_POINTS = ("label_logits", "generate", "prefill", "decode")
    model: Any

    def __init__(self, model: nn.Module, encoder: RowEncoder, dtype: torch.dtype, attention: str | None = None) -> None:
        super().__init__()
        self.model, self.encoder, self.dtype = model, encoder, dtype
        self.path: FastPath = STOCK
        self.liger: Liger | None = None
        self._forwards_of = self.path
        self._forwards: Forwards = {}
        self._in_passes = False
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
        if self._in_passes:
            yield
            return
        if self._forwards_of is not self.path:
            self._forwards_of, self._forwards = self.path, shortcut_forwards(self.base, self.path)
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
        """Eval mode. Afterwards each module has its own mode back, so a frozen tower stays in eval."""
        modes = {module: module.training for module in self.modules()}
        if any(modes.values()):  # a server comes here for each token
            self.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                if module.training != training:
                    module.training = training

    def forward(self, batch: MicroBatch) -> Tensor:
        """The log-probability of each label of each row, in order. It is the same on every path."""
        with self._autocast():
            if "sparse_logits" not in self.path:
                logits = _tempered(self._dense_logits(batch), batch.temperature)
                return batch.labels.spread(log_probs_of(logits, batch.labels.targets))
            states, head = self._label_states(batch), self.base.get_output_embeddings()
            # Liger's kernel takes no temperature.
            if self.liger and "cross-entropy" in self.liger.kernels and batch.temperature == 1:
                return batch.labels.spread(self.liger.log_probs(states, head, batch.labels.targets, self.dtype))
            chunk_rows = max(CHUNK_LOGITS // self.encoder.spec.vocabulary_size, 1)
            frozen = not any(parameter.requires_grad for parameter in head.parameters())
            logits_of = partial(self._head, temperature=batch.temperature)
            return batch.labels.spread(chunked_log_probs(states, logits_of, batch.labels.targets, chunk_rows, frozen))

    @torch.no_grad()
    def label_and_top_log_probs(self, batch: MicroBatch) -> Tensor:
        """Two columns: what `forward` gives, and the log-probability of the likeliest token in each label's place."""
        with self._autocast():
            if "sparse_logits" in self.path:
                return self._label_and_top(self._label_states(batch), self._head, batch)
            return self._label_and_top(self._dense_logits(batch), lambda logits: logits, batch)

    def label_logits(self, batch: MicroBatch) -> Tensor:
        """The logits behind `forward`, in the same order."""
        with self._autocast():
            is_sparse = "sparse_logits" in self.path
            logits = self._head(self._label_states(batch)) if is_sparse else self._dense_logits(batch)
        return batch.labels.spread(logits)

    @torch.no_grad()
    def generate(self, batch: MicroBatch, **options: Any) -> Tensor:
        """Return the tokens that stock `generate` writes after each prompt. The adapter is added as in training."""
        adapters = lora_forwards(self.base.modules(), self.path)
        with self._autocast(), without_cudnn_attention(), overridden(adapters), self._inputs(batch) as inputs:
            tokens: Tensor = self.base.generate(**inputs, **options)
        return tokens[:, 1 if self.encoder.spec.is_seq2seq else inputs["input_ids"].shape[1] :]

    @torch.no_grad()
    def prefill(
        self, prompts: Sequence[EncodedRow], scored: Sequence[EncodedRow] = ()
    ) -> tuple[Tensor, Sequence[Tensor], Prefixes]:
        """The logits after each prompt, `label_and_top_log_probs` of each scored row, and what `decode` needs."""
        batch, count = self.collator()([*map(_with_open_label, prompts), *scored]), len(prompts)
        with self._autocast(), self._inputs(batch) as inputs:
            layout = inputs["tree_layout"]
            layout.kept = []
            states = self.encoder.spec.family.final_states(self.base, inputs)[0]
            states = states[batch.labels.positions.to(states.device)]
            logits = self._head(states[batch.labels.shared[:count].to(states.device)])
            log_probs = batch.labels.by_row(self._label_and_top(states, self._head, batch))[count:] if scored else ()
        return logits, log_probs, Prefixes(layout.tree.paths, inputs["position_ids"].cpu().numpy(), layout.kept)

    @torch.no_grad()
    def decode(self, tokens: Sequence[int], step: Step) -> Tensor:
        """The logits after each of these tokens, of which each continues one of the step's cursors."""
        input_ids, positions = (to_device(each, self.device) for each in (torch.tensor([tokens]), step.positions))
        inputs = {"input_ids": input_ids, "position_ids": positions, "tree_layout": step}
        with self._autocast():
            return self._head(self.encoder.spec.family.final_states(self.base, inputs)[0])

    def _label_and_top(self, states: Tensor, head: Head, batch: MicroBatch) -> Tensor:
        size, found = max(CHUNK_LOGITS // self.encoder.spec.vocabulary_size, 1), []
        for chunk, targets in zip(states.split(size), batch.labels.targets.split(size), strict=True):
            probs = head(chunk).log_softmax(-1, dtype=torch.float32)
            found.append(torch.cat([probs.gather(1, targets.to(probs.device)[:, None]), probs.amax(1, True)], 1))
        return batch.labels.spread(torch.cat(found))

    def _autocast(self) -> torch.autocast:
        # T5 overflows fp16 unless some layers stay in fp32, as transformers loads them. Autocast would undo that.
        as_loaded = self.dtype == torch.float16 and self.encoder.spec.is_seq2seq
        return autocast(self.device, torch.float32 if as_loaded else self.dtype)

    def _dense_logits(self, batch: MicroBatch) -> Tensor:
        with self._inputs(batch) as inputs:
            logits: Tensor = self.base(**inputs, use_cache=False).logits
        return logits.flatten(0, 1)[batch.labels.positions.to(logits.device)]

    def _label_states(self, batch: MicroBatch) -> Tensor:
        with self._inputs(batch) as inputs:
            states = self.encoder.spec.family.final_states(self.base, inputs)
        return states.flatten(0, 1)[batch.labels.positions.to(states.device)]

    def _head(self, states: Tensor, temperature: float = 1.0) -> Tensor:
        logits = self.encoder.spec.family.finish_logits(self.base.config, self.base.get_output_embeddings()(states))
        return _tempered(logits, temperature)

    def _inputs(self, batch: MicroBatch) -> AbstractContextManager[dict[str, Any]]:
        return model_inputs(batch, self.base, self.encoder.spec, self.path, self.images)


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits.float() / temperature


def _with_open_label(prompt: EncodedRow) -> EncodedRow:
    """Its one label is the token that is still to be chosen."""
    return replace(
        prompt, input_ids=np.append(prompt.input_ids, 0), supervised=np.arange(len(prompt) + 1) == len(prompt)
    )
