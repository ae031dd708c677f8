"""Scoring by generation."""

from dataclasses import dataclass

from vlm_finetune.config.section import Section, setting


@dataclass(kw_only=True, slots=True)
class EvaluationSettings(Section):
    compare: bool = setting(False, "After training, score the base and the tuned model on the validation rows")
    max_new_tokens: int = setting(256, "The longest answer that is generated", minimum=1)
    batch_size: int = setting(16, "Rows that are generated together", minimum=1)
