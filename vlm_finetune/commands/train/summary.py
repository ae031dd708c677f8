"""Ends a run after its last step: saves the result and the summary, and tells the user how it went."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from vlm_finetune import __version__
from vlm_finetune.commands.check.overlap import seen_validation_locations
from vlm_finetune.commands.train.recorder import RunRecorder
from vlm_finetune.commands.train.wandb_run import WandbRun
from vlm_finetune.engine.generation.generator import answer_limit
from vlm_finetune.metrics.controls import with_constant, with_swapped_images
from vlm_finetune.metrics.display import show_answers, show_conclusion, show_scores
from vlm_finetune.metrics.findings import steps_taken
from vlm_finetune.metrics.outputs import Outputs, PairedOutputs
from vlm_finetune.metrics.references import scorable
from vlm_finetune.metrics.report import build_report
from vlm_finetune.metrics.tallies import formatted
from vlm_finetune.models.lora import adapter_switches_off
from vlm_finetune.models.precision import precision_name
from vlm_finetune.models.shards import whole_shape
from vlm_finetune.module import FinetuneModule
from vlm_finetune.runs.checkpoint_io import DamagedCheckpoint, verify_checkpoint
from vlm_finetune.runs.folder import FORMAT_VERSION
from vlm_finetune.runs.result import save_result
from vlm_finetune.training.callbacks.efficiency import peak_memory_gb
from vlm_finetune.training.callbacks.scoring import answer_on_all_ranks
from vlm_finetune.training.distributed.fsdp import parameter_bytes
from vlm_finetune.utils.files import write_json
from vlm_finetune.utils.ranks import AgreedFailure, first_problem, gather
from vlm_finetune.utils.terminal import counted, say

SHOWN_ANSWERS = 8
_PACKAGES = ("torch", "lightning", "transformers", "peft")


def finish(module: FinetuneModule, recorder: RunRecorder, is_quiet: bool = False) -> None:
    """Write the run's result and its summary, and unless `is_quiet` say how it went. Call it on every rank."""
    settings, trainer, run = module.settings, module.trainer, recorder.run
    result = run.model if settings.model.full else run.adapter
    with _weights_of_result(module, recorder) as result_step:
        save_result(module.network, settings, result, trainer, result_step)
        summary = _write_summary(module, recorder, result_step)
        if settings.evaluation.compare and settings.data.collate_fn is None:  # the prompts of a collate_fn are unknown
            _compare(module)
    for logger in trainer.loggers:
        if isinstance(logger, WandbRun):
            logger.close(summary, result if settings.wandb.artifact else None)
    if trainer.is_global_zero and not is_quiet:
        say(f"\nDone: {counted(summary['steps'], 'step')} in {summary['train_seconds']:,.0f} s.", "bold")
        say(f"The {result.name} is in {result}. Its README.md shows how to load it.")
        for note in _notes(module, recorder, result_step):
            say(note)


@contextmanager
def _weights_of_result(module: FinetuneModule, recorder: RunRecorder) -> Iterator[int]:
    """Put the weights that the user asked for into the model, the best or the last, and yield their step."""
    has_best = module.settings.evaluation.monitored in recorder.best
    step = int(recorder.best["step"]) if has_best and module.settings.wants_best_weights else module.global_step
    if step == module.global_step:
        yield step
    elif recorder.best_weights:
        with recorder.best_weights.in_place():
            yield step
    else:
        _load_best_checkpoint(module, recorder.run.checkpoint(step))
        yield step


def _load_best_checkpoint(module: FinetuneModule, path: Path) -> None:
    """Load the checkpoint's weights into the model. If it is damaged, raise the same error on every rank."""
    strategy, damage = module.trainer.strategy, None
    if strategy.is_global_zero:
        try:
            verify_checkpoint(path)
        except DamagedCheckpoint as error:
            damage = str(error)
    damage = first_problem(damage)
    if damage:
        raise AgreedFailure(
            f"The best weights are lost: the checkpoint {path} is missing or damaged ({damage}). "
            "For the last step's weights, continue with --resume --set checkpoint.result=last."
        )
    module.parallelism.release()
    strategy.load_model_state_dict(strategy.load_checkpoint(path))


