"""Defines `Settings`, the root of all settings of a run."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from vlm_finetune.config.data import DataSettings
from vlm_finetune.config.evaluation import EfficiencySettings, EvaluationSettings
from vlm_finetune.config.integrations import HubSettings, NemoSettings, WandbSettings
from vlm_finetune.config.mix import mix_problems
from vlm_finetune.config.model import LoraSettings, ModelSettings
from vlm_finetune.config.objective import ObjectiveSettings
from vlm_finetune.config.section import NOTHING, RESUME, Section, setting
from vlm_finetune.config.training import (
    CheckpointSettings,
    FastSettings,
    OptimizerSettings,
    ScheduleSettings,
    TrainerSettings,
)
from vlm_finetune.utils.errors import raise_together


@dataclass(kw_only=True, slots=True)
class Settings(Section):
    """Contains all settings of a run, in sections.

    A setting's path, such as `lora.rank`, is its attribute path here.
    """

    output_dir: str | None = setting(
        None,
        "The folder that the run is written to; by default a new one under runs/",
        NOTHING,
        "--output-dir DIR",
        is_path=True,
    )
    seed: int = setting(
        0,
        "The seed for the order of the rows, the adapter's first weights and dropout",
        RESUME,
        "--seed",
        minimum=0,
        below=2**32,
    )
    chosen_by_rule: dict[str, Any] = setting(
        {}, "The values that a rule has chosen, by their settings' paths; a run fills this in", NOTHING
    )
    model: ModelSettings = field(default_factory=ModelSettings)
    lora: LoraSettings = field(default_factory=LoraSettings)
    data: DataSettings = field(default_factory=DataSettings)
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    schedule: ScheduleSettings = field(default_factory=ScheduleSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    fast: FastSettings = field(default_factory=FastSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    efficiency: EfficiencySettings = field(default_factory=EfficiencySettings)
    hub: HubSettings = field(default_factory=HubSettings)
    nemo: NemoSettings = field(default_factory=NemoSettings)

    @property
    def learning_rate(self) -> float:
        """Return the peak learning rate: --lr or a rule's value, or else the objective's cautious default."""
        if self.optimizer.lr is not None:
            return self.optimizer.lr
        return self.objective.needs.default_lr(self.model.full)

    @property
    def wants_best_weights(self) -> bool:
        """Return whether the run's result is the weights of its best validation, instead of those of its last step."""
        if self.checkpoint.result == "auto":
            return self.evaluation.monitor != "loss" or self.evaluation.patience is not None
        return self.checkpoint.result == "best"

    @property
    def has_user_code(self) -> bool:
        """Return whether any setting, such as `data.transform`, is set to the user's own code."""
        return any(declared.about.is_code and attrgetter(path)(self) is not None for path, declared in DECLARED.items())

    def conflicts(self) -> Iterator[str]:
        """Yield the conflicts that apply on every machine. `commands.train.failures` checks this machine."""
        yield from Section.conflicts(self)
        yield from mix_problems(self.data)
        model, trainer = self.model, self.trainer
        strategy = f"--strategy {trainer.strategy}"
        if model.use_8bit and trainer.shards:
            yield f"--use-8bit weights cannot be sharded by {strategy}. Use --strategy ddp, or --use-4bit with fsdp2."
        if model.use_4bit and trainer.strategy == "deepspeed":
            yield f"--use-4bit weights cannot be sharded by {strategy}. Use --strategy fsdp2."
        if trainer.shards and not self.optimizer.kind.works_on_shards:
            yield (
                f"The optimizer {self.optimizer.name} does not work with {strategy}. "
                "Use --strategy ddp, or --set optimizer.name=adamw."
            )
        if model.quantisation_flag and self.lora.extra.get("bias", "none") != "none":
            yield f"lora.bias trains biases that {model.quantisation_flag} keeps in the compute dtype. Keep one."
        init = str(self.lora.extra.get("init_lora_weights"))
        if model.quantisation_flag and init.startswith(("pissa", "olora")):
            yield f"lora.init_lora_weights={init} rewrites weights that {model.quantisation_flag} rounds. Keep one."
        if model.train_vision_layers and self.lora.modules:
            yield "lora.modules and --train-vision-layers both choose the adapter's layers. Keep one."
        if not self.objective.needs.is_supervised and self.data.train_on == "all":
            yield f"{self.objective.label} trains on answers alone. Drop --train-on all."
        if self.schedule.factory is not None and self.nemo.schedule:
            yield "schedule.factory and nemo.schedule both give the learning-rate schedule. Keep one."
        if model.device_map and (trainer.strategy != "auto" or trainer.world_size > 1):
            yield (
                "model.device_map=auto splits one model over all GPUs in one process. "
                "Drop --strategy, --devices and --num-nodes, or set model.device_map=none."
            )

    def validate(self) -> None:
        """Raise one `UserError` that lists all that is wrong."""
        raise_together(self.value_problems())
        raise_together(self.conflicts())


DECLARED = {declared.path: declared for declared in Settings.all_declared()}
"""The declaration of every setting, by its path."""
