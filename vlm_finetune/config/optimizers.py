"""The optimizers that `optimizer.name` takes, under the names that transformers' `--optim` gives them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class OptimizerKind:
    module: str
    class_name: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def needs_bitsandbytes(self) -> bool:
        return self.module == "bitsandbytes.optim"

    @property
    def works_on_shards(self) -> bool:
        """The others keep state by block or by row, which does not survive being cut up among ranks."""
        return self.module == "torch.optim"


def _bitsandbytes(class_name: str) -> OptimizerKind:
    return OptimizerKind("bitsandbytes.optim", class_name)


OPTIMIZERS = {
    "adamw": OptimizerKind("torch.optim", "AdamW"),
    "adam": OptimizerKind("torch.optim", "Adam"),
    "sgd": OptimizerKind("torch.optim", "SGD"),
    "adagrad": OptimizerKind("torch.optim", "Adagrad"),
    "rmsprop": OptimizerKind("torch.optim", "RMSprop"),
    "adafactor": OptimizerKind(
        "transformers.optimization", "Adafactor", {"scale_parameter": False, "relative_step": False}
    ),
    "adamw_8bit": _bitsandbytes("AdamW8bit"),
    "paged_adamw_8bit": _bitsandbytes("PagedAdamW8bit"),
    "paged_adamw_32bit": _bitsandbytes("PagedAdamW32bit"),
    "lion_8bit": _bitsandbytes("Lion8bit"),
    "lion_32bit": _bitsandbytes("Lion32bit"),
    "paged_lion_8bit": _bitsandbytes("PagedLion8bit"),
    "paged_lion_32bit": _bitsandbytes("PagedLion32bit"),
}
SYNONYMS = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw_hf": "adamw", "adamw_bnb_8bit": "adamw_8bit"}
