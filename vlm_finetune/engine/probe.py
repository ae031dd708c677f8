"""Measures how far a fast path's logits, loss and gradients are from the stock ones, on a few made-up rows."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from vlm_finetune.data.batch import MicroBatch
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.media.clips import clip_of_stills
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.data.row import BadRow, MediaFile, Row, Turn
from vlm_finetune.engine.fast_path import STOCK, FastPath
from vlm_finetune.engine.kernels.shortcuts import TOWER_SHORTCUTS
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.overrides import overridden
from vlm_finetune.engine.tree.collate import FastBatch
from vlm_finetune.engine.tree.decoding import DecodingCache
from vlm_finetune.engine.tree.mixers import check_state_gradient
from vlm_finetune.engine.vision.encoder import tensor_digest
from vlm_finetune.models.anatomy import tower_layers, vision_tower

NamedGradients = dict[str, Tensor]

Trial = Callable[[], AbstractContextManager[NamedGradients]]
"""Makes a context manager for trial backward passes. On exit it fills the dict with this rank's gradients."""

Agree = Callable[[str | None], str | None]
"""Takes this rank's problem or None, and returns the first problem of any rank. So all ranks run the same trials."""

_LOSS_SCALE_STEP = 16
_LOWEST_LOSS_SCALE = 2.0**-12
_STOCK_OVERFLOWS = "the stock gradients are not finite"
_SAMPLED_VALUES = 4096
"""About this many values of each gradient are kept, so that the gradients of any model fit in memory."""
_ADAPTER_SHARE = 0.1
"""About how much a trial adapter adds to its layer's output, relative to the size of the input."""
_NEGLIGIBLE = 0.01
"""A gradient below this share of the typical one counts as noise. A key bias, for one, has only rounding noise."""


def on_one_rank(problem: str | None) -> str | None:
    """Return `problem` unchanged. This is the `Agree` function of a single process."""
    return problem


@dataclass(frozen=True)
class Errors:
    """Contains the relative errors of a pass against the stock pass.

    `loss` and `gradient` are zero without a backward pass.
    """

    logits: float
    loss: float = 0.0
    gradient: float = 0.0


@dataclass(frozen=True)
class Outcome:
    """Contains the results of running the probe's rows through the model on one path."""

    logits: list[Tensor]
    """For each row, the logits at its labels: (labels, vocabulary)."""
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
        """Return how far this pass's logits, loss and gradients are from `expected`.

        The logits' error is that of the worst row.
        """
        # A fault moves a whole row. One position can jump by rounding alone, as when a router picks another expert.
        rows = [_logit_errors(*pair).mean() for pair in zip(self.logits, expected.logits, strict=True)]
        logits = torch.stack(rows).max().item()
        if self.loss is None or expected.loss is None or self.gradients is None or expected.gradients is None:
            return Errors(logits)
        loss = abs(self.loss / expected.loss - 1) if expected.loss else torch.inf
        return Errors(logits, loss, _gradient_error(self.gradients, expected.gradients))


