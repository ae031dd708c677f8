"""Describes a search in the terminal, and as the page `tune.html`."""

from collections.abc import Iterator

from vlm_finetune.commands.evaluate.pages.charts import scatter_chart
from vlm_finetune.commands.evaluate.pages.page import render
from vlm_finetune.commands.tune.record import Point, Record, Trial
from vlm_finetune.commands.tune.space import EPOCHS, IMAGE_TOKENS, RATE, VISION
from vlm_finetune.commands.tune.task import Task
from vlm_finetune.config.settings import DECLARED
from vlm_finetune.metrics.tallies import formatted, label
from vlm_finetune.utils.terminal import counted, say, show_facts, visible

_TITLES = {RATE: "Learning rate", EPOCHS: "Epochs", VISION: "Vision side", IMAGE_TOKENS: "Image tokens"}


def flag_of(path: str) -> str:
    return str(DECLARED[path].about.flag)


def as_flags(point: Point) -> str:
    """Return the flags of `train` that give these settings."""
    return " ".join(f"{flag_of(path)} {value:g}" for path, value in point.items() if value is not None)


def show_plan(task: Task, record: Record, folder: str) -> None:
    """Print what the search is about to do."""
    rows = counted(record.validation_rows, "validation row")
    facts = [
        (
            "Budget",
            f"{record.minutes:g} minutes" + (f", of which {record.seconds / 60:.1f} are used" * bool(record.trials)),
        ),
        ("Ranked by", f"{label(record.ranked_by)}, on {rows}" + (" that tune holds out" if task.own_fraction else "")),
    ]
    for path in record.searched:
        values = ", ".join(_value_text(path, value) for value in task.space.values[path])
        facts.append(("Searched", f"{flag_of(path)}: {values}"))
    if not record.searched:
        facts.append(("Searched", "nothing, since every setting of the search is fixed"))
    say("Search", "bold")
    show_facts([*facts, ("Output", folder)])


def outcome(trial: Trial, record: Record) -> str:
    """Return a sentence about how a trial has ended."""
    text = f"Trial {trial.number}" if trial is not record.retraining else "The run on all rows"
    text += f": {trial.state} after {counted(trial.steps, 'step')} and {trial.seconds:,.0f} s."
    if trial.score is not None:
        text += f" {label(record.ranked_by)} {formatted(record.ranked_by, trial.score)}."
    if trial.problem:
        text += " " + visible(trial.problem.partition("\n")[0])
    return text + (" It is the best so far." if trial is record.best else "")


def conclusions(record: Record) -> Iterator[str]:
    """Yield the sentences that say which trial has won, and which run the folder has."""
    best, name = record.best, record.ranked_by
    if best is None or best.score is None:
        return
    yield f"Trial {best.number} of {len(record.trials)} is the best."
    yield f"It has {as_flags(best.settings)}. The run's recipe.json has the other settings, such as the warm-up."
    first = record.trials[0]
    scores = f"{label(name)} on the validation rows: {formatted(name, best.score)}"
    if first is not best and first.score is not None:
        scores += f", against {formatted(name, first.score)} with the defaults"
    yield f"{scores}."
    if any(trial.score == best.score and trial.loss != best.loss for trial in record.ranking):
        yield "Of the trials with that score, it has the lowest validation loss."
    if not record.is_over:
        yield "The search is not over yet."
    elif record.result is best:
        yield f"The result is trial {best.number} itself, which has not trained on the validation rows."
    else:
        yield "The result is a new run with these settings on all rows, the validation rows too. It has no score yet."
    if record.seconds > 60 * record.minutes and best is record.trials[-1] and len(record.ranking) == 1:
        yield "The first run alone took the whole budget. Give more --minutes, or fewer --epochs or --max-image-tokens."


def search_page(record: Record, task: Task) -> str:
    """Return the HTML page of a search."""
    name, scored = record.ranked_by, [trial for trial in record.trials if trial.score is not None]
    groups = {
        "the best trial": [trial for trial in scored if trial is record.best],
        "finished": [trial for trial in record.ranking if trial is not record.best],
        "stopped early": [trial for trial in scored if trial.state != "finished"],
    }
    points = {
        group: {str(trial.number): (trial.seconds, trial.score or 0.0) for trial in trials}
        for group, trials in groups.items()
    }
    return render(
        "tune.html.jinja",
        record=record,
        settings=task.settings,
        conclusions=list(conclusions(record)),
        chart=scatter_chart(points, "seconds that the trial took", lambda value: formatted(name, value)),
        titles={path: _TITLES[path] for path in record.searched},
        value_text=_value_text,
        formatted=formatted,
        data={"rows": []},
    )


def _value_text(path: str, value: float | None) -> str:
    """Return a searched setting's value in words."""
    if path != VISION:
        return f"{value:g}"
    return "frozen" if value is None else counted(int(value), "layer") if value else "connector"
