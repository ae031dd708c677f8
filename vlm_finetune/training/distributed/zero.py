"""Runs DeepSpeed's ZeRO-3, which partitions the weights, the gradients and the optimizer's state over the ranks.

Precision and gradient clipping are not left to DeepSpeed. The module handles them as under every other strategy.
"""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, Strategy
from torch import Tensor, nn, optim

from vlm_finetune.engine.network import Network
from vlm_finetune.engine.setup import NetworkBuilder
from vlm_finetune.models.anatomy import language_layers
from vlm_finetune.models.footprint import image_only_parameters
from vlm_finetune.training.distributed.fsdp import ZeroGradient
from vlm_finetune.training.distributed.gradients import Gradients
from vlm_finetune.utils.errors import UserError
from vlm_finetune.utils.ranks import in_turns

_CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "managed_gradient_accumulation": False,  # steps differ in their number of passes
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "sub_group_size": 10**8, "reduce_bucket_size": 10**8},
}
_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")


def require_elementwise(optimizer: optim.Optimizer) -> None:
    """Raise a `UserError` unless the optimizer is known to update each element of a weight independently.

    ZeRO-3 gives the optimizer flat pieces of many weights. An update that uses a weight's shape or norm would be wrong.
    """
    if type(optimizer) not in [getattr(optim, name) for name in _ELEMENTWISE]:
        raise UserError(
            f"The optimizer {type(optimizer).__name__} cannot be used with --strategy deepspeed, which gives it flat "
            f"pieces of the weights. Use --strategy fsdp2 or ddp, or one of torch's {', '.join(_ELEMENTWISE)}."
        )


class ZeroRoot(nn.Module):
    """Shows a network to DeepSpeed: the layers that every pass runs, and the other weights as parameters.

    These other weights are gathered and reduced in every pass, with or without an image, so that all ranks run the
    same collectives. Frozen weights that only images reach are left out, and stay whole on each rank.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        image_only = image_only_parameters(network.base, network.encoder.spec.family)
        layers = language_layers(network.base)
        self.layers = nn.ModuleList(layer for layer in layers if not set(layer.parameters()) <= image_only)
        in_layers = set(self.layers.parameters())
        for number, parameter in enumerate(network.parameters()):
            if parameter not in in_layers and (parameter.requires_grad or parameter not in image_only):
                self.register_parameter(f"weight_{number}", parameter)
        self._not_always_reached = [p for p in self.parameters(recurse=False) if p in image_only]
        if self._not_always_reached:
            # Otherwise backward would enter the first frozen layers only on the ranks that have an image.
            network.base.get_input_embeddings().register_forward_hook(_with_gradient)

    def forward(self, call: Callable[[], Tensor]) -> Tensor:
        """Run one of the network's passes, and give a gradient to every trainable weight that it may not reach."""
        if not (self._not_always_reached and torch.is_grad_enabled()):
            return call()
        # Made first, so that its backward comes last and these gradients are ready in one order on all ranks.
        zero: Tensor = ZeroGradient.apply(*self._not_always_reached)
        return call() + zero


def _with_gradient(module: nn.Module, inputs: Any, embeddings: Tensor) -> Tensor:
    """Make the embeddings require a gradient, as a forward hook."""
    return embeddings + embeddings.new_zeros((), requires_grad=True)


