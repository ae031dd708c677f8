"""A family or an attention pattern that the package does not know still trains, with the stock loss."""

import pytest
import torch

from tests.support.data import chat
from tests.support.families import VISION_BUILDERS, save_tiny_causal, save_tiny_gemma4
from tests.support.runs import make_settings
from tests.support.stock import FRAMES, step_equals_stock
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.engine.fast_path import PARTS, candidate_parts
from vlm_finetune.engine.network import Network
from vlm_finetune.engine.self_check import TOLERANCES, verified
from vlm_finetune.models.families import FAMILIES
from vlm_finetune.models.families.masks import HONOURED_WINDOWS
from vlm_finetune.models.loading import load_trainable_model
from vlm_finetune.models.spec import load_spec

LONG = "one two three " * 8
TEXT_ROWS = [chat(LONG + "Say hi.", "Hi!"), chat(LONG + "Say no.", "no no no"), chat("What is it?", "red")]
ROWS = [
    chat([None, "What is it?"], "red", images=["0.png"]),
    chat([None, "What colour is this?"], "blue", images=["0.png"]),
    chat([None, None, "one"], "two", images=["2.png", "1.png"]),
    chat("Say hi.", "Hi!"),
]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "mllama"])
def test_family_that_is_not_in_the_table(model_of, folder, monkeypatch, name):
    """Their M-RoPE, image blocks and cross-attention are then what an unknown family could bring."""
    monkeypatch.delitem(FAMILIES, name)
    module, _ = step_equals_stock(model_of(name), FRAMES[name], ROWS, folder)
    assert module.network.path.on == (list(PARTS) if name == "qwen3_vl" else ["sparse_logits"])


IN_THE_ARCHITECTURE_CHECK = {"cohere_compass_text", "step3p5"}  # its rows exceed the window


@pytest.mark.parametrize("model_type", sorted(HONOURED_WINDOWS - {"gemma4_text"} - IN_THE_ARCHITECTURE_CHECK))
def test_window_shorter_than_the_rows(model_of, folder, model_type):
    """The suite's own Gemma 4 has such a window."""
    window = {"sliding_window": 5, "head_dim": 8}
    if model_type not in ("mistral", "phi3", "starcoder2"):
        window |= {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
    if model_type.endswith("_vl_text"):
        model = VISION_BUILDERS[model_type.removesuffix("_text")](folder / "model", **window)
    else:
        model = save_tiny_causal(folder / "model", model_type, **window)
    module, _ = step_equals_stock(model, FRAMES["llama"], TEXT_ROWS, folder, data__image_column="")
    assert module.network.path.on[-3:] == ["packing", "shared_prefix", "sparse_logits"]


@pytest.mark.parametrize(
    ("model_type", "options", "reason"),
    [
        ("llama4_text", {"attention_chunk_size": 40, "head_dim": 8, "num_local_experts": 2}, "chunked_attention"),
        ("llama", {"sliding_window": 40}, "sliding_window"),  # a leftover in the config, which this model ignores
    ],
)
def test_pattern_that_only_long_rows_show(folder, model_type, options, reason):
    model = save_tiny_causal(folder / "model", model_type, **options)
    rows = [chat(3 * LONG, "Hi!"), *TEXT_ROWS]
    module, _ = step_equals_stock(model, FRAMES["llama"], rows, folder, lora__targets=["q_proj", "v_proj"])
    assert reason in module.network.path.off["packing"]


def test_gemma4_with_causal_image_tokens(folder):
    model = save_tiny_gemma4(folder / "model", bidirectional=None)
    assert step_equals_stock(model, FRAMES["gemma4"], ROWS[:2], folder)[0].network.path.on == list(PARTS)


def bf16_network(model):
    settings = make_settings(model, "unused")
    spec = load_spec(settings.model)
    network = Network(load_trainable_model(spec, settings, torch.bfloat16), RowEncoder(spec), torch.bfloat16)
    return network, candidate_parts(spec, settings, trains_whole_tower=False)


def alone(mismatch):
    return mismatch


@pytest.mark.parametrize("name", [*VISION_BUILDERS, "llama", "t5"])
def test_bf16_keeps_every_part(model_of, name):
    network, wanted = bf16_network(model_of(name))
    assert verified(network, wanted, TOLERANCES[torch.bfloat16], alone) == wanted


@pytest.mark.parametrize(("logit_error", "kept"), [(0.02, True), (0.2, False)])
def test_tolerance_follows_the_noise_of_the_model_up_to_a_limit(model_of, monkeypatch, logit_error, kept):
    """Beside a tolerance of 0.01, this model's noise in bf16 is high."""
    network, wanted = bf16_network(model_of("llama"))
    monkeypatch.setattr(network.encoder.spec.family, "finish_logits", lambda _, logits: logits * (1 + logit_error))
    assert ("sparse_logits" in verified(network, wanted, 0.01, alone)) == kept


def test_bf16_still_catches_wrong_positions(model_of, monkeypatch):
    network, wanted = bf16_network(model_of("qwen2_vl"))
    monkeypatch.setattr(network.encoder.spec.family, "positions", lambda _, ids, __: torch.arange(ids.shape[1])[None])
    assert verified(network, wanted, TOLERANCES[torch.bfloat16], alone).on == ["vision_cache", "sparse_logits"]


def test_bf16_does_not_hide_a_model_with_attention_of_its_own(folder):
    """Packed, this model's logits are wrong by less than the tolerance of bf16."""
    network, wanted = bf16_network(save_tiny_causal(folder / "model", "bloom"))
    assert "2 of its 2 layers" in verified(network, wanted, TOLERANCES[torch.bfloat16], alone).off["packing"]


def test_recurrent_model(folder):
    module, _ = step_equals_stock(
        save_tiny_causal(folder / "model", "mamba"), FRAMES["llama"], TEXT_ROWS[2:] * 2, folder
    )
    assert module.network.path.on == ["sparse_logits"]
