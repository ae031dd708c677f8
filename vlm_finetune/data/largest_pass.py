"""Finds a run's largest forward pass without laying out all of its steps."""

from math import ceil

import numpy as np

from vlm_finetune.data.index.row_index import RowIndex
from vlm_finetune.data.partition import PassLimits, RowCost
from vlm_finetune.data.sampler import StepSampler
from vlm_finetune.data.steps import share_out

_SEARCHED_ROWS = 2_000_000
_SEARCHED_EPOCHS = 50
_CANDIDATES = 16


def largest_pass(
    index: RowIndex, sampler: StepSampler, total_steps: int, ranks: int, limits: PassLimits
) -> list[RowCost]:
    """Among the steps with the most tokens, and those with the longest rows."""
    searched = min(ceil(_SEARCHED_ROWS / len(sampler.rows)), _SEARCHED_EPOCHS)
    totals, longest = [], []
    for epoch in range(min(ceil(total_steps / sampler.steps_per_epoch), searched)):
        order = sampler.order(epoch)
        # Within each step, rows with the same prefix become neighbours.
        order = order[np.lexsort((index.facts["prefix"][order], np.arange(len(order)) // sampler.batch_size))]
        tokens, prefixes = index.facts["tokens"][order], index.facts["prefix"][order]
        tokens = tokens + index.facts["rejected_tokens"][order]
        firsts = np.arange(0, len(order), sampler.batch_size)
        repeats = (prefixes == np.roll(prefixes, 1)) & limits.shares_prefixes
        repeats[firsts] = False
        totals.append(np.add.reduceat(tokens - repeats * index.facts["prefix_tokens"][order], firsts))
        longest.append(np.maximum.reduceat(tokens, firsts))
    steps = {
        step for sizes in (totals, longest) for step in np.argsort(np.concatenate(sizes)[:total_steps])[-_CANDIDATES:]
    }
    shares = (share for step in sorted(steps) for share in share_out(index, sampler.rows_of(int(step)), ranks, limits))
    return max((members for share in shares for members in share), key=limits.cost)
