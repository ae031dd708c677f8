"""Scores saved runs against each other."""

import gc
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from vlm_finetune.commands.compare.differences import differing_settings
from vlm_finetune.commands.compare.ranking import ComparedRun, RunComparison, standings_json
from vlm_finetune.commands.compare.same_rows import owner_of_rows, same_rows
from vlm_finetune.commands.evaluate.outputs import Questions, collect_outputs
from vlm_finetune.commands.evaluate.pages.charts import loss_chart
from vlm_finetune.commands.evaluate.pages.page import framed, render
from vlm_finetune.commands.evaluate.pages.row_data import row_data
from vlm_finetune.commands.evaluate.report_files import COMPARISON, ReportFiles, inputs_digest, name_parts
from vlm_finetune.commands.evaluate.rows import seen_locations
from vlm_finetune.commands.evaluate.user_scores import UserScores, allowed_rewards, answers_saved_on_failure
from vlm_finetune.config.fast import FastSettings
from vlm_finetune.config.objective import reward_list
from vlm_finetune.config.run_flags import EVALUATING, WEIGHTS
from vlm_finetune.data.linked_rows import positions_by_dataset
from vlm_finetune.data.sources.memory import as_dataset
from vlm_finetune.engine.generation.network_answerer import NetworkAnswerer, Postprocessor
from vlm_finetune.engine.setup import speed_up
from vlm_finetune.metrics.custom import Metric, named_metrics
from vlm_finetune.metrics.outputs import Outputs, Scored, outputs_at, seen_in_training
from vlm_finetune.metrics.rewards import Rewards
from vlm_finetune.models.precision import precision_name
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.runs.weights import open_network
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.isolation import isolated
from vlm_finetune.utils.terminal import counted, say

RunPath = str | PathLike[str]
_RUNS_IN_FILE_NAME = 3


@dataclass(frozen=True, repr=False)
class Compared:
    """What `compare` found, as in the JSON file. Jupyter shows it as the page."""

    runs: list[dict[str, Any]]
    """In the given order: `run`, and `scores[NAME]["value"]`."""
    pairs: list[dict[str, Any]]
    """Each run against each earlier one: `scores[NAME]` has `difference`, `interval` and `verdict`."""
    datasets: dict[str, dict[str, Any]]
    """On a mixed run's validation rows, by dataset: its `rows`, and its own `runs` and `pairs`."""
    settings: dict[str, list[Any]]
    """Those in which the runs differ, each with every run's value."""
    changed: list[dict[str, Any]]
    """The rows on which the runs' `answers` differ."""
    answers: list[dict[str, Any]]
    """All rows, in the same form."""
    path: Path
    """Of the JSON file. The page is beside it."""
    page: str
    standings: RunComparison

    def __repr__(self) -> str:
        standings = self.standings
        return "\n".join([standings.headline, *standings.verdicts, *standings.warnings, *standings.notes])

    def _repr_html_(self) -> str:
        return framed(self.page, "Comparison")


def compare(
    *runs: RunPath | Sequence[RunPath],
    dataset: Any = None,
    metrics: Mapping[str, Metric] | None = None,
    metric: str | Sequence[str] | None = None,
    output: str | PathLike[str] | None = None,
    verbose: bool = False,
    **flags: Any,
) -> Compared:
    """Score runs on the same rows, and save the scores and a page.

    Args:
        *runs: Two or more, each as `evaluate` takes it, or a list of them.
        dataset: As for `evaluate`. By default the validation rows of the first run that had any.
        metrics: As for `evaluate`.
        metric: As for `evaluate`.
        output: The JSON file; an earlier comparison there is replaced. By default it is `comparison.json`.
            If that is of other runs or rows, the runs, the dataset and the checkpoint are added to the name.
        verbose: Show the libraries' own logs and warnings.
        **flags: Any other flag of the `compare` command. It holds for every run.

    Raises:
        UserError: An argument or a row is wrong. The message names the fix. If a metric or a reward fails, the
            answers are saved first.
    """
    paths: list[Any] = [path for each in runs for path in (each if isinstance(each, list | tuple) else [each])]
    if len(paths) < 2:
        raise UserError("compare needs two runs or more. For one run against its base model, use evaluate.")
    with isolated(verbose):
        own = named_metrics(metrics, metric)
        flags["reward"] = reward_list(flags.get("reward"))
        saved = [SavedRun.open(path, flags, WEIGHTS + EVALUATING) for path in paths]
        # With one store, the first run that needs an image's features leaves them for the others.
        first = saved[0].settings.fast
        for run in saved:
            run.settings.fast = FastSettings(
                plain=bool(flags.get("plain")), cache_dir=first.cache_dir, cache_gb=first.cache_gb
            )
        name = None if dataset is None else as_dataset(dataset, first.cache_dir)
        words = [*_names(saved)[:_RUNS_IN_FILE_NAME], *name_parts(saved, name)]
        return _compare(saved, name, own, ReportFiles(COMPARISON, output, Path(), words))


