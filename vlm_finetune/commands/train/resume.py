"""Finds the checkpoint that a run continues from, and refuses one that belongs to a different run."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from vlm_finetune.commands.check.notes import refuse_other_base
from vlm_finetune.config import Settings
from vlm_finetune.config.init_from import InitSource
from vlm_finetune.config.migrations import NO_INIT_FROM, settings_kept_on_resume, upgrade_identity
from vlm_finetune.config.mix import mix_components, weights_of
from vlm_finetune.config.recipe import saved_code, saved_settings
from vlm_finetune.config.recipe.components import CODE_SETTINGS, saved_code_in
from vlm_finetune.config.section import RESUME
from vlm_finetune.config.settings import DECLARED
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.models.signature import weights_signature
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.runs.checkpoint_io import STATE_KEY, DamagedCheckpoint, read_manifest, verify_checkpoint
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import fingerprint
from vlm_finetune.utils.ownership import file_digest
from vlm_finetune.utils.terminal import warn

IDENTITY_KEY = "vlm_finetune_identity"


def run_identity(data: FinetuneDataModule) -> dict[str, Any]:
    """Return what must stay the same when a run is resumed. Models and data count by their content, not their path."""
    settings, (train, _) = data.settings, data.splits
    spec, datasets = data.encoder.spec, [component.data for component in mix_components(settings.data)]
    rows = f"{' + '.join(str(part.dataset) for part in datasets)} ({len(train.index)} rows)"
    return {
        "--model": {"name": spec.name, "content": weights_signature(spec)},
        "The chat template": {"name": f"that of {spec.name}", "content": fingerprint(spec.processor.chat_template)},
        "--dataset": {"name": rows, "content": train.index.summary["digest"]},
        "The weights of --mix": weights_of(settings.data),
        "The val_fraction of each --mix": [part.val_fraction for part in datasets[1:]],
        "--init-from": _start_identity(settings.model.init_from, spec),
        **compared_settings(settings),
    }


def _start_identity(name: str | None, spec: ModelSpec) -> dict[str, Any]:
    """Return the name of --init-from and a digest of its weights."""
    if not name:
        return NO_INIT_FROM
    start = InitSource.find(name)
    refuse_other_base(spec, start)
    if start.is_full:
        return {"name": name, "content": weights_signature(replace(spec, name=str(start.folder), commit=None))}
    return {"name": name, "content": file_digest(start.adapter_file)}


def compared_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that a resumed run must share with its checkpoint, as JSON values."""
    values = dict(json.loads(json.dumps(settings.affecting(RESUME), default=str)))
    del values["data.fit_groups"]  # if it is unset, it follows the checkpoint: see `settings_kept_on_resume`
    for path in CODE_SETTINGS:  # `check_same_code` compares these, by the digests that were taken before any call
        values.pop(DECLARED[path].about.flag or path, None)
    return values


def check_same_code(run: RunFolder, recipe: dict[str, Any]) -> None:
    """Raise a `UserError` unless `recipe`, as JSON, has the same code of the user's as the run that it resumes.

    Code may be changed as long as the run has no checkpoint. A transform may change if it still gives the same rows.
    """
    if not run.recipe.is_file():
        return
    before, now = saved_code(run.recipe), saved_code_in(recipe)
    missing = [path for path in before if path not in now]
    problems = [
        f"It uses your own code, {before[path].name}, as {path}. {before[path].advice(path)}" for path in missing
    ]
    if run.checkpoint_steps():
        changes = _code_changes(run, recipe)
        problems += [change for path, change in changes.items() if RESUME in DECLARED[path].about.affects]
    if problems:
        _refuse(run, problems)


def _code_changes(run: RunFolder, recipe: dict[str, Any]) -> dict[str, str]:
    """Return a sentence for each piece of code in `recipe` that the run did not have in this form, by path."""
    before, changes = saved_code(run.recipe) if run.recipe.is_file() else {}, {}
    for path, code in saved_code_in(recipe).items():
        if path not in before:
            changes[path] = f"{path} was not set, and is now {code.name}."
        elif before[path].digest != code.digest:
            changes[path] = f"{path} was {before[path].name}, and its code or its arguments have changed."
    return changes


def _refuse(run: RunFolder, reasons: list[str]) -> NoReturn:
    listing = "".join(f"\n  - {reason}" for reason in reasons)
    raise UserError(f"Cannot resume {run.path}:{listing}\nUse the run's own settings, or a new --output-dir.")


def step_to_resume(run: RunFolder, identity: dict[str, Any], recipe: dict[str, Any]) -> int | None:
    """Return the step of the newest undamaged checkpoint, or None if the run has no checkpoint yet.

    Raises:
        UserError: The checkpoint belongs to a run with another `identity`, or there is nothing to continue from.
    """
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
        changes = list(_differences(saved, identity))
        if changes:  # a changed transform is named too, since it may be why the rows differ
            _refuse(run, [*changes, *_code_changes(run, recipe).values()])
        return step
    if steps:
        raise UserError(f"Every checkpoint in {run.path} is damaged. Start again in a new --output-dir.")
    if run.summary.exists():
        raise UserError(
            f"{run.path} has a finished run and no checkpoint to extend it from. Choose a new --output-dir."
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
    """Yield a sentence for each entry in which two results of `run_identity` differ."""
    for name, before in saved.items():
        now = current[name]
        if isinstance(before, dict) and "content" in before:
            if before["content"] != now["content"]:
                other = "its content has changed" if before["name"] == now["name"] else f"is now {now['name']}"
                yield f"{name} was {before['name']}, and {other}."
        elif before != now:
            yield f"{name} was {before}, and is now {now}."
