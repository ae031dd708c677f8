"""Measures how far a forward and backward pass is from the stock one, on a few made-up rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from vlm_finetune.data.batch import MicroBatch
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.media.clips import clip_of_stills
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.data.row import MediaFile, Row, Turn
from vlm_finetune.engine.fast_path import STOCK, FastPath
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.self_check.cheap_tower import can_be_short, cheap_tower
from vlm_finetune.engine.self_check.gradients import NamedGradients, gradient_error, nonzero_adapters, sampled
from vlm_finetune.engine.tree.collate import FastBatch
from vlm_finetune.engine.tree.decoding import DecodingCache
from vlm_finetune.engine.tree.mixers import check_state_gradient

Trial = Callable[[], AbstractContextManager[NamedGradients]]
"""Wraps backward passes. Afterwards, what it gave holds this rank's share of their gradients."""

Agree = Callable[[str | None], str | None]
"""Turns this rank's mismatch into that of any rank, so that all of them run the same trials."""

_LOSS_SCALE_STEP = 16
_LOWEST_LOSS_SCALE = 2.0**-12
_STOCK_OVERFLOWS = "the stock gradients are not finite"


@dataclass(frozen=True)
class Errors:
    """Each is relative. The last two are zero where no backward pass was made."""

    logits: float
    loss: float = 0.0
    gradient: float = 0.0


@dataclass(frozen=True)
class Outcome:
    logits: list[Tensor]
    """For each row, at its labels."""
    loss: float | None = None
    gradients: NamedGradients | None = None

    def why_no_reference(self) -> str | None:
        """Return why no other pass can be compared with this stock pass, or None if one can."""
        if not all(row.isfinite().all() for row in self.logits):
            return "the stock logits are not finite"
        if self.loss is None or self.gradients is None:
            return None
        if not 0 < self.loss < torch.inf:
            return f"the stock loss is {self.loss:g}"
        if not all(gradient.isfinite().all() for gradient in self.gradients.values()):
            return _STOCK_OVERFLOWS
        if not any(gradient.any() for gradient in self.gradients.values()):
            return "the stock gradients are zero"
        return None

    def errors(self, expected: "Outcome") -> Errors:
        # A fault moves a whole row. One position can jump by rounding alone, as when a router picks another expert.
        rows = [_relative_error(*pair).mean() for pair in zip(self.logits, expected.logits, strict=True)]
        logits = torch.stack(rows).max().item()
        if self.loss is None or expected.loss is None or self.gradients is None or expected.gradients is None:
            return Errors(logits)
        loss = abs(self.loss / expected.loss - 1) if expected.loss else torch.inf
        return Errors(logits, loss, gradient_error(self.gradients, expected.gradients))


class Probe:
    def __init__(self, network: Network, rows: list[EncodedRow], trial: Trial | None, agree: Agree) -> None:
        self._network, self._rows, self._trial = network, rows, trial
        self._passes = [rows] if network.encoder.spec.family.mixes_image_and_text_rows else [rows[:-1], rows[-1:]]
        self._loss_scale = 1.0
        while True:
            self.stock = self._outcome(STOCK, [[row] for row in rows], backward=True)
            self.why_no_reference = agree(self.stock.why_no_reference())
            """Why nothing can be compared with the stock pass, or None. It is the same on every rank."""
            if self.why_no_reference != _STOCK_OVERFLOWS or not self.lower_loss_scale():
                break

    def lower_loss_scale(self) -> bool:
        """Scale the loss of later backward passes down. Return False where that cannot cure an overflow."""
        if self._network.dtype != torch.float16 or self._loss_scale <= _LOWEST_LOSS_SCALE:
            return False
        self._loss_scale /= _LOSS_SCALE_STEP
        return True

    def errors(self, path: FastPath, backward: bool = True) -> Errors:
        if backward and self._trial and "shared_prefix" in path:
            check_state_gradient(self._network.base, self._network.device, self._network.dtype)
        return self._outcome(path, self._passes, backward).errors(self.stock)

    def decoding_errors(self, path: FastPath) -> Errors:
        """Each row's last two labels again: one from a prompt's pass, and one from a step of decoding."""
        network = self._network
        network.path = path
        network.images.begin_step(())
        with network.passes(), torch.no_grad():
            found = [row for rows in self._passes for row in self._decoded(rows)]
        expected = [row[-len(own) :] for row, own in zip(self.stock.logits, found, strict=True)]
        return Outcome(found).errors(Outcome(expected))

    def _decoded(self, rows: list[EncodedRow]) -> Tensor:
        ends, cache = [int(row.labels()[0][-1]) + 1 for row in rows], DecodingCache()
        prompts = [row.head(end - 1) for row, end in zip(rows, ends, strict=True)]
        first, _, prefixes = self._network.prefill(prompts)
        step = cache.step(cache.admit(prefixes, range(len(rows))))
        second = self._network.decode([int(row.input_ids[end - 1]) for row, end in zip(rows, ends, strict=True)], step)
        return torch.stack([first, second], 1).float().cpu()

    def image_effect(self) -> float:
        """How far another image moves a row's logits, which is how far wrong features would."""
        with TemporaryDirectory() as folder:
            other = replace(self._rows[0], images=_drawn(Path(folder), 1))
            return self._outcome(STOCK, [[other]], backward=False).errors(Outcome(self.stock.logits[:1])).logits

    def rounding_noise(self) -> Errors:
        """How far the stock pass moves when the embeddings are off by one rounding."""
        network, rng = self._network, torch.Generator().manual_seed(0)

        def nudge(_: nn.Module, __: object, embeds: Tensor) -> Tensor:
            steps = torch.randint(-1, 2, embeds.shape, generator=rng).to(embeds)
            return embeds * (1 + steps * torch.finfo(network.dtype).eps)

        with ExitStack() as hooks:
            for module in network.modules():
                if isinstance(module, nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(nudge))
            return self._outcome(STOCK, [[row] for row in self._rows], backward=True).errors(self.stock)

    def _outcome(self, path: FastPath, passes: list[list[EncodedRow]], backward: bool) -> Outcome:
        network = self._network
        network.path = path
        network.images.begin_step(())  # or a trial would take its features from the one before
        batches = [network.collator()(rows) for rows in passes]
        trial, loss = self._trial if backward else None, 0.0
        logits: list[Tensor] = []
        with network.passes():
            if trial is None or path is not STOCK:  # the fast path's loss comes by another way than its logits
                with torch.no_grad():
                    logits += [row for batch in batches for row in self._logits(batch)]
            if trial is None:
                return Outcome(logits)
            with trial() as gradients:
                for batch in batches:
                    keep = partial(_keep_logits, logits, batch)
                    with network.base.register_forward_hook(keep) if path is STOCK else nullcontext():
                        share = -network(batch).sum()
                    (share * self._loss_scale).backward()
                    loss += share.item()
        return Outcome(logits, loss, sampled(gradients, self._loss_scale))

    def _logits(self, batch: MicroBatch) -> Sequence[Tensor]:
        logits = self._network.label_logits(batch).float().cpu()
        if isinstance(batch, FastBatch) and batch.layout:
            # Such a layer mixes the rows, by so little at their labels that 16 bits could hide it.
            layers = self._network.base.config.get_text_config().num_hidden_layers
            if (others := layers - batch.layout.uses) > 0:
                raise NotImplementedError(f"{others} of its {layers} layers take no other attention")
        return batch.labels.by_row(logits)


