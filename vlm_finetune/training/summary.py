"""`summary.json`."""

from importlib.metadata import version
from typing import Any

from vlm_finetune import __version__
from vlm_finetune.distributed.ranks import gather
from vlm_finetune.distributed.sharding import parameter_bytes, whole_shape
from vlm_finetune.files import write_json
from vlm_finetune.models.precision import precision_name
from vlm_finetune.saved_runs.run_folder import FORMAT_VERSION
from vlm_finetune.training.callbacks.efficiency import peak_memory_gb
from vlm_finetune.training.callbacks.recorder import RunRecorder
from vlm_finetune.training.module import FinetuneModule

_PACKAGES = ("torch", "lightning", "transformers", "peft")


def write_summary(module: FinetuneModule, recorder: RunRecorder) -> dict[str, Any]:
    """Call it on every rank. Only rank 0 writes, and gets the summary back."""
    bytes_by_rank = gather(parameter_bytes(module))
    if not module.trainer.is_global_zero:
        return {}
    last, path = (recorder.run.read_metrics() or [{}])[-1], module.network.path
    peaks = module.peak_before_rehearsal_gb, peak_memory_gb(module.trainer.strategy.root_device)
    summary = {
        "format_version": FORMAT_VERSION,
        "versions": {"vlm-finetune": __version__} | {name: version(name) for name in _PACKAGES},
        "steps": module.global_step,
        "loss": last.get("loss"),
        **{name: value for name, value in last.items() if name.startswith("val_")},
        "best": recorder.best or None,
        "train_seconds": recorder.train_seconds,
        "precision": precision_name(module.network.dtype),
        "fast_path": path.on,
        "fast_path_off": path.off,
        "shortcuts": path.taken,
        "shortcuts_off": path.dropped,
        "peak_memory_gb": max(filter(None, peaks), default=None),
        "trainable_parameters": sum(whole_shape(parameter).numel() for parameter in module.trainable().values()),
        "parameter_bytes_by_rank": bytes_by_rank,
    }
    write_json(recorder.run.summary, summary)
    return summary
