"""Greedy answers, from the same tokens and pixels as training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from vlm_finetune.config.evaluation import EvaluationSettings
from vlm_finetune.data.batching.steps import FILLER_ROW
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.row import Row
from vlm_finetune.errors import RunError, first_line
from vlm_finetune.forward.network import Network

SPARE_TOKENS = 16
OPEN_LIMIT = 512
"""For answers that have no reference to go by."""


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]
    """Without the end token."""
    text: str
    """Without the reasoning, where the prompt opened it and the model closed it."""
    finished: bool
    """False where the token limit came before an end token."""


class Generator:
    """With `in_lockstep`, weights are sharded: all ranks call `generate` equally often, with no rows if need be."""

    def __init__(self, network: Network, in_lockstep: bool = False) -> None:
        self._network, self._encoder, self._in_lockstep = network, network.encoder, in_lockstep

    def generate(self, rows: Sequence[Row], limit: int) -> list[Generation]:
        """One batch, each answer as it would be alone. Its images stay encoded until `network.images.begin_step`."""
        prompts, calls = list(map(self._encoder.encode_prompt, rows)), dict[tuple[int, bool, int], list[int]]()
        for place, prompt in enumerate(prompts):
            calls.setdefault(self._kind(prompt, limit, self._encoder.reasons_in(rows[place])), []).append(place)
        fillers = self._most_on_any_rank(len(calls)) - len(calls)
        answers: dict[int, Generation] = {}
        for (own_limit, reasons, _), places in calls.items():
            found = self._call([prompts[place] for place in places], own_limit, reasons)
            answers.update(zip(places, found, strict=True))
        for _ in range(fillers):
            self._call([self._encoder.encode_prompt(FILLER_ROW)], 1, False)
        return [answers[place] for place in range(len(rows))]

    def _kind(self, prompt: EncodedRow, limit: int, reasons: bool) -> tuple[int, bool, int]:
        """Equal for prompts that can go together. One near the context's end must not cut its neighbours' answers."""
        spec = self._encoder.spec
        if spec.context_length:
            limit = max(min(limit, spec.context_length - (1 if spec.is_seq2seq else len(prompt))), 1)
        return limit, reasons, 0 if spec.family.mixes_image_and_text_rows else len(prompt.images)

    def _most_on_any_rank(self, count: int) -> int:
        if not self._in_lockstep:
            return count
        dist.all_reduce(most := torch.tensor(count, device=self._network.device), dist.ReduceOp.MAX)
        return int(most)

    def _call(self, prompts: list[EncodedRow], limit: int, reasons: bool) -> list[Generation]:
        network, tokenizer = self._network, self._encoder.spec.tokenizer
        options = greedy_options(self._encoder, reasons)
        try:
            with network.evaluating():
                written = network.generate(
                    network.prompt_collator()(prompts), max_new_tokens=limit, synced_gpus=self._in_lockstep, **options
                )
        except torch.OutOfMemoryError as error:
            mend = f"Try a --batch-size (evaluation.batch_size) below {len(prompts)}."
            raise RunError(f"Out of memory: {first_line(error)}\n{mend}") from error
        answers, framing = [], framing_tokens(self._encoder, reasons)
        for tokens in written.tolist():
            end = next((place for place, token in enumerate(tokens) if token in options["eos_token_id"]), None)
            text = tokenizer.decode([token for token in tokens[:end] if token not in framing]).strip()
            text = self._encoder.chat.without_reasoning(text) if reasons else text
            answers.append(Generation(tokens[:end], text, end is not None))
        return answers


def greedy_options(encoder: RowEncoder, reasons: bool) -> dict[str, Any]:
    tokenizer = encoder.spec.tokenizer
    ends = list(dict.fromkeys(filter(None, [*encoder.chat.stop_tokens(reasons), tokenizer.eos_token])))
    tokens = {"eos_token_id": tokenizer.convert_tokens_to_ids(ends), "pad_token_id": tokenizer.pad_token_id}
    return {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True, **tokens}


def framing_tokens(encoder: RowEncoder, reasons: bool = False) -> set[int]:
    """End, padding, and what a seq2seq tokenizer puts around a target. Other special tokens are part of an answer."""
    spec, options = encoder.spec, greedy_options(encoder, reasons)
    around = spec.tokenizer(text_target="")["input_ids"] if spec.is_seq2seq else []
    return {*options["eos_token_id"], options["pad_token_id"], *around}


def answer_limit(encoder: RowEncoder, rows: Sequence[Row], settings: EvaluationSettings) -> int:
    """An answer much longer than every reference is wrong already, and a base model may go on for pages."""
    if settings.max_new_tokens:
        return settings.max_new_tokens
    texts = [text for row in rows for text in (row.answer or "", *row.accepted)]
    references = encoder.spec.tokenizer(texts or [""], add_special_tokens=False, verbose=False)
    to_reason = OPEN_LIMIT * any(map(encoder.reasons_in, rows))
    return max(map(len, references["input_ids"])) * 5 // 4 + SPARE_TOKENS + to_reason