def _keep_logits(rows: list[Tensor], batch: MicroBatch, _: nn.Module, __: Any, output: Any) -> None:
    logits = output.logits.detach().flatten(0, 1)[batch.labels.positions.to(output.logits.device)]
    rows += batch.labels.by_row(batch.labels.spread(logits).float().cpu())


@contextmanager
def probing(
    network: Network, in_batches: bool, trial: Trial | None, agree: Agree = lambda own: own, is_sketch: bool = False
) -> Iterator[Probe]:
    """No dropout and no stored features. Afterwards the network and the random generators are as they were.

    The tolerances of 16 bits are for real features, so there only a sketch has a short tower.
    """
    is_short = (is_sketch or network.dtype == torch.float32) and can_be_short(network, in_batches)
    # An unknown family may count the marks of its images, which two of them can share in a prefix.
    second_image = in_batches or (network.encoder.spec.reads_images and not network.encoder.spec.has_own_family)
    path, store = network.path, network.images.store
    gpus = {parameter.device for parameter in network.parameters() if parameter.device.type == "cuda"}
    network.images.store = None
    try:
        with TemporaryDirectory() as folder, network.evaluating(), cheap_tower(network, is_short):
            if network.encoder.spec.reads_images:  # an image's tokens may not fit without checkpointing
                for module in network.modules():
                    module.training = isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing
            with nonzero_adapters(network), torch.enable_grad(), torch.random.fork_rng(gpus):
                yield Probe(network, probe_rows(network.encoder, Path(folder), second_image), trial, agree)
    finally:
        network.path, network.images.store = path, store
        network.images.begin_step(())
        network.images.encoded = network.images.reused = 0


def probe_rows(encoder: RowEncoder, folder: Path, second_image: bool = False) -> list[EncodedRow]:
    """Two short rows that share an image, two that share a clip where the data has clips, and last one without."""

    def draw(seed: int) -> tuple[MediaFile, ...]:
        return _drawn(folder, seed) if encoder.spec.reads_images else ()

    images = draw(0)
    chats = [(images, "What is it?", "A grid of squares."), (images, "What colour?", "Many."), ((), "Say hi.", "Hi!")]
    if second_image:
        chats.insert(2, (draw(1), "What is it?", "Many."))
    if encoder.meets_clips and encoder.video_tokens:
        frames = range(2 * encoder.video_tokens.format.frames_together(encoder.spec.processor))
        clip = clip_of_stills(
            [draw(2 + frame)[0] for frame in frames], [1.5 * frame for frame in frames], 1.5 * len(frames)
        )
        chats[-1:-1] = [((clip,), "What moves?", "Many."), ((clip,), "Is it red?", "No.")]
    return [
        encoder.encode(Row("probe", (Turn.of("user", *shown, asked), Turn.of("assistant", said))))
        for shown, asked, said in chats
    ]


def _drawn(folder: Path, seed: int) -> tuple[MediaFile, ...]:
    colours = np.random.RandomState(seed).randint(0, 256, (4, 12, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((336, 112), Image.Resampling.NEAREST).save(folder / f"{seed}.png")  # few tiles
    return (inspect_image(folder / f"{seed}.png"),)


def _relative_error(found: Tensor, expected: Tensor) -> Tensor:
    found, expected = found - found.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True)
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)
