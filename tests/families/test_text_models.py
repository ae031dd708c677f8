"""Causal and seq2seq models: shared prefixes, plain text, templates and default targets."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.data import chat, draw
from tests.support.families import real_template, save_tiny_causal, save_tiny_t5
from tests.support.runs import make_settings
from tests.support.stock import FRAMES, step_equals_stock
from vlm_finetune.data.collate import StockCollator
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.media.images import inspect_image
from vlm_finetune.data.row import BadRow, Row, Turn
from vlm_finetune.engine.fast_path import FastPath
from vlm_finetune.engine.head import log_probs_of
from vlm_finetune.engine.network import Network
from vlm_finetune.models.loading import load_trainable_model, outline_model
from vlm_finetune.models.spec import load_spec


def encoder_of(model, train_on="answers"):
    return RowEncoder(load_spec(make_settings(model, "unused").model), train_on)


def row_of(**turns):
    return Row("row", tuple(Turn.of(role.rstrip("_"), text) for role, text in turns.items()))


def sides(encoder, row):
    decode = encoder.spec.tokenizer.decode
    return decode(row.input_ids[: row.source_length]), decode(row.labels()[1])


def test_long_system_prompt_is_computed_once(model_of, folder):
    system = {"role": "system", "content": [{"type": "text", "text": "one two three " * 30}]}
    rows = [{"messages": [system, *chat(question, "yes")["messages"]]} for question in ("red", "green", "blue", "no")]
    figures = step_equals_stock(model_of("llama"), FRAMES["llama"], rows, folder)[0].latest_metrics
    assert figures["computed_tokens"] < 0.4 * figures["tokens"]


@pytest.mark.parametrize("name", ["llama", "base_llama"])
def test_documents_have_the_stock_loss_with_one_end_token(model_of, name):
    texts = ["one two three", "one two red green blue", "no"]
    encoder = encoder_of(model_of(name))
    tokenizer, settings = encoder.spec.tokenizer, make_settings(model_of(name), "unused")
    network = Network(load_trainable_model(encoder.spec, settings, torch.float32), encoder, torch.float32)
    network.path = FastPath()
    with network.passes():
        loss = -network(network.collator()([encoder.encode(row_of(document=text)) for text in texts])).sum()
    stock = AutoModelForCausalLM.from_pretrained(model_of(name))
    rows = [torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]) for text in texts]
    expected = sum(stock(input_ids=ids, labels=ids).loss * (ids.shape[1] - 1) for ids in rows)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("name", ["gemma3", "llava", "qwen2_vl"])
def test_document_beside_an_image_row(model_of, tmp_path, name):
    encoder = encoder_of(model_of(name))
    image = inspect_image(draw(tmp_path / "0.png", 0))
    shown = Row("row", (Turn.of("user", image, "one"), Turn.of("assistant", "two")))
    batch = StockCollator(encoder, torch.float32)([encoder.encode(row_of(document="red")), encoder.encode(shown)])
    tokenizer = encoder.spec.tokenizer
    assert batch.rows[0].input_ids.tolist() == [*tokenizer.encode("red"), tokenizer.eos_token_id]


def test_model_without_a_template_gets_a_plain_one(model_of):
    encoder = encoder_of(model_of("base_llama"))
    row = encoder.encode(row_of(system="no", user="one", assistant="two"))
    assert encoder.spec.tokenizer.decode(row.input_ids) == "<s>System: no\nUser: one\nAssistant: two</s>\n"


def test_pad_token_without_an_embedding_is_replaced(model_of, tmp_path):
    model = shutil.copytree(model_of("base_llama"), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(model)
    assert encoder_of(model).spec.tokenizer.pad_token == "</s>"


@pytest.mark.parametrize(
    ("template", "end"),
    [
        ("llama3_2", "<|eot_id|>"),
        ("qwen2_5", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("gemma", "<end_of_turn>"),
        ("gemma4_v10", "<turn|>"),
        ("phi3", "<|end|>"),
        ("mistral_v3", "</s>"),
    ],
)
def test_real_text_templates(model_of, template, end):
    spec = load_spec(make_settings(model_of("base_llama"), "unused").model)
    spec.tokenizer.add_tokens([end], special_tokens=True)
    spec.tokenizer.chat_template = real_template(template)
    encoder = RowEncoder(spec)
    row = row_of(user="one", assistant="red", user_="two", assistant_="black")
    encoded = encoder.encode(row)
    assert spec.tokenizer.decode(encoded.labels()[1]).replace(" ", "") == f"red{end}black{end}"
    messages = [{"role": turn.role, "content": turn.text} for turn in row.turns]
    assert encoded.input_ids.tolist() == spec.tokenizer.apply_chat_template(messages, return_dict=False)
    prompt = encoder.encode_prompt(row).input_ids.tolist()
    assert encoded.input_ids[: len(prompt)].tolist() == prompt
    assert encoded.supervised[len(prompt)]


@pytest.mark.parametrize("train_on", ["answers", "all"])
@pytest.mark.parametrize(
    ("turns", "source", "target"),
    [
        ({"user": "one", "assistant": "red"}, "one", "red"),
        ({"system": "no", "user": "one", "assistant": "red"}, "no\n\none", "red"),
        (
            {"user": "one", "assistant": "red", "user_": "two", "assistant_": "blue"},
            "User: one\nAssistant: red\nUser: two\nAssistant:",
            "blue",
        ),
        ({"document": "one two three red green blue"}, "one two three red", "green blue"),
        ({"document": "一二三四"}, "一二", "三四"),
    ],
)
def test_seq2seq_never_reads_what_it_must_write(model_of, train_on, turns, source, target):
    encoder = encoder_of(model_of("t5"), train_on)
    assert sides(encoder, encoder.encode(row_of(**turns))) == (f"{source}</s>", f"{target}</s>")


def test_seq2seq_document_is_shortened_around_its_cut(model_of):
    encoder = encoder_of(model_of("t5"))
    row = encoder.encode(row_of(document=" ".join(["one"] * 20 + ["red"] * 19))).head(8)
    source, target = sides(encoder, row)
    assert (len(row), len(row.labels()[1]), source) == (8, 3, " one one one</s>")
    assert target.startswith("red red")


@pytest.mark.parametrize("turns", [{"document": "a"}, {"assistant": "red"}])
def test_seq2seq_row_without_two_sides_is_refused(model_of, turns):
    with pytest.raises(BadRow, match="input"):
        encoder_of(model_of("t5")).encode(row_of(**turns))


class LigerWithoutTriton:
    kernels = frozenset({"cross-entropy"})

    def log_probs(self, states, head, targets, dtype):
        return log_probs_of(head(states.to(dtype)), targets)


@pytest.mark.parametrize("liger", [None, LigerWithoutTriton()])
def test_t5_keeps_its_large_activations_out_of_fp16(model_of, liger):
    encoder, losses = encoder_of(model_of("t5")), []
    for dtype in (torch.float32, torch.float16):
        model = load_trainable_model(encoder.spec, make_settings(model_of("t5"), "unused"), dtype)
        for name, weight in model.named_parameters():
            if name.endswith("wo.base_layer.weight"):
                weight.data *= 1e5  # the published models' outputs there pass fp16's range too
        network = Network(model, encoder, dtype)
        network.liger = liger
        network.path = FastPath().without("packing", "seq2seq").without("vision_cache", "text")
        losses.append(network(network.collator()([encoder.encode(row_of(user="one", assistant="two"))])).sum().item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)


def test_original_t5_scales_its_states(folder):
    model = save_tiny_t5(folder / "model", feed_forward_proj="relu")
    assert json.loads((model / "config.json").read_text())["scale_decoder_outputs"]
    module, _ = step_equals_stock(model, FRAMES["t5"], [chat("one", "two"), chat("Say hi.", "Hi!")], folder)
    assert module.network.path.on == ["sparse_logits"]


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("t5", {"q", "k", "v", "o", "wi_0", "wi_1", "wo"}),
        ("bart", {"q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"}),
        ("gpt2", {"c_attn", "c_proj", "c_fc"}),
        ("gpt_neox", {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}),
        ("phi3", {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}),
    ],
)
def test_default_targets(model_of, tmp_path, name, layers):
    settings = make_settings(model_of(name) if name in FRAMES else save_tiny_causal(tmp_path, name), "unused")
    targeted = outline_model(load_spec(settings.model), settings).targeted_module_names
    assert {each.rpartition(".")[2] for each in targeted} == layers
    if name in FRAMES:
        assert all(any(side in each for each in targeted) for side in ("encoder.", "decoder."))
