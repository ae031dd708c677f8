"""Builds the Lightning strategy for one device, DDP, FSDP2 or DeepSpeed's ZeRO-3, with adapter-only checkpoints.

Read `make_strategy` first. Each strategy below it is Lightning's own, combined with `AdapterCheckpoints`. The gradients
are reduced in `training/distributed/gradients.py`, and the checkpoint's files are written in `runs/checkpoint_io.py`.
"""

import copy
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from vlm_finetune.config import Settings
from vlm_finetune.models.devices import device_type, first_device
from vlm_finetune.models.shards import local_part, whole_shape
from vlm_finetune.module import FinetuneModule
from vlm_finetune.runs.checkpoint_io import AdapterCheckpointIO, Shard, StoredTensor, whole
from vlm_finetune.training.distributed.zero import ZeRO3
from vlm_finetune.training.optimization import RATE_KEYS
from vlm_finetune.utils.errors import UserError

_SHARED_STATE = "$shared"
"""The key in a saved optimizer state for what belongs to no single weight. The other keys are the weights' names."""


def make_strategy(settings: Settings) -> Strategy:
    """Return the strategy that `settings.trainer` chooses, for `Trainer(strategy=...)`.

    Its checkpoints are folders with the tuned weights and the optimizer's state, and without the base model. A
    checkpoint from one strategy can be resumed under any other, on any number of devices.
    """
    trainer = settings.trainer
    timeout = timedelta(minutes=trainer.timeout_minutes)
    strategy: Strategy
    if trainer.strategy == "fsdp2":
        # Lightning's default mesh is tensor parallel, which would train without averaging the gradients.
        strategy = FSDP2(data_parallel_size=trainer.world_size, tensor_parallel_size=1, timeout=timeout)
    elif trainer.strategy == "deepspeed":
        strategy = DeepSpeed(device_type(trainer.accelerator), timeout)
    elif trainer.strategy_name == "ddp":
        # All ranks load the same weights with the same seed, so nothing needs to be sent at the start.
        strategy = DDP(timeout=timeout, broadcast_buffers=False, init_sync=False)
    else:
        strategy = SingleDevice(first_device(trainer.accelerator))
    strategy.checkpoint_io = AdapterCheckpointIO()
    return strategy


