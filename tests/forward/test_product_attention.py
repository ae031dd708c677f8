"""Attention by products equals SDPA, on any CPU here."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.forward.test_tree import random_rows
from tests.support.data import chat, draw, write_jsonl
from tests.support.families import BUILDERS
from tests.support.reference import relative_error
from tests.support.runs import make_settings
from tests.support.steps import one_step
from vlm_finetune.engine.kernels import product_attention
from vlm_finetune.engine.tree.attention import TreeLayout
from vlm_finetune.engine.tree.prefix_tree import build_tree

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch is built without oneDNN")


@pytest.fixture(autouse=True)
def on_amd(monkeypatch):
    monkeypatch.setattr(product_attention, "is_faster_here", lambda: True)
    monkeypatch.setattr(product_attention, "TOWER_PATCHES", range(4097))
    monkeypatch.setattr(product_attention, "QUERIES_AT_A_TIME", 17)


def with_gradients(attend, *states):
    output = attend(*(states := [each.clone().requires_grad_() for each in states]))
    return output, *torch.autograd.grad(output.sin().sum(), states)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("window", "two_way"), [(None, False), (20, False), (None, True)])
def test_blocks_of_random_trees(seed, window, two_way):
    rows = random_rows(seed, longest=150)
    tree = build_tree(rows + [np.concatenate([row[: len(row) // 2], [7, 8]]) for row in rows])
    layout = TreeLayout(tree, tree.depth % 40 > 9, lambda _: two_way, torch.device("cpu"))
    torch.manual_seed(seed)
    for mask in layout.masks(window, torch.float32):
        states = torch.randn(1, 6, len(mask), 8), *torch.randn(2, 1, 2, mask.shape[1], 8)
        own = partial(product_attention.block_attention, mask=mask, scale=0.4, is_causal=layout.is_causal(window))
        stock = partial(scaled_dot_product_attention, attn_mask=mask, scale=0.4, enable_gqa=True)
        for found, expected in zip(with_gradients(own, *states), with_gradients(stock, *states), strict=True):
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl"])
def test_tower_equals_stock(tmp_path, monkeypatch, name):
    calls, attend = [], product_attention._attend_by_heads  # noqa: SLF001

    def compared(query, key, value, scale):
        output = attend(query, key, value, scale)
        expected = scaled_dot_product_attention(query.float(), key.float(), value.float(), scale=scale)
        calls.append(relative_error(output.float(), expected))
        return output

    monkeypatch.setattr(product_attention, "_attend_by_heads", compared)
    draw(tmp_path / "0.png", 0)
    write_jsonl(tmp_path / "rows.jsonl", [chat([None, "What is it?"], "red", images=["0.png"])])
    settings = make_settings(BUILDERS[name](tmp_path / "model"), tmp_path / "rows.jsonl", model__precision="bf16")
    assert "product_attention" in one_step(settings)[0].network.path.taken
    assert 0 < max(calls) < torch.finfo(torch.bfloat16).eps


def test_step_in_bf16_is_as_near_to_fp32_as_the_stock_pass(tiny_model, dataset):
    def gradient(**values):
        module, gradients = one_step(make_settings(tiny_model, dataset, **values))
        return module.network.path, torch.cat([each.flatten() for each in gradients.values()])

    _, exact = gradient(fast__plain=True)
    _, stock = gradient(fast__plain=True, model__precision="bf16")
    path, fast = gradient(model__precision="bf16")
    assert {"fused_layers", "product_attention"} <= set(path.taken)
    assert relative_error(fast, exact) < 1.5 * relative_error(stock, exact)
