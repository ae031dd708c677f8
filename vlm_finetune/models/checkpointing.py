"""Switches activation checkpointing on and off for single layers.

A checkpointed layer keeps only its input, and runs again in the backward pass (Chen et al. 2016, arXiv:1604.06174).
"""

import warnings

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from vlm_finetune.models.anatomy import language_modules


def checkpoint_all_layers(model: PreTrainedModel) -> None:
    """Switch checkpointing on for every layer of the model."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # its new name came in transformers 5.23
        model.gradient_checkpointing_enable({"use_reentrant": False})
    # Only reentrant checkpointing needs these hooks, and they would send gradients into the frozen tower.
    model.disable_input_require_grads()


def checkpoint_first(stack: list[GradientCheckpointingLayer], count: int) -> None:
    """Checkpoint only the first `count` layers. The backward pass has freed the later ones before it gets to those."""
    for number, layer in enumerate(stack):
        layer.gradient_checkpointing = number < count


def trained_stacks(model: PreTrainedModel) -> list[list[GradientCheckpointingLayer]]:
    """Return the stacks of layers that can be checkpointed and are in training mode, the language model's first."""
    if not model.supports_gradient_checkpointing:
        return []
    language = language_modules(model)
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    lists.sort(key=lambda module: module not in language)
    stacks = (
        [layer for layer in each if isinstance(layer, GradientCheckpointingLayer) and layer.training] for each in lists
    )
    return [stack for stack in stacks if stack]
