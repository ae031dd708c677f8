"""The manual's table is true, as far as a part of the check shows. `make architectures` runs all of it."""

import pytest

from tests.architectures import building, checking, refusals, table
from tests.architectures.__main__ import main
from tests.architectures.checking import ARCHITECTURES, check
from tests.architectures.quirks import QUIRKS, Quirks
from tests.support.data import draw, write_jsonl
from tests.support.runs import make_settings, run_here, train_flags
from vlm_finetune.engine.network import Network
from vlm_finetune.models.families import FAMILIES
from vlm_finetune.models.loading import outline_model
from vlm_finetune.models.spec import load_spec

pytestmark = pytest.mark.slow

LISTED = table.read()
UNUSUAL = {
    "cohere_compass": "a sliding window",
    "glm4v": "M-RoPE",
    "granite_docling": "DeepStack",
    "hunyuan_vl": "a placeholder that needs its markers",
    "inkling2": "PEFT loses some of the default targets",
    "llava_onevision1_5": "every part, with no family",
    "molmo2": "token types in a row without an image",
    "nemotron_h_omni": "its head is inside its language model",
    "ovis2": "a processor that needs tensors",
    "ovis2_5": "it counts the marks of its images, which two could share",
    "paddleocr_vl": "M-RoPE, with token types that its processor does not declare",
    "qianfan_ocr": "a placeholder that is not the image token",
    "step3p7": "a sliding window",
}
REFUSED = [name for name, line in LISTED.items() if line.startswith("Refused")]


def test_table_has_every_architecture():
    assert sorted(LISTED) == sorted(ARCHITECTURES)
    assert table.render(LISTED) in table.PAGE.read_text(encoding="utf-8")


@pytest.mark.parametrize("model_type", [*FAMILIES, *UNUSUAL, *REFUSED])
def test_outcome_is_that_of_the_table(model_type, tmp_path):
    outcome = check(model_type, tmp_path)
    assert table.label(outcome) == LISTED[model_type], outcome.trace or outcome.detail


@pytest.mark.parametrize("model_type", REFUSED)
def test_stock_libraries_confirm_each_refusal(model_type, tmp_path):
    assert LISTED[model_type] == f"Refused: {refusals.obstacle(model_type, tmp_path)}"


@pytest.mark.parametrize("model_type", ["glm4v", "llava_onevision1_5"])
def test_stock_libraries_find_no_obstacle_in_a_model_that_trains(model_type, tmp_path):
    assert refusals.obstacle(model_type, tmp_path) is None


def test_token_types_that_may_change_the_mask_are_ruled_out_without_a_comparison(tmp_path):
    outcome = check("molmo2", tmp_path)
    assert (outcome.parts, outcome.detail) == (
        ("sparse_logits",),
        "it is not known how the model uses mm_token_type_ids",
    )


@pytest.fixture
def page(tmp_path, monkeypatch):
    copy = tmp_path / "models.md"
    copy.write_text(table.render({"llava": "Not built: so far", "udop": LISTED["udop"]}))
    monkeypatch.setattr(table, "PAGE", copy)
    return copy


def test_command_writes_the_table(page):
    assert main(["llava", "--write"]) == 0
    assert table.read() == {"llava": "Trains, with every part", "udop": LISTED["udop"]}


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (lambda log_probs: log_probs * 1.001, "Wrong. its loss is"),
        (lambda log_probs: 2 * log_probs - log_probs.detach(), "Wrong. its gradients differ"),
        (lambda log_probs: log_probs.shape[1], "Crashes"),
    ],
)
def test_command_fails_on_a_fault(page, monkeypatch, capsys, fault, report):
    before, forward = page.read_text(), Network.forward
    monkeypatch.setattr(Network, "forward", lambda network, batch: fault(forward(network, batch)))
    assert main(["llava", "--write"]) == 1
    assert report in capsys.readouterr().out
    assert page.read_text() == before


def test_model_that_sees_its_answer_is_wrong(tmp_path, monkeypatch):
    monkeypatch.setitem(QUIRKS, "lighton_ocr", Quirks(config={"text_config": {"is_causal": False}}))
    assert check("lighton_ocr", tmp_path).detail == "the model reads the tokens that it is to predict"


def test_model_is_sized_before_it_is_allocated(tmp_path, monkeypatch):
    monkeypatch.setitem(QUIRKS, "lighton_ocr", Quirks(config={"text_config": {"intermediate_size": 10**11}}))
    outcome = check("lighton_ocr", tmp_path)
    assert outcome.verdict == "not built"
    assert "parameters, the most in" in outcome.detail


def test_saved_run_keeps_the_layers_that_peft_loses(tmp_path, capsys):
    building.save_description("inkling2", model := tmp_path / "model")
    targets = []
    for edition in (2, 1):
        settings = make_settings(model, "unused", model__family_table=edition)
        settings.model.chat_template = str(model / building.TEMPLATE_FILE)
        targets.append(set(outline_model(load_spec(settings.model), settings).peft_config["default"].target_modules))
    assert targets[0] != targets[1]
    assert "will not load this run's adapter whole" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model_type", "flags", "cause"),
    [
        ("idefics2", [], "does not simply put an image's tokens"),
        ("pi05", [], "does not write text token by token"),
        ("inkling2", ["--set", 'lora.targets=["weight_proj", "sink_proj"]'], "PEFT would not load the adapter back"),
    ],
)
def test_refusal_comes_before_the_weights(tmp_path, capsys, model_type, flags, cause):
    building.save_description(model_type, model := tmp_path / "model")
    rows = write_jsonl(tmp_path / "rows.jsonl", [checking.TEXT_ROW])
    template = "--chat-template", model / building.TEMPLATE_FILE
    assert run_here(*train_flags(model, rows, tmp_path / "run", *template, "--image-column", "", *flags)) == 2
    assert cause in capsys.readouterr().err


def test_processor_that_only_changes_the_text_after_an_image_trains_plainly(tmp_path):
    building.save_weights(building.save_description("idefics2", model := tmp_path / "model"), model)
    row = {"image": str(draw(tmp_path / "0.png", 0)), "question": "What is it?", "answer": "red"}
    flags = "--chat-template", model / building.TEMPLATE_FILE, "--plain", "--set", "data.prompt_first=true"
    assert run_here(*train_flags(model, write_jsonl(tmp_path / "rows.jsonl", [row]), tmp_path / "run", *flags)) == 0
