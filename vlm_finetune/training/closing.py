"""What follows the last step: the result, the summary, and a word on how it went."""

from collections.abc import Iterator

import numpy as np

from vlm_finetune.evaluation.comparison import Comparison, Outputs
from vlm_finetune.evaluation.report import build_report, show_answers, show_scores
from vlm_finetune.generation.generator import answer_limit
from vlm_finetune.models.lora import adapter_switches_off
from vlm_finetune.saved_runs.provenance import training_subjects
from vlm_finetune.scores.references import scorable
from vlm_finetune.scores.tallies import formatted
from vlm_finetune.terminal import counted, say
from vlm_finetune.training.callbacks.recorder import RunRecorder
from vlm_finetune.training.callbacks.scoring import answer_on_all_ranks
from vlm_finetune.training.integrations.wandb_run import WandbRun
from vlm_finetune.training.module import FinetuneModule
from vlm_finetune.training.summary import write_summary

SHOWN_ANSWERS = 8


def finish(module: FinetuneModule, recorder: RunRecorder) -> None:
    """On every rank."""
    settings, trainer, run = module.settings, module.trainer, recorder.run
    result = run.model if settings.model.full else run.adapter
    module.save(result)
    summary = write_summary(module, recorder)
    if settings.evaluation.compare:
        _compare(module)
    for logger in trainer.loggers:
        if isinstance(logger, WandbRun):
            logger.close(summary, result if settings.wandb.artifact else None)
    if trainer.is_global_zero:
        say(f"\nDone: {counted(summary['steps'], 'step')} in {summary['train_seconds']:,.0f} s.", "bold")
        say(f"The {result.name} is in {result}. Its README.md shows how to load it.")
        for note in _notes(module, recorder):
            say(note)


def _compare(module: FinetuneModule) -> None:
    (train, validation), settings = module.data.splits, module.settings
    if validation is None or not adapter_switches_off(settings):
        return  # `evaluate` loads the base model afresh, and the closing text names it
    if not (asked := scorable(rows := validation.rows())):
        return
    limit = answer_limit(module.data.encoder, list(asked.values()), settings.evaluation)

    def outputs() -> Outputs:
        answers = answer_on_all_ranks(module, list(asked.values()), limit)
        return Outputs(dict(zip(asked, answers, strict=True)), loss=np.zeros((len(rows), 2)))

    tuned = outputs()
    with module.network.model.disable_adapter():
        base = outputs()
    if module.trainer.is_global_zero:
        comparison = Comparison(rows, base, tuned, limit)
        show_answers(comparison, SHOWN_ANSWERS)
        show_scores(build_report(comparison, training_subjects(train)))


def _notes(module: FinetuneModule, recorder: RunRecorder) -> Iterator[str]:
    evaluation, best = module.settings.evaluation, recorder.best
    if evaluation.patience and module.global_step < module.data.total_steps:
        yield f"It stopped early: {evaluation.monitored} was no better in {counted(evaluation.patience, 'validation')}."
    if evaluation.monitored in best and best["step"] < module.global_step:
        kept = "" if module.settings.checkpoint.disabled else " To use those weights below, add --checkpoint best."
        score = formatted(evaluation.monitor, best[evaluation.monitored])
        yield f"The best {evaluation.monitored}, {score}, was at step {best['step']}.{kept}"
