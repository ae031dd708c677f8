"""Everything that describes a run."""

from dataclasses import dataclass, field

from vlm_finetune.config.data import DataSettings
from vlm_finetune.config.evaluation import EvaluationSettings
from vlm_finetune.config.fast import FastSettings
from vlm_finetune.config.model import LoraSettings, ModelSettings
from vlm_finetune.config.section import Section, setting
from vlm_finetune.config.training import CheckpointSettings, OptimizerSettings, ScheduleSettings, TrainerSettings
from vlm_finetune.config.wandb import WandbSettings
from vlm_finetune.errors import raise_together

LORA_LEARNING_RATE = 2e-4


@dataclass(kw_only=True, slots=True)
class Settings(Section):
    output_dir: str | None = setting(
        None, "The run folder; by default a new one under runs/", flag="--output-dir", metavar="DIR"
    )
    seed: int = setting(0, "Seeds the row order, the adapter and dropout", flag="--seed", minimum=0, below=2**32)
    model: ModelSettings = field(default_factory=ModelSettings)
    lora: LoraSettings = field(default_factory=LoraSettings)
    data: DataSettings = field(default_factory=DataSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    fast: FastSettings = field(default_factory=FastSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)

    @property
    def learning_rate(self) -> float:
        return LORA_LEARNING_RATE if self.optimizer.lr is None else self.optimizer.lr

    def validate(self) -> None:
        """Raise one `UserError` that lists all that is wrong."""
        raise_together(self.value_problems())
        raise_together(self.conflicts())