class Probe:
    """Runs a few rows through the stock pass once, and then measures fast paths against that. `probing` makes one."""

    def __init__(self, network: Network, rows: list[EncodedRow], trial: Trial | None, agree: Agree) -> None:
        self._network = network
        self._rows = rows
        self._trial = trial
        # The last row has no image, and some families need a batch of its own for such a row.
        self._passes = [rows] if network.encoder.spec.family.mixes_image_and_text_rows else [rows[:-1], rows[-1:]]
        self._loss_scale = 1.0
        while True:
            self.stock = self._stock_outcome()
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
        """Run the rows on `path`, and return its errors against the stock pass."""
        if backward and self._trial and "shared_prefix" in path:
            check_state_gradient(self._network.base, self._network.device, self._network.dtype)
        return self._outcome(path, self._passes, backward).errors(self.stock)

    def decoding_errors(self, path: FastPath) -> Errors:
        """Return the error of generation on `path`, measured on the logits at each row's last two labels."""
        network = self._network
        network.path = path
        network.images.begin_step(())
        with network.passes(), torch.no_grad():
            found = [logits for rows in self._passes for logits in self._decoded_logits(rows)]
        expected = [stock[-len(logits) :] for stock, logits in zip(self.stock.logits, found, strict=True)]
        return Outcome(found).errors(Outcome(expected))

    def rounding_noise(self) -> Errors:
        """Return how far the stock pass moves when its embeddings are off by one rounding step."""
        network = self._network
        rng = torch.Generator().manual_seed(0)

        def nudge(_module: nn.Module, _inputs: object, embeds: Tensor) -> Tensor:
            steps = torch.randint(-1, 2, embeds.shape, generator=rng).to(embeds)
            return embeds * (1 + steps * torch.finfo(network.dtype).eps)

        with ExitStack() as hooks:
            for module in network.modules():
                if isinstance(module, nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(nudge))
            return self._stock_outcome().errors(self.stock)

    def _decoded_logits(self, rows: list[EncodedRow]) -> Tensor:
        """Return logits of shape (rows, 2, vocabulary): first from a prefill, then from one decoding step."""
        last_positions = [int(row.labels()[0][-1]) for row in rows]
        prompts = [row.head(last) for row, last in zip(rows, last_positions, strict=True)]
        next_tokens = [int(row.input_ids[last]) for row, last in zip(rows, last_positions, strict=True)]
        first, _, prefixes = self._network.prefill(prompts)
        cache = DecodingCache()
        step = cache.step(cache.admit(prefixes, range(len(rows))))
        second = self._network.decode(next_tokens, step)
        return torch.stack([first, second], 1).float().cpu()

    def _stock_outcome(self) -> Outcome:
        """Run each row alone through the stock pass, so that not even padding can affect it."""
        return self._outcome(STOCK, [[row] for row in self._rows], backward=True)

    def _outcome(self, path: FastPath, passes: list[list[EncodedRow]], backward: bool) -> Outcome:
        """Run each list of rows in `passes` as one micro-batch on `path`."""
        network = self._network
        network.path = path
        network.images.begin_step(())  # or this trial would take its image features from the one before
        batches = [network.collator()(rows) for rows in passes]
        trial = self._trial if backward else None
        logits: list[Tensor] = []
        with network.passes():
            # A fast path computes its loss without whole logits, so the logits take a pass of their own.
            if trial is None or path is not STOCK:
                with torch.no_grad():
                    logits += [row for batch in batches for row in self._logits(batch)]
            if trial is None:
                return Outcome(logits)
            loss = 0.0
            with trial() as gradients:
                for batch in batches:
                    with ExitStack() as hooks:
                        if path is STOCK:
                            keep_logits = partial(_keep_logits, logits, batch)
                            hooks.enter_context(network.base.register_forward_hook(keep_logits))
                        batch_loss = -network(batch).sum()
                    (batch_loss * self._loss_scale).backward()
                    loss += batch_loss.item()
        return Outcome(logits, loss, _sample_gradients(gradients, self._loss_scale))

    def _logits(self, batch: MicroBatch) -> Sequence[Tensor]:
        """Return each row's logits at its labels. Raise if a layer has ignored the batch's prefix tree."""
        logits = self._network.label_logits(batch).float().cpu()
        if isinstance(batch, FastBatch) and batch.layout:
            # Such a layer mixes the rows, by so little at their labels that 16 bits could hide it.
            layers = self._network.base.config.get_text_config().num_hidden_layers
            ignoring = layers - batch.layout.uses
            if ignoring > 0:
                raise NotImplementedError(f"{ignoring} of its {layers} layers take no other attention")
        return batch.labels.by_row(logits)


@contextmanager
def probing(network: Network, in_batches: bool, trial: Trial | None, agree: Agree = on_one_rank) -> Iterator[Probe]:
    """Yield a `Probe` of the network, with dropout and the feature store switched off.

    Afterwards the network and the random generators are as they were. `in_batches` says whether the vision tower
    will encode several images in one call.
    """
    spec = network.encoder.spec
    # A model of an unknown family may count the markers of its images, which two of them can share in a prefix.
    second_image = in_batches or (spec.reads_images and not spec.has_builtin_family)
    gpus = {parameter.device for parameter in network.parameters() if parameter.device.type == "cuda"}
    path, store = network.path, network.images.store
    network.images.store = None
    try:
        with TemporaryDirectory() as folder, network.evaluating(), _cheap_tower(network, in_batches):
            if spec.reads_images:  # an image's tokens may not fit without checkpointing, which needs training mode
                for module in network.modules():
                    module.training = isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing
            with _nonzero_adapters(network), torch.enable_grad(), torch.random.fork_rng(gpus):
                yield Probe(network, probe_rows(network.encoder, Path(folder), second_image), trial, agree)
    finally:
        network.path, network.images.store = path, store
        network.images.begin_step(())
        network.images.encoded = network.images.reused = 0


