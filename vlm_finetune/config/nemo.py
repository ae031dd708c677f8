"""NeMo's experiment manager and schedules, which need the `nemo` extra."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vlm_finetune.config.section import NOTHING, Section, setting


@dataclass(kw_only=True, slots=True)
class NemoSettings(Section):
    exp_manager: bool = setting(False, "Hand the run to NeMo's exp_manager", NOTHING)
    exp_dir: str = setting(
        "nemo_experiments", "Where experiment folders go, unless --output-dir is given", NOTHING, is_path=True
    )
    name: str = setting("default", "The experiment's name", NOTHING)
    resume_if_exists: bool = setting(True, "Keep one folder for the experiment, and continue the run in it", NOTHING)
    max_time_per_run: str | None = setting(None, "Save and leave after this long, as DD:HH:MM:SS", NOTHING)
    options: dict[str, Any] = setting(
        {}, "Other keys of exp_manager's config, such as create_tensorboard_logger", NOTHING
    )
    schedule: str | None = setting(
        None, "A NeMo learning-rate schedule, such as CosineAnnealing, in place of ours", NOTHING
    )
    schedule_options: dict[str, Any] = setting(
        {}, "That schedule's arguments, such as warmup_steps and min_lr", NOTHING
    )

    def conflicts(self) -> Iterator[str]:
        if (self.max_time_per_run or self.options) and not self.exp_manager:
            yield "nemo.max_time_per_run and nemo.options need --set nemo.exp_manager=true."
        if self.max_time_per_run and not re.fullmatch(r"\d+(:\d\d){3}", self.max_time_per_run):
            yield f"nemo.max_time_per_run must be DD:HH:MM:SS, such as 00:03:55:00, not {self.max_time_per_run!r}."
