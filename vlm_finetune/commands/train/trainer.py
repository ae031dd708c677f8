"""Builds Lightning's Trainer from the settings."""

import os
from collections.abc import Iterator
from typing import Any

from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

from vlm_finetune.config import Settings
from vlm_finetune.config.training import TrainerSettings
from vlm_finetune.models.devices import device_type
from vlm_finetune.strategies import make_strategy
from vlm_finetune.utils.errors import UserError, first_line, raise_together


def build_trainer(settings: TrainerSettings) -> Trainer:
    """Return Lightning's Trainer for these settings. It knows its rank at once, and starts no process until `fit`."""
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
        if SLURMEnvironment.detect() or srun_tasks() > 1:
            arguments |= _slurm_arguments()
        trainer = Trainer(
            accelerator=device_type(settings.accelerator),
            devices=settings.devices,
            num_nodes=settings.num_nodes,
            strategy=make_strategy(Settings(trainer=settings)),
            max_steps=settings.max_steps or -1,
            max_epochs=settings.max_epochs or -1,
            enable_checkpointing=False,
            use_distributed_sampler=False,
            **(arguments | settings.extra),
        )
    except (MisconfigurationException, ValueError, RuntimeError) as error:
        raise UserError(f"Lightning refuses the trainer settings: {first_line(error)}") from error
    raise_together(_launcher_problems(settings, trainer))
    return trainer


def _slurm_arguments() -> dict[str, Any]:
    """Return the Trainer's further arguments for a run inside a Slurm job."""
    # Lightning would resume from any hpc_ckpt_*.ckpt in its root, which is otherwise the working directory.
    arguments: dict[str, Any] = {"default_root_dir": "runs"}
    if not TorchElasticEnvironment.detect():
        # Requeued jobs come back through --resume.
        arguments["plugins"] = [SLURMEnvironment(auto_requeue=False) if srun_tasks() > 1 else LightningEnvironment()]
    return arguments


def srun_tasks() -> int:
    """Return how many copies of this command srun has started, or 0 if it has started none.

    Lightning goes by SLURM_NTASKS, which sbatch and salloc set too, for their one process. It also ignores srun in a
    job that is named "bash" or "interactive", as salloc names them.
    """
    return 0 if _is_in_a_shell_of_srun() else int(os.environ.get("SLURM_STEP_NUM_TASKS", "0"))


def _is_in_a_shell_of_srun() -> bool:
    """Return whether this command was typed into an interactive shell that srun has started.

    After `srun --ntasks=4 --pty bash`, such a command has the variables of four tasks, but runs only once.
    A further srun in that shell passes SLURM_PTY_PORT on to its tasks, but those have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _launcher_problems(settings: TrainerSettings, trainer: Trainer) -> Iterator[str]:
    """Yield a message if the number of started processes differs from what --devices and --num-nodes ask for.

    The processes would then each train alone, or wait for ever.
    """
    if TorchElasticEnvironment.detect():
        launcher, started = "torchrun", TorchElasticEnvironment().world_size()
    elif srun_tasks() > 1:
        launcher, started = "Slurm", srun_tasks()
    else:
        if settings.num_nodes > 1 and not _other_nodes_can_join(trainer):
            start = "Put srun before the command" if "SLURM_NTASKS" in os.environ else "Start it with torchrun"
            yield (
                f"This run has --num-nodes {settings.num_nodes}, and nothing has started processes on the other "
                f"nodes. {start}, or pass --num-nodes 1 to train on this machine alone."
            )
        return
    if started != settings.world_size:
        yield (
            f"{launcher} started {started} process(es), and --devices {settings.devices} with --num-nodes "
            f"{settings.num_nodes} makes {settings.world_size}. Start one process for each device."
        )


def _other_nodes_can_join(trainer: Trainer) -> bool:
    """Return whether other nodes can join without torchrun or srun: under another launcher, or if started by hand."""
    if not isinstance(getattr(trainer.strategy, "cluster_environment", None), LightningEnvironment):
        return True
    return "MASTER_PORT" in os.environ and ("NODE_RANK" in os.environ or "GROUP_RANK" in os.environ)
