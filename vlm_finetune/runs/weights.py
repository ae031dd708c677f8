"""Loads the weights of a saved run, for the commands that generate answers or export it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel

from vlm_finetune.config.init_from import ADAPTER_CONFIG
from vlm_finetune.config.model import ModelSettings
from vlm_finetune.engine.network import Network
from vlm_finetune.models.adapter_names import set_adapter_weights
from vlm_finetune.models.anatomy import layer_parameters
from vlm_finetune.models.devices import device_problems
from vlm_finetune.models.loading import adapt_model, load_base_model, load_trainable_model, unwrap
from vlm_finetune.models.lora import copied_modules, reads_base_weights
from vlm_finetune.models.precision import compute_dtype
from vlm_finetune.models.signature import weights_signature
from vlm_finetune.models.unread import UnreadWeights, load_unread
from vlm_finetune.runs.checkpoint_io import AdapterCheckpointIO, DamagedCheckpoint, verify_checkpoint, whole
from vlm_finetune.runs.placement import placed, unhook_inside_layers
from vlm_finetune.runs.saved_run import SavedRun, refuse_named_code
from vlm_finetune.utils.errors import UserError, first_line, is_out_of_memory, raise_together
from vlm_finetune.utils.files import read_object


def load_tuned_model(run: SavedRun, model: ModelSettings, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """Build the run's model, and fill it with the weights of the chosen checkpoint or of the run's result.

    The model is not sharded. `model` is the run's model settings, or a copy of them without quantisation.
    """
    _check_files(run)
    if run.step is not None:
        model = replace(model, init_from=run.start_needed)
        fresh = load_trainable_model(run.spec, replace(run.settings, model=model), dtype, device)
        return _with_checkpoint(fresh, run, run.step)
    if run.is_full:
        with _damage_reported(run):
            return load_base_model(run.spec, replace(model, name=run.spec.name), dtype, device)
    return _with_adapter(load_base_model(run.spec, model, dtype, device), run)


def needs_all_weights(run: SavedRun) -> bool:
    """Return whether `load_tuned_unread` cannot open this run."""
    if run.is_full:
        return run.step is not None  # a checkpoint is not in transformers' format
    return reads_base_weights(_adapter_options(run)) or bool(run.step is not None and run.start_needed)


def load_tuned_unread(run: SavedRun, model: ModelSettings, dtype: torch.dtype) -> tuple[nn.Module, UnreadWeights]:
    """Return the model of `load_tuned_model` with the matrices of its layers unread, and the object that reads them."""
    _check_files(run)
    if run.is_full:
        with _damage_reported(run):
            return load_unread(run.spec, replace(model, name=run.spec.name), dtype)
    base, unread = load_unread(run.spec, model, dtype, copied_modules(_adapter_options(run)))
    unread.read(set(base.parameters()) - layer_parameters(base))  # an adapter may copy or replace these
    if run.step is None:
        return _with_adapter(base, run), unread
    fresh = adapt_model(base, run.spec, replace(run.settings, model=model), dtype)
    return _with_checkpoint(fresh, run, run.step), unread


def _adapter_options(run: SavedRun) -> dict[str, Any]:
    """Return the options of the run's `LoraConfig`."""
    config = run.result / ADAPTER_CONFIG
    return read_object(config) if run.step is None and config.is_file() else run.settings.lora.extra


def _check_files(run: SavedRun) -> None:
    """Raise a `UserError` if the run's adapter is missing or names code, or if its base model is another one."""
    if run.step is None and run.is_full:
        return
    if run.step is None and not (run.result / "adapter_model.safetensors").is_file():
        raise UserError(f"{run.result} has no adapter_model.safetensors. Copy it again, or save it in that format.")
    if run.step is None and not run.settings.model.trust_remote_code:
        refuse_named_code(run.result / ADAPTER_CONFIG)
    check_base(run)


