"""Sends a run's metrics to the Trainer's loggers, whichever they are."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from vlm_finetune.config.sharing import public_mix_names
from vlm_finetune.data.linked_rows import group_by_image
from vlm_finetune.data.media.thumbnails import thumbnail
from vlm_finetune.data.row import Row
from vlm_finetune.training.callbacks.efficiency import peak_memory_gb
from vlm_finetune.training.callbacks.scoring import ValidationAnswer, ValidationScores

if TYPE_CHECKING:
    from vlm_finetune.module import FinetuneModule

_TRAINING = ("loss", "lr", "vision_lr", "grad_norm", "epoch", "supervised_tokens")
_SPEED = ("rows_per_second", "tokens_per_second", "step_seconds", "data_wait_seconds")


class MetricLogger(Callback):
    """Logs the metrics under `train/`, `val/` and `perf/`, against the optimizer step."""

    def __init__(self, scores: ValidationScores) -> None:
        self._scores = scores

    def on_train_batch_end(self, trainer: Trainer, module: "FinetuneModule", *_: Any) -> None:  # type: ignore[override]
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if trainer.loggers and every and (trainer.global_step % every == 0 or trainer.should_stop):
            peak = peak_memory_gb(trainer.strategy.root_device)
            metrics = step_metrics(module.latest_metrics, module.objective_metrics)
            _log(trainer, metrics | ({"perf/peak_memory_gb": peak} if peak else {}))

    def on_validation_end(self, trainer: Trainer, module: "FinetuneModule") -> None:  # type: ignore[override]
        if trainer.sanity_checking or not trainer.is_global_zero:
            return
        _log(trainer, validation_metrics(module.latest_metrics, public_mix_names(module.settings.data)))
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                log_answers(logger, self._scores.answers, module.settings.wandb.table_rows, trainer.global_step)


def step_metrics(latest: Mapping[str, float], objective_metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the metrics of a training step under the names that loggers get."""
    metrics = {f"train/{name}": value for name, value in objective_metrics.items()}
    metrics |= {f"train/{name}": latest[name] for name in _TRAINING if name in latest}
    metrics |= {f"perf/{name}": latest[name] for name in _SPEED}
    metrics["perf/tokens_saved"] = 1 - latest["computed_tokens"] / latest["tokens"]
    if images := latest["images_encoded"] + latest["images_reused"]:
        metrics["perf/cache_hit_rate"] = latest["images_reused"] / images
    return metrics


def validation_metrics(latest: Mapping[str, float], dataset_names: Mapping[str, str]) -> dict[str, float]:
    """Return the metrics of a validation under the names that loggers get.

    The metrics of one dataset in a mix end in its name, which is replaced as `dataset_names` says.
    """
    metrics = {}
    for name, value in latest.items():
        if name.startswith("val_"):
            metric, slash, dataset = name.removeprefix("val_").rpartition("/")
            suffix = dataset_names.get(dataset, dataset) if slash else dataset
            metrics[f"val/{metric}{slash}{suffix}"] = value
    return metrics


def log_answers(logger: WandbLogger, answers: Sequence[ValidationAnswer], count: int, step: int) -> None:
    """Log a table of up to `count` validation rows, chosen so that they show as many different images as possible."""
    groups = group_by_image([answer.row for answer in answers])
    # Take the first row of every image, then the second row of every image, and so on.
    by_turns = sorted((turn, position) for group in groups for turn, position in enumerate(group))
    shown = [answers[position] for _, position in by_turns[:count]]
    lines = [
        (answer.row, [answer.row.question, answer.reference, answer.text, answer.is_right, answer.is_cut])
        for answer in shown
    ]
    log_table(logger, "val/answers", ["question", "reference", "answer", "exact_match", "cut"], lines, step)


def _log(trainer: Trainer, metrics: dict[str, float]) -> None:
    """Send metrics to every logger at the current step. Only rank 0 does so."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        logger.log_metrics(metrics, step=trainer.global_step)
        logger.save()


def log_table(
    logger: WandbLogger, name: str, columns: list[str], lines: Sequence[tuple[Row, list[Any]]], step: int
) -> None:
    """Log a table in which each line begins with the images of its row. Without lines, nothing is logged."""
    import wandb

    if not lines:
        return
    with getattr(logger, "surviving", nullcontext)():  # our W&B logger lets the run go on if W&B fails
        table = wandb.Table(columns=["images", *columns])
        for row, cells in lines:
            images = [wandb.Image(thumbnail(image), file_type="jpg") for image in row.images] or None
            table.add_data(images, *cells)
        logger.log_metrics({name: table}, step)
