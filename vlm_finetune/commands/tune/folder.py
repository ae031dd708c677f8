"""Manages the folder of a search, which has one run folder for each trial and ends as a run folder itself."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlm_finetune.commands.tune.record import Record, Trial
from vlm_finetune.runs.checkpoint_io import AdapterCheckpointIO
from vlm_finetune.runs.folder import SOURCES, TUNE_RECORD, RunFolder
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import read_object, write_json
from vlm_finetune.utils.kept_rows import ROWS
from vlm_finetune.utils.ownership import (
    FILE_LIST,
    claim_file,
    file_digest,
    files_below,
    json_with,
    own_files,
    page_titled,
    unused_name,
)

_STAYS_WITH_TRIAL = ("wandb/", ".lock")


@dataclass(frozen=True)
class SearchFolder(RunFolder):
    """Adds the paths and the operations of a search to those of a run folder."""

    @property
    def record(self) -> Path:
        return self.path / TUNE_RECORD

    @property
    def page(self) -> Path:
        return self.path / "tune.html"

    def run_of(self, trial: Trial) -> RunFolder:
        return RunFolder(self.path / trial.folder)

    def new_trial_folder(self, name: str) -> str:
        """Return an unused folder for a trial, as a path from this folder."""
        return unused_name(self.path / "trials" / name).relative_to(self.path).as_posix()

    def claim(self) -> Record | None:
        """Return the record of the search that was begun here, if any. Raise if files of others would be replaced."""
        claim_file(self.record, json_with("format_version", "ranked_by", "trials"), "search", "--output-dir")
        claim_file(self.page, page_titled("Search"), "page of a search", "--output-dir")
        record = Record.read(self.record) if self.record.exists() and self.record.stat().st_size else None
        if not (record and record.is_over):
            if self.recipe.exists():
                raise UserError(f"{self.path} contains another run. Choose a new --output-dir.")
            self.check_free(resume=False)
        return record

    def remove_losers(self, record: Record) -> None:
        """Remove the weights of the trials that cannot become the result. Their recipes and metrics stay."""
        for trial in record.runs:
            if trial.is_open or trial is record.result:
                continue
            run = self.run_of(trial)
            result = run.result
            for name in [*own_files(result), FILE_LIST]:
                (result / name).unlink(missing_ok=True)
            for step in run.checkpoint_steps():
                AdapterCheckpointIO().remove_checkpoint(run.checkpoint(step))
            shutil.rmtree(run.path / ROWS, ignore_errors=True)  # a copy of the rows that were given in Python
            _remove_empty_folders(run.path)

    def take_over(self, run: RunFolder, values: Mapping[str, Any], chosen_on: list[str] | None) -> None:
        """Move a trial's files up into this folder. After a kill, a second call moves the rest.

        Args:
            run: The trial's folder.
            values: Settings to write into its recipe, by path.
            chosen_on: The digests of the validation rows, for `sources.json`.
        """
        if not run.recipe.exists():  # it moves last
            return
        recipe = read_object(run.recipe)
        for path, value in values.items():
            section, _, name = path.rpartition(".")
            (recipe[section] if section else recipe)[name] = value
        write_json(run.recipe, recipe)
        if (run.path / SOURCES).exists():
            write_json(run.path / SOURCES, read_object(run.path / SOURCES) | {"chosen_on": chosen_on})
        names = [name for name in files_below(run.path) if not name.startswith(_STAYS_WITH_TRIAL)]
        for name in names:
            target = self.path / name
            if os.path.lexists(target) and not (
                target.is_file() and file_digest(target) == file_digest(run.path / name)
            ):
                raise UserError(f"The best run would replace {target}. Move that away, and repeat the command.")
        for name in sorted(names, key=lambda name: name == run.recipe.name):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (run.path / name).replace(self.path / name)
        (run.path / ".lock").unlink(missing_ok=True)
        _remove_empty_folders(run.path)


def _remove_empty_folders(root: Path) -> None:
    for folder, _, _ in os.walk(root, topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()
