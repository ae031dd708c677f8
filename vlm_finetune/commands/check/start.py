"""What the plan says about `--init-from`, and what it refuses before any weights load."""

from collections.abc import Iterator

import torch
from peft import PeftModel
from torch import nn

from vlm_finetune.config import Settings
from vlm_finetune.config.init_from import InitSource
from vlm_finetune.models.init_from import fill_adapter, with_adapter_merged
from vlm_finetune.models.loading import outline_base
from vlm_finetune.models.signature import weights_signature
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.errors import UserError


def start_facts(spec: ModelSpec, settings: Settings, outline: nn.Module) -> Iterator[tuple[str, str]]:
    if not settings.model.init_from:
        return
    start, data = InitSource.find(settings.model.init_from), settings.data
    if spec.commit is None:  # a model from the Hub would be downloaded, so that waits for training
        refuse_other_base(spec, start)
    if isinstance(outline, PeftModel):
        fill_adapter(outline, start)
    elif not start.is_full:
        with torch.device("meta"):
            with_adapter_merged(outline_base(spec, settings.model), start)
    weights = "whole model" if start.is_full else "adapter" + ", merged into the model" * settings.model.full
    shown = [f"--max-image-tokens {settings.model.max_image_tokens}"] if spec.reads_images else []
    shown += [f"{flag} {text!r}" for flag, text in (("--prompt", data.prompt), ("--system", data.system)) if text]
    yield "Start", "; ".join([f"{start.name} (its {weights})", *shown])
    if not start.sources:
        yield "Note", f"{start.name} has no record of its training: `evaluate` cannot tell which rows it has seen."
    if start.run is None:
        yield "Note", "Check that --model, --max-image-tokens, --prompt and --system are those that the adapter had."


def refuse_other_base(spec: ModelSpec, start: InitSource) -> None:
    if (expected := start.sources.get("base_weights")) and weights_signature(spec) != expected:
        raise UserError(
            f"--model {spec.name} does not have the weights that --init-from {start.name} was trained on. "
            "Leave --model and model.revision out, or name a copy of that run's base model."
        )
