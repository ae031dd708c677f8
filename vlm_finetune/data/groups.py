"""Passes over drawn answers, which can be laid out only once they are drawn."""

from collections.abc import Sequence

import numpy as np

from vlm_finetune.data.encoding.branches import continued
from vlm_finetune.data.encoding.encoder import EncodedRow, RowEncoder
from vlm_finetune.data.index.row_index import NO_IMAGE
from vlm_finetune.data.partition import PassLimits, RowCost, partition


def answer_passes(answers: Sequence[EncodedRow], limits: PassLimits) -> list[list[RowCost]]:
    """Each cost's `number` is a place in `answers`. A group is parted only where it is too large for one pass."""
    prompts: dict[object, int] = {}
    costs = []
    for place, row in enumerate(answers):
        prompt = prompts.setdefault((row.text, *(image.digest for image in row.images)), len(prompts))
        image = prompt if row.images else NO_IMAGE
        costs.append(RowCost(place, image, len(row), len(row) - row.drawn, prompt, image_count=len(row.images)))
    return partition(costs, 1, limits)[0]


def longest_answers(prompt: EncodedRow, encoder: RowEncoder, limits: PassLimits) -> list[EncodedRow]:
    """A made-up group, for sizing passes."""
    assert limits.group
    room = (encoder.spec.context_length or np.inf) - len(prompt)
    length = int(max(min(limits.group.answer_tokens, room), 1))
    starts = encoder.spec.tokenizer(list(map(str, range(limits.group.answers))), add_special_tokens=False)
    return [continued(prompt, np.resize(start[::-1], length).tolist(), encoder) for start in starts["input_ids"]]
