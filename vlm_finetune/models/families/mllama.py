"""Defines the Mllama (Llama 3.2 Vision) family."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from vlm_finetune.models.families.base import Family, Features, Pixels


class Mllama(Family):
    """Mllama has one token in the text for each image, and reads the image's tiles through cross-attention."""

    # The text before a row's first image attends to all of the batch's image slots, empty ones too.
    mixes_image_and_text_rows = False
    # `generate` would add the features to its cache again for each new token.
    generates_from_features = False

    def page_scale(self, processor: Any, width: int, height: int) -> float:
        tile, most = processor.image_processor.size["width"], processor.image_processor.max_image_tiles
        return tile * max(min(columns / width, most // columns / height) for columns in range(1, most + 1))

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        return None

    def pictures(self, processor: Any, pixels: Pixels, size: tuple[int, int]) -> list[Tensor]:
        return super().pictures(processor, pixels, size)[: int(pixels["aspect_ratio_mask"].sum())]

    def tokens_outside_text(self, config: PreTrainedConfig) -> int:
        vision = config.vision_config
        return int(vision.max_num_tiles * ((vision.image_size // vision.patch_size) ** 2 + 1))

    def encode_image(self, model: PreTrainedModel, pixels: Pixels) -> Features:
        parts = model.base_model
        wanted = {name: pixels[name] for name in ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")}
        states = parts.multi_modal_projector(parts.vision_model(**wanted).last_hidden_state)
        return {"states": states.flatten(0, -3), "tiles": pixels["aspect_ratio_mask"].sum().cpu()}

    def feature_inputs(self, model: PreTrainedModel, input_ids: Tensor, images: Sequence[Features]) -> dict[str, Any]:
        from transformers.models.mllama import processing_mllama as masks

        spans = [masks.get_cross_attention_token_mask(row, model.config.image_token_id) for row in input_ids.tolist()]
        tiles = torch.stack([image["tiles"] for image in images]).view(len(spans), -1).tolist()
        mask = masks.convert_sparse_cross_attention_mask_to_dense(
            spans, tiles, len(images[0]["states"]), input_ids.shape[1]
        )
        return {
            "cross_attention_states": torch.cat([image["states"] for image in images]),
            "cross_attention_mask": torch.from_numpy(mask).to(input_ids.device),
        }

    def image_output(self, images: Sequence[Features]) -> Any:
        return None

    def why_no_packing(self, config: PreTrainedConfig) -> str | None:
        return "the model reads images through cross-attention"

    def image_only_layers(self, model: PreTrainedModel) -> list[nn.Module]:
        return [model.get_decoder().layers[number] for number in model.config.text_config.cross_attention_layers]
