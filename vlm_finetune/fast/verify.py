"""Compares the fast path with the stock forward pass, on the user's own model, before the first step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from vlm_finetune.data.batch import padded_places
from vlm_finetune.data.conversation import IMAGE, ImageFile, Row, Turn
from vlm_finetune.data.encoding import EncodedRow, RowEncoder
from vlm_finetune.data.images import inspect_image
from vlm_finetune.errors import first_line
from vlm_finetune.fast.collate import FastBatch
from vlm_finetune.fast.network import Network
from vlm_finetune.fast.parts import STOCK, FastPath
from vlm_finetune.fast.probe_tower import cheap_tower

TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}
"""The most that one row's logits may differ from the stock ones, relative to their spread."""

# A model that amplifies rounding is allowed this many times its own noise, and at most this many tolerances.
_NOISE_MARGIN = 3


def verified(
    network: Network, wanted: FastPath, tolerance: float, agree: Callable[[str | None], str | None]
) -> FastPath:
    """`wanted`, less each part and each shortcut that disagrees with the stock pass.

    `agree` turns this rank's objection into that of any rank, so that all of them run the same trials.
    """
    if not wanted.on and not wanted.taken:
        return wanted
    in_batches = wanted.takes("tower_batches")
    with TemporaryDirectory() as folder, _undisturbed(network), cheap_tower(network, in_batches):
        rows = probe_rows(network.encoder, Path(folder), second_image=in_batches)
        expected = [logits for row in rows for logits in _logits(network, STOCK, [row])]

        def objection(path: FastPath) -> str | None:
            return agree(_objection(network, path, rows, expected, tolerance))

        path = replace(wanted, shortcuts=())  # generation takes none, so the parts must hold without them too
        if objection(path) is None and (not wanted.taken or objection(wanted) is None):
            return wanted
        noise = _rounding_noise(network, rows, expected)
        tolerance = _NOISE_MARGIN * min(max(noise, tolerance / _NOISE_MARGIN), tolerance)
        for number, part in enumerate(wanted.on):
            if part in path and (reason := objection(_up_to(path, wanted.on[number + 1 :]))):
                path = path.without(part, reason)
        for shortcut in wanted.shortcuts:
            trial = replace(path, shortcuts=(*path.shortcuts, shortcut))
            reason = objection(trial) if trial.takes(shortcut) else None
            path = replace(path, dropped=path.dropped | {shortcut: reason}) if reason else trial
        return path


def probe_rows(encoder: RowEncoder, folder: Path, second_image: bool = False) -> list[EncodedRow]:
    """Two short rows that share an image, and last one without."""

    def draw(seed: int) -> tuple[ImageFile, ...]:
        if encoder.spec.kind != "vision":
            return ()
        colours = np.random.RandomState(seed).randint(0, 256, (4, 12, 3), dtype=np.uint8)
        Image.fromarray(colours).resize((336, 112), Image.Resampling.NEAREST).save(folder / f"{seed}.png")  # few tiles
        return (inspect_image(folder / f"{seed}.png"),)

    images = draw(0)
    chats = [(images, "What is it?", "A grid of squares."), (images, "What colour?", "Many."), ((), "Say hi.", "Hi!")]
    if second_image:
        chats.insert(2, (draw(1), "What is it?", "Many."))
    return [
        encoder.encode(Row("probe", (Turn("user", (*[IMAGE] * len(shown), asked)), Turn("assistant", (said,))), shown))
        for shown, asked, said in chats
    ]


def _up_to(path: FastPath, untried: list[str]) -> FastPath:
    return FastPath(dict.fromkeys(untried, "not tried yet") | path.off)


def _objection(
    network: Network, path: FastPath, rows: list[EncodedRow], expected: list[Tensor], tolerance: float
) -> str | None:
    together = [rows] if network.encoder.spec.family.mixes_image_and_text_rows else [rows[:-1], rows[-1:]]
    try:
        found = [logits for batch in together for logits in _logits(network, path, batch)]
        error = _worst_error(found, expected)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # whatever it is, the stock pass did not have it
        return f"it fails on this model ({type(failure).__name__}: {first_line(failure)})"
    return None if error <= tolerance else f"its logits differ from the stock forward pass by {error:.1e}"


def _rounding_noise(network: Network, rows: list[EncodedRow], expected: list[Tensor]) -> float:
    """How far the stock logits move when the embeddings are off by one rounding."""
    chance = torch.Generator().manual_seed(0)

    def nudge(_: nn.Module, __: object, embeds: Tensor) -> Tensor:
        steps = torch.randint(-1, 2, embeds.shape, generator=chance).to(embeds)
        return embeds * (1 + steps * torch.finfo(network.dtype).eps)

    with ExitStack() as hooks:
        for module in network.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(nudge))
        return _worst_error([logits for row in rows for logits in _logits(network, STOCK, [row])], expected)


def _worst_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """A fault moves a whole row. One position can jump by rounding alone, as when a router picks another expert."""
    return torch.stack([_relative_error(*pair).mean() for pair in zip(found, expected, strict=True)]).max().item()


def _logits(network: Network, path: FastPath, rows: list[EncodedRow]) -> list[Tensor]:
    """For each row, the logits at its labels."""
    network.path = path
    network.images.begin_step(())  # or a trial would take its features from the one before
    batch = network.collator()(rows)
    tree = batch.tree if isinstance(batch, FastBatch) else None
    width = batch.inputs.get("decoder_input_ids", batch.inputs["input_ids"]).shape[1]
    with network.passes():
        logits = network.label_logits(batch).float().cpu()
    if isinstance(batch, FastBatch) and batch.layout:
        # Such a layer mixes the rows, by so little at their labels that 16 bits could hide it.
        layers = network.base.config.get_text_config().num_hidden_layers
        if batch.layout.uses < layers:
            raise NotImplementedError(f"{layers - batch.layout.uses} of its {layers} layers take no other attention")
    places = tree.paths if tree else padded_places(rows, width)
    labelled = batch.labels.positions.cpu().numpy()
    return [logits[np.searchsorted(labelled, place[row.labels()[0]])] for row, place in zip(rows, places, strict=True)]


def _relative_error(found: Tensor, expected: Tensor) -> Tensor:
    found, expected = found - found.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True)
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


@contextmanager
def _undisturbed(network: Network) -> Iterator[None]:
    """No dropout, no gradients and no stored features; afterwards the network is as it was."""
    path, store = network.path, network.images.store
    network.images.store = None
    try:
        with torch.no_grad(), network.evaluating():
            yield
    finally:
        network.path, network.images.store = path, store
        network.images.begin_step(())
        network.images.encoded = network.images.reused = 0
