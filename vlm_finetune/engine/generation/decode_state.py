"""One answer while it is written, and when it is done."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from math import exp, inf, isnan
from typing import Any, TypeVar

import torch
from torch import Tensor

from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.row import Generation
from vlm_finetune.engine.generation.sampling import Sampling, draw, noise_of
from vlm_finetune.engine.generation.schema import Constraint, guidance_tokenizer
from vlm_finetune.utils.errors import RunError

_CLOSING_TOKENS = 32  # more than any template puts between the reasoning and the answer


class Vocabulary:
    """The tokens that have a part to play in an answer, with or without reasoning before it."""

    def __init__(self, encoder: RowEncoder, reasons: bool) -> None:
        self.encoder, self.reasons = encoder, reasons
        self.ends = encoder.chat.end_ids(reasons)
        self.framing = encoder.chat.hidden_ids(reasons)
        """End, padding, and what a seq2seq tokenizer puts around a target. Other special tokens are text."""
        self.media = encoder.image_tokens.marker_ids if encoder.image_tokens else frozenset()

    @cached_property
    def guidance(self) -> Any:
        return guidance_tokenizer(self.encoder.spec.tokenizer, self.ends)

    def text(self, tokens: Sequence[int]) -> str:
        return str(self.encoder.spec.tokenizer.decode([token for token in tokens if token not in self.framing]).strip())

    def answer(self, tokens: Sequence[int]) -> str:
        """Return the text of the tokens, without the reasoning that the prompt opened."""
        text = self.text(tokens)
        return self.encoder.chat.without_reasoning(text) if self.reasons else text


class DecodeState:
    def __init__(
        self,
        prompt: EncodedRow,
        sampling: Sampling,
        vocabulary: Vocabulary,
        number: int = 0,
        on_token: Callable[[bool], None] | None = None,
    ) -> None:
        """`number` tells the draws of one row apart. `on_token` is told after each token whether the answer is done."""
        self._on_token = on_token
        self.prompt, self.sampling, self.vocabulary = prompt, sampling, vocabulary
        spec, self.limit = vocabulary.encoder.spec, sampling.max_new_tokens
        if spec.context_length:
            self.limit = max(min(self.limit, spec.context_length - (1 if spec.is_seq2seq else len(prompt))), 1)
        self.noise = noise_of(sampling.seed, number)
        schema = sampling.schema
        self._constraint = None if schema is None else Constraint(schema, vocabulary.guidance, vocabulary.ends)
        self.tokens: list[int] = []
        self.end_token: int | None = None
        self.error: Exception | None = None
        self.is_done = False
        self.redrawn = 0
        self._log_chance, self._told = 0.0, ""
        self._is_reasoning = vocabulary.encoder.chat.placeholder_answer(vocabulary.reasons)[0].reasoning is not None

    def add(self, token: int, log_chance: float) -> None:
        self._log_chance += -inf if isnan(log_chance) else log_chance
        if token in self.vocabulary.ends:
            self.end_token, self.is_done = token, True
        else:
            self._append(token)
        if self._on_token:
            self._on_token(self.is_done)

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        self.is_done = len(self.tokens) >= self.limit
        if self._is_reasoning:
            tail = self.vocabulary.text(self.tokens[-_CLOSING_TOKENS:])
            if self.vocabulary.encoder.chat.without_reasoning(tail) != tail:
                self._is_reasoning, self._log_chance = False, 0.0
        elif self._constraint:
            self._constraint.add(token)

    def narrow(self, logits: Tensor) -> None:
        """To what the schema allows next, in place. Reasoning is free, but the answer has to follow."""
        if self._constraint and self._is_reasoning:
            logits[self.vocabulary.ends] = -torch.inf
        elif self._constraint:
            try:
                self._constraint.narrow(logits)
            except RunError as error:
                self.fail(error)

    def fail(self, error: Exception) -> None:
        self.error, self.is_done = error, True

    @property
    def text(self) -> str:
        return self.vocabulary.answer(self.tokens)

    def text_delta(self) -> str:
        """The text since the last call, less any that may still change: reasoning, or half a character."""
        if not self.is_done and (self._is_reasoning or not self.tokens):
            return ""
        text = self.text if self.is_done else self.text.rstrip("\N{REPLACEMENT CHARACTER}")
        if not text.startswith(self._told):
            return ""
        new, self._told = text[len(self._told) :], text
        return new

    def generation(self) -> Generation:
        if self.error:
            raise self.error
        ended, confidence = self.end_token is not None, min(exp(self._log_chance), 1.0)
        done = Generation(self.tokens, self.text, ended, self.end_token, len(self.prompt), confidence, self.redrawn)
        return replace(done, cut_in_reasoning=self._is_reasoning and not ended)


class Reading:
    """A row whose labels are scored, in the pass of the prompts that it has most in common with."""

    log_probs: Tensor

    def __init__(self, row: EncodedRow) -> None:
        self.prompt = row


Job = DecodeState | Reading
AnyJob = TypeVar("AnyJob", bound=Job)


def subject(job: Job) -> str:
    return job.prompt.images[0].digest if job.prompt.images else job.prompt.location


def group_by_image(jobs: Iterable[AnyJob]) -> list[list[AnyJob]]:
    groups: dict[str, list[AnyJob]] = {}
    for job in jobs:
        groups.setdefault(subject(job), []).append(job)
    return list(groups.values())


def extend(drafts: Sequence[DecodeState], logits: Tensor) -> None:
    """Gives each draft its next token, from its row of `logits`."""
    log_chances = logits.log_softmax(-1, dtype=torch.float32)
    for draft, own in zip(drafts, log_chances, strict=True):
        draft.narrow(own)
    tokens = log_chances.argmax(-1)
    if rows := [row for row, draft in enumerate(drafts) if draft.sampling.temperature]:
        tokens[rows] = _drawn([drafts[row] for row in rows], log_chances[rows])
    chosen = log_chances.gather(1, tokens[:, None])[:, 0]
    for draft, token, log_chance in zip(drafts, tokens.tolist(), chosen.tolist(), strict=True):
        if not draft.is_done:
            draft.add(token, log_chance)


def _drawn(drafts: Sequence[DecodeState], logits: Tensor) -> Tensor:
    """A drawn image token would leave the next pass with more of them than it has features."""
    tokens = draw(logits, [draft.sampling for draft in drafts], [draft.noise for draft in drafts])
    for row, (draft, token) in enumerate(zip(drafts, tokens.tolist(), strict=True)):
        if token in (media := draft.vocabulary.media):
            logits[row, [each for each in media if each < logits.shape[1]]] = -torch.inf
            tokens[row] = draw(logits[row : row + 1], [draft.sampling], [draft.noise])[0]
            draft.redrawn += 1
    return tokens
