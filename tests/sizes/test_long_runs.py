"""What keeps a long run moving: features that are written beside the step, and fp16 that survives an overflow."""

import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.data import write_jsonl
from tests.support.families import BUILDERS
from tests.support.runs import column, make_settings, run_here, train_flags
from tests.support.steps import one_step, quiet_trainer
from vlm_finetune import FinetuneDataModule, FinetuneModule
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.vision.store import FeatureStore
from vlm_finetune.models.families.qwen import Qwen25VL


@pytest.fixture
def rows(folder):
    rows = [{"image": f"{seed}.png", "question": "What?", "answer": "red"} for seed in range(5)]
    return write_jsonl(folder / "rows.jsonl", rows)


def test_a_step_goes_on_while_its_features_are_written(tiny_model, rows, folder, monkeypatch):
    put, backward, has_gradients, waited = FeatureStore.put, FinetuneModule.manual_backward, threading.Event(), []

    def slow_put(*arguments):
        waited.append(has_gradients.wait(20))
        put(*arguments)

    monkeypatch.setattr(FeatureStore, "put", slow_put)
    monkeypatch.setattr(FinetuneModule, "manual_backward", lambda *both: (backward(*both), has_gradients.set()))
    assert run_here(*train_flags(tiny_model, rows, folder / "run", "--gbs", 5, "--epochs", 2)) == 0
    assert waited == [True] * 5 and column(folder / "run", "images_reused") == [0, 5]


@pytest.mark.parametrize(("images", "is_stored"), [(10, True), (10**9, False)])
def test_nothing_is_written_where_the_cap_takes_a_negligible_share(tiny_model, rows, monkeypatch, images, is_stored):
    settings = make_settings(tiny_model, rows, fast__cache_dir=str(rows.parent / "cache"), fast__cache_gb=1)
    module, _ = one_step(settings)
    encoder, device = module.network.images, torch.device("cpu")
    monkeypatch.setattr(encoder, "encode", lambda *_: {"new": {"embeds": torch.ones(100)}})
    encoder.begin_step(None)
    with encoder.writing_in_background(images):
        encoder.frozen_features({}, {"new": {}}, device, False)
    assert (encoder.store.get("new") is not None) == is_stored


def test_the_last_block_of_qwens_tower_may_pass_the_range_of_fp16(rows, folder, monkeypatch):
    model = BUILDERS["qwen2_5_vl"](folder / "model")
    weights = load_file(model / "model.safetensors")
    for name in weights:
        if "visual.blocks.1.mlp" in name and name.endswith("weight"):
            weights[name] = weights[name] * 100
    save_file(weights, model / "model.safetensors", {"format": "pt"})

    def loss(precision):
        return one_step(make_settings(model, rows, model__precision=precision))[0].latest_metrics["loss"]

    assert loss("fp16") == pytest.approx(loss("fp32"), rel=2e-3)
    monkeypatch.setattr(Qwen25VL, "overflows_fp16", lambda *_: [])
    with pytest.raises(Exception, match=r"nan|finite"):
        loss("fp16")


def test_a_row_that_overflows_is_named_and_leaves_the_loss_scale_alone(tiny_model, rows, monkeypatch, capsys):
    forward, bad = Network.forward, ["rows.jsonl:2"]

    def overflowing(network, batch):
        is_bad = any(row.location.endswith(tuple(bad)) for row in batch.rows)
        return forward(network, batch) * (torch.nan if is_bad else 0.01)

    def fit():
        settings = make_settings(tiny_model, rows, model__precision="fp16", data__gbs=1, fast__plain=True)
        quiet_trainer(max_epochs=4).fit(module := FinetuneModule(settings), FinetuneDataModule(settings))
        return module

    monkeypatch.setattr(Network, "forward", overflowing)
    scale = fit()._loss_scale  # noqa: SLF001
    assert (scale.value, scale.good_steps) == (2**16, 16)
    assert capsys.readouterr().err.count("rows.jsonl:2") == 4
    bad.append("")
    with pytest.raises(Exception, match="Step 10 has a loss of nan"):
        fit()
