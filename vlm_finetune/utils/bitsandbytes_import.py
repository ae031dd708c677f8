"""Imports bitsandbytes without a download."""

import logging
import os
import sys
from importlib import import_module
from importlib.util import find_spec

_NO_COMPILER = "TORCHDYNAMO_DISABLE"


def import_bitsandbytes(compiled: bool = True) -> None:
    """Call it before PEFT is imported, which imports bitsandbytes too.

    On a CPU with AVX512-BF16, that import fetches native code from the Hub through `kernels`, for a weight layout that
    we switch off. It does without if `kernels` seems to be missing.

    It also wraps a few kernels in `torch.compile`, which imports the whole compiler. They work without that too.
    """
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing `kernels`
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    switches = {} if compiled or _NO_COMPILER in os.environ else {_NO_COMPILER: "1"}
    os.environ.update(switches)
    try:
        import_module("bitsandbytes")
    finally:
        for name in switches:
            del os.environ[name]
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
