"""Defines `tune.json`, which is both the report of a search and all that is needed to continue it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from vlm_finetune.utils.errors import UserError, first_line
from vlm_finetune.utils.files import read_object, write_json

FORMAT_VERSION = 1

Point = dict[str, Any]
"""The values that a trial gives to the settings of the search space, by path."""
State = Literal["running", "paused", "finished", "pruned", "out of time", "failed"]


class Check(NamedTuple):
    """Contains the result of a validation before the end of a trial."""

    part: int
    """How many parts of its own schedule the trial had done. See `pruning.PARTS`."""
    score: float
    loss: float


@dataclass
class Trial:
    """Records one training run of a search."""

    number: int
    origin: str
    """Why these settings were tried, such as "the defaults"."""
    settings: Point
    folder: str
    """The trial's run folder, as a path from the folder of the search."""
    state: State = "running"
    score: float | None = None
    """The validation score of the trial's result. For a trial that was stopped early, it is the latest one."""
    loss: float | None = None
    """The validation loss at the same step."""
    seconds: float = 0.0
    steps: int = 0
    step_seconds: float = 0.0
    """The usual time of one step, once the images' features are stored."""
    encoding_seconds: float = 0.0
    """The time that went into storing these features."""
    checks: list[Check] = field(default_factory=list)
    problem: str | None = None
    """The message with which the trial failed."""
    kills: int = 0
    """How often the process was killed during this trial."""

    @property
    def is_open(self) -> bool:
        return self.state in ("running", "paused")


@dataclass
class Record:
    """Records a whole search."""

    ranked_by: str
    """The name of the score, which `metrics.jsonl` has with `val_` before it."""
    mode: Literal["min", "max"]
    validation_rows: int
    searched: list[str]
    """The paths of the settings that the trials may differ in."""
    minutes: float
    wandb_group: str
    command: dict[str, Any]
    """What must stay the same when the search is continued."""
    seconds: float = 0.0
    trials: list[Trial] = field(default_factory=list)
    retraining: Trial | None = None
    """The run of the best trial's settings on all rows. It has no validation rows, and so no score."""
    is_over: bool = False
    """Whether the trials are over. The result may still have to be moved."""
    is_complete: bool = False
    """Whether the result is in its place, and uploaded where that was asked for."""

    @property
    def ranking(self) -> list[Trial]:
        """Return the finished trials, the best one first. Of two equal scores, the lower loss wins."""
        sign = 1 if self.mode == "min" else -1
        finished = [trial for trial in self.trials if trial.state == "finished"]
        return sorted(finished, key=lambda trial: (sign * (trial.score or 0.0), trial.loss))

    @property
    def best(self) -> Trial | None:
        return next(iter(self.ranking), None)

    @property
    def result(self) -> Trial | None:
        """Return the run that the search leaves: the retraining if it has finished, or else the best trial."""
        return self.retraining if self.retraining and self.retraining.state == "finished" else self.best

    @property
    def runs(self) -> list[Trial]:
        """Return the trials, and the retraining if there is one."""
        return [*self.trials, *filter(None, [self.retraining])]

    @property
    def caveat(self) -> str:
        """Return the sentences that say why the best score is no estimate for new rows."""
        return (
            f"The best trial was chosen on these {self.validation_rows:,} validation rows, so its score on them is "
            "likely too good. To measure the result, evaluate it on other rows."
        )

    def write(self, path: Path) -> None:
        best = self.best and self.best.number
        write_json(path, {"format_version": FORMAT_VERSION, "best": best, "caveat": self.caveat, **asdict(self)})

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the record in a file. Raise a `UserError` if the file is damaged, or from a newer release."""
        saved = read_object(path)
        if saved.pop("format_version", None) != FORMAT_VERSION:
            raise UserError(
                f"{path} is from another release of vlm-finetune. Upgrade it, or choose a new --output-dir."
            )
        try:
            del saved["best"], saved["caveat"]
            saved["trials"] = list(map(_trial_from, saved["trials"]))
            saved["retraining"] = saved["retraining"] and _trial_from(saved["retraining"])
            return cls(**saved)
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path} is damaged ({first_line(error)}). Choose a new --output-dir.") from error


def _trial_from(saved: dict[str, Any]) -> Trial:
    folder = Path(saved["folder"])
    if folder.is_absolute() or ".." in folder.parts:  # the search moves and removes files there
        raise ValueError(f"the trial in {folder} is outside its folder")
    saved["checks"] = [Check(*check) for check in saved["checks"]]
    return Trial(**saved)
