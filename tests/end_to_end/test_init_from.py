"""`--init-from`: a second run starts where the first one ended."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

import vlm_finetune as vf
from tests.support.data import write_jsonl
from tests.support.ranks import train_on_ranks
from tests.support.runs import assert_same_run, column, make_settings, run_here, train_flags
from vlm_finetune.config.recipe import to_json
from vlm_finetune.config.recipe.resolving import resolve_recipe
from vlm_finetune.models.loading import load_trainable_model

ADAPTER = "adapter/adapter_model.safetensors"
ONE_STEP = ("--max-steps", 1, "--gbs", 64)
"""Takes all rows, so that its loss is the validation loss of the weights that it starts from."""


def flags(start, dataset, output, *more):
    return ["--init-from", start, *train_flags("", dataset, output, *more)[2:]]


def train_first(model, dataset, folder, *more):
    assert run_here(*train_flags(model, dataset, folder, "--max-steps", 2, "--eval-dataset", dataset, *more)) == 0
    return folder


@pytest.fixture(scope="module")
def first(tiny_model, dataset, tmp_path_factory):
    own = ("--set", "lora.rank=4", "--set", "lora.alpha=6", "--system", "Be brief.", "--max-image-tokens", 8)
    return train_first(tiny_model, dataset, tmp_path_factory.mktemp("first"), *own, "--lr", 0.03)


@pytest.fixture(scope="module")
def second(first, dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("second")
    assert run_here(*flags(first, dataset, folder, "--max-steps", 2, "--save-every", 1)) == 0
    return folder


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("--set lora.use_dora=true --set lora.modules_to_save=lm_head --train-connector --train-vision", ""),
        ("--set lora.init_lora_weights=pissa --set lora.use_rslora=true --set lora.targets=q_proj,up_proj", ""),
        ("--set lora.init_lora_weights=pissa --train-connector", "--full --freeze-vision"),
        ("--use-4bit", ""),
        ("--full", ""),
    ],
)
def test_the_first_loss_is_the_earlier_runs_last(tiny_model, dataset, tmp_path, before, after):
    earlier = train_first(tiny_model, dataset, tmp_path / "earlier", *before.split())
    assert run_here(*flags(earlier, dataset, tmp_path / "later", *ONE_STEP, *after.split())) == 0
    assert column(tmp_path / "later", "loss") == pytest.approx(column(earlier, "val_loss")[-1:], rel=1e-5)
    assert (tmp_path / "later" / "model").is_dir() == ("--full" in before + after)


def test_python_takes_a_run_and_inherits_its_prompt_and_budget(first, dataset, tmp_path):
    run = vf.train(dataset, init_from=vf.Run(first), max_steps=1, gbs=64, precision="fp32", output_dir=tmp_path)
    assert run.metrics[0]["loss"] == pytest.approx(column(first, "val_loss")[-1], rel=1e-5)
    recipe = json.loads((tmp_path / "recipe.json").read_text())
    assert (recipe["data"]["system"], recipe["model"]["max_image_tokens"]) == ("Be brief.", 8)


def test_flags_hold_even_at_their_defaults_and_in_the_saved_recipe(first, tmp_path):
    given = {"--init-from": str(first), "--max-image-tokens": 1024}
    recipe = resolve_recipe(None, given, ["data.system=none", "lora.rank=4", "lora.use_dora=false"])
    (tmp_path / "recipe.json").write_text(json.dumps(to_json(recipe)))
    for each in (recipe, resolve_recipe(str(tmp_path / "recipe.json"), {}, [])):
        assert (each.model.max_image_tokens, each.data.system, each.lora.alpha) == (1024, None, 6)
        assert each.data.dataset is None  # and not the quickstart's


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_every_rank_starts_from_it(first, second, dataset, tmp_path, strategy):
    train_on_ranks(2, *flags(first, dataset, tmp_path, "--max-steps", 2, "--strategy", strategy))
    assert_same_run(tmp_path, second)


def test_a_stock_adapter_is_trained_on_and_stays_stock(tiny_model, dataset, tmp_path):
    def base():
        return AutoModelForImageTextToText.from_pretrained(tiny_model)

    targets = r".*(q_proj|modality_projection\.proj|embed_tokens)"
    config = LoraConfig(r=2, lora_alpha=5, target_modules=targets, rank_pattern={"proj": 3}, init_lora_weights=False)
    (stock := get_peft_model(base(), config).eval()).save_pretrained(tmp_path / "stock", save_embedding_layers=True)
    assert run_here(*flags(tmp_path / "stock", dataset, tmp_path / "run", *ONE_STEP, "--lr", 1e-12)) == 0
    tokens, ours = torch.arange(20, 30)[None], PeftModel.from_pretrained(base(), tmp_path / "run" / "adapter")
    torch.testing.assert_close(ours(input_ids=tokens).logits, stock(input_ids=tokens).logits)

    weights = load_file(file := tmp_path / "stock" / "adapter_model.safetensors")
    save_file({name: value + ("base_layer" in name) for name, value in weights.items()}, file)
    with pytest.raises(vf.UserError, match=r"also replaces the base model's .*embed_tokens"):
        vf.train(dataset, init_from=tmp_path / "stock", output_dir=tmp_path / "other")


def test_a_chain_opens_alone_and_has_seen_all_its_rows(second, dataset, tmp_path):
    shutil.copytree(second, middle := tmp_path / "middle")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Why?", "answer": "So."}])
    assert run_here(*flags(middle, rows, tmp_path / "last", *ONE_STEP, "--image-column", "")) == 0
    shutil.rmtree(middle)
    for more in ({}, {"checkpoint": 1}):
        found = vf.evaluate(tmp_path / "last", dataset, max_new_tokens=1, image_column="images,image", **more)
        assert found.report.seen == [True] * 13


def test_a_resume_follows_the_start_by_content(first, second, dataset, tmp_path, capsys):
    shutil.copytree(second, run := tmp_path / "run")
    shutil.copytree(first, moved := tmp_path / "moved")
    shutil.rmtree(run / "checkpoints" / "step-00000002")
    resume = ("--recipe", run / "recipe.json", "--resume")
    assert run_here(*resume, "--init-from", moved) == 0
    assert_same_run(run, second)
    shutil.copy(second / ADAPTER, moved / ADAPTER)
    assert run_here(*resume) == 2
    assert run_here(*resume, "--set", "model.init_from=none") == 2
    said = " ".join(capsys.readouterr().err.split())
    assert "its content has changed" in said and "is now left out" in said


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (("--set", "lora.rank=16"), "lora.rank is 16, and the adapter of --init-from"),
        (("--set", "lora.use_dora=true"), "lora.use_dora is True"),
        (("--train-vision",), "--train-vision (model.train_vision) is True"),
    ],
)
def test_another_shape_is_refused_by_name(first, dataset, tmp_path, capsys, more, said):
    assert run_here("check", *flags(first, dataset, tmp_path, *more)) == 2
    assert said in " ".join(capsys.readouterr().err.split())


def test_check_finds_misfits_without_weights(first, tiny_model, dataset, tmp_path, capsys):
    def check(start, *more):
        status = run_here("check", *flags(start, dataset, tmp_path / "run", *more))
        return status, " ".join("".join(capsys.readouterr()).split())

    shutil.copytree(tiny_model, other := tmp_path / "other")
    status, said = check(first, "--model", other)
    assert status == 0 and "(its adapter); --max-image-tokens 8; --system 'Be brief.'" in said
    save_file(
        {name: -value for name, value in load_file(tiny_model / "model.safetensors").items()},
        other / "model.safetensors",
    )
    assert "does not have the weights that --init-from" in check(first, "--model", other)[1]

    shutil.copytree(first / "adapter", bare := tmp_path / "bare")
    weights = load_file(file := bare / "adapter_model.safetensors")
    assert "cannot tell which rows it has seen" in check(bare)[1]
    save_file(dict(list(weights.items())[1:]), file)
    assert "weights are in only one of them" in check(bare)[1]
    save_file({name: value[1:] for name, value in weights.items()}, file)
    assert "size mismatch" in check(bare, "--full")[1]
    file.write_bytes(b"cut")
    assert "Copy it again" in check(bare)[1]
    config = json.loads((bare / "adapter_config.json").read_text())
    (bare / "adapter_config.json").write_text(json.dumps(config | {"megatron_config": {"a": 1}}))
    assert "would load the code that it names" in check(bare, "--full")[1]
    assert "Pass it as --model" in check(tiny_model)[1]


def test_settings_made_by_hand_must_match_the_adapter(first, tiny_model, dataset):
    settings = make_settings(tiny_model, dataset, model__init_from=str(first), lora__rank=4)
    with pytest.raises(vf.UserError, match="has lora_alpha=6, and the lora settings give 32"):
        load_trainable_model(vf.FinetuneDataModule(settings).encoder.spec, settings, torch.float32)


@pytest.mark.parametrize("inside", ["", "adapter"])
def test_model_given_a_run_points_to_the_flag(first, dataset, tmp_path, capsys, inside):
    assert run_here(*train_flags(first / inside, dataset, tmp_path)) == 2
    assert "pass --init-from" in " ".join(capsys.readouterr().err.split())
