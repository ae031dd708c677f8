"""Renders the HTML page of an evaluation. The page of a comparison has the same layout."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from vlm_finetune.commands.evaluate.pages.charts import kept_chart, loss_chart
from vlm_finetune.commands.evaluate.pages.row_data import row_data
from vlm_finetune.metrics.analysis import confusion, disagreement
from vlm_finetune.metrics.report import Report
from vlm_finetune.metrics.tallies import label
from vlm_finetune.utils.html import render_template, script_hash


def render(template: str, **values: Any) -> str:
    """Render a page that extends `layout.html.jinja`, with `rows.js` as the only script that may run in it."""
    script = files(__package__).joinpath("rows.js").read_text(encoding="utf-8")
    return render_template(__package__, template, label=label, script=script, script_hash=script_hash(script), **values)


def evaluation_page(report: Report, facts: dict[str, Any], metrics: Sequence[dict[str, Any]]) -> str:
    """Return the HTML page of a report. `metrics` has the lines of the run's `metrics.jsonl`, for the loss chart."""
    tuned = report.tuned
    conflict_of = {position: group for group in report.conflicts for position in group}
    models = {name.title(): model for name, model in report.models.items()}
    matrices = {name: confusion(model) for name, model in models.items()}
    data = row_data(models, [None, report.seen][-len(models) :], len(models) - 1, report.with_confidence)
    for position, row in zip(tuned.answered, data["rows"], strict=True):
        for answer, matrix in zip(row["answers"], matrices.values(), strict=True):
            answer["cell"] = matrix and matrix.cells.get(position)
        row["disagreement"] = disagreement(tuned, position)
        row["conflict"] = conflict_of[position][0] + 1 if position in conflict_of else None
    has_suspects = report.is_of_training_rows and any(row["disagreement"] for row in data["rows"])
    data["start"] = {"order": "suspect"} if has_suspects else {}  # otherwise the page does not offer that order
    charts = {"losses": loss_chart({"": metrics}), "kept": kept_chart(report.kept)}
    return render("evaluation.html.jinja", report=report, facts=facts, data=data, matrices=matrices, **charts)
