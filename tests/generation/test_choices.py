"""Choices have the probabilities of stock transformers, and all of an image's choices are one pass."""

import json
from math import exp

import pytest
import torch

from tests.support.data import draw
from tests.support.families import BUILDERS
from tests.support.generating import answering, asking, passes_of
from vlm_finetune.data.collate import StockCollator
from vlm_finetune.data.row import BadRow
from vlm_finetune.engine.fast_path import STOCK
from vlm_finetune.engine.generation.choices import Choices
from vlm_finetune.engine.generation.fields import field_confidence
from vlm_finetune.engine.generation.generator import Generator, Sampling
from vlm_finetune.utils.errors import UserError

CHOICES = ["red", "red green", "no", "Hi!"]  # one begins with another, so only its end token tells them apart


@torch.no_grad()
def stock_probabilities(network, *parts):
    """Each choice is the answer of a row of its own, which the processor and the model take as in training."""
    totals = []
    for choice in CHOICES:
        row = network.encoder.encode(asking(*parts, answer=choice))
        batch = StockCollator(network.encoder, network.dtype)([row])
        log_probs = network.base(**batch.inputs, use_cache=False).logits[0].log_softmax(-1)
        totals.append(log_probs[batch.labels.positions, batch.labels.targets].sum())
    return dict(zip(CHOICES, torch.stack(totals).double().softmax(0).tolist(), strict=True))


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "qwen3_5", "gemma3", "paligemma", "mllama", "llama", "t5"])
def test_probabilities_are_those_of_the_stock_model(name, tmp_path):
    network = answering(BUILDERS[name](tmp_path / "model"))
    images = [[draw(tmp_path / f"{seed}.png", seed)] * network.encoder.spec.reads_images for seed in (0, 1)]
    asked = [[*images[0], "What is it?"], [*images[1], "What is it?"], [*images[0], "What colour is this?"]]
    expected = [stock_probabilities(network, *parts) for parts in asked]
    for path in (network.path, STOCK):
        network.path = path
        sampling = Sampling(1, choices=Choices.listed(CHOICES))
        answers = Generator(network, batch_size=3).generate([asking(*parts) for parts in asked], sampling)
        for answer, wanted in zip(answers, expected, strict=True):
            assert answer.probabilities == pytest.approx(wanted, rel=1e-3)
            assert (answer.text, answer.confidence) == (max(wanted, key=wanted.get), max(answer.probabilities.values()))


def test_a_hundred_choices_of_two_questions_compute_the_image_once(tiny_model, tmp_path):
    network, image = answering(tiny_model), draw(tmp_path / "0.png", 0)
    rows, choices = [asking(image, "What is it?"), asking(image, "How many?")], [f"one {n}" for n in range(100)]
    with passes_of(network) as sizes:
        Generator(network, batch_size=16).generate(rows, Sampling(1, choices=Choices.listed(choices)))
    prompt = len(network.encoder.encode_prompt(rows[0]))
    assert network.images.encoded == len(sizes) == 1 and sizes[0] < 2 * (prompt + 120)


def test_auto_takes_a_rows_own_options_or_else_the_answers_of_training():
    choices = Choices.from_training([("Which?", "b"), ("Which? ", "a"), ("Which?", "b"), ("Why?", "so")])
    assert choices.of(asking("Which?")) == ["a", "b"]
    assert choices.of(asking("Which?\n(A) cat\n(B) dog\n(C) cow\nAnswer with a letter.")) == ["A", "B", "C"]
    for question, cause in (("Why?", "only one answer"), ("Who?", "no training row had its question")):
        with pytest.raises(BadRow, match=cause):
            choices.of(asking(question))


@pytest.mark.parametrize("given", ["cat", "cat,cat", "cat,,dog", '["a, b"', ["a", 1]])
def test_a_list_that_is_no_choice_is_refused(given):
    with pytest.raises(UserError, match="--choices"):
        Choices.listed(given)


def test_choices_are_listed_with_commas_or_as_json():
    assert Choices.listed("cat, dog").for_all == ("cat", "dog")
    assert Choices.listed('["a, b", "c"]').for_all == ("a, b", "c")


def test_a_field_has_the_probability_of_its_own_tokens():
    pieces = [
        'Here:\n```json\n{"',
        "a",
        '":',
        ' "',
        "x",
        "",
        "é}",
        '",',
        ' "b": {"c":',
        " 1",
        "2",
        "},",
        ' "d":',
        " [1]",
    ]
    pieces += ["}\n```"]
    ends = [len("".join(pieces[: count + 1])) for count in range(len(pieces))]
    log_probs = [-(2.0**-place) for place in range(len(pieces))]
    spans = {"a": slice(3, 8), "b.c": slice(9, 12), "d": slice(13, 14)}
    expected = {name: exp(sum(log_probs[tokens])) for name, tokens in spans.items()}
    assert field_confidence("".join(pieces), ends, log_probs) == pytest.approx(expected)
    assert field_confidence('{"a": "x', [8], [-1.0]) is field_confidence('[{"a": 1}]', [10], [-1.0]) is None


def test_fields_of_a_generated_answer_multiply_to_no_less_than_its_confidence(tiny_model):
    fields = {name: {"enum": ["red", "green"]} for name in "ab"}
    schema = {"type": "object", "properties": fields, "required": ["a", "b"], "additionalProperties": False}
    sampling = Sampling(200, schema=schema, with_confidence=True)
    (answer,) = Generator(answering(tiny_model)).generate([asking("Say hi.")], sampling)
    assert list(answer.field_confidence) == list(json.loads(answer.text))
    assert 1 > answer.field_confidence["a"] * answer.field_confidence["b"] > answer.confidence
