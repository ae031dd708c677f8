"""Defines the Python function `tune`."""

from collections.abc import Mapping
from typing import Any

from vlm_finetune.commands.train.api import Run, resolved_call
from vlm_finetune.utils.errors import RunError, UserError

DEFAULT_MINUTES = 30.0
_MOST_MINUTES = 10**6


def tune(
    dataset: Any = None,
    *,
    minutes: float | None = None,
    trials: int | None = None,
    eval_dataset: Any = None,
    recipe: Any = None,
    set: Mapping[str, Any] | None = None,
    verbose: bool = False,
    **flags: Any,
) -> Run:
    """Search for good settings and return the best run, as the `tune` command does.

    Args:
        minutes: The time for the whole search; by default 30 minutes.
        trials: The most trials to run; by default as many as fit.

    The other arguments are those of `train`. A setting that they fix is not searched. `Run.trials` lists the trials.
    To continue a search that was stopped or killed, repeat the call with the same `output_dir`.

    Raises:
        UserError: The input is wrong, or `output_dir` has the search of another call.
        RunError: No trial could finish, or SIGTERM stopped the search.
        KeyboardInterrupt: After Ctrl-C, once the step is finished and saved.
    """
    minutes = checked_budget(minutes, trials)
    with resolved_call("tune", dataset, eval_dataset, recipe, set, verbose, flags) as (resolved, named):
        from vlm_finetune.commands.train.recorder import Stopped
        from vlm_finetune.commands.tune.search import search

        try:
            return Run(search(resolved, named, minutes, trials, verbose).folder.absolute())
        except Stopped as stop:
            message = f"{stop} To continue, repeat the call with output_dir={resolved.output_dir!r}."
            raise (KeyboardInterrupt if stop.by_ctrl_c else RunError)(message) from None


def checked_budget(minutes: Any, trials: Any) -> float:
    """Return the minutes of a search, or raise a `UserError` if they or the number of trials are wrong."""
    minutes = DEFAULT_MINUTES if minutes is None else minutes
    if isinstance(minutes, bool) or not (isinstance(minutes, int | float) and 0 < minutes < _MOST_MINUTES):
        raise UserError(f"--minutes takes a number above 0, such as 30, not {minutes!r}.")
    if trials is not None and (isinstance(trials, bool) or not isinstance(trials, int) or trials < 1):
        raise UserError(f"--trials takes a whole number of at least 1, not {trials!r}.")
    return float(minutes)
