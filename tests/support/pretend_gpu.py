"""Lets a CPU take the shortcuts that only a GPU takes, so that their logic is tested everywhere."""

from collections import Counter
from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention

from vlm_finetune.engine import setup
from vlm_finetune.engine.tree import varlen
from vlm_finetune.models.families import Family
from vlm_finetune.models.families.qwen import Qwen2VL


def varlen_by_hand(query, key, value, queries, keys, most_queries, most_keys, from_last_key=True, **options):
    """What FlashAttention's variable-length kernel computes. tests/gpu holds the two together."""
    assert queries.dtype == keys.dtype == torch.int32
    assert (most_queries, most_keys) == (queries.diff().max(), keys.diff().max())
    (left, right), outputs = options["window_size"], []
    for own, seen in zip(pairwise(queries.tolist()), pairwise(keys.tolist()), strict=True):
        states = query[slice(*own)], key[slice(*seen)], value[slice(*seen)]
        shift = (len(states[1]) - len(states[0])) * from_last_key
        mask = torch.ones(len(states[0]), len(states[1]), dtype=torch.bool, device=query.device).tril(shift + right)
        output = scaled_dot_product_attention(
            *(each.transpose(0, 1) for each in states),
            mask if left < 0 else mask.triu(shift - left),
            scale=options["scale"],
            enable_gqa=options.get("enable_gqa", False),
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def take_gpu_shortcuts(monkeypatch):
    calls, candidates = Counter(), setup.candidate_shortcuts

    def attend(*args, **kwargs):
        calls["varlen_attn"] += 1
        return varlen_by_hand(*args, **kwargs)

    def counted(encode_images):
        def encode(family, model, images):
            calls["encode_images"] += len(images) > 1
            return encode_images(family, model, images)

        return encode

    def of_a_gpu(model, family, *others):
        own = [name for name in candidates(model, family, *others) if name.startswith(("fused", "compiled"))]
        return *own, *["merged_inputs"] * family.only_embeds_images, "tower_batches", "varlen_attention"

    for kind in (Family, Qwen2VL):
        monkeypatch.setattr(kind, "encode_images", counted(kind.encode_images))
    monkeypatch.setattr(varlen, "varlen_attn", attend)
    monkeypatch.setattr(setup, "candidate_shortcuts", of_a_gpu)
    return calls
