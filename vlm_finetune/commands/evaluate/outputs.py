"""Collects what models make of the rows of an evaluation: their answers, and their loss on the references."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from vlm_finetune.commands.evaluate.choices import check_choices
from vlm_finetune.config import Settings
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.encoding.tool_chat import ToolChatFormat
from vlm_finetune.data.row import Row
from vlm_finetune.data.splits import Split
from vlm_finetune.engine.generation.answerer import AnsweredBatch, Answerer, RowBatch, answer_batches, plan_batches
from vlm_finetune.engine.generation.choices import Choices
from vlm_finetune.engine.generation.generator import Sampling, answer_limit
from vlm_finetune.engine.generation.schema import load_schema
from vlm_finetune.metrics.detection import require_scorer
from vlm_finetune.metrics.outputs import Outputs
from vlm_finetune.metrics.references import scorable
from vlm_finetune.training.callbacks.scoring import monitor_problems
from vlm_finetune.utils.errors import UserError, raise_together
from vlm_finetune.utils.terminal import ProgressBar


class Questions:
    """Contains the rows of an evaluation, as one model reads them. Raises `UserError` if they cannot be scored.

    A server's rows are a plain list, since they have no tokens.
    """

    def __init__(
        self, rows: Split | list[Row], settings: Settings, has_rewards: bool = False, choices: Choices | None = None
    ) -> None:
        self.rows, self.choices = rows.rows() if isinstance(rows, Split) else rows, choices
        self.settings = settings.evaluation
        if settings.objective.needs.generates and not self.settings.max_new_tokens:
            # Such a run was not trained to write the references, so their length says nothing about its answers.
            self.settings = replace(self.settings, max_new_tokens=settings.objective.max_new_tokens)
        self._split = rows if isinstance(rows, Split) else None
        if isinstance(rows, Split):
            self._labels = rows.index.facts["labels"][rows.numbers]
        else:
            self._labels = np.array([position in self.asked for position in range(len(rows))])
        self._has_rewards = has_rewards
        if not has_rewards and not self._labels.any():
            raise UserError("The rows have no answers to score against. Add them, or name a --reward.")
        require_scorer(self.asked.values())
        self.schema = None if self.settings.json_schema is None else load_schema(self.settings.json_schema)
        if choices:
            check_choices(choices, self.to_answer.values())

    @cached_property
    def asked(self) -> dict[int, Row]:
        """Return the rows that have a question and a reference answer, by their position."""
        return scorable(self.rows)

    @cached_property
    def to_answer(self) -> dict[int, Row]:
        """Return the rows that get an answer, by their position.

        Plain text only gets a loss, unless there is a reward.
        """
        return {
            position: self.asked.get(position, row)
            for position, row in enumerate(self.rows)
            if self._has_rewards or position in self.asked or not self._labels[position]
        }

    def require_score(self, name: str | None, chat: ToolChatFormat | None) -> None:
        """Raise `UserError` if --monitor has named a score that these rows do not get."""
        if name:
            raise_together(monitor_problems(name, list(self.asked.values()), chat))

    def token_limit(self, encoder: RowEncoder) -> int:
        """Return the most tokens that an answer to these rows may have."""
        return answer_limit(encoder, list(self.asked.values()), self.settings)

    def sampling(self, token_limit: int) -> Sampling:
        """Return the settings with which every model answers these rows."""
        return Sampling(token_limit, schema=self.schema, choices=self.choices, with_confidence=self.settings.confidence)

    def batches(self, encoder: RowEncoder | None) -> Iterator[RowBatch]:
        """Yield the rows in batches. With an encoder, they have their references, encoded as in training."""
        for positions in plan_batches(self.rows, self.settings.batch_size):
            questions = {position: self.to_answer[position] for position in positions if position in self.to_answer}
            references = {}
            if encoder and self._split is not None:
                index, numbers = self._split.index, self._split.numbers
                labelled = [position for position in positions if self._labels[position]]
                references = {position: index.sequences(numbers[position], encoder) for position in labelled}
            yield RowBatch(questions, references)


def collect_outputs(
    answerers: Sequence[Answerer], questions: Questions, encoder: RowEncoder | None, token_limit: int, title: str
) -> list[Outputs]:
    """Answer the questions with each answerer, and return the outputs of each. `title` names the progress bar."""
    outputs = [Outputs({}, np.zeros((len(questions.rows), 2))) for _ in answerers]
    sampling = questions.sampling(token_limit)
    bar = ProgressBar(title, len(answerers) * len(questions.to_answer))
    for results in answer_batches(answerers, questions.batches(encoder), sampling, bar):
        for model_outputs, answered in zip(outputs, results, strict=True):
            _record(model_outputs, answered)
    return outputs


def _record(outputs: Outputs, answered: AnsweredBatch) -> None:
    """Add one batch's answers to `outputs`, with the values that follow from the references' log-probabilities."""
    outputs.answers.update(answered.answers)
    for position, log_probs in answered.log_probs.items():
        chosen, *rejected = (tensor.cpu().double() for tensor in log_probs)  # each [labels, 2]
        chosen_log_prob = chosen[:, 0].sum()
        outputs.loss[position] = -chosen_log_prob.item(), len(chosen)
        if rejected:
            outputs.preferences[position] = bool(chosen_log_prob > rejected[0][:, 0].sum())
        if position in answered.answers:
            reference = answered.batch.references[position][0]
            in_answer = reference.labels()[0] + 1 >= answered.answers[position].prompt_tokens
            label_probs, top_probs = chosen[torch.from_numpy(in_answer)].exp().numpy().T
            outputs.doubts[position] = float((top_probs - label_probs).max(initial=0))
