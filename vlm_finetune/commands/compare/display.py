"""Prints a comparison of runs in the terminal."""

from rich.table import Column, Table
from rich.text import Text

from vlm_finetune.commands.compare.ranking import RunComparison
from vlm_finetune.metrics.display import answer_cell, printable, show_by_dataset
from vlm_finetune.metrics.references import right_answers
from vlm_finetune.metrics.tallies import label
from vlm_finetune.utils.terminal import console, say, warn

SHOWN_ROWS = 5


def show_comparison(comparison: RunComparison) -> None:
    """Print the settings that differ, some rows whose answers differ, the scores and the conclusions."""
    settings, changed = _table(comparison, "Setting"), _table(comparison, "Question", "Reference")
    for path, values in comparison.settings.items():
        settings.add_row(*(printable(str(value)) for value in (path, *values)))
    models = comparison.models.values()

    def is_equally_right(position: int) -> bool:
        return len({model.is_right(position) for model in models}) == 1

    # The rows that are right in one run and wrong in another come first.
    for position in sorted(comparison.changed, key=is_equally_right)[:SHOWN_ROWS]:
        row = comparison.first.answered[position]
        asked = map(printable, (row.question, " | ".join(right_answers(row))))
        changed.add_row(*asked, *(answer_cell(model, position) for model in models))
    console.print(settings if settings.row_count else "No setting is known to differ.")
    answered = comparison.first.answered
    if answered:
        say(f"The answers differ in {len(comparison.changed):,} of {len(answered):,} rows.")
    if changed.row_count:
        console.print(changed)
    show_by_dataset(_show_scores, comparison, comparison.datasets)
    say(f"Below a score: its difference from {comparison.runs[0].name}, with the 95% interval.")
    say(comparison.headline, "bold")
    for conclusion in comparison.conclusions:
        say(conclusion)
    for warning in comparison.warnings + comparison.notes:
        warn(warning)


def _show_scores(comparison: RunComparison) -> None:
    """Print the table of scores, with the leading scores in bold."""
    scores = _table(comparison, "Score")
    for name in comparison.score_names:
        cells = (Text("\n".join(filter(None, cell))) for cell in comparison.cells(name))
        scores.add_row(printable(label(name)), *cells, style="bold" if name in comparison.first.leading else None)
    console.print(scores)
    if comparison.interval_note:
        say(comparison.interval_note)


def _table(comparison: RunComparison, *titles: str) -> Table:
    """Return an empty table that has these columns, and then one column for each run."""
    return Table(*(Column(printable(title), overflow="fold") for title in (*titles, *comparison.models)))
