"""Chooses the shortcuts, which are faster implementations of single operations, and installs their kernels.

The parts of the fast path avoid work. Shortcuts make the remaining work cheaper. The start-up comparison checks both.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from vlm_finetune.config import Settings
from vlm_finetune.engine.fast_path import FastPath
from vlm_finetune.engine.kernels import product_attention
from vlm_finetune.engine.kernels.adapter_casts import matrices_of
from vlm_finetune.engine.kernels.adapter_first import adapter_first_forwards
from vlm_finetune.engine.kernels.fused_layers import fused_layer_forwards
from vlm_finetune.engine.kernels.fused_lora import fused_lora_forwards, is_plain_lora
from vlm_finetune.engine.kernels.fused_tower import fused_tower_forwards
from vlm_finetune.engine.overrides import Forwards, is_stock
from vlm_finetune.engine.tree.varlen import has_varlen_kernel
from vlm_finetune.models.anatomy import language_layers, tower_layers, vision_tower
from vlm_finetune.models.families import Family

SHORTCUTS = {
    "fused_lora": "plain LoRA on unquantised layers, or on 4-bit layers with bf16 or fp16",
    "adapter_first": "plain LoRA under ZeRO-3, and bf16 or fp16",
    "fused_layers": "packing and Llama-like layers",
    "fused_tower": "a vision tower of the Qwen family",
    "merged_inputs": "a GPU, packing, and a family that only embeds its images",
    "product_attention": "an AMD CPU with AVX-512, and bf16",
    "tower_batches": "a GPU, and a family whose tower takes batches",
    "varlen_attention": "packing, 16 bits and an NVIDIA GPU of compute capability 8.0",
    "compiled_layers": "--set fast.compile=true",
}
"""The name of each shortcut, with what it needs, in the words that `doctor` shows."""
TOWER_SHORTCUTS = {"fused_tower", "product_attention", "varlen_attention"}
"""The shortcuts that can change what a frozen vision tower computes."""


def candidate_shortcuts(
    model: PreTrainedModel, family: Family, settings: Settings, dtype: torch.dtype
) -> tuple[str, ...]:
    """Return the names of the shortcuts that suit this model, device and dtype. They are not checked yet."""
    if settings.fast.plain or settings.data.collate_fn is not None or not settings.fast.shortcuts:
        return ()
    # ZeRO-3 gathers a weight only when its own module is called, and the fused kernels skip those calls.
    calls_every_module = settings.trainer.strategy == "deepspeed"
    device = model.get_input_embeddings().weight.device
    prefers_onednn = device.type == "cpu" and not calls_every_module and product_attention.is_faster_here()
    fuses_layers = not calls_every_module and not settings.fast.compile
    has_plain_lora = any(map(is_plain_lora, model.modules()))
    applies = {
        "fused_lora": has_plain_lora and not calls_every_module,
        "adapter_first": has_plain_lora and calls_every_module and dtype != torch.float32,
        "fused_layers": fuses_layers and bool(fused_layer_forwards(language_layers(model))),
        "fused_tower": not calls_every_module and bool(fused_tower_forwards(vision_tower(model), False)),
        "merged_inputs": family.only_embeds_images and device.type == "cuda",
        "product_attention": prefers_onednn and dtype == torch.bfloat16,
        "tower_batches": family.batches_images and device.type == "cuda",
        "varlen_attention": has_varlen_kernel(device, dtype),
        "compiled_layers": settings.fast.compile and not calls_every_module,
    }
    return tuple(name for name in SHORTCUTS if applies[name])


def shortcut_forwards(model: PreTrainedModel, path: FastPath) -> Forwards:
    """Return the forward functions with which the path's shortcuts replace those of the model's modules."""
    forwards: dict[nn.Module, Any] = {}
    layers = language_layers(model)
    if path.takes("compiled_layers"):
        for layer in layers:
            for name, module in layer.named_children():
                if (name == "mlp" or "norm" in name) and is_stock(module):
                    forwards[module] = partial(_compiled(type(module).forward), module)
    compiled = {inner for module in forwards for inner in module.modules()}
    forwards |= lora_forwards((module for module in model.modules() if module not in compiled), path)
    if path.takes("fused_layers"):
        forwards |= fused_layer_forwards(layers, getattr(model.get_decoder(), "norm", None))
    if path.takes("fused_tower"):
        forwards |= fused_tower_forwards(vision_tower(model), path.takes("varlen_attention"))
    if path.takes("product_attention"):
        forwards |= product_attention.tower_attention_forwards(tower_layers(model), forwards)
    return forwards


def lora_forwards(modules: Iterable[nn.Module], path: FastPath) -> Forwards:
    """Return the path's forward passes for the LoRA layers among `modules`."""
    if path.takes("fused_lora"):
        return fused_lora_forwards(modules)
    return adapter_first_forwards(modules) if path.takes("adapter_first") else {}


def language_adapters(model: PreTrainedModel, path: FastPath) -> list[nn.Linear]:
    """Return the matrices of the language model's layers that `fused_lora` computes.

    A tower's are left out. It may run several times in a pass, and its gradients would then be added up in 16 bits.
    """
    modules = (module for layer in language_layers(model) for module in layer.modules())
    return matrices_of(filter(is_plain_lora, modules)) if path.takes("fused_lora") else []


@cache
def _compiled(forward: Callable[..., Any]) -> Any:
    """Compile a class's forward function once, with dynamic shapes, so that it serves every layer and length."""
    return torch.compile(forward, dynamic=True)
