import random

import numpy as np
import pytest
import torch

from vlm_finetune.engine.tree.attention import TreeLayout, plan_blocks, tree_attention
from vlm_finetune.engine.tree.prefix_tree import build_tree


def random_rows(seed, longest=9):
    rng = random.Random(seed)
    return [np.array(rng.choices([-2, 0, 1, 256], k=rng.randint(1, longest))) for _ in range(rng.randint(1, 12))]


@pytest.mark.parametrize("seed", range(40))
def test_one_node_for_each_distinct_prefix(seed):
    rows = random_rows(seed)
    tree = build_tree(rows)
    prefix_of = {}
    for row, path in zip(rows, tree.paths, strict=True):
        for length, node in enumerate(path, 1):
            assert prefix_of.setdefault(node, tuple(row[:length])) == tuple(row[:length])
    assert len(tree) == len(prefix_of) == len(set(prefix_of.values()))
    assert tree.flatten(rows).tolist() == [prefix_of[node][-1] for node in range(len(tree))]
    for query, prefix in prefix_of.items():
        assert tree.depth[query] == len(prefix) - 1
        for key, other in prefix_of.items():
            assert (key <= query < tree.subtree_end[key]) == (prefix[: len(other)] == other)


@pytest.mark.parametrize("seed", range(5))
def test_without_sharing_rows_are_only_packed(seed):
    rows = random_rows(seed)
    tree = build_tree(rows, share_prefixes=False)
    assert sorted(np.concatenate(tree.paths)) == list(range(sum(map(len, rows))))
    for path in tree.paths:
        assert set(tree.subtree_end[path]) == {path[-1] + 1}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (20, None), (None, 1.5)])
@pytest.mark.parametrize("varlen", [False, True])
def test_attention_equals_each_row_alone(as_on_a_gpu, seed, window, softcap, varlen):
    rows = random_rows(seed, longest=150)
    rows += [np.concatenate([row[: len(row) // 2], [7, 8]]) for row in rows]
    tree = build_tree(rows)
    layout = TreeLayout(tree, np.zeros(len(tree), dtype=bool), lambda sliding: False, torch.device("cpu"), varlen)
    torch.manual_seed(seed)
    query, key, value = (torch.randn(1, heads, len(tree), 8) for heads in (4, 2, 2))
    found, _ = tree_attention(None, query, key, value, None, tree_layout=layout, sliding_window=window, softcap=softcap)
    assert as_on_a_gpu["varlen_attn"] == (varlen and not softcap)
    for path in tree.paths:
        scores = query[0][:, path] @ key[0][[0, 0, 1, 1]][:, path].transpose(1, 2) / 8**0.5
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        seen = torch.ones(len(path), len(path)).tril().triu(1 - (window or len(path))).bool()
        expected = scores.masked_fill(~seen, -torch.inf).softmax(-1) @ value[0][[0, 0, 1, 1]][:, path]
        torch.testing.assert_close(found[0, path], expected.transpose(0, 1), rtol=1e-4, atol=1e-5)


def test_long_rows_under_a_common_start_take_causal_attention():
    tree = build_tree([np.array([1, 2, 3, *[10 + number] * 120]) for number in range(3)])
    layout = TreeLayout(tree, np.zeros(len(tree), dtype=bool), lambda sliding: False, torch.device("cpu"))
    assert [block.is_nearly_a_row for block in layout.blocks] == [True] * 3
    states = [torch.randn(1, heads, len(tree), 8, requires_grad=True) for heads in (4, 2, 2)]
    causal, masked = (
        tree_attention(None, *states, None, tree_layout=layout, sliding_window=window)[0] for window in (None, 1000)
    )
    torch.testing.assert_close(causal, masked)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), states) for output in (causal, masked)))


def test_attention_costs_by_the_tree_even_under_a_common_bos():
    def pairs(count):
        rows = [np.array([1, 2, *[10 + number] * 200]) for number in range(count)]
        return sum(block.cost for block in plan_blocks(build_tree(rows).branches, call_cost=96**2))

    assert pairs(64) <= 64 * 202**2
