"""Answers a sample of the run's own rows with the run, so that the export's answers can be compared with them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from vlm_finetune.commands.evaluate.rows import rows_to_score
from vlm_finetune.config.run_flags import EXPORTING, WEIGHTS
from vlm_finetune.data.row import Generation, Row
from vlm_finetune.data.splits import Split, load_candidates
from vlm_finetune.engine.generation.answerer import answer_rows
from vlm_finetune.engine.generation.generator import Sampling, answer_limit
from vlm_finetune.engine.generation.network_answerer import NetworkAnswerer
from vlm_finetune.engine.setup import speed_up
from vlm_finetune.metrics.references import scorable
from vlm_finetune.models.devices import free_memory
from vlm_finetune.runs.answerer import sampling_of
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.runs.weights import open_network
from vlm_finetune.utils.errors import RunError, UserError
from vlm_finetune.utils.terminal import counted

DEFAULT_ROWS = 16


@dataclass(frozen=True)
class Question:
    """Represents one row of the sample, with the answer that the run gives."""

    row: Row
    answer: str
    token_limit: int


@dataclass(frozen=True)
class Sample:
    """Contains the rows on which an export is compared with its run."""

    questions: list[Question]
    source: str
    """Words that say where the sample comes from, such as "the run's 40 validation rows"."""
    dtype: torch.dtype
    """The precision in which the run answered."""


def answered_sample(exported: SavedRun) -> Sample:
    """Pick some of the run's rows, and answer them as `evaluate` does. Raises `UserError` if that cannot be done."""
    size = exported.flags.get("check_rows", DEFAULT_ROWS)
    if size == 0:
        raise UserError("--check-rows is 0.")
    if exported.is_bare:
        raise UserError(f"{exported.folder.path} is not a run folder, so its rows are unknown.")
    # The export's --precision says how to write the weights. The run answers in its own.
    flags = {name: value for name, value in exported.flags.items() if name != "precision"}
    run = SavedRun.open(exported.folder.path, flags, WEIGHTS + EXPORTING)
    split, kind = _own_rows(run)
    positions = np.linspace(0, len(split), min(size, len(split)), endpoint=False, dtype=int)
    rows = [split.index.row(number) for number in split.numbers[positions]]
    rows = list((dict(enumerate(rows)) | scorable(rows)).values())

    limit = _token_limit(run, rows)
    try:
        answers, dtype = _answer(run, rows, Sampling(limit, schema=sampling_of(run).schema))
    except RunError as error:  # such as too little memory, which says nothing against the export
        raise UserError(str(error)) from error
    free_memory()
    # The end of the model's context may have cut an answer before the limit did.
    limits = [limit if answer.finished else len(answer.token_ids) for answer in answers]
    questions = list(map(Question, rows, [answer.text for answer in answers], limits))
    source = f"the run's {counted(len(split), f'{kind} row')}"
    if run.flags.get("allow_other_base"):
        source += ", with both on the base weights of --model"
    return Sample(questions, source, dtype)


def advice_on_differences(run: SavedRun, sample: Sample) -> Iterator[str]:
    """Yield the causes of different answers that no format of export can avoid."""
    flag = run.settings.model.quantisation_flag
    if flag:
        yield f"The run was trained and scored with {flag}, and the export has the unquantised weights."
    if run.settings.evaluation.json_schema is not None:
        yield "The run's answers follow a JSON schema, which you must give to the export's server yourself."
    if sample.dtype != torch.float32:
        yield "The run computes in 16 bits, where rounding can tip a close choice of token in either model."


def _own_rows(run: SavedRun) -> tuple[Split, str]:
    """Return the run's validation rows, or its training rows if it has none or they are gone."""
    try:
        return rows_to_score(run, None)[0], "validation"
    except UserError:
        settings = run.settings_for(None)
    without_validation = replace(settings, data=replace(settings.data, eval_dataset=None, eval_split=None))
    try:
        return load_candidates(run.encoder, without_validation), "training"
    except UserError as error:
        # The export's note has one line. A report of bad rows gives the first cause on its second line.
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])
        raise UserError(f"the run's rows cannot be read. {cause}") from error


def _token_limit(run: SavedRun, rows: list[Row]) -> int:
    """Return the most tokens that an answer to these rows may have."""
    settings = run.settings
    if settings.objective.needs.generates:  # its rows may have no reference answer to measure
        return settings.evaluation.max_new_tokens or settings.objective.max_new_tokens
    return answer_limit(run.encoder, rows, settings.evaluation)


def _answer(run: SavedRun, rows: list[Row], sampling: Sampling) -> tuple[list[Generation], torch.dtype]:
    """Load the run, and return its answers to the rows and the dtype in which it computed them."""
    network = open_network(run)
    speed_up(network, run.settings, "scoring")
    batch_size = run.settings.evaluation.batch_size
    answerer = NetworkAnswerer(network, batch_size, postprocessor=None)  # the export's raw text is compared
    answerer.images_to_store = ()
    return answer_rows(answerer, rows, sampling, batch_size, "Answering with the run"), network.dtype
