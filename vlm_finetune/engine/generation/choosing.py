"""Answers a row by scoring each of its choices. The choices are branches of one prefix tree, after the row's prompt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from vlm_finetune.data.collate import PreparedRow
from vlm_finetune.data.encoding.encoder import EncodedRow
from vlm_finetune.data.row import BadRow, Generation, Row, Turn
from vlm_finetune.engine.generation.decode_state import ScoringJob, Vocabulary
from vlm_finetune.utils.errors import RunError, UserError


class ChoiceTokens:
    """Finds the tokens that the model would write for a choice, up to and with its end token."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if vocabulary.reasons:
            raise UserError("This run reasons before it answers, so it cannot answer with choices. Drop --choices.")
        self.vocabulary = vocabulary
        self.of = lru_cache(4096)(self._tokens)

    def _tokens(self, choice: str) -> list[int]:
        encoder, question = self.vocabulary.encoder, Turn.of("user", "question")
        prompt = encoder.encode_prompt(Row("a choice", (question,))).input_ids.tolist() + encoder.answer_start
        try:
            whole = encoder.encode(Row("a choice", (question, Turn.of("assistant", choice)))).input_ids.tolist()
        except BadRow as problem:
            raise UserError(f"The choice {choice!r} cannot be an answer: {problem}") from problem
        tokens = whole[len(prompt) :]
        end = next((place for place, token in enumerate(tokens) if token in self.vocabulary.ends), None)
        if whole[: len(prompt)] != prompt or end is None:
            raise UserError(f"The choice {choice!r} changes the prompt's tokens or does not end. Reword it.")
        return tokens[: end + 1]


class ChoosingJob(ScoringJob):
    """Represents one answer that is chosen. For the scheduler, it is like a `DecodeState` that takes a single pass."""

    tokens: Sequence[int] = ()

    def __init__(self, prompt: EncodedRow, choices: Sequence[str], choice_tokens: ChoiceTokens) -> None:
        self._choices, self._vocabulary = choices, choice_tokens.vocabulary
        self._answers = [choice_tokens.of(choice) for choice in choices]
        self._prompt_tokens, start = len(prompt), self._vocabulary.encoder.answer_start
        super().__init__(*(_continued(prompt, start, answer) for answer in self._answers))
        self.size = len(prompt) + sum(map(len, self._answers))
        self.error: Exception | None = None

    @property
    def is_done(self) -> bool:
        return bool(self.log_probs or self.error)

    def fail(self, error: Exception) -> None:
        self.error = error

    def text_delta(self) -> str:
        return ""

    def generation(self) -> Generation:
        """Return the likeliest choice, with the probabilities of all choices, which sum to 1."""
        if self.error:
            raise self.error
        totals = torch.stack([log_probs[:, 0].sum() for log_probs in self.log_probs])
        probabilities = totals.cpu().double().softmax(0)
        if not probabilities.isfinite().all():
            raise RunError("The probabilities of the choices are not finite. Try --precision fp32.")
        best = int(probabilities.argmax())
        *tokens, end_token = self._answers[best]
        return Generation(
            tokens,
            self._choices[best],
            finished=True,
            end_token=end_token,
            prompt_tokens=self._prompt_tokens,
            confidence=float(probabilities[best]),
            markup=self._vocabulary.markup,
            probabilities=dict(zip(self._choices, probabilities.tolist(), strict=True)),
        )


def _continued(prompt: EncodedRow, start: list[int], answer: list[int]) -> EncodedRow:
    """Return the prompt followed by an answer, whose tokens are the labels."""
    input_ids = np.append(prompt.input_ids, start + answer)
    supervised = np.arange(len(input_ids)) >= len(prompt) + len(start)
    if isinstance(prompt, PreparedRow):
        prompt = replace(prompt, batch=None)  # that batch has the prompt alone
    return replace(prompt, input_ids=input_ids, supervised=supervised, drawn=len(answer))