class AdapterCheckpoints(Strategy):
    """Saves and loads the tuned weights and their optimizer state, by name. The base model is left out."""

    lightning_module: FinetuneModule
    _initial_groups: list[dict[str, Any]]
    """The options of the optimizer's parameter groups, as they were when it was built."""

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.checkpoint_io.save_checkpoint(checkpoint, self.broadcast(filepath))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(self.broadcast(checkpoint_path))

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {name: parameter.detach() for name, parameter in self.lightning_module.tuned_weights().items()}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Copy the checkpoint's weights into the model, or raise a `UserError` if their names or shapes differ."""
        saved, tuned = checkpoint["state_dict"], self.lightning_module.tuned_weights()
        # A tuned weight that is frozen may be missing: older checkpoints lack MiCA's matrix B.
        for name in sorted({*saved, *self.lightning_module.trainable()}):
            if name not in saved or name not in tuned or not _is_shaped_like(saved[name], tuned[name]):
                raise UserError(f"The checkpoint and this run differ in the weight {name}. Use the run's own settings.")
        with torch.no_grad():
            for name, value in saved.items():
                self._load_weight(value, tuned[name])

    def _load_weight(self, saved: Tensor | StoredTensor, parameter: nn.Parameter) -> None:
        parameter.copy_(_laid_out_like(parameter, saved))

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self._initial_groups = [copy.deepcopy(_options(group)) for group in groups]

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return the optimizer's state by the weights' names, in a form that is the same under every strategy."""
        state_dict, trainable = optimizer.state_dict(), self.lightning_module.trainable()
        state = dict(state_dict["state"])
        saved = {
            name: _map_tensors(partial(_savable, trainable[name], optimizer), state.pop(number))
            for number, name in enumerate(self._names_in(optimizer))
            if number in state
        }
        # Some optimizers also keep counters or estimates for all weights together, in one of these three places.
        shared = {
            "state": state,
            "groups": self._changed_options(optimizer),
            "other": {key: value for key, value in state_dict.items() if key not in ("state", "param_groups")},
        }
        if any(shared.values()):
            saved[_SHARED_STATE] = shared
        return saved

    def _changed_options(self, optimizer: Optimizer) -> dict[str, dict[str, Any]]:
        """Return the group options that training has changed, by the name of each group's first weight.

        The other options are not saved. They come from the settings, which a resumed run may change.
        """
        changed, names = {}, self._names()
        for group, initial in zip(optimizer.param_groups, self._initial_groups, strict=True):
            options = {key: value for key, value in _options(group).items() if _has_changed(key, value, initial)}
            if options and group["params"]:
                changed[names[group["params"][0]]] = options
        return changed

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        optimizer, saved = self.optimizers[0], checkpoint["optimizer_states"][0]
        trainable, names = self.lightning_module.trainable(), self._names_in(optimizer)
        shared = _map_tensors(whole, saved.get(_SHARED_STATE, {"state": {}, "groups": {}, "other": {}}))
        state = {
            number: _map_tensors(partial(_laid_out_like, trainable[name]), saved[name])
            for number, name in enumerate(names)
            if name in saved
        }
        groups = optimizer.state_dict()["param_groups"]
        for group in groups:
            for number in group["params"]:
                group.update(shared["groups"].get(names[number], {}))
        optimizer.load_state_dict({**shared["other"], "state": state | shared["state"], "param_groups": groups})

    def _names(self) -> dict[nn.Parameter, str]:
        return {parameter: name for name, parameter in self.lightning_module.trainable().items()}

    def _names_in(self, optimizer: Optimizer) -> list[str]:
        """Return the names of the optimizer's weights, in the order in which its state dict numbers them."""
        names = self._names()
        return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]


class StaysOnDevice(Strategy):
    """Leaves the model and the optimizer's state on their device when training ends.

    Lightning's teardown copies both to host memory on every rank, which can get a run killed before its result is
    saved. Name this base class last, so that it replaces only that part of the teardown.
    """

    def teardown(self) -> None:
        assert self.accelerator is not None
        self.precision_plugin.teardown()
        self.accelerator.teardown()


class SingleDevice(AdapterCheckpoints, SingleDeviceStrategy, StaysOnDevice):
    """Trains in one process."""


class DDP(AdapterCheckpoints, DDPStrategy, StaysOnDevice):
    """Trains with a whole copy of the model on each rank."""

    def configure_ddp(self) -> None:
        # `Gradients` does the averaging. With --full, torch's unused buckets would be a second copy of all gradients.
        if not self.lightning_module.settings.model.full:
            super().configure_ddp()


class FSDP2(AdapterCheckpoints, ModelParallelStrategy):
    """Trains with the language model sharded over the ranks. `training/distributed/fsdp.py` does the sharding."""


