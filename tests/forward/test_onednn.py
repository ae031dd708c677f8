"""oneDNN's products give the stock loss and gradients, and are taken on any CPU here."""

import pytest
import torch

from tests.support.data import chat, draw
from tests.support.families import save_tiny_idefics3
from tests.support.stock import FRAMES, step_equals_stock
from vlm_finetune.engine.kernels import onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch is built without oneDNN")


@pytest.mark.parametrize("values", [{}, {"lora__targets": ["v_proj"], "model__train_vision": True}])
def test_step_equals_stock(tmp_path, monkeypatch, values):
    shapes, gradient = set(), onednn.gradient
    monkeypatch.setattr(onednn, "is_faster_here", lambda: True)
    monkeypatch.setattr(onednn, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(onednn, "FEWEST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(
        onednn, "gradient", lambda upstream, weight: shapes.add(weight.shape) or gradient(upstream, weight)
    )
    draw(tmp_path / "0.png", 0)
    rows = [chat([None, "What is it?"], "red", images=["0.png"]), chat("Say hi.", "Hi!")]
    module, _ = step_equals_stock(save_tiny_idefics3(tmp_path / "model"), FRAMES["idefics3"], rows, tmp_path, **values)
    assert "onednn_products" in module.network.path.taken
    assert not module.network.path.dropped
    assert {(48, 32), module.network.base.get_output_embeddings().weight.shape} <= shapes
