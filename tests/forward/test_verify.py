"""A part that disagrees with the stock forward pass is switched off, and the loss stays right."""

import json
import re
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from tests.support.generating import encoder_of
from tests.support.pretend_gpu import varlen_by_hand
from tests.support.reference import relative_error
from tests.support.runs import make_settings, run_here, train_flags
from tests.support.steps import one_step, quiet_trainer
from tests.support.tiny import save_tiny_idefics
from vlm_finetune import FinetuneDataModule, FinetuneModule
from vlm_finetune.engine import head
from vlm_finetune.engine.fast_path import DECODING, STOCK
from vlm_finetune.engine.generation.generator import Generator
from vlm_finetune.engine.kernels import elementwise, fused_lora, product_attention
from vlm_finetune.engine.overrides import is_stock
from vlm_finetune.engine.probe import Errors, Probe
from vlm_finetune.engine.self_check import TOLERANCES, verified
from vlm_finetune.engine.setup import INT8_TOLERANCE, load_network, speed_up, wanted_path
from vlm_finetune.engine.tree import varlen
from vlm_finetune.models.anatomy import tower_layers
from vlm_finetune.models.families import FAMILIES
from vlm_finetune.models.families.idefics import Idefics
from vlm_finetune.training.callbacks.progress import fast_path_facts


class RenamedArgument(Idefics):
    def feature_inputs(self, model, input_ids, images):
        return {"renamed_pixel_values": input_ids.new_zeros(1)}


class WrongPositions(Idefics):
    def positions(self, model, input_ids, images):
        return 2 * super().positions(model, input_ids, images)


class WrongLogitScale(Idefics):
    def finish_logits(self, config, logits):
        return 1.01 * logits


class Raises(Idefics):
    def positions(self, model, input_ids, images):
        raise KeyError("grid")


@pytest.mark.parametrize(
    ("family", "left_on", "reason"),
    [
        (RenamedArgument, ["sparse_logits"], "differ from the stock forward pass"),
        (WrongPositions, ["vision_cache", "sparse_logits"], "differ from the stock forward pass"),
        (WrongLogitScale, ["vision_cache", "packing", "shared_prefix"], "differ from the stock forward pass"),
        (Raises, ["vision_cache", "sparse_logits"], "KeyError"),
    ],
)
def test_wrong_part_is_switched_off(tiny_model, dataset, monkeypatch, family, left_on, reason):
    stock, _ = one_step(make_settings(tiny_model, dataset, fast__plain=True))
    monkeypatch.setitem(FAMILIES, "idefics3", family)
    module, _ = one_step(make_settings(tiny_model, dataset))
    assert module.network.path.on == left_on
    assert all(reason in why for why in module.network.path.off.values())
    assert module.latest_metrics["loss"] == pytest.approx(stock.latest_metrics["loss"], rel=1e-4)


class WrongMerge(Idefics):
    def merged_inputs(self, model, input_ids, places, images):
        return super().merged_inputs(model, input_ids, places.flip(0), images)


def test_wrong_shortcut_is_dropped_alone(tiny_model, dataset, as_on_a_gpu, monkeypatch):
    stock, _ = one_step(make_settings(tiny_model, dataset, fast__plain=True))
    monkeypatch.setitem(FAMILIES, "idefics3", WrongMerge)
    module, _ = one_step(make_settings(tiny_model, dataset))
    path = module.network.path
    assert (path.off, list(path.dropped)) == ({}, ["merged_inputs"])
    assert path.taken == ["fused_lora", "fused_layers", "tower_batches", "varlen_attention"]
    assert module.latest_metrics["loss"] == pytest.approx(stock.latest_metrics["loss"], rel=1e-4)


