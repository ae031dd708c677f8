"""Fine-tune Hugging Face vision-language models. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"
__all__ = [
    "FinetuneDataModule",
    "FinetuneModule",
    "Predictor",
    "Settings",
    "UserError",
    "default_recipe",
    "evaluate",
    "export",
]

# Resolved on first use, so that `--help` does not wait for torch.
_HOMES = {
    "FinetuneDataModule": "data.batching.datamodule",
    "FinetuneModule": "training.module",
    "Predictor": "inference.predictor",
    "Settings": "config",
    "UserError": "errors",
    "default_recipe": "recipe",
    "evaluate": "evaluation.evaluate",
    "export": "exporters.export",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
