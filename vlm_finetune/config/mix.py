"""The datasets of a mixed run, each with the settings that it is read by."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.config.section import INPUTS, Declared
from vlm_finetune.utils.errors import UserError, suggestion

_SETTINGS = DataSettings.declared()
_READINGS = ("layout", "choice_answers", "one_row_per_question", "box_format", "boxes_before_exif")
_DEFAULTS = {
    name: each.default
    for name, each in _SETTINGS.items()
    if (each.about.affects is INPUTS or name.startswith("eval_") or name.endswith("_column") or name in _READINGS)
    and name not in ("shared_image_root", "group_column")
}
"""What describes --dataset alone, so that a further dataset starts from the default."""
_SHARED = (
    "prompt",
    "system",
    "tools",
    "prompt_first",
    "ignore_keys",
    "val_fraction",
    "group_column",
    "max_length",
    "truncate",
    "fetch_urls",
)
"""The run's, unless a dataset has its own."""
KEYS = {name: _SETTINGS[name] for name in (*_DEFAULTS, *_SHARED) if name != "mix"}
KEYS["name"] = _SETTINGS["prompt"]  # optional text, like it
_NAME = re.compile(r"[\w-]+")

Entry = dict[str, Any]


@dataclass(frozen=True)
class MixComponent:
    name: str
    data: DataSettings
    """As for a run on this dataset alone."""


def as_entry(given: str | Entry) -> Entry:
    """`DATASET=WEIGHT` has no weight where the whole of it is a path, as `year=2024` may be."""
    if not isinstance(given, str):
        return dict(given)
    dataset, equals, weight = given.rpartition("=")
    if not equals or _exists(given):
        return {"dataset": given}
    try:
        return {"dataset": dataset.strip(), "weight": float(weight)}
    except ValueError:
        if "/" in weight and not _exists(dataset.strip()):
            return {"dataset": given}
        raise UserError(f"--mix {given}: the weight must be a number, as in {dataset}=0.5.") from None


def names_of(dataset: str | None, entries: list[Entry]) -> list[str]:
    """--dataset's first. A file's name, with its subset, its split or its folder where another has the same."""
    entries = [{"dataset": dataset}, *entries]
    paths = [str(each.get("dataset") or "") for each in entries]
    stems, names = [each.get("name") or _stem(path) for each, path in zip(entries, paths, strict=True)], list[str]()
    for entry, path, name in zip(entries, paths, stems, strict=True):
        if not entry.get("name") and stems.count(name) > 1:
            part = entry.get("config") or entry.get("split") or ""
            name = _word(f"{part if paths.count(path) > 1 else Path(path).absolute().parent.name}_{name}")
            name += f"_{len(names) + 1}" * (name in names)
        names.append(name)
    return names


def mix_components(data: DataSettings) -> list[MixComponent]:
    """--dataset, and then those of --mix."""
    entries = list(map(as_entry, data.mix or []))
    shared = replace(data, **_DEFAULTS, shared_image_root=data.shared_image_root or data.image_root)
    found = [replace(data, mix=None)]
    for entry in entries:
        has_validation = entry.get("eval_dataset") or entry.get("eval_split")
        own = {key: value for key, value in entry.items() if key != "name"}
        found.append(replace(replace(shared, val_fraction=0.0) if has_validation else shared, **own))
    return [MixComponent(*each) for each in zip(names_of(data.dataset, entries), found, strict=True)]


def weights_of(data: DataSettings) -> list[float] | None:
    """None where the datasets count by their sizes. Beside one that has a weight, the others have 1."""
    given = [each.data.weight for each in mix_components(data)]
    return [weight or 1.0 for weight in given] if data.mix and any(given) else None


def mix_problems(data: DataSettings) -> Iterator[str]:
    entries = list(map(as_entry, data.mix or []))
    if data.weight is not None and not entries:
        yield "data.weight weighs --dataset against those of --mix. Add one, or drop it."
    names = names_of(data.dataset, entries)
    for number, (name, entry) in enumerate(zip(names[1:], entries, strict=True), 1):
        if not (isinstance(name, str) and _NAME.fullmatch(name)) or name in names[:number]:
            yield f"--mix: a dataset's name is a word that no other has, and cannot be {name!r}."
        if not entry.get("dataset"):
            yield f"Entry {number} of --mix (data.mix) names no dataset."
        if entry.get("val_fraction") and (entry.get("eval_dataset") or entry.get("eval_split")):
            yield f"data.mix.{name} has val_fraction, and eval_dataset or eval_split too. Keep one."
        for key, value in entry.items():
            yield from declared_key(name, key).problems(value)


def declared_key(name: str, key: str) -> Declared:
    if key not in KEYS:
        mend = f"It holds for the whole run: set data.{key}." if key in _SETTINGS else suggestion(key, KEYS)
        raise UserError(f"There is no setting data.mix.{name}.{key}. {mend}")
    return replace(KEYS[key], path=f"data.mix.{name}.{key}", about=replace(KEYS[key].about, flag=None))


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111  Path's raise for odd names.


def _stem(dataset: str) -> str:
    last = Path(dataset.removeprefix("builtin:")).absolute()
    return _word(re.split(r"[.*?{\[]", last.name)[0]) or _word(last.parent.name) or "data"


def _word(text: str) -> str:
    return "_".join(_NAME.findall(text)).strip("-_")
