import json

import pytest

from tests.support.runs import run_here
from vlm_finetune.config.aliases import ALIASES

CASES = {
    "--model_name_or_path a/b": {"model.name": "a/b"},
    "--model_name a/b": {"model.name": "a/b"},
    "--dataset_name c/d --dataset_subset e": {"data.dataset": "c/d", "data.config": "e", "data.val_fraction": 0},
    "--per_device_train_batch_size 2 --gradient_accumulation_steps 3 --devices 4": {"data.mbs": 2, "data.gbs": 24},
    "--batch_size 4": {"data.mbs": 4, "data.gbs": 4},
    "--batch_size 4 --gbs 12": {"data.mbs": 4, "data.gbs": 12},
    "--gradient_accumulation_steps 2": {"data.mbs": 8, "data.gbs": 16},
    "--recipe trl_sft_vlm --per_device_train_batch_size 2 --devices 2": {"data.mbs": 2, "data.gbs": 32},
    "--output_dir out": {"output_dir": "out"},
    "--bf16 --torch_dtype bfloat16": {"model.precision": "bf16"},
    "--bf16 --torch_dtype auto": {"model.precision": "bf16"},
    "--torch_dtype float16": {"model.precision": "fp16"},
    "--gradient_checkpointing --learning_rate 1e-5": {"model.gradient_checkpointing": True, "optimizer.lr": 1e-5},
    "--num_train_epochs 2.0": {"trainer.max_epochs": 2},
    "--max_seq_length 256": {"data.max_length": 256, "data.truncate": True},
    "--recipe trl_qlora --use_4_bit False --use_8_bit True": {"model.use_4bit": False, "model.use_8bit": True},
    "--use_liger": {"model.use_liger": True},
    "--use_multi_gpu true": {"model.device_map": "auto"},
    "--use_adapters False": {"model.full": True},
    "--optimizer_name paged_adamw_8bit": {"optimizer.name": "paged_adamw_8bit"},
    "--use_4_bit --bnb_4bit_quant_type fp4 --use_bnb_nested_quant": {
        "model.quant_type": "fp4",
        "model.nested_quant": True,
    },
}


@pytest.mark.parametrize("typed", CASES)
def test_alias(capsys, typed):
    assert run_here(*typed.split(), "--print-recipe") == 0, capsys.readouterr().err
    recipe = json.loads(capsys.readouterr().out)
    for path, value in CASES[typed].items():
        section, _, name = path.rpartition(".")
        assert (recipe[section] if section else recipe)[name] == value


def test_every_alias_is_tried_and_none_is_in_the_help(capsys):
    assert ALIASES.keys() <= set(" ".join(CASES).split())
    with pytest.raises(SystemExit):
        run_here("--help")
    assert not ALIASES.keys() & set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--gbs 8 --gradient_accumulation_steps 2", "Keep one"),
        ("--bf16 --precision fp16", "Keep one"),
        ("--num_train_epochs 1.5", "whole number"),
        ("--use_4_bit maybe", "true"),
    ],
)
def test_wrong_alias_is_refused(capsys, typed, message):
    assert run_here(*typed.split(), "--print-recipe") == 2
    assert message in capsys.readouterr().err
