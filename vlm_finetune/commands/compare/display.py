"""Standings, in the terminal."""

from rich.table import Column, Table
from rich.text import Text

from vlm_finetune.commands.compare.ranking import RunComparison
from vlm_finetune.metrics.display import answer_cell, printable, show_by_dataset
from vlm_finetune.metrics.references import right_answers
from vlm_finetune.metrics.tallies import label
from vlm_finetune.utils.terminal import console, say, warn

SHOWN_ROWS = 5


def show_standings(standings: RunComparison) -> None:
    settings, changed = _table(standings, "Setting"), _table(standings, "Question", "Reference")
    for path, values in standings.settings.items():
        settings.add_row(*(printable(str(each)) for each in (path, *values)))
    models = standings.models.values()
    turned_first = sorted(standings.changed, key=lambda place: len({model.is_right(place) for model in models}) == 1)
    for place in turned_first[:SHOWN_ROWS]:
        row = standings.first.answered[place]
        asked = map(printable, (row.question, " | ".join(right_answers(row))))
        changed.add_row(*asked, *(answer_cell(model, place) for model in models))
    console.print(settings if settings.row_count else "No setting is known to differ.")
    if answered := standings.first.answered:
        say(f"The answers differ in {len(standings.changed):,} of {len(answered):,} rows.")
    if changed.row_count:
        console.print(changed)
    show_by_dataset(_show_scores, standings, standings.datasets)
    say(f"Below a score: its difference from {standings.entrants[0].name}, with the 95% interval.")
    say(standings.headline, "bold")
    for verdict in standings.verdicts:
        say(verdict)
    for warning in standings.warnings + standings.notes:
        warn(warning)


def _show_scores(standings: RunComparison) -> None:
    scores = _table(standings, "Score")
    for name in standings.names:
        cells = (Text("\n".join(filter(None, cell))) for cell in standings.cells(name))
        scores.add_row(printable(label(name)), *cells, style="bold" if name in standings.first.leading else None)
    console.print(scores)
    if standings.interval_note:
        say(standings.interval_note)


def _table(standings: RunComparison, *titles: str) -> Table:
    return Table(*(Column(printable(title), overflow="fold") for title in (*titles, *standings.models)))
