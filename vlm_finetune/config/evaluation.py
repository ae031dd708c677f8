"""Declares the settings that say how a run is measured: by its validation, its generated answers and its speed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from vlm_finetune.config.section import INPUTS, NOTHING, PREDICTIONS, Section, setting

ScoreName = Literal[
    "loss",
    "exact_match",
    "vqa_accuracy",
    "anls",
    "cer",
    "wer",
    "chrf",
    "json_valid",
    "json_fields",
    "map50",
    "map50_95",
    "box_f1",
    "tool_name",
    "tool_arguments",
    "tool_choice",
]
LOWER_IS_BETTER = ("loss", "cer", "wer", "calibration_error")


@dataclass(kw_only=True, slots=True)
class EvaluationSettings(Section):
    """Contains the settings for generating and scoring answers, and for choosing the best checkpoint."""

    scores: bool | None = setting(
        None, "Generate and score answers at each validation; W&B and --monitor imply it", NOTHING, "--val-scores"
    )
    max_rows: int = setting(
        256, "The most validation rows that are answered and scored during training", NOTHING, minimum=1
    )
    monitor: ScoreName = setting("loss", "The validation score that picks the best checkpoint", NOTHING, "--monitor")
    patience: int | None = setting(
        None, "Stop after N validations in a row without a better --monitor score", NOTHING, "--patience", minimum=1
    )
    compare: bool = setting(False, "After training, score the base and the tuned model on the validation rows", NOTHING)
    max_new_tokens: int | None = setting(
        None,
        "The most tokens in a generated answer; by default a little more than the longest reference",
        PREDICTIONS,
        saved_as=("--max-new-tokens", "max_new_tokens"),
        minimum=1,
    )
    batch_size: int = setting(16, "How many answers are generated together", NOTHING, minimum=1)
    json_schema: str | dict[str, Any] | None = setting(
        None, "A JSON Schema that the answers of evaluate and predict must follow", INPUTS, is_path=True
    )
    confidence: bool = setting(False, "Give each answer of evaluate and predict a confidence, from 0 to 1", PREDICTIONS)

    @property
    def monitored(self) -> str:
        """Return the key of the --monitor score in `metrics.jsonl`."""
        return f"val_{self.monitor}"

    @property
    def chosen_score(self) -> str | None:
        """Return the --monitor score unless it is the loss. That score leads in a report."""
        return None if self.monitor == "loss" else self.monitor

    @property
    def mode(self) -> Literal["min", "max"]:
        """Return whether the best value of the --monitor score is the lowest or the highest."""
        return "min" if self.monitor in LOWER_IS_BETTER else "max"

    def conflicts(self) -> Iterator[str]:
        if self.scores is False and self.monitor != "loss":
            yield f"--monitor {self.monitor} needs the scores that evaluation.scores=false turns off. Keep one."


@dataclass(kw_only=True, slots=True)
class EfficiencySettings(Section):
    """Contains the settings of the report on speed and memory."""

    report: bool = setting(False, "Report the mean step time, the tokens per second and the peak memory", NOTHING)
    warmup_steps: int = setting(2, "How many steps at the start the report leaves out", NOTHING, minimum=0)
