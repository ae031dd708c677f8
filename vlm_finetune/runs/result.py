"""Writes a run's result: the adapter or the whole model, its processor and a model card."""

import copy
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig

from vlm_finetune.config import Settings
from vlm_finetune.config.migrations import adopt_result
from vlm_finetune.engine.network import Network
from vlm_finetune.models.adapter_names import rename_in_file
from vlm_finetune.models.lora import is_tuned
from vlm_finetune.models.shards import reshard, whole_value
from vlm_finetune.runs.card import model_card
from vlm_finetune.runs.folder import RunFolder
from vlm_finetune.runs.provenance import Provenance
from vlm_finetune.runs.shared_question import shared_question
from vlm_finetune.utils.errors import UserError, full_disk_explained
from vlm_finetune.utils.ownership import writing_folder
from vlm_finetune.utils.ranks import AgreedUserError, first_problem


def save_result(network: Network, settings: Settings, folder: Path, trainer: Trainer, step: int | None = None) -> None:
    """Write the weights that the network has now, into `folder`. Call it on every rank.

    `step` is the step that these weights are from, if it is not the Trainer's newest.
    """
    reshard(network)
    model, full = network.model, settings.model.full
    if full:
        weights = _gathered(model.state_dict(keep_vars=True), network.dtype, trainer)
    else:
        tuned = {name: value for name, value in model.named_parameters(remove_duplicate=False) if is_tuned(name, value)}
        weights = _gathered(dict(model.named_buffers()) | tuned, torch.float32, trainer)
    problem = None
    if trainer.is_global_zero:
        has_custom_rates = _has_custom_rates(settings, trainer)
        if settings.hub.card_prompt and settings.data.prompt is None:
            question = shared_question(trainer.datamodule.splits[0])  # type: ignore[attr-defined]
            settings = replace(settings, data=replace(settings.data, prompt=question))
        try:
            _write_files(network, settings, weights, folder, step or trainer.global_step, has_custom_rates)
        except UserError as error:
            problem = str(error)
    if problem := first_problem(problem):
        raise AgreedUserError(problem)


def _has_custom_rates(settings: Settings, trainer: Trainer) -> bool:
    """Tell whether the user's code has set the learning rates, through a factory or through `configure_optimizers`."""
    if settings.optimizer.factory or settings.schedule.factory or trainer.lr_scheduler_configs:
        return True
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    chosen = settings.optimizer
    ours = (settings.learning_rate, chosen.vision_lr, chosen.connector_lr_share * settings.learning_rate)
    return any(group.get("initial_lr", group.get("lr")) not in ours for group in groups)


def _write_files(
    network: Network, settings: Settings, weights: dict[str, Tensor], folder: Path, step: int, has_custom_rates: bool
) -> None:
    """Write the weights, the processor and the model card. Only rank 0 calls this."""
    run = RunFolder(folder.parent)
    adopt_result(
        folder, is_in_run_folder=folder in (run.adapter, run.model) and run.metrics.exists() and run.recipe.exists()
    )
    with full_disk_explained("save again, or continue with --resume"), writing_folder(folder) as staged:
        if settings.model.full:
            _save_model(network, weights, staged)
        else:
            network.model.save_pretrained(staged, state_dict=weights, save_embedding_layers=False)
            rename_in_file(staged / "adapter_model.safetensors", network.encoder.spec.family)
        network.encoder.spec.processor.save_pretrained(staged)
        provenance = Provenance.read(run) if folder in (run.adapter, run.model) else None
        card = model_card(
            network.encoder.spec,
            settings,
            network.dtype,
            step,
            exported=False,
            has_custom_rates=has_custom_rates,
            is_model_labelled=bool(provenance and provenance.model_labelled),
        )
        card.save(staged / "README.md")


def _gathered(tensors: dict[str, Tensor], dtype: torch.dtype, trainer: Trainer) -> dict[str, Tensor]:
    """Return the whole tensors in rank 0's host memory, and an empty dict on the other ranks.

    The shards are gathered one tensor at a time. Tied weights stay one tensor.
    """
    whole: dict[int, Tensor] = {}
    for tensor in {id(tensor): tensor for tensor in tensors.values()}.values():
        value = whole_value(tensor, trainer.strategy.root_device)
        if trainer.is_global_zero:
            whole[id(tensor)] = value.to("cpu", dtype if isinstance(tensor, nn.Parameter) else value.dtype)
    return {name: whole[id(tensor)] for name, tensor in tensors.items() if id(tensor) in whole}


def _save_model(network: Network, weights: dict[str, Tensor], folder: Path) -> None:
    """Save a whole model with these weights, with configs that name the dtype in which it was trained."""
    # transformers loads generation configs that it refuses to save, and in some releases an export's is one.
    generation, network.base.generation_config = network.base.generation_config, GenerationConfig()
    try:
        network.base.save_pretrained(folder, state_dict=weights)
    finally:
        network.base.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    config = copy.deepcopy(network.base.config)  # the model's config has the dtype of the master weights
    for part in filter(None, [config, *(getattr(config, name, None) for name in config.sub_configs)]):
        part.dtype = network.dtype
    config.save_pretrained(folder)
    make_config_portable(folder, config)


def make_config_portable(folder: Path, config: PreTrainedConfig) -> None:
    """Rewrite the `config.json` in `folder`, which was saved from `config`, so that older transformers can read it."""
    path = folder / "config.json"
    saved = json.loads(path.read_bytes())
    _name_rope_default(saved, config)
    path.write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")


def _name_rope_default(saved: dict[str, Any], config: PreTrainedConfig) -> None:
    """Rename the default RoPE type to "default" in a saved config and in its sub-configs.

    Newer releases of transformers save a tower's default as "axial", and read both names. Older ones, which servers
    often pin, know only "default".
    """
    rope = saved.get("rope_parameters") or {}
    if rope.get("rope_type") == getattr(config, "default_rope_type", "default"):
        rope["rope_type"] = "default"
    for name in config.sub_configs:
        if saved.get(name):
            _name_rope_default(saved[name], getattr(config, name))
