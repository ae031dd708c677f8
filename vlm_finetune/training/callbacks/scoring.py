"""Callbacks that score generated answers during validation, and stop training when a score no longer improves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from vlm_finetune.config import Settings
from vlm_finetune.config.evaluation import EvaluationSettings, ScoreName
from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.data.index.row_index import NO_IMAGE
from vlm_finetune.data.linked_rows import positions_by_dataset
from vlm_finetune.data.row import Generation, Row
from vlm_finetune.data.sampler import random_state
from vlm_finetune.data.splits import Split
from vlm_finetune.engine.generation.answerer import answer_rows
from vlm_finetune.engine.generation.generator import Sampling, answer_limit
from vlm_finetune.engine.generation.network_answerer import NetworkAnswerer, Postprocessor
from vlm_finetune.metrics.references import references_of, reply_of, scorable
from vlm_finetune.metrics.score import UNREADABLE_CALLS, same_reply, score_answers, score_empty_answers
from vlm_finetune.metrics.tallies import FIELD

if TYPE_CHECKING:
    from vlm_finetune.module import FinetuneModule


def wants_scores(settings: Settings) -> bool:
    """Return True if validation generates answers. By default it does so for W&B, or when --monitor needs a score."""
    if settings.data.collate_fn is not None:
        return False  # the user's collator builds the prompts, so we cannot know them
    evaluation = settings.evaluation
    implied = bool(settings.wandb.project) or evaluation.monitor != "loss"
    return implied if evaluation.scores is None else evaluation.scores


def scored_rows(split: Split, settings: Settings) -> list[Row]:
    """Return the validation rows that get an answer. They are the same at every validation.

    The rows are drawn by image from each dataset, because the first rows of a file are often alike.
    """
    rows: list[Row] = []
    for numbers in split.by_dataset():
        images = split.index.leading_images(numbers)
        keys = np.where(images == NO_IMAGE, -1 - numbers, images)  # a row without an image is a group of its own
        groups, group_of_row = np.unique(keys, return_inverse=True)
        shuffled_groups = random_state(settings.seed).permutation(len(groups))
        order = np.argsort(shuffled_groups[group_of_row], kind="stable")
        rows += map(split.index.row, numbers[order[: settings.evaluation.max_rows]])
    return list(scorable(rows).values())


def monitor_problems(monitor: str, rows: Sequence[Row], chat: ToolChatFormat | None) -> list[str]:
    """Return what is wrong with --monitor on these validation rows."""
    if monitor == "loss":
        return []
    scores = score_empty_answers(rows, chat)
    if scores.unreadable:
        return [f"--monitor {monitor} would leave out the validation rows that need a call. {UNREADABLE_CALLS}"]
    if monitor in scores.totals:
        return []
    others = ", ".join(name for name in get_args(ScoreName) if name == "loss" or name in scores.totals)
    return [f"--monitor {monitor} does not apply to the validation answers. Choose from: {others}."]


@dataclass(frozen=True)
class ValidationAnswer:
    """Represents one validation answer, as a logger's table shows it."""

    row: Row
    text: str
    reference: str
    """The accepted answer that the text matches, or else the trained answer."""
    is_right: bool | None
    """None if the answer got no score."""
    is_cut: bool


def _validation_answer(row: Row, answer: Generation, is_right: bool | None) -> ValidationAnswer:
    """Put an answer beside the reference that it matches, or else beside the trained reference."""
    reply, references = reply_of(answer), references_of(row)
    reference = next((accepted for accepted in references if same_reply(reply, accepted)), references[0])
    return ValidationAnswer(row, reply.shown, reference.shown, is_right, is_cut=not answer.finished)


class ValidationScores(Callback):
    """Generates answers after each validation, and records their scores as `val_*` metrics.

    Every rank gets all answers, so every rank computes the same scores.
    """

    def __init__(self) -> None:
        self.answers: list[ValidationAnswer] = []
        """The answers of the latest validation."""

    def on_validation_epoch_end(self, trainer: Trainer, module: "FinetuneModule") -> None:  # type: ignore[override]
        validation = module.data.splits[1]
        if trainer.sanity_checking or validation is None or not wants_scores(module.settings):
            return
        rows = scored_rows(validation, module.settings)
        if not rows:
            return
        answers = answer_on_all_ranks(module, rows, answer_limit(module.data.encoder, rows, module.settings.evaluation))
        scores = score_answers(rows, dict(enumerate(answers)))
        self.answers = [
            _validation_answer(
                row, answers[position], scores.is_right(position) if position in scores.scored_rows else None
            )
            for position, row in enumerate(rows)
        ]
        module.latest_metrics["val_answers_cut"] = sum(not answer.finished for answer in answers)
        for name, value in scores.totals.items():
            module.latest_metrics[f"val_{name}"] = value
            if not name.startswith(FIELD):
                module.log(f"val_{name}", value, logger=False)  # for Lightning's own callbacks to monitor
        for dataset, positions in positions_by_dataset(rows).items():
            totals = score_answers(rows, {position: answers[position] for position in positions}).totals
            totals["answers_cut"] = sum(not answers[position].finished for position in positions)
            module.latest_metrics |= {f"val_{name}/{dataset}": value for name, value in totals.items()}


def answer_on_all_ranks(module: "FinetuneModule", rows: list[Row], limit: int) -> list[Generation]:
    """Answer the rows with the model that is being trained. The ranks share the work, and each gets all answers."""
    trainer, network = module.trainer, module.network
    batch_size = module.settings.evaluation.batch_size
    answerer = NetworkAnswerer(
        network, batch_size, Postprocessor(network.encoder), in_lockstep=module.parallelism.in_lockstep
    )
    return answer_rows(
        answerer, rows, Sampling(limit), batch_size, rank=trainer.global_rank, world_size=trainer.world_size
    )


class ResumableEarlyStopping(EarlyStopping):
    """Stops a run early. A stopped run stays stopped when it is resumed, unless it gets more patience."""

    def __init__(self, settings: EvaluationSettings) -> None:
        assert settings.patience
        super().__init__(
            settings.monitored, patience=settings.patience, mode=settings.mode, check_on_train_epoch_end=False
        )

    @property
    def state_key(self) -> str:
        """Return the key under which checkpoints store this callback's state. Saved runs depend on it."""
        return f"Patience{dict(monitor=self.monitor, mode=self.mode)}"  # noqa: C408

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the saved state, but keep the patience that the user has given now."""
        super().load_state_dict(state_dict | {"patience": self.patience})

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Stop at once if the resumed run had already used up its patience."""
        trainer.should_stop |= self.wait_count >= self.patience
