"""Keeps the state of each answer while it is generated, and gives a batch of answers their next tokens."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from math import exp, inf, isnan
from typing import Any, TypeVar

import torch
from torch import Tensor

from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.row import Generation
from vlm_finetune.engine.generation.fields import field_confidence
from vlm_finetune.engine.generation.sampling import Sampling, draw, rng_for_answer
from vlm_finetune.engine.generation.schema import Constraint, guidance_tokenizer
from vlm_finetune.utils.errors import RunError

_CLOSING_TOKENS = 32  # more than any template puts between the reasoning and the answer


class Vocabulary:
    """Knows the special tokens of an answer, and decodes tokens to text. `reasons` is True if reasoning comes first."""

    def __init__(self, encoder: RowEncoder, reasons: bool) -> None:
        self.encoder, self.reasons = encoder, reasons
        self.ends = encoder.chat.end_ids(reasons)
        self.framing = encoder.chat.hidden_ids(reasons)
        """The tokens that are left out of the text: end tokens, padding, and those around a seq2seq target."""
        self.media = encoder.image_tokens.marker_ids if encoder.image_tokens else frozenset()
        self.markup = frozenset(encoder.spec.tokenizer.get_added_vocab())

    @cached_property
    def guidance(self) -> Any:
        """Return the tokenizer in the form that JSON schemas need. It is built at its first use."""
        return guidance_tokenizer(self.encoder.spec.tokenizer, self.ends)

    def text(self, tokens: Sequence[int]) -> str:
        """Decode the tokens, without end tokens and padding. Other special tokens stay in the text."""
        return str(self.encoder.spec.tokenizer.decode([token for token in tokens if token not in self.framing]).strip())

    def answer(self, tokens: Sequence[int]) -> str:
        """Return the text of the tokens, without the reasoning that the prompt opened."""
        text = self.text(tokens)
        return self.encoder.chat.without_reasoning(text) if self.reasons else text


class DecodeState:
    """Represents one answer while it is generated: its tokens so far, its probability, and whether it is done."""

    def __init__(
        self,
        prompt: EncodedRow,
        sampling: Sampling,
        vocabulary: Vocabulary,
        number: int = 0,
        on_token: Callable[[bool], None] | None = None,
    ) -> None:
        """Start an empty answer to `prompt`.

        `number` tells several answers to one row apart. `on_token` is called after each token, with `is_done`.
        """
        self._on_token = on_token
        self.prompt, self.sampling, self.vocabulary = prompt, sampling, vocabulary
        self.limit = sampling.max_new_tokens
        spec = vocabulary.encoder.spec
        if spec.context_length:
            used = 1 if spec.is_seq2seq else len(prompt)  # a seq2seq decoder has seen only its start token
            self.limit = max(min(self.limit, spec.context_length - used), 1)
        self.rng = rng_for_answer(sampling.seed, number)
        schema = sampling.schema
        self._constraint = None if schema is None else Constraint(schema, vocabulary.guidance, vocabulary.ends)
        self.tokens: list[int] = []
        self.end_token: int | None = None
        self.error: Exception | None = None
        self.is_done = False
        self.redrawn = 0
        self._log_prob = 0.0
        self._token_log_probs: list[float] = []
        self._stops_at: int | None = None
        """The place in the text of the stop text that has ended the answer."""
        self._streamed_text = ""
        self._is_reasoning = vocabulary.encoder.chat.placeholder_answer(vocabulary.reasons)[0].reasoning is not None

    def add(self, token: int, log_prob: float) -> None:
        """Record the next token and its log-probability. An end token or the token limit finishes the answer."""
        self._token_log_probs.append(-inf if isnan(log_prob) else log_prob)
        self._log_prob += self._token_log_probs[-1]
        if token in self.vocabulary.ends:
            self.end_token, self.is_done = token, True
        else:
            self._append(token)
        if self._on_token:
            self._on_token(self.is_done)

    def _append(self, token: int) -> None:
        """Add a token that is not an end token, and notice where the reasoning ends."""
        self.tokens.append(token)
        self.is_done = len(self.tokens) >= self.limit
        if self._is_reasoning:
            tail = self.vocabulary.text(self.tokens[-_CLOSING_TOKENS:])
            if self.vocabulary.encoder.chat.without_reasoning(tail) != tail:
                self._is_reasoning = False
                self._log_prob = 0.0  # the confidence is that of the answer, given the reasoning
        elif self._constraint:
            self._constraint.add(token)
        if self.sampling.stop and not self._is_reasoning:
            text = self.text
            self._stops_at = min((text.index(stop) for stop in self.sampling.stop if stop in text), default=None)
            self.is_done |= self._stops_at is not None

    def mask_logits(self, logits: Tensor) -> None:
        """Set `logits` [vocabulary] to -inf, in place, for each token that the JSON schema does not allow next.

        The schema does not apply to reasoning. But the model may not stop there, because the answer has to follow.
        """
        if self._constraint and self._is_reasoning:
            logits[self.vocabulary.ends] = -torch.inf
        elif self._constraint:
            try:
                self._constraint.mask_logits(logits)
            except RunError as error:
                self.fail(error)

    def fail(self, error: Exception) -> None:
        """End this answer with an error, which `generation` raises later."""
        self.error, self.is_done = error, True

    @property
    def text(self) -> str:
        return self.vocabulary.answer(self.tokens)[: self._stops_at]

    def text_delta(self) -> str:
        """Return the text that is new since the last call, for streaming.

        Text that may still change is kept back: the reasoning, a character whose bytes are not complete, and what may
        be the start of a stop text.
        """
        if not self.is_done and (self._is_reasoning or not self.tokens):
            return ""
        text = self.text if self.is_done else self.text.rstrip("\N{REPLACEMENT CHARACTER}")
        if self.sampling.stop and not self.is_done:
            text = text[: max(len(text) + 1 - max(map(len, self.sampling.stop)), 0)]
        if not text.startswith(self._streamed_text):
            return ""
        new, self._streamed_text = text[len(self._streamed_text) :], text
        return new

    def generation(self) -> Generation:
        """Return the finished answer, or raise the error that ended it."""
        if self.error:
            raise self.error
        finished = self.end_token is not None or self._stops_at is not None
        return Generation(
            self.tokens,
            self.text,
            finished,
            end_token=self.end_token,
            prompt_tokens=len(self.prompt),
            confidence=min(exp(self._log_prob), 1.0),
            redrawn=self.redrawn,
            with_reasoning=self.vocabulary.text(self.tokens) if self.vocabulary.reasons else None,
            cut_in_reasoning=self._is_reasoning and not finished,
            markup=self.vocabulary.markup,
            field_confidence=self._field_confidence() if self.sampling.with_confidence else None,
        )

    def _field_confidence(self) -> dict[str, float] | None:
        """Return the confidence of each field, if the answer is a JSON object."""
        if "{" not in self.text:
            return None
        decode = self.vocabulary.encoder.spec.tokenizer.decode
        starts = (decode(self.tokens[:count]) for count in range(1, len(self.tokens) + 1))
        ends = [len(text.rstrip("\N{REPLACEMENT CHARACTER}")) for text in starts]
        return field_confidence(decode(self.tokens), ends, self._token_log_probs)


class ScoringJob:
    """Represents a request for the log-probabilities of the labels of rows that have one prompt.

    It shares a pass with the prompts about its image.

    After that pass, `log_probs` has a tensor of shape [labels, 2] for each row: for each label, and for the likeliest
    token in its position.
    """

    def __init__(self, *rows: EncodedRow) -> None:
        self.rows, self.prompt = rows, rows[0]
        self.size = len(self.prompt)
        """About how many tokens the job adds to a prefix tree."""
        self.log_probs: list[Tensor] = []


Job = DecodeState | ScoringJob
AnyJob = TypeVar("AnyJob", bound=Job)


def image_key(job: Job) -> str:
    """Return the key by which jobs are grouped: the digest of the first image, or else the row's location."""
    return job.prompt.images[0].digest if job.prompt.images else job.prompt.location


