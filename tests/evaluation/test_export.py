"""`export`, and the three commands on every kind of run."""

import json
import re
import shlex
import shutil
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from peft.tuners.lora import Linear
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import vlm_finetune as vf
from tests.support.answers import stock_answer, stock_answers
from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.families import BUILDERS
from tests.support.reference import relative_error, stock_batch
from tests.support.runs import column, run_here, snapshot, train_flags
from vlm_finetune.commands.export.stock import StockExporter
from vlm_finetune.utils.ownership import FILE_LIST


def test_stock_transformers_gives_the_adapters_logits_and_stops_by_itself(
    trained, tiny_model, dataset, tmp_path, capsys
):
    assert run_here("export", trained, "--output", tmp_path) == 0
    printed = capsys.readouterr().out
    assert f"python -m vlm_finetune serve {trained}\n" in printed and f"vllm serve {tmp_path}\n" in printed
    assert "It gives the run's answer on 7 of 7 rows, taken from the run's 7 validation rows." in printed
    model, processor = AutoModelForImageTextToText.from_pretrained(tmp_path), AutoProcessor.from_pretrained(tmp_path)
    adapted = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(tiny_model), trained / "adapter")
    rows = read_jsonl(dataset)
    batch = stock_batch(processor, rows, dataset.parent)
    assert (batch["input_ids"][0] == model.config.image_token_id).sum() == 4
    assert relative_error(model(**batch).logits, adapted(**batch).logits) < 1e-5
    found = [stock_answer(model, processor, row, dataset.parent, max_new_tokens=20) for row in rows[:4]]
    assert found == stock_answers(tiny_model, trained / "adapter", rows[:4], dataset.parent, 20)
    assert processor.tokenizer.convert_ids_to_tokens(model.generation_config.eos_token_id) == ["<end_of_utterance>"]
    generation = json.loads((tmp_path / "generation_config.json").read_text())
    assert (generation["do_sample"], generation["temperature"]) == (False, 0)  # vLLM and SGLang read only the second
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    assert [path.name for path in tmp_path.iterdir() if path.name.startswith((".", "adapter"))] == [FILE_LIST]


def test_an_export_can_be_trained_and_exported_again(trained, dataset, tmp_path):
    assert run_here("export", trained, "--output", tmp_path / "first") == 0
    flags = train_flags(tmp_path / "first", dataset, tmp_path / "run", "--full", "--plain", "--max-steps", 1)
    assert run_here(*flags) == 0
    assert run_here("export", tmp_path / "run", "--output", tmp_path / "second") == 0
    first, *later = (
        json.loads((tmp_path / name / "generation_config.json").read_text())
        for name in ("first", "run/model", "second")
    )
    assert later == [first, first]


def test_a_towers_rope_keeps_the_name_that_older_releases_know(dataset, tmp_path):
    model, run = BUILDERS["gemma4"](tmp_path / "base"), tmp_path / "run"
    assert run_here(*train_flags(model, dataset, run, "--full", "--plain", "--max-steps", 1, "--gbs", 1)) == 0
    assert run_here("export", run, "--output", tmp_path / "merged") == 0
    for folder in (run / "model", tmp_path / "merged"):
        tower = json.loads((folder / "config.json").read_text())["vision_config"]
        assert tower["rope_parameters"]["rope_type"] == "default"


def test_it_writes_the_dtype_that_the_run_computed_in(tiny_model, dataset, tmp_path):
    assert run_here(*train_flags(tiny_model, dataset, tmp_path / "run", "--precision", "bf16", "--max-steps", 1)) == 0
    for name, flags, dtype in (("own", [], torch.bfloat16), ("asked", ["--precision", "fp32"], torch.float32)):
        assert run_here("export", tmp_path / "run", "--output", tmp_path / name, *flags) == 0
        assert {weight.dtype for weight in load_file(tmp_path / name / "model.safetensors").values()} == {dtype}
        assert AutoModelForImageTextToText.from_pretrained(tmp_path / name).dtype == dtype


