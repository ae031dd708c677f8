import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.runs import make_settings
from tests.support.tiny import save_tiny_idefics
from vlm_finetune import UserError
from vlm_finetune.models import loading
from vlm_finetune.models.loading import load_base_model, outline_model
from vlm_finetune.models.spec import load_spec


def adapted(model, **values):
    settings = make_settings(model, "unused", **values)
    outline = outline_model(load_spec(settings.model), settings).get_base_model()
    return {name.partition(".lora_")[0] for name, weight in outline.named_parameters() if weight.requires_grad}


def test_default_is_every_projection_of_the_language_model(tiny_model):
    layers = adapted(tiny_model)
    assert len(layers) == 2 * 7
    assert all(name.startswith("model.text_model.") and name.endswith("_proj") for name in layers)


def test_train_vision_adds_the_tower(tiny_model):
    added = adapted(tiny_model, model__train_vision=True) - adapted(tiny_model)
    assert added == {f"model.vision_model.encoder.layers.0.self_attn.{each}_proj" for each in ("q", "k", "v", "out")}


def test_globs_match_any_tail_of_a_name(tiny_model):
    layers = adapted(tiny_model, lora__targets=["layers.1.*.[qv]_proj"])
    assert layers == {f"model.text_model.layers.1.self_attn.{each}_proj" for each in "qv"}


def test_glob_that_matches_nothing_lists_what_is_there(tiny_model):
    with pytest.raises(UserError, match=r"'qkv\*' matches no layer.*q_proj, k_proj, v_proj, o_proj, gate_proj"):
        adapted(tiny_model, lora__targets=["q_proj", "qkv*"])


def test_train_vision_that_reaches_nothing_is_refused(tiny_model):
    with pytest.raises(UserError, match=r"no layer in the vision tower.*fc1"):
        adapted(tiny_model, lora__targets=["gate_proj"], model__train_vision=True)


def test_missing_weights_are_refused(tmp_path):
    weights = load_file(save_tiny_idefics(tmp_path) / "model.safetensors")
    save_file(
        {name: value for name, value in weights.items() if "connector" not in name}, tmp_path / "model.safetensors"
    )
    settings = make_settings(tmp_path, "unused").model
    with pytest.raises(UserError, match=r"lacks 1 of its weights, such as model\.connector"):
        load_base_model(load_spec(settings), settings, torch.float32)


def test_adapter_is_drawn_on_the_cpu_whatever_the_default_device(tiny_model, monkeypatch):
    """Lightning makes a rank's GPU the default device under some strategies."""
    settings = make_settings(tiny_model, "unused")
    spec = load_spec(settings.model)
    expected = loading.load_trainable_model(spec, settings, torch.float32)
    base = load_base_model(spec, settings.model, torch.float32)
    monkeypatch.setattr(loading, "load_base_model", lambda *_: base)
    with torch.device("meta"):
        found = loading.load_trainable_model(spec, settings, torch.float32)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
