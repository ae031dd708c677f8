"""Fine-tune Hugging Face vision-language models. The names in `__all__` are the whole public API."""

from contextlib import nullcontext
from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Resolved on first use, so that `--help` does not wait for torch. Type checkers read `__init__.pyi`.
_HOMES = {
    "FinetuneDataModule": "datamodule",
    "FinetuneModule": "module",
    "Predictor": "commands.predict.predictor",
    "Run": "commands.train.api",
    "RunError": "utils.errors",
    "Server": "commands.serve.server",
    "Settings": "config",
    "UserError": "utils.errors",
    "compare": "commands.compare.compare",
    "default_recipe": "config.recipe",
    "evaluate": "commands.evaluate.evaluate",
    "export": "commands.export.export",
    "serve": "commands.serve.server",
    "train": "commands.train.api",
}
__all__ = list(_HOMES)
_WITHOUT_TORCH = ("commands.train.api", "config", "config.recipe", "utils.errors")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Importing the libraries changes global state too, and may fetch a kernel.
    with nullcontext() if _HOMES[name] in _WITHOUT_TORCH else import_module(f"{__name__}.utils.isolation").isolated():
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
