"""Runs a search: one trial after another until the time is used, and then leaves the best run in the folder."""

import secrets
import time
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from vlm_finetune.commands.train.failures import explained_code_errors, machine_problems
from vlm_finetune.commands.train.hub import prepare_repository, upload
from vlm_finetune.commands.train.launch import is_a_rank
from vlm_finetune.commands.train.run import Trained, TrialOptions
from vlm_finetune.commands.train.wandb_run import open_wandb_run
from vlm_finetune.commands.tune.choosing import expected_seconds, next_trial
from vlm_finetune.commands.tune.folder import SearchFolder
from vlm_finetune.commands.tune.pruning import Pruning
from vlm_finetune.commands.tune.record import Record, Trial
from vlm_finetune.commands.tune.report import as_flags, conclusions, outcome, search_page, show_plan
from vlm_finetune.commands.tune.task import Task, survey
from vlm_finetune.commands.tune.trial import read_costs, read_scores, run_trial
from vlm_finetune.config import Settings
from vlm_finetune.config.recipe import Recipe, build_settings
from vlm_finetune.config.recipe.resolving import changed_recipe
from vlm_finetune.engine.shared_base import SharedBase
from vlm_finetune.runs.folder import new_run_folder
from vlm_finetune.runs.provenance import row_digests
from vlm_finetune.utils.errors import RunError, UserError, raise_together
from vlm_finetune.utils.files import cache_root, read_object, write_atomically
from vlm_finetune.utils.terminal import say, warn

MOST_KILLS = 2
"""A trial that was killed this often is given up, since the system kills a process that takes too much memory."""
GRACE = 0.03
"""A trial that has begun may overrun its time by this share of the budget."""


def search(recipe: Recipe, named: set[str], minutes: float, most_trials: int | None, verbose: bool) -> Trained:
    """Search for the best settings, or continue the search in --output-dir, and leave the best run there.

    Args:
        recipe: The recipe that all trials start from. If it has no `output_dir`, a new one is written into it.
        named: The paths of the settings that the user's flags and --set name. These are not searched.
        minutes: The time for the whole search, including that of earlier calls.
        most_trials: The most trials to run, or None for no limit.
        verbose: Show the libraries' own logs and warnings.
    """
    started, settings = time.monotonic(), build_settings(recipe)
    raise_together(chain(machine_problems(settings), _search_problems(settings)))
    recipe.output_dir = settings.output_dir or str(new_run_folder().path)
    folder = SearchFolder(Path(recipe.output_dir).expanduser())
    with explained_code_errors(settings):
        task = survey(recipe, named)
    with folder.locked():
        record = _record_for(task, folder, minutes)
        if record.is_complete:
            say(f"The search in {folder.path} is complete. For a new one, choose a new --output-dir.")
        else:
            repo = prepare_repository(settings.hub) if settings.hub.repo else None
            show_plan(task, record, str(folder.path))
            Search(task, record, folder, started, verbose).run(most_trials)
            _share(settings, folder, record, repo)
            record.is_complete = True  # only now, so that repeating the command repeats an upload that was cut off
            record.write(folder.record)
    say(f"\nDone: the search took {record.seconds / 60:,.1f} minutes.", "bold")
    for sentence in (
        *conclusions(record),
        record.caveat,
        f"The run is in {folder.path}, and {folder.page} shows the trials.",
    ):
        say(sentence)
    encoder = task.data.encoder
    # `evaluate` would take the validation rows that chose the run, so the advice is to name other rows.
    return Trained(folder.path, True, False, encoder.spec.reads_images, encoder.meets_clips)


