"""Generation stops at the end tokens that the model declares, and an answer holds no token that would be dropped."""

import json
import shutil
from dataclasses import replace

import pytest

import vlm_finetune as vf
from tests.data.test_tool_masks import EXCHANGE, taught
from tests.support import templates
from tests.support.families import save_tiny_bart
from tests.support.generating import encoder_of
from vlm_finetune.commands.export.template import serving_template
from vlm_finetune.data.encoding.encoder import RowEncoder
from vlm_finetune.data.row import BadRow, Row, Turn
from vlm_finetune.engine.generation.generator import Generator
from vlm_finetune.runs.saved_run import SavedRun
from vlm_finetune.runs.weights import open_network


def chat(*roles):
    """Each turn's text is its number."""
    return Row("", tuple(Turn.of(role, str(number)) for number, role in enumerate(roles)))


def glm(**changes):
    spec = templates.encoder_of("glm4moe").spec
    declared = spec.tokenizer.convert_tokens_to_ids(["</s>", "<|user|>", "<|observation|>"])
    return RowEncoder(replace(spec, declared_end_ids=tuple(declared), **changes))


def test_both_decoders_and_the_export_stop_at_a_declared_token(tiny_model, tmp_path):
    network = open_network(SavedRun.open(tiny_model, {}))
    (endless,) = Generator(network).generate([Row("", (Turn.of("user", "Say hi."),))], 8)
    tokenizer, end = network.encoder.spec.tokenizer, endless.token_ids[3]
    expected = tokenizer.decode(endless.token_ids[: endless.token_ids.index(end)]).strip()
    assert expected and not endless.finished

    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [end, 10**6]}))
    for plain in (False, True):
        (answer,) = vf.Predictor(model, max_new_tokens=8, plain=plain).predict([{"question": "Say hi."}])
        assert (answer, answer.cut) == (expected, False)
    exported = json.loads((vf.export(model, tmp_path / "out").folder / "generation_config.json").read_text())
    assert exported["eos_token_id"] == [tokenizer.eos_token_id, end]


@pytest.mark.parametrize("after_first_answer", [["user"], ["system", "user"], []])
def test_glm_learns_to_end_each_answer_with_the_token_of_the_users_turn(after_first_answer):
    encoder, row = glm(), chat("user", "assistant", *after_first_answer, "assistant")
    encoded = encoder.encode(row)
    assert taught(encoder, encoded) == ["1<|user|>", f"{len(row.turns) - 1}<|user|>"]


def test_glm_gets_its_own_templates_text_in_training_and_in_an_export():
    encoder, row = glm(), chat("user", "assistant", "user", "assistant")
    tokenizer, messages = encoder.spec.tokenizer, [{"role": turn.role, "content": turn.text} for turn in row.turns]
    assert encoder.encode(row).text == tokenizer.apply_chat_template(messages, tokenize=False) + "<|user|>"
    template = serving_template(tokenizer.chat_template, encoder.chat, None, False)
    served = tokenizer.apply_chat_template(messages[:3], chat_template=template, add_generation_prompt=True)
    assert served["input_ids"] == encoder.encode_prompt(row).input_ids.tolist()
    call, answer = taught(encoder, encoder.encode(EXCHANGE))
    assert call.endswith("</tool_call><|observation|>") and answer.endswith("A<|user|>")


def test_a_run_that_began_with_the_eos_token_keeps_it_and_still_stops_at_the_others():
    encoder = glm(appends_eos=True)
    assert taught(encoder, encoder.encode(chat("user", "assistant", "user", "assistant"))) == ["1</s>", "3</s>"]
    assert encoder.spec.tokenizer.convert_tokens_to_ids("<|user|>") in encoder.chat.end_ids(reasons=False)


@pytest.mark.parametrize(("name", "token"), [("qwen2_5", "<pad>"), ("qwen2_5", "</s>"), ("bart", "<s>")])
def test_an_answer_with_a_token_that_predict_would_drop_is_a_bad_row(name, token, tmp_path):
    encoder = encoder_of(save_tiny_bart(tmp_path)) if name == "bart" else templates.encoder_of(name)
    question, answer = Turn.of("user", f"old {token} new"), Turn.of("assistant", f"old {token} new")
    assert len(encoder.encode(Row("", (question, Turn.of("assistant", "yes")))))
    rows = [Row("", (question, answer))]
    if name != "bart":
        rows.append(replace(EXCHANGE, turns=(*EXCHANGE.turns[:-1], answer)))
    for row in rows:
        with pytest.raises(BadRow, match=f"its answer contains {token}"):
            encoder.encode(row)


def test_a_run_of_release_0_1_still_trains_such_an_answer():
    encoder = RowEncoder(replace(templates.encoder_of("qwen2_5").spec, appends_eos=True))
    encoded = encoder.encode(Row("", (Turn.of("user", "question"), Turn.of("assistant", "old <pad> new"))))
    assert encoder.spec.tokenizer.pad_token_id in encoded.input_ids[encoded.supervised]