def _compare(runs: list[SavedRun], dataset: str | None, metrics: Mapping[str, Metric], files: ReportFiles) -> Compared:
    user_scores = UserScores(metrics, _shared_rewards(runs, dataset))
    say("Reading the rows.")
    splits, description = same_rows(runs, dataset)
    asked, limit = [], 0
    for run, split in zip(runs, splits, strict=True):
        questions = Questions(split, run.settings, has_rewards=user_scores.rewards is not None)
        user_scores.check(questions, run.encoder.chat)
        asked.append(questions)
        limit = max(limit, questions.token_limit(run.encoder))
    seen = list(map(seen_locations, runs, splits))  # before a model loads, since it may start processes
    settings, entrants = differing_settings(runs), []
    for run, name, questions, locations in zip(runs, _names(runs), asked, seen, strict=True):
        entrants.append(_entrant(run, name, questions, limit, locations))
        gc.collect()  # one model is in memory at a time
        torch.cuda.empty_cache()
    if len(set(precisions := [each.facts["precision"] for each in entrants])) > 1:
        settings["precision when scored"] = precisions  # `auto` may have come out as either
    standings = RunComparison(entrants, settings, description, limit, any(own.settings.confidence for own in asked))
    digest = inputs_digest(runs, splits)
    with answers_saved_on_failure(lambda: _save(standings, digest, files).path):
        outputs = [user_scores.added_to(each.scored.outputs, own) for each, own in zip(entrants, asked, strict=True)]
    return _save(replace(standings, entrants=list(map(_with_outputs, entrants, outputs))), digest, files)


def _shared_rewards(runs: list[SavedRun], dataset: str | None) -> Rewards | None:
    """Give every run the rewards of the first run that has any, since scores under different rewards do not compare."""
    judge = next((run for run in runs if run.settings.objective.rewards), None)
    if judge is None:
        return None
    judging = judge.settings.objective
    are_pairs = not dataset and owner_of_rows(runs, dataset).settings.objective.needs.row_kind == "pair"
    for run in runs:  # the objective decides how rows are read, and the rewards may need their columns
        own = run.settings.objective
        run.settings.objective = replace(
            own if are_pairs else judging, rewards=judging.rewards, reasoning=own.reasoning
        )
    return allowed_rewards(judge)


def _save(standings: RunComparison, digest: str, files: ReportFiles) -> Compared:
    parts = {
        name: replace(standings, entrants=[_on_rows(each, places) for each in standings.entrants])
        for name, places in positions_by_dataset(standings.first.rows).items()
    }
    standings = replace(standings, datasets=parts)
    page = _page(standings)
    path = files.write(standings_json(standings) | {"inputs_digest": digest}, page)
    written = json.loads(path.read_bytes())
    public = {key: written[key] for key in ("runs", "pairs", "settings", "changed", "answers", "datasets")}
    return Compared(**public, path=path, page=page, standings=standings)


def _with_outputs(entrant: ComparedRun, outputs: Outputs) -> ComparedRun:
    return replace(entrant, scored=Scored.of(entrant.scored.rows, outputs))


def _on_rows(entrant: ComparedRun, places: list[int]) -> ComparedRun:
    rows, seen = [entrant.scored.rows[place] for place in places], entrant.seen
    scored = Scored.of(rows, outputs_at(entrant.scored.outputs, places))
    return replace(entrant, scored=scored, seen=seen and [seen[place] for place in places])


def _entrant(run: SavedRun, name: str, questions: Questions, limit: int, seen_at: set[str] | None) -> ComparedRun:
    say(f"Loading {name}.")
    network = open_network(run)
    speed_up(network, run.settings, "scoring")
    say(f"Answering {counted(len(questions.rows), 'row')} with {name}.")
    answerer = NetworkAnswerer(network, questions.settings.batch_size, Postprocessor(run.encoder))
    (outputs,) = collect_outputs([answerer], questions, run.encoder, limit, f"Answering with {name}")
    facts = {
        "run": str(run.folder.path),
        "checkpoint": run.step,
        "model": run.settings.model.name,
        "precision": precision_name(network.dtype),
        "json_schema": questions.schema,
    }
    seen = seen_in_training(questions.rows, seen_at)
    return ComparedRun(name, facts, Scored.of(questions.rows, outputs), seen, run.folder.read_metrics())


def _names(runs: Sequence[SavedRun]) -> list[str]:
    """The folders' own names, or as much more as tells them apart."""
    for names in ([run.folder.path.resolve().name for run in runs], [str(run.folder.path) for run in runs]):
        if len(set(names)) == len(names):
            return names
    return [f"{name} ({number})" for number, name in enumerate(names, 1)]


def _page(standings: RunComparison) -> str:
    entrants = standings.entrants
    seen = [each.seen for each in entrants]
    data = row_data(standings.models, seen, standings.best or len(entrants) - 1, standings.with_confidence)
    data["start"] = {"kind": "changed", "order": "drop"} if standings.changed else {}
    losses = loss_chart({each.name: each.metrics for each in entrants})
    return render("comparison.html.jinja", standings=standings, data=data, losses=losses)
