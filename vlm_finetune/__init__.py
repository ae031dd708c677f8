"""Fine-tunes Hugging Face vision-language models. The names in `__all__` are the whole public API.

To read the code, start with `module.py`, `datamodule.py` and `strategies.py`. These words are used everywhere:

- A "record" is one item of a dataset as its file has it. A "row" is the conversation that is made from it.
- A "step" is one optimizer step. A "pass" is one forward and backward pass over one micro-batch.
- The "stock pass" computes as transformers does. The "fast path" gives the same results with less work.
- A "filler" is a tiny micro-batch without loss, which lets a rank join the other ranks' collectives.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# The module of each public name. It is imported on first use, so that `--help` does not wait for torch.
# Type checkers read `__init__.pyi`.
_HOMES = {
    "Family": "models.families",
    "Features": "models.families",
    "FinetuneDataModule": "datamodule",
    "FinetuneModule": "module",
    "Generation": "data.row",
    "MicroBatch": "data.batch",
    "Objective": "training.objectives.base",
    "ObjectiveNeeds": "config.objective",
    "Pixels": "models.families",
    "Predictor": "commands.predict.predictor",
    "Row": "data.row",
    "Run": "commands.train.api",
    "RunError": "utils.errors",
    "Server": "commands.serve.server",
    "Settings": "config",
    "Split": "data.splits",
    "StepBatch": "data.batch",
    "StepContext": "training.objectives.base",
    "UserError": "utils.errors",
    "compare": "commands.compare.compare",
    "default_recipe": "config.recipe",
    "evaluate": "commands.evaluate.evaluate",
    "export": "commands.export.export",
    "make_strategy": "strategies",
    "serve": "commands.serve.server",
    "skipped_token_ids": "data.collate",
    "train": "commands.train.api",
    "tune": "commands.tune.api",
}
__all__ = list(_HOMES)
_WITHOUT_TORCH = (
    "commands.train.api",
    "commands.tune.api",
    "config",
    "config.objective",
    "config.recipe",
    "utils.errors",
)


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Merely importing a library can change global state. For example, Rich draws a random number when it loads.
    isolation = import_module(f"{__name__}.utils.isolation")
    with isolation.python_state() if _HOMES[name] in _WITHOUT_TORCH else isolation.isolated():
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
