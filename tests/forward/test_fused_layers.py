"""Fused layers equal the stock modules with every weight random, norms included."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.reference import relative_error
from vlm_finetune.engine.kernels.fused_layers import fused_layer_forwards
from vlm_finetune.engine.kernels.joined_lora import JoinedLora
from vlm_finetune.engine.overrides import overridden
from vlm_finetune.engine.tree.attention import TreeLayout
from vlm_finetune.engine.tree.prefix_tree import build_tree

TOKENS = np.arange(3, 14)


def adapted(model_type, config=None, **options):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(model_type, vocab_size=20, num_hidden_layers=3, **shape, **(config or {}))
    lora = LoraConfig(**{"r": 4, "target_modules": ".*_proj"} | options)
    model = get_peft_model(AutoModelForCausalLM.from_config(config), lora)
    for parameter in model.parameters():
        nn.init.normal_(parameter, mean=parameter.ndim == 1, std=0.2)
    return model.train()


def fused(model):
    return fused_layer_forwards(list(model.get_decoder().layers))


def results(model, forwards):
    """Through stock attention, but for the modules in `forwards`."""
    layout = TreeLayout(build_tree([TOKENS]), np.zeros(len(TOKENS), bool), lambda _: False, torch.device("cpu"))
    with overridden(forwards):
        logits = model(input_ids=torch.tensor(TOKENS)[None], use_cache=False, tree_layout=layout).logits
        trained = [each for each in model.parameters() if each.requires_grad]
        return logits, *(torch.autograd.grad(logits.sin().sum(), trained) if trained else ())


def assert_equals_stock(model):
    for found, expected in zip(results(model, fused(model)), results(model, {}), strict=True):
        assert relative_error(found, expected) < 2e-5


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_equals_stock(model_type):
    model = adapted(model_type, rank_pattern={"k_proj": 2}, alpha_pattern={"up_proj": 3, "v_proj": 5})
    forwards = fused(model)
    assert len(forwards) == 3 * (6 if model_type == "qwen3" else 4)
    assert_equals_stock(model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_in_16_bits_it_is_as_near_to_fp32_as_stock(model_type, dtype):
    model = adapted(model_type)
    frozen = [each for each in model.parameters() if not each.requires_grad]
    for each in frozen:
        each.data = each.data.to(dtype).float()
    exact = torch.cat([each.flatten() for each in results(model, {})[1:]])
    for each in frozen:
        each.data = each.data.to(dtype)
    errors = []
    for forwards in (fused(model), {}):
        with torch.autocast("cpu", dtype, cache_enabled=False):
            errors.append(relative_error(torch.cat([each.flatten() for each in results(model, forwards)[1:]]), exact))
    assert len(fused(model)) >= 3 * 4
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.parametrize("tokens", [1, 5])
@torch.no_grad()
def test_joined_adapters_equal_peft(tokens):
    model = adapted("qwen2", rank_pattern={"k_proj": 2}, alpha_pattern={"v_proj": 5}, lora_dropout=0.5).eval()
    attention, states = model.get_decoder().layers[0].self_attn, torch.randn(1, tokens, 32)
    layers = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]  # the last one has no bias
    joined = JoinedLora(layers)
    torch.testing.assert_close(joined(states), [layer(states) for layer in layers])
    with model.disable_adapter():
        torch.testing.assert_close(joined(states), [layer.base_layer(states) for layer in layers])


@torch.no_grad()
def test_joined_adapters_keep_what_bf16_would_round_away():
    layer = adapted("llama").get_decoder().layers[0].mlp.up_proj
    layer.base_layer.bfloat16()
    layer.lora_B["default"].weight.mul_(1e-3)
    states = torch.randn(1, 2000, 32).bfloat16()
    change = states.float() @ layer.get_delta_weight("default").T
    found = JoinedLora([layer])(states)[0].float() - layer.base_layer(states).float()
    assert (found * change).sum() / change.square().sum() == pytest.approx(1, abs=0.05)


def test_with_biases():
    assert_equals_stock(adapted("llama", {"mlp_bias": True, "attention_bias": True}))


def test_with_checkpointed_layers():
    model = adapted("llama")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_equals_stock(model)


def test_adapter_that_is_switched_off():
    model = adapted("llama")
    with model.disable_adapter():
        assert_equals_stock(model)


@pytest.mark.parametrize(
    "options", [{"lora_dropout": 0.1}, {"use_dora": True}, {"target_modules": ["q_proj", "up_proj"]}]
)
def test_other_adapters_leave_only_the_norms_fused(options):
    assert {type(module).__name__ for module in fused(adapted("llama", **options))} == {"LlamaRMSNorm"}


def test_trained_norms_and_other_families_are_left_alone():
    assert not fused(adapted("llama").requires_grad_())
    assert not fused(adapted("granite"))
