"""Defines the callback that shows the answers that GRPO samples, and warns when they teach nothing."""

from collections import deque
from statistics import fmean
from typing import TYPE_CHECKING, Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from vlm_finetune.data.row import Row
from vlm_finetune.metrics.display import CUT_MARK
from vlm_finetune.training.callbacks.loggers import log_table
from vlm_finetune.utils.terminal import say, visible, warn

if TYPE_CHECKING:
    from vlm_finetune.module import FinetuneModule
    from vlm_finetune.training.objectives.grpo import AnswerGroup, Grpo

SHOWINGS = 10
"""About how many times in a run answers are shown."""
WATCHED_GROUPS = 32
NEARLY_ALL = 0.9
_SHOWN_CHARACTERS = 160


class DrawnAnswers(Callback):
    """Shows sampled answers on rank 0, and warns once if nearly all recent groups had equal rewards."""

    def __init__(self, objective: "Grpo") -> None:
        self._objective = objective
        self._recent: deque[AnswerGroup] = deque(maxlen=WATCHED_GROUPS)
        self._warned = False

    def on_train_batch_end(self, trainer: Trainer, module: "FinetuneModule", *_: Any) -> None:  # type: ignore[override]
        if not trainer.is_global_zero:
            return
        step, total = trainer.global_step, module.data.total_steps
        self._recent.extend(self._objective.groups)
        if step in (1, total) or step % max(total // SHOWINGS, 1) == 0:
            self._show_answers(trainer, module)
        if not self._warned and (len(self._recent) == WATCHED_GROUPS or step == total):
            self._warn_about_equal_rewards()

    def _show_answers(self, trainer: Trainer, module: "FinetuneModule") -> None:
        """Print one group of the newest step, and send a table to W&B. Groups whose rewards differ come first."""
        step = trainer.global_step
        index, numbers = module.data.splits[0].index, module.data.sampler.rows_of(step - 1)
        groups = sorted(self._objective.groups, key=lambda group: group.has_equal_rewards)
        shown = [(index.row(numbers[group.position]), group) for group in groups]
        _print_group(step, *shown[0])
        lines = [
            (row, [row.question, row.answer, answer.text, reward, not answer.finished])
            for row, group in shown
            for answer, reward in zip(group.answers, group.totals, strict=True)
        ]
        columns = ["question", "reference", "answer", "reward", "cut"]
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                log_table(logger, "train/answers", columns, lines[: module.settings.wandb.table_rows], step)

    def _warn_about_equal_rewards(self) -> None:
        share = fmean(group.has_equal_rewards for group in self._recent)
        if share >= NEARLY_ALL:
            self._warned = True
            warn(
                f"In {share:.0%} of the last {len(self._recent)} groups all answers had the same reward, and such a "
                f"group teaches nothing. {self._advice()}"
            )

    def _advice(self) -> str:
        """Return the likely cause of the equal rewards, and what to do about it."""
        cut_share = fmean(not answer.finished for group in self._recent for answer in group.answers)
        if cut_share > 0.5:
            return f"The token limit cut {cut_share:.0%} of the answers. Raise --max-new-tokens."
        if fmean(len({answer.text for answer in group.answers}) == 1 for group in self._recent) > 0.5:
            return "The answers are the same too. Unless they are right already, raise --temperature."
        return "Give partial credit, as --reward chrf does, or start from a supervised run with --init-from."


def _print_group(step: int, row: Row, group: "AnswerGroup") -> None:
    """Print the best and the worst answer to one prompt."""
    rewarded = zip(group.totals, group.answers, strict=True)
    ranked = sorted(((reward, answer.text, answer.finished) for reward, answer in rewarded), reverse=True)
    say(f"Step {step}, {visible(row.location)}: {row.question[:_SHOWN_CHARACTERS]!r}", "dim")
    for reward, text, finished in dict.fromkeys([ranked[0], ranked[-1]]):
        mark = "" if finished else f" {CUT_MARK}"
        say(f"  reward {reward:.3f}: {text[:_SHOWN_CHARACTERS]!r}{mark}")
