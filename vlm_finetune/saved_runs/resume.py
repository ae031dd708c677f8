"""Finds the checkpoint that a run continues from, and refuses one that belongs to a different run."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_finetune.config.model import ModelSettings
from vlm_finetune.data.batching.datamodule import FinetuneDataModule
from vlm_finetune.errors import UserError
from vlm_finetune.files import fingerprint
from vlm_finetune.models.signature import weights_signature
from vlm_finetune.saved_runs.checkpoint_io import STATE_KEY, DamagedCheckpoint, read_manifest, verify_checkpoint
from vlm_finetune.saved_runs.run_folder import RunFolder
from vlm_finetune.terminal import warn

IDENTITY_KEY = "vlm_finetune_identity"


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    step: int


def run_identity(data: FinetuneDataModule) -> dict[str, Any]:
    """What must stay the same for a resumed run to be the same run. Models and data count by content, not by path."""
    settings, (train, _) = data.settings, data.splits
    spec = data.encoder.spec
    return {
        "--model": {"name": spec.name, "content": weights_signature(spec)},
        "The chat template": {"name": f"that of {spec.name}", "content": fingerprint(spec.processor.chat_template)},
        "--dataset": {
            "name": f"{settings.data.dataset} ({len(train.index)} rows)",
            "content": train.index.summary["digest"],
        },
        "--val-fraction": settings.data.val_fraction,
        "--gbs": settings.data.gbs,
        "--seed": settings.seed,
        "--train-on": settings.data.train_on,
        "--train-vision": settings.model.train_vision,
        "--max-image-tokens": settings.model.max_image_tokens,
        "data.group_size": settings.data.group_size,
        "lora.rank": settings.lora.rank,
        "lora.alpha": settings.lora.alpha,
        "lora.targets": settings.lora.targets,
        "other lora settings": json.loads(json.dumps(settings.lora.extra, default=str)),
        "optimizer.name": settings.optimizer.canonical_name,
        **_mode(settings.model),
    }


def _mode(model: ModelSettings) -> dict[str, Any]:
    """Liger's kernels and the placement of weights are left out: they change nothing but rounding."""
    four_bits = model.quant_type + (", nested" if model.nested_quant else "")
    return {
        "--full": model.full,
        "--freeze-vision": model.full and model.freeze_vision,
        "--train-connector": model.train_connector,
        "The quantisation": four_bits if model.use_4bit else "int8" if model.use_8bit else "none",
    }


def find_resume_point(run: RunFolder, identity: dict[str, Any]) -> ResumePoint | None:
    """The newest whole checkpoint, or None where the run has none yet."""
    steps = run.checkpoint_steps()
    for step in reversed(steps):
        path = run.checkpoint(step)
        try:
            verify_checkpoint(path)
        except DamagedCheckpoint as damage:
            warn(f"The checkpoint {path} is damaged ({damage}), and is passed over.")
            continue
        if changes := list(_differences(read_manifest(path)["state"][IDENTITY_KEY], identity)):
            listing = "".join(f"\n  - {change}" for change in changes)
            raise UserError(f"Cannot resume {run.path}:{listing}\nUse the run's own settings, or a new --output-dir.")
        return ResumePoint(path, step)
    if steps:
        raise UserError(f"Every checkpoint in {run.path} is damaged. Start again in a new --output-dir.")
    if run.summary.exists():
        raise UserError(
            f"{run.path} holds a finished run and no checkpoint to extend it from. Choose a new --output-dir."
        )
    return None


def has_unfitted_order(run: RunFolder) -> bool:
    """Whether its checkpoints were trained with `data.fit_groups` off."""
    for step in reversed(run.checkpoint_steps()):
        with suppress(DamagedCheckpoint):
            return not read_manifest(run.checkpoint(step))["state"][STATE_KEY].get("fit_groups")
    return False


def _differences(saved: dict[str, Any], current: dict[str, Any]) -> Iterator[str]:
    """What a checkpoint did not record is not compared, so later releases can record more. Its mode was plain LoRA."""
    for name, before in (_mode(ModelSettings()) | saved).items():
        now = current[name]
        if isinstance(before, dict) and "content" in before:
            if before["content"] != now["content"]:
                other = "its content has changed" if before["name"] == now["name"] else f"is now {now['name']}"
                yield f"{name} was {before['name']}, and {other}."
        elif before != now:
            yield f"{name} was {before}, and is now {now}."
