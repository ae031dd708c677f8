"""Loads one model on this machine's device, and measures training steps on a few rows."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from vlm_finetune.config import Settings
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.fast_path import DECODING, PARTS, FastPath
from vlm_finetune.engine.kernels.shortcuts import SHORTCUTS
from vlm_finetune.engine.probe import Errors, probing
from vlm_finetune.engine.self_check import up_to
from vlm_finetune.engine.setup import load_network, speed_up, wanted_path
from vlm_finetune.models.devices import first_device
from vlm_finetune.models.precision import choose_precision

TIMED_SECONDS = 1.0
_UPGRADE = "Try: pip install --upgrade torch transformers peft. If it stays off, please report it, with this output."


class TrialModel:
    """Represents a loaded model with the rows of its dataset, on which `doctor` runs forward and backward passes."""

    def __init__(self, settings: Settings) -> None:
        data = FinetuneDataModule(settings)
        self.settings, spec = settings, data.encoder.spec
        if not spec.reads_images:
            settings.data.image_column = ""
        device = first_device(settings.trainer.accelerator)
        dtype, self.why_precision = choose_precision(settings.model.precision, device.type, spec.config)
        self.network = load_network(data.encoder, settings, dtype, device).to(device)
        self.rows = [data.encoder.encode(row) for row in data.splits[0].rows()]

    def step(self, path: FastPath) -> tuple[float, Tensor]:
        """Run all rows forward and backward on `path`, with no stored image features. The weights do not change.

        Return the mean loss, and all gradients as one flat tensor.
        """
        network = self.network
        network.path = path
        network.images.begin_step(())
        loss_scale = 128.0 if network.dtype == torch.float16 else 1.0
        with self._trial() as gradients, network.passes():
            scaled_loss = network(network.collator()(self.rows)).mean() * -loss_scale
            scaled_loss.backward()
        flat = torch.cat([gradient.flatten() for gradient in gradients.values()])
        return scaled_loss.item() / loss_scale, flat / loss_scale

    def tokens_per_second(self, path: FastPath) -> float:
        """Return the training speed on `path`. All of the rows' tokens count, even those that are computed once."""
        self.step(path)  # the first step also warms up
        started = time.perf_counter()
        steps, seconds = 0, 0.0
        while seconds < TIMED_SECONDS:
            self.step(path)
            steps += 1
            seconds = time.perf_counter() - started
        return steps * sum(map(len, self.rows)) / seconds

    def verified_path(self) -> FastPath:
        """Make the start-up comparison, and return the fast path that a training run would take."""
        speed_up(self.network, self.settings, "training", trial=self._trial)
        return self.network.path

    def check_results(self, path: FastPath) -> dict[str, dict[str, Any]]:
        """Return, for each part and shortcut, whether `path` has it on, its measured errors, and why it is off.

        Each part is measured on top of the parts before it. Each shortcut is measured alone, on top of all parts.
        """
        wanted = wanted_path(self.network, self.settings, "training")
        results = {}
        with probing(self.network, wanted.takes("tower_batches"), self._trial) as probe:
            for number, part in enumerate(PARTS):
                with_part = FastPath({name: why for name, why in path.off.items() if name != part})
                trial = up_to(with_part, list(PARTS[number + 1 :])) if part in wanted else None
                results[part] = _check_result(probe.errors, trial, path.off.get(part))
            for name, needs in SHORTCUTS.items():
                reason = None if path.takes(name) else path.dropped.get(name, f"it needs {needs}")
                alone = replace(path, shortcuts=(name,))
                trial = alone if name in wanted.shortcuts and alone.taken else None
                results[name] = _check_result(probe.errors, trial, reason)
            reason = None if path.decodes else path.dropped.get(DECODING, "it needs packing")
            trial = path if wanted.decodes and "packing" in path else None
            results[DECODING] = _check_result(probe.decoding_errors, trial, reason)
            if results[DECODING]["errors"]:  # decoding has no loss and no backward pass
                results[DECODING]["errors"] |= {"loss": None, "gradient": None}
        return results

    @contextmanager
    def _trial(self) -> Iterator[dict[str, Tensor]]:
        """Clear the gradients, and yield a dict that is filled with the new ones when the block ends."""
        gradients: dict[str, Tensor] = {}
        self.network.zero_grad()
        yield gradients
        for name, parameter in self.network.named_parameters():
            if parameter.grad is not None:
                gradients[name] = parameter.grad


def _check_result(measure: Callable[[FastPath], Errors], trial: FastPath | None, why_off: str | None) -> dict[str, Any]:
    """Measure the path `trial`, and return one entry of `verdicts` in the JSON that `doctor` writes.

    `trial` is None for an optimization that the model or the device rules out, which no upgrade would change.
    """
    try:
        errors = asdict(measure(trial)) if trial else None
    except Exception:
        if why_off is None:
            raise
        errors = None  # `why_off` already names the cause
    if errors:  # JSON has no number for an error that could not be measured
        errors = {name: error if math.isfinite(error) else None for name, error in errors.items()}
    advice = None
    if why_off is not None:
        advice = _UPGRADE if trial else "Nothing to install."
    return {"on": why_off is None, "errors": errors, "reason": why_off, "mend": advice}
