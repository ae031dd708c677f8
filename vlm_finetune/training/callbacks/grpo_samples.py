"""Shows what GRPO draws, and warns when it has nothing to learn from."""

from collections import deque
from statistics import fmean
from typing import TYPE_CHECKING, Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from vlm_finetune.data.row import Row
from vlm_finetune.metrics.display import CUT_MARK
from vlm_finetune.training.callbacks.loggers import log_table
from vlm_finetune.training.objectives.grpo import Drawn, Grpo
from vlm_finetune.utils.terminal import say, visible, warn

if TYPE_CHECKING:
    from vlm_finetune.module import FinetuneModule

SHOWINGS = 10
WATCHED_GROUPS = 32
NEARLY_ALL = 0.9
_SHOWN_CHARACTERS = 160


class DrawnAnswers(Callback):
    """For rank 0 only."""

    def __init__(self) -> None:
        self._recent: deque[Drawn] = deque(maxlen=WATCHED_GROUPS)
        self._warned = False

    def on_train_batch_end(self, trainer: Trainer, module: "FinetuneModule", *_: Any) -> None:  # type: ignore[override]
        assert isinstance(module.objective, Grpo)
        step, total, groups = trainer.global_step, module.data.total_steps, module.objective.drawn
        self._recent.extend(groups)
        if step in (1, total) or step % max(total // SHOWINGS, 1) == 0:
            index, numbers = module.data.splits[0].index, module.data.sampler.rows_of(step - 1)
            shown = [(index.row(numbers[each.place]), each) for each in sorted(groups, key=lambda g: g.is_equal)]
            _show(step, *shown[0])
            for logger in (each for each in trainer.loggers if isinstance(each, WandbLogger)):
                lines = [
                    (row, [row.question, row.answer, answer.text, reward, not answer.finished])
                    for row, group in shown
                    for answer, reward in zip(group.answers, group.totals, strict=True)
                ]
                columns = ["question", "reference", "answer", "reward", "cut"]
                log_table(logger, "train/answers", columns, lines[: module.settings.wandb.table_rows], step)
        is_due = not self._warned and (len(self._recent) == WATCHED_GROUPS or step == total)
        if is_due and (equal := fmean(group.is_equal for group in self._recent)) >= NEARLY_ALL:
            self._warned = True
            warn(
                f"In {equal:.0%} of the last {len(self._recent)} groups all answers had the same reward, and such a "
                f"group teaches nothing. {self._cause()}"
            )

    def _cause(self) -> str:
        answers = [answer for group in self._recent for answer in group.answers]
        if (cut := fmean(not answer.finished for answer in answers)) > 0.5:
            return f"The token limit cut {cut:.0%} of the answers. Raise --max-new-tokens."
        if fmean(len({answer.text for answer in group.answers}) == 1 for group in self._recent) > 0.5:
            return "The answers are the same too. Unless they are right already, raise --temperature."
        return "Give partial credit, as --reward chrf does, or start from a supervised run with --init-from."


def _show(step: int, row: Row, group: Drawn) -> None:
    """Print the best and the worst answer to one prompt."""
    rewarded = zip(group.totals, group.answers, strict=True)
    ranked = sorted(((reward, answer.text, answer.finished) for reward, answer in rewarded), reverse=True)
    say(f"Step {step}, {visible(row.location)}: {row.question[:_SHOWN_CHARACTERS]!r}", "dim")
    for reward, text, finished in dict.fromkeys([ranked[0], ranked[-1]]):
        mark = "" if finished else f" {CUT_MARK}"
        say(f"  reward {reward:.3f}: {text[:_SHOWN_CHARACTERS]!r}{mark}")
