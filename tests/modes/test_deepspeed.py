"""ZeRO-3, on CPU processes."""

import sys

import pytest

from tests.modes.support import FULL, MODEL, stopped_copy
from tests.support.data import read_jsonl
from tests.support.ranks import slurm_variables, train_on_ranks
from tests.support.runs import assert_same_run, column, run_here, run_process

pytestmark = pytest.mark.slow

ZERO = ("--strategy", "deepspeed")


def test_one_run_with_checkpoints_that_other_strategies_share(flags, on_one_device, summary, tmp_path):
    expected = on_one_device()
    run = stopped_copy(expected, tmp_path / "zero", step=2)
    train_on_ranks(2, *flags(run, *ZERO, "--resume", "--save-every", 1, "--mbs", 1), launcher=slurm_variables)
    assert_same_run(run, expected)
    assert len(summary(run)["fast_path"]) == 4
    assert max(summary(run)["parameter_bytes_by_rank"]) < 0.7 * summary(expected)["parameter_bytes_by_rank"][0]
    back = stopped_copy(run, tmp_path / "one", step=3)
    assert run_here(*flags(back, "--resume")) == 0
    assert_same_run(back, expected)


def test_ranks_without_an_image_keep_up_with_a_trained_tower(flags, on_one_device, tmp_path):
    answering = ("--set", "evaluation.scores=true", "--set", "evaluation.max_new_tokens=2")
    mode = ("--train-vision", "--train-connector", *answering)
    train_on_ranks(
        2, *flags(tmp_path, *ZERO, *mode, "--gradient-checkpointing", "--mbs", 1, "--set", "data.rehearse=true")
    )
    assert_same_run(tmp_path, on_one_device(*mode))
    found, expected = (read_jsonl(run / "metrics.jsonl")[-1] for run in (tmp_path, on_one_device(*mode)))
    scores = [name for name in expected if name.startswith("val_")]
    assert "val_exact_match" in scores
    assert [found[name] for name in scores] == pytest.approx([expected[name] for name in scores], rel=1e-4)


def test_full(flags, on_one_device, tmp_path):
    expected, run = on_one_device(*FULL), tmp_path / "three"
    train_on_ranks(3, *flags(run, *ZERO, *FULL, "--save-every", 2))
    assert_same_run(run, expected, weights=MODEL)
    resumed = stopped_copy(run, tmp_path / "two", step=2)
    train_on_ranks(2, *flags(resumed, *ZERO, *FULL, "--resume", "--plain"))
    assert_same_run(resumed, expected, weights=MODEL)


def test_fp16_recovers_from_a_step_that_overflows(flags, on_one_device, tmp_path):
    mode = ("--precision", "fp16")
    train_on_ranks(1, *flags(tmp_path, *ZERO, *mode))  # which steps overflow depends on the number of ranks
    assert None in column(tmp_path, "grad_norm")[:-1]
    for name in ("loss", "grad_norm"):
        found, expected = ([value or 0 for value in column(run, name)] for run in (tmp_path, on_one_device(*mode)))
        assert found == pytest.approx(expected, rel=0.01)


def test_bf16_adds_the_adapter_first_as_one_device_does(flags, on_one_device, summary, tmp_path):
    mode = "--precision", "bf16", "--gradient-checkpointing", "--max-steps", 1
    answering = "--val-scores", "--set", "evaluation.max_new_tokens=2"
    train_on_ranks(2, *flags(tmp_path, *ZERO, *mode, *answering))
    assert (summary(tmp_path)["shortcuts"], summary(tmp_path)["shortcuts_off"]) == (["adapter_first"], {})
    for name in ("loss", "grad_norm"):
        assert column(tmp_path, name) == pytest.approx(column(on_one_device(*mode), name), rel=0.02)


def test_a_second_run_in_one_process(tiny_model, dataset, tmp_path):
    script = f"""
import vlm_finetune
for name in ("first", "second"):
    vlm_finetune.train(
        {str(dataset)!r}, model={str(tiny_model)!r}, strategy="deepspeed", accelerator="cpu", precision="fp32",
        max_steps=2, output_dir=name,
    )
"""
    done = run_process("-c", script, command=[sys.executable], cwd=tmp_path, LOCAL_RANK="0")
    assert done.returncode == 0, done.stderr
    assert_same_run(tmp_path / "second", tmp_path / "first")
