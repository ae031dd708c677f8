"""A trained model can be used where memory is short: spread over GPUs, in 4 bits, or with smaller images."""

import gc
import json

import pytest
import torch
from accelerate import dispatch_model
from transformers import PreTrainedModel

import vlm_finetune as vf
from tests.support.data import draw, read_jsonl, write_jsonl
from tests.support.published_shapes import save_outline
from tests.support.runs import make_settings, own_cache, run_here, train_flags
from vlm_finetune.config.run_flags import EVALUATING, WEIGHTS
from vlm_finetune.engine.generation.network_answerer import NetworkAnswerer
from vlm_finetune.engine.kernels.fused_lora import is_plain_lora
from vlm_finetune.models.spec import load_spec
from vlm_finetune.runs import placement, weights
from vlm_finetune.runs.saved_run import SavedRun


@pytest.fixture(scope="module")
def runs(model_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    images = [draw(folder / f"{seed}.png", seed, (128, 128)).name for seed in range(3)]
    rows = write_jsonl(folder / "rows.jsonl", [{"image": name, "question": "What?", "answer": name} for name in images])
    with own_cache(tmp_path_factory):
        for name, method in (("lora", []), ("full", ["--full"])):
            flags = ["--max-steps", 2, "--max-image-tokens", 16, *method]
            assert run_here(*train_flags(model_of("qwen2_5_vl"), rows, folder / name, *flags)) == 0
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    settings = make_settings(save_outline("Qwen2.5-VL-32B", tmp_path_factory.mktemp("large")), "unused").model
    return load_spec(settings), settings


def place(large, monkeypatch, gigabytes, may_spread=True):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gigabytes))
    monkeypatch.setattr(placement, "free_bytes", lambda device: gigabytes[device.index] * 10**9)
    return placement.placed(*large, torch.bfloat16, torch.device("cuda", 0), may_spread).device_map


def test_a_model_is_spread_only_where_one_gpu_is_too_small(large, monkeypatch):
    assert [place(large, monkeypatch, gpus) for gpus in ([80, 80], [48, 48], [70])] == [None, "auto", None]


@pytest.mark.parametrize(
    ("gigabytes", "may_spread", "advice"),
    [
        ([24, 24], True, r"66.9 GB.*\n.*pass --use-4bit \(22.0 GB\)"),
        ([16], True, "fit, use a"),
        ([48, 48], False, "--devices"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_with_what_would(large, monkeypatch, gigabytes, may_spread, advice):
    with pytest.raises(vf.UserError, match=advice):
        place(large, monkeypatch, gigabytes, may_spread)


def test_a_spread_model_keeps_the_kernel_that_adds_its_adapter(runs, monkeypatch):
    load = weights.load_base_model

    def with_hooks(*arguments):
        model = load(*arguments)
        parts = ["model.visual", "lm_head", *(f"model.language_model.{name}" for name in ("embed_tokens", "norm"))]
        layers = [f"model.language_model.{name}" for name in ("layers.0", "layers.1", "rotary_emb")]
        return dispatch_model(model, dict.fromkeys([*parts, *layers], "cpu"), force_hooks=True)

    expected = vf.evaluate(runs / "lora", runs / "rows.jsonl", output=runs / "one.json").answers
    monkeypatch.setattr(weights, "load_base_model", with_hooks)
    layer = weights.open_network(SavedRun.open(runs / "lora", {})).base.get_decoder().layers[0]
    assert "forward" in vars(layer) and is_plain_lora(layer.mlp.up_proj)
    found = vf.evaluate(runs / "lora", runs / "rows.jsonl", output=runs / "spread.json").answers
    assert [row["tuned"] for row in found] == [row["tuned"] for row in expected]


@pytest.mark.parametrize("name", ["lora", "full"])
def test_the_flags_change_the_model_and_the_images_for_one_command(runs, name):
    def opened(**flags):
        return SavedRun.open(runs / name, flags, WEIGHTS + EVALUATING)

    limits = [opened(max_image_tokens=tokens).encoder.image_tokens.most_per_image() for tokens in (4, None, 64)]
    assert limits == [4, 16, 64]
    assert weights.open_network(opened(use_4bit=True)).base.is_loaded_in_4bit
    common = [runs / name, "--dataset", runs / "rows.jsonl", "--max-new-tokens", 3]
    for flags in ([], ["--use-4bit", "--max-image-tokens", 4]):
        assert run_here("evaluate", *common, *flags) == 0
    losses = [
        json.loads(path.read_text())["scores"]["loss"]["tuned"] for path in (runs / name).glob("evaluation*.json")
    ]
    assert len(set(losses)) == 2 and (runs / name / "evaluation-rows-4bit-4-image-tokens.json").exists()
    assert run_here("predict", *common, "--use-4bit", "--output", runs / f"{name}.jsonl") == 0
    assert len(read_jsonl(runs / f"{name}.jsonl")) == 3
    assert run_here("compare", runs / "lora", *common, "--use-4bit", "--output", runs / f"{name}.json") == 0


def test_evaluate_frees_the_base_model_before_it_loads_a_full_one(runs, monkeypatch):
    load, others = weights.load_base_model, []

    def counting(*arguments):
        models = [each for each in gc.get_objects() if issubclass(type(each), PreTrainedModel)]
        others.append(sum(hasattr(model, "is_watched") for model in models))
        model = load(*arguments)
        model.is_watched = True
        return model

    monkeypatch.setattr(weights, "load_base_model", counting)
    vf.evaluate(runs / "full", runs / "rows.jsonl", max_new_tokens=2, output=runs / "freed.json")
    assert others == [0, 0]


@pytest.mark.parametrize("command", ["evaluate", "predict"])
def test_out_of_memory_gives_advice(runs, monkeypatch, capsys, tmp_path, command):
    monkeypatch.setattr(NetworkAnswerer, "_new_batch", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    output = tmp_path / ("scores.json" if command == "evaluate" else "answers.jsonl")
    assert run_here(command, runs / "lora", "--dataset", runs / "rows.jsonl", "--output", output) == 1
    error = capsys.readouterr().err
    assert "Out of memory" in error and "--use-4bit" in error
