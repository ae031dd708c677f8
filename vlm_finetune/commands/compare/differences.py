"""The settings in which runs differ."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from vlm_finetune.config import Settings
from vlm_finetune.config.recipe import saved_settings
from vlm_finetune.runs.saved_run import SavedRun

UNKNOWN = "(unknown)"


def differing_settings(runs: Sequence[SavedRun]) -> dict[str, list[Any]]:
    """By path, each run's value as it was trained. Of a bare adapter or model, only the base model is known."""
    values = list(map(_trained_with, runs))
    found = {}
    for path in dict.fromkeys(path for own in values for path in own):
        each = [own.get(path, UNKNOWN if run.is_bare else None) for run, own in zip(runs, values, strict=True)]
        known = [value for value in each if value is not UNKNOWN]
        if any(value != known[0] for value in known):
            found[path] = each
    return found


def _trained_with(run: SavedRun) -> dict[str, Any]:
    if run.is_bare:
        return {} if run.is_full else {"model.name": run.settings.model.name}
    settings = saved_settings(run.folder.recipe)  # without this command's flags
    values = {
        each.path: attrgetter(each.path)(settings) for each in Settings.all_declared() if each.path != "output_dir"
    }
    for section in Settings.subsections():
        extra = getattr(getattr(settings, section), "extra", {})
        values |= {f"{section}.{name}": value for name, value in extra.items()}
    return values | {"optimizer.lr": settings.learning_rate}
