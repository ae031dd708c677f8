"""Implements the `evaluate` command, which scores a saved run against its base model."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from vlm_finetune.commands.evaluate.choices import choices_of
from vlm_finetune.commands.evaluate.endpoint import (
    endpoint_facts,
    endpoint_outputs,
    read_questions,
    require_sendable,
    server_token_limit,
)
from vlm_finetune.commands.evaluate.outputs import Questions, collect_outputs
from vlm_finetune.commands.evaluate.pages.page import evaluation_page
from vlm_finetune.commands.evaluate.report_files import (
    EVALUATION,
    ReportFiles,
    inputs_digest,
    name_parts,
    with_reductions,
)
from vlm_finetune.commands.evaluate.rows import rows_chosen_on, rows_to_score, seen_locations, training_rows
from vlm_finetune.commands.evaluate.user_scores import UserScores, allowed_rewards, answers_saved_on_failure
from vlm_finetune.config.objective import reward_list
from vlm_finetune.config.run_flags import EVALUATING, MAX_ERROR, WEIGHTS
from vlm_finetune.data.sources.memory import as_dataset
from vlm_finetune.data.splits import Split
from vlm_finetune.engine.generation.answerer import answer_rows
from vlm_finetune.engine.generation.network_answerer import NetworkAnswerer, Postprocessor
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.setup import adapts_vision, speed_up
from vlm_finetune.metrics.controls import with_constant, with_swapped_images
from vlm_finetune.metrics.custom import Metric, named_metrics
from vlm_finetune.metrics.findings import steps_taken
from vlm_finetune.metrics.outputs import CONSTANT, Outputs, PairedOutputs
from vlm_finetune.metrics.report import Report, build_report, report_json
from vlm_finetune.models.devices import free_memory
from vlm_finetune.models.lora import adapter_switches_off
from vlm_finetune.models.precision import precision_name
from vlm_finetune.runs.endpoint import Endpoint, open_models
from vlm_finetune.runs.endpoint_answerer import EndpointAnswerer
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.runs.weights import check_base, open_base_network, open_network
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.html import in_iframe
from vlm_finetune.utils.isolation import isolated
from vlm_finetune.utils.terminal import counted, say


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Contains the result of `evaluate`. Jupyter shows it as the HTML page."""

    scores: dict[str, dict[str, Any]]
    """For each score's name: `base`, `constant`, `swapped_images`, `tuned`, `difference`, `interval` and more."""
    findings: list[dict[str, str]]
    """What is wrong with the tuned model, each with a `name` such as "no_better_than_constant" and a `text`."""
    conclusion: str
    """The closing sentences, which give the findings and say what to try next."""
    datasets: dict[str, dict[str, Any]]
    """For each dataset of a mixed run's validation rows: its number of `rows` and its own `scores`."""
    answers: list[dict[str, Any]]
    """For each row: `row`, `question`, `reference`, the `base` and the `tuned` answer and more, as in the file."""
    suspect_labels: list[dict[str, Any]]
    """If training rows were evaluated: all rows, sorted by how much the model disagrees with their labels."""
    conflicting_labels: list[list[dict[str, Any]]]
    """Groups of rows that have the same input and different answers."""
    confusion: dict[str, Any] | None
    """The `labels` and `counts` of short closed answers."""
    kept_by_confidence: list[dict[str, Any]]
    """With `confidence=True`: the `accuracy` of the `share` of answers that each `threshold` keeps."""
    accepted_fields: list[dict[str, Any]]
    """With `confidence=True`: for each JSON `field`, how many values are `accepted` from which `threshold` on."""
    path: Path
    """The path of the JSON file. The HTML page is beside it."""
    page: str
    report: Report

    def __repr__(self) -> str:
        report = self.report
        notes = [report.interval_note, report.warning, report.unreadable_note, report.cut_note]
        notes += [*report.control_notes, self.conclusion]
        return "\n".join([report.headline, *filter(None, notes)])

    def _repr_html_(self) -> str:
        return in_iframe(self.page, "Evaluation")


