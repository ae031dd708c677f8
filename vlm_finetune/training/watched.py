"""What a callback sees of the module."""

from typing import Any, Protocol

from lightning import Trainer

from vlm_finetune.config import Settings
from vlm_finetune.data.datamodule import FinetuneDataModule
from vlm_finetune.fast.network import Network
from vlm_finetune.training.parallelism import Parallelism


class Watched(Protocol):
    settings: Settings
    network: Network
    parallelism: Parallelism
    figures: dict[str, float]
    log: Any

    @property
    def trainer(self) -> Trainer: ...

    @property
    def data(self) -> FinetuneDataModule: ...