@pytest.fixture(scope="module")
def small_adapter(tiny_model, dataset, tmp_path_factory):
    """A run in bf16 on weights that were published in bf16, whose one step moves them by less than bf16 can hold."""
    folder = tmp_path_factory.mktemp("small")
    model = shutil.copytree(tiny_model, folder / "model")
    AutoModelForImageTextToText.from_pretrained(model, dtype=torch.bfloat16).save_pretrained(model)
    flags = ["--precision", "bf16", "--max-steps", 1, "--lr", 1e-4, "--plain"]
    assert run_here(*train_flags(model, dataset, folder / "run", *flags)) == 0
    return folder / "run"


def test_a_small_adapter_is_not_rounded_away_by_default(small_adapter, tmp_path):
    base = load_file(small_adapter.parent / "model/model.safetensors")

    def changed_share(export):
        weights = load_file(export.folder / "model.safetensors")
        adapted = [name for name in weights if "text_model" in name and "_proj" in name]
        return torch.cat([(weights[name] != base[name]).flatten() for name in adapted]).float().mean()

    export = vf.export(small_adapter, tmp_path / "default", check_rows=0)
    assert export.precision == "fp32" and changed_share(export) > 0.99
    assert "--dtype float32" in export.notes[-1]
    asked = vf.export(small_adapter, tmp_path / "asked", check_rows=0, precision="bf16")
    assert asked.precision == "bf16" and changed_share(asked) < 0.2
    assert int(re.search(r"rounds away (\d+)%", "".join(asked.notes))[1]) > 50


def test_it_counts_the_rows_on_which_stock_transformers_gives_another_answer(
    trained, unseen, tmp_path, monkeypatch, capsys
):
    """The fault is one that no logit shows: the generation config makes the answers too long."""
    write = StockExporter.write

    def write_wrongly(exporter, merged, *more):
        merged.model.generation_config.min_new_tokens = 3
        write(exporter, merged, *more)

    monkeypatch.setattr(StockExporter, "write", write_wrongly)
    export = vf.export(trained, tmp_path / "merged")
    warning = capsys.readouterr().err

    report = vf.evaluate(trained, output=tmp_path / "scores.json")
    model, processor = (kind.from_pretrained(export.folder) for kind in (AutoModelForImageTextToText, AutoProcessor))
    limit = json.loads(report.path.read_text())["max_new_tokens"]
    found = [stock_answer(model, processor, row, unseen.parent, max_new_tokens=limit) for row in read_jsonl(unseen)]
    differing = [each["row"] for each, answer in zip(report.answers, found, strict=True) if answer != each["tuned"]]
    assert 0 < len(differing) < 7
    assert (export.compared_rows, export.differing_rows) == (7, differing)
    assert f"differs from the run's on {len(differing)} of 7 rows" in warning


def test_only_one_model_is_in_memory_at_a_time(trained, tmp_path, monkeypatch):
    loaded, load = [], AutoModelForImageTextToText.from_pretrained

    def load_alone(*arguments, **options):
        assert not [weight for weight in loaded if weight() is not None]
        result = load(*arguments, **options)
        model = result[0] if isinstance(result, tuple) else result
        loaded.append(weakref.ref(model.get_input_embeddings().weight))
        return result

    monkeypatch.setattr(AutoModelForImageTextToText, "from_pretrained", load_alone)
    assert vf.export(trained, tmp_path, check_rows=2).compared_rows == 2
    assert len(loaded) == 4


def test_it_says_which_rows_it_compared_or_why_it_could_not(tiny_model, tmp_path):
    def notes(folder, name):
        return " ".join(vf.export(folder, tmp_path / name).notes)

    rows = [{"question": "Say no.", "answer": "no"}, {"question": "Say hi.", "answer": "Hi!"}]
    train, held_out = write_jsonl(tmp_path / "train.jsonl", rows), write_jsonl(tmp_path / "held.jsonl", rows[:1])
    flags = ["--eval-dataset", held_out, "--max-steps", 1, "--plain", "--image-column", ""]
    assert run_here(*train_flags(tiny_model, train, tmp_path / "run", *flags)) == 0
    held_out.unlink()
    assert "on 2 of 2 rows, taken from the run's 2 training rows" in notes(tmp_path / "run", "first")
    write_jsonl(train, [{"answer": "red"}])
    said = notes(tmp_path / "run", "second")
    assert "not compared with the run's: the run's rows cannot be read" in said
    assert "no question" in said
    assert "is not a run folder" in notes(tiny_model, "third")


