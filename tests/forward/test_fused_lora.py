"""The fused layer is PEFT's, in its output and in every gradient. A fresh adapter could not show that."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from tests.support.reference import relative_error
from vlm_finetune.forward.kernels.fused_lora import fused_lora_forwards
from vlm_finetune.forward.overrides import overridden
from vlm_finetune.models.precision import autocast


def adapted(dtype=torch.float32, **options):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(24, 40), nn.Linear(40, 16, bias=False)).to(dtype)
    return get_peft_model(layers, LoraConfig(r=4, target_modules=["0", "1"], init_lora_weights=False, **options))


def results(model, forwards, dtype=torch.float32):
    torch.manual_seed(1)
    with overridden(forwards), autocast(torch.device("cpu"), dtype):
        output = model(torch.randn(2, 5, 24).to(dtype))
    return output, *torch.autograd.grad(output.sin().sum(), [each for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.3}, {"use_rslora": True}, {"rank_pattern": {"1": 2}}])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_equals_peft(options, dtype, tolerance):
    model = adapted(dtype, **options)
    forwards = fused_lora_forwards(model.modules())
    assert len(forwards) == 2
    fused, stock = results(model, forwards, dtype), results(model, {}, dtype)
    assert "LoraLinear" in fused[0].grad_fn.next_functions[0][0].name()
    for found, expected in zip(fused, stock, strict=True):
        assert found.dtype == expected.dtype
        assert relative_error(found.float(), expected.float()) < tolerance


@pytest.mark.parametrize(("options", "fused"), [({"use_dora": True}, 0), ({"bias": "all"}, 1)])
def test_other_kinds_of_layer_are_left_to_peft(options, fused):
    assert len(fused_lora_forwards(adapted(**options).modules())) == fused


def test_adapter_that_is_switched_off():
    model, states = adapted(), torch.randn(3, 24)
    with overridden(fused_lora_forwards(model.modules())), model.disable_adapter():
        found = model(states)
    assert torch.equal(found, model.unload()(states))
