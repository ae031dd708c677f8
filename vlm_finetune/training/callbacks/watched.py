"""What a callback sees of the module."""

from typing import Protocol

from lightning import Trainer
from torch import nn

from vlm_finetune.config import Settings
from vlm_finetune.datamodule import FinetuneDataModule
from vlm_finetune.engine.network import Network
from vlm_finetune.training.distributed.parallelism import Parallelism
from vlm_finetune.training.objectives.base import Objective


class Watched(Protocol):
    settings: Settings
    network: Network
    objective: Objective
    parallelism: Parallelism
    figures: dict[str, float]
    objective_metrics: dict[str, float]
    stop_signal: int
    agreed_stop_signal: int
    agreed_seconds: float

    def log(self, name: str, value: float, *, logger: bool) -> None: ...

    def trainable(self) -> dict[str, nn.Parameter]: ...

    @property
    def trainer(self) -> Trainer: ...

    @property
    def data(self) -> FinetuneDataModule: ...
