"""Loads the weights of a saved run, for the commands that generate answers or export it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from peft import PeftModel
from safetensors import SafetensorError
from torch import nn

from vlm_finetune.config.model import ModelSettings
from vlm_finetune.engine.network import Network
from vlm_finetune.models.devices import device_problems
from vlm_finetune.models.loading import load_base_model, load_trainable_model, unwrap
from vlm_finetune.models.precision import compute_dtype
from vlm_finetune.models.signature import weights_signature
from vlm_finetune.runs.checkpoint_io import AdapterCheckpointIO, DamagedCheckpoint, verify_checkpoint, whole
from vlm_finetune.runs.saved_run import SavedRun, refuse_named_code
from vlm_finetune.utils.errors import UserError, first_line, raise_together


def load_tuned_model(run: SavedRun, model: ModelSettings, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """Build the run's model, and fill it with the weights of the chosen checkpoint or of the run's result.

    The model is not sharded. `model` is the run's model settings, or a copy of them without quantisation.
    """
    if run.step is not None:
        check_base(run)
        model = replace(model, init_from=run.start_needed)
        fresh = load_trainable_model(run.spec, replace(run.settings, model=model), dtype, device)
        return _with_checkpoint(fresh, run, run.step)
    if run.is_full:
        with _damage_reported(run):
            return load_base_model(run.spec, replace(model, name=run.spec.name), dtype, device)
    if not (run.result / "adapter_model.safetensors").is_file():
        raise UserError(f"{run.result} has no adapter_model.safetensors. Copy it again, or save it in that format.")
    if not model.trust_remote_code:
        refuse_named_code(run.result / "adapter_config.json")
    check_base(run)
    base = load_base_model(run.spec, model, dtype, device)
    with _damage_reported(run):
        tuned = PeftModel.from_pretrained(base, str(run.result), torch_device="cpu")
        if run.is_bare:  # PEFT silently skips weights whose names do not fit, and only this call lists them
            found = tuned.load_adapter(str(run.result), "default", torch_device="cpu")
            misfits = [*found.unexpected_keys, *found.missing_keys]
            if misfits:
                raise ValueError(f"{len(misfits)} of their names do not fit, such as {misfits[0]}.")
        return tuned


def open_network(run: SavedRun) -> Network:
    """Load the tuned model onto its device, and return it as a network with the stock forward pass."""
    raise_together(device_problems(run.settings.trainer))
    dtype = compute_dtype(run.settings.model.precision, run.device.type, run.spec.config)
    return answering_network(load_tuned_model(run, run.settings.model, dtype, run.device), run, dtype)


def answering_network(model: nn.Module, run: SavedRun, dtype: torch.dtype) -> Network:
    """Wrap a loaded model in a frozen network on the run's device."""
    if all(
        parameter.device.type == "cpu" for parameter in model.parameters()
    ):  # otherwise loading has already moved it
        model.to(run.device)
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
    except torch.OutOfMemoryError:
        raise
    except (SafetensorError, ValueError, RuntimeError) as error:
        raise UserError(
            f"The weights in {run.result} are damaged, or belong to another --model: {first_line(error)}"
        ) from error