def _write_summary(module: FinetuneModule, recorder: RunRecorder, result_step: int) -> dict[str, Any]:
    """Write `summary.json` and return its content. Call this on every rank; all but rank 0 get an empty dict."""
    bytes_by_rank = gather(parameter_bytes(module))
    if not module.trainer.is_global_zero:
        return {}
    last, path = (recorder.run.read_metrics() or [{}])[-1], module.network.path
    peaks = module.peak_before_rehearsal_gb, peak_memory_gb(module.trainer.strategy.root_device)
    summary = {
        "format_version": FORMAT_VERSION,
        "versions": {"vlm-finetune": __version__} | {name: version(name) for name in _PACKAGES},
        "steps": module.global_step,
        "loss": last.get("loss"),
        **{name: value for name, value in last.items() if name.startswith("val_")},
        "best": recorder.best or None,
        "result_step": result_step,
        "train_seconds": recorder.train_seconds,
        "precision": precision_name(module.network.dtype),
        "fast_path": path.on,
        "fast_path_off": path.off,
        "shortcuts": path.taken,
        "shortcuts_off": path.dropped,
        "comparison_errors": path.errors,
        "comparison_remembered": False,  # kept for programs that read the key
        "checkpointed_layers": module.memory_plan.checkpointed_layers,
        "peak_memory_gb": max(filter(None, peaks), default=None),
        "trainable_parameters": sum(whole_shape(parameter).numel() for parameter in module.trainable().values()),
        "parameter_bytes_by_rank": bytes_by_rank,
    }
    write_json(recorder.run.summary, summary)
    return summary


def _compare(module: FinetuneModule) -> None:
    """Let the base and the tuned model answer the validation rows, and print some answers and a report."""
    validation, settings = module.data.splits[1], module.settings
    if validation is None or not adapter_switches_off(settings):
        return  # `evaluate` loads the base model afresh, and the closing text names it
    rows = validation.rows()
    asked = scorable(rows)
    if not asked:
        return
    limit = answer_limit(module.data.encoder, list(asked.values()), settings.evaluation)

    def outputs() -> Outputs:
        answers = answer_on_all_ranks(module, list(asked.values()), limit)
        return Outputs(dict(zip(asked, answers, strict=True)), loss=np.zeros((len(rows), 2)))

    tuned = outputs()
    with module.network.model.disable_adapter():
        base = outputs()
    paired = PairedOutputs(rows, base, tuned, limit, settings.evaluation.chosen_score)
    paired = with_swapped_images(paired, lambda swapped: answer_on_all_ranks(module, swapped, limit))
    if module.trainer.is_global_zero:
        paired = with_constant(paired, module.data.splits[0], module.data.encoder.spec.tokenizer)
        report = build_report(paired, seen_validation_locations(module.data), taken=steps_taken(settings.model))
        show_answers(report, SHOWN_ANSWERS)
        show_scores(report)
        show_conclusion(report)


def _notes(module: FinetuneModule, recorder: RunRecorder, result_step: int) -> Iterator[str]:
    """Yield the closing remarks about early stopping and about the best step."""
    evaluation, best = module.settings.evaluation, recorder.best
    if evaluation.patience and module.global_step < module.data.total_steps:
        yield f"It stopped early: {evaluation.monitored} was no better in {counted(evaluation.patience, 'validation')}."
    if evaluation.monitored in best and best["step"] < module.global_step:
        score = formatted(evaluation.monitor, best[evaluation.monitored])
        yield f"The best {evaluation.monitored}, {score}, was at step {best['step']}."
        result, other = ("best", "last") if result_step == best["step"] else ("last", "best")
        choice = (
            "" if module.settings.checkpoint.disabled else f" For the {other} ones, add --checkpoint {other} below."
        )
        yield f"The result has the {result} weights.{choice}"