class DeepSpeed(AdapterCheckpoints, ZeRO3, StaysOnDevice):
    """Trains with ZeRO-3, and saves its partitions in the same form as FSDP2's shards.

    ZeRO-3 flattens each weight, pads it at the end, and gives each rank an equal partition. Its optimizer sees only
    a few flat tensors, each of which joins this rank's partitions of many weights.
    """

    def lightning_module_state_dict(self) -> dict[str, Any]:
        tuned = self.lightning_module.tuned_weights()
        return {name: self._shard(local_part(parameter), parameter) for name, parameter in tuned.items()}

    def _load_weight(self, saved: Tensor | StoredTensor, parameter: nn.Parameter) -> None:
        local_part(parameter).copy_(self._partition(saved, parameter))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        names = self._names()
        saved: dict[str, dict[str, Any]] = {}
        for flat, members in self.flat_groups():
            for key, value in optimizer.state.get(flat, {}).items():
                values = [value] * len(members)  # a value such as the step count is the same for all members
                if isinstance(value, Tensor) and value.shape == flat.shape:
                    partitions = value.split([len(local_part(member)) for member in members])
                    values = list(map(self._shard, partitions, members))
                for member, member_value in zip(members, values, strict=True):
                    saved.setdefault(names[member], {})[key] = member_value
        return saved

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        optimizer, saved, names = self.optimizers[0], checkpoint["optimizer_states"][0], self._names()
        state: dict[int, dict[str, Any]] = {}
        for number, (_, members) in enumerate(self.flat_groups()):
            for key, value in saved.get(names[members[0]], {}).items():
                if _is_shaped_like(value, members[0]):
                    value = torch.cat([self._partition(saved[names[member]][key], member) for member in members])
                state.setdefault(number, {})[key] = value
        with self.flat_tensors_in(optimizer):
            optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})

    def _span(self, parameter: nn.Parameter) -> tuple[int, int]:
        """Return the start and the stop of this rank's elements in the flattened weight, without the padding."""
        size, total = len(local_part(parameter)), whole_shape(parameter).numel()
        return min(self.global_rank * size, total), min((self.global_rank + 1) * size, total)

    def _shard(self, partition: Tensor, parameter: nn.Parameter) -> Shard:
        """Convert this rank's padded partition into the form that a checkpoint stores."""
        start, stop = self._span(parameter)
        return Shard(partition.detach()[: stop - start], start, tuple(whole_shape(parameter)))

    def _partition(self, saved: Tensor | StoredTensor, parameter: nn.Parameter) -> Tensor:
        """Read this rank's padded partition from a saved tensor."""
        values = _read_elements(saved, *self._span(parameter))
        return nn.functional.pad(values, (0, len(local_part(parameter)) - len(values)))


def _options(group: dict[str, Any]) -> dict[str, Any]:
    """Return a parameter group without its weights and its learning rates."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names", *RATE_KEYS)}


def _has_changed(key: str, value: Any, initial: dict[str, Any]) -> bool:
    """Tell whether a group's option differs from its first value. Tensors may have changed in place, and count."""
    return key not in initial or isinstance(value, Tensor) or repr(value) != repr(initial[key])


def _map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of nested dicts, lists and tuples, with `function` applied to each tensor in them."""
    if isinstance(value, Tensor | StoredTensor):
        return function(value)
    if isinstance(value, dict):
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return value


def _savable(parameter: Tensor, optimizer: Optimizer, state: Tensor) -> Tensor:
    """Return one tensor of a weight's optimizer state, either whole or sharded as the weight is."""
    if not isinstance(parameter, DTensor):
        return state
    if isinstance(state, DTensor):
        is_like_weight = state.shape == parameter.shape and state.placements == parameter.placements
        return state if is_like_weight else state.full_tensor()
    if state.ndim > 0:
        raise UserError(
            f"The optimizer {type(optimizer).__name__} keeps a separate state on each rank, which cannot be saved "
            "under FSDP2. Create its state with torch.zeros_like(weight), or use --strategy ddp."
        )
    return state


def _laid_out_like(parameter: Tensor, saved: Tensor | StoredTensor) -> Tensor:
    """Return a saved weight, or a tensor of its optimizer state, in the layout that the weight has now."""
    if not isinstance(parameter, DTensor) or not saved.shape:
        return whole(saved)
    mesh = parameter.device_mesh
    if not _is_shaped_like(saved, parameter):
        return DTensor.from_local(whole(saved).to(parameter.device), mesh, [Replicate()])
    shard = Shard.of(parameter)
    values = _read_elements(saved, shard.start, shard.start + shard.values.numel())
    local = values.view(parameter.to_local().shape).to(parameter.device)
    return DTensor.from_local(local, mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride())


def _is_shaped_like(saved: Any, parameter: Tensor) -> bool:
    return isinstance(saved, Tensor | StoredTensor) and tuple(saved.shape) == tuple(whole_shape(parameter))


def _read_elements(saved: Tensor | StoredTensor, start: int, stop: int) -> Tensor:
    """Return the elements from `start` to `stop` of the flattened tensor."""
    return saved.reshape(-1)[start:stop].clone() if isinstance(saved, Tensor) else saved.read(start, stop)
