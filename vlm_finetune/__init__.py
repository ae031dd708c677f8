"""Fine-tune Hugging Face vision-language models. The names in `__all__` are the whole public API."""

from contextlib import nullcontext
from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Resolved on first use, so that `--help` does not wait for torch. Type checkers read `__init__.pyi`.
_HOMES = {
    "FinetuneDataModule": "data.batching.datamodule",
    "FinetuneModule": "training.module",
    "Predictor": "inference.predictor",
    "Run": "api",
    "RunError": "errors",
    "Server": "serving.server",
    "Settings": "config",
    "UserError": "errors",
    "compare": "evaluation.runs.compare",
    "default_recipe": "recipe",
    "evaluate": "evaluation.evaluate",
    "export": "exporters.export",
    "serve": "serving.server",
    "train": "api",
}
__all__ = list(_HOMES)
_WITHOUT_TORCH = ("api", "config", "errors", "recipe")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Importing the libraries changes global state too, and may fetch a kernel.
    with nullcontext() if _HOMES[name] in _WITHOUT_TORCH else import_module(f"{__name__}.isolation").isolated():
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
