"""Step time, tokens a second and peak memory, once the first steps are over."""

import sys
from typing import Any

import torch
from lightning import Callback, Trainer

from vlm_finetune.utils.terminal import counted, say


def peak_memory_gb(device: torch.device) -> float | None:
    """Of this rank: on its GPU, or else of the process. None where the system does not tell."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


class Efficiency(Callback):
    """Adds running figures to each step's metrics. The first steps pay for compilation and cold caches."""

    def __init__(self, warmup_steps: int) -> None:
        self._warmup_left = warmup_steps
        self._steps, self._seconds, self._tokens = 0, 0.0, 0.0
        self._figures: dict[str, float] = {}

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self._steps == 0 and module.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(module.device)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self._warmup_left:
            self._warmup_left -= 1
            return
        self._steps += 1
        self._seconds += module.latest_metrics["step_seconds"]
        self._tokens += module.latest_metrics["tokens"]
        self._figures = {
            "mean_step_seconds": self._seconds / self._steps,
            "mean_tokens_per_second": self._tokens / self._seconds,
        }
        if peak := peak_memory_gb(module.device):
            self._figures["peak_memory_gb"] = peak
        module.latest_metrics |= self._figures

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.is_global_zero and (figures := self._figures):
            memory = f", peak memory {figures['peak_memory_gb']:.2f} GB" if "peak_memory_gb" in figures else ""
            say(
                f"Efficiency over {counted(self._steps, 'step')} after warm-up: {figures['mean_step_seconds']:.3g} s "
                f"a step, {figures['mean_tokens_per_second']:,.0f} tokens a second{memory}."
            )
