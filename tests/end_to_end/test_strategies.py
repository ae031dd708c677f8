"""One loss curve and one adapter, on any devices."""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from tests.support.ranks import free_port, run_ranks, slurm_variables, train_on_ranks
from tests.support.runs import assert_same_run, column, environment, run_here
from vlm_finetune.runs.folder import RunFolder


@pytest.mark.parametrize(
    ("count", "more"),
    [
        (2, ["--strategy", "ddp", "--set", "data.rehearse=true"]),
        (5, ["--mbs", 1]),
        (2, ["--strategy", "fsdp2", "--gradient-checkpointing"]),
        (3, ["--strategy", "fsdp2", "--mbs", 1, "--set", "data.rehearse=true"]),
        (2, ["--strategy", "fsdp2", "--plain"]),
        (1, ["--strategy", "fsdp2"]),
    ],
)
def test_same_run(flags, uninterrupted, tmp_path, count, more):
    output = train_on_ranks(count, *flags(tmp_path, *more))
    assert_same_run(tmp_path, uninterrupted)
    assert column(tmp_path, "val_supervised_tokens") == [sum(column(tmp_path, "supervised_tokens")[:4])] * 2
    assert len(json.loads((tmp_path / "summary.json").read_text())["fast_path"]) == (0 if "--plain" in more else 4)
    assert ("will idle" in output) == (count > 4)
    assert output.count("Plan") == 1


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_same_run_with_a_trained_tower(flags, tmp_path, strategy):
    assert run_here(*flags(tmp_path / "one", "--train-vision")) == 0
    train_on_ranks(3, *flags(tmp_path / "three", "--train-vision", "--strategy", strategy))
    assert_same_run(tmp_path / "three", tmp_path / "one")


def test_ranks_agree_on_a_checkpoint_that_is_due_by_the_clock(flags, tmp_path):
    at_once = ["--set", "checkpoint.every_minutes=1e-6", "--set", "checkpoint.keep=9"]
    train_on_ranks(2, *flags(tmp_path, "--strategy", "fsdp2", "--max-steps", 3, *at_once))
    assert RunFolder(tmp_path).checkpoint_steps() in ([1, 3], [1, 2, 3])  # the second waits if the first was slow


@pytest.mark.parametrize(("save_seconds", "saved_steps"), [(0, [1, 2, 3, 4]), (1000, [1, 4])])
def test_a_slow_save_delays_the_next_one(flags, tmp_path, monkeypatch, save_seconds, saved_steps):
    clock = SimpleNamespace(monotonic=itertools.count(step=save_seconds).__next__)
    monkeypatch.setattr("vlm_finetune.commands.train.recorder.time", clock)
    at_once = ["--set", "checkpoint.every_minutes=1e-9", "--set", "checkpoint.keep=9"]
    assert run_here(*flags(tmp_path, "--max-steps", 4, *at_once)) == 0
    assert RunFolder(tmp_path).checkpoint_steps() == saved_steps


def test_fsdp2_shards_the_language_model(flags, uninterrupted, tiny_model, tmp_path):
    train_on_ranks(2, *flags(tmp_path, "--strategy", "fsdp2", "--max-steps", 1))
    weights = load_file(tiny_model / "model.safetensors")
    language = sum(value.nbytes for name, value in weights.items() if "text_model" in name or "lm_head" in name)
    (whole,), halves = (
        json.loads((run / "summary.json").read_text())["parameter_bytes_by_rank"] for run in (uninterrupted, tmp_path)
    )
    assert halves == pytest.approx([whole - language / 2] * 2, rel=0.01)


def test_slurm_ranks_agree_on_a_new_folder(flags, uninterrupted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_on_ranks(2, *flags("", "--set", "output_dir=none", "--strategy", "fsdp2"), launcher=slurm_variables)
    (run,) = Path("runs").iterdir()
    assert_same_run(run, uninterrupted)


def test_launcher_that_disagrees_with_the_flags_is_refused(flags, tmp_path):
    outcome = run_ranks(2, *flags(tmp_path, "--devices", 1))
    assert outcome.statuses == [2, 2]
    assert "torchrun started 2 process(es)" in outcome.output


def test_two_nodes_under_torchrun(flags, uninterrupted, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    train = ["-m", "vlm_finetune", *flags(tmp_path, "--num-nodes", 2, "--strategy", "fsdp2")]
    nodes = [subprocess.Popen([*torchrun, *meeting, f"--node-rank={n}", *train], env=environment()) for n in (0, 1)]
    try:
        assert [node.wait(600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same_run(tmp_path, uninterrupted)
