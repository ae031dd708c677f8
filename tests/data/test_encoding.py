import pickle
import random
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig

from tests.support.data import as_example, draw
from tests.support.tiny import IDEFICS_TEMPLATE, make_tokenizer, save_tiny_idefics
from vlm_finetune.config.model import ModelSettings
from vlm_finetune.data.collate import StockCollator
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.media.images import inspect_image, load_image
from vlm_finetune.data.row import BadRow, Row, Turn
from vlm_finetune.models.families import Family
from vlm_finetune.models.spec import ModelSpec, load_spec

IMAGE, END = None, "<end_of_utterance>"


def encoder_of(model, train_on="answers", **settings):
    return RowEncoder(load_spec(ModelSettings(name=str(model), **settings)), train_on)


def make_row(*turns, images=()):
    return as_example(turns, images)


def supervised_runs(encoder, encoded):
    runs = groupby(zip(encoded.supervised, encoded.input_ids, strict=True), key=lambda pair: pair[0])
    return [encoder.spec.tokenizer.decode([token for _, token in run]) for supervised, run in runs if supervised]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    return [inspect_image(draw(folder / f"{seed}.png", seed)) for seed in range(4)]


@pytest.mark.parametrize("seed", range(30))
def test_only_answers_and_their_end_tokens_are_supervised(tiny_model, images, seed):
    rng, encoder = random.Random(seed), encoder_of(tiny_model)
    phrases = ["red", "1.50", "Assistant: no", "User:", "two\nlines", "é 漢", "What is it?", "yes "]
    turns, shown = [], []
    for _ in range(rng.randint(1, 4)):
        here = rng.choices(images, k=rng.randint(0, 2))
        turns += [
            rng.sample([rng.choice(phrases), *[IMAGE] * len(here)], k=len(here) + 1),
            rng.choice(phrases),
        ]
        shown += here
    encoded = encoder.encode(make_row(*turns, images=shown))
    assert supervised_runs(encoder, encoded) == [f" {answer}{END}" for answer in turns[1::2]]
    pictures = [[load_image(image) for image in shown]] if shown else None
    stock = encoder.spec.processor(text=[encoded.text], images=pictures, add_special_tokens=False)
    assert encoded.input_ids.tolist() == stock["input_ids"][0]


def test_train_on_all_skips_the_image_and_its_markers(tiny_model, images):
    encoder = encoder_of(tiny_model, "all")
    encoded = encoder.encode(make_row([IMAGE, "What is it?"], "red", images=images[:1]))
    assert supervised_runs(encoder, encoded) == ["User:", f"What is it?{END}\nAssistant: red{END}\n"]


def test_labels_are_the_next_token(tiny_model):
    encoder = encoder_of(tiny_model)
    encoded = encoder.encode(make_row("one", "two"))
    positions, targets = encoded.labels()
    decode = encoder.spec.tokenizer.decode
    assert (decode(encoded.input_ids[positions]), decode(targets)) == (": two", f" two{END}")


@pytest.mark.parametrize("template", [IDEFICS_TEMPLATE, IDEFICS_TEMPLATE.removeprefix("{{ bos_token }}")])
def test_exactly_one_bos(tmp_path, images, template):
    encoder = encoder_of(save_tiny_idefics(tmp_path, template))
    rows = [encoder.encode(make_row([IMAGE, "x"], "y", images=images[:1])), encoder.encode(make_row("x", "y"))]
    is_bos = StockCollator(encoder, torch.float32)(rows).inputs["input_ids"] == encoder.spec.tokenizer.bos_token_id
    assert is_bos.nonzero().tolist() == [[0, 0], [1, 0]]


