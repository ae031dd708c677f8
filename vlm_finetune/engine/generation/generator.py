"""Answers, from the same tokens and pixels as training."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from vlm_finetune.config.evaluation import EvaluationSettings
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.row import BadRow, Generation, Row, Turn
from vlm_finetune.data.steps import FILLER_ROW
from vlm_finetune.engine.generation.decode_state import DecodeState, Job, Reading, Vocabulary, group_by_image
from vlm_finetune.engine.generation.sampling import Sampling
from vlm_finetune.engine.generation.scheduler import Scheduler
from vlm_finetune.engine.generation.stock import read_in_batches, stock_options, write_in_batches
from vlm_finetune.engine.network import Network
from vlm_finetune.utils.errors import RunError, UserError, first_line
from vlm_finetune.utils.ranks import most_on_any_rank

__all__ = ["Event", "Generation", "Generator", "Sampling"]

SPARE_TOKENS = 16
OPEN_LIMIT = 512
"""For answers that have no reference to go by."""


@dataclass(frozen=True)
class Event:
    """A ticket's last event has its `generation` or an `error`."""

    ticket: int
    text: str = ""
    """What is new. A ticket's pieces add up to its generation's text."""
    generation: Generation | None = None
    error: Exception | None = None


class Generator:
    """Each answer is as it would be alone. `batch_size` is the most that are written at a time.

    With `in_lockstep`, weights are sharded: all ranks call `generate` and `sample` alike, with no rows if need be.
    `on_token` is called after each generated token, and is told whether that token finished its answer.
    """

    def __init__(
        self,
        network: Network,
        in_lockstep: bool = False,
        batch_size: int | None = None,
        on_token: Callable[[bool], None] | None = None,
    ) -> None:
        self.on_token = on_token
        self._network, self._encoder, self._in_lockstep = network, network.encoder, in_lockstep
        self._places = batch_size or sys.maxsize
        self._vocabulary = cache(partial(Vocabulary, network.encoder))
        self._tickets, self._requests = count(), dict[int, DecodeState]()
        self._served = Scheduler(network, self._places)

    def generate(self, rows: Sequence[Row], limit: int | Sampling) -> list[Generation]:
        """The rows' images stay encoded until `network.images.begin_step`."""
        return self.generate_and_score(rows, limit, ())[0]

    def generate_and_score(
        self, rows: Sequence[Row], limit: int | Sampling, scored: Sequence[EncodedRow]
    ) -> tuple[list[Generation], list[Tensor]]:
        """Also `label_and_top_log_probs` of each scored row. What it shares with a prompt is computed once."""
        sampling = limit if isinstance(limit, Sampling) else Sampling(limit)
        drafts = [draft for row in rows for draft in self._drafts(row, sampling, 1)]
        self._write(drafts, readings := list(map(Reading, scored)))
        return [draft.generation() for draft in drafts], [reading.log_probs for reading in readings]

    def sample(
        self, rows: Sequence[Row], sampling: Sampling, answers: int, seeds: Sequence[int]
    ) -> list[list[Generation]]:
        """Draw `j` of a row depends on its seed and on `j` alone."""
        pairs = zip(rows, seeds, strict=True)
        groups = [self._drafts(row, replace(sampling, seed=int(seed)), answers) for row, seed in pairs]
        self._write([draft for group in groups for draft in group])
        return [[draft.generation() for draft in group] for group in groups]

    def submit(self, row: Row, sampling: Sampling, prompt: EncodedRow | None = None) -> int:
        """Queue a row for `advance` to answer, and return its ticket. Raises `UserError` for a bad row or schema.

        Pass `prompt` if the row's prompt is encoded already.
        """
        try:
            (draft,) = self._drafts(row, sampling, 1, prompt)
        except BadRow as problem:
            raise UserError(f"Cannot answer the question: {problem}") from problem
        if (room := self._encoder.spec.context_length) and len(draft.prompt) >= room:
            raise UserError(f"The prompt has {len(draft.prompt):,} tokens, and the model reads {room:,} at most.")
        self._requests[ticket := next(self._tickets)] = draft
        self._served.waiting.append(draft)
        return ticket

    def advance(self) -> list[Event]:
        """A token more for each ticket that has a place, or with stock `generate`, a batch of whole answers.

        It calls `network.images.begin_step` itself.
        """
        network, engine = self._network, self._served
        network.images.begin_step(None)
        with self._answering():
            if network.path.decodes:
                _apart(engine.prefill, engine.next_wave())
                self._decode_requests()
            else:
                _apart(partial(write_in_batches, network, in_lockstep=False), engine.next_wave())
        events = []
        for ticket, draft in list(self._requests.items()):
            if draft.error:
                events.append(Event(ticket, error=draft.error))
            elif (text := draft.text_delta()) or draft.is_done:
                events.append(Event(ticket, text, draft.generation() if draft.is_done else None))
            if draft.is_done:
                del self._requests[ticket]
        return events

    def _decode_requests(self) -> None:
        engine = self._served
        try:
            engine.refill()
            if engine.writing:
                engine.decode()
                engine.refill()
        except Exception as error:  # such as too little memory. The requests that have not begun still get their turn.
            for draft in self._requests.values():
                if draft.tokens and not draft.is_done:
                    draft.fail(error)
            self._served = Scheduler(self._network, self._places)
            self._served.waiting = engine.waiting

    def cancel(self, ticket: int) -> None:
        """It gets no further event, and its place is free. One that is done already is ignored."""
        if draft := self._requests.pop(ticket, None):
            self._served.give_up(draft)

    def _drafts(
        self, row: Row, sampling: Sampling, answers: int, prompt: EncodedRow | None = None
    ) -> list[DecodeState]:
        if prompt is None:
            prompt = self._encoder.encode_prompt(row)
        vocabulary = self._vocabulary(self._encoder.reasons_in(row))
        return [DecodeState(prompt, sampling, vocabulary, number, self.on_token) for number in range(answers)]

    def _write(self, drafts: Sequence[DecodeState], readings: Sequence[Reading] = ()) -> None:
        network = self._network
        try:
            with self._answering():
                if network.path.decodes:
                    self._run_engine([*drafts, *readings])
                else:
                    write_in_batches(network, drafts, self._in_lockstep, self._places)
                    read_in_batches(network, readings, self._places)
        except torch.OutOfMemoryError as error:
            mend = f"Try a --batch-size (evaluation.batch_size) below {min(len(drafts), self._places)}."
            raise RunError(f"Out of memory: {first_line(error)}\n{mend}") from error

    def _run_engine(self, jobs: Sequence[Job]) -> None:
        network, engine = self._network, Scheduler(self._network, self._places)
        engine.waiting.extend(job for group in group_by_image(jobs) for job in group)
        while most_on_any_rank(int(engine.is_busy), network.device) if self._in_lockstep else engine.is_busy:
            if wave := engine.next_wave():
                engine.prefill(wave)
            elif engine.writing:
                engine.decode()
            else:  # it keeps this rank in step with the others
                network.prefill([self._encoder.encode_prompt(FILLER_ROW)])
            engine.refill()

    @contextmanager
    def _answering(self) -> Iterator[None]:
        network = self._network
        with torch.no_grad(), network.evaluating(), network.passes() if network.path.decodes else nullcontext():
            yield


