"""Scores by generation during validation, and the early stop that a score can drive."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from vlm_finetune.config import Settings
from vlm_finetune.config.evaluation import EvaluationSettings, ScoreName
from vlm_finetune.data.encoding.replies import with_calls
from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.data.index.row_index import NO_IMAGE
from vlm_finetune.data.linked_rows import batches_by_image, positions_by_dataset
from vlm_finetune.data.row import Generation, Row
from vlm_finetune.data.sampler import random_state
from vlm_finetune.data.splits import Split
from vlm_finetune.engine.generation.generator import BATCHES_AT_ONCE, Generator, answer_limit
from vlm_finetune.metrics.answers import UNREADABLE_CALLS, score_answers, score_empty_answers
from vlm_finetune.metrics.references import references_of, scorable
from vlm_finetune.metrics.replies import reply_of
from vlm_finetune.metrics.tallies import FIELD, same_reply
from vlm_finetune.utils.ranks import gather
from vlm_finetune.utils.terminal import track

if TYPE_CHECKING:
    from vlm_finetune.module import FinetuneModule


def wants_scores(settings: Settings) -> bool:
    evaluation = settings.evaluation
    implied = bool(settings.wandb.project) or evaluation.monitor != "loss"
    return implied if evaluation.scores is None else evaluation.scores


def scored_rows(split: Split, settings: Settings) -> list[Row]:
    """The same rows at every validation. They are drawn by image, since a file's first rows are often alike."""
    rows: list[Row] = []
    for numbers in split.by_dataset():
        images = split.index.leading_images(numbers)
        distinct, subjects = np.unique(np.where(images == NO_IMAGE, -1 - numbers, images), return_inverse=True)
        order = np.argsort(random_state(settings.seed).permutation(len(distinct))[subjects], kind="stable")
        rows += map(split.index.row, numbers[order[: settings.evaluation.max_rows]])
    return list(scorable(rows).values())


def monitor_problems(monitor: str, rows: Sequence[Row], chat: ToolChatFormat) -> list[str]:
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
    """One answer, as a logger's table shows it."""

    row: Row
    text: str
    reference: str
    """The accepted answer that it matches, or else the trained one."""
    is_right: bool | None
    """None if it got no score."""
    is_cut: bool


def _validation_answer(row: Row, answer: Generation, is_right: bool | None) -> ValidationAnswer:
    reply, references = reply_of(answer), references_of(row)
    reference = next((each for each in references if same_reply(reply, each)), references[0])
    return ValidationAnswer(row, reply.shown, reference.shown, is_right, is_cut=not answer.finished)


class ValidationScores(Callback):
    """Every rank has all answers, and so the same scores."""

    def __init__(self) -> None:
        self.answers: list[ValidationAnswer] = []
        """Of the newest validation."""

    def on_validation_epoch_end(self, trainer: Trainer, module: "FinetuneModule") -> None:  # type: ignore[override]
        validation = module.data.splits[1]
        if trainer.sanity_checking or validation is None or not wants_scores(module.settings):
            return
        if not (rows := scored_rows(validation, module.settings)):
            return
        answers = answer_on_all_ranks(module, rows, answer_limit(module.data.encoder, rows, module.settings.evaluation))
        scores = score_answers(rows, dict(enumerate(answers)))
        self.answers = [
            _validation_answer(row, answers[place], scores.is_right(place) if place in scores.scored_rows else None)
            for place, row in enumerate(rows)
        ]
        module.latest_metrics["val_answers_cut"] = sum(not answer.finished for answer in answers)
        for name, value in scores.totals.items():
            module.latest_metrics[f"val_{name}"] = value
            if not name.startswith(FIELD):
                module.log(f"val_{name}", value, logger=False)  # for Lightning's own callbacks to monitor
        for dataset, places in positions_by_dataset(rows).items():
            own = score_answers(rows, {place: answers[place] for place in places}).totals
            own["answers_cut"] = sum(not answers[place].finished for place in places)
            module.latest_metrics |= {f"val_{name}/{dataset}": value for name, value in own.items()}


def answer_on_all_ranks(module: "FinetuneModule", rows: list[Row], limit: int) -> list[Generation]:
    """The ranks share the rows out, and each gets all answers back, with their tool calls parsed."""
    trainer, size = module.trainer, module.settings.evaluation.batch_size
    generator = Generator(module.network, module.parallelism.in_lockstep, size)
    ranks, own = trainer.world_size, dict[int, Generation]()
    batches = batches_by_image(rows, min(BATCHES_AT_ONCE * size, ceil(len(rows) / ranks)))
    shares = (batches + [[]] * (-len(batches) % ranks))[trainer.global_rank :: ranks]
    for places in track(shares, "Answering", len(shares)) if trainer.is_global_zero else shares:
        module.network.images.begin_step(None)
        answers = generator.generate([rows[place] for place in places], limit)
        own.update(zip(places, answers, strict=True))
    found = {place: answer for each in gather(own) for place, answer in each.items()}
    return [with_calls(module.data.encoder.chat, row, found[place]) for place, row in enumerate(rows)]


class ResumableEarlyStopping(EarlyStopping):
    """A run that stopped early stays stopped when it is resumed, unless it is given more patience."""

    def __init__(self, settings: EvaluationSettings) -> None:
        assert settings.patience
        super().__init__(
            settings.monitored, patience=settings.patience, mode=settings.mode, check_on_train_epoch_end=False
        )

    @property
    def state_key(self) -> str:
        return f"Patience{dict(monitor=self.monitor, mode=self.mode)}"  # noqa: C408  As checkpoints have it.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop |= self.wait_count >= self.patience
