"""An export that reads one layer at a time has exactly the weights that PEFT and transformers write."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

import vlm_finetune as vf
from tests.support.runs import make_settings, run_here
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
        ("gemma3", {}),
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


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
    ],
)
def test_an_adapter_on_tied_weights_exports_its_own_logits(model_of, tmp_path, options):
    auto_class = save_adapter(model_of("gemma3"), tmp_path / "adapter", **options)
    tuned = PeftModel.from_pretrained(auto_class.from_pretrained(model_of("gemma3")), tmp_path / "adapter")
    merged = auto_class.from_pretrained(vf.export(tmp_path / "adapter", tmp_path / "ours", precision="fp32").folder)
    ids = torch.arange(20, 40)[None]
    torch.testing.assert_close(merged(input_ids=ids).logits, tuned(input_ids=ids).logits, atol=1e-4, rtol=1e-4)
    assert not (merged.config.tie_word_embeddings or merged.config.text_config.tie_word_embeddings)


def test_rounding_away_an_adapter_on_experts_is_noticed(model_of, tmp_path, capsys):
    model = tmp_path / "model"
    shutil.copytree(model_of("qwen3_vl_moe"), model)
    load_spec(make_settings(model, "unused").model).auto_class.from_pretrained(model).bfloat16().save_pretrained(model)
    save_adapter(model, tmp_path / "adapter", target_modules=[], lora_alpha=0.001, **EXPERTS)
    assert run_here("export", tmp_path / "adapter", "--output", tmp_path / "ours", "--precision", "bf16") == 0
    assert "rounds away" in "".join(capsys.readouterr())


def test_a_cut_weight_file_is_named(tiny_model, tmp_path):
    save_adapter(model := shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "adapter")
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-100])
    for use in (lambda run: vf.export(run, tmp_path / "ours"), vf.Predictor):
        with pytest.raises(vf.UserError, match=r"model\.safetensors is damaged"):
            use(tmp_path / "adapter")


def test_4_bits_are_refused_for_an_adapter_with_a_whole_layer(tiny_model, tmp_path):
    save_adapter(tiny_model, tmp_path / "adapter", modules_to_save=["down_proj"])
    with pytest.raises(vf.UserError, match="trains down_proj, which --use-4bit quantises"):
        vf.Predictor(tmp_path / "adapter", use_4bit=True)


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
