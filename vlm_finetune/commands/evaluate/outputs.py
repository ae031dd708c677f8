"""What one model makes of the rows: its answers, and how likely it finds theirs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from vlm_finetune.config import Settings
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.encoding.replies import with_calls
from vlm_finetune.data.linked_rows import batches_by_image
from vlm_finetune.data.row import Row
from vlm_finetune.data.splits import Split
from vlm_finetune.engine.generation.generator import BATCHES_AT_ONCE, Generator, Sampling
from vlm_finetune.engine.generation.schema import load_schema
from vlm_finetune.engine.network import Network
from vlm_finetune.metrics.detection import require_scorer
from vlm_finetune.metrics.outputs import Outputs
from vlm_finetune.metrics.references import scorable
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import ProgressBar


class Questions:
    """The rows, as one run reads them."""

    def __init__(self, split: Split, settings: Settings, has_rewards: bool = False) -> None:
        self.rows, self.settings, self._split = split.rows(), settings.evaluation, split
        if settings.objective.needs.generates and not self.settings.max_new_tokens:  # its answers are its own
            self.settings = replace(self.settings, max_new_tokens=settings.objective.max_new_tokens)
        self._labels = split.index.facts["labels"][split.numbers]
        self._has_rewards = has_rewards
        if not has_rewards and not self._labels.any():
            raise UserError("The rows have no answers to score against. Add them, or name a --reward.")
        require_scorer(self.asked.values())
        self.schema = None if self.settings.json_schema is None else load_schema(self.settings.json_schema)

    @cached_property
    def asked(self) -> dict[int, Row]:
        return scorable(self.rows)

    @cached_property
    def to_answer(self) -> dict[int, Row]:
        """By place, the rows that get an answer. Plain text only has a loss, unless there is a reward."""
        return {
            place: self.asked.get(place, row)
            for place, row in enumerate(self.rows)
            if self._has_rewards or place in self.asked or not self._labels[place]
        }

    def references(self, places: Sequence[int], encoder: RowEncoder) -> dict[int, list[EncodedRow]]:
        """As training would take them. A pair has two, and a prompt alone has none."""
        index, numbers = self._split.index, self._split.numbers
        return {place: index.sequences(numbers[place], encoder) for place in places if self._labels[place]}

    def portions(self) -> list[list[int]]:
        """Places. The features of one portion's images are in memory together."""
        return batches_by_image(self.rows, BATCHES_AT_ONCE * self.settings.batch_size)


class Answerer:
    """Fills one model's `outputs`, a portion at a time."""

    def __init__(self, network: Network, questions: Questions, limit: int, bar: ProgressBar) -> None:
        """`bar` counts the finished answers. It hears of every token, so that it can report during long answers."""
        self._network, self._questions = network, questions
        self._generator = Generator(network, batch_size=questions.settings.batch_size, on_token=bar.advance)
        self._sampling = Sampling(limit, schema=questions.schema)
        self.outputs = Outputs({}, np.zeros((len(questions.rows), 2)))

    def answer(self, places: Sequence[int]) -> None:
        encoder, questions = self._network.encoder, self._questions
        sides = questions.references(places, encoder)
        wanted = [place for place in places if place in questions.to_answer]
        rows = [questions.to_answer[place] for place in wanted]
        encoded = [side for each in sides.values() for side in each]
        answers, weighed = self._generator.generate_and_score(rows, self._sampling, encoded)
        for place, row, answer in zip(wanted, rows, answers, strict=True):
            self.outputs.answers[place] = with_calls(encoder.chat, row, answer)
        by_side = (found.cpu().double() for found in weighed)
        for place, (reference, *rejected) in sides.items():
            self._note_reference(place, reference, own := next(by_side))
            if rejected:
                self.outputs.preferences[place] = bool(own[:, 0].sum() > next(by_side)[:, 0].sum())

    def _note_reference(self, place: int, row: EncodedRow, log_probs: torch.Tensor) -> None:
        self.outputs.loss[place] = -log_probs[:, 0].sum().item(), len(log_probs)
        if answer := self.outputs.answers.get(place):
            in_answer = row.labels()[0] + 1 >= answer.prompt_tokens
            of_label, of_top = log_probs[torch.from_numpy(in_answer)].exp().numpy().T
            self.outputs.doubts[place] = float((of_top - of_label).max(initial=0))
