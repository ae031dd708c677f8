"""Libraries that only some features need."""

from importlib import import_module
from types import ModuleType

from vlm_finetune.utils.errors import UserError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports `module`, or says how to install the extra that has it."""
    try:
        return import_module(module)
    except ImportError as error:
        install = f"In the project's folder, run: pip install '.[{extra}]'"
        raise UserError(f"{purpose} needs the {extra} extra ({error}). {install}") from error
