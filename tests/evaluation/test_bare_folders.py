"""The three commands on an adapter or a model that has no run folder."""

import shutil

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.evaluation.test_evaluate import edit_json, evaluate
from tests.evaluation.test_predict import predict
from tests.support.data import read_jsonl
from tests.support.reference import relative_error, stock_batch
from tests.support.runs import run_here


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained / "adapter", tmp_path / "adapter")


def test_an_adapter_and_its_export_give_what_the_run_gives(trained, adapter, tiny_model, unseen, tmp_path, capsys):
    """The run has an image budget of its own, which only the saved processor holds."""
    expected, fp32 = evaluate(trained, tmp_path), ["--precision", "fp32"]
    assert run_here("export", adapter, "--output", tmp_path / "merged", *fp32) == 0
    card = (tmp_path / "merged/README.md").read_text().splitlines()
    assert not [line for line in card if "None" in line and not line.startswith(" ")]  # its code is indented
    for folder, flags in ((adapter, fp32), (tmp_path / "merged", [*fp32, "--model", tiny_model])):
        found, output = evaluate(folder, tmp_path, "--dataset", unseen, *flags), tmp_path / f"{folder.name}.jsonl"
        for own, wanted in zip(found["answers"], expected["answers"], strict=True):
            assert own == wanted | {name: pytest.approx(wanted[name], rel=1e-4) for name in ("loss", "base_loss")} | {
                "constant": None
            }
        for side in ("base", "tuned"):
            assert found["scores"]["loss"][side] == pytest.approx(expected["scores"]["loss"][side], rel=1e-4)
        assert predict(folder, unseen, output, *fp32) == 0
        assert [line["prediction"] for line in read_jsonl(output)] == [each["tuned"] for each in found["answers"]]
    assert run_here("evaluate", tmp_path / "merged", "--dataset", unseen) == 2
    assert "Pass that one as --model" in capsys.readouterr().err


def test_an_adapter_of_stock_peft_without_a_processor(tiny_model, unseen, tmp_path):
    config = LoraConfig(r=3, lora_alpha=5, use_rslora=True, target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForImageTextToText.from_pretrained(tiny_model), config).eval()
    model.save_pretrained(tmp_path / "peft")
    batch = stock_batch(AutoProcessor.from_pretrained(tiny_model), read_jsonl(unseen), unseen.parent)
    loss = evaluate(tmp_path / "peft", tmp_path, "--dataset", unseen, "--precision", "fp32")["scores"]["loss"]
    assert loss["tuned"] == pytest.approx(model(**batch).loss.item(), rel=1e-4)
    with model.disable_adapter():
        assert loss["base"] == pytest.approx(model(**batch).loss.item(), rel=1e-4)
    assert run_here("export", tmp_path / "peft", "--output", tmp_path / "merged", "--precision", "fp32") == 0
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    assert relative_error(merged(**batch).logits, model(**batch).logits) < 1e-5
    assert "LoRA of rank 3, alpha 5" in (tmp_path / "merged/README.md").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"peft_type": "IA3"}, "Only LoRA"),
        ({"r": "many"}, "must be a whole number"),
        ({"megatron_config": {"a": 1}, "megatron_core": "own"}, "megatron_config"),
    ],
)
def test_an_adapter_that_cannot_be_used(adapter, capsys, change, message):
    edit_json(adapter / "adapter_config.json", lambda config: config.update(change))
    assert run_here("predict", adapter, "--prompt", "Hi") == 2
    assert message in capsys.readouterr().err


def test_weights_under_other_names_are_not_passed_over(adapter, capsys):
    file = adapter / "adapter_model.safetensors"
    save_file({name.replace("text_model", "other"): value for name, value in load_file(file).items()}, file)
    assert run_here("predict", adapter, "--prompt", "Hi") == 2
    assert "of their names do not fit" in capsys.readouterr().err


def test_code_that_the_base_model_names_does_not_run(adapter, tiny_model, tmp_path, capsys):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(model / "config.json", lambda config: config.update(model_type="own", auto_map={"AutoConfig": "own.Own"}))
    edit_json(adapter / "adapter_config.json", lambda config: config.update(base_model_name_or_path=str(model)))
    for folder in (adapter, model):
        assert run_here("predict", folder, "--prompt", "Hi") == 2
        assert "--trust-remote-code" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
