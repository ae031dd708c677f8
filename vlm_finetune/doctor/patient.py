"""One model on this machine's device, with a few rows to step over."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from vlm_finetune.config import Settings
from vlm_finetune.data.datamodule import FinetuneDataModule
from vlm_finetune.fast.network import Network
from vlm_finetune.fast.parts import PARTS, FastPath, candidate_parts
from vlm_finetune.fast.probe import Probe, probing
from vlm_finetune.fast.shortcuts import SHORTCUTS, candidate_shortcuts
from vlm_finetune.fast.verify import TOLERANCES, up_to, verified
from vlm_finetune.models.loading import load_trainable_model
from vlm_finetune.models.precision import choose_precision, device_type
from vlm_finetune.training.liger import LigerNetwork

TIMED_SECONDS = 1.0
_UPGRADE = "Try: pip install --upgrade torch transformers peft. If it stays off, please report it, with this output."


class Patient:
    def __init__(self, settings: Settings) -> None:
        kind, data = device_type(settings.trainer.accelerator), FinetuneDataModule(settings)
        self.settings, spec = settings, data.encoder.spec
        if spec.kind != "vision":
            settings.data.image_column = ""
        device = torch.device(kind, None if kind == "cpu" else 0)
        dtype, self.why_precision = choose_precision(settings.model.precision, kind, spec.config)
        model = load_trainable_model(spec, settings, dtype, device).to(device)
        self.network = (LigerNetwork if settings.model.use_liger else Network)(model, data.encoder, dtype)
        if isinstance(self.network, LigerNetwork):
            self.network.install_kernels(device)
        self.rows = [data.encoder.encode(row) for row in data.splits[0].rows()]
        shortcuts = candidate_shortcuts(self.network.base, spec.family, settings, dtype)
        self.wanted = replace(candidate_parts(spec, settings.fast, trains_vision=False), shortcuts=shortcuts)

    def step(self, path: FastPath) -> tuple[float, Tensor]:
        """The loss and the gradient of a first step, whose images are all new."""
        network, labels = self.network, sum(int(row.supervised.sum()) for row in self.rows)
        network.path = path
        network.images.begin_step(())
        scale = 128.0 if network.dtype == torch.float16 else 1.0
        with self._trial() as gradients, network.passes():
            (loss := network(network.collator()(self.rows), scale / labels)).backward()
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
        return verified(self.network, self.wanted, TOLERANCES[self.network.dtype], lambda own: own, self._trial)

    def verdicts(self, path: FastPath) -> dict[str, dict[str, Any]]:
        """Each part is measured on top of those before it, and each shortcut alone on top of all parts."""
        wanted, parts, found = self.wanted, replace(path, shortcuts=()), {}
        with probing(self.network, wanted.takes("tower_batches"), self._trial) as probe:
            for number, part in enumerate(PARTS):
                before = FastPath({name: why for name, why in path.off.items() if name != part})
                trial = up_to(before, list(PARTS[number + 1 :])) if part in wanted else None
                found[part] = _verdict(probe, trial, path.off.get(part))
            for name, needs in SHORTCUTS.items():
                reason = None if path.takes(name) else path.dropped.get(name, f"it needs {needs}")
                alone = replace(parts, shortcuts=(name,))
                found[name] = _verdict(probe, alone if name in wanted.shortcuts and alone.taken else None, reason)
        return found

    @contextmanager
    def _trial(self) -> Iterator[dict[str, Tensor]]:
        found: dict[str, Tensor] = {}
        self.network.zero_grad()
        yield found
        found |= {name: each.grad for name, each in self.network.named_parameters() if each.grad is not None}


def _verdict(probe: Probe, trial: FastPath | None, why_off: str | None) -> dict[str, Any]:
    """Without a trial, it is off for what the model or the device is, which no upgrade changes."""
    try:
        errors = asdict(probe.errors(trial)) if trial else None
    except Exception:
        if why_off is None:
            raise
        errors = None  # `why_off` holds the cause
    mend = None if why_off is None else _UPGRADE if trial else "Nothing to install."
    return {"on": why_off is None, "errors": errors, "reason": why_off, "mend": mend}
