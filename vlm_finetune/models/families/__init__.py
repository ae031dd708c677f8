"""What differs by `config.model_type`. A new family is one file and a line in this table."""

from vlm_finetune.models.families.base import Family, Features, Pixels
from vlm_finetune.models.families.idefics import Idefics

__all__ = ["Family", "Features", "Pixels", "family_of"]

FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics,
    "smolvlm": Idefics,
}


def family_of(model_type: str) -> Family:
    return FAMILIES.get(model_type, Family)()
