"""Lays out the forward passes of a step from the index, and finds the largest pass of a run. No image is read."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from vlm_finetune.data.encoding.branches import continued
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.index.row_index import NO_IMAGE, Numbers, RowIndex
from vlm_finetune.data.partition import PassLimits, RowCost, partition
from vlm_finetune.data.sampler import StepSampler

_SEARCHED_ROWS = 2_000_000
_SEARCHED_EPOCHS = 50
_CANDIDATE_STEPS = 16


def share_out(index: RowIndex, numbers: Numbers, ranks: int, limits: PassLimits) -> list[list[list[RowCost]]]:
    """Divide the rows with these numbers among the ranks. Return for each rank a list of passes, each of rows."""
    facts = index.facts[numbers]
    if limits.group:
        tokens = facts["shared"] + limits.group.answer_tokens
        branches = np.full(len(facts), limits.group.answers)
    else:
        tokens = np.maximum(facts["tokens"], facts["rejected_tokens"])
        branches = np.where(facts["rejected_tokens"] > 0, 2, 1)
    images, counts = index.leading_images(numbers), facts["image_count"]
    columns = (numbers, images, tokens, facts["prefix_tokens"], facts["prefix"], branches, facts["shared"], counts)
    costs = [RowCost(*values) for values in zip(*(column.tolist() for column in columns), strict=True)]
    return partition(costs, ranks, limits)


def answer_passes(answers: Sequence[EncodedRow], limits: PassLimits) -> list[list[RowCost]]:
    """Divide generated answers into passes. The `number` of each `RowCost` is a position in `answers`.

    The answers to one prompt stay together, unless they are too large for one pass.
    """
    prompts: dict[object, int] = {}
    costs = []
    for position, row in enumerate(answers):
        prompt = prompts.setdefault((row.text, *(image.digest for image in row.images)), len(prompts))
        image = prompt if row.images else NO_IMAGE
        costs.append(RowCost(position, image, len(row), len(row) - row.drawn, prompt, image_count=len(row.images)))
    return partition(costs, 1, replace(limits, shares_images=True))[0]  # a prompt's answers see one augmented image


def foreseen_passes(
    index: RowIndex, members: list[RowCost], encoder: RowEncoder, limits: PassLimits
) -> list[tuple[list[EncodedRow], int]]:
    """Return the sequences of one pass from `share_out`, together with their cost in tokens.

    If answers are generated, they are assumed to be as long as allowed. They may then need several passes.
    """
    if not limits.group:
        return [([row for cost in members for row in index.sequences(cost.number, encoder)], limits.cost(members))]
    prompts = (encoder.encode_prompt(index.row(cost.number)) for cost in members)
    answers = [answer for prompt in prompts for answer in _longest_answers(prompt, encoder, limits)]
    return [([answers[cost.number] for cost in costs], limits.cost(costs)) for costs in answer_passes(answers, limits)]


def _longest_answers(prompt: EncodedRow, encoder: RowEncoder, limits: PassLimits) -> list[EncodedRow]:
    """Make up a group of different answers to the prompt, each of the greatest allowed length."""
    assert limits.group
    room = (encoder.spec.context_length or np.inf) - len(prompt)
    length = int(max(min(limits.group.answer_tokens, room), 1))
    starts = encoder.spec.tokenizer(list(map(str, range(limits.group.answers))), add_special_tokens=False)
    return [continued(prompt, np.resize(start[::-1], length).tolist(), encoder) for start in starts["input_ids"]]


def largest_pass(
    index: RowIndex, sampler: StepSampler, total_steps: int, ranks: int, limits: PassLimits
) -> list[RowCost]:
    """Return the rows of the run's largest forward pass, on any rank.

    Only the steps with the most tokens and the steps with the longest rows are laid out and compared.
    """
    most_epochs = min(ceil(_SEARCHED_ROWS / len(sampler.rows)), _SEARCHED_EPOCHS)
    step_tokens, longest_rows = [], []
    for epoch in range(min(ceil(total_steps / sampler.steps_per_epoch), most_epochs)):
        order = sampler.order(epoch)
        # Within each step, rows with the same prefix become neighbours.
        order = order[np.lexsort((index.facts["prefix"][order], np.arange(len(order)) // sampler.batch_size))]
        tokens = index.facts["tokens"][order] + index.facts["rejected_tokens"][order]
        prefixes = index.facts["prefix"][order]
        step_starts = np.arange(0, len(order), sampler.batch_size)
        reuses_prefix = (prefixes == np.roll(prefixes, 1)) & limits.shares_prefixes & limits.shares_images
        reuses_prefix[step_starts] = False
        saved_tokens = np.where(reuses_prefix, index.facts["prefix_tokens"][order], 0)
        step_tokens.append(np.add.reduceat(tokens - saved_tokens, step_starts))
        longest_rows.append(np.maximum.reduceat(tokens, step_starts))
    steps: set[int] = set()
    for sizes in (step_tokens, longest_rows):
        steps.update(np.argsort(np.concatenate(sizes)[:total_steps])[-_CANDIDATE_STEPS:].tolist())
    shares = (share for step in sorted(steps) for share in share_out(index, sampler.rows_of(step), ranks, limits))
    return max((members for share in shares for members in share), key=limits.cost)
