"""Works out on the host where a Qwen tower's patches lie, so that the tower never waits for its device.

Given only the images' grids, the tower does this itself on the device, and reads the results back many times.
"""

from typing import Any

from torch import Tensor
from transformers import vision_utils
from transformers.utils.generic import is_flash_attention_requested

from vlm_finetune.utils.ranks import to_device

_WINDOW_BOUNDS = ("cu_seqlens", "cu_window_seqlens")


def patch_layout(tower: Any, grid: Tensor) -> dict[str, Tensor]:
    """Return the tower's optional arguments for this `image_grid_thw`, which is on the CPU.

    The bounds of the attention windows stay on the CPU, unless transformers gives them to FlashAttention.
    """
    layout = {
        "position_ids": vision_utils.get_vision_position_ids(grid, tower.spatial_merge_size),
        "cu_seqlens": vision_utils.get_vision_cu_seqlens(grid),
        **_windows(tower, grid),
        **_position_embedding_weights(tower, grid),
    }
    on_host = () if is_flash_attention_requested(tower.config) else _WINDOW_BOUNDS
    return {name: value if name in on_host else to_device(value, tower.device) for name, value in layout.items()}


def _windows(tower: Any, grid: Tensor) -> dict[str, Tensor]:
    """Return the order of the patches and the bounds of the windows, for a tower that has windows, as in Qwen2.5-VL."""
    if not hasattr(tower, "window_size"):
        return {}
    order, bounds = vision_utils.get_vision_window_index(
        grid, tower.spatial_merge_size, tower.window_size, tower.patch_size
    )
    return {"window_index": order, "cu_window_seqlens": bounds}


def _position_embedding_weights(tower: Any, grid: Tensor) -> dict[str, Tensor]:
    """Return how to interpolate the learnt position embeddings, for a tower that has them, as in Qwen3-VL."""
    if not hasattr(tower, "num_grid_per_side"):
        return {}
    indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
        grid,
        num_grid_per_side=tower.num_grid_per_side,
        mode=tower.interpolation_mode,
        align_corners=tower.interpolation_align_corners,
        spatial_merge_size=tower.spatial_merge_size,
    )
    return {"interp_indices": indices, "interp_weights": weights}
