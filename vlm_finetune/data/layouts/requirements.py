"""What a record must hold for the run's objective: an answer, a pair of answers, or only a prompt."""

import json
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

from vlm_finetune.config.data import DataSettings
from vlm_finetune.config.objective import ObjectiveSettings
from vlm_finetune.data.layouts import Reading, read_example
from vlm_finetune.data.layouts.cells import Agree, Cells
from vlm_finetune.data.layouts.preference import pair_keys, read_pair
from vlm_finetune.data.row import BadRow, Row
from vlm_finetune.data.sources import exact_json

_SOLUTIONS = ("solution", "ground_truth")


@dataclass(frozen=True)
class RowRequirements:
    objective: Literal["sft", "dpo", "grpo"] = "sft"
    needs_answer: bool = True
    keeps_columns: bool = False
    """For a reward function."""
    reasoning: bool = False
    is_strict: bool = True
    """False for rows that are only answered or scored, which may be pairs or not under any objective."""

    @classmethod
    def of(cls, settings: ObjectiveSettings) -> Self:
        rewards = settings.named_rewards
        compares = any(not reward.is_code and reward.name != "json_valid" for reward in rewards)
        runs_code = any(reward.is_code for reward in rewards)
        return cls(settings.name, compares or not (rewards or settings.name == "grpo"), runs_code, settings.reasoning)

    def read(self, fields: dict[str, Any], settings: DataSettings, for_training: bool, agree: Agree) -> Reading:
        read = partial(read_example, for_training=for_training, agree=agree)
        takes_one_side = settings.answer_column and self.objective != "dpo"
        keys, is_strict = None if takes_one_side else pair_keys(fields, settings), self.is_strict and for_training
        if is_strict and keys and self.objective != "dpo":
            rejected = keys.rejected or keys.rejected_images
            alone = f"--answer-column {keys.chosen}" if keys.chosen else f"--ignore-keys {rejected}"
            raise BadRow(
                f"it has {rejected}, and --objective {self.objective} cannot learn from a rejected answer. "
                f"Pass --objective dpo, or {alone} to use the better answer alone."
            )
        if is_strict and not keys and self.objective == "dpo":
            raise BadRow(
                f"it has no rejected answer (its columns: {', '.join(fields)[:300]}), which --objective dpo needs. "
                "Name the columns chosen and rejected, or pass --answer-column and --rejected-column."
            )
        reading = read_pair(fields, keys, settings, read) if keys else read(fields, settings)
        if self.objective == "grpo":
            if reading.row.answer is None and (key := Cells(fields, settings).filled(_SOLUTIONS)):
                reading = read(fields, replace(settings, answer_column=key))
            reading = replace(reading, row=_asking(reading.row))
        if not self.keeps_columns:
            return reading
        columns = json.loads(exact_json.dump(_without_files(fields)))
        unread = tuple(key for key in reading.ignored if key not in fields)
        return replace(reading, row=replace(reading.row, columns=columns), columns=(*fields,), ignored=unread)


def _asking(row: Row) -> Row:
    """Only a closing answer is a reference."""
    if row.turns[0].role == "document":
        raise BadRow("it is plain text, and --objective grpo needs a question. Pass --question-column.")
    return row.with_context(len(row.prompt))


def _without_files(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_files(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_files, value))
    return None if isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:image/")) else value
