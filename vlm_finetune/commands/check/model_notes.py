"""What the plan says about a model that does not train as its flags suggest."""

from collections.abc import Iterator

from torch import nn

from vlm_finetune.config import Settings
from vlm_finetune.config.model import FAMILY_TABLE
from vlm_finetune.models.families import family_of
from vlm_finetune.models.spec import ModelSpec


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