def evaluate(
    run: str | PathLike[str],
    dataset: Any = None,
    *,
    metrics: Mapping[str, Metric] | None = None,
    metric: str | Sequence[str] | None = None,
    output: str | PathLike[str] | None = None,
    verbose: bool = False,
    **flags: Any,
) -> Evaluation:
    """Score the base and the tuned model by what they generate, and save the scores and a page.

    Args:
        run: What `train` returned, a run folder, or the folder of an adapter or a model. A Hub id or a server's URL
            is scored alone, with no base model.
        dataset: A path, a Hub id, a Dataset, a DataFrame or a list of dicts. By default the run's validation rows.
        metrics: Further scores by name, each the mean of `function(answer, reference)` over the rows.
            A row with several accepted answers takes the highest value.
        metric: A metric that is named as `FILE.py:FUNCTION`, or a list of such names.
        output: The JSON file; an earlier evaluation there is replaced. By default it is `evaluation.json` in `run`.
            If that is of other rows or another checkpoint, the dataset and the checkpoint are added to the name.
        verbose: Show the libraries' own logs and warnings.
        **flags: Any other flag of the `evaluate` command, such as `checkpoint="best"` or `max_new_tokens=32`.

    Raises:
        UserError: An argument or a row is wrong. The message names the fix. If a metric or a reward fails, the
            answers are saved first.
    """
    with isolated(verbose):
        user_metrics = named_metrics(metrics, metric)
        (model,) = open_models([run], flags | {"reward": reward_list(flags.get("reward"))}, WEIGHTS + EVALUATING)
        name = None if dataset is None else as_dataset(dataset, model.settings.fast.cache_dir)
        folder = model.folder.path if isinstance(model, SavedRun) and not model.hub_id else Path()
        files = ReportFiles(EVALUATION, output, folder, name_parts([model], name))
        if isinstance(model, Endpoint):
            return _evaluate_endpoint(model, name, user_metrics, files)
        return _evaluate(model, name, user_metrics, files)


def _evaluate_endpoint(
    endpoint: Endpoint, dataset: str | None, metrics: Mapping[str, Metric], files: ReportFiles
) -> Evaluation:
    """Check the rows, send them to the server, and save the report on its answers."""
    answerer, user_scores = EndpointAnswerer(endpoint), UserScores(metrics, None)
    questions, description = read_questions(endpoint, dataset, choices_of([endpoint]))
    user_scores.check(questions, None)
    questions.require_score(endpoint.flags.get("monitor"), None)
    require_sendable(answerer, questions)
    limit = server_token_limit(questions)
    outputs = endpoint_outputs(answerer, questions, limit, "Answering")
    answers = PairedOutputs(questions.rows, outputs, outputs, limit, questions.settings.chosen_score, has_base=False)
    facts = endpoint_facts(answerer, questions) | {
        "untuned": f"{endpoint.url} {answerer.model}",
        "dataset": with_reductions(description, endpoint),
        "inputs_digest": inputs_digest([endpoint], [questions.rows]),
    }
    max_error = endpoint.flags.get("max_error", MAX_ERROR)

    def save(comparison: PairedOutputs) -> Evaluation:
        return _save(
            build_report(comparison, None, questions.settings.confidence, max_error=max_error), facts, [], files
        )

    evaluation = _saved_with_user_scores(answers, user_scores, questions, save)
    answerer.finish()
    return evaluation


def _evaluate(run: SavedRun, dataset: str | None, metrics: Mapping[str, Metric], files: ReportFiles) -> Evaluation:
    """Check the rows and the user's metrics, answer with both models, and save the report."""
    has_base = not (run.is_bare and run.is_full) or "model" in run.flags
    if not (has_base or run.hub_id):
        raise UserError(f"{run.result} does not say which model it was tuned from. Pass that one as --model.")
    say("Reading the rows.")
    rows, description = rows_to_score(run, dataset)
    user_scores = UserScores(metrics, allowed_rewards(run))
    questions = Questions(rows, run.settings, user_scores.rewards is not None, choices_of([run]))
    user_scores.check(questions, run.encoder.chat)
    questions.require_score(run.flags.get("monitor"), run.encoder.chat)
    seen = seen_locations(run, rows)
    training = _training_rows_or_reason(run)  # this may start processes, so it comes before a model is loaded
    answers, dtype = _answer_with_both(run, questions, has_base)
    if isinstance(training, str):
        answers = answers.without(CONSTANT, training) if has_base else answers
    else:
        answers = with_constant(answers, training, run.spec.tokenizer)
    metrics_lines = run.folder.read_metrics()
    facts = {
        "run": run.title,
        "checkpoint": run.step,
        "model": run.settings.model.name if has_base else run.title,
        "untuned": run.hub_id,
        "dataset": with_reductions(description, run),
        "inputs_digest": inputs_digest([run], [rows]),
        "precision": precision_name(dtype),
        "json_schema": questions.schema,
    }

    def save(comparison: PairedOutputs) -> Evaluation:
        history = metrics_lines if _loss_tells_trend(run) else []
        taken = steps_taken(run.settings.model, is_from_tune=bool(run.provenance and run.provenance.chosen_on))
        with_confidence = run.settings.evaluation.confidence
        chosen_on, max_error = rows_chosen_on(run, rows), run.flags.get("max_error", MAX_ERROR)
        report = build_report(comparison, seen, with_confidence, history, chosen_on, taken, max_error)
        return _save(report, facts, metrics_lines, files)

    return _saved_with_user_scores(answers, user_scores, questions, save)


