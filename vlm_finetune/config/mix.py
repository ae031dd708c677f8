"""Works out the datasets of a run, each with its name and the settings that it is read with."""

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
    name: declared.default
    for name, declared in _SETTINGS.items()
    if (declared.about.affects is INPUTS or name.startswith("eval_") or name.endswith("_column") or name in _READINGS)
    and name not in ("shared_image_root", "group_column")
}
"""The defaults of the settings that describe only --dataset. A further dataset starts from these defaults."""
_SHARED = (
    "prompt",
    "system",
    "tools",
    "prompt_first",
    "ignore_keys",
    "ignore_files",
    "reading_version",
    "val_fraction",
    "group_column",
    "max_length",
    "truncate",
    "fetch_urls",
)
"""The settings that a further dataset takes from the run, unless its entry sets them."""
KEYS = {name: _SETTINGS[name] for name in (*_DEFAULTS, *_SHARED) if name != "mix"}
KEYS["name"] = _SETTINGS["prompt"]  # a dataset's name has the same type: optional text
_NAME = re.compile(r"[\w-]+")

Entry = dict[str, Any]
"""One item of `data.mix` as a dict. Its keys are among `KEYS`."""


@dataclass(frozen=True)
class MixComponent:
    """Represents one dataset of a run."""

    name: str
    data: DataSettings
    """The settings that a run on this dataset alone would have."""


def as_entry(given: str | Entry) -> Entry:
    """Convert an item of `data.mix`, which may be the text `DATASET=WEIGHT`, to a dict.

    If the whole text is an existing path, as `year=2024` may be, then it has no weight.
    """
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
    """Return a name for --dataset, and then one for each entry of the mix.

    By default it is the file's name. If two would be equal, the subset, the split or the folder is put in front.
    """
    entries = [{"dataset": dataset}, *entries]
    paths = [str(entry.get("dataset") or "") for entry in entries]
    stems = [entry.get("name") or _stem(path) for entry, path in zip(entries, paths, strict=True)]
    names: list[str] = []
    for entry, path, name in zip(entries, paths, stems, strict=True):
        if not entry.get("name") and stems.count(name) > 1:
            part = entry.get("config") or entry.get("split") or ""
            name = _word(f"{part if paths.count(path) > 1 else Path(path).absolute().parent.name}_{name}")
            if name in names:
                name += f"_{len(names) + 1}"
        names.append(name)
    return names


def mix_components(data: DataSettings) -> list[MixComponent]:
    """Return the run's datasets: --dataset, and then those of --mix."""
    entries = list(map(as_entry, data.mix or []))
    shared = replace(data, **_DEFAULTS, shared_image_root=data.shared_image_root or data.image_root)
    found = [replace(data, mix=None)]
    for entry in entries:
        has_validation = entry.get("eval_dataset") or entry.get("eval_split")
        inherited = replace(shared, val_fraction=0.0) if has_validation else shared
        found.append(replace(inherited, **{key: value for key, value in entry.items() if key != "name"}))
    return [MixComponent(*pair) for pair in zip(names_of(data.dataset, entries), found, strict=True)]


def weights_of(data: DataSettings) -> list[float] | None:
    """Return each dataset's weight, with 1 where none is given. Return None if the datasets count by their sizes."""
    given = [component.data.weight for component in mix_components(data)]
    return [weight or 1.0 for weight in given] if data.mix and any(given) else None


def mix_problems(data: DataSettings) -> Iterator[str]:
    """Yield a message for each thing that is wrong with the entries of --mix."""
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
    """Return the declaration of `data.mix.NAME.KEY`, or raise a `UserError` if one dataset cannot have that setting."""
    if key not in KEYS:
        advice = f"It applies to the whole run: set data.{key}." if key in _SETTINGS else suggestion(key, KEYS)
        raise UserError(f"There is no setting data.mix.{name}.{key}. {advice}")
    return replace(KEYS[key], path=f"data.mix.{name}.{key}", about=replace(KEYS[key].about, flag=None))


def _exists(path: str) -> bool:
    # Unlike these two functions, the methods of Path raise for odd names.
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def _stem(dataset: str) -> str:
    """Return the name of a dataset's file or folder as one word, without its suffix or glob pattern."""
    last = Path(dataset.removeprefix("builtin:")).absolute()
    return _word(re.split(r"[.*?{\[]", last.name)[0]) or _word(last.parent.name) or "data"


def _word(text: str) -> str:
    return "_".join(_NAME.findall(text)).strip("-_")
