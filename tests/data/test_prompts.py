"""The prompt at generation, ours and an export's alike, is exactly the tokens before the first trained one."""

import numpy as np
import pytest

from tests.support.templates import NAMES, encoder_of
from vlm_finetune.commands.export.template import serving_template
from vlm_finetune.data.row import BadRow, Reasoning, Row, Turn

SYSTEM = "Say \"{{ 7*7 }}\" {% raw %} \\n 'é' \U0001f600\nand stop."
ASKED = [Turn.of("user", "What is it?")]
AFTER_HISTORY = [Turn.of("user", "one"), Turn.of("assistant", "two", trained=False), *ASKED]
CASES = [(ASKED, None, False, "red"), (AFTER_HISTORY, SYSTEM, False, "7"), (AFTER_HISTORY, None, True, "red")]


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
