"""Tries 4-bit weights, Liger and two processes, and compares each with a stock step of the built-in model."""

import copy
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch

from vlm_finetune.commands.doctor.trial_model import TrialModel
from vlm_finetune.commands.doctor.two_ranks import STRATEGIES
from vlm_finetune.config import Settings
from vlm_finetune.engine.fast_path import STOCK
from vlm_finetune.engine.self_check import GRADIENT_TOLERANCES, TOLERANCES
from vlm_finetune.models.devices import device_type
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.utils.errors import first_line

FOUR_BIT_TOLERANCE = 0.5
"""Rounding to 4 bits moves the built-in model's gradient by a quarter. A broken kernel moves it by all of its size."""
TWO_PROCESS_TOLERANCE = 1e-3
TWO_PROCESS_SECONDS = 180
_CAUSE = re.compile(r"\w*(?<!ChildFailed)Error: .+|Signal \d+ \(\w+\)")
"""Finds, in torchrun's log, the exception that a rank raised or the signal that killed it."""


@dataclass(frozen=True)
class Finding:
    """Contains the result of trying one mode. Its fields are keys of the JSON that `doctor` writes."""

    verdict: Literal["works", "off", "fails", "wrong"]
    """`off`: it cannot be tried here. `fails`: it would stop a run. `wrong`: a run would go on with wrong results."""
    detail: str


def four_bits(settings: Settings) -> Finding:
    """Try a step with 4-bit weights, and compare its gradient with that of unquantised weights."""
    if not find_spec("bitsandbytes"):
        return Finding("off", "bitsandbytes is missing: pip install bitsandbytes")

    def attempt() -> Finding:
        error = _gradient_error(settings, _model_with(settings, "use_4bit"))
        return _judged(error, FOUR_BIT_TOLERANCE, "the gradient is {:.1e} from that of unquantised weights")

    return _tried(attempt, "pip install --upgrade bitsandbytes")


def liger(settings: Settings) -> Finding:
    """Try a step with Liger's kernels, and compare its gradient with the stock one."""
    if device_type(settings.trainer.accelerator) != "cuda":
        return Finding("off", "it needs an NVIDIA or AMD GPU")
    if not find_spec("liger_kernel"):
        return Finding("off", "it is missing: pip install liger-kernel")

    def attempt() -> Finding:
        loaded = _model_with(settings, "use_liger")
        assert loaded.network.liger
        missing = {"RMSNorm", "SwiGLU", "cross-entropy"} - loaded.network.liger.kernels
        if missing:
            raise RuntimeError(f"a run would leave out its {', '.join(sorted(missing))}")
        tolerance = GRADIENT_TOLERANCES * TOLERANCES[loaded.network.dtype]
        return _judged(_gradient_error(settings, loaded), tolerance, "the gradient is {:.1e} from the stock one")

    return _tried(attempt, "pip install --upgrade liger-kernel triton, and install a C compiler")


@contextmanager
def two_processes(settings: Settings, rows: int, folder: Path) -> Iterator[Callable[[], Finding]]:
    """Start a step over all `rows` of the dataset, on two ranks with each strategy, in the background.

    Yield a function that waits for the ranks, and compares their loss and gradient norm with those of one device.
    """
    settings = copy.deepcopy(settings)
    has_two_gpus = device_type(settings.trainer.accelerator) == "cuda" and torch.cuda.device_count() > 1
    settings.trainer.accelerator, settings.model.precision = "gpu" if has_two_gpus else "cpu", "fp32"
    keywords = {
        "model": settings.model.name,
        "dataset": settings.data.dataset,
        "cache_dir": settings.fast.cache_dir,
        "max_image_tokens": settings.model.max_image_tokens,
        "accelerator": settings.trainer.accelerator,
        "precision": "fp32",
        "devices": 2,
        "max_steps": 1,
        "gbs": rows,
    }
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["--nproc-per-node=2", "-m", "vlm_finetune.commands.doctor.two_ranks", str(folder), json.dumps(keywords)]

    def attempt() -> Finding:
        loss, gradient = TrialModel(settings).step(STOCK)
        status, errors = process.wait(TWO_PROCESS_SECONDS), {}
        for strategy, name in STRATEGIES.items():
            run = RunFolder(folder / strategy)
            if not run.summary.is_file():
                cause = _CAUSE.search((folder / "log").read_text(errors="replace"))
                raise RuntimeError(f"{name} ended with {cause[0] if cause else f'status {status}'}")
            (step,) = run.read_metrics()
            errors[name] = max(abs(step["loss"] / loss - 1), abs(step["grad_norm"] / gradient.norm().item() - 1))
        if status:
            raise RuntimeError(f"the processes ended with status {status}")
        where = "two GPUs" if has_two_gpus else "the CPU"
        listing = " and ".join(f"{error:.1e} with {name}" for name, error in errors.items())
        is_right = all(error <= TWO_PROCESS_TOLERANCE for error in errors.values())
        return Finding("works" if is_right else "wrong", f"a step on {where} differs from one device's by {listing}")

    with (folder / "log").open("w") as log:
        process = subprocess.Popen([*launcher, *command], stdout=log, stderr=log)
    try:
        yield lambda: _tried(attempt, "NCCL_P2P_DISABLE=1, and a larger /dev/shm" if has_two_gpus else "--devices 1")
    finally:
        process.terminate()  # torchrun passes it on
        process.wait()


def _model_with(settings: Settings, mode: str) -> TrialModel:
    """Load the model with one switch of `settings.model` turned on, such as `use_4bit`."""
    changed = copy.deepcopy(settings)
    setattr(changed.model, mode, True)
    return TrialModel(changed)


def _gradient_error(settings: Settings, loaded: TrialModel) -> float:
    """Return the relative error of `loaded`'s gradient on its fast path, against a stock step with `settings`."""
    _, expected = TrialModel(settings).step(STOCK)
    _, found = loaded.step(loaded.verified_path())
    return ((found - expected).norm() / expected.norm()).item()


def _judged(error: float, tolerance: float, detail: str) -> Finding:
    """Return "works" if the error is within the tolerance, and else "wrong". `detail` is formatted with the error."""
    return Finding("works" if error <= tolerance else "wrong", detail.format(error))


def _tried(attempt: Callable[[], Finding], advice: str) -> Finding:
    """Call `attempt`, and turn any exception into the finding "fails", with this advice."""
    try:
        return attempt()
    except Exception as failure:  # finding out what fails is the point
        return Finding("fails", f"{type(failure).__name__}: {first_line(failure)}. Try: {advice}")
