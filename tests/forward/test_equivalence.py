"""The loss and every LoRA gradient equal those of a stock padded forward pass."""

import random

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.data import chat, draw, write_jsonl
from tests.support.reference import relative_error, stock_batch
from tests.support.runs import make_settings
from tests.support.steps import one_step
from tests.support.tiny import save_tiny_idefics
from vlm_finetune import datamodule
from vlm_finetune.engine import network
from vlm_finetune.engine.fast_path import PARTS


def row(image, question, answer):
    return {"image": image, "question": question, "answer": answer}


CASES = {
    "shared image": [row("0.png", "What is it?", "red"), row("0.png", "What colour?", "blue"), row("0.png", "x", "1")],
    "different images behind identical tokens": [
        row("0.png", "What is it?", "red"),
        row("4.png", "What is it?", "red"),
    ],
    "identical rows": [row("1.png", "What is it?", "red")] * 3 + [row("1.png", "What is it?", "green")],
    "a row that is a prefix of another": [
        chat([None, "one"], "two", images=["2.png"]),
        chat([None, "one"], "two", "three", "yes", images=["2.png"]),
    ],
    "several images": [
        chat([None, None, "one"], "two", images=["0.png", "1.png"]),
        chat([None, None, "one"], "two", images=["1.png", "0.png"]),
        chat([None, "one"], "two", [None, "three"], "no", images=["0.png", "0.png"]),
        chat([None, None, "one"], "red", images=["0.png", "2.png"]),
    ],
    "an image after the last answer": [chat("one", "two", [None, "three"], images=["0.png"]), row("1.png", "x", "y")],
    "text only": [row(None, "Say hi.", "Hi!"), row(None, "Say no.", "no")],
    "text and images": [row(None, "Say hi.", "Hi!"), row("3.png", "Say hi.", "Hi!")],
}
EVERYTHING = [each for rows in CASES.values() for each in rows]


@pytest.fixture
def folder(tmp_path):
    for seed in range(5):
        draw(tmp_path / f"{seed}.png", seed)
    return tmp_path


def check_against_stock(model, rows, folder, **values):
    settings = make_settings(model, write_jsonl(folder / "rows.jsonl", rows), data__gbs=len(rows), **values)
    if ".png" not in str(rows):
        settings.data.image_column = ""
    module, gradients = one_step(settings)
    module.save(folder / "adapter")

    stock = PeftModel.from_pretrained(
        AutoModelForImageTextToText.from_pretrained(model), folder / "adapter", is_trainable=True
    )
    batch = stock_batch(AutoProcessor.from_pretrained(folder / "adapter"), rows, folder)
    loss = stock(**batch).loss
    loss.backward()

    assert module.latest_metrics["supervised_tokens"] == (batch["labels"] != -100).sum()
    assert module.latest_metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    expected = {name: weight.grad for name, weight in stock.get_base_model().named_parameters() if weight.requires_grad}
    assert gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        assert relative_error(gradients[name], gradient) < 1e-4, name
    return module


@pytest.mark.parametrize("case", CASES)
def test_fast_path(tiny_model, folder, case):
    module = check_against_stock(tiny_model, CASES[case], folder)
    assert module.network.path.on == list(PARTS)
    assert module.network.path.taken == ["fused_lora", "fused_layers"]


def test_without_shortcuts(tiny_model, folder):
    assert not check_against_stock(tiny_model, EVERYTHING, folder, fast__shortcuts=False).network.path.taken


@pytest.mark.parametrize("values", [{}, {"model__train_vision": True, "model__gradient_checkpointing": True}])
def test_with_the_shortcuts_of_a_gpu(tiny_model, folder, as_on_a_gpu, values):
    module = check_against_stock(tiny_model, EVERYTHING, folder, **values)
    assert module.network.path.taken[-2:] == ["tower_batches", "varlen_attention"]


