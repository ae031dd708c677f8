"""Defines the Python function `train`, and the `Run` that it returns."""

import gc
import json
import os
import sys
import traceback
from argparse import ArgumentTypeError
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vlm_finetune.config.aliases import ALIASES, FLAGS
from vlm_finetune.config.integrations import DEFAULT_WANDB_PROJECT
from vlm_finetune.config.objective import reward_list
from vlm_finetune.runs.folder import TUNE_RECORD, RunFolder
from vlm_finetune.utils.errors import RunError, UserError, suggestion
from vlm_finetune.utils.isolation import isolated

_KEYWORDS = {flag[2:].replace("-", "_"): flag for flag in [*ALIASES, *FLAGS]}
_IN_MEMORY = "rows in memory"
"""Stands in the recipe for a dataset that was given as a Python object, until its rows are written to a file."""


@dataclass(frozen=True)
class Run(os.PathLike[str]):
    """Represents a finished run. It can be passed wherever the path of its folder is expected."""

    folder: Path

    def __fspath__(self) -> str:
        return os.fspath(self.folder)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """Return the lines of `metrics.jsonl`, one for each step."""
        return RunFolder(Path(self)).read_metrics()

    @property
    def summary(self) -> dict[str, Any]:
        """Return the content of `summary.json`."""
        return dict(json.loads(RunFolder(Path(self)).summary.read_bytes()))

    @property
    def trials(self) -> list[dict[str, Any]]:
        """Return the `trials` of `tune.json`. The list is empty unless `tune` has made the run."""
        record = Path(self) / TUNE_RECORD
        return list(json.loads(record.read_bytes())["trials"]) if record.exists() else []


def train(
    dataset: Any = None,
    *,
    eval_dataset: Any = None,
    recipe: Any = None,
    set: Mapping[str, Any] | None = None,
    verbose: bool = False,
    **flags: Any,
) -> Run:
    """Fine-tune a model, as the `train` command does.

    Args:
        dataset: A path, a Hub id, a `datasets.Dataset` or `DatasetDict`, a DataFrame, or a list of dicts.
        eval_dataset: Validation rows, in any of those forms.
        recipe: What --recipe takes, or a config from `default_recipe()`.
        set: Any settings, by path: `{"lora.rank": 8}`. They override the flags, which override the recipe.
        verbose: Show the libraries' own logs and warnings.
        flags: Any other flag: `max_steps=10` for `--max-steps 10`. None leaves a flag out.
            `mix` is a list of datasets, each in any of those forms, or a dict of `dataset` and its settings.
            `reward` takes a score's name or a function, a list of them, or a dict of them with their weights.
            `transform`, `augment` and `collate_fn` each take a function, which may be a lambda.

    If you have called `wandb.init()`, the metrics go to that W&B run, and it is left open.

    Raises:
        UserError: The input is wrong.
        RunError: The run failed, or SIGTERM stopped it.
        KeyboardInterrupt: After Ctrl-C, once the step is finished and saved.
    """
    with resolved_call("train", dataset, eval_dataset, recipe, set, verbose, flags) as (resolved, _):
        return _train(resolved, verbose)


def _train(recipe: Any, verbose: bool) -> Run:
    """Build the settings, and train.

    This is a function of its own so that the settings are freed when it returns: their callbacks may keep the model.
    """
    from vlm_finetune.commands.train.launch import launch
    from vlm_finetune.commands.train.recorder import Stopped
    from vlm_finetune.config.recipe import build_settings

    try:
        return Run(launch(build_settings(recipe), recipe, verbose, _callers_wandb_run()).folder.absolute())
    except Stopped as stop:
        message = str(stop)
        if stop.run.checkpoint_steps():
            message += f" To continue, repeat the call with resume=True, output_dir={str(stop.run.path)!r}."
        raise (KeyboardInterrupt if stop.by_ctrl_c else RunError)(message) from None


