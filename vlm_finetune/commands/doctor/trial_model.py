"""One model on this machine's device, with a few rows to step over."""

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
        """The loss and the gradient of a first step, whose images are all new."""
        network = self.network
        network.path = path
        network.images.begin_step(())
        scale = 128.0 if network.dtype == torch.float16 else 1.0
        with self._trial() as gradients, network.passes():
            (loss := network(network.collator()(self.rows)).mean() * -scale).backward()
        return loss.item() / scale, torch.cat([each.flatten() for each in gradients.values()]) / scale

    def tokens_per_second(self, path: FastPath) -> float:
        """The rows' own tokens count, however few of them are computed."""
        self.step(path)
        started, steps = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < TIMED_SECONDS:
            self.step(path)
            steps += 1
        return steps * sum(map(len, self.rows)) / seconds

    def verified_path(self) -> FastPath:
        speed_up(self.network, self.settings, "training", trial=self._trial)
        return self.network.path

    def verdicts(self, path: FastPath) -> dict[str, dict[str, Any]]:
        """Each part is measured on top of those before it, and each shortcut alone on top of all parts."""
        wanted, parts, found = wanted_path(self.network, self.settings, "training"), replace(path, shortcuts=()), {}
        with probing(self.network, wanted.takes("tower_batches"), self._trial) as probe:
            for number, part in enumerate(PARTS):
                before = FastPath({name: why for name, why in path.off.items() if name != part})
                trial = up_to(before, list(PARTS[number + 1 :])) if part in wanted else None
                found[part] = _verdict(probe.errors, trial, path.off.get(part))
            for name, needs in SHORTCUTS.items():
                reason = None if path.takes(name) else path.dropped.get(name, f"it needs {needs}")
                alone = replace(parts, shortcuts=(name,))
                trial = alone if name in wanted.shortcuts and alone.taken else None
                found[name] = _verdict(probe.errors, trial, reason)
            reason = None if path.decodes else path.dropped.get(DECODING, "it needs packing")
            trial = path if wanted.decodes and "packing" in path else None
            found[DECODING] = decoding = _verdict(probe.decoding_errors, trial, reason)
            if decoding["errors"]:  # it has no loss, and no backward pass
                decoding["errors"] |= {"loss": None, "gradient": None}
        return found

    @contextmanager
    def _trial(self) -> Iterator[dict[str, Tensor]]:
        found: dict[str, Tensor] = {}
        self.network.zero_grad()
        yield found
        found |= {name: each.grad for name, each in self.network.named_parameters() if each.grad is not None}


def _verdict(measure: Callable[[FastPath], Errors], trial: FastPath | None, why_off: str | None) -> dict[str, Any]:
    """Without a trial, it is off for what the model or the device is, which no upgrade changes."""
    try:
        errors = asdict(measure(trial)) if trial else None
    except Exception:
        if why_off is None:
            raise
        errors = None  # `why_off` holds the cause
    if errors:  # JSON has no number for an error that could not be measured
        errors = {name: error if math.isfinite(error) else None for name, error in errors.items()}
    mend = None if why_off is None else _UPGRADE if trial else "Nothing to install."
    return {"on": why_off is None, "errors": errors, "reason": why_off, "mend": mend}
