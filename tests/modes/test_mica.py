"""MiCA freezes its B, which comes from a decomposition that another dtype or device does not repeat."""

import shutil

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from tests.modes.support import ADAPTER
from tests.support.ranks import train_on_ranks
from tests.support.runs import assert_same_run, run_here
from vlm_finetune.module import FinetuneModule

MICA = ("--set", "lora.init_lora_weights=mica", "--set", "lora.rank=4")


def frozen(weights):
    found = {name: value for name, value in weights.items() if "lora_B" in name}
    assert len(found) == 14
    return found


def stopped_after_step_4(run, folder):
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("step-00000005", "adapter"))
    return folder


def test_b_is_the_trained_one_in_another_precision(flags, on_one_device, tiny_model, tmp_path):
    run = on_one_device(*MICA, "--precision", "bf16")
    trained = frozen(load_file(run / ADAPTER))
    loaded = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(tiny_model), run / "adapter")
    torch.testing.assert_close(frozen(get_peft_model_state_dict(loaded)), trained, rtol=0, atol=0)

    resumed = stopped_after_step_4(run, tmp_path / "resumed")
    assert run_here(*flags(resumed, *MICA, "--resume")) == 0
    torch.testing.assert_close(frozen(load_file(resumed / ADAPTER)), trained, rtol=0, atol=0)

    for name, more in (("result", []), ("checkpoint", ["--checkpoint", 5])):
        assert run_here("export", run, "--output", tmp_path / name, "--precision", "fp32", *more) == 0
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("result", "checkpoint")))


def test_a_checkpoint_without_b_still_resumes(flags, on_one_device, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FinetuneModule, "tuned_weights", FinetuneModule.trainable)
        assert run_here(*flags(tmp_path / "old", *MICA)) == 0
    run = stopped_after_step_4(tmp_path / "old", tmp_path / "run")
    assert "lora_B" not in (run / "checkpoints/step-00000004/checkpoint.json").read_text()
    assert run_here(*flags(run, *MICA, "--resume")) == 0
    assert_same_run(run, on_one_device(*MICA))


@pytest.mark.parametrize("strategy", ["fsdp2", "deepspeed"])
def test_a_sharded_b_is_loaded_and_saved(flags, on_one_device, tmp_path, strategy):
    run = stopped_after_step_4(on_one_device(*MICA), tmp_path / "run")
    train_on_ranks(2, *flags(run, *MICA, "--resume", "--strategy", strategy))
    assert_same_run(run, on_one_device(*MICA))
    assert run_here(*flags(run, *MICA, "--resume")) == 0  # writes the result anew, from the shards
    assert_same_run(run, on_one_device(*MICA))
