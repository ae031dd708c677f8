"""Reads a record in the way that the objective needs: with an answer, with a pair of answers, or as a prompt."""

import json
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

from vlm_finetune.config.data import DataSettings
from vlm_finetune.config.objective import ObjectiveSettings
from vlm_finetune.data.layouts import Reading, read_example
from vlm_finetune.data.layouts.cells import Agree, Cells
from vlm_finetune.data.layouts.preference import PairKeys, pair_keys, read_pair
from vlm_finetune.data.row import BadRow, Row
from vlm_finetune.data.sources import exact_json

_SOLUTIONS = ("solution", "ground_truth")


@dataclass(frozen=True)
class RowRequirements:
    """Says what the objective and its rewards need from every row."""

    row_kind: Literal["answer", "pair", "prompt"] = "answer"
    """Whether the objective learns from one answer, from a chosen and a rejected answer, or from a prompt alone."""
    needs_answer: bool = True
    """False where the model generates its answers and no reward compares them with a reference answer."""
    keeps_columns: bool = False
    """Whether a row keeps its record's columns, which a user's reward function or objective reads."""
    reasoning: bool = False
    """Whether a thinking model reasons before it generates an answer in training."""
    is_strict: bool = True
    """False for rows that are only answered or scored. Such rows may be pairs or not, under any objective."""
    label: str = "--objective sft"
    """How error messages name the objective."""

    @classmethod
    def of(cls, settings: ObjectiveSettings) -> Self:
        """Return the requirements of a run with these objective settings."""
        rewards = settings.named_rewards
        compares_answers = any(not reward.is_code and reward.name != "json_valid" for reward in rewards)
        return cls(
            row_kind=settings.needs.row_kind,
            needs_answer=compares_answers or not (rewards or settings.needs.generates),
            keeps_columns=settings.needs.reads_columns or any(reward.is_code for reward in rewards),
            reasoning=settings.reasoning,
            label=settings.label,
        )

    def read(self, fields: dict[str, Any], settings: DataSettings, for_training: bool, agree: Agree) -> Reading:
        """Read one record's fields as a row. Raise BadRow if the objective cannot learn from that row."""
        read = partial(read_example, for_training=for_training, agree=agree)
        takes_one_side = settings.answer_column and self.row_kind != "pair"
        keys = None if takes_one_side else pair_keys(fields, settings)
        if self.is_strict and for_training:
            self._require_row_kind(fields, keys)
        reading = read_pair(fields, keys, settings, read) if keys else read(fields, settings)
        if self.row_kind == "prompt":
            solution = Cells(fields, settings).filled(_SOLUTIONS) if reading.row.answer is None else None
            if solution:
                reading = read(fields, replace(settings, answer_column=solution))
            reading = replace(reading, row=self._as_prompt(reading.row))
        if not self.keeps_columns:
            return reading
        columns = json.loads(exact_json.dump(_without_files(fields)))
        unread = tuple(key for key in reading.ignored if key not in fields)
        return replace(
            reading, row=replace(reading.row, columns=columns), columns=(*fields,), ignored=unread, unread={}
        )

    def _require_row_kind(self, fields: dict[str, Any], keys: PairKeys | None) -> None:
        """Raise BadRow if the record is a pair and the objective takes no pairs, or the other way round."""
        if keys and self.row_kind != "pair":
            rejected = keys.rejected or keys.rejected_images
            alone = f"--answer-column {keys.chosen}" if keys.chosen else f"--ignore-keys {rejected}"
            raise BadRow(
                f"it has {rejected}, and {self.label} cannot learn from a rejected answer. "
                f"Pass --objective dpo, or {alone} to use the better answer alone."
            )
        if not keys and self.row_kind == "pair":
            raise BadRow(
                f"it has no rejected answer (its columns: {', '.join(fields)[:300]}), "
                f"which {self.label} needs. "
                "Name the columns chosen and rejected, or pass --answer-column and --rejected-column."
            )

    def _as_prompt(self, row: Row) -> Row:
        """Mark the row's earlier answers as context, since only the closing answer is a reference for rewards."""
        if row.turns[0].role == "document":
            raise BadRow(f"it is plain text, and {self.label} needs a question. Pass --question-column.")
        return row.with_context(len(row.prompt))


def _without_files(value: Any) -> Any:
    """Return the value with None in place of each embedded file."""
    if isinstance(value, dict):
        return {name: _without_files(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_files, value))
    is_file = isinstance(value, bytes) or (isinstance(value, str) and value.startswith("data:image/"))
    return None if is_file else value
