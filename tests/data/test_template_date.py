"""A template that asks for today's date gets the run's, so that a later command has the same tokens."""

from dataclasses import replace

import pytest

from tests.support.families import real_template
from tests.support.templates import NAMES, encoder_of
from vlm_finetune.commands.export.template import served_processor
from vlm_finetune.data.encoding.chat_format import dated_processor
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.row import Row, Turn
from vlm_finetune.runs.saved_run import SavedRun

DATE = "2001-02-03"


@pytest.mark.parametrize(("name", "written"), [("llama3_2", "03 Feb 2001"), ("gptoss", DATE)])
def test_training_prediction_and_an_export_have_the_runs_date(name, written, tiny_model):
    spec = replace(encoder_of(name).spec, template_date=DATE)
    encoder, row = RowEncoder(spec), Row("", (Turn.of("user", "one"), Turn.of("assistant", "two")))
    assert written in encoder.encode(row).text
    assert written in (prompt := encoder.encode_prompt(row).text)

    run = SavedRun.open(tiny_model, {})
    run.__dict__.update(spec=spec, encoder=encoder)
    chat = [{"role": "user", "content": "one"}]
    assert served_processor(run).apply_chat_template(chat, add_generation_prompt=True, tokenize=False) == prompt


def test_no_published_template_still_asks_for_the_date():
    asking = [name for name in NAMES if "strftime_now(" in real_template(name)]
    assert asking
    for name in asking:
        spec = replace(encoder_of(name).spec, template_date=DATE)
        assert "strftime_now(" not in dated_processor(spec).chat_template
        assert spec.processor.chat_template == real_template(name)
