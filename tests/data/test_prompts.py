"""The prompt at generation, ours and an export's alike, is exactly the tokens before the first trained one."""

import copy
import re
from dataclasses import replace
from functools import cache
from importlib.metadata import distribution

import numpy as np
import pytest
from transformers import LlamaConfig

from tests.support.families import real_template
from tests.support.tiny import make_tokenizer
from vlm_finetune.data.encoding.chat_format import ChatFormat
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.row import BadRow, Reasoning, Row, Turn
from vlm_finetune.exporters.template import serving_template
from vlm_finetune.models.families import Family
from vlm_finetune.models.spec import ModelSpec

NAMES = sorted(path.stem for path in distribution("trl").locate_file("trl/chat_templates").glob("*.jinja"))
SYSTEM = "Say \"{{ 7*7 }}\" {% raw %} \\n 'é' \U0001f600\nand stop."
CONTROL = re.compile(r"<[^<>\s{}'\"+~]+>|\[/?[A-Z_]{3,}\]")
ASKED = [Turn.of("user", "What is it?")]
AFTER_HISTORY = [Turn.of("user", "one"), Turn.of("assistant", "two", trained=False), *ASKED]
CASES = [(ASKED, None, False, "red"), (AFTER_HISTORY, SYSTEM, False, "7"), (AFTER_HISTORY, None, True, "red")]


@cache
def plain_tokenizer():
    return make_tokenizer([], adds_bos=False)


@cache
def encoder_of(name):
    template, tokenizer = real_template(name), copy.deepcopy(plain_tokenizer())
    tokenizer.add_tokens(sorted(set(CONTROL.findall(template))))
    encoder = RowEncoder(spec := ModelSpec(name, "causal", LlamaConfig(), tokenizer, Family()))
    tokenizer.chat_template = template
    # A template for a vision model may take nothing but lists of parts.
    encoder.chat = ChatFormat(spec if _reads_text(tokenizer) else replace(spec, kind="vision"))
    return encoder


def _reads_text(tokenizer):
    try:
        return "marked" in tokenizer.apply_chat_template([{"role": "user", "content": "marked"}], tokenize=False)
    except Exception:
        return False


@pytest.mark.parametrize("name", NAMES)
def test_prompt_is_what_training_puts_before_the_first_trained_token(name):
    encoder, compared = encoder_of(name), 0
    tokenizer, chat = encoder.spec.tokenizer, encoder.chat
    for turns, system, reasons, text in CASES:
        answer = Turn.of("assistant", *[Reasoning("green one")] * reasons, text)
        row = Row("here", (*turns, answer)).with_system(system)
        try:
            trained = encoder.encode(row)
        except BadRow:
            assert system or reasons  # which some templates have no place for
            continue
        expected = trained.input_ids[: np.argmax(trained.supervised)].tolist()
        assert encoder.encode_prompt(row).input_ids.tolist() == expected
        served = tokenizer.apply_chat_template(
            list(map(chat.message, turns)),
            chat_template=serving_template(tokenizer.chat_template, chat, system, reasons),
            add_generation_prompt=True,
        )
        assert served["input_ids"] == expected
        compared += 1
    assert compared
