"""Works out what all trials of a search share: their rows, the score that ranks them, and the rest of their recipe."""

import json
from dataclasses import dataclass, field
from math import ceil
from operator import attrgetter
from typing import Any, Literal

from vlm_finetune.commands.train.resume import run_identity
from vlm_finetune.commands.tune.pruning import PARTS
from vlm_finetune.commands.tune.record import Point
from vlm_finetune.commands.tune.space import EPOCHS, IMAGE_TOKENS, Space, space_around
from vlm_finetune.config import Settings
from vlm_finetune.config.defaults import unchanged_choices
from vlm_finetune.config.evaluation import LOWER_IS_BETTER
from vlm_finetune.config.mix import mix_components
from vlm_finetune.config.recipe import Recipe, build_settings, to_json
from vlm_finetune.config.recipe.resolving import changed_recipe
from vlm_finetune.config.settings import DECLARED
from vlm_finetune.data.splits import Split
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.metrics.leading import leading_score
from vlm_finetune.runs.provenance import row_digests
from vlm_finetune.training.callbacks.scoring import monitor_problems, scored_rows
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import fingerprint

VAL_FRACTION = 0.2
"""The share of the rows that is held out where the user gives no validation rows, unless that is needlessly many."""
RETRAINING_FRACTION = 0.1
"""If at least this share was held out, the best settings are trained again on all rows."""
_OBJECTIVE_SCORES = {"dpo": "reward_accuracy", "grpo": "reward"}
_VALIDATION_TIMES = ("val_check_interval", "check_val_every_n_epoch")


