"""Removes local paths and the user's own text from names, settings and files that other people may see."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePath
from tempfile import mkdtemp
from typing import Any

from huggingface_hub import constants

from vlm_finetune.config.data import DataSettings
from vlm_finetune.config.mix import as_entry, names_of
from vlm_finetune.config.objective import NamedReward
from vlm_finetune.config.recipe.components import CODE_SETTINGS, SavedCode
from vlm_finetune.config.recipe.serialization import CLASS_KEY
from vlm_finetune.config.settings import DECLARED
from vlm_finetune.utils.files import fingerprint, read_object, write_json
from vlm_finetune.utils.ownership import MODEL_CARD, own_files
from vlm_finetune.utils.terminal import warn

_PROMPT_SETTINGS = ("data.prompt", "data.system", "data.tools")
_HIDDEN = "hidden"


def public_name(name: str) -> str:
    """Return the Hub id of a model or a dataset as it is, and of anything else only the last part of its path."""
    return name if is_hub_id(name) else PurePath(name).name or "."


def is_hub_id(name: str) -> bool:
    """Return whether `name` is a model or a dataset that this machine has downloaded from the Hub.

    The form of a name is no proof: `clients/acme` may be a folder that has been deleted since training.
    """
    cached = (Path(constants.HF_HUB_CACHE, f"{kind}--{name.replace('/', '--')}") for kind in ("models", "datasets"))
    # Unlike Path.exists, os.path.exists does not raise for a name that is too long.
    return not os.path.exists(name) and any(map(os.path.exists, cached))  # noqa: PTH110


def public_mix_names(data: DataSettings) -> dict[str, str]:
    """Map the name of each dataset in a mix to a name that does not depend on the folder that the dataset is in.

    The two differ where files have the same name: `a/rows.jsonl` and `b/rows.jsonl` are `a_rows` and `b_rows` in the
    run folder, and `rows` and `rows_2` in public.
    """
    if not (data.dataset and data.mix):
        return {}

    def without_folders(dataset: str) -> str:
        return dataset if dataset.startswith("builtin:") else f"/{public_name(dataset)}"

    entries = [as_entry(given) for given in data.mix]
    moved = [entry | {"dataset": without_folders(entry["dataset"])} for entry in entries]
    return dict(zip(names_of(data.dataset, entries), names_of(without_folders(data.dataset), moved), strict=True))


def public_recipe(recipe: Mapping[str, Any], with_prompt: bool) -> dict[str, Any]:
    """Return a copy of a JSON recipe without folders, without the arguments of objects, and without free text.

    The user's own code is shown by its name alone.

    Unless `with_prompt` is set, the prompt, the system turn and the tools are replaced by a short hash. Runs can still
    be grouped by it.
    """

    def section(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        return {name: public(value, prefix + name) for name, value in values.items()}

    def public(value: Any, path: str) -> Any:
        if not value or isinstance(value, int | float):
            return value
        if path in _PROMPT_SETTINGS:
            return value if with_prompt else f"{_HIDDEN}-{fingerprint(value)[:8]}"
        if path in CODE_SETTINGS:
            return SavedCode.from_json(path, value).name
        if path == "data.mix":
            return [section(as_entry(given), "data.") for given in value]
        if path == "objective.rewards":
            return [f"{reward.name}={reward.weight:g}" for reward in map(NamedReward.parse, value)]
        if isinstance(value, list):
            return [public(item, path) for item in value]
        if isinstance(value, dict):
            # The arguments of a logger may include an address or a key.
            return value[CLASS_KEY] if CLASS_KEY in value else section(value, f"{path}.")
        if path in DECLARED:
            return public_name(value) if DECLARED[path].about.is_path else value
        # Text that we only pass on to a library. It is a choice such as "none" for `lora.bias`, or it is unknown to us.
        is_choice = path.count(".") == 1 and value.isidentifier() and not path.endswith(("_dir", "_path"))
        return value if is_choice else _HIDDEN

    return section(recipe, "")


def public_copy(result: Path) -> Path:
    """Make a new folder beside `result` with the files of it that may be uploaded. The caller deletes the folder.

    It has only the files that we wrote, and its configs name no local file. The original keeps the path of a local
    base model, so that PEFT finds that model on this machine.
    """
    names = own_files(result)
    if MODEL_CARD not in names:
        warn(f"{result / MODEL_CARD} is not uploaded, because it is not the model card that this run wrote.")
    folder = Path(mkdtemp(prefix="upload-", dir=result.parent))
    try:
        for name in names:
            _link_or_copy(result / name, folder / name)
        remove_local_paths(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def remove_local_paths(folder: Path) -> None:
    """Remove the paths of local files from the JSON configs in `folder`."""
    for path in folder.rglob("*config.json"):
        cleaned = json.loads(path.read_bytes(), object_hook=_without_paths)
        if cleaned != read_object(path):
            write_json(path, cleaned)  # this makes a new file, so the original of a hard link does not change


def _link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)  # the weights of a whole model may not fit on the disk twice
    except OSError:
        shutil.copyfile(source, target)


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Set entries such as `base_model_name_or_path` and `vocab_file` to null where they name a local file."""

    def is_local_path(key: str, value: Any) -> bool:
        return key.endswith(("_path", "_file", "_dir")) and isinstance(value, str) and Path(value).is_absolute()

    return {key: None if is_local_path(key, value) else value for key, value in config.items()}
