"""The base and the tuned model on the same rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rich.table import Table

from vlm_finetune.config.evaluation import EvaluationSettings
from vlm_finetune.data.conversation import Row
from vlm_finetune.evaluation.generation import generate_answers
from vlm_finetune.fast.network import Network
from vlm_finetune.terminal import ProgressBar, console, say

SHOWN_ANSWERS = 8


@dataclass(frozen=True)
class Comparison:
    rows: Sequence[Row]
    base: list[str]
    tuned: list[str]

    def accuracy(self, answers: list[str]) -> float:
        hits = sum(_words(answer) == _words(row.answer or "") for answer, row in zip(answers, self.rows, strict=True))
        return hits / len(answers)


def compare(network: Network, rows: Sequence[Row], settings: EvaluationSettings) -> Comparison:
    base, tuned = [], []
    with ProgressBar("Answering", len(rows)) as bar:
        for start in range(0, len(rows), settings.batch_size):
            batch = rows[start : start + settings.batch_size]
            network.images.begin_step(())
            tuned += generate_answers(network, batch, settings.max_new_tokens)
            with network.model.disable_adapter():
                base += generate_answers(network, batch, settings.max_new_tokens)
            bar.advance(len(batch))
    return Comparison(rows, base, tuned)


def show_comparison(comparison: Comparison) -> None:
    table = Table("Question", "Reference", "Base model", "Tuned model")
    for row, base, tuned in list(zip(comparison.rows, comparison.base, comparison.tuned, strict=True))[:SHOWN_ANSWERS]:
        table.add_row(row.question, row.answer, base, tuned)
    console.print(table)
    base_score, tuned_score = comparison.accuracy(comparison.base), comparison.accuracy(comparison.tuned)
    say(f"Exact match on {len(comparison.rows)} unseen rows: base {base_score:.0%}, tuned {tuned_score:.0%}", "bold")


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
