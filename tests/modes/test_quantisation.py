"""4-bit and int8 weights."""

import pytest
import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from torch import nn

from tests.support.ranks import train_on_ranks
from tests.support.runs import assert_same_run, column, make_settings, run_here
from vlm_finetune.engine.vision.encoder import feature_fingerprint
from vlm_finetune.models.loading import load_base_model, outline_model
from vlm_finetune.models.spec import load_spec

NF4 = ("--use-4bit",)
NESTED_FP4 = ("--use-4bit", "--set", "model.quant_type=fp4", "--set", "model.nested_quant=true")


def load(tiny_model, **values):
    settings = make_settings(tiny_model, "unused", **values).model
    spec = load_spec(settings)
    return load_base_model(spec, settings, torch.float32), spec


@pytest.mark.parametrize(("flag", "kind"), [("model__use_4bit", Linear4bit), ("model__use_8bit", Linear8bitLt)])
def test_only_the_language_body_is_quantised(tiny_model, flag, kind):
    model, spec = load(tiny_model, **{flag: True})
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            assert isinstance(layer, kind) == name.startswith("model.text_model.layers."), name
    assert feature_fingerprint(model, spec, torch.float32) == feature_fingerprint(*load(tiny_model), torch.float32)


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
def test_kinds_of_4_bits(tiny_model, quant_type, nested):
    model, _ = load(tiny_model, model__use_4bit=True, model__quant_type=quant_type, model__nested_quant=nested)
    state = model.get_decoder().layers[0].mlp.up_proj.weight.quant_state
    assert (state.quant_type, state.nested) == (quant_type, nested)


def test_4_bits_are_exact_on_the_fast_path(on_one_device, summary):
    assert len(summary(on_one_device(*NF4))["fast_path"]) == 4
    steady = *NF4, "--set", "optimizer.eps=1e-3"  # Adam magnifies the rounding of a gradient that is near its epsilon
    assert_same_run(on_one_device(*steady), on_one_device(*steady, "--plain"))
    assert column(on_one_device(*NF4), "loss")[0] != pytest.approx(column(on_one_device(), "loss")[0], rel=1e-4)


@pytest.mark.parametrize(("strategy", "mode"), [("ddp", NF4), ("fsdp2", NF4), ("fsdp2", NESTED_FP4)])
def test_4_bits_give_one_run_on_any_devices(flags, on_one_device, summary, tmp_path, strategy, mode):
    train_on_ranks(2, *flags(tmp_path, *mode, "--strategy", strategy, "--gradient-checkpointing"))
    assert_same_run(tmp_path, on_one_device(*mode))
    held, (whole,) = (summary(run)["parameter_bytes_by_rank"] for run in (tmp_path, on_one_device(*mode)))
    assert (max(held) < whole) == (strategy == "fsdp2")


def test_sharded_4_bit_layers_are_fused_with_their_adapters(flags, on_one_device, summary, tmp_path):
    mode = *NESTED_FP4, "--precision", "bf16", "--gradient-checkpointing", "--max-steps", 1
    train_on_ranks(2, *flags(tmp_path, *mode, "--strategy", "fsdp2"))
    assert "fused_lora" in summary(tmp_path)["shortcuts"]
    for name in ("loss", "grad_norm"):
        assert column(tmp_path, name) == pytest.approx(column(on_one_device(*mode), name), rel=0.02)


def test_int8_keeps_the_fast_path_and_follows_the_unquantised_curve(flags, on_one_device, summary, tmp_path):
    train_on_ranks(2, *flags(tmp_path, "--use-8bit"))
    for run in (on_one_device("--use-8bit"), tmp_path):
        assert len(summary(run)["fast_path"]) == 4
        assert column(run, "loss") == pytest.approx(column(on_one_device(), "loss"), rel=0.02)
        assert column(run, "loss") != pytest.approx(column(on_one_device(), "loss"), rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("flag", ["--use-4bit", "--use-8bit"])
def test_half_precision(flags, on_one_device, tmp_path, flag, precision):
    assert run_here(*flags(tmp_path, flag, "--precision", precision, "--max-steps", 1)) == 0
    assert column(tmp_path, "loss") == pytest.approx(column(on_one_device(flag), "loss")[:1], rel=0.02)


def test_a_model_that_is_quantised_already_is_not_trained_in_full(tiny_model):
    settings = make_settings(tiny_model, "unused", model__full=True)
    spec = load_spec(settings.model)
    spec.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    with pytest.raises(Exception, match=r"quantised already\. Drop --full"):
        outline_model(spec, settings)
