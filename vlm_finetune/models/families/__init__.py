"""Defines the table of model families. A family describes what is special about the models of one `config.model_type`.

To add a family, write one file in this folder and add a line to `FAMILIES`. A user's own family needs neither: it is
passed as `model.family`.
"""

import copy
from typing import Any

from vlm_finetune.config.model import FAMILY_TABLE, USUAL_IMAGE_TOKENS
from vlm_finetune.models.families.base import Family, Features, Pixels
from vlm_finetune.models.families.gemma import Gemma3, Gemma4
from vlm_finetune.models.families.general import Cohere2Vision, DeepseekOcr2, General, Hunyuan
from vlm_finetune.models.families.idefics import Idefics, SmolVLM2
from vlm_finetune.models.families.internvl import InternVL
from vlm_finetune.models.families.lfm2 import Lfm2VL
from vlm_finetune.models.families.llava import Llava
from vlm_finetune.models.families.llava_next import LlavaNext, LlavaOneVision
from vlm_finetune.models.families.mistral import Mistral3
from vlm_finetune.models.families.mllama import Mllama
from vlm_finetune.models.families.paligemma import PaliGemma
from vlm_finetune.models.families.qwen import Qwen2VL, Qwen3VL, Qwen25VL, Qwen35
from vlm_finetune.models.families.seq2seq import Seq2Seq
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.user_code import UserFunction, code_name, user_errors

__all__ = ["Family", "Features", "Pixels", "family_of", "is_specific", "users_family"]

FAMILIES: dict[str, type[Family]] = {
    "cohere2_vision": Cohere2Vision,
    "deepseek_ocr2": DeepseekOcr2,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "hunyuan_vl": Hunyuan,
    "idefics3": Idefics,
    "internvl": InternVL,
    "lfm2_vl": Lfm2VL,
    "llava": Llava,
    "llava_next": LlavaNext,
    "llava_onevision": LlavaOneVision,
    "mistral3": Mistral3,
    "mllama": Mllama,
    "paligemma": PaliGemma,
    "qwen2_5_vl": Qwen25VL,
    "qwen2_vl": Qwen2VL,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "qwen4": Qwen35,
    "qwen4_moe": Qwen35,
    "shieldgemma2": Gemma3,
    "smolvlm": SmolVLM2,
}


class _UnlistedQwen(Family):
    """Stands for Qwen's mixture-of-experts models in runs that began before those had a family."""

    box_convention = "qwen3"


_BEFORE_TABLE_2: dict[str, type[Family]] = {
    **dict.fromkeys(("internvl", "lfm2_vl", "llava_next", "llava_onevision", "mistral3"), Family),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_vl_moe"), _UnlistedQwen),
}
"""The entries in which edition 1 of the table differs from edition 2.

A saved run keeps its edition, so that its images, clips, boxes and LoRA targets stay as they began.
"""
_BEFORE_TABLE_3: dict[str, type[Family]] = dict.fromkeys(
    ("cohere2_vision", "qwen4", "qwen4_moe", "shieldgemma2"), Family
)
_CLIPS_AS_IMAGES_BEFORE_TABLE_3 = ("gemma4", "internvl", "llava_onevision")


def family_of(model_type: str, is_seq2seq: bool = False, table: int = FAMILY_TABLE) -> Family:
    """Return the built-in family for a model type, from this edition of the table. An unlisted type gets a default."""
    if table >= 3:
        return FAMILIES.get(model_type, Seq2Seq if is_seq2seq else General)()
    families = FAMILIES | _BEFORE_TABLE_3 | (_BEFORE_TABLE_2 if table < 2 else {})
    family = families.get(model_type, Seq2Seq if is_seq2seq else Family)()
    family.default_budget = USUAL_IMAGE_TOKENS
    if model_type in _CLIPS_AS_IMAGES_BEFORE_TABLE_3:
        family.video = None
    return family


def is_specific(family: Family) -> bool:
    """Return whether a family is, or derives from, a built-in one that knows how its model takes images."""
    parents = [parent for parent in type(family).__mro__ if parent is not Family]
    return not isinstance(family, General) and any(map(is_builtin, parents))


def is_builtin(family_class: type) -> bool:
    """Return whether this package defines the class."""
    return family_class.__module__.startswith(__name__)


def users_family(given: Any) -> Family:
    """Return the family that `model.family` gives as a class or as an instance.

    An exception in one of the user's methods becomes a `UserError` that names its file and line.
    """
    family_class = given if isinstance(given, type) else type(given)
    if not issubclass(family_class, Family):
        raise UserError(
            f"model.family must be a subclass of vlm_finetune.Family or an instance of one, not {code_name(given)}."
        )
    with user_errors("model.family"):
        # The user's instance is copied, so that nothing here changes the digest of its attributes.
        family = family_class() if given is family_class else copy.copy(given)
    guarded: Family = copy.copy(family)
    for parent in family_class.__mro__:
        if is_builtin(parent):
            continue
        for name in vars(parent):
            if not name.startswith("_") and callable(getattr(Family, name, None)):
                vars(guarded)[name] = UserFunction(getattr(family, name), "model.family")
    return guarded
