"""Greedy answers, from the same tokens and pixels as training."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from vlm_finetune.data.conversation import Row
from vlm_finetune.fast.network import Network


@dataclass(frozen=True)
class Answer:
    text: str
    finished: bool
    """False where the token limit came before an end token."""


def generate_answers(network: Network, rows: Sequence[Row], max_new_tokens: int, synced: bool = False) -> list[str]:
    return [answer.text for answer in generate(network, rows, max_new_tokens, synced)]


def generate(network: Network, rows: Sequence[Row], max_new_tokens: int, synced: bool = False) -> list[Answer]:
    """One batch. Its images stay encoded until the next `network.images.begin_step`.

    `synced` is for sharded weights: every rank calls this with rows of its own, and all run equally many passes.
    """
    spec = network.encoder.spec
    if spec.kind != "vision" or spec.family.mixes_image_and_text_rows:
        return _generate(network, rows, max_new_tokens, synced)
    counts = sorted({len(row.images) for row in rows})
    for _ in range(_most_on_any_rank(len(counts), network.device) - len(counts) if synced else 0):
        _generate(network, rows[:1], max_new_tokens, synced)
    answers: dict[int, Answer] = {}
    for count in counts:
        alike = {number: row for number, row in enumerate(rows) if len(row.images) == count}
        answers.update(zip(alike, _generate(network, list(alike.values()), max_new_tokens, synced), strict=True))
    return [answers[number] for number in range(len(rows))]


def _most_on_any_rank(count: int, device: torch.device) -> int:
    most = torch.tensor(count, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)


def _generate(network: Network, rows: Sequence[Row], max_new_tokens: int, synced: bool) -> list[Answer]:
    encoder = network.encoder
    tokenizer = encoder.spec.tokenizer
    batch = network.prompt_collator()([encoder.encode_prompt(row) for row in rows])
    ends = tokenizer.convert_tokens_to_ids(sorted({*encoder.chat.end_tokens, tokenizer.eos_token} - {None}))
    with network.evaluating():
        written = network.generate(
            batch,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            use_cache=True,
            max_new_tokens=max_new_tokens,
            eos_token_id=ends,
            pad_token_id=tokenizer.pad_token_id,
            synced_gpus=synced,
        )
    answers = []
    for tokens in written.tolist():
        # Cut here, since not every tokenizer counts its end-of-turn token among the special ones.
        end = next((place for place, token in enumerate(tokens) if token in ends), None)
        answers.append(Answer(tokenizer.decode(tokens[:end], skip_special_tokens=True).strip(), end is not None))
    return answers
