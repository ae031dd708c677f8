"""What the settings ask for and this machine lacks. Recipes are validated and printed without these checks."""

import os
from collections.abc import Iterator
from importlib.util import find_spec

from vlm_finetune.config import Settings
from vlm_finetune.models.devices import device_problems, device_type


def machine_problems(settings: Settings) -> Iterator[str]:
    model, optimizer, device = settings.model, settings.optimizer, device_type(settings.trainer.accelerator)
    yield from device_problems(settings.trainer)
    if not find_spec("bitsandbytes"):
        wanted = [model.quantisation_flag, optimizer.kind.needs_bitsandbytes and f"The optimizer {optimizer.name}"]
        yield from (f"{what} needs bitsandbytes: pip install bitsandbytes" for what in wanted if what)
    if device == "mps" and optimizer.kind.needs_bitsandbytes:
        yield f"The optimizer {optimizer.name} does not run on an Apple GPU. Use --set optimizer.name=adamw."
    if settings.trainer.strategy == "deepspeed" and not find_spec("deepspeed"):
        yield "--strategy deepspeed needs the deepspeed extra: pip install deepspeed"
    if model.use_liger and not find_spec("liger_kernel"):
        yield "--use-liger needs the liger extra: pip install liger-kernel"
    if model.use_liger and device != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        yield f"--use-liger needs an NVIDIA or AMD GPU, and this run is on the {device}. Drop the flag."