def _with_adapter(base: PreTrainedModel, run: SavedRun) -> PeftModel:
    """Return the base model with the run's saved adapter."""
    with _damage_reported(run):
        with warnings.catch_warnings():
            if run.is_bare:  # its names are checked below
                warnings.filterwarnings("ignore", "Found missing adapter keys")
            tuned = PeftModel.from_pretrained(base, str(run.result), torch_device="cpu")
        if run.is_bare:  # PEFT skips weights whose names do not fit, and does not know all of their older names
            found = set_adapter_weights(tuned, load_file(run.result / "adapter_model.safetensors"))
            misfits = [*found.unexpected_keys, *(name for name in found.missing_keys if ".default" in name)]
            if misfits:
                raise ValueError(f"{len(misfits)} of their names do not fit, such as {misfits[0]}.")
        return tuned


def open_network(run: SavedRun) -> Network:
    """Load the tuned model onto its device, and return it as a network with the stock forward pass.

    A model that is too large for one GPU is spread over all of them.
    """
    dtype = _answering_dtype(run)
    settings = placed(run.spec, run.settings.model, dtype, run.device, may_spread=run.settings.trainer.devices == 1)
    return _answering_network(load_tuned_model(run, settings, dtype, run.device), run, dtype)


def open_base_network(run: SavedRun) -> Network:
    """Load the run's base model as `open_network` loads the tuned one. Call `check_base` first."""
    dtype = _answering_dtype(run)
    settings = placed(run.base_spec, run.settings.model, dtype, run.device)
    return _answering_network(load_base_model(run.base_spec, settings, dtype, run.device), run, dtype)


def _answering_dtype(run: SavedRun) -> torch.dtype:
    """Return the dtype that the run answers in. Raise a `UserError` if this machine lacks the run's device."""
    raise_together(device_problems(run.settings.trainer))
    return compute_dtype(run.settings.model.precision, run.device.type, run.spec.config)


def _answering_network(model: nn.Module, run: SavedRun, dtype: torch.dtype) -> Network:
    """Wrap a loaded model in a frozen network on the run's device."""
    if all(parameter.device.type == "cpu" for parameter in model.parameters()):  # or loading has already moved it
        model.to(run.device)
    unhook_inside_layers(unwrap(model))
    return Network(model, run.encoder, dtype, run.settings.model.attn_implementation).eval().requires_grad_(False)


def check_base(run: SavedRun) -> None:
    """Raise a `UserError` if the base weights are not the ones that the run was trained on."""
    if run.flags.get("allow_other_base") or not run.provenance:
        return
    if weights_signature(run.base_spec) != run.provenance.base_weights:
        raise UserError(
            f"The weights of {run.settings.model.name} are not those that the run started from. Pass the run's own "
            "base model as --model. If this is that model in other files, such as before quantisation, "
            "add --allow-other-base."
        )


def _with_checkpoint(model: nn.Module, run: SavedRun, step: int) -> nn.Module:
    """Copy the weights of the checkpoint at `step` into the model, and return the model."""
    path = run.folder.checkpoint(step)
    try:
        verify_checkpoint(path)
    except DamagedCheckpoint as damage:
        raise UserError(f"The checkpoint {path} is damaged ({damage}). Choose another --checkpoint.") from damage
    parameters = dict(unwrap(model).named_parameters())
    for name, saved in AdapterCheckpointIO().load_checkpoint(path)["state_dict"].items():
        if name not in parameters or parameters[name].shape != tuple(saved.shape):
            raise UserError(f"The checkpoint {path} does not fit {run.settings.model.name}, at {name}. See --model.")
        parameters[name].data.copy_(whole(saved))
    return model


@contextmanager
def _damage_reported(run: SavedRun) -> Iterator[None]:
    """Turn an error from loading the run's weights into a `UserError`, unless memory ran out."""
    try:
        yield
    except (SafetensorError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"The weights in {run.result} are damaged, or belong to another --model: {first_line(error)}"
        ) from error