class ZeRO3(DeepSpeedStrategy):
    """Changes Lightning's DeepSpeed strategy to wrap a `ZeroRoot` instead of the module, and to run on CPUs too."""

    engine: Any

    def __init__(self, device_type: str, timeout: timedelta) -> None:
        os.environ["DS_ACCELERATOR"] = device_type
        # Lightning adds keys to the config, and refuses one that has them already.
        super().__init__(config=copy.deepcopy(_CONFIG), precision_plugin=Precision(), timeout=timeout)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        """Start the process group, and connect DeepSpeed to it."""
        import deepspeed

        DDPStrategy.setup_distributed(self)
        ranks = {"RANK": self.global_rank, "LOCAL_RANK": self.local_rank, "WORLD_SIZE": self.world_size}
        os.environ.update({name: str(value) for name, value in ranks.items()})
        if self.root_device.type != "cpu":
            deepspeed.init_distributed(torch.distributed.get_backend())
            return
        # On a CPU no DeepSpeed op is needed. They take a compiler and minutes to build, and no option leaves them out.
        deepspeed.ops.__compatible_ops__ = {}
        try:
            deepspeed.init_distributed(torch.distributed.get_backend())
        finally:
            del deepspeed.ops.__compatible_ops__  # found anew if anyone asks

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        yield  # under `zero.Init`, every weight would be partitioned, and the adapter would start wrong

    def load_partitioned(self, trainer: Trainer, builder: NetworkBuilder) -> Network:
        """Build the network on each rank in turn, and partition it. Rank 0 goes last, and sends out its weights."""
        import deepspeed

        def build_root() -> Network:
            network = builder.whole()
            self._root = ZeroRoot(network)
            if not self.is_global_zero:
                for parameter in self._root.parameters():
                    parameter.data = torch.empty_like(parameter)  # this takes no memory until it is written
            return network

        network = in_turns(trainer, build_root)
        parameters: list[Any] = list(self._root.parameters())
        for parameter in parameters:
            parameter.data = parameter.data.to(self.root_device)
            if parameter is parameters[0]:
                deepspeed.zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=self.config)
            else:
                parameters[0].convert_to_zero_parameters([parameter])
        self._network = network.to(self.root_device)
        return network

    def init_deepspeed(self) -> None:
        """Start DeepSpeed's engine with our optimizer, and send each of the network's passes through it."""
        import deepspeed

        assert self.lightning_module is not None
        Strategy.setup_optimizers(self, self.lightning_module.trainer)
        optimizer = self.optimizers[0]
        require_elementwise(optimizer)
        self.engine, *_ = deepspeed.initialize(model=self._root, optimizer=optimizer, config=self.config)
        self.optimizers = [self.engine.optimizer.optimizer]
        for name in ("forward", *Network.ENTRY_POINTS):
            setattr(self._network, name, partial(self._through_engine, getattr(self._network, name)))

    def _through_engine(self, method: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
        return self.engine(partial(method, *args, **kwargs))

    def release(self) -> None:
        """Free the gathered weights that the engine keeps between passes."""
        self.engine.empty_partition_cache()

    def flat_groups(self) -> list[tuple[Tensor, list[Any]]]:
        """Return the flat tensors that the optimizer updates, each with the parameters whose partitions it joins."""
        zero = self.engine.optimizer
        return list(zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True))

    @contextmanager
    def flat_tensors_in(self, optimizer: optim.Optimizer) -> Iterator[None]:
        """Put the flat tensors into the optimizer's groups for the block. The engine leaves those groups empty."""
        for number, (flat, _) in enumerate(self.flat_groups()):
            optimizer.param_groups[self.engine.optimizer.sub_group_to_group_id[number]]["params"].append(flat)
        try:
            yield
        finally:
            for group in optimizer.param_groups:
                group["params"] = []


class PartitionedGradients(Gradients):
    """Accumulates and applies the gradients under ZeRO-3.

    The engine averages them after each pass, and keeps this rank's part of their sum.
    """

    def __init__(self, module: LightningModule, named: dict[str, nn.Parameter]) -> None:
        super().__init__(module, {})
        strategy = module.trainer.strategy
        assert isinstance(strategy, ZeRO3)
        self._named, self._engine = named, strategy.engine

    def apply(self, factor: float) -> None:
        super().apply(factor)  # outside the engine the optimizer has no weights, so this only counts the step
        self._engine.step()

    def discard(self) -> None:
        self._engine.optimizer.zero_grad()

    def _local_shards(self) -> list[Tensor]:
        return list(map(self._local, self._named.values()))

    def _local(self, parameter: nn.Parameter) -> Tensor:
        from deepspeed.utils import safe_get_local_grad

        return safe_get_local_grad(parameter)