def probe_rows(encoder: RowEncoder, folder: Path, second_image: bool = False) -> list[EncodedRow]:
    """Return a few short rows, whose images are drawn into `folder`.

    Two rows share an image. If the data has clips, two more share a clip. The last row has only text.
    """

    def images(seed: int) -> tuple[MediaFile, ...]:
        return (_draw_image(folder, seed),) if encoder.spec.reads_images else ()

    shared = images(0)
    chats = [(shared, "What is it?", "A grid of squares."), (shared, "What colour?", "Many.")]
    if second_image:
        chats.append((images(1), "What is it?", "Many."))
    if encoder.meets_clips and encoder.video_tokens:
        count = 2 * encoder.video_tokens.format.frames_together(encoder.spec.processor)
        stills = [_draw_image(folder, 2 + frame) for frame in range(count)]
        clip = clip_of_stills(stills, [1.5 * frame for frame in range(count)], 1.5 * count)
        with suppress(BadRow):  # A chat template may have no place for a clip. A row with one is then refused.
            encoder.encode_prompt(Row("probe", (Turn.of("user", clip, "What moves?"),)))
            chats += [((clip,), "What moves?", "Many."), ((clip,), "Is it red?", "No.")]
    chats.append(((), "Say hi.", "Hi!"))
    return [
        encoder.encode(Row("probe", (Turn.of("user", *media, question), Turn.of("assistant", answer))))
        for media, question, answer in chats
    ]


def _draw_image(folder: Path, seed: int) -> MediaFile:
    """Save a grid of random colours in `folder`. It is wide and low, so that processors cut it into few tiles."""
    colours = np.random.RandomState(seed).randint(0, 256, (4, 12, 3), dtype=np.uint8)
    path = folder / f"{seed}.png"
    Image.fromarray(colours).resize((336, 112), Image.Resampling.NEAREST).save(path)
    return inspect_image(path)


def _keep_logits(rows: list[Tensor], batch: MicroBatch, _module: nn.Module, _inputs: Any, output: Any) -> None:
    """Append each row's logits at its labels to `rows`. This is a forward hook for the stock model."""
    logits = output.logits.detach().flatten(0, 1)[batch.labels.positions.to(output.logits.device)]
    rows += batch.labels.by_row(batch.labels.spread(logits).float().cpu())


def _logit_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Return the relative error at each position, for logits of shape (positions, vocabulary).

    The means are taken out first, since adding a constant to all logits changes no probability.
    """
    found = found - found.mean(-1, keepdim=True)
    expected = expected - expected.mean(-1, keepdim=True)
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


# Comparing gradients


@contextmanager
def _nonzero_adapters(network: nn.Module) -> Iterator[None]:
    """Fill LoRA's zero matrices with random numbers inside the block. A fresh adapter adds zero, which hides faults."""
    rng = torch.Generator().manual_seed(0)
    filled = []
    for layer in network.modules():
        if not isinstance(layer, LoraLayer):
            continue
        for name in layer.lora_A:
            size = _ADAPTER_SHARE / layer.scaling[name] / layer.r[name] ** 0.5
            for weight in (layer.lora_A[name].weight, layer.lora_B[name].weight):
                if weight.requires_grad and weight.numel() and not weight.any():
                    weight.data.copy_(size * torch.randn(weight.shape, generator=rng))
                    filled.append(weight)
    try:
        yield
    finally:
        for weight in filled:
            weight.data.zero_()