def test_its_token_limit_is_that_of_predict(trained, tmp_path):
    sources = shutil.copytree(trained, tmp_path / "run") / "sources.json"
    boxes = {"convention": "plain", "forms": ["list"], "prompt": "Detect.", "most_tokens": 800}
    sources.write_text(json.dumps(json.loads(sources.read_text()) | {"boxes": boxes}))
    export = vf.export(tmp_path / "run", tmp_path / "merged", check_rows=0)
    assert json.loads((export.folder / "generation_config.json").read_text())["max_new_tokens"] == 1000


def test_vllm_gets_a_template_without_paligemmas_image_token(tmp_path):
    export = vf.export(BUILDERS["paligemma"](tmp_path / "model"), tmp_path / "merged")
    *_, flag, path = shlex.split(export.notes[-1].splitlines()[-1])
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]
    render = partial(AutoProcessor.from_pretrained(export.folder).apply_chat_template, chat, add_generation_prompt=True)
    assert flag == "--chat-template"
    assert (render(), render(chat_template=Path(path).read_text())) == ("<image>What is it?", "What is it?")


def test_a_merge_that_goes_wrong_writes_nothing(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Linear, "merge", lambda *_, **__: None)
    assert run_here("export", trained, "--output", tmp_path / "merged") == 1
    assert "logits differ" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("inside", ["adapter", "recipe.json", "recipe.json/merged"])
def test_nothing_is_overwritten(trained, capsys, inside):
    before = snapshot(trained)
    assert run_here("export", trained, "--output", trained / inside) == 2
    assert "--output" in capsys.readouterr().err
    assert snapshot(trained) == before


@pytest.mark.parametrize(
    ("family", "mode"),
    [(family, mode) for family in ("smolvlm", "llama", "t5") for mode in ("", "--use-4bit", "--full")]
    + [("qwen2_vl", "--train-vision-layers=1"), ("mllama", ""), ("base_llama", "--use-8bit"), ("bart", "")],
)
def test_every_kind_of_run(family, mode, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, run = BUILDERS[family](tmp_path / "base"), tmp_path / "run"
    shown = {"image": draw(tmp_path / "image.png", 0).name} if family in ("smolvlm", "qwen2_vl", "mllama") else {}
    write_jsonl(tmp_path / "rows.jsonl", [shown | {"answer": "red"}, shown | {"question": "Say no.", "answer": "no"}])
    flags = ["--prompt", "What is it?", "--eval-dataset", "rows.jsonl", "--max-steps", 2, *filter(None, [mode])]
    assert run_here(*train_flags(model, "rows.jsonl", run, *flags, "--val-scores")) == 0

    assert run_here("evaluate", run) == 0
    report = json.loads((run / "evaluation.json").read_text())
    loss, tolerance = report["scores"]["loss"], 0.05 if mode == "--use-8bit" else 1e-4  # int8 depends on the batch
    assert loss["base"] == pytest.approx(column(run, "loss")[0], rel=tolerance)
    assert loss["tuned"] == pytest.approx(column(run, "val_loss")[-1], rel=tolerance)

    if mode == "--full":
        shutil.rmtree(model)
    limit = report["max_new_tokens"]
    assert run_here("predict", run, "--dataset", "rows.jsonl", "--output", "out.jsonl", "--max-new-tokens", limit) == 0
    predictions = [line["prediction"] for line in read_jsonl(tmp_path / "out.jsonl")]
    assert predictions == [each["tuned"] for each in report["answers"]]

    export = vf.export(run, "merged")
    assert export.compared_rows == 2 and ("bit" in mode or not export.differing_rows)
    weights = load_file("merged/model.safetensors")
    if "bit" in mode:
        whole = load_file(model / "model.safetensors")
        untouched = [name for name in whole if "embed" in name or "shared" in name]
        assert {name: value.shape for name, value in weights.items()} == {n: v.shape for n, v in whole.items()}
        assert untouched and all(torch.equal(weights[name], whole[name]) for name in untouched)
        assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    else:
        snippet = re.search(r"```python\n(.*)```", (tmp_path / "merged/README.md").read_text(), re.DOTALL)[1]
        capsys.readouterr()
        exec(
            re.sub(
                r"(generate\(.*)\)\[",
                rf"\1, max_new_tokens={limit})[",
                snippet.replace("path/to/this/folder", "merged"),
            )
        )
        assert capsys.readouterr().out == predictions[0] + "\n"