class Search:
    """Runs the trials, and saves the record before and after each, so that a kill loses at most one trial."""

    def __init__(self, task: Task, record: Record, folder: SearchFolder, started: float, verbose: bool) -> None:
        self._task, self._record, self._folder, self._verbose = task, record, folder, verbose
        self._clock = started
        self._base = SharedBase()

    def run(self, most_trials: int | None) -> None:
        """Do all that is left to do: the open trial, further trials, the retraining, and the move of the result."""
        record = self._record
        for trial in record.runs:
            if trial.is_open:
                self._continue(trial)
        while not (record.is_over or record.retraining):
            has_enough = record.best and most_trials and len(record.trials) >= most_trials
            choice = None if has_enough else next_trial(self._task, record, self._seconds_for_trials())
            if choice is None:
                break
            number = len(record.trials) + 1
            record.trials.append(Trial(number, *choice, self._folder.new_trial_folder(str(number))))
            self._train(record.trials[-1])
        if record.best is None:
            raise RunError(
                f"No trial has finished. The last one failed with this message:\n{record.trials[-1].problem}"
            )
        if not (record.is_over or record.retraining) and self._retraining_seconds():
            folder = self._folder.new_trial_folder("all-rows")
            record.retraining = Trial(
                len(record.trials) + 1, f"trial {record.best.number}", record.best.settings, folder
            )
            self._train(record.retraining)
        self._leave_result()

    def _seconds_left(self) -> float:
        return 60 * self._record.minutes - self._record.seconds - (time.monotonic() - self._clock)

    def _seconds_for_trials(self) -> float:
        return self._seconds_left() - self._retraining_seconds()

    def _retraining_seconds(self) -> float:
        """Return the time to train the best settings on all rows, or 0 if that is not wanted or does not fit."""
        task, best = self._task, self._record.best
        if best is None or not task.retrains:
            return 0.0
        seconds = expected_seconds(task, self._record, best.settings) / (1 - task.own_fraction)
        return seconds if seconds <= self._seconds_left() + GRACE * 60 * self._record.minutes else 0.0

    def _continue(self, trial: Trial) -> None:
        """Take up the trial that a signal or a kill has interrupted, unless it is no longer worth it."""
        record, run, counted_seconds = self._record, self._folder.run_of(trial), trial.seconds
        trial.kills += trial.state == "running"
        read_costs(trial, run)
        record.seconds += trial.seconds - counted_seconds
        if record.best is None or run.summary.exists() or (trial.kills < MOST_KILLS and self._seconds_left() > 0):
            self._train(trial)
            return
        trial.state = "out of time"
        if trial.kills >= MOST_KILLS:
            trial.state, trial.problem = "failed", "Its process was killed again and again, perhaps for lack of memory."
        self._close(trial)

    def _train(self, trial: Trial) -> None:
        """Run a trial, or the rest of it, and record how it went."""
        record, run, is_retraining = self._record, self._folder.run_of(trial), trial is self._record.retraining
        title = "The best settings on all rows" if is_retraining else f"Trial {trial.number}, {trial.origin}"
        say(f"\n{title}: {as_flags(trial.settings)}", "bold")
        deadline = time.time() + self._seconds_for_trials() + GRACE * 60 * record.minutes
        may_stop = record.best is not None and not is_retraining
        options = TrialOptions([Pruning(record, deadline)] if may_stop else [], self._base, trial.number == 1)
        trial.state, started = "running", time.monotonic()
        self._save()
        try:
            run_trial(trial, run, self._recipe_of(trial), options, self._verbose)
        except BaseException:
            trial.state = "paused"
            raise
        finally:
            trial.seconds += time.monotonic() - started
            if trial.is_open:
                self._save()
        self._close(trial)

    def _close(self, trial: Trial) -> None:
        """Record the results of a trial that has ended, and remove the weights that are no longer needed."""
        record, run = self._record, self._folder.run_of(trial)
        read_costs(trial, run)
        if trial is not record.retraining:
            read_scores(trial, run, record.ranked_by, self._task.steps(trial.settings))
        self._save()
        self._folder.remove_losers(record)
        say(outcome(trial, record))

    def _recipe_of(self, trial: Trial) -> Recipe:
        task, run, is_retraining = self._task, self._folder.run_of(trial), trial is self._record.retraining
        values = task.retraining_values(trial.settings) if is_retraining else task.trial_values(trial.settings)
        values |= {
            "output_dir": str(run.path),
            "checkpoint.resume": run.recipe.exists(),
            "fast.cache_dir": str(cache_root(task.settings.fast.cache_dir)),  # a named cache stores every image
            "hub.repo": None,
            "wandb.artifact": False,
            "wandb.group": self._record.wandb_group,
            "wandb.name": _wandb_name(task.settings, self._record, trial),
        }
        return changed_recipe(task.recipe, values)

    def _leave_result(self) -> None:
        """Move the best run up into the search's folder, and give its recipe the user's own values back."""
        record, settings = self._record, self._task.settings
        assert record.result
        record.is_over = True
        self._save()
        self._folder.remove_losers(record)
        values: dict[str, Any] = {
            "output_dir": self._task.recipe.output_dir,
            "checkpoint.resume": False,
            "fast.cache_dir": settings.fast.cache_dir,
            "hub.repo": settings.hub.repo,
            "wandb.artifact": settings.wandb.artifact,
            "wandb.group": settings.wandb.group,
            "wandb.name": settings.wandb.name,
        }
        is_trial = record.result is record.best
        chosen_on = row_digests(self._task.validation_of(record.result.settings)) if is_trial else None
        self._folder.take_over(self._folder.run_of(record.result), values, chosen_on)
        self._save()

    def _save(self) -> None:
        """Add the time since the last call to the record, and write the page and the record."""
        before, self._clock = self._clock, time.monotonic()
        self._record.seconds += self._clock - before
        write_atomically(self._folder.page, search_page(self._record, self._task).encode())
        self._record.write(self._folder.record)


