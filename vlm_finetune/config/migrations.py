"""Upgrades what earlier releases saved, so that it opens whole and a run resumes with the defaults that it began with.

When you change a default that shapes training, raise the recipe's format version, and give the old value in
`upgrade_recipe`. If a repeated command with --resume must also keep that value, add it to `settings_kept_on_resume`.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlm_finetune.config import Settings
from vlm_finetune.config.evaluation import LOWER_IS_BETTER
from vlm_finetune.utils.ownership import FILE_LIST, MODEL_CARD, file_digest, files_below, write_file_list

RECIPE_VERSION = 5
NO_INIT_FROM = {"name": "left out", "content": None}
"""What a checkpoint records for a run that had no --init-from."""
SCORES_VERSION = 3
"""Raise this when a score's definition changes, and enter the score below with the new version."""
_REDEFINED_SCORES = {"json_fields": 2, "map50": 2, "map50_95": 2, "cer": 3}
_OUR_CARD = b"Made with vlm-finetune."
_WEIGHT_FILES = ("adapter_model.safetensors", "model.safetensors", "model-*-of-*.safetensors", "model.*.index.json")


def upgrade_recipe(values: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Return a saved recipe's settings, by path, with the defaults of its format version where it names no value."""
    values = dict(values)
    if version < 2:
        values.setdefault("data.fit_groups", False)
    if version < 3:
        values.setdefault("model.family_table", 1)
        values.setdefault("model.always_append_eos", True)
        values.setdefault("data.split_version", 1)
        values.setdefault("checkpoint.result", "last")
        if values.get("objective.name", "sft") != "sft" and values.get("optimizer.lr") is None:
            values["optimizer.lr"] = 2e-5 if values.get("model.full") else 2e-4  # every objective had these
        if values.get("wandb.table_rows") == 16:
            values["wandb.table_rows"] = 0  # the one old default that is not kept: it sent rows to W&B unasked
    if version < 4:
        values.setdefault("model.max_stretch", None)
        values.setdefault("optimizer.connector_lr_share", 1.0)
        constants = _constants_before_the_rules(values)
        values |= {**constants, "chosen_by_rule": constants}
    if version < 5:
        values.setdefault("data.reading_version", 1)
        values.setdefault("model.family_table", 2)
        values.setdefault("model.max_image_tokens", 1024)
    return values


def _constants_before_the_rules(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that recipes of formats 1 to 3 left open, and that `config/defaults.py` chooses today."""
    constants: dict[str, Any] = {"data.gbs": 16, "schedule.warmup_fraction": 0.0}
    if values.get("trainer.max_steps") is None:
        constants["trainer.max_epochs"] = 3
    # A user's optimizer and a user's objective each have a default rate of their own, which has not changed.
    is_built_in = values.get("optimizer.factory") is None and values.get("objective.factory") is None
    if is_built_in and values.get("objective.name", "sft") == "sft":
        constants["optimizer.lr"] = 2e-5 if values.get("model.full") else 2e-4
    return {path: value for path, value in constants.items() if values.get(path) is None}


def settings_kept_on_resume(saved: Settings, given: Settings, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings, by path, that a resumed run takes from its own folder instead of from today's defaults.

    Args:
        saved: The run's recipe, after `upgrade_recipe`.
        given: The settings of the command that resumes it.
        state: Our part of the run's newest checkpoint.
    """
    kept: dict[str, Any] = {
        "model.family_table": saved.model.family_table,
        "model.always_append_eos": saved.model.always_append_eos,
        "model.template_date": saved.model.template_date,
        "data.split_version": saved.data.split_version,
        "data.reading_version": saved.data.reading_version,
    }
    if given.model.max_image_tokens is None:
        kept["model.max_image_tokens"] = saved.model.max_image_tokens
    if given.model.max_stretch == Settings().model.max_stretch:
        kept["model.max_stretch"] = saved.model.max_stretch
    if given.checkpoint.result == "auto":
        kept["checkpoint.result"] = saved.checkpoint.result
    if given.optimizer.lr is None:
        kept["optimizer.lr"] = saved.optimizer.lr if saved.optimizer.factory else saved.learning_rate
    if given.data.gbs is None:
        kept["data.gbs"] = saved.data.gbs
    if given.trainer.max_epochs is None and given.trainer.max_steps is None:
        kept |= {"trainer.max_epochs": saved.trainer.max_epochs, "trainer.max_steps": saved.trainer.max_steps}
    if given.schedule.warmup_fraction is None and given.schedule.warmup_steps is None:
        kept["schedule.warmup_fraction"] = saved.schedule.warmup_fraction
        kept["schedule.warmup_steps"] = saved.schedule.warmup_steps
    kept["chosen_by_rule"] = {
        path: value for path, value in saved.chosen_by_rule.items() if path in kept or path in given.chosen_by_rule
    }
    if given.optimizer.vision_lr is None:
        kept["optimizer.vision_lr"] = saved.optimizer.vision_lr
    if given.optimizer.connector_lr_share == Settings().optimizer.connector_lr_share:
        kept["optimizer.connector_lr_share"] = saved.optimizer.connector_lr_share
    if given.data.fit_groups is None and state and not state.get("fit_groups"):
        kept["data.fit_groups"] = False
    return kept


def values_to_set_on_resume(given: Settings, chosen: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values, by path, that a checkpoint was trained with and for which the rules would choose others.

    This is for a Trainer of the user's own, which has no run folder to take them from.

    Args:
        given: The user's settings.
        chosen: The values that the rules give to what these leave open.
        state: Our part of the checkpoint.
    """
    # A checkpoint from before the rules has no batch size.
    before = {"data.gbs": state["gbs"]} if "gbs" in state else {"data.gbs": 16, "optimizer.lr": given.learning_rate}
    return {path: value for path, value in before.items() if chosen.get(path, value) != value}


def upgrade_identity(identity: Mapping[str, Any], from_recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Complete what a checkpoint says about its run. An earlier release recorded less, and its recipe has the rest."""
    return {**from_recipe, "--init-from": NO_INIT_FROM, **identity}


def upgrade_best_score(recorder: dict[str, Any], early_stopping: list[dict[str, Any]]) -> None:
    """Upgrade the states of a checkpoint's callbacks in place, if the monitored score has been redefined since.

    Its stored best value cannot be compared with new ones, so the next validation counts as the best so far.
    """
    version = recorder.get("scores_version", 2 if "loss_at_best" in recorder else 1)
    recorder.setdefault("loss_at_best", -math.inf)  # of equal scores the first stays the best, as it did
    for name, redefined_in in _REDEFINED_SCORES.items():
        if version < redefined_in and f"val_{name}" in recorder["best"]:
            recorder["best_is_outdated"] = True
            for state in early_stopping:
                state["best_score"] = state["best_score"].new_tensor(math.inf if name in LOWER_IS_BETTER else -math.inf)


def adopt_result(folder: Path, is_in_run_folder: bool) -> None:
    """Add the list of our files to an adapter or a model that release 0.1 wrote without one.

    Only the weights are certainly ours. The other files are listed without a digest, which counts as "perhaps edited":
    none of them is removed, and one that has to be replaced is kept under another name.
    """
    card = folder / MODEL_CARD
    has_our_card = card.is_file() and _OUR_CARD in card.read_bytes()
    if not folder.is_dir() or (folder / FILE_LIST).exists() or not (is_in_run_folder or has_our_card):
        return
    weights = {path.name: [file_digest(path)] for pattern in _WEIGHT_FILES for path in folder.glob(pattern)}
    write_file_list(folder, {name: weights.get(name, []) for name in files_below(folder)})
