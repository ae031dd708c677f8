"""Attention as oneDNN's products and a softmax, for CPUs on which SDPA's own products, by MKL, are slow."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from vlm_finetune.engine.kernels import onednn
from vlm_finetune.engine.overrides import Forwards, is_stock

QUERIES_AT_A_TIME = 192
TOWER_PATCHES = range(256, 4097)
"""With fewer, a call for each head costs what it saves. With more, a head's scores leave the CPU's cache."""


def tower_attention_forwards(layers: list[nn.Module]) -> Forwards:
    children = (child for layer in layers for child in layer.named_children())
    return {each: partial(_by_heads, each) for name, each in children if "att" in name and is_stock(each)}


def _by_heads(attention: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with _HeadByHead():
        return type(attention).forward(attention, *args, **kwargs)


class _HeadByHead(TorchFunctionMode):
    """Takes over SDPA where every patch sees every other, and no gradient is wanted."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function is not scaled_dot_product_attention or not _is_plain(args, options):
            return function(*args, **options)
        query, key, value = args
        scale = options.get("scale") or query.shape[3] ** -0.5
        output = value.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3]).transpose(1, 2)
        with torch.autocast("cpu", enabled=False):
            for tile in zip(query, key, value, output, strict=True):
                for queries, keys, values, own in zip(*tile, strict=True):
                    # In fp32, as SDPA has its scores.
                    probs = onednn.product(queries.float() * scale, keys.float().contiguous(), None).softmax(-1)
                    is_wide = values.dtype == torch.float32
                    own.copy_(onednn.gradient(probs, values.contiguous()) if is_wide else probs.bfloat16() @ values)
        return output


def _is_plain(states: tuple[Any, ...], options: dict[str, Any]) -> bool:
    if len(states) != 3 or any(each.requires_grad or each.ndim != 4 for each in states):
        return False
    is_set = [options.get("attn_mask") is not None, *map(options.get, ("dropout_p", "is_causal", "enable_gqa"))]
    return not any(is_set) and states[1].shape[2] in TOWER_PATCHES and states[2].dtype != torch.float16


def block_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, is_causal: bool) -> Tensor:
    """Of (1, heads, tokens, head size). The queries are the last keys' own, and where `is_causal` see no later key.

    The scores have the values' dtype, as in transformers' eager attention.
    """
    with torch.autocast("cpu", enabled=False):
        return _Attention.apply(query[0].to(value.dtype), key[0].to(value.dtype), value[0], mask, scale, is_causal)[
            None
        ]


def _chances(query: Tensor, key: Tensor, mask: Tensor, is_causal: bool) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each run of queries: its place, its queries by the key head that they share, and their attention."""
    count, groups = query.shape[1], len(key)
    for start in range(0, count, QUERIES_AT_A_TIME):
        own = slice(start, min(start + QUERIES_AT_A_TIME, count))
        seen = key.shape[1] - (count - own.stop) * is_causal
        queries = query[:, own].reshape(groups, -1, query.shape[2])
        scores = queries @ key[:, :seen].mT
        scores.view(len(query), -1, seen).add_(mask[own, :seen])
        yield own, queries, scores.softmax(-1)


class _Attention(torch.autograd.Function):
    """The backward pass computes the attention again, so that memory does not grow with the square of a row."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, is_causal: bool
    ) -> Tensor:
        query = query * scale
        output = value.new_empty(query.shape[1], len(query), value.shape[2]).transpose(0, 1)
        for own, _, probs in _chances(query, key, mask, is_causal):
            output[:, own] = (probs @ value[:, : probs.shape[2]]).view(len(query), -1, value.shape[2])
        ctx.save_for_backward(query, key, value, mask, output)
        ctx.scale, ctx.is_causal = scale, is_causal
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, output = ctx.saved_tensors
        of_query = torch.empty_like(query)
        of_key, of_value = (torch.zeros(each.shape) for each in (key, value))
        means = (upstream.float() * output).sum(-1, keepdim=True).to(value.dtype)
        for own, queries, probs in _chances(query, key, mask, ctx.is_causal):
            seen = probs.shape[2]
            of_output, mean = (each[:, own].reshape(len(key), -1, each.shape[2]) for each in (upstream, means))
            of_scores = (of_output @ value[:, :seen].mT).sub_(mean).mul_(probs)
            of_query[:, own] = (of_scores @ key[:, :seen]).view(len(query), -1, query.shape[2])
            of_key[:, :seen] += of_scores.mT @ queries
            of_value[:, :seen] += probs.mT @ of_output
        return of_query.mul_(ctx.scale), of_key, of_value, None, None, None
