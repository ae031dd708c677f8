"""Finds the checkpoint that a run continues from, and refuses one that belongs to a different run."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vlm_finetune.commands.check.notes import refuse_other_base
from vlm_finetune.config import Settings
from vlm_finetune.config.init_from import InitSource
from vlm_finetune.config.migrations import settings_kept_on_resume, upgrade_identity
from vlm_finetune.config.mix import mix_components, weights_of
from vlm_finetune.config.recipe import saved_settings
from vlm_finetune.config.section import RESUME
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.models.signature import weights_signature
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.runs.checkpoint_io import STATE_KEY, DamagedCheckpoint, read_manifest, verify_checkpoint
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import fingerprint
from vlm_finetune.utils.terminal import warn

IDENTITY_KEY = "vlm_finetune_identity"
_NO_START = {"name": "left out", "content": None}


def run_identity(data: FinetuneDataModule) -> dict[str, Any]:
    """What must stay the same for a resumed run to be the same run. Models and data count by content, not by path."""
    settings, (train, _) = data.settings, data.splits
    spec, datasets = data.encoder.spec, [each.data for each in mix_components(settings.data)]
    rows = f"{' + '.join(str(each.dataset) for each in datasets)} ({len(train.index)} rows)"
    return {
        "--model": {"name": spec.name, "content": weights_signature(spec)},
        "The chat template": {"name": f"that of {spec.name}", "content": fingerprint(spec.processor.chat_template)},
        "--dataset": {"name": rows, "content": train.index.summary["digest"]},
        "The weights of --mix": weights_of(settings.data),
        "The val_fraction of each --mix": [each.val_fraction for each in datasets[1:]],
        "--init-from": _start_identity(settings.model.init_from, spec),
        **compared_settings(settings),
    }


def _start_identity(name: str | None, spec: ModelSpec) -> dict[str, Any]:
    if not name:
        return _NO_START
    refuse_other_base(spec, start := InitSource.find(name))
    if start.is_full:
        return {"name": name, "content": weights_signature(replace(spec, name=str(start.folder), commit=None))}
    with start.adapter_file.open("rb") as file:
        return {"name": name, "content": hashlib.file_digest(file, "sha256").hexdigest()}


def compared_settings(settings: Settings) -> dict[str, Any]:
    values = dict(json.loads(json.dumps(settings.affecting(RESUME), default=str)))
    del values["data.fit_groups"]  # unset, it follows the checkpoint: see `DataSettings.resumed_order`
    return values


def step_to_resume(run: RunFolder, identity: dict[str, Any]) -> int | None:
    """That of the newest whole checkpoint, or None where the run has none yet."""
    steps = run.checkpoint_steps()
    for step in reversed(steps):
        path = run.checkpoint(step)
        try:
            verify_checkpoint(path)
        except DamagedCheckpoint as damage:
            warn(f"The checkpoint {path} is damaged ({damage}), and is passed over.")
            continue
        saved = read_manifest(path)["state"][IDENTITY_KEY]
        if identity.keys() - saved.keys():
            saved = upgrade_identity(saved, compared_settings(saved_settings(run.recipe)))
        if changes := list(_differences(saved, identity)):
            listing = "".join(f"\n  - {change}" for change in changes)
            raise UserError(f"Cannot resume {run.path}:{listing}\nUse the run's own settings, or a new --output-dir.")
        return step
    if steps:
        raise UserError(f"Every checkpoint in {run.path} is damaged. Start again in a new --output-dir.")
    if run.summary.exists():
        raise UserError(
            f"{run.path} holds a finished run and no checkpoint to extend it from. Choose a new --output-dir."
        )
    return None


def settings_from_run(run: RunFolder, given: Settings) -> dict[str, Any]:
    """Return the settings, by path, that a resumed run takes from its folder. Empty if it has no checkpoint yet."""
    if not (run.recipe.is_file() and run.checkpoint_steps()):
        return {}
    state = {}
    for step in reversed(run.checkpoint_steps()):
        with suppress(DamagedCheckpoint):
            state = read_manifest(run.checkpoint(step))["state"][STATE_KEY]
            break
    return settings_kept_on_resume(saved_settings(run.recipe), given, state)


def _differences(saved: dict[str, Any], current: dict[str, Any]) -> Iterator[str]:
    for name, before in saved.items():
        now = current[name]
        if isinstance(before, dict) and "content" in before:
            if before["content"] != now["content"]:
                other = "its content has changed" if before["name"] == now["name"] else f"is now {now['name']}"
                yield f"{name} was {before['name']}, and {other}."
        elif before != now:
            yield f"{name} was {before}, and is now {now}."
