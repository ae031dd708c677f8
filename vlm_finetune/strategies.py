"""The strategy factory: Lightning's own strategies, with adapter-only checkpoints."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from vlm_finetune.config.training import TrainerSettings
from vlm_finetune.models.devices import device_type, first_device
from vlm_finetune.models.shards import local_part, whole_shape
from vlm_finetune.module import FinetuneModule
from vlm_finetune.runs.checkpoint_io import AdapterCheckpointIO, Shard, StoredTensor, whole
from vlm_finetune.training.distributed.zero import ZeRO3
from vlm_finetune.utils.errors import UserError


class AdapterCheckpoints(Strategy):
    """Saves and loads tuned weights and their optimizer state, by name. No weight of the base model is touched."""

    lightning_module: FinetuneModule

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {name: parameter.detach() for name, parameter in self.lightning_module.tuned_weights().items()}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        # The optimizer's own settings are left out: the recipe gives them.
        state, names = optimizer.state_dict()["state"], self._names_in(optimizer)
        return {name: state[number] for number, name in enumerate(names) if number in state}

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.checkpoint_io.save_checkpoint(checkpoint, self.broadcast(filepath))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(self.broadcast(checkpoint_path))

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        saved, tuned = checkpoint["state_dict"], self.lightning_module.tuned_weights()
        for name in sorted({*saved, *self._names().values()}):  # older checkpoints lack MiCA's frozen B
            if name not in saved or name not in tuned or not _is_shaped_like(saved[name], tuned[name]):
                raise UserError(f"The checkpoint and this run differ in the weight {name}. Use the run's own settings.")
        with torch.no_grad():
            for name, value in saved.items():
                self._load_weight(value, tuned[name])

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        optimizer, saved = self.optimizers[0], checkpoint["optimizer_states"][0]
        trainable = self.lightning_module.trainable()
        state = {
            number: {key: _laid_out_like(value, trainable[name]) for key, value in saved[name].items()}
            for number, name in enumerate(self._names_in(optimizer))
            if name in saved
        }
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})

    def _load_weight(self, saved: Tensor | StoredTensor, parameter: nn.Parameter) -> None:
        parameter.copy_(_laid_out_like(saved, parameter))

    def _names_in(self, optimizer: Optimizer) -> list[str]:
        names = self._names()
        return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]

    def _names(self) -> dict[nn.Parameter, str]:
        return {parameter: name for name, parameter in self.lightning_module.trainable().items()}


def _is_shaped_like(saved: Any, parameter: Tensor) -> bool:
    return isinstance(saved, Tensor | StoredTensor) and tuple(saved.shape) == tuple(whole_shape(parameter))


def _elements(saved: Tensor | StoredTensor, start: int, stop: int) -> Tensor:
    return saved.reshape(-1)[start:stop].clone() if isinstance(saved, Tensor) else saved.read(start, stop)


def _laid_out_like(saved: Any, parameter: Tensor) -> Any:
    """A saved value of the parameter's shape, sharded as the parameter is now. Any other value as it is."""
    if not _is_shaped_like(saved, parameter):
        return saved
    if not isinstance(parameter, DTensor):
        return whole(saved)
    shard = Shard.of(parameter)
    values = _elements(saved, shard.start, shard.start + shard.values.numel())
    local = values.view(parameter.to_local().shape).to(parameter.device)
    return DTensor.from_local(
        local, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )


class StaysOnDevice(Strategy):
    """Lightning's teardown copies the model and the optimizer's state to host memory, on every rank.

    That can get a run killed before its result is saved. Name this base last, so that it replaces only that part.
    """

    def teardown(self) -> None:
        assert self.accelerator is not None
        self.precision_plugin.teardown()
        self.accelerator.teardown()


class SingleDevice(AdapterCheckpoints, SingleDeviceStrategy, StaysOnDevice):
    pass


class DDP(AdapterCheckpoints, DDPStrategy, StaysOnDevice):
    def configure_ddp(self) -> None:
        # `Gradients` does the syncing. With all weights trained, torch's idle buckets would be a second copy of them.
        if not self.lightning_module.settings.model.full:
            super().configure_ddp()


class FSDP2(AdapterCheckpoints, ModelParallelStrategy):
    pass


class DeepSpeed(AdapterCheckpoints, ZeRO3, StaysOnDevice):
    """ZeRO-3 cuts each flattened tensor into equal runs, padded at the end. They are saved as FSDP2's shards are."""

    def lightning_module_state_dict(self) -> dict[str, Any]:
        tuned = self.lightning_module.tuned_weights()
        return {name: self._shard(local_part(parameter), parameter) for name, parameter in tuned.items()}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        names = self._names()
        saved: dict[str, dict[str, Any]] = {}
        for flat, members in self.flat_groups():
            for key, value in optimizer.state.get(flat, {}).items():
                values = [value] * len(members)
                if isinstance(value, Tensor) and value.shape == flat.shape:
                    values = list(map(self._shard, value.split([len(local_part(each)) for each in members]), members))
                for member, own in zip(members, values, strict=True):
                    saved.setdefault(names[member], {})[key] = own
        return saved

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        optimizer, saved = self.optimizers[0], checkpoint["optimizer_states"][0]
        names, groups = self._names(), self.flat_groups()
        state: dict[int, dict[str, Any]] = {}
        for number, (_, members) in enumerate(groups):
            for key, value in saved.get(names[members[0]], {}).items():
                if _is_shaped_like(value, members[0]):
                    value = torch.cat([self._partition(saved[names[member]][key], member) for member in members])
                state.setdefault(number, {})[key] = value
        optimizer.param_groups[0]["params"] = [flat for flat, _ in groups]  # the engine lends them only for a step
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
        optimizer.param_groups[0]["params"] = []

    def _load_weight(self, saved: Tensor | StoredTensor, parameter: nn.Parameter) -> None:
        local_part(parameter).copy_(self._partition(saved, parameter))

    def _span(self, parameter: nn.Parameter) -> tuple[int, int]:
        size, total = len(local_part(parameter)), whole_shape(parameter).numel()
        return min(self.global_rank * size, total), min((self.global_rank + 1) * size, total)

    def _shard(self, partition: Tensor, parameter: nn.Parameter) -> Shard:
        start, stop = self._span(parameter)
        return Shard(partition.detach()[: stop - start], start, tuple(whole_shape(parameter)))

    def _partition(self, saved: Tensor | StoredTensor, parameter: nn.Parameter) -> Tensor:
        values = _elements(saved, *self._span(parameter))
        return nn.functional.pad(values, (0, len(local_part(parameter)) - len(values)))


def build_strategy(settings: TrainerSettings) -> Strategy:
    timeout, device = timedelta(minutes=settings.timeout_minutes), device_type(settings.accelerator)
    strategy: Strategy
    if settings.strategy == "fsdp2":
        # Its default mesh is tensor parallel, and would train without syncing gradients.
        strategy = FSDP2(data_parallel_size=settings.world_size, tensor_parallel_size=1, timeout=timeout)
    elif settings.strategy == "deepspeed":
        strategy = DeepSpeed(device, timeout)
    elif settings.strategy_name == "ddp":
        # Ranks load the same weights from the same seed, so nothing needs to be sent at the start.
        strategy = DDP(timeout=timeout, broadcast_buffers=False, init_sync=False)
    else:
        strategy = SingleDevice(first_device(settings.accelerator))
    strategy.checkpoint_io = AdapterCheckpointIO()
    return strategy
