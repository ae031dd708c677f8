"""Scores by generation during validation, and the early stop that a score can drive."""

from contextlib import nullcontext
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.strategies import DeepSpeedStrategy, ModelParallelStrategy

from vlm_finetune.config import Settings
from vlm_finetune.config.evaluation import EvaluationSettings
from vlm_finetune.data.conversation import Row
from vlm_finetune.data.index import NO_IMAGE
from vlm_finetune.data.sampling import random_state
from vlm_finetune.data.splits import Split
from vlm_finetune.data.steps import FILLER_ROW
from vlm_finetune.evaluation.answering import answer_limit, generation_calls
from vlm_finetune.evaluation.generation import generate_answers
from vlm_finetune.evaluation.scores import FIELD, ratio, tally_scores
from vlm_finetune.evaluation.subjects import batches_by_subject
from vlm_finetune.terminal import ProgressBar
from vlm_finetune.training.ranks import gather

if TYPE_CHECKING:
    from vlm_finetune.training.module import FinetuneModule


def wants_scores(settings: Settings) -> bool:
    evaluation = settings.evaluation
    implied = bool(settings.wandb.project) or evaluation.monitor != "loss"
    return implied if evaluation.scores is None else evaluation.scores


def is_sharded(trainer: Trainer) -> bool:
    return trainer.world_size > 1 and isinstance(trainer.strategy, ModelParallelStrategy | DeepSpeedStrategy)


def scored_rows(split: Split, settings: Settings) -> list[Row]:
    """The same rows at every validation. They are drawn by image, since a file's first rows are often alike."""
    images = split.index.leading_images(split.numbers)
    distinct, subjects = np.unique(np.where(images == NO_IMAGE, -1 - split.numbers, images), return_inverse=True)
    order = np.argsort(random_state(settings.seed).permutation(len(distinct))[subjects], kind="stable")
    rows = map(split.index.row, split.numbers[order[: settings.evaluation.max_rows]])
    return [row for row in rows if row.answer is not None]


class ValidationScores(Callback):
    """Every rank has all answers, and so the same scores."""

    def __init__(self) -> None:
        self.answered: list[tuple[Row, str]] = []
        """Of the newest validation."""

    def on_validation_epoch_end(self, trainer: Trainer, module: "FinetuneModule") -> None:  # type: ignore[override]
        validation = module.data.splits[1]
        if trainer.sanity_checking or validation is None or not wants_scores(module.settings):
            return
        if not (rows := scored_rows(validation, module.settings)):
            return
        answers = answer_on_all_ranks(module, rows, answer_limit(module.data.encoder, rows, module.settings.evaluation))
        self.answered = list(zip(rows, answers, strict=True))
        for name, tally in tally_scores(answers, [row.answer or "" for row in rows]).items():
            module.figures[f"val_{name}"] = ratio(tally)
            if not name.startswith(FIELD):
                module.log(f"val_{name}", ratio(tally), logger=False)  # for Lightning's own callbacks to monitor


def answer_on_all_ranks(module: "FinetuneModule", rows: list[Row], limit: int) -> list[str]:
    """The ranks share the rows out, and each gets all answers back."""
    found = {place: answer for own in gather(_answer_share(module, rows, limit)) for place, answer in own.items()}
    return [found[place] for place in range(len(rows))]


def _answer_share(module: "FinetuneModule", rows: list[Row], limit: int) -> dict[int, str]:
    trainer, network, settings = module.trainer, module.network, module.settings.evaluation
    ranks, in_lockstep = trainer.world_size, is_sharded(trainer)
    batches = batches_by_subject(rows, min(settings.batch_size, ceil(len(rows) / ranks)))
    calls = [
        ([batch[number] for number in numbers], own_limit)
        for batch in batches[trainer.global_rank :: ranks]
        for numbers, own_limit in generation_calls(network.encoder, [rows[place] for place in batch], limit)
    ]
    fillers = max(gather(len(calls))) - len(calls) if in_lockstep else 0
    answers: dict[int, str] = {}
    with ProgressBar("Answering", len(calls)) if trainer.is_global_zero else nullcontext() as bar:
        for places, own_limit in calls:
            network.images.begin_step(None)
            texts = generate_answers(network, [rows[place] for place in places], own_limit, synced=in_lockstep)
            answers.update(zip(places, texts, strict=True))
            if bar:
                bar.advance()
        for _ in range(fillers):
            generate_answers(network, [FILLER_ROW], 1, synced=True)
    return answers


class Patience(EarlyStopping):
    """A run that stopped early stays stopped when it is resumed, unless it is given more patience."""

    def __init__(self, settings: EvaluationSettings) -> None:
        assert settings.patience
        super().__init__(
            settings.monitored, patience=settings.patience, mode=settings.mode, check_on_train_epoch_end=False
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop |= self.wait_count >= self.patience