def group_by_image(jobs: Iterable[AnyJob]) -> list[list[AnyJob]]:
    """Group the jobs that have the same first image, in order of appearance."""
    groups: dict[str, list[AnyJob]] = {}
    for job in jobs:
        groups.setdefault(image_key(job), []).append(job)
    return list(groups.values())


def extend(states: Sequence[DecodeState], logits: Tensor) -> None:
    """Give each answer its next token, chosen from its row of `logits` [answers, vocabulary]."""
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    for state, row_log_probs in zip(states, log_probs, strict=True):
        state.mask_logits(row_log_probs)
    tokens = log_probs.argmax(-1)
    rows = [row for row, state in enumerate(states) if state.sampling.temperature]
    if rows:
        tokens[rows] = _draw_text_tokens([states[row] for row in rows], log_probs[rows])
    chosen = log_probs.gather(1, tokens[:, None])[:, 0]
    for state, token, log_prob in zip(states, tokens.tolist(), chosen.tolist(), strict=True):
        if not state.is_done:
            state.add(token, log_prob)


def _draw_text_tokens(states: Sequence[DecodeState], logits: Tensor) -> Tensor:
    """Sample a token for each row of `logits` [answers, vocabulary]. Draw again if it is an image or video token.

    Such a token would leave the next pass with more image tokens than it has image features.
    """
    tokens = draw(logits, [state.sampling for state in states], [state.rng for state in states])
    for row, (state, token) in enumerate(zip(states, tokens.tolist(), strict=True)):
        media = state.vocabulary.media
        if token in media:
            logits[row, [token_id for token_id in media if token_id < logits.shape[1]]] = -torch.inf
            tokens[row] = draw(logits[row : row + 1], [state.sampling], [state.rng])[0]
            state.redrawn += 1
    return tokens
