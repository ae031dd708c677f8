"""Scoring by generation, and what a run's validation is judged by."""

from dataclasses import dataclass
from typing import Literal

from vlm_finetune.config.section import Section, setting

ScoreName = Literal["loss", "exact_match", "anls", "cer", "chrf", "json_valid", "json_fields"]
LOWER_IS_BETTER = ("loss", "cer")


@dataclass(kw_only=True, slots=True)
class EvaluationSettings(Section):
    compare: bool = setting(False, "After training, score the base and the tuned model on the validation rows")
    max_new_tokens: int | None = setting(
        None, "The longest answer that is generated; by default a margin over the longest reference", minimum=1
    )
    batch_size: int = setting(16, "Rows that are generated together", minimum=1)
