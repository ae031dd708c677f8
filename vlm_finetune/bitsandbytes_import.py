"""Imports bitsandbytes without a download."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec


def import_bitsandbytes() -> None:
    """Call it before PEFT is imported, which imports bitsandbytes too.

    On a CPU with AVX512-BF16, that import fetches native code from the Hub through `kernels`, for a weight layout that
    we switch off. It does without if `kernels` seems to be missing.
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
