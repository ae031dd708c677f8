"""Implements continuous batching for the fast decoder.

Prompts go through the model as a prefix tree, and their answers share its keys and values. So no token is computed
twice.
"""

from collections import deque
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from vlm_finetune.engine.generation.decode_state import DecodeState, Job, ScoringJob, extend, image_key
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.tree.decoding import Cursor, DecodingCache, Prefixes

MAX_PREFILL_TOKENS = 8192
"""The most prompt tokens in one prefill pass. The prompts about one image may exceed it, so that they stay together."""


class _Prefilled(NamedTuple):
    """Represents an answer whose prompt has been computed, and that waits for a free slot."""

    state: DecodeState
    prefixes: Prefixes
    """The keys and values of all prompts of its prefill batch."""
    prompt_number: int
    """Says which of those prompts is this answer's."""


def _size(job: Job) -> int:
    return job.size if isinstance(job, ScoringJob) else len(job.prompt)


class Scheduler:
    """Decides which prompts are prefilled next, and which answers are decoded together.

    An answer starts in `waiting`. Its prompt is then computed in a prefill batch with others. It takes the first free
    one of the `slots`, and is `running` until it is done. Call the methods inside `network.passes()`.
    """

    def __init__(self, network: Network, slots: int) -> None:
        self._network = network
        self._slots = slots
        self._cache = DecodingCache()
        self.waiting: deque[Job] = deque()
        self._prefilled: list[_Prefilled] = []
        self.running: dict[DecodeState, Cursor] = {}

    @property
    def is_busy(self) -> bool:
        """Return True while any job is not done."""
        return bool(self.waiting or self._prefilled or self.running)

    def refill(self) -> None:
        """Free the slots of the finished answers, and give the free slots to answers that have been prefilled."""
        for state in [state for state in self.running if state.is_done]:
            self._cache.release(self.running.pop(state))
        ready = [prefilled for prefilled in self._prefilled if not prefilled.state.is_done]
        free_slots = self._slots - len(self.running)
        self._prefilled = ready[free_slots:]
        for prefixes, entering in groupby(ready[:free_slots], attrgetter("prefixes")):
            states, _, prompt_numbers = zip(*entering, strict=True)
            self.running.update(zip(states, self._cache.admit(prefixes, prompt_numbers), strict=True))

    def cancel(self, state: Job) -> None:
        """Drop an answer at whatever stage it is, and free its slot if it has one."""
        self._prefilled = [prefilled for prefilled in self._prefilled if prefilled.state is not state]
        if state in self.waiting:
            self.waiting.remove(state)
        if isinstance(state, DecodeState) and state in self.running:
            self._cache.release(self.running.pop(state))

    def next_prefill_batch(self) -> list[Job]:
        """Take the jobs for the next prefill pass out of `waiting`. Return no jobs unless a slot is free.

        The jobs about one image are divided only if there are more of them than slots.
        """
        prefill_batch: list[Job] = []
        if self._prefilled or len(self.running) >= self._slots:
            return prefill_batch
        can_mix = self._network.encoder.spec.family.mixes_image_and_text_rows
        for _, jobs in groupby(self.waiting, image_key):
            candidate = [*prefill_batch, *jobs]
            # Several answers to one row share one prompt object, which counts once.
            prompts = len({id(job.prompt) for job in candidate if isinstance(job, DecodeState)})
            scoring_jobs = sum(isinstance(job, ScoringJob) for job in candidate)
            tokens = sum({id(job.prompt): _size(job) for job in candidate}.values())
            is_too_many = max(prompts, scoring_jobs) > self._slots
            is_too_long = bool(prefill_batch) and tokens > MAX_PREFILL_TOKENS
            is_mixed = bool(candidate[0].prompt.images) != bool(candidate[-1].prompt.images)
            if is_too_many or is_too_long or (is_mixed and not can_mix):
                prefill_batch = prefill_batch or candidate[: self._slots]
                break
            prefill_batch = candidate
        return [self.waiting.popleft() for _ in prefill_batch]

    def prefill(self, prefill_batch: Sequence[Job]) -> None:
        """Compute the prompts in one pass. Each answer gets its first token, and each scoring job its result."""
        states = [job for job in prefill_batch if isinstance(job, DecodeState)]
        scoring_jobs = [job for job in prefill_batch if isinstance(job, ScoringJob)]
        prompts = {id(state.prompt): state.prompt for state in states}
        scored_rows = [row for job in scoring_jobs for row in job.rows]
        logits, log_probs, prefixes = self._network.prefill(list(prompts.values()), scored_rows)
        by_row = iter(log_probs)
        for job in scoring_jobs:
            job.log_probs = [next(by_row) for _ in job.rows]

        number_of_prompt = {key: number for number, key in enumerate(prompts)}
        numbers = [number_of_prompt[id(state.prompt)] for state in states]
        if states:
            extend(states, logits[numbers])
        new = [_Prefilled(state, prefixes, number) for state, number in zip(states, numbers, strict=True)]
        self._prefilled += sorted(new, key=lambda item: prefixes.paths[item.prompt_number][-1])  # in the tree's order

    def decode(self) -> None:
        """Run one decoding pass, in which each running answer gets its next token."""
        states = list(self.running)
        step = self._cache.step(list(self.running.values()))
        logits = self._network.decode([state.tokens[-1] for state in states], step)
        extend(states, logits)
