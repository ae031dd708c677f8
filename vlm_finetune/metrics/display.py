"""A report, in the terminal."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from rich.table import Column, Table
from rich.text import Text

from vlm_finetune.metrics.labels import suspect_labels
from vlm_finetune.metrics.references import right_answers
from vlm_finetune.metrics.report import Report
from vlm_finetune.metrics.scoring import Scored
from vlm_finetune.utils.terminal import console, counted, say, warn

SHOWN_CHARACTERS = 120
SHOWN_LABELS = 10
CUT_MARK = "[cut at the token limit]"
Shown = TypeVar("Shown")


def show_answers(report: Report, count: int) -> None:
    table = Table("Question", "Reference", "Base model", "Tuned model")
    for place, row in list(report.tuned.answered.items())[:count]:
        asked = map(printable, (row.question, " | ".join(right_answers(row))))
        table.add_row(*asked, answer_cell(report.base, place), answer_cell(report.tuned, place))
    if table.row_count:
        console.print(table)


def show_scores(report: Report) -> None:
    show_by_dataset(_show_table, report, report.datasets)
    for warning in filter(None, [report.warning, report.unreadable_note]):
        warn(warning)
    for note, is_of_tuned in ((report.cut_note, report.tuned.cut), (report.loop_note, report.tuned.looping)):
        if note:  # a base model that runs on is usual
            (warn if is_of_tuned else say)(note)


def show_by_dataset(show: Callable[[Shown], None], whole: Shown, datasets: Mapping[str, Shown]) -> None:
    for name, own in datasets.items():
        say(f"\n{name}", "bold")
        show(own)
    if datasets:
        say("\nAll datasets together", "bold")
    show(whole)


def _show_table(report: Report) -> None:
    numbers = (Column(title, justify="right") for title in ("Base", "Tuned", "Difference", "95% interval"))
    table = Table("Score", *numbers)
    for score in report.scores:
        leads = score.name in report.leading
        cells = map(printable, score.cells())
        table.add_row(*cells, style="bold" if leads else None, end_section=score.name in report.leading[-1:])
    if table.row_count:
        console.print(table)
    say(report.headline, "bold")
    if report.interval_note:
        say(report.interval_note)


def show_confidence(report: Report) -> None:
    if report.kept:
        say("\nThe tuned model's answers, where only the most confident are kept:", "bold")
        table = Table(*(Column(title, justify="right") for title in report.kept[0].cells()))
        for kept in report.kept:
            table.add_row(*kept.cells().values())
        console.print(table)


def show_labels(report: Report) -> None:
    """As lines and not as a table, so that a terminal can open each place."""
    suspects = suspect_labels(report.tuned)[:SHOWN_LABELS] if report.is_of_training_rows else []
    if suspects := [each for each in suspects if each["disagreement"]]:
        say("\nThe labels that the model most disagrees with:", "bold")
    for each in suspects:
        label, answer = (str(printable(each[key])) for key in ("reference", "tuned"))
        mark = f" {CUT_MARK}" if each["tuned_cut"] else ""
        say(f'  {each["row"]}  {each["disagreement"]:#.2g}  labelled "{label}", answered "{answer}"{mark}')
    if report.conflicts:
        first = f" (the first {SHOWN_LABELS} are shown)" * (len(report.conflicts) > SHOWN_LABELS)
        say(
            f"\nRows with the same input and different answers, in {counted(len(report.conflicts), 'group')}{first}:",
            "bold",
        )
    for places in report.conflicts[:SHOWN_LABELS]:
        rows = {right_answers(row)[0]: row for row in (report.tuned.asked[place] for place in reversed(places))}
        shown = [f'{row.location} "{printable(answer or "")}"' for answer, row in rows.items()][::-1]
        say("  " + ", ".join(shown[:SHOWN_LABELS]))


def answer_cell(model: Scored, place: int) -> Text:
    """Return one answer for a table, with a mark if the token limit cut it."""
    cell = printable(model.replies[place].shown)
    return cell.append(f" {CUT_MARK}", style="yellow") if model.is_cut(place) else cell


def printable(text: str) -> Text:
    """Short, and without the control characters that a terminal would obey."""
    shown = "".join(character if character.isprintable() else " " for character in text[:SHOWN_CHARACTERS])
    return Text(shown + "…" * (len(text) > SHOWN_CHARACTERS))
