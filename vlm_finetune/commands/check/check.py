"""Implements `check`, which scans the data and shows the plan, the statistics and some rows, without training."""

import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from vlm_finetune.commands.check.display import show_samples, statistics_facts
from vlm_finetune.commands.check.page import render_page
from vlm_finetune.commands.check.plan import plan_facts
from vlm_finetune.commands.check.samples import Sample, samples
from vlm_finetune.commands.check.statistics import gather_statistics
from vlm_finetune.commands.check.user_code import try_user_code
from vlm_finetune.config import Settings
from vlm_finetune.data.splits import refuse_bad_rows, scan_splits
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.models.devices import device_type
from vlm_finetune.models.loading import outline_model
from vlm_finetune.training.objectives import objective_of
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.files import write_atomically
from vlm_finetune.utils.ownership import claim_file, page_titled
from vlm_finetune.utils.terminal import error_console, say, show_facts
from vlm_finetune.utils.user_code import user_errors

TERMINAL_ROWS = 3
PAGE_ROWS = 20
ASSUMED_PRECISION = "bf16, assumed, since there is no GPU here to ask"


def check(settings: Settings, as_json: bool, report: Path | None, rows: int | None, gpu_gb: float | None = None) -> int:
    """Check a run's data and settings, print the results, and return the exit status.

    `report` is a file for an HTML page, `rows` is the number of rows to show, and `gpu_gb` is the value of
    --gpu-memory. Bad rows or too small a GPU raise a `UserError`, but only after everything has been shown.
    """
    if report:
        claim_file(report, page_titled("Check of "), "report of check", "--report")
    device = "cuda" if gpu_gb else device_type(settings.trainer.accelerator)
    assumes_bf16 = device == "cuda" and not torch.cuda.is_available() and settings.model.precision == "auto"
    if assumes_bf16:
        settings.model.precision = "bf16"  # This may be a login node, which cannot ask the GPUs what they support.
    data, objective = FinetuneDataModule(settings), objective_of(settings)
    outline = outline_model(data.encoder.spec, settings)
    train, _ = data.splits = scan_splits(data.encoder, settings)
    data.fill_defaults()
    with user_errors("objective.factory") if settings.objective.factory else nullcontext():
        objective.check(train)
    try_user_code(data, objective, device)
    plan, statistics = plan_facts(data, outline, device, gpu_gb), gather_statistics(data, outline, device, gpu_gb)
    if assumes_bf16:
        plan = [(label, ASSUMED_PRECISION if label == "Precision" else text) for label, text in plan]
    findings = list(statistics_facts(statistics))
    if report:
        shown = list(_samples(data, PAGE_ROWS if rows is None else rows))
        lengths = train.index.facts["tokens"][train.numbers]
        page = render_page(statistics, plan + findings, lengths, shown, data.encoder)
        write_atomically(report, page.encode(errors="backslashreplace"))
    if as_json:
        _print_json(statistics, _samples(data, rows))
    else:
        for title, facts in (("Plan", plan), ("Check", findings)):
            say(title, "bold")
            show_facts(facts)
        show_samples(samples(train, "train", data.encoder, TERMINAL_ROWS if rows is None else rows))
    if report:
        error_console.print(f"\nThe report is in {report}.")
    refuse_bad_rows([split for split in data.splits if split is not None], settings)
    fit = statistics["gpu_fit"]
    if fit and not fit["fits"]:
        advice = f"Try {', '.join(fit['options'][0]['flags'])}" if fit["options"] else "No flags make it fit"
        raise UserError(f"By this estimate, the run does not fit in --gpu-memory {gpu_gb:g}. {advice}.")
    return 0


def _samples(data: FinetuneDataModule, count: int | None) -> Iterator[Sample]:
    """Yield up to `count` rows of each dataset, first from the training split and then from the validation split."""
    for name, split in zip(("train", "validation"), data.splits, strict=True):
        if split is not None:
            yield from samples(split, name, data.encoder, count)


def _print_json(statistics: dict[str, Any], rows: Iterator[Sample]) -> None:
    """Print the statistics and the rows as one JSON object. The rows are streamed, since there may be a million."""
    sys.stdout.write(json.dumps(statistics, indent=2).removesuffix("\n}") + ',\n  "rows": [')
    for number, row in enumerate(rows):
        sys.stdout.write(f"{',' if number else ''}\n    {json.dumps(row.to_json())}")
    sys.stdout.write("\n  ]\n}\n")
