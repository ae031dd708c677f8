"""Decoding by transformers' own `generate`, in padded batches."""

import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from vlm_finetune.data.collate import needs_own_batch
from vlm_finetune.data.steps import FILLER_ROW
from vlm_finetune.engine.generation.decode_state import AnyJob, DecodeState, Reading, Vocabulary, extend, group_by_image
from vlm_finetune.engine.generation.sampling import Sampling
from vlm_finetune.engine.network import Network
from vlm_finetune.utils.ranks import most_on_any_rank


def write_in_batches(
    network: Network, drafts: Sequence[DecodeState], in_lockstep: bool, size: int = sys.maxsize
) -> None:
    """Until all drafts are done."""
    encoder, kinds = network.encoder, dict[tuple[int, bool, int, DecodeState | None], list[DecodeState]]()
    for draft in drafts:  # one near the context's end must not cut its neighbours' answers
        images = 0 if encoder.spec.family.mixes_image_and_text_rows else len(draft.prompt.images)
        alone = draft if needs_own_batch(draft.prompt) else None
        kinds.setdefault((draft.limit, draft.vocabulary.reasons, images, alone), []).append(draft)
    batches = _pieces(kinds.values(), size)
    for _ in range(most_on_any_rank(len(batches), network.device) - len(batches) if in_lockstep else 0):
        batches.append([DecodeState(encoder.encode_prompt(FILLER_ROW), Sampling(1), Vocabulary(encoder, False))])
    for batch in batches:
        network.generate(
            network.prompt_collator()([draft.prompt for draft in batch]),
            max_new_tokens=batch[0].limit,
            synced_gpus=in_lockstep,
            logits_processor=LogitsProcessorList([partial(_choose, batch)]),
            **stock_options(batch[0].vocabulary),
        )


def read_in_batches(network: Network, readings: Sequence[Reading], size: int) -> None:
    for group in _pieces(group_by_image(readings), size):
        with network.passes():
            batch = network.collator()([reading.prompt for reading in group])
            for reading, own in zip(group, batch.labels.by_row(network.label_and_top_log_probs(batch)), strict=True):
                reading.log_probs = own


def _pieces(groups: Iterable[list[AnyJob]], size: int) -> list[list[AnyJob]]:
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def stock_options(vocabulary: Vocabulary) -> dict[str, Any]:
    tokens = {"eos_token_id": vocabulary.ends, "pad_token_id": vocabulary.encoder.spec.tokenizer.pad_token_id}
    return {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True, **tokens}


def _choose(drafts: Sequence[DecodeState], input_ids: Tensor, scores: Tensor) -> Tensor:
    """Leaves `generate` no choice but each draft's own token, or an end token once it is done."""
    if rows := [row for row, draft in enumerate(drafts) if not draft.is_done]:
        extend([drafts[row] for row in rows], scores[rows])
    tokens = [draft.vocabulary.ends[0] if draft.is_done else draft.tokens[-1] for draft in drafts]
    return torch.full_like(scores, -torch.inf).scatter_(1, input_ids.new_tensor(tokens)[:, None], 0.0)
