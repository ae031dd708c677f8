"""Prints a report in the terminal."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from rich import box
from rich.table import Column, Table
from rich.text import Text

from vlm_finetune.metrics.analysis import suspect_labels
from vlm_finetune.metrics.outputs import Scored
from vlm_finetune.metrics.references import right_answers
from vlm_finetune.metrics.report import Report
from vlm_finetune.utils.terminal import console, counted, say, warn

SHOWN_CHARACTERS = 120
SHOWN_LABELS = 10
CUT_MARK = "[cut at the token limit]"
Shown = TypeVar("Shown")


def show_answers(report: Report, count: int) -> None:
    """Print a table of the first `count` rows, with both models' answers."""
    table = Table("Question", "Reference", "Base model", "Tuned model")
    for position, row in list(report.tuned.answered.items())[:count]:
        asked = map(printable, (row.question, " | ".join(right_answers(row))))
        table.add_row(*asked, answer_cell(report.base, position), answer_cell(report.tuned, position))
    if table.row_count:
        console.print(table)


def show_scores(report: Report) -> None:
    """Print the tables of scores, and the warnings about them."""
    show_by_dataset(_show_table, report, report.datasets)
    for warning in filter(None, [report.warning, report.unreadable_note]):
        warn(warning)
    for note, is_of_tuned in ((report.cut_note, report.tuned.cut), (report.loop_note, report.tuned.looping)):
        if note:  # it is usual that a base model does not stop
            (warn if is_of_tuned else say)(note)
    for note in report.control_notes:
        say(note)


def show_conclusion(report: Report) -> None:
    """Print the closing sentences: the findings of each dataset of a mix, and then the conclusion on all rows."""
    for name, part in report.datasets.items():
        if part.conclusion.findings:
            say(f"\nOn {name}: {part.conclusion.text}")
    if report.conclusion.text:
        say(f"\n{report.conclusion.text}", "bold")


def show_by_dataset(show: Callable[[Shown], None], whole: Shown, datasets: Mapping[str, Shown]) -> None:
    """Call `show` for each dataset of a mix under its name, and then for all rows together."""
    for name, part in datasets.items():
        say(f"\n{name}", "bold")
        show(part)
    if datasets:
        say("\nAll datasets together", "bold")
    show(whole)


def _show_table(report: Report) -> None:
    name, *numbers = report.titles
    columns = (Column(title.replace(" ", "\n", 1), justify="right", no_wrap=True) for title in numbers)
    table = Table(name, *columns, box=box.HORIZONTALS, padding=(0, 0, 0, 1), pad_edge=False)  # it fits 80 columns
    for score in report.scores:
        leads = score.name in report.leading
        cells = map(printable, report.cells(score))
        table.add_row(*cells, style="bold" if leads else None, end_section=score.name in report.leading[-1:])
    if table.row_count:
        console.print(table)
    say(report.headline, "bold")
    if report.interval_note:
        say(report.interval_note)


def show_confidence(report: Report) -> None:
    """Print the tuned model's accuracy at several confidence thresholds, and a threshold for each JSON field."""
    if report.kept:
        whose = "tuned model" if report.has_base else "model"
        say(f"\nThe {whose}'s answers, where only the most confident are kept:", "bold")
        table = Table(*(Column(title, justify="right") for title in report.kept[0].cells()))
        for kept in report.kept:
            table.add_row(*kept.cells().values())
        console.print(table)
    if report.accepted_fields:
        say(
            f"\nThe values of each field that can be accepted, if {100 * report.max_error:.3g}% of them may be wrong:",
            "bold",
        )
        table = Table(*(Column(title, overflow="fold") for title in report.accepted_fields[0].cells()))
        for accepted in report.accepted_fields:
            table.add_row(*map(printable, accepted.cells().values()))
        console.print(table)


def show_labels(report: Report) -> None:
    """Print the labels that may be wrong. They are lines and not a table, so that a terminal can open each location."""
    suspects = suspect_labels(report.tuned)[:SHOWN_LABELS] if report.is_of_training_rows else []
    suspects = [suspect for suspect in suspects if suspect["disagreement"]]
    if suspects:
        say("\nThe labels that the model most disagrees with:", "bold")
    for suspect in suspects:
        label, answer = (str(printable(suspect[key])) for key in ("reference", "tuned"))
        mark = f" {CUT_MARK}" if suspect["tuned_cut"] else ""
        say(f'  {suspect["row"]}  {suspect["disagreement"]:#.2g}  labelled "{label}", answered "{answer}"{mark}')
    if report.conflicts:
        first = f" (the first {SHOWN_LABELS} are shown)" if len(report.conflicts) > SHOWN_LABELS else ""
        say(
            f"\nRows with the same input and different answers, in {counted(len(report.conflicts), 'group')}{first}:",
            "bold",
        )
    for positions in report.conflicts[:SHOWN_LABELS]:
        rows = {
            right_answers(row)[0]: row for row in (report.tuned.asked[position] for position in reversed(positions))
        }
        shown = [f'{row.location} "{printable(answer or "")}"' for answer, row in rows.items()][::-1]
        say("  " + ", ".join(shown[:SHOWN_LABELS]))


def answer_cell(model: Scored, position: int) -> Text:
    """Return one answer for a table, with a mark if the token limit cut it."""
    cell = printable(model.replies[position].shown)
    return cell.append(f" {CUT_MARK}", style="yellow") if model.is_cut(position) else cell


def printable(text: str) -> Text:
    """Return the text shortened, and without the control characters that a terminal would obey."""
    shown = "".join(character if character.isprintable() else " " for character in text[:SHOWN_CHARACTERS])
    return Text(shown + "…" if len(text) > SHOWN_CHARACTERS else shown)
