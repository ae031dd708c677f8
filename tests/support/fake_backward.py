"""Autograd's walk over a graph, in Python. torch's own asks the driver for streams, which fake CUDA tensors lack.

Each node's backward function is the real one. Hooks are not called, and nothing is freed early.
"""
# ruff: noqa: SLF001

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge


@torch.no_grad()
def run_backward(outputs, gradients, retain_graph, create_graph, inputs, *_, accumulate_grad, **__):
    assert not create_graph
    waiting, arrived = set(), {}

    def send(node, place, gradient):
        wanted = node._input_metadata[place]
        gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
        arrived[node, place] = arrived[node, place] + gradient if (node, place) in arrived else gradient
        waiting.add(node)

    for output, gradient in zip(outputs, gradients, strict=True):
        send(*get_gradient_edge(output)[:2], gradient)
    while inner := [node for node in waiting if not hasattr(node, "variable")]:
        waiting.remove(node := max(inner, key=lambda each: each._sequence_nr()))
        given = [arrived.get((node, place)) for place in range(len(node._input_metadata))]
        for (earlier, place), gradient in zip(node.next_functions, _step_back(node, given), strict=True):
            if earlier is not None and gradient is not None:
                send(earlier, place, gradient)
    if not accumulate_grad:
        return tuple(arrived.get(get_gradient_edge(each)[:2]) for each in inputs)
    for leaf in waiting:
        if not inputs or any(leaf.variable is each for each in inputs):
            if leaf.variable.grad is None and arrived[leaf, 0].is_contiguous():  # torch takes it over without a copy
                leaf.variable.grad = arrived[leaf, 0]
            else:
                leaf(arrived[leaf, 0])


def _step_back(node, given):
    """One gradient for each of `node.next_functions`."""
    is_ours = isinstance(node, BackwardCFunction)
    results = node.apply(*given) if is_ours else node(*given)
    results = results if isinstance(results, tuple) else (results,)
    if not is_ours:
        return results
    # A Function answers for each of its arguments, and only its tensors have edges.
    needed = iter([result for result, needs in zip(results, node.needs_input_grad, strict=False) if needs])
    return [None if earlier is None else next(needed) for earlier, _ in node.next_functions]
