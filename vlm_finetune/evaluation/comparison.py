"""The base and the tuned model on the same rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from vlm_finetune.config.evaluation import EvaluationSettings
from vlm_finetune.data.batching.splits import Split
from vlm_finetune.data.row import Row
from vlm_finetune.data.subjects import batches_by_subject, by_subject
from vlm_finetune.forward.network import Network
from vlm_finetune.generation.generator import Generation, Generator, answer_limit
from vlm_finetune.scores.references import scorable
from vlm_finetune.scores.tallies import Tally
from vlm_finetune.terminal import ProgressBar


@dataclass(frozen=True)
class BaseAndTuned:
    tuned: Network
    base: Network | None = None
    """None where the base model is the tuned one with its adapter switched off."""
    share_features: bool = True
    """False where the vision side was trained."""

    @contextmanager
    def base_network(self) -> Iterator[Network]:
        if self.base is not None:
            yield self.base
        else:
            with self.tuned.model.disable_adapter():
                yield self.tuned


@dataclass(frozen=True)
class Outputs:
    """One model's."""

    answers: dict[int, Generation]
    """By the place of the row. One that has no reference to compare with has none."""
    loss: Tally
    """The loss of rows that shared a pass stands at the first of them. They share a subject."""


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]
    base: Outputs
    tuned: Outputs
    max_new_tokens: int

    def answered(self) -> list[tuple[Row, Generation, Generation]]:
        """Each row as it was asked, with the base and the tuned model's answer."""
        asked = scorable(self.rows)
        return [(row, self.base.answers[place], self.tuned.answers[place]) for place, row in asked.items()]


def compare(models: BaseAndTuned, split: Split, settings: EvaluationSettings) -> Comparison:
    """Both models finish with a batch's images before the next batch, so that each image is encoded once."""
    rows, lengths = split.rows(), split.index.facts["tokens"][split.numbers].tolist()
    asked = scorable(rows)
    limit = answer_limit(models.tuned.encoder, list(asked.values()), settings)
    base, tuned = (Outputs({}, np.zeros((len(rows), 2))) for _ in range(2))

    def run(network: Network, places: list[int], outputs: Outputs) -> None:
        own = {place: asked[place] for place in places if place in asked}
        outputs.answers.update(zip(own, Generator(network).generate(list(own.values()), limit), strict=True))
        for group in by_subject([rows[place] for place in places]):
            members = [places[number] for number in group]
            outputs.loss[members[0]] = _loss(network, [(rows[place], lengths[place]) for place in members])

    with ProgressBar("Answering", len(rows)) as bar:
        for places in batches_by_subject(rows, settings.batch_size):
            models.tuned.images.begin_step(None)  # once stored, an image is not even decoded for its other passes
            run(models.tuned, places, tuned)
            with models.base_network() as network:
                if not models.share_features:
                    network.images.begin_step(None)
                run(network, places, base)
            bar.advance(len(places))
    return Comparison(rows, base, tuned, limit)


def _loss(network: Network, rows: Sequence[tuple[Row, int]]) -> tuple[float, float]:
    """The summed loss of rows, each cut to its length as in training, and the number of tokens that carry it."""
    batch = network.collator()([network.encoder.encode(row).head(length) for row, length in rows])
    with torch.no_grad(), network.evaluating(), network.passes():
        return -network(batch).sum().item(), sum(batch.labels.sizes)
