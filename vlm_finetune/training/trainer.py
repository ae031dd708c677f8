"""Builds Lightning's Trainer from the settings."""

import os
from collections.abc import Iterator
from typing import Any

from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

from vlm_finetune.config.training import TrainerSettings
from vlm_finetune.errors import UserError, first_line, raise_together
from vlm_finetune.models.devices import device_type
from vlm_finetune.training.strategies import build_strategy


def build_trainer(settings: TrainerSettings) -> Trainer:
    """It starts no process until `fit`, and already knows its rank."""
    arguments: dict[str, Any] = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "inference_mode": False,  # FSDP2 cannot gather weights into inference tensors
    }
    if isinstance(settings.extra.get("val_check_interval"), int):
        arguments["check_val_every_n_epoch"] = None  # every N steps, across epochs
    try:
        if SLURMEnvironment.detect():
            arguments |= _slurm_arguments()
        trainer = Trainer(
            accelerator=device_type(settings.accelerator),
            devices=settings.devices,
            num_nodes=settings.num_nodes,
            strategy=build_strategy(settings),
            max_steps=settings.max_steps or -1,
            max_epochs=settings.epoch_limit or -1,
            enable_checkpointing=False,
            use_distributed_sampler=False,
            **(arguments | settings.extra),
        )
    except (MisconfigurationException, ValueError, RuntimeError) as error:
        raise UserError(f"Lightning refuses the trainer settings: {first_line(error)}") from error
    raise_together(_launcher_problems(settings))
    return trainer


def _slurm_arguments() -> dict[str, Any]:
    # Lightning would resume from any hpc_ckpt_*.ckpt in its root, which is otherwise the working directory.
    arguments: dict[str, Any] = {"default_root_dir": "runs"}
    if not TorchElasticEnvironment.detect():
        # Requeued jobs come back through --resume.
        arguments["plugins"] = [SLURMEnvironment(auto_requeue=False) if srun_tasks() > 1 else LightningEnvironment()]
    return arguments


def srun_tasks() -> int:
    """0 without srun. Lightning goes by SLURM_NTASKS, which sbatch and salloc set too, for their one process."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "0"))


def _launcher_problems(settings: TrainerSettings) -> Iterator[str]:
    """Processes that the flags do not account for would each train alone, or wait for ever."""
    if TorchElasticEnvironment.detect():
        launcher, started = "torchrun", TorchElasticEnvironment().world_size()
    elif SLURMEnvironment.detect() and srun_tasks():
        launcher, started = "Slurm", srun_tasks()
    else:
        if SLURMEnvironment.detect() and settings.num_nodes > 1 and "NODE_RANK" not in os.environ:
            yield f"--num-nodes {settings.num_nodes} needs processes on the other nodes. Put srun before the command."
        return
    if started != settings.world_size:
        yield (
            f"{launcher} started {started} process(es), and --devices {settings.devices} with --num-nodes "
            f"{settings.num_nodes} makes {settings.world_size}. Start one process for each device."
        )
