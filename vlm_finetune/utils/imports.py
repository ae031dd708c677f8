"""Imports the libraries that are optional, or that need care when they load."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from vlm_finetune.utils.errors import UserError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import and return `module`. If it is missing, raise a `UserError` that says which extra `purpose` needs."""
    try:
        return import_module(module)
    except ImportError as error:
        install = f"In the project's folder, run: pip install '.[{extra}]'"
        raise UserError(f"{purpose} needs the {extra} extra ({error}). {install}") from error


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if it is installed, without a download. Call this before importing PEFT, which imports it.

    On a CPU with AVX512-BF16, bitsandbytes fetches native code from the Hub through the `kernels` package, for a weight
    layout that we switch off. It skips that if `kernels` seems to be missing.
    """
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing `kernels`
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
