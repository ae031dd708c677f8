"""Each model gets images, prompts and adapters as its authors intended, and saved runs keep what they had."""

import json

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoProcessor

from tests.architectures import building
from tests.families.test_every_family import IMAGE_ROWS
from tests.support.data import draw, write_jsonl
from tests.support.runs import make_settings, run_here, train_flags
from vlm_finetune import FinetuneDataModule, Predictor
from vlm_finetune.models.anatomy import connector_names
from vlm_finetune.models.families import family_of
from vlm_finetune.models.loading import outline_base, outline_model
from vlm_finetune.models.processing import image_token_count, process_image
from vlm_finetune.models.spec import load_spec

OCR_MODELS = ["paddleocr_vl", "glm_ocr", "glm4v", "granite_docling", "hunyuan_vl"]


def spec_of(model, **values):
    return load_spec(make_settings(model, "unused", **values).model)


def described(model_type, folder):
    if model_type not in CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks the model")
    building.save_description(model_type, folder)
    return {"model__chat_template": str(folder / building.TEMPLATE_FILE)}


@pytest.mark.parametrize("model_type", OCR_MODELS)
def test_a_measured_budget_holds_for_every_shape_and_is_used(model_type, tmp_path):
    template = described(model_type, tmp_path)
    sizes = [(1240, 1754), (1600, 900), (1500, 1500), (1600, 800), (2000, 700), (800, 1600), (40, 30)]

    def most_tokens(processor=None, **values):
        processor = processor or spec_of(tmp_path, **template, **values).processor
        return max(image_token_count(processor, Image.new("RGB", size)) for size in sizes)

    own, least = most_tokens(AutoProcessor.from_pretrained(tmp_path)), most_tokens(model__max_image_tokens=1)
    budget = (own + least) // 2
    assert most_tokens() == own
    assert least < own and least <= most_tokens(model__max_image_tokens=budget) <= budget


@pytest.mark.parametrize("model_type", OCR_MODELS)
def test_an_ocr_model_has_a_connector_that_train_vision_leaves_frozen(model_type, tmp_path):
    settings = make_settings(tmp_path, "unused", model__train_vision=True, **described(model_type, tmp_path))
    spec = load_spec(settings.model)
    connector = connector_names(outline_base(spec, settings.model))
    trained = [name for name, weight in outline_model(spec, settings).named_parameters() if weight.requires_grad]
    assert connector and not [name for name in trained for part in connector if f".{part}." in name]


def test_hunyuans_answers_do_not_depend_on_the_other_rows_of_a_padded_batch(tmp_path):
    described("hunyuan_vl", model := tmp_path / "model")
    building.save_weights(building.save_description("hunyuan_vl", model), model)
    (model / "chat_template.jinja").write_text((model / building.TEMPLATE_FILE).read_text())
    rows = [{"image": str(draw(tmp_path / f"{n}.png", n)), "question": "What is it?"} for n in range(3)]
    flags = {"plain": True, "precision": "fp32", "max_new_tokens": 3, "confidence": True}
    alone, together = (Predictor(model, batch_size=size, **flags).predict(rows) for size in (1, 3))
    assert [each.confidence for each in together] == pytest.approx([each.confidence for each in alone], rel=1e-4, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["deepseek_ocr2", "hunyuan_vl", "paddleocr_vl"])
def test_an_ocr_model_trains_resumes_evaluates_and_exports(model_type, folder, capsys):
    building.save_weights(building.save_description(model_type, model := folder / "model"), model)
    rows, run = write_jsonl(folder / "rows.jsonl", IMAGE_ROWS[:2]), folder / "run"
    flags = "--chat-template", model / building.TEMPLATE_FILE, "--max-steps", 1, "--lr", 0.05
    assert run_here(*train_flags(model, rows, run, *flags)) == 0
    assert run_here(*train_flags(model, rows, folder / "next", *flags, "--init-from", run)) == 0
    assert run_here("evaluate", run, "--dataset", rows, "--max-new-tokens", 4) == 0
    assert run_here("export", run, "--output", folder / "merged", "--check-rows", 0) == 0
    scores = json.loads(next(run.rglob("evaluation.json")).read_text())
    assert scores["scores"]["loss"]["tuned"] < scores["scores"]["loss"]["base"]


