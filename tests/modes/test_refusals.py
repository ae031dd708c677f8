"""What cannot work is refused before weights load, and advice fits the mode."""

import json
import shutil
import sys

import pytest
import torch

from tests.modes.support import stopped_copy
from tests.support.families import save_tiny_internvl
from tests.support.runs import assert_same_run, make_settings, run_here, snapshot
from vlm_finetune.commands.train.failures import explained_failures, machine_problems, memory_advice
from vlm_finetune.utils.errors import RunError


@pytest.mark.parametrize(
    ("words", "causes"),
    [
        ("--use-4bit --use-8bit --full", ["2 problems", "both quantise", "--full trains the weights"]),
        ("--use-8bit --strategy fsdp2 --set optimizer.name=adamw_bnb_8bit", ["cannot be sharded", "adamw_bnb_8bit"]),
        ("--use-4bit --strategy deepspeed", ["Use --strategy fsdp2"]),
        ("--set model.device_map=auto --devices 2", ["in one process"]),
        ("--full --freeze-vision --train-vision", ["contradict"]),
        ("--set optimizer.name=adamw_9bit", ["paged_adamw_8bit"]),
        ("--set lora.init_lora_weights=eva", ["preparation step"]),
        ("--set lora.init_lora_weights=pissa_niter_4", ["is random", "Use pissa."]),
        ("--set lora.init_lora_weights=pisa", ["one of gaussian, mica, nora, olora, orthogonal, pissa, not"]),
        ("--use-8bit --set lora.init_lora_weights=mica", ["mica decomposes weights that --use-8bit"]),
        ("--set lora.alora_invocation_tokens=[1]", ["own forward pass"]),
        ("--use-4bit --set lora.bias=all --set lora.init_lora_weights=pissa", ["lora.bias", "pissa"]),
        ("--set lora.modules_to_save=lm_haed", ["no module 'lm_haed'"]),
        ("--use-4bit --set lora.modules_to_save=mlp", ["which --use-4bit quantises"]),
        ("--use-liger", ["--use-liger needs an NVIDIA or AMD GPU"]),
    ],
)
def test_refused_with_no_weights_to_load(flags, tiny_model, tmp_path, capsys, words, causes):
    model = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert run_here(*flags(tmp_path / "run", "--model", model, *words.split())) == 2
    message = " ".join(capsys.readouterr().err.split())
    assert all(cause in message for cause in causes), message
    assert not (tmp_path / "run").exists()


def test_missing_extras_are_named_together_and_do_not_stop_a_recipe_from_printing(monkeypatch, capsys):
    for package in ("deepspeed", "liger_kernel", "bitsandbytes"):
        monkeypatch.setitem(sys.modules, package, None)
    values = {"trainer__strategy": "deepspeed", "model__use_liger": True, "model__use_4bit": True}
    problems = " ".join(machine_problems(make_settings("model", "rows", **values)))
    assert all(
        mend in problems for mend in ("install deepspeed", "install liger-kernel", "install bitsandbytes", "GPU")
    )
    assert run_here("--dataset", "rows", "--strategy", "deepspeed", "--use-liger", "--print-recipe") == 0
    assert json.loads(capsys.readouterr().out)["model"]["use_liger"]


@pytest.mark.parametrize(
    ("before", "now", "cause"),
    [
        ((), ("--use-4bit",), "The quantisation was none, and is now nf4"),
        (("--use-4bit",), ("--use-4bit", "--set", "model.nested_quant=true"), "was nf4, and is now nf4, nested"),
        ((), ("--full",), "--full was False"),
        ((), ("--train-connector",), "--train-connector was False"),
    ],
)
def test_resume_in_another_mode_is_refused(flags, on_one_device, tmp_path, capsys, before, now, cause):
    run = stopped_copy(on_one_device(*before), tmp_path / "run", step=2)
    files = snapshot(run)
    assert run_here(*flags(run, *now, "--resume")) == 2
    assert cause in " ".join(capsys.readouterr().err.split())
    assert snapshot(run) == files


def test_resume_takes_another_name_for_the_optimizer_and_another_placement(flags, on_one_device, tmp_path):
    run = stopped_copy(on_one_device(), tmp_path / "run", step=2)
    more = ["--set", "optimizer.name=adamw_torch", "--set", "model.device_map=auto"]
    assert run_here(*flags(run, "--resume", *more)) == 0
    assert_same_run(run, on_one_device())


@pytest.mark.parametrize(
    ("values", "offered", "withheld"),
    [
        ({}, ["--use-4bit", "fsdp2", "device_map"], ["--freeze-vision"]),
        ({"model__full": True}, ["--freeze-vision", "paged_adamw_8bit", "fsdp2"], ["--use-4bit"]),
        ({"model__full": True, "trainer__strategy": "fsdp2"}, ["  --devices 2"], ["8bit", "device_map"]),
        ({"model__use_8bit": True}, ["--use-4bit in place of"], ["fsdp2"]),
        ({"trainer__strategy": "deepspeed", "trainer__devices": 8}, ["--num-nodes 2"], ["--use-4bit", "fsdp2"]),
    ],
)
def test_out_of_memory_advice_can_be_followed(tiny_model, values, offered, withheld):
    with pytest.raises(RunError) as failure, explained_failures(make_settings(tiny_model, "rows", **values)):
        torch.empty(2**60, dtype=torch.uint8)
    assert all(remedy in str(failure.value) for remedy in offered)
    assert not any(remedy in str(failure.value) for remedy in withheld)


def test_out_of_memory_advice_halves_the_familys_own_image_budget(tmp_path):
    settings = make_settings(save_tiny_internvl(tmp_path), "rows", model__max_image_tokens=None)
    assert f"--max-image-tokens {3328 // 2}" in memory_advice(settings)