def test_pad_equal_to_eos_still_teaches_the_model_to_stop(tmp_path):
    encoder = encoder_of(save_tiny_idefics(tmp_path, pad=END))
    batch = StockCollator(encoder, torch.float32)([encoder.encode(make_row("x", a)) for a in ("no", "one two three")])
    assert encoder.spec.tokenizer.decode(batch.labels.targets) == f" no{END} one two three{END}"
    assert batch.inputs["attention_mask"].flatten()[batch.labels.positions + 1].all()


def test_template_without_an_end_token_gets_eos(tmp_path):
    encoder = encoder_of(save_tiny_idefics(tmp_path, IDEFICS_TEMPLATE.replace(END, "")))
    assert supervised_runs(encoder, encoder.encode(make_row("x", "red", "y", "no"))) == [f" red{END}", f" no{END}"]


def test_untrained_turn_is_context_only(tiny_model):
    encoder = encoder_of(tiny_model)
    first, second, *rest = make_row("one", "two", "three", "yes").turns
    row = Row("here", (first, Turn("assistant", second.parts, trained=False), *rest))
    assert supervised_runs(encoder, encoder.encode(row)) == [f" yes{END}"]


def test_prompt_is_what_training_puts_before_the_answer(tiny_model, images):
    encoder, row = encoder_of(tiny_model), make_row([IMAGE, "one"], "two", "three", "7", images=images[:1])
    prompt, whole = encoder.encode_prompt(row), encoder.encode(row)
    assert whole.input_ids[: len(prompt)].tolist() == prompt.input_ids.tolist()
    assert whole.supervised[len(prompt) - 1 : len(prompt) + 1].tolist() == [False, True]


@pytest.mark.parametrize(
    ("template", "end", "last_answer"),
    [
        ("qwen2_5", "<|im_end|>", "no"),
        ("qwen3", "<|im_end|>", "no"),
        ("qwen3_5_think", "<|im_end|>", "no"),
        ("llama3_2", "<|eot_id|>", "no"),
        ("gemma3", "<end_of_turn>", "no"),
        ("phi3", "<|end|>", "no"),
        ("mistral", "</s>", " no"),
    ],
)
def test_published_templates(template, end, last_answer):
    tokenizer = make_tokenizer([end])
    tokenizer.chat_template = (Path(find_spec("trl").origin).parent / f"chat_templates/{template}.jinja").read_text()
    encoder = RowEncoder(ModelSpec("tiny", "causal", LlamaConfig(), tokenizer, Family()))
    first, last = supervised_runs(encoder, encoder.encode(make_row("no", "yes", "yes", "no")))
    assert (first.strip(), last) == (f"yes{end}", f"{last_answer}{end}")


@pytest.mark.parametrize("typed", ["<image>", "<fake_token_around_image>", END])
def test_typed_control_token_is_a_bad_row(tiny_model, typed):
    with pytest.raises(BadRow, match=typed):
        encoder_of(tiny_model).encode(make_row("x", f"a {typed} b"))


@pytest.mark.parametrize(
    ("budget", "tokens", "most"), [(1, 4, 4), (11, 4, 4), (19, 4, 12), (20, 20, 20), (1024, 20, 20)]
)
def test_image_budget(tiny_model, images, budget, tokens, most):
    """The image is a square. From 12 tokens on, a long image gets two tiles and the overview."""
    encoder = encoder_of(tiny_model, max_image_tokens=budget)
    encoded = encoder.encode(make_row([IMAGE, "x"], "y", images=images[:1]))
    assert (encoded.input_ids == encoder.spec.image_token_id).sum() == tokens
    assert encoder.image_tokens.most_per_image() == most


def test_collator_pickles_and_gives_pixels_the_compute_dtype(tiny_model, images):
    encoder = encoder_of(tiny_model)
    pickled = pickle.dumps(StockCollator(encoder, torch.bfloat16))
    assert b"modeling_" not in pickled
    batch = pickle.loads(pickled)([encoder.encode(make_row([IMAGE, "x"], "y", images=images[:1]))])
    assert batch.inputs["pixel_values"].dtype == torch.bfloat16
