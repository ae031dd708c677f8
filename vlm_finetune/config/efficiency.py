"""The efficiency report."""

from dataclasses import dataclass

from vlm_finetune.config.section import NOTHING, Section, setting


@dataclass(kw_only=True, slots=True)
class EfficiencySettings(Section):
    report: bool = setting(False, "Report mean step time, tokens a second and peak memory", NOTHING)
    warmup_steps: int = setting(2, "First steps that the report leaves out", NOTHING, minimum=0)
