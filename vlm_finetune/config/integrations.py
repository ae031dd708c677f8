"""Declares the settings for Weights & Biases, the Hugging Face Hub and NeMo."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vlm_finetune.config.section import NOTHING, Section, setting

DEFAULT_WANDB_PROJECT = "uncategorized"
"""The project in which W&B puts a run that names none."""


@dataclass(kw_only=True, slots=True)
class WandbSettings(Section):
    """Contains the settings for logging to Weights & Biases."""

    project: str | None = setting(None, "Log the run to this W&B project", NOTHING, "--wandb-project NAME")
    entity: str | None = setting(None, "The W&B team or user; by default the one that is logged in", NOTHING)
    name: str | None = setting(
        None, "The name of the W&B run; by default it is made of the model, the devices and the strategy", NOTHING
    )
    group: str | None = setting(None, "The W&B group of the run; `tune` puts all its trials into one", NOTHING)
    tags: list[str] = setting([], "The tags of the W&B run", NOTHING)
    table_rows: int = setting(
        0,
        "Send W&B the prompt, and this many rows with their images and answers at each validation",
        NOTHING,
        "--wandb-rows N",
        minimum=0,
    )
    artifact: bool = setting(False, "Upload the result to W&B as a model artifact", NOTHING, "--wandb-artifact")

    def conflicts(self) -> Iterator[str]:
        if self.artifact and not self.project:
            yield "--wandb-artifact needs --wandb-project."


@dataclass(kw_only=True, slots=True)
class HubSettings(Section):
    """Contains the settings for uploading the result to the Hugging Face Hub."""

    repo: str | None = setting(None, "Upload the result to this Hub repository", NOTHING, "--push-to-hub REPO")
    private: bool = setting(True, "Keep the Hub repository private", NOTHING)
    card_prompt: bool = setting(False, "Show the prompt and the tools in the model card of the result", NOTHING)


@dataclass(kw_only=True, slots=True)
class NemoSettings(Section):
    """Contains the settings for NeMo's experiment manager and schedules, which need the `nemo` extra."""

    exp_manager: bool = setting(False, "Let NeMo's exp_manager manage the run", NOTHING)
    exp_dir: str = setting(
        "nemo_experiments", "The folder for NeMo's experiments, unless --output-dir is given", NOTHING, is_path=True
    )
    name: str = setting("default", "The name of the NeMo experiment", NOTHING)
    resume_if_exists: bool = setting(True, "Keep one folder for the experiment, and continue the run in it", NOTHING)
    max_time_per_run: str | None = setting(
        None, "Save a checkpoint and stop after this long, given as DD:HH:MM:SS", NOTHING
    )
    options: dict[str, Any] = setting(
        {}, "Further keys of exp_manager's config, such as create_tensorboard_logger", NOTHING
    )
    schedule: str | None = setting(
        None, "A learning-rate schedule of NeMo's, such as CosineAnnealing, to use in place of schedule.name", NOTHING
    )
    schedule_options: dict[str, Any] = setting(
        {}, "The arguments of nemo.schedule, such as warmup_steps and min_lr", NOTHING
    )

    def conflicts(self) -> Iterator[str]:
        if (self.max_time_per_run or self.options) and not self.exp_manager:
            yield "nemo.max_time_per_run and nemo.options need --set nemo.exp_manager=true."
        if self.max_time_per_run and not re.fullmatch(r"\d+(:\d\d){3}", self.max_time_per_run):
            yield f"nemo.max_time_per_run must be DD:HH:MM:SS, such as 00:03:55:00, not {self.max_time_per_run!r}."
