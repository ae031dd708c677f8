"""Generates with transformers' own `generate`, in padded batches. This is used when the fast decoder is off."""

import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from vlm_finetune.data.collate import needs_own_batch
from vlm_finetune.data.steps import FILLER_ROW
from vlm_finetune.engine.generation.decode_state import (
    AnyJob,
    DecodeState,
    ScoringJob,
    Vocabulary,
    extend,
    group_by_image,
)
from vlm_finetune.engine.generation.sampling import Sampling
from vlm_finetune.engine.network import Network
from vlm_finetune.utils.ranks import most_on_any_rank


def generate_in_batches(
    network: Network, states: Sequence[DecodeState], in_lockstep: bool, size: int = sys.maxsize
) -> None:
    """Generate every answer to its end, with at most `size` answers in a batch."""
    encoder = network.encoder
    kinds: dict[tuple[int, bool, int, DecodeState | None], list[DecodeState]] = {}
    for state in states:
        # The token limit is in the key, so that a prompt near the end of the context does not cut the other answers.
        images = 0 if encoder.spec.family.mixes_image_and_text_rows else len(state.prompt.images)
        alone = state if needs_own_batch(state.prompt) else None
        kinds.setdefault((state.limit, state.vocabulary.reasons, images, alone), []).append(state)
    batches = _split_groups(kinds.values(), size)
    if in_lockstep:  # every rank must call `generate` equally often
        for _ in range(most_on_any_rank(len(batches), network.device) - len(batches)):
            batches.append([DecodeState(encoder.encode_prompt(FILLER_ROW), Sampling(1), Vocabulary(encoder, False))])
    for batch in batches:
        network.generate(
            network.prompt_collator()([state.prompt for state in batch]),
            max_new_tokens=batch[0].limit,
            synced_gpus=in_lockstep,
            logits_processor=LogitsProcessorList([partial(_force_next_tokens, batch)]),
            **stock_options(batch[0].vocabulary),
        )


def score_in_batches(network: Network, scoring_jobs: Sequence[ScoringJob], size: int) -> None:
    """Compute the log-probabilities of each scoring job, with one pass for each image and at most `size` rows."""
    for jobs in group_by_image(scoring_jobs):
        rows = [row for job in jobs for row in job.rows]
        found: list[Tensor] = []
        for start in range(0, len(rows), size):
            with network.passes():
                batch = network.collator()(rows[start : start + size])
                found += batch.labels.by_row(network.label_and_top_log_probs(batch))
        by_row = iter(found)
        for job in jobs:
            job.log_probs = [next(by_row) for _ in job.rows]


def _split_groups(groups: Iterable[list[AnyJob]], size: int) -> list[list[AnyJob]]:
    """Split each group into batches of at most `size` jobs."""
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def stock_options(vocabulary: Vocabulary) -> dict[str, Any]:
    """Return arguments for `generate` that give plain greedy decoding, whatever the model's own config says."""
    tokens = {"eos_token_id": vocabulary.ends, "pad_token_id": vocabulary.encoder.spec.tokenizer.pad_token_id}
    return {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True, **tokens}


def _force_next_tokens(states: Sequence[DecodeState], input_ids: Tensor, scores: Tensor) -> Tensor:
    """Choose the next tokens with our own sampling code, as a logits processor for `generate`.

    The returned scores [answers, vocabulary] allow only the chosen token, or an end token for an answer that is done.
    """
    rows = [row for row, state in enumerate(states) if not state.is_done]
    if rows:
        extend([states[row] for row in rows], scores[rows])
    tokens = [state.vocabulary.ends[0] if state.is_done else state.tokens[-1] for state in states]
    return torch.full_like(scores, -torch.inf).scatter_(1, input_ids.new_tensor(tokens)[:, None], 0.0)
