"""Decoding that computes nothing twice: prompts go through the model as a tree, and answers share what it leaves."""

from collections import deque
from collections.abc import Sequence
from itertools import groupby

from vlm_finetune.engine.generation.decode_state import DecodeState, Job, Reading, extend, subject
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.tree.decoding import Cursor, DecodingCache, Prefixes

WAVE_TOKENS = 8192
"""The most in the prompts of one pass, unless they are all about one image."""


class Scheduler:
    """A draft waits, has its prompt read in a wave with others, takes the first free place, and is then written.

    Its methods run inside `network.passes()`, and `prefill` and `decode` are one pass each.
    """

    def __init__(self, network: Network, places: int) -> None:
        self._network, self._places, self._cache = network, places, DecodingCache()
        self.waiting: deque[Job] = deque()
        self._ready: list[tuple[DecodeState, Prefixes, int]] = []
        self.writing: dict[DecodeState, Cursor] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self._ready or self.writing)

    def refill(self) -> None:
        """Drafts that are done leave their places to those whose prompts have been read."""
        for draft in [draft for draft in self.writing if draft.is_done]:
            self._cache.release(self.writing.pop(draft))
        ready, free = [each for each in self._ready if not each[0].is_done], self._places - len(self.writing)
        self._ready = ready[free:]
        for prefixes, entering in groupby(ready[:free], lambda each: each[1]):
            drafts, _, rows = zip(*entering, strict=True)
            self.writing.update(zip(drafts, self._cache.admit(prefixes, rows), strict=True))

    def give_up(self, draft: DecodeState) -> None:
        self._ready = [each for each in self._ready if each[0] is not draft]
        if draft in self.waiting:
            self.waiting.remove(draft)
        if draft in self.writing:
            self._cache.release(self.writing.pop(draft))

    def next_wave(self) -> list[Job]:
        """Empty unless a place is free. An image's rows are divided only if they outnumber the places."""
        wave: list[Job] = []
        if self._ready or len(self.writing) >= self._places:
            return wave
        mixes = self._network.encoder.spec.family.mixes_image_and_text_rows
        for _, jobs in groupby(self.waiting, subject):
            longer = [*wave, *jobs]
            prompts = {id(job.prompt): len(job.prompt) for job in longer if isinstance(job, DecodeState)}
            too_many = max(len(prompts), sum(isinstance(job, Reading) for job in longer)) > self._places
            too_long = sum({id(job.prompt): len(job.prompt) for job in longer}.values()) > WAVE_TOKENS
            unlike = not mixes and bool(longer[0].prompt.images) != bool(longer[-1].prompt.images)
            if too_many or unlike or (wave and too_long):
                wave = wave or longer[: self._places]
                break
            wave = longer
        return [self.waiting.popleft() for _ in wave]

    def prefill(self, wave: Sequence[Job]) -> None:
        """Each draft gets its first token."""
        network = self._network
        drafts, readings = [j for j in wave if isinstance(j, DecodeState)], [j for j in wave if isinstance(j, Reading)]
        prompts = {id(draft.prompt): draft.prompt for draft in drafts}
        logits, log_probs, prefixes = network.prefill(list(prompts.values()), [each.prompt for each in readings])
        for reading, own in zip(readings, log_probs, strict=True):
            reading.log_probs = own
        numbers = {key: number for number, key in enumerate(prompts)}
        rows = [numbers[id(draft.prompt)] for draft in drafts]
        if drafts:
            extend(drafts, logits[rows])
        in_tree_order = sorted(zip(drafts, rows, strict=True), key=lambda each: prefixes.paths[each[1]][-1])
        self._ready += [(draft, prefixes, row) for draft, row in in_tree_order]

    def decode(self) -> None:
        """Each draft that has a place gets its next token."""
        drafts, step = list(self.writing), self._cache.step(list(self.writing.values()))
        extend(drafts, self._network.decode([draft.tokens[-1] for draft in drafts], step))
