"""The `evaluate` command."""

from pathlib import Path

import torch

from vlm_finetune.data.batching.splits import Split, load_split, load_splits
from vlm_finetune.errors import UserError
from vlm_finetune.evaluation.comparison import BaseAndTuned, compare
from vlm_finetune.evaluation.page import render_page
from vlm_finetune.evaluation.report import build_report, report_json, show_scores
from vlm_finetune.files import claim_json, write_atomically, write_json
from vlm_finetune.forward.setup import adapts_vision, speed_up
from vlm_finetune.models.anatomy import vision_parameters
from vlm_finetune.models.loading import load_base_model
from vlm_finetune.models.lora import adapter_switches_off
from vlm_finetune.models.precision import precision_name
from vlm_finetune.saved_runs.saved_run import SavedRun
from vlm_finetune.saved_runs.weights import answering_network, check_base, open_network
from vlm_finetune.terminal import say

_PAGE_MARK = b'<meta name="generator" content="vlm-finetune">'


def evaluate(run: SavedRun, dataset: str | None, output: str | None) -> int:
    if run.is_bare and run.is_full and "model" not in run.flags:
        raise UserError(f"{run.result} does not say which model it was tuned from. Pass that one as --model.")
    scores = Path(output).expanduser() if output else run.folder.path / "evaluation.json"
    page = _claim(scores)
    rows, description = _rows(run, dataset)
    models = load_base_and_tuned(run)
    comparison = compare(models, rows, run.settings.evaluation)
    report = build_report(comparison, set(run.provenance.trained_on) if run.provenance else None)
    facts = {
        "run": str(run.folder.path),
        "checkpoint": run.step,
        "model": run.settings.model.name,
        "dataset": description,
        "precision": precision_name(models.tuned.dtype),
    }
    show_scores(report)
    write_json(scores, report_json(report, facts))
    write_atomically(page, render_page(report, facts, run.folder.read_metrics()).encode())
    say(f"Scores and answers: {scores}\nPage with examples: {page}")
    return 0


def _rows(run: SavedRun, dataset: str | None) -> tuple[Split, str]:
    settings, data, split = run.settings_for(dataset), run.settings.data, run.flags.get("split")
    if not dataset and (split or data.eval_dataset or data.eval_split):
        dataset, split = data.eval_dataset or data.dataset, split or data.eval_split
    if dataset:
        return load_split(dataset, split, run.encoder, settings), dataset + (f" ({split})" if split else "")
    if held_out := data.val_fraction and load_splits(run.encoder, settings)[1]:
        return held_out, f"the share of {data.dataset} that training held out"
    raise UserError(f"{run.folder.path} had no validation rows. Pass --dataset, with rows that it was not trained on.")


def _claim(scores: Path) -> Path:
    """Returns the page's path."""
    page = claim_json(scores, {"format_version", "scores", "answers"}, "evaluation").with_suffix(".html")
    if page.exists() and not (page.is_file() and _PAGE_MARK in page.read_bytes()):
        raise UserError(f"{page} exists, and is not an earlier evaluation. Choose another --output.")
    return page


def load_base_and_tuned(run: SavedRun) -> BaseAndTuned:
    tuned = open_network(run)
    speed_up(tuned, run.settings, "scoring")
    if adapter_switches_off(run.settings):
        return BaseAndTuned(tuned, share_features=not adapts_vision(tuned.base))
    check_base(run)
    base = answering_network(
        load_base_model(run.base_spec, run.settings.model, tuned.dtype, run.device), run, tuned.dtype
    )
    base.path = tuned.path
    before, after = vision_parameters(base.base), vision_parameters(tuned.base)
    same_tower = before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    if same_tower:
        base.images = tuned.images
    return BaseAndTuned(tuned, base, share_features=same_tower)
