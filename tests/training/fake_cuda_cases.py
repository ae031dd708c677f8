"""What `test_fake_cuda.py` runs on a fake GPU. Each operation there is slow, so the rows are few."""

import json

import pytest
import torch
from transformers import AutoModel

from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.fake_cuda import GPU
from tests.support.runs import column, make_settings, run_here, train_flags
from tests.support.steps import one_step
from tests.support.tiny import save_tiny_idefics
from vlm_finetune.engine.fast_path import PARTS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_idefics(tmp_path_factory.mktemp("model"), num_hidden_layers=1, initializer_range=0.05)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    images = [draw(folder / f"{number}.png", number).name for number in range(2)]
    rows = [{"image": image, "question": asked, "answer": "red"} for image in images for asked in ("What?", "Colour?")]
    return write_jsonl(folder / "rows.jsonl", rows)


def test_fake_gpu_refuses_a_tensor_left_on_the_cpu():
    with pytest.raises(RuntimeError, match=r"two (different )?devices"):
        torch.ones(2, device=GPU) + torch.ones(2)


def test_model_loaded_onto_the_fake_gpu_has_its_buffers(model):
    with GPU:
        placed = AutoModel.from_pretrained(model, use_kernels=False)
    for found, expected in zip(placed.buffers(), AutoModel.from_pretrained(model).buffers(), strict=True):
        assert found.is_cuda and torch.equal(found.cpu(), expected)


def test_bf16_run_takes_the_gpu_branches_and_follows_a_cpu(fake_gpu, model, rows, tmp_path):
    run = tmp_path / "gpu"
    assert run_here(*train_flags(model, rows, tmp_path / "cpu", "--epochs=2")) == 0
    assert (
        run_here(
            *train_flags(
                model, rows, run, "--epochs=2", "--accelerator=auto", "--precision=auto", "--set=data.workers=1"
            )
        )
        == 0
    )
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["precision"], summary["fast_path"], summary["shortcuts_off"]) == ("bf16", list(PARTS), {})
    assert {"tower_batches", "varlen_attention"} <= set(summary["shortcuts"])
    assert 0 < summary["peak_memory_gb"] < 0.1  # the device's, and not the process's
    assert fake_gpu.calls["_fused_adamw_"] == 2
    assert all(fake_gpu.calls[name] for name in ("_varlen_attn", "_varlen_attn_backward", "pin_memory"))
    for name in ("loss", "grad_norm"):
        assert column(run, name) == pytest.approx(column(tmp_path / "cpu", name), rel=0.05)

    fake_gpu.calls.clear()
    assert run_here("predict", run, "--dataset", rows, "--output", tmp_path / "out.jsonl", "--max-new-tokens=2") == 0
    assert len(read_jsonl(tmp_path / "out.jsonl")) == 4
    assert fake_gpu.calls["argmax"]


def test_older_gpu_attends_by_masks_in_fp16(fake_gpu, model, rows):
    """The start-up comparison has held the gradients against the stock ones, if it switched nothing off."""
    fake_gpu.capability = (7, 5)
    on_cpu, _ = one_step(make_settings(model, rows, data__gbs=4, model__precision="fp16"))
    values = {"trainer__accelerator": "gpu", "model__precision": "auto", "data__workers": 0, "data__rehearse": False}
    module, _ = one_step(make_settings(model, rows, data__gbs=4, **values))
    path = module.network.path
    assert (module.network.dtype, path.off, path.dropped) == (torch.float16, {}, {})
    assert "tower_batches" in path.taken and not fake_gpu.calls["_varlen_attn"]
    assert module.latest_metrics["loss"] == pytest.approx(on_cpu.latest_metrics["loss"], rel=2e-3)
