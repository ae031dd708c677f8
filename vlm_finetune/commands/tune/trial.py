"""Runs one trial, which is an ordinary training run, and reads its score and its costs from its folder."""

from statistics import median
from typing import Any

from vlm_finetune.commands.train.api import memory_freed
from vlm_finetune.commands.train.launch import launch
from vlm_finetune.commands.train.recorder import Stopped
from vlm_finetune.commands.train.run import TrialOptions
from vlm_finetune.commands.train.wandb_run import WandbRefused
from vlm_finetune.commands.tune.pruning import StoppedEarly, checks_in
from vlm_finetune.commands.tune.record import Trial
from vlm_finetune.config.recipe import Recipe, build_settings
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.utils.errors import Halted, RunError, UserError
from vlm_finetune.utils.files import read_object
from vlm_finetune.utils.isolation import isolated


def run_trial(trial: Trial, run: RunFolder, recipe: Recipe, options: TrialOptions, verbose: bool) -> None:
    """Train the recipe, and set the trial's state. A failure that other settings may avoid is recorded, not raised.

    Raises:
        Halted: A signal or a full disk has stopped the trial, which can be continued.
        UserError: W&B cannot start, or the input of the first trial is wrong. A later trial's wrong input can only
            be its own settings.
    """
    try:
        if not run.summary.exists():  # it does exist if a kill came just after the last step
            with isolated(verbose), memory_freed():
                trained = launch(build_settings(recipe), recipe, verbose, trial=options)
            if trained.stop_signal:
                raise Stopped(trained.stop_signal, len(run.read_metrics()), run)
        trial.state = "finished"
    except StoppedEarly as stop:
        trial.state = stop.state
    except (Halted, WandbRefused):
        raise
    except (RunError, UserError) as error:
        if isinstance(error, UserError) and trial.number == 1:
            raise
        trial.state, trial.problem = "failed", str(error)


def read_costs(trial: Trial, run: RunFolder) -> None:
    """Fill in the trial's steps and their times. After a kill, their sum stands in for its `seconds`."""
    metrics = run.read_metrics()
    if not metrics:
        return
    total = sum(line["step_seconds"] for line in metrics)
    trial.steps, trial.seconds = len(metrics), max(trial.seconds, total)
    warm = [line for line in metrics if not line["images_encoded"]]
    trial.step_seconds = median(line["step_seconds"] for line in warm or metrics)
    trial.encoding_seconds = max(total - trial.steps * trial.step_seconds, 0.0)


def read_scores(trial: Trial, run: RunFolder, score: str, total_steps: int) -> None:
    """Fill in the trial's validation results. A finished trial whose score is not a number counts as failed."""
    validations = [line for line in run.read_metrics() if "val_loss" in line]
    trial.checks = checks_in(validations, score, total_steps)
    if trial.state == "finished":
        step = read_object(run.summary)["result_step"]
        validations = [line for line in validations if line["step"] == step]
    last: dict[str, Any] = validations[-1] if validations and trial.state != "failed" else {}
    trial.score, trial.loss = last.get(f"val_{score}"), last.get("val_loss")
    if trial.state == "finished" and None in (trial.score, trial.loss):
        trial.state, trial.problem = "failed", "The last validation gave no finite score. Try a lower --lr."
