"""All that training needs to know about a Trainer's strategy."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy

from vlm_finetune.engine.network import Network
from vlm_finetune.training.distributed.fsdp import load_sharded
from vlm_finetune.training.distributed.gradients import Gradients
from vlm_finetune.training.distributed.zero import PartitionedGradients, ZeRO3
from vlm_finetune.utils.errors import UserError


@dataclass(frozen=True)
class Parallelism:
    place: Callable[[Callable[[], Network]], Network] = lambda load: load()
    """Calls a function that loads the network, and shards what it returns."""
    gradients: type[Gradients] = Gradients
    passes: Callable[[], AbstractContextManager[None]] = nullcontext
    in_lockstep: bool = False
    """Weights are sharded, so all ranks must run equally many passes."""
    release: Callable[[], None] = lambda: None
    """Drops the gathered weights that ZeRO-3 keeps between passes."""


def parallelism_of(trainer: Trainer) -> Parallelism:
    strategy, several = trainer.strategy, trainer.world_size > 1
    if isinstance(strategy, ModelParallelStrategy):
        if strategy.device_mesh["tensor_parallel"].size() > 1:  # its default, which would never sync gradients
            raise UserError("Give ModelParallelStrategy tensor_parallel_size=1, and all ranks as data_parallel_size.")
        return Parallelism(partial(load_sharded, trainer, strategy.device_mesh["data_parallel"]), in_lockstep=several)
    if isinstance(strategy, ZeRO3):
        place = partial(strategy.load_partitioned, trainer)
        return Parallelism(place, PartitionedGradients, in_lockstep=several, release=strategy.release)
    if isinstance(strategy, DeepSpeedStrategy):
        raise UserError("Lightning's own DeepSpeedStrategy cannot run this module. Use --strategy deepspeed.")
    # `Gradients` syncs, once a step.
    return Parallelism(passes=strategy.block_backward_sync) if isinstance(strategy, DDPStrategy) else Parallelism()
