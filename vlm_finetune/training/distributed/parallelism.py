"""Describes a Trainer's strategy to the module, so that the module need not know which strategy it is."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy

from vlm_finetune.engine.setup import NetworkBuilder, Shard
from vlm_finetune.training.distributed.fsdp import load_sharded
from vlm_finetune.training.distributed.gradients import Gradients
from vlm_finetune.training.distributed.zero import PartitionedGradients, ZeRO3
from vlm_finetune.utils.errors import UserError


@dataclass(frozen=True)
class Parallelism:
    """Describes the parts of training that differ between the strategies. The defaults are those of one device."""

    shard: Shard = NetworkBuilder.whole
    """Builds the network, and shards it. These are the first two steps of loading."""
    gradients: type[Gradients] = Gradients
    passes: Callable[[], AbstractContextManager[None]] = nullcontext
    """Returns the context in which the forward and backward passes of a step run."""
    in_lockstep: bool = False
    """Whether the weights are sharded, so that all ranks must run the same number of passes."""
    release: Callable[[], None] = lambda: None
    """Drops the gathered weights that ZeRO-3 keeps between passes."""


def parallelism_of(trainer: Trainer) -> Parallelism:
    """Describe the Trainer's strategy, or raise a `UserError` if the module cannot train correctly under it."""
    strategy, several = trainer.strategy, trainer.world_size > 1
    if isinstance(strategy, ModelParallelStrategy):
        if strategy.device_mesh["tensor_parallel"].size() > 1:  # its default, which would never sync gradients
            raise UserError("Give ModelParallelStrategy tensor_parallel_size=1, and all ranks as data_parallel_size.")
        return Parallelism(partial(load_sharded, trainer, strategy.device_mesh["data_parallel"]), in_lockstep=several)
    if isinstance(strategy, ZeRO3):
        shard = partial(strategy.load_partitioned, trainer)
        return Parallelism(shard, PartitionedGradients, in_lockstep=several, release=strategy.release)
    if isinstance(strategy, DeepSpeedStrategy):
        raise UserError("Lightning's own DeepSpeedStrategy cannot run this module. Use --strategy deepspeed.")
    if isinstance(strategy, DDPStrategy):  # `Gradients` averages once a step, so DDP must not do it in each pass
        return Parallelism(passes=strategy.block_backward_sync)
    return Parallelism()
