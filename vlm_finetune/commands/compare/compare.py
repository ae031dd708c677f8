"""Implements the `compare` command, which scores saved runs against each other."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from vlm_finetune.commands.compare.ranking import ComparedRun, RunComparison, comparison_json
from vlm_finetune.commands.compare.same_rows import owner_of_rows, same_rows
from vlm_finetune.commands.evaluate.choices import choices_of
from vlm_finetune.commands.evaluate.endpoint import (
    endpoint_facts,
    endpoint_outputs,
    read_questions,
    require_sendable,
    server_token_limit,
)
from vlm_finetune.commands.evaluate.outputs import Questions, collect_outputs
from vlm_finetune.commands.evaluate.pages.charts import loss_chart
from vlm_finetune.commands.evaluate.pages.page import render
from vlm_finetune.commands.evaluate.pages.row_data import row_data
from vlm_finetune.commands.evaluate.report_files import (
    COMPARISON,
    Model,
    ReportFiles,
    inputs_digest,
    name_parts,
    with_reductions,
)
from vlm_finetune.commands.evaluate.rows import rows_chosen_on, seen_locations
from vlm_finetune.commands.evaluate.user_scores import UserScores, allowed_rewards, answers_saved_on_failure
from vlm_finetune.config import Settings
from vlm_finetune.config.objective import reward_list
from vlm_finetune.config.recipe import saved_settings
from vlm_finetune.config.run_flags import EVALUATING, WEIGHTS
from vlm_finetune.config.settings import DECLARED
from vlm_finetune.config.training import FastSettings
from vlm_finetune.data.linked_rows import positions_by_dataset
from vlm_finetune.data.sources.memory import as_dataset
from vlm_finetune.engine.generation.network_answerer import NetworkAnswerer, Postprocessor
from vlm_finetune.engine.setup import speed_up
from vlm_finetune.metrics.custom import Metric, named_metrics
from vlm_finetune.metrics.outputs import Outputs, Scored, outputs_at, seen_in_training
from vlm_finetune.metrics.rewards import Rewards
from vlm_finetune.models.devices import free_memory
from vlm_finetune.models.precision import precision_name
from vlm_finetune.runs.endpoint import Endpoint, open_models
from vlm_finetune.runs.endpoint_answerer import EndpointAnswerer
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.runs.weights import open_network
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.html import in_iframe
from vlm_finetune.utils.isolation import isolated
from vlm_finetune.utils.terminal import counted, say

RunPath = str | PathLike[str]
_RUNS_IN_FILE_NAME = 3
_UNKNOWN = "(unknown)"


@dataclass(frozen=True, repr=False)
class Compared:
    """Contains the result of `compare`, with the same values as the JSON file. Jupyter shows it as the HTML page."""

    runs: list[dict[str, Any]]
    """One entry for each run, in the given order, with `run` and `scores[NAME]["value"]`."""
    pairs: list[dict[str, Any]]
    """Each run against each earlier one: `scores[NAME]` has `difference`, `interval` and `verdict`."""
    datasets: dict[str, dict[str, Any]]
    """For each dataset of a mixed run's validation rows: its number of `rows`, and its own `runs` and `pairs`."""
    settings: dict[str, list[Any]]
    """The settings in which the runs differ, each with the value of every run."""
    changed: list[dict[str, Any]]
    """The rows on which the runs' `answers` differ."""
    answers: list[dict[str, Any]]
    """All rows, in the same form as in `changed`."""
    path: Path
    """The path of the JSON file. The HTML page is beside it."""
    page: str
    comparison: RunComparison

    def __repr__(self) -> str:
        comparison = self.comparison
        return "\n".join([comparison.headline, *comparison.conclusions, *comparison.warnings, *comparison.notes])

    def _repr_html_(self) -> str:
        return in_iframe(self.page, "Comparison")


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
        **flags: Any other flag of the `compare` command. It applies to every run.

    Raises:
        UserError: An argument or a row is wrong. The message names the fix. If a metric or a reward fails, the
            answers are saved first.
    """
    paths: list[Any] = []
    for given in runs:
        paths += given if isinstance(given, list | tuple) else [given]
    if len(paths) < 2:
        raise UserError("compare needs two runs or more. For one run against its base model, use evaluate.")
    with isolated(verbose):
        user_metrics = named_metrics(metrics, metric)
        flags["reward"] = reward_list(flags.get("reward"))
        saved = _with_runs_prompt(open_models(paths, flags, WEIGHTS + EVALUATING))
        # All runs use one feature store, so the first run that encodes an image leaves its features for the others.
        first = saved[0].settings.fast
        for run in saved:
            run.settings.fast = FastSettings(
                plain=bool(flags.get("plain")), cache_dir=first.cache_dir, cache_gb=first.cache_gb
            )
        name = None if dataset is None else as_dataset(dataset, first.cache_dir)
        words = [*_names(saved)[:_RUNS_IN_FILE_NAME], *name_parts(saved, name)]
        return _compare(saved, name, user_metrics, ReportFiles(COMPARISON, output, Path(), words))


def _with_runs_prompt(models: list[Model]) -> list[Model]:
    """Give each model from the Hub the prompt of the first run, since it has none of its own."""
    lead = next((model for model in models if isinstance(model, SavedRun) and not model.is_bare), None)

    def prompted(model: Model) -> Model:
        if not (lead and isinstance(model, SavedRun) and model.hub_id):
            return model
        for name in ("prompt", "suffix", "system", "tools", "prompt_first"):
            setattr(model.settings.data, name, getattr(lead.settings.data, name))
        return replace(model, asks_shared_question=lead.asks_shared_question)

    return list(map(prompted, models))


def _compare(models: list[Model], dataset: str | None, metrics: Mapping[str, Metric], files: ReportFiles) -> Compared:
    """Check the rows and the user's metrics for every model, answer with one after another, and save the report.

    A server is asked as the first run on this machine is.
    """
    runs = [model for model in models if isinstance(model, SavedRun)]
    user_scores, choices = UserScores(metrics, _shared_rewards(runs, dataset)), choices_of(models)
    say("Reading the rows.")
    splits, description = same_rows(runs, dataset) if runs else ([], "")
    questions_by_run, limit = [], 0
    for run, split in zip(runs, splits, strict=True):
        questions = Questions(split, run.settings, user_scores.rewards is not None, choices)
        user_scores.check(questions, run.encoder.chat)
        questions.require_score(run.flags.get("monitor"), run.encoder.chat)
        questions_by_run.append(questions)
        limit = max(limit, questions.token_limit(run.encoder))
    if isinstance(models[0], Endpoint) and not runs:
        for_servers, description = read_questions(models[0], dataset, choices)
        user_scores.check(for_servers, None)
        for_servers.require_score(models[0].flags.get("monitor"), None)
    else:
        for_servers = questions_by_run[0]
    servers = {place: EndpointAnswerer(model) for place, model in enumerate(models) if isinstance(model, Endpoint)}
    for server in servers.values():
        require_sendable(server, for_servers)
        limit = max(limit, server_token_limit(for_servers))
    seen = list(map(seen_locations, runs, splits))  # this may start processes, so it comes before a model is loaded
    settings = differing_settings(models)
    chosen = next(filter(None, (model.settings.evaluation.chosen_score for model in models)), None)

    compared, asked = [], []
    local = zip(splits, questions_by_run, seen, strict=True)
    for place, (model, name) in enumerate(zip(models, _names(models), strict=True)):
        if isinstance(model, Endpoint):
            questions = for_servers
            answered = _ask(servers[place], name, questions, limit, chosen)
        else:
            split, questions, locations = next(local)
            answered = _answer_with(model, name, questions, limit, locations, chosen)
            answered = replace(answered, chosen_on=rows_chosen_on(model, split))
            free_memory()  # only one model is in memory at a time
        compared.append(answered)
        asked.append(questions)
    compared = _with_same_markup(compared)
    precisions = [run.facts["precision"] or _UNKNOWN for run in compared]
    if len(set(precisions) - {_UNKNOWN}) > 1:  # `auto` may have chosen differently for different runs
        settings["precision when scored"] = precisions

    with_confidence = any(questions.settings.confidence for questions in asked)
    comparison = RunComparison(compared, settings, with_reductions(description, models[0]), limit, with_confidence)
    digest = inputs_digest(models, splits or [for_servers.rows])
    with answers_saved_on_failure(lambda: _save(comparison, digest, files).path):
        outputs = [user_scores.added_to(run.scored.outputs, each) for run, each in zip(compared, asked, strict=True)]
    result = _save(replace(comparison, runs=list(map(_with_outputs, compared, outputs))), digest, files)
    for server in servers.values():
        server.finish()
    return result


def _ask(server: EndpointAnswerer, name: str, questions: Questions, limit: int, chosen: str | None) -> ComparedRun:
    """Send the questions to a server, and score its answers."""
    scored = Scored.of(questions.rows, endpoint_outputs(server, questions, limit, f"Answering with {name}"), chosen)
    return ComparedRun(name, endpoint_facts(server, questions), scored, None, [], is_ours=False)


def _shared_rewards(runs: list[SavedRun], dataset: str | None) -> Rewards | None:
    """Give every run the rewards of the first run that has any, since scores under different rewards do not compare."""
    reward_run = next((run for run in runs if run.settings.objective.rewards), None)
    if reward_run is None:
        return None
    reward_objective = reward_run.settings.objective
    rows_are_pairs = not dataset and owner_of_rows(runs, dataset).settings.objective.needs.row_kind == "pair"
    for run in runs:  # the objective decides how rows are read, and the rewards may need their columns
        objective = run.settings.objective
        run.settings.objective = replace(
            objective if rows_are_pairs else reward_objective,
            rewards=reward_objective.rewards,
            reasoning=objective.reasoning,
        )
    return allowed_rewards(reward_run)


def _save(comparison: RunComparison, digest: str, files: ReportFiles) -> Compared:
    """Add the comparison on each dataset, write the JSON file and the page, and return the result."""
    parts = {
        name: replace(comparison, runs=[_on_rows(run, positions) for run in comparison.runs])
        for name, positions in positions_by_dataset(comparison.first.rows).items()
    }
    comparison = replace(comparison, datasets=parts)
    page = _page(comparison)
    path = files.write(comparison_json(comparison) | {"inputs_digest": digest}, page)
    written = json.loads(path.read_bytes())
    public = {key: written[key] for key in ("runs", "pairs", "settings", "changed", "answers", "datasets")}
    return Compared(**public, path=path, page=page, comparison=comparison)


def _with_outputs(run: ComparedRun, outputs: Outputs) -> ComparedRun:
    """Return the run, scored again on new outputs."""
    return replace(run, scored=Scored.of(run.scored.rows, outputs, run.scored.chosen))


def _with_same_markup(runs: list[ComparedRun]) -> list[ComparedRun]:
    """Leave the tags of all the runs' models out of every run's error rates, so that all have the same references."""
    markups = {answer.markup for run in runs for answer in run.scored.outputs.answers.values()}
    if len(markups) < 2:
        return runs
    markup = frozenset[str]().union(*markups)

    def changed(outputs: Outputs) -> Outputs:
        answers = {position: replace(answer, markup=markup) for position, answer in outputs.answers.items()}
        return replace(outputs, answers=answers)

    return [_with_outputs(run, changed(run.scored.outputs)) for run in runs]


def _on_rows(run: ComparedRun, positions: list[int]) -> ComparedRun:
    """Return the run, scored only on the rows at these positions."""
    rows, seen = [run.scored.rows[position] for position in positions], run.seen
    scored = Scored.of(rows, outputs_at(run.scored.outputs, positions), run.scored.chosen)
    return replace(run, scored=scored, seen=seen and [seen[position] for position in positions])


def _answer_with(
    run: SavedRun, name: str, questions: Questions, limit: int, seen_at: set[str] | None, chosen: str | None
) -> ComparedRun:
    """Load one run, answer the questions with it, and score the answers. `chosen` is the score that leads."""
    say(f"Loading {name}.")
    network = open_network(run)
    speed_up(network, run.settings, "scoring")
    say(f"Answering {counted(len(questions.rows), 'row')} with {name}.")
    answerer = NetworkAnswerer(network, questions.settings.batch_size, Postprocessor(run.encoder))
    (outputs,) = collect_outputs([answerer], questions, run.encoder, limit, f"Answering with {name}")
    facts = {
        "run": run.title,
        "checkpoint": run.step,
        "model": run.hub_id if run.hub_id and run.is_full else run.settings.model.name,
        "precision": precision_name(network.dtype),
        "json_schema": questions.schema,
    }
    seen = seen_in_training(questions.rows, seen_at)
    scored = Scored.of(questions.rows, outputs, chosen)
    return ComparedRun(name, facts, scored, seen, run.folder.read_metrics(), is_ours=not run.hub_id)


def _names(runs: Sequence[Model]) -> list[str]:
    """Return a different name for each run: its folder's name if that is enough, else its path, else also a number."""
    for names in map(list, zip(*map(_short_and_long_name, runs), strict=True)):
        if len(set(names)) == len(names):
            return names
    return [f"{name} ({number})" for number, name in enumerate(names, 1)]


