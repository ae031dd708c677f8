"""Weights & Biases."""

from collections.abc import Iterator
from dataclasses import dataclass

from vlm_finetune.config.section import NOTHING, Section, setting


@dataclass(kw_only=True, slots=True)
class WandbSettings(Section):
    project: str | None = setting(None, "Log the run to this W&B project", NOTHING, "--wandb-project NAME")
    entity: str | None = setting(None, "The W&B team or user; by default the login's", NOTHING)
    name: str | None = setting(
        None, "The run's name; by default made of the model, the devices and the strategy", NOTHING
    )
    tags: list[str] = setting([], "The run's tags", NOTHING)
    table_rows: int = setting(16, "Validation rows whose images and answers are uploaded", NOTHING, minimum=0)
    artifact: bool = setting(False, "Upload the result to W&B as a model artifact", NOTHING, "--wandb-artifact")

    def conflicts(self) -> Iterator[str]:
        if self.artifact and not self.project:
            yield "--wandb-artifact needs --wandb-project."
