"""Makes the Optuna studies that sample and prune. They live in memory, since `tune.json` has all that they need."""

from collections.abc import Iterable
from typing import Any

import optuna
from optuna.trial import FrozenTrial


def study_of(trials: Iterable[FrozenTrial], **options: Any) -> optuna.Study:
    """Return a study that knows these trials. `options` are those of `optuna.create_study`."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)  # or it announces each new study
    try:
        study = optuna.create_study(**options)
    finally:
        optuna.logging.set_verbosity(verbosity)
    study.add_trials(trials)
    return study