def _search_problems(settings: Settings) -> list[str]:
    """Return a message for each reason why no search can run with these settings."""
    problems = []
    if is_a_rank() or settings.trainer.num_nodes > 1:
        problems.append(
            "tune runs on one machine, and starts the processes of each trial itself. "
            "Start it once, without torchrun, srun or --num-nodes, and pass --devices."
        )
    if settings.checkpoint.resume and not settings.output_dir:
        problems.append("--resume needs the folder of the search. Pass --output-dir.")
    if settings.nemo.exp_manager:
        problems.append("tune manages the folders of its trials itself. Set nemo.exp_manager=false.")
    return problems


def _record_for(task: Task, folder: SearchFolder, minutes: float) -> Record:
    """Return the record of the search that was begun in the folder, or a new one. Refuse that of another command."""
    saved, identity = folder.claim(), task.identity()
    # A search that has failed at its start is replaced, so that the user can correct the command.
    if saved and (
        saved.best or any(folder.run_of(trial).checkpoint_steps() for trial in saved.trials if trial.is_open)
    ):
        _require_same_command(saved.command, identity, folder)
        return saved if saved.is_over else replace(saved, minutes=minutes)
    group = task.settings.wandb.group or f"tune-{secrets.token_hex(3)}"
    return Record(task.score, task.mode, len(task.validation_digests), task.space.searched, minutes, group, identity)


def _require_same_command(before: dict[str, Any], now: dict[str, Any], folder: SearchFolder) -> None:
    """Raise a `UserError` that lists the differences between two results of `Task.identity`, if there are any."""
    changes = [
        f"{name} has changed."
        if name.startswith("The ")
        else f"{name} was {before.get(name)}, and is now {now.get(name)}."
        for name in before | now
        if before.get(name) != now.get(name)
    ]
    if changes:
        listing = "".join(f"\n  - {change}" for change in changes)
        raise UserError(
            f"{folder.path} has the search of another command:{listing}\n"
            "Repeat that command, or choose a new --output-dir."
        )


def _wandb_name(settings: Settings, record: Record, trial: Trial) -> str:
    """Return the name of a trial's W&B run, which begins with the user's `wandb.name` if there is one."""
    name = "all-rows" if trial is record.retraining else f"trial-{trial.number}"
    return "-".join(filter(None, [settings.wandb.name, name]))


def _share(settings: Settings, folder: SearchFolder, record: Record, repo: str | None) -> None:
    """Upload the result to W&B and to the Hub, if the user has asked for that. No other trial's weights are sent."""
    assert record.result
    if settings.wandb.artifact:
        run = folder.run_of(record.result)
        continued = replace(
            settings,
            checkpoint=replace(settings.checkpoint, resume=True),
            wandb=replace(settings.wandb, name=_wandb_name(settings, record, record.result), group=record.wandb_group),
        )
        try:
            open_wandb_run(continued, run, read_object(folder.recipe)).close(read_object(folder.summary), folder.result)
        except UserError as error:
            warn(f"The result is not uploaded to W&B. {error}")
    if repo:
        say(f"Uploaded to {upload(folder.result, repo)}")
