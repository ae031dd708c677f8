"""Finds the last frozen point of a vision side that is partly tuned. Features can be stored at that point."""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from vlm_finetune.config import Settings
from vlm_finetune.models.anatomy import (
    connector_names,
    output_blocks,
    patch_layer,
    tower_blocks,
    used_blocks,
    vision_parameters,
)


@dataclass(frozen=True)
class VisionCut:
    """Divides the vision side into a frozen part, whose results never change, and the tail that follows it."""

    stored: dict[str, nn.Module]
    """The frozen modules whose outputs the tail reads, in the order in which they run. The last one is at the cut."""
    skipped: list[nn.Module]
    """The tower's other blocks that the tail does not need."""
    tail_blocks: list[nn.Module]
    """The blocks after the cut. There are none if only the connector is tuned."""
    connector: list[nn.Module]

    @property
    def tail(self) -> list[nn.Module]:
        """Return the modules after the cut that may have tuned weights."""
        return [*self.tail_blocks, *self.connector]

    @property
    def tail_parameters(self) -> set[nn.Parameter]:
        return {parameter for module in self.tail for parameter in module.parameters()}


def find_cut(model: PreTrainedModel, settings: Settings) -> VisionCut | None:
    """Return the cut before the first tuned part of the vision side.

    Return None if nothing there is tuned, or if the whole tower is. The cut is read from the model's weights, so it is
    also found in a saved adapter that has no run folder.
    """
    tuned = {value for name, value in vision_parameters(model).items() if value.requires_grad or is_in_adapter(name)}
    blocks = used_blocks(model) if tuned and not settings.model.train_vision else []
    if not blocks:
        return None
    first = next((number for number, block in enumerate(blocks) if tuned & set(block.parameters())), len(blocks))
    stored = {f"block_{number}": blocks[number] for number in (*output_blocks(model), first - 1) if 0 <= number < first}
    if not stored:  # every block is tuned
        patches = patch_layer(model)
        if patches is None:
            return None
        stored = {"patches": patches}
    needed = {*stored.values(), *blocks[first:]}
    skipped = [block for block in tower_blocks(model) if block not in needed]
    cut = VisionCut(stored, skipped, blocks[first:], [model.get_submodule(name) for name in connector_names(model)])
    return cut if tuned <= cut.tail_parameters else None


def is_in_adapter(name: str) -> bool:
    """Return whether the parameter with this name belongs to a PEFT adapter, and not to the base model."""
    return ".lora_" in name or ".modules_to_save." in name
