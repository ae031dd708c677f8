"""Generates answers from the same tokens and pixels that training uses."""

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
from vlm_finetune.engine.generation.choosing import ChoiceTokens, ChoosingJob
from vlm_finetune.engine.generation.decode_state import DecodeState, Job, ScoringJob, Vocabulary, group_by_image
from vlm_finetune.engine.generation.sampling import Sampling
from vlm_finetune.engine.generation.scheduler import Scheduler
from vlm_finetune.engine.generation.stock import generate_in_batches, score_in_batches, stock_options
from vlm_finetune.engine.network import Network
from vlm_finetune.utils.errors import RunError, UserError, first_line
from vlm_finetune.utils.ranks import most_on_any_rank

__all__ = ["Event", "Generator", "Sampling"]

SPARE_TOKENS = 16
"""An answer may be this many tokens longer than the longest reference, on top of a margin of a quarter."""
OPEN_LIMIT = 512
"""The token limit for an answer that has no reference, from which a limit could be estimated."""


@dataclass(frozen=True)
class Event:
    """Contains the progress of one submitted request. Its last event has either the `generation` or an `error`."""

    ticket: int
    text: str = ""
    """The new text. The texts of all events of a request add up to its answer."""
    generation: Generation | None = None
    error: Exception | None = None


class Generator:
    """Generates answers with a network. An answer does not depend on the other rows in its batch.

    `generate` and `sample` answer a list of rows and then return. The server uses `submit`, `advance` and `cancel`,
    with which requests come and go between decoding steps.

    `batch_size` is the most answers that are decoded at the same time. `in_lockstep` means that the weights are
    sharded: all ranks must then call `generate` and `sample` together, with no rows if need be. `on_token` is called
    after each generated token, and is told whether that token finished its answer.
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
        self._slots = batch_size or sys.maxsize
        self._vocabulary = cache(partial(Vocabulary, network.encoder))
        self._choice_tokens = cache(lambda reasons: ChoiceTokens(self._vocabulary(reasons)))
        self._tickets = count()
        self._requests: dict[int, DecodeState | ChoosingJob] = {}
        self._request_scheduler = Scheduler(network, self._slots)

    def generate(self, rows: Sequence[Row], limit: int | Sampling) -> list[Generation]:
        """Return one answer for each row. `limit` is a `Sampling`, or the token limit for greedy decoding.

        The features of the rows' images stay in memory until the caller calls `network.images.begin_step`.
        """
        return self.generate_and_score(rows, limit, ())[0]

    def generate_and_score(
        self, rows: Sequence[Row], limit: int | Sampling, scored: Sequence[EncodedRow]
    ) -> tuple[list[Generation], list[Tensor]]:
        """Return the answers to `rows`, and the log-probabilities of the labels of each `scored` row.

        Each tensor has shape [labels, 2], as `Network.label_and_top_log_probs` describes. Tokens that a scored row
        shares with a prompt are computed once.
        """
        sampling = limit if isinstance(limit, Sampling) else Sampling(limit)
        states = [state for row in rows for state in self._new_states(row, sampling, 1)]
        scoring_jobs = [ScoringJob(row) for row in scored]
        self._run([*states, *scoring_jobs])
        return [state.generation() for state in states], [job.log_probs[0] for job in scoring_jobs]

    def sample(
        self, rows: Sequence[Row], sampling: Sampling, answers: int, seeds: Sequence[int]
    ) -> list[list[Generation]]:
        """Return a list of `answers` sampled answers for each row.

        The random numbers of a row's answer `j` depend only on the row's seed and on `j`.
        """
        pairs = zip(rows, seeds, strict=True)
        groups = [self._new_states(row, replace(sampling, seed=int(seed)), answers) for row, seed in pairs]
        self._run([state for group in groups for state in group])
        return [[state.generation() for state in group] for group in groups]

    def submit(self, row: Row, sampling: Sampling, prompt: EncodedRow | None = None) -> int:
        """Queue a row for `advance` to answer, and return its ticket. Raises `UserError` for a bad row or schema.

        Pass `prompt` if the row's prompt is encoded already.
        """
        try:
            (state,) = self._new_states(row, sampling, 1, prompt)
        except BadRow as problem:
            raise UserError(f"Cannot answer the question: {problem}") from problem
        context_length = self._encoder.spec.context_length
        if context_length and len(state.prompt) >= context_length:
            tokens = len(state.prompt)
            raise UserError(f"The prompt has {tokens:,} tokens, and the model reads {context_length:,} at most.")
        ticket = next(self._tickets)
        self._requests[ticket] = state
        self._request_scheduler.waiting.append(state)
        return ticket

    def advance(self) -> list[Event]:
        """Run one decoding step for the submitted requests, and return their new text.

        Each running request gains one token, and waiting requests join as batch slots become free. If the fast decoder
        is off, one call generates a whole batch to its end. This method calls `network.images.begin_step` itself.
        """
        network, scheduler = self._network, self._request_scheduler
        network.images.begin_step(None)
        with self.answering():
            if network.path.decodes:
                _isolating_failures(scheduler.prefill, scheduler.next_prefill_batch())
                self._decode_requests()
            else:
                _isolating_failures(self._run_stock, scheduler.next_prefill_batch())
        events = []
        for ticket, state in list(self._requests.items()):
            if state.error:
                events.append(Event(ticket, error=state.error))
            else:
                text = state.text_delta()
                if text or state.is_done:
                    events.append(Event(ticket, text, state.generation() if state.is_done else None))
            if state.is_done:
                del self._requests[ticket]
        return events

    def _decode_requests(self) -> None:
        """Give each running request one token. If the pass fails, only the requests that had begun fail."""
        scheduler = self._request_scheduler
        try:
            scheduler.refill()
            if scheduler.running:
                scheduler.decode()
                scheduler.refill()
        except Exception as error:  # such as too little memory. The requests that have not begun still get their turn.
            for state in self._requests.values():
                if state.tokens and not state.is_done:
                    state.fail(error)
            self._request_scheduler = Scheduler(self._network, self._slots)
            self._request_scheduler.waiting = scheduler.waiting

    def cancel(self, ticket: int) -> None:
        """Stop a request, so that it gets no further event and its slot is free. A finished request is ignored."""
        state = self._requests.pop(ticket, None)
        if state:
            self._request_scheduler.cancel(state)

    def _new_states(
        self, row: Row, sampling: Sampling, answers: int, prompt: EncodedRow | None = None
    ) -> Sequence[DecodeState | ChoosingJob]:
        """Return `answers` empty answers to one row, which share its encoded prompt."""
        if sampling.choices:
            row = replace(row, turns=row.prompt)  # reasoning in its reference must not open the model's
        if prompt is None:
            prompt = self._encoder.encode_prompt(row)
        reasons = self._encoder.reasons_in(row)
        if sampling.choices:
            return [ChoosingJob(prompt, sampling.choices.of(row), self._choice_tokens(reasons))]
        vocabulary = self._vocabulary(reasons)
        return [DecodeState(prompt, sampling, vocabulary, number, self.on_token) for number in range(answers)]

    def _run(self, jobs: Sequence[Job]) -> None:
        """Finish all answers and scoring jobs, with the fast decoder if it is on, and else with transformers."""
        network = self._network
        try:
            with self.answering(), network.gathered.while_generating(network.device):
                if network.path.decodes:
                    self._run_scheduler(jobs)
                else:
                    self._run_stock(jobs)
        except torch.OutOfMemoryError as error:
            answers = sum(type(job) is not ScoringJob for job in jobs)
            advice = f"Try a --batch-size (evaluation.batch_size) below {min(answers, self._slots)}."
            advice += " --use-4bit and a lower --max-image-tokens also save memory."
            raise RunError(f"Out of memory: {first_line(error)}\n{advice}") from error

    def _run_stock(self, jobs: Sequence[Job]) -> None:
        """Finish the jobs with transformers' `generate`, and with passes of their own for what is scored."""
        states = [job for job in jobs if isinstance(job, DecodeState)]
        generate_in_batches(self._network, states, self._in_lockstep, self._slots)
        score_in_batches(self._network, [job for job in jobs if isinstance(job, ScoringJob)], self._slots)

    def _run_scheduler(self, jobs: Sequence[Job]) -> None:
        """Finish the jobs with the fast decoder. Each turn of the loop is one forward pass, on every rank."""
        network, scheduler = self._network, Scheduler(self._network, self._slots)
        scheduler.waiting.extend(job for group in group_by_image(jobs) for job in group)

        def has_work() -> bool:
            if self._in_lockstep:
                return bool(most_on_any_rank(int(scheduler.is_busy), network.device))
            return scheduler.is_busy

        while has_work():
            prefill_batch = scheduler.next_prefill_batch()
            if prefill_batch:
                scheduler.prefill(prefill_batch)
            elif scheduler.running:
                scheduler.decode()
            else:  # this rank is done, but the other ranks need its shards of the weights for their passes
                network.prefill([self._encoder.encode_prompt(FILLER_ROW)])
            scheduler.refill()

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Put the network in evaluation mode without gradients for the block, and enter the fast path if it decodes.

        The other methods do this themselves. It takes milliseconds, so put one block around many calls of `advance`.
        """
        network = self._network
        with torch.no_grad(), network.evaluating(), network.passes() if network.path.decodes else nullcontext():
            yield


def _isolating_failures(work: Callable[[Any], None], states: Sequence[Any]) -> None:
    """Call `work` on several answers together.

    If it fails, retry each unstarted answer alone, so that one request fails no other.
    """
    try:
        if states:
            work(states)
    except Exception as error:
        for state in (state for state in states if not state.is_done):
            if len(states) > 1 and not state.tokens:
                _isolating_failures(work, [state])
            else:
                state.fail(error)


def greedy_options(encoder: RowEncoder, reasons: bool) -> dict[str, Any]:
    """Return the arguments with which transformers' `generate` gives the same greedy answers as we do."""
    return stock_options(Vocabulary(encoder, reasons))


def answer_limit(encoder: RowEncoder, rows: Sequence[Row], settings: EvaluationSettings) -> int:
    """Return the token limit for answers to these rows: --max-new-tokens, or a margin over the longest reference.

    An answer that is much longer than every reference is already wrong, and a base model may go on for pages.
    """
    if settings.max_new_tokens:
        return settings.max_new_tokens
    texts = [text for row in rows for text in (row.answer or "", *row.accepted)]
    texts += [encoder.chat.written(Turn.of("assistant", *row.turns[-1].calls)) for row in rows if row.turns[-1].calls]
    references = encoder.spec.tokenizer(texts or [""], add_special_tokens=False, verbose=False)
    reasoning_tokens = OPEN_LIMIT if any(map(encoder.reasons_in, rows)) else 0
    return max(map(len, references["input_ids"])) * 5 // 4 + SPARE_TOKENS + reasoning_tokens
