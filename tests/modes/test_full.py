"""`--full`."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.modes.support import FULL, MODEL, changed_parts, stopped_copy
from tests.support.ranks import train_on_ranks
from tests.support.runs import assert_same_run, column, make_settings, run_here
from vlm_finetune.runs.checkpoint_io import AdapterCheckpointIO

FROZEN = (*FULL, "--freeze-vision")


def test_default_learning_rate_is_lower():
    assert make_settings("m", "d", model__full=True).learning_rate == 2e-5
    assert make_settings("m", "d", model__full=True, optimizer__lr=0.1).learning_rate == 0.1


@pytest.mark.parametrize(
    ("mode", "parts"),
    [
        (FULL, {"vision_model", "connector", "text_model", "lm_head"}),
        (FROZEN, {"text_model", "lm_head"}),
        ((*FROZEN, "--train-connector"), {"connector", "text_model", "lm_head"}),
    ],
)
def test_what_is_trained(on_one_device, tiny_model, summary, mode, parts):
    run = on_one_device(*mode)
    assert changed_parts(load_file(run / MODEL), load_file(tiny_model / "model.safetensors")) == parts
    assert ("vision_cache" in summary(run)["fast_path"]) == ("vision_model" not in parts)
    assert not (run / "adapter").exists()


def test_stock_transformers_loads_the_result(on_one_device):
    folder = on_one_device(*FULL) / "model"
    _, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert AutoProcessor.from_pretrained(folder).chat_template


def test_fast_equals_plain(on_one_device):
    assert_same_run(on_one_device(*FULL), on_one_device(*FULL, "--plain"), weights=MODEL)


@pytest.mark.parametrize(
    ("count", "strategy", "mode"), [(2, "ddp", FULL), (3, "fsdp2", FULL), (2, "fsdp2", (*FROZEN, "--train-connector"))]
)
def test_one_run_on_any_devices(flags, on_one_device, summary, tmp_path, count, strategy, mode):
    train_on_ranks(count, *flags(tmp_path, *mode, "--strategy", strategy, "--mbs", 1, "--gradient-checkpointing"))
    assert_same_run(tmp_path, on_one_device(*mode), weights=MODEL)
    if (strategy, mode) == ("fsdp2", FULL):
        held, (whole,) = (summary(run)["parameter_bytes_by_rank"] for run in (tmp_path, on_one_device(*mode)))
        assert sum(held) == whole
        assert max(held) < 0.4 * whole


def test_sharded_checkpoints_resume_on_other_devices(flags, on_one_device, tmp_path):
    expected = on_one_device(*FULL)
    run = stopped_copy(expected, tmp_path / "three", step=2)
    train_on_ranks(3, *flags(run, *FULL, "--resume", "--strategy", "fsdp2"))
    assert_same_run(run, expected, weights=MODEL)
    sizes = [path.stat().st_size for path in sorted((run / "checkpoints").glob("*4/*.safetensors"))]
    assert len(sizes) == 3
    assert max(sizes) < 0.45 * sum(sizes)
    two, one = (stopped_copy(run, tmp_path / name, step=4) for name in ("two", "one"))
    train_on_ranks(2, *flags(two, *FULL, "--resume", "--strategy", "fsdp2"))
    assert run_here(*flags(one, *FULL, "--resume")) == 0
    for resumed in (two, one):
        assert_same_run(resumed, expected, weights=MODEL)


@pytest.mark.parametrize(("count", "strategy", "precision"), [(1, "auto", "fp16"), (2, "fsdp2", "bf16")])
def test_master_weights_are_fp32(flags, on_one_device, tmp_path, count, strategy, precision):
    train_on_ranks(count, *flags(tmp_path, *FROZEN, "--precision", precision, "--strategy", strategy, "--max-steps", 1))
    assert column(tmp_path, "loss") == pytest.approx(column(on_one_device(*FROZEN), "loss")[:1], rel=0.02)
    saved = AdapterCheckpointIO().load_checkpoint(next((tmp_path / "checkpoints").glob("*1")))["state_dict"]
    assert not any("vision_model" in name for name in saved)
    assert {(value if torch.is_tensor(value) else value.read()).dtype for value in saved.values()} == {torch.float32}
    dtype = {"fp16": "float16", "bf16": "bfloat16"}[precision]
    assert {value.dtype for value in load_file(tmp_path / MODEL).values()} == {getattr(torch, dtype)}
    assert json.loads((tmp_path / "model/config.json").read_text())["dtype"] == dtype