def test_kernel_that_aligns_its_mask_to_the_first_key_is_dropped(tiny_model, dataset, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", partial(varlen_by_hand, from_last_key=False))
    assert list(one_step(make_settings(tiny_model, dataset))[0].network.path.dropped) == ["varlen_attention"]


def skewed(function, output, factor=1.05):
    """Return a backward pass for `function` in which one gradient is multiplied by `factor`."""
    backward = function.backward

    def wrong(ctx, *upstreams):
        gradients = list(backward(ctx, *upstreams))
        gradients[output] = None if gradients[output] is None else factor * gradients[output]
        return tuple(gradients)

    return staticmethod(wrong)


@pytest.mark.parametrize(
    ("source", "name", "output", "dropped"),
    [
        (fused_lora, "_LoraLinears", 6, ["fused_lora", "fused_layers"]),  # of an A, which is zero in a fresh adapter
        (fused_lora, "_LoraLinears", 0, ["fused_lora", "fused_layers"]),
        (elementwise, "_RmsNorm", 0, ["fused_layers"]),
        (elementwise, "Rotation", 3, ["fused_layers"]),
        (head, "_KnownGradient", 0, ["sparse_logits"]),
    ],
)
def test_wrong_backward_pass_is_dropped(tiny_model, dataset, monkeypatch, source, name, output, dropped):
    _, expected = one_step(make_settings(tiny_model, dataset, fast__plain=True))
    monkeypatch.setattr(getattr(source, name), "backward", skewed(getattr(source, name), output))
    module, gradients = one_step(make_settings(tiny_model, dataset))
    reasons = module.network.path.off | module.network.path.dropped
    assert list(reasons) == dropped
    assert all("gradients differ" in reason for reason in reasons.values())
    assert max(relative_error(gradients[name], expected[name]) for name in expected) < 1e-4


def test_fault_that_a_fresh_adapter_hides_is_caught_and_the_adapter_stays_fresh(tiny_model, dataset, monkeypatch):
    apply = fused_lora._LoraLinears.apply  # noqa: SLF001

    def unscaled(rows, dropped, recipe, frozen, bases, scales, *adapters):
        return apply(rows, dropped, recipe, frozen, bases, [1.0] * len(scales), *adapters)

    monkeypatch.setattr(fused_lora._LoraLinears, "apply", unscaled)  # noqa: SLF001
    settings = make_settings(tiny_model, dataset, optimizer__lr=0.0)
    quiet_trainer(max_steps=1).fit(module := FinetuneModule(settings), FinetuneDataModule(settings))
    assert "logits differ" in module.network.path.dropped["fused_lora"]
    assert not any(weight.any() for name, weight in module.trainable().items() if "lora_B" in name)


def test_no_pass_may_take_cudnn_attention(tiny_model, dataset):
    module, allowed = one_step(make_settings(tiny_model, dataset, fast__plain=True))[0], []
    layer, rows = module.network.base.get_decoder().layers[0], module.data.splits[0].rows()[:1]
    layer.register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    layer.register_full_backward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    module.try_pass(module.data.largest_pass()[0])
    Generator(module.network).generate(rows, 1)
    assert allowed == [False] * 3
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture
def deep_tower(tmp_path):
    return save_tiny_idefics(tmp_path / "deep", tower_layers=3)


@pytest.mark.parametrize(
    ("precision", "has_tower_shortcuts", "expected"),
    [("fp32", False, [0]), ("bf16", False, [0, 1, 2]), ("bf16", True, [0, 1, 2, 0, 1, 2])],
)
def test_comparison_spares_the_tower_and_leaves_the_modules_as_they_were(
    deep_tower, dataset, monkeypatch, precision, has_tower_shortcuts, expected
):
    monkeypatch.setattr(product_attention, "is_faster_here", lambda: has_tower_shortcuts)
    network, passes = one_step(make_settings(deep_tower, dataset, model__precision=precision))[0].network, []
    for number, layer in enumerate(tower_layers(network.base)):
        layer.mlp.register_forward_hook(lambda *_, number=number: passes.append(number))
    assert verified(network, network.path, TOLERANCES[network.dtype], lambda mismatch: mismatch) == network.path
    assert passes == expected
    assert all(map(is_stock, network.modules()))


class WrongTowerLayer(Idefics):
    def encode_image(self, model, pixels):
        with tower_layers(model)[-1].register_forward_hook(lambda _, inputs, __: inputs[0]):
            # Nudged, or the comparison would remember the tower's output for these pixels.
            values = pixels["pixel_values"]
            return super().encode_image(model, pixels | {"pixel_values": values + torch.finfo(values.dtype).eps})


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_features_from_the_wrong_layer_are_caught(deep_tower, dataset, monkeypatch, precision):
    monkeypatch.setitem(FAMILIES, "idefics3", WrongTowerLayer)
    module, _ = one_step(make_settings(deep_tower, dataset, model__precision=precision))
    assert "differ" in module.network.path.off["vision_cache"]


class SwappedFeatures(Idefics):
    def encode_image(self, model, pixels):
        return {name: value.flip(-1) for name, value in super().encode_image(model, pixels).items()}


def test_wrong_features_are_caught_in_16_bits(deep_tower, dataset, monkeypatch):
    monkeypatch.setitem(FAMILIES, "idefics3", SwappedFeatures)
    module, _ = one_step(make_settings(deep_tower, dataset, model__precision="bf16"))
    assert "differ" in module.network.path.off["vision_cache"]


def test_wrong_shortcut_in_the_tower_is_dropped(deep_tower, dataset, monkeypatch):
    monkeypatch.setattr(product_attention, "is_faster_here", lambda: True)
    monkeypatch.setattr(product_attention, "_forward_by_heads", lambda _, hidden_states, **__: (hidden_states, None))
    module, _ = one_step(make_settings(deep_tower, dataset, model__precision="bf16"))
    assert list(module.network.path.dropped) == ["product_attention"]


def test_checkpointing_sends_no_gradient_into_a_frozen_tower(tiny_model, dataset):
    module, wanted = one_step(make_settings(tiny_model, dataset, model__gradient_checkpointing=True))[0], []
    tower_layers(module.network.base)[0].register_forward_hook(lambda *args: wanted.append(args[2].requires_grad))
    module.network.path = STOCK
    module.network(module.network.collator()([module.data.encoder.encode(module.data.splits[0].rows()[0])]))
    assert wanted == [False]


def test_dropout_does_not_disturb_the_comparison(tiny_model, dataset):
    module, _ = one_step(make_settings(tiny_model, dataset, lora__dropout=0.5))
    assert not module.network.path.off
    assert module.network.base.get_decoder().training
    assert not module.network.base.model.vision_model.training


@pytest.mark.parametrize(
    ("factor", "cause"), [(0.0, "are zero"), (torch.inf, "are not finite"), (torch.nan, "are not finite")]
)
def test_everything_is_off_where_the_stock_gradient_is_no_reference(tiny_model, factor, cause):
    network, settings, trial = to_compare(tiny_model, torch.float32)
    for parameter in (each for each in network.parameters() if each.requires_grad):
        parameter.register_hook(lambda gradient: gradient * factor)
    speed_up(network, settings, "training", trial=trial)
    assert (network.path.on, network.path.taken, network.path.errors) == ([], [], {})
    assert set(network.path.off.values()) == {f"it cannot be checked, since the stock gradients {cause}"}


def to_compare(model, dtype):
    """Return a network, its settings, and a trial that collects its gradients."""
    settings = make_settings(model, "unused")
    network = load_network(encoder_of(model), settings, dtype, torch.device("cpu"))

    @contextmanager
    def trial():
        network.zero_grad()
        yield (found := {})
        found |= {name: each.grad for name, each in network.named_parameters() if each.grad is not None}

    return network, settings, trial


def overflow_at_full_scale(network, only_on_the_fast_path):
    """Pass the final states' gradient through a value that fp16 cannot hold, unless the loss is scaled down."""

    def through_a_large_value(gradient):
        factor = 1 if only_on_the_fast_path and network.path is STOCK else 2**20
        large = (gradient.float() * factor).half()
        overflows.append(not large.isfinite().all())
        return (large.float() / factor).half()

    def on_forward(_, __, states):
        if states.requires_grad:
            states.register_hook(through_a_large_value)

    overflows = []
    network.base.get_decoder().norm.register_forward_hook(on_forward)
    return overflows


@pytest.mark.parametrize("only_on_the_fast_path", [False, True])
@pytest.mark.parametrize("wrong_factor", [1.0, 1.5])
def test_fp16_overflow_is_retried_at_a_lower_scale(tiny_model, monkeypatch, only_on_the_fast_path, wrong_factor):
    network, settings, trial = to_compare(tiny_model, torch.float16)
    overflows = overflow_at_full_scale(network, only_on_the_fast_path)
    known_gradient = head._KnownGradient  # noqa: SLF001
    monkeypatch.setattr(known_gradient, "backward", skewed(known_gradient, 0, wrong_factor))
    speed_up(network, settings, "training", trial=trial)
    assert any(overflows)
    assert list(network.path.off | network.path.dropped) == ([] if wrong_factor == 1 else ["sparse_logits"])
    assert 0 < network.path.errors["gradient"] < 0.02


@pytest.mark.parametrize("noise", [0.5, torch.inf])
def test_no_noise_lets_a_zero_gradient_pass(tiny_model, monkeypatch, noise):
    network, settings, trial = to_compare(tiny_model, torch.float32)
    known_gradient = head._KnownGradient  # noqa: SLF001
    monkeypatch.setattr(known_gradient, "backward", skewed(known_gradient, 0, 0.0))
    monkeypatch.setattr(Probe, "rounding_noise", lambda _: Errors(noise, noise, noise))
    path = verified(network, wanted_path(network, settings, "training"), INT8_TOLERANCE, lambda own: own, trial)
    assert path.off == {"sparse_logits": "its gradients differ from the stock backward pass by 1.0e+00"}


def test_plan_gives_the_errors_that_were_measured(tiny_model, monkeypatch):
    network, settings, trial = to_compare(tiny_model, torch.bfloat16)
    known_gradient = head._KnownGradient  # noqa: SLF001
    monkeypatch.setattr(known_gradient, "backward", skewed(known_gradient, 0, 1.15))  # which bf16's limit allows
    speed_up(network, settings, "training", trial=trial)
    line = dict(fast_path_facts(network.path))["Checked"]
    assert float(re.search(r"gradient ([\d.e-]+)", line)[1]) == pytest.approx(0.15, abs=0.02)


def test_checked_path_is_reused_only_under_the_same_conditions(tiny_model):
    network, settings, _ = to_compare(tiny_model, torch.float32)
    speed_up(network, settings, "scoring")
    checked = network.path

    other, _, trial = to_compare(tiny_model, torch.float32)
    passes = []
    other.base.get_decoder().register_forward_hook(lambda *_: passes.append(1))
    speed_up(other, settings, "scoring", checked=checked)
    assert (other.path, passes) == (checked, [])
    assert other.images.store

    speed_up(other, settings, "training", trial=trial, checked=checked)  # no gradient has been compared yet
    assert 0 < other.path.errors["gradient"] < 1e-4
    settings.fast.packing = False
    speed_up(other, settings, "scoring", checked=checked)
    assert other.path.on == ["vision_cache", "sparse_logits"]


def test_decoding_is_compared_where_a_run_may_answer(tiny_model, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(Probe, "decoding_errors", lambda *_: Errors(1.0))
    for name, more, dropped in (("alone", [], []), ("validated", ["--eval-dataset", dataset], [DECODING])):
        assert run_here(*train_flags(tiny_model, dataset, tmp_path / name, "--max-steps", 1, *more)) == 0
        summary = json.loads((tmp_path / name / "summary.json").read_text())
        assert list(summary["shortcuts_off"]) == dropped
        assert summary["comparison_remembered"] is False


def test_comparison_leaves_the_random_state_alone(tiny_model):
    network, settings, _ = to_compare(tiny_model, torch.float32)
    network.base.get_decoder().norm.register_forward_hook(lambda _, __, states: states + 0 * torch.rand(()))
    before = torch.get_rng_state()
    speed_up(network, settings, "scoring")
    assert torch.equal(torch.get_rng_state(), before)
