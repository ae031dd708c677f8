"""What the plan says about `--init-from`, and what it refuses before any weights load."""

from collections.abc import Iterator

import torch
from peft import PeftModel
from torch import nn

from vlm_finetune.config import Settings
from vlm_finetune.config.init_from import InitSource
from vlm_finetune.config.model import FAMILY_TABLE
from vlm_finetune.models.families import family_of
from vlm_finetune.models.init_from import fill_adapter, with_adapter_merged
from vlm_finetune.models.loading import outline_base
from vlm_finetune.models.signature import weights_signature
from vlm_finetune.models.spec import ModelSpec
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.terminal import counted, visible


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


def upload_facts(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for each service that the run sends something to."""
    result = "the model" if settings.model.full else "the adapter"
    if settings.wandb.project or settings.wandb.table_rows:
        yield "W&B", visible(_sent_to_wandb(settings, result))
    if settings.hub.repo:
        access = "private" if settings.hub.private else "public"
        prompt = "shows the prompt and the tools" if settings.hub.card_prompt else "shows no prompt"
        sent = f"{result}, its processor and a model card that {prompt}"
        yield "Hub", visible(f"The {access} repository {settings.hub.repo} gets {sent}. No rows or images are sent.")


def _sent_to_wandb(settings: Settings, result: str) -> str:
    wandb = settings.wandb
    if wandb.project:
        sent = f"the metrics, the settings and {result}" if wandb.artifact else "the metrics and the settings"
        always = f"The project {wandb.project} gets {sent}."
    else:
        always = "A WandbLogger in the recipe gets the metrics."
    if not wandb.table_rows:
        return f"{always} No images, rows or prompts are sent; to send some, pass --wandb-rows N."
    kinds = "validation rows and of training rows" if settings.objective.needs.generates else "validation rows"
    return (
        f"{always} With --wandb-rows, it also gets the prompt and tables of {kinds}: "
        f"up to {counted(wandb.table_rows, 'row')} each, with images, questions, references and answers."
    )


def model_notes(spec: ModelSpec, settings: Settings, outline: nn.Module) -> Iterator[str]:
    model = settings.model
    if type(spec.family) is not type(family_of(spec.config.model_type, spec.is_seq2seq)):
        yield (
            f"These settings are from before {spec.config.model_type} had an image budget, so none applies. "
            f"A new run gets it with --set model.family_table={FAMILY_TABLE}."
        )
    if spec.family.has_prefix:
        yield "This model reads its prompt both ways, so the loss covers a row's last answer and nothing before it."
    # transformers holds a layer's experts in tensors of three axes, which are no linear layers.
    experts = [each for name, each in outline.named_parameters() if ".experts." in name and each.ndim == 3]
    if not experts:
        return
    share = f"{sum(each.numel() for each in experts) / sum(each.numel() for each in outline.parameters()):.0%}"
    if model.quantisation_flag:
        yield f"{model.quantisation_flag} cannot quantise the experts, which are {share} of the weights."
    if model.full:
        yield "The routers are trained without their load-balancing loss, which would depend on the devices and --mbs."
    elif not settings.lora.extra.get("target_parameters"):
        yield f"LoRA leaves the experts ({share} of the weights) as they are. lora.target_parameters reaches them."