def _sample_gradients(gradients: NamedGradients, loss_scale: float) -> NamedGradients:
    """Return evenly spaced values of each gradient, divided by the loss scale."""
    samples = {}
    for name, gradient in gradients.items():
        stride = (gradient.numel() // _SAMPLED_VALUES) | 1  # odd, so that it meets every column
        samples[name] = gradient.flatten()[::stride].to("cpu", torch.float64) / loss_scale
    return samples


def _gradient_error(found: NamedGradients, expected: NamedGradients) -> float:
    """Return the relative error of the worst kind of weight, such as `q_proj`'s A in all layers.

    A sum over all kinds could hide that one. The error is infinite where `expected` is zero or not finite.
    """
    sums_by_kind: dict[str, Tensor] = {}
    for name in found.keys() | expected.keys():
        zeros = torch.zeros_like(found[name] if name in found else expected[name])
        gradient, reference = found.get(name, zeros), expected.get(name, zeros)
        sums = torch.stack([(gradient - reference).square().sum(), reference.square().sum(), torch.tensor(len(zeros))])
        kind = re.sub(r"\d+", "", name)
        sums_by_kind[kind] = sums_by_kind.get(kind, 0) + sums
    squared_errors, squared_norms, counts = torch.stack([torch.zeros(3), *sums_by_kind.values()]).T
    if not 0 < squared_norms.sum() < torch.inf:
        return torch.inf
    floors = _NEGLIGIBLE**2 * squared_norms.sum() / counts.sum() * counts.clamp(min=1)
    return (squared_errors / squared_norms.maximum(floors)).max().sqrt().item()


# Saving time in the vision tower, which would be most of the comparison's cost


@contextmanager
def _cheap_tower(network: Network, in_batches: bool) -> Iterator[None]:
    """Make the vision tower cheaper inside the block. Both sides of the comparison get the same changed tower.

    A frozen tower caches its outputs, unless it is cut. In fp32, only the tower's first layer and those after a cut
    run, unless some layer might mix the images of a batch. 16 bits need the whole tower, because their tolerances are
    set for real features.
    """
    tower = vision_tower(network.base) if network.encoder.spec.reads_images else None
    cut = network.images.cut
    with ExitStack() as stack:
        if tower is not None:
            if not cut and not any(parameter.requires_grad for parameter in tower.parameters()):
                stack.enter_context(overridden({tower: _cached_forward(network, tower)}))
            layers = [layer for layer in tower_layers(network.base) if not cut or layer not in cut.tail_blocks]
            if network.dtype == torch.float32 and not in_batches and _are_alike(layers):
                stack.enter_context(_first_layer_alone(layers))
        yield


def _are_alike(layers: list[nn.Module]) -> bool:
    """Return whether there are several layers, all of one class and with weights of the same shapes."""
    structures = {(type(layer), *(weight.shape for weight in layer.parameters())) for layer in layers}
    return len(layers) > 1 and len(structures) == 1


def _cached_forward(network: Network, tower: nn.Module) -> Callable[..., Any]:
    """Return a forward function for a frozen tower in eval mode, which computes each distinct input only once."""
    forward = tower.forward
    outputs: dict[str, Any] = {}

    def describe(value: Any) -> Any:
        return (value.shape, value.dtype, tensor_digest(value)) if isinstance(value, Tensor) else value

    def cached(*args: Any, **kwargs: Any) -> Any:
        named = {name: describe(kwargs[name]) for name in sorted(kwargs)}
        key = repr([sorted(TOWER_SHORTCUTS.intersection(network.path.taken)), *map(describe, args), named])
        if key not in outputs:
            outputs[key] = forward(*args, **kwargs)
        return copy.deepcopy(outputs[key])  # callers write into it

    return cached


@contextmanager
def _first_layer_alone(layers: list[nn.Module]) -> Iterator[None]:
    """Skip all layers but the first inside the block.

    A skipped layer still shifts its input by one channel, so that features taken from the wrong layer differ.
    Nothing is skipped unless the first layer returns a tensor of its input's shape.
    """
    keeps_shape = False

    def watch(_module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        nonlocal keeps_shape
        keeps_shape = isinstance(output, Tensor) and bool(args) and output.shape == args[0].shape

    def shifted(forward: Any, *args: Any, **kwargs: Any) -> Any:
        return args[0].roll(1, -1) if keeps_shape else forward(*args, **kwargs)

    later = {layer: partial(shifted, layer.forward) for layer in layers[1:]}
    with layers[0].register_forward_hook(watch), overridden(later):
        yield
