"""What a run makes of the machine and the launcher, before and after its steps."""

import os
import sys

import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.strategies import Strategy

from tests.support.ranks import slurm_variables
from tests.support.runs import column, make_settings, run_here, train_flags
from vlm_finetune import FinetuneModule, UserError
from vlm_finetune.commands.train.trainer import build_trainer
from vlm_finetune.config.training import TrainerSettings
from vlm_finetune.models.devices import device_problems
from vlm_finetune.strategies import DDP, DeepSpeed, SingleDevice, StaysOnDevice
from vlm_finetune.utils.imports import import_bitsandbytes


@pytest.fixture
def in_a_job(monkeypatch):
    """What sbatch gives the script of a job with four tasks."""
    for name, value in slurm_variables(0, 4).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS")


@pytest.mark.parametrize(
    ("srun_tasks", "devices", "environment"),
    [
        (None, 1, LightningEnvironment),
        (None, 4, LightningEnvironment),
        (1, 1, LightningEnvironment),
        (1, 2, LightningEnvironment),
        (4, 4, SLURMEnvironment),
    ],
)
@pytest.mark.parametrize("job", ["test", "bash", "interactive"])
def test_only_srun_counts_as_having_started_the_ranks(in_a_job, monkeypatch, srun_tasks, devices, environment, job):
    monkeypatch.setenv("SLURM_JOB_NAME", job)
    if srun_tasks:
        monkeypatch.setenv("SLURM_STEP_NUM_TASKS", str(srun_tasks))
    trainer = build_trainer(TrainerSettings(accelerator="cpu", devices=devices, strategy="ddp"))
    assert type(trainer.strategy.cluster_environment) is environment
    assert trainer.world_size == devices


def test_srun_inside_salloc_gives_each_task_its_rank(monkeypatch, tmp_path):
    for name, value in (slurm_variables(1, 2) | {"SLURM_JOB_NAME": "interactive", "SLURM_PTY_PORT": 1}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(os, "ctermid", lambda: str(tmp_path / "no terminal"))
    assert build_trainer(TrainerSettings(accelerator="cpu", devices=2)).global_rank == 1
    with pytest.raises(UserError, match="Slurm started 2 process"):
        build_trainer(TrainerSettings(accelerator="cpu", devices=1))


def test_a_command_typed_into_the_shell_of_srun_starts_its_own_ranks(monkeypatch):
    for name, value in (slurm_variables(0, 4) | {"SLURM_JOB_NAME": "bash", "SLURM_PTY_PORT": 1}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(os, "ctermid", lambda: os.devnull)  # a terminal that can be opened
    trainer = build_trainer(TrainerSettings(accelerator="cpu", devices=2))
    assert type(trainer.strategy.cluster_environment) is LightningEnvironment


def test_several_nodes_need_a_launcher(monkeypatch):
    two_nodes = TrainerSettings(accelerator="cpu", num_nodes=2)
    with pytest.raises(UserError, match="torchrun, or pass --num-nodes 1"):
        build_trainer(two_nodes)
    monkeypatch.setenv("NODE_RANK", "1")
    monkeypatch.setenv("MASTER_PORT", "29500")
    assert build_trainer(two_nodes).global_rank == 1


def test_a_job_that_would_wait_for_ever_is_refused(in_a_job, monkeypatch):
    with pytest.raises(UserError, match="Put srun before"):
        build_trainer(TrainerSettings(accelerator="cpu", devices=2, num_nodes=2))
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    with pytest.raises(UserError, match="Slurm started 2 process"):
        build_trainer(TrainerSettings(accelerator="cpu", devices=4))
    monkeypatch.delenv("SLURM_NTASKS_PER_NODE")
    with pytest.raises(UserError, match="--ntasks-per-node"):
        build_trainer(TrainerSettings(accelerator="cpu", devices=2))


def test_a_stray_checkpoint_of_lightnings_is_not_resumed(in_a_job, tiny_model, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("of another program")
    assert run_here(*train_flags(tiny_model, dataset, "run", "--max-steps", 1, "--plain")) == 0
    assert column(tmp_path / "run", "step") == [1]


def test_nothing_moves_to_the_host_after_the_last_step(tiny_model, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(Strategy, "teardown", lambda _: pytest.fail("the model and the optimizer's state moved"))
    assert run_here(*train_flags(tiny_model, dataset, tmp_path, "--max-steps", 1, "--plain")) == 0
    for strategy in (SingleDevice, DDP, DeepSpeed):
        assert [kind for kind in strategy.mro() if "teardown" in vars(kind)][-2:] == [StaysOnDevice, Strategy]


def test_saving_where_nothing_was_trained_is_explained(tiny_model, dataset, tmp_path):
    with pytest.raises(UserError, match="ddp_notebook"):
        FinetuneModule(make_settings(tiny_model, dataset)).save(tmp_path)


def test_several_devices_are_refused_on_windows(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        problems = [list(device_problems(TrainerSettings(accelerator="cpu", devices=count))) for count in (1, 2)]
    assert problems[0] == [] and "need Linux" in problems[1][0]


def test_bitsandbytes_finds_no_kernels_to_download_with(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text("try:\n    import kernels\nexcept ImportError:\n    kernels = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "kernels", torch)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)  # so that the real one, or none, comes back afterwards
    del sys.modules["bitsandbytes"]
    import_bitsandbytes()
    assert sys.modules["bitsandbytes"].kernels is None
    assert sys.modules["kernels"] is torch
