"""The loggers and callbacks that watch a run without changing what it learns."""

from typing import Any

from lightning import Trainer

from vlm_finetune.data.datamodule import FinetuneDataModule
from vlm_finetune.errors import UserError
from vlm_finetune.training.run_folder import RunFolder
from vlm_finetune.training.sources import SourcesWriter


def attach_observers(trainer: Trainer, data: FinetuneDataModule, run: RunFolder, recipe: dict[str, Any]) -> None:
    """On every rank, before weights load. Only rank 0's `run` is certain to be the run's folder."""
    if data.settings.evaluation.compare and data.splits[1] is None:
        raise UserError("evaluation.compare needs validation rows. Pass --val-fraction or --eval-dataset.")
    if trainer.is_global_zero:
        trainer.callbacks.append(SourcesWriter(run, data))  # type: ignore[attr-defined]