@contextmanager
def resolved_call(
    function: str,
    dataset: Any,
    eval_dataset: Any,
    recipe: Any,
    by_path: Mapping[str, Any] | None,
    verbose: bool,
    flags: dict[str, Any],
) -> Iterator[tuple[Any, set[str]]]:
    """Yield the recipe that the arguments of `train` or `tune` describe, and the paths of the settings that they name.

    `by_path` is their argument `set`. After the block, global state is restored and the model's memory is freed.
    """
    rows = {name: data for name, data in [("dataset", dataset), ("eval_dataset", eval_dataset)] if data is not None}
    flags = flags | {name: data if isinstance(data, str | os.PathLike) else _IN_MEMORY for name, data in rows.items()}
    if (wandb_run := _callers_wandb_run()) is not None:
        flags["wandb_project"] = wandb_run.project or DEFAULT_WANDB_PROJECT
    flags["reward"] = reward_list(flags.get("reward"))
    if "mix" in flags:
        flags["mix"] = _mix_entries(flags["mix"], rows)
    typed = dict(_flag(function, name, _plain(value)) for name, value in flags.items())
    if not isinstance(by_path or {}, Mapping):
        raise UserError(f"set takes a dict of settings by path, such as {{'lora.rank': 8}}, not {by_path!r}.")
    overrides = [(str(path), _plain(value)) for path, value in (by_path or {}).items()]
    with isolated(verbose), memory_freed():
        from vlm_finetune.config.recipe.resolving import named_paths, resolve_recipe

        given = {flag: value for flag, value in typed.items() if value is not None}
        resolved = resolve_recipe(_plain(recipe), given, overrides)
        if any(not isinstance(data, str | os.PathLike) for data in rows.values()):
            _write_rows(resolved, rows)
        yield resolved, named_paths(given, overrides)


def _callers_wandb_run() -> Any:
    """Return the W&B run that the caller has opened with `wandb.init()`, or None."""
    return getattr(sys.modules.get("wandb"), "run", None)


def _write_rows(recipe: Any, rows: dict[str, Any]) -> None:
    """Write the rows that are in memory to files, and name these files in the recipe in place of the placeholders."""
    from vlm_finetune.config.recipe import build_settings
    from vlm_finetune.data.sources.memory import as_dataset

    cache_dir = build_settings(recipe).fast.cache_dir
    for name, data in rows.items():
        if getattr(recipe.data, name, None) == _IN_MEMORY:
            setattr(recipe.data, name, as_dataset(data, cache_dir))
    for entry in recipe.data.mix or []:
        for key in ("dataset", "eval_dataset"):
            if isinstance(entry, dict) and str(entry.get(key)).startswith(_IN_MEMORY):
                entry[key] = as_dataset(rows[entry[key]], cache_dir)


def _mix_entries(mix: Any, rows: dict[str, Any]) -> list[Any] | None:
    """Return the value of `data.mix` for the keyword `mix`.

    Rows in memory are replaced by a placeholder, and are added to `rows` under that placeholder.
    """
    if mix is None:
        return None
    entries = []
    for number, item in enumerate(mix if isinstance(mix, list | tuple) else [mix], 1):
        if isinstance(item, str | os.PathLike):
            entries.append(item if isinstance(item, str) else {"dataset": os.fspath(item)})
            continue
        if isinstance(item, Mapping) and "dataset" not in item:
            raise UserError("mix takes a list of datasets. Each is a path, rows, or a dict with the key 'dataset'.")
        entry = {key: _plain(value) for key, value in item.items()} if isinstance(item, Mapping) else {"dataset": item}
        for key in ("dataset", "eval_dataset"):
            if not isinstance(entry.get(key), str | None):
                placeholder = f"{_IN_MEMORY}: {key} {number}"
                rows[placeholder], entry[key] = entry[key], placeholder
                if key == "dataset":
                    entry.setdefault("name", f"mix{number}")
        entries.append(entry)
    return entries


def _plain(value: Any) -> Any:
    """Return a path as a string and a NumPy scalar as a Python one. Return any other value as it is."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def _flag(function: str, keyword: str, value: Any) -> tuple[str, Any]:
    """Return the flag that a keyword stands for, and its value as the command line would have parsed it."""
    if keyword not in _KEYWORDS:
        raise UserError(f"{function} has no keyword {keyword}. {suggestion(keyword, [*_KEYWORDS, 'recipe', 'set'])}")
    flag = _KEYWORDS[keyword]
    if flag not in ALIASES or value is None:
        return flag, value
    try:
        return flag, ALIASES[flag][0](str(value))
    except (ArgumentTypeError, ValueError) as error:
        raise UserError(f"{keyword}: {error}.") from error


@contextmanager
def memory_freed() -> Iterator[None]:
    """Free the model's memory after the block, also if it ends with an error."""
    import torch

    try:
        yield
    except (UserError, RunError, KeyboardInterrupt) as error:
        # A notebook keeps the last error, whose frames would keep the model.
        traceback.clear_frames(error.__traceback__)
        cause = error.__context__
        while cause is not None:
            cause.__traceback__ = None
            cause = cause.__context__
        raise
    finally:
        gc.collect()
        torch.cuda.empty_cache()