def _apart(work: Callable[[Any], None], drafts: Sequence[Any]) -> None:
    """Where the work fails, each draft that has not begun is tried alone, so that one request fails no other."""
    try:
        if drafts:
            work(drafts)
    except Exception as error:
        for draft in (draft for draft in drafts if not draft.is_done):
            if len(drafts) > 1 and not draft.tokens:
                _apart(work, [draft])
            else:
                draft.fail(error)


def greedy_options(encoder: RowEncoder, reasons: bool) -> dict[str, Any]:
    return stock_options(Vocabulary(encoder, reasons))


def answer_limit(encoder: RowEncoder, rows: Sequence[Row], settings: EvaluationSettings) -> int:
    """An answer much longer than every reference is wrong already, and a base model may go on for pages."""
    if settings.max_new_tokens:
        return settings.max_new_tokens
    texts = [text for row in rows for text in (row.answer or "", *row.accepted)]
    texts += [encoder.chat.written(Turn.of("assistant", *row.turns[-1].calls)) for row in rows if row.turns[-1].calls]
    references = encoder.spec.tokenizer(texts or [""], add_special_tokens=False, verbose=False)
    to_reason = OPEN_LIMIT * any(map(encoder.reasons_in, rows))
    return max(map(len, references["input_ids"])) * 5 // 4 + SPARE_TOKENS + to_reason
