"""What the partition counts for a pass, against the prefix tree that the pass computes."""

import random

import pytest
import torch

from tests.support.data import draw, write_jsonl
from tests.support.runs import make_settings
from vlm_finetune import FinetuneDataModule
from vlm_finetune.data.partition import PassLimits
from vlm_finetune.data.passes import share_out
from vlm_finetune.engine.fast_path import FastPath
from vlm_finetune.engine.tree.collate import FastCollator

TEMPLATE_TOKENS = 12  # of a row: those after its last label, and those before its text that all rows share


def conversation(rng, kind, images):
    def text():
        return "".join(rng.choices("abcdefgh", k=rng.choice([40, 40, 60])))  # often of the same length

    if kind == "anything":
        systems = rng.choice([[], ["x" * 40], ["y" * 40]])
        parts = rng.choices(["<image>", "x" * 40, "y" * 40, text()], k=rng.randint(1, 4))
    else:
        systems = [text()] * (kind == "own system prompts")
        parts = {"text first": [text(), "<image>"], "text only": [text()]}.get(kind, ["<image>", text()])
    turns = [*(("system", each) for each in systems), ("user", "".join(parts)), ("assistant", text()[:5])]
    messages = [{"role": role, "content": content} for role, content in turns]
    return {"messages": messages, "images": rng.choices(images, k=parts.count("<image>"))}


@pytest.mark.parametrize("kind", ["image first", "text first", "own system prompts", "text only", "anything"])
def test_a_pass_computes_no_more_than_is_counted_and_usually_little_less(tiny_model, tmp_path, kind):
    rng, images = random.Random(kind), [draw(tmp_path / f"{seed}.png", seed).name for seed in range(3)]
    path = write_jsonl(tmp_path / "rows.jsonl", [conversation(rng, kind, images) for _ in range(32)])
    text_only = {"data__image_column": ""} if kind == "text only" else {}
    data = FinetuneDataModule(make_settings(tiny_model, path, data__gbs=8, trainer__max_epochs=2, **text_only))
    index, collate = data.splits[0].index, FastCollator(data.encoder, torch.float32, FastPath())
    rows = [data.encoder.encode(index.row(number)) for number in range(len(index))]
    for step in range(data.total_steps):
        limits = PassLimits(tokens=rng.choice([None, 250, 400]), packed=True, shares_prefixes=True)
        for share in share_out(index, data.sampler.rows_of(step), rng.randint(1, 2), limits):
            for members in share:
                computed = len(collate([rows[cost.number] for cost in members]).tree)
                assert computed <= limits.cost(members)
                assert kind == "anything" or limits.cost(members) <= computed + TEMPLATE_TOKENS * len(members)
