"""Implements the `product_attention` shortcut, which computes bf16 attention as plain matrix products and a softmax.

On AMD CPUs with AVX-512, torch's `scaled_dot_product_attention` (SDPA) multiplies with MKL, which is half as fast
there as oneDNN. `tower_attention_forwards` serves the vision tower, and `block_attention` the language model.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from vlm_finetune.engine.overrides import Forwards, is_stock

QUERIES_AT_A_TIME = 192
TOWER_PATCHES = range(256, 4097)
"""The numbers of patches at which the tower gets faster.

With fewer, a call for each head costs what it saves. With more, a head's scores leave the CPU's cache.
"""


@cache
def is_faster_here() -> bool:
    """Return whether this is an AMD CPU with AVX-512, and torch has oneDNN."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "AMD" in name and has_avx512 and torch.backends.mkldnn.is_available()


def tower_attention_forwards(layers: list[nn.Module], replaced: Forwards) -> Forwards:
    """Return new forward functions for the attention modules in these layers of the vision tower.

    They wrap the functions in `replaced`, where another shortcut has one for a module.
    """
    forwards = {}
    for layer in layers:
        for name, module in layer.named_children():
            if "att" in name and is_stock(module):
                forwards[module] = partial(_forward_by_heads, replaced.get(module, module.forward))
    return forwards


def _forward_by_heads(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run an attention module's forward pass, with its calls of SDPA replaced by `_attend_by_heads`."""
    with _ReplaceSdpa():
        return forward(*args, **kwargs)


class _ReplaceSdpa(TorchFunctionMode):
    """Sends each call of SDPA that `_can_attend_by_heads` accepts to `_attend_by_heads`."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function is not scaled_dot_product_attention or not _can_attend_by_heads(args, options):
            return function(*args, **options)
        query, key, value = args
        return _attend_by_heads(query, key, value, options.get("scale") or query.shape[3] ** -0.5)


def _can_attend_by_heads(states: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Return whether these arguments of SDPA ask for unmasked bf16 attention of a suitable size, with no gradient."""
    if len(states) != 3 or any(tensor.requires_grad or tensor.ndim != 4 for tensor in states):
        return False
    if options.get("attn_mask") is not None or any(map(options.get, ("dropout_p", "is_causal", "enable_gqa"))):
        return False
    _, key, value = states
    return key.shape[2] in TOWER_PATCHES and value.dtype == torch.bfloat16


def _attend_by_heads(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Compute unmasked attention one head at a time. All tensors are (tiles, heads, patches, head size)."""
    tiles, heads, patches, _ = query.shape
    output = value.new_empty(tiles, patches, heads, value.shape[3]).transpose(1, 2)
    with torch.autocast("cpu", enabled=False):
        for tile in range(tiles):
            for head in range(heads):
                # The scores are in fp32, as in SDPA. `to_mkldnn` makes torch multiply with oneDNN.
                queries = (query[tile, head].float() * scale).to_mkldnn()
                scores = linear(queries, key[tile, head].float().contiguous()).to_dense()
                output[tile, head] = scores.softmax(-1).bfloat16() @ value[tile, head]
    return output


def block_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, is_causal: bool) -> Tensor:
    """Compute masked attention for one block of a prefix tree, with a backward pass.

    `query` and the result are (1, heads, queries, head size), and `key` and `value` are (1, key heads, keys, head
    size). `mask` is additive: (queries, keys). The queries belong to the same tokens as the last keys. `is_causal`
    promises that no query sees a later key, so those are skipped. The scores have the values' dtype, as in
    transformers' eager attention.
    """
    with torch.autocast("cpu", enabled=False):
        output = _Attention.apply(query[0].to(value.dtype), key[0].to(value.dtype), value[0], mask, scale, is_causal)
    return output[None]


def _chunk_probs(query: Tensor, key: Tensor, mask: Tensor, is_causal: bool) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield the attention probabilities for a chunk of queries at a time.

    Each item has the chunk's slice of the queries, those queries as (key heads, group * chunk, head size), and their
    probabilities as (key heads, group * chunk, visible keys). A group is the query heads that share one key head.
    """
    heads, count, head_size = query.shape
    for start in range(0, count, QUERIES_AT_A_TIME):
        chunk = slice(start, min(start + QUERIES_AT_A_TIME, count))
        visible = key.shape[1]
        if is_causal:
            visible -= count - chunk.stop
        queries = query[:, chunk].reshape(len(key), -1, head_size)
        scores = queries @ key[:, :visible].mT
        scores.view(heads, -1, visible).add_(mask[chunk, :visible])
        yield chunk, queries, scores.softmax(-1)


class _Attention(torch.autograd.Function):
    """Computes attention in chunks of queries, on tensors of shape (heads, tokens, head size).

    The backward pass computes the probabilities again, so that memory does not grow with the square of a row's length.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, is_causal: bool
    ) -> Tensor:
        query = query * scale
        output = value.new_empty(query.shape[1], len(query), value.shape[2]).transpose(0, 1)
        for chunk, _, probs in _chunk_probs(query, key, mask, is_causal):
            output[:, chunk] = (probs @ value[:, : probs.shape[2]]).view(len(query), -1, value.shape[2])
        ctx.save_for_backward(query, key, value, mask, output)
        ctx.scale, ctx.is_causal = scale, is_causal
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, output = ctx.saved_tensors
        grad_query = torch.empty_like(query)
        grad_key, grad_value = torch.zeros(key.shape), torch.zeros(value.shape)  # summed in fp32
        # The softmax's gradient is probs * (grad_probs - mean), where the mean is weighted by the probabilities.
        means = (grad_output.float() * output).sum(-1, keepdim=True).to(value.dtype)
        for chunk, queries, probs in _chunk_probs(query, key, mask, ctx.is_causal):
            visible = probs.shape[2]
            grad_chunk = grad_output[:, chunk].reshape(len(key), -1, grad_output.shape[2])
            mean = means[:, chunk].reshape(len(key), -1, 1)
            grad_scores = (grad_chunk @ value[:, :visible].mT).sub_(mean).mul_(probs)
            grad_query[:, chunk] = (grad_scores @ key[:, :visible]).view(len(query), -1, query.shape[2])
            grad_key[:, :visible] += grad_scores.mT @ queries
            grad_value[:, :visible] += probs.mT @ grad_chunk
        return grad_query.mul_(ctx.scale), grad_key, grad_value, None, None, None
