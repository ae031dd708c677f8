"""Adds the loggers and callbacks that watch a run to the Trainer."""

from collections.abc import Iterator
from typing import Any

from lightning import Trainer

from vlm_finetune.commands.train.lost_ranks import RankWatch
from vlm_finetune.commands.train.provenance import ProvenanceWriter
from vlm_finetune.commands.train.wandb_run import join_wandb_run, open_wandb_run
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.metrics.detection import require_scorer
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.training.callbacks.efficiency import Efficiency
from vlm_finetune.training.callbacks.progress import Progress
from vlm_finetune.training.callbacks.scoring import ResumableEarlyStopping, monitor_problems, scored_rows, wants_scores
from vlm_finetune.utils.errors import raise_together


def attach_observers(
    trainer: Trainer, data: FinetuneDataModule, run: RunFolder, recipe: dict[str, Any], callers_wandb_run: Any
) -> None:
    """Add the loggers and callbacks that the settings ask for. Call this on every rank, before the weights load.

    Only on rank 0 is `run` certain to be the run's folder.
    """
    settings, callbacks = data.settings, trainer.callbacks  # type: ignore[attr-defined]
    raise_together(validation_problems(data))
    if "log_every_n_steps" not in settings.trainer.extra:
        trainer.log_every_n_steps = 1  # type: ignore[attr-defined]
    if trainer.is_global_zero:
        callbacks += [Progress(), RankWatch(), ProvenanceWriter(run, data)]
        if settings.wandb.project and callers_wandb_run is not None:
            trainer.loggers = [*trainer.loggers, join_wandb_run(callers_wandb_run, settings, run, recipe)]
        elif settings.wandb.project:
            trainer.loggers = [*trainer.loggers, open_wandb_run(settings, run, recipe)]
    if settings.efficiency.report:
        callbacks.append(Efficiency(settings.efficiency.warmup_steps))
    if settings.evaluation.patience:
        callbacks.append(ResumableEarlyStopping(settings.evaluation))


def validation_problems(data: FinetuneDataModule) -> Iterator[str]:
    """Yield a message for each setting about validation that the validation rows cannot serve."""
    evaluation, validation = data.settings.evaluation, data.splits[1]
    if validation is None:
        needing_rows = {
            "evaluation.compare": evaluation.compare,
            "--val-scores": evaluation.scores,
            "--monitor": evaluation.monitor != "loss",
            "--patience": evaluation.patience,
        }
        asked = [name for name, is_set in needing_rows.items() if is_set]
        if asked:
            yield f"{asked[0]} needs validation rows. Pass --val-fraction or --eval-dataset."
    elif evaluation.compare or wants_scores(data.settings):
        rows = scored_rows(validation, data.settings)
        require_scorer(rows)
        yield from monitor_problems(evaluation.monitor, rows, data.encoder.chat)
