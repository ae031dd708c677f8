"""Shared decoding gives the tokens of stock `generate`, on every family that takes it."""

import pytest

from tests.support.families import CAUSAL_BUILDERS, VISION_BUILDERS, save_tiny_causal
from tests.support.generating import answering, asking
from vlm_finetune.data.collate import StockCollator
from vlm_finetune.engine.generation.generator import Generator, greedy_options

LIMIT = 12  # more than Gemma 3's window
TEXT_MODELS = {
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "head_dim": 8, "attn_logit_softcapping": 2.0},
    "gpt2": {},
}


def stock_tokens(network, row):
    """One row alone, by transformers and its processor, with none of our sampling."""
    encoder, options = network.encoder, greedy_options(network.encoder, False)
    inputs = StockCollator(encoder, network.dtype)([encoder.encode_prompt(row)]).inputs
    return network.base.generate(**inputs, max_new_tokens=LIMIT, **options)[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("name", [*VISION_BUILDERS, *CAUSAL_BUILDERS, *TEXT_MODELS])
def test_greedy_answers_are_those_of_stock_generate(model_of, folder, name):
    options = TEXT_MODELS.get(name)
    model = model_of(name) if options is None else save_tiny_causal(folder / name, name, **options)
    # In transformers 5.15, only eager attention caps its scores.
    network = answering(model, model__attn_implementation="eager" if name == "gemma2" else None)
    assert network.path.decodes == (name != "mllama")
    first, second = folder / "0.png", folder / "2.png"
    rows = [asking("Say hi."), asking("Say hi, and say it in many words.")]
    if name in VISION_BUILDERS:
        rows += [asking(first, "What is it?"), asking("one", second, first), asking(first, "What colour is this?")]
    answers = Generator(network, batch_size=3).generate(rows, LIMIT)
    found = [answer.token_ids + [answer.end_token] * answer.finished for answer in answers]
    assert found == [stock_tokens(network, row) for row in rows]
