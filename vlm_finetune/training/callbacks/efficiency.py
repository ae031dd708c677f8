"""Measures the time of a step, the tokens per second and the peak memory."""

import sys
from typing import Any

import torch
from lightning import Callback, Trainer

from vlm_finetune.utils.terminal import counted, say


def peak_memory_gb(device: torch.device) -> float | None:
    """Return this rank's peak memory on its GPU, or else that of the process. Return None if it is unknown."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


class Efficiency(Callback):
    """Adds the mean speed and the peak memory to each step's metrics, and prints them at the end.

    The first steps are left out, because they also pay for compilation and for cold caches.
    """

    def __init__(self, warmup_steps: int) -> None:
        self._warmup_left = warmup_steps
        self._steps, self._seconds, self._tokens = 0, 0.0, 0.0
        self._metrics: dict[str, float] = {}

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
        self._metrics = {
            "mean_step_seconds": self._seconds / self._steps,
            "mean_tokens_per_second": self._tokens / self._seconds,
        }
        if peak := peak_memory_gb(module.device):
            self._metrics["peak_memory_gb"] = peak
        module.latest_metrics |= self._metrics

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        metrics = self._metrics
        if trainer.is_global_zero and metrics:
            memory = f", peak memory {metrics['peak_memory_gb']:.2f} GB" if "peak_memory_gb" in metrics else ""
            say(
                f"Efficiency over {counted(self._steps, 'step')} after warm-up: {metrics['mean_step_seconds']:.3g} s "
                f"a step, {metrics['mean_tokens_per_second']:,.0f} tokens a second{memory}."
            )