def _short_and_long_name(model: Model) -> tuple[str, str]:
    if isinstance(model, Endpoint):
        return urlsplit(model.url).netloc, model.url
    return Path(model.hub_id).name if model.hub_id else model.folder.path.resolve().name, model.title


def _page(comparison: RunComparison) -> str:
    """Return the HTML page of a comparison."""
    runs = comparison.runs
    seen = [run.seen for run in runs]
    data = row_data(comparison.models, seen, comparison.best or len(runs) - 1, comparison.with_confidence)
    data["start"] = {"kind": "changed", "order": "drop"} if comparison.changed else {}
    losses = loss_chart({run.name: run.metrics for run in runs})
    return render("comparison.html.jinja", comparison=comparison, data=data, losses=losses)


def differing_settings(runs: Sequence[Model]) -> dict[str, list[Any]]:
    """Return the training settings in which the runs differ, as a map from a setting's path to each run's value."""
    settings_by_run = list(map(_trained_with, runs))
    differing = {}
    for path in dict.fromkeys(path for settings in settings_by_run for path in settings):
        values = [
            settings.get(path, _UNKNOWN if isinstance(run, Endpoint) or run.is_bare else None)
            for run, settings in zip(runs, settings_by_run, strict=True)
        ]
        known = [value for value in values if value is not _UNKNOWN]
        if any(value != known[0] for value in known):
            differing[path] = values
    return differing


def _trained_with(run: Model) -> dict[str, Any]:
    """Return the settings that a run was trained with, by path. An adapter alone tells only its base model."""
    if isinstance(run, Endpoint):
        return {}
    if run.is_bare:
        return {} if run.is_full else {"model.name": run.settings.model.name}
    settings = saved_settings(run.folder.recipe)  # without this command's flags
    paths = [path for path in DECLARED if path not in ("output_dir", "chosen_by_rule")]
    values = {path: attrgetter(path)(settings) for path in paths}
    for section in Settings.subsections():
        extra = getattr(getattr(settings, section), "extra", {})
        values |= {f"{section}.{name}": value for name, value in extra.items()}
    for path, code in run.saved_code.items():  # the settings have None for the user's code, which is not loaded
        values[path] = f"{code.name}@{code.digest[:8]}" if code.digest else code.name
    return values | {"optimizer.lr": settings.learning_rate}
