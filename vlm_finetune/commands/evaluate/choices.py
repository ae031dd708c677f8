"""Works out the choices of a command from its `--choices` flag."""

from collections.abc import Iterable, Sequence

from vlm_finetune.commands.evaluate.rows import training_rows
from vlm_finetune.data.row import BadRow, Row
from vlm_finetune.engine.generation.choices import AUTO, Choices
from vlm_finetune.metrics.references import right_answers, scorable
from vlm_finetune.metrics.short_answers import class_of
from vlm_finetune.runs.endpoint import Endpoint
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import counted, warn_once


def choices_of(models: Sequence[SavedRun | Endpoint]) -> Choices | None:
    """Return the choices for all these models. With `auto`, they come from the training rows of those that are runs."""
    flags = models[0].flags
    if "choices" not in flags:
        return None
    if "json_schema" in flags:
        raise UserError("--choices and --json-schema both limit the answers. Keep one.")
    if flags["choices"] != AUTO:
        return Choices.listed(flags["choices"])
    rows: list[Row] = []
    unknown = "Only a run folder records them."
    for run in (model for model in models if isinstance(model, SavedRun) and not model.is_bare):
        try:
            rows += scorable(training_rows(run).rows()).values()
        except UserError as error:
            unknown = str(error)
    if not rows:
        return Choices(without_training=unknown)
    return Choices.from_training((row.question, right_answers(row)[0]) for row in rows)


def check_choices(choices: Choices, rows: Iterable[Row]) -> None:
    """Raise a `UserError` for a row without choices. Warn of rows whose reference is none of their choices."""
    hopeless = []
    for row in rows:
        try:
            allowed = {class_of(choice, row.question) for choice in choices.of(row)}
        except BadRow as problem:
            raise UserError(f"{row.location}: {problem}") from problem
        if row.answer is not None and allowed.isdisjoint(class_of(text, row.question) for text in right_answers(row)):
            hopeless.append(row.location)
    if hopeless:
        warn_once(f"In {counted(len(hopeless), 'row')}, no choice is right, first at {hopeless[0]}. Add the answer.")