@pytest.mark.parametrize(
    ("name", "added", "never"),
    [
        ("lfm2_vl", {"w1", "w2", "w3"}, set()),
        ("qwen3_5_moe", {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"}, {"gate", "shared_expert_gate"}),
        ("qwen2_5_vl", set(), set()),
    ],
)
def test_lora_reaches_every_linear_layer_of_a_new_run(model_of, name, added, never):
    def kinds(table):
        settings = make_settings(model_of(name), "unused", model__family_table=table)
        outline = outline_model(load_spec(settings.model), settings)
        return {key.partition(".lora_")[0].rpartition(".")[2] for key in outline.state_dict() if ".lora_" in key}

    assert kinds(3) == kinds(2) | added and not added & kinds(2) and not never & kinds(3)


@pytest.mark.parametrize(("name", "budget"), [("internvl", 3328), ("llava_next", 2928), ("qwen3_vl", 1024)])
def test_default_budget_is_the_familys_and_an_earlier_run_keeps_its_own(name, budget):
    assert (family_of(name).default_budget, family_of(name, table=2).default_budget) == (budget, 1024)


def test_llava_sees_the_edges_of_a_wide_image(model_of):
    image = Image.new("RGB", (64, 32), "black")
    image.paste("red", (0, 0, 8, 32))

    def sees_red(**values):
        pixels = process_image(spec_of(model_of("llava"), **values).processor, image)["pixel_values"]
        return bool(pixels[0, 0].max() > 1)

    assert sees_red() and not sees_red(model__family_table=2)


def test_plan_says_when_the_budget_takes_most_of_the_resolution(model_of, tmp_path, capsys):
    Image.new("RGB", (128, 128)).save(tmp_path / "page.png")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"image": "page.png", "question": "Q", "answer": "A"}])
    for budget, is_said in ((16, True), (40, False)):
        assert run_here("check", "--model", model_of("qwen2_vl"), "--dataset", rows, "--max-image-tokens", budget) == 0
        assert ("the model would use 64" in " ".join(capsys.readouterr().out.split())) == is_said


@pytest.mark.parametrize(
    ("name", "values", "question", "answer"),
    [
        ("paligemma", {}, "detect cat ; dog", "<loc"),
        ("qwen3_vl", {}, 'categories: "cat, dog". Report bbox coordinates in JSON format.', '[{"bbox_2d": [0, 0, '),
        ("qwen3_vl", {"model__family_table": 2}, "bounding box: cat, dog.", '[{"bbox_2d": [0, 0, '),
        ("lfm2_vl", {"model__box_convention": "lfm2.5"}, "box: cat, dog.", '[{"image_id": 0, "bbox_2d": [0, 0, '),
    ],
)
def test_boxes_are_asked_for_and_written_in_the_familys_way(model_of, folder, name, values, question, answer):
    coco = {
        "images": [{"id": 1, "file_name": "0.png"}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, 8, 8]}],
    }
    (folder / "coco.json").write_text(json.dumps(coco))
    row = FinetuneDataModule(make_settings(model_of(name), folder / "coco.json", **values)).splits[0].index.row(0)
    assert row.turns[0].text.endswith(question) and row.answer.startswith(answer)


def test_an_adapter_with_older_layer_names_loads(model_of, folder, capsys):
    rows, run = write_jsonl(folder / "rows.jsonl", IMAGE_ROWS[:2]), folder / "run"
    assert run_here(*train_flags(model_of("qwen2_5_vl"), rows, run, "--max-steps", 1, "--lr", 0.05)) == 0
    bare = (run / "adapter").rename(folder / "bare")
    path, config = bare / "adapter_model.safetensors", json.loads((bare / "adapter_config.json").read_text())
    weights = {name: value.clone() for name, value in load_file(path).items() if "self_attn.q_proj" in name}
    (bare / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["q_proj"]}))

    def answer():
        capsys.readouterr()
        flags = "--image", folder / "0.png", "--prompt", "What is it?", "--max-new-tokens", 6, "--confidence"
        assert run_here("predict", bare, *flags) == 0
        return capsys.readouterr().out

    save_file(weights, path)
    expected = answer()
    save_file({name.replace(".language_model", ""): value for name, value in weights.items()}, path)
    assert answer() == expected
    flags = "--max-steps", 1, "--lr", 1e-12, "--init-from", bare
    assert run_here(*train_flags(model_of("qwen2_5_vl"), rows, folder / "next", *flags)) == 0
    torch.testing.assert_close(load_file(folder / "next/adapter/adapter_model.safetensors"), weights)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma4", ['{"max_soft_tokens": 70}', "--tool-call-parser gemma4"]),
        ("qwen3_vl", ['"longest_edge": 16384', '{"video": {"num_frames": 8}}', "--tool-call-parser hermes"]),
    ],
)
def test_the_vllm_command_has_the_budget_the_frames_and_the_tool_parser(model_of, folder, capsys, name, expected):
    rows, run = write_jsonl(folder / "rows.jsonl", IMAGE_ROWS[:1]), folder / "run"
    assert run_here(*train_flags(model_of(name), rows, run, "--max-steps", 1, "--max-image-tokens", 70, "--plain")) == 0
    assert run_here("export", run, "--output", folder / "merged", "--check-rows", 0) == 0
    (command,) = (line for line in capsys.readouterr().out.splitlines() if "vllm serve" in line)
    assert all(text in command for text in expected)