def test_compiled_layers_serve_every_length(tiny_model, folder):
    """Inductor would take a minute. Tracing and the guards, which decide on a recompile, are the same without it."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    with torch.compiler.set_stance(force_backend=backend):
        module = check_against_stock(tiny_model, EVERYTHING, folder, fast__compile=True)
        compiled = len(graphs)
        check_against_stock(tiny_model, EVERYTHING, folder, fast__compile=True, data__mbs=3)
    assert "compiled_layers" in module.network.path.taken
    assert 0 < compiled == len(graphs)


@pytest.mark.parametrize("mbs", [1, 2, 5, 100])
@pytest.mark.parametrize("plain", [False, True])
def test_any_micro_batch_size(tiny_model, folder, mbs, plain):
    module = check_against_stock(tiny_model, EVERYTHING, folder, data__mbs=mbs, fast__plain=plain)
    assert module.network.path.on == ([] if plain else list(PARTS))


@pytest.mark.parametrize("part", PARTS)
def test_each_part_can_be_off(tiny_model, folder, part):
    module = check_against_stock(tiny_model, EVERYTHING, folder, **{f"fast__{part}": False})
    assert set(module.network.path.off) == {part} | ({"shared_prefix"} if part == "packing" else set())


def test_trained_tower(tiny_model, folder):
    module = check_against_stock(tiny_model, EVERYTHING, folder, model__train_vision=True)
    assert module.network.path.on == ["packing", "shared_prefix", "sparse_logits"]
    assert any("vision_model" in name for name in module.trainable())


def test_gradient_checkpointing(tiny_model, folder):
    module = check_against_stock(tiny_model, EVERYTHING, folder, model__gradient_checkpointing=True)
    assert all(layer.gradient_checkpointing for layer in module.network.base.get_decoder().layers)


def test_logits_in_many_chunks(tiny_model, folder, monkeypatch):
    monkeypatch.setattr(network, "CHUNK_LOGITS", 2000)
    check_against_stock(tiny_model, EVERYTHING, folder)


def test_sliding_window(tmp_path, folder):
    model = save_tiny_idefics(tmp_path / "model", model_type="mistral", sliding_window=7)
    assert check_against_stock(model, EVERYTHING, folder).network.path.on == list(PARTS)


@pytest.mark.parametrize("model_type", ["mistral", "qwen2"])
def test_window_longer_than_the_start_up_comparison(tmp_path, folder, model_type):
    """Qwen2 follows the layer types, and Mistral has its window in every layer."""
    text = {"use_sliding_window": True, "sliding_window": 100, "layer_types": ["full_attention", "sliding_attention"]}
    model = save_tiny_idefics(tmp_path / "model", model_type=model_type, **text)
    rows = [chat([None, "one two three " * 60, word], "red", images=["0.png"]) for word in ("one", "two")]
    assert "fused_layers" in check_against_stock(model, rows, folder).network.path.taken


def test_stored_features(tiny_model, folder):
    cold = check_against_stock(tiny_model, EVERYTHING, folder, fast__cache_dir=str(folder / "cache"))
    warm = check_against_stock(tiny_model, EVERYTHING, folder, fast__cache_dir=str(folder / "cache"))
    assert (cold.latest_metrics["images_encoded"], warm.latest_metrics["images_encoded"]) == (5, 0)


def test_rows_longer_than_the_usual_pass_still_share_their_image(tiny_model, folder, monkeypatch):
    rows = [chat(["one two " * 40, None, word], "red", images=["0.png"]) for word in ("one", "two")]
    roomy = check_against_stock(tiny_model, rows, folder).latest_metrics
    monkeypatch.setitem(datamodule.PASS_TOKENS, "cpu", roomy["tokens"] // 2 - 1)
    tight = check_against_stock(tiny_model, rows, folder).latest_metrics
    assert tight["computed_tokens"] == roomy["computed_tokens"] < 0.6 * roomy["tokens"]


def test_one_long_row_leaves_the_usual_pass_as_it_is(tiny_model, folder, monkeypatch):
    rows = [chat(f"one {number}", "red") for number in range(30)] + [chat("one two " * 40, "red")]
    data = datamodule.FinetuneDataModule(
        make_settings(tiny_model, write_jsonl(folder / "rows.jsonl", rows), data__image_column="")
    )
    monkeypatch.setitem(datamodule.PASS_TOKENS, "cpu", 60)
    assert data.pass_limits("cpu").tokens == 60 < data.splits[0].index.facts["tokens"].max()


def test_shared_rows_are_computed_once(tiny_model, folder):
    once = check_against_stock(tiny_model, CASES["identical rows"][:1], folder).latest_metrics
    thrice = check_against_stock(tiny_model, CASES["identical rows"][:3], folder).latest_metrics
    assert thrice["tokens"] == 3 * once["tokens"]
    assert thrice["computed_tokens"] == once["computed_tokens"]


@pytest.mark.parametrize("seed", range(8))
def test_random_batches(tiny_model, folder, seed):
    rng = random.Random(seed)

    def words():
        return " ".join(rng.choices(["red", "one", "7"], k=rng.randint(1, 3)))

    def random_row():
        turns, images = [], []
        for _ in range(rng.randint(1, 3)):
            shown = rng.choices(["0.png", "1.png", "4.png"], k=rng.choice([0, 1, 1, 2]))
            turns += [rng.sample([words(), *[None] * len(shown)], k=len(shown) + 1), words()]
            images += shown
        return chat(*turns, images=images)

    rows = [random_row() for _ in range(rng.randint(1, 10))]
    rows += rng.choices(rows, k=2)
    check_against_stock(tiny_model, rows, folder, data__mbs=rng.choice([None, 2, 3, 12]))


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_sixteen_bits_agree_to_rounding(tiny_model, folder, precision, dtype):
    rows = write_jsonl(folder / "rows.jsonl", EVERYTHING)
    exact, _ = one_step(make_settings(tiny_model, rows, data__gbs=32))
    settings = make_settings(tiny_model, rows, data__gbs=32, model__precision=precision)
    module = one_step(settings)[0]
    assert module.network.path.on == list(PARTS)
    assert module.latest_metrics["loss"] == pytest.approx(exact.latest_metrics["loss"], rel=4 * torch.finfo(dtype).eps)
    assert {weight.dtype for weight in module.trainable().values()} == {torch.float32}
    assert {weight.dtype for weight in module.parameters() if not weight.requires_grad} == {dtype}
