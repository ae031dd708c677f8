"""Qwen's towers give the stock features and gradients with few attention calls, and never wait for their device."""

import pytest
import torch
from torch import nn
from transformers import AutoModelForImageTextToText

from tests.support.families import BUILDERS
from tests.support.pretend_gpu import varlen_by_hand
from tests.support.reference import relative_error
from vlm_finetune.engine.kernels import fused_tower
from vlm_finetune.engine.kernels.elementwise import rms_norm_in_one_kernel
from vlm_finetune.engine.overrides import overridden
from vlm_finetune.engine.tree import varlen
from vlm_finetune.models.families.qwen import Qwen2VL
from vlm_finetune.models.families.qwen_patches import patch_layout

GRID = torch.tensor([[1, 10, 6], [2, 4, 4], [1, 2, 14], [1, 10, 6]])


@pytest.fixture(params=["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def model(request, tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(BUILDERS[request.param](tmp_path))
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        nn.init.normal_(parameter, mean=parameter.ndim == 1, std=0.2).requires_grad_("norm" not in name)
    return model


def pixels():
    return torch.randn(int(GRID.prod(1).sum()), 3 * 2 * 8 * 8, generator=torch.Generator().manual_seed(0))


def results(tower, forwards, **layout):
    with overridden(forwards):
        features = tower(pixels(), GRID, **layout).pooler_output
        trained = [weight for weight in tower.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(features.sin().sum(), trained, allow_unused=True)
    return features, *(gradient for gradient in gradients if gradient is not None)


@pytest.mark.parametrize("prefers_varlen", [False, True])
def test_equals_stock_with_one_call_for_each_length_or_for_each_block(model, monkeypatch, prefers_varlen):
    tower, calls = model.model.visual, []

    def counted(kernel):
        return lambda *args, **kwargs: calls.append(kernel) or kernel(*args, **kwargs)

    monkeypatch.setattr(varlen, "varlen_attn", counted(varlen_by_hand))
    monkeypatch.setattr(
        fused_tower, "scaled_dot_product_attention", counted(nn.functional.scaled_dot_product_attention)
    )
    forwards = fused_tower.fused_tower_forwards(tower, prefers_varlen)
    assert len(forwards) == 1 + 3 * len(tower.blocks)
    found = results(tower, forwards, **patch_layout(tower, GRID))
    for ours, stock in zip(found, results(tower, {}), strict=True):
        assert relative_error(ours, stock) < 2e-5
    assert len(calls) == (2 if prefers_varlen else 6)  # the images have three lengths, and so have the windows


def test_the_tower_never_reads_from_its_device(model):
    """The meta device holds no values, so whatever would wait for a GPU's answer fails on it."""
    model.to("meta")
    with overridden(fused_tower.fused_tower_forwards(model.model.visual, False)):
        images = [{"pixel_values": torch.empty(60, 384, device="meta"), "image_grid_thw": GRID[:1]}] * 2
        assert [next(iter(image.values())).shape[-2] for image in Qwen2VL().encode_images(model, images)] == [15, 15]


def test_the_norm_of_a_gpu_equals_stock(model):
    norm, states = model.model.language_model.norm, torch.randn(5, 32, requires_grad=True)
    if not hasattr(norm, "variance_epsilon"):
        pytest.skip("Qwen3.5 adds one to the weight, and keeps its own norm")
    outputs = rms_norm_in_one_kernel(norm, states), norm(states)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), states) for output in outputs))
