"""Defines the family of PaliGemma and PaliGemma 2."""

import inspect
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from vlm_finetune.models.families.base import Family, Features


class PaliGemma(Family):
    """PaliGemma reads the images and the question as a prefix, whose tokens attend to each other in both directions."""

    mixes_image_and_text_rows = True
    only_embeds_images = True
    batches_images = True
    has_prefix = True
    box_convention = "paligemma"
    # The processor adds a BOS after the images, and a newline after the prompt.
    chat_template = (
        "{% for turn in messages if turn.content is not string %}"
        "{% for part in turn.content if part.type == 'image' %}<image>{% endfor %}{% endfor %}"
        "{% for turn in messages %}{{ '' if loop.first else '\\n' }}"
        "{% if turn.content is string %}{{ turn.content }}{% else %}"
        "{% for part in turn.content if part.type == 'text' %}{{ part.text }}{% endfor %}{% endif %}"
        "{{ eos_token if turn.role == 'assistant' else '' }}{% endfor %}"
    )

    def page_scale(self, processor: Any, width: int, height: int) -> float:
        return processor.image_processor.size["width"] / min(width, height)

    def size_class(self, processor: Any, width: int, height: int) -> Hashable:
        return None

    def why_no_features(self, processor: Any, config: PreTrainedConfig) -> str | None:
        return None  # its token types mark the prefix, and come with the batch

    def positions(self, model: PreTrainedModel, input_ids: Tensor, images: Sequence[Features]) -> Tensor:
        return super().positions(model, input_ids, images) + 1

    def finish_logits(self, config: PreTrainedConfig, logits: Tensor) -> Tensor:
        return super().finish_logits(config, logits) if _caps_logits() else logits


@cache
def _caps_logits() -> bool:
    """Return whether the installed transformers soft-caps PaliGemma's logits. Older releases ignore Gemma 2's cap."""
    return "final_logit_softcapping" in inspect.getsource(transformers.PaliGemmaForConditionalGeneration.forward)
