"""Renders a page."""

import html
import json
from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vlm_finetune.commands.evaluate.pages.charts import kept_chart, loss_chart
from vlm_finetune.commands.evaluate.pages.row_data import row_data
from vlm_finetune.metrics.analysis import disagreement
from vlm_finetune.metrics.report import Report
from vlm_finetune.metrics.tallies import label


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.policies |= {"json.dumps_function": _strict_json, "json.dumps_kwargs": {}}
    script = files(__package__).joinpath("rows.js").read_text(encoding="utf-8")
    script_hash = b64encode(sha256(script.encode()).digest()).decode()  # the page's policy lets no other script run
    return environment.get_template(template).render(label=label, script=script, script_hash=script_hash, **values)


def _strict_json(value: Any) -> str:
    """A browser parses no NaN, which a diverged model's loss may be."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), separators=(",", ":"))


def evaluation_page(report: Report, facts: dict[str, Any], metrics: Sequence[dict[str, Any]]) -> str:
    tuned, cells = report.tuned, report.confusion.cells if report.confusion else {}
    rivals = {place: places for places in report.conflicts for place in places}
    data = row_data({"Base": report.base, "Tuned": tuned}, [None, report.seen], 1, report.with_confidence)
    for place, row in zip(tuned.answered, data["rows"], strict=True):
        row["disagreement"], row["cell"] = disagreement(tuned, place), cells.get(place)
        row["conflict"] = rivals[place][0] + 1 if place in rivals else None
    has_suspects = report.is_of_training_rows and any(row["disagreement"] for row in data["rows"])
    data["start"] = {"order": "suspect"} if has_suspects else {}  # otherwise the page does not offer that order
    charts = {"losses": loss_chart({"": metrics}), "kept": kept_chart(report.kept)}
    return render("evaluation.html.jinja", report=report, facts=facts, data=data, **charts)


def framed(page: str, title: str) -> str:
    """For a notebook, whose styles and scripts must stay apart from the page's."""
    style = "width: 100%; height: 44rem; border: 0; background: Canvas"
    return f'<iframe title="{title}" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