def _saved_with_user_scores(
    answers: PairedOutputs, user_scores: UserScores, questions: Questions, save: Callable[[PairedOutputs], Evaluation]
) -> Evaluation:
    """Add the user's metrics and rewards, and save. If the user's code fails, the answers are saved without them."""
    with answers_saved_on_failure(lambda: save(answers).path):
        with_user_scores = answers.mapped(partial(user_scores.added_to, questions=questions))
    return save(with_user_scores)


def _training_rows_or_reason(run: SavedRun) -> Split | str:
    """Return the run's training rows, or the reason why they cannot be had. That must not stop an evaluation."""
    try:
        return training_rows(run)
    except UserError as error:
        return str(error)


def _loss_tells_trend(run: SavedRun) -> bool:
    """Tell whether the scored weights are those with which a finished, supervised run stopped.

    The loss of another objective says little about the answers: that of DPO falls even while they get worse.
    """
    is_last = bool(run.summary) and (run.step or run.result_step) == run.summary.get("steps")
    return is_last and run.settings.objective.needs.is_supervised


def _save(report: Report, facts: dict[str, Any], metrics_lines: list[dict[str, Any]], files: ReportFiles) -> Evaluation:
    """Write the JSON file and the page. The result is read from that file, so that it has exactly the same values."""
    page = evaluation_page(report, facts, metrics_lines)
    path = files.write(report_json(report, facts), page)
    written = json.loads(path.read_bytes())
    public = (
        "scores",
        "findings",
        "conclusion",
        "datasets",
        "answers",
        "suspect_labels",
        "conflicting_labels",
        "confusion",
        "kept_by_confidence",
        "accepted_fields",
    )
    return Evaluation(**{key: written[key] for key in public}, path=path, page=page, report=report)


def _answer_with_both(run: SavedRun, questions: Questions, has_base: bool) -> tuple[PairedOutputs, torch.dtype]:
    """Return the outputs of the base and the tuned model, and the dtype that they were computed in.

    Where possible, the base model is the tuned model with its adapter switched off. Otherwise it answers first, and is
    freed before the tuned model is loaded. With the same vision side, each image is encoded only once either way.
    """
    limit, batch_size = questions.token_limit(run.encoder), questions.settings.batch_size
    answerer_of = partial(NetworkAnswerer, batch_size=batch_size, postprocessor=Postprocessor(run.encoder))

    def prepared(network: Network) -> Network:
        speed_up(network, run.settings, "scoring")
        return network

    def outputs_of(whose: str, *answerers: NetworkAnswerer) -> list[Outputs]:
        say(f"Answering {counted(len(questions.rows), 'row')} with {whose}.")
        return collect_outputs(answerers, questions, run.encoder, limit, "Answering")

    say("Loading the model.")
    chosen = run.settings.evaluation.chosen_score
    if not has_base:
        answerer = answerer_of(prepared(open_network(run)))
        (outputs,) = outputs_of(run.title, answerer)
        return PairedOutputs(questions.rows, outputs, outputs, limit, chosen, has_base=False), answerer.network.dtype
    if adapter_switches_off(run.settings):
        tuned_answerer = answerer_of(prepared(open_network(run)))
        network = tuned_answerer.network
        base_answerer = answerer_of(network, without_adapter=True, reuses_features=not adapts_vision(network.base))
        # The tuned model goes first, because the base model reuses the image features that it computes.
        tuned, base = outputs_of("the base and the tuned model", tuned_answerer, base_answerer)
    else:
        check_base(run)
        (base,) = outputs_of("the base model", answerer_of(prepared(open_base_network(run))))
        free_memory()
        tuned_answerer = answerer_of(prepared(open_network(run)))
        (tuned,) = outputs_of("the tuned model", tuned_answerer)
    answers = PairedOutputs(questions.rows, base, tuned, limit, chosen)
    sampling, title = replace(questions.sampling(limit), with_confidence=False), "Answering with swapped images"
    answers = with_swapped_images(answers, lambda rows: answer_rows(tuned_answerer, rows, sampling, batch_size, title))
    return answers, tuned_answerer.network.dtype
