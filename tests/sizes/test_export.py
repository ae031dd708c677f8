"""An export that reads one layer at a time has exactly the weights that PEFT and transformers write."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

import vlm_finetune as vf
from tests.support.runs import make_settings
from vlm_finetune.commands.export import export as exporting
from vlm_finetune.commands.export import shards
from vlm_finetune.models.spec import load_spec
from vlm_finetune.models.unread import UnreadWeights

EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def save_adapter(model, folder, **options):
    auto_class = load_spec(make_settings(model, "unused").model).auto_class
    config = LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options)
    tuned = get_peft_model(auto_class.from_pretrained(model), config)
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    tuned.save_pretrained(folder)
    return auto_class


def saved_weights(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2_5_vl", {"bias": "lora_only", "modules_to_save": ["merger", "input_layernorm"]}),
        ("qwen3_vl_moe", EXPERTS),
        ("qwen3_5_moe", {}),
        ("gemma3", {"target_modules": ["q_proj", "lm_head"]}),
        ("gemma4", {"target_modules": r".*language_model.*q_proj"}),
        ("mllama", {"use_dora": True}),
        ("llava", {}),
        ("t5", {"target_modules": ["q", "v"]}),
    ],
)
def test_the_files_are_those_of_merge_and_unload(model_of, tmp_path, monkeypatch, name, options):
    monkeypatch.setattr(shards, "SMALLEST_FILE_BYTES", 1)
    auto_class = save_adapter(model_of(name), tmp_path / "adapter", **options)
    merged = PeftModel.from_pretrained(auto_class.from_pretrained(model_of(name)), tmp_path / "adapter")
    merged.merge_and_unload().bfloat16().save_pretrained(tmp_path / "stock")

    folder = vf.export(tmp_path / "adapter", tmp_path / "ours", precision="bf16").folder
    found, expected = saved_weights(folder), saved_weights(tmp_path / "stock")
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[key].to(value.dtype), value) for key, value in expected.items())
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == found.keys() and len(set(index.values())) > 1
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert model.dtype == torch.bfloat16 and not any(report.values())


def test_only_one_layer_is_in_memory_at_a_time(model_of, tmp_path, monkeypatch):
    save_adapter(model_of("qwen2_5_vl"), tmp_path / "adapter")
    read, seen, in_memory = UnreadWeights.read, {}, []

    def watched(unread, parameters, *more):
        parameters = [weight for weight in parameters if weight in unread]
        read(unread, parameters, *more)
        seen.update(dict.fromkeys(weight for weight in parameters if weight.shape == mlp_shape))
        in_memory.append(sum(weight.untyped_storage().nbytes() > 4 for weight in seen))

    text = load_spec(make_settings(model_of("qwen2_5_vl"), "unused").model).config.text_config
    mlp_shape = (text.hidden_size, text.intermediate_size)
    monkeypatch.setattr(UnreadWeights, "read", watched)
    vf.export(tmp_path / "adapter", tmp_path / "merged")
    assert len(seen) == 2 * text.num_hidden_layers and max(in_memory) == 1


@pytest.mark.parametrize(("lacking", "message"), [("free_bytes", "of memory"), ("free_disk_bytes", "on disk")])
def test_too_little_room_is_found_before_loading(tiny_model, tmp_path, monkeypatch, lacking, message):
    save_adapter(tiny_model, tmp_path / "adapter")
    monkeypatch.setattr(exporting, lacking, lambda _: 1000)
    monkeypatch.delattr(exporting, "load_tuned_unread")
    with pytest.raises(vf.UserError, match=message):
        vf.export(tmp_path / "adapter", tmp_path / "merged")
    assert not (tmp_path / "merged").exists()