@dataclass(frozen=True)
class Task:
    """Contains what a search knows before its first trial. Make one with `survey`."""

    recipe: Recipe
    """The user's recipe, with the defaults still open."""
    settings: Settings
    """The settings of that recipe."""
    data: FinetuneDataModule
    """The rows of the trials. Its settings have the defaults filled in."""
    space: Space
    score: str
    own_fraction: float
    """The --val-fraction that the search has chosen. It is 0 if the user has given validation rows."""
    _same_rows_at: dict[int, bool] = field(default_factory=dict)

    @property
    def mode(self) -> Literal["min", "max"]:
        return "min" if self.score in LOWER_IS_BETTER else "max"

    @property
    def validation_digests(self) -> list[str]:
        assert self.data.splits[1]
        return row_digests(self.data.splits[1])

    @property
    def retrains(self) -> bool:
        """Return whether the best settings are to be trained again, with the held-out rows too."""
        evaluation = self.settings.evaluation
        needs_validation = self.settings.wants_best_weights or evaluation.chosen_score or evaluation.patience
        return self.own_fraction >= RETRAINING_FRACTION and not needs_validation

    def has_same_rows(self, point: Point) -> bool:
        """Return whether a trial would have the search's validation rows, without which its score ranks nothing.

        The image budget decides which rows are too long, and --skip-bad-rows leaves those out.
        """
        budget = point[IMAGE_TOKENS]
        if not self.settings.data.skip_bad_rows or budget == self.space.start[IMAGE_TOKENS]:
            return True
        if budget not in self._same_rows_at:
            try:
                is_same = _locations(self.validation_of(point)) == _locations(self.validation_of(self.space.start))
            except UserError:  # too few rows are left
                is_same = False
            self._same_rows_at[budget] = is_same
        return self._same_rows_at[budget]

    def validation_of(self, point: Point) -> Split:
        """Return the validation rows of a trial. The digests of pairs and truncated rows depend on its budget."""
        data, budget = self.data, point[IMAGE_TOKENS]
        if budget not in (data.settings.model.max_image_tokens, data.encoder.spec.image_budget):
            data = _rows_with(changed_recipe(self.recipe, {IMAGE_TOKENS: budget}), self.own_fraction)
        assert data.splits[1]
        return data.splits[1]

    def steps(self, point: Point) -> int:
        """Return the number of steps of a trial."""
        return self.data.sampler.total_steps(self.settings.trainer.max_steps, point[EPOCHS])

    def trial_values(self, point: Point) -> dict[str, Any]:
        """Return the settings, by path, in which a trial differs from the user's recipe."""
        values = self.retraining_values(point) | {"evaluation.scores": self.settings.evaluation.scores}
        if self.own_fraction:
            values["data.val_fraction"] = self.own_fraction
        if self.score not in ("loss", *_OBJECTIVE_SCORES.values()):
            values["evaluation.scores"] = True
        if not (self.settings.evaluation.patience or self.settings.trainer.extra.keys() & _VALIDATION_TIMES):
            values["trainer.val_check_interval"] = ceil(self.steps(point) / PARTS)
        return values

    def retraining_values(self, point: Point) -> dict[str, Any]:
        """Return the settings, by path, in which a run on all rows differs from the user's recipe."""
        by_rule = self.data.settings.chosen_by_rule  # the rules would give other values for another rate or more rows
        return by_rule | point | {"evaluation.scores": None, "evaluation.compare": False}

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same when a search is continued, by the name under which a message shows it."""
        values: dict[str, Any] = {}
        for name, value in to_json(self.recipe).items():
            is_section = name in Settings.subsections()
            values |= {f"{name}.{key}": item for key, item in value.items()} if is_section else {name: value}
        del values["output_dir"], values["checkpoint.resume"]
        contents = run_identity(self.data)
        values |= {f"The content of {flag}": contents[flag]["content"] for flag in ("--model", "--dataset")}
        values["The content of the validation rows"] = fingerprint(self.validation_digests)
        values["The search space"] = self.space.values
        return dict(json.loads(json.dumps(values)))


def survey(recipe: Recipe, named: set[str]) -> Task:
    """Scan the rows, and return the task of a search. `named` has the paths that the user's flags and --set name."""
    # A saved recipe has the values that the rules chose for its run. The user has not fixed these.
    recipe = changed_recipe(recipe, dict.fromkeys(unchanged_choices(recipe)) | {"chosen_by_rule": {}})
    settings = build_settings(recipe)
    has_validation = any(dataset.data.has_validation for dataset in mix_components(settings.data))
    fraction = 0.0 if has_validation else VAL_FRACTION
    data = _rows_with(recipe, fraction)
    rows = sum(len(split) for split in data.splits if split)
    if fraction * rows > settings.evaluation.max_rows:  # more rows than that are not answered anyway
        fraction = settings.evaluation.max_rows / rows
        data = _rows_with(recipe, fraction)
    chosen = named | {path for path, declared in DECLARED.items() if attrgetter(path)(settings) != declared.default}
    space = space_around(data, chosen)
    if settings.data.skip_bad_rows:  # the first trial may have a smaller image budget, at which more rows fit
        data = _rows_with(changed_recipe(recipe, {IMAGE_TOKENS: space.start[IMAGE_TOKENS]}), fraction)
    return Task(recipe, settings, data, space, _ranking_score(data, chosen), fraction)


def _rows_with(recipe: Recipe, own_fraction: float) -> FinetuneDataModule:
    """Return the data module of a new run of this recipe, which holds out `own_fraction` unless that is 0."""
    values = {"checkpoint.resume": False} | ({"data.val_fraction": own_fraction} if own_fraction else {})
    data = FinetuneDataModule(build_settings(changed_recipe(recipe, values)))
    try:
        data.fill_defaults()
    except UserError as error:
        if not (own_fraction and "--val-fraction" in str(error)):
            raise
        raise UserError(f"{error}\ntune needs validation rows. You gave none, so it has set --val-fraction.") from error
    return data


def _locations(rows: Split) -> list[str]:
    return [rows.index.row(number).location for number in rows.numbers]


def _ranking_score(data: FinetuneDataModule, chosen: set[str]) -> str:
    """Return the name of the score that ranks the trials: --monitor, or else the one that `evaluate` leads with."""
    settings, validation = data.settings, data.splits[1]
    assert validation is not None
    if "evaluation.monitor" in chosen or settings.objective.factory:
        return settings.evaluation.monitor
    if settings.objective.name in _OBJECTIVE_SCORES:
        return _OBJECTIVE_SCORES[settings.objective.name]
    if settings.data.collate_fn or settings.evaluation.scores is False:
        return "loss"
    rows = scored_rows(validation, settings)
    name = leading_score(rows).name
    return "loss" if monitor_problems(name, rows, data.encoder.chat) else name
