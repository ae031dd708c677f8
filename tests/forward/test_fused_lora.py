"""The fused layer gives PEFT's output and gradients, and keeps a small adapter that PEFT rounds away in 16 bits."""

from functools import partial

import pytest
import torch
from bitsandbytes.nn import Linear4bit
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.support.generating import asking, encoder_of
from tests.support.reference import relative_error
from tests.support.runs import make_settings
from vlm_finetune.engine.generation.generator import Generator
from vlm_finetune.engine.kernels.adapter_casts import cast_together, matrices_of, weight_of
from vlm_finetune.engine.kernels.adapter_first import adapter_first_forwards
from vlm_finetune.engine.kernels.fused_lora import fused_lora_forwards
from vlm_finetune.engine.overrides import overridden
from vlm_finetune.engine.setup import load_network, speed_up, use_fused_lora
from vlm_finetune.models.precision import autocast
from vlm_finetune.models.quantisation import forbid_repacking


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


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}, {"rank_pattern": {"1": 2}}])
def test_casting_all_matrices_together_changes_no_bit(options):
    model = adapted(torch.bfloat16, **options)
    forwards = fused_lora_forwards(model.modules())
    matrices = matrices_of(forwards)
    with cast_together(matrices, torch.bfloat16):
        assert [weight_of(matrix).dtype for matrix in matrices] == [torch.bfloat16] * 4
        together = results(model, forwards, torch.bfloat16)
    assert all(weight_of(matrix) is matrix.weight for matrix in matrices)
    assert all(map(torch.equal, together, results(model, forwards, torch.bfloat16)))


@pytest.mark.parametrize(("options", "fused"), [({"use_dora": True}, 0), ({"bias": "all"}, 1)])
def test_other_kinds_of_layer_are_left_to_peft(options, fused):
    assert len(fused_lora_forwards(adapted(**options).modules())) == fused


def test_adapter_that_is_switched_off():
    model, states = adapted(), torch.randn(3, 24)
    with overridden(fused_lora_forwards(model.modules())), model.disable_adapter():
        found = model(states)
    assert torch.equal(found, model.unload()(states))


def one_layer(kind, dtype, **options):
    """Return a model of one layer, whose adapter's output is far below one rounding of the frozen layer's."""
    torch.manual_seed(0)
    layer = Conv1D(256, 128) if kind == "Conv1D" else nn.Linear(128, 256, bias=kind != "no bias")
    nn.init.normal_(layer.weight, std=0.05)
    model = nn.Sequential(layer.to(dtype))
    if kind == "4-bit":
        model[0] = Linear4bit(128, 256, compute_dtype=dtype, quant_type="nf4", quant_storage=dtype)
        model.to("cpu").is_loaded_in_4bit = True
        model[0].bias.data = model[0].bias.data.to(dtype)
        forbid_repacking(model)
    config = LoraConfig(r=4, lora_alpha=8, target_modules=["0"], fan_in_fan_out=kind == "Conv1D", **options)
    model = get_peft_model(model, config)
    nn.init.normal_(model.base_model.model[0].lora_B["default"].weight, std=0.01 * torch.finfo(dtype).eps)
    return model


def surviving_share(model, forwards, dtype, rows=2048, autocasts=True):
    """Return how much of the adapter's exact output is found in the layer's output, on average."""
    layer, states = model.base_model.model[0], torch.randn(rows, 128).to(dtype)
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight

    def output():
        torch.manual_seed(1)  # for one dropout mask in every call
        with overridden(forwards), autocast(torch.device("cpu"), dtype if autocasts else torch.float32):
            return model(states).double()

    with_adapter = output()
    torch.manual_seed(1)
    exact = 2 * layer.lora_dropout["default"](states).double() @ down.double().T @ up.double().T
    with torch.no_grad():
        up.zero_()
    return (((with_adapter - output()) * exact).sum() / exact.square().sum()).item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("kind", "options"), [("bias", {}), ("no bias", {}), ("bias", {"lora_dropout": 0.3}), ("Conv1D", {}), ("4-bit", {})]
)
def test_small_adapter_is_not_rounded_away(kind, options, dtype):
    assert surviving_share(one_layer(kind, dtype, **options), {}, dtype) < 0.3  # PEFT loses most of it
    model = one_layer(kind, dtype, **options)
    assert surviving_share(model, fused_lora_forwards(model.modules()), dtype) == pytest.approx(1, abs=0.05)


def test_small_adapter_is_kept_where_every_module_is_called():
    model = one_layer("bias", torch.bfloat16, lora_dropout=0.3)
    assert surviving_share(model, adapter_first_forwards(model.modules()), torch.bfloat16) == pytest.approx(1, abs=0.05)


def test_small_adapter_is_kept_without_autocast():
    """Encoder-decoder models run in fp16 without autocast."""
    model = one_layer("bias", torch.float16)
    share = surviving_share(model, fused_lora_forwards(model.modules()), torch.float16, autocasts=False)
    assert share == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"), [("Conv1D", torch.float32, 1e-5), ("4-bit", torch.float16, 3e-3)]
)
def test_other_frozen_layers_give_the_gradients_of_peft(kind, dtype, tolerance):
    model, states = one_layer(kind, dtype), torch.randn(5, 128, dtype=dtype, requires_grad=True)
    nn.init.normal_(model.base_model.model[0].lora_B["default"].weight, std=0.1)
    wanted, found = [states, *(each for each in model.parameters() if each.requires_grad)], []
    for forwards in (fused_lora_forwards(model.modules()), {}):
        with overridden(forwards), autocast(torch.device("cpu"), dtype):
            output = model(states)
        found.append([output, *torch.autograd.grad(output.sin().sum(), wanted)])
    assert "LoraLinear" in found[0][0].grad_fn.next_functions[0][0].name()
    assert max(relative_error(fused.float(), stock.float()) for fused, stock in zip(*found, strict=True)) < tolerance


@pytest.mark.parametrize(
    ("prepare", "changes"),
    [
        (partial(speed_up, purpose="generation"), {}),
        (partial(speed_up, purpose="generation"), {"fast__packing": False}),
        (use_fused_lora, {}),
    ],
    ids=["on the tree", "stock generate", "one question"],
)
def test_generation_keeps_a_small_adapter(tiny_model, prepare, changes):
    settings = make_settings(tiny_model, "unused", **changes)
    network = load_network(encoder_of(tiny_model), settings, torch.bfloat16, torch.device("cpu"))
    prepare(network, settings)
    layer, calls = network.base.get_decoder().layers[0].mlp.down_proj, []
    down, up = layer.lora_A["default"].weight, nn.init.normal_(layer.lora_B["default"].weight, std=1e-4)
    with layer.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output))):
        Generator(network).generate([asking("one two")], 2)
    states, found = (torch.cat([each.flatten(0, 1) for each in side]) for side in zip(*calls, strict=True))
    weight = layer.base_layer.weight.double() + layer.scaling["default"] * up.double() @ down.double()
    rounded_once = (states.double() @ weight.T).bfloat16()
    with autocast(torch.device("cpu"), torch.bfloat16):
        by_peft = layer(states)
    assert (found != rounded_once).sum() < (by_peft != rounded_once).sum() / 4
